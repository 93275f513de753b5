"""The three distributions against scipy and numerical integration."""

import jax
import numpy as np
import pytest
from scipy import stats

from ppd_icl import Binned, Mixture, Normal, bins
from ppd_icl.evaluation import metrics

pytestmark = pytest.mark.usefixtures("x64")

T = np.linspace(-9, 9, 180_001)
EDGES, P = np.array([-1, 0.5, 1, 3]), np.array([0.2, 0.5, 0.3])
PARTS = Normal(np.array([-1, 1.5]), np.array([0.25, 1.0]))
CASES = {
    "normal": (Normal(np.array(0.5), np.array(1.44)), stats.Normal(mu=0.5, sigma=1.2)),
    "mixture": (
        Mixture(np.array([0.3, 0.7]), PARTS),
        stats.Mixture(
            [stats.Normal(mu=-1, sigma=0.5), stats.Normal(mu=1.5, sigma=1)],
            weights=[0.3, 0.7],
        ),
    ),
    "binned": (
        Binned(EDGES, np.log(P)),
        stats.Mixture(
            [stats.Uniform(a=a, b=b) for a, b in zip(EDGES, EDGES[1:], strict=False)],
            weights=P,
        ),
    ),
}


@jax.jit
def summaries(d, y):
    return [
        d.mean,
        d.variance,
        d.log_density(y),
        d.cdf(y),
        d.survival(y),
        d.quantile(0.3),
        d.crps(y),
        d.mgf(0.5),
    ]


@pytest.mark.parametrize("y", [0.7, 4.0])
@pytest.mark.parametrize("case", CASES)
def test_summaries(case, y):
    ours, theirs = CASES[case]
    cdf = theirs.cdf(T)
    crps = np.trapezoid((cdf - (y <= T)) ** 2, T)
    expected = [
        theirs.mean(),
        theirs.variance(),
        theirs.logpdf(y),
        theirs.cdf(y),
        theirs.ccdf(y),
        theirs.icdf(0.3),
    ]
    expected += [crps, np.trapezoid(np.exp(T / 2), cdf)]
    np.testing.assert_allclose(
        summaries(ours, np.array(y)), expected, rtol=3e-4, atol=1e-12
    )


def test_an_empty_bin_is_stepped_over():
    with np.errstate(divide="ignore"):
        binned = jax.device_put(Binned(np.array([0.0, 1, 3, 4]), np.log([0.5, 0, 0.5])))
    assert binned.cdf(3.5) == 0.75
    assert binned.quantile(np.array([0, 0.5, 1])).tolist() == [0, 1, 4]
    assert np.exp(binned.log_density(np.array([0.5, 2, 3.5]))).tolist() == [0.5, 0, 0.5]
    samples = np.asarray(
        jax.jit(binned.sample, static_argnums=1)(jax.random.key(0), 2000)
    )
    assert not np.any((samples > 1) & (samples < 3))
    assert stats.kstest(samples, jax.jit(binned.cdf)).pvalue > 0.01


def test_kl_between_normals():
    p, q = stats.norm(0.5, 1.2), stats.norm(0, 0.8)
    expected = np.trapezoid(p.pdf(T) * (p.logpdf(T) - q.logpdf(T)), T)
    assert Normal(0.5, 1.44).kl(Normal(0.0, 0.64)) == pytest.approx(expected)


@pytest.mark.parametrize("case", ["normal", "mixture"])
def test_metrics_match_numerical_integration(case):
    (truth, theirs), (q, q_theirs) = CASES[case], CASES["binned"]
    found = metrics.compare(q, truth, np.array(0.7))
    inside, p = np.ptp(theirs.cdf(EDGES)), np.diff(theirs.cdf(EDGES))
    p, density = p / inside, theirs.pdf(T) * (np.abs(T - 1) <= 2) / inside
    low, high = q_theirs.icdf(0.05), q_theirs.icdf(0.95)
    expected = {
        "binned_tv": np.abs(p - P).sum() / 2,
        "continuous_tv": np.trapezoid(np.abs(density - q_theirs.pdf(T)), T) / 2,
        "kl": stats.entropy(p, P),
        "log_score": -q_theirs.logpdf(0.7),
        "coverage_90": theirs.cdf(high) - theirs.cdf(low),
        "width_90": high - low,
        "prediction_mse": (q_theirs.mean() - 0.7) ** 2,
        "first_moment_mse": ((p - P) @ bins.midpoints(EDGES)) ** 2,
        "second_moment_mse": ((p - P) @ (np.diff(EDGES**3) / 3 / np.diff(EDGES))) ** 2,
    }
    assert {name: float(found[name]) for name in expected} == pytest.approx(
        expected, rel=2e-3
    )


@pytest.mark.parametrize("level", [0.05, 0.3, 0.9])
def test_a_mixtures_quantile_has_the_slopes_of_scipys(level):
    def ours(p):
        parts = Normal(p[1:3], p[3:] ** 2)
        return Mixture(jax.numpy.array([p[0], 1 - p[0]]), parts).quantile(level)

    def theirs(p):
        parts = [stats.Normal(mu=p[1 + i], sigma=p[3 + i]) for i in range(2)]
        return stats.Mixture(parts, weights=[p[0], 1 - p[0]]).icdf(level)

    p = np.array([0.3, -1, 1.5, 0.5, 1])
    slopes = [(theirs(p + h) - theirs(p - h)) / 2e-5 for h in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(jax.grad(ours)(p), slopes, rtol=1e-4, atol=1e-6)
    ends = CASES["mixture"][0].quantile
    assert (ends(0.0), ends(1.0)) == (-np.inf, np.inf)


@pytest.mark.parametrize("y", [-np.inf, np.inf])
def test_the_crps_of_bins_is_infinite_at_an_infinite_label(y):
    assert CASES["binned"][0].crps(y) == np.inf
