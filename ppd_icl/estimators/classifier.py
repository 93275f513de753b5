"""`PPDClassifier`: class probabilities, from one Bernoulli model for each class."""

import collections
import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn.utils.validation import check_is_fitted

from ppd_icl.errors import expect, warn
from ppd_icl.estimators import inputs, storage
from ppd_icl.estimators.base import Classifier
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.kernels import Kernel
from ppd_icl.predictor.plain.model import PlainModel
from ppd_icl.predictor.plain.spec import PlainSpec
from ppd_icl.tables.table import Table


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class PPDClassifier(Classifier):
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
      estimators_: a fitted `PPDRegressor` for each class, which has its
        hyperparameters. With two classes there is only one, for the second.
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
            doubts: list[str] = []
            for k, code in enumerate(range(count == 2, count)):
                own = dataclasses.replace(
                    table, y=1.0 * (table.y == code), classes=None
                )
                models.append(self._regressor())
                earlier = self.estimators_[k].model_ if is_same else None
                models[k]._fit(own, earlier, report=doubts.append)
            # A feature that says nothing of one class may still tell the others apart.
            for words, times in collections.Counter(doubts).items():
                if times == len(models):
                    warn(words)
            self.estimators_ = models
            self._note_arguments()
        return self

    def _stored(self) -> tuple[Table, storage.Entries]:
        models = [estimator.model_ for estimator in self.estimators_]
        labels = np.stack([model.table.y for model in models])
        fitted = {"fitted": [model.values for model in models]}
        table = dataclasses.replace(models[0].table, y=labels, classes=self.classes_)
        return table, fitted

    def _restore(self, table: Table, entries: storage.Entries) -> None:
        assert table.classes is not None
        self.classes_, self.estimators_ = table.classes, []
        expect(len(table.y) == len(self.classes_) - (len(self.classes_) == 2))
        for y, fitted in zip(table.y, entries["fitted"], strict=True):
            estimator, own = (
                self._regressor(),
                dataclasses.replace(table, y=y, classes=None),
            )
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
