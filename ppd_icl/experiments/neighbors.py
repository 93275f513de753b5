"""Attention to the m nearest rows: its gap to the exact GP, and its coverage."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.gp import priors
from ppd_icl.plots.canvas import panels
from ppd_icl.support import sharding

QUERIES = 128

_TITLES = {
    "mean_gap": "root mean square gap of the mean, in sd",
    "sd_ratio": "sd over the exact GP's",
    "coverage_90": "coverage of the 90% interval",
}


def against_exact(
    features: Sequence[int], counts: Sequence[int], n: int, contexts: int
) -> pd.DataFrame:
    """On draws from the RBF prior, with its own hyperparameters."""
    rows = []
    for d, index in itertools.product(features, range(contexts)):
        tasks = priors.TaskDistribution(d=d)
        with sharding.float64_on_host():
            key = jax.random.fold_in(priors.stream(d, priors.EVALUATION), index)
            task = jax.device_get(_sample(tasks, key, n, QUERIES))
        gp, mean, sd = tasks.typical_gp(), task.truth.mean, task.truth.variance**0.5
        given = {
            name: getattr(gp, name) for name in ("lengthscale", "amplitude", "noise")
        }
        for m in counts:
            model = PPDRegressor(**given, prior_mean=0, neighbors=m)
            found = model.fit(task.context.x, task.context.y).predict_distribution(
                task.queries
            )
            # The exact PPD's mass inside has the mean of counting hits, and less noise.
            low, high = (
                stats.norm.cdf(found.quantile(p), mean, sd) for p in (0.05, 0.95)
            )
            values = (
                np.mean(((found.mean - mean) / sd) ** 2) ** 0.5,
                found.sd / sd,
                high - low,
            )
            rows.append((d, m, *map(np.mean, values)))
    table = pd.DataFrame(rows, columns=["d", "m", *_TITLES])
    table = (
        table.melt(["d", "m"], var_name="metric").groupby(["metric", "d", "m"]).value
    )
    return table.agg(value="mean", stderr="sem").reset_index().assign(n=n)


_sample = jax.jit(priors.TaskDistribution.sample, static_argnums=(0, 2, 3))


def draw(table: pd.DataFrame) -> Figure:
    figure, [axes] = panels(1, 3, (4.2, 3.8))
    for ax, (metric, title) in zip(axes, _TITLES.items(), strict=True):
        for d, rows in table[table.metric == metric].groupby("d"):
            ax.errorbar(
                rows.m, rows.value, 2 * rows.stderr, marker="o", label=f"d = {d}"
            )
        ax.set(xscale="log", xlabel="neighbours m", title=title)
        ax.set_xticks(np.unique(table.m), map(str, np.unique(table.m)))
        ax.set_xticks([], minor=True)
    axes[0].set_ylim(0)
    axes[1].axhline(1, color="k", linestyle=":")
    axes[2].axhline(0.9, color="k", linestyle=":")
    axes[2].set_ylim(0.85, 0.95)
    axes[0].legend(title=f"{table.n.iloc[0]:,} rows, ± 2 s.e.")
    return figure
