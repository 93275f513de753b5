"""The paper's curve figures. Ours are solid, and the published values dotted."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ppd_icl.experiments.catalog import NORMALISED, REFERENCES
from ppd_icl.plots.canvas import panels

LABELS = {
    "log_binned_tv": "log TV",
    "log_continuous_tv": "continuous log TV",
    "log_prediction_mse": "log MSE of the prediction",
    "log_first_moment_mse": "log MSE, first moment",
    "log_second_moment_mse": "log MSE, second moment",
    "coverage_50": "50% coverage",
    "coverage_90": "90% coverage",
    "coverage_95": "95% coverage",
    "width_90": "90% width",
    "crps": "CRPS",
}
_REFERENCE_STYLES = dict(zip(REFERENCES, ((0, (7, 3)), "-."), strict=True))


def colour(depth: Any) -> str:
    return f"C{(int(np.log2(depth)) - 2) % 10}"


def curve(ax: Any, rows: pd.DataFrame, color: str, label: str, x: str = "n") -> None:
    """Ours with ± 2 standard errors, and the paper's if there is one."""
    at = rows[x].astype(float)
    ax.plot(
        at, rows.value, color=color, label=label, marker="." if len(rows) < 6 else None
    )
    band = rows.value - 2 * rows.stderr, rows.value + 2 * rows.stderr
    ax.fill_between(at, *band, color=color, alpha=0.15, linewidth=0)
    if "published" in rows and rows.published.notna().any():
        ax.plot(at, rows.published, ":x", color=color, markersize=4, linewidth=1)


def _references(ax: Any, rows: pd.DataFrame) -> None:
    for name, style in _REFERENCE_STYLES.items():
        if len(own := rows[rows.model == name]):
            label = f"{name}, untrained, L = {own.depth.iloc[0]}"
            ax.plot(
                own.n.astype(float), own.value, c="0.4", ls=style, lw=1, label=label
            )


def legend(figure: Figure, published: bool = True, columns: int = 4) -> None:
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if published:
        entries["published"] = Line2D(
            [], [], color="k", linestyle=":", marker="x", markersize=4
        )
    place: Any = "outside lower center"
    figure.legend(entries.values(), entries, loc=place, ncols=columns, fontsize=9)


def depth_and_bins(table: pd.DataFrame) -> Figure:
    """Figure 2."""
    figure, axes = panels(2, 4, (4.0, 3.5))
    for row, (prior, rows) in zip(axes, table.groupby("prior"), strict=True):
        for index, kind in enumerate(("theory", "learnable")):
            own = rows[rows.model == kind]
            ours, theirs = (
                own.pivot(index="depth", columns="bins", values=v)
                for v in ("value", "published")
            )
            ax = row[index]
            low = 1.6 * rows.value.min()
            ax.imshow(ours, "Blues_r", vmin=low, vmax=0, origin="lower", aspect="auto")
            for (i, j), value in np.ndenumerate(ours):
                text = f"{value:.2f}\n({theirs.iloc[i, j]:.2f})"
                ax.text(j, i, text, ha="center", va="center", fontsize=8)
            ax.set_xticks(range(ours.shape[1]), ours.columns)
            ax.set_yticks(range(len(ours)), ours.index)
            ax.set(
                title=f"{prior}, {kind}: ours (published)",
                xlabel="bins C",
                ylabel="depth L",
            )
            curve(row[2], own[own.depth == own.depth.max()], f"C{index}", kind, "bins")
            curve(row[3], own[own.bins == own.bins.max()], f"C{index}", kind, "depth")
        row[2].set(
            title=f"{prior}, L = {rows.depth.max()}",
            xlabel="bins C",
            ylabel=LABELS["log_continuous_tv"],
        )
        row[3].set(title=f"{prior}, C = {rows.bins.max()}", xlabel="depth L")
        for ax in row[2:]:
            ax.set_xscale("log", base=2)
    legend(figure)
    return figure


def by_model(table: pd.DataFrame) -> Figure:
    """Figure 4, and its ablation."""
    figure, [[ax]] = panels(size=(8.8, 5.6))
    trained = table[~table.model.isin(REFERENCES)]
    ax.axvspan(
        trained.n_min.min(), trained.n_max.max(), color="0.93", label="training range"
    )
    for index, (name, rows) in enumerate(trained.groupby("model", sort=False)):
        label = "learnable, unnormalised" if name == "learnable" else str(name)
        curve(ax, rows, f"C{index}", label)
    _references(ax, table)
    ax.set(
        xlabel="n at evaluation",
        ylabel=LABELS["log_binned_tv"],
        title=f"RBF, d = 8, L = {table.depth.max()}",
    )
    legend(figure, table.published.notna().any(), 3)
    return figure


def by_depth_and_range(table: pd.DataFrame, metrics: tuple[str, ...]) -> Figure:
    """Figures 5 to 14: a row for each metric, and a column for each training range."""
    trained = table[table.model == NORMALISED]
    ranges = sorted(trained.n_max.unique())
    size = max(3.7, 10 / len(ranges)), 3.2
    heights = [3 if metric.endswith("_tv") else 1 for metric in metrics]
    figure, axes = panels(
        len(metrics),
        len(ranges),
        size,
        sharex=True,
        sharey="row",
        height_ratios=heights,
    )
    for (i, j), ax in np.ndenumerate(axes):
        metric, own = metrics[i], trained[trained.n_max == ranges[j]]
        ax.axvspan(own.n_min.min(), ranges[j], color="0.93", label="training range")
        for depth, rows in own[own.metric == metric].groupby("depth"):
            curve(ax, rows, colour(depth), f"L = {depth}")
        _references(ax, table[table.metric == metric])
        if metric == "coverage_90":
            ax.axhline(0.9, color="k", linestyle="--", linewidth=1, label="true PPD")
        if metric == "width_90":
            truth = own[
                (own.metric == "true_width_90") & (own.depth == own.depth.max())
            ]
            ax.plot(
                truth.n.astype(float), truth.value, "k--", linewidth=1, label="true PPD"
            )
        ax.set(
            title="" if i else f"n_max = {ranges[j]}",
            xlabel="n at evaluation",
            ylabel=LABELS[metric],
        )
        ax.label_outer()
    figure.suptitle(f"RBF, d = {table.d.iloc[0]}, {table.eval_inputs.iloc[0]} inputs")
    legend(figure, table.published.notna().any(), 5)
    return figure


def tables(table: pd.DataFrame) -> Figure:
    """The CRPS and coverage tables as curves: a column for each prior."""
    priors = table.noise_sd.map(
        lambda sd: "mixture prior" if np.isnan(sd) else f"noise sd {sd}"
    )
    figure, axes = panels(
        table.metric.nunique(), priors.nunique(), (3.2, 2.3), sharex=True
    )
    for column, (title, own) in zip(axes.T, table.groupby(priors), strict=True):
        for ax, (metric, values) in zip(column, own.groupby("metric"), strict=True):
            for depth, rows in values.groupby("depth"):
                curve(ax, rows, colour(depth), f"L = {depth}")
            if metric != "crps":
                ax.axhline(
                    int(str(metric)[-2:]) / 100, color="k", linestyle="--", linewidth=1
                )
            ax.set_ylabel(LABELS[str(metric)])
        column[0].set_title(title)
        column[-1].set_xlabel("n at evaluation")
    legend(figure)
    return figure
