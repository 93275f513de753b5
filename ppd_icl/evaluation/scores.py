"""A model's metrics on fresh tasks, with standard errors over contexts."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ppd_icl import bins
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.errors import require
from ppd_icl.evaluation import metrics
from ppd_icl.gp import exact, oracle, priors
from ppd_icl.models.model import Model, predict
from ppd_icl.tasks import Task
from ppd_icl.transformer import head

# A distribution that is yet to be cut into bins, or a PFN's log probabilities.
Unbinned = Normal | Mixture | Array

MAX_N = 16_384

# A TV is at most 1, which is what an answer that is no distribution scores.
_WORST = {"binned_tv": 1.0, "continuous_tv": 1.0}
_LOGGED = (*_WORST, "prediction_mse", "first_moment_mse", "second_moment_mse")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _draw(
    tasks: priors.TaskDistribution, size: int, queries: int, keys: Array, n: Array
) -> Task:
    def one(key: Array, n: Array) -> Task:
        task = tasks.sample(key, size, queries, n)
        if (settings := tasks.settings()) is None:
            return task
        truth = exact.mixture_posterior(settings, task.context, task.queries)
        return dataclasses.replace(task, truth=truth)  # type: ignore[arg-type]

    return jax.lax.map(lambda pair: one(*pair), (keys, n))


def draw(
    tasks: priors.TaskDistribution,
    n: int | tuple[int, int],
    contexts: int = 128,
    queries: int = 32,
    seed: int = 0,
    purpose: int = priors.EVALUATION,
) -> Task:
    """A batch of tasks that no training run sees, whatever its seed.

    Args:
      n: the context size, or the ends of a range to spread the contexts over.
    """
    low, high = n if isinstance(n, tuple) else (n, n)
    require(low >= 1 and queries >= 1, "n and the number of queries must be positive")
    require(contexts >= 2, "a standard error needs at least 2 contexts; use more")
    require(0 <= seed < 2**31, f"seed is {seed}; use 0 to 2147483647")
    require(high <= MAX_N, f"n is {high}; evaluate at most {MAX_N:,} rows")
    keys = jax.random.split(
        jax.random.fold_in(priors.stream(seed, purpose), high), contexts
    )
    sizes = np.linspace(low, high, contexts).round().astype(np.int32)
    return _draw(tasks, -(-high // 64) * 64, queries, keys, sizes)


@jax.jit
def predict_batch(model: Model, batch: Task) -> Unbinned:
    """The answers before any binning that can be left until later."""

    def one(task: Task) -> Unbinned:
        binned, continuous = predict(model, task.context, task.queries)
        return binned.log_probabilities if continuous is None else continuous

    return jax.lax.map(one, batch)


@jax.jit
def _binned(answers: Unbinned, edges: Array) -> tuple[bins.Binned, Array]:
    if not isinstance(answers, Normal | Mixture):
        return bins.Binned(edges, answers), jnp.isfinite(answers.sum(-1))
    binned = head.bin_head(answers, edges)
    return binned, jnp.isfinite(binned.probabilities.sum(-1)) & (answers.variance > 0)


def score(model: Model, batch: Task) -> pd.DataFrame:
    """`summarize` for the model's answers on its own bins."""
    is_discrete = model.architecture.tasks.likelihood_record.labels.is_discrete
    return summarize(predict_batch(model, batch), model.edges, batch, is_discrete)


def with_oracle(model: Model, batch: Task, draws: int, seed: int = 0) -> Task:
    """The same tasks, with the truth from MCMC in four chains of `draws` each."""
    tasks = model.architecture.tasks
    require(draws >= 100, f"oracle is {draws}; use at least 100 draws, such as 2000")
    require(
        tasks.has_one_gp(),
        "the oracle needs a prior with fixed hyperparameters; leave the oracle out",
    )
    oracle.require_installed()
    found = []
    with jax.enable_x64(True):
        gp, edges, precise = jax.tree.map(
            lambda a: np.asarray(a, None if a.dtype == bool else float),
            (model.gp, model.edges, batch),
        )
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


def evaluate(
    model: Model,
    n: Sequence[int],
    contexts: int = 128,
    queries: int = 32,
    seed: int = 0,
    inputs: str | None = None,
    oracle: int | None = None,
) -> pd.DataFrame:
    """`score` at each context size, on the model's own prior, with its layer counts.

    Args:
      inputs: another law of the inputs, for covariate shift.
      oracle: take the truth from MCMC, with this many draws in each of four chains.
        Without it, a prior with no closed form gets only the metrics that need none.
    """
    tasks = model.architecture.tasks
    tasks = dataclasses.replace(tasks, inputs=inputs or tasks.inputs)
    require(n and min(n) >= 1, "n must list positive context sizes, such as 64,128")
    tables = {}
    for size in n:
        batch = draw(tasks, size, contexts, queries, seed)
        if oracle is not None:
            batch = with_oracle(model, batch, oracle, seed)
        tables[size] = score(model, batch)
    table = pd.concat(tables, names=["n"]).reset_index(0).reset_index(drop=True)
    depth, layers = model.layer_counts()
    return table.assign(depth=depth, layers=layers)
