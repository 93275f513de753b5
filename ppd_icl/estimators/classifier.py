"""`PPDClassifier`: class probabilities, from one Bernoulli model for each class."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ppd_icl.errors import expect, require
from ppd_icl.estimators import storage
from ppd_icl.estimators.observed import (
    CheckedScore,
    all_or_nothing,
    arguments_of,
    check_order,
)
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.support import files, limits, naming
from ppd_icl.tables.schema import Features, Schema, familiar

FORMAT, FORMAT_VERSION = "ppd-icl classifier", 2

# Classes that JSON has no form for, by pandas' name for them.
_TIMES: dict[str, Any] = {
    "datetime64": lambda text: np.array(text, "datetime64"),
    "timedelta64": lambda text: pd.to_timedelta(text).to_numpy(),
}


def _stored_classes(classes: NDArray) -> dict[str, Any]:
    if (kind := pd.api.types.infer_dtype(classes)) not in _TIMES:
        return {"classes": classes}
    each = pd.to_timedelta(classes) if classes.dtype.kind == "m" else classes
    return {"classes": {kind: list(map(str, each))}}


def _restored_classes(stored: Any) -> NDArray:
    if isinstance(stored, list):
        return np.array(stored)
    [(kind, text)] = stored.items()
    return _TIMES[kind](text)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class PPDClassifier(CheckedScore, ClassifierMixin, BaseEstimator):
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
    warm_start: bool = False

    if TYPE_CHECKING:  # It is no argument.
        estimators_: list[PPDRegressor] = dataclasses.field(init=False)

    def _regressor(self) -> PPDRegressor:
        """What one class is fitted with, on labels that are 0 or 1."""
        return PPDRegressor(likelihood="bernoulli", **self.get_params(deep=False))

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the hyperparameters that were not given, and reads the rows.

        Args:
          X: [n, features]. A DataFrame may hold dates, text and categories.
          y: any labels that can be sorted, [n].
        """
        with all_or_nothing(self):
            self._fit(X, familiar(y))
        return self

    def _fit(self, X: Any, y: Any) -> None:
        check_order(X, y=y)
        # Among text, NumPy would make a level of nan.
        require(
            y is None or not pd.isna(np.array(y, object)).any(),
            "some labels are missing (NaN); remove those rows",
        )
        _, labels = validate_data(self, Schema.of(X).encode(X), y)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        require(
            2 <= len(classes) <= limits.MAX_CLASSES,
            f"the labels have {len(classes)} class{'es' * (len(classes) > 1)}; use 2 "
            f"to {limits.MAX_CLASSES}",
        )
        wanted = range(len(classes) == 2, len(classes))
        models = [self._regressor() for _ in wanted]
        if np.array_equal(getattr(self, "classes_", ()), classes):
            for model, earlier in zip(models, self.estimators_, strict=True):
                model.fitted_ = earlier.fitted_  # For a warm start.
        for model, code in zip(models, wanted, strict=True):
            model.fit(X, 1.0 * (codes == code))
        self.estimators_, self.classes_ = models, classes
        self._fitted_with = arguments_of(self)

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
            "params": storage.plain(self._fitted_with),
            **self.estimators_[0].features_.stored(),
            **_stored_classes(self.classes_),
            "fitted": [model.fitted_.hyperparameters for model in self.estimators_],
            "rows": storage.pack(x=self.estimators_[0].X_train_, y=labels),
        }
        files.write_json(path, FORMAT, FORMAT_VERSION, content)

    @classmethod
    def load(
        cls, path: files.PathLike, *, allow: naming.Allowed = (), **changes: Any
    ) -> Self:
        """Reads what `save` wrote, with no new fit.

        Args:
          path: the file.
          allow: as for `load_model`.
          changes: arguments to replace, among those that no fitted value depends on,
            such as `tolerance`.
        """
        storage.check_changes(changes, cls().get_params())
        stored = files.read_json(path, FORMAT, FORMAT_VERSION)
        with files.damage_reported(path, storage.CURE):
            lacking = cls().get_params().keys() - stored["params"].keys()
            expect(lacking <= {"warm_start"})
            params = storage.admitted(stored["params"], allow, path, changes)
            restored, rows = cls(**params | changes), storage.unpack(stored["rows"])
            features = Features.restored(stored, rows["x"].shape[1])
            expect("kinds" in stored)
            features.describe(restored)
            restored.classes_ = _restored_classes(stored["classes"])
            count = len(restored.classes_)
            expect(len(rows["y"]) == count - (count == 2))
            params = restored._regressor().get_params(deep=False)
            restored.estimators_, restored._fitted_with = [], arguments_of(restored)
            for y, fitted in zip(rows["y"], stored["fitted"], strict=True):
                data = storage.restored_rows(rows["x"], y)
                saved = storage.Saved(
                    params,
                    features,
                    "y",
                    {},
                    data,
                    storage.restored_values(fitted),
                    len(y),
                )
                restored.estimators_.append(PPDRegressor._restore(saved, {}))
        return restored
