"""What all estimators share: one way to fit, to predict, to save and to load."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from ppd_icl.errors import require
from ppd_icl.estimators import inputs, storage
from ppd_icl.predictor.model import Spec, TableModel
from ppd_icl.predictor.predictive import Predictive, warn_of
from ppd_icl.support import files, limits, naming
from ppd_icl.tables.schema import familiar
from ppd_icl.tables.table import Table, checked_columns

_Model = TypeVar("_Model", bound=TableModel)
_Summary = TypeVar("_Summary")


class CheckedScore:
    """A `score` that refuses shuffled indexes. List it before scikit-learn's mixin."""

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """A regressor's R², or the share of rows whose class a classifier gets right.

        Args:
          X, y: the rows to score, as for `fit`.
          sample_weight: each row's weight in the score, [q].
        """
        inputs.check_order(X, y=y, sample_weight=sample_weight)
        return super().score(X, familiar(y), sample_weight)  # type: ignore[misc]


class Estimator(BaseEstimator):
    """An estimator turns its arguments into a `Spec`, and a frame into a `Table`.

    Attributes:
      MODEL: the class that fits such a spec to such a table.
      FORMAT: of its file.
    """

    MODEL: ClassVar[type[TableModel]]
    FORMAT: ClassVar[storage.Format]

    def spec_for(self, table: Table | None = None) -> Spec:
        """Checks the arguments. With a table, settles defaults that depend on it."""
        raise NotImplementedError

    def table_of(
        self, X: ArrayLike, y: ArrayLike, **columns: ArrayLike | None
    ) -> Table:
        """The table that `fit` makes of these arguments."""
        return inputs.table_of(self, X, y, columns)

    def _stored(self) -> tuple[Table, storage.Entries]:
        """The table for this estimator's file, and the file's own entries."""
        raise NotImplementedError

    def _restore(self, table: Table, entries: storage.Entries) -> None:
        """Becomes the estimator for which `_stored` gave these."""
        raise NotImplementedError

    def _note_arguments(self) -> None:
        """Keeps the arguments of a fit, whatever is later done to them."""
        self._arguments: storage.Entries = {
            name: value.copy() if isinstance(value, np.ndarray | list) else value
            for name, value in self.get_params(deep=False).items()
        }

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A fit that is refused or interrupted leaves the estimator as it was."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def save(self, path: files.PathLike) -> None:
        """Writes the fitted model, training rows included, as one JSON file.

        Args:
          path: the file to write.
        """
        check_is_fitted(self)
        storage.write(path, self.FORMAT, self._arguments, *self._stored())

    @classmethod
    def load(
        cls, path: files.PathLike, *, allow: naming.Allowed = (), **changes: Any
    ) -> Self:
        """Reads what `save` wrote, with no new fit.

        Only an adaptive file of version 1 is fitted again, with a warning.

        Args:
          path: the file.
          allow: as for `load_model`.
          changes: arguments to replace, among those that no fitted value depends on,
            such as `bins`, `latent` or `tolerance`.
        """
        names = cls().get_params().keys()
        with storage.opened(path, cls.FORMAT, names, allow, changes) as stored:
            arguments, table, entries = stored
            restored = cls(**arguments)
            restored._note_arguments()
            table.features.describe(restored)
            restored._restore(table, entries)
        return restored


class Classifier(CheckedScore, ClassifierMixin, Estimator):
    """An estimator of classes. A subclass gives `predict_log_proba`."""

    def table_of(
        self, X: ArrayLike, y: ArrayLike, **columns: ArrayLike | None
    ) -> Table:
        """The table whose labels are places in `classes_`, which this sets."""
        inputs.check_order(X, y=y)
        self.classes_, places = inputs.classes_of(type(self).__name__, y)
        table, count = super().table_of(X, places, **columns), len(self.classes_)
        require(
            2 <= count <= limits.MAX_CLASSES,
            f"the labels have {count} class{'es' * (count > 1)}; use 2 to "
            f"{limits.MAX_CLASSES}",
        )
        return dataclasses.replace(table, classes=self.classes_)

    def predict_log_proba(self, X: ArrayLike) -> NDArray:
        """The natural log of `predict_proba`, [q, classes]."""
        raise NotImplementedError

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


class OneModel(Estimator, Generic[_Model]):
    """An estimator whose fit is one `TableModel`, which it keeps as `model_`."""

    model_: _Model

    def _fit(self, table: Table, earlier: _Model | None = None, **more: Any) -> None:
        self._note_arguments()
        self._keep(self.MODEL.fit(self.spec_for(table), table, earlier, **more))  # type: ignore[arg-type]

    def _keep(self, model: _Model) -> None:
        """Sets the fitted attributes."""
        self.model_, self.neighbors_ = model, model.spec.neighbors
        self.X_train_, self.y_train_ = model.table.x, model.table.y
        self.target_name_ = model.table.target_name
        model.table.features.describe(self)

    def _queries(self, X: ArrayLike) -> NDArray:
        check_is_fitted(self)
        return inputs.queries_of(self, X, self.model_.table.features)

    def _predict(
        self,
        X: ArrayLike,
        summary: Callable[[Predictive], _Summary],
        is_whole: bool = False,
        **given: ArrayLike | None,
    ) -> list[_Summary]:
        """Checks the queries, summarises each batch's answers, and warns once.

        Args:
          is_whole: the queries are one batch, however large their distributions are.
          given: any `noise_sd` and `exposure` of the labels to be predicted.
        """
        x, model = self._queries(X), self.model_
        inputs.check_order(X, **given)
        columns = checked_columns(rows := np.arange(len(x)), **given)
        model.spec.check_columns(columns)
        parts, doubts = [], collections.Counter[str]()
        for own in np.array_split(rows, 1 if is_whole else -(-len(x) // model.batch)):
            found = model.predict(x[own], **{k: v[own] for k, v in columns.items()})  # type: ignore[arg-type]
            parts.append(summary(found))
            doubts += found.doubts()
        warn_of(doubts)
        return parts

    def training_table(self) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame]:
        """The rows that predictions are conditioned on, under their names.

        The labels are a Series, or a DataFrame if there are several targets.
        """
        return self.model_.table.frames()


class Regressor(CheckedScore, RegressorMixin, OneModel[_Model]):
    """An estimator of numbers, and the summaries of its answers."""

    def _distribution(self, X: ArrayLike, **given: ArrayLike | None) -> Predictive:
        return self._predict(X, lambda found: found, True, **given)[0]

    def _moments(
        self, X: ArrayLike, return_std: bool, **given: ArrayLike | None
    ) -> NDArray | tuple[NDArray, ...]:
        def summary(found: Predictive) -> list[NDArray]:
            return [found.mean, found.sd] if return_std else [found.mean]

        moments = np.concatenate(self._predict(X, summary, False, **given), 1)
        return tuple(moments) if return_std else moments[0]

    def _quantiles(
        self, X: ArrayLike, levels: ArrayLike, **given: ArrayLike | None
    ) -> NDArray:
        def summary(found: Predictive) -> NDArray:
            return np.stack([found.quantile(p) for p in np.atleast_1d(levels)], -1)

        require(
            np.size(levels),
            "no quantiles are asked for; give levels such as [0.1, 0.9]",
        )
        return np.concatenate(self._predict(X, summary, False, **given))
