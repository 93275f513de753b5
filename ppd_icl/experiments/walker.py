"""The Walker Lake data, from a folder that the user gives."""

from pathlib import Path

import pandas as pd

from ppd_icl.errors import require
from ppd_icl.support.files import PathLike
from ppd_icl.tables.observations import read_training

WALKER_HELP = (
    "the Walker Lake data come with the R package gstat; write its `walker` and "
    "`walker.exh` (columns x, y, V) to walker_sample.csv and walker_exhaustive.csv, "
    "and give their folder as --walker_dir"
)


def walker_sample(folder: PathLike) -> tuple[pd.DataFrame, pd.Series]:
    """470 samples from Isaaks and Srivastava (1989). They do not ship: gstat is GPL."""
    for file in ("walker_sample.csv", "walker_exhaustive.csv"):
        require(
            (Path(folder) / file).is_file(), f"{folder} has no {file}; {WALKER_HELP}"
        )
    return read_training(Path(folder) / "walker_sample.csv", "V", ["x", "y"])


def walker_truth(folder: PathLike) -> tuple[pd.DataFrame, pd.Series]:
    """The true value in each of the field's 78,000 cells."""
    table = pd.read_csv(Path(folder) / "walker_exhaustive.csv", dtype=float)
    return table[["x", "y"]], table["V"]
