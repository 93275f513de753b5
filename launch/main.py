"""The `ppd-icl` console command."""

import importlib
import sys
from collections.abc import Sequence

from ppd_icl import __version__
from ppd_icl.launch import cli
from ppd_icl.support import signals

COMMANDS = (
    "demo",
    "predict",
    "validate",
    "compile",
    "train",
    "evaluate",
    "reproduce",
    "benchmark",
)


def _usage() -> str:
    lines = ["usage: ppd-icl COMMAND [--flag=value ...]", ""]
    for name in COMMANDS:
        summary = importlib.import_module(f"ppd_icl.launch.{name}").__doc__ or ""
        lines.append(f"  {name:<11}{summary.splitlines()[0]}")
    return "\n".join([*lines, "", "`ppd-icl COMMAND --help` lists a command's flags."])


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is the command's own.
        with signals.ending_the_process():
            return main(sys.argv[1:])
    name, *rest = arguments or ["--help"]
    if name in ("--help", "-h", "help", "--version"):
        print(__version__ if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        print(
            f"error: unknown command {name!r}; use {', '.join(COMMANDS)}",
            file=sys.stderr,
        )
        return 2
    module = importlib.import_module(f"ppd_icl.launch.{name}")
    return cli.run(module.__doc__, module.command, rest)


if __name__ == "__main__":
    sys.exit(main())
