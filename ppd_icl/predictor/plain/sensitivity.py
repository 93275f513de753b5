"""Which rows a fit discounts as outliers, and how far more neighbours move answers."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.distributions import Normal
from ppd_icl.errors import warn
from ppd_icl.gp.neighbors import Search
from ppd_icl.kernels import GP
from ppd_icl.predictor.model import Target
from ppd_icl.predictor.plain.standard import log_bars
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.tables.table import Table

# A row that counts for less than this share of a usual one is an outlier.
OUTLIER = 0.25

# So many outliers on one side, among thrice as many rows, are hardly chance.
_AGREEING = 4


def weights(table: Table, f: Normal, noise: float, target: Target) -> pd.DataFrame:
    """Each row's `observed` label, `fitted` mean and `weight`, given f at the rows."""
    assert target.likelihood.weight is not None
    y, bars, centre = table.y, table.columns.get("noise_sd", 0 * table.y), f.mean
    if target.log:
        y, bars, centre = np.log(y), log_bars(bars, y), np.exp(centre)
    weight = target.likelihood.weight(y, f, np.hypot(noise, bars))
    columns = {"observed": table.y, "fitted": centre, "weight": weight}
    return pd.DataFrame(columns, pd.Index(table.rows, name="row"))


def discounted(rows: pd.DataFrame, below: float = OUTLIER) -> pd.DataFrame:
    """The rows of `weights` that count for less than `below`, the least first."""
    return rows[rows.weight < below].sort_values("weight")


def in_words(rows: pd.DataFrame) -> list[str]:
    """How many of the rows of `weights` are outliers, and a line on the worst ten."""
    rows = discounted(rows)
    return [f"rows discounted as outliers: {len(rows):,}"] + [
        f"row {row.Index}: {row.observed:.6g} where {row.fitted:.6g} is expected; "
        f"weight {row.weight:.2g}"
        for row in rows.head(10).itertuples()
    ]


def warn_if_clustered(rows: pd.DataFrame, gp: GP, x: NDArray) -> None:
    """Warns of outliers that agree. They give f a second peak, which is then missed.

    Args:
      rows: from `weights`.
      gp, x: the GP and the rows' features, in standard units.
    """
    found = discounted(rows.reset_index())
    if len(found) < _AGREEING:
        return
    side, x = np.zeros(len(x)), x / gp.lengthscale
    side[found.index] = np.sign(found.observed - found.fitted)
    near = Search(x, gp.kernel)(x[found.index], 3 * _AGREEING)
    if (counts := np.sum(side[near] == side[found.index, None], 1)).max() >= _AGREEING:
        warn(
            f"several outliers near row {found.row.iloc[counts.argmax()]} lie on one "
            "side, so the labels may form two clusters, and the answers there follow "
            "one alone; add a feature that tells them apart, or use normal noise"
        )


def gaps(few: Predictive, more: Predictive) -> pd.DataFrame:
    """The mean's moves in sd and the sd's relative changes, between two answers."""
    # Student-t's sd can be infinite; its central 68% is not.
    sd_few, sd_more = (
        p.sd if np.isfinite(p.sd).any() else (p.quantile(0.84) - p.quantile(0.16)) / 2
        for p in (few, more)
    )
    moves = {
        "mean": np.ravel(abs(few.mean - more.mean) / sd_more),
        "sd": np.ravel(abs(sd_few / sd_more - 1)),
    }
    table = pd.DataFrame(moves).quantile([0.5, 0.95, 1])
    return table.set_axis(["median", "q95", "max"])
