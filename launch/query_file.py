"""The file of `--queries`, in batches of bounded size."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.support.files import PathLike
from ppd_icl.tables import numbers
from ppd_icl.tables.columns import Reader
from ppd_icl.tables.queries import Batch
from ppd_icl.tables.schema import CATEGORY, DATE, DURATION, ZONED, Schema
from ppd_icl.tables.source import fold, open_table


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
        schema: Schema | None = None,
        date_format: str | None = None,
        missing: Sequence[float] | None = None,
        classes: NDArray | None = None,
    ) -> None:
        """`optional` maps a keyword of `predict_distribution` to its column's name.

        With `classes`, the target is read as places among them.
        """
        self.source, self.decimal = open_table(path, features, encoding), decimal
        self.schema, self.date_format = schema or Schema(), date_format
        self.missing, self.classes = missing, classes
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
        source, kinds = self.source, map(self.schema.kind, range(len(self.features)))
        reader = Reader(source, self.decimal, self.date_format, self.missing)
        # The schema knows which of a category's cells are levels.
        others: dict[str, Callable] = {
            CATEGORY: lambda cells, i: reader.without_codes(cells[i])
        }
        others |= {DURATION: reader.durations}
        others |= dict.fromkeys((DATE, ZONED), reader.dates)
        methods = {i: others.get(k) for i, k in zip(self.features, kinds, strict=True)}
        for cells in source.batches(size):
            x = {i: (read or reader.numbers)(cells, i) for i, read in methods.items()}
            known = {
                i: reader.numbers(cells, i).to_numpy() for i in self.known.values()
            }
            observed, afresh = None, {i: x[i] for i in x if not methods[i]} | known
            if (column := self.target) is not None and self.classes is not None:
                is_text = self.classes.dtype.kind not in "iuf"
                own = cells[column] if is_text else reader.numbers(cells, column)
                known_as = pd.Index(self.classes.astype(str if is_text else float))
                observed = known_as.get_indexer(pd.Index(own)).astype(float)
                observed[observed < 0] = np.nan
            elif column is not None:
                plain, sides = numbers.split_censored(cells[column])
                bare = cells.copy()
                bare[column] = plain
                observed = reader.numbers(bare, column).to_numpy()
                afresh |= {} if sides.any() else {column: observed}
                observed = np.where(sides == 0, observed, np.nan)
            # Numbers are written afresh, so that the output has one dialect.
            for i, values in afresh.items():
                cells[i] = values
            names = [
                self.features.get(i, name) for i, name in enumerate(source.columns)
            ]
            features = pd.DataFrame({self.features[i]: v for i, v in x.items()})
            yield Batch(
                cells.set_axis(names, axis=1),
                self.schema.encode(features).to_numpy(float),
                observed,
                {key: known[i] for key, i in self.known.items()},
            )
