"""A table as the estimators take it: its rows and its queries, as checked arrays."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import get_tags
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from ppd_icl.errors import InputError, require
from ppd_icl.estimators.options import Options
from ppd_icl.estimators.predictive import Predictive
from ppd_icl.tables.schema import Features, Schema, familiar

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
    y: [n], or [n, k] for several targets.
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
        require(
            self.y.shape[1:] == more.y.shape[1:],
            f"the earlier rows have {self.y[0].size} targets, and the new ones "
            f"{more.y[0].size}; give the same",
        )
        names = self.columns | more.columns
        return Observed(
            np.vstack([self.x, more.x]),
            np.concatenate([self.y, more.y]),
            {name: np.append(column(self, name), column(more, name)) for name in names},
            np.append(self.rows, more.rows),
        )


def row_names(y: Any, count: int, first: int = 0) -> NDArray:
    """A Series names its rows by its index. Other rows are counted from 0."""
    return (
        y.index.to_numpy()
        if isinstance(y, pd.Series | pd.DataFrame)
        else first + np.arange(count)
    )


def check_order(X: Any, **others: Any) -> None:
    """Refuses pandas objects that have the same index in different orders."""
    indexed = [
        (name, each.index)
        for name, each in ({"X": X} | others).items()
        if isinstance(each, pd.Series | pd.DataFrame)
    ]
    for (first, own), (name, index) in itertools.combinations(indexed, 2):
        is_shuffled = len(own) == len(index) and not own.equals(index)
        require(
            not (is_shuffled and set(own) == set(index)),
            f"{first} and {name} have the same index in different orders; use "
            f"{name}.loc[{first}.index], or {name}.to_numpy() to pair them by position",
        )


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


def refuse_for_adaptive(columns: Collection[str]) -> None:
    words = {"noise_sd": "error bars", "censored": "censored labels"}
    require(
        not columns,
        "the adaptive estimator takes no "
        f"{' or '.join(words.get(name, name) for name in columns)}; use the plain one",
    )


def check_use(columns: dict[str, NDArray], options: Options) -> None:
    """Refuses a column that the likelihood has no use for."""
    likelihood = options.likelihood
    needs = {
        "noise_sd": (likelihood.additive, "error bars need normal or Student-t noise"),
        "censored": (likelihood.log_cdf, "censored labels need normal noise"),
        "exposure": (likelihood.takes_exposure, "an exposure needs counts"),
    }
    require(
        not (options.has_network and "noise_sd" in columns),
        "a network reads no error bars; leave them out, or leave the checkpoint out",
    )
    for name in columns:
        require(
            needs[name][0],
            f"{needs[name][1]}; change the likelihood, or leave {name} out",
        )


def log_bars(bars: NDArray, y: NDArray) -> NDArray:
    """The sd of log y, for a lognormal with the mean y and these sds."""
    return np.sqrt(np.log1p((bars / y) ** 2))


def target_names(y: Any, labels: NDArray) -> Any:
    """One name, or a list of them for several targets."""
    y = familiar(y)
    given = (
        list(y.columns) if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
    )
    if not all(isinstance(name, str) for name in given) or len(set(given)) < len(given):
        return "y" if labels.ndim == 1 else [f"y{j}" for j in range(labels.shape[1])]
    return given[0] if labels.ndim == 1 else given


def quantiles_of(predictive: Predictive, levels: Any) -> NDArray:
    """The quantile at each level, along a last axis."""
    require(
        np.size(levels), "no quantiles are asked for; give levels such as [0.1, 0.9]"
    )
    return np.stack([predictive.quantile(p) for p in np.atleast_1d(levels)], -1)


def check_cells(estimator: Any, x: NDArray) -> NDArray:
    """The same features, unless one is missing and the estimator cannot take that."""
    require(
        get_tags(estimator).input_tags.allow_nan or not np.isnan(x).any(),
        "the features have missing values (NaN, or text such as ? outside a "
        "categorical column); use AdaptiveRegressor, which takes them, or fill them in",
    )
    return x


@contextlib.contextmanager
def all_or_nothing(estimator: BaseEstimator) -> Iterator[None]:
    """A fit that is refused or interrupted leaves the estimator as it was."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def arguments_of(estimator: BaseEstimator) -> dict[str, Any]:
    """As they are now, whatever is later done to the estimator or to their arrays."""
    return {
        name: value.copy() if isinstance(value, np.ndarray | list) else value
        for name, value in estimator.get_params(deep=False).items()
    }


class CheckedScore:
    """A `score` that refuses shuffled indexes. List it before scikit-learn's mixin."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """A regressor's R², or the share of rows whose class a classifier gets right.

        Args:
          X, y: the rows to score, as for `fit`.
          sample_weight: each row's weight in the score, [q].
        """
        check_order(X, y=y, sample_weight=sample_weight)
        return super().score(X, familiar(y), sample_weight)  # type: ignore[misc]


class Tabular(CheckedScore, RegressorMixin, BaseEstimator):
    """Once it is fitted it has these attributes, and can `_answer`."""

    features_: Features
    observed_: Observed
    X_train_: NDArray
    y_train_: NDArray
    target_name_: Any
    column_names_: dict[str, str]
    neighbors_: int | None

    @property
    def _fitted_options(self) -> Options:
        """Those that the fit has settled on."""
        raise NotImplementedError

    def _observed(
        self, X: Any, y: Any, columns: dict, schema: Schema, first: int | None = None
    ) -> Observed:
        """`first` is the number of rows before these, or None if they start afresh."""
        check_order(X, y=y, **columns)
        y = familiar(y)
        dtypes = (
            y.dtypes if isinstance(y, pd.DataFrame) else [getattr(y, "dtype", None)]
        )
        require(not sparse.issparse(y), "the targets are sparse; use y.toarray()")
        require(
            all(getattr(dtype, "kind", "f") not in "mM" for dtype in dtypes),
            "the target holds dates or durations; convert it to numbers, such as days",
        )
        checks = {"dtype": np.float64, "y_numeric": True, "reset": first is None}
        checks |= {"multi_output": True, "ensure_all_finite": "allow-nan"}
        x, labels = validate_data(self, schema.encode(X), y, **checks)
        labels = np.array(labels[:, 0] if labels.shape[1:] == (1,) else labels, float)
        assert_all_finite(labels, input_name="y")
        rows = row_names(y, len(x), first or 0)
        # In the order that a loaded model has them, so that its sums round alike.
        x, labels = (
            np.array(check_cells(self, x), order="C"),
            np.ascontiguousarray(labels),
        )
        return Observed(x, labels, checked_columns(rows, **columns), rows)

    def _in_order(self, X: Any) -> Any:
        X, names = familiar(X), self.features_.names
        is_named = isinstance(X, pd.DataFrame) and set(names) <= set(X.columns)
        return X[names] if is_named else X

    def _queries(self, X: Any) -> NDArray:
        check_is_fitted(self)
        X = self.features_.schema.encode(self._in_order(X))
        checks = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
        return check_cells(self, validate_data(self, X, reset=False, **checks))

    def _answer(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        **columns: NDArray,
    ) -> Predictive:
        """For queries that are checked, and with no warning."""
        raise NotImplementedError

    def training_table(self) -> tuple[pd.DataFrame, Any]:
        """The rows that predictions are conditioned on, under their names.

        The labels are a Series, or a DataFrame if there are several targets.
        """
        y, name = self.y_train_, self.target_name_
        labels = (
            pd.Series(y, name=name) if y.ndim == 1 else pd.DataFrame(y, columns=name)
        )
        return self.features_.table(self.X_train_), labels
