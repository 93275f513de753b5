"""Sacramento from an untrained transformer, beside the exact GP."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ppd_icl import datasets
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.launch import reports
from ppd_icl.plots.maps import maps
from ppd_icl.tables.queries import Grid

# The part of the map that the paper draws.
WINDOW = {"longitude": (-121.53, -121.33), "latitude": (38.38, 38.69)}


class Demo(NamedTuple):
    """`gaps` is transformer − exact for each cell, with the exact `sd`."""

    figure: Figure
    gaps: pd.DataFrame
    text: str


def sacramento_grid() -> Grid:
    return Grid(pd.DataFrame(WINDOW), 100)


def run() -> Demo:
    X, y = datasets.sacramento()
    grid = sacramento_grid()
    queries = grid.table()
    with warnings.catch_warnings():  # The paper's maps keep the home at $620 a sq ft.
        warnings.filterwarnings("ignore", ".*gross outlier")
        fitted = PPDRegressor(bins=256).fit(X, y)
    reports.describe(fitted.model_)
    ours, exact = (
        m.predict_distribution(queries) for m in (fitted, fitted.exact_twin())
    )
    summaries = {"transformer": ours.summary(), "exact GP": exact.summary()}
    gaps = summaries["transformer"] - summaries["exact GP"]
    lines = [
        f"{len(y)} homes, {len(queries):,} cells ({ours.certified.sum():,} certified), "
        f"{fitted.bins} bins.",
        f"Depth {ours.depth.max()} kernel-attention layers; {ours.layers.max()} layers "
        "in all.",
        "Gap to the exact GP, in $/sq ft:",
    ]
    for name, gap in zip(("mean", "5%", "95%"), gaps.abs().T.to_numpy(), strict=True):
        lines.append(
            f"  {name:<5} RMS {np.sqrt(np.mean(gap**2)):.4f}   worst {gap.max():.4f}"
            f" ({np.max(gap / exact.sd):.2%} of a predictive sd)"
        )
    prices = y.rename("$ / sq ft")
    figure = maps(X, prices, queries.to_numpy(), summaries, grid.shape, (0, 1), gaps)
    return Demo(figure, gaps.assign(sd=exact.sd), "\n".join(lines))
