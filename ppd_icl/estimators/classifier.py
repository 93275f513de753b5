"""`PPDClassifier`: class probabilities, from one Bernoulli model for each class."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ppd_icl.errors import expect, require
from ppd_icl.estimators import inputs, storage
from ppd_icl.estimators.base import CheckedScore, Estimator
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.kernels import Kernel
from ppd_icl.predictor.plain.model import PlainModel
from ppd_icl.predictor.plain.spec import PlainSpec
from ppd_icl.support import limits
from ppd_icl.tables.schema import familiar
from ppd_icl.tables.table import Table

# Classes that JSON has no form for, by pandas' name for them.
_TIMES: dict[str, Callable[[list[str]], NDArray]] = {
    "datetime64": lambda text: np.array(text, "datetime64"),
    "timedelta64": lambda text: pd.to_timedelta(text).to_numpy(),
}


def _stored_classes(classes: NDArray) -> storage.Entries:
    if (kind := pd.api.types.infer_dtype(classes)) not in _TIMES:
        return {"classes": classes}
    each = pd.to_timedelta(classes) if classes.dtype.kind == "m" else classes
    return {"classes": {kind: list(map(str, each))}}


def _restored_classes(stored: list[object] | dict[str, list[str]]) -> NDArray:
    if isinstance(stored, list):
        return np.array(stored)
    [(kind, text)] = stored.items()
    return _TIMES[kind](text)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class PPDClassifier(CheckedScore, ClassifierMixin, Estimator):
    """Gaussian process classification, by `expectation_propagation`'s forward pass.

    The function is the log of a class's odds. With more than two classes each is set
    against the rest, and their probabilities are scaled to sum to 1. Arguments left as
    None are fitted for each class.

    Args:
      kernel, lengthscale, period, anisotropy, lonlat: as for `PPDRegressor`.
      amplitude, prior_mean: the prior sd and the prior mean of the log odds.
      depth, tolerance, precision, max_fit_rows, neighbors: as for `PPDRegressor`.
      warm_start: as for `PPDRegressor`, if the classes are the last fit's.

    Attributes:
      classes_: the labels, sorted.
      estimators_: a fitted `PPDRegressor` for each class; of two, for the second only.
        They have the hyperparameters, and say whether the sites converged.
    """

    kernel: str | Kernel = "rbf"
    lengthscale: ArrayLike | None = None
    amplitude: float | None = None
    prior_mean: float | None = None
    depth: int | str = "auto"
    tolerance: float = 0.01
    precision: str = "auto"
    lonlat: bool = False
    max_fit_rows: int = 1500
    neighbors: int | None = None
    period: ArrayLike | None = None
    anisotropy: str = "axes"
    warm_start: bool = False

    MODEL, FORMAT = PlainModel, storage.CLASSIFIER

    if TYPE_CHECKING:  # It is no argument.
        estimators_: list[PPDRegressor] = dataclasses.field(init=False)

    def _regressor(self) -> PPDRegressor:
        """The estimator that one class is fitted with, on labels that are 0 or 1."""
        return PPDRegressor(likelihood="bernoulli", **self.get_params(deep=False))

    def spec_for(self, table: Table | None = None) -> PlainSpec:
        return self._regressor().spec_for(table)

    def table_of(
        self, X: ArrayLike, y: ArrayLike, **columns: ArrayLike | None
    ) -> Table:
        """The table whose labels are places in `classes_`, which this sets."""
        inputs.check_order(X, y=y)
        require(
            y is not None,
            "PPDClassifier requires y to be passed, but the target y is None; give it",
        )
        # Among text, NumPy would make a level of nan.
        require(
            not pd.isna(np.array(y := familiar(y), object)).any(),
            "some labels are missing (NaN); remove those rows",
        )
        check_classification_targets(labels := column_or_1d(y, warn=True))
        self.classes_, codes = np.unique(labels, return_inverse=True)
        table, count = super().table_of(X, codes, **columns), len(self.classes_)
        require(
            2 <= count <= limits.MAX_CLASSES,
            f"the labels have {count} class{'es' * (count > 1)}; use 2 to "
            f"{limits.MAX_CLASSES}",
        )
        return table

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the hyperparameters that were not given, and reads the rows.

        Args:
          X: [n, features]. A DataFrame may hold dates, text and categories.
          y: any labels that can be sorted, [n].
        """
        with self._all_or_nothing():
            before = getattr(self, "classes_", ())
            table, count = self.table_of(X, y), len(self.classes_)
            is_same, models = np.array_equal(before, self.classes_), []
            for k, code in enumerate(range(count == 2, count)):
                own = dataclasses.replace(table, y=1.0 * (table.y == code))
                models.append(self._regressor())
                models[k]._fit(own, self.estimators_[k].model_ if is_same else None)
            self.estimators_ = models
            self._note_arguments()
        return self

    def _stored(self) -> tuple[Table, storage.Entries]:
        models = [estimator.model_ for estimator in self.estimators_]
        labels = np.stack([model.table.y for model in models])
        fitted = {"fitted": [model.values for model in models]}
        table = dataclasses.replace(models[0].table, y=labels)
        return table, _stored_classes(self.classes_) | fitted

    def _restore(self, table: Table, entries: storage.Entries) -> None:
        self.classes_, self.estimators_ = _restored_classes(entries["classes"]), []
        expect(len(table.y) == len(self.classes_) - (len(self.classes_) == 2))
        for y, fitted in zip(table.y, entries["fitted"], strict=True):
            estimator, own = self._regressor(), dataclasses.replace(table, y=y)
            estimator._note_arguments()
            estimator._restore(own, {"fitted": fitted, "fitted_rows": len(y)})
            self.estimators_.append(estimator)

    def predict_log_proba(self, X: ArrayLike) -> NDArray:
        """The natural log of `predict_proba`, [q, classes].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        check_is_fitted(self)
        inputs.queries_of(self, X, self.estimators_[0].model_.table.features)
        each = [model.predict_distribution(X) for model in self.estimators_]
        log_p = [predictive.log_density(1) for predictive in each]
        log_p = [each[0].log_density(0), *log_p] if len(each) == 1 else log_p
        return special.log_softmax(np.stack(log_p, 1), 1)

    def predict_proba(self, X: ArrayLike) -> NDArray:
        """Each class's probability, [q, classes], in the order of `classes_`.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> NDArray:
        """The likeliest class, [q].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        log_p = self.predict_log_proba(X)
        require(
            not np.isnan(log_p).any(),
            "some rows have no probabilities; use the default depth and precision",
        )
        return self.classes_[log_p.argmax(1)]
