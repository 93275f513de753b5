"""Seasons: a date's phase in the year, the week and the day, as further features.

A phase is a point on a circle, so it is two numbers. Dates are days since 1970.
"""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.support.arrays import Array, namespace

# Each cycle's length in days.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}

# The place of a date among the features, and the name of one of its cycles.
Season = tuple[int, str]


def _is_shown(days: NDArray, length: float) -> bool:
    """Whether the distinct, sorted days cover two cycles, at several phases."""
    if len(days) < 3:
        return False
    step = np.quantile(np.diff(days), 0.1, method="lower")
    # A series of 24 months covers two years, though it spans only 23.
    return bool(np.ptp(days) + step > 1.99 * length and step < 0.6 * length)


def of(x: NDArray, dates: list[int]) -> tuple[Season, ...]:
    """The seasons that rows x can show, whose features at `dates` are dates."""
    days = {i: np.unique(x[~np.isnan(x[:, i]), i]) for i in dates}
    each = ((i, name) for i in dates for name in CYCLES)
    return tuple((i, name) for i, name in each if _is_shown(days[i], CYCLES[name]))


def extended(x: Array, seasons: tuple[Season, ...]) -> Array:
    """Features [n, d], followed by the cosine and the sine of each season's phase."""
    xp = namespace(x)
    angles = [2 * np.pi * (x[:, i] / CYCLES[name] % 1) for i, name in seasons]
    phases = [wave(angle) for angle in angles for wave in (xp.cos, xp.sin)]
    return xp.column_stack([x, *phases]) if seasons else x
