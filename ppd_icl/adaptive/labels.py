"""What the labels themselves say: their range, their resolution, and any floor at 0."""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.tables.units import is_constant

# In ranges of the labels: the narrowest cell, and a depth that stands for −∞.
_FINEST, _DEEP = 1e-7, 1e6


@dataclasses.dataclass(frozen=True)
class Labels:
    y: NDArray

    @functools.cached_property
    def range(self) -> tuple[float, float]:
        """The least label, and how far it is to the greatest."""
        low = float(self.y.min())
        with np.errstate(over="ignore"):
            span = 1e-6 * (abs(low) or 1) if is_constant(self.y) else np.ptp(self.y)
        require(
            1e-140 < span < 1e140,
            "the labels are too large or too small to square; rescale them",
        )
        return low, float(span)

    @functools.cached_property
    def t(self) -> NDArray:
        """From 0 to 1."""
        return (self.y - self.range[0]) / self.range[1] * ~is_constant(self.y)

    @functools.cached_property
    def cells(self) -> NDArray:
        """The values of t that each label stands for, [2, n].

        Tied labels were rounded. A density could gain without limit on them, and the
        probability of their cell cannot. A 0 that is the floor stands for all below it.
        """
        gaps = np.diff(np.unique(self.t))
        half = max(gaps.min() if 0 < len(gaps) < len(self.t) - 1 else 0, _FINEST) / 2
        is_floor = (self.y == 0) & (self.below_zero[1] > 0)
        return np.stack([np.where(is_floor, -_DEEP, self.t - half), self.t + half])

    @property
    def below_zero(self) -> tuple[float, float]:
        """The shares of any mass below 0 that stay there, and that move to 0.

        After n labels with no negative one, 1/(n + 1)² stays, so that a negative label
        is unlikely but never impossible. The rest moves to 0 if some labels are 0.
        """
        if self.y.min() < 0 or is_constant(self.y):
            return 1.0, 0.0
        kept = (len(self.y) + 1.0) ** -2
        return kept, (1 - kept) * float(self.y.min() == 0)
