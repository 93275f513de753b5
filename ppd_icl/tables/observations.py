"""The features and the target of a data file."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppd_icl.errors import InputError, require, warn
from ppd_icl.support import limits
from ppd_icl.support.files import PathLike
from ppd_icl.tables import numbers
from ppd_icl.tables.columns import Reader, default_features
from ppd_icl.tables.source import Source, fold, open_table

_TOTAL = r"(grand|sub)?[ -]?totals?"
_OTHER = r"sums?|summe|gesamt|overall|averages?|avg|means?|median|std|st\.? ?dev"
# What may follow such a word: "Total (23 rows)" is a summary, and "Mean Creek" a place.
_REST = r"\W*|\s*[:(\[,=–-].*| (of|all|for|over|n|rows?|records?|values?|\d+)\b.*"
_IN_THE_TABLE = re.compile(rf"\W*({_TOTAL})({_REST})")
_AT_THE_END = re.compile(rf"\W*({_TOTAL}|{_OTHER})({_REST})|.* totals?\W*")

# A target of text with more different numbers than these is a measurement.
_NUMBERED_CLASSES = 10

# Numbers that stand for a missing value in many files.
_CODES = [
    sign * (10**digits - rest)
    for sign in (-1, 1)
    for digits in range(2, 9)
    for rest in (1, 0.75, 0.1, 0.01)
]


def _refuse_summary_rows(source: Source, cells: pd.DataFrame) -> None:
    """A label that other rows have too is a category, unless it says subtotal."""
    suspects = [
        (line, next(cell for cell in row if cell), _AT_THE_END)
        for line, row in cells.tail(8).iterrows()
    ]
    if not numbers.looks_numeric(cells.iat[0, 0]):
        totals = cells[0][cells[0].str.contains("total", case=False, regex=False)]
        suspects += [
            (i, cell, _IN_THE_TABLE) for i, cell in totals.drop_duplicates().items()
        ]
    for line, label, pattern in suspects:
        if pattern.fullmatch(fold(label)):
            require(
                (cells == label).any(axis=1).sum() > 1 and "sub" not in fold(label),
                f"{source.path}, row {line} looks like a summary ({label[:40]!r}); "
                "remove it",
            )


def _cells(source: Source, features: int) -> pd.DataFrame:
    """A file's cells as text, unless it is past a limit on rows, features or cells.

    Args:
      features: how many are named. With 0, every column counts.
    """
    rows, width = source.count(limits.MAX_ROWS + 1), len(source.columns)
    limits.check_table(rows, features)
    limits.check_cells(rows * (features or width))
    if not features and width > 2 * limits.MAX_FEATURES:
        first = next(source.batches(9), pd.DataFrame()).items()
        count = sum(numbers.is_numeric(own) and own.nunique() > 1 for _, own in first)
        if count > 2 * limits.MAX_FEATURES:  # Too many, whichever are left out later.
            limits.check_table(1, count)
    batches = [cells[(cells != "").any(axis=1)] for cells in source.batches(2**16)]
    require(batches, f"{source.path} has a header and no rows; add the data")
    return pd.concat(batches)


def _two_classes(
    cells: pd.DataFrame, reader: Reader, column: int, name: str
) -> tuple[str, Any]:
    """The target as 0 and 1. Other labels are sorted, and the name says which is 1."""
    labels = cells[column].mask(numbers.is_missing(cells[column]))
    keys = labels.map(fold, na_action="ignore")
    if labels.dropna().map(numbers.looks_numeric).all():
        keys = reader.numbers(cells, column)
        if keys.dropna().isin((0, 1)).all():
            return name, keys
    spellings = labels.groupby(keys).first()
    require(
        len(spellings) == 2,
        f"{name!r} must have two labels, and has {len(spellings):,}: "
        f"{', '.join(map(repr, spellings.head(5)))}; correct them, or leave "
        "--likelihood out for more classes",
    )
    is_second = (keys == spellings.index[1]).astype(float)
    return f"{name}={spellings.iloc[1]}", is_second.mask(keys.isna())


def _is_text(reader: Reader, cells: pd.Series) -> bool:
    """Whether a target holds classes, and not numbers that are censored or marked."""
    if reader.kind(cells) != "categories":
        return False
    plain = numbers.split_censored(cells)[0]
    is_number = (
        plain[~numbers.is_missing(plain)].drop_duplicates().map(numbers.looks_numeric)
    )
    return not is_number.all() and is_number.sum() <= _NUMBERED_CLASSES


def _open(
    path: PathLike, target: str | Sequence[str], others: list[str], encoding: str | None
) -> tuple[Source, list[int]]:
    """With the targets' places. `a,b` is two targets, unless a column has that name."""
    names = [target] if isinstance(target, str) else list(target)
    parts = target.split(",") if isinstance(target, str) else names
    source = open_table(path, others, encoding, [*names, *parts])
    names = names if all(map(source.matches, names)) else parts
    require(names, "no target is named; give a column's name")
    return source, list(map(source.find, names))


