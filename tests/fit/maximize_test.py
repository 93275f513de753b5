"""The estimator's fit: its starts, its size classes, and what a user sees of it."""

import jax
import numpy as np
import pytest
import threadpoolctl
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import WhiteKernel
from support import SKLEARN_KERNELS, sklearn_gp

from ppd_icl import GP, Context, PPDClassifier, PPDRegressor, kernels
from ppd_icl.fit import maximize, newton

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.2 * RNG.standard_normal(60)


def fit(x, y, **options):
    return PPDRegressor(exact=True, **options).fit(x, y)


@pytest.fixture
def starts(monkeypatch):
    """Every θ that a descent begins at."""
    seen, begin = [], newton.begin
    monkeypatch.setattr(newton, "begin", lambda *a: (seen.append(a[1]), begin(*a))[1])
    return seen


@pytest.mark.parametrize("kernel", [kernels.rbf, kernels.matern52])
def test_likelihood_reaches_scikit_learns_optimum(kernel):
    model = fit(X, Y, kernel=kernel, prior_mean=0)
    gp = GP(model.lengthscale_, model.amplitude_, model.noise_, kernel)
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
    model = fit(X, Y, noise=0.37, lengthscale=[0.5, 2.0])
    np.testing.assert_allclose([model.noise_, *model.lengthscale_], [0.37, 0.5, 2.0])
    assert model.amplitude_ != pytest.approx(Y.std(), rel=0.01)


@pytest.mark.parametrize("n", [200, 500])
def test_the_starts_find_a_fast_wiggle_that_a_long_lengthscale_calls_noise(n):
    """Of 500 rows, the starts are tried on a sample."""
    x = np.linspace(-1.7, 1.7, n)[:, None]
    model = fit(x, np.sin(0.15 * n * x[:, 0]) + 0.05 * RNG.standard_normal(n))
    assert model.lengthscale_[0] < 40 / n and 0.03 < model.noise_ < 0.08


@pytest.mark.slow
def test_a_sum_finds_the_finer_optimum_that_a_sample_of_the_rows_hides():
    """On Mauna Loa's CO₂, the optimum with noise 0.36 is 36 nats worse."""
    from statsmodels.datasets import co2

    months = co2.load_pandas().data.resample("MS").mean().dropna()[:"1996"]
    model = PPDRegressor(kernel="linear+periodic*rbf", period=365.25)
    model.fit(months.index.to_frame(), months.co2)
    assert model.noise_ == pytest.approx(0.25, abs=0.01)


def test_a_growing_table_compiles_nothing_new():
    rng, events = np.random.default_rng(1), []
    x = rng.standard_normal((71, 2))
    y = np.sin(2 * x[:, 0]) + 0.3 * x[:, 1] + 0.2 * rng.standard_normal(71)
    PPDRegressor().fit(x[:30], y[:30]).predict(X)

    def note(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for n in (31, 45, 64, 71):
            PPDRegressor().fit(x[:n], y[:n]).predict(X)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not [event for event in events if "compile" in event]


def test_a_warm_start_is_one_descent_from_the_last_values(starts):
    model, cold = fit(X[:55], Y[:55], warm_start=True), fit(X, Y)
    assert len(starts) == 2 * len(maximize.STARTS)
    before = model.lengthscale_
    starts.clear()
    model.fit(X, Y)
    [theta] = starts
    np.testing.assert_allclose(np.exp(theta[1:3]) * X.std(0), before)
    np.testing.assert_allclose(model.predict(X), cold.predict(X), atol=2e-3)
    starts.clear()
    model.fit(X[:, :1], Y)
    assert len(starts) == len(maximize.STARTS)


@pytest.mark.slow
def test_a_classifier_starts_warm_for_the_same_classes(starts):
    model = PPDClassifier(warm_start=True).fit(X[:55], Y[:55] > 0)
    starts.clear()
    assert model.fit(X, Y > 0).score(X, Y > 0) > 0.85 and len(starts) == 1
    model.fit(X, np.where(Y > 0, "up", "down"))
    assert len(starts) == 1 + len(maximize.STARTS)


def test_a_small_fit_takes_one_blas_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    seen, descend = set(), newton.descend
    monkeypatch.setattr(
        newton, "descend", lambda *a: (seen.update(threads()), descend(*a))[1]
    )
    with threadpoolctl.threadpool_limits(2, "blas"):  # The suite itself runs on one.
        assert threads() == {2}
        fit(X, Y)
        assert seen == {1} and threads() == {2}
