"""Rows that repeat another row whole, label and all.

A row that is left out is predicted perfectly by its copy, which says nothing of a new
row. So where copies are far more common than luck would make them, one of each is kept.
A query that has a kept row's features is then likely one more copy of it.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.gp.neighbors import others
from ppd_icl.gp.repeats import sites_of

# At most this many repeated sites are compared with their nearest other site.
_COMPARED = 2048

# Copies are set aside if their labels agree by this much more than luck explains.
_CLEAR = 0.5

# If most sites have more rows than this, they are the cells of a table of counts.
_FEW_COPIES = 3


def _luck(x: NDArray, y: NDArray, among: NDArray) -> float:
    """How often the rows `among` have the label of their nearest other row of x."""
    ranks = pd.DataFrame(x).rank(pct=True).fillna(-1).to_numpy()
    among = among[:: -(-len(among) // _COMPARED)]
    return float(np.mean(y[others(ranks, among, 1)[:, 0]] == y[among]))


def _excess(x: NDArray, y: NDArray, repeated: NDArray, agreeing: float) -> float:
    """How often labels agree at the `repeated` sites among x, from 0 for luck to 1."""
    expected = len(repeated) * _luck(x, y, repeated)
    return (agreeing - expected) / (len(repeated) - expected + 1)


def distinct(x: NDArray, y: NDArray) -> tuple[NDArray, float]:
    """The places of the rows to keep, and the chance that a repeat has the same label.

    A *site* is a set of rows with the same features. The chance is the share of
    repeated sites whose labels agree, beyond the share that agree with the next site.
    It is 0 if all sites have as many rows, as in a table that was pasted twice.
    """
    site, everything = sites_of(x), np.arange(len(y))
    _, first, sizes = np.unique(site, return_index=True, return_counts=True)
    agrees = np.bincount(site, y != y[first][site]) == 0
    if len(sizes) < 2 or not len(repeated := np.flatnonzero(sizes > 1)):
        return everything, 0.0
    excess = _excess(x[first], y[first], repeated, agrees[repeated].sum())
    if excess <= _CLEAR:
        return everything, 0.0
    shares = np.unique(sizes[repeated], return_counts=True)[1] / len(sizes)
    is_kept = ~agrees[site] | (everything == first[site])
    return everything[is_kept], excess * (1 - np.sum(shares**2))


def distinct_classes(x: NDArray, y: NDArray) -> tuple[NDArray, float]:
    """`distinct` for classes, whose labels often disagree within a site of copies.

    One row is kept of each class at each site. The chance is that two rows of a site
    agree, beyond the chance for two sites that are next to each other.
    """
    site, y = sites_of(x), y.astype(int)
    _, kept, counts = np.unique(
        site * (y.max() + 1) + y, return_index=True, return_counts=True
    )
    _, first, sizes = np.unique(site, return_index=True, return_counts=True)
    repeated = np.flatnonzero(sizes > 1)
    if len(sizes) > 1 and len(repeated) and np.median(sizes) <= _FEW_COPIES:
        alike = np.bincount(site[kept], counts * (counts - 1))[repeated]
        agreeing = np.sum(alike / (sizes * (sizes - 1))[repeated])
        if (excess := _excess(x[first], y[first], repeated, agreeing)) > _CLEAR:
            return np.sort(kept), excess
    return np.arange(len(y)), 0.0
