"""One layer, for all queries at once.

A channel is one array [lanes, tokens], with length 1 along an axis that it does not
vary on. So work that does not depend on the query is done once, and one pattern of
scores serves all lanes in one matmul.

- Where the rows attend to the query, each query has a sequence of its own, which is a
  lane. The rows are then [1 or q, n], and the query is [1 or q, 1].
- In cached weights they do not, so the queries are q more tokens of one sequence. The
  lanes are then the places of a wide or a per-feature channel.

A third axis for the places would be simpler, but XLA's CPU reductions are several
times as slow on an array that has a spare axis of length 1.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl import kernels
from ppd_icl.kernels import matmul
from ppd_icl.transformer import weights as w
from ppd_icl.transformer.cache import Triangle

Channels = dict[str, Any]


class Tokens(NamedTuple):
    """One group of tokens.

    Attributes:
      x: features, [1, tokens, d]; or [q, 1, d] where each query has a lane.
      z: channels. On rows that are cached, a wide one is a `Triangle`.
      real: False on padding, [1, tokens].
      pooled: sums over these tokens that are at hand; see `Cache`.
    """

    x: Array
    z: Channels
    real: Array | None = None
    pooled: dict[tuple[str, str], Array] | None = None

    def as_keys(self, channel: Any) -> Any:
        """On every token, and 0 on padding, whatever the layers made of that."""
        if isinstance(channel, Triangle):
            return channel
        channel = jnp.broadcast_to(channel, (len(channel), self.x.shape[1]))
        return channel if self.real is None else jnp.where(self.real, channel, 0)


# By name: the `context`, any `earlier` rows, and the `query`.
Groups = dict[str, Tokens]


def read(row: w.Row, channels: Channels) -> Array:
    """A row of weights times the channels."""
    terms = [weight * channels[name] for name, weight in row.items()]
    if not terms:
        return jnp.zeros((1, 1), jax.tree.leaves(channels)[0].dtype)
    return sum(terms[1:], terms[0])


def product(left: Any, right: Any) -> Array:
    """A matmul. Either side may be a `Triangle`, or not vary along the inner axis."""
    if isinstance(right, Triangle):
        left = left.dense() if isinstance(left, Triangle) else left
        return product(right.T, left.T).T
    if isinstance(left, Triangle):
        return left.times(jnp.broadcast_to(right, (left.size, right.shape[1])))
    k = max(left.shape[1], len(right))
    left, right = (jnp.broadcast_to(a, (len(a), k)) for a in (left, right.T))
    if k == 1:
        return left * right.T
    return _inner(left, right) if len(right) == 1 else matmul(left, right.T)


def _inner(values: Any, scores: Array) -> Array:
    """Σ_i in each lane, [lanes, 1]."""
    if isinstance(values, Triangle):
        return product(values, scores.T)
    return jnp.sum(values * scores, 1, keepdims=True)


class Shared(NamedTuple):
    """Scores that all lanes share. Their factors' product is [keys, tokens]."""

    factors: tuple[Any, ...]

    def attend(self, values: Any) -> Array:
        return functools.reduce(product, self.factors, values)

    def multiplied_out(self) -> "Shared":
        return Shared((functools.reduce(product, self.factors),))

    def sizes(self) -> "Shared":
        return jax.tree.map(abs, self.multiplied_out())


class PerLane(NamedTuple):
    """Scores w_ij = a_j b_i, which differ between lanes. Each factor is a channel."""

    a: Array
    b: Array

    def attend(self, values: Any) -> Array:
        return self.a * _inner(values, self.b)

    def sizes(self) -> "PerLane":
        return jax.tree.map(abs, self)


# Patterns that are at hand, by the group that attends, its keys, and any linear score.
Patterns = dict[tuple[str, ...], Shared | PerLane]


def pool(keys: Tokens, key: str, value: str, wide: tuple[str, ...] = ()) -> Array:
    """Σ_i v_i b_iᵀ, which is all that linear attention needs of its keys."""
    if keys.pooled and (key, value) in keys.pooled:
        return keys.pooled[key, value]
    b, v = keys.as_keys(keys.z[key]), keys.as_keys(keys.z[value])
    return product(v, b.T) if key in wide else _inner(v, b)


def sources(head: w.Head, name: str, groups: Groups) -> list[str]:
    """The groups that the group `name` attends to. A query sees no other query."""
    wanted = ("context", "query") if head.keys == "all" else (head.keys,)
    found = [group for group in wanted if group == "self" or group in groups]
    return ["self" if group == name == "query" else group for group in found]


def _own_factor(head: w.Head, tokens: Tokens) -> Any:
    """The attending token's part of a linear score."""
    is_plain = isinstance(head.score, str)
    return jnp.ones((1, 1), tokens.x.dtype) if is_plain else tokens.z[head.pair[0]]


