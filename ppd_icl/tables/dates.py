"""Text to dates, never by a guess between day and month; and dates to days."""

import datetime
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl.errors import InputError, require
from ppd_icl.tables import numbers

_MICROSECONDS_A_DAY = 86_400e6
_ORDERS = "%d/%m/%Y", "%m/%d/%Y"
_DIGITS = re.compile(r"\d{1,4}([-/.])\w{1,9}\1\d{1,4}( .*)?")

# Formats of dates that read as numbers: their decimals, and the range of such numbers.
_PACKED = {
    "%Y%m%d": (0, 18e6, 22e6),
    "%Y%m": (0, 18e4, 22e4),
    "%Y.%m": (2, 1800, 2200),
    "%m.%Y": (4, 1, 13),
}

# A two-digit year lies at most this many years from now.
_AHEAD = 20

# A cell's *shape* has 0 for each digit. These patterns are for shapes.
_ZEROS = str.maketrans("123456789", "0" * 9)
_ISO = re.compile(r"0000-00?(-00?)?|(0000-00?-00?|0{8})[T ][0:.]+ ?(Z|[+-][0:]+)?")
_TIME = re.compile(
    r"00?(?=:00(?!0)|[0.]* ?[AP]M)([:.]00)?([:.]00)?([.,]0+)?( ?[AP]M)?"
    r"( ?(?:UTC|GMT|Z))?( ?[+-]00:?00$)?",
    re.IGNORECASE,
)
_ZONE = re.compile(r":00.*(Z|[+-]00(:?00)?)$|UTC|GMT")

_YEAR = pd.date_range("2001", periods=365)
_NAMES = {"%B": set(_YEAR.month_name()), "%A": set(_YEAR.day_name())}
_WORDS = {name.lower(): code for code, names in _NAMES.items() for name in names}
_WORDS |= {name[:3]: code.lower() for name, code in _WORDS.items()} | {"sept": "%bt"}
_WORDS |= {word: word for word in ("t", "st", "nd", "rd", "th", "at")}


def _time_format(time: re.Match[str]) -> str:
    minutes, seconds, fraction, half, name, offset = (g or "" for g in time.groups())
    parts = (minutes, "%M"), (seconds, "%S"), (fraction, "%f")
    clock = "".join(found[0] + code for found, code in parts if found)
    zone = name + (offset and offset.rstrip("+-0:") + "%z")
    return (f"%I{clock}{half[:-2]}%p" if half else f"%H{clock}") + zone


def _format(shape: str, is_day_first: bool) -> str | None:
    """What reads cells of this shape, if they have a month and a four-digit year.

    pandas' own guess fails on `3:00 PM`, `JAN` and `May`, and its reading without a
    format swaps day and month from cell to cell.
    """
    if _ISO.fullmatch(shape):
        return "ISO8601"
    if len(shape) > 60 or "%" in shape or numbers.looks_numeric(shape):
        return None
    day, _, clock = shape.rpartition(" ")
    is_bare = clock in ("00", "0000", "000000")  # A time with no colon.
    if (
        is_bare
        and "%d" in (form := _format(day, is_day_first) or "")
        and "%H" not in form
    ):
        return f"{form} {'%H%M%S'[: len(clock)]}"
    time = re.search(rf"(?<![0.+]){_TIME.pattern}", shape, _TIME.flags)
    day = shape[: time.start()] + "\0" + shape[time.end() :] if time else shape
    form = re.sub(r"[^\W\d]+", lambda word: _WORDS.get(word[0].lower(), "?"), day)
    sizes = [len(digits) for digits in re.findall("0+", form)]
    is_named = "%b" in form.lower()
    count = len(sizes) - 1 + is_named
    if "?" in form or sorted(sizes)[-1:] != [4] or sum(k > 2 for k in sizes) > 1:
        return None
    if count not in (1, 2) or form.lower().count("%b") > 1:
        return None
    # Nobody writes the year, the day, and then the month.
    is_day_first = is_named or (is_day_first and count == 2 and sizes[0] < 4)
    codes = iter(("%d", "%m") if is_day_first else ("%m", "%d"))
    form = re.sub("0+", lambda run: "%Y" if len(run[0]) == 4 else next(codes), form)
    return form.replace("\0", _time_format(time)) if time else form


def read(cells: pd.Series, form: str) -> pd.Series:
    """In UTC, with NaT for what does not fit. pandas would read `today` as a date."""
    cells = cells.where(cells.str.contains(r"\d", na=False))
    try:
        found = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    except (ValueError, re.error):
        raise InputError(
            f"{form!r} is no date format; give one such as %d/%m/%Y"
        ) from None
    return found.dt.as_unit("us")


def _by_shape(cells: pd.Series, is_day_first: bool) -> pd.Series:
    forms = (shapes := cells.str.translate(_ZEROS)).map(
        {shape: _format(shape, is_day_first) or "%Y-%m-%d" for shape in set(shapes)}
    )
    # Before pandas 3, a time with no offset would take that of the row before.
    groups = cells.groupby([forms, shapes.where(forms == "ISO8601", "")])
    return pd.concat(read(own, form) for (form, _), own in groups).sort_index()


def unpacked(values: pd.Series) -> pd.Series | None:
    """Numbers such as 20120131, 201201 or 2012.01 as dates; None unless all can be."""
    for form, (decimals, low, high) in _PACKED.items():
        if not (values.count() and low < values.min() and values.max() < high):
            continue
        if values.round(decimals).equals(values):
            found = read(values.map(f"{{:.{decimals}f}}".format), form)
            if found.dt.year.between(1800, 2199).sum() == values.count():
                return found.dt.tz_localize(None)
    return None


