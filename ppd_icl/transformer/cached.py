"""The shared evaluator for cached weights: the rows are read once, a span at a time.

No row depends on a query here, so a channel is one array [tokens, width] with no axis
for the queries. Either axis may have length 1 where it does not vary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import kernels
from ppd_icl.kernels import matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer import attention, checks
from ppd_icl.transformer import weights as w
from ppd_icl.transformer.triangle import Triangle

Channels = dict[str, Any]

# The channels that later layers read on the rows: each [n, 1], or a `Triangle`. And
# the sums over all rows that the queries' linear heads need.
Cache = dict[str, Any]

# Is shown a group of tokens, and their channels after each step of a block.
Watcher = Callable[[w.Group, list[Channels]], None]


class Tokens(NamedTuple):
    x: Array
    real: Array
    z: Channels


def _full(value: Any, count: int, width: int = 1) -> Array:
    if isinstance(value, Triangle):
        return value.dense(count)
    return jnp.broadcast_to(value, (count, max(width, value.shape[1])))


def _product(left: Array, value: Any) -> Array:
    if isinstance(value, Triangle):
        return value.times(left)
    return matmul(left, _full(value, left.shape[1]))


def _pattern(
    head: w.Head, weights: w.Transformer, tokens: Tokens, keys: Tokens
) -> Array:
    """w_ij, [tokens, keys]."""
    if head.score:
        a, b = (
            _full(t.z[c], len(t.x))
            for t, c in zip((tokens, keys), head.pair, strict=True)
        )
        scores = matmul(_full(a, len(a), b.shape[1]), _full(b, len(b), a.shape[1]).T)
    else:
        scales = (weights.scales if head.scales is None else head.scales)[None]
        scores = weights.kernel(tokens.x * scales, keys.x * scales)
    return jnp.where(keys.real[None], scores, 0)


def _pooled(keys: Tokens, key: str, value: str) -> Array:
    """Σ_i v_i b_iᵀ, which is all that linear attention needs of its keys."""
    if (known := keys.z.get(f"{value} by {key}")) is not None:
        return known
    values = jnp.where(keys.real[None], _full(keys.z[value], len(keys.x)).T, 0)
    return _product(values, keys.z[key])


def _linear(head: w.Head, tokens: Tokens, keys: Tokens, value: str) -> Array:
    """Σ_i ⟨a_j, b_i⟩ v_i, with no pattern."""
    a, pooled = tokens.z[head.pair[0]], _pooled(keys, head.pair[1], value)
    if isinstance(a, Triangle):
        return a.times(_full(pooled, len(pooled), len(tokens.x)), transposed=True).T
    width = max(a.shape[1], pooled.shape[1])
    return matmul(_full(a, len(a), width), _full(pooled, len(pooled), width).T)


def _own_score(head: w.Head, weights: w.Transformer, tokens: Tokens) -> Array:
    """w_jj, [tokens, 1]."""
    if head.score:
        return jnp.sum(
            tokens.z[head.pair[0]] * tokens.z[head.pair[1]], 1, keepdims=True
        )
    scales = (weights.scales if head.scales is None else head.scales)[None]
    return kernels.diagonal(weights.kernel, tokens.x * scales)[:, None]


def _sums(
    head: w.Head,
    weights: w.Transformer,
    tokens: Tokens,
    keys: Tokens | None,
    pattern: Any = None,
) -> list[Array]:
    """The attention's output for each row of V, then for u. Queries attend alone."""
    if pattern is None and keys and (head.uses_kernel or head.absolute):
        pattern = _pattern(head, weights, tokens, keys)

    def attend(name: str, size: Callable[[Array], Array]) -> Array:
        total: Any = attention.read({}, {"": tokens.x})
        if keys and pattern is not None:
            total += _product(size(pattern), keys.z[name])
        elif keys:
            total += _linear(head, tokens, keys, name)
        if head.keys in ("query", "all"):
            total += size(_own_score(head, weights, tokens)) * tokens.z[name]
        return total

    def row_sum(row: w.Row, size: Callable[[Array], Array] = jnp.asarray) -> Array:
        return attention.read(row, {"": tokens.x} | {k: attend(k, size) for k in row})

    mass = (
        [row_sum(head.mass, abs if head.absolute else jnp.asarray)] if head.mass else []
    )
    return [*map(row_sum, head.value.values()), *mass]


