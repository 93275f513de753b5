"""The features and the target of a data file."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppd_icl import limits
from ppd_icl.errors import InputError, require, warn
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
    source: Source, cells: pd.DataFrame, parser: numbers.Parser, taken: list[int]
) -> dict[int, np.ndarray]:
    """Every column that holds numbers which vary, and is no row number."""
    reasons: dict[int, str | None] = {}
    parsed = {}
    for i, name in enumerate(source.columns):
        if i in taken:
            continue
        if not numbers.is_numeric(cells[i]):
            reasons[i] = "empty" if numbers.is_missing(cells[i]).all() else "text"
            continue
        values = parsed[i] = parser.parse(cells, i, name)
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
    return {i: parsed[i] for i in chosen}


def _refuse_summary_row(source: Source, cells: pd.DataFrame) -> None:
    label = next(cell for cell in cells.iloc[-1] if cell)
    require(
        not _SUMMARY.fullmatch(fold(label))
        or (cells.iloc[:-1] == label).any(axis=None),
        f"{source.path}, row {cells.index[-1]} looks like a summary ({label!r}); "
        "remove it",
    )


def _cells(source: Source, features: int) -> pd.DataFrame:
    limits.check_table(source.count(limits.MAX_ROWS + 1), features)
    batches = [cells[(cells != "").any(axis=1)] for cells in source.batches(2**16)]
    require(batches, f"{source.path} has a header and no rows; add the data")
    return pd.concat(batches)


def _two_classes(
    cells: pd.DataFrame, parser: numbers.Parser, column: int, name: str
) -> tuple[str, Any]:
    """The target as 0 and 1. Other labels are sorted, and the name says which is 1."""
    labels = cells[column].mask(numbers.is_missing(cells[column]))
    keys = labels.map(fold, na_action="ignore")
    if labels.dropna().map(numbers.looks_numeric).all():
        keys = pd.Series(parser.parse(cells, column, name), cells.index)
        if keys.dropna().isin((0, 1)).all():
            return name, keys
    spellings = labels.groupby(keys).first()
    require(
        len(spellings) == 2,
        f"{name!r} must have two labels, and has {len(spellings):,}: "
        f"{', '.join(map(repr, spellings.head(5)))}; correct them, or use "
        "PPDClassifier for more classes",
    )
    return f"{name}={spellings.iloc[1]}", (keys == spellings.index[1]).astype(
        float
    ).mask(keys.isna())


def _read(
    path: PathLike,
    target: str,
    features: Sequence[str] | None,
    decimal: str | None,
    encoding: str | None,
    named: dict[str, str | None],
    classes: bool,
) -> tuple[pd.DataFrame, pd.Series, dict[str, pd.Series], pd.Index]:
    """Also the lines of all rows, complete or not."""
    wanted = [target, *filter(None, named.values())]
    source = open_table(path, [*wanted, *(features or ())], encoding)
    cells, parser = (
        _cells(source, len(features or ())),
        numbers.Parser(str(path), source.separator, decimal),
    )
    _refuse_summary_row(source, cells)
    taken, chosen = (
        [source.find(name) for name in names or ()] for names in (wanted, features)
    )
    cells[taken[0]], sides = (
        (cells[taken[0]], np.zeros(len(cells)))
        if classes
        else numbers.split_censored(cells[taken[0]])
    )
    parsed = {} if features else _choose_features(source, cells, parser, taken)
    chosen = chosen or list(parsed)
    names = [source.columns[i] for i in (*chosen, *taken)]
    require(
        len(set(names)) == len(names),
        f"a column is used twice among {', '.join(names)}; name each feature once, and "
        "not the target",
    )
    target = shown = source.columns[taken[0]]
    if classes:
        shown, parsed[taken[0]] = _two_classes(cells, parser, taken[0], target)
    table = {
        name: parsed[i] if i in parsed else parser.parse(cells, i, name)
        for i, name in zip((*chosen, *taken), names, strict=True)
    }
    rows = _complete_rows(pd.DataFrame(table, cells.index), str(path))
    keywords = {k: rows[source.columns[source.find(v)]] for k, v in named.items() if v}
    if (censored := pd.Series(sides, cells.index)[rows.index]).any():
        keywords["censored"] = censored
    return (
        rows.iloc[:, : len(chosen)],
        rows[target].rename(shown),
        keywords,
        cells.index,
    )


def read_observations(
    path: PathLike,
    target: str,
    features: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    *,
    noise_column: str | None = None,
    exposure_column: str | None = None,
    classes: bool = False,
) -> tuple[pd.DataFrame, pd.Series, dict[str, pd.Series]]:
    """X, y and the keywords of `fit(X, y, **keywords)`, indexed by line of the file.

    A target such as `<0.2` or `>5` is censored. The other arguments are those of
    `read_training`.

    Args:
      noise_column, exposure_column: become `noise_sd` and `exposure`.
      classes: the target has any two labels, which become 0 and 1 in sorted order.
    """
    named = {"noise_sd": noise_column, "exposure": exposure_column}
    return _read(path, target, features, decimal, encoding, named, classes)[:3]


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
    X, y, keywords, lines = _read(path, target, features, decimal, encoding, {}, False)
    if keywords:
        raise InputError(
            f"{path}, row {keywords['censored'].abs().idxmax()}: the target is "
            "censored, which X and y cannot say; use read_observations"
        )
    places = pd.RangeIndex(len(lines))[lines.isin(X.index)]
    return X.set_axis(places), y.set_axis(places)


def _complete_rows(table: pd.DataFrame, path: str) -> pd.DataFrame:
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
    return complete
