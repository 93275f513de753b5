"""Text to dates, never by a guess between day and month; and dates to days."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from ppd_icl.errors import InputError, require, warn
from ppd_icl.tables import numbers

_ISO = re.compile(r"\d{4}-\d\d?(-\d\d?([T ].*)?)?")
_DIGITS = re.compile(r"\d{1,4}([-/.])\w{1,9}\1\d{1,4}( .*)?")
_MICROSECONDS_A_DAY = 86_400e6


def _forms(cell: str) -> list[str]:
    """The formats that this cell may be in."""
    if _ISO.fullmatch(cell):
        return ["ISO8601"]
    if len(cell) > 60 or numbers.looks_numeric(cell):
        return []
    with warnings.catch_warnings(action="ignore"):  # It warns of the order not asked.
        forms = {guess_datetime_format(cell, first) for first in (False, True)}
    # Nobody writes the year, the day, and then the month.
    return sorted(f for f in forms if f and "%Y" in f and not re.match("%Y.%d", f))


def is_dated(cells: pd.Series) -> bool:
    """Whether most of the first cells with a value look like dates."""
    first = cells[~numbers.is_missing(cells)].head(9)
    found = [bool(_DIGITS.fullmatch(cell) or _forms(cell)) for cell in first]
    return 2 * sum(found) > len(found)


def read(cells: pd.Series, form: str) -> pd.Series:
    try:
        return pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    except ValueError:
        raise InputError(
            f"{form!r} is no date format; give one such as %d/%m/%Y"
        ) from None


def parse(
    cells: pd.Series, form: str | None, where: Callable[[Any], str]
) -> tuple[pd.Series, str | None]:
    """The dates, and the format that they showed. With any offsets they are in UTC.

    Args:
      where: names the cell with this index, for a message.
    """
    cells = cells.mask(numbers.is_missing(cells))
    present = cells.dropna()
    if present.empty:
        return pd.to_datetime(cells), form
    forms = [form] if form else sorted({f for c in present.head(9) for f in _forms(c)})
    readings = {each: read(cells, each) for each in forms or ["ISO8601"]}
    # The ISO form is never ambiguous, so it is read under any format.
    is_iso = present.str.fullmatch(_ISO.pattern).all()
    if is_iso and max(dates.count() for dates in readings.values()) < len(present):
        readings["ISO8601"] = read(cells, "ISO8601")
    best = max(readings, key=lambda each: readings[each].count())
    dates = readings[best]
    if len(bad := present[dates[cells.notna()].isna()]):
        raise InputError(
            f"{where(bad.index[0])}: cannot read {bad.iloc[0][:40]!r} as a date; write "
            "it as 2012-01-31, or give --date_format, such as %d/%m/%y"
        )
    rivals = [k for k, other in readings.items() if other.count() == dates.count()]
    require(
        all(readings[each].equals(dates) for each in rivals),
        f"{where(present.index[0])}: {present.iloc[0]!r} could have the day or the "
        f"month first; give --date_format={' or '.join(rivals)}",
    )
    has_offset = present.str.contains(r":\d\d.*(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$")
    if has_offset.any() and not has_offset.all():
        warn(f"{where(has_offset.idxmin())}: a time with no offset is taken as UTC")
    dates = dates if has_offset.any() else dates.dt.tz_localize(None)
    return dates, best if len(rivals) == 1 else None


def to_days(values: pd.Series) -> NDArray:
    """Since 1970 in UTC, or the length of a duration; NaN where there is none."""
    ticks = values.dt.as_unit("us").array.asi8
    return np.where(values.isna(), np.nan, ticks / _MICROSECONDS_A_DAY)


def from_days(days: NDArray) -> pd.Series:
    """As durations, rounded to 10 µs, which is more than `to_days` loses."""
    ticks = np.round(days * _MICROSECONDS_A_DAY, -1)
    return pd.Series(ticks.astype("timedelta64[us]"))


def warn_if_packed(name: object, values: NDArray) -> None:
    """20120131 is followed by 20120201, seventy later."""
    values = values[:2000][~np.isnan(values[:2000])]
    is_packed = len(values) > 1 and np.all((values % 1 == 0) & (values > 18e6))
    if is_packed and values.max() < 22e6:
        text = pd.Series(values.astype(np.int64).astype(str))
        if read(text, "%Y%m%d").notna().all():
            warn(
                f"{name!r} looks like dates written as {text[0]}, and is used as a "
                "number, which jumps at each month's end; name it in --features with "
                "--date_format=%Y%m%d, or convert it with pandas.to_datetime"
            )