def _run_block(
    block: w.Block,
    weights: w.Transformer,
    tokens: Tokens,
    others: Tokens | None,
    watch: Watcher | None,
) -> Tokens:
    """Updates a span, beside the earlier rows; or the queries, beside all rows."""

    def keys_of(head: w.Head, now: Tokens) -> Tokens | None:
        if block.on == "context" and head.keys == "context":
            return now
        return None if head.keys == "query" else others

    def unchanging(head: w.Head) -> Array | None:
        """A pattern that all steps share is built once."""
        keys, is_fixed = keys_of(head, tokens), not block.written & set(head.pair)
        if keys and is_fixed and head.scales is None and block.steps > 1:
            return _pattern(head, weights, tokens, keys)
        return None

    patterns = [[unchanging(head) for head in layer.heads] for layer in block.layers]

    def step(z: Channels, layers: tuple[w.Layer, ...]) -> tuple[Channels, Any]:
        before, seen = z, []
        for layer, known in zip(layers, patterns, strict=True):
            now = tokens._replace(z=z)
            z = z | {to: attention.read(row, z) for to, row in layer.residual.items()}
            for head, pattern in zip(layer.heads, known, strict=True):
                sums = _sums(head, weights, now, keys_of(head, now), pattern)
                for to, term in attention.head_term(head, now.z, sums).items():
                    z[to] = z[to] + term
            seen += [z] if watch else []
        return attention.broadcast(z, before), seen

    if block.steps == 1:
        z, seen = step(tokens.z, jax.tree.map(lambda a: a[0], block.layers))
        seen = jax.tree.map(lambda a: a[None], seen)
    else:
        z = attention.widened(tokens.z, step, block.layers)
        z, seen = jax.lax.scan(step, z, block.layers, block.steps)
    if watch:
        watch(block.on, seen)
    return tokens._replace(z=z)


