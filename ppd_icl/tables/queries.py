"""Queries, from a file or a grid, in batches of bounded size."""

from collections.abc import Iterator, Sequence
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
    and the target, if the queries have it."""

    columns: pd.DataFrame
    x: NDArray
    observed: NDArray | None = None


class QueryFile:
    """Columns are matched to the features by name."""

    def __init__(
        self,
        path: PathLike,
        features: Sequence[str],
        target: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self.source, self.decimal = open_table(path, features, encoding), decimal
        self.features = {self.source.find(name): name for name in features}
        has_target = target and fold(target) in map(fold, self.source.columns)
        self.target = self.source.find(target) if target and has_target else None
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
            observed = None
            if self.target is not None:
                observed = parser.parse(cells, self.target, source.columns[self.target])
            # Numbers are written afresh, so that the output has one dialect.
            for i, values in (x | {self.target: observed}).items():
                if values is not None:
                    cells[i] = values
            names = [
                self.features.get(i, name) for i, name in enumerate(source.columns)
            ]
            yield Batch(
                cells.set_axis(names, axis=1),
                np.column_stack(list(x.values())),
                observed,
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

    def count(self) -> int:
        return int(np.prod(self.shape))

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, self.count(), size):
            index = np.unravel_index(
                np.arange(start, min(start + size, self.count())), self.shape
            )
            pairs = zip(self.axes.items(), index, strict=True)
            columns = pd.DataFrame({name: axis[i] for (name, axis), i in pairs})
            yield Batch(columns, columns.to_numpy())

    def table(self) -> pd.DataFrame:
        """Every point at once."""
        return next(self.batches(self.count())).columns
