"""`PPDRegressor`: the scikit-learn face of the library."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ppd_icl import constructions, files, limits, naming
from ppd_icl.errors import require, warn
from ppd_icl.options import Arguments, Options
from ppd_icl.regression import checkups, estimator_file, fitting, observed
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.joint import Joint, check_draws
from ppd_icl.regression.observed import Observed
from ppd_icl.regression.predictive import Predictive, warn_of


class PPDRegressor(RegressorMixin, BaseEstimator, Arguments):
    """A Gaussian process's predictive distribution, from a transformer's forward pass.

    Hyperparameters are in the data's own units. Those left as None are fitted by
    marginal likelihood.

    Args:
      kernel: `rbf`, `matern12`, `matern32`, `matern52`, `linear`, or a function.
      lengthscale: one number, or one for each feature.
      amplitude: the function's prior sd.
      noise: the noise's sd, or Student-t's scale. It may be 0 beside error bars.
      prior_mean: of the function. By default the target's average, or else fitted.
      construction: `auto`, `newton_schulz`, `conjugate_gradient`, `momentum`,
        `richardson`, `jacobi`, `mixture`, `expectation_propagation`, or a function
        `(gp, depth) -> Transformer`. `auto` chooses between the first two, and takes
        the second at a given depth or with neighbours. Where there is no closed form
        it takes `expectation_propagation`.
      depth: kernel-attention layers, or `auto` for as many as certify the answer.
      tolerance: on the mean's error in sd, and on the variance's relative error.
      precision: `float32`, `float64`, or `auto` for float32 only where it is safe.
      exact: use the closed form in place of the transformer.
      bins: take all summaries from the bin head, with this many bins.
      bin_range: (low, high). By default it follows from the data.
      target_transform: `log`, for a positive target. Amplitude, noise and prior
        mean then refer to its natural logarithm. It is not named `transform`, which
        scikit-learn would take for a method.
      latent: describe the function without the noise.
      lonlat: two features are longitude and latitude in degrees, found by name or
        else the first two. They share the first lengthscale, in km.
      step, normalize: for `richardson` and `momentum`.
      checkpoint: a trained model, or what `load_model` takes.
      mixture_lengthscales, mixture_noises: the mixture's grid. By default it is
        laid around the fitted values.
      max_fit_rows: the most rows whose joint likelihood the fit works out. Further
        rows enter by the chain rule, or, with no closed form, are left out of the fit.
      likelihood: `normal`, `bernoulli`, `poisson`, `student_t`, a `Likelihood`, or a
        JAX function `log_density(y, f)`. The function is then the log of the odds, or
        of the rate; the amplitude and the prior mean refer to it.
      df: Student-t's degrees of freedom. By default 4.
      neighbors: each query attends to this many nearest rows only. By default it
        attends to all, or to 64 if there are too many.

    Attributes:
      lengthscale_, amplitude_, noise_, prior_mean_: given or fitted.
      neighbors_: the number in use, or None for all rows.
      construction_, precision_: the names of those in use; `exact` for the closed form.
      mixture_: for a mixture, a DataFrame of the settings and their weights.
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        noise_sd: ArrayLike | None = None,
        censored: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Self:
        """Fits the hyperparameters that were not given, and reads the rows.

        Args:
          noise_sd: each label's known error bar, [rows], in the target's units.
          censored: [rows]: −1 where the true value is at most y, 1 where it is at
            least y, and 0 where it is y.
          exposure: for counts, what each one's rate is multiplied by, [rows].
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        return self._fit(X, y, columns, None)

    def _observed(self, X: Any, y: Any, columns: dict, first: int | None) -> Observed:
        """`first` is the number of rows before these, or None if they start afresh."""
        x, labels = validate_data(
            self, X, y, dtype=np.float64, y_numeric=True, reset=first is None
        )
        rows = observed.row_names(y, len(x), first or 0)
        checked = observed.checked_columns(rows, **columns)
        return Observed(np.array(x), np.array(labels, np.float64), checked, rows)

    def _fit(self, X: Any, y: Any, columns: dict, known: dict[str, Any] | None) -> Self:
        data, name = self._observed(X, y, columns, None), getattr(y, "name", None)
        options = self._options_for(data.x.shape, data.is_censored)
        fitted = fitting.fit(data, self._feature_names(), options, known)
        self._keep(fitted, data)
        self.target_name_ = name if isinstance(name, str) else "y"
        names = {k: getattr(v, "name", None) for k, v in columns.items()}
        self.column_names_ = {k: v for k, v in names.items() if isinstance(v, str)}
        self.n_fitted_rows_, values = len(data.y), fitted.hyperparameters
        self.lengthscale_ = values["lengthscale"]
        self.amplitude_ = float(values["amplitude"])
        self.noise_: Any = float(values["noise"]) if "noise" in values else None
        self.prior_mean_ = fitted.units.y_centre
        return self

    def _options_for(
        self, shape: Any, is_censored: bool, neighbors_so_far: int | None = None
    ) -> Options:
        limits.check_table(*shape)
        options = self._options(shape[0], is_censored)
        if options.neighbors and not (self.neighbors or neighbors_so_far):
            warn(
                f"{shape[0]:,} rows are too many for attention over all pairs, so "
                f"each query attends to its {options.neighbors} nearest, and no answer "
                "is certified; give neighbors to choose their number"
            )
        return options

    def _keep(self, fitted: Fitted, data: Observed) -> None:
        """Prepares the solver first, so that a refusal changes nothing."""
        (construction, dtype), options = fitted.prepared.plan.key, fitted.options
        if options.model:
            construction = (
                options.model.architecture.family.construction or construction
            )
        self.construction_ = (
            "exact" if options.exact else constructions.name_of(construction)
        )
        self.precision_, self.mixture_ = dtype.name, fitted.mixture_table()
        self.fitted_, self.observed_, self.neighbors_ = fitted, data, options.neighbors
        self.X_train_, self.y_train_ = data.x, data.y

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        noise_sd: ArrayLike | None = None,
        censored: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Self:
        """Appends rows, at the hyperparameters and the prior mean that it has.

        The first call is a `fit`. By default, and with `exact`, a row costs order n².
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        if not hasattr(self, "fitted_"):
            return self._fit(X, y, columns, None)
        more = self._observed(self._in_order(X), y, columns, len(self.y_train_))
        data = self.observed_.joined(more)
        options = self._options_for(data.x.shape, data.is_censored, self.neighbors_)
        self._keep(fitting.extend(self.fitted_, data, options), data)
        return self

    def _feature_names(self) -> list[str]:
        numbered = [f"x{i}" for i in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", numbered))

    def training_table(self) -> tuple[pd.DataFrame, pd.Series]:
        """The rows that predictions are conditioned on, under their names."""
        X = pd.DataFrame(self.X_train_, columns=self._feature_names())
        return X, pd.Series(self.y_train_, name=self.target_name_)

    def _in_order(self, X: Any) -> Any:
        names = self._feature_names()
        is_named = isinstance(X, pd.DataFrame) and set(names) <= set(X.columns)
        return X[names] if is_named else X

    def _queries(self, X: Any) -> NDArray:
        check_is_fitted(self)
        return validate_data(self, self._in_order(X), dtype=np.float64, reset=False)

    def predict_distribution(
        self,
        X: ArrayLike,
        noise_sd: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Predictive:
        """The whole distribution at each row; columns are matched by name.

        Args:
          noise_sd: the error bar that each new label will have. By default none.
          exposure: that of each new count. By default 1.
        """
        queries = self._queries(X)
        rows = np.arange(len(queries))
        columns = observed.checked_columns(rows, noise_sd=noise_sd, exposure=exposure)
        observed.check_use(columns, self.fitted_.options)
        predictive = self.fitted_.predict(queries, **columns)  # type: ignore[arg-type]
        warn_of(predictive.doubts())
        return predictive

    def _joint(self, X: ArrayLike) -> Joint:
        queries = self._queries(X)
        joint = self.fitted_.predict_joint(queries)
        warn_of(joint.marginals.doubts())
        return joint

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        exposure: ArrayLike | None = None,
    ) -> Any:
        """The predictive mean, [rows]; if asked, with the sd or the covariance.

        Args:
          return_std: also the sd, [rows]. It includes the noise, unless `latent`.
          return_cov: also the covariance, [rows, rows], with the noise likewise.
          exposure: as for `predict_distribution`.
        """
        require(
            not (return_std and return_cov),
            "return_std and return_cov exclude each other; ask for one",
        )
        if return_cov:
            require(exposure is None, "a covariance takes no exposure; leave it out")
            joint = self._joint(X)
            return joint.marginals.mean, joint.covariance
        predictive = self.predict_distribution(X, exposure=exposure)
        return (predictive.mean, predictive.sd) if return_std else predictive.mean

    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0
    ) -> NDArray:
        """Joint draws, [rows, n_samples]. With `latent` a column is a surface.

        Args:
          random_state: a seed, a `numpy.random.RandomState`, or None.
        """
        check_draws(n_samples)
        return self._joint(X).sample(n_samples, random_state)

    def predict_quantiles(
        self,
        X: ArrayLike,
        quantiles: ArrayLike = (0.05, 0.5, 0.95),
        exposure: ArrayLike | None = None,
    ) -> NDArray:
        """[rows, quantiles]."""
        predictive = self.predict_distribution(X, exposure=exposure)
        return np.stack([predictive.quantile(p) for p in np.atleast_1d(quantiles)], 1)

    def discounted_rows(self, below: float = 0.25) -> pd.DataFrame:
        """Under Student-t noise, the rows that count for less than this share of a row.

        Returns:
          The columns `observed`, `fitted` (the function's mean there) and `weight`, the
          least weight first. The index is y's, or the rows' places.
        """
        check_is_fitted(self)
        return checkups.discounted(self.fitted_, self.observed_, below)

    def check_neighbors(self, X: ArrayLike, sample: int = 256) -> pd.DataFrame:
        """How far a sample of these queries' answers move with twice the neighbours.

        Returns:
          The `median`, `q95` and `max` of two columns: `mean`, the mean's move in sd,
          and `sd`, the sd's relative change.
        """
        queries = self._queries(X)
        return checkups.doubled(self.fitted_, queries, sample)

    def exact_twin(self) -> Self:
        """The closed form in float64, with no bins, for the same hyperparameters.

        With neighbours it is that of each query's own rows.
        """
        check_is_fitted(self)
        require(
            self.fitted_.options.has_closed_form,
            "there is no closed form under this likelihood, or with censored labels; "
            "`validate` checks such a model",
        )
        changes: dict[str, Any] = dict.fromkeys(("bins", "bin_range", "checkpoint"))
        changes |= {"exact": True, "precision": "float64", "neighbors": self.neighbors_}
        changes["kernel"] = self.fitted_.options.kernel
        return self._restore(self._saved(), changes)

    def _saved(self) -> estimator_file.Saved:
        params = self.get_params(deep=False) | {
            "checkpoint": self.fitted_.options.model
        }
        names = getattr(self, "feature_names_in_", None)
        rows = names, self.target_name_, self.column_names_, self.observed_
        return estimator_file.Saved(
            params, *rows, self.fitted_.hyperparameters, self.n_fitted_rows_
        )

    @classmethod
    def _restore(cls, saved: estimator_file.Saved, changes: dict[str, Any]) -> Self:
        def inputs(part: Observed) -> tuple[Any, pd.Series, dict[str, Any]]:
            names = saved.feature_names
            X = part.x if names is None else pd.DataFrame(part.x, columns=names)
            return X, pd.Series(part.y, part.rows, name=saved.target_name), part.columns

        first, restored = saved.fitted_rows, cls(**saved.params | changes)
        restored._fit(*inputs(saved.data.take(slice(first))), saved.fitted)
        restored.column_names_ = saved.column_names
        if first < len(saved.data.y):
            X, y, columns = inputs(saved.data.take(slice(first, None)))
            restored.partial_fit(X, y, **columns)
        return restored

    def save(self, path: files.PathLike) -> None:
        """Writes the fitted model, training rows included, as one JSON file."""
        check_is_fitted(self)
        estimator_file.write(path, self._saved())

    @classmethod
    def load(
        cls, path: files.PathLike, *, allow: naming.Allowed = None, **changes: Any
    ) -> Self:
        """Reads what `save` wrote, with no new fit.

        Args:
          allow: as for `load_model`.
          changes: arguments to replace, among those that no fitted value depends
            on, such as `bins`, `latent` or `tolerance`.
        """
        estimator_file.check_changes(changes)
        return cls._restore(estimator_file.read(path, allow), changes)
