"""`PPDRegressor`: the scikit-learn face of the library."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ppd_icl import constructions, files
from ppd_icl.errors import require
from ppd_icl.options import Arguments
from ppd_icl.regression import estimator_file, fitting
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.joint import Joint, check_draws
from ppd_icl.regression.predictive import Predictive, warn_of


class PPDRegressor(RegressorMixin, BaseEstimator, Arguments):
    """A Gaussian process's predictive distribution, from a transformer's forward pass.

    Hyperparameters are in the data's own units. Those left as None are fitted by
    marginal likelihood.

    Args:
      kernel: `rbf`, `matern32`, `matern52`, `linear`, or a function.
      lengthscale: one number, or one for each feature.
      amplitude: the function's prior sd.
      noise: the noise's sd.
      prior_mean: by default the target's average.
      construction: `auto`, `newton_schulz`, `conjugate_gradient`, `momentum`,
        `richardson`, `jacobi`, `mixture`, or a function `(gp, depth) -> Transformer`.
        `auto` chooses between the first two, and takes the second at a given depth.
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
      max_fit_rows: hyperparameters are fitted on a fixed random sample of at most
        this many rows. Predictions always use every row.

    Attributes:
      lengthscale_, amplitude_, noise_, prior_mean_: given or fitted.
      construction_, precision_: the names of those in use; `exact` for the closed form.
      mixture_: for a mixture, a DataFrame of the settings and their weights.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fits the hyperparameters that were not given, and reads the rows."""
        return self._fit(X, y, None)

    def _fit(self, X: Any, y: Any, known: dict[str, Any] | None) -> Self:
        options, name = self._options(), getattr(y, "name", None)
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        X, y = np.array(X), np.array(y, np.float64)
        fitted = fitting.fit(X, y, self._feature_names(), options, known)
        self._keep(fitted, X, y)
        self.target_name_ = name if isinstance(name, str) else "y"
        self.n_fitted_rows_ = len(y)
        self.lengthscale_ = fitted.hyperparameters["lengthscale"]
        self.amplitude_ = float(fitted.hyperparameters["amplitude"])
        self.noise_ = float(fitted.hyperparameters["noise"])
        self.prior_mean_ = fitted.units.y_centre
        return self

    def _keep(self, fitted: Fitted, X: NDArray, y: NDArray) -> None:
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
        self.fitted_, self.X_train_, self.y_train_ = fitted, X, y

    def partial_fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Appends rows, at the hyperparameters and the prior mean that it has.

        The first call is a `fit`. By default, and with `exact`, a row costs order n².
        """
        if not hasattr(self, "fitted_"):
            return self.fit(X, y)
        X, y = validate_data(
            self, self._in_order(X), y, dtype=np.float64, y_numeric=True, reset=False
        )
        X, y = np.asarray(X), np.asarray(y, np.float64)
        rows = np.vstack([self.X_train_, X]), np.append(self.y_train_, y)
        self._keep(fitting.extend(self.fitted_, X, y), *rows)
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

    def predict_distribution(self, X: ArrayLike) -> Predictive:
        """The whole distribution at each row; columns are matched by name."""
        queries = self._queries(X)
        predictive = self.fitted_.predict(queries)
        warn_of(predictive.doubts())
        return predictive

    def _joint(self, X: ArrayLike) -> Joint:
        queries = self._queries(X)
        joint = self.fitted_.predict_joint(queries)
        warn_of(joint.marginals.doubts())
        return joint

    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False
    ) -> Any:
        """The predictive mean, [rows]; if asked, with the sd or the covariance.

        Args:
          return_std: also the sd, [rows]. It includes the noise, unless `latent`.
          return_cov: also the covariance, [rows, rows], with the noise likewise.
        """
        require(
            not (return_std and return_cov),
            "return_std and return_cov exclude each other; ask for one",
        )
        if return_cov:
            joint = self._joint(X)
            return joint.marginals.mean, joint.covariance
        predictive = self.predict_distribution(X)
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
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> NDArray:
        """[rows, quantiles]."""
        predictive = self.predict_distribution(X)
        return np.stack([predictive.quantile(p) for p in np.atleast_1d(quantiles)], 1)

    def exact_twin(self) -> Self:
        """The closed form in float64, with no bins, for the same hyperparameters."""
        check_is_fitted(self)
        changes: dict[str, Any] = dict.fromkeys(("bins", "bin_range", "checkpoint"))
        changes |= {"exact": True, "precision": "float64"}
        changes["kernel"] = self.fitted_.options.kernel
        return self._restore(self._saved(), changes)

    def _saved(self) -> estimator_file.Saved:
        params = self.get_params(deep=False) | {
            "checkpoint": self.fitted_.options.model
        }
        names = getattr(self, "feature_names_in_", None)
        rows = names, self.target_name_, self.X_train_, self.y_train_
        return estimator_file.Saved(
            params, *rows, self.fitted_.hyperparameters, self.n_fitted_rows_
        )

    @classmethod
    def _restore(cls, saved: estimator_file.Saved, changes: dict[str, Any]) -> Self:
        params, names, target, x, y, fitted, first = saved
        X = x if names is None else pd.DataFrame(x, columns=names)
        restored = cls(**params | changes)
        restored._fit(X[:first], pd.Series(y[:first], name=target), fitted)
        return (
            restored.partial_fit(X[first:], y[first:]) if first < len(y) else restored
        )

    def save(self, path: files.PathLike) -> None:
        """Writes the fitted model, training rows included, as one JSON file."""
        check_is_fitted(self)
        estimator_file.write(path, self._saved())

    @classmethod
    def load(cls, path: files.PathLike, **changes: Any) -> Self:
        """Reads what `save` wrote, with no new fit.

        Args:
          changes: arguments to replace, among those that no fitted value depends
            on, such as `bins`, `latent` or `tolerance`.
        """
        fixed = sorted(set(changes) & estimator_file.FITTED_WITH)
        require(
            not fixed,
            f"a saved model has its own {', '.join(fixed)}; leave that out or fit "
            "again",
        )
        return cls._restore(estimator_file.read(path), changes)
