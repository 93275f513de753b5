"""Scores of predictions against held-out labels, chosen to suit the labels."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from ppd_icl.evaluation.metrics import LEVELS
from ppd_icl.likelihoods.supports import SUPPORTS, Support
from ppd_icl.predictor.adaptive.model import NAME as ADAPTIVE
from ppd_icl.predictor.predictive import Predictive


def pointwise(
    predictive: Predictive,
    y: NDArray,
    labels: Support = SUPPORTS["real"],
    censored: NDArray | None = None,
) -> pd.DataFrame:
    """Each observation beside its prediction, and the scores that suit it.

    A count or a censored label has a range of levels, and `pit` is drawn from it.
    `residual` is that level as a standard normal number: for a normal, the miss in sd.
    """
    table = predictive.summary().assign(observed=y)
    log_score, high = -predictive.log_density(y), predictive.cdf(y)
    if labels.is_binary:
        error = (1.0 * (abs(table["mean"] - y) >= 0.5)).where(table["mean"].notna())
        return table.assign(brier=predictive.crps(y), log_score=log_score, error=error)
    low = predictive.cdf(y - 1) if labels.is_discrete else high
    if hasattr(predictive.distribution, "probability"):  # It may have atoms.
        low = high - predictive.distribution.probability(y)
    if censored is None:
        table["crps"] = predictive.crps(y)
    else:  # A distance from a value that is not known has no meaning.
        sides, table["censored"] = [censored < 0, censored > 0], censored
        with np.errstate(divide="ignore"):
            tails = [-np.log(high), -np.log(predictive.exceeds(y))]
        log_score = np.select(sides, tails, log_score)
        low, high = np.where(sides[0], 0, low), np.where(sides[1], 1, high)
    pit = low + (high - low) * np.random.default_rng(0).random(len(y))
    residual = special.ndtri(pit.clip(1e-15, 1 - 1e-15))
    return table.assign(pit=pit, residual=residual, log_score=log_score)


def _quarters(rows: pd.DataFrame) -> pd.Series:
    """Each row's quarter of the predicted means, from 0 to 3."""
    return (rows["mean"].rank(method="first") - 1) * 4 // rows["mean"].count()


def summarize(rows: pd.DataFrame) -> pd.Series:
    """The scores (lower is better) and the coverage, with standard errors."""
    miss, values = rows["mean"] - rows.observed, {}
    if "crps" in rows:
        values = {"rmse": miss**2, "crps": rows.crps}
    values["log_score"] = rows.log_score
    if "brier" in rows:
        values |= {"brier": rows.brier, "error_rate": rows.error}
    for level in LEVELS if "pit" in rows else ():
        inside = (rows.pit - 0.5).abs() <= level / 200
        values[f"coverage_{level}"] = inside.astype(float).where(rows.pit.notna())
    if "pit" in rows:
        for k in range(4):
            own = values["coverage_90"][_quarters(rows) == k]
            values[f"coverage_90_quarter_{k + 1}"] = own
    summary = {}
    with np.errstate(invalid="ignore"):
        for name, value in values.items():
            summary[name], summary[f"{name}_stderr"] = value.mean(), value.sem()
        if "rmse" in summary:
            summary["rmse"] **= 0.5
            summary["rmse_stderr"] /= 2 * summary["rmse"]
    return pd.Series(summary | {"unanswered": rows["mean"].isna().sum()})


def _excess(gaps: NDArray, levels: NDArray | float, count: int) -> NDArray:
    """Above 1 where a coverage is off by 3 standard errors and by 3 points."""
    return abs(gaps) / np.maximum(3 * np.sqrt(levels * (1 - levels) / count), 0.03)


def _cure(rows: pd.DataFrame, is_narrow: bool) -> str:
    if rows.residual.skew() > 0.7 and rows.observed.min() > 0:
        return "the misses are skewed upwards, so try --transform=log"
    if rows.residual.kurt() > 2:
        return (
            "a few misses are far larger than the rest, so try --likelihood=student_t"
        )
    if is_narrow:
        return (
            "try a rougher kernel such as matern32, a trend such as linear+matern32, "
            "or --prior_mean=estimated"
        )
    return "try a smaller --noise, or --noise_column if the labels' errors differ"


def advice(rows: pd.DataFrame) -> str | None:
    """A sentence on coverage that is off, at some level or in some quarter; or None."""
    if "pit" not in rows or len(rows := rows.dropna(subset="pit")) < 10:
        return None
    levels, widths = np.array(LEVELS) / 100, 2 * (rows.pit - 0.5).abs()
    held = np.array([(widths <= level).mean() for level in levels])
    excess = _excess(held - levels, levels, len(rows))
    quarters = (widths <= 0.9).groupby(_quarters(rows)).mean().to_numpy()
    if excess.max() > 1:
        level, share = levels[excess.argmax()], held[excess.argmax()]
        found = f"the {level:.0%} intervals hold {share:.0%} of the held-out rows"
        cure = f"{_cure(rows, share < level)}, or else --adaptive"
    elif len(rows) >= 80 and _excess(quarters.min() - 0.9, 0.9, len(rows) // 4) > 1:
        level, share, cure = 0.9, quarters.min(), "try --adaptive"
        which = ("lowest", "second", "third", "highest")[quarters.argmin()]
        found = (
            f"the 90% intervals hold {share:.0%} in the {which} quarter of predictions"
        )
    else:
        return None
    if "model" in rows and rows.model.iloc[0] == ADAPTIVE:
        cure = "allow for that, or add rows and features that are like those held out"
    return f"{found}, so they are too {'narrow' if share < level else 'wide'}; {cure}"