def scores(
    head: w.Head, weights: w.Transformer, groups: Groups, name: str, source: str
) -> Shared | PerLane:
    """Of one group's attention to another. Under `self`, a is each token's w_jj."""
    tokens, keys = groups[name], groups[name if source == "self" else source]
    one = jnp.ones((1, 1), tokens.x.dtype)
    if head.score:
        a, b = _own_factor(head, tokens), keys.z[head.pair[1]]
        is_wide = head.pair[1] in weights.vectors
        if source == "self":
            return PerLane(jnp.sum(a * b, 0, keepdims=True) if is_wide else a * b, one)
        return (
            Shared((keys.as_keys(b).T, a)) if is_wide else PerLane(a, keys.as_keys(b))
        )
    kernel, (lanes, count, d) = head.kernel or weights.kernel, tokens.x.shape
    K, Q = head.maps(weights.scales)

    def features(of: Tokens) -> Array:
        if not head.features:
            return of.x.reshape(-1, d)
        shape = weights.widths(d)[head.features], of.x.shape[1]
        return jnp.broadcast_to(of.as_keys(of.z[head.features]), shape).T

    k, q = w.project(K, features(keys)), w.project(Q, features(tokens))
    if source == "self":
        return PerLane(kernels.diagonal(kernel, q, k).reshape(lanes, count), one)
    if lanes > 1:
        return PerLane(one, kernels.gram(kernel, q, k))
    if len(keys.x) > 1:
        return PerLane(kernels.gram(kernel, k, q), one)
    if kernels.traits(kernel).is_linear and source == name and 2 * k.shape[1] < count:
        return Shared((k, q.T))  # Costs n·d where the full pattern costs n².
    return Shared((kernels.gram(kernel, k, q),))


def _weighted(
    pattern: Shared | PerLane, rows: list[w.Row], keys: Tokens, wide: tuple[str, ...]
) -> list[Array]:
    """Σ_i w_ij row·z_i for each row."""
    if (names := set().union(*rows)) & set(wide):
        each = {k: pattern.attend(keys.as_keys(keys.z[k])) for k in sorted(names)}
        return [read(row, each) for row in rows]
    values = [keys.as_keys(read(row, keys.z)) for row in rows]
    if len(values) < 2 or isinstance(pattern, PerLane):
        return list(map(pattern.attend, values))
    ends = np.cumsum([len(value) for value in values])
    return jnp.split(pattern.attend(jnp.concatenate(values)), ends[:-1])


def attention(
    head: w.Head, weights: w.Transformer, groups: Groups, name: str, known: Patterns
) -> list[Array]:
    """What the group `name` gets from its keys, for each row of V and then for u."""
    values, mass = list(head.value.values()), [head.mass] if head.mass else []
    tokens, rows, wide = groups[name], values + mass, weights.vectors

    def linear(keys: Tokens, value: str) -> Array:
        a, pooled = _own_factor(head, tokens), pool(keys, head.pair[1], value, wide)
        return product(pooled, a) if head.pair[1] in wide else a * pooled

    def from_group(source: str) -> list[Array]:
        pattern = known.get((name, source, *head.pair)) if head.shares_pattern else None
        if head.score and not (pattern or head.absolute or source == "self"):
            each = {v: linear(groups[source], v) for v in sorted(set().union(*rows))}
            return [read(row, each) for row in rows]
        pattern = pattern or scores(head, weights, groups, name, source)
        size = pattern.sizes() if head.absolute and mass else pattern
        if source == "self":
            own: list[Any] = [pattern[0]] * len(values) + [size[0]] * len(mass)
            return [a * read(row, tokens.z) for a, row in zip(own, rows, strict=True)]
        if size is pattern:
            return _weighted(pattern, rows, groups[source], wide)
        signed = _weighted(pattern, values, groups[source], wide)
        return signed + _weighted(size, mass, groups[source], wide)

    parts = [from_group(source) for source in sources(head, name, groups) if any(rows)]
    if not parts:
        return [jnp.zeros((1, 1), tokens.x.dtype)] * len(rows)
    return [sum(each[1:], each[0]) for each in zip(*parts, strict=True)]


def _head_term(head: w.Head, z: Channels, sums: list[Array], rows: Tokens) -> Channels:
    """What a head adds to tokens z, from its `attention`. A guard watches `rows`."""
    numerators = {to: read(row, z) for to, row in head.skip.items()}
    for to, total in zip(head.value, sums, strict=False):
        numerators[to] = numerators.get(to, 0) + total
    denominator = read(head.sink, z) + (sums[-1] if head.mass else 0)
    if not (head.sink or head.mass):
        denominator += 1
    if head.guard:
        resolved = w.is_resolved(*(pool(rows, name, name) for name in head.guard))
        denominator = jnp.where(resolved & (denominator > 0), denominator, jnp.inf)
    if head.root:
        denominator = jnp.sqrt(denominator)
    ratios = {to: value / denominator for to, value in numerators.items()}
    for to in sorted(ratios.keys() & head.gate.keys()):
        ratios[to] = read(head.gate[to], z) * ratios[to]
    return ratios


def apply_layer(
    layer: w.Layer, weights: w.Transformer, groups: Groups, name: str, known: Patterns
) -> Channels:
    """The channels of the group `name` after the layer."""
    old = groups[name].z
    z = old | {to: read(row, old) for to, row in layer.residual.items()}
    for head in layer.heads:
        sums = attention(head, weights, groups, name, known)
        for to, term in _head_term(head, old, sums, groups["context"]).items():
            z[to] = z[to] + term
    widths = weights.widths(groups[name].x.shape[2])
    return layer.feed_forward(z, widths) if layer.feed_forward else z
