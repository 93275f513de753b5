"""Files are written whole or not at all."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from ppd_icl.errors import InputError, require

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` only if the block succeeds."""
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


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def check_outputs(
    outputs: Sequence[PathLike | None], inputs: Sequence[PathLike | None] = ()
) -> None:
    """Refuses outputs that cannot be written or would replace another file in use."""
    taken = [Path(path) for path in inputs if path]
    for path in (Path(path) for path in outputs if path):
        folder = path.resolve().parent
        require(not path.is_dir(), f"{path} is a folder; give a file name")
        require(folder.is_dir(), f"the folder {folder} does not exist; create it")
        require(
            os.access(path if path.exists() else folder, os.W_OK),
            f"{path} is not writable; choose another place",
        )
        require(
            not any(_same(path, other) for other in taken),
            f"{path} is also an input or another output; choose another name",
        )
        taken.append(path)


def _same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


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


def read_json(path: PathLike, kind: str, newest: int) -> dict:
    require(Path(path).is_file(), f"there is no file {path}; check the name")
    try:
        stored = json.loads(Path(path).read_text(encoding="utf-8"))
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
    except InputError:
        raise
    except Exception as error:  # Orbax raises bare `Exception`s, among others.
        raise InputError(
            f"{path} is damaged ({type(error).__name__}); {cure}"
        ) from error
