"""The figures of three studies that go beyond the paper."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ppd_icl import datasets
from ppd_icl.evaluation import probes
from ppd_icl.experiments import catalog, comparison, jobs
from ppd_icl.experiments.figures import LABELS, colour, curve, legend
from ppd_icl.plots.canvas import panels
from ppd_icl.training import loop


def mixture(table: pd.DataFrame) -> Figure:
    figure, [axes] = panels(1, 3, (3.1, 3.1))
    theirs = datasets.published().query("prior == 'rbf mixture'")
    for ax, metric in zip(
        axes, ("binned_tv", "coverage_50", "coverage_90"), strict=True
    ):
        for index, (n, rows) in enumerate(table[table.metric == metric].groupby("n")):
            curve(ax, rows, f"C{index}", f"n = {n}", "depth")
            own = theirs[(theirs.metric == metric) & (theirs.n == n)]
            ax.plot(own.depth, own.value, ":x", color=f"C{index}")
        if metric == "binned_tv":
            ax.set(yscale="log", ylabel="TV to the exact mixture")
        else:
            ax.axhline(int(metric[-2:]) / 100, color="k", linestyle="--", linewidth=1)
            ax.set_ylabel(LABELS[metric])
        ax.set_xlabel("depth L")
    legend(figure)
    return figure


def log_axis(ax: Any, ticks: Sequence[int]) -> None:
    ax.set_xscale("log")
    ax.set_xticks(ticks, map(str, ticks))
    ax.set_xticks([], minor=True)


def _cost(rows: pd.DataFrame, queries: int = 64) -> pd.Series:
    """Multiply-adds for each query, over n²: attention, and its share of patterns."""
    own_scales = rows.model.isin(("calibrated", catalog.NORMALISED))
    patterns = (rows.depth - 1).where(own_scales, 1)
    return (rows.depth - 1 + patterns * (rows.d + 2) / queries).astype(float)


def _against_cost(ax: Any, ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    for index, (name, rows) in enumerate(ours.groupby("model")):
        untrained = rows.n_max.isna().all()
        ax.plot(
            _cost(rows),
            rows.value,
            marker="osD^v<>"[index % 7],
            color="k" if name == "calibrated" else f"C{4 + index}",
            fillstyle="none" if untrained else "full",
            linewidth=0.8,
            label=f"{name}, untrained" if untrained else name,
        )
    ax.plot(_cost(theirs.assign(model=catalog.NORMALISED)), theirs.published, "k:x")
    log_axis(ax, (8, 16, 32))
    ax.set_xlabel("multiply-adds a query / n²")


def shallow(table: pd.DataFrame) -> Figure:
    figure, axes = panels(3, 3, (3.3, 3.0))
    best = comparison.best_published()
    best = best[best.depth.isin(table.depth)]
    for (top, middle, bottom), (d, own) in zip(axes.T, table.groupby("d"), strict=True):
        calibrated = own[own.model == "calibrated"].drop(columns="published")
        for depth, rows in calibrated.groupby("depth"):
            style = colour(depth), f"calibrated, L = {depth}"
            tv = rows[rows.metric == "log_binned_tv"]
            curve(top, tv.merge(best, "left"), *style)
            curve(middle, rows[rows.metric == "coverage_90"], *style)
        middle.axhspan(0.89, 0.91, color="0.93", zorder=0)
        middle.margins(y=0.4)
        top.set_title(f"d = {d}")
        for ax in (top, middle):
            log_axis(ax, (64, 128, 256, 512, 1024, 2048))
            ax.set_xlabel("n")
        _against_cost(
            bottom,
            own[(own.metric == "log_binned_tv") & (own.n == catalog.COST_N)],
            best[(best.d == d) & (best.n == catalog.COST_N)],
        )
    labels = "log TV", "90% coverage", f"log TV at n = {catalog.COST_N}"
    for ax, label in zip(axes[:, 0], labels, strict=True):
        ax.set_ylabel(label)
    legend(figure)
    return figure


def over_seeds(table: pd.DataFrame) -> pd.DataFrame:
    """The mean of several seeds, with the standard error between them."""
    groups = comparison.tidy(table).groupby(comparison.KEYS, dropna=False, sort=False)
    merged = groups.agg(
        value=("value", "mean"), between=("value", "sem"), stderr=("stderr", "mean")
    )
    return merged.assign(stderr=merged.between.fillna(merged.stderr)).reset_index()


def probe_table(sweeps: Sequence[jobs.Sweep], output: Path) -> pd.DataFrame:
    """Probes of each trained model, and of the same model before training."""
    tables = []
    for sweep in sweeps:
        config = sweep.config
        if not config.architecture.is_fixed:
            pair = {
                "trained": jobs.trained(sweep.name, config, output),
                "untrained": loop.untrained(config),
            }
            tables += [
                probes.probe(
                    model, config.n_max, contexts=4 * min(sweep.contexts, 64)
                ).assign(model=sweep.label, state=state, seed=config.seed)
                for state, model in pair.items()
            ]
    groups = pd.concat(tables).groupby(
        ["model", "state", "target", "layer"], sort=False
    )
    return groups.r2.agg(r2="mean", stderr="sem").reset_index()


def discovery(table: pd.DataFrame) -> Figure:
    figure, [axes] = panels(1, 2, (4.2, 3.7))
    for ax, metric in zip(axes, ("log_binned_tv", "coverage_90"), strict=True):
        ax.axvspan(
            table.n_min.min(), table.n_max.max(), color="0.93", label="training range"
        )
        for index, (name, rows) in enumerate(
            table[table.metric == metric].groupby("model")
        ):
            curve(ax, rows, f"C{index}", str(name))
        ax.set(xlabel="n at evaluation", ylabel=LABELS[metric])
        log_axis(ax, (16, 32, 64, 128, 256, 512))
    legend(figure, published=False)
    return figure


def probe_maps(table: pd.DataFrame) -> Figure:
    figure, axes = panels(
        2, count := table.model.nunique(), (max(3.9, 7.8 / count), 4.2), sharey=True
    )
    for ax, ((state, model), rows) in zip(
        axes.flat, table.groupby(["state", "model"]), strict=True
    ):
        r2 = rows.pivot(index="target", columns="layer", values="r2")
        ax.imshow(r2, cmap="Blues", vmin=0, vmax=1.5, aspect="auto")
        for (i, j), value in np.ndenumerate(r2):
            ax.text(j, i, f"{max(value, 0):.2f}", ha="center", va="center", fontsize=7)
        ax.set_yticks(range(len(r2)), r2.index)
        ax.set(title=f"{model}, {state}", xlabel="layer")
    figure.suptitle(
        "Held-out R² of a linear probe on the query token; below 0 is shown as 0"
    )
    return figure
