"""Beyond normal noise: the distance to MCMC, against depth, for each likelihood."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.figure import Figure

from ppd_icl import bins
from ppd_icl.constructions.expectation_propagation import (
    LEAST_DEPTH,
    SWEEP,
    expectation_propagation,
)
from ppd_icl.evaluation import scores
from ppd_icl.experiments import jobs, laplace
from ppd_icl.experiments.catalog import Preset
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.models.model import Model
from ppd_icl.plots.canvas import panels
from ppd_icl.support import sharding
from ppd_icl.tasks import Task
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import Transformer, moments

# Each on the RBF prior with d = 4.
PRIORS: dict[str, dict[str, Any]] = {
    "two classes": {"likelihood": "bernoulli", "amplitude": 4.0},
    "counts": {"likelihood": "poisson"},
    "overdispersed counts": {"likelihood": "negative_binomial", "noise": 1.0},
    "censored at 0": {"detection_limit": 0.0},
    "Student-t": {"likelihood": "student_t", "df": 3.0},
}
FIXED = "expectation propagation"
STOPPING = "stopping by itself"
LAPLACE = "Laplace's method"
PFN = "trained pfn"
ORACLE = "the oracle's own error"


def sweeps(preset: Preset) -> list[jobs.Sweep]:
    """A standard network for each prior, which is only trained here."""
    n, effort = (32, 0.05) if preset.is_quick else (128, 0.5)
    preset = dataclasses.replace(preset, effort=preset.effort * effort)
    shape = {
        "construction": "pfn",
        "d": 4,
        "depth": 4,
        "bins": 128,
        "n_min": n,
        "n_max": n,
    }
    return [
        jobs.Sweep(
            f"pfn-{label.split()[0].lower()}",
            label,
            preset.for_studies.config(**shape, **p),
        )
        for label, p in PRIORS.items()
    ]


@functools.partial(jax.jit, static_argnums=0)
def _bins(likelihood: Likelihood, f: Any, noise: Array, edges: Array) -> Array:
    return bins.integrate(likelihood.predictive(f, noise), edges).log_probabilities


def _answers(model: Model, batch: Task, counts: tuple[int, ...]) -> dict[Any, Any]:
    """For each method and task: log probabilities, both depths, and if unsettled."""
    likelihood = model.architecture.tasks.likelihood_record
    gp = model.architecture.tasks.typical_gp()
    gp, edges, batch = jax.tree.map(
        lambda a: np.asarray(a, None if a.dtype == bool else float),
        (gp, model.edges, dataclasses.replace(batch, truth=None)),
    )
    tasks = [
        jax.tree.map(lambda a, i=i: a[i], batch) for i in range(len(batch.targets))
    ]

    def by_weights(weights: Transformer, task: Task) -> tuple:
        out = forward(weights, task.context, task.queries)
        log_p = _bins(likelihood, moments(out), gp.noise, edges)
        counts = weights.counts_after(out.steps[0])
        return log_p, *counts, out.readout["unsettled"][0] > 0

    def by_laplace(task: Task) -> tuple:
        f = laplace.posterior(likelihood, gp, task.context, task.queries)
        return _bins(likelihood, f, gp.noise, edges), np.nan, np.nan, np.nan

    def built(count: int, stops: bool = False) -> Any:
        depth = LEAST_DEPTH + SWEEP * count
        weights = expectation_propagation(gp, depth, likelihood, stops=stops)
        return functools.partial(by_weights, weights)

    methods = {(FIXED, count): built(count) for count in counts}
    methods |= {(STOPPING, 0): built(100, True), (LAPLACE, 0): by_laplace}
    return {
        name: [np.array(part, float) for part in zip(*map(method, tasks), strict=True)]
        for name, method in methods.items()
    }


def against_oracle(sweep: jobs.Sweep, output: Any, is_quick: bool) -> pd.DataFrame:
    """A row for each method and depth, with the mean TV over tasks and the worst."""
    model = jobs.trained(sweep.name, sweep.config, output)
    contexts, draws, counts = (
        (2, 200, (1, 4)) if is_quick else (20, 4000, (1, 2, 3, 4, 6, 10))
    )
    batch = scores.draw(model.architecture.tasks, sweep.config.n_max, contexts, 32)
    truth = scores.with_oracle(model, batch, draws).truth
    with sharding.float64_on_host():
        answers = _answers(model, batch, counts)
    answers[PFN, 0] = scores.predict_batch(model, batch), *model.layer_counts(), np.nan

    # A new reading under a detection limit is only known to be under it.
    limit = model.architecture.tasks.detection_limit
    is_under = np.asarray(bins.midpoints(model.edges)) < (
        -np.inf if limit is None else limit
    )

    def row(method: str, tv: Any, of_reading: Any, *rest: Any) -> tuple:
        depth, layers, unsettled = rest
        tv = pd.Series(np.mean(tv, 1))
        spread = tv.mean(), tv.sem(), tv.max(), np.mean(of_reading)
        return method, np.mean(depth), np.mean(layers), *spread, np.sum(unsettled)

    rows = [row(ORACLE, truth.error, *[np.nan] * 4)]
    for (method, _), (log_p, *rest) in answers.items():
        gap = np.exp(log_p) - np.exp(truth.binned.log_probabilities)
        merged = abs(gap[..., is_under].sum(-1)) + abs(gap[..., ~is_under]).sum(-1)
        rows.append(row(method, abs(gap).sum(-1) / 2, merged / 2, *rest))
    columns = "method depth layers tv stderr worst_task tv_of_reading unsettled_tasks"
    return pd.DataFrame(rows, columns=columns.split()).assign(
        likelihood=sweep.label,
        tasks=contexts,
        oracle_divergences=truth.divergences.sum(),
    )


def draw(table: pd.DataFrame) -> Figure:
    figure, axes = panels(1, len(PRIORS), (3.4, 4), sharey=True)
    for ax, (name, rows) in zip(
        axes[0], table.groupby("likelihood", sort=False), strict=True
    ):
        for method, style, colour in (
            (FIXED, "o-", "C0"),
            (STOPPING, "*", "C1"),
            (PFN, "s", "C2"),
        ):
            own = rows[rows.method == method]
            size = 13 if method == STOPPING else 5
            ax.errorbar(
                own.layers,
                own.tv,
                2 * own.stderr,
                fmt=style,
                color=colour,
                markersize=size,
                label=method,
            )
        for method, style, colour in ((LAPLACE, "--", "C3"), (ORACLE, ":", "0.3")):
            level = rows.tv[rows.method == method].item()
            ax.axhline(level, linestyle=style, color=colour, label=method)
        ax.set(title=name, yscale="log", xlabel="layers in all", xlim=0)
    axes[0, 0].set_ylabel("mean TV to MCMC, ± 2 s.e.")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
