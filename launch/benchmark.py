"""Times the library against its peers and this machine's matmul rate.

  ppd-icl benchmark --suite=predict --output=benchmark.csv

Runs are warm and interleaved, and their answers are checked against each other.
The `benchmark` extra installs tinygp, GPyTorch and more tables.
"""

import os
import sys
import tempfile

from ppd_icl.launch import cli

from ppd_icl import files


def define_flags(values: cli.Flags) -> None:
    cli.define(
        values, "list", "suite", "predict,train,scale,accuracy", "The suites to run."
    )
    cli.define(values, *cli.OUTPUT)


def command(values: cli.Flags) -> None:
    files.check_outputs([values.output])
    # An empty cache, so that the times of first runs include compilation.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        from ppd_icl.benchmark import suites
        from ppd_icl.tables import writing

        writing.write(suites.run(values.suite), values.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, define_flags, command))
