"""What every command shares: flag parsing, help, and one-line errors."""

import atexit
import contextlib
import dataclasses
import gc
import glob
import io
import logging
import os
import re
import stat
import sys
import types
import typing
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from ppd_icl.errors import DivergenceError, InputError, require
from ppd_icl.support import signals

# The compilation cache is cut back to this many bytes at the start of each command.
CACHE_BYTES = 2**29

_PARSERS: dict[Any, Any] = {
    str: flags.ArgumentParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    list[str]: flags.ListParser(),
}


@dataclasses.dataclass(frozen=True)
class Flags:
    """A command's flags are the typed fields of a subclass, each made by `flag`."""

    present: frozenset[str] = frozenset()

    def given(self, group: type["Flags"]) -> dict[str, Any]:
        """Those of the group's flags that are on the command line."""
        names = (field.name for field in dataclasses.fields(group))
        return {name: getattr(self, name) for name in names if name in self.present}


def flag(default: Any, text: str) -> Any:
    """The default is written as it would be typed."""
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True)
class OutputFlags(Flags):
    output: str | None = flag(None, "CSV file to write. By default standard output.")


@dataclasses.dataclass(frozen=True)
class AllowFlags(Flags):
    allow: list[str] = flag(
        "", "The module:function names that a stored file may import and run."
    )


class _NumberList(flags.ListParser):
    def __init__(self, convert: type) -> None:
        super().__init__()
        self.convert = convert

    def parse(self, argument: Any) -> Any:
        try:
            return tuple(self.convert(item) for item in super().parse(argument) if item)
        except ValueError:
            kind = "whole numbers" if self.convert is int else "numbers"
            raise ValueError(f"expected {kind} separated by commas") from None


class _NumberOr(flags.FloatParser):
    def __init__(self, word: str) -> None:
        super().__init__()
        self.word = word

    def parse(self, argument: Any) -> Any:
        try:
            return argument if argument == self.word else super().parse(argument)
        except ValueError:
            raise ValueError(f"expected a number, or {self.word}") from None


def _define(group: type[Flags]) -> flags.FlagValues:
    values = flags.FlagValues()
    for field in dataclasses.fields(group)[1:]:
        kind: Any = field.type
        is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
        kind, *others = typing.get_args(kind) if is_union else [kind]
        declared: Any = field.name, field.default, field.metadata["help"], values
        if kind is bool:
            flags.DEFINE_bool(*declared)
        elif others and typing.get_origin(others[0]) is typing.Literal:
            flags.DEFINE(_NumberOr(*typing.get_args(others[0])), *declared)
        else:
            parser = _PARSERS.get(kind) or _NumberList(typing.get_args(kind)[0])
            flags.DEFINE(parser, *declared)
    return values


def _help(description: str, values: flags.FlagValues) -> str:
    lines = [description.strip(), "", "flags:"]
    for flag in (values[name] for name in values):
        default = (
            "" if flag.default in (None, []) else f" (default: {flag.default_unparsed})"
        )
        lines.append(f"  --{'[no]' if flag.boolean else ''}{flag.name}")
        lines.append(flags.text_wrap(flag.help + default, 88, " " * 6))
    return "\n".join(lines)


def _trim(folder: Path) -> None:
    """The oldest go first. JAX's own limit reads the whole folder at every write."""
    with contextlib.suppress(OSError):  # Another command may be at it too.
        entries, total = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            total += entries[path].st_size
            if total > CACHE_BYTES:
                path.unlink()


def _forget_damaged(message: str) -> bool:
    """JAX never rewrites an entry that a kill cut short, and would warn each time."""
    found = re.match(
        r"Error reading persistent compilation cache entry for '(.+?)'", message
    )
    if found:
        folder = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", ""))
        for path in folder.glob(f"{glob.escape(found[1])}-*-cache"):
            with contextlib.suppress(OSError):
                path.unlink()
    return bool(found)


def _is_private(folder: Path) -> bool:
    """Whether no other user can write in a folder, or put another in its place."""
    if os.name != "posix":
        return True
    own, *above = (path.stat() for path in (folder, *folder.resolve().parents))
    return not own.st_mode & 0o022 and all(
        each.st_uid in (0, os.getuid())
        and (not each.st_mode & stat.S_IWOTH or each.st_mode & stat.S_ISVTX)
        for each in (own, *above)
    )


def _use_compilation_cache() -> None:
    """Set before JAX is imported, and inherited by worker processes.

    Whoever can write to the cache can run code as its user. So a folder that is open to
    others, or cannot be made, is not used. That costs time, and nothing else.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home) / "ppd-icl"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            if not _is_private(folder):
                _say(f"note: others can write to {folder}; delete it to get a cache")
                return
            folder.chmod(0o700)
        except OSError:
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        _trim(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def shows_progress() -> bool:
    """Whether to draw progress bars: on a terminal, and never into a log."""
    return sys.stderr.isatty()


def _collect_less_often() -> None:
    """Searching the imported libraries' objects for cycles costs a second a run."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _say(message: object) -> None:
    print(" ".join(str(message).splitlines()), file=sys.stderr)


def run(
    description: str | None,
    command: Callable[[Any], None],
    arguments: Sequence[str] | None = None,
) -> int:
    """Runs a command on the `Flags` that it is annotated with; returns its status."""
    if arguments is None:  # The process is the command's own.
        with signals.ending_the_process():
            return run(description, command, sys.argv[1:])
    group = command.__annotations__["flags"]
    values = _define(group)
    if {"--help", "-h"} & set(arguments):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # A cp1252 console has no σ.
        print(_help(description or "", values))
        return 0
    _use_compilation_cache()
    _collect_less_often()
    logger, handler, seen = logging.getLogger("ppd_icl"), logging.StreamHandler(), set()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)

    def show_once(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (str(message) in seen or _forget_damaged(str(message))):
            seen.add(str(message))
            _say(f"warning: {message}")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_once
            rest = values(["ppd-icl", *arguments])[1:]
            require(
                not rest,
                f"unexpected argument {' '.join(rest)!r}; write flags as --name=value",
            )
            present = frozenset(name for name in values if values[name].present)
            command(group(present, **values.flag_values_dict()))
    except flags.Error as error:
        _say(f"error: {error}; see --help")
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, DivergenceError) as error:
        _say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        _say(f"error: {error}; check the path, its permissions and the free space")
        return 1
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        _say("error: the memory ran out; use fewer rows, queries or tasks at a time")
        return 1
    except KeyboardInterrupt:
        if signals.was_received():
            raise
        _say("interrupted")
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
