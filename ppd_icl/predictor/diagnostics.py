"""Warnings about a table that hold whichever model is fitted to it."""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import warn
from ppd_icl.gp import repeats


def warn_if_constant(is_constant: NDArray) -> None:
    """Warns of a target that never varies, given whether each target is so."""
    if np.any(is_constant):
        warn(
            f"{'the' if np.all(is_constant) else 'a'} target is constant, so that "
            "constant is predicted, and its sd means nothing"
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
