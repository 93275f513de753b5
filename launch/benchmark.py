"""Times the library against its peers and this machine's matmul rate.

  ppd-icl benchmark --suite=predict --output=benchmark.csv

Runs are warm and interleaved, and their answers are checked against each other.
The `benchmark` extra installs the peers and more tables.
"""

import dataclasses
import os
import sys
import tempfile

from ppd_icl import files
from ppd_icl.launch import cli


@dataclasses.dataclass(frozen=True)
class Flags(cli.OutputFlags):
    suite: list[str] = cli.flag(
        "predict,train,scale,accuracy",
        "The suites to run. There are three more: classes, large (neighbours), and "
        "certificate, which searches for false certificates.",
    )
    heaton_dir: str | None = cli.flag(
        None, "For large: the folder with the satellite table."
    )
    walker_dir: str | None = cli.flag(
        None, "For large and accuracy: the folder with the Walker Lake data."
    )
    jura_dir: str | None = cli.flag(None, "For accuracy: the folder with jura.csv.")


def command(flags: Flags) -> None:
    files.check_outputs([flags.output])
    # An empty cache, so that the times of first runs include compilation.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        from ppd_icl.experiments.benchmark import suites
        from ppd_icl.tables import writing

        table = suites.run(
            flags.suite, flags.heaton_dir, flags.walker_dir, flags.jura_dir
        )
        writing.write(table, flags.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
