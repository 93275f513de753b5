"""Plain models that `validate` scores beside ours: a constant, and a linear model."""

import numpy as np
from numpy.typing import NDArray
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ppd_icl.distributions import Normal
from ppd_icl.fit import constant
from ppd_icl.likelihoods.record import rows_of
from ppd_icl.predictor.adaptive.odds import shares_of
from ppd_icl.predictor.plain import answers
from ppd_icl.predictor.plain.model import PlainModel
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.tables.table import Table

# The linear model gives the rarest levels of a category one offset between them.
_LEVELS = 50


def _predictive(distribution: object, count: int, log: bool) -> Predictive:
    yes, zero = np.ones(count, bool), np.zeros(count)
    return Predictive(distribution, log, yes, zero, yes, zero, zero)


def _columns(train: Table, test: Table) -> tuple[NDArray, NDArray]:
    """Standardised numbers, with the mean for a missing one; and one for each level."""
    x, codes = train.x, list(train.features.schema.levels)
    levels = OneHotEncoder(
        sparse_output=False, handle_unknown="ignore", max_categories=_LEVELS
    )
    filled = SimpleImputer(keep_empty_features=True, add_indicator=True)
    numbers = [i for i in range(x.shape[1]) if i not in codes]
    encoder = make_column_transformer(
        (make_pipeline(filled, StandardScaler()), numbers), (levels, codes)
    )
    return encoder.fit_transform(x), encoder.transform(test.x)


def under_normal_noise(train: Table, test: Table, log: bool) -> dict[str, Predictive]:
    """The test rows under a constant and under Bayesian ridge regression, by name."""
    y, count = np.log(train.y) if log else train.y, len(test.y)
    mean, sd = y.mean(), y.std(ddof=1)
    flat = Normal(np.full(count, mean), np.full(count, sd**2 * (1 + 1 / len(y))))
    x, queries = _columns(train, test)
    model = BayesianRidge().fit(x, (y - mean) / (sd or 1))
    centre, spread = model.predict(queries, return_std=True)
    line = Normal(mean + sd * centre, (sd * spread) ** 2)
    found = {"constant": flat, "linear": line}
    return {name: _predictive(each, count, log) for name, each in found.items()}


def of_classes(train: Table, test: Table) -> dict[str, NDArray]:
    """The test rows' probabilities by the classes' shares, and by logistic regression.

    A class that the training rows lack gets half a row's share.
    """
    assert train.classes is not None
    shares = shares_of(y := train.y.astype(int), len(train.classes))
    flat = np.tile(shares, (len(test.y), 1))
    line, seen = flat.copy(), np.unique(y)
    if len(seen) > 1:
        x, queries = _columns(train, test)
        found = LogisticRegression(max_iter=1000).fit(x, y).predict_proba(queries)
        line[:, seen] = shares[seen].sum() * found
    return {"constant": flat, "linear": line}


def under_likelihood(fitted: PlainModel, test: Table) -> dict[str, Predictive]:
    """The test rows under a model's likelihood, with a constant or a linear f."""
    target, units, count = fitted.spec.target, fitted.units, len(test.y)
    likelihood, rows = target.likelihood, rows_of(fitted.rows.y, fitted.rows.extra)
    offset = np.log(test.columns.get("exposure", np.ones(count)))
    bars = test.columns.get("noise_sd", 0) * (not target.log)

    def predictive(f: NDArray | float, noise: float) -> Predictive:
        mean = units.y_centre + units.y_scale * f + offset
        known = Normal(mean, np.full(count, (1e-6 * units.y_scale) ** 2))
        found = answers.averaged(
            likelihood, known, np.hypot(units.y_scale * noise, bars)
        )
        return _predictive(found, count, target.log)

    flat = constant.fit(likelihood, rows, 0, fitted.gps[0].amplitude)
    x, queries = _columns(fitted.table, test)
    line, slopes = constant.with_slopes(likelihood, rows, x, flat)
    return {
        "constant": predictive(flat.f, flat.noise),
        "linear": predictive(line.f + queries @ slopes, line.noise),
    }
