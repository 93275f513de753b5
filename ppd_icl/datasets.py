"""The tables of the paper's Figures 1 and 15, and its published values."""

from pathlib import Path

import pandas as pd

from ppd_icl.errors import require
from ppd_icl.support.files import PathLike
from ppd_icl.tables.observations import read_training

DATA = Path(__file__).parent / "data"

# The part of the map that the paper draws.
SACRAMENTO_WINDOW = {"longitude": (-121.53, -121.33), "latitude": (38.38, 38.69)}

WALKER_HELP = (
    "the Walker Lake data come with the R package gstat; write its `walker` and "
    "`walker.exh` (columns x, y, V) to walker_sample.csv and walker_exhaustive.csv, "
    "and give their folder as --walker_dir"
)


def sacramento() -> tuple[pd.DataFrame, pd.Series]:
    """The prices of 552 homes in Sacramento. `ppd_icl/data/NOTICE` credits the source.

    Returns:
      X, with `longitude` and `latitude` in degrees, and y, in dollars a square foot.
    """
    return read_training(DATA / "sacramento.csv", "price_per_sqft")


def walker_sample(folder: PathLike) -> tuple[pd.DataFrame, pd.Series]:
    """470 samples from Isaaks and Srivastava (1989). They do not ship: gstat is GPL."""
    for file in ("walker_sample.csv", "walker_exhaustive.csv"):
        require(
            (Path(folder) / file).is_file(), f"{folder} has no {file}; {WALKER_HELP}"
        )
    return read_training(Path(folder) / "walker_sample.csv", "V", ["x", "y"])


def walker_truth(folder: PathLike) -> tuple[pd.DataFrame, pd.Series]:
    table = pd.read_csv(Path(folder) / "walker_exhaustive.csv", dtype=float)
    return table[["x", "y"]], table["V"]


def published() -> pd.DataFrame:
    """The paper's 1,466 published values, one in each row.

    Returns:
      The `figure`, the settings of the model and of its tasks, the `metric` and its
      `value`.
    """
    return pd.read_csv(DATA / "published.csv", dtype={"figure": str})
