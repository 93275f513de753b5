"""The fast evaluator: it reads the rows into a cache, and answers queries from that.

Training and prediction use this one. `literal` is its oracle.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.tasks import Context
from ppd_icl.transformer import checks, layer
from ppd_icl.transformer import weights as w
from ppd_icl.transformer.cache import Cache, Triangle
from ppd_icl.transformer.layer import Channels, Groups, Patterns, Tokens

# Queries that a self-stopping block works on at a time.
SLOTS = 256

# While the rows are read, a step with more layers than this is recomputed for the
# gradient. Otherwise each of its layers would store several n × n matrices.
LONG_STEP = 8

# The channels that a block writes, on each group that it updates.
Written = dict[str, Channels]

# Is shown the span's first row, a block, and what that has written after each layer.
Watcher = Callable[[int, w.Block, Written], None]


def _updated(groups: Groups, written: Written) -> Groups:
    return {k: v._replace(z=v.z | written.get(k, {})) for k, v in groups.items()}


def _state(groups: Groups, weights: w.Transformer) -> w.State:
    """With the queries first, and any places last. Rows in the cache are left out."""
    rows, query = (groups[k].z if k in groups else {} for k in ("context", "query"))
    if not weights.is_cached:
        return w.State(rows, query)
    if query:
        return w.State({}, {name: z.T for name, z in query.items()})
    return w.State(
        {k: z.T[None] if k in weights.vectors else z for k, z in rows.items()}, {}
    )


def _broadcast(tree: Any, like: Any) -> Any:
    def grow(a: Array, b: Array) -> Array:
        return jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, b.shape))

    return jax.tree.map(grow, tree, like)


def _widened(z: Written, step: Callable[[Written], Written]) -> Written:
    """The channels, broadcast just far enough that `step` keeps their shapes."""
    while True:
        wider = _broadcast(z, jax.eval_shape(step, z))
        if jax.tree.all(jax.tree.map(lambda a, b: a.shape == b.shape, z, wider)):
            return z
        z = wider


def _take(tree: Any, slots: Array) -> Any:
    """Those lanes of each array that has more than one."""

    def is_shared(part: Any) -> bool:
        return isinstance(part, layer.Shared)

    def taken(a: Any) -> Any:
        return a if is_shared(a) or len(a) == 1 else a.at[slots].get(mode="clip")

    return jax.tree.map(taken, tree, is_leaf=is_shared)


def _loop(
    block: w.Block, step: Callable, is_done: Callable, z: Written, fixed: Any
) -> tuple[Written, Array]:
    """Steps until every query has passed its test, on `SLOTS` of those yet to pass.

    A query that has stopped gives up its slot, so it costs nothing more. Rows that are
    read into the cache count as one query.
    """
    q = max(len(tokens.x) for tokens in fixed[0].values())

    def is_going(z: Written, fixed: Any, steps: Array) -> Array:
        return ~is_done(_updated(fixed[0], z)) & (steps < block.steps)

    def advance(carry: tuple[Written, Array, Array]) -> tuple[Written, Array, Array]:
        z, steps, going = carry
        if q == 1:  # There is nothing to choose among.
            z = step(z, fixed)
            return z, steps + 1, is_going(z, fixed, steps + 1)
        # Those with the fewest steps go first, which keeps the slots full longest.
        slots = jnp.argsort(jnp.where(going, steps, block.steps))[:SLOTS]
        slots = jnp.where(going[slots], slots, q)  # An empty slot's result is dropped.
        # Without the barrier XLA would copy the whole state to update a part.
        old, beside = jax.lax.optimization_barrier(_take(z, slots)), _take(fixed, slots)
        new, count = step(old, beside), _take(steps, slots) + 1
        update = new, count, is_going(new, beside, count)
        return jax.tree.map(lambda a, b: a.at[slots].set(b, mode="drop"), carry, update)

    steps = jnp.zeros(q, jnp.int32)
    if q > 1:  # Any query can stop, so each needs a lane of its own.
        z = _broadcast(z, jax.tree.map(lambda _: steps[:, None], z))
    start = z, steps, is_going(z, fixed, steps)
    return jax.lax.while_loop(lambda carry: carry[2].any(), advance, start)[:2]


def _unchanging(
    block: w.Block, weights: w.Transformer, groups: Groups, name: str, kept: Patterns
) -> Patterns:
    """The patterns that no step changes. The kernel's are `kept` for later blocks."""
    found = {}
    for head in (head for head in block.heads if head.shares_pattern):
        is_costly = block.steps > 1 and set(head.pair) & set(weights.wide)
        for source in layer.sources(head, name, groups):
            key = name, source, *head.pair
            scores = functools.partial(
                layer.scores, head, weights, groups, name, source
            )
            if head.uses_kernel and key not in kept:
                kept[key] = scores()
            elif is_costly and source != "self" and not block.written & set(head.pair):
                found[key] = scores().multiplied_out()  # type: ignore[union-attr]
    return kept | found


