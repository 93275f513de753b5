"""Each feature's effect on the prediction, beside a check of the predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ppd_icl.plots.canvas import literal, on_axis, panels, some, tidy_ticks

# More panels than these would be too small to read.
MOST = 23


def _effect(ax: Any, rows: pd.Series, sweep: pd.DataFrame) -> None:
    """`sweep` is a summary, with the feature's values as `at`."""
    if isinstance(sweep["at"].dtype, pd.CategoricalDtype):
        places = np.arange(len(sweep))
        ax.vlines(places, sweep.low, sweep.high, alpha=0.25, linewidth=8)
        ax.plot(places, sweep["mean"], "o")
        names = [literal(level)[:16] for level in sweep["at"]]
        ax.set_xticks(places, names, rotation=45 * (len(names) > 4), fontsize="small")
        ax.margins(x=0.15)
    else:
        x, seen = on_axis(sweep["at"]), on_axis(some(rows.dropna()))
        ax.fill_between(x, sweep.low, sweep.high, alpha=0.25)
        ax.plot(x, sweep["mean"])
        below = ax.get_xaxis_transform()
        ax.plot(seen, np.full(len(seen), 0.02), "k|", alpha=0.2, transform=below)
        tidy_ticks(ax)
    ax.set_xlabel(literal(rows.name))


def effects(
    X: pd.DataFrame, sweeps: Mapping[str, pd.DataFrame], target: object
) -> tuple[Figure, Any]:
    """The largest effect first, on one scale; and a first panel that is left empty."""
    names = sorted(sweeps, key=lambda name: -np.ptp(sweeps[name]["mean"]))[:MOST]
    columns = min(int(np.ceil((len(names) + 1) ** 0.5)), 5)
    figure, axes = panels(-(-(len(names) + 1) // columns), columns, (3.8, 3.3))
    first, *rest = axes.flat
    for ax, name in zip(rest, names, strict=False):
        if ax is not rest[0]:
            ax.sharey(rest[0])
        _effect(ax, X[name], sweeps[name])
        if ax is rest[0] or ax.get_subplotspec().is_first_col():
            ax.set_ylabel(literal(target))
    for ax in rest[len(names) :]:
        ax.remove()
    which = (
        "Each feature's effect"
        if len(sweeps) <= MOST
        else f"The {MOST} largest effects"
    )
    figure.suptitle(
        f"{which}: the mean, and 5% to 95%,\nwith the others at their median or their "
        "commonest level"
    )
    return figure, first
