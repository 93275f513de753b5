"""Any weights as the paper's dense matrices, over tokens (features, channels)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.transformer.weights import Head, Layer, Row, Transformer, static


@struct.dataclass
class DenseHead:
    """With D = d + channels: K and Q are [d, D]; V, S, Γ are [D, D]; c, u are [D].

    Under linear attention K is the [1, D] row that picks the score, and Q is None.
    The gate is `Gamma @ z + ungated`, and the denominator has `unnormalized` added.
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


@struct.dataclass
class DenseLayer:
    R: Array
    heads: tuple[DenseHead, ...]


def labels(weights: Transformer, d: int) -> list[str]:
    """The name of each of the D coordinates of a token."""
    return [f"x[{i}]" for i in range(d)] + list(weights.channels)


def vector(row: Row, names: list[str], dtype: Any) -> Array:
    return jnp.array([row.get(name, 0) for name in names], dtype)


def densify(layer: Layer, weights: Transformer, d: int) -> DenseLayer:
    """One step's layer of `weights`, for d features."""
    names, dtype = labels(weights, d), jnp.result_type(weights.scales)

    def matrix(rows: list[Row]) -> Array:
        return jnp.stack([vector(row, names, dtype) for row in rows])

    def dense_head(head: Head) -> DenseHead:
        scales = weights.scales if head.scales is None else head.scales
        features = jnp.eye(d, len(names), dtype=dtype) * scales[:, None]
        return DenseHead(
            K=matrix([{head.score: 1}]) if head.score else features,
            Q=None if head.score else features,
            V=matrix([head.value.get(name, {}) for name in names]),
            S=matrix([head.skip.get(name, {}) for name in names]),
            Gamma=matrix([head.gate.get(name, {}) for name in names]),
            ungated=jnp.array([name not in head.gate for name in names], dtype),
            c=vector(head.sink, names, dtype),
            u=vector(head.mass, names, dtype),
            unnormalized=jnp.array(not (head.sink or head.mass), dtype),
            guard=matrix([{name: 1} for name in head.guard]) if head.guard else None,
            keys=head.keys,
            absolute=head.absolute,
        )

    residual = matrix([layer.residual.get(name, {name: 1}) for name in names])
    return DenseLayer(residual, tuple(map(dense_head, layer.heads)))


def export(weights: Transformer, d: int | None = None) -> list[DenseLayer]:
    """Every layer in order. d is needed only if the features share one scale."""
    d = d or len(weights.scales)
    layers = []
    for block in weights.blocks:
        for step in range(block.steps):
            index = 0 if block.until else step
            sliced = jax.tree.map(lambda weight, i=index: weight[i], block.layers)
            layers += [densify(layer, weights, d) for layer in sliced]
    return layers
