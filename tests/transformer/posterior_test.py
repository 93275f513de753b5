"""`condition`: a posterior that JAX can transform, against the exact GP."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle, padded, problem

import ppd_icl
from ppd_icl import Context, Head, Layer, condition, newton_schulz, repeat
from ppd_icl.gp import exact
from ppd_icl.transformer import literal

pytestmark = pytest.mark.usefixtures("x64")

# 21 rows are 11 spans of 2, so some panels hold two spans, and the last is cut.
GP, CONTEXT, QUERIES = problem(n=21)
BUILDS = {
    "spans": lambda gp: newton_schulz(gp, 12, rows=2, span=2),
    "one span": lambda gp: newton_schulz(gp, 12, rows=21),
    "no cache": lambda gp: ppd_icl.richardson(gp, 3000, 1.0),
}


@pytest.mark.parametrize("name", BUILDS)
def test_gradients_in_queries_labels_and_hyperparameters_are_the_exact_gps(name):
    rows = padded(CONTEXT, 2)

    def ours(gp, y, queries):
        return condition(BUILDS[name](gp), rows.replace(y=y))(queries)

    def theirs(gp, y, queries):
        return exact.posterior(gp, rows.replace(y=y), queries)

    def slopes(function):
        score = lambda *a: function(*a).log_density(jnp.arange(3.0)).sum()  # noqa: E731
        return jax.jit(jax.value_and_grad(score, (0, 1, 2)))(GP, rows.y, QUERIES)

    chex.assert_trees_all_close(slopes(ours), slopes(theirs), atol=1e-9)


def test_it_is_a_pytree_that_is_jitted_and_mapped_over_tasks():
    tasks = [problem(n=21, seed=seed) for seed in range(2)]
    gps, contexts, queries = jax.tree.map(lambda *a: np.stack(a), *tasks)
    many = jax.vmap(lambda gp, rows: condition(BUILDS["spans"](gp), rows))(
        gps, contexts
    )
    found = jax.vmap(lambda posterior, at: posterior(at))(many, queries)
    truth = jax.tree.map(lambda *a: np.stack(a), *(oracle(*task) for task in tasks))
    chex.assert_trees_all_close(found, truth)

    first = jax.tree.map(lambda a: a[0], many)
    assert isinstance(first, ppd_icl.Posterior)
    chex.assert_trees_all_close(jax.jit(first)(queries[0]), oracle(*tasks[0]))


def reads_labels(gp):
    """Cached weights in which the labels reach `s`, and through a gate `z`."""
    weights = newton_schulz(gp, 3)
    layers = [
        Layer((Head({"s": {"label": 0.1}}),)),
        Layer((Head(skip={"z": {"z": 0.1}}, gate={"z": {"s": 1}}),)),
    ]
    blocks = *weights.reading, repeat(layers, on="context"), *weights.answering
    return weights.replace(blocks=blocks, channels=(*weights.channels, "s"))


@pytest.mark.parametrize(
    "build",
    [
        lambda gp: newton_schulz(gp, 4, span=8),
        lambda gp: ppd_icl.richardson(gp, 3),
        reads_labels,
    ],
)
def test_several_targets_get_what_each_would_alone(build):
    y = np.column_stack([CONTEXT.y, CONTEXT.x[:, 0]])
    found = condition(build(GP), Context(CONTEXT.x, y))(QUERIES)
    each = [literal.forward(build(GP), Context(CONTEXT.x, own), QUERIES) for own in y.T]
    expected = jax.tree.map(lambda *a: np.stack(a, 1), *map(ppd_icl.moments, each))
    chex.assert_trees_all_close(found, expected)


def test_several_targets_share_one_cache():
    def cache(y):
        return jax.eval_shape(
            condition, BUILDS["spans"](GP), Context(CONTEXT.x, y)
        ).cache

    one, five = cache(CONTEXT.y), cache(np.zeros((21, 5)))
    chex.assert_trees_all_equal_shapes(one.channels["z"], five.channels["z"])
    with pytest.raises(AssertionError, match="Chex"):
        ppd_icl.forward(BUILDS["spans"](GP), Context(CONTEXT.x, CONTEXT.x), QUERIES)


def test_a_users_kernel_gets_full_precision_in_its_own_matmul():
    gp = GP.replace(kernel=lambda x, y: (1 + x @ y.T) ** 2)

    def everywhere(gp, rows, queries):
        cached = condition(newton_schulz(gp, 3, span=8), rows)(queries)
        each = (
            e.forward(ppd_icl.jacobi(gp, 3), rows, queries) for e in (ppd_icl, literal)
        )
        return cached, [*each], exact.posterior(gp, rows, queries), gp.variance(queries)

    text = jax.jit(everywhere).lower(gp, CONTEXT, QUERIES).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "HIGHEST" not in jax.jit(gp.kernel).lower(QUERIES, QUERIES).as_text()
