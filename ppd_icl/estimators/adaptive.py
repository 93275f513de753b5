"""`AdaptiveRegressor`: a distribution that suits the table, with no arguments."""

import collections
import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from ppd_icl.errors import expect, require, warn
from ppd_icl.estimators import (
    adaptive_file,
    answers,
    diagnostics,
    findings,
    in_jax,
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
from ppd_icl.predictor.adaptive.encoder import Encoder
from ppd_icl.predictor.adaptive.fit import Parts
from ppd_icl.predictor.adaptive.histogram import Histogram
from ppd_icl.predictor.adaptive.model import BATCH, FittedTable, TablePosterior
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
    elif len(y) >= 10 and np.ptp(y) > 100 * np.ptp(rest):
        warn(
            f"the label {y[row]:g} in row {data.rows[row]} lies over 100 times as far "
            "out as the others spread, and blurs all answers; correct or remove it"
        )


def _encoder(saved: Saved, neighbors: int | None) -> Encoder:
    """A table with neighbours may have millions of rows, so it gets little padding."""
    assert saved.seed is not None
    found = Encoder(saved.x, saved.y, list(saved.features.schema.levels), saved.seed)
    return dataclasses.replace(found, unit=8) if neighbors else found


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class AdaptiveRegressor(Tabular):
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
      members_: a DataFrame with each member's `weight`. All share the `bend` of the
        labels' transform, which is 0 for none, and the `tail`, from 0 for a nearly
        normal one to 1 for Student's t with 3 degrees of freedom.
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
        return type(self)(**self._saved.arguments)._options()

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the members, the spread, and the weights of the members and the heads.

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
        arguments = arguments_of(self)
        if not isinstance(self.random_state, numbers.Integral):
            arguments["random_state"] = None
        saved = Saved(arguments, features, target_name, data.x, data.y, seed, None)
        table = FittedTable.of(self._spec(count), _encoder(saved, count))
        self._keep(saved._replace(fitted=table.params), table)

    def _spec(self, neighbors: int | None) -> Parts:
        """The model's parts. A study of what they are worth replaces this."""
        return Parts(neighbors=neighbors)

    def _keep(self, saved: Saved, table: FittedTable) -> None:
        x, y, edges, options = saved.x, saved.y, None, self._options()
        if options.bins:
            scale, given = table.encoder.rows.scale, options.bin_range
            around = around_range(scale.low, scale.span, y.min() >= 0)
            ends = around if given is None else given
            edges = np.linspace(ends[0], ends[1], options.bins + 1)
        self._findings = found = findings.of(table)
        self._saved, self._table, self._edges = saved, table, edges
        self._functions: dict[np.dtype, TablePosterior] = {}
        self.members_, self.coverage_ = found.members, found.coverage
        self.features_, self.target_name_ = saved.features, saved.target_name
        self.X_train_, self.y_train_, self.neighbors_ = x, y, table.params.neighbors
        self.observed_, self.column_names_ = Observed(x, y, {}, np.arange(len(y))), {}
        saved.features.describe(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays."""
        state = super().__getstate__()
        return state | {"_functions": {}} if "_functions" in state else state

    def describe(self) -> str:
        """What the fit found, in four lines: model, target, sd and coverage."""
        check_is_fitted(self)
        return findings.in_words(self._findings, self._table)

    @property
    def posterior_(self) -> TablePosterior:
        """The fitted model as a JAX function, which `jit`, `vmap` and `grad` can pass.

        It takes features [q, d] as `X_train_` has them, with no number missing. It
        gives a distribution with `mean`, `sd`, `variance`, `quantile`, `cdf`,
        `survival`, `log_density` and `crps`, in the target's units. It has the
        precision that JAX is in, and is refused if float32 would change the answers.
        """
        check_is_fitted(self)
        if (dtype := in_jax.precision()) not in self._functions:
            with jax.core.eval_context():  # The first use may be inside a user's `jit`.
                function = self._table.posterior(dtype)
                if dtype == np.float32:
                    x = in_jax.trials(self._table.encoder.completed(), self.features_)
                    found, own = jax.device_get(function(x)), self._table.predict(x)
                    in_jax.require_close(found, own, dtype, self._fitted_options)
            self._functions[dtype] = function
        return self._functions[dtype]

    def _predictive(self, distribution: Histogram) -> Predictive:
        answered = np.isfinite(distribution.mean)
        depth, layers = (np.full(len(answered), n) for n in self._table.counts())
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
        return self._predictive(self._table.predict(queries, advance))

    def _left_out(self) -> tuple[Predictive, NDArray]:
        """Some rows, each as the others predict it; and their labels."""
        distribution, y = self._table.left_out()
        return self._predictive(distribution), y

    def _summaries(
        self, X: ArrayLike, summary: Callable[[Predictive], NDArray]
    ) -> NDArray:
        """A summary of each query, in batches, since whole distributions are large."""
        x, parts, doubts = self._queries(X), [], collections.Counter[str]()
        for batch in np.split(x, range(BATCH, len(x), BATCH)):
            parts.append(summary(predictive := self._answer(batch)))
            doubts += predictive.doubts()
        warn_of(doubts)
        return np.concatenate(parts)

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
        mean, sd = self._summaries(X, lambda p: np.column_stack([p.mean, p.sd])).T
        return (mean, sd) if return_std else mean

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> NDArray:
        """Quantiles in the target's units, [q, quantiles].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          quantiles: their levels, from 0 to 1.
        """
        return self._summaries(X, lambda found: quantiles_of(found, quantiles))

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

        A file of version 1 holds an earlier model. Its rows are fitted again, with a
        warning.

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
            expect(saved.arguments.keys() == cls().get_params().keys())
        saved = saved._replace(arguments=saved.arguments | changes)
        restored = cls(**saved.arguments)
        if saved.fitted:
            encoder = _encoder(saved, saved.fitted.neighbors)
            restored._keep(saved, FittedTable(encoder, saved.fitted))
            return restored
        data = Observed(saved.x, saved.y, {}, np.arange(len(saved.y)))
        restored._fit(data, saved.features, saved.target_name)
        warn(
            f"{path} holds an earlier model, so its {len(saved.y):,} rows were fitted "
            "again, and the answers differ; save it again to keep this fit"
        )
        return restored
