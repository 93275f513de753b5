"""Each part of the adaptive estimator, against SciPy, scikit-learn or a derivation."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats
from scipy.spatial import distance
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

from ppd_icl import GP, Context, Normal, kernels
from ppd_icl.adaptive import kinds, moments, residuals
from ppd_icl.adaptive.design import Design
from ppd_icl.adaptive.labels import Labels
from ppd_icl.adaptive.search import _warped
from ppd_icl.adaptive.stacked import Part, Stacked, stack
from ppd_icl.adaptive.warp import Warp, bend_ends
from ppd_icl.fit import hamiltonian, maximize
from ppd_icl.fit.objectives import Local, Objective, Warped
from ppd_icl.fit.space import Range, Space
from ppd_icl.kernels.formula import Formula
from ppd_icl.tables.missing import Filler

pytestmark = pytest.mark.usefixtures("x64")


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


def test_tied_labels_stand_for_cells_and_a_zero_for_all_below():
    low, high = Labels(np.array([0.0, 0, 2, 3, 10])).cells
    chex.assert_trees_all_close(high, np.array([0.05, 0.05, 0.25, 0.35, 1.05]))
    assert low[0] < -1e5 and low[2] == pytest.approx(0.15)
    assert np.ptp(Labels(np.array([1.0, 2, 4])).cells, axis=0).max() < 1e-6


def test_a_part_is_johnsons_su():
    part, value = Part(0.4, 1.5, 0.8), np.array([-30, -1, 0.5, 8])
    oracle = stats.johnsonsu(0, 1 / 0.8, 0.4, 1.5 / 0.8)
    chex.assert_trees_all_close(part.log_density(value), oracle.logpdf(value))
    mass = oracle.cdf(value + 1) - oracle.cdf(value)
    chex.assert_trees_all_close(jnp.exp(part.log_mass(value, value + 1)), mass)
    wider = jax.tree.map(float, part.widened(2.0))
    found = stats.johnsonsu(0, 1 / wider.tail, 0, wider.scale / wider.tail)
    assert found.var() == pytest.approx(oracle.var() + 2)


@pytest.mark.parametrize("below", [(1.0, 0.0), (0.01, 0.0), (0.01, 0.99)])
def test_every_summary_of_the_stack_agrees_with_its_density(below):
    parts = Part(*np.array([[[-1.5, 0.5]], [[0.6, 0.3]], [[0.3, 0.9]]]))
    warps = Warp(*np.array([[[3.0, -1]], [[0.4, 0.5]], [[0.25, 0.3]]]))
    stacked = Stacked(np.array([[0.7, 0.3]]), parts, warps, 0.1, 5.0, *below)

    @jax.jit
    def each(y):
        def one(y):
            return jnp.exp(stacked.log_density(y)), stacked.cdf(y), stacked.survival(y)

        return jax.tree.map(jnp.ravel, jax.vmap(one)(y[:, None]))

    y = 0.02 * np.sinh(np.linspace(-12, 12, 40_000))
    density, cdf, survival = map(np.asarray, each(y))
    atom = cdf[20_000] - cdf[19_999] if below[1] else 0
    assert not atom or atom > 0.05

    def expected(values, at_zero):
        return integrate.trapezoid(density * values, y) + atom * at_zero

    own = integrate.cumulative_trapezoid(density, y, initial=0) + atom * (y > 0)
    chex.assert_trees_all_close((cdf, survival), (own, 1 - own), atol=2e-5)
    mean = expected(y, 0)
    truth = mean, expected((y - mean) ** 2, mean**2)
    found = jax.jit(lambda s: (s.mean[0], s.variance[0]))(stacked)
    chex.assert_trees_all_close(found, truth, rtol=1e-4)
    crps = integrate.trapezoid((cdf - (y > 1.3)) ** 2, y)
    assert jax.jit(stacked.crps)(np.full(1, 1.3))[0] == pytest.approx(crps, rel=1e-3)
    levels = np.array([1e-5, 0.03, 0.3, 0.99])
    found = jax.jit(jax.vmap(stacked.quantile))(levels).ravel()
    truth = y[np.searchsorted(cdf, levels)]
    chex.assert_trees_all_close(found, truth, rtol=2e-3, atol=2e-5)
    assert below[0] == 1 or found[1] >= 0
    if atom:
        assert each(np.zeros(1))[0][0] == pytest.approx(atom, rel=0.02)


def test_stacking_finds_the_best_weights():
    y = np.random.default_rng(0).normal(0, 1, 200) + 3 * (np.arange(200) < 50)
    p = stats.norm.pdf(y[:, None], [0, 3])
    best = optimize.minimize_scalar(
        lambda w: -np.log(p[:190] @ [w, 1 - w]).sum() - np.log(w * (1 - w)),
        bounds=(0.01, 0.99),
    )
    assert stack(np.log(p), np.arange(200) < 190)[0] == pytest.approx(best.x, abs=1e-4)


@pytest.mark.parametrize("rows", [1, 5])
def test_the_stepped_kernel(rows):
    x, y, scales = *np.random.default_rng(0).normal(size=(2, 5, 3)), np.arange(1.0, 4)
    truth = np.exp(-distance.cdist(x[:rows], y, "cityblock", w=scales))
    found = kernels.scaled_gram(kernels.manhattan, x[:rows], y, scales)
    chex.assert_trees_all_close(found, truth)


def test_the_objective_with_a_transform_and_missing_cells_is_its_derivation():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=(12, 2)), np.linspace(0, 1, 12) ** 2
    x[[2, 5], [0, 1]] = np.nan
    design = Design.of(x, [], rng)
    space = kinds.space_for(kinds.KINDS["stepped"], design.columns, (-9, 9))
    rows, theta = design.rows(True), rng.normal(0, 0.5, len(space.names))

    def misfit(theta):
        v, (u, sds, marks) = space.values(theta), np.split(rows[:, :9], 3, 1)
        near = distance.cdist(u, u, "cityblock", w=1 / v["lengthscale"])
        a = v["amplitude"] ** 2 * np.exp(-near) + 1
        a += u @ u.T / v["trend.lengthscale"] ** 2
        a += marks @ marks.T / v["holes.lengthscale"] ** 2
        a += np.diag(v["noise"] ** 2 + np.sum((sds / v["bars.lengthscale"]) ** 2, 1))
        gain = np.expm1(v["bend"])
        bent = np.log1p(gain * t) / v["bend"]
        slopes = gain / (v["bend"] * (1 + gain * t) * bent.std())
        density = stats.multivariate_normal(cov=a).logpdf(stats.zscore(bent))
        return -density - np.log(slopes).sum()

    objective = Warped(maximize.padded(Context(rows, t)), _warped)
    found = jax.jit(lambda theta: objective(space.at, theta, None)[0])(theta)
    assert found.value == pytest.approx(misfit(theta))
    slope = optimize.approx_fprime(theta, misfit, 1e-7)
    chex.assert_trees_all_close(found.gradient, slope, atol=1e-4)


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


def test_rows_left_out_of_the_cache_are_rows_left_out_of_the_gp():
    rng = np.random.default_rng(0)
    x, y, noises = rng.normal(size=(11, 2)), rng.normal(size=11), np.array([0.3, 0.7])
    gps = GP(np.ones((2, 1)), np.ones(2), noises)
    rows = Context(np.pad(x, ((0, 1), (0, 0))), np.pad(y, (0, 1)), np.arange(12) < 11)

    @jax.jit
    def both(gps, rows):
        read = moments.read(gps, rows, 1.0, 14, 4, None)
        return moments.left_out(read), moments.at(read, x[:3] / 2)

    def exact(noise, kept, queries):
        model = GaussianProcessRegressor(RBF() + WhiteKernel(noise**2), optimizer=None)
        return model.fit(x[kept], y[kept]).predict(queries, return_std=True)

    left_out, asked = both(gps, rows)
    for i in (0, 6, 10):
        each = [exact(noise, np.arange(11) != i, x[i, None]) for noise in noises]
        mean, sd = np.array(each)[..., 0].T
        w = 1 / stats.norm.pdf(y[i], mean, sd)
        centre = np.average(mean, weights=w)
        truth = centre, np.average(sd**2 + (mean - centre) ** 2, weights=w)
        chex.assert_trees_all_close((left_out.mean[i], left_out.variance[i]), truth)
    mean, sd = np.stack([exact(noise, slice(None), x[:3] / 2) for noise in noises], 1)
    truth = Normal(mean.mean(0), np.mean(sd**2, 0) + mean.var(0))
    chex.assert_trees_all_close(asked, truth)


def test_the_attention_to_residuals_is_its_formula_and_skips_the_row_itself():
    rng = np.random.default_rng(0)
    x, (y, mean), sd = rng.normal(size=(9, 3)), rng.normal(size=(2, 9)), rng.random(9)
    cells = {"low": y - 0.1, "high": y + 0.1}
    rows = residuals.Residuals(Context(x, y, None, cells), Normal(mean, sd**2))
    space = residuals.space_for(kinds.Columns(3, 0, False))
    v = space.values(rng.normal(0.3, 0.3, len(space.names)))
    log_sd = np.log(sd) - np.log(sd).mean()
    u = np.column_stack([mean, 2 * log_sd, x]) / v["lengthscale"]
    w = np.exp(-distance.cdist(u, u, "sqeuclidean") / 2) - np.eye(9)
    r, normal = abs(y - mean) / sd, (2 / np.pi) ** 0.5
    usual = (10 * normal + r.sum()) / 19
    size = (v["sink"] * usual + w @ r) / (normal * (v["sink"] + w.sum(1)))
    scale = sd * size * np.exp((v["power"] - 1) * log_sd)
    factor = v["factor"] * np.exp(-(v["tail"] ** 2) / 3)
    truth = Part(mean + v["shift"] * scale, factor * scale, v["tail"] + 0 * y)
    kernel = Formula(space.terms, v)
    chex.assert_trees_all_close(jax.jit(type(rows).each_own)(rows, kernel)[0], truth)
    far = dataclasses.replace(rows.left_out, variance=4 * sd.max() ** 2 + 0 * sd)
    found, twice = (
        rows.part(kernel, x + 99, Normal(mean, k * far.variance)) for k in (1, 4)
    )
    chex.assert_trees_all_close(twice.scale, 2 * found.scale)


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
