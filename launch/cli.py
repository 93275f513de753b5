"""What every command shares: flag parsing, help, and one-line errors."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from ppd_icl.errors import DivergenceError, InputError, require

Flags = flags.FlagValues

OUTPUT = ("string", "output", None, "CSV file to write. By default standard output.")


def define(values: Flags, kind: str, name: str, default: Any, text: str) -> None:
    """A flag of absl's type `kind`, or of `floats` or `integers` for a list."""
    if kind in ("floats", "integers"):
        parser = _NumberList(float if kind == "floats" else int)
        flags.DEFINE(parser, name, default, text, values, flags.ListSerializer(","))
    else:
        getattr(flags, f"DEFINE_{kind}")(name, default, text, flag_values=values)


class _NumberList(flags.ArgumentParser):
    def __init__(self, convert: type) -> None:
        self.convert = convert

    def parse(self, argument: str) -> tuple:
        try:
            return tuple(self.convert(item) for item in argument.split(",") if item)
        except ValueError:
            kind = "whole numbers" if self.convert is int else "numbers"
            raise ValueError(f"expected {kind} separated by commas") from None


def given(values: Flags, names: Sequence[str]) -> dict[str, Any]:
    """Those of the flags that are on the command line."""
    return {name: values[name].value for name in names if values[name].present}


def _help(description: str, values: Flags) -> str:
    lines = [description.strip(), "", "flags:"]
    for flag in (values[name] for name in values):
        default = "" if flag.default is None else f" (default: {flag.default_unparsed})"
        lines.append(f"  --{'[no]' if flag.boolean else ''}{flag.name}")
        lines.append(flags.text_wrap(flag.help + default, 88, " " * 6))
    return "\n".join(lines)


def _use_compilation_cache() -> None:
    """Set before JAX is imported, and inherited by worker processes."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home) / "ppd-icl"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return  # A read-only home costs time, and nothing else.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _collect_less_often() -> None:
    """Searching the imported libraries' objects for cycles costs a second a run."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _say(message: object) -> None:
    print(" ".join(str(message).splitlines()), file=sys.stderr)


def run(
    description: str | None,
    define_flags: Callable[[Flags], None],
    command: Callable[[Flags], None],
    arguments: Sequence[str] | None = None,
) -> int:
    """Runs a command, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    values = Flags()
    define_flags(values)
    if {"--help", "-h"} & set(arguments):
        print(_help(description or "", values))
        return 0
    _use_compilation_cache()
    _collect_less_often()
    logger, handler, seen = logging.getLogger("ppd_icl"), logging.StreamHandler(), set()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)

    def show_once(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in seen:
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
            command(values)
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
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
