"""The shared evaluator: all queries at once. Training and prediction use this one."""

import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.tasks import Context
from ppd_icl.transformer import attention, cached, cached_trace, checks
from ppd_icl.transformer import weights as w

Step = Callable[..., tuple[w.State, Any]]

# Queries that a self-stopping block works on at a time.
SLOTS = 256


def _take(tree: Any, rows: Array | None) -> Any:
    """Those queries' rows of each array that has a row for each query; None is all."""
    if rows is None:
        return tree
    return jax.tree.map(
        lambda a: a if len(a) == 1 else a.at[rows].get(mode="clip"), tree
    )


def _loop(
    block: w.Block, step: Step, state: w.State, context: Context, q: int
) -> tuple[w.State, Array]:
    """Steps until every query has passed its test, on `SLOTS` of those yet to pass.

    A query that has stopped gives up its slot, so it costs nothing more.
    """
    until, names = block.until, sorted(block.written)
    assert until is not None
    layers = jax.tree.map(lambda weight: weight[0], block.layers)

    def moving(full: w.State, count: int) -> w.State:
        def per_query(a: Array) -> Array:
            return jnp.broadcast_to(a, (count, a.shape[1]))

        return w.State(*({name: per_query(z[name]) for name in names} for z in full))

    def joined(part: w.State) -> w.State:
        return w.State(state.context | part.context, state.query | part.query)

    def is_going(full: w.State, steps: Array) -> Array:
        return ~until(full, context) & (steps < block.steps)

    def advance(carry: tuple[w.State, Array, Array]) -> tuple[w.State, Array, Array]:
        part, steps, going = carry
        if q == 1:  # There is nothing to choose among.
            new = step(joined(part), layers)[0]
            return moving(new, 1), steps + 1, is_going(new, steps + 1)
        # Those with the fewest steps go first, which keeps the slots full longest.
        rows = jnp.argsort(jnp.where(going, steps, block.steps))[:SLOTS]
        rows = jnp.where(going[rows], rows, q)  # An empty slot's result is dropped.
        # Without the barrier XLA would copy the whole state to update a part.
        old = jax.lax.optimization_barrier(_take(joined(part), rows))
        new, count = step(old, layers, rows)[0], _take(steps, rows) + 1
        update = moving(new, len(rows)), count, is_going(new, count)
        return jax.tree.map(lambda a, b: a.at[rows].set(b, mode="drop"), carry, update)

    steps = jnp.zeros(q, jnp.int32)
    start = moving(state, q), steps, is_going(state, steps)
    end, steps, _ = jax.lax.while_loop(lambda carry: carry[2].any(), advance, start)
    return joined(end), steps


def _run(
    weights: w.Transformer,
    context: Context,
    queries: Array,
    factors: tuple[Array, ...] | None = None,
    remat: bool = False,
    record: Callable[[w.State], Any] = lambda state: (),
) -> tuple[w.Output, list[Any]]:
    context, q = context.cleaned(queries), len(queries)
    weights = checks.checked(weights, context.x.dtype)
    tied = attention.pattern(
        weights.kernel, weights.scales, context.x, queries, factors
    )

    def step(
        state: w.State, layers: tuple[w.Layer, ...], rows: Array | None = None
    ) -> tuple[w.State, Any]:
        before, seen = state, []
        points, cross, own = _take((queries, tied.cross, tied.own), rows)
        common = tied._replace(cross=cross, own=own)
        for layer in layers:
            scores = [
                common
                if h.shares_pattern
                else attention.own_pattern(h, weights, context.x, points)
                for h in layer.heads
            ]
            state = attention.apply_layer(layer, scores, state, context)
            seen.append(record(state))
        return attention.broadcast(state, before), jax.tree.map(
            lambda *a: jnp.stack(a), *seen
        )

    state, steps = w.embed(weights.channels, context), jnp.zeros(q, jnp.int32)
    history = [jax.tree.map(lambda a: a[None, None], record(state))]
    for block in weights.blocks:
        if block.until:
            state = attention.widened(state, step, block.layers)
            state, steps = _loop(block, step, state, context, q)
        elif block.steps == 1:
            state, seen = step(state, jax.tree.map(lambda a: a[0], block.layers))
            history.append(jax.tree.map(lambda a: a[None], seen))
        elif block.steps:
            body = jax.checkpoint(step, prevent_cse=False) if remat else step
            state = attention.widened(state, step, block.layers)
            state, seen = jax.lax.scan(body, state, block.layers, block.steps)
            history.append(seen)
    readout = {
        name: jnp.broadcast_to(attention.read(row, state.query)[:, 0], (q,))
        for name, row in weights.readout.items()
    }
    return w.Output(weights.finished(readout), state, steps), history


@jax.jit
def encode(weights: w.Transformer, context: Context) -> Any:
    """What all queries share: the cache of cached weights, or else the pattern."""
    if weights.is_cached:
        return cached.read(weights, context)
    x = context.cleaned().x
    return attention.context_factors(weights.kernel, weights.scales.astype(x.dtype), x)


@functools.partial(jax.jit, static_argnames="remat")
def forward(
    weights: w.Transformer,
    context: Context,
    queries: Array,
    pattern: Any = None,
    remat: bool = False,
) -> w.Output:
    """Runs the transformer on one task. Use `vmap` for several.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].
      pattern: the context's attention pattern, [n, n], if it is at hand.
      remat: gradients recompute each step, in place of storing its patterns.

    Returns:
      `readout`, a dictionary of arrays [q], with the last `state`. Pass it to
      `moments`.
    """
    if weights.is_cached:
        cache = cached.read(weights, context) if pattern is None else pattern
        return cached.answer(weights, context, cache, queries)
    return _run(weights, context, queries, pattern, remat)[0]


@jax.jit
def trace(weights: w.Transformer, context: Context, queries: Array) -> dict[str, Array]:
    """Runs the transformer, and keeps every channel after every layer.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].

    Returns:
      For each channel an array [layers + 1, q, n + 1], with the query as the last
      token. A wide channel has one more axis, of length n.
    """
    w.require_fixed_depth(weights)
    if weights.is_cached:
        return cached_trace.trace(weights, context, queries)
    q, n = len(queries), len(context.y)

    def tokens(on_context: Array, on_query: Array) -> Array:
        return jnp.hstack(
            [jnp.broadcast_to(on_context, (q, n)), jnp.broadcast_to(on_query, (q, 1))]
        )

    def in_order(*blocks: Array) -> Array:
        flatten = "step layer q j -> (step layer) q j"
        return jnp.concatenate([einops.rearrange(b, flatten) for b in blocks])

    _, history = _run(
        weights, context, queries, record=lambda state: jax.tree.map(tokens, *state)
    )
    return jax.tree.map(in_order, *history)
