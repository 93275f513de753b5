"""The training loop: the same code on one CPU, several devices or several hosts."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import tqdm
from jax.sharding import Mesh

from ppd_icl import files, sharding
from ppd_icl.errors import DivergenceError, require
from ppd_icl.models import model as models
from ppd_icl.models.model import Model
from ppd_icl.training import config as configs
from ppd_icl.training import step as steps
from ppd_icl.training.step import TrainState

# Reading a loss makes the host wait for the devices, so it is not done every step.
_STEPS_PER_READ = 10

_NO_REPORTS = np.zeros((0, 2), np.float32)

Saver = Callable[[TrainState, np.ndarray], None]


def _history(config: configs.Config, reports: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(reports, columns=["loss", "gradient_norm"])
    table["learning_rate"] = steps.learning_rates(config)[: len(table)]
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="step"))


def _start(config: configs.Config) -> tuple[TrainState, np.ndarray]:
    model = untrained(config)
    return TrainState(model, steps.adam_state(model.params)), _NO_REPORTS


def _resume(config: configs.Config, workdir: Path) -> tuple[TrainState, np.ndarray]:
    """The last checkpoint's state and reports, or a fresh start."""
    from ppd_icl.training import checkpoints  # Orbax is slow to import.

    if checkpoints.latest_step(workdir) is None:
        return _start(config)
    _, settings, stored = checkpoints.load(workdir)
    # Version 1 had normal noise only, and did not say so.
    settings = {"likelihood": "normal", "df": None, "detection_limit": None} | settings
    changed = [
        f"{name} was {settings[name]} and is now {value}"
        for name, value in configs.flatten(config).items()
        if settings.get(name, value) != value
    ]
    require(
        not changed,
        f"{workdir} holds another run ({'; '.join(changed)}); "
        "restore those settings or use a new workdir",
    )
    model = Model(config.architecture, stored.get("params", {}), stored["constants"])
    adam = steps.adam_state(model.params)._replace(**stored["adam"])
    return TrainState(model, adam), stored.get("reports", _NO_REPORTS)


@contextlib.contextmanager
def _saver(config: configs.Config, workdir: Path | None) -> Iterator[Saver]:
    if workdir is None:
        yield lambda state, reports: None
        return
    from ppd_icl.training import checkpoints

    def save(state: TrainState, reports: np.ndarray) -> None:
        content: dict[str, Any] = {
            "params": state.model.params,
            "constants": state.model.constants,
            "adam": state.adam._asdict(),
            "reports": reports,
        }
        if len(reports) not in manager.all_steps():
            settings = configs.flatten(config)
            checkpoint = checkpoints.Checkpoint(len(reports), settings, content)
            checkpoints.save(manager, checkpoint)
        if jax.process_index() == 0:
            history = _history(config, reports)
            files.write_text(workdir / "metrics.csv", history.to_csv())

    with checkpoints.writer(workdir) as manager:
        yield save


def untrained(config: configs.Config) -> Model:
    """The model that training starts from; for `fixed`, the theory's own."""
    return models.init(config.architecture, (config.n_min, config.n_max), config.seed)


@dataclasses.dataclass(frozen=True)
class Run:
    """A trained model, and each step's `loss`, `gradient_norm` and `learning_rate`."""

    model: Model
    history: pd.DataFrame


def train(
    config: configs.Config,
    workdir: files.PathLike | None = None,
    *,
    mesh: Mesh | None = None,
    checkpoint_every: int = 200,
    progress: bool = False,
) -> Run:
    """Trains a model, or goes on from the last checkpoint in `workdir`.

    Args:
      workdir: gets the checkpoints and `metrics.csv`. None writes nothing.
      mesh: the devices to split each batch over; all of them by default.

    Raises:
      DivergenceError: a loss or a gradient is not finite. Nothing from that step
        or after it is saved.
    """
    mesh, folder = mesh or sharding.mesh(), Path(workdir) if workdir else None
    require(
        config.batch % mesh.size == 0,
        f"{mesh.size} devices do not divide a batch of {config.batch}; "
        f"use a multiple of {mesh.size}",
    )
    require(checkpoint_every >= 1, "checkpoint_every must be at least 1")
    require(
        folder is None or folder.is_dir() or not folder.exists(),
        f"the workdir {folder} is a file; give a folder",
    )
    state, reports = _resume(config, folder) if folder else _start(config)
    state = sharding.replicate(state, mesh)

    silent = not progress or jax.process_index() > 0
    bar = tqdm.tqdm(
        total=config.steps, initial=len(reports), unit="step", disable=silent
    )
    with bar, _saver(config, folder) as save:
        save(state, reports)
        while (done := len(reports)) < config.steps:
            due = min(config.steps, (done // checkpoint_every + 1) * checkpoint_every)
            pending = []
            for step in range(done, min(due, done + _STEPS_PER_READ)):
                state, report = steps.advance(state, config, step, mesh)
                pending.append(report)
            reports = np.vstack([reports, *map(np.asarray, pending)])
            _require_finite(reports, done, folder)
            bar.set_postfix(loss=f"{reports[-50:, 0].mean():.4g}", refresh=False)
            bar.update(len(pending))
            if len(reports) == due:
                save(state, reports)
    return Run(jax.device_get(state.model), _history(config, reports))


def _require_finite(reports: np.ndarray, first: int, workdir: Path | None) -> None:
    bad = np.flatnonzero(~np.isfinite(reports[first:]).all(1))
    if bad.size:
        kept = f", and the last good checkpoint is kept in {workdir}" if workdir else ""
        raise DivergenceError(
            f"the loss or its gradient is not finite at step {first + bad[0] + 1}"
            f"{kept}; lower the learning rate or the step, or normalise"
        )
