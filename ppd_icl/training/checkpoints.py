"""Checkpoints: WORKDIR/checkpoints/STEP/{state, metadata}.

`state` is Orbax's: a flat mapping from names to arrays, so it does not depend on the
number of devices. `metadata` is JSON, and is written last: it marks a save as whole.
Orbax works in a local scratch folder, so a disk and a bucket take the same path.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from ppd_icl.errors import InputError
from ppd_icl.support import files

FORMAT_VERSION = 2


class Checkpoint(NamedTuple):
    step: int
    metadata: dict[str, Any]
    state: dict[str, Any]


def _saves(workdir: files.PathLike) -> dict[int, Any]:
    """Every numbered folder, whole or not."""
    folder = files.at(workdir) / "checkpoints"
    found = folder.iterdir() if folder.is_dir() else ()
    return {int(path.name): path for path in found if path.name.isdecimal()}


def _marker(path: Any) -> Any:
    return path / "metadata" / "metadata"


def latest_step(workdir: files.PathLike) -> int | None:
    """The last whole save."""
    whole = (step for step, path in _saves(workdir).items() if _marker(path).exists())
    return max(whole, default=None)


def is_run(workdir: files.PathLike) -> bool:
    """Whether the last save is one of ours. Orbax's own folders look much the same."""
    step = latest_step(workdir)
    start = b"" if step is None else _marker(_saves(workdir)[step]).read_bytes()
    return b'"format_version"' in start and b'"settings"' in start


def _orbax() -> ocp.Checkpointer:
    """For this process alone: each holds the whole state, and waits for no other."""
    index = jax.process_index()
    alone: Any = {
        "multiprocessing_options": ocp.options.MultiprocessingOptions(
            index, {index}, f"process {index}"
        )
    }
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(**alone), **alone)


def _remove(path: Any) -> None:
    """The marker goes first, so that no half of a save can ever look whole."""
    _marker(path).unlink(missing_ok=True)
    path.rmtree() if files.is_remote(path) else shutil.rmtree(path)


def save(workdir: files.PathLike, checkpoint: Checkpoint) -> None:
    """Keeps this save and the one before, and clears away any that a kill cut short."""
    flat = traverse_util.flatten_dict(checkpoint.state, sep="|")
    arrays = {name: np.asarray(leaf) for name, leaf in flat.items() if np.size(leaf)}
    before = latest_step(workdir)
    for step, path in _saves(workdir).items():
        if step != before:
            _remove(path)
    path = files.at(workdir) / "checkpoints" / str(checkpoint.step)
    with tempfile.TemporaryDirectory() as scratch, _orbax() as writer:
        try:
            writer.save(Path(scratch) / "state", arrays)
        except ValueError as error:  # What TensorStore makes of a full disk.
            raise OSError(f"cannot write a checkpoint in {scratch}") from error
        files.copy_tree(Path(scratch), path)
    _marker(path).parent.mkdir()
    metadata = {"format_version": FORMAT_VERSION} | checkpoint.metadata
    files.write_text(_marker(path), json.dumps(metadata))


def load(workdir: files.PathLike) -> Checkpoint:
    """The latest checkpoint, as NumPy arrays. Creates nothing."""
    step = latest_step(workdir)
    if step is None:
        raise InputError(f"no checkpoint in {workdir}; give the workdir of a run")
    path = _saves(workdir)[step]
    with (
        files.damage_reported(
            path, "move it away to fall back on the checkpoint before"
        ),
        tempfile.TemporaryDirectory() as scratch,
        _orbax() as reader,
    ):
        metadata = json.loads(_marker(path).read_text())
        files.check_version(metadata, FORMAT_VERSION, path)
        assert "settings" in metadata
        files.copy_tree(path / "state", Path(scratch) / "state")
        state = jax.device_get(reader.restore(Path(scratch) / "state"))
        return Checkpoint(step, metadata, traverse_util.unflatten_dict(state, sep="|"))
