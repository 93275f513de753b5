"""Plain models that `validate` scores beside ours: a constant, and a linear model."""

import numpy as np
from numpy.typing import NDArray
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ppd_icl.distributions import Normal
from ppd_icl.estimators import answers
from ppd_icl.estimators.fitted import Fitted
from ppd_icl.estimators.observed import Observed
from ppd_icl.estimators.predictive import Predictive
from ppd_icl.fit import constant
from ppd_icl.likelihoods.record import rows_of

# The linear model gives the rarest levels of a category one offset between them.
_LEVELS = 50


def _predictive(distribution: object, count: int, log: bool) -> Predictive:
    yes, zero = np.ones(count, bool), np.zeros(count)
    return Predictive(distribution, log, yes, zero, yes, zero, zero)


def _columns(x: NDArray, queries: NDArray, codes: list[int]) -> tuple[NDArray, NDArray]:
    """Standardised numbers, with the mean for a missing one; and one for each level."""
    levels = OneHotEncoder(
        sparse_output=False, handle_unknown="ignore", max_categories=_LEVELS
    )
    filled = SimpleImputer(keep_empty_features=True, add_indicator=True)
    numbers = [i for i in range(x.shape[1]) if i not in codes]
    encoder = make_column_transformer(
        (make_pipeline(filled, StandardScaler()), numbers), (levels, codes)
    )
    return encoder.fit_transform(x), encoder.transform(queries)


def under_normal_noise(
    train: Observed, test: Observed, codes: list[int], log: bool
) -> dict[str, Predictive]:
    y, count = np.log(train.y) if log else train.y, len(test.y)
    mean, sd = y.mean(), y.std(ddof=1)
    flat = Normal(np.full(count, mean), np.full(count, sd**2 * (1 + 1 / len(y))))
    x, queries = _columns(train.x, test.x, codes)
    model = BayesianRidge().fit(x, (y - mean) / (sd or 1))
    centre, spread = model.predict(queries, return_std=True)
    line = Normal(mean + sd * centre, (sd * spread) ** 2)
    found = {"constant": flat, "linear": line}
    return {name: _predictive(each, count, log) for name, each in found.items()}


def under_likelihood(
    fitted: Fitted, train: Observed, test: Observed, codes: list[int]
) -> dict[str, Predictive]:
    """The fitted model's likelihood, with an f that is constant or linear."""
    options, units, count = fitted.options, fitted.units, len(test.y)
    likelihood, rows = options.likelihood, rows_of(fitted.rows.y, fitted.rows.extra)
    offset = np.log(test.columns.get("exposure", np.ones(count)))
    bars = test.columns.get("noise_sd", 0) * (not options.log)

    def predictive(f: NDArray | float, noise: float) -> Predictive:
        mean = units.y_centre + units.y_scale * f + offset
        known = Normal(mean, np.full(count, (1e-6 * units.y_scale) ** 2))
        found = answers.averaged(
            likelihood, known, np.hypot(units.y_scale * noise, bars)
        )
        return _predictive(found, count, options.log)

    flat = constant.fit(likelihood, rows, 0, fitted.gps[0].amplitude)
    x, queries = _columns(train.x, test.x, codes)
    line, slopes = constant.with_slopes(likelihood, rows, x, flat)
    return {
        "constant": predictive(flat.f, flat.noise),
        "linear": predictive(line.f + queries @ slopes, line.noise),
    }
