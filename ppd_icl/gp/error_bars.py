"""Known error bars, as a problem with one noise and a weighted kernel.

Row i has the noise variance σ² + s_i². Let σ₀² be the least of those, and multiply each
label by c_i = σ₀/√(σ² + s_i²). All rows then have the noise σ₀, and f has the kernel
c_i c_j κ(x_i, x_j). So every construction and every bound applies as it stands.

c comes from one more feature, e_i = √(s_i² − min s²), whose lengthscale is σ₀. A query
has e = 0, and so c = 1.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.gp import neighbors
from ppd_icl.kernels import GP, Kernel
from ppd_icl.tasks import Context


def _weight(scaled: Array) -> Array:
    return 1 / jnp.sqrt(1 + scaled[:, -1] ** 2)


@dataclasses.dataclass(frozen=True)
class _Weighted:
    kernel: Kernel

    def __call__(self, x: Array, y: Array) -> Array:
        c = _weight(x)[:, None] * _weight(y)[None]
        return c * self.kernel(x[:, :-1], y[:, :-1])

    def place(self, x: Any) -> Any:
        return kernels.place(self.kernel, x[:, :-1])

    def levels(self, x: Any) -> Any:
        return neighbors.places(self.kernel, x[:, :-1])[1]

    def radius(self, x: Array) -> Array:
        return kernels.radius(self.kernel, x[:, :-1])


weighted = functools.cache(_Weighted)


def has_bars(gp: GP) -> bool:
    return isinstance(gp.kernel, _Weighted)


def absorb(gps: list[GP], x: NDArray, bars: NDArray) -> tuple[list[GP], NDArray]:
    """The GPs with one noise, and the rows with their extra feature."""

    def one(gp: GP) -> GP:
        noise = np.hypot(gp.noise, bars.min())
        lengthscale = np.append(np.broadcast_to(gp.lengthscale, x.shape[1]), noise)
        return GP(lengthscale, gp.amplitude, noise, weighted(gp.kernel))

    excess = np.sqrt((bars - bars.min()) * (bars + bars.min()))
    return list(map(one, gps)), np.column_stack([x, excess])


def scaled(gp: GP, context: Context) -> tuple[Context, Any]:
    """The rows with the labels c y, and what that adds to each target's log p(y)."""
    if not has_bars(gp):
        return context, 0
    c = _weight(context.x * gp.scales[None])
    y = jnp.expand_dims(c, range(1, context.y.ndim)) * context.y
    return dataclasses.replace(context, y=y), context.masked(jnp.log(c)).sum()


def condition(inner: Callable[[Context], Any], gp: GP, context: Context) -> Any:
    """Any `condition` of a GP from `absorb`, for labels that are not yet scaled."""
    return inner(scaled(gp, context)[0])
