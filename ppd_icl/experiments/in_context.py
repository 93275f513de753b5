"""The fit in the forward pass and its rivals, on tasks with random hyperparameters."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.extend import core
from matplotlib.figure import Figure

from ppd_icl.bins import Binned
from ppd_icl.constructions import mixture
from ppd_icl.constructions.empirical_bayes import STANDARD, empirical_bayes
from ppd_icl.evaluation import baseline, metrics, probes, scores
from ppd_icl.experiments import jobs
from ppd_icl.experiments.catalog import Preset
from ppd_icl.experiments.figures import curve, legend
from ppd_icl.experiments.studies import log_axis
from ppd_icl.gp import priors
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model, predict
from ppd_icl.plots.canvas import panels
from ppd_icl.tasks import Context, Task
from ppd_icl.training import loop
from ppd_icl.transformer import dense
from ppd_icl.transformer.bin_head import bin_head
from ppd_icl.transformer.forward import forward
from ppd_icl.transformer.weights import Transformer, moments

TASKS = priors.TaskDistribution("ard", d=8)
SIZES, ROUNDS, QUERIES = (32, 64, 128, 256, 512), (2, 4, 8, 16), 64

# The mixture's nine settings span the prior's lengthscales and noises.
_GRID, _MIXTURE_DEPTH = ((0.6, 1.0, 1.7), (0.1, 0.25, 0.6)), 66

# Costs are counted, and the pfn is probed, at this size.
MIDDLE = 128

Answer = Callable[[Context, Array], Any]


def sweeps(preset: Preset) -> list[jobs.Sweep]:
    """The models to train. Rounds cost n³, so they train on the smaller sizes only."""
    shared = {"prior": TASKS.prior, "d": TASKS.d, "n_min": 32, "n_law": "log_uniform"}
    config, is_quick = preset.for_studies.config, preset.is_quick
    steps = 100 if is_quick else 60_000
    pfn = {"depth": 6, "n_max": 32 if is_quick else 512, "queries": 64, "steps": steps}
    found = [
        jobs.Sweep("ard-d8-pfn", "pfn", config(construction="pfn", **shared | pfn))
    ]
    for rounds in ROUNDS[: 1 if is_quick else None]:
        own = {"depth": rounds, "n_max": 32 if is_quick else 128}
        trained = config(construction="empirical_bayes", **shared | own)
        found.append(jobs.Sweep(f"ard-d8-R{rounds}", "trained", trained))
    return found


def _products(program: Any) -> int:
    """The multiply-adds of all matrix products in a jaxpr, through its loops."""
    total = 0
    for eqn in program.eqns:
        if eqn.primitive.name == "dot_general":
            (inner, _), _ = eqn.params["dimension_numbers"]
            left = eqn.invars[0].aval.shape
            total += eqn.outvars[0].aval.size * math.prod(left[i] for i in inner)
        for part in core.jaxprs_in_params(eqn.params):
            total += eqn.params.get("length", 1) * _products(part)
    return total


def _shape(weights: Transformer, n: int) -> dict[str, int]:
    width = len(dense.labels(weights, TASKS.d, n))
    return {"layers": weights.num_layers, "width": width}


def _of_model(model: Model, n: int) -> tuple[Answer, dict[str, int]]:
    def answer(context: Context, queries: Array) -> Any:
        binned, normal = predict(model, context, queries)
        return normal or binned.log_probabilities

    settings = model.architecture
    shape = {"layers": settings.depth, "width": settings.width}
    if settings.family.construction:
        shape = _shape(model.weights, n)
    return answer, shape


def _transformer(
    name: str, sweep: jobs.Sweep, output: Path, n: int
) -> tuple[Answer, dict[str, int]]:
    """A function from one task to its answers, and its layers and width."""
    if name == "grid mixture":
        grid = priors.grid(GP(np.ones(TASKS.d)), *_GRID)
        lane = mixture.mixture_head(GP(np.ones(TASKS.d)), _MIXTURE_DEPTH, 1.0)
        return functools.partial(mixture.mixture, grid, _MIXTURE_DEPTH), _shape(lane, n)
    if name == "written for tables":  # The prior's inputs have the variance 1/d.
        weights = empirical_bayes(STANDARD, sweep.config.architecture.depth)
        return lambda *task: moments(forward(weights, *task)), _shape(weights, n)
    if name == "written":
        return _of_model(loop.untrained(sweep.config), n)
    model = jobs.trained(sweep.name, sweep.config, output)
    answer, shape = _of_model(model, n)
    return answer, shape | {"trained": sum(map(np.size, jax.tree.leaves(model.params)))}


def runs(trained: list[jobs.Sweep]) -> Iterator[tuple[str, jobs.Sweep]]:
    """The name of each method, and a sweep that has its settings."""
    pfn, *rest = trained
    yield from ((name, rest[0]) for name in ("true GP", "fitted GP", "grid mixture"))
    yield from ((name, sweep) for sweep in rest for name in ("written", "trained"))
    yield from (("written for tables", rest[-1]), ("pfn", pfn))


def scored(
    name: str, sweep: jobs.Sweep, output: Path, n: int, contexts: int
) -> pd.DataFrame:
    """One method's log score and 90% coverage on each task, and what it costs."""
    batch = scores.draw(TASKS, n, contexts, QUERIES, pad=False)
    edges = loop.untrained(sweep.config).edges
    costs: dict[str, int] = {}
    if name == "true GP":
        answers = batch.truth
    elif name == "fitted GP":
        answers = baseline.answers(TASKS, edges, batch)
    else:
        answer, costs = _transformer(name, sweep, output, n)
        inputs = batch.context, batch.queries
        answers = jax.lax.map(lambda task: answer(*task), inputs)
        program = jax.make_jaxpr(answer)(*jax.tree.map(lambda a: a[0], inputs))
        costs["multiply_adds"] = _products(program.jaxpr)
    is_binned = isinstance(answers, jax.Array)
    binned = Binned(edges, answers) if is_binned else bin_head(answers, edges)
    found = metrics.compare(binned, batch.truth, batch.targets)
    has_rounds = name.startswith(("written", "trained"))
    return pd.DataFrame(
        {k: np.mean(found[k], 1) for k in ("log_score", "coverage_90")}
    ).assign(
        model=name,
        rounds=sweep.config.architecture.depth * has_rounds,
        n=n,
        task=np.arange(contexts),
        **costs,
    )


