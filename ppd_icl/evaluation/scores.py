"""A model's metrics on fresh tasks, with standard errors over contexts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.sharding import Mesh

from ppd_icl import bins
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.errors import require, warn
from ppd_icl.evaluation import baseline as fitted_gp
from ppd_icl.evaluation import metrics
from ppd_icl.gp import exact, oracle, priors, simulators
from ppd_icl.models.model import Model, predict
from ppd_icl.support import naming, sharding
from ppd_icl.tasks import Task
from ppd_icl.transformer.bin_head import bin_head

# A distribution that is yet to be cut into bins, or a PFN's log probabilities.
Unbinned = Normal | Mixture | Array

MAX_N = 16_384

# A TV is at most 1, which is what an answer that is no distribution scores.
_WORST = {"binned_tv": 1.0, "continuous_tv": 1.0}
_LOGGED = (*_WORST, "prediction_mse", "first_moment_mse", "second_moment_mse")


# Shares of a label's sd. With less noise than the first, a float32 Cholesky factor is
# no truth. With less than the second, nor is a float64 one, once labels are rounded.
FLOAT32_NOISE, FLOAT64_NOISE = 0.08, 1e-5


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _draw(
    tasks: priors.TaskDistribution,
    size: int,
    queries: int,
    mesh: Mesh,
    keys: Array,
    n: Array | None,
) -> Task:
    def one(_: None, row: tuple[Array, Array | None]) -> Task:
        task = tasks.sample(row[0], size, queries, row[1])
        if (settings := tasks.settings()) is None:
            return task
        truth = exact.mixture_posterior(settings, task.context, task.queries)
        return dataclasses.replace(task, truth=truth)  # type: ignore[arg-type]

    return sharding.map_rows(one, None, (keys, n), mesh)


def draw(
    tasks: priors.TaskDistribution,
    n: int | tuple[int, int],
    contexts: int = 128,
    queries: int = 32,
    seed: int = 0,
    pad: bool = True,
) -> Task:
    """A batch of tasks that no training run sees, whatever its seed.

    Args:
      n: the context size, or the ends of a range to spread the contexts over.
      pad: to a multiple of 64 rows, so that near sizes share their programs.
    """
    low, high = n if isinstance(n, tuple) else (n, n)
    require(low >= 1 and queries >= 1, "n and the number of queries must be positive")
    require(contexts >= 2, "a standard error needs at least 2 contexts; use more")
    require(0 <= seed < 2**31, f"seed is {seed}; use 0 to 2147483647")
    require(high <= MAX_N, f"n is {high}; evaluate at most {MAX_N:,} rows")
    sizes = np.linspace(low, high, contexts).round().astype(np.int32)

    def drawn(mesh: Mesh) -> Task:
        key = jax.random.fold_in(priors.stream(seed, priors.EVALUATION), high)
        keys = jax.random.split(key, contexts)
        if low == high and (tasks.simulator or not pad):
            return _draw(tasks, high, queries, mesh, keys, None)
        size = high if tasks.simulator else -(-high // 64) * 64
        return _draw(tasks, size, queries, mesh, keys, sizes)

    noise = tasks.least_noise() if tasks.has_closed_form and not tasks.simulator else 1
    if noise >= FLOAT32_NOISE:
        return drawn(sharding.local())
    if noise < FLOAT64_NOISE:
        warn(
            f"the noise is {noise:.0e} of the labels' sd, so the exact PPD that scores "
            f"the model is not to be trusted; use at least {FLOAT64_NOISE:.0e}"
        )
    with sharding.float64_on_host():
        batch = jax.device_get(drawn(sharding.host()))
    return sharding.cast(batch, jnp.result_type(float))


@jax.jit
def predict_batch(model: Model, batch: Task) -> Unbinned:
    """The answers before any binning that can be left until later."""

    def one(model: Model, task: Task) -> Unbinned:
        binned, continuous = predict(model, task.context, task.queries)
        return binned.log_probabilities if continuous is None else continuous

    # An oracle's truth has bin edges, which have no axis of tasks.
    tasks = dataclasses.replace(batch, truth=None)
    return sharding.map_rows(one, model, tasks, sharding.local())


@jax.jit
def _binned(answers: Unbinned, edges: Array) -> tuple[bins.Binned, Array]:
    if not isinstance(answers, Normal | Mixture):
        binned = bins.Binned(edges, answers)  # A far bin may well hold nothing.
        total = binned.probabilities.sum(-1)
        return binned, jnp.isfinite(total) & (total > 0)
    binned = bin_head(answers, edges)
    return binned, jnp.isfinite(binned.probabilities.sum(-1)) & (answers.variance > 0)


def score(model: Model, batch: Task) -> pd.DataFrame:
    """`summarize` for the model's answers on its own bins."""
    is_discrete = model.architecture.tasks.likelihood_record.labels.is_discrete
    return summarize(predict_batch(model, batch), model.edges, batch, is_discrete)


