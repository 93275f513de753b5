"""The members, their evidence and the heads, against dense formulas in NumPy."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.spatial import distance

from ppd_icl.predictor.adaptive import ensemble, evidence, heads, priors
from ppd_icl.predictor.adaptive.blocks import partition
from ppd_icl.predictor.adaptive.candidates import Parts
from ppd_icl.predictor.adaptive.encoder import Encoder
from ppd_icl.predictor.adaptive.fit import fit
from ppd_icl.predictor.adaptive.labels import BINS
from ppd_icl.predictor.adaptive.settings import EXTRA, FLOOR, KINDS, Setting

pytestmark = pytest.mark.usefixtures("x64")


def table(n=20):
    """Two numbers, of which one has holes; and a category."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(n, 2)), rng.integers(0, 3, n)])
    x[[2, 5], 0] = np.nan
    return Encoder(x, np.exp(x[:, 1] + 0.3 * rng.normal(size=n)), [2], 0)


def member(name, rows, draws=1):
    """Its space, some θ, its setting there, and its columns."""
    space, prior = priors.of_member(KINDS[name], rows, 0, (-9.0, 9.0))
    moves = np.random.default_rng(1).normal(0, 0.4, (draws, len(prior.centre)))
    moves[:, 0] = 1.0
    thetas = prior.centre + moves * space.is_free
    values = jax.tree.map(lambda *a: np.stack(a), *map(space.values, thetas))
    setting = Setting(KINDS[name], values, np.zeros((64, EXTRA)), space.is_code)
    return space, thetas[0], setting, setting.columns(rows.views, np.zeros((1, EXTRA)))


def covariance(name, v, x, y):
    """Of f, for the columns of `table`: two numbers, a category and a mark."""
    own = slice(EXTRA, EXTRA + 4)
    x, y = x[:, own], y[:, own]
    r = abs(x[:, None] - y).clip(0, [np.inf, np.inf, 1, 1]) / v.lengthscale[own]
    w, t = v.share[own], np.sqrt(3 * np.sum(r**2, 2))
    kernel = {
        "product": np.prod(1 - w + w * (1 + r) * np.exp(-r), 2),
        "stepped": np.exp(-r.sum(2)),
        "round": (1 + t) * np.exp(-t),
        "turned": np.exp(-np.sum(r**2, 2) / 2),
    }[name]
    return v.amplitude**2 * kernel + v.line**2 * x[:, :2] @ y[:, :2].T + 1


def system(name, v, x, rows):
    noise = v.noise**2 + (FLOOR * v.amplitude) ** 2
    return covariance(name, v, x, x) + np.diag(noise + rows.doubts @ v.bar[EXTRA:] ** 2)


EVIDENCE = jax.jit(lambda objective, space, theta: objective(space.at, theta, None)[0])