def _read(
    path: PathLike,
    target: str | Sequence[str],
    features: Sequence[str] | None,
    decimal: str | None,
    encoding: str | None,
    named: dict[str, str | None],
    classes: bool,
    categorical: Sequence[str],
    date_format: str | None,
    missing: Sequence[float] | None,
    adaptive: bool = False,
) -> tuple[pd.DataFrame, Any, dict[str, pd.Series], pd.Index]:
    """Also the lines of all rows, complete or not."""
    asked = {key: name for key, name in named.items() if name}
    wanted = [*asked.values(), *(features or ()), *categorical]
    source, targets = _open(path, target, wanted, encoding)
    cells = _cells(source, len(features or ()))
    reader = Reader(source, decimal, date_format, missing)
    _refuse_summary_rows(source, cells)
    places = {k: source.find(v) for k, v in asked.items()}
    chosen, labelled = (
        list(map(source.find, names or ())) for names in (features, categorical)
    )
    # What splits the rows may be a feature too.
    taken = [
        *targets,
        *(i for key, i in places.items() if key not in ("groups", "time")),
    ]
    is_text = (
        len(targets) == 1
        and not classes
        and (targets[0] in labelled or _is_text(reader, cells[targets[0]]))
    )
    require(
        adaptive or not is_text,
        f"the target {source.columns[targets[0]]!r} holds classes; use the adaptive "
        "classifier, which the commands run by default, or --likelihood=bernoulli",
    )
    labelled = [i for i in labelled if not is_text or i != targets[0]]
    parsed = {i: reader.categories(cells, i) for i in labelled}
    shown, sides = [source.columns[at] for at in targets], np.zeros(len(cells))
    labels = {}
    for j, at in enumerate(targets):
        if classes:
            shown[j], labels[at] = _two_classes(cells, reader, at, shown[j])
        elif is_text:
            labels[at] = reader.categories(cells, at)
        else:
            cells[at], sides = numbers.split_censored(cells[at])
        require(
            len(targets) == 1 or not np.any(sides),
            f"{shown[j]!r} has censored cells, which several targets do not work with; "
            "fit one target at a time",
        )
    adaptive &= len(targets) == 1 and not np.any(sides)
    if not features:
        others = [*taken, *labelled, *(i for k, i in places.items() if k == "groups")]
        parsed |= default_features(reader, cells, others, bool(labelled), adaptive)
    chosen = chosen + [i for i in sorted(parsed) if i not in chosen]
    names = [source.columns[i] for i in (*chosen, *taken)]
    require(
        len(set(names)) == len(names),
        f"a column is used twice among {', '.join(names)}; name each feature once, and "
        "not the target",
    )
    parsed |= labels
    methods = dict.fromkeys([*chosen, *places.values()], reader.named)
    methods |= dict.fromkeys(taken, reader.numbers)
    if "groups" in places and places["groups"] not in chosen:
        methods[places["groups"]] = reader.categories
    table = {
        source.columns[i]: parsed[i] if i in parsed else method(cells, i)
        for i, method in methods.items()
    }
    needed = [source.columns[i] for i in (*targets, *places.values())]
    rows = pd.DataFrame(table, cells.index)
    if missing is None:
        _refuse_codes(rows, str(path))
    if not (features or adaptive):
        own = [source.columns[i] for i in chosen if i not in labelled]
        rows = _without_sparse(rows, [name for name in own if name not in needed])
    rows = _complete_rows(rows, str(path), needed, adaptive)
    keywords = {key: rows[source.columns[i]] for key, i in places.items()}
    if (censored := pd.Series(sides, cells.index)[rows.index]).any():
        keywords["censored"] = censored
    X = rows[[source.columns[i] for i in chosen if source.columns[i] in rows]]
    y = rows[[source.columns[at] for at in targets]].set_axis(shown, axis=1)
    return X, y.squeeze(axis=1), keywords, cells.index


def read_observations(
    path: PathLike,
    target: str | Sequence[str],
    features: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    *,
    categorical: Sequence[str] = (),
    date_format: str | None = None,
    missing: Sequence[float] | None = None,
    noise_column: str | None = None,
    exposure_column: str | None = None,
    group_column: str | None = None,
    time_column: str | None = None,
    classes: bool = False,
    adaptive: bool = False,
) -> tuple[pd.DataFrame, Any, dict[str, pd.Series]]:
    """Reads a CSV file with all that `fit` and `cross_validate` can take from one.

    A target such as `<0.2` or `>5` is censored.

    Args:
      path, target, features, decimal, encoding: as for `read_training`.
      categorical, date_format, missing: as for `read_training`.
      noise_column, exposure_column: become `noise_sd` and `exposure`.
      group_column, time_column: become `groups` and `time`, for `cross_validate`.
      classes: the target has any two labels, which become 0 and 1 in sorted order.
      adaptive: read it for the adaptive estimators. Rows with missing features stay,
        and dates and text whose values repeat are features by default. A target that is
        text, or is named in `categorical`, comes as classes. It does not apply to
        several targets or to censored ones, which only `PPDRegressor` takes.

    Returns:
      X, y and the keywords of `fit(X, y, **keywords)`, indexed by line of the file.
    """
    named = {"noise_sd": noise_column, "exposure": exposure_column}
    named |= {"groups": group_column, "time": time_column}
    options = named, classes, categorical, date_format, missing, adaptive
    return _read(path, target, features, decimal, encoding, *options)[:3]


