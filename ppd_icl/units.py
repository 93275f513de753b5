"""Between a table's own units and the standard ones that the solvers work in.

All of it is float64, and centring comes before any cast.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.kernels import GP

EARTH_RADIUS_KM = 6371.0088

_LONGITUDE, _LATITUDE = {"lon", "long", "lng", "longitude"}, {"lat", "latitude"}


def is_constant(values: NDArray) -> NDArray:
    """Along the first axis, to rounding: the sd of [0.1] * 3 is not 0."""
    return np.ptp(values, 0) <= 4 * np.finfo(float).eps * np.abs(values).max(0)


def lonlat_columns(names: Sequence[str]) -> tuple[int, int]:
    """Longitude and latitude: by name where both are named, else the first two."""
    require(len(names) >= 2, "lonlat needs two features: longitude and latitude")
    found = [
        [i for i, name in enumerate(names) if name.strip().lower() in spellings]
        for spellings in (_LONGITUDE, _LATITUDE)
    ]
    return (found[0][0], found[1][0]) if all(found) else (0, 1)


def on_globe(x: NDArray, lonlat: tuple[int, int]) -> NDArray:
    """Whether each row's longitude and latitude can be degrees."""
    return (np.abs(x[:, lonlat[0]]) <= 360) & (np.abs(x[:, lonlat[1]]) <= 90)


def _embed(x: NDArray, lonlat: tuple[int, int] | None) -> NDArray:
    """Degrees become points in space, in km. Kernels of the chord are valid on a
    sphere, which kernels of the arc need not be."""
    if lonlat is None:
        return x
    require(
        on_globe(x, lonlat).all(),
        "lonlat needs degrees, with latitude within ±90 and longitude within ±360; "
        "check the features and their order",
    )
    lon, lat = np.radians(x[:, list(lonlat)]).T
    points = [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
    return np.column_stack(
        [EARTH_RADIUS_KM * np.stack(points, 1), np.delete(x, lonlat, 1)]
    )


@dataclasses.dataclass(frozen=True)
class Units:
    """standard = (own − centre) / scale.

    Attributes:
      x_scale: one for each lengthscale.
      groups: for each embedded column, the index of its lengthscale.
    """

    x_centre: NDArray
    x_scale: NDArray
    y_centre: float
    y_scale: float
    groups: tuple[int, ...]
    lonlat: tuple[int, int] | None

    def features(self, x: NDArray) -> NDArray:
        scale = self.x_scale[list(self.groups)]
        return (_embed(x, self.lonlat) - self.x_centre) / scale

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


def measure(
    x: NDArray,
    y: NDArray,
    prior_mean: float | None,
    amplitude: float | None,
    lonlat: tuple[int, int] | None,
    centre: bool,
) -> Units:
    """The units in which these data have mean 0 and spread 1."""
    x = _embed(x, lonlat)
    x_centre = x.mean(0) if centre else np.zeros(x.shape[1])
    groups = (
        tuple(range(x.shape[1])) if lonlat is None else (0, 0, *range(x.shape[1] - 2))
    )
    squares = np.where(is_constant(x) & centre, 0, np.mean((x - x_centre) ** 2, 0))
    x_scale = np.sqrt(np.bincount(groups, squares))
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
    return Units(
        x_centre, x_scale, float(prior_mean), float(amplitude or spread), groups, lonlat
    )
