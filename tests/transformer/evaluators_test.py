import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest
from support import padded, problem, squash

import ppd_icl
from ppd_icl import (
    FeedForward,
    Head,
    InputError,
    Layer,
    conjugate_gradient,
    kernels,
    momentum,
    repeat,
    richardson,
)
from ppd_icl.certify import residual
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.transformer import dense, literal
from ppd_icl.transformer.cache import Cache
from ppd_icl.transformer.forward import SLOTS

pytestmark = pytest.mark.usefixtures("x64")

SCALES = np.array([[0.7, 1.1], [1.3, 0.4], [1.0, 2.0]])


def every_feature(gp):
    """A layer that uses the parts which no construction combines."""
    heads = (
        Head(
            {"a": {"label": 0.3, "a": 0.1}},
            sink={"one": 2.0},
            mass={"one": 0.1},
            score="label",
            keys="all",
            absolute=True,
        ),
        Head(
            {"r": {"one": 0.2}},
            gate={"r": {"kernel": 1.0}},
            score="kernel",
            keys="query",
        ),
        Head(skip={"a": {"r": 0.5}}),
        Head({"r": {"a": 0.1}}, score=("a", "label")),
        Head({"a": {"label": 0.2}}, keys="self"),
    )
    sublayer = FeedForward(
        squash, ("a", "label", "kernel"), ("r", "a"), np.eye(2, 3) + 0.3
    )
    weights = momentum(gp, 3)
    return dataclasses.replace(
        weights,
        blocks=(*weights.blocks, repeat([Layer(heads, feed_forward=sublayer)], 2)),
    )


CASES = {
    "richardson": (kernels.rbf, lambda gp: richardson(gp, 4)),
    "unnormalized": (
        kernels.matern32,
        lambda gp: richardson(gp, 4, 0.05, normalize=False),
    ),
    "linear": (kernels.linear, lambda gp: richardson(gp, 4)),
    "softmax": (kernels.rbf, lambda gp: richardson(gp, 4, softmax=True, scales=SCALES)),
    "momentum": (kernels.rbf, lambda gp: momentum(gp, 5)),
    "momentum with scales": (kernels.rbf, lambda gp: momentum(gp, 5, scales=SCALES)),
    "conjugate_gradient": (kernels.matern52, lambda gp: conjugate_gradient(gp, 5)),
    "every feature": (kernels.rbf, every_feature),
}


@pytest.mark.parametrize("case", CASES)
def test_literal_equals_shared_in_every_layer_also_when_perturbed(case):
    kernel, build = CASES[case]
    gp, context, queries = problem(kernel)
    rng, weights = np.random.default_rng(0), build(gp)
    perturbed = jax.tree.map(
        lambda w: w + 0.05 * rng.standard_normal(np.shape(w)), weights
    )
    for candidate in (weights, perturbed):
        expected = literal.trace(candidate, context, queries)
        chex.assert_tree_all_finite(expected)
        chex.assert_tree_shape_prefix(expected, (weights.num_layers + 1, 3, 13))
        chex.assert_trees_all_close(
            ppd_icl.trace(candidate, context, queries), expected, rtol=1e-8, atol=1e-10
        )


@pytest.mark.parametrize(
    "case", ["linear", "momentum with scales", "conjugate_gradient"]
)
def test_padding_changes_no_readout(case):
    kernel, build = CASES[case]
    gp, context, queries = problem(kernel)
    expected = ppd_icl.forward(build(gp), context, queries).readout
    for evaluator in (ppd_icl, literal):
        found = evaluator.forward(build(gp), padded(context), queries).readout
        chex.assert_trees_all_close(found, expected, rtol=1e-9)


@pytest.mark.parametrize("q", [4, 2 * SLOTS + 3])
def test_both_evaluators_stop_each_query_at_the_same_step(q):
    gp, context, queries = problem(q=q)
    queries[0] = 9.0
    rows, accuracy = context.replace(y=context.y[:, None]), Accuracy(0.01, gp.noise**2)
    dual = residual.solve_dual(gp, rows, accuracy, 50, Cache())
    weights = residual.self_stopping(conjugate_gradient(gp, 3), 50, dual)
    ours, theirs = (e.forward(weights, context, queries) for e in (ppd_icl, literal))
    assert ours.steps[0] == 0 < ours.steps[1]
    chex.assert_trees_all_equal(ours.steps, theirs.steps)
    chex.assert_trees_all_close(ours.readout, theirs.readout, atol=1e-8)


def test_vmap_over_tasks_equals_a_loop():
    gps, contexts, queries = zip(
        *(problem(seed=seed) for seed in range(2)), strict=True
    )
    run = functools.partial(ppd_icl.forward, richardson(gps[0], 4))
    stack = functools.partial(jax.tree.map, lambda *a: np.stack(a))
    each = [run(*task).readout for task in zip(contexts, queries, strict=True)]
    chex.assert_trees_all_close(
        jax.vmap(run)(stack(*contexts), stack(*queries)).readout, stack(*each)
    )


def test_the_mean_is_solved_once_for_all_queries():
    gp, context, queries = problem()
    state = jax.eval_shape(ppd_icl.forward, richardson(gp, 4), context, queries).state
    assert state.context["mean"].shape == (1, 12) and state.context[
        "reduction"
    ].shape == (3, 12)


def test_every_matmul_asks_for_full_precision_and_the_pattern_is_built_once():
    gp, context, queries = problem(d=5)
    lowered = ppd_icl.forward.lower(conjugate_gradient(gp, 9), context, queries)
    lines = lowered.as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert sum("result_accuracy" in line and "12x12" in line for line in lines) == 1


def test_export_gives_the_papers_matrices():
    gp, *_ = problem()
    first, step = (
        layer.heads[0]
        for layer in dense.export(richardson(gp, 2, 0.1, normalize=False))
    )
    # Coordinates: x[0], x[1], one, label, kernel, mean, reduction.
    expected = np.zeros((3, 7, 7))
    expected[0, 4, 3] = 1.44
    expected[1, [5, 5, 6, 6], [3, 5, 4, 6]] = 0.144 * np.array([1, -1, 1, -1])
    expected[2, [5, 6], [5, 6]] = -0.025
    np.testing.assert_allclose([first.V, step.V, step.S], expected)
    np.testing.assert_allclose(
        [step.K, step.Q], [np.eye(2, 7) / gp.lengthscale[:, None]] * 2
    )


def test_a_mistyped_channel_is_named():
    gp, context, queries = problem()
    weights = dataclasses.replace(richardson(gp, 2), readout={"mean": {"maen": 1.0}})
    with pytest.raises(InputError, match="maen"):
        ppd_icl.forward(weights, context, queries)
