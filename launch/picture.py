"""Which picture `predict --plot` draws for a fitted model."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.predictor.model import TableModel
from ppd_icl.predictor.predictive import Predictive, class_summary
from ppd_icl.support import files
from ppd_icl.tables.schema import DATE, ZONED, Features

# An effect is drawn at so many steps, or at so many of the commonest levels.
_STEPS, _LEVELS = 48, 12

# A date gets more steps, to show its seasons. So many of the commonest classes show.
_DATE_STEPS, _CLASSES = 480, 8


def is_drawn_in_place(features: Features, classes: NDArray | None) -> bool:
    """Whether a plot is a band or maps. Otherwise it has each feature's effect."""
    return features.width <= 2 and not features.schema.levels and classes is None


def summary(
    model: TableModel, predictive: Predictive, observed: NDArray | None
) -> pd.DataFrame:
    """What `plot` needs of some answers, and of their labels if those are known."""
    if model.table.classes is None:
        return predictive.summary().assign(observed=observed)
    p = predictive.probabilities
    return class_summary(p, np.full(len(p), np.nan) if observed is None else observed)


def _curves(model: TableModel, x: NDArray) -> pd.DataFrame:
    """The summary at x; or a column for each of the commonest classes' probability."""
    found, classes = model.predict(x), model.table.classes
    if classes is None:
        return found.summary()
    shown = np.sort(pd.Series(model.table.y).value_counts().index[:_CLASSES]).astype(
        int
    )
    return pd.DataFrame(
        found.probabilities[:, shown], columns=classes[shown]
    ).add_prefix("p_")


def _sweeps(model: TableModel) -> dict[str, pd.DataFrame]:
    """A summary along each feature, with the others at their median or their mode."""
    features, usual, axes = model.table.features, [], []
    for i, column in enumerate(model.table.x.T):
        seen = pd.Series(column).dropna()
        if i in features.schema.levels:
            axes.append(seen.value_counts().index[:_LEVELS].sort_values().to_numpy())
            usual.append(seen.mode().min())
        else:
            steps = _DATE_STEPS if features.schema.kind(i) in (DATE, ZONED) else _STEPS
            axes.append(np.unique(np.linspace(seen.min(), seen.max(), steps)))
            usual.append(seen.quantile(interpolation="lower"))
    owners = np.repeat(range(len(axes)), list(map(len, axes)))
    x = np.tile(usual, (len(owners), 1))
    x[range(len(x)), owners] = np.concatenate(axes)
    summary, table = _curves(model, x), features.table(x)
    return {
        name: summary.assign(at=table[name])[owners == i]
        for i, name in enumerate(features.names)
        if len(axes[i]) > 1
    }


def plot(
    model: TableModel,
    x: NDArray,
    summary: pd.DataFrame,
    shape: tuple[int, ...] | None,
    path: files.PathLike,
) -> None:
    """Draws the answers at the queries x, which form a grid if it has a `shape`.

    Their `summary` has `sd`, `observed`, any `p_exceeds_…` and any `exposure`.
    """
    # Matplotlib is slow to import.
    from ppd_icl.plots import canvas, effects, maps, predictions

    (X, y), columns = model.table.frames(), model.table.columns
    assert isinstance(y, pd.Series)
    target, features, name = model.spec.target, model.table.features, y.name
    if "exposure" in columns:  # Counts can be compared only as rates.
        y = (y / columns["exposure"]).rename(f"{y.name} per unit of exposure")
    if target.latent and not target.likelihood.additive:  # f is on another scale.
        y = (np.nan * y).rename(f"f, of {y.name}")
    if is_drawn_in_place(features, classes := model.table.classes):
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
            summary, how = model.held_out()
            title = f"the data, {how}"
        is_binary = target.support.is_binary or classes is not None
        if classes is not None:
            name, y = (
                predictions.event(name, classes),
                y.rename(f"probability of {name}"),
            )
        draw = predictions.reliability if is_binary else predictions.against_observed
        first = effects.effects(X, _sweeps(model), y.name)[1]
        figure = draw(summary.observed, summary, name, title, first)
    canvas.save(figure, path)
