"""The rows that a model is conditioned on, in the table's own units."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.errors import InputError, require
from ppd_icl.options import Options

# What a row can bring besides its label: the value that says nothing, the values that
# are allowed, and those in words.
COLUMNS: dict[str, tuple[float, Any, str]] = {
    "noise_sd": (0, lambda v: np.isfinite(v) & (v >= 0), "0 or a positive number"),
    "censored": (
        0,
        lambda v: np.isin(v, (-1, 0, 1)),
        "−1 (at most y), 0 or 1 (at least y)",
    ),
    "exposure": (1, lambda v: np.isfinite(v) & (v > 0), "a positive number"),
}


class Observed(NamedTuple):
    """Attributes:
    columns: those of `COLUMNS` that were given, each [n].
    rows: what a message calls each row.
    """

    x: NDArray
    y: NDArray
    columns: dict[str, NDArray]
    rows: Any

    @property
    def is_censored(self) -> bool:
        return "censored" in self.columns

    def take(self, index: Any) -> "Observed":
        columns = {name: values[index] for name, values in self.columns.items()}
        if not np.any(columns.get("censored", 1)):
            del columns["censored"]
        return Observed(self.x[index], self.y[index], columns, self.rows[index])

    def joined(self, more: "Observed") -> "Observed":
        def column(part: Observed, name: str) -> NDArray:
            return part.columns.get(name, np.full(len(part.y), COLUMNS[name][0], float))

        lacking = sorted(self.columns.keys() - more.columns.keys() - {"censored"})
        require(
            not lacking,
            f"the earlier rows have {', '.join(lacking)}; give it for the new ones too",
        )
        names = self.columns | more.columns
        return Observed(
            np.vstack([self.x, more.x]),
            np.append(self.y, more.y),
            {name: np.append(column(self, name), column(more, name)) for name in names},
            np.append(self.rows, more.rows),
        )


def row_names(y: Any, count: int, first: int = 0) -> NDArray:
    """A Series names its rows by its index. Other rows are counted from 0."""
    return y.index.to_numpy() if isinstance(y, pd.Series) else first + np.arange(count)


def checked_columns(rows: NDArray, **given: Any) -> dict[str, NDArray]:
    """Each as an array with a value for each row. One number stands for all rows."""
    columns = {}
    for name, value in given.items():
        if value is None:
            continue
        require(
            np.asarray(value).dtype != bool,
            f"{name} is true or false, which does not say enough; give "
            f"{COLUMNS[name][2]}",
        )
        try:
            values: NDArray = np.ma.filled(np.ma.array(value, float), np.nan)
            values = np.array(np.broadcast_to(values, len(rows)))
        except (TypeError, ValueError):
            raise InputError(
                f"{name} does not fit the {len(rows):,} rows; give one number for each"
            ) from None
        if len(bad := np.flatnonzero(~COLUMNS[name][1](values))):
            raise InputError(
                f"{name} is {values[bad[0]]:g} in row {rows[bad[0]]}; give "
                f"{COLUMNS[name][2]}"
            )
        if name != "censored" or values.any():
            columns[name] = values
    return columns


def check_use(columns: dict[str, NDArray], options: Options) -> None:
    """Refuses a column that the likelihood has no use for."""
    likelihood = options.likelihood
    needs = {
        "noise_sd": (likelihood.additive, "error bars need normal or Student-t noise"),
        "censored": (likelihood.log_cdf, "censored labels need normal noise"),
        "exposure": (likelihood.takes_exposure, "an exposure needs counts"),
    }
    for name in columns:
        require(
            needs[name][0],
            f"{needs[name][1]}; change the likelihood, or leave {name} out",
        )


def log_bars(bars: NDArray, y: NDArray) -> NDArray:
    """The sd of log y, for a lognormal with the mean y and these sds."""
    return np.sqrt(np.log1p((bars / y) ** 2))
