"""Which picture `predict --plot` draws for a fitted model."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.estimators import validation
from ppd_icl.estimators.observed import Tabular
from ppd_icl.estimators.regressor import PPDRegressor
from ppd_icl.support import files
from ppd_icl.tables.schema import Features

# An effect is drawn at so many steps, or at so many of the commonest levels.
_STEPS, _LEVELS = 48, 12


def is_drawn_in_place(features: Features) -> bool:
    """As a band or as maps. Otherwise a plot has each feature's effect."""
    return features.width <= 2 and not features.schema.levels


def _sweeps(fitted: Tabular) -> dict[str, pd.DataFrame]:
    """A summary along each feature, with the others at their median or their mode."""
    features, usual, axes = fitted.features_, [], []
    for i, column in enumerate(fitted.X_train_.T):
        seen = pd.Series(column).dropna()
        if i in features.schema.levels:
            axes.append(seen.value_counts().index[:_LEVELS].sort_values().to_numpy())
            usual.append(seen.mode().min())
        else:
            axes.append(np.unique(np.linspace(seen.min(), seen.max(), _STEPS)))
            usual.append(seen.quantile(interpolation="lower"))
    owners = np.repeat(range(len(axes)), list(map(len, axes)))
    x = np.tile(usual, (len(owners), 1))
    x[range(len(x)), owners] = np.concatenate(axes)
    summary, table = fitted._answer(x).summary(), features.table(x)
    return {
        name: summary.assign(at=table[name])[owners == i]
        for i, name in enumerate(features.names)
        if len(axes[i]) > 1
    }


def _held_out(fitted: Tabular) -> tuple[pd.DataFrame, str]:
    if isinstance(fitted, PPDRegressor):
        return validation.held_out_rows(fitted), "the data, each fifth held out in turn"
    predictive, y = fitted._left_out()  # type: ignore[attr-defined]
    return predictive.summary().assign(
        observed=y
    ), "the data, each row left out in turn"


def plot(
    fitted: Tabular,
    x: NDArray,
    summary: pd.DataFrame,
    shape: tuple[int, ...] | None,
    path: files.PathLike,
) -> None:
    """`summary` has `sd`, `observed`, any `p_exceeds_…` and any `exposure`."""
    # Matplotlib is slow to import.
    from ppd_icl.plots import canvas, effects, maps, predictions

    (X, y), columns = fitted.training_table(), fitted.observed_.columns
    options, features, target = fitted._fitted_options, fitted.features_, y.name
    if "exposure" in columns:  # Counts can be compared only as rates.
        y = (y / columns["exposure"]).rename(f"{y.name} per unit of exposure")
    if options.latent and not options.likelihood.additive:  # f is on another scale.
        y = (np.nan * y).rename(f"f, of {y.name}")
    if is_drawn_in_place(features):
        counts = ["mean", "low", "high", "sd"]
        summary[counts] = summary[counts].div(summary.get("exposure", 1), axis=0)
        # A row or a query with a missing cell has no place.
        is_seen, is_placed = X.notna().all(axis=1), ~np.isnan(x).any(1)
        X, y = X[is_seen], y[is_seen]
        queries, summary = features.table(x[is_placed]), summary[is_placed]
        if features.width == 1:
            figure = predictions.band(X, y, queries, summary, columns)
        else:
            figure = maps.maps(X, y, queries, {"": summary}, shape, features.lonlat)
    else:
        title = "the queries"
        if summary.observed.isna().all():
            summary, title = _held_out(fitted)
        is_binary = options.likelihood.labels.is_binary and not options.latent
        draw = predictions.reliability if is_binary else predictions.against_observed
        first = effects.effects(X, _sweeps(fitted), y.name)[1]
        figure = draw(summary.observed, summary, target, title, first)
    canvas.save(figure, path)
