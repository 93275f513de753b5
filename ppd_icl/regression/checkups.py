"""Asks a fitted table which rows it discounts, and if it needs more neighbours."""

import dataclasses

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.observed import Observed


def discounted(fitted: Fitted, data: Observed, below: float) -> pd.DataFrame:
    weight, units = fitted.options.likelihood.weight, fitted.units
    require(weight, "this likelihood discounts no row; use likelihood=student_t")
    assert weight is not None
    found = fitted.prepared.answer(fitted.rows.x)
    f = Normal(
        units.y_centre + units.y_scale * found.mean[:, 0],
        units.y_scale**2 * found.variance[:, 0],
    )
    scale = np.hypot(fitted.hyperparameters["noise"], data.columns.get("noise_sd", 0))
    columns = {"observed": data.y, "fitted": f.mean, "weight": weight(data.y, f, scale)}
    table = pd.DataFrame(columns, pd.Index(data.rows, name="row"))
    return table[table.weight < below].sort_values("weight")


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
        "mean": abs(few.mean - more.mean) / sd_more,
        "sd": abs(sd_few / sd_more - 1),
    }
    table = pd.DataFrame(gaps).quantile([0.5, 0.95, 1])
    return table.set_axis(["median", "q95", "max"])
