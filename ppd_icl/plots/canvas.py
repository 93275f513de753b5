"""Figures that need no display, and are saved whole or not at all."""

import io
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import dates, rc_context, ticker
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ppd_icl.errors import require
from ppd_icl.support import files

SHOWN = 5000


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Shows the figure in a notebook, where pyplot has not been set up."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=90)
        return buffer.getvalue()


def panels(
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (4.2, 3.2),
    **options: Any,
) -> tuple[Figure, Any]:
    """A figure with a two-dimensional array of axes, each of this size in inches."""
    figure = _Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def literal(text: object) -> str:
    """A user's text, with no `$` left to start mathematics."""
    return str(text).replace("$", r"\$")


def some(table: pd.DataFrame) -> pd.DataFrame:
    """More rows than these would only be slow, and hide what lies under them."""
    return table.sample(SHOWN, random_state=0) if len(table) > SHOWN else table


def on_axis(values: pd.Series) -> NDArray:
    """Dates in UTC, and durations in days."""
    if values.dtype.kind == "m":
        return (values / pd.Timedelta(days=1)).to_numpy()
    is_zoned = values.dtype.kind == "M" and values.dt.tz
    return (values.dt.tz_convert(None) if is_zoned else values).to_numpy()


def tidy_ticks(ax: Any) -> None:
    """Dates without their repeated parts, and numbers without an offset."""
    for axis in (ax.xaxis, ax.yaxis):
        if isinstance(axis.get_major_locator(), dates.DateLocator):
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif isinstance(axis.get_major_formatter(), ticker.ScalarFormatter):
            axis.get_major_formatter().set_useOffset(False)


def check_format(path: files.PathLike | None) -> None:
    require(
        not path
        or Path(path).suffix[1:].lower() in FigureCanvasBase.get_supported_filetypes(),
        f"cannot draw to {path}; end its name in .png, .pdf or .svg",
    )


def save(figure: Figure, path: files.PathLike, dpi: int = 150) -> None:
    check_format(path)
    kind = Path(path).suffix[1:].lower()
    # Journals refuse the default Type 3 fonts. With no date, a rerun changes no byte.
    options: Any = {"metadata": {"CreationDate": None}} if kind == "pdf" else {}
    with files.atomic(path) as scratch, rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, format=kind, dpi=dpi, **options)
