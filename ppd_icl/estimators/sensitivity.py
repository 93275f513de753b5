"""Asks a fitted table which rows it discounts, and if it needs more neighbours."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.distributions import Normal
from ppd_icl.errors import require, warn
from ppd_icl.estimators.fitted import Fitted
from ppd_icl.estimators.observed import Observed, log_bars
from ppd_icl.gp.neighbors import Search

# So many outliers on one side, among thrice as many rows, are hardly chance.
_AGREEING = 4


def discounted(fitted: Fitted, data: Observed, below: float) -> pd.DataFrame:
    weight = fitted.options.likelihood.weight
    require(weight, "this likelihood discounts no row; use likelihood=student_t")
    assert weight is not None
    found = fitted.in_units(fitted.prepared.answer(fitted.rows.x))
    f = Normal(found.mean[:, 0], found.variance[:, 0])
    y, bars, centre = data.y, data.columns.get("noise_sd", 0 * data.y), f.mean
    if fitted.options.log:
        y, bars, centre = np.log(y), log_bars(bars, y), np.exp(centre)
    scale = np.hypot(fitted.hyperparameters["noise"], bars)
    columns = {"observed": data.y, "fitted": centre, "weight": weight(y, f, scale)}
    table = pd.DataFrame(columns, pd.Index(data.rows, name="row"))
    return table[table.weight < below].sort_values("weight")


def warn_if_clustered(fitted: Fitted, data: Observed) -> None:
    """Outliers that agree give f a second peak, which one normal cannot hold."""
    rows = discounted(fitted, data._replace(rows=np.arange(len(data.y))), 0.25)
    if len(rows) < _AGREEING:
        return
    [gp], side = fitted.gps, np.zeros(len(data.y))
    side[rows.index] = np.sign(rows.observed - rows.fitted)
    x = fitted.rows.x / gp.lengthscale
    near = Search(x, gp.kernel)(x[rows.index], 3 * _AGREEING)
    if (counts := np.sum(side[near] == side[rows.index, None], 1)).max() >= _AGREEING:
        warn(
            f"several outliers near row {data.rows[rows.index[counts.argmax()]]} lie "
            "on one side, so the labels may form two clusters, and the answers there "
            "follow one alone; add a feature that tells them apart, or use normal noise"
        )


def doubled(fitted: Fitted, queries: NDArray, sample: int) -> pd.DataFrame:
    count = fitted.options.neighbors
    require(count, "every query attends to all rows; there are no neighbors to check")
    require(sample >= 1, f"sample is {sample}; use at least 1")
    assert count is not None
    order = np.random.default_rng(0).permutation(len(queries))
    options = dataclasses.replace(fitted.options, neighbors=2 * count)
    models = fitted, dataclasses.replace(fitted, options=options)
    few, more = (model.predict(queries[order[:sample]]) for model in models)
    # Student-t's sd can be infinite; its central 68% is not.
    sd_few, sd_more = (
        p.sd if np.isfinite(p.sd).any() else (p.quantile(0.84) - p.quantile(0.16)) / 2
        for p in (few, more)
    )
    gaps = {
        "mean": np.ravel(abs(few.mean - more.mean) / sd_more),
        "sd": np.ravel(abs(sd_few / sd_more - 1)),
    }
    table = pd.DataFrame(gaps).quantile([0.5, 0.95, 1])
    return table.set_axis(["median", "q95", "max"])