def is_packed(values: pd.Series) -> bool:
    """Whether a column of numbers holds dates, such as 20120131 or 2012.01.

    With no day, they must vary in month and year. 2010.1 and 2011.1 fit by chance.
    """
    if unpacked(pd.to_numeric(values.dropna().head(9), errors="coerce")) is None:
        return False
    values = pd.Series(pd.to_numeric(values, errors="coerce").dropna().unique())
    if (found := unpacked(values)) is None or values[0] > 1e6:
        return found is not None and len(values) > 1
    years, months = found.dt.year, found.dt.month
    is_varied = min(years.nunique(), months.nunique()) > 1 and (years % 10).any()
    return bool(len(values) > 2 and is_varied)


def _is_short_month(cell: str) -> bool:
    """Whether a cell is like Nov-21, which spreadsheets show for a month or a day."""
    found = re.fullmatch(r"([a-z]+)[-/ ]\d\d|\d\d?[-/]([a-z]+)", cell.lower())
    return bool(found and _WORDS.get(found[1] or found[2], "").lower().startswith("%b"))


def is_dated(cells: pd.Series) -> bool:
    """Whether most of the first cells with a value look like dates, and not numbers."""
    first = cells[~numbers.is_missing(cells)].head(9).reset_index(drop=True)
    shaped = [bool(_format(cell.translate(_ZEROS), True)) for cell in first]
    found = np.array([_DIGITS.fullmatch(c) or _is_short_month(c) for c in first], bool)
    for is_day_first in (False, True) * any(shaped):  # 12-1001 is a code.
        found |= (_by_shape(first, is_day_first).dt.year >= 1600).to_numpy()
    return 2 * found.sum() > len(found)


def _readings(cells: pd.Series, form: str | None) -> dict[str, pd.Series]:
    """A format that does not fit all cells still says if the day comes first."""
    if not form or form == "ISO8601":
        return {order: _by_shape(cells, order == _ORDERS[0]) for order in _ORDERS}
    if (found := read(cells, form)).notna().all():
        return {form: found}
    if not re.search("%d.*%m|%m.*%d", form):
        return {form: found} | _readings(cells, None)
    order = _ORDERS[form.index("%m") < form.index("%d")]
    return {form: found} | {order: _by_shape(cells, order == _ORDERS[0])}


def _in_their_century(dates: pd.Series, place: str) -> pd.Series:
    """Moves two-digit years out of the far future, where Python puts 68 as 2068."""
    now = datetime.date.today().year
    dates = dates.mask(dates.dt.year > now + _AHEAD, dates - pd.DateOffset(years=100))
    first, last = dates.min().year, dates.max().year
    require(
        last <= now or last - first <= 50,
        f"{place}: these two-digit years would run from {first} to {last}, so their "
        "century is unclear; write them with four digits",
    )
    return dates


def parse(
    cells: pd.Series, form: str | None, where: Callable[[Any], str]
) -> tuple[pd.Series, str | None]:
    """The dates, and the order that they showed. With any offsets they are in UTC.

    Args:
      where: names the cell with this index, for a message.
    """
    index, cells = cells.index, cells.reset_index(drop=True)
    present = cells[~numbers.is_missing(cells)]
    if present.empty:
        return pd.Series(pd.NaT, index, "datetime64[us]", cells.name), form
    readings = _readings(present, form)
    if not any(each.notna().all() for each in readings.values()):
        values = pd.to_numeric(present, errors="coerce")
        if values.notna().all() and (found := unpacked(values)) is not None:
            return found.reindex(cells.index).set_axis(index), form
    best = max(readings, key=lambda each: readings[each].count())
    if len(bad := present[(dates := readings[best]).isna()]):
        raise InputError(
            f"{where(index[bad.index[0]])}: cannot read {bad.iloc[0][:40]!r} as a "
            "date; write it as 2012-01-31, or give --date_format, such as %d/%m/%y or "
            "%b-%y"
        )
    rivals = [k for k, other in readings.items() if other.count() == dates.count()]
    require(
        all(readings[each].equals(dates) for each in rivals),
        f"{where(index[present.index[0]])}: {present.iloc[0]!r} could have the day or "
        f"the month first; give --date_format={' or '.join(rivals)}",
    )
    if "%y" in best:
        dates = _in_their_century(dates, where(index[dates.idxmax()]))
    shapes = present.str.translate(_ZEROS)
    has_offset = shapes.isin([shape for shape in set(shapes) if _ZONE.search(shape)])
    require(
        has_offset.all() or not has_offset.any() or form == "ISO8601",
        f"{where(index[has_offset.idxmin()])}: this time has no zone, and others have "
        "one; give it one, or give --date_format=ISO8601 to take it as UTC",
    )
    dates = dates if has_offset.any() else dates.dt.tz_localize(None)
    shown = best if rivals == [best] else form
    return dates.reindex(cells.index).set_axis(index), shown


def to_days(values: pd.Series) -> NDArray:
    """Since 1970 in UTC, or the length of a duration; NaN where there is none."""
    coarse = values.dt.as_unit("us")
    ticks = coarse.array.asi8
    if values.dt.unit == "ns":
        ticks = ticks + (values.array.asi8 - 1000 * ticks) / 1000
    return np.where(values.isna(), np.nan, ticks / _MICROSECONDS_A_DAY)


def from_days(days: NDArray) -> pd.Series:
    """Days as durations: to the nanosecond if all are short, and else to 10 µs."""
    ticks = days * _MICROSECONDS_A_DAY
    if not (abs(days) > 10).any() and (np.round(1000 * ticks) % 10_000 > 0).any():
        return pd.Series(np.round(1000 * ticks).astype("timedelta64[ns]"))
    return pd.Series(np.round(ticks, -1).astype("timedelta64[us]"))
