"""The audit of a cache that is wrong on purpose, so that each term of it is needed."""

import jax
import numpy as np
import pytest
from scipy import stats
from support import oracle, problem

from ppd_icl import Context, condition, newton_schulz
from ppd_icl.certify import audit
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.solvers import audited
from ppd_icl.support import sharding
from ppd_icl.transformer.cache import Triangle

pytestmark = pytest.mark.usefixtures("x64")

GP, CONTEXT, QUERIES = problem(n=24, q=16)
Y = np.column_stack([CONTEXT.y, 30 * CONTEXT.x[:, 0]])


def judged(damage, is_last=False, tolerance=1e-9):
    """The true errors and their bounds, with Zᵀ changed by `damage`."""
    weights = newton_schulz(GP, 13, span=8)
    weights = weights.replace(readout=weights.readout | {"variance": {"variance": 1.0}})
    read = condition(weights, Context(CONTEXT.x, Y, np.ones(24, bool)))
    z = damage(np.array(read.cache.channels["z"].dense()))
    panels = Triangle(tuple(z[stop - 8 : stop, :stop] for stop in (8, 16, 24)))
    cache = read.cache.replace(
        channels=read.cache.channels | {"z": panels},
        pooled={("z", "label"): (z @ Y).T[:, None]},
    )
    accuracy, host = Accuracy(tolerance, GP.noise**2), sharding.host()
    solver = audited.audited(
        read.replace(cache=cache), GP, CONTEXT.x, accuracy, host, is_last
    )
    found = jax.jit(type(solver).solve)(solver, QUERIES)
    each = [oracle(GP, Context(CONTEXT.x, y), QUERIES) for y in Y.T]
    truth = jax.tree.map(lambda *a: np.stack(a, 1), *each)
    gaps = (
        abs(found.mean - truth.mean),
        abs(found.variance + GP.noise**2 - truth.variance),
    )
    return np.array(gaps), np.array(found.errors)


def jostled(z):
    return z * (1 + 1e-3 * np.random.default_rng(1).standard_normal(z.shape))


@pytest.mark.parametrize("damage", [lambda z: 0.99 * z, lambda z: 1.01 * z, jostled])
@pytest.mark.parametrize("is_last", [False, True])
def test_the_audit_bounds_both_moments_of_each_target(damage, is_last):
    gaps, bounds = judged(damage, is_last)
    assert np.all(gaps <= bounds) and np.median(gaps) > 1e-4
    assert np.median(gaps[0] / bounds[0]) > 0.3  # The mean's bound is close too.


def test_the_second_look_finds_the_variances_error_itself():
    gaps, bounds = judged(jostled, True)
    assert (
        np.median(gaps[1] / bounds[1])
        > 0.9
        > 0.3
        > np.median(gaps[1] / judged(jostled)[1][1])
    )


def test_weighted_probes_are_closer_where_late_spans_lean_on_the_first(monkeypatch):
    def leaning(z):
        z[16:] += 1e-4 * z[:8]
        return z

    monkeypatch.setattr(audit, "second_look", lambda *inputs: np.inf + inputs[-1])
    jax.clear_caches()
    (gaps, plain), (_, closer) = judged(leaning), judged(leaning, True)
    jax.clear_caches()
    assert np.all(gaps <= closer) and np.median(closer[1] / plain[1]) < 0.7


def test_a_ruined_cache_gets_no_bound():
    assert np.isinf(judged(lambda z: 0.5 * z)[1]).all()


def test_the_probes_fail_as_rarely_as_it_says():
    assert stats.chi2.cdf(audit._LEAST_CHI2, audit.PROBES) < 1e-10
    assert audit.draw_probes(2000).var() == pytest.approx(
        1 / audit._LEAST_CHI2, rel=0.02
    )
