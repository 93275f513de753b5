"""Any weights as the paper's dense matrices, over tokens (features, channels)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl.errors import require
from ppd_icl.transformer.weights import (
    Head,
    Layer,
    Matrix,
    Row,
    Transformer,
    project,
    static,
)


@struct.dataclass
class DenseHead:
    """With D coordinates: K and Q are [r, D]; V, S, Γ are [D, D]; c, u are [D].

    Under linear attention K is the [1, D] row that picks the score, and Q is None; or
    the head `is_dot`, and scores ⟨Q z_j, K z_i⟩. The gate is `Gamma @ z + ungated`,
    and the denominator has `unnormalized` added.
    """

    K: Array
    Q: Array | None
    V: Array
    S: Array
    Gamma: Array
    ungated: Array
    c: Array
    u: Array
    unnormalized: Array
    guard: Array | None
    keys: str = static()
    absolute: bool = static()
    root: bool = static(default=False)
    is_dot: bool = static(default=False)
    kernel: Callable | None = static(default=None)


@struct.dataclass
class DenseFeedForward:
    """A token z gains `Write @ function(params, Read @ z)`."""

    Read: Array
    Write: Array
    params: Any
    function: Callable[[Any, Array], Array] = static()


@struct.dataclass
class DenseLayer:
    """It updates the tokens `on`. For cached weights, `rows` is the span being read."""

    R: Array
    heads: tuple[DenseHead, ...]
    feed_forward: DenseFeedForward | None = None
    on: str = static(default="all")
    rows: tuple[int, int] | None = static(default=None)


def _width(weights: Transformer, name: str, d: int, n: int | None) -> int:
    return n or 0 if name in weights.wide else weights.widths(d).get(name, 1)


def labels(weights: Transformer, d: int, n: int | None = None) -> list[str]:
    """The name of each of the D coordinates of a token.

    Args:
      weights: from a construction, or a model's `weights`.
      d: the number of features.
      n: the number of rows. It is needed only for wide channels.
    """
    require(n or not weights.wide, "wide channels have a place for each row; give n")
    names = [f"x[{i}]" for i in range(d)]
    for name in weights.channels:
        places = [f"{name}[{i}]" for i in range(_width(weights, name, d, n))]
        names += places if name in weights.vectors else [name]
    return names


def selectors(weights: Transformer, d: int, n: int | None) -> dict[str, np.ndarray]:
    """For each channel, the [width, D] rows of the identity that pick it out."""
    eye = np.eye(len(labels(weights, d, n)))[d:]
    widths = [_width(weights, name, d, n) for name in weights.channels]
    return dict(zip(weights.channels, np.split(eye, np.cumsum(widths)), strict=False))


def vector(row: Row, picks: dict[str, np.ndarray], dtype: Any) -> Array:
    """A row over narrow channels, [D]."""
    zero = jnp.zeros(next(iter(picks.values())).shape[1], dtype)
    return sum((a * picks[name][0].astype(dtype) for name, a in row.items()), zero)


def densify(
    layer: Layer, weights: Transformer, d: int, n: int | None = None
) -> DenseLayer:
    """One step's layer of `weights`, for d features and n rows."""
    picks, dtype = selectors(weights, d, n), jnp.result_type(weights.scales)
    size = len(labels(weights, d, n))

    def matrix(rows: Matrix) -> Array:
        """A weight between wide channels is that multiple of the identity."""
        total = jnp.zeros((size, size), dtype)
        for to, row in rows.items():
            for source, weight in row.items():
                places = np.broadcast_to(picks[source], picks[to].shape)
                total += weight * (picks[to].T @ places).astype(dtype)
        return total

    def left_out(rows: Matrix) -> Array:
        return jnp.asarray(
            sum((-picks[to].sum(0) for to in rows), np.ones(size)), dtype
        )

    def picked(*names: str) -> Array:
        return jnp.asarray(np.vstack([picks[name] for name in names]), dtype)

    def dense_head(head: Head) -> DenseHead:
        x = jnp.eye(size, d, dtype=dtype)
        features = picked(head.features).T if head.features else x
        K, Q = (project(M, features).T for M in head.maps(weights.scales))
        is_dot = isinstance(head.score, tuple)
        return DenseHead(
            K=picked(head.pair[1]) if head.score else K,
            Q=picked(head.pair[0]) if is_dot else None if head.score else Q,
            V=matrix(head.value),
            S=matrix(head.skip),
            Gamma=matrix(head.gate),
            ungated=left_out(head.gate),
            c=vector(head.sink, picks, dtype),
            u=vector(head.mass, picks, dtype),
            unnormalized=jnp.array(not (head.sink or head.mass), dtype),
            guard=picked(*head.guard) if head.guard else None,
            keys=head.keys,
            absolute=head.absolute,
            root=head.root,
            is_dot=is_dot,
            kernel=head.kernel,
        )

    residual = matrix(layer.residual) + jnp.diag(left_out(layer.residual))
    after = None
    if sub := layer.feed_forward:
        ends = picked(*sub.reads), picked(*sub.writes).T
        after = DenseFeedForward(*ends, sub.params, sub.function)
    return DenseLayer(residual, tuple(map(dense_head, layer.heads)), after)


def export(
    weights: Transformer, d: int | None = None, n: int | None = None
) -> list[DenseLayer]:
    """Every layer as dense matrices, in the order in which it runs.

    Args:
      weights: from a construction, or a model's `weights`.
      d: the number of features. It is needed only if they share one scale.
      n: the number of rows. It is needed only for wide channels and for spans.

    Returns:
      For each layer `R`, and `heads` with `K`, `Q`, `V`, `S`, `Gamma`, `c` and `u`.
      They act on the D coordinates that `labels` names. `ppd_icl.export` adds the bin
      head.
    """
    d, layers = d or len(weights.scales), []
    require(n or not weights.span, "the layers repeat for each span of rows; give n")
    spans: list[Any] = weights.spans(n) if n else [None]
    turns = [(block, rows) for rows in spans for block in weights.reading]
    for block, rows in turns + [(block, None) for block in weights.answering]:
        for step in range(block.steps):
            index = 0 if block.until else step
            for layer in jax.tree.map(lambda weight, i=index: weight[i], block.layers):
                matrices = densify(layer, weights, d, n)
                layers.append(dataclasses.replace(matrices, on=block.on, rows=rows))
    return layers
