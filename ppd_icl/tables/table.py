"""A table as every model takes it: checked arrays, and their names."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ppd_icl.errors import InputError, require
from ppd_icl.tables.schema import Features


class RowFact(NamedTuple):
    """Something that a row can bring besides its label.

    Attributes:
      neutral: the value that says nothing.
      allows, words: which values it may have, as a test and for a message.
    """

    neutral: float
    allows: Callable[[NDArray], NDArray]
    words: str


COLUMNS = {
    "noise_sd": RowFact(
        0, lambda v: np.isfinite(v) & (v >= 0), "0 or a positive number"
    ),
    "censored": RowFact(
        0, lambda v: np.isin(v, (-1, 0, 1)), "−1 (at most y), 0 or 1 (at least y)"
    ),
    "exposure": RowFact(1, lambda v: np.isfinite(v) & (v > 0), "a positive number"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The n rows that a model is fitted to, in their own units.

    Attributes:
      x: the features as numbers, [n, d], with NaN where a cell is missing.
      y: the labels, [n], or [n, k] for several targets.
      rows: what a message calls each row, [n].
      features: their names, and which are dates or categories.
      columns: those of `COLUMNS` that were given, each [n].
      target_name, column_names: as the user's frame had them.
      classes: if the labels are classes, their sorted names; y then has their places.
    """

    x: NDArray
    y: NDArray
    rows: NDArray
    features: Features
    columns: dict[str, NDArray] = dataclasses.field(default_factory=dict)
    target_name: str | list[str] = "y"
    column_names: dict[str, str] = dataclasses.field(default_factory=dict)
    classes: NDArray | None = None

    @property
    def is_censored(self) -> bool:
        """Whether any label is only a limit on its true value."""
        return "censored" in self.columns

    @property
    def query_columns(self) -> dict[str, NDArray]:
        """The `columns` that a model may be told of when these rows are its queries."""
        return {name: v for name, v in self.columns.items() if name != "censored"}

    @property
    def labels(self) -> NDArray:
        """The labels as the user had them: y, or the classes at its places."""
        return self.y if self.classes is None else self.classes[self.y.astype(int)]

    def frames(self) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame]:
        """The features and the labels under their names, with dates and levels back."""
        X, name = self.features.table(self.x), self.target_name
        if isinstance(name, str):
            return X, pd.Series(self.labels, name=name)
        return X, pd.DataFrame(self.y, columns=name)

    def take(self, index: NDArray | slice) -> Self:
        """The rows at these places."""
        columns = {name: values[index] for name, values in self.columns.items()}
        if not np.any(columns.get("censored", 1)):
            del columns["censored"]
        x, y, rows = (a[index] for a in (self.x, self.y, self.rows))
        return dataclasses.replace(self, x=x, y=y, rows=rows, columns=columns)

    def joined(self, more: "Table") -> Self:
        """This table with more rows, whose features may have more levels."""

        def column(name: str) -> NDArray:
            neutral = float(COLUMNS[name].neutral)
            parts = (t.columns.get(name, np.full(len(t.y), neutral)) for t in both)
            return np.concatenate(list(parts))

        both = self, more
        lacking = sorted(self.query_columns.keys() - more.columns.keys())
        require(
            not lacking,
            f"the earlier rows have {', '.join(lacking)}; give it for the new ones too",
        )
        require(
            self.y.shape[1:] == more.y.shape[1:],
            f"the earlier rows have {self.y[0].size} targets, and the new ones "
            f"{more.y[0].size}; give the same",
        )
        return dataclasses.replace(
            self,
            x=np.vstack([self.x, more.x]),
            y=np.concatenate([self.y, more.y]),
            rows=np.append(self.rows, more.rows),
            features=more.features,
            columns={name: column(name) for name in self.columns | more.columns},
        )


def checked_columns(rows: NDArray, **given: ArrayLike | None) -> dict[str, NDArray]:
    """The given `COLUMNS`, each with a value for each of the named rows.

    One number stands for all rows. A `censored` that is all 0 is dropped.
    """
    columns = {}
    for name, value in given.items():
        if value is None:
            continue
        require(
            np.asarray(value).dtype != bool,
            f"{name} is true or false, which does not say enough; give "
            f"{COLUMNS[name].words}",
        )
        try:
            values: NDArray = np.ma.filled(np.ma.array(value, float), np.nan)
            values = np.array(np.broadcast_to(values, len(rows)))
        except (TypeError, ValueError):
            raise InputError(
                f"{name} does not fit the {len(rows):,} rows; give one number for each"
            ) from None
        if len(bad := np.flatnonzero(~COLUMNS[name].allows(values))):
            raise InputError(
                f"{name} is {values[bad[0]]:g} in row {rows[bad[0]]}; give "
                f"{COLUMNS[name].words}"
            )
        if name != "censored" or values.any():
            columns[name] = values
    return columns
