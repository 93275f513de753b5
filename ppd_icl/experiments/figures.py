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
    "log_prediction_mse": "log prediction MSE",
    "log_first_moment_mse": "log MSE of E y",
    "log_second_moment_mse": "log MSE of E y²",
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
        known = rows.published.notna()
        theirs = at[known], rows.published[known]
        ax.plot(*theirs, ":x", color=color, markersize=4, linewidth=1)


def _references(ax: Any, rows: pd.DataFrame) -> None:
    """They get a panel and a scale of their own, or they would flatten the rest."""
    for name, style in _REFERENCE_STYLES.items():
        if len(own := rows[rows.model == name]):
            label = f"{name}, L = {own.depth.iloc[0]}"
            ax.plot(
                own.n.astype(float), own.value, c="0.2", ls=style, lw=1.2, label=label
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
    figure, axes = panels(2, 4, (3.1, 3.0))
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
                title=f"{prior.upper()}, {kind}",
                xlabel="bins C",
                ylabel="depth L",
            )
            curve(row[2], own[own.depth == own.depth.max()], f"C{index}", kind, "bins")
            curve(row[3], own[own.bins == own.bins.max()], f"C{index}", kind, "depth")
        row[2].set(
            title=f"{prior.upper()}, L = {rows.depth.max()}",
            xlabel="bins C",
            ylabel=LABELS["log_continuous_tv"],
        )
        row[3].set(title=f"{prior.upper()}, C = {rows.bins.max()}", xlabel="depth L")
        for ax in row[2:]:
            ax.set_xscale("log", base=2)
            ax.xaxis.set_major_formatter("{x:g}")
    figure.suptitle("Continuous log TV: ours, and the published value in brackets")
    legend(figure)
    return figure


def by_model(table: pd.DataFrame) -> Figure:
    """Figure 4, and its ablation."""
    trained = table[~table.model.isin(REFERENCES)]
    widths = [2, 1] if len(trained) < len(table) else [1]
    size = 8 / len(widths), 4.4
    figure, [[ax, *side]] = panels(1, len(widths), size, width_ratios=widths)
    ax.axvspan(
        trained.n_min.min(), trained.n_max.max(), color="0.93", label="training range"
    )
    for index, (name, rows) in enumerate(trained.groupby("model", sort=False)):
        label = "learnable, unnormalised" if name == "learnable" else str(name)
        curve(ax, rows, f"C{index}", label)
    ax.set(
        xlabel="n at evaluation",
        ylabel=LABELS["log_binned_tv"],
        title=f"Trained: RBF, d = 8, L = {table.depth.max()}",
    )
    for ax in side:
        _references(ax, table)
        ax.set(xlabel="n at evaluation", title="Untrained")
    legend(figure, table.published.notna().any(), 3)
    return figure


def _truth(ax: Any, rows: pd.DataFrame, metric: str) -> None:
    style = {"color": "k", "linestyle": "--", "linewidth": 0.8, "label": "true PPD"}
    if metric == "coverage_90":
        ax.axhline(0.9, **style)
    if metric == "width_90":
        truth = rows[rows.metric == "true_width_90"].groupby("n").value.mean()
        ax.plot(truth.index.astype(float), truth, **style)


def by_depth_and_range(table: pd.DataFrame, metrics: tuple[str, ...]) -> Figure:
    """Figures 5 to 14: a row for each metric, and a column for each training range."""
    trained = table[table.model == NORMALISED]
    ranges = sorted(trained.n_max.unique())
    columns = len(ranges) + (len(trained) < len(table))
    heights = [1.6 if metric.endswith("_tv") else 1 for metric in metrics]
    size = 9.6 / columns, 2.5
    figure, axes = panels(
        len(metrics), columns, size, sharex=True, height_ratios=heights
    )
    for row, metric in zip(axes, metrics, strict=True):
        for ax, n_max in zip(row, ranges, strict=False):
            own = trained[trained.n_max == n_max]
            ax.axvspan(own.n_min.min(), n_max, color="0.93", label="training range")
            for depth, rows in own[own.metric == metric].groupby("depth"):
                curve(ax, rows, colour(depth), f"L = {depth}")
            if ax is not row[0]:
                ax.sharey(row[0])
                ax.tick_params(labelleft=False)
        for ax in row[len(ranges) :]:
            _references(ax, table[table.metric == metric])
        for ax in row:
            _truth(ax, trained, metric)
        row[0].set_ylabel(LABELS[metric])
    titles = [*(f"trained to n = {n_max}" for n_max in ranges), "untrained, own scale"]
    for top, bottom, title in zip(axes[0], axes[-1], titles, strict=False):
        top.set_title(title, fontsize=11)
        bottom.set_xlabel("n at evaluation")
    inputs = table.eval_inputs.iloc[0].replace("_", "-")
    figure.suptitle(f"RBF, d = {table.d.iloc[0]}, {inputs} inputs")
    legend(figure, table.published.notna().any(), 5)
    return figure


def tables(table: pd.DataFrame) -> Figure:
    """The CRPS and coverage tables as curves: a row for each prior."""
    names = (
        "ℓ = " + table.lengthscale.astype(str) + ", σ = " + table.noise_sd.astype(str)
    )
    priors = names.where(table.noise_sd.notna(), "mixture prior")
    figure, axes = panels(
        priors.nunique(), table.metric.nunique(), (2.5, 1.8), sharex=True
    )
    for row, (title, own) in zip(axes, table.groupby(priors), strict=True):
        for ax, (metric, values) in zip(row, own.groupby("metric"), strict=True):
            for depth, rows in values.groupby("depth"):
                curve(ax, rows, colour(depth), f"L = {depth}")
            if metric != "crps":
                level = int(str(metric)[-2:]) / 100
                ax.axhline(level, color="k", linestyle="--", linewidth=0.8)
        row[0].set_ylabel(title)
    for top, bottom, metric in zip(
        axes[0], axes[-1], sorted(table.metric.unique()), strict=True
    ):
        top.set_title(LABELS[metric])
        bottom.set_xlabel("n at evaluation")
    legend(figure)
    return figure
