"""Longitude and latitude: which columns they are, and how longitudes wrap."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import require

EARTH_RADIUS_KM = 6371.0088

# Words for longitude and for latitude. The first pair that tells is taken.
_WORDS = (
    ({"lon", "long", "lng", "longitude", "longitud"}, {"lat", "latitude", "latitud"}),
    ({"x", "xloc", "xcoord", "east"}, {"y", "yloc", "ycoord", "north"}),
)


def columns(
    names: Sequence[str], places: Sequence[int], are_named: bool
) -> tuple[int, int]:
    """Longitude and latitude among these places: by name, or an array's first two."""
    require(len(places) >= 2, "lonlat needs two features: longitude and latitude")
    words = {
        i: {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", names[i])}
        for i in places
        if are_named
    }
    for pair in _WORDS:
        # A name that is the word alone wins: `long` over `long_term`.
        lon, lat = (
            [i for i in words if names[i].strip().lower() in own]
            or [i for i in words if words[i] & own]
            for own in pair
        )
        if len(lon) == len(lat) == 1 and lon != lat:
            return lon[0], lat[0]
    require(
        not are_named,
        "lonlat finds no longitude and latitude among "
        f"{', '.join(repr(names[i]) for i in places[:6])}; name those columns lon and "
        "lat, or leave lonlat out",
    )
    return places[0], places[1]


def columns_of_old_files(names: Sequence[str]) -> tuple[int, int]:
    """The narrower rule that estimators in formats 1 and 2 were fitted under."""
    found = [
        [i for i, name in enumerate(names) if name.strip().lower() in spellings]
        for spellings in ({"lon", "long", "lng", "longitude"}, {"lat", "latitude"})
    ]
    return (found[0][0], found[1][0]) if all(found) else (0, 1)


def holds(x: NDArray, lonlat: tuple[int, int]) -> NDArray:
    """Whether each row's longitude and latitude can be degrees."""
    return (np.abs(x[:, lonlat[0]]) <= 360) & (np.abs(x[:, lonlat[1]]) <= 90)


def require_degrees(x: NDArray, lonlat: tuple[int, int]) -> None:
    require(
        holds(x, lonlat).all(),
        "lonlat needs degrees, with latitude within ±90 and longitude within ±360; "
        "check the features and their order",
    )


def embed(x: Any, lonlat: tuple[int, int]) -> Any:
    """Degrees become points in space, in km, and the other features follow them.

    Kernels of the chord are valid on a sphere, which kernels of the arc need not be.
    x is NumPy's or JAX's. Only the first has values that can be checked.
    """
    xp = x.__array_namespace__()
    if xp is np:
        require_degrees(x, lonlat)
    lon, lat = (xp.radians(x[:, i]) for i in lonlat)
    points = [xp.cos(lat) * xp.cos(lon), xp.cos(lat) * xp.sin(lon), xp.sin(lat)]
    others = [x[:, i] for i in range(x.shape[1]) if i not in lonlat]
    return xp.stack([*(EARTH_RADIUS_KM * axis for axis in points), *others], axis=1)


def arc(longitudes: NDArray) -> tuple[float, float]:
    """The west and east ends of the shortest arc that holds them; east may pass 180.

    It is their own range unless that is over 30° longer, so a globe keeps its seam.
    """
    low, high = longitudes.min(), longitudes.max()
    around = np.unique(unwrapped(longitudes, low))
    gaps = np.diff(around, append=low + 360)
    widest = gaps.argmax()
    if high - low <= 360 and gaps[widest] <= gaps[-1] + 30:
        return low, high
    west = around[(widest + 1) % len(around)]
    return west, west + 360 - gaps[widest]


def unwrapped(longitudes: NDArray, west: float) -> NDArray:
    """The same meridians, from `west` to 360 degrees east of it."""
    return longitudes - 360 * np.floor((longitudes - west) / 360)


def written_like(longitudes: NDArray, examples: NDArray) -> NDArray:
    """From 0 to 360 if the examples are, and otherwise from −180 to 180."""
    west = 0 if examples.max() > 180 else -180
    is_inside = (longitudes >= west) & (longitudes <= west + 360)
    return np.where(is_inside, longitudes, unwrapped(longitudes, west))
