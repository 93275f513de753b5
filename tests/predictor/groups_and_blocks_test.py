"""Groups left out, blocks of rows, attention and sites, against dense formulas."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

from ppd_icl.predictor import explanation
from ppd_icl.predictor.adaptive import (
    blocks,
    evidence,
    members,
    odds,
    priors,
    seasons,
    shifts,
)
from ppd_icl.predictor.adaptive.encoder import Encoder
from ppd_icl.predictor.adaptive.members import Labelled, Moments
from ppd_icl.predictor.adaptive.settings import EXTRA, KINDS, Setting

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(150, 2)), RNG.normal(size=(150, 2))
ROWS = Encoder(X, Y[:, 0], [], 0).rows
SPACE, PRIOR = priors.of_member(KINDS["turned"], ROWS, 0, (0.0, 0.0))
VALUES = SPACE.values(PRIOR.centre)
SETTING = Setting(
    KINDS["turned"],
    jax.tree.map(lambda a: a[None], VALUES),
    np.zeros((64, EXTRA)),
    SPACE.is_code,
)
TOLD, NOTHING = Labelled(Y, RNG.random(150)), np.zeros((32, EXTRA))


def system(v=VALUES):
    """The covariance of f at all rows, and each row's noise variance."""
    z = stats.zscore(X)
    r = (z[:, None] - z) / v.lengthscale[EXTRA : EXTRA + 2]
    k = v.amplitude**2 * np.exp(-np.sum(r**2, 2) / 2) + v.line**2 * z @ z.T + 1
    return k, v.noise**2 * (1 + TOLD.excess)


def exact(given, at):
    """The weights of the rows `given` for the row `at`, and a new label's variance."""
    k, noise = system()
    weights = np.linalg.solve(
        k[np.ix_(given, given)] + np.diag(noise[given]), k[given, at]
    )
    return weights, k[at, at] - weights @ k[given, at] + VALUES.noise**2


def read(setting, n, count=None):
    told = jax.tree.map(lambda a: a[:n], TOLD)
    return members.read(
        setting, setting.columns(ROWS.views[:n]), ROWS.doubts[:n], told, count
    )


def test_a_group_left_out_of_the_cache_is_the_gp_of_the_other_rows():
    groups = [np.arange(10, 30), np.array([3, 50])]
    found = shifts._read(SETTING, ROWS, TOLD, np.arange(60))[0].without(groups)
    for place, row, group in (0, 10, 0), (19, 29, 0), (21, 50, 1):
        weights, variance = exact(given := np.setdiff1d(range(60), groups[group]), row)
        chex.assert_trees_all_close(found.means[place], weights @ Y[given], atol=1e-6)
        assert found.variance[place] == pytest.approx(variance)


