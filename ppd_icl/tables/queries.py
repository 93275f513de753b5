"""Queries, from a file or a grid, in batches of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.files import PathLike
from ppd_icl.tables import numbers
from ppd_icl.tables.source import fold, open_table

MAX_GRID = 10**8


class Batch(NamedTuple):
    """The query's own columns, to be copied out; its features, NaN where missing;
    and the target, the error bars and the exposure, if the queries have them."""

    columns: pd.DataFrame
    x: NDArray
    observed: NDArray | None
    known: dict[str, NDArray]


class QueryFile:
    """Columns are matched to the features by name."""

    def __init__(
        self,
        path: PathLike,
        features: Sequence[str],
        target: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        optional: Mapping[str, str] | None = None,
    ) -> None:
        """`optional` maps a keyword of `predict_distribution` to its column's name."""
        self.source, self.decimal = open_table(path, features, encoding), decimal
        self.features = {self.source.find(name): name for name in features}
        present = set(map(fold, self.source.columns))
        has_target = target and fold(target) in present
        self.target = self.source.find(target) if target and has_target else None
        self.known = {
            key: self.source.find(name)
            for key, name in (optional or {}).items()
            if fold(name) in present
        }
        self.shape = None
        require(
            next(self.source.batches(1), None) is not None,
            f"{path} has a header and no rows; add the queries",
        )

    def count(self) -> int:
        """About how many rows there are, for the progress bar."""
        with self.source.path.open(encoding=self.source.encoding) as file:
            return sum(1 for line in file if line.strip()) - 1

    def batches(self, size: int) -> Iterator[Batch]:
        source = self.source
        parser = numbers.Parser(str(source.path), source.separator, self.decimal)
        for cells in source.batches(size):
            x = {i: parser.parse(cells, i, source.columns[i]) for i in self.features}
            known = {
                i: parser.parse(cells, i, source.columns[i])
                for i in self.known.values()
            }
            observed, afresh = None, x | known
            if (column := self.target) is not None:
                plain, sides = numbers.split_censored(cells[column])
                bare = cells.copy()
                bare[column] = plain
                observed = parser.parse(bare, column, source.columns[column])
                afresh |= {} if sides.any() else {column: observed}
                observed = np.where(sides == 0, observed, np.nan)
            # Numbers are written afresh, so that the output has one dialect.
            for i, values in afresh.items():
                cells[i] = values
            names = [
                self.features.get(i, name) for i, name in enumerate(source.columns)
            ]
            yield Batch(
                cells.set_axis(names, axis=1),
                np.column_stack(list(x.values())),
                observed,
                {key: known[i] for key, i in self.known.items()},
            )


class Grid:
    """`size` even steps between the ends of each feature; the last varies fastest."""

    def __init__(self, ends: pd.DataFrame, size: int) -> None:
        """`ends` has a column for each feature, such as the training table."""
        require(size >= 2, f"the grid is {size}; use at least 2 points a feature")
        require(
            size ** ends.shape[1] <= MAX_GRID,
            f"a grid of {size} on each of {ends.shape[1]} features has more than "
            f"{MAX_GRID:,} points; use a smaller one, or --queries",
        )
        self.axes = {
            name: np.linspace(v.min(), v.max(), size) for name, v in ends.items()
        }
        self.shape = (size,) * len(self.axes)
        self.known: dict[str, int] = {}

    def count(self) -> int:
        return int(np.prod(self.shape))

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, self.count(), size):
            index = np.unravel_index(
                np.arange(start, min(start + size, self.count())), self.shape
            )
            pairs = zip(self.axes.items(), index, strict=True)
            columns = pd.DataFrame({name: axis[i] for (name, axis), i in pairs})
            yield Batch(columns, columns.to_numpy(), None, {})

    def table(self) -> pd.DataFrame:
        """Every point at once."""
        return next(self.batches(self.count())).columns