def with_oracle(
    model: Model,
    batch: Task,
    draws: int,
    seed: int = 0,
    tasks: priors.TaskDistribution | None = None,
) -> Task:
    """The same tasks, with the truth from MCMC in four chains of `draws` each."""
    tasks = tasks or model.architecture.tasks
    require(draws >= 100, f"oracle is {draws}; use at least 100 draws, such as 2000")
    require(
        tasks.has_one_gp(),
        "the oracle needs a GP prior with fixed hyperparameters; leave the oracle out",
    )
    oracle.require_installed()
    found = []
    gp, edges, precise = sharding.cast((tasks.typical_gp(), model.edges, batch), float)
    with sharding.float64_on_host():
        for i in range(len(batch.targets)):
            task = jax.tree.map(lambda a, i=i: a[i], precise)
            key = jax.random.fold_in(priors.stream(seed, priors.ORACLE), i)
            inputs = gp, task.context, task.queries, edges, key
            found.append(
                oracle.posterior(tasks.likelihood_record, *inputs, draws=draws)
            )
        truth = jax.tree.map(lambda *a: np.array(a, np.float32), *found)
    binned = dataclasses.replace(truth.binned, edges=model.edges)
    return dataclasses.replace(batch, truth=truth._replace(binned=binned))


def summarize(
    answers: Unbinned, edges: Array, batch: Task, is_discrete: bool = False
) -> pd.DataFrame:
    """The columns `metric`, `value` and `stderr`.

    `invalid` is the share of answers that diverged or have a variance ≤ 0. They
    count as TV 1, and are left out of the other metrics. `log_x` is the log of
    the mean of x.
    """
    binned, valid = _binned(answers, edges)
    is_sampled = isinstance(batch.truth, oracle.Oracle)
    truth = batch.truth.binned if is_sampled else batch.truth
    values = metrics.compare(binned, truth, batch.targets, is_discrete)
    if is_sampled:
        values["oracle_tv"] = batch.truth.error
    # A truth with no mass inside the bins has no binned form to be compared with.
    comparable = np.isfinite(values.get("true_width_90", 0))
    rows = []
    for name, value in (values | {"invalid": ~valid}).items():
        if name != "invalid":
            value = np.where(valid, value, _WORST.get(name, np.nan))
        per_context = pd.DataFrame(np.where(comparable, value, np.nan)).mean(axis=1)
        mean, stderr = per_context.mean(), per_context.sem()
        rows.append((name, mean, stderr))
        if name in _LOGGED:
            rows.append((f"log_{name}", np.log(mean), stderr / mean))
    return pd.DataFrame(rows, columns=["metric", "value", "stderr"])


def shifted(model: Model, **changes: Any) -> priors.TaskDistribution:
    """The model's own tasks, changed. A new prior brings its own hyperparameters."""
    tasks = model.architecture.tasks
    if changes.get("prior") is not None:
        changes = (
            dict.fromkeys(("kernel", "lengthscale", "amplitude", "noise")) | changes
        )
        if simulators.draws_tasks(
            naming.resolve(changes["prior"], priors.PRIORS, "prior"), tasks.d
        ):
            changes = (
                vars(priors.TaskDistribution(likelihood=tasks.likelihood)) | changes
            )
    if "likelihood" in changes:
        changes = {"df": None} | changes
    return dataclasses.replace(tasks, **changes)


