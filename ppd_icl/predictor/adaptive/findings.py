"""What the adaptive estimator found in a table, as numbers and in words."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ppd_icl.predictor.adaptive.encoder import Encoder, Rows
from ppd_icl.predictor.adaptive.ensemble import Ensemble
from ppd_icl.predictor.adaptive.histogram import Histogram
from ppd_icl.predictor.adaptive.members import KINDS

_KERNELS = {
    "product": "ANOVA",
    "stepped": "Laplace on ranks",
    "round": "Matérn 3/2",
    "turned": "RBF with projections",
}

# A smaller bend hardly changes the labels.
_STRAIGHT = 0.5

# At most this many atoms are listed.
_LISTED = 3


class Findings(NamedTuple):
    """What a fit found, judged on rows that were left out one at a time.

    Attributes:
      members: a row for each, with its `weight`, its `bend` and its `tail`.
      sds: the 10% and the 90% quantile over the rows of the predictive sd.
      coverage: of the 90% intervals.
    """

    members: pd.DataFrame
    sds: tuple[float, float]
    coverage: float


def of(ensemble: Ensemble, found: Histogram, y: np.ndarray) -> Findings:
    """An ensemble's findings, from what it says of the labels y when they are out."""
    own = ensemble.params
    members = pd.DataFrame(
        {
            "weight": {name: own.pool[name] for name in KINDS if name in own.pool},
            "bend": ensemble.warp.bend,
            "tail": own.weights[0, 0] / own.weights[0].sum(),
        }
    )
    is_inside = (found.quantile(0.05) <= y) & (y <= found.quantile(0.95))
    return Findings(members, tuple(np.quantile(found.sd, [0.1, 0.9])), is_inside.mean())


def _transform(bend: float, y: np.ndarray) -> str:
    """The transform in words. A bend makes it log(y + c), or else −log(c − y)."""
    if abs(bend) < _STRAIGHT:
        return "modelled on its own scale"
    gap = np.ptp(y) / np.expm1(abs(bend))
    if bend < 0:
        return f"skewed to the left, and modelled as −log({y.max() + gap:.4g} − y)"
    if y.min() > 0 and 0.75 < bend / np.log(y.max() / y.min()) < 1.25:
        return "modelled on nearly a log scale"
    shift = f"{'+' if gap > y.min() else '−'} {abs(gap - y.min()):.4g}"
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


def in_words(found: Findings, ensemble: Ensemble, encoder: Encoder) -> list[str]:
    """Four lines: the model, the target, the predictive sd, and the coverage."""
    own, (low, high) = ensemble.params, found.sds
    weights = found.members.weight.sort_values(ascending=False)
    kernels = (
        f"{_KERNELS.get(k, k)} {w:.0%}" for k, w in weights.items() if w >= 0.005
    )
    model = f"an average of Gaussian processes, with the kernels {', '.join(kernels)}"
    if (draws := len(next(iter(own.members.values())).values.noise)) > 1:
        model += f"; each over {draws} posterior draws of its hyperparameters"
    if own.neighbors:
        model += f"; each on a query's {own.neighbors} nearest rows"
    held = f"the 90% intervals hold {found.coverage:.0%} of {len(own.kept):,} rows"
    if copies := len(encoder.y) - len(encoder.rows.views):
        held += f"; {copies:,} duplicate rows were set aside"
    return [
        f"model: {model}",
        f"target: {_target(encoder.rows, ensemble.warp.bend)}",
        f"predictive sd: from {low:.3g} to {high:.3g} over the middle 80% of the rows",
        f"leave-one-out: {held}",
    ]
