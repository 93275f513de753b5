"""Files, here or in a `gs://` bucket. They are written whole or not at all."""

import contextlib
import errno
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ppd_icl.errors import DivergenceError, InputError, require

PathLike = str | os.PathLike[str]

# In each folder that we write, this file names the command that owns it.
MARKER = ".ppd-icl"


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def at(path: PathLike) -> Any:
    """A `Path`, or what stands for one in a bucket; `pathlib` would make that local."""
    if not is_remote(path):
        return Path(path)
    require(
        os.fspath(path).startswith("gs://"),
        f"cannot reach {path}; give a local path, or one that starts with gs://",
    )
    from etils import epath

    return epath.Path(path)


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yields a local scratch path that replaces `path` only if the block succeeds."""
    if is_remote(path):  # An object appears only once it is whole.
        with tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder) / at(path).name)
            at(path).write_bytes(scratch.read_bytes())
        return
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)  # A device or a pipe must not be replaced by a file.
        return
    target = Path(path).resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield scratch
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: PathLike, last: str) -> Iterator[Path]:
    """Yields a scratch folder, whose files go to `path` only if the block succeeds.

    `path` must exist. The file `last` marks them as whole, so no old one stays beside
    new ones.
    """
    target = at(path)
    near = None if is_remote(path) else target
    with tempfile.TemporaryDirectory(prefix=".", dir=near) as scratch:
        yield Path(scratch)
        (target / last).unlink(missing_ok=True)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == last):
            if near:
                file.replace(target / file.name)
            else:
                (target / file.name).write_bytes(file.read_bytes())


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _children(folder: Any) -> list[Any]:
    """What a folder holds. A bucket would list the folder itself too."""
    found = folder.iterdir() if folder.is_dir() else ()
    return [path for path in found if str(path).rstrip("/") != str(folder).rstrip("/")]


def check_folder(path: PathLike, command: str, is_ours: bool = False) -> None:
    """Refuses a folder to write in, unless it is new, empty, or this command's own.

    Args:
      path: the folder. Hidden files, such as `.git`, do not count and are left alone.
      command: that is to write there.
      is_ours: its content shows that this command wrote it, so it needs no marker.
    """
    folder, marker = at(path), at(path) / MARKER
    require(
        folder.is_dir() or not folder.exists(), f"{folder} is a file; give a folder"
    )
    held = [each.name for each in _children(folder) if not each.name.startswith(".")]
    is_ours |= marker.exists() and marker.read_bytes().strip() == command.encode()
    require(
        is_ours or not held,
        f"{folder} holds {min(held, default='')}, and is not a folder of ppd-icl "
        f"{command}; give a new or empty folder",
    )


def claim_folder(path: PathLike, command: str, is_ours: bool = False) -> None:
    """Creates a folder and marks it as this command's, if `check_folder` allows it."""
    check_folder(path, command, is_ours)
    at(path).mkdir(parents=True, exist_ok=True)
    write_text(at(path) / MARKER, command + "\n")


def copy_tree(source: Any, target: Any) -> None:
    """A folder and all that it holds, between any two places."""
    target.mkdir(parents=True, exist_ok=True)
    for path in _children(source):
        if path.is_dir():
            copy_tree(path, target / path.name)
        else:
            (target / path.name).write_bytes(path.read_bytes())


def check_version(stored: object, newest: int, path: PathLike) -> None:
    """Refuses what is not one of our files, or is from a later release."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(
            f"{path} has no format version; give a file that ppd-icl saved"
        )
    require(
        version <= newest,
        f"{path} has format version {version}, and this release reads up to "
        f"{newest}; upgrade ppd-icl",
    )


def write_json(path: PathLike, kind: str, version: int, content: dict) -> None:
    """Arrays become lists, whose digits read back exactly."""
    stored = {"format": kind, "format_version": version} | content
    text = json.dumps(stored, default=lambda a: a.tolist(), separators=(",", ":"))
    write_text(path, text + "\n")


def holds(path: PathLike, kind: str) -> bool:
    """Whether a file starts as `write_json` starts one of this kind."""
    if not at(path).exists() or at(path).is_dir():
        return False
    with at(path).open("rb") as file:
        return json.dumps(kind).encode() in file.read(200)


def read_json(path: PathLike, kind: str, newest: int) -> dict:
    require(
        at(path).exists() and not at(path).is_dir(),
        f"there is no file {path}; check the name",
    )
    try:
        stored = json.loads(at(path).read_text(encoding="utf-8"))
    except ValueError:
        stored = None
    require(
        isinstance(stored, dict) and stored.get("format") == kind,
        f"{path} is damaged or is not a {kind}; give a file that ppd-icl saved as one",
    )
    check_version(stored, newest, path)
    return stored


@contextlib.contextmanager
def damage_reported(path: PathLike, cure: str) -> Iterator[None]:
    """Any failure to make sense of a stored file becomes one line."""
    try:
        yield
    except (InputError, DivergenceError, Warning, MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax raises bare `Exception`s, among others.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise  # The scratch folder is full, and the file is fine.
        raise InputError(
            f"{path} is damaged ({type(error).__name__}); {cure}"
        ) from error
