"""The table of the paper's Figure 1, and the paper's published values."""

from pathlib import Path

import pandas as pd

from ppd_icl.tables.observations import read_training

DATA = Path(__file__).parent / "data"


def sacramento() -> tuple[pd.DataFrame, pd.Series]:
    """The prices of 552 homes in Sacramento. `ppd_icl/data/NOTICE` credits the source.

    Returns:
      X, with `longitude` and `latitude` in degrees, and y, in dollars a square foot.
    """
    return read_training(DATA / "sacramento.csv", "price_per_sqft")


def published() -> pd.DataFrame:
    """The paper's 1,466 published values, one in each row.

    Returns:
      The `figure`, the settings of the model and of its tasks, the `metric` and its
      `value`.
    """
    return pd.read_csv(DATA / "published.csv", dtype={"figure": str})