def _run_block(
    block: w.Block,
    weights: w.Transformer,
    groups: Groups,
    kept: Patterns,
    context: Context,
    remat: bool = False,
    watch: Callable[[w.Block, Written], None] | None = None,
) -> tuple[Groups, Array | None]:
    """Also each query's steps, if the block stops by itself."""
    names = [name for name in groups if block.on in ("all", name)]
    known: Patterns = {}
    for name in names:
        known |= _unchanging(block, weights, groups, name, kept)

    def written(groups: Groups) -> Written:
        return {k: {c: groups[k].z[c] for c in sorted(block.written)} for k in names}

    def step(z: Written, layers: Any, fixed: Any = (groups, known)) -> Any:
        now, seen = _updated(fixed[0], z), []
        for each in layers:
            new = {k: layer.apply_layer(each, weights, now, k, fixed[1]) for k in names}
            now = _updated(now, new)
            seen += [written(now)] if watch else []
        return _broadcast(written(now), z), seen

    if not block.steps:
        return groups, None
    z, steps = written(groups), None
    first = jax.tree.map(lambda weight: weight[0], block.layers)
    if block.until or block.steps > 1:
        z = _widened(z, lambda z: step(z, first)[0])
    if block.until:
        until = block.until
        z, steps = _loop(
            block,
            lambda z, fixed: step(z, first, fixed)[0],
            lambda groups: until(_state(groups, weights), context),
            z,
            (groups, known),
        )
    elif block.steps == 1:
        z, seen = step(z, first)
        seen = jax.tree.map(lambda a: a[None], seen)
    else:
        body = jax.checkpoint(step, prevent_cse=False) if remat else step
        z, seen = jax.lax.scan(body, z, block.layers, block.steps)
    if watch:

        def in_order(*layers: Array) -> Array:
            stacked = jnp.stack(jnp.broadcast_arrays(*layers), 1)
            return stacked.reshape(-1, *stacked.shape[2:])

        watch(block, jax.tree.map(in_order, *seen))
    return _updated(groups, z), steps


def _rows(weights: w.Transformer, context: Context) -> Tokens:
    real = None if context.mask is None else jnp.asarray(context.mask)[None]
    z = w.embed(weights.channels, context).context | weights.scaled(context.x)
    return Tokens(context.x[None], z, real)


def _read_span(
    weights: w.Transformer,
    context: Context,
    rows: Tokens,
    span: int,
    index: Any,
    held: Channels,
    watch: Watcher | None = None,
) -> tuple[Channels, Array | None]:
    """The cached channels with span number `index`, and the steps of any loop."""
    n, start, steps = rows.x.shape[1], index * span, None

    def own(a: Array) -> Array:
        return a if a.shape[1] < n else jax.lax.dynamic_slice_in_dim(a, start, span, 1)

    groups = {"context": jax.tree.map(own, rows)}
    kept: Patterns = {}
    if "position" in weights.wide:
        groups["context"].z["position"] = jnp.eye(span, dtype=rows.x.dtype)
    if n > span:  # One span needs no work for earlier ones.
        is_earlier = rows.real & (jnp.arange(n) < start)[None]
        so_far = {k: Triangle(held[k].panels, start) for k in weights.wide if k in held}
        groups["earlier"] = Tokens(rows.x, held | so_far, is_earlier)
    nothing = jnp.zeros((span, n), rows.x.dtype)
    places = {name: nothing for name in weights.wide if name in held}
    shown = functools.partial(watch, start) if watch else None
    for block in weights.reading:
        if block.on == "context":
            remat = len(block.layers) > LONG_STEP
            groups, count = _run_block(
                block, weights, groups, kept, context, remat, shown
            )
            steps = steps if count is None else count[0]
            continue
        for head in jax.tree.map(lambda a: a[0], block.heads if n > span else []):
            terms = layer.attention(head, weights, groups, "earlier", {})
            for to, term in zip(head.value, terms, strict=True):
                places[to] += groups["earlier"].as_keys(term)
        if shown:
            shown(block, {"earlier": {k: a[None] for k, a in places.items()}})

    def stored(name: str, old: Any) -> Any:
        into = places.get(name, old)
        new = groups["context"].as_keys(groups["context"].z[name])
        new = jnp.broadcast_to(new, (len(into), span))
        into = jax.lax.dynamic_update_slice_in_dim(into, new, start, 1)
        if name not in places:
            return into
        return old.with_places(into, start) if n > span else Triangle((into,))

    return {name: stored(name, old) for name, old in held.items()}, steps


