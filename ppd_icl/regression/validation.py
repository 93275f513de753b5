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
from sklearn.utils import check_X_y

from ppd_icl.distributions import Normal
from ppd_icl.errors import require, require_choice
from ppd_icl.gp import constant
from ppd_icl.likelihoods.record import rows_of
from ppd_icl.regression import labelling, splits
from ppd_icl.regression.classifier import PPDClassifier
from ppd_icl.regression.estimator import PPDRegressor
from ppd_icl.regression.features import Features
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.observed import COLUMNS, Observed, checked_columns, row_names
from ppd_icl.regression.predictive import Predictive, warn_of
from ppd_icl.regression.scoring import advice, pointwise, summarize
from ppd_icl.tables.schema import Schema, unmasked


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
    require(not np.any(pd.isna(y)), "some labels are missing; remove those rows")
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
    *,
    groups: ArrayLike | str | None = None,
    blocks: int | None = None,
    time: ArrayLike | str | None = None,
    **columns: ArrayLike | None,
) -> Validation:
    """Scores an estimator on held-out rows, beside the exact GP and a constant.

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
    model, y = _as_regression(estimator, unmasked(y))
    labels, schema = np.asarray(y, float), Schema.of(X)
    x = check_X_y(schema.encode(X), labels, dtype=np.float64)[0]
    is_named = isinstance(X, pd.DataFrame) and all(isinstance(k, str) for k in X)
    named = list(X) if is_named else None  # type: ignore[arg-type]
    features = Features.of(x.shape[1], named, schema, model.lonlat)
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
    whole = model._options_for(x.shape, data.is_censored, schema)
    model, parts = clone(model).set_params(neighbors=whole.neighbors), []
    pairs = splits.make(x, features, folds, seed, groups, blocks, time)
    for split in tqdm.tqdm(pairs, unit="fold", disable=not progress):
        train, test = map(data.take, split)
        fitted = clone(model)
        fitted._fit(train._replace(x=x[train.x]), features, None)
        fitted.target_name_, fitted.column_names_ = "y", {}
        models = {} if fitted.exact else {"transformer": fitted}
        if whole.has_closed_form:
            models["exact"] = fitted.exact_twin()
        found = {
            k: m.fitted_.predict(x[test.x], **_known(test)) for k, m in models.items()
        }
        for predictive in found.values():
            warn_of(predictive.doubts())
        found["constant"] = _constant(fitted.fitted_, test)
        sides = data.columns["censored"][test.x] if data.is_censored else None
        parts += [
            pointwise(
                p, test.y, fitted.fitted_.options.likelihood.labels, sides
            ).assign(model=k, row=test.x)
            for k, p in found.items()
        ]
    held_out = pd.concat(parts, ignore_index=True)
    by_model = held_out.groupby("model", sort=False)
    return Validation(by_model.apply(summarize, include_groups=False), held_out)
