"""Trains and evaluates many models: in parallel, once each, and resumably.

Results are cached under a hash of all that decides them, the code included. So
figures share their models, a second run goes on where the first stopped, and a
changed setting or program is never answered from the cache.
"""

import dataclasses
import functools
import hashlib
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import threadpoolctl
import tqdm

from ppd_icl import bins
from ppd_icl.evaluation import scores
from ppd_icl.gp import priors
from ppd_icl.models import model as models
from ppd_icl.support import files, naming
from ppd_icl.tasks import Task
from ppd_icl.training import config as configs
from ppd_icl.training import fingerprints, loop, model_file, step

MAX_WORKERS = 8
KEPT_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One model, and where to measure it.

    Attributes:
      name: of the model's weights.
      label: of its curve.
      n: context sizes; a pair is a range, pooled into one point.
      bins: the numbers of bins to cut the same answers into.
    """

    name: str
    label: str
    config: configs.Config
    n: tuple[int | tuple[int, int], ...] = ()
    contexts: int = 64
    queries: int = 64
    inputs: str = "normal"
    bins: tuple[int, ...] = (256,)


def cache_path(output: Path, name: str, content: object) -> Path:
    content = content, fingerprints.environment()
    digest = hashlib.sha256(repr(content).encode()).hexdigest()[:10]
    (output / "cache").mkdir(parents=True, exist_ok=True)
    return output / "cache" / f"{name}-{digest}"


def trained(name: str, config: configs.Config, output: Path) -> models.Model:
    """The model of this config; it is trained only if it has not been before."""
    if config.architecture.is_fixed:
        return loop.untrained(config)
    workdir = cache_path(output, name, configs.flatten(config))
    if not (workdir / "model.json").exists():
        run = loop.train(config, workdir, checkpoint_every=500)
        model_file.save_model(run.model, workdir / "model.json")
    own = list(naming.names_in(configs.flatten(config)))
    return model_file.load_model(workdir / "model.json", allow=own)


def cached(path: Path, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """A table that is computed once."""
    path = files.at(f"{path}.csv")
    if not path.exists():
        files.write_text(path, compute().to_csv(index=False))
    return pd.read_csv(path)


_draw_once = functools.lru_cache(maxsize=128)(scores.draw)


def _draw(tasks: priors.TaskDistribution, n: Any, contexts: int, queries: int) -> Task:
    """Models share their tasks, but only small batches are worth their memory."""
    is_small = 4 * contexts * (np.max(n) + queries) * (tasks.d + 1) <= KEPT_BYTES
    return (_draw_once if is_small else scores.draw)(tasks, n, contexts, queries)


def _scores_path(sweep: Sweep, output: Path) -> Path:
    content = dataclasses.replace(sweep, label="")
    return files.at(f"{cache_path(output, sweep.name, content)}.csv")


def _measure(sweep: Sweep, output: Path) -> None:
    model = trained(sweep.name, sweep.config, output)
    tasks = dataclasses.replace(model.architecture.tasks, inputs=sweep.inputs)
    tables = [pd.DataFrame(columns=["metric", "value", "stderr", "bins", "n"])]
    for n in sweep.n:
        batch = _draw(tasks, n, sweep.contexts, sweep.queries)
        answers = scores.predict_batch(model, batch)
        for count in sweep.bins:
            edges = bins.equal_edges(model.edges[0], model.edges[-1], count)
            table = scores.summarize(answers, edges, batch)
            tables.append(table.assign(bins=count, n=n if isinstance(n, int) else None))
    table = pd.concat(tables[1:] or tables)
    files.write_text(_scores_path(sweep, output), table.to_csv(index=False))


def _measure_group(sweeps: list[Sweep], output: Path) -> int:
    for sweep in sweeps:
        _measure(sweep, output)
    # Thousands of live executables would exhaust the process's memory maps.
    for compiled in (step.loss_and_gradient, scores.predict_batch, models.predict):
        compiled.clear_cache()  # type: ignore[attr-defined]
    return len(sweeps)


def _pin(cores: Any) -> None:
    os.sched_setaffinity(0, {cores.get()})
    # BLAS was loaded with a thread for every core, and idle ones spin.
    threadpoolctl.threadpool_limits(1)


def _in_parallel(groups: list[list[Sweep]], output: Path) -> Iterator[int]:
    """One process to a core: compiling, and small matrices, use threads poorly."""
    work = functools.partial(_measure_group, output=output)
    can_pin = hasattr(os, "sched_getaffinity") and jax.default_backend() == "cpu"
    cores = sorted(os.sched_getaffinity(0)) if can_pin else []
    cores = cores[: min(len(groups), MAX_WORKERS)]
    if len(cores) < 2:
        yield from map(work, groups)
        return
    context = multiprocessing.get_context("spawn")
    free = context.Queue()
    for core in cores:
        free.put(core)
    with context.Pool(len(cores), _pin, (free,)) as pool:
        yield from pool.imap_unordered(work, groups)
        pool.close()  # Workers that exit by themselves release their semaphores.
        pool.join()


def run(sweeps: Iterable[Sweep], output: Path, progress: bool = False) -> None:
    """Fills the cache for these sweeps, the deepest models first."""

    def shared_code(sweep: Sweep) -> tuple[int, str]:
        return -sweep.config.architecture.depth, repr(sweep.config.architecture)

    paths = {_scores_path(sweep, output): sweep for sweep in sweeps}
    todo = sorted(
        (s for path, s in paths.items() if not path.exists()), key=shared_code
    )
    groups = [list(group) for _, group in itertools.groupby(todo, shared_code)]
    done = len(paths) - len(todo)
    with tqdm.tqdm(
        total=len(paths), initial=done, unit="curve", disable=not progress
    ) as bar:
        for count in _in_parallel(groups, output):
            bar.update(count)


def results(sweeps: Sequence[Sweep], output: Path) -> pd.DataFrame:
    """The scores of finished sweeps, in the columns of the published values."""

    def table(sweep: Sweep) -> pd.DataFrame:
        architecture = sweep.config.architecture
        tasks, gp = architecture.tasks, architecture.tasks.typical_gp()
        is_mixture, fixed = tasks.prior_function in priors.GRIDS, architecture.is_fixed
        return pd.read_csv(_scores_path(sweep, output)).assign(
            prior="rbf mixture" if is_mixture else tasks.prior,
            d=tasks.d,
            eval_inputs=sweep.inputs,
            lengthscale=round(float(gp.lengthscale[0]), 6)
            if tasks.prior_function is priors.rbf
            else None,
            noise_sd=None if is_mixture else round(float(gp.noise), 6),
            model=sweep.label,
            n_min=None if fixed else sweep.config.n_min,
            n_max=None if fixed else sweep.config.n_max,
            depth=architecture.depth,
            run=sweep.name,
        )

    return pd.concat(map(table, sweeps), ignore_index=True)
