"""A grid of queries, in batches of bounded size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.tables import globe
from ppd_icl.tables.schema import TIMES, Schema

MAX_GRID = 10**8


class Batch(NamedTuple):
    """The query's own columns, to be copied out; its features, NaN where missing;
    and the target, the error bars and the exposure, if the queries have them."""

    columns: pd.DataFrame
    x: NDArray
    observed: NDArray | None
    known: dict[str, NDArray]


class Grid:
    """`size` even steps between the ends of each feature, or each level of a category.

    The last feature varies fastest. Longitudes go the short way round.
    """

    def __init__(
        self,
        ends: pd.DataFrame,
        size: int,
        schema: Schema | None = None,
        longitude: int | None = None,
    ) -> None:
        """`ends` has a column for each feature, such as the training table."""
        self.schema, self.names = schema or Schema(), list(ends)
        levels = self.schema.levels
        self.shape = tuple(
            len(levels[i]) if i in levels else size for i in range(len(self.names))
        )
        require(size >= 2, f"the grid is {size}; use at least 2 points a feature")
        require(
            math.prod(self.shape) <= MAX_GRID,
            f"a grid of {size} on each of {ends.shape[1]} features has more than "
            f"{MAX_GRID:,} points; use a smaller one, or --queries",
        )

        def axis(i: int, values: NDArray) -> NDArray:
            if i in levels:
                return np.arange(float(self.shape[i]))
            values = values[~np.isnan(values)]
            require(
                len(values),
                f"{self.names[i]!r} is empty, and has no grid; leave it out",
            )
            if i == longitude:
                return globe.written_like(np.linspace(*globe.arc(values), size), values)
            steps = np.linspace(values.min(), values.max(), size)
            if self.schema.kind(i) in TIMES and steps[1] - steps[0] > 1 / 1440:
                return np.round(steps * 86_400) / 86_400  # Whole seconds.
            return steps

        columns = self.schema.encode(ends).to_numpy(float).T
        self.axes = [axis(i, values) for i, values in enumerate(columns)]
        self.known: dict[str, int] = {}

    def count(self) -> int:
        return int(np.prod(self.shape))

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, self.count(), size):
            index = np.unravel_index(
                np.arange(start, min(start + size, self.count())), self.shape
            )
            x = np.column_stack([a[i] for a, i in zip(self.axes, index, strict=True)])
            yield Batch(self.schema.decode(x, self.names), x, None, {})

    def table(self) -> pd.DataFrame:
        """Every point at once."""
        return next(self.batches(self.count())).columns
