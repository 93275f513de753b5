"""k-fold cross-validation of the transformer, the exact GP and a constant."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import tqdm
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.model_selection import KFold

from ppd_icl.distributions import Normal
from ppd_icl.errors import require, require_choice
from ppd_icl.gp import constant
from ppd_icl.likelihoods.record import rows_of
from ppd_icl.regression import labelling
from ppd_icl.regression.classifier import PPDClassifier
from ppd_icl.regression.estimator import PPDRegressor
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.observed import COLUMNS, Observed, checked_columns, row_names
from ppd_icl.regression.predictive import Predictive
from ppd_icl.regression.scoring import pointwise, summarize


class Validation(NamedTuple):
    """Held-out results.

    Attributes:
      scores: a row for each model; a column for each metric and its standard error.
      held_out: a row for each model and table row, as `pointwise` gives them.
    """

    scores: pd.DataFrame
    held_out: pd.DataFrame


# A plot of held-out rows shows at most this many.
_PLOTTED = 5000


def check_seed(seed: int) -> None:
    require(0 <= seed < 2**32, f"seed is {seed}; use 0 to 4294967295")


def _scored(
    predictive: Predictive, test: Observed, fitted: PPDRegressor
) -> pd.DataFrame:
    labels = fitted.fitted_.options.likelihood.labels
    return pointwise(predictive, test.y, labels, test.columns.get("censored"))


def _known(test: Observed) -> dict[str, Any]:
    """What a query may be told of a held-out row."""
    return {name: v for name, v in test.columns.items() if name != "censored"}


def held_out_rows(fitted: PPDRegressor, folds: int = 5) -> pd.DataFrame:
    """`pointwise` for rows given the other folds, with no new fit."""
    whole, y = fitted.fitted_, fitted.y_train_
    require(len(y) > 1, "one row cannot be held out; add rows, or leave the plot out")
    parts, rng = [], np.random.default_rng(0)
    for train, test in KFold(min(folds, len(y)), shuffle=True, random_state=0).split(y):
        rows = jax.tree.map(lambda a, train=train: a[train], whole.rows)
        held = fitted.observed_.take(
            np.sort(rng.permutation(test)[: _PLOTTED // folds])
        )
        found = dataclasses.replace(whole, rows=rows).predict(held.x, **_known(held))
        parts.append(_scored(found, held, fitted))
    return pd.concat(parts)


def _constant(fitted: Fitted, test: Observed) -> Predictive:
    """The same likelihood with no features."""
    options, units, count = fitted.options, fitted.units, len(test.y)
    y, likelihood = units.y_centre + units.y_scale * fitted.rows.y, options.likelihood
    if options.has_closed_form:
        variance = y.var(ddof=1) * (1 + 1 / len(y))
        distribution = Normal(np.full(count, y.mean()), np.full(count, variance))
    else:
        rows = rows_of(fitted.rows.y, fitted.rows.extra)
        flat = constant.fit(likelihood, rows, 0, fitted.gps[0].amplitude)
        offset = np.log(test.columns.get("exposure", np.ones(count)))
        mean = units.y_centre + units.y_scale * flat.f + offset
        f = Normal(mean, np.full(count, (1e-6 * units.y_scale) ** 2))
        noise = np.hypot(
            units.y_scale * flat.noise,
            test.columns.get("noise_sd", 0) * (not options.log),
        )
        distribution = labelling.averaged(likelihood, f, noise)
    yes, zero = np.ones(count, bool), np.zeros(count)
    return Predictive(distribution, options.log, yes, zero, yes, zero, zero)


def _as_regression(estimator: Any, y: Any) -> tuple[PPDRegressor, Any]:
    if not isinstance(estimator, PPDClassifier):
        return estimator, y
    classes, codes = np.unique(y, return_inverse=True)
    require(
        len(classes) == 2,
        f"the labels have {len(classes)} classes; validate two, or use scikit-learn's "
        "cross_validate",
    )
    return estimator._regressor(), codes


def cross_validate(
    estimator: PPDRegressor | PPDClassifier,
    X: ArrayLike,
    y: ArrayLike,
    folds: int = 5,
    seed: int = 0,
    progress: bool = False,
    **columns: ArrayLike | None,
) -> Validation:
    """Hyperparameters are fitted again in each fold, without its held-out rows.

    Args:
      columns: `noise_sd`, `censored` and `exposure`, as for `fit`.
    """
    model, y = _as_regression(estimator, y)
    table: Any = X if isinstance(X, pd.DataFrame) else np.asarray(X)
    labels = np.asarray(y, float)
    require(
        2 <= folds <= len(labels) and len(labels) * (folds - 1) // folds >= 2,
        f"{len(labels)} rows cannot be cut into {folds} folds; use from 2 folds to one "
        "for each row, with at least 2 rows left to fit",
    )
    check_seed(seed)
    require(not model.latent, "observations include the noise; validate without latent")
    for name in columns:
        require_choice("column", name, COLUMNS)
    names = row_names(y, len(labels))
    data = Observed(
        np.arange(len(labels)), labels, checked_columns(names, **columns), names
    )
    # Each fold is solved as the whole table would be, whatever rows it happens to get.
    whole = model._options_for((len(labels), 1), data.is_censored)
    model, parts = clone(model).set_params(neighbors=whole.neighbors), []
    splits = KFold(folds, shuffle=True, random_state=seed).split(labels)
    for split in tqdm.tqdm(splits, total=folds, unit="fold", disable=not progress):
        train, test = map(data.take, split)
        target = pd.Series(train.y, train.rows)
        fitted = clone(model).fit(table.take(train.x, axis=0), target, **train.columns)
        models = {} if fitted.exact else {"transformer": fitted}
        if whole.has_closed_form:
            models["exact"] = fitted.exact_twin()
        queries = table.take(test.x, axis=0)
        found = {
            k: m.predict_distribution(queries, **_known(test))
            for k, m in models.items()
        }
        found["constant"] = _constant(fitted.fitted_, test)
        parts += [
            _scored(p, test, fitted).assign(model=k, row=test.x)
            for k, p in found.items()
        ]
    held_out = pd.concat(parts, ignore_index=True)
    groups = held_out.groupby("model", sort=False)
    return Validation(groups.apply(summarize, include_groups=False), held_out)
