"""A run's folder: what is saved in it, and the checks before a run goes on from it."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppd_icl.errors import require, warn
from ppd_icl.support import files, naming
from ppd_icl.training import checkpoints, fingerprints, model_file
from ppd_icl.training import config as configs
from ppd_icl.training import step as steps
from ppd_icl.training.history import Rows, table, write_events
from ppd_icl.training.step import TrainState

# What version 1 had no setting for.
_UNSAID = dict.fromkeys(("df", "detection_limit", "module", "optimizer"))
_UNSAID |= {"likelihood": "normal", "attention": "diagonal"}


def _migrated(checkpoint: checkpoints.Checkpoint, config: configs.Config) -> Any:
    """Version 1 knew only Adam, and worked its learning rates out from its steps."""
    step, metadata, state = checkpoint
    first = dataclasses.replace(config, steps=metadata["settings"]["steps"])
    reports = state.get("reports", np.zeros((0, 2)))
    adam = (state["adam"].get(name, ()) for name in ("count", "mu", "nu"))
    state = state | {
        "optimizer": {str(i): leaf for i, leaf in enumerate(adam)},
        "history": np.column_stack([reports, steps.learning_rates(first)[:step]]),
    }
    columns = {"columns": ["loss", "gradient_norm", "learning_rate"]}
    return checkpoints.Checkpoint(step, metadata | columns, state)


def _filled(template: Any, leaves: list[Any]) -> Any:
    """The template's structure, which a flat checkpoint loses, around stored arrays."""
    old, structure = jax.tree.flatten(template)
    pairs = zip(leaves, old, strict=True)
    new = (np.reshape(np.asarray(a, jnp.result_type(b)), np.shape(b)) for a, b in pairs)
    return jax.tree.unflatten(structure, new)


class Workdir:
    """Only the first process writes.

    Args:
      start: the state at step 0.
      has_params: that holds the user's own parameters.
    """

    def __init__(
        self,
        path: files.PathLike,
        config: configs.Config,
        start: TrainState,
        has_params: bool,
        tensorboard: bool,
    ) -> None:
        self.path, self.config, self.start = files.at(path), config, start
        files.check_folder(path, "train", checkpoints.is_run(path))
        self.tensorboard, self.shown = tensorboard, 0
        params = jax.tree.leaves(start.model.params)
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
        self.metadata = {
            # Through JSON, so that it equals what is read back.
            "settings": json.loads(json.dumps(configs.flatten(config))),
            "fingerprints": fingerprints.of(config, start),
            "environment": f"{fingerprints.environment()} {dtype}",
            "start": fingerprints.digest(params) if has_params else None,
        }

    def _changes(self, old: dict[str, Any]) -> Iterator[str]:
        new: dict[str, Any] = self.metadata
        settings = _UNSAID | old["settings"]
        for name, now in new["settings"].items():
            was = settings.get(name, now)
            if was != now and not (name == "steps" and now > was):
                yield f"{name} was {was} and is now {now}"
        if new["start"] not in (None, old.get("start")):
            yield "it started from other params"
        if old.get("environment") == new["environment"]:
            prints = new["fingerprints"].items()
            changed = [k for k, v in prints if old["fingerprints"].get(k, v) != v]
            yield from (
                f"the {name} now computes something else" for name in changed[:1]
            )

    def resume(self) -> tuple[TrainState, Rows]:
        """The last checkpoint's state and history, or the start."""
        self.saved = checkpoints.latest_step(self.path)
        if self.saved is None:
            return self.start, []
        checkpoint = checkpoints.load(self.path)
        old = checkpoint.metadata
        changes = list(self._changes(old))
        require(
            not changes,
            f"{self.path} holds another run ({'; '.join(changes)}); "
            "restore those settings or use a new workdir",
        )
        own = self.metadata["fingerprints"]
        if own and old.get("environment") != self.metadata["environment"]:
            warn(
                f"{self.path} was written under other versions, so your "
                f"{' and '.join(own)} could not be checked against it; make sure that "
                "nothing has changed"
            )
        self.metadata["start"] = old.get("start")
        self.shown = self.saved if (self.path / "tensorboard").exists() else 0
        with files.damage_reported(self.path, "use a new workdir"):
            if old["format_version"] == 1:
                checkpoint = _migrated(checkpoint, self.config)
            _, old, stored = checkpoint
            model, inner = self.start
            count = len(jax.tree.leaves(inner))
            leaves = [stored.get("optimizer", {}).get(str(i), ()) for i in range(count)]
            params = _filled(model.params, jax.tree.leaves(stored.get("params", {})))
            model = dataclasses.replace(
                model, params=params, constants=stored["constants"]
            )
            rows = [
                dict(zip(old["columns"], r, strict=True))
                for r in stored.get("history", ())
            ]
            return TrainState(model, _filled(inner, leaves)), rows

    def save(self, state: TrainState, rows: Rows) -> None:
        if jax.process_index() > 0:
            return
        if self.saved is None:
            files.claim_folder(self.path, "train")
        history, (model, inner) = table(rows), jax.device_get(state)
        if self.tensorboard and len(rows) > self.shown:
            write_events(rows, self.shown, self.path / "tensorboard")
            self.shown = len(rows)
        if len(rows) != self.saved:
            metadata = self.metadata | {"columns": list(history)}
            if any(map(naming.is_foreign, naming.names_in(metadata["settings"]))):
                metadata["weights"] = model_file.written(model)
            content = {
                "params": model.params,
                "constants": model.constants,
                "optimizer": {str(i): a for i, a in enumerate(jax.tree.leaves(inner))},
                "history": history.to_numpy(),
            }
            checkpoints.save(
                self.path, checkpoints.Checkpoint(len(rows), metadata, content)
            )
            self.saved = len(rows)
        files.write_text(self.path / "metrics.csv", history.to_csv())