def read(
    weights: w.Transformer,
    context: Context,
    earlier: Cache | None = None,
    first_row: Any = 0,
    watch: Watcher | None = None,
) -> Cache:
    """Runs all that no query touches, for checked weights and a cleaned context.

    Args:
      earlier: the cache of the rows before `first_row`, whose whole spans are kept.
    """
    rows, n = _rows(weights, context), len(context.y)
    if not weights.is_cached:
        pattern = layer.scores(w.Head(), weights, {"": rows}, "", "")
        return Cache(pattern=pattern.factors)  # type: ignore[union-attr]
    span = min(weights.span or n, n)
    spans, dtype = -(-n // span), rows.x.dtype

    def padded(a: Array) -> Array:
        return jnp.pad(a, [(0, 0), (0, spans * span - a.shape[1]), (0, 0)][: a.ndim])

    def room(name: str) -> Any:
        old = earlier.channels[name] if earlier else None
        if name not in weights.wide:
            width = weights.widths(rows.x.shape[2]).get(name, 1)
            return padded(jnp.zeros((width, 0), dtype) if old is None else old)
        zeros = Triangle.zeros(spans, span, dtype)
        return zeros.with_start_of(old, first_row // span * span) if old else zeros

    real = rows.as_keys(jnp.ones((1, 1), bool)) > 0
    whole = rows._replace(real=real) if spans > 1 else rows
    whole = jax.tree.map(lambda a: padded(a) if a.shape[1] == n else a, whole)
    one = functools.partial(_read_span, weights, context, whole, span)
    held, steps = {name: room(name) for name in sorted(checks.kept(weights))}, None
    if watch or spans == 1:
        for index in range(spans):
            held, steps = one(index, held, watch)
    else:
        # Known bounds make this a scan, which reverse mode can pass. Appending rows
        # has none, and so skips the spans that are finished or empty.
        ends: tuple[Any, Any] = 0, spans
        if earlier:
            last = jnp.max(jnp.where(real[0], jnp.arange(n), 0))
            ends = jnp.int32(first_row // span), jnp.int32(last // span + 1)
        held = jax.lax.fori_loop(*ends, lambda i, held: one(i, held)[0], held)
    held = {k: z.cut(n) if k in weights.wide else z[:, :n] for k, z in held.items()}
    keys = rows._replace(z=held)
    pooled = {
        pair: layer.pool(keys, *pair, weights.vectors)
        for pair in checks.pooled(weights)
    }
    return Cache(held, pooled, steps)


def answer(
    weights: w.Transformer,
    context: Context,
    cache: Cache,
    queries: Array,
    remat: bool = False,
    watch: Watcher | None = None,
) -> w.Output:
    """The rest of the forward pass, after `read`."""
    rows, q = _rows(weights, context), len(queries)
    x = jnp.expand_dims(jnp.asarray(queries, rows.x.dtype), int(not weights.is_cached))
    if weights.is_cached:
        rows = rows._replace(z=cache.channels, pooled=cache.pooled)
    start = w.embed(weights.channels, context).query | weights.scaled(x[0])
    groups = {"context": rows, "query": Tokens(x, start)}
    kept: Patterns = {}
    if cache.pattern:
        kept["context", "context"] = layer.Shared(cache.pattern)
    steps = jnp.full(q, 0 if cache.steps is None else cache.steps, jnp.int32)
    shown = functools.partial(watch, 0) if watch else None
    for block in weights.answering:
        groups, count = _run_block(block, weights, groups, kept, context, remat, shown)
        steps = steps if count is None else count
    readout = {
        name: jnp.broadcast_to(layer.read(row, groups["query"].z).ravel(), (q,))
        for name, row in weights.readout.items()
    }
    return w.Output(weights.finished(readout), _state(groups, weights), steps)


@functools.partial(jax.jit, static_argnames="remat")
def forward(
    weights: w.Transformer,
    context: Context,
    queries: Array,
    *,
    remat: bool = False,
) -> w.Output:
    """Runs the transformer on one task. Use `vmap` for several.

    Args:
      weights: from a construction, or a model's `weights`.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].
      remat: gradients recompute each step, in place of storing its patterns.

    Returns:
      `readout`, a dictionary of arrays [q], with the last `state`. Pass it to
      `moments`.
    """
    context = context.cleaned(queries)
    weights = checks.checked(weights, context.x.dtype)
    cache = read(weights, context) if weights.is_cached else Cache()
    return answer(weights, context, cache, queries, remat)


def on_tokens(weights: w.Transformer, channels: dict[str, Array]) -> dict[str, Array]:
    """The readout of weights that attend to nothing, on tokens with these channels.

    This is how further layers take up the readouts of earlier forward passes. The
    channels are arrays of rank 2 that broadcast together; `one` is supplied.
    """
    one = jnp.ones_like(next(iter(channels.values())), shape=(1, 1))
    groups = {"context": Tokens(one[None], {"one": one} | channels)}
    weights = checks.checked(weights, one.dtype)
    for block in weights.blocks:
        groups = _run_block(block, weights, groups, {}, Context(one, one[0]))[0]
    return {
        k: layer.read(row, groups["context"].z) for k, row in weights.readout.items()
    }
