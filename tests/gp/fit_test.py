import jax
import numpy as np
import pytest
import threadpoolctl
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import WhiteKernel
from support import SKLEARN_KERNELS, sklearn_gp

from ppd_icl import Context, kernels
from ppd_icl.gp import fit as gp_fit

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.2 * RNG.standard_normal(60)


def fit(x, y, kernel=kernels.rbf, given=None):
    return gp_fit.fit(x, y, gp_fit.space_of(kernel, tuple(range(x.shape[1])), given))


@pytest.mark.parametrize("kernel", [kernels.rbf, kernels.matern52])
def test_likelihood_reaches_scikit_learns_optimum(kernel):
    gp = fit(X, Y, kernel).gp
    ard = (
        SKLEARN_KERNELS[kernel].clone_with_theta([0.0]).set_params(length_scale=[1, 1])
    )
    theirs = GaussianProcessRegressor(1.0 * ard + WhiteKernel(0.1)).fit(X, Y)
    ours = sklearn_gp(gp, Context(X, Y))
    assert (
        ours.log_marginal_likelihood_value_
        > theirs.log_marginal_likelihood_value_ - 1e-3
    )


def test_given_values_are_kept():
    gp = fit(X, Y, given={"noise": 0.37, "lengthscale": np.array([0.5, 2.0])}).gp
    assert gp.noise == 0.37 and list(gp.lengthscale) == [0.5, 2.0] and gp.amplitude != 1


def test_the_starts_find_a_fast_wiggle_that_a_long_lengthscale_calls_noise():
    x = np.linspace(-1.7, 1.7, 200)[:, None]
    gp = fit(x, np.sin(30 * x[:, 0]) + 0.05 * RNG.standard_normal(200)).gp
    assert gp.lengthscale[0] < 0.2 and 0.03 < gp.noise < 0.08


def test_a_small_fit_takes_one_blas_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    def objective(gp, mean):
        seen.update(threads())
        return 0.0, jax.tree.map(np.zeros_like, gp), 0

    seen = set()
    monkeypatch.setattr("ppd_icl.gp.objectives.closed_form", lambda *rows: objective)
    with threadpoolctl.threadpool_limits(2, "blas"):  # The suite itself runs on one.
        assert threads() == {2}
        fit(X, Y)
        assert seen == {1} and threads() == {2}
