"""Reproduces the paper's figures and tables, from models that it trains.

  ppd-icl reproduce --figure=all --preset=quick --output=out/quick

Run it again with the same --output to resume. Each figure comes with a CSV file
of its numbers, beside the published ones.
"""

import sys

from ppd_icl.launch import cli

from ppd_icl.errors import require

_FLAGS = [
    (
        "list",
        "figure",
        "all",
        "Any of 1 to 15, tables and ablation, or all of those; any of mixture, shallow "
        "and discovery, or studies for those three.",
    ),
    (
        "string",
        "preset",
        "quick",
        "quick, standard, or paper for the published protocol on accelerators.",
    ),
    ("string", "output", None, "The folder to write to."),
    (
        "string",
        "walker_dir",
        None,
        "The folder with the Walker Lake data, for Figure 15.",
    ),
]


def define_flags(values: cli.Flags) -> None:
    for flag in _FLAGS:
        cli.define(values, *flag)


def command(values: cli.Flags) -> None:
    require(values.output, "the figures need a folder; give --output=DIR")
    from ppd_icl.experiments.reproduce import reproduce

    reproduce(
        values.figure, values.preset, values.output, values.walker_dir, progress=True
    )


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
