"""Rows that repeat another row whole, label and all.

A row that is left out is predicted perfectly by its copy, which says nothing of a new
row. So where copies are far more common than chance would make them, one of each is
kept. A query that has a kept row's features is then likely one more copy of it.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.gp.repeats import sites_of


def distinct(x: NDArray, y: NDArray) -> tuple[NDArray, float]:
    """The places of the rows to keep, and the chance that a repeat has the same label.

    A *site* is a set of rows with the same features. The chance is the share of
    repeated sites whose labels agree, less what luck explains. It is 0 if all sites
    have the same number of rows, as in a table that was pasted twice.
    """
    site, everything = sites_of(x), np.arange(len(y))
    labels = pd.Series(y).groupby(site)
    sizes, agrees = labels.size().to_numpy(), labels.nunique().to_numpy() == 1
    if len(sizes) < 2 or not (is_repeated := sizes > 1).any():
        return everything, 0.0
    shares = np.unique(labels.first(), return_counts=True)[1] / len(sizes)
    each, counts = np.unique(sizes[is_repeated], return_counts=True)
    expected = sum(
        n * np.sum(shares**size) for size, n in zip(each, counts, strict=True)
    )
    excess = (agrees[is_repeated].sum() - expected) / (counts.sum() - expected + 1)
    if excess < 0.5:
        return everything, 0.0
    is_copy = agrees[site] & pd.Series(site).duplicated().to_numpy()
    return everything[~is_copy], excess * (1 - np.sum((counts / len(sizes)) ** 2))
