"""One layer for all queries at once.

Kernel scores depend on the features alone, so the pattern among the context
tokens is the same for every query, and applies to all their states as one matmul.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl import kernels
from ppd_icl.kernels import Kernel, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer import weights as w

# A quantity on the context tokens and on the query token, laid out like `State`.
Pair = tuple[Array, Array]


class Pattern(NamedTuple):
    """Kernel scores.

    Attributes:
      factors: their product is the [n, n] pattern among the context tokens.
      cross: between each query and the context, [q, n].
      own: of each query with itself, [q, 1].
      back: where K ≠ Q, the scores with which the context attends to each query.
    """

    factors: tuple[Array, ...]
    cross: Array
    own: Array
    back: Array | None = None


def context_factors(kernel: Kernel, scales: Array, x: Array) -> tuple[Array, ...]:
    x = x * scales[None]
    if kernel is kernels.linear and 2 * x.shape[1] < x.shape[0]:
        return x, x.T  # Costs n·d where the full pattern costs n².
    return (kernel(x, x),)


def pattern(
    kernel: Kernel,
    scales: Array,
    x: Array,
    queries: Array,
    factors: tuple[Array, ...] | None = None,
) -> Pattern:
    queries = queries * scales[None]
    return Pattern(
        factors or context_factors(kernel, scales, x),
        kernel(queries, x * scales[None]),
        kernels.diagonal(kernel, queries)[:, None],
    )


def own_pattern(
    head: w.Head, weights: w.Transformer, x: Array, queries: Array
) -> Pattern:
    """For a head that does not share the transformer's."""
    kernel, (K, Q) = head.kernel or weights.kernel, head.maps(weights.scales)
    if K is Q and K.ndim == 1:
        return pattern(kernel, K, x, queries)
    (k, k_query), (q, q_query) = (
        (w.project(M, x), w.project(M, queries)) for M in (K, Q)
    )
    own = kernels.diagonal(kernel, q_query, k_query)[:, None]
    return Pattern((kernel(k, q),), kernel(q_query, k), own, kernel(k_query, q))


def read(row: w.Row, channels: dict[str, Array]) -> Array:
    """A row of weights times the channels."""
    terms = [weight * channels[name] for name, weight in row.items()]
    if not terms:
        return jnp.zeros((1, 1), next(iter(channels.values())).dtype)
    return sum(terms[1:], terms[0])


def _read_both(row: w.Row, state: w.State) -> Pair:
    return read(row, state.context), read(row, state.query)


def _as_keys(values: Array, context: Context) -> Array:
    return context.masked(jnp.broadcast_to(values, (len(values), len(context.y))))


def inner(a: Array, b: Array, context: Context) -> Array:
    """Σ_i a_i b_i over the real context tokens, [q, 1]."""
    return jnp.sum(_as_keys(a * b, context), 1, keepdims=True)


def _kernel_sums(
    rows: list[w.Row], keys: str, scores: Pattern, state: w.State, context: Context
) -> list[Pair]:
    """Σ_i w_ij row·z_i for each row."""
    sums = [_read_both({}, state)] * len(rows)
    if rows and keys != "query":
        values = [_as_keys(read(row, state.context), context) for row in rows]
        product = jnp.concatenate(values)
        for factor in scores.factors:
            product = matmul(product, factor)
        parts = jnp.split(product, np.cumsum([len(v) for v in values])[:-1])
        sums = [
            (part, jnp.sum(scores.cross * value, 1, keepdims=True))
            for part, value in zip(parts, values, strict=True)
        ]
    if keys != "context":
        values = [read(row, state.query) for row in rows]
        back = scores.cross if scores.back is None else scores.back
        sums = [
            (on_context + back * value, on_query + scores.own * value)
            for (on_context, on_query), value in zip(sums, values, strict=True)
        ]
    return sums


