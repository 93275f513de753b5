"""Tables with fixed splits, each in a file `NAME.csv.gz`.

Its columns are the features; the label `y`; and `test0`, `test1` and so on, which are 1
on a split's test rows. A column of text is a category.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ppd_icl.errors import require
from ppd_icl.experiments.benchmark.rivals import Split

_TESTS = r"^test\d+$"


def check(folder: Path, names: Iterable[str], cure: str) -> None:
    """Refuses a folder that lacks one of these tables."""
    for file in (f"{name}.csv.gz" for name in names):
        require((folder / file).is_file(), f"{folder} has no {file}; {cure}")


@functools.cache
def _table(folder: str, name: str) -> pd.DataFrame:
    table = pd.read_csv(Path(folder) / f"{name}.csv.gz")
    text = table.drop(columns="y").select_dtypes(exclude="number")
    return table.astype(dict.fromkeys(text, "category"))


def count(folder: str, name: str) -> int:
    """How many splits a table has."""
    return _table(folder, name).filter(regex=_TESTS).shape[1]


def _features(table: pd.DataFrame) -> Any:
    """An array, unless there are categories, which need a DataFrame."""
    X = table.drop(columns=["y", *table.filter(regex=_TESTS)])
    return X if len(X.select_dtypes("category").columns) else X.to_numpy(float)


def _split(table: pd.DataFrame, X: Any, index: int) -> Split:
    y, is_test = table.y.to_numpy(), table[f"test{index}"].to_numpy(bool)
    return Split(X[~is_test], y[~is_test], X[is_test], y[is_test])


def whole(folder: str, name: str, index: int) -> Split:
    """The split with this number."""
    table = _table(folder, name)
    return _split(table, _features(table), index)


def with_holes(folder: str, name: str, index: int) -> Split:
    """The first 1,000 rows, less a random tenth of the features' cells."""
    table = _table(folder, name).head(1000)
    X = _features(table)
    is_missing = np.random.default_rng(index).random(X.shape) < 0.1
    return _split(table, np.where(is_missing, np.nan, X), index)


def few(rows: int, folder: str, name: str, index: int) -> Split:
    """So many random rows, and up to 256 queries."""
    split, rng = whole(folder, name, index), np.random.default_rng(index)
    kept, asked = rng.permutation(len(split.y)), rng.permutation(len(split.targets))
    kept, asked = kept[:rows], asked[:256]
    return Split(
        split.X[kept], split.y[kept], split.queries[asked], split.targets[asked]
    )
