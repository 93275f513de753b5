"""The network of Theorem 4.1: (μ, τ) to ψ = (μ/τ, −1/(2τ)), with written-down weights.

One layer of ReLUs draws a convex function as a broken line through chosen knots.
The first hidden layer draws s = 1/τ, on knots that are even in τ^(−½), which makes the
error the same on every piece. The second draws two squares, since

    uv = ((u + v)² − (u − v)²)/4        with u = μ/B and v = s·τ₋
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.kernels import matmul
from ppd_icl.transformer.finish import Finish
from ppd_icl.transformer.weights import FeedForward, Layer, Transformer, repeat

# Each layer's matrix, [out, in], and its bias.
Network = list[tuple[NDArray, NDArray]]


def relu_network(network: list[tuple[Array, Array]], token: Array) -> Array:
    """Affine maps, with a ReLU between each and the next."""
    for index, (matrix, bias) in enumerate(network):
        token = matmul(matrix, jax.nn.relu(token) if index else token) + bias
    return token


def _bends(knots: NDArray, values: NDArray) -> NDArray:
    """How the slope of the line through these points changes at each knot, in turn."""
    return np.diff(np.diff(values) / abs(np.diff(knots)), prepend=0)


def psi_network(
    width: int,
    mean_limit: float,
    variances: tuple[float, float],
    source: Callable[[NDArray], NDArray] = np.asarray,
) -> Network:
    """Two hidden layers of this width, for |μ| ≤ `mean_limit` and τ in `variances`.

    Args:
      source: the input that stands for each τ, if that is not τ itself. It must rise.
    """
    low, high = variances
    require(
        width >= 4 and width % 2 == 0, f"width is {width}; use an even number from 4"
    )
    require(
        0 < mean_limit < np.inf and 0 < low < high < np.inf,
        "the mean's limit must be positive, and the variances low,high above 0",
    )
    # Going down from the largest τ, all terms are positive and nothing cancels.
    tau = np.linspace(high**-0.5, low**-0.5, width - 1) ** -2.0
    first = np.vstack([[1, 0], [-1, 0], np.tile([0, -1], (width - 2, 1))])
    u = np.append([1, -1], np.zeros(width - 2)) / mean_limit
    v, v_bias = low * np.append([0, 0], _bends(source(tau), 1 / tau)), low / high

    # With |u| ≤ 1 and 0 < v ≤ 1, both v + u and v − u lie in [−1, 2].
    pieces = width // 2
    t = np.linspace(-1, 2, pieces + 1)
    second = np.vstack([np.tile(v + u, (pieces, 1)), np.tile(v - u, (pieces, 1))])
    product = np.append(_bends(t, t**2), -_bends(t, t**2)) * mean_limit / (4 * low)
    # The first unit of each square is never 0, and the two add up to 2v + 2.
    both = np.isin(np.arange(width), [0, pieces])
    return [
        (first.astype(float), np.append([0, 0], source(tau)[:-1])),
        (second, np.tile(v_bias - t[:-1], 2)),
        (np.vstack([product, -1.0 * both / (4 * low)]), np.array([0, 1 / (2 * low)])),
    ]


def _finished(params: tuple[Finish, list], token: Array) -> Array:
    normal = params[0](Normal(token[:1], token[1:]))
    return relu_network(params[1], jnp.append(normal.mean, normal.variance))


def with_relu_head(
    weights: Transformer, width: int, mean_limit: float, variances: tuple[float, float]
) -> Transformer:
    """These weights, and one more layer that also reads out `psi_1` and `psi_2`.

    A bin's logit is psi_1 ξ + psi_2 ξ² at its midpoint ξ. `bounds.relu_head_errors`
    bounds both errors, for moments inside the given ranges. Outside them ψ is wrong.

    Args:
      weights: any that read out `mean` and `variance`.
      width: of each of the two hidden layers; even, and at least 4.
      mean_limit: B, the largest size of μ, in the labels' units.
      variances: the least and the largest τ, such as σ² and σ² + α².
    """
    moments, psi = ("head_mean", "head_variance"), ("psi_1", "psi_2")
    rows = weights.readout["mean"], weights.readout["variance"]
    network = FeedForward(
        relu_network, moments, psi, psi_network(width, mean_limit, variances)
    )
    if weights.finish:  # A trained model's own head comes first.
        params = weights.finish, network.params
        network = dataclasses.replace(network, function=_finished, params=params)
    layer = Layer(residual=dict(zip(moments, rows, strict=True)), feed_forward=network)
    last = weights.blocks[-1]
    return dataclasses.replace(
        weights,
        blocks=(*weights.blocks, repeat([layer], frozen=last.frozen, on=last.on)),
        readout=weights.readout | {name: {name: 1.0} for name in psi},
        channels=(*weights.channels, *moments, *psi),
    )
