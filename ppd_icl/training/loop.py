"""The training loop: the same code on one CPU, several devices or several hosts."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
import tqdm
from jax.sharding import Mesh

from ppd_icl.errors import DivergenceError, InputError, require
from ppd_icl.models import model as models
from ppd_icl.models import network
from ppd_icl.models.model import Model
from ppd_icl.support import files, limits, sharding
from ppd_icl.support.arrays import named
from ppd_icl.training import config as configs
from ppd_icl.training import history, preemption
from ppd_icl.training import step as steps

# Reading a loss makes the host wait for the devices, so it is not done every step.
_STEPS_PER_READ = 10

Callback = Callable[[int, Model, float], Mapping[str, float] | None]

logger = logging.getLogger("ppd_icl")


def untrained(config: configs.Config) -> Model:
    """The model that training starts from; for `fixed`, the theory's own.

    Args:
      config: from `configure`.
    """
    return models.init(config.architecture, (config.n_min, config.n_max), config.seed)


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained model, and each step's `loss`, `gradient_norm` and `learning_rate`.

    The history also has what a callback returned. An optimizer of your own keeps its
    learning rate to itself.
    """

    model: Model
    history: pd.DataFrame


def _with_params(model: Model, params: Any) -> Model:
    own, given = named(model.params), named(params)
    for name in sorted(own.keys() | given.keys()):
        shapes = [np.shape(d[name]) if name in d else "nothing" for d in (given, own)]
        require(
            shapes[0] == shapes[1],
            f"params has {shapes[0]} at {name}, and the model {shapes[1]}; give a tree "
            "like `untrained(config).params`",
        )
    leaves = (np.asarray(given[name], leaf.dtype) for name, leaf in own.items())
    params = jax.tree.unflatten(jax.tree.structure(model.params), leaves)
    return dataclasses.replace(model, params=params)


def _start(config: configs.Config, params: Any, mesh: Mesh) -> steps.TrainState:
    architecture = config.architecture
    if architecture.module is None or not architecture.tasks.simulator:
        limits.check_training(config.n_max, config.batch, mesh)
    if params is not None and hasattr(architecture.module, "check_trainable"):
        architecture.module.check_trainable()  # type: ignore[union-attr]
    model = untrained(config)
    if architecture.module is not None and config.n_min < config.n_max:
        network.require_masked(model, config.n_max)
    return steps.start(config, model if params is None else _with_params(model, params))


def _row(
    config: configs.Config, report: Any, step: int, workdir: Any
) -> dict[str, Any]:
    loss, norm = np.asarray(report)
    if not np.isfinite([loss, norm]).all():
        kept = f", and the last good checkpoint is kept in {workdir}" if workdir else ""
        raise DivergenceError(
            f"the loss or its gradient is not finite at step {step + 1}{kept}; lower "
            "the learning rate or the step, or normalise"
        )
    rate = (
        {}
        if config.optimizer
        else {"learning_rate": steps.learning_rates(config)[step]}
    )
    return {"loss": loss, "gradient_norm": norm} | rate


def _call(callback: Callback, model: Model, rows: history.Rows) -> bool:
    """Adds its metrics to the last row. Returns whether it ends the run."""
    try:
        found = callback(len(rows), jax.device_get(model), float(rows[-1]["loss"]))
    except StopIteration:
        return True
    try:
        rows[-1] |= {str(name): float(value) for name, value in (found or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            "the callback's result cannot be recorded; return None, or numbers by name"
        ) from None
    return False


def train(
    config: configs.Config,
    workdir: files.PathLike | None = None,
    *,
    mesh: Mesh | None = None,
    checkpoint_every: int = 200,
    progress: bool = False,
    params: Any = None,
    callback: Callback | None = None,
    tensorboard: bool = False,
) -> Run:
    """Trains a model, or goes on from the last checkpoint in `workdir`.

    A config with more `steps` extends the run. With a workdir, SIGTERM saves a
    checkpoint and raises `SystemExit`.

    Args:
      config: from `configure`, which takes your own module, prior, loss and optimizer.
      workdir: gets the checkpoints and `metrics.csv`. It must be new, empty or a
        run's own, and may be `gs://…`. None writes nothing.
      mesh: the devices to split each batch over; all of them by default.
      checkpoint_every: steps between checkpoints.
      progress: show a bar.
      params: to start from, in place of `untrained(config).params`.
      callback: `(step, model, loss)`, after each step, which counts from 1. It may
        return numbers by name for the history, or raise `StopIteration` to end the run.
      tensorboard: also write the history to WORKDIR/tensorboard.

    Returns:
      A run, with the trained `model` and a `history` that has a row for each step.

    Raises:
      DivergenceError: a loss or a gradient is not finite. Nothing from that step
        or after it is saved.
    """
    mesh, path = mesh or sharding.mesh(), files.at(workdir) if workdir else None
    require(checkpoint_every >= 1, "checkpoint_every must be at least 1")
    if tensorboard:
        require(path, "TensorBoard reads from a folder; give a workdir")
        history.require_tensorboard()
    state, folder = _start(config, params, mesh), None
    rows: history.Rows = []
    if path:
        from ppd_icl.training.workdir import Workdir  # Orbax is slow to import.

        folder = Workdir(path, config, state, params is not None, tensorboard)
        state, rows = folder.resume()
    state, pending = sharding.replicate(state, mesh), []

    silent = not progress or jax.process_index() > 0
    bar = tqdm.tqdm(total=config.steps, initial=len(rows), unit="step", disable=silent)
    watch = (
        preemption.watched() if folder else contextlib.nullcontext(lambda step: False)
    )
    with watch as is_asked_to_leave, bar:
        if folder:
            folder.save(state, rows)
        for step in range(len(rows), config.steps):
            state, report = sharding.alone(steps.advance, state, config, step, mesh)
            pending.append(report)
            is_leaving = is_asked_to_leave(step)
            is_due = (
                is_leaving
                or step + 1 == config.steps
                or (step + 1) % checkpoint_every == 0
            )
            if not (is_due or callback or len(pending) == _STEPS_PER_READ):
                continue
            rows += [_row(config, r, i, path) for i, r in enumerate(pending, len(rows))]
            bar.set_postfix(
                loss=f"{np.mean([r['loss'] for r in rows[-50:]]):.4g}", refresh=False
            )
            bar.update(len(pending))
            pending = []
            is_ended = callback is not None and _call(callback, state.model, rows)
            if folder and (is_due or is_ended):
                folder.save(state, rows)
            if is_leaving:
                bar.close()
                logger.warning(
                    f"stopped by SIGTERM after step {step + 1}, which is saved in "
                    f"{path}; run it again to go on"
                )
                raise SystemExit(preemption.EXIT_STATUS)
            if is_ended:
                break
    return Run(jax.device_get(state.model), history.table(rows))
