"""`AdaptiveRegressor`: a distribution that suits the table, with no arguments."""

import dataclasses
import numbers
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ppd_icl.errors import expect, require
from ppd_icl.estimators import storage
from ppd_icl.estimators.arguments import bins_in, count_in
from ppd_icl.estimators.base import Regressor
from ppd_icl.predictor.adaptive.ensemble import Params
from ppd_icl.predictor.adaptive.fit import Parts
from ppd_icl.predictor.adaptive.model import AdaptiveModel, AdaptiveSpec
from ppd_icl.predictor.model import TablePosterior, Target
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.support import limits
from ppd_icl.tables.table import Table


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class AdaptiveRegressor(Regressor[AdaptiveModel]):
    """A predictive distribution whose spread and shape follow the table.

    It averages four Gaussian processes, fits the size of their leave-one-out residuals,
    and takes the distribution's shape from attention to rows with like predictions. So
    it finds skew, heavy tails, ties, limits and several peaks. The features may hold
    dates, categories and missing cells. No answer is certified, since no exact GP is
    its aim.

    Args:
      bins: also give the probabilities of this many bins.
      bin_range: (low, high). By default the labels' range, and as much on each side.
      neighbors: each query attends to this many nearest rows only. By default it
        attends to all, or to 64 if there are over 4,096.
      random_state: a seed, a `numpy.random.RandomState`, or None. It sets the draws of
        hyperparameters and of missing cells.

    Attributes:
      neighbors_: the number in use, or None for all rows.
    """

    bins: int | None = None
    bin_range: tuple[float, float] | None = None
    neighbors: int | None = None
    random_state: int | np.random.RandomState | None = 0

    MODEL, FORMAT = AdaptiveModel, storage.ADAPTIVE

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _parts(self) -> Parts:
        """The model's parts. A study of what they are worth replaces this."""
        return Parts()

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
            target=Target(*bins_in(self.bins, self.bin_range)),
            neighbors=count_in("neighbors", self.neighbors, 1, limits.MAX_NEIGHBORS),
            parts=self._parts(),
            random_state=seed,
        )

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
    def members_(self) -> pd.DataFrame:
        """A row for each member, with its `weight`.

        All share the `bend` of the labels' transform, which is 0 for none, and the
        `tail`, from 0 for a nearly normal one to 1 for Student's t with 3 degrees of
        freedom.
        """
        check_is_fitted(self)
        return self.model_.findings.members

    @property
    def coverage_(self) -> float:
        """The share of the rows inside their 90% interval, when left out."""
        check_is_fitted(self)
        return self.model_.findings.coverage

    def _stored(self) -> tuple[Table, storage.Entries]:
        model = self.model_
        rows = np.arange(len(model.table.y))  # Its file has no row numbers.
        return dataclasses.replace(model.table, rows=rows), {
            "target_name": model.table.target_name,
            "seed": model.seed,
            "neighbors": model.params.neighbors,
            "fitted": storage.pack(**model.params.named()),
        }

    def _restore(self, table: Table, entries: storage.Entries) -> None:
        expect(table.y.shape == (len(table.x),))
        if entries["fitted"] is None:
            self._fit(table)
            return
        params = Params.of(storage.unpack(entries["fitted"]), entries["neighbors"])
        self._keep(AdaptiveModel.read(self.spec_for(), table, entries["seed"], params))
        expect(np.isfinite(self.coverage_))  # This reads the rows, so damage shows now.

    def describe(self) -> str:
        """What the fit found, in four lines: model, target, sd and coverage."""
        check_is_fitted(self)
        return "\n".join(self.model_.describe())

    @property
    def posterior_(self) -> TablePosterior:
        """The fitted model as a JAX function, which `jit`, `vmap` and `grad` can pass.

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
