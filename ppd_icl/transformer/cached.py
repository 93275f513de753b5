"""The shared evaluator for cached weights: rows are read once, a span at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.tasks import Context
from ppd_icl.transformer import attention, checks
from ppd_icl.transformer import weights as w
from ppd_icl.transformer.tokens import (
    Tokens,
    Watcher,
    attend_all,
    full,
    pool,
    run_block,
)
from ppd_icl.transformer.triangle import Triangle

# The channels that later layers read on the rows: each [n, 1], or a `Triangle`. And
# the sums over all rows that the queries' linear heads need.
Cache = dict[str, Any]

# Its entry for the steps that a self-stopping block took.
STEPS = "steps taken"


def embedded(
    weights: w.Transformer, context: Context
) -> tuple[w.Transformer, Tokens, int]:
    """The checked weights, the rows padded to whole spans, and the size of a span."""
    context, n = context.cleaned(), len(context.y)
    span = min(weights.span or n, n)

    def padded(a: Array) -> Array:
        return jnp.pad(a, ((0, -n % span), (0, 0)))

    start = w.embed(weights.channels, context).context
    z = {name: a if a.size < n else padded(a.T) for name, a in start.items()}
    real = padded(context.masked(jnp.ones(n))[:, None])[:, 0] > 0
    rows = Tokens(padded(context.x), real, z)
    return checks.checked(weights, context.x.dtype), rows, span


def _up_to(spans: Any, cache: Cache) -> Cache:
    return {
        k: Triangle(v.tiles, spans) if isinstance(v, Triangle) else v
        for k, v in cache.items()
    }


def read_span(
    weights: w.Transformer,
    rows: Tokens,
    span: int,
    index: Any,
    cache: Cache,
    watch: Watcher | None = None,
) -> Cache:
    """The cache with span number `index`, in place of any that it held from there."""
    n, start = len(rows.x), index * span

    def own(a: Array) -> Array:
        return a if len(a) < n else jax.lax.dynamic_slice_in_dim(a, start, span)

    tokens = jax.tree.map(own, rows)
    if "position" in weights.wide:
        tokens.z["position"] = jnp.eye(span, dtype=rows.x.dtype)
    cache = _up_to(index, cache)
    earlier = Tokens(rows.x, rows.real & (jnp.arange(n) < start), cache)
    nothing = jnp.zeros((n, span), rows.x.dtype)
    columns = {name: nothing for name in cache if name in weights.wide}
    before = earlier if n > span else None  # One span needs no work for earlier ones.
    for block in weights.reading:
        if block.on == "context":
            tokens = run_block(block, weights, tokens, before, watch)
            continue
        for head in jax.tree.map(lambda a: a[0], block.heads if before else []):
            terms = attend_all(head, weights, earlier, tokens)
            for to, term in zip(head.value, terms, strict=True):
                columns[to] += jnp.where(earlier.real[:, None], term, 0)
        if watch:
            watch(block.on, [{name: a[None] for name, a in columns.items()}])

    def stored(name: str, held: Any) -> Any:
        into = columns.get(name, held)
        new = full(tokens.z[name], span, into.shape[1])
        new = jnp.where(tokens.real[:, None], new, 0)
        into = jax.lax.dynamic_update_slice_in_dim(into, new, start, 0)
        return held.with_column(into) if name in columns else into

    cache = {name: stored(name, held) for name, held in cache.items()}
    return cache if tokens.steps is None else cache | {STEPS: tokens.steps}


def empty(
    weights: w.Transformer, context: Context, before: Cache | None = None
) -> Cache:
    """A cache with room for the context, holding a copy of what was read `before`."""
    weights, rows, span = embedded(weights, context)
    n, dtype = len(rows.x), rows.x.dtype

    def room(name: str) -> Any:
        if name in weights.wide:
            return (
                before[name].with_room(n) if before else Triangle.empty(n, span, dtype)
            )
        held = before[name] if before else jnp.zeros((0, 1), dtype)
        return jnp.pad(held, ((0, n - len(held)), (0, 0)))

    return {name: room(name) for name in sorted(checks.kept(weights))}


def read(
    weights: w.Transformer,
    context: Context,
    cache: Cache | None = None,
    first_row: Any = 0,
) -> Cache:
    """Runs the layers that no query touches.

    Args:
      cache: one from `empty` that already holds the rows before `first_row`.
    """
    cache = empty(weights, context) if cache is None else cache
    weights, rows, span = embedded(weights, context)
    if span == len(rows.x):
        cache = read_span(weights, rows, span, 0, cache)
    else:
        last = jnp.max(jnp.where(rows.real, jnp.arange(len(rows.x)), 0))
        first, stop = (jnp.int32(row // span) for row in (first_row, last + span))
        one = functools.partial(read_span, weights, rows, span)
        cache = jax.lax.fori_loop(first, stop, one, _up_to(first, cache))
    pairs = {
        (head.pair[1], name)
        for block in weights.answering
        for head in block.heads
        if head.score and not head.is_alone
        for name in set().union(*head.value.values())
    }
    keys = rows._replace(z=cache)
    return cache | {f"{v} by {b}": pool(keys, b, v) for b, v in sorted(pairs)}


def answer(
    weights: w.Transformer,
    context: Context,
    cache: Cache,
    queries: Array,
    watch: Watcher | None = None,
) -> w.Output:
    """The rest of the forward pass. The state that it returns is the queries' alone."""
    start = w.embed(weights.channels, context.cleaned(queries)).query
    weights, rows, _ = embedded(weights, context)
    q = len(queries)
    tokens = Tokens(jnp.asarray(queries, rows.x.dtype), jnp.ones(q, bool), start)
    for block in weights.answering:
        tokens = run_block(block, weights, tokens, rows._replace(z=cache), watch)
    readout = {
        k: full(attention.read(r, tokens.z), q)[:, 0]
        for k, r in weights.readout.items()
    }
    z = {name: a[:, : len(context.y)] for name, a in tokens.z.items()}
    steps = jnp.full(q, cache.get(STEPS, 0), jnp.int32)
    return w.Output(weights.finished(readout), w.State({}, z), steps)
