"""The check of a command's output paths, which runs before it does any work."""

import os
from collections.abc import Sequence
from pathlib import Path

from ppd_icl.errors import require
from ppd_icl.support.files import PathLike, at, is_remote

# What `train` keeps in a workdir. An output may stand beside these, but not in them.
_WORKDIR = "checkpoints", "model.json", "metrics.csv", "loss.png"


def check(
    outputs: Sequence[PathLike | None], inputs: Sequence[PathLike | None] = ()
) -> None:
    """Refuses outputs that cannot be written or would replace another file in use."""
    taken = []
    for path in (at(path) for path in inputs if path):
        taken += [path / name for name in _WORKDIR] if path.is_dir() else [path]
    for path in (at(path) for path in outputs if path):
        require(not path.is_dir(), f"{path} is a folder; give a file name")
        if not is_remote(path):  # A bucket has no folders to create.
            folder = path.resolve().parent
            require(folder.is_dir(), f"the folder {folder} does not exist; create it")
            require(
                os.access(path if path.exists() else folder, os.W_OK),
                f"{path} is not writable; choose another place",
            )
        above = (
            filter(is_remote, path.parents)
            if is_remote(path)
            else path.resolve().parents
        )
        places = path, *above
        require(
            not any(_same(place, other) for place in places for other in taken),
            f"{path} is also an input or another output; choose another name",
        )
        taken.append(path)


def _same(a: Path, b: Path) -> bool:
    if is_remote(a) or is_remote(b):
        return str(a) == str(b)
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
