"""Each feature's effect on the prediction, beside a check of the predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ppd_icl.plots.canvas import literal, on_axis, panels, some, tidy_ticks

# More panels than these would be too small to read.
MOST = 23

# Many levels' names are slanted, and each ends at its own tick.
_SLANTED = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def _centres(sweep: pd.DataFrame) -> pd.DataFrame:
    """The mean, or each class's probability."""
    return sweep.filter(regex="^(mean$|p_)")


def _effect(ax: Any, rows: pd.Series, sweep: pd.DataFrame) -> None:
    """`sweep` is a summary or the classes' `p_…`, with the feature's values as `at`."""
    is_level, has_band = (
        isinstance(sweep["at"].dtype, pd.CategoricalDtype),
        "low" in sweep,
    )
    x = np.arange(len(sweep)) if is_level else on_axis(sweep["at"])
    for name, values in _centres(sweep).items():
        ax.plot(x, values, "o" if is_level else "-", label=literal(str(name)[2:]))
    if is_level:
        if has_band:
            ax.vlines(x, sweep.low, sweep.high, alpha=0.25, linewidth=8)
        names = [literal(level)[:16] for level in sweep["at"]]
        ax.set_xticks(x, names, fontsize="small", **_SLANTED if len(names) > 4 else {})
        ax.margins(x=0.15)
    else:
        if has_band:
            ax.fill_between(x, sweep.low, sweep.high, alpha=0.25)
        seen, below = on_axis(some(rows.dropna())), ax.get_xaxis_transform()
        ax.plot(seen, np.full(len(seen), 0.02), "k|", alpha=0.2, transform=below)
        tidy_ticks(ax)
        if pd.api.types.is_numeric_dtype(rows):  # Long numbers would run together.
            ax.locator_params("x", nbins=4)
    ax.set_xlabel(literal(rows.name))


def effects(
    X: pd.DataFrame, sweeps: Mapping[str, pd.DataFrame], target: object
) -> tuple[Figure, Any]:
    """The largest effect first, on one scale; and a first panel that is left empty."""
    sizes = {k: np.ptp(_centres(v).to_numpy(), 0).max() for k, v in sweeps.items()}
    names, shown = (
        sorted(sweeps, key=lambda k: -sizes[k])[:MOST],
        ": the mean, and 5% to 95%",
    )
    columns = min(int(np.ceil((len(names) + 1) ** 0.5)), 5)
    figure, axes = panels(-(-(len(names) + 1) // columns), columns, (3.8, 3.3))
    first, *rest = axes.flat
    for ax, name in zip(rest, names, strict=False):
        if ax is not rest[0]:
            ax.sharey(rest[0])
        _effect(ax, X[name], sweeps[name])
        if ax is rest[0] or ax.get_subplotspec().is_first_col():
            ax.set_ylabel(literal(target))
    if names and "low" not in sweeps[names[0]]:
        rest[0].legend(fontsize="small")
        shown = " on the classes' probabilities"
    for ax in rest[len(names) :]:
        ax.remove()
    which = (
        "Each feature's effect"
        if len(sweeps) <= MOST
        else f"The {MOST} largest effects"
    )
    figure.suptitle(
        f"{which}{shown},\nwith the others at their median or their commonest level"
    )
    return figure, first
