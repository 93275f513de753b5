"""Times the library against its peers and this machine's matmul rate.

  ppd-icl benchmark --suite=predict --output=benchmark.csv

Runs are warm and interleaved, and their answers are checked against each other.
The `benchmark` extra installs the peers and more tables.
"""

import dataclasses
import os
import sys
import tempfile

from ppd_icl.launch import cli, outputs


@dataclasses.dataclass(frozen=True)
class BenchmarkFlags(cli.OutputFlags):
    suite: list[str] = cli.flag(
        "predict,train,scale,accuracy",
        "The suites to run. There are eight more: fit; classes; large (neighbours); "
        "uci (the adaptive estimator); published (the same, beside TabPFN's scores); "
        "tables (the same, on wide tables, groups, classes and series); "
        "accelerator (up to 40,000 rows, beside a Cholesky solve); and certificate, "
        "which searches for false certificates.",
    )
    heaton_dir: str | None = cli.flag(
        None, "For large: the folder with the satellite table."
    )
    walker_dir: str | None = cli.flag(
        None, "For large and accuracy: the folder with the Walker Lake data."
    )
    jura_dir: str | None = cli.flag(None, "For accuracy: the folder with jura.csv.")
    uci_dir: str | None = cli.flag(None, "For uci: the folder with its nine tables.")
    tables_dir: str | None = cli.flag(
        None, "For published: a folder of tables with their scores, or of such folders."
    )
    workdir: str | None = cli.flag(
        None,
        "For uci and published: a folder that keeps each finished split, so a run can "
        "go on.",
    )


def command(flags: BenchmarkFlags) -> None:
    outputs.check([flags.output])
    # An empty cache, so that the times of first runs include compilation.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        from ppd_icl.experiments.benchmark import suites
        from ppd_icl.launch import writing

        folders = flags.heaton_dir, flags.walker_dir, flags.jura_dir, flags.uci_dir
        table = suites.run(flags.suite, *folders, flags.workdir, flags.tables_dir)
        writing.write(table, flags.output)


if __name__ == "__main__":
    sys.exit(cli.run(__doc__, command))
