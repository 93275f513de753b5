"""Between a table's own units and the standard ones that the solvers work in.

All of it is float64, and centring comes before any cast.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl import globe
from ppd_icl.errors import require
from ppd_icl.kernels import GP


def is_constant(values: NDArray) -> NDArray:
    """Along the first axis, to rounding: the sd of [0.1] * 3 is not 0."""
    return np.ptp(values, 0) <= 4 * np.finfo(float).eps * np.abs(values).max(0)


@dataclasses.dataclass(frozen=True)
class Units:
    """standard = (own − centre) / scale.

    Attributes:
      x_scale: one for each lengthscale.
      groups: for each embedded column, the index of its lengthscale.
      lift: for a sum of kernels, from standard features to those that its terms read.
    """

    x_centre: NDArray
    x_scale: NDArray
    y_centre: float
    y_scale: float
    groups: tuple[int, ...]
    lonlat: tuple[int, int] | None
    lift: Callable[[NDArray], NDArray] | None = None

    def features(self, x: NDArray) -> NDArray:
        scale = self.x_scale[list(self.groups)]
        x = (globe.embed(x, self.lonlat) - self.x_centre) / scale
        return self.lift(x) if self.lift else x

    def labels(self, y: NDArray) -> NDArray:
        return (y - self.y_centre) / self.y_scale

    def _scale(self, name: str) -> Any:
        return self.x_scale if name == "lengthscale" else self.y_scale

    def standard(self, own: dict[str, Any]) -> dict[str, Any]:
        """Hyperparameters by name, in standard units."""
        return {name: value / self._scale(name) for name, value in own.items()}

    def own(self, gp: GP) -> dict[str, Any]:
        first = [self.groups.index(i) for i in range(len(self.x_scale))]
        values = {"lengthscale": gp.lengthscale[first]}
        values |= {"amplitude": gp.amplitude, "noise": gp.noise}
        return {name: value * self._scale(name) for name, value in values.items()}


def embedded_columns(
    count: int, lonlat: tuple[int, int] | None
) -> list[tuple[int, ...]]:
    """For each feature, the columns that it has after `globe.embed`."""
    others = [i for i in range(count) if i not in (lonlat or ())]
    first = 3 if lonlat else 0
    return [
        (first + others.index(i),) if i in others else (0, 1, 2) for i in range(count)
    ]


def measure(
    x: NDArray,
    y: NDArray,
    prior_mean: float | None,
    amplitude: float | None,
    lonlat: tuple[int, int] | None,
    centre: bool,
    categories: Sequence[int] = (),
    one_scale: bool = False,
) -> Units:
    """The units in which these data have mean 0 and spread 1.

    Args:
      categories: the features that are codes, and stay as they are.
      one_scale: all other features share a scale, which keeps angles and distances.
    """
    columns, x = embedded_columns(x.shape[1], lonlat), globe.embed(x, lonlat)
    index = np.arange(x.shape[1])
    is_code = np.isin(index, [columns[i][0] for i in categories])
    x_centre = np.where(is_code | (not centre), 0, x.mean(0))
    is_shared = ~is_code if one_scale else index < (3 if lonlat else 0)
    groups = np.unique(np.where(is_shared, -1, index), return_inverse=True)[1]
    is_idle = is_code | (is_constant(x) & centre)
    x_scale = np.sqrt(
        np.bincount(groups, np.where(is_idle, 0, np.mean((x - x_centre) ** 2, 0)))
    )
    x_scale[x_scale == 0] = 1

    if prior_mean is None:
        prior_mean = y[0] if is_constant(y) else y.mean()
    spread = np.sqrt(np.mean((y - prior_mean) ** 2))
    if is_constant(np.append(y, prior_mean)):
        spread = 1e-6 * (abs(prior_mean) or 1.0)
    require(
        np.isfinite(x_scale).all() and 0 < spread < np.inf,
        "the values are too large or too small to square; rescale the columns",
    )
    y_units = float(prior_mean), float(amplitude or spread)
    return Units(x_centre, x_scale, *y_units, tuple(groups.tolist()), lonlat)
