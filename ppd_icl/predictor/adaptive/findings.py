"""What the adaptive estimator found in a table, as numbers and in words."""

import numpy as np
import pandas as pd

from ppd_icl.histogram import Histogram
from ppd_icl.predictor.adaptive.candidates import FOLDS
from ppd_icl.predictor.adaptive.classes import ClassParams
from ppd_icl.predictor.adaptive.encoder import Encoder, Rows
from ppd_icl.predictor.adaptive.ensemble import Ensemble, Params
from ppd_icl.predictor.adaptive.settings import LOGISTIC, NAMES, UNGROUPED
from ppd_icl.tables.table import Table

_KERNELS = {
    "product": "ANOVA",
    "stepped": "Laplace on ranks",
    "round": "Matérn 3/2",
    "turned": "RBF with projections",
    UNGROUPED: "Matérn 3/2 without the groups",
}
_KERNELS |= {name: f"logistic {_KERNELS[kind]}" for name, kind in LOGISTIC.items()}

# A smaller bend hardly changes the labels.
_STRAIGHT = 0.5

# At most this many atoms are listed.
_LISTED = 3


def weights(pool: dict[str, np.ndarray]) -> pd.DataFrame:
    """A row for each member, with its share of the pool as its `weight`."""
    found = pd.Series({name: pool[name] for name in NAMES if name in pool}, dtype=float)
    return (found / max(found.sum(), 1e-300)).to_frame("weight")


def coverage(found: Histogram, y: np.ndarray) -> float:
    """The share of the labels y that lie inside their 90% intervals."""
    return np.mean((found.quantile(0.05) <= y) & (y <= found.quantile(0.95)))


def _rounded(value: float, digits: int) -> str:
    """A number as text, to this many significant digits: 44600, and not 4.46e+04."""
    return f"{float(f'{value:.{digits}g}'):.12g}"


def _transform(bend: float, y: np.ndarray) -> str:
    """The transform in words. A bend makes it log(y + c), or else −log(c − y)."""
    if abs(bend) < _STRAIGHT:
        return "modelled on its own scale"
    gap = np.ptp(y) / np.expm1(abs(bend))
    if bend < 0:
        limit = _rounded(y.max() + gap, 4)
        return f"skewed to the left, and modelled as −log({limit} − y)"
    if y.min() > 0 and 0.75 < bend / np.log(y.max() / y.min()) < 1.25:
        return "modelled on nearly a log scale"
    shift = f"{'+' if gap > y.min() else '−'} {_rounded(abs(gap - y.min()), 4)}"
    return f"skewed to the right, and modelled as log(y {shift})"


def _target(rows: Rows, bend: float) -> str:
    y, words = rows.labels.y, [_transform(bend, rows.labels.y)]
    words += ["whole numbers"] * bool(rows.scale.step)
    words += ["not negative"] * bool(y.min() >= 0)
    shares = pd.Series(y[rows.labels.is_atom]).value_counts() / len(y)
    if len(shares := shares[shares >= 0.1].head(_LISTED)):
        listed = (f"{value:g} ({share:.0%})" for value, share in shares.items())
        words.append(f"point masses at {', '.join(listed)}")
    return "; ".join(words)


def _model(params: Params | ClassParams, encoder: Encoder, table: Table) -> str:
    shares = weights(params.pool).weight.sort_values(ascending=False)
    kernels = (f"{_KERNELS.get(k, k)} {w:.0%}" for k, w in shares.items() if w >= 0.005)
    words = [f"an average of Gaussian processes, with the kernels {', '.join(kernels)}"]
    first = next(iter(params.members.values()))
    if (draws := len(first.values.noise)) == FOLDS:
        words.append(f"each fitted {FOLDS} times, without one fold of the rows")
    elif draws > 1:
        words.append(f"each over {draws} posterior draws of its hyperparameters")
    if params.neighbors:
        words.append(f"each on a query's {params.neighbors} nearest rows")
    if first.blocks:
        words.append(f"each on a block of {first.blocks.rows.shape[1]:,} nearby rows")
    names = table.features.names
    words += [f"the phase of {names[i]} in the {cycle}" for i, cycle in encoder.seasons]
    return f"model: {'; '.join(words)}"


def _copies(encoder: Encoder) -> str:
    count = len(encoder.y) - len(encoder.places)
    return f"; {count:,} duplicate rows were set aside" * bool(count)


def of_numbers(
    ensemble: Ensemble, encoder: Encoder, table: Table, found: Histogram, y: np.ndarray
) -> list[str]:
    """Four lines: the model, the target, the predictive sd, and the coverage.

    Args:
      found, y: the distributions of rows that were left out, and their labels.
    """
    low, high = (_rounded(sd, 3) for sd in np.quantile(found.sd, [0.1, 0.9]))
    held = f"the 90% intervals hold {coverage(found, y):.0%} of {len(y):,} rows"
    return [
        _model(ensemble.params, encoder, table),
        f"target: {_target(encoder.rows, ensemble.warp.bend)}",
        f"predictive sd: from {low} to {high} over the middle 80% of the rows",
        f"leave-one-out: {held}{_copies(encoder)}",
    ]


def of_classes(
    params: ClassParams, encoder: Encoder, table: Table, scores: pd.DataFrame
) -> list[str]:
    """Three lines: the model, the classes, and the `class_summary` of rows left out."""
    shares = pd.Series(table.labels).value_counts(normalize=True)
    listed = [f"{name} ({share:.0%})" for name, share in shares.head(_LISTED).items()]
    listed += ["…"] * (len(shares) > _LISTED)
    return [
        _model(params, encoder, table),
        f"target: {len(shares)} classes: {', '.join(listed)}",
        f"leave-one-out: right on {1 - scores.error.mean():.0%} of {len(scores):,} "
        f"rows, with a log loss of {scores.log_score.mean():.3g}{_copies(encoder)}",
    ]
