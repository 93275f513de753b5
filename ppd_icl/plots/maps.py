"""Maps of predictions over two features, with the samples on them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ppd_icl.plots.canvas import SHOWN, literal, on_axis, panels, some, tidy_ticks
from ppd_icl.tables import globe

_VALUES = {"mean": "mean", "low": "5% quantile", "high": "95% quantile"}

# Features whose ranges differ by more than this are taken to have different units.
_ELONGATION = 8


def placed(
    points: pd.DataFrame, samples: pd.DataFrame, is_lonlat: bool
) -> list[NDArray]:
    """East and north. Longitudes run on through any seam among the samples."""
    east, north = (on_axis(points.iloc[:, i]) for i in range(2))
    if is_lonlat:
        middle = np.mean(globe.arc(samples.iloc[:, 0].to_numpy()))
        is_near = abs(east - middle) <= 180 + 1e-9
        east = np.where(is_near, east, globe.unwrapped(east, float(middle) - 180))
    return [east, north]


def _aspect(where: list[NDArray], is_lonlat: bool) -> float | None:
    """The length of a unit north over a unit east, if the two are distances."""
    if any(values.dtype.kind == "M" for values in where):
        return None
    if is_lonlat:
        middle = (np.nanmax(where[1]) + np.nanmin(where[1])) / 2
        return 1 / max(np.cos(np.radians(middle)), 0.1)
    ranges = _ranges(where)
    return 1.0 if 0 < max(ranges) <= _ELONGATION * min(ranges) else None


def _ranges(where: list[NDArray]) -> list[float]:
    return [np.nanmax(values) - np.nanmin(values) for values in where]


def _panel_size(where: list[NDArray], is_lonlat: bool) -> tuple[float, float]:
    """In inches: a map of the region's shape, and room for its labels."""
    aspect, (width, height) = _aspect(where, is_lonlat), _ranges(where)
    tall = np.clip(aspect * height / width, 0.3, 2.5) if aspect and width else 1
    return 3 / tall**0.5 + 1.1, 3 * tall**0.5 + 0.7


def frame(
    ax: Any, samples: pd.DataFrame, where: list[NDArray], is_lonlat: bool
) -> None:
    """Labels, and an aspect that keeps distances true."""
    ax.set(xlabel=literal(samples.columns[0]), ylabel=literal(samples.columns[1]))
    tidy_ticks(ax)
    if aspect := _aspect(where, is_lonlat):
        ax.locator_params(nbins=4)
        ax.set_aspect(aspect)
    if is_lonlat:
        examples = samples.iloc[:, 0].to_numpy()

        def label(value: NDArray, _: Any) -> str:
            return f"{globe.written_like(value, examples):.8g}".replace("-", "−")

        ax.xaxis.set_major_formatter(label)


def _scales(summaries: Mapping[str, pd.DataFrame], y: pd.Series) -> dict[str, tuple]:
    """For each column: its title, its colour bar's label, and its colours."""
    table = pd.concat(summaries.values())

    def spanning(*names: str) -> dict[str, Any]:
        values = table[list(names)].replace([np.inf, -np.inf], np.nan)
        return {"vmin": values.min(axis=None), "vmax": values.max(axis=None)}

    shared = literal(y.name), spanning(*_VALUES)
    scales = {key: (title, *shared) for key, title in _VALUES.items()}
    if "sd" in table and np.isfinite(table.sd).any():
        scales["sd"] = "sd", literal(y.name), spanning("sd") | {"cmap": "magma"}
    for key in (key for key in table if key.startswith("p_exceeds_")):
        title = f"P(above {key.removeprefix('p_exceeds_')})"
        scales[key] = title, "probability", {"vmin": 0, "vmax": 1, "cmap": "RdYlBu_r"}
    return scales


def maps(
    X: pd.DataFrame,
    y: pd.Series,
    queries: Any,
    summaries: Mapping[str, pd.DataFrame],
    shape: tuple[int, ...] | None = None,
    lonlat: tuple[int, int] | None = None,
    gap: pd.DataFrame | None = None,
) -> Figure:
    """For each summary: its mean and quantiles on one colour scale, then the rest.

    Args:
      summaries: each has `mean`, `low` and `high`, and any `sd` and `p_exceeds_…`.
      shape: of the grid that the queries form, if they form one.
      lonlat: the places of those two features. Longitude is drawn across.
      gap: a difference of two summaries, for a last row with a scale of its own.
    """
    order = list(lonlat or (0, 1))
    scales = _scales(summaries, y)
    is_lonlat = bool(lonlat)
    X, queries = X.iloc[:, order], pd.DataFrame(queries).iloc[:, order]
    where = placed(queries, X, is_lonlat)
    rows = some(X.assign(**{" value": y.to_numpy()}))
    samples, lines = placed(rows, X, is_lonlat), -(-len(scales) // 3)
    count = len(summaries) * lines
    figure, grid = panels(count + (gap is not None), 3, _panel_size(where, is_lonlat))
    axes = grid[:count].reshape(len(summaries), -1)
    dot = np.clip(6000 / len(rows), 1.5, 30)

    def draw(ax: Any, values: pd.Series, title: str, style: dict[str, Any]) -> Any:
        if shape:
            cells = (np.reshape(a, shape) for a in (*where, values.to_numpy()))
            image = ax.pcolormesh(*cells, **style)
            # Samples outside the grid must not widen the view.
            ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        else:
            size = np.clip(40_000 / len(queries), 0.5, 34)
            image = ax.scatter(*where, size, values, "s", linewidths=0, **style)
        ax.set_title(title, fontsize=10)
        return image

    for ax in axes[:, len(scales) :].flat:
        ax.remove()
    for column, (key, (title, label, colours)) in zip(
        axes.T, scales.items(), strict=False
    ):
        for ax, (name, summary) in zip(column, summaries.items(), strict=True):
            style = colours | {"rasterized": True}
            image = draw(ax, summary[key], f"{name}: {title}" if name else title, style)
            if key in _VALUES and y.notna().any():
                edge = {"edgecolors": "k", "linewidths": 0.4 * (len(X) < SHOWN)}
                ax.scatter(*samples, dot, rows[" value"], **edge, **style)
            else:
                ax.scatter(*samples, dot / 4, "0.5", linewidths=0, rasterized=True)
            frame(ax, X, where, is_lonlat)
        if key not in ("mean", "low"):
            beside = axes[:, :3] if key in _VALUES else column
            figure.colorbar(
                image, ax=list(beside.flat), label=label, aspect=20 * len(column)
            )
    if gap is not None:
        limit = gap[list(_VALUES)].abs().max(axis=None)
        style = {"vmin": -limit, "vmax": limit, "cmap": "RdBu_r", "rasterized": True}
        for ax, (key, title) in zip(grid[-1], _VALUES.items(), strict=True):
            image = draw(ax, gap[key], f"difference: {title}", style)
            frame(ax, X, where, is_lonlat)
        figure.colorbar(image, ax=list(grid[-1]), label=literal(y.name))
    return figure
