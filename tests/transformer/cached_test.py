"""Wide channels, spans and the cache, against the literal evaluator."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from support import padded, problem, slow, squash

import ppd_icl
from ppd_icl import (
    Context,
    FeedForward,
    Head,
    InputError,
    Layer,
    kernels,
    newton_schulz,
    repeat,
    richardson,
)
from ppd_icl.transformer import dense, literal, posterior
from ppd_icl.transformer.cache import Triangle

pytestmark = pytest.mark.usefixtures("x64")


def every_feature(gp):
    """Cached weights with the parts that Newton–Schulz leaves unused."""
    weights = newton_schulz(gp, 3, span=4)
    first, steps, extend, last = weights.blocks
    on_rows = (
        Head(
            {"s": {"label": 0.3}}, mass={"one": 0.1}, sink={"one": 2.0}, keys="earlier"
        ),
        Head({"s": {"s": 0.2, "label": 0.1}}, score="label"),
        Head(
            {"z": {"z": 0.1}}, gate={"z": {"label": 1.0}}, scales=np.array([0.7, 1.4])
        ),
        Head({"s": {"s": 0.1}}, score=("w", "z"), keys="earlier"),
    )
    on_query = (
        Head({"mean": {"s": 0.5}}, mass={"one": 1.0}, keys="all", root=True),
        Head(
            {"w": {"z": 0.2}},
            sink={"one": 1.0},
            mass={"one": 0.3},
            score=("w", "z"),
            absolute=True,
        ),
        Head({"w": {"z": 0.2}}, score=("w", "z")),
        Head({"mean": {"label": 0.1}}, mass={"one": 1}, guard=("s", "label")),
    )
    on_s = FeedForward(squash, ("s", "label"), ("s",), np.ones((1, 2)))
    on_mean = FeedForward(squash, ("variance",), ("mean",), np.ones((1, 1)))
    blocks = (
        first,
        steps,
        repeat([Layer(on_rows, feed_forward=on_s)], 2, on="context"),
        extend,
        last,
    )
    blocks += (repeat([Layer(on_query, feed_forward=on_mean)], 2, on="query"),)
    return dataclasses.replace(
        weights, blocks=blocks, channels=(*weights.channels, "s")
    )


def moving_features(gp):
    """Scores read features that earlier layers wrote, with spans and a wide gate."""
    weights = newton_schulz(gp, 3, span=4)
    first, steps, extend, last = weights.blocks
    K, Q = np.random.default_rng(0).normal(0, 0.5, (2, 2, 3))
    write = FeedForward(squash, ("feature", "label"), ("v", "s"), np.eye(4, 3) + 0.2)
    heads = (
        Head({"v": {"v": 0.2}, "s": {"label": 0.3}}, features="v", K=K, Q=Q),
        Head({"feature": {"feature": 0.1}}, gate={"feature": {"feature": 1, "s": 1}}),
        Head({"s": {"s": 0.05}, "v": {"v": 0.02}}, score=("v", "v")),
        Head({"s": {"one": 0.1}}, score=("v", "v"), keys="self"),
    )
    earlier = Head({"s": {"s": 0.1}}, features="feature", keys="earlier")
    on_query = (
        Head({"mean": {"s": 0.3}}, features="v", keys="all", kernel=kernels.matern32),
        Head({"w": {"z": 0.3}}, gate={"w": {"w": 1}}, features="feature"),
    )
    blocks = (
        first,
        repeat([Layer((*heads, earlier), feed_forward=write)], 2, on="context"),
        steps,
        extend,
        last,
        repeat([Layer((*heads, *on_query), feed_forward=write)], 2, on="query"),
    )
    return weights.replace(
        blocks=blocks,
        channels=(*weights.channels, "s", "feature", "v"),
        per_feature=(("feature", 0), ("v", 1)),
    )


CASES = {
    "one span": (kernels.rbf, lambda gp: newton_schulz(gp, 5)),
    "spans": (kernels.matern32, lambda gp: newton_schulz(gp, 4, span=4)),
    "linear, spans of one": (kernels.linear, lambda gp: newton_schulz(gp, 3, span=1)),
    "every feature": (kernels.rbf, every_feature),
    "moving features": (kernels.rbf, moving_features),
}


def perturbed(weights):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda w: w * (1 + 0.05 * rng.standard_normal(np.shape(w))), weights
    )


@pytest.mark.parametrize("case", ["one span", *slow(*list(CASES)[1:])])
def test_literal_equals_cached_in_every_layer_on_perturbed_weights(case):
    kernel, build = CASES[case]
    gp, context, queries = problem(kernel, n=3 if "of one" in case else 10)
    weights, n = perturbed(build(gp)), len(context.y)
    expected = literal.trace(weights, context, queries)
    layers = weights.counts_after(spans=len(weights.spans(n)))[1]
    chex.assert_tree_all_finite(expected)
    chex.assert_shape([expected["z"], expected["w"]], (layers + 1, 3, n + 1, n))
    assert len(dense.export(weights, n=n)) == layers
    chex.assert_trees_all_close(
        ppd_icl.trace(weights, context, queries), expected, rtol=1e-8, atol=1e-10
    )
    # The forward pass loops over the spans where `trace` unrolls them.
    for rows in (context, padded(context, 7)):
        found = ppd_icl.forward(weights, rows, queries).readout
        chex.assert_trees_all_close(
            found["mean"], expected["mean"][-1, :, -1] * weights.readout["mean"]["mean"]
        )
        chex.assert_trees_all_close(
            found, literal.forward(weights, rows, queries).readout
        )


def test_the_export_runs_in_plain_numpy():
    gp, context, queries = problem(n=6, q=1)
    weights = newton_schulz(gp, 4, span=4)
    names = dense.labels(weights, 2, 6)
    z = np.zeros((7, len(names)))
    z[:, :2], z[:, names.index("one")] = np.vstack([context.x, queries]), 1
    z[:, names.index("label")] = np.append(context.y, 1)
    z[np.arange(6), names.index("position[0]") + np.arange(6)] = 1
    for layer in dense.export(weights, n=6):
        (start, stop), j = layer.rows or (0, 6), np.arange(7)
        group = {
            "earlier": j < start,
            "context": (j >= start) & (j < stop),
            "query": j == 6,
        }
        new = z @ layer.R.T
        for h in layer.heads:
            a, b = z @ h.Q.T, z @ h.K.T
            rbf = np.exp(-np.sum((a[:, None] - b[None]) ** 2, -1) / 2)
            w = (a @ b.T if h.is_dot else rbf) * group[h.keys][None]
            below = (z @ h.c + abs(w) @ z @ h.u + h.unnormalized) ** (
                0.5 if h.root else 1
            )
            new += (z @ h.S.T + w @ z @ h.V.T) / below[:, None]
        z = np.where(group[layer.on][:, None], new, z)
    found = ppd_icl.forward(weights, context, queries).readout["mean"]
    np.testing.assert_allclose(z[6, names.index("mean")], found[0])
    with pytest.raises(InputError, match="give n"):
        dense.export(weights)


def test_a_cache_is_all_that_queries_need_and_rows_can_be_appended():
    gp, context, queries = problem(n=14)
    weights = perturbed(newton_schulz(gp, 5, span=4))
    first = ppd_icl.condition(weights, Context(context.x[:9], context.y[:9])).cache
    whole = ppd_icl.condition(weights, context)
    longer = posterior.extend(weights, context, first, 9)
    chex.assert_trees_all_close(longer.cache, whole.cache)

    # A mark on the first span survives only if that span is not read again.
    start, *rest = first.channels["z"].panels
    marked = first.channels | {"z": Triangle((2 * start, *rest))}
    kept = posterior.extend(weights, context, first.replace(channels=marked), 9)
    chex.assert_trees_all_close(kept.cache.channels["z"].panels[0], 2 * start)

    silent = weights.replace(
        blocks=(*jax.tree.map(np.zeros_like, weights.reading), *weights.answering),
    )
    chex.assert_trees_all_close(
        longer.replace(weights=silent)(queries),
        ppd_icl.moments(ppd_icl.forward(weights, context, queries)),
    )


def test_the_program_has_no_factorisation_and_asks_for_full_precision():
    gp, context, queries = problem()
    text = ppd_icl.forward.lower(
        newton_schulz(gp, 5, span=4), context, queries
    ).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert not any(
        word in text for word in ("cholesky", "lapack", "eigh", "triangular")
    )


def with_layer(head, on, at):
    weights = newton_schulz(problem()[0], 3, span=4)
    blocks = list(weights.blocks)
    blocks.insert(at, repeat([Layer((head,))], on=on))
    return dataclasses.replace(weights, blocks=tuple(blocks))


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (
            lambda: with_layer(Head({"mean": {"z": 1}}), "query", 4),
            "mix wide and narrow",
        ),
        (
            lambda: with_layer(Head({"z": {"z": 1}}, score=("z", "one")), "query", 4),
            "mix wide",
        ),
        (
            lambda: with_layer(Head({"z": {"z": 1}}, keys="query"), "context", 1),
            "rows from the rows",
        ),
        (lambda: with_layer(Head({"z": {"z": 1}}), "context", 4), "rows from the rows"),
        (
            lambda: with_layer(Head({"z": {"z": 1}}), "earlier", 1),
            "earlier rows may only",
        ),
        (lambda: with_layer(Head({"z": {"w": 1}}), "context", 1), "earlier places"),
        (
            lambda: with_layer(
                Head({"z": {"z": 1}}, gate={"z": {"m": 1}}), "context", 1
            ),
            "wide gate",
        ),
        (
            lambda: with_layer(Head({"z": {"z": 1}}, features="m"), "context", 1),
            "list that channel in `per_feature`",
        ),
        (lambda: richardson(problem()[0], 3).replace(span=4), "need cached weights"),
    ],
)
def test_weights_that_cannot_be_cached_are_refused_by_cause(weights, cause):
    for evaluator in (ppd_icl, literal):
        with pytest.raises(InputError, match=cause):
            evaluator.forward(weights(), *problem()[1:])
