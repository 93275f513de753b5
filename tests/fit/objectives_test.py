"""Each objective's value, gradient and curvature, against plain derivations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import padded, problem, slow

from ppd_icl import GP, Context, kernels, likelihoods
from ppd_icl.fit import objectives
from ppd_icl.fit.space import ENDS, Layout, bind, role_of, space_of
from ppd_icl.gp import exact, neighbors
from ppd_icl.kernels import formula

pytestmark = pytest.mark.usefixtures("x64")

_, CONTEXT, _ = problem(n=12, d=4)
# The last column is a category, and two rows coincide.
X = np.column_stack([CONTEXT.x, np.arange(12) % 3])[[*range(11), 0]]
ROWS = Context(X, CONTEXT.y)
LAYOUT = Layout(list("abcde"), [(i,) for i in range(5)], range(5), np.ones(5), [4])


def cauchy(x, y):
    return 1 / (1 + kernels.squared_distance(x, y))


def point(kernel, is_rotated=False):
    space = space_of(*bind(formula.parse(kernel), LAYOUT, 1.0, is_rotated), {})
    moves = np.random.default_rng(0).uniform(-0.3, 0.3, len(space.names))
    return space, jnp.asarray(space.start(0.5, 0.5) + moves)


@jax.jit
def local(objective, space, theta):
    return objective(space.at, theta, objective.memory(jnp))[0]


@jax.jit
def by_definition(space, theta):
    """Through the lifted features, which share no derivative rule with the fit."""

    def system(theta):
        gp = space.at(theta)[0]
        lifted = gp.replace(kernel=gp.kernel.lifted())
        return exact.system(lifted, Context(gp.kernel.features(jnp.asarray(X)), ROWS.y))

    def value(theta):
        zeros = jnp.zeros(12)
        return -jax.scipy.stats.multivariate_normal.logpdf(ROWS.y, zeros, system(theta))

    a = jnp.linalg.solve(system(theta), ROWS.y)
    v = jax.jacfwd(lambda theta: system(theta) @ a)(theta)
    curvature = v.T @ jnp.linalg.solve(system(theta), v) / 2
    return objectives.Local(*jax.value_and_grad(value)(theta), curvature)


@pytest.mark.parametrize(
    "kernel",
    ["matern12+periodic(a)*linear(b)", *slow("rbf", "matern52*rbf(c)", cauchy)],
)
def test_the_closed_form_with_padding_is_its_definition(kernel):
    space, theta = point(kernel)
    found = local(objectives.ClosedForm(padded(ROWS).cleaned()), space, theta)
    chex.assert_trees_all_close(found, by_definition(space, theta), atol=1e-7)


def test_turned_axes_and_every_other_role_have_their_gradient():
    space, theta = point("matern32(a,b)+periodic(c)", is_rotated=True)
    assert set(map(role_of, space.free)) == set(ENDS) - {"prior_mean"}
    found = local(objectives.ClosedForm(ROWS), space, theta)
    chex.assert_trees_all_close(found, by_definition(space, theta), atol=1e-7)


def test_targets_that_share_a_gp_add_their_objectives():
    (space, theta), y = point("rbf"), np.column_stack([ROWS.y, ROWS.y[::-1]])
    both, *each = (
        local(objectives.ClosedForm(Context(X, labels)), space, theta)
        for labels in (y, *y.T)
    )
    chex.assert_trees_all_close(both, each[0] + each[1], atol=1e-9)


def test_with_all_earlier_rows_the_chain_rule_is_the_marginal_likelihood():
    (space, theta), y, terms = point("matern12"), ROWS.y, np.arange(4, 12)
    groups = neighbors.gather(X, y, 0 * y, terms, neighbors.earlier(X, terms, 20))
    first = objectives.ClosedForm(Context(X[:4], y[:4]))
    chain = objectives.ChainRule(neighbors.in_batches(groups), 1, first)
    found = local(chain, space, theta)
    chex.assert_trees_all_close(found[:2], by_definition(space, theta)[:2], atol=1e-7)
    assert np.linalg.eigvalsh(found.curvature).min() > -1e-9


def test_propagation_on_one_row_is_the_integral():
    f = np.linspace(-30, 30, 20_001)
    mass = special.softmax(-(f**2) / 18) * special.expit(f + 1)
    one = Context(np.zeros((1, 1)), np.ones(1))
    objective = objectives.Propagated(likelihoods.BERNOULLI, one)

    @jax.jit
    def value(theta):
        at = lambda theta: (GP(1.0, theta[0], theta[1]), theta[2])  # noqa: E731
        return objective(at, theta, objective.memory(jnp))[0].value

    assert value(jnp.array([3.0, 1, 1])) == pytest.approx(-np.log(mass.sum()), abs=1e-6)


def test_propagations_gradient_is_that_of_its_value():
    rows = problem()[1].replace(extra={"censored": np.resize([0.0, -1, 1], 12)})
    objective = objectives.Propagated(likelihoods.NORMAL, rows)

    @jax.jit
    def at(theta):
        gp = lambda v: (GP(v[:2], v[2], v[3]), v[4])  # noqa: E731
        return objective(gp, theta, objective.memory(jnp))[0]

    here = np.array([0.8, 1.3, 1.2, 0.5, 0.3])
    differences = [(at(here + h)[0] - at(here - h)[0]) / 2e-3 for h in 1e-3 * np.eye(5)]
    np.testing.assert_allclose(at(here).gradient, differences, rtol=0.01, atol=2e-3)
