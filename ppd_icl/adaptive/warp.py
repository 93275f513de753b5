"""A transform of the labels, from none to a logarithm, with one number to fit.

On labels scaled to run from 0 to 1, it is log(1 + (e^b − 1) t)/b. The *bend* b is the
log of its slope at the least label over that at the greatest. So 0 is no transform,
log(greatest/least) is the logarithm, and a negative bend suits a long lower tail.

Beyond the labels it goes on in a straight line. Its inverse therefore never makes a
tail heavier, and every mean and variance is finite.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from ppd_icl.tasks import Context


@struct.dataclass
class Warp:
    """The fields may have a last axis over members. The result is standardised."""

    bend: Any
    centre: Any = 0.0
    scale: Any = 1.0

    @classmethod
    def of(cls, bend: Any, rows: Context) -> "Warp":
        """The one that gives these labels the mean 0 and the sd 1."""
        bent = cls(bend)(rows.y)
        centre = rows.masked(bent).sum() / rows.count
        variance = rows.masked((bent - centre) ** 2).sum() / rows.count
        return cls(bend, centre, jnp.sqrt(jnp.where(variance > 0, variance, 1)))

    @property
    def _b(self) -> Array:
        """Clear of 0/0."""
        return self.bend + jnp.where(abs(self.bend) < 1e-5, 2e-5, 0)

    def _slope(self, t: Array) -> Array:
        gain = jnp.expm1(self._b)
        return gain / (self._b * (1 + gain * t.clip(0, 1)))

    def __call__(self, t: Array) -> Array:
        inside = t.clip(0, 1)
        bent = jnp.log1p(jnp.expm1(self._b) * inside) / self._b
        return (bent + self._slope(t) * (t - inside) - self.centre) / self.scale

    def log_slope(self, t: Array) -> Array:
        return jnp.log(self._slope(t) / self.scale)

    def inverse(self, value: Array) -> Array:
        bent = self.centre + self.scale * value
        inside = bent.clip(0, 1)
        t = jnp.expm1(self._b * inside) / jnp.expm1(self._b)
        return t + (bent - inside) / self._slope(t)


def bend_ends(t: NDArray) -> tuple[float, float]:
    """The most that the labels can bend each way.

    A density gains without limit by stretching an end, and fastest where labels are
    tied there. So the slope may at most halve before as many labels again have passed.
    """

    def most(t: NDArray) -> float:
        place = min(2 * np.sum(t == t.min()), len(t) - 1)
        return float(np.log1p(1 / max(np.partition(t, place)[place], 1e-9)))

    return -most(1 - t), most(t)