def test_a_block_answers_as_the_gp_of_its_rows():
    layout = blocks.Blocks.of(SETTING.places(SETTING.tokens(ROWS.views)), 64)
    assert layout.rows.shape == (5, 64)
    np.testing.assert_array_equal(layout.rows.ravel()[layout.homes], range(150))
    member, left_out = read(dataclasses.replace(SETTING, blocks=layout), 150)
    found = jax.device_get(member(ROWS.views[:100], NOTHING[:1], None))
    places, scores = jax.device_get(member.attention(ROWS.views[:100], None))
    for i in range(0, 100, 7):
        own = layout.rows[layout.homes[i] // 64]
        weights, variance = exact(own, i)
        chex.assert_trees_all_close(found.means[i, :2], weights @ Y[own], atol=1e-6)
        chex.assert_trees_all_close(scores[i], weights, atol=1e-6)
        assert found.variance[i] == pytest.approx(variance) and list(places[i]) == list(
            own
        )
        weights = exact(others := own[own != i], i)[0]
        chex.assert_trees_all_close(
            left_out.means[i, :2], weights @ Y[others], atol=1e-6
        )


def test_the_caches_of_all_blocks_fit_in_their_memory():
    assert blocks.size_for(5000, 4) == 4096 and blocks.size_for(10**6, 4) is None
    assert blocks.size_for(100_000, 4) == 1024


@pytest.mark.parametrize("count", [None, pytest.param(8, marks=pytest.mark.slow)])
def test_the_attention_is_the_weights_of_the_gp(count):
    member = read(SETTING, 50, count)[0]
    places, scores = jax.device_get(member.attention(ROWS.views[60:92], None))
    for i in 0, 31:
        own = places[i, : count or 50]
        assert len(set(own)) == (count or 50) and not scores[i, 50:].any()
        chex.assert_trees_all_close(scores[i, :50], exact(own, 60 + i)[0], atol=1e-6)


def test_the_evidence_of_several_targets_with_uneven_noise_has_its_slope():
    def misfit(theta):
        k, noise = system(SPACE.values(theta))
        a = (k + np.diag(noise))[:40, :40]
        volume = np.linalg.slogdet(2 * np.pi * a)[1]
        return (1.5 * volume + np.sum(Y[:40] * np.linalg.solve(a, Y[:40]))) / 2

    x = SETTING.columns(ROWS.views)
    problem = evidence.Problem(x, 0 * x, Y, TOLD.excess, ROWS.scale.typical, False, 1.5)
    objective = evidence.of(problem.take(np.arange(40)), x[:40], 1)
    found = jax.jit(lambda theta: objective(SPACE.at, theta, None)[0])(PRIOR.centre)
    assert found.value == pytest.approx(misfit(PRIOR.centre))
    slope = optimize.approx_fprime(PRIOR.centre, misfit, 1e-7)
    chex.assert_trees_all_close(found.gradient[1:], slope[1:], atol=1e-3)


@pytest.mark.parametrize(("mean", "variance"), [(0.0, 0.05), (0.4, 0.2), (-0.5, 0.1)])
def test_a_site_gives_the_moments_of_the_logistic_posterior(mean, variance):
    cavity = Moments(np.array([[mean]]), np.array([variance + 1]), np.ones(1))
    told = odds.sites(cavity, np.zeros(1, int), np.full(2, 0.5))[0]
    site = odds.NOISE**2 * (1 + told.excess[0])
    found = (mean * site + told.y[0, 0] * variance) / (site + variance)
    f = np.linspace(-5, 5, 4001)
    density = stats.norm.pdf(f, mean, variance**0.5) * special.expit(3 * 2**0.5 * f)
    truth = np.average(f, weights=density)
    assert found == pytest.approx(truth, abs=0.06 * variance**0.5)
    spread = np.average((f - truth) ** 2, weights=density)
    assert 1 / (1 / site + 1 / variance) == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize(
    ("days", "cycles"),
    [
        (np.arange(24) * 30.44, ["year"]),
        (np.arange(20) * 30.44, []),
        (np.arange(30) * 365.25, []),
        (np.arange(150) * 7.0, ["year"]),
        (np.arange(60.0), ["week"]),
        (np.arange(72) / 24, ["day"]),
        (np.arange(20_000) / 24, ["year", "week", "day"]),
        (np.array([np.nan, 1.0]), []),
    ],
)
def test_a_date_has_the_cycles_that_its_rows_cover_twice(days, cycles):
    assert [name for _, name in seasons.of(days[:, None], [0])] == cycles


def test_shares_are_shapley_values():
    def answer(x):
        return (3 * x[:, 0] + x[:, 1] * x[:, 2])[:, None]

    rows = np.random.default_rng(1).normal(size=(500, 4))
    queries = np.array([[1.0, 2, 2, 5], [-1, 0, 3, 0]])
    shares, baseline = explanation.shares(answer, rows, queries)
    chex.assert_trees_all_close(shares.sum(1) + baseline, answer(queries))
    truth = np.array([[3.0, 2, 2, 0], [-3, 0, 0, 0]])
    chex.assert_trees_all_close(shares[..., 0], truth, atol=0.45)
    found = explanation.importances(answer, rows)
    assert (
        found[0] > 0.5
        and found[3] == 0
        and found[1] == pytest.approx(found[2], rel=0.3)
    )
