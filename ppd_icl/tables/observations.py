"""The features and the target of a data file."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ppd_icl import limits
from ppd_icl.errors import require, warn
from ppd_icl.files import PathLike
from ppd_icl.tables import numbers
from ppd_icl.tables.source import Source, fold, open_table
from ppd_icl.units import is_constant

_IDENTIFIER = re.compile(
    r"|#|unnamed.*|(.*[ _.])?id"
    r"|(row|record|obs)[ _.]?(names?|number|no|id)?|index|idx|n[or]\.?"
)
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?")
_CODES = (-999, -9999, -99999)

logger = logging.getLogger("ppd_icl")


def _is_row_number(name: str, values: np.ndarray) -> bool:
    if not np.array_equal(values, np.round(values)):
        return False
    counts = values.min() in (0, 1) and np.array_equal(
        np.sort(values), values.min() + np.arange(len(values))
    )
    return counts or bool(_IDENTIFIER.fullmatch(fold(name)))


def _choose_features(
    source: Source, cells: pd.DataFrame, parser: numbers.Parser, target: int
) -> list[int]:
    """Every column that holds numbers which vary, and is no row number."""
    reasons: dict[int, str | None] = {}
    for i, name in enumerate(source.columns):
        if i == target:
            continue
        if not numbers.is_numeric(cells[i]):
            reasons[i] = "empty" if numbers.is_missing(cells[i]).all() else "text"
            continue
        values = parser.parse(cells, i, name)
        values = values[~np.isnan(values)]
        if len(cells) > 1 and is_constant(values):
            reasons[i] = "constant"
        elif len(cells) > 1 and _is_row_number(name, values):
            reasons[i] = "row numbers"
        else:
            reasons[i] = None
    chosen = [i for i, reason in reasons.items() if reason is None]
    if not chosen:
        # A lone counter or constant is all that the user can have meant.
        chosen = [i for i, r in reasons.items() if r in ("row numbers", "constant")]
        require(
            len(chosen) == 1,
            f"{source.path} has no column of numbers that vary besides the target; "
            "name the features with --features",
        )
        warn(
            f"the only possible feature, {source.columns[chosen[0]]!r}, is used "
            f"although it looks like: {reasons[chosen[0]]}"
        )
    if skipped := [
        f"{source.columns[i]!r} ({r})" for i, r in reasons.items() if i not in chosen
    ]:
        logger.info(f"not used as features: {', '.join(skipped)}")
    return chosen


def _refuse_summary_row(source: Source, cells: pd.DataFrame) -> None:
    label = next(cell for cell in cells.iloc[-1] if cell)
    is_category = (cells.iloc[:-1] == label).any(axis=None)
    require(
        is_category or not _SUMMARY.fullmatch(fold(label)),
        f"{source.path}, row {cells.index[-1]} looks like a summary ({label!r}); "
        "remove it",
    )


def read_training(
    path: PathLike,
    target: str,
    features: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> tuple[pd.DataFrame, pd.Series]:
    """The complete rows of a CSV file, as float64.

    Args:
      features: by default every column of numbers that vary, but no row numbers.
      decimal, encoding: needed only where the file does not show them.
    """
    source = open_table(path, [target, *(features or ())], encoding)
    cells = next(source.batches(2 * limits.MAX_ROWS), None)
    require(cells is not None, f"{path} has a header and no rows; add the data")
    assert cells is not None
    is_whole = len(cells) < 2 * limits.MAX_ROWS
    cells = cells[(cells != "").any(axis=1)]
    rows = len(cells) if is_whole else 2 * limits.MAX_ROWS
    limits.check_table(rows, len(features or ()))
    _refuse_summary_row(source, cells)
    parser = numbers.Parser(str(path), source.separator, decimal)
    target_column = source.find(target)
    if features:
        chosen = [source.find(name) for name in features]
    else:
        chosen = _choose_features(source, cells, parser, target_column)
    names = [source.columns[i] for i in (*chosen, target_column)]
    require(
        len(set(names)) == len(names),
        f"a column is used twice among {', '.join(names)}; name each feature once, and "
        "not the target",
    )
    columns = zip((*chosen, target_column), names, strict=True)
    table = pd.DataFrame({name: parser.parse(cells, i, name) for i, name in columns})
    return _complete_rows(table, str(path))


def _complete_rows(table: pd.DataFrame, path: str) -> tuple[pd.DataFrame, pd.Series]:
    complete, missing = table.dropna(), table.isna().sum()
    where = ", ".join(
        f"{count} in {name!r}" for name, count in missing[missing > 0].items()
    )
    require(
        len(complete),
        f"no row of {path} is complete (missing: {where}); fill them in, or choose "
        "other --features",
    )
    if len(complete) < len(table):
        warn(
            f"{len(table) - len(complete)} of {len(table)} rows of {path} have missing "
            f"values and are left out ({where})"
        )
    for name, values in complete.items():
        least = values.min()
        if least in _CODES and values[values > least].min() > least / 2:
            warn(
                f"{values.min():g} in {name!r} is used as a number; if it marks a "
                "missing value, leave those cells empty"
            )
    return complete.iloc[:, :-1], complete.iloc[:, -1]
