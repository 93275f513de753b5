"""What each column of a file holds: numbers, dates or categories, or no feature."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppd_icl.errors import InputError, require, warn
from ppd_icl.tables import dates, numbers, text
from ppd_icl.tables.source import Source, fold
from ppd_icl.tables.units import is_constant

# Whole numbers under the first names are identifiers. Under the second they are if
# they count the rows: `NO` may be nitric oxide, and `hour` is a feature even then.
_IDENTIFIER = re.compile(
    r"|#|unnamed.*|(.*[ _.])?id|(row|record|obs)[ _.]?(names?|number|no|id)?|index|idx"
)
_COUNTER = re.compile(
    r".*id|(.*[ _./])?(n[or°]|num|number)\.?|\.\.\.1|level_0|key|serial|seq|entry|line"
    r"|sample|case|subject|observation|item"
)

logger = logging.getLogger("ppd_icl")


class Reader:
    """Parses the columns of one file. What it learns holds for the later batches."""

    def __init__(
        self,
        source: Source,
        decimal: str | None,
        date_format: str | None,
        missing: Sequence[float] | None = None,
    ) -> None:
        self.source, self.date_format, self.missing = source, date_format, missing
        self.parser = numbers.Parser(str(source.path), source.separator, decimal)
        self.forms: dict[int, str | None] = {}

    def without_codes(self, cells: pd.Series) -> pd.Series:
        """A column's cells, with those emptied that hold a code for a missing value."""
        if not self.missing:
            return cells
        return cells.mask(pd.to_numeric(cells, errors="coerce").isin(self.missing), "")

    def numbers(self, cells: pd.DataFrame, i: int) -> pd.Series:
        values = self.parser.parse(cells, i, self.source.columns[i])
        values[np.isin(values, self.missing or ())] = np.nan
        return pd.Series(values, cells.index)

    def dates(self, cells: pd.DataFrame, i: int) -> pd.Series:
        def where(line: int) -> str:
            return f"{self.source.path}, row {line}, column {self.source.columns[i]!r}"

        form = self.date_format or self.forms.get(i)
        found, self.forms[i] = dates.parse(self.without_codes(cells[i]), form, where)
        return found

    def durations(self, cells: pd.DataFrame, i: int) -> pd.Series:
        """A file gives them in days."""
        return dates.from_days(self.numbers(cells, i).to_numpy()).set_axis(cells.index)

    def categories(self, cells: pd.DataFrame, i: int) -> pd.Series:
        return text.categories(self.without_codes(cells[i]))

    def kind(self, cells: pd.Series) -> str:
        """Whether a column holds "numbers", "dates" or "categories".

        It holds dates if it fits `date_format`, as a number does only with all its
        digits. Otherwise `text.kind_of` decides.
        """
        cells = self.without_codes(cells)
        if self.date_format:
            first = cells[~numbers.is_missing(cells)].head(9)
            found = dates.read(first, self.date_format)
            fits = bool(found.notna().any())
            if numbers.is_numeric(first):
                again = found.dt.strftime(self.date_format).fillna("")
                fits = [t.lstrip("0") for t in again] == [t.lstrip("0") for t in first]
            if fits:
                return "dates"
        return text.kind_of(cells)

    def named(self, cells: pd.DataFrame, i: int) -> pd.Series:
        """A column that the user has named, as what it holds."""
        kind = self.kind(cells[i])
        try:
            return getattr(self, kind)(cells, i)
        except InputError as error:
            is_text = kind == "numbers" and not numbers.is_numeric(cells[i])
            more = "; if the column holds labels, name it in --categorical"
            raise InputError(f"{error}{more * is_text}") from None


def _is_row_number(name: str, values: np.ndarray) -> bool:
    if not np.array_equal(values, np.round(values)):
        return False
    counts = np.array_equal(np.sort(values), values.min() + np.arange(len(values)))
    is_counter = counts and values.min() in (0, 1) and _COUNTER.fullmatch(fold(name))
    return bool(is_counter or _IDENTIFIER.fullmatch(fold(name)))


def default_features(
    reader: Reader,
    cells: pd.DataFrame,
    taken: Sequence[int],
    has_others: bool,
    takes_more: bool = False,
) -> dict[int, pd.Series]:
    """Every column that holds numbers which vary, and is no row number.

    Args:
      takes_more: also dates that vary, and text whose values repeat.
    """
    source, parsed = reader.source, {}
    reasons: dict[int, str] = {}
    for i in (i for i in range(len(source.columns)) if i not in taken):
        kind = reader.kind(cells[i])
        if kind == "categories" or not numbers.is_numeric(cells[i]):
            is_empty = numbers.is_missing(cells[i]).all()
            reasons[i] = "empty" if is_empty else kind if kind == "dates" else "text"
            if takes_more and kind != "numbers":
                own = getattr(reader, kind)(cells, i)
                is_usable = kind == "dates" or not text.is_free_text(
                    own.nunique(), own.count()
                )
                if own.nunique(dropna=False) > 1 and is_usable:
                    parsed[i] = own
                    del reasons[i]
            continue
        parsed[i] = reader.numbers(cells, i)
        values = parsed[i].dropna().to_numpy()
        if not len(values):
            reasons[i] = "empty"
        elif len(cells) > 1 and is_constant(values):
            reasons[i] = "constant"
        elif len(cells) > 1 and _is_row_number(source.columns[i], values):
            reasons[i] = "row numbers"
        elif kind == "dates":
            parsed[i] = reader.dates(cells, i)
    if parsed.keys() <= reasons.keys() and not has_others:
        # One column of dates, or else a lone counter, is all that can have been meant.
        left = [i for i in reasons if reasons[i] == "dates"] or list(parsed)
        require(
            len(left) == 1,
            f"{source.path} has no column of numbers that vary besides the target; "
            "name the features with --features",
        )
        if (reason := reasons.pop(left[0])) == "dates":
            parsed[left[0]] = reader.dates(cells, left[0])
        else:
            warn(
                f"the only possible feature, {source.columns[left[0]]!r}, is used "
                f"although it looks like: {reason}"
            )
    if guessed := [source.columns[i] for i in reasons if reasons[i] == "row numbers"]:
        warn(
            f"left out as row numbers or IDs: {', '.join(map(repr, guessed))}; choose "
            "the features yourself with --features"
        )
    if others := {i: r for i, r in reasons.items() if r != "row numbers"}:
        listed = ", ".join(f"{source.columns[i]!r} ({r})" for i, r in others.items())
        logger.info(f"not used unless named in --features: {listed}")
    return {i: values for i, values in parsed.items() if i not in reasons}
