"""Each likelihood's integrals, against scipy's densities and its quadrature."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from ppd_icl import InputError, Likelihood, Normal, Predictive, likelihoods
from ppd_icl.likelihoods import quadrature, survey
from ppd_icl.likelihoods.record import Observation
from ppd_icl.predictor.plain.answers import averaged

pytestmark = pytest.mark.usefixtures("x64")


def expectation(function, mean, sd, at):
    """E function(f), with breakpoints around `at`."""
    points = at + np.outer([-1, 1], np.geomspace(1e-4, 10, 11)).ravel()
    return integrate.quad(
        lambda f: stats.norm.pdf(f, mean, sd) * function(f),
        mean - 12 * sd,
        mean + 12 * sd,
        points=points,
        limit=400,
        epsabs=0,
        epsrel=1e-7,
    )[0]


@functools.partial(jax.jit, static_argnums=0)
def tilted(name, row, noise, prior):
    return quadrature.tilted(likelihoods.get(name).of_row(row, noise), prior)


@pytest.mark.parametrize(
    ("name", "row", "sd", "density", "at"),
    [
        ("bernoulli", Observation(1.0), 50.0, special.expit, 0),
        ("poisson", Observation(0.0), 3.0, lambda f: np.exp(-np.exp(f)), 0),
        (
            "poisson",
            Observation(5e4, 8.0),
            1.0,
            lambda f: stats.poisson.pmf(5e4, np.exp(f + 8)),
            2.82,
        ),
        (
            "normal",
            Observation(0.5, 0.0, -1.0),
            2.0,
            lambda f: stats.norm.cdf(0.5, f, 0.01),
            0.5,
        ),
        (
            "normal",
            Observation(0.5, 0.0, 1.0, 0.3),
            2.0,
            lambda f: stats.norm.sf(0.5, f, 0.0901**0.5),
            0.5,
        ),
        # Two modes of like mass: the prior's, and the label's.
        (
            "student_t",
            Observation(6.5),
            1.0,
            lambda f: stats.t.pdf(6.5, 4, f, 0.01),
            6.5,
        ),
    ],
)
def test_steps_peaks_and_two_modes_are_integrated(name, row, sd, density, at):
    log_z, found = tilted(name, row, 0.01, Normal(0.3, sd**2))
    z, first, second = (
        expectation(lambda f, k=k: (f - at + 1) ** k * density(f), 0.3, sd, at)
        for k in range(3)
    )
    variance = second / z - (first / z) ** 2
    assert log_z == pytest.approx(np.log(z), abs=1e-4)
    assert found.mean == pytest.approx(first / z + at - 1, abs=1e-3 * variance**0.5)
    assert found.variance == pytest.approx(variance, rel=1e-3)


def gamma(y, f):
    return jax.scipy.stats.gamma.logpdf(y, 3.0, scale=jnp.exp(f) / 3)


def laplace(y, f, noise):
    return -jnp.abs(y - f) / noise - jnp.log(2 * noise)


def geometric(y, f):
    """Its labels fall as f rises."""
    return jax.nn.log_sigmoid(f) + y * jax.nn.log_sigmoid(-f)


def probit(y, f):
    return jax.scipy.stats.norm.logcdf((2 * y - 1) * f)


def beta(y, f):
    return jax.scipy.stats.beta.logpdf(y, 2 + jnp.exp(f), 3.0)


F = Normal(np.array([0.5, -1.0, 3.0]), np.array([1e-4, 1.0, 0.25]))

# The likelihood, scipy's distribution given f, a label, and the error in probabilities.
CASES = {
    "bernoulli": ("bernoulli", lambda f: stats.bernoulli(special.expit(f)), 0, 1e-6),
    "poisson": ("poisson", lambda f: stats.poisson(np.exp(f)), 3, 1e-6),
    "student_t": ("student_t", lambda f: stats.t(4, f, 0.1), 0.7, 1e-6),
    "gamma": (
        Likelihood(gamma, "positive"),
        lambda f: stats.gamma(3, 0, np.exp(f) / 3),
        2,
        2e-3,
    ),
    "laplace": (
        Likelihood(laplace, "real"),
        lambda f: stats.laplace(f, 0.1),
        0.7,
        2e-3,
    ),
    "geometric": (
        Likelihood(geometric, "counts"),
        lambda f: stats.geom(special.expit(f), -1),
        2,
        2e-3,
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        *list(CASES)[:4],
        *(pytest.param(c, marks=pytest.mark.slow) for c in list(CASES)[4:]),
    ],
)
def test_a_labels_distribution_is_the_average_of_scipys(case):
    likelihood, given, y, error = CASES[case]
    likelihood, yes = likelihoods.get(likelihood), np.ones(3, bool)
    found = Predictive(averaged(likelihood, F, 0.1), False, *[yes] * 5)
    z = np.linspace(-9, 9, 4001)[:, None]
    weights, each = (
        special.softmax(-(z[:, 0] ** 2) / 2),
        given(F.mean[None] + np.sqrt(F.variance)[None] * z),
    )
    is_discrete = likelihood.labels.is_discrete
    density = weights @ (each.pmf(y) if is_discrete else each.pdf(y))
    np.testing.assert_allclose(found.log_density(y), np.log(density), atol=2e-3)
    np.testing.assert_allclose(found.cdf(y), weights @ each.cdf(y), atol=error)
    np.testing.assert_allclose(found.exceeds(y), weights @ each.sf(y), atol=error)
    mean = weights @ each.mean()
    sd = np.sqrt(weights @ (each.var() + each.mean() ** 2) - mean**2)
    np.testing.assert_allclose((found.mean - mean) / sd, 0, atol=5 * error)
    np.testing.assert_allclose(found.sd, sd, rtol=5 * error)
    for level in (0.05, 0.5, 0.999):
        quantile = found.quantile(level)
        assert np.all(weights @ each.cdf(quantile) >= level - error)
        assert np.all(weights @ each.cdf(quantile - is_discrete) <= level + error)
        assert not is_discrete or np.all(quantile % 1 == 0)
    if is_discrete:
        crps = sum((weights @ each.cdf(k) - (k >= y)) ** 2 for k in range(120))
        np.testing.assert_allclose(found.crps(y), crps, rtol=0.01, atol=1e-3)


def test_huge_counts_keep_their_quantiles():
    found = averaged(likelihoods.POISSON, Normal(np.log([1e6]), np.array([1e-20])), 1.0)
    for level in (0.01, 0.9):
        assert jax.jit(type(found).quantile)(
            found, np.array([level])
        ) == stats.poisson.ppf(level, 1e6)


@pytest.mark.parametrize(
    ("function", "labels", "support"),
    [
        (probit, [0, 1, 1], "binary"),
        (geometric, [0, 1, 1], "counts"),
        (beta, [0.2, 0.9], "unit"),
        (gamma, [0.2, 0.9], "positive"),
        (laplace, [1000, 1003], "real"),
    ],
)
def test_a_functions_support_is_where_it_sums_to_one(function, labels, support):
    found = survey.with_support(
        likelihoods.get(function), np.array(labels, float), None, False
    )
    assert found.support == support


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda y, f: -((y - f) ** 2), "does not sum to 1"),
        (lambda y, f: np.exp(y - f), "write it with jax.numpy"),
        (lambda y, f: jnp.stack([y, f]), "one number"),
        (lambda y: y, "cannot be called"),
        ("gauss", "unknown likelihood"),
    ],
)
def test_a_function_that_is_no_likelihood_is_refused(function, cause):
    with pytest.raises(InputError, match=cause):
        survey.with_support(
            likelihoods.get(function), np.array([0.5, 2.0]), None, False
        )


@pytest.mark.parametrize("name", likelihoods.LIKELIHOODS)
def test_samples_have_the_distributions_moments(name):
    likelihood, f = likelihoods.get(name), Normal(np.array([0.7]), np.array([1e-12]))
    y = jax.jit(likelihood.sample)(jax.random.key(0), jnp.full(40_000, 0.7), 0.5)
    label = averaged(likelihood, f, 0.5)
    chex.assert_trees_all_close(
        (y.mean(), y.var()), (label.mean[0], label.variance[0]), rtol=0.05
    )
