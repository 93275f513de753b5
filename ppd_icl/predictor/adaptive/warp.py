"""A transform of the labels, from none to a logarithm, with one number to fit.

On labels scaled to run from 0 to 1, it is log(1 + (e^b − 1) t)/b. The *bend* b is the
log of its slope at the least label over that at the greatest. So 0 is no transform,
log(greatest/least) is the logarithm, and a negative bend suits a long lower tail.

Beyond the labels it goes on in a straight line. Its inverse therefore never makes a
tail heavier, and every mean and variance is finite.
"""

import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.support.arrays import Array, namespace


@struct.dataclass
class Warp:
    """The transform with one bend, followed by (value − centre)/scale."""

    bend: Array
    centre: Array = 0.0
    scale: Array = 1.0

    @classmethod
    def of(cls, bend: Array, t: Array) -> "Warp":
        """The transform that gives the labels t the mean 0 and the sd 1."""
        xp, bent = namespace(bend, t), cls(bend)(t)
        return cls(bend, bent.mean(), xp.sqrt(xp.where(bent.var() > 0, bent.var(), 1)))

    @property
    def _b(self) -> Array:
        """The bend, moved clear of 0/0."""
        return self.bend + 2e-5 * (abs(self.bend) < 1e-5)

    def _slope(self, t: Array) -> Array:
        gain = namespace(self).expm1(self._b)
        return gain / (self._b * (1 + gain * t.clip(0, 1)))

    def __call__(self, t: Array) -> Array:
        xp, inside = namespace(self, t), t.clip(0, 1)
        bent = xp.log1p(xp.expm1(self._b) * inside) / self._b
        return (bent + self._slope(t) * (t - inside) - self.centre) / self.scale

    def log_slope(self, t: Array) -> Array:
        """The log of the transform's derivative at t."""
        return namespace(self, t).log(self._slope(t) / self.scale)

    def inverse(self, value: Array) -> Array:
        """The t whose transform is `value`."""
        xp, bent = namespace(self, value), self.centre + self.scale * value
        inside = bent.clip(0, 1)
        t = xp.expm1(self._b * inside) / xp.expm1(self._b)
        return t + (bent - inside) / self._slope(t)


def bend_ends(t: NDArray) -> tuple[float, float]:
    """The least and the greatest bend that the labels t allow.

    A density gains without limit by stretching an end, and fastest where labels are
    tied there. So the slope may at most halve before as many labels again have passed.
    """

    def most(t: NDArray) -> float:
        place = min(2 * np.sum(t == t.min()), len(t) - 1)
        return float(np.log1p(1 / max(np.partition(t, place)[place], 1e-9)))

    return -most(1 - t), most(t)
