"""`PPDClassifier`: class probabilities, from one Bernoulli model for each class."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ppd_icl import files, limits, naming
from ppd_icl.errors import require
from ppd_icl.regression import estimator_file
from ppd_icl.regression.estimator import PPDRegressor
from ppd_icl.regression.features import Features
from ppd_icl.regression.observed import Observed
from ppd_icl.tables.schema import Schema, unmasked

FORMAT, FORMAT_VERSION = "ppd-icl classifier", 1


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class PPDClassifier(ClassifierMixin, BaseEstimator):
    """Gaussian process classification, by `expectation_propagation`'s forward pass.

    The function is the log of a class's odds. With more than two classes each is set
    against the rest, and their probabilities are scaled to sum to 1. Arguments left as
    None are fitted for each class.

    Args:
      kernel, lengthscale, period, anisotropy, lonlat: as for `PPDRegressor`.
      amplitude, prior_mean: the prior sd and the prior mean of the log odds.
      depth, tolerance, precision, max_fit_rows, neighbors: as for `PPDRegressor`.

    Attributes:
      classes_: the labels, sorted.
      estimators_: a fitted `PPDRegressor` for each class; of two, for the second only.
        They have the hyperparameters, and say whether the sites converged.
    """

    kernel: Any = "rbf"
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

    def _regressor(self) -> PPDRegressor:
        """What one class is fitted with, on labels that are 0 or 1."""
        return PPDRegressor(likelihood="bernoulli", **self.get_params(deep=False))

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the hyperparameters that were not given, and reads the rows.

        Args:
          X: [n, features]. A DataFrame may hold dates, text and categories.
          y: any labels that can be sorted, [n].
        """
        _, labels = validate_data(self, Schema.of(X).encode(X), unmasked(y))
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        require(
            2 <= len(classes) <= limits.MAX_CLASSES,
            f"the labels have {len(classes)} class{'es' * (len(classes) > 1)}; use 2 "
            f"to {limits.MAX_CLASSES}",
        )
        self.estimators_ = [
            self._regressor().fit(X, 1.0 * (codes == code))
            for code in range(len(classes) == 2, len(classes))
        ]
        self.classes_ = classes
        return self

    def predict_log_proba(self, X: ArrayLike) -> NDArray:
        """The natural log of `predict_proba`, [q, classes].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        check_is_fitted(self)
        first = self.estimators_[0]
        validate_data(
            self, first.features_.schema.encode(first._in_order(X)), reset=False
        )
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

    def save(self, path: files.PathLike) -> None:
        """Writes the fitted model, training rows included, as one JSON file.

        Args:
          path: the file to write.
        """
        check_is_fitted(self)
        labels = np.stack([model.y_train_ for model in self.estimators_])
        content = {
            "params": estimator_file.plain(self.get_params(deep=False)),
            **self.estimators_[0].features_.stored(),
            "classes": self.classes_,
            "fitted": [model.fitted_.hyperparameters for model in self.estimators_],
            "rows": estimator_file.pack(x=self.estimators_[0].X_train_, y=labels),
        }
        files.write_json(path, FORMAT, FORMAT_VERSION, content)

    @classmethod
    def load(
        cls, path: files.PathLike, *, allow: naming.Allowed = None, **changes: Any
    ) -> Self:
        """Reads what `save` wrote, with no new fit.

        Args:
          path: the file.
          allow: as for `load_model`.
          changes: arguments to replace, among those that no fitted value depends on,
            such as `tolerance`.
        """
        estimator_file.check_changes(changes)
        stored = files.read_json(path, FORMAT, FORMAT_VERSION)
        with files.damage_reported(path, "fit and save the model again"):
            params = estimator_file.admitted(stored["params"], allow, path)
            rows = estimator_file.unpack(stored["rows"])
            classes = np.array(stored["classes"])
            x, places = rows["x"], np.arange(len(rows["x"]))
            features = Features.restored(stored, x.shape[1])
            parts = [
                (
                    Observed(x, y, {}, places),
                    {k: np.array(v) for k, v in fitted.items()},
                )
                for y, fitted in zip(rows["y"], stored["fitted"], strict=True)
            ]
        restored = cls(**params | changes)
        features.describe(restored)
        params = restored._regressor().get_params(deep=False)
        saved = (
            estimator_file.Saved(params, features, "y", {}, *part, len(x))
            for part in parts
        )
        restored.estimators_ = [PPDRegressor._restore(each, {}) for each in saved]
        restored.classes_ = classes
        return restored
