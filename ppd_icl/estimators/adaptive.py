"""`AdaptiveRegressor`: a distribution that suits the table, with no arguments."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ppd_icl.adaptive.design import Design
from ppd_icl.adaptive.labels import Labels
from ppd_icl.errors import expect, require, warn
from ppd_icl.estimators import (
    adaptive_file,
    answers,
    diagnostics,
    ensemble,
    findings,
    storage,
)
from ppd_icl.estimators.adaptive_file import Saved
from ppd_icl.estimators.bin_range import around_range
from ppd_icl.estimators.observed import (
    Observed,
    Tabular,
    all_or_nothing,
    arguments_of,
    quantiles_of,
    target_names,
)
from ppd_icl.estimators.options import NEIGHBORS, Arguments, Options
from ppd_icl.estimators.predictive import Predictive, warn_of
from ppd_icl.support import files, limits
from ppd_icl.tables.schema import Features, Schema
from ppd_icl.tables.units import is_constant

# With more rows than these, each query attends to its neighbours only.
DENSE_ROWS = 4096

# What a saved model can be given anew.
_CHANGEABLE = {"bins", "bin_range"}


def _warn_about_labels(data: Observed) -> None:
    y = data.y
    row = abs(y - np.median(y)).argmax()
    rest = np.delete(y, row)
    if is_constant(y):
        warn(
            "the target is constant, so that constant is predicted, and its sd means "
            "nothing"
        )
    elif np.isin(y, (0, 1)).all():
        warn(
            "the target is all 0 and 1, and this gives no class probabilities; use "
            "likelihood=bernoulli in place of adaptive, or PPDClassifier"
        )
    elif len(y) >= 10 and np.ptp(y) > 100 * np.ptp(rest):
        warn(
            f"the label {y[row]:g} in row {data.rows[row]} lies over 100 times as far "
            "out as the others spread, and blurs all answers; correct or remove it"
        )


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class AdaptiveRegressor(Tabular):
    """A predictive distribution whose spread, skew and tails follow the table.

    It mixes three Gaussian processes, each with its own kernel and transform of the
    labels, and each with attention to its own leave-one-out residuals. On few rows each
    also averages over its hyperparameters. The features may hold dates, categories and
    missing cells. No answer is certified, since no exact GP is its aim.

    Args:
      bins: also give the probabilities of this many bins.
      bin_range: (low, high). By default the labels' range, and as much on each side.
      neighbors: each query attends to this many nearest rows only. By default it
        attends to all, or to 64 if there are over 4,096.
      random_state: a seed, a `numpy.random.RandomState`, or None. It sets the draws of
        hyperparameters and of missing cells.

    Attributes:
      members_: a DataFrame with each member's `weight`; the `bend` of its transform,
        which is 0 for none; and its `tail`, from 0 for a normal to about 1.
      coverage_: the share of the rows inside their 90% interval, when left out.
      neighbors_: the number in use, or None for all rows.
    """

    bins: int | None = None
    bin_range: tuple[float, float] | None = None
    neighbors: int | None = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _options(self) -> Options:
        """The plain estimator's, which has checks for the arguments that both take."""
        seed = self.random_state
        require(
            isinstance(seed, np.random.RandomState | None)
            or (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32),
            f"random_state is {seed}; use None, or a whole number from 0 to 4294967295",
        )
        return Arguments(
            bins=self.bins, bin_range=self.bin_range, neighbors=self.neighbors
        )._options()

    @property
    def _fitted_options(self) -> Options:
        return type(self)(**self._saved.params)._options()

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the members, their attention to residuals, and their weights.

        Args:
          X: [n, features], with NaN where a cell is missing. A DataFrame may hold
            dates, text and categories.
          y: the labels, [n].
        """
        with all_or_nothing(self):
            schema = Schema.of(X)
            data = self._observed(X, y, {}, schema)
            require(
                data.y.ndim == 1,
                "the adaptive estimator takes one target; fit one for each",
            )
            column_or_1d(y, warn=True)
            names = getattr(self, "feature_names_in_", None)
            features = Features.of(data.x.shape[1], names, schema, False)
            self._fit(data, features, target_names(y, data.y))
        return self

    def _fit(self, data: Observed, features: Features, target_name: str) -> None:
        n, count = len(data.y), self._options().neighbors
        limits.check_table(*data.x.shape)
        require(n > 1, "one row (1 sample) is too few to fit; add rows")
        if count is None or count >= n - 1:
            count = NEIGHBORS if n > DENSE_ROWS else None
        _warn_about_labels(data)
        if count:
            diagnostics.warn_if_crowded(data.x, count)
        seed = int(check_random_state(self.random_state).randint(2**31))
        rng = np.random.default_rng(seed)
        design = Design.of(data.x, list(features.schema.levels), rng)
        fitted = self._ensemble(design, Labels(data.y), count, seed)
        params = arguments_of(self)
        if not isinstance(self.random_state, numbers.Integral):
            params["random_state"] = None
        self._keep(Saved(params, features, target_name, fitted))

    def _ensemble(
        self, design: Design, labels: Labels, neighbors: int | None, seed: int
    ) -> ensemble.Ensemble:
        """A study of the parts replaces this."""
        return ensemble.fit(design, labels, neighbors, seed)

    def _keep(self, saved: Saved) -> None:
        first, options = saved.ensemble.first, self._options()
        x, y, edges = first.design.x, first.labels.y, None
        if options.bins:
            ends: Any = options.bin_range
            is_floored = first.labels.below_zero[0] < 1
            ends = (
                around_range(*first.labels.range, is_floored) if ends is None else ends
            )
            edges = np.linspace(ends[0], ends[1], options.bins + 1)
        self._findings = found = findings.of(saved.ensemble)
        self._saved, self._edges = saved, edges
        self.members_, self.coverage_ = found.members, found.coverage
        self.features_, self.target_name_ = saved.features, saved.target_name
        self.X_train_, self.y_train_, self.neighbors_ = x, y, first.neighbors
        self.observed_, self.column_names_ = Observed(x, y, {}, np.arange(len(y))), {}
        saved.features.describe(self)

    def describe(self) -> str:
        """In four lines: the members' weights, the transform, noise and coverage."""
        check_is_fitted(self)
        return findings.in_words(self._findings, self._saved.ensemble)

    def _predictive(self, distribution: Any) -> Predictive:
        members, parts = self._saved.ensemble.members, distribution.parts
        answered = np.isfinite(parts.centre + parts.scale).all(1)
        # The members run side by side, and the attention to residuals is one layer.
        counts = np.max([member.reader.counts() for member in members], 0) + 1
        depth, layers = (np.full(len(answered), count) for count in counts)
        unbounded = np.full(len(answered), np.inf), np.zeros_like(answered)
        binned = answers.integrated(distribution, self._edges)
        return Predictive(
            distribution, False, answered, *unbounded, depth, layers, answered, binned
        )

    def _answer(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        **columns: NDArray,
    ) -> Predictive:
        return self._predictive(self._saved.ensemble.predict(queries, advance))

    def _left_out(self) -> tuple[Predictive, NDArray]:
        """Some rows, each as the others predict it; and their labels."""
        distribution, y = self._saved.ensemble.left_out()
        return self._predictive(distribution), y

    def predict_distribution(self, X: ArrayLike) -> Predictive:
        """The whole predictive distribution at each query.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
        """
        predictive = self._answer(self._queries(X))
        warn_of(predictive.doubts())
        return predictive

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """The predictive mean, [q]; if asked, with the sd.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          return_std: also the sd, [q]. It includes the noise.
        """
        predictive = self.predict_distribution(X)
        return (predictive.mean, predictive.sd) if return_std else predictive.mean

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> NDArray:
        """Quantiles in the target's units, [q, quantiles].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          quantiles: their levels, from 0 to 1.
        """
        return quantiles_of(self.predict_distribution(X), quantiles)

    def save(self, path: files.PathLike) -> None:
        """Writes the fitted model, training rows included, as one JSON file.

        Args:
          path: the file to write.
        """
        check_is_fitted(self)
        adaptive_file.write(path, self._saved)

    @classmethod
    def load(cls, path: files.PathLike, **changes: Any) -> Self:
        """Reads what `save` wrote, with no new fit. The file can name no code.

        Args:
          path: the file.
          changes: a new `bins` or `bin_range`.
        """
        fixed = sorted(changes.keys() - _CHANGEABLE)
        require(
            not fixed,
            f"a saved adaptive model takes no {', '.join(fixed)}; change only bins and "
            "bin_range, or fit again",
        )
        saved = adaptive_file.read(path)
        with files.damage_reported(path, storage.CURE):
            expect(saved.params.keys() == cls().get_params().keys())
            restored = cls(**saved.params | changes)
            restored._keep(saved._replace(params=saved.params | changes))
        return restored
