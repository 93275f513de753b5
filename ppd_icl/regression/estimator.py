"""`PPDRegressor`: the scikit-learn face of the library."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from ppd_icl import constructions, files, limits, naming
from ppd_icl.errors import InputError, require, warn
from ppd_icl.options import Arguments, Options
from ppd_icl.regression import checkups, estimator_file, fitting, observed
from ppd_icl.regression.features import Features
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.joint import Joint, check_draws
from ppd_icl.regression.observed import Observed
from ppd_icl.regression.predictive import Predictive, warn_of
from ppd_icl.tables.schema import Schema, unmasked


class PPDRegressor(RegressorMixin, BaseEstimator, Arguments):
    """A Gaussian process's predictive distribution, from a transformer's forward pass.

    Hyperparameters are in the data's own units. Those left as None are fitted by
    marginal likelihood.

    Args:
      kernel: `rbf`, `matern12`, `matern32`, `matern52`, `linear` or `periodic`; a
        function; or sums and products of names, such as `linear+periodic(time)*rbf`.
      lengthscale: one number, or one for each feature. For dates it is in days.
      amplitude: the function's prior sd.
      noise: the noise's sd, or Student-t's scale. It may be 0 beside error bars.
      prior_mean: of the function. By default the target's average, or else fitted.
        `estimated` is ordinary kriging: the sd includes the doubt about the mean.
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
      period: one for each `periodic` in the kernel. By default it is found.
      anisotropy: `axes` gives each feature a lengthscale, and `none` one to them all.
        `rotated` also fits the axes' directions.

    Attributes:
      lengthscale_, amplitude_, noise_, prior_mean_: given or fitted. A sum has no one
        lengthscale, and its amplitude is that of all terms together.
      hyperparameters_: all that was given or fitted, each term's too, by name.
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
          X: [n, features]. A DataFrame may hold dates, text and categories.
          y: the labels, [n].
          noise_sd: each label's known error bar, [n], in the target's units.
          censored: [n]: −1 where the true value is at most y, 1 where it is at least y,
            and 0 where it is y.
          exposure: for counts, what each one's rate is multiplied by, [n].
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        schema = Schema.of(X)
        data, name = self._observed(X, y, columns, schema), getattr(y, "name", None)
        names = getattr(self, "feature_names_in_", None)
        self._fit(data, Features.of(data.x.shape[1], names, schema, self.lonlat), None)
        self.target_name_ = name if isinstance(name, str) else "y"
        names = {k: getattr(v, "name", None) for k, v in columns.items()}
        self.column_names_ = {k: v for k, v in names.items() if isinstance(v, str)}
        return self

    def _observed(
        self, X: Any, y: Any, columns: dict, schema: Schema, first: int | None = None
    ) -> Observed:
        """`first` is the number of rows before these, or None if they start afresh."""
        require(
            getattr(getattr(y, "dtype", None), "kind", "f") not in "mM",
            "the target holds dates or durations; convert it to numbers, such as days",
        )
        checks = {"dtype": np.float64, "y_numeric": True, "reset": first is None}
        x, labels = validate_data(self, schema.encode(X), unmasked(y), **checks)
        labels = np.array(labels, np.float64)
        assert_all_finite(labels, input_name="y")
        rows = observed.row_names(y, len(x), first or 0)
        return Observed(
            np.array(x), labels, observed.checked_columns(rows, **columns), rows
        )

    def _fit(
        self, data: Observed, features: Features, known: dict[str, Any] | None
    ) -> None:
        options = self._options_for(data.x.shape, data.is_censored, features.schema)
        fitted = fitting.fit(data, features, options, known)
        self._keep(fitted, data, features)
        self.n_fitted_rows_, values = len(data.y), fitted.hyperparameters
        self.hyperparameters_: dict[str, Any] = {
            name: np.array(v)
            if "lengthscale" in name or np.size(v) > 1
            else np.ravel(v).item()
            for name, v in values.items()
        }
        self.lengthscale_: Any = self.hyperparameters_.get("lengthscale")
        total = float(fitted.gps[0].amplitude * fitted.units.y_scale)
        self.amplitude_ = self.hyperparameters_.get("amplitude", total)
        self.noise_: Any = self.hyperparameters_.get("noise")

    def _options_for(
        self,
        shape: Any,
        is_censored: bool,
        schema: Schema,
        neighbors_so_far: int | None = None,
    ) -> Options:
        limits.check_table(*shape)
        options = self._options(shape[0], is_censored, bool(schema.levels))
        if options.neighbors and not (self.neighbors or neighbors_so_far):
            warn(
                f"{shape[0]:,} rows are too many for attention over all pairs, so "
                f"each query attends to its {options.neighbors} nearest, and no answer "
                "is certified; give neighbors to choose their number"
            )
        return options

    def _keep(self, fitted: Fitted, data: Observed, features: Features) -> None:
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
        self.features_, self.prior_mean_ = features, fitted.prior_mean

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

        Args:
          X, y, noise_sd, censored, exposure: the new rows, as for `fit`.
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        if not hasattr(self, "fitted_"):
            return self.fit(X, y, **columns)
        X = self._in_order(X)
        schema = self.features_.schema.extended(X)
        more = self._observed(X, y, columns, schema, len(self.y_train_))
        self._extend(more, self.features_._replace(schema=schema))
        return self

    def _extend(self, more: Observed, features: Features) -> None:
        data = self.observed_.joined(more)
        options = self._options_for(
            data.x.shape, data.is_censored, features.schema, self.neighbors_
        )
        self._keep(fitting.extend(self.fitted_, data, options), data, features)

    def training_table(self) -> tuple[pd.DataFrame, pd.Series]:
        """The rows that predictions are conditioned on, under their names."""
        y = pd.Series(self.y_train_, name=self.target_name_)
        return self.features_.table(self.X_train_), y

    def _in_order(self, X: Any) -> Any:
        names = self.features_.names
        is_named = isinstance(X, pd.DataFrame) and set(names) <= set(X.columns)
        return X[names] if is_named else X

    def _queries(self, X: Any) -> NDArray:
        check_is_fitted(self)
        X = self.features_.schema.encode(self._in_order(X))
        return validate_data(self, X, dtype=np.float64, reset=False)

    def predict_distribution(
        self,
        X: ArrayLike,
        noise_sd: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> Predictive:
        """The whole predictive distribution at each query.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          noise_sd: the error bar that each new label will have, [q]. By default none.
          exposure: for counts, the exposure of each query, [q]. By default 1.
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
        """The predictive mean, [q]; if asked, with the sd or the covariance.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          return_std: also the sd, [q]. It includes the noise, unless `latent`.
          return_cov: also the covariance, [q, q], with the noise likewise.
          exposure: for counts, the exposure of each query, [q]. By default 1.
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
        """Joint draws, [q, n_samples]. With `latent` a column is a surface.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          n_samples: how many to draw.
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
        """Quantiles in the target's units, [q, quantiles].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          quantiles: their levels, from 0 to 1.
          exposure: for counts, the exposure of each query, [q]. By default 1.
        """
        predictive = self.predict_distribution(X, exposure=exposure)
        return np.stack([predictive.quantile(p) for p in np.atleast_1d(quantiles)], 1)

    def discounted_rows(self, below: float = 0.25) -> pd.DataFrame:
        """Under Student-t noise, the rows that the fit treats as outliers.

        Args:
          below: list a row if it counts for less than this share of a usual one.

        Returns:
          The columns `observed`, `fitted` (the function's mean there) and `weight`, the
          least weight first. The index is y's, or the rows' places.
        """
        check_is_fitted(self)
        return checkups.discounted(self.fitted_, self.observed_, below)

    def check_neighbors(self, X: ArrayLike, sample: int = 256) -> pd.DataFrame:
        """How far a sample of these queries' answers move with twice the neighbours.

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          sample: the most queries to try.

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
        if self.fitted_.options.model:
            changes["kernel"] = self.fitted_.options.kernel
        return self._restore(self._saved(), changes)

    def _saved(self) -> estimator_file.Saved:
        params = self.get_params(deep=False) | {
            "checkpoint": self.fitted_.options.model
        }
        rows = self.features_, self.target_name_, self.column_names_, self.observed_
        return estimator_file.Saved(
            params, *rows, self.fitted_.hyperparameters, self.n_fitted_rows_
        )

    @classmethod
    def _restore(cls, saved: estimator_file.Saved, changes: dict[str, Any]) -> Self:
        first, restored = saved.fitted_rows, cls(**saved.params | changes)
        saved.features.describe(restored)
        restored._fit(saved.data.take(slice(first)), saved.features, saved.fitted)
        restored.target_name_ = saved.target_name
        restored.column_names_ = saved.column_names
        if first < len(saved.data.y):
            restored._extend(saved.data.take(slice(first, None)), saved.features)
        return restored

    def save(self, path: files.PathLike) -> None:
        """Writes the fitted model, training rows included, as one JSON file.

        Args:
          path: the file to write.
        """
        check_is_fitted(self)
        estimator_file.write(path, self._saved())

    @classmethod
    def load(
        cls, path: files.PathLike, *, allow: naming.Allowed = None, **changes: Any
    ) -> Self:
        """Reads what `save` wrote, with no new fit.

        Args:
          path: the file.
          allow: as for `load_model`.
          changes: arguments to replace, among those that no fitted value depends on,
            such as `bins`, `latent` or `tolerance`.
        """
        estimator_file.check_changes(changes)
        saved = estimator_file.read(path, allow)
        try:
            return cls._restore(saved, changes)
        except KeyError as name:
            raise InputError(
                f"{path} is damaged: it lacks {name}; fit it again"
            ) from None
