"""Rows with the same features, a *site*, as one row that says all that they say."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import optimize

from ppd_icl.tasks import Context


def sites_of(x: NDArray) -> NDArray:
    """A number for each row, from 0, which rows with the same features share."""
    table = pd.DataFrame(x + 0.0)  # −0 is 0.
    return table.groupby(list(table), sort=False, dropna=False).ngroup().to_numpy()


def _sums(site: NDArray, values: NDArray) -> NDArray:
    return np.apply_along_axis(lambda column: np.bincount(site, column), 0, values)


def merged(rows: Context, site: NDArray, noise: float) -> Context:
    """A row for each site: its weighted mean, with all of its noise as an error bar."""
    weight = 1 / (noise**2 + rows.extra.get("error_bar", 0.0 * site) ** 2)
    total, first = _sums(site, weight), np.unique(site, return_index=True)[1]
    y = (_sums(site, (weight * rows.y.T).T).T / total).T
    return Context(rows.x[first], y, None, {"error_bar": total**-0.5})


def summed(rows: Context, site: NDArray) -> Context:
    """The same for Poisson counts, whose counts and exposures add."""
    offset, first = rows.extra["offset"], np.unique(site, return_index=True)[1]
    total = offset[first] + np.log(_sums(site, np.exp(offset - offset[first][site])))
    return Context(rows.x[first], _sums(site, rows.y), None, {"offset": total})


def pure_error(rows: Context, site: NDArray) -> float:
    """The noise under which repeats scatter as they should, in standard units."""
    bars = rows.extra.get("error_bar", 0.0 * site)

    def excess(log_noise: float) -> float:
        misses = rows.y - merged(rows, site, noise := np.exp(log_noise)).y[site]
        squares = np.mean((misses.reshape(len(site), -1)) ** 2, 1)
        return np.sum(squares / (noise**2 + bars**2)) - (len(site) - site.max() - 1)

    return (
        np.exp(optimize.brentq(excess, -20, 30, xtol=1e-4)) if excess(-20) > 0 else 0.0
    )
