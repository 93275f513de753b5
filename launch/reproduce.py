"""Reproduces the paper's figures and tables, from models that it trains.

  ppd-icl reproduce --figure=all --preset=quick --output=out/quick

Run it again with the same --output to resume. Each figure is written as PNG and
PDF, with a CSV file of its numbers beside the published ones.
"""

import dataclasses
import sys

from ppd_icl.errors import InputError
from ppd_icl.launch import cli


@dataclasses.dataclass(frozen=True)
class ReproduceFlags(cli.Flags):
    figure: list[str] = cli.flag(
        "all",
        "Any of 1 to 15, tables, softmax and ablation, or all of those; any of demo, "
        "bands, depth, relu_head, likelihoods, neighbors, mixture, in_context, "
        "real_tables, shallow, discovery and stock, or studies for those.",
    )
    preset: str = cli.flag(
        "quick", "quick, standard, or paper for the published protocol on accelerators."
    )
    output: str | None = cli.flag(
        None, "The folder to write to: new, empty, or an earlier run's."
    )
    walker_dir: str | None = cli.flag(
        None, "The folder with the Walker Lake data, for Figure 15."
    )


def command(flags: ReproduceFlags) -> None:
    if not flags.output:
        raise InputError("the figures need a folder; give --output=DIR")
    from ppd_icl.experiments.reproduce import reproduce

    reproduce(
        flags.figure, flags.preset, flags.output, flags.walker_dir, cli.shows_progress()
    )


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
