"""`PPDRegressor`: one Gaussian process of the user's choice, with a certificate."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import MultiOutputMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from ppd_icl.errors import expect, require
from ppd_icl.estimators import inputs, storage
from ppd_icl.estimators.arguments import Arguments
from ppd_icl.estimators.base import Regressor
from ppd_icl.predictor.joint import Joint, check_draws
from ppd_icl.predictor.model import TablePosterior
from ppd_icl.predictor.plain import sensitivity
from ppd_icl.predictor.plain.model import PlainModel
from ppd_icl.predictor.predictive import Predictive, warn_of
from ppd_icl.tables.schema import familiar
from ppd_icl.tables.table import COLUMNS, Table
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer


class PPDRegressor(Arguments, MultiOutputMixin, Regressor[PlainModel]):
    """A Gaussian process's predictive distribution, from a transformer's forward pass.

    Hyperparameters are in the data's own units. Those left as None are fitted by
    marginal likelihood.

    Args:
      kernel: `rbf`, `matern12`, `matern32`, `matern52`, `linear` or `periodic`; a
        function; or sums and products of names, such as `linear+periodic(time)*rbf`.
      lengthscale: one number, or one for each feature. For dates it is in days.
      amplitude: the function's prior sd.
      noise: the noise's sd, Student-t's scale, or the negative binomial's √dispersion.
        Give 0 for a function with no noise. It is then held at 10⁻⁴ amplitudes, unless
        each row has an error bar.
      prior_mean: of the function. By default it is the target's average under normal
        noise, and is fitted otherwise. `estimated` is ordinary kriging, in which the sd
        includes the mean's uncertainty.
      construction: `auto`, `newton_schulz`, `conjugate_gradient`, `momentum`,
        `richardson`, `jacobi`, `mixture`, `expectation_propagation`, `empirical_bayes`,
        or a function `(gp, depth) -> Transformer`. `auto` chooses between the first
        two, and takes the second if you give `depth` or `neighbors`. Where there is no
        closed form it takes `expectation_propagation`. Under `empirical_bayes` no fit
        runs, since the layers find the hyperparameters. A subclass of `Solver` may
        stand here too.
      depth: kernel-attention layers, or `auto` for as many as certify the answer. For
        `empirical_bayes` it counts rounds, and `auto` is as many as converge.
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
        rows enter by Vecchia's approximation, or, with no closed form, are left out.
      likelihood: `normal`, `bernoulli`, `poisson`, `negative_binomial`, `student_t`, a
        `Likelihood`, or a JAX function `log_density(y, f)`. For classes f is the log
        odds, and for counts the log rate; the amplitude and the prior mean refer to f.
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

    MODEL, FORMAT = PlainModel, storage.REGRESSOR

    # scikit-learn's metadata routing sends each row's columns along with the row.
    __metadata_request__fit = dict.fromkeys(COLUMNS, True)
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
        with self._all_or_nothing():
            self._fit(self.table_of(X, y, **columns), getattr(self, "model_", None))
        return self

    def _fit(
        self, table: Table, earlier: PlainModel | None = None, **more: Any
    ) -> None:
        super()._fit(table, earlier if self.warm_start else None, **more)

    def _keep(self, model: PlainModel) -> None:
        solver, shown = model.solver, model.shown
        super()._keep(model)
        self.construction_, self.precision_ = solver.method.name, solver.job.dtype.name
        self.mixture_, self.prior_mean_ = model.mixture_table(), model.prior_mean
        self.hyperparameters_ = own = {k: shown(k, v) for k, v in model.values.items()}
        self.lengthscale_: Any = own.get("lengthscale")
        self.noise_: Any = own.get("noise")
        total = shown("amplitude", model.gps[0].amplitude * model.units.y_scale)
        self.amplitude_ = own.get("amplitude", total)
        if checkpoint := solver.method.model:  # A file holds the model, and no path.
            self._arguments["checkpoint"] = checkpoint

    def _extend(self, table: Table) -> None:
        fitted_with = PPDRegressor(**self._arguments)
        spec = fitted_with.set_params(neighbors=self.neighbors_).spec_for(table)
        self._keep(self.model_.extended(spec, table))

    def _stored(self) -> tuple[Table, storage.Entries]:
        model, table = self.model_, self.model_.table
        names = {"target_name": table.target_name, "column_names": table.column_names}
        return table, names | {"fitted": model.values, "fitted_rows": model.fitted_rows}

    def _restore(self, table: Table, entries: storage.Entries) -> None:
        count, n = entries["fitted_rows"], len(table.x)
        expect(isinstance(count, int) and 0 < count <= n == len(table.y))
        expect(np.shape(table.target_name) == table.y.shape[1:])
        expect(np.isfinite(table.x).all())
        first, values = (
            table.take(slice(count)),
            storage.restored_values(entries["fitted"]),
        )
        self._keep(PlainModel.read(self.spec_for(first), first, values))
        if self.depth != entries.get("params", {}).get("depth"):  # `load` changed it.
            self.model_.spec.method.warn_if_depth_is_ignored()
        if count < n:
            self._extend(table)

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
        Under `empirical_bayes` the layers find the hyperparameters again.

        Args:
          X, y, noise_sd, censored, exposure: the new rows, as for `fit`.
        """
        columns = {"noise_sd": noise_sd, "censored": censored, "exposure": exposure}
        if not hasattr(self, "model_"):
            return self.fit(X, y, **columns)
        with self._all_or_nothing():
            table = self.model_.table
            self._extend(table.joined(inputs.table_of(self, X, y, columns, table)))
        return self

    @property
    def posterior_(self) -> TablePosterior:
        """A JAX function from features, [q, d], to a `Normal`, in the data's units.

        It is a pytree, and works under `jit`, `vmap` and `grad`. It describes the
        label; log y under the log transform; and f under `latent` or another
        likelihood. It works in the precision that JAX is in, and refuses float32 if
        that is not within the tolerance. It gives no bins and no certificate.
        """
        check_is_fitted(self)
        return self.model_.posterior()

    @property
    def weights_(self) -> Transformer:
        """The transformer that `posterior_` runs. It works in standard units."""
        check_is_fitted(self)
        return self.model_.transformer("weights_")[0]

    @property
    def context_(self) -> Context:
        """The rows as `weights_` reads them, for `condition`, `forward` and `trace`."""
        check_is_fitted(self)
        return self.model_.transformer("context_")[1]

    def __dir__(self) -> list[str]:
        """A notebook's display reads all that is listed, and these three cost work."""
        names = set(object.__dir__(self)) - {"posterior_", "weights_", "context_"}
        return [name for name in names if hasattr(self, name)]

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
        return self._distribution(X, noise_sd=noise_sd, exposure=exposure)

    def _joint(self, X: ArrayLike) -> Joint:
        queries = self._queries(X)
        joint = self.model_.predict_joint(queries)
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
        return self._moments(X, return_std, exposure=exposure)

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
            exposure is not None or "exposure" not in self.model_.table.columns,
            "the model was fitted with an exposure; give score one, and in "
            "scikit-learn's cross-validation also call "
            "sklearn.set_config(enable_metadata_routing=True)",
        )
        inputs.check_order(X, y=y, sample_weight=sample_weight)
        mean = self.predict(X, exposure=exposure)
        return r2_score(familiar(y), mean, sample_weight=sample_weight)

    def sample_y(
        self,
        X: ArrayLike,
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = 0,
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
        return self._quantiles(X, quantiles, exposure=exposure)

    def discounted_rows(self, below: float = 0.25) -> pd.DataFrame:
        """Under Student-t noise, the rows that the fit treats as outliers.

        Args:
          below: list a row if it counts for less than this share of a usual one.

        Returns:
          The columns `observed`, `fitted` (the function's mean there) and `weight`, the
          least weight first. The index is y's, or row positions.
        """
        check_is_fitted(self)
        return sensitivity.discounted(self.model_.row_weights(), below)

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
        return self.model_.doubled(queries, sample)

    def exact_twin(self) -> Self:
        """The closed form in float64, with no bins, for the same hyperparameters.

        With neighbours it is that of each query's own rows.
        """
        check_is_fitted(self)
        model, arguments = self.model_.twin(), dict(self._arguments)
        if arguments["checkpoint"]:
            arguments["kernel"] = model.spec.given.terms[0][0].kernel
        if self.model_.spec.method.fits:
            arguments |= {"construction": "auto", "depth": "auto"}
        arguments |= dict.fromkeys(("bins", "bin_range", "checkpoint"))
        arguments |= {
            "exact": True,
            "precision": "float64",
            "neighbors": self.neighbors_,
        }
        twin = type(self)(**arguments)
        twin._arguments = arguments
        twin._keep(model)
        return twin
