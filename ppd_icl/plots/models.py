"""Inside a model: its matrices, its channels, its bins and its training."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ppd_icl.bins import equal_edges
from ppd_icl.distributions import Normal
from ppd_icl.plots.canvas import panels
from ppd_icl.tasks import Context
from ppd_icl.transformer import dense
from ppd_icl.transformer.bin_head import bin_head
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.trace import trace
from ppd_icl.transformer.weights import Transformer, moments


def matrices(weights: Transformer, layer: int) -> Figure:
    """K, V, S and R of one layer, counted from 0: rows are written, columns read.

    A wide channel is shown by one of its places.
    """
    names = dense.labels(weights, len(weights.scales), 1)
    chosen = dense.export(weights, n=1)[layer]
    figure, axes = panels(len(chosen.heads), 4, (3.6, 3.5))
    for row, one in zip(axes, chosen.heads, strict=True):
        shown = {"K": one.K, "V": one.V, "S": one.S, "R": chosen.R}
        for ax, (title, matrix) in zip(row, shown.items(), strict=True):
            limit = float(np.abs(matrix).max()) or 1.0
            ax.imshow(matrix, cmap="RdBu_r", vmin=-2 * limit, vmax=2 * limit)
            for i, j in np.argwhere(matrix):
                ax.text(
                    j, i, f"{matrix[i, j]:.2g}", ha="center", va="center", fontsize=7
                )
            ax.set_xticks(range(len(names)), names, rotation=90)
            is_score = title == "K" and (one.Q is None or one.is_dot)
            ax.set_yticks(
                range(len(matrix)), ["score"] if is_score else names[: len(matrix)]
            )
            ax.set_title(f"layer {layer}: {title}")
    return figure


def channels(
    weights: Transformer, context: Context, query: np.ndarray, names: Sequence[str]
) -> Figure:
    """Channels over the context, in order of x[0], from light to dark by layer."""
    history = trace(weights, context, query[None], tuple(names))
    order = np.argsort(context.x[:, 0])
    figure, [axes] = panels(1, len(names))
    for ax, name in zip(axes, names, strict=True):
        layers = np.asarray(history[name][:, 0, :-1])
        for depth, values in enumerate(layers):
            alpha = 0.1 + 0.5 * depth / len(layers)
            ax.plot(context.x[order, 0], values[order], "C0", alpha=alpha, lw=0.7)
        ax.plot(context.x[order, 0], layers[-1, order], "k.-", label="last layer")
        ax.axvline(query[0], color="C3", linestyle=":", label="query")
        ax.set(title=name, xlabel="x[0]")
    axes[0].legend()
    return figure


def bins_forming(
    by_depth: Sequence[Transformer],
    context: Context,
    query: np.ndarray,
    truth: Normal,
    bins: int = 64,
) -> Figure:
    """The bin head's density at each depth, under the true one."""
    figure, [axes] = panels(1, len(by_depth), (3.2, 2.8), sharey=True)
    edges, y = equal_edges(-3.0, 3.0, bins), equal_edges(-3.0, 3.0, 600)
    for ax, weights in zip(axes, by_depth, strict=True):
        binned = bin_head(moments(forward(weights, context, query[None])), edges)
        density = binned.probabilities[0] / np.diff(edges)
        ax.stairs(density, edges, fill=True, alpha=0.6, label="bins")
        ax.plot(y, np.exp(truth.log_density(y)), "k", linewidth=1, label="true PPD")
        ax.set(title=f"{weights.num_layers} layers", xlabel="y")
    axes[0].legend()
    return figure


def steps_and_scales(named: Mapping[str, Transformer]) -> Figure:
    """Layer by layer, each solver's largest entry of V, and its mean feature scale."""
    figure, [[left, right]] = panels(1, 2)
    for name, weights in named.items():
        heads = [layer.heads[0] for layer in dense.export(weights, n=1)[1:]]
        heads = [one for one in heads if one.Q is not None and not one.is_dot]
        left.semilogy([np.abs(one.V).max() for one in heads], ".-", label=name)
        right.plot([np.diag(one.K).mean() for one in heads], ".-")
    left.set(xlabel="solver layer", ylabel="step η")
    right.set(xlabel="solver layer", ylabel="feature scale")
    left.legend()
    return figure


def loss_curve(history: pd.DataFrame) -> Figure:
    figure, [[ax]] = panels(size=(6, 3.8))
    ax.plot(history.loss, alpha=0.3, label="each step")
    window = max(len(history) // 25, 1)
    smooth = history.loss.rolling(window, min_periods=1).mean()
    ax.plot(smooth, "C0", label=f"mean of {window}")
    scale = "log" if (history.loss > 0).all() else "linear"
    ax.set(xlabel="step", ylabel="loss", yscale=scale)
    ax.legend()
    return figure


def curves(tables: Mapping[str, pd.DataFrame], metrics: Sequence[str]) -> Figure:
    """Results of `evaluate` against n, with their standard errors."""
    figure, [axes] = panels(1, len(metrics))
    for ax, metric in zip(axes, metrics, strict=True):
        for name, table in tables.items():
            rows = table[table.metric == metric]
            ax.errorbar(rows.n, rows.value, rows.stderr, marker=".", label=name)
        ax.set(xlabel="n", ylabel=metric)
    axes[0].legend()
    return figure
