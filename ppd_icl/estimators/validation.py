"""k-fold cross-validation of an estimator, beside plainer models."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import tqdm
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.utils import check_X_y

from ppd_icl.errors import require, require_choice
from ppd_icl.estimators import baselines, observed, splits
from ppd_icl.estimators.adaptive import AdaptiveRegressor
from ppd_icl.estimators.classifier import PPDClassifier
from ppd_icl.estimators.observed import (
    COLUMNS,
    Observed,
    check_cells,
    checked_columns,
    row_names,
)
from ppd_icl.estimators.predictive import Predictive, warn_of
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.estimators.scoring import ADAPTIVE, advice, pointwise, summarize
from ppd_icl.likelihoods.supports import SUPPORTS, Support
from ppd_icl.tables.schema import Features, Schema, familiar


class Validation(NamedTuple):
    """Held-out results.

    Attributes:
      scores: a row for each model; a column for each metric and its standard error.
      held_out: a row for each model and table row, as `pointwise` gives them.
    """

    scores: pd.DataFrame
    held_out: pd.DataFrame

    @property
    def advice(self) -> str | None:
        """A sentence, if the intervals' coverage is off by more than chance allows."""
        return advice(self.held_out[self.held_out.model == self.scores.index[0]])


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


def _as_regression(estimator: Any, y: Any) -> tuple[Any, Any]:
    if not isinstance(estimator, PPDClassifier):
        return estimator, y
    require(
        not pd.isna(np.array(y, object)).any(),
        "some labels are missing; remove those rows",
    )
    classes, codes = np.unique(y, return_inverse=True)
    require(
        len(classes) == 2,
        f"the labels have {len(classes)} classes; validate two, or use scikit-learn's "
        "cross_validate",
    )
    return estimator._regressor(), codes


def _adaptive(
    model: AdaptiveRegressor, features: Features, train: Observed, test: Observed
) -> tuple[dict[str, Predictive], Support]:
    fitted, codes = clone(model), list(features.schema.levels)
    fitted._fit(train, features, "y")
    warn_of((found := fitted._answer(test.x)).doubts())
    plain = baselines.under_normal_noise(train, test, codes, False)
    return {ADAPTIVE: found} | plain, SUPPORTS["real"]


def _plain(
    model: PPDRegressor,
    has_twin: bool,
    features: Features,
    train: Observed,
    test: Observed,
) -> tuple[dict[str, Predictive], Support]:
    fitted, codes = clone(model), list(features.schema.levels)
    fitted._fit(train, features, None)
    fitted.target_name_, fitted.column_names_ = "y", {}
    models = {} if fitted.exact else {"transformer": fitted}
    models |= {"exact": fitted.exact_twin()} if has_twin else {}
    found = {k: m._answer(test.x, **_known(test)) for k, m in models.items()}
    for predictive in found.values():
        warn_of(predictive.doubts())
    if (options := fitted.fitted_.options).has_closed_form:
        found |= baselines.under_normal_noise(train, test, codes, options.log)
    else:
        found |= baselines.under_likelihood(fitted.fitted_, train, test, codes)
    return found, options.likelihood.labels


def cross_validate(
    estimator: AdaptiveRegressor | PPDRegressor | PPDClassifier,
    X: ArrayLike,
    y: ArrayLike,
    folds: int = 5,
    seed: int = 0,
    progress: bool = False,
    *,
    groups: ArrayLike | str | None = None,
    blocks: int | None = None,
    time: ArrayLike | str | None = None,
    **columns: ArrayLike | None,
) -> Validation:
    """Scores an estimator on held-out rows, beside a constant and a linear model.

    A plain estimator is also set beside the exact GP, if that has a closed form.

    Hyperparameters are fitted again in each fold, without its held-out rows. Folds are
    random, unless one of `groups`, `blocks` and `time` is given.

    Args:
      estimator: only its arguments are used.
      X, y: the table, as for `fit`.
      folds: how many parts to hold out in turn.
      seed: of the folds.
      progress: show a bar.
      groups: [rows], or a feature's name. Rows of one group are held out together.
      blocks: the places are cut into this many compact blocks, which are the groups.
        The places are longitude and latitude, or else the first two numeric features.
      time: [rows], or a feature's name. Each fold is predicted from earlier rows only.
      columns: `noise_sd`, `censored` and `exposure`, as for `fit`.

    Returns:
      `scores`, with a row for each model, and `held_out`, with one for each model and
      table row. Its `advice` is a sentence if the coverage is off, or else None.
    """
    observed.check_order(X, y=y, groups=groups, time=time, **columns)
    X, (model, y) = familiar(X), _as_regression(estimator, familiar(y))
    require(
        np.shape(y)[1:] in ((), (1,)),
        "held-out scores and their advice are for one target; validate each by itself",
    )
    labels, schema = np.asarray(y, float).ravel(), Schema.of(X)
    checks = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
    x = check_cells(model, check_X_y(schema.encode(X), labels, **checks)[0])
    options = model._options()
    is_named = isinstance(X, pd.DataFrame) and all(isinstance(k, str) for k in X)
    named = list(X) if is_named else None  # type: ignore[arg-type]
    features = Features.of(x.shape[1], named, schema, options.lonlat)
    require(
        2 <= folds <= len(labels) and len(labels) * (folds - 1) // folds >= 2,
        f"{len(labels)} rows cannot be cut into {folds} folds; use from 2 folds to one "
        "for each row, with at least 2 rows left to fit",
    )
    check_seed(seed)
    require(
        not options.latent, "observations include the noise; validate without latent"
    )
    for name in columns:
        require_choice("column", name, COLUMNS)
    names = row_names(y, len(labels))
    data = Observed(x, labels, checked_columns(names, **columns), names)
    if isinstance(model, AdaptiveRegressor):
        observed.refuse_for_adaptive(data.columns)
        answer = functools.partial(_adaptive, model)
    else:  # Each fold is solved as the whole table would be, whatever rows it gets.
        whole = model._options_for(x.shape, data.is_censored, schema)
        model = clone(model).set_params(neighbors=whole.neighbors)
        answer = functools.partial(_plain, model, whole.has_closed_form)
    pairs, parts = splits.make(x, features, folds, seed, groups, blocks, time), []
    for train, test in tqdm.tqdm(pairs, unit="fold", disable=not progress):
        found, support = answer(features, data.take(train), data.take(test))
        sides = data.columns["censored"][test] if data.is_censored else None
        parts += [
            pointwise(each, labels[test], support, sides).assign(model=name, row=test)
            for name, each in found.items()
        ]
    held_out = pd.concat(parts, ignore_index=True)
    by_model = held_out.groupby("model", sort=False)
    return Validation(by_model.apply(summarize, include_groups=False), held_out)