def summary(tasks: pd.DataFrame) -> pd.DataFrame:
    """Means over tasks. `value` is the log score less the fitted GP's, task by task."""
    theirs = tasks[tasks.model == "fitted GP"].set_index(["n", "task"]).log_score
    gaps = tasks.log_score - tasks.join(theirs.rename("gp"), on=["n", "task"]).gp
    groups = tasks.assign(value=gaps).groupby(["model", "rounds", "n"], sort=False)
    means = groups.agg(lambda own: own.mean(skipna=False)).drop(columns="task")
    return means.assign(stderr=groups.value.sem(), tasks=groups.size()).reset_index()


def probed(trained: list[jobs.Sweep], output: Path, contexts: int) -> pd.DataFrame:
    """The R² for a task's 1/ℓ and log σ in the pfn, in its control and in the fit."""
    pfn, *_, deepest = trained
    models = {
        "trained pfn": jobs.trained(pfn.name, pfn.config, output),
        "untrained pfn": loop.untrained(pfn.config),
    }
    tables = [
        probes.probe(model, MIDDLE, contexts=contexts, targets={}).assign(model=name)
        for name, model in models.items()
    ]
    weights = loop.untrained(deepest.config).weights

    def found(task: Task) -> GP:
        read, state, _ = forward(weights, task.context, task.queries[:1])
        return GP(state.query["lengthscale"][0], read["amplitude"][0], read["noise"][0])

    batch = scores.draw(TASKS, MIDDLE, contexts, 1)
    ours, truth = map(probes.hyperparameters, (jax.lax.map(found, batch), batch.gp))
    r2 = [(k, np.corrcoef(ours[k], truth[k])[0, 1] ** 2) for k in truth]
    fit = pd.DataFrame(r2, columns=["target", "r2"]).assign(model="written", layer=0)
    table = pd.concat([*tables, fit])
    table["target"] = table.target.str.rstrip(" 0123456789")
    groups = table.groupby(["model", "target", "layer"], sort=False)
    return groups.r2.mean().reset_index()


def draw(table: pd.DataFrame) -> Figure:
    """The scores against the rows and against the operations."""
    figure, [[by_size, by_cost]] = panels(1, 2, (4.4, 4.0))
    groups = table[table.model != "fitted GP"].groupby("model", sort=False)
    colours = {name: f"C{i}" for i, name in enumerate(groups.groups)}
    for name, rows in groups:
        deepest = rows[rows.rounds == rows.rounds.max()]
        rounds = f", {deepest.rounds.max()} rounds" * bool(deepest.rounds.any())
        curve(by_size, deepest, colours[name], f"{name}{rounds}")
        own = rows[rows.n == min(MIDDLE, table.n.max())].dropna(subset="multiply_adds")
        by_cost.plot(own.multiply_adds, own.value, "o-", color=colours[name])
        for row in own[own.model == "written"].itertuples():
            place: Any = row.multiply_adds, row.value
            by_cost.annotate(f"  {row.rounds}", place, va="bottom")
    for ax in by_size, by_cost:
        ax.axhline(0, color="k", linewidth=1, label="fitted GP")
        ax.set_ylabel("log score − the fitted GP's")
    log_axis(by_size, sorted(set(table.n)))
    by_size.set_xlabel("rows")
    by_cost.margins(x=0.12)
    by_cost.set(xscale="log", xlabel=f"multiply-adds at {MIDDLE} rows, by rounds")
    legend(figure, published=False)
    return figure


def draw_probes(table: pd.DataFrame) -> Figure:
    """The R² in each layer of the pfn and its control, under what the rounds reach."""
    figure, [axes] = panels(1, 2, (4.0, 3.4), sharey=True)
    for ax, target in zip(axes, ("1/lengthscale", "log noise"), strict=True):
        own = table[table.target == target]
        for name, style in ("trained pfn", "C0o-"), ("untrained pfn", "C0o:"):
            rows = own[own.model == name]
            ax.plot(rows.layer, rows.r2, style, label=name)
        found = own[own.model == "written"].r2.item()
        ax.axhline(found, color="k", linewidth=1, label="what the rounds find")
        ax.set(title=f"the task's {target}", xlabel="layer", ylim=(-0.1, 1))
    axes[0].set_ylabel("R²")
    legend(figure, published=False)
    return figure
