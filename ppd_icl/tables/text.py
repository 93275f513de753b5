"""What a column of text holds. Files and DataFrames are typed by this one rule."""

from collections.abc import Collection
from typing import Literal

import pandas as pd

from ppd_icl.tables import dates, numbers

# Values that start with a digit are quantities, unless there are at most so many.
FEW_LEVELS = 30

# Among categories these are ordinary levels, as of a treatment.
_WORDS = frozenset(["none", "nil", "missing"])

# A level that stands for a range of whole numbers: 3+, >5, 1-2 or 5 or more.
_RANGE = r"[<>≤≥]=? ?\d+|\d+ ?(\+|[-–] ?\d+|or \w+)"


def is_free_text(levels: int, rows: int) -> bool:
    """Whether so many different values are names or notes, which seldom repeat."""
    return levels > rows / 2


def has_few_levels(values: pd.Series) -> bool:
    """Whether the column has a few values, which repeat."""
    return values.nunique() <= min(FEW_LEVELS, len(values) / 2)


def kind_of(cells: pd.Series) -> Literal["numbers", "dates", "categories"]:
    """What most cells hold. Reading the column as that refuses the other cells.

    Many values that start with a digit, such as `12.5 kg`, count as numbers, so that
    their units are refused and they do not become as many levels. A few numbers beside
    a range, such as 0, 1, 2 and `3+`, are categories.
    """
    present = cells[~numbers.is_missing(cells)]
    if present.empty or numbers.is_numeric(present):
        if has_few_levels(present) and present.str.fullmatch(_RANGE).any():
            return "categories"
        return "dates" if dates.is_packed(present) else "numbers"
    if dates.is_dated(present):
        return "dates"
    is_quantity = present.head(2000).str.match(r"\W*\d").mean() >= 0.5
    return "numbers" if is_quantity and not has_few_levels(present) else "categories"


def gaps(found: Collection[str], known: Collection[str] = ()) -> set[str]:
    """Which of a category's values mean that it is missing.

    `NA` is a level among codes such as `EU`, `-` beside `+`, and `Na` anywhere.

    Args:
      known: levels that a model has, which stay levels.
    """
    marks = {each for each in found if each.lower() in numbers.MISSING - _WORDS}
    others = {*found, *known} - marks - {"TRUE", "FALSE", "YES", "NO"}
    has_codes = any(len(k) > 1 and k.isalpha() and k.isupper() for k in others)
    return marks - {"Na", *known, *["NA"] * has_codes, *["-"] * ("+" in others)}


def categories(cells: pd.Series) -> pd.Series:
    """The cells as a categorical column, with NaN where one is missing."""
    return cells.mask(cells.isin(gaps(cells.unique()))).astype("category")
