"""Predictions on a table: a band, predicted against observed, and calibration.

A `summary` is a DataFrame with the columns `mean`, `low` and `high`; the last two
are the 5% and 95% quantiles.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ppd_icl.plots.canvas import literal, on_axis, panels, some, tidy_ticks
from ppd_icl.plots.maps import frame, placed

_SIDES = {-1: ("kv", "at most"), 0: ("k.", "data"), 1: ("k^", "at least")}


def band(
    X: pd.DataFrame,
    y: pd.Series,
    queries: Any,
    summary: pd.DataFrame,
    columns: Mapping[str, NDArray] | None = None,
) -> Figure:
    """`columns` are any `noise_sd` and `censored` of the data."""
    figure, [[ax]] = panels(size=(7, 4.2))
    x = on_axis(pd.DataFrame(queries).iloc[:, 0])
    x, summary = np.sort(x), summary.iloc[np.argsort(x)]
    ax.fill_between(x, summary.low, summary.high, alpha=0.25, label="5% to 95%")
    ax.plot(x, summary["mean"], marker="o" if len(x) < 20 else None, label="mean")
    data = pd.DataFrame(
        {"x": on_axis(X.iloc[:, 0]), "y": y, "censored": 0, **(columns or {})}
    )
    data = some(data.dropna())
    # Rows with a date each of their own are a series, and are joined in time.
    is_series = X.iloc[:, 0].dtype.kind == "M" and X.iloc[:, 0].is_unique
    for side, rows in data.sort_values("x").groupby("censored"):
        style, label = _SIDES[int(side)]  # type: ignore[arg-type]
        style = "k-" if is_series and not side else style
        ax.errorbar(
            rows.x,
            rows.y,
            rows.get("noise_sd"),
            fmt=style,
            markersize=4 if len(data) < 1000 else 1,
            linewidth=0.8,
            elinewidth=0.5,
            zorder=1,
            label=label,
        )
    ax.set(xlabel=literal(X.columns[0]), ylabel=literal(y.name))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    tidy_ticks(ax)
    return figure


def against_observed(
    observed: Any, summary: pd.DataFrame, target: object, title: str, ax: Any
) -> Figure:
    summary = some(summary.assign(observed=np.asarray(observed)))
    observed = summary.observed
    ax.vlines(
        observed, summary.low, summary.high, alpha=0.2, linewidth=0.8, label="5% to 95%"
    )
    ax.plot(observed, summary["mean"], ".", markersize=4, label="mean")
    ends = np.nanmin(observed), np.nanmax(observed)
    ax.plot(ends, ends, "k--", linewidth=1)
    ax.set(xlabel=f"observed {literal(target)}", ylabel=f"predicted {literal(target)}")
    ax.locator_params("x", nbins=4)  # Long numbers would run together.
    ax.set_title(title)
    ax.legend(loc="upper left")
    return ax.figure


def event(target: object, classes: NDArray) -> str:
    """What the `mean` of a `class_summary` is the probability of."""
    return f"{target}={classes[1]}" if len(classes) == 2 else f"the likeliest {target}"


def reliability(
    observed: Any, summary: pd.DataFrame, target: object, title: str, ax: Any = None
) -> Figure:
    """For classes: how often an event occurs, against its predicted probability."""
    ax = ax or panels(size=(5.5, 5))[1][0, 0]
    rows = summary.assign(observed=np.asarray(observed)).dropna(
        subset=["mean", "observed"]
    )
    count = int(np.clip(len(rows) // 20, 2, 10))
    rank = rows["mean"].rank(method="first").to_numpy() - 1
    groups = rows.groupby(rank * count // len(rows))
    given, seen = groups["mean"].mean(), groups["observed"].mean()
    chance = 2 * np.sqrt(given * (1 - given) / groups.size())
    ax.errorbar(
        given, given, chance, color="0.6", fmt="none", label="calibrated, ± 2 s.e."
    )
    ax.plot([0, 1], [0, 1], "k--", linewidth=1)
    ax.plot(given, seen, "o-", label="groups of equal size")
    shown = some(rows)
    ax.plot(shown["mean"], shown.observed, "k|", alpha=0.3, label="rows")
    ax.set(
        xlabel=f"predicted probability of {literal(target)}",
        ylabel="share observed",
        title=title,
    )
    ax.legend(loc="upper left", bbox_to_anchor=(0, 0.93))
    return ax.figure


def _residuals(ax: Any, along: Any, rows: pd.DataFrame, label: str) -> None:
    ax.axhspan(-1.96, 1.96, color="0.9", label="should hold 95%")
    ax.axhline(0, color="k", linestyle="--", linewidth=1)
    ax.plot(along, rows.residual, ".", markersize=4)
    ax.set(xlabel=label, ylabel="residual, in sd")
    ax.legend(loc="upper left")
    tidy_ticks(ax)


def _residuals_in_place(
    ax: Any, rows: pd.DataFrame, X: pd.DataFrame | None, lonlat: Any
) -> None:
    """On a map, or along a time or a lone feature, or else in the table's order."""
    columns = [] if X is None else [k for k in X if X[k].dtype.kind != "O"]
    times = [k for k in columns if X is not None and X[k].dtype.kind == "M"]
    if X is None or not (times or lonlat or len(columns) in (1, 2)):
        _residuals(ax, rows.row, rows, "row")
    elif len(columns) == 1 or (times and not lonlat):
        name = (times or columns)[0]
        _residuals(ax, on_axis(X[name].iloc[rows.row]), rows, literal(name))
    else:
        X = X.iloc[:, list(lonlat)] if lonlat else X[columns]
        where = placed(X.iloc[rows.row], X, bool(lonlat))
        dots = ax.scatter(*where, c=rows.residual, s=12, cmap="RdBu_r", vmin=-3, vmax=3)
        ax.figure.colorbar(dots, ax=ax, label="residual, in sd", extend="both")
        frame(ax, X, where, bool(lonlat))


def calibration(
    held_out: pd.DataFrame,
    target: object,
    X: pd.DataFrame | None = None,
    lonlat: tuple[int, int] | None = None,
) -> Figure:
    """From `cross_validate`: coverage, the predictions, and their residuals."""
    if "pit" not in held_out:
        name, rows = next(iter(held_out.groupby("model", sort=False)))
        return reliability(rows.observed, rows, target, f"{name}, held out")
    figure, [[left, right], below] = panels(2, 2, (5, 4.2))
    levels, models = np.linspace(0, 1, 101), held_out.groupby("model", sort=False)
    for (name, rows), style in zip(models, ("-", "--", ":", "-."), strict=False):
        widths = 2 * (rows.pit.dropna() - 0.5).abs().to_numpy()
        inside = np.searchsorted(np.sort(widths), levels, "right") / max(len(widths), 1)
        left.plot(levels, inside, style, label=name)
    chance = 2 * np.sqrt(levels * (1 - levels) / held_out.row.nunique())
    ends = levels - chance, levels + chance
    left.fill_between(levels, *ends, color="0.85", label="calibrated, ± 2 s.e.")
    left.set(
        xlabel="level of the central interval", ylabel="share of held-out rows inside"
    )
    left.legend(loc="upper left")
    name, first = next(iter(models))
    against_observed(first.observed, first, target, f"{name}, held out", right)
    first = some(first)
    _residuals(below[0], first["mean"], first, f"predicted {literal(target)}")
    _residuals_in_place(below[1], first, X, lonlat)
    return figure
