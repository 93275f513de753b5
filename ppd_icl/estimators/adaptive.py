"""`AdaptiveRegressor` and `AdaptiveClassifier`, which need no arguments."""

import dataclasses
import numbers
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ppd_icl.errors import expect, require
from ppd_icl.estimators import storage
from ppd_icl.estimators.arguments import bins_in, count_in
from ppd_icl.estimators.base import Classifier, OneModel, Regressor
from ppd_icl.predictor.adaptive import archive, class_model
from ppd_icl.predictor.adaptive.candidates import Parts
from ppd_icl.predictor.adaptive.class_model import ClassModel
from ppd_icl.predictor.adaptive.model import AdaptiveModel, AdaptiveSpec
from ppd_icl.predictor.explanation import Explanation
from ppd_icl.predictor.model import TablePosterior, Target
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.support import limits
from ppd_icl.support.arrays import named
from ppd_icl.tables.table import Table


class Adaptive(OneModel[AdaptiveModel]):
    """What the two adaptive estimators share: their checks, files and explanations."""

    MODEL: ClassVar[type[AdaptiveModel]]
    neighbors: int | None
    random_state: int | np.random.RandomState | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _parts(self) -> Parts:
        raise NotImplementedError

    def _target(self) -> Target:
        return Target()

    def spec_for(self, table: Table | None = None) -> AdaptiveSpec:
        seed = self.random_state
        require(
            isinstance(seed, np.random.RandomState | None)
            or (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32),
            f"random_state is {seed}; use None, or a whole number from 0 to 4294967295",
        )
        if table:
            limits.check_table(*table.x.shape)
        return AdaptiveSpec(
            target=self._target(),
            neighbors=count_in("neighbors", self.neighbors, 1, limits.MAX_NEIGHBORS),
            parts=self._parts(),
            random_state=seed,
        )

    def _stored(self) -> tuple[Table, storage.Entries]:
        model = self.model_
        return model.table, {
            "target_name": model.table.target_name,
            "seed": model.seed,
            "seasons": model.seasons,
            "neighbors": model.params.neighbors,
            "fitted": storage.pack(**named(model.params)),
        }

    def _restore(self, table: Table, entries: storage.Entries) -> None:
        expect(table.y.shape == (len(table.x),))
        if entries["fitted"] is None:
            self._fit(table)
            return
        arrays = storage.unpack(entries["fitted"])
        params: Any = archive.restored(self.MODEL.PARAMS, arrays)
        params = dataclasses.replace(params, neighbors=entries["neighbors"])
        seasons = tuple(map(tuple, entries["seasons"]))
        found = table, entries["seed"], seasons, params
        self._keep(self.MODEL.read(self.spec_for(), *found))
        # This reads the rows, so damage shows now.
        expect(self.model_.predict(table.x[:1]).answered.all())

    @property
    def members_(self) -> pd.DataFrame:
        """A row for each member, with its `weight`.

        In a regressor, all members share two more values. `bend` is the strength of
        the labels' transform, or 0 for none. `tail` runs from 0 for nearly normal tails
        to 1 for those of Student's t with 3 degrees of freedom.
        """
        check_is_fitted(self)
        return self.model_.members

    @property
    def feature_importances_(self) -> NDArray:
        """How far the answers move with each feature, [features]. They sum to 1.

        They are worked out at the first use, from 256 queries for each feature.
        """
        check_is_fitted(self)
        return self.model_.importances

    def describe(self) -> str:
        """What the fit found, in a few lines: the model, the target and a score."""
        check_is_fitted(self)
        return "\n".join(self.model_.describe())

    def explain(self, X: ArrayLike, rows: int = 10) -> Explanation:
        """The training rows that each answer leans on, and each feature's share in it.

        The answer is a regressor's mean, or the probability of the likeliest class. A
        query costs about 32 predictions for each feature.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          rows: the most rows to list for each query.

        Returns:
          `rows`, with the `weight` that the attention gives each; `shares`, a DataFrame
          [q, features] of Shapley values; and `baseline`, [q], which they are added to.
        """
        x, count = self._queries(X), count_in("rows", rows, 1, limits.MAX_ROWS)
        return self.model_.explain(x, count or limits.MAX_ROWS)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class AdaptiveRegressor(Adaptive, Regressor[AdaptiveModel]):
    """A predictive distribution whose spread and shape follow the table.

    It averages four Gaussian processes, fits the size of their leave-one-out residuals,
    and takes the distribution's shape from attention to rows with similar predictions.
    So it finds skew, heavy tails, ties, limits and several peaks. The features may hold
    dates, categories and missing cells. Dates add yearly, weekly and daily cycles. No
    prediction is certified, since the model approximates no single GP.

    Args:
      bins: also give the probabilities of this many bins.
      bin_range: (low, high). By default the labels' range, and as much on each side.
      neighbors: each query attends to this many nearest rows only. By default it
        attends to all. Above 4,096 rows it attends to a block of nearby ones; or to 64,
        with at most three features or over about 200,000 rows.
      random_state: a seed, a `numpy.random.RandomState`, or None. It sets the draws of
        hyperparameters and of missing cells.

    Attributes:
      neighbors_: the number in use, or None.
    """

    bins: int | None = None
    bin_range: tuple[float, float] | None = None
    neighbors: int | None = None
    random_state: int | np.random.RandomState | None = 0

    MODEL, FORMAT = AdaptiveModel, storage.ADAPTIVE

    def _parts(self) -> Parts:
        """The model's parts. A study of what they are worth replaces this."""
        return Parts()

    def _target(self) -> Target:
        return Target(*bins_in(self.bins, self.bin_range))

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the members, the spread, and the weights of the members and the heads.

        Args:
          X: [n, features], with NaN where a cell is missing. A DataFrame may hold
            dates, text and categories.
          y: the labels, [n].
        """
        with self._all_or_nothing():
            if (table := self.table_of(X, y)).y.ndim == 1:
                column_or_1d(y, warn=True)
            self._fit(table)
        return self

    @property
    def coverage_(self) -> float:
        """The share of the rows inside their 90% interval, when left out."""
        check_is_fitted(self)
        return self.model_.coverage

    @property
    def posterior_(self) -> TablePosterior:
        """The fitted model as a JAX function, for use under `jit`, `vmap` and `grad`.

        It takes features [q, d] as `X_train_` has them, with no number missing. It
        gives a distribution with `mean`, `sd`, `variance`, `quantile`, `cdf`,
        `survival`, `log_density` and `crps`, in the target's units. It has the
        precision that JAX is in, and is refused if float32 would change the answers.
        """
        check_is_fitted(self)
        return self.model_.posterior()

    def predict_distribution(self, X: ArrayLike) -> Predictive:
        """The whole predictive distribution at each query.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        return self._distribution(X)

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """The predictive mean, [q]; if asked, with the sd.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          return_std: also the sd, [q]. It includes the noise.
        """
        return self._moments(X, return_std)

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> NDArray:
        """Quantiles in the target's units, [q, quantiles].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          quantiles: their levels, from 0 to 1.
        """
        return self._quantiles(X, quantiles)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class AdaptiveClassifier(Adaptive, Classifier):
    """Probabilities for 2 to 100 classes, from the members of `AdaptiveRegressor`.

    One Gaussian process is fitted to one-hot labels, and three to the log odds. Their
    logits are weighed by the log loss of rows that are left out. The features may hold
    dates, categories and missing cells.

    Args:
      neighbors: as for `AdaptiveRegressor`.
      random_state: a seed, a `numpy.random.RandomState`, or None. It sets how missing
        cells are filled.

    Attributes:
      classes_: the labels, sorted.
      neighbors_: the number in use, or None.
    """

    neighbors: int | None = None
    random_state: int | np.random.RandomState | None = 0

    MODEL, FORMAT = ClassModel, storage.ADAPTIVE_CLASSIFIER

    def _parts(self) -> Parts:
        return class_model.PARTS

    def _keep(self, model: AdaptiveModel) -> None:
        super()._keep(model)
        assert model.table.classes is not None
        self.classes_ = model.table.classes

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the members and their weights.

        Args:
          X: [n, features], with NaN where a cell is missing. A DataFrame may hold
            dates, text and categories.
          y: any labels that can be sorted, [n].
        """
        with self._all_or_nothing():
            self._fit(self.table_of(X, y))
        return self

    def predict_log_proba(self, X: ArrayLike) -> NDArray:
        """The natural log of `predict_proba`, [q, classes].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        return np.log(np.vstack(self._predict(X, lambda found: found.probabilities)))