def _sizes(n: Any) -> list[int]:
    sizes = np.ravel(list(n) if np.iterable(n) else n)
    require(
        sizes.size
        and sizes.dtype.kind in "iuf"
        and np.all((sizes >= 1) & (sizes % 1 == 0)),
        "n must list positive context sizes, such as 64,128",
    )
    return [int(size) for size in sizes]


def _warn_of_outside(model: Model, batch: Task) -> None:
    low, high = np.asarray(model.edges)[[0, -1]]
    targets = np.asarray(batch.targets)
    count = np.sum((targets < low) | (targets > high))
    if count > max(0.02 * targets.size, 4):
        warn(
            f"{count / targets.size:.0%} of this prior's labels lie outside the "
            f"model's bins ({low:.3g} to {high:.3g}), where the log score counts them "
            "in the end bins and a truth is cut off; go by crps and prediction_mse"
        )


def evaluate(
    model: Model,
    n: int | Sequence[int],
    contexts: int = 128,
    queries: int = 32,
    seed: int = 0,
    inputs: str | None = None,
    oracle: int | None = None,
    prior: Any = None,
    baseline: bool = False,
) -> pd.DataFrame:
    """The model's metrics on fresh tasks, at each context size.

    Args:
      model: from `train`, `untrained` or `load_model`.
      n: a context size, or several.
      contexts, queries: tasks at each size, and queries in each.
      seed: of the tasks. None of them is a task that training sees.
      inputs: another law of the inputs, for covariate shift.
      oracle: take the truth from MCMC, with this many draws in each of four chains.
        Without it, a prior with no closed form gets only the metrics that need none.
      prior: another prior than the model's own: what `configure` takes for one, or a
        whole `TaskDistribution`.
      baseline: also score a GP that `fit_gp` fits to each task, on the model's bins.

    Returns:
      The columns `n`, `metric`, `value`, `stderr`, and the `depth` and `layers`. With
      the baseline, also `baseline` and `baseline_stderr`.
    """
    require(
        isinstance(model, Model),
        f"evaluate takes a Model, not a {type(model).__name__}; give one from train, "
        "untrained or load_model. A compiled Llama has its scores in `error`",
    )
    own = tasks = model.architecture.tasks
    if prior is not None:
        is_whole = isinstance(prior, priors.TaskDistribution)
        tasks = prior if is_whole else shifted(model, prior=prior)
    require(
        tasks.d == own.d,
        f"the model takes {own.d} features, and this prior has {tasks.d}; match them",
    )
    labels = [each.likelihood_record.labels for each in (own, tasks)]
    require(
        labels[0] == labels[1],
        f"the model's labels are {labels[0].words}, and this prior's are "
        f"{labels[1].words}; use a likelihood of the same kind",
    )
    tasks, tables = dataclasses.replace(tasks, inputs=inputs or tasks.inputs), {}
    for size in _sizes(n):
        pad = model.architecture.module is None  # One of a single size needs no mask.
        batch = draw(tasks, size, contexts, queries, seed, pad=pad)
        if oracle is not None:
            batch = with_oracle(model, batch, oracle, seed, tasks)
        if prior is not None:
            _warn_of_outside(model, batch)
        tables[size] = score(model, batch)
        if baseline:
            answers = fitted_gp.answers(tasks, model.edges, batch)
            its = summarize(answers, model.edges, batch, labels[1].is_discrete)
            tables[size][["baseline", "baseline_stderr"]] = its[["value", "stderr"]]
    table = pd.concat(tables, names=["n"]).reset_index(0).reset_index(drop=True)
    depth, layers = model.layer_counts()
    return table.assign(depth=depth, layers=layers)