def _linear_sums(
    rows: list[w.Row], keys: str, score: Pair, state: w.State, context: Context
) -> list[Pair]:
    """The same for a score that is the key's alone: one number for all tokens."""
    pooled = {}
    for name in sorted(set().union(*rows)):
        over_context = inner(score[0], state.context[name], context)
        own = score[1] * state.query[name]
        totals = {"context": over_context, "query": own, "all": over_context + own}
        pooled[name] = totals[keys]
    return [(read(row, pooled or state.query),) * 2 for row in rows]


def _sums(
    head: w.Head, scores: Pattern, state: w.State, context: Context
) -> list[Pair]:
    """The attention's output for each row of V, then for u if there is one."""

    def attend(rows: list[w.Row], absolute: bool) -> list[Pair]:
        if isinstance(head.score, str):
            score = state.context[head.score], state.query[head.score]
            score = (abs(score[0]), abs(score[1])) if absolute else score
            return _linear_sums(rows, head.keys, score, state, context)
        used = scores
        if absolute:
            full = matmul(*used.factors) if len(used.factors) > 1 else used.factors[0]
            used = jax.tree.map(abs, used._replace(factors=(full,)))
        return _kernel_sums(rows, head.keys, used, state, context)

    values, mass = list(head.value.values()), [head.mass] if head.mass else []
    if head.absolute:
        return attend(values, False) + attend(mass, True)
    return attend(values + mass, False)


def head_term(
    head: w.Head, z: dict[str, Array], sums: list[Array], resolved: Any = None
) -> dict[str, Array]:
    """What a head adds to tokens z, from its attention to each row of V, then to u."""
    numerators = {to: read(row, z) for to, row in head.skip.items()}
    for to, total in zip(head.value, sums, strict=False):
        numerators[to] = numerators.get(to, 0) + total
    denominator = read(head.sink, z) + (sums[-1] if head.mass else 0)
    if not (head.sink or head.mass):
        denominator += 1
    if head.guard:
        denominator = jnp.where(resolved & (denominator > 0), denominator, jnp.inf)
    if head.root:
        denominator = jnp.sqrt(denominator)
    ratios = {to: value / denominator for to, value in numerators.items()}
    for to in sorted(ratios.keys() & head.gate.keys()):
        ratios[to] = read(head.gate[to], z) * ratios[to]
    return ratios


def _head_terms(
    head: w.Head, scores: Pattern, state: w.State, context: Context
) -> list[dict[str, Array]]:
    """The head's term on the context and on the query."""
    sums, resolved = _sums(head, scores, state, context), None
    if head.guard:
        watched = [state.context[name] for name in head.guard]
        resolved = w.is_resolved(*(inner(z, z, context) for z in watched))
    return [
        head_term(head, z, [pair[side] for pair in sums], resolved)
        for side, z in enumerate(state)
    ]


def apply_layer(
    layer: w.Layer, scores: list[Pattern], state: w.State, context: Context
) -> w.State:
    """The state after `layer`, given the pattern of each of its heads."""
    sides = [z | {to: read(r, z) for to, r in layer.residual.items()} for z in state]
    for head, head_scores in zip(layer.heads, scores, strict=True):
        terms = _head_terms(head, head_scores, state, context)
        for z, added in zip(sides, terms, strict=True):
            for to, term in added.items():
                z[to] = z[to] + term
    return w.State(*(map(layer.feed_forward, sides) if layer.feed_forward else sides))


def broadcast(state: Any, like: Any) -> Any:
    def grow(a: Array, b: Array) -> Array:
        return jnp.broadcast_to(a, jnp.broadcast_shapes(a.shape, b.shape))

    return jax.tree.map(grow, state, like)


def widened(state: Any, step: Callable[..., Any], layers: tuple[w.Layer, ...]) -> Any:
    """The state broadcast just far enough that `step` keeps its shapes."""
    layers = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), layers)
    while True:
        wider = broadcast(state, jax.eval_shape(step, state, layers)[0])
        if jax.tree.all(jax.tree.map(lambda a, b: a.shape == b.shape, state, wider)):
            return state
        state = wider
