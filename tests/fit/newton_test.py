"""`fit_gp`, against scikit-learn's and SciPy's optima."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from support import SKLEARN_KERNELS, oracle, padded, sklearn_gp, slow

import ppd_icl
from ppd_icl import GP, Context, InputError, fit_gp, kernels
from ppd_icl.gp import exact

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + 0.2 * RNG.standard_normal(40)
ROWS = Context(X, Y)


def best(kernel):
    ard = SKLEARN_KERNELS[kernel].clone_with_theta([0]).set_params(length_scale=[1, 1])
    theirs = GaussianProcessRegressor(1.0 * ard + sk.WhiteKernel(0.1)).fit(X, Y)
    return theirs.log_marginal_likelihood_value_


def log_p(gp):
    gp = jax.tree.map(np.float64, gp)
    return sklearn_gp(gp, ROWS).log_marginal_likelihood_value_


@pytest.mark.parametrize("kernel", [kernels.rbf, *slow(kernels.matern32)])
def test_it_reaches_scikit_learns_optimum(kernel, x64):
    assert log_p(fit_gp(ROWS, kernel)) > best(kernel) - 1e-3


def test_in_float32_too():
    gp = fit_gp(ROWS)
    chex.assert_type(jax.tree.leaves(gp), jnp.float32)
    assert log_p(gp) > best(kernels.rbf) - 0.01


def test_tasks_are_mapped_in_one_jit_whatever_their_padding_and_units(x64):
    one = padded(ROWS)
    other = one.replace(x=one.x * np.array([[1e3, 1e-2]]) + 7, y=50 * one.y)
    batch = jax.tree.map(lambda *a: np.stack(a), one, other)
    found, gp = jax.jit(jax.vmap(fit_gp))(batch), fit_gp(ROWS)
    scaled = GP(
        gp.lengthscale * np.array([1e3, 1e-2]), 50 * gp.amplitude, 50 * gp.noise
    )
    expected = jax.tree.map(lambda *a: np.stack(a), gp, scaled)
    chex.assert_trees_all_close(found, expected, rtol=1e-5)


def test_a_start_chooses_the_optimum(x64):
    x = np.linspace(-1.7, 1.7, 100)[:, None]
    rows = Context(x, np.sin(30 * x[:, 0]) + 0.05 * RNG.standard_normal(100))
    near, far = (fit_gp(rows, start={"lengthscale": v}) for v in (0.05, 50.0))
    assert 0.03 < near.noise < 0.08 and far.noise > 0.5


def test_held_values_and_a_prior_give_scipys_optimum(x64):
    def log_prior(gp):
        return -jnp.sum((jnp.log(gp.lengthscale) / 0.2) ** 2) / 2

    def loss(theta):
        gp = GP(np.exp(theta[:2]), np.exp(theta[2]), 0.37)
        return -log_p(gp) - float(log_prior(gp))

    gp = fit_gp(ROWS, fixed={"noise": 0.37}, log_prior=log_prior)
    theirs = optimize.minimize(loss, np.zeros(3))
    assert gp.noise == 0.37
    assert loss(np.log([*gp.lengthscale, gp.amplitude])) < theirs.fun + 1e-3


def test_a_sum_goes_from_rows_to_answers_in_one_jit(x64):
    @jax.jit
    def answer(rows, queries):
        gp = fit_gp(rows, "rbf(x0)+linear(x1)")
        return gp, ppd_icl.condition(ppd_icl.newton_schulz(gp, 14), rows)(queries)

    gp, found = answer(ROWS, X[:5] / 2)
    v = {name: float(value[0]) for name, value in gp.kernel.values.items()}
    smooth = v["rbf(x0).amplitude"] ** 2 * sk.RBF([v["rbf(x0).lengthscale"], 1e9])
    slope = v["linear(x1).amplitude"] / v["linear(x1).lengthscale"]

    def k(a, b):
        return smooth(a, b) + slope**2 * np.outer(a[:, 1], b[:, 1])

    system = k(X, X) + float(gp.noise) ** 2 * np.eye(40)
    mean = k(X[:5] / 2, X) @ np.linalg.solve(system, Y)
    np.testing.assert_allclose(found.mean, mean, atol=1e-6)

    def loss(theta):
        amplitude, lengthscale, slope, noise = np.exp(theta)
        cov = amplitude**2 * sk.RBF(lengthscale)(X[:, :1]) + noise**2 * np.eye(40)
        cov += slope**2 * np.outer(X[:, 1], X[:, 1])
        return -stats.multivariate_normal(cov=cov).logpdf(Y)

    optimum = -optimize.minimize(loss, np.zeros(4)).fun
    assert exact.log_marginal_likelihood(gp, ROWS) == pytest.approx(optimum, abs=1e-3)
    again = fit_gp(ROWS, "rbf(x0)+linear(x1)", start=gp)
    chex.assert_trees_all_close(again, gp, rtol=0.05)


def test_classes_show_which_feature_matters(x64):
    x = RNG.standard_normal((120, 2))
    y = 1.0 * (RNG.random(120) < special.expit(4 * np.sin(2 * x[:, 0])))
    gp = fit_gp(Context(x, y), likelihood="bernoulli")
    assert gp.lengthscale[0] < 1.5 < 4 < gp.lengthscale[1] and gp.amplitude > 1.5


def test_a_label_that_is_no_number_gives_no_gp(x64):
    gp = fit_gp(Context(X, np.append(Y[1:], np.nan)))
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(gp))


def test_with_all_values_held_it_is_that_gp(x64):
    gp = fit_gp(ROWS, fixed={"lengthscale": 0.7, "amplitude": 2, "noise": 0.1})
    expected = oracle(GP(np.full(2, 0.7), 2, 0.1), ROWS, X[:3] / 2)
    chex.assert_trees_all_close(exact.posterior(gp, ROWS, X[:3] / 2), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": {"sigma": 1}}, "unknown hyperparameter"),
        ({"start": {"lengthscale": [1, 2, 3]}}, "wrong shape"),
        ({"kernel": "periodic(x0)"}, "give it in start or in fixed"),
        ({"kernel": "rbf(time)"}, "x0, x1"),
        ({"fixed": {"noise": -1}}, "positive"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(InputError, match=words):
        fit_gp(ROWS, **options)
