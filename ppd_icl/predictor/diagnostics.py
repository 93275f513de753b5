"""Warnings about a table's rows, which need no fitted model."""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import warn
from ppd_icl.gp import repeats
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import is_constant


def warn_if_constant(is_flat: NDArray) -> None:
    """Warns of a target that never varies, given whether each target is so."""
    if np.any(is_flat):
        warn(
            f"{'the' if np.all(is_flat) else 'a'} target is constant, so that "
            "constant is predicted, and its sd means nothing"
        )


def warn_if_far_out(table: Table) -> None:
    """Warns of one label that lies far beyond the range of all the others."""
    y, row = table.y, abs(table.y - np.median(table.y)).argmax()
    if (
        len(y) >= 10
        and not is_constant(y)
        and np.ptp(y) > 100 * np.ptp(np.delete(y, row))
    ):
        warn(
            f"the label {y[row]:g} in row {table.rows[row]} lies over 100 times as far "
            "out as the others spread, and blurs all answers; correct or remove it"
        )


def warn_if_crowded(x: NDArray, count: int) -> None:
    """Warns if repeats of the rows x would fill a query's `count` neighbours."""
    sizes = np.bincount(repeats.sites_of(x))
    if count < len(x) and sizes[2 * sizes > max(count, 2)].sum() > len(x) / 10:
        warn(
            f"up to {sizes.max():,} rows have the same features, so {count} neighbours "
            "come from one or two places, and answers between places are poor; give "
            "several times that many neighbors"
        )
