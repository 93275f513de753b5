"""`PPDRegressor`: the scikit-learn face of the library."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ppd_icl import files
from ppd_icl.errors import require, warn
from ppd_icl.options import Arguments
from ppd_icl.regression import estimator_file, fitting
from ppd_icl.regression.predictive import Predictive, describe_doubts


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
      construction: `conjugate_gradient`, `momentum`, `richardson`, `mixture`, a
        function `(gp, depth) -> Transformer`, or `jacobi`, which is the fastest
        when queries far outnumber rows.
      depth: kernel-attention layers, or `auto` to stop each query once certified.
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
        self.mixture_ = fitted.mixture_table()  # This prepares the solver.
        self.fitted_, self.X_train_, self.y_train_ = fitted, X, y
        self.target_name_ = name if isinstance(name, str) else "y"
        self.lengthscale_ = fitted.hyperparameters["lengthscale"]
        self.amplitude_ = float(fitted.hyperparameters["amplitude"])
        self.noise_ = float(fitted.hyperparameters["noise"])
        self.prior_mean_ = fitted.units.y_centre
        return self

    def _feature_names(self) -> list[str]:
        numbered = [f"x{i}" for i in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", numbered))

    def training_table(self) -> tuple[pd.DataFrame, pd.Series]:
        """The rows that predictions are conditioned on, under their names."""
        X = pd.DataFrame(self.X_train_, columns=self._feature_names())
        return X, pd.Series(self.y_train_, name=self.target_name_)

    def predict_distribution(self, X: ArrayLike) -> Predictive:
        """The whole distribution at each row; columns are matched by name."""
        check_is_fitted(self)
        names = self._feature_names()
        if isinstance(X, pd.DataFrame) and set(names) <= set(X.columns):
            X = X[names]
        queries = validate_data(self, X, dtype=np.float64, reset=False)
        predictive = self.fitted_.predict(queries)
        for message in describe_doubts(predictive.doubts()):
            warn(message)
        return predictive

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """The predictive mean, and with `return_std` the sd, noise included."""
        predictive = self.predict_distribution(X)
        return (predictive.mean, predictive.sd) if return_std else predictive.mean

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
        return estimator_file.Saved(params, *rows, self.fitted_.hyperparameters)

    @classmethod
    def _restore(cls, saved: estimator_file.Saved, changes: dict[str, Any]) -> Self:
        params, names, target, x, y, fitted = saved
        X = x if names is None else pd.DataFrame(x, columns=names)
        return cls(**params | changes)._fit(X, pd.Series(y, name=target), fitted)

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
