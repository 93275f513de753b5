"""k-fold cross-validation of an estimator, beside plainer models."""

from typing import NamedTuple, cast

import numpy as np
import pandas as pd
import tqdm
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone

from ppd_icl.errors import require, require_choice
from ppd_icl.estimators.base import Estimator
from ppd_icl.estimators.inputs import check_order
from ppd_icl.predictor.model import Spec, TableModel
from ppd_icl.predictor.plain.model import PlainModel
from ppd_icl.predictor.predictive import Predictive, class_summary, warn_of
from ppd_icl.tables.schema import familiar
from ppd_icl.tables.table import COLUMNS, Table
from ppd_icl.validation import baselines, splits
from ppd_icl.validation.scoring import advice, pointwise, summarize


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


def check_seed(seed: int) -> None:
    """Refuses a seed that NumPy does not take."""
    require(0 <= seed < 2**32, f"seed is {seed}; use 0 to 4294967295")


def _answers(model: TableModel, test: Table, whole: Spec) -> dict[str, Predictive]:
    """The held-out rows under the model, any reference for it, and the baselines."""
    found, target = {}, model.spec.target
    # A reference is scored only if every fold has one.
    count = None if whole.target.has_closed_form else 1
    for name, each in list(model.scored().items())[:count]:
        found[name] = each.predict(test.x, **test.query_columns)  # type: ignore[arg-type]
        warn_of(found[name].doubts())
    if target.has_closed_form:
        return found | baselines.under_normal_noise(model.table, test, target.log)
    return found | baselines.under_likelihood(cast(PlainModel, model), test)


def _scored(
    model: TableModel, test: Table, whole: Spec, sides: NDArray | None
) -> dict[str, pd.DataFrame]:
    """Each held-out row's scores, by model."""
    support = model.spec.target.support
    if test.classes is not None and not support.is_binary:
        own = {k: v.predict(test.x).probabilities for k, v in model.scored().items()}
        each = own | baselines.of_classes(model.table, test)
        return {name: class_summary(p, test.y) for name, p in each.items()}
    labels = test.y, support, sides
    return {k: pointwise(v, *labels) for k, v in _answers(model, test, whole).items()}


def cross_validate(
    estimator: Estimator,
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
    check_order(X, y=y, groups=groups, time=time, **columns)
    require(
        np.shape(familiar(y))[1:] in ((), (1,)),
        "held-out scores and their advice are for one target; validate each by itself",
    )
    for name in columns:
        require_choice("column", name, COLUMNS)
    check_seed(seed)
    estimator = clone(estimator)
    table = estimator.table_of(X, y, **columns)
    n = len(table.y)
    require(
        2 <= folds <= n and n * (folds - 1) // folds >= 2,
        f"{n} rows cannot be cut into {folds} folds; use from 2 folds to one for each "
        "row, with at least 2 rows left to fit",
    )
    spec, parts = estimator.spec_for(table), []
    spec.check_columns(table.columns)
    classes = 0 if table.classes is None else len(table.classes)
    require(
        classes <= 2 or not spec.target.support.is_binary,
        f"the labels have {classes} classes; validate two, or AdaptiveClassifier",
    )
    # Each fold has the neighbours that the whole table would, whatever rows it gets.
    estimator.set_params(neighbors=spec.neighbors)
    require(
        not spec.target.latent,
        "observations include the noise; validate without latent",
    )
    pairs = splits.make(table.x, table.features, folds, seed, groups, blocks, time)
    for train, test in tqdm.tqdm(pairs, unit="fold", disable=not progress):
        rows = table.take(train)
        model = estimator.MODEL.fit(clone(estimator).spec_for(rows), rows)
        sides = table.columns["censored"][test] if table.is_censored else None
        scored = _scored(model, table.take(test), spec, sides)
        parts += [each.assign(model=name, row=test) for name, each in scored.items()]
    held_out = pd.concat(parts, ignore_index=True)
    by_model = held_out.groupby("model", sort=False)
    return Validation(by_model.apply(summarize, include_groups=False), held_out)