def read_training(
    path: PathLike,
    target: str | Sequence[str],
    features: Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    *,
    categorical: Sequence[str] = (),
    date_format: str | None = None,
    missing: Sequence[float] | None = None,
) -> tuple[pd.DataFrame, Any]:
    """The complete rows of a CSV file: numbers as float64, dates and categories.

    Args:
      path: the CSV file.
      target: the name of the column to predict; or several, as a list or as `a,b`.
      features: by default every column of numbers that vary, but no row numbers, and
        none whose gaps would cost most rows. Dates and text are features when they are
        named.
      decimal, encoding, date_format: needed only where the file does not show them.
      categorical: further features, which are categories even if they hold numbers.
      missing: numbers that mean a missing value, such as `[-999]`; or `[]` if none
        does. Unless it is given, such a number far from all others is refused.

    Returns:
      X, [n, features], and y, [n], indexed by their place among the file's data rows,
      from 0. Several targets are a DataFrame, [n, k].
    """
    given = path, target, features, decimal, encoding
    X, y, keywords, lines = _read(*given, {}, False, categorical, date_format, missing)
    if keywords:
        raise InputError(
            f"{path}, row {keywords['censored'].abs().idxmax()}: the target is "
            "censored, which X and y cannot say; use read_observations"
        )
    places = pd.RangeIndex(len(lines))[lines.isin(X.index)]
    return X.set_axis(places), y.set_axis(places)


def _refuse_codes(table: pd.DataFrame, path: str) -> None:
    """Asks about a number such as −999 that lies far from all others of its column.

    Far is more than their whole range away, or below 0 where no other is.
    """
    found: dict[float, object] = {}
    for name, values in table.select_dtypes(float).items():
        is_code = np.isin(values.round(6), np.round(_CODES, 6))
        low, high = values[~is_code].min(), values[~is_code].max()
        for code in values[is_code].unique():
            if low < high and (
                max(low - code, code - high) > high - low or code < 0 <= low
            ):
                found.setdefault(code, name)
    listed = ", ".join(f"{code:.10g} in {name!r}" for code, name in found.items())
    codes = ",".join(f"{code:.10g}" for code in found)
    require(
        not found,
        f"{path} has {listed}, far from the other values; if that marks a missing "
        f"value give --missing={codes}, and if not give --missing=",
    )


def _without_sparse(table: pd.DataFrame, optional: list[str]) -> pd.DataFrame:
    """Drops `optional` columns, the emptiest first, until half the rows are whole."""
    holes = table.dropna(subset=table.columns.drop(optional))[optional].isna()
    counts = holes.sum().sort_values(ascending=False, kind="stable")
    dropped: list[Any] = []
    for name in counts.index[:-1]:  # One feature must stay.
        if not holes.drop(columns=dropped).any(axis=1).mean() > 0.5:
            break
        dropped.append(name)
    if dropped:
        listed = ", ".join(f"{k!r} ({counts[k]} of {len(holes)})" for k in dropped)
        warn(
            f"left out, since so many of their cells are missing: {listed}; name them "
            "in --features to lose those rows instead, or use --adaptive"
        )
    return table.drop(columns=dropped)


def _complete_rows(
    table: pd.DataFrame, path: str, needed: list[str], keeps_holes: bool
) -> pd.DataFrame:
    """With `keeps_holes`, only the `needed` columns must be complete."""
    checked = table.loc[:, table.columns.isin(needed) | (not keeps_holes)]
    complete, missing = table[checked.notna().all(axis=1)], checked.isna().sum()
    cure = "; --adaptive keeps those that have a target" * bool(
        missing.drop(needed).any()
    )
    where = ", ".join(
        f"{count} in {name!r}" for name, count in missing[missing > 0].items()
    )
    require(
        len(complete),
        f"no row of {path} is complete (missing: {where}); fill them in, or choose "
        f"other --features{cure}",
    )
    if len(complete) < len(table):
        warn(
            f"{len(table) - len(complete)} of {len(table)} rows of {path} have missing "
            f"values and are left out ({where}){cure}"
        )
    return complete