def _prepared(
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
    return (
        checks.checked(weights, context.x.dtype),
        Tokens(padded(context.x), real, z),
        span,
    )


def _up_to(spans: Any, cache: Cache) -> Cache:
    return {
        k: Triangle(v.tiles, spans) if isinstance(v, Triangle) else v
        for k, v in cache.items()
    }


def _read_span(
    weights: w.Transformer,
    rows: Tokens,
    span: int,
    index: Any,
    cache: Cache,
    watch: Watcher | None = None,
) -> Cache:
    n, start = len(rows.x), index * span

    def own(a: Array) -> Array:
        return a if len(a) < n else jax.lax.dynamic_slice_in_dim(a, start, span)

    tokens = jax.tree.map(own, rows)
    if "position" in weights.wide:
        tokens.z["position"] = jnp.eye(span, dtype=rows.x.dtype)
    cache = _up_to(index, cache)
    earlier = Tokens(rows.x, rows.real & (jnp.arange(n) < start), cache)
    columns = {
        k: jnp.zeros((n, span), rows.x.dtype) for k in cache if k in weights.wide
    }
    for block in weights.reading:
        if block.on == "context":
            tokens = _run_block(
                block, weights, tokens, earlier if n > span else None, watch
            )
            continue
        for head in jax.tree.map(lambda a: a[0], block.heads if n > span else []):
            for to, term in zip(
                head.value, _sums(head, weights, earlier, tokens), strict=True
            ):
                columns[to] += jnp.where(earlier.real[:, None], term, 0)
        if watch:
            watch(block.on, [{name: a[None] for name, a in columns.items()}])

    def stored(name: str, held: Any) -> Any:
        into = columns.get(name, held)
        new = jnp.where(
            tokens.real[:, None], _full(tokens.z[name], span, into.shape[1]), 0
        )
        into = jax.lax.dynamic_update_slice_in_dim(into, new, start, 0)
        return held.with_column(into) if name in columns else into

    return {name: stored(name, held) for name, held in cache.items()}


def empty(
    weights: w.Transformer, context: Context, before: Cache | None = None
) -> Cache:
    """A cache with room for the context, holding a copy of what was read `before`."""
    weights, rows, span = _prepared(weights, context)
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
    weights, rows, span = _prepared(weights, context)
    if span == len(rows.x):
        cache = _read_span(weights, rows, span, 0, cache)
    else:
        last = jnp.max(jnp.where(rows.real, jnp.arange(len(rows.x)), 0))
        first, stop = (jnp.int32(row // span) for row in (first_row, last + span))
        cache = _up_to(first, cache)
        cache = jax.lax.fori_loop(
            first, stop, functools.partial(_read_span, weights, rows, span), cache
        )
    heads = [
        h for b in weights.answering for h in b.heads if h.score and h.keys != "query"
    ]
    pairs = {
        (h.pair[1], name) for h in heads for row in h.value.values() for name in row
    }
    keys = rows._replace(z=cache)
    return cache | {f"{v} by {b}": _pooled(keys, b, v) for b, v in sorted(pairs)}


def answer(
    weights: w.Transformer,
    context: Context,
    cache: Cache,
    queries: Array,
    watch: Watcher | None = None,
) -> w.Output:
    """The rest of the forward pass. The state that it returns is the queries' alone."""
    start = w.embed(weights.channels, context.cleaned(queries)).query
    weights, rows, _ = _prepared(weights, context)
    q = len(queries)
    tokens = Tokens(jnp.asarray(queries, rows.x.dtype), jnp.ones(q, bool), start)
    for block in weights.answering:
        tokens = _run_block(block, weights, tokens, rows._replace(z=cache), watch)
    readout = {
        k: _full(attention.read(r, tokens.z), q)[:, 0]
        for k, r in weights.readout.items()
    }
    z = {name: a[:, : len(context.y)] for name, a in tokens.z.items()}
    return w.Output(readout, w.State({}, z), jnp.zeros(q, jnp.int32))


def trace(weights: w.Transformer, context: Context, queries: Array) -> dict[str, Array]:
    """As `shared.trace`: every layer of every span in turn, and then the queries'."""
    weights, rows, span = _prepared(weights, context)
    (q, n), size = (len(queries), len(context.y)), len(rows.x)
    width = {name: size if name in weights.wide else 1 for name in weights.channels}
    on_query = w.embed(weights.channels, context.cleaned(queries)).query
    on_rows = rows.z | {"position": jnp.eye(size, dtype=rows.x.dtype)}
    history = [
        [
            {k: _full(z[k], count, width[k]) for k in width}
            for z, count in ((on_rows, size), (on_query, q))
        ]
    ]

    def after(group: w.Group, name: str, old: Array, new: Array) -> Array:
        if group == "query":
            return _full(new, q, width[name])
        if group == "earlier":
            return old.at[:start, start : start + span].set(new[:start])
        if new.shape[1] == span < width[name]:
            new = (
                jnp.zeros((span, size), new.dtype).at[:, start : start + span].set(new)
            )
        here = slice(start, start + span)
        return old.at[here].set(jnp.where(rows.real[here, None], new, old[here]))

    def watch(group: w.Group, seen: list[Channels]) -> None:
        for step in range(len(jax.tree.leaves(seen)[0])):
            for z in seen:
                sides, side = list(history[-1]), int(group == "query")
                old = sides[side]
                sides[side] = old | {
                    k: after(group, k, old[k], a[step]) for k, a in z.items()
                }
                history.append(sides)

    cache = empty(weights, context)
    for start in range(0, size, span):
        cache = _read_span(weights, rows, span, start // span, cache, watch)
    answer(weights, context, cache, queries, watch)

    def stacked(name: str) -> Array:
        on_rows, on_query = (
            jnp.stack([sides[i][name] for sides in history]) for i in (0, 1)
        )
        on_rows = jnp.repeat(on_rows[:, None, :n], q, 1)
        both = jnp.concatenate([on_rows, on_query[:, :, None]], 2)
        return both[..., :n] if name in weights.wide else both[..., 0]

    return {name: stacked(name) for name in weights.channels}
