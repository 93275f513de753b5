"""Between a table's own units and the standard ones that the solvers work in.

All of it is float64, and centring comes before any cast.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.kernels import GP
from ppd_icl.tables import globe


def is_constant(values: NDArray) -> NDArray:
    """Along the first axis, to rounding: the sd of [0.1] * 3 is not 0."""
    return np.ptp(values, 0) <= 4 * np.finfo(float).eps * np.abs(values).max(0)


@struct.dataclass
class Units:
    """standard = (own − centre) / scale.

    Attributes:
      x_scale: one for each lengthscale.
      y_centre: a number, or one for each of several targets.
      y_scale, ratios: the first target's, and each one's as a multiple of that.
        Hyperparameters are in the first target's units.
      groups: for each embedded column, the index of its lengthscale.
      lift: for a sum of kernels, from standard features to those that its terms read.
    """

    x_centre: NDArray
    x_scale: NDArray
    y_centre: Any
    y_scale: float
    ratios: Any
    groups: tuple[int, ...] = struct.field(pytree_node=False)
    lonlat: tuple[int, int] | None = struct.field(pytree_node=False)
    lift: Callable[[Any], Any] | None = None

    @property
    def y_scales(self) -> Any:
        return self.y_scale * self.ratios

    def features(self, x: Any) -> Any:
        """In NumPy or in JAX, as x is."""
        x = globe.embed(x, self.lonlat) if self.lonlat else x
        x = (x - self.x_centre[None]) / self.x_scale[np.array(self.groups)][None]
        return self.lift(x) if self.lift else x

    def labels(self, y: NDArray) -> NDArray:
        return (y - self.y_centre) / self.y_scales

    def own(self, gp: GP) -> dict[str, Any]:
        first = [self.groups.index(i) for i in range(len(self.x_scale))]
        return {
            "lengthscale": gp.lengthscale[first] * self.x_scale,
            "amplitude": gp.amplitude * self.y_scale,
            "noise": gp.noise * self.y_scale,
        }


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
    one_label_scale: bool = False,
) -> Units:
    """The units in which these data have mean 0 and spread 1.

    Args:
      categories: the features that are codes, and stay as they are.
      one_scale: all other features share a scale, which keeps angles and distances.
      one_label_scale: several targets share one, since a value is given for them all.
    """
    columns = embedded_columns(x.shape[1], lonlat)
    x = globe.embed(x, lonlat) if lonlat else x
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

    middle = np.where(is_constant(y), y[0], y.mean(0))
    middle = middle if prior_mean is None else np.full_like(middle, prior_mean)
    spread = np.where(
        is_constant(np.concatenate([y, [middle]])),
        1e-6 * np.where(middle == 0, 1, abs(middle)),
        np.sqrt(np.mean((y - middle) ** 2, 0)),
    )
    require(
        np.isfinite(x_scale).all() and np.all((spread > 0) & (spread < np.inf)),
        "the values are too large or too small to square; rescale the columns",
    )
    if amplitude or (one_label_scale and y.ndim > 1):
        spread = np.full_like(spread, amplitude or np.sqrt(np.mean(spread**2)))
    scale = float(spread.flat[0])
    y_units = middle if y.ndim > 1 else float(middle), scale, spread / scale
    return Units(x_centre, x_scale, *y_units, tuple(groups.tolist()), lonlat)
