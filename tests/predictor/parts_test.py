"""The encoder and the distribution's parts, against SciPy or a derivation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats

from ppd_icl.fit import hamiltonian
from ppd_icl.fit.objectives import Local, Objective
from ppd_icl.fit.space import Range, Space
from ppd_icl.histogram import Histogram
from ppd_icl.predictor.adaptive import copies, labels, stacking
from ppd_icl.predictor.adaptive.encoder import RANKS, TAMED, VALUES, Encoder
from ppd_icl.predictor.adaptive.warp import Warp, bend_ends
from ppd_icl.tables.missing import Filler

pytestmark = pytest.mark.usefixtures("x64")


def test_a_histogram_with_an_atom_agrees_with_scipy():
    edges, masses = np.array([-2.0, 0, 0, 1, 4]), np.array([0.1, 0.3, 0.4, 0.2])
    found = Histogram(edges[None], masses[None], np.zeros(1))
    rest = stats.rv_histogram(([1, 4, 2], [-2, 0, 1, 4]), density=False)

    def cdf(y):
        return 0.7 * rest.cdf(y) + 0.3 * (y >= 0)

    for y in -3, -1, 0, 0.5, 5:
        crps = integrate.quad(
            lambda t, y=y: (cdf(t) - (t >= y)) ** 2, -4, 6, points=[0, y]
        )
        each = found.cdf(y), found.survival(y), found.crps(y)
        np.testing.assert_allclose(
            np.ravel(each), [cdf(y), 1 - cdf(y), crps[0]], atol=1e-7
        )
    mean = 0.7 * rest.mean()
    chex.assert_trees_all_close(found.mean[0], mean)
    chex.assert_trees_all_close(found.variance[0], 0.7 * rest.moment(2) - mean**2)
    quantiles = [found.quantile(p)[0] for p in (0.05, 0.1, 0.25, 0.6, 1)]
    np.testing.assert_allclose(quantiles, [-1, 0, 0, 0.5, 4], atol=1e-12)
    logs = [found.log_density(y)[0] for y in (0, 2, 9)]
    np.testing.assert_allclose(logs, [np.log(0.3), np.log(0.2 / 3), -np.inf])


def test_a_histogram_of_whole_numbers_agrees_with_scipy():
    edges, masses = np.array([-1.5, 1.5, 1.5, 2.5, 6.5]), np.array([0.3, 0, 0.5, 0.2])
    found = Histogram(edges[None], masses[None], np.ones(1))
    values, p = np.arange(-1, 7), np.array([0.1] * 3 + [0.5] + [0.05] * 4)
    oracle, pairs = stats.rv_discrete(values=(values, p)), abs(values[:, None] - values)
    np.testing.assert_allclose([found.mean[0], found.variance[0]], oracle.stats())
    for y in -4, -1, 0.3, 2, 2.5, 5, 9:
        each = found.cdf(y), found.probability(y), found.crps(y)
        truth = oracle.cdf(y), oracle.pmf(y), p @ abs(values - y) - p @ pairs @ p / 2
        np.testing.assert_allclose(np.ravel(each), truth, atol=1e-12)
    for level in 0.01, 0.15, 0.5, 0.87, 0.99:
        assert found.quantile(level)[0] == oracle.ppf(level)


@pytest.mark.parametrize("seed", range(12))
def test_each_label_lies_in_its_bin_and_an_atom_has_its_own(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(2, 10.0 ** rng.integers(3), rng.integers(2, 900))
    y = [y, y.round(), y.clip(0), y.round() / 2, rng.permutation(600) % 50 / 3][
        seed % 5
    ]
    scale, found = labels.of(y)
    low, high = scale.edges[found.bin], scale.edges[found.bin + 1]
    assert np.all(np.diff(scale.edges) >= 0) and np.all((low <= y) & (y <= high))
    assert np.all((high - low)[found.is_atom] == scale.step)
    assert np.all((high > low)[~found.is_atom])


def test_a_long_tail_is_tamed_and_a_normal_column_is_not():
    z = np.random.default_rng(0).normal(size=(500, 2))
    x = np.column_stack([z[:, 0], np.exp(2 * z[:, 1])])
    views = Encoder(x, z[:, 0], [], 0).rows.views[..., :2]
    chex.assert_trees_all_close(views[:, VALUES], stats.zscore(x))
    chex.assert_trees_all_close(views[:, TAMED, 0], views[:, VALUES, 0], atol=1e-6)
    assert np.corrcoef(views[:, TAMED, 1], z[:, 1])[0, 1] > 0.99
    chex.assert_trees_all_close(
        views[:, RANKS], stats.zscore(stats.rankdata(x, axis=0)), atol=1e-4
    )


def test_copies_are_set_aside_only_where_luck_cannot_explain_them():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 2)), rng.normal(size=200)
    for count, low, high in (200, 0, 0), (30, 0.9, 1):
        index = np.r_[:200, :count]
        kept, chance = copies.distinct(x[index], y[index])
        assert list(kept) == list(range(200)) and low <= chance <= high
    # Labels agree at most sites, since the first feature nearly decides them.
    x = np.round(2 * rng.normal(size=(2000, 2)))
    for y in x[:, 0] + 0.5 * rng.normal(size=2000) > 0, rng.random(2000) < 0.02:
        kept, chance = copies.distinct(x, 1.0 * y)
        assert len(kept) == 2000 and chance == 0


def test_stacking_finds_the_best_weights_and_drops_a_useless_part():
    y = np.random.default_rng(0).normal(0, 1, 200) + 3 * (np.arange(200) < 50)
    p = stats.norm.pdf(y[:, None], [0, 3, 20])
    best = optimize.minimize_scalar(
        lambda w: -np.log(p[:, :2] @ [w, 1 - w]).sum() - np.log(w * (1 - w)),
        bounds=(0.01, 0.99),
    )
    found = stacking.stack(p, np.array([1, 1, -0.25]))
    assert found[0] == pytest.approx(best.x, abs=1e-4) and found[2] == 0


def test_the_pool_has_the_least_square_among_weights_that_sum_to_one():
    noise = np.random.default_rng(0).normal(size=(2, 50_000))
    found = stacking.pool(np.array([noise[0], 2 * noise[1], 3 * noise[0]]))
    chex.assert_trees_all_close(found, np.array([0.8, 0.2, 0]), atol=0.01)


def test_the_warp_runs_from_no_transform_to_the_logarithm():
    y = np.geomspace(2, 500, 9)
    t = (y - 2) / 498
    chex.assert_trees_all_close(Warp(0.0)(t), t, atol=1e-5)
    chex.assert_trees_all_close(Warp(np.log(250))(t), np.log(y / 2) / np.log(250))


@pytest.mark.parametrize("bend", [-4.0, 0.0, 6.0])
def test_the_warp_has_its_inverse_and_its_slope_beyond_the_labels_too(bend):
    warp, t = Warp(bend, 0.3, 0.2), jnp.array([-50, -0.1, 0.2, 0.9, 1.1, 1e4])
    chex.assert_trees_all_close(warp.inverse(warp(t)), t, rtol=1e-8)
    chex.assert_trees_all_close(jnp.exp(warp.log_slope(t)), jax.vmap(jax.grad(warp))(t))


def test_ties_at_an_end_limit_the_bend():
    t = np.linspace(0, 1, 101)
    assert bend_ends(t)[1] == pytest.approx(np.log(51))
    assert bend_ends(np.where(t < 0.4, 0, t))[1] == pytest.approx(np.log(2.25))


class Gamma(Objective):
    """θ is the log of a gamma variable of shape 3, which is skewed."""

    def __call__(self, at, theta, memory):
        return Local(jnp.sum(jnp.exp(theta) - 3 * theta), jnp.exp(theta) - 3, 0), None


def test_the_sampler_draws_from_its_target():
    space = Space((), {}, {"size": Range(np.ones(2), (1e-9, 1e9))}, False)
    start = jnp.full(2, np.log(3)), jnp.eye(2) / 3**0.5, jax.random.key(0)
    found = np.exp(hamiltonian.draws(Gamma(), space, *start, 4000))
    assert found.shape == (4000, 2)
    assert stats.kstest(found.ravel(), stats.gamma(3).cdf).statistic < 0.025


def test_a_missing_cell_is_filled_from_its_conditional_distribution():
    rng = np.random.default_rng(0)
    covariance = np.array([[1, 0.9, 0], [0.9, 1, 0.2], [0, 0.2, 1]])
    x = rng.multivariate_normal(np.zeros(3), covariance, 4000)
    x[x[:, 0] > 0.5, 1] = np.nan  # The cells that are left are no fair sample.
    filler = Filler.of(x, rng)
    chex.assert_trees_all_close(filler.covariance, covariance, atol=0.08)
    values = [np.linspace(-5, 5, 1001)] * 2 + [np.array([-1.0, 1])]
    ways = filler.completed(np.array([[1, np.nan, 0], [1, 1, np.nan]]), values)
    found = ways[:, 0, 1].mean(), ways[:, 0, 1].std()
    chex.assert_trees_all_close(found, (0.9, 0.15**0.5), atol=0.05)
    assert set(ways[:, 1, 2]) == {-1, 1} and np.all(ways[:, :, 0] == 1)
