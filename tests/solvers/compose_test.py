"""Neighbours, kriging and mixtures wrap any `condition`: here, the public one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special
from support import oracle, ordinary_kriging, problem, sklearn_gp

import ppd_icl
from ppd_icl import Context, Normal, kernels, newton_schulz
from ppd_icl.bounds import MomentErrors
from ppd_icl.solvers import kriging, mixture, neighbors
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.transformer.cache import Triangle

pytestmark = pytest.mark.usefixtures("x64")

GP, CONTEXT, QUERIES = problem(n=14, q=4)
ROWS = Context(CONTEXT.x, CONTEXT.y[:, None])


def with_constant(x, y):
    """RBF, weighted by the third feature, plus the constant 1."""
    return x[:, 2:] * y[:, 2:].T * kernels.rbf(x[:, :2], y[:, :2]) + 1


def lifted(x):
    return np.column_stack([x, np.ones(len(x))])


WIDE = GP.replace(lengthscale=np.append(GP.lengthscale, 1), kernel=with_constant)
ALONE = np.array([True, True, False])


def plain(gp):
    return Partial(ppd_icl.condition, newton_schulz(gp, 13, rows=32))


def nearest(query, count=6):
    return np.argsort(np.sum(((CONTEXT.x - query) / GP.lengthscale) ** 2, 1))[:count]


def test_kriging_is_ordinary_kriging_from_one_cache():
    rows = ROWS.replace(x=lifted(CONTEXT.x))
    solver = kriging.condition(plain(WIDE), 1.2, ALONE, rows)
    mean, covariance = ordinary_kriging(GP, CONTEXT.x, CONTEXT.y, QUERIES)
    found = jax.tree.map(np.ravel, solver(lifted(QUERIES)))
    chex.assert_trees_all_close(found, Normal(mean, np.diag(covariance) + 0.25))
    parts = jax.tree.leaves(solver, is_leaf=lambda part: isinstance(part, Triangle))
    assert [a.panels[0].shape for a in parts if isinstance(a, Triangle)] == [(14, 14)]


def test_neighbours_wrap_kriging_and_can_be_differentiated():
    inner = Partial(kriging.condition, plain(WIDE), 1.2, ALONE)
    solver = neighbors.condition(inner, WIDE, 6, ROWS.replace(x=lifted(CONTEXT.x)))

    def truth(query):
        near = nearest(query)
        return ordinary_kriging(GP, CONTEXT.x[near], CONTEXT.y[near], query[None])[0][0]

    total = jax.value_and_grad(lambda queries: solver(queries).mean.sum())
    value, slopes = total(lifted(QUERIES))
    step = np.array([1e-6, 0])
    assert value == pytest.approx(sum(map(truth, QUERIES)))
    numeric = [(truth(q + step) - truth(q - step)) / 2e-6 for q in QUERIES]
    np.testing.assert_allclose(slopes[:, 0], numeric, atol=1e-6)


def test_a_mixture_weighs_any_conditions_by_their_evidence():
    gps = [GP, GP.replace(noise=0.9)]
    evidence = np.array(
        [sklearn_gp(gp, CONTEXT).log_marginal_likelihood() for gp in gps]
    )
    inners = jax.tree.map(lambda *a: jnp.stack(a), *map(plain, gps))
    found = mixture.condition(inners, evidence, ROWS)(QUERIES)
    means = np.array([oracle(gp, CONTEXT, QUERIES).mean for gp in gps])
    np.testing.assert_allclose(found.mean[:, 0], special.softmax(evidence) @ means)


class Off(Solver):
    """Four means and a variance, with one of them off by just what it admits."""

    def __init__(self, place, size):
        self.shift = np.zeros((2, 2, 2))
        self.shift[place] = size

    def solve(self, queries, joint=False):
        moments = np.array([[[0.7, 0.4], [0.9, 0.8]], [[0.3, 0.3], [0.1, 0.1]]])
        counts = np.ones(2, int)
        errors = MomentErrors(*abs(self.shift))
        return Solution(*jnp.asarray(moments + self.shift), errors, counts, counts)


@pytest.mark.parametrize("size", [0.05, -0.05])
@pytest.mark.parametrize(
    "place", [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0)]
)
def test_krigings_bound_covers_an_error_in_each_of_its_parts(place, size):
    truth, found = (
        kriging.Kriged(Off(place, each), 1.2, ALONE).solve(np.zeros((1, 3)))
        for each in (0, size)
    )
    gaps = abs(np.subtract(found[:2], truth[:2]))
    assert gaps.max() > 0.01
    assert np.all(gaps <= np.array(found.errors) + 1e-12)
    assert np.all(gaps >= 0.8 * np.array(found.errors))


def test_a_mixtures_weights_are_bounded_by_their_gap_to_the_exact_ones():
    gps = [GP, GP.replace(noise=0.9), GP.replace(noise=1e-2)]
    exact = np.array([sklearn_gp(gp, CONTEXT).log_marginal_likelihood() for gp in gps])
    settings, off = jax.tree.map(lambda *a: np.array(a), *gps), exact + [0.3, 0, 0]
    _, weights, errors = mixture.shares(settings, ROWS, off)
    gaps = abs(special.softmax(off) - special.softmax(exact))
    np.testing.assert_allclose(errors, gaps, atol=1e-9)
    assert errors[0] > 1e-3 and weights[2] == errors[2] == 0
