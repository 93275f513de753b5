"""k-fold cross-validation of the transformer, the exact GP and a constant."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tqdm
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.model_selection import KFold

from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.evaluation.metrics import LEVELS
from ppd_icl.regression.estimator import PPDRegressor
from ppd_icl.regression.predictive import Predictive


class Validation(NamedTuple):
    """Held-out results.

    Attributes:
      scores: a row for each model; a column for each metric and its standard error.
      held_out: a row for each model and table row, as `pointwise` gives them.
    """

    scores: pd.DataFrame
    held_out: pd.DataFrame


def pointwise(predictive: Predictive, y: NDArray) -> pd.DataFrame:
    """Each observation beside its prediction and its scores."""
    return predictive.summary().assign(
        observed=y,
        pit=predictive.cdf(y),
        crps=predictive.crps(y),
        log_score=-predictive.log_density(y),
    )


def held_out_rows(fitted: PPDRegressor, folds: int = 5) -> pd.DataFrame:
    """`pointwise` for each row given the other folds, with no new fit."""
    whole, y = fitted.fitted_, fitted.y_train_
    require(len(y) > 1, "one row cannot be held out; add rows, or leave the plot out")
    parts = []
    for train, test in KFold(min(folds, len(y)), shuffle=True, random_state=0).split(y):
        rest = dataclasses.replace(whole, x=whole.x[train], y=whole.y[train])
        parts.append(pointwise(rest.predict(fitted.X_train_[test]), y[test]))
    return pd.concat(parts)


def summarize(rows: pd.DataFrame) -> pd.Series:
    """RMSE, CRPS, log score (lower is better) and coverage, with standard errors."""
    values = {
        "rmse": (rows["mean"] - rows.observed) ** 2,
        "crps": rows.crps,
        "log_score": rows.log_score,
    }
    for level in LEVELS:
        inside = (rows.pit - 0.5).abs() <= level / 200
        values[f"coverage_{level}"] = inside.astype(float).where(rows.pit.notna())
    summary = {}
    with np.errstate(invalid="ignore"):
        for name, value in values.items():
            summary[name], summary[f"{name}_stderr"] = value.mean(), value.sem()
        summary["rmse"] **= 0.5
        summary["rmse_stderr"] /= 2 * summary["rmse"]
    return pd.Series(summary | {"unanswered": rows["mean"].isna().sum()})


def _constant(y: NDArray, count: int, log: bool) -> Predictive:
    y = np.log(y) if log else y
    normal = Normal(
        np.full(count, y.mean()), np.full(count, y.var(ddof=1) * (1 + 1 / len(y)))
    )
    yes, zero = np.ones(count, bool), np.zeros(count)
    return Predictive(normal, log, yes, zero, yes, zero, zero)


def cross_validate(
    estimator: PPDRegressor,
    X: ArrayLike,
    y: ArrayLike,
    folds: int = 5,
    seed: int = 0,
    progress: bool = False,
) -> Validation:
    """Hyperparameters are fitted again in each fold, without its held-out rows."""
    table: Any = X if isinstance(X, pd.DataFrame) else np.asarray(X)
    labels = np.asarray(y, float)
    require(
        2 <= folds <= len(labels) and len(labels) * (folds - 1) // folds >= 2,
        f"{len(labels)} rows cannot be cut into {folds} folds; use from 2 folds to one "
        "for each row, with at least 2 rows left to fit",
    )
    require(0 <= seed < 2**32, f"seed is {seed}; use 0 to 4294967295")
    require(
        not estimator.latent, "observations include the noise; validate without latent"
    )
    log, parts = estimator.target_transform == "log", []
    splits = KFold(folds, shuffle=True, random_state=seed).split(labels)
    bar = tqdm.tqdm(splits, total=folds, unit="fold", disable=not progress)
    for train, test in bar:
        fitted = clone(estimator).fit(table.take(train, axis=0), labels[train])
        queries, predictions = table.take(test, axis=0), {}
        if not fitted.exact:
            predictions["transformer"] = fitted.predict_distribution(queries)
        predictions["exact"] = fitted.exact_twin().predict_distribution(queries)
        predictions["constant"] = _constant(labels[train], len(test), log)
        parts += [
            pointwise(p, labels[test]).assign(model=name, row=test)
            for name, p in predictions.items()
        ]
    held_out = pd.concat(parts, ignore_index=True)
    models = held_out.groupby("model", sort=False)
    return Validation(models.apply(summarize, include_groups=False), held_out)
