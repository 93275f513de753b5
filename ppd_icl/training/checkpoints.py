"""Orbax checkpoints: WORKDIR/checkpoints/STEP/{state, metadata}.

`metadata` is JSON: the format version and the run's settings. `state` is a flat
mapping from names to arrays, so it does not depend on the number of devices.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from ppd_icl.errors import InputError, require
from ppd_icl.files import PathLike, check_version, damage_reported

FORMAT_VERSION = 2


class Checkpoint(NamedTuple):
    step: int
    settings: dict[str, Any]
    state: dict[str, Any]


def folder(workdir: PathLike) -> Path:
    return Path(workdir).resolve() / "checkpoints"


def latest_step(workdir: PathLike) -> int | None:
    """The last complete save. Orbax's own search accepts an empty directory."""
    found = (
        path.parents[1].name for path in folder(workdir).glob("*/metadata/metadata")
    )
    return max((int(name) for name in found if name.isdecimal()), default=None)


@contextlib.contextmanager
def writer(workdir: PathLike) -> Iterator[ocp.CheckpointManager]:
    """Keeps the last two saves, and clears away any that a kill interrupted."""
    if jax.process_index() == 0:
        for path in folder(workdir).glob("*"):
            if path.name.isdecimal() and path.is_dir() and not any(path.iterdir()):
                path.rmdir()
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(2),
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
    )
    with ocp.CheckpointManager(folder(workdir), options=options) as manager:
        yield manager


def save(manager: ocp.CheckpointManager, checkpoint: Checkpoint) -> None:
    """Orbax writes under another name and renames, so a save is whole or absent."""
    flat = traverse_util.flatten_dict(checkpoint.state, sep="|")
    arrays = {name: np.asarray(leaf) for name, leaf in flat.items() if np.size(leaf)}
    metadata = {"format_version": FORMAT_VERSION, "settings": checkpoint.settings}
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(arrays), metadata=ocp.args.JsonSave(metadata)
    )
    require(
        manager.save(checkpoint.step, args=items),
        f"{manager.directory} already has step {checkpoint.step} or a later one; "
        "use another workdir",
    )


def load(workdir: PathLike) -> Checkpoint:
    """The latest checkpoint, as NumPy arrays. Creates nothing."""
    step = latest_step(workdir)
    if step is None:
        raise InputError(f"no checkpoint in {workdir}; give the workdir of a run")
    path = folder(workdir) / str(step)
    with damage_reported(path, "move it away to fall back on the checkpoint before"):
        metadata = json.loads((path / "metadata" / "metadata").read_text())
        check_version(metadata, FORMAT_VERSION, path)
        with ocp.StandardCheckpointer() as reader:
            state = traverse_util.unflatten_dict(
                reader.restore(path / "state"), sep="|"
            )
        return Checkpoint(step, metadata["settings"], state)