@pytest.mark.parametrize("name", KINDS)
def test_the_evidence_of_blocks_and_its_slopes_are_their_derivation(name, monkeypatch):
    monkeypatch.setattr(evidence, "BLOCK", 12)
    rows = table().rows
    (space, theta, _, x), t = member(name, rows), rows.scale.unit(rows.labels.y)
    parts = partition(x, 2)
    assert sorted(np.concatenate(parts)) == list(range(20)) and len(parts) == 2

    def misfit(theta):
        v = space.values(theta)
        gain, a = np.expm1(v.bend), system(name, v, x, rows)
        typical = np.log1p(gain * rows.scale.typical)
        y = (np.log1p(gain * t) - typical.mean()) / typical.std()
        each = (
            stats.multivariate_normal(cov=a[np.ix_(i, i)]).logpdf(y[i]) for i in parts
        )
        return -sum(each) - np.log(gain / (1 + gain * t) / typical.std()).sum()

    doubts = np.pad(rows.doubts, ((0, 0), (EXTRA, 0)))
    problem = evidence.Problem(x, doubts, t[:, None], 0 * t, rows.scale.typical, True)
    found = EVIDENCE(evidence.of(problem, x, 2), space, theta)
    assert found.value == pytest.approx(misfit(theta))
    slope = optimize.approx_fprime(theta, misfit, 1e-7)
    chex.assert_trees_all_close(found.gradient, slope, atol=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_a_member_is_the_exact_gp_at_queries_and_at_rows_left_out(name):
    rows = table().rows
    setting, x = member(name, rows, 2)[2:]
    excess = np.where(np.arange(20) == 7, 5.0, 0)
    read, left_out = ensemble.read_member(setting, rows, excess, None)
    t = ensemble.transformed(setting, rows.scale, rows.labels.y)
    y = np.column_stack([t, np.eye(12)[rows.labels.coarse_bin]])

    def exact(draw, kept, at):
        v = jax.tree.map(lambda a: a[draw], setting.values)
        a = system(name, v, x, rows) + np.diag(excess * v.noise**2)
        k = covariance(name, v, at[None], x[kept])[0]
        solved = np.linalg.solve(a[np.ix_(kept, kept)], k)
        prior = covariance(name, v, at[None], at[None])[0, 0] + v.noise**2
        return *solved @ y[kept], prior - k @ solved

    def mixed(each, weights):
        found = np.average(each, 0, weights)
        found[-1] += np.average((each[:, 0] - found[0]) ** 2, weights=weights)
        return found

    for i in 0, 7, 19:
        each = np.array([exact(draw, np.arange(20) != i, x[i]) for draw in (0, 1)])
        truth = mixed(each, 1 / stats.norm.pdf(t[i], each[:, 0], each[:, -1] ** 0.5))
        found = np.append(left_out.means[i], left_out.variance[i])
        chex.assert_trees_all_close(found, truth, atol=1e-6)
    found = jax.device_get(read(rows.views[:1], np.zeros((1, EXTRA)), None))
    truth = mixed(np.array([exact(d, np.arange(20), x[0]) for d in (0, 1)]), None)
    chex.assert_trees_all_close(
        np.append(found.means, found.variance), truth, atol=1e-6
    )


def test_rounding_leaves_the_variance_of_a_steep_trend():
    rows = table().rows
    setting, x = member("turned", rows, 2)[2:]
    steep = {"line": 1e3, "amplitude": 0.01, "noise": 1e-6, "bar": 0}
    steep = {k: 0 * getattr(setting.values, k) + v for k, v in steep.items()}
    setting = dataclasses.replace(setting, values=setting.values._replace(**steep))
    read = ensemble.read_member(setting, rows, np.zeros(20), None)[0]
    found = read(rows.views[:1], np.zeros((1, EXTRA)), None)
    assert 1 <= found.variance[0] / found.noise[0] < 2


def test_each_head_is_its_formula_and_skips_the_row_itself():
    rng, n = np.random.default_rng(0), 50
    mean, t, sd = *rng.normal(size=(2, n)), 0.5 + rng.random(n)
    summary = heads.Summary(mean, sd, rng.dirichlet(np.ones(12), n), rng.random(n))
    rows = Encoder(t[:, None], t, [], 0).rows
    own = heads.Heads.of(summary, rows.labels, t, rows.scale.edges, 64)
    found, leak = (
        np.asarray(own(*own.own(n))),
        summary.leverage * (1 - summary.leverage),
    )

    def scores(features, reach, nearest, least):
        d = distance.cdist(features, features) + np.diag(np.full(n, np.inf))
        widths = (reach * np.sort(d)[:, nearest - 1]) ** 2 + least**2
        return np.exp(-(d**2) / widths[:, None])

    w = scores(mean[:, None], 3, 40, 2 * leak * sd)
    truth = w @ own.values[0, :n] / w.sum(1, keepdims=True)
    chex.assert_trees_all_close(found[:, 1].reshape(n, -1), truth, atol=1e-5)
    like = scores(np.column_stack([mean, 5 * sd]), 0, 1, sd).sum(1, keepdims=True)
    w = scores(summary.bins, 1, 8, leak)
    truth = w @ np.eye(BINS)[rows.labels.bin] / w.sum(1, keepdims=True)
    chex.assert_trees_all_close(found[:, 3, 0], truth * like / (like + 0.3), atol=1e-5)


@pytest.mark.slow
def test_reading_under_jit_gives_the_model_that_the_fit_gave():
    encoder = table()
    fitted = fit(Parts(), encoder.rows, 0)
    queries = encoder.queries(np.array([[0.1, 0.2, 1], [1, -1, 0]]))

    @jax.jit
    def answer(params, rows, queries):
        return ensemble.read(params, rows)(queries).quantile(0.9)

    found = answer(fitted.params, encoder.rows, queries)
    chex.assert_trees_all_close(found, fitted(queries).quantile(0.9), rtol=1e-6)
