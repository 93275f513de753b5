"""`PPDRegressor`: the scikit-learn face of the library."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import MultiOutputMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from ppd_icl import constructions
from ppd_icl.errors import require, warn
from ppd_icl.estimators import in_jax, observed, sensitivity, storage
from ppd_icl.estimators.fitted import Fitted, extend, fit_table
from ppd_icl.estimators.joint import Joint, check_draws
from ppd_icl.estimators.observed import Observed, Tabular, all_or_nothing, target_names
from ppd_icl.estimators.options import Arguments, Options
from ppd_icl.estimators.predictive import Predictive, warn_of
from ppd_icl.fit.space import role_of
from ppd_icl.support import files, limits, naming
from ppd_icl.tables.schema import Features, Schema, familiar
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer


class PPDRegressor(MultiOutputMixin, Tabular, Arguments):
    """A Gaussian process's predictive distribution, from a transformer's forward pass.

    Hyperparameters are in the data's own units. Those left as None are fitted by
    marginal likelihood.

    Args:
      kernel: `rbf`, `matern12`, `matern32`, `matern52`, `linear` or `periodic`; a
        function; or sums and products of names, such as `linear+periodic(time)*rbf`.
      lengthscale: one number, or one for each feature. For dates it is in days.
      amplitude: the function's prior sd.
      noise: the noise's sd, Student-t's scale, or the negative binomial's 1/√size.
        Give 0 for a function with no noise. It is then held at 10⁻⁴ amplitudes, unless
        each row has an error bar.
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
      checkpoint: a trained model, a `pfn` or a module too; or what `load_model` takes.
      mixture_lengthscales, mixture_noises: the mixture's grid. By default it is
        laid around the fitted values.
      max_fit_rows: the most rows whose joint likelihood the fit works out. Further
        rows enter by the chain rule, or, with no closed form, are left out of the fit.
      likelihood: `normal`, `bernoulli`, `poisson`, `negative_binomial`, `student_t`, a
        `Likelihood`, or a JAX function `log_density(y, f)`. The function is then the
        log of the odds, or of the rate; the amplitude and the prior mean refer to it.
      df: Student-t's degrees of freedom. By default 4.
      neighbors: each query attends to this many nearest rows only. By default it
        attends to all, or to 64 if there are too many.
      period: one for each `periodic` in the kernel. By default it is found.
      anisotropy: `axes` gives each feature a lengthscale, and `none` one to them all.
        `rotated` also fits the axes' directions.
      warm_start: `fit` starts from the last fit's hyperparameters alone, which is
        faster when the rows have changed little. With other features it starts afresh.

    Attributes:
      lengthscale_, amplitude_, noise_, prior_mean_: given or fitted. A sum has no one
        lengthscale, and its amplitude is that of all terms together. With k targets,
        the last three are [k].
      hyperparameters_: all that was given or fitted, each term's too, by name.
      neighbors_: the number in use, or None for all rows.
      construction_, precision_: the names of those in use; `exact` for the closed form,
        and `network` for a `pfn` or a module.
      mixture_: for a mixture, a DataFrame of the settings and their weights.
    """

    # scikit-learn's metadata routing sends each row's columns along with the row.
    __metadata_request__fit = dict.fromkeys(observed.COLUMNS, True)
    __metadata_request__partial_fit = __metadata_request__fit
    __metadata_request__predict = __metadata_request__score = {"exposure": True}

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
          y: the labels, [n]; or [n, k] for k targets, which share the kernel and one
            reading of the rows.
          noise_sd: each label's known error bar, [n], in the target's units.
          censored: [n]: −1 where the true value is at most y, 1 where it is at least y,
            and 0 where it is y.
          exposure: for counts, what each one's rate is multiplied by, [n].
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        with all_or_nothing(self):
            schema = Schema.of(X)
            data = self._observed(X, y, columns, schema)
            names = getattr(self, "feature_names_in_", None)
            features = Features.of(data.x.shape[1], names, schema, self.lonlat)
            self._fit(data, features, None)
            self.target_name_ = target_names(y, data.y)
            names = {k: getattr(v, "name", None) for k, v in columns.items()}
            self.column_names_ = {k: v for k, v in names.items() if isinstance(v, str)}
        return self

    def _fit(
        self, data: Observed, features: Features, known: dict[str, Any] | None
    ) -> None:
        options = self._options_for(data.x.shape, data.is_censored, features.schema)
        if known is None:
            self._warn_if_ignored()
        is_warm = self.warm_start and hasattr(self, "fitted_")
        earlier = self.fitted_.hyperparameters if is_warm else None
        fitted = fit_table(data, features, options, known, earlier)
        self._keep(fitted, data, features)
        # With neighbours, each row would cost as much as a query.
        if known is None and options.likelihood.weight and not options.neighbors:
            sensitivity.warn_if_clustered(fitted, data)
        self._fitted_with = observed.arguments_of(self)
        self.n_fitted_rows_, ratios = len(data.y), fitted.units.ratios

        def shown(name: str, value: Any) -> Any:
            if role_of(name) in ("amplitude", "noise"):
                value = ratios * np.ravel(value)[0]
            is_vector = "lengthscale" in name or np.size(value) > 1
            return np.array(value) if is_vector else np.ravel(value).item()

        self.hyperparameters_: dict[str, Any] = {
            name: shown(name, value) for name, value in fitted.hyperparameters.items()
        }
        self.lengthscale_: Any = self.hyperparameters_.get("lengthscale")
        total = shown("amplitude", fitted.gps[0].amplitude * fitted.units.y_scale)
        self.amplitude_ = self.hyperparameters_.get("amplitude", total)
        self.noise_: Any = self.hyperparameters_.get("noise")

    def _warn_if_ignored(self) -> None:
        if self.exact and self.depth != "auto":
            warn("the closed form has no layers, so depth is ignored; leave one out")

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
        build = construction.build
        name = constructions.NAMES.get(build) or naming.name_of(build)
        self.construction_ = "exact" if options.exact else name
        if options.has_network:
            self.construction_ = "network"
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
        """Appends rows, at the last fit's arguments, hyperparameters and prior mean.

        The first call is a `fit`. By default, and with `exact`, a row costs order n².

        Args:
          X, y, noise_sd, censored, exposure: the new rows, as for `fit`.
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        if not hasattr(self, "fitted_"):
            return self.fit(X, y, **columns)
        X, names = self._in_order(X), np.atleast_1d(self.target_name_).tolist()
        y = familiar(y)
        if isinstance(y, pd.DataFrame) and set(names) == set(y.columns):
            y = y[names]
        schema = self.features_.schema.extended(X)
        more = self._observed(X, y, columns, schema, len(self.y_train_))
        with all_or_nothing(self):
            self._extend(more, self.features_._replace(schema=schema))
        return self

    def _extend(self, more: Observed, features: Features) -> None:
        data = self.observed_.joined(more)
        options = PPDRegressor(**self._fitted_with)._options_for(
            data.x.shape, data.is_censored, features.schema, self.neighbors_
        )
        self._keep(extend(self.fitted_, data, options), data, features)

    @property
    def posterior_(self) -> in_jax.InUnits:
        """A JAX function from features, [q, d], to a `Normal`, in the data's units.

        It is a pytree, and works under `jit`, `vmap` and `grad`. It describes the
        label; log y under the log transform; and f under `latent` or another
        likelihood. It works in the precision that JAX is in, and refuses float32 if
        that is not within the tolerance. It gives no bins and no certificate.
        """
        check_is_fitted(self)
        return in_jax.posterior(self.fitted_, self.X_train_, self.features_)

    @property
    def weights_(self) -> Transformer:
        """The transformer that `posterior_` runs. It works in standard units."""
        check_is_fitted(self)
        return in_jax.weights(self.fitted_)

    @property
    def context_(self) -> Context:
        """The rows as `weights_` reads them, for `condition`, `forward` and `trace`."""
        check_is_fitted(self)
        return in_jax.context(self.fitted_)

    def __dir__(self) -> list[str]:
        """A notebook's display reads all that is listed, and these three cost work."""
        names = set(object.__dir__(self)) - {"posterior_", "weights_", "context_"}
        return [name for name in names if hasattr(self, name)]

    @property
    def _fitted_options(self) -> Options:
        return self.fitted_.options

    def _answer(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        **columns: NDArray,
    ) -> Predictive:
        return self.fitted_.predict(queries, advance, **columns)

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
        observed.check_order(X, noise_sd=noise_sd, exposure=exposure)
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

        With k targets, each has one more axis at its end, of length k.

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

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
    ) -> float:
        """R² of the predictive mean.

        Args:
          X, y: the rows to score, as for `fit`.
          sample_weight: each row's weight in the score, [q].
          exposure: for counts, the exposure of each row, [q], if the fit had one.
        """
        check_is_fitted(self)
        require(
            exposure is not None or "exposure" not in self.observed_.columns,
            "the model was fitted with an exposure; give score one, and in "
            "scikit-learn's cross-validation also call "
            "sklearn.set_config(enable_metadata_routing=True)",
        )
        observed.check_order(X, y=y, sample_weight=sample_weight)
        mean = self.predict(X, exposure=exposure)
        return r2_score(familiar(y), mean, sample_weight=sample_weight)

    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0
    ) -> NDArray:
        """Joint draws, [q, n_samples]. With `latent` a column is a surface.

        With k targets they are [q, k, n_samples].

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
        """Quantiles in the target's units, [q, quantiles] or [q, targets, quantiles].

        Args:
          X: the queries, [q, features]. A DataFrame's columns are matched by name.
          quantiles: their levels, from 0 to 1.
          exposure: for counts, the exposure of each query, [q]. By default 1.
        """
        predictive = self.predict_distribution(X, exposure=exposure)
        return observed.quantiles_of(predictive, quantiles)

    def discounted_rows(self, below: float = 0.25) -> pd.DataFrame:
        """Under Student-t noise, the rows that the fit treats as outliers.

        Args:
          below: list a row if it counts for less than this share of a usual one.

        Returns:
          The columns `observed`, `fitted` (the function's mean there) and `weight`, the
          least weight first. The index is y's, or the rows' places.
        """
        check_is_fitted(self)
        return sensitivity.discounted(self.fitted_, self.observed_, below)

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
        return sensitivity.doubled(self.fitted_, queries, sample)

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

    def _saved(self) -> storage.Saved:
        params = self._fitted_with | {"checkpoint": self.fitted_.options.model}
        rows = self.features_, self.target_name_, self.column_names_, self.observed_
        return storage.Saved(
            params, *rows, self.fitted_.hyperparameters, self.n_fitted_rows_
        )

    @classmethod
    def _restore(cls, saved: storage.Saved, changes: dict[str, Any]) -> Self:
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
        storage.write(path, self._saved())

    @classmethod
    def load(
        cls, path: files.PathLike, *, allow: naming.Allowed = (), **changes: Any
    ) -> Self:
        """Reads what `save` wrote, with no new fit.

        Args:
          path: the file.
          allow: as for `load_model`.
          changes: arguments to replace, among those that no fitted value depends on,
            such as `bins`, `latent` or `tolerance`.
        """
        storage.check_changes(changes, cls().get_params())
        saved = storage.read(path, allow, changes)
        with files.damage_reported(path, storage.CURE):
            restored = cls._restore(saved, changes)
        if "depth" in changes:
            restored._warn_if_ignored()
        return restored
