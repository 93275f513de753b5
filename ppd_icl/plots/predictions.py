"""Predictions on a table: a band, maps, predicted against observed, calibration.

A `summary` is a DataFrame with the columns `mean`, `low` and `high`; the last two
are the 5% and 95% quantiles.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ppd_icl.plots.canvas import literal, panels

_TITLES = {"mean": "mean", "low": "5% quantile", "high": "95% quantile"}
_SIDES = {-1: ("kv", "at most"), 0: ("k.", "data"), 1: ("k^", "at least")}

# More rows than this would only be slow, and would hide what lies under them.
_SHOWN = 5000


def _some(table: pd.DataFrame) -> pd.DataFrame:
    return table.sample(_SHOWN, random_state=0) if len(table) > _SHOWN else table


def band(
    X: pd.DataFrame,
    y: pd.Series,
    queries: NDArray,
    summary: pd.DataFrame,
    columns: Mapping[str, NDArray] | None = None,
) -> Figure:
    """`columns` are any `noise_sd` and `censored` of the data."""
    figure, [[ax]] = panels(size=(7, 4.2))
    order = np.argsort(queries[:, 0])
    x, summary = queries[order, 0], summary.iloc[order]
    ax.fill_between(x, summary.low, summary.high, alpha=0.25, label="5% to 95%")
    ax.plot(x, summary["mean"], marker="o" if len(x) < 20 else None, label="mean")
    data = pd.DataFrame({"x": X.iloc[:, 0], "y": y, "censored": 0, **(columns or {})})
    data = _some(data.dropna())
    for side, rows in data.groupby("censored"):
        style, label = _SIDES[int(side)]  # type: ignore[arg-type]
        ax.errorbar(
            rows.x,
            rows.y,
            rows.get("noise_sd"),
            fmt=style,
            markersize=4 if len(data) < 1000 else 1,
            elinewidth=0.5,
            zorder=1,
            label=label,
        )
    ax.set(xlabel=literal(X.columns[0]), ylabel=literal(y.name))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def maps(
    X: pd.DataFrame,
    y: pd.Series,
    queries: NDArray,
    summaries: Mapping[str, pd.DataFrame],
    shape: tuple[int, ...] | None = None,
) -> Figure:
    """A row of three maps for each summary; each column has one colour scale.

    Args:
      shape: of the grid that the queries form, if they form one.
    """
    figure, axes = panels(len(summaries), 3, (4.0, 3.5), sharex=True, sharey=True)
    samples, size = _some(X).to_numpy(), np.clip(40_000 / len(queries), 0.5, 34)
    for column, (key, title) in zip(axes.T, _TITLES.items(), strict=True):
        values = pd.concat(summary[key] for summary in summaries.values())
        colours = {"vmin": values.min(), "vmax": values.max(), "rasterized": True}
        for ax, (name, summary) in zip(column, summaries.items(), strict=True):
            if shape:
                east, north, z = (
                    np.reshape(a, shape) for a in (*queries.T, summary[key].to_numpy())
                )
                image = ax.pcolormesh(east, north, z, **colours)
                ax.set(xlim=east[[0, -1], 0], ylim=north[0, [0, -1]])
            else:
                image = ax.scatter(
                    *queries.T, c=summary[key], s=size, linewidths=0, **colours
                )
            ax.plot(
                *samples.T, "k.", markersize=1.5 if len(X) < _SHOWN else 0.3, alpha=0.6
            )
            ax.set_title(f"{name}: {title}" if name else title, fontsize=10)
            ax.set(xlabel=literal(X.columns[0]), ylabel=literal(X.columns[1]))
            ax.ticklabel_format(useOffset=False)
            ax.locator_params(nbins=4)
            ax.label_outer()
        figure.colorbar(
            image, ax=list(column), label=literal(y.name), aspect=20 * len(column)
        )
    return figure


def _against_observed(
    ax: Any, observed: Any, summary: pd.DataFrame, target: object
) -> None:
    summary = _some(summary.assign(observed=np.asarray(observed)))
    observed = summary.observed
    ax.vlines(
        observed, summary.low, summary.high, alpha=0.2, linewidth=0.8, label="5% to 95%"
    )
    ax.plot(observed, summary["mean"], ".", markersize=4, label="mean")
    ends = np.nanmin(observed), np.nanmax(observed)
    ax.plot(ends, ends, "k--", linewidth=1)
    ax.set(xlabel=f"observed {literal(target)}", ylabel=f"predicted {literal(target)}")
    ax.legend(loc="upper left")


def against_observed(
    observed: Any, summary: pd.DataFrame, target: object, title: str
) -> Figure:
    figure, [[ax]] = panels(size=(5.5, 5))
    _against_observed(ax, observed, summary, target)
    ax.set_title(title)
    return figure


def reliability(
    observed: Any, summary: pd.DataFrame, target: object, title: str
) -> Figure:
    """For two classes: how often a 1 occurs, against its predicted probability."""
    figure, [[ax]] = panels(size=(5.5, 5))
    rows = summary.assign(observed=np.asarray(observed)).dropna(
        subset=["mean", "observed"]
    )
    count = int(np.clip(len(rows) // 20, 2, 10))
    rank = rows["mean"].rank(method="first").to_numpy() - 1
    groups = rows.groupby(rank * count // len(rows))
    given, seen = groups["mean"].mean(), groups.observed.mean()
    chance = 2 * np.sqrt(given * (1 - given) / groups.size())
    ax.errorbar(
        given, given, chance, color="0.6", fmt="none", label="calibrated, ± 2 s.e."
    )
    ax.plot([0, 1], [0, 1], "k--", linewidth=1)
    ax.plot(given, seen, "o-", label="groups of equal size")
    shown = _some(rows)
    ax.plot(shown["mean"], shown.observed, "k|", alpha=0.3, label="rows")
    ax.set(
        xlabel=f"predicted probability of {literal(target)}",
        ylabel="share observed",
        title=title,
    )
    ax.legend(loc="upper left", bbox_to_anchor=(0, 0.93))
    return figure


def calibration(held_out: pd.DataFrame, target: object) -> Figure:
    """From `cross_validate`: coverage against its level, and the predictions."""
    if "pit" not in held_out:
        name, rows = next(iter(held_out.groupby("model", sort=False)))
        return reliability(rows.observed, rows, target, f"{name}, held out")
    figure, [[left, right]] = panels(1, 2, (5, 4.5))
    levels, models = np.linspace(0, 1, 101), held_out.groupby("model", sort=False)
    for (name, rows), style in zip(models, ("-", "--", ":"), strict=False):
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
    _against_observed(right, first.observed, first, target)
    right.set_title(f"{name}, held out")
    return figure
