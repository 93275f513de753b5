"""Layers on one group of tokens, none of which depends on a query other than itself.

So a channel is one array [tokens, width], with no axis for the queries. Either axis may
have length 1 where it does not vary. On rows that are cached it may be a `Triangle`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import kernels
from ppd_icl.kernels import matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer import attention
from ppd_icl.transformer import weights as w
from ppd_icl.transformer.triangle import Triangle

Channels = dict[str, Any]

# Is shown a group of tokens, and their channels after each step of a block.
Watcher = Callable[[w.Group, list[Channels]], None]


class Tokens(NamedTuple):
    """Features [tokens, d], which are no padding, the channels, and steps in a loop."""

    x: Array
    real: Array
    z: Channels
    steps: Any = None


def full(value: Any, count: int, width: int = 1) -> Array:
    """A channel as an array of `count` rows, at least this wide."""
    if isinstance(value, Triangle):
        return value.dense(count)
    return jnp.broadcast_to(value, (count, max(width, value.shape[1])))


def _product(left: Array, value: Any) -> Array:
    if isinstance(value, Triangle):
        return value.times(left)
    return matmul(left, full(value, left.shape[1]))


def _pattern(
    head: w.Head, weights: w.Transformer, tokens: Tokens, keys: Tokens
) -> Array:
    """w_ij, [tokens, keys]."""
    if head.score:
        a = full(tokens.z[head.pair[0]], len(tokens.x))
        b = full(keys.z[head.pair[1]], len(keys.x))
        scores = matmul(full(a, len(a), b.shape[1]), full(b, len(b), a.shape[1]).T)
    else:
        K, Q = head.maps(weights.scales)
        kernel = head.kernel or weights.kernel
        scores = kernel(w.project(Q, tokens.x), w.project(K, keys.x))
    return jnp.where(keys.real[None], scores, 0)


def pool(keys: Tokens, key: str, value: str) -> Array:
    """Σ_i v_i b_iᵀ, which is all that linear attention needs of its keys."""
    if (known := keys.z.get(f"{value} by {key}")) is not None:
        return known
    values = jnp.where(keys.real[None], full(keys.z[value], len(keys.x)).T, 0)
    return _product(values, keys.z[key])


def _linear(head: w.Head, tokens: Tokens, keys: Tokens, value: str) -> Array:
    """Σ_i ⟨a_j, b_i⟩ v_i, with no pattern."""
    a, pooled = tokens.z[head.pair[0]], pool(keys, head.pair[1], value)
    if isinstance(a, Triangle):
        return a.times(full(pooled, len(pooled), len(tokens.x)), transposed=True).T
    width = max(a.shape[1], pooled.shape[1])
    return matmul(full(a, len(a), width), full(pooled, len(pooled), width).T)


def _own_score(head: w.Head, weights: w.Transformer, tokens: Tokens) -> Array:
    """w_jj, [tokens, 1]."""
    if head.score:
        a, b = (tokens.z[name] for name in head.pair)
        return jnp.sum(a * b, 1, keepdims=True)
    k, q = (w.project(matrix, tokens.x) for matrix in head.maps(weights.scales))
    return kernels.diagonal(head.kernel or weights.kernel, q, k)[:, None]


def attend_all(
    head: w.Head,
    weights: w.Transformer,
    tokens: Tokens,
    keys: Tokens | None,
    pattern: Any = None,
) -> list[Array]:
    """The attention's output for each row of V, then for u. Queries attend alone."""
    if pattern is None and keys and (head.uses_kernel or head.absolute):
        pattern = _pattern(head, weights, tokens, keys)

    zero = jnp.zeros((1, 1), tokens.x.dtype)

    def attend(name: str, size: Callable[[Array], Array]) -> Array:
        total = zero
        if keys and pattern is not None:
            total += _product(size(pattern), keys.z[name])
        elif keys:
            total += _linear(head, tokens, keys, name)
        if head.is_alone or head.keys == "all":
            total += size(_own_score(head, weights, tokens)) * tokens.z[name]
        return total

    def row_sum(row: w.Row, absolute: bool = False) -> Array:
        size = jnp.abs if absolute else jnp.asarray
        return sum((weight * attend(name, size) for name, weight in row.items()), zero)

    sums = [row_sum(row) for row in head.value.values()]
    return [*sums, row_sum(head.mass, head.absolute)] if head.mass else sums


def _loop(block: w.Block, step: Callable[..., Any], tokens: Tokens) -> Tokens:
    """Steps until the rows pass the block's test."""
    layers, count = jax.tree.map(lambda a: a[0], block.layers), len(tokens.x)

    def is_going(carry: tuple[Channels, Array]) -> Array:
        assert block.until is not None
        z = {name: full(a, count)[None] for name, a in carry[0].items()}
        z = {name: a[..., 0] if a.shape[-1] == 1 else a for name, a in z.items()}
        rows = Context(tokens.x, z["label"][0], tokens.real)
        return ~block.until(w.State(z, {}), rows)[0] & (carry[1] < block.steps)

    start = attention.widened(tokens.z, step, block.layers), jnp.int32(0)
    z, steps = jax.lax.while_loop(
        is_going, lambda c: (step(c[0], layers)[0], c[1] + 1), start
    )
    return tokens._replace(z=z, steps=steps)


def run_block(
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
        return None if head.is_alone else others

    built: dict[tuple, Array] = {}

    def unchanging(head: w.Head) -> Array | None:
        """A pattern that all steps share is built once."""
        keys, is_fixed = keys_of(head, tokens), not block.written & set(head.pair)
        if not (keys and is_fixed and head.shares_pattern and block.steps > 1):
            return None
        if (kind := (head.score, head.keys)) not in built:
            built[kind] = _pattern(head, weights, tokens, keys)
        return built[kind]

    patterns = [[unchanging(head) for head in layer.heads] for layer in block.layers]

    def step(z: Channels, layers: tuple[w.Layer, ...]) -> tuple[Channels, Any]:
        before, seen = z, []
        for layer, known in zip(layers, patterns, strict=True):
            now = tokens._replace(z=z)
            z = z | {to: attention.read(row, z) for to, row in layer.residual.items()}
            for head, pattern in zip(layer.heads, known, strict=True):
                sums = attend_all(head, weights, now, keys_of(head, now), pattern)
                for to, term in attention.head_term(head, now.z, sums).items():
                    z[to] = z[to] + term
            z = layer.feed_forward(z) if layer.feed_forward else z
            if block.sublayers:  # On padding they may give NaN, which 0 cannot mask.
                real = tokens.real[:, None]
                z = {
                    k: a if a is now.z[k] else jnp.where(real, a, now.z[k])
                    for k, a in z.items()
                }
            seen += [z] if watch else []
        return attention.broadcast(z, before), seen

    if block.until:
        return _loop(block, step, tokens)
    if block.steps == 1:
        z, seen = step(tokens.z, jax.tree.map(lambda a: a[0], block.layers))
        seen = jax.tree.map(lambda a: a[None], seen)
    else:
        z = attention.widened(tokens.z, step, block.layers)
        z, seen = jax.lax.scan(step, z, block.layers, block.steps)
    if watch:
        watch(block.on, seen)
    return tokens._replace(z=z)
