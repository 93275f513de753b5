"""Cells to numbers, with a decimal point or a decimal comma, and never by a guess."""

import re

import numpy as np
import pandas as pd

from ppd_icl.errors import InputError

MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "<na>"]
    + ["#n/a", "#na", "\\n", "-", "--", "–", "—", "?", "."]
)


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = "|".join(
        rf"[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+"
        for mark in (group, " ", "'", "’")
    )
    mark = re.escape(decimal)
    return re.compile(
        rf"[+-]?(?:(?:\d+|{grouped})(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def _normal(cells: pd.Series) -> pd.Series:
    if "".join(cells).isascii():
        return cells
    return cells.str.normalize("NFKC").str.replace("−", "-")


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def is_quantity(cells: pd.Series) -> bool:
    """Whether most cells hold a number, even with a unit or a sign such as `$`."""
    present = cells[~is_missing(cells)].head(2000)
    return not len(present) or present.str.match(r"\W*\d").mean() >= 0.5


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(MISSING)


def is_numeric(cells: pd.Series) -> bool:
    """Whether most cells with a value hold a number; the others are then errors."""
    present = _normal(cells[~is_missing(cells)])
    return len(present) > 0 and present.map(looks_numeric).mean() >= 0.5


def _proofs(cells: pd.Series) -> dict[str, int]:
    """For each decimal mark, how many cells are numbers under it alone."""
    point, comma = (cells.map(p.fullmatch).notna() for p in _NUMBER.values())
    return {".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())}


class Parser:
    """Parses one file. What it learns of a column holds for the later batches."""

    def __init__(self, file: str, separator: str, decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"the decimal mark is {decimal!r}; use '.' or ','")
        self.file, self.separator, self.decimal = file, separator, decimal
        self.marks: dict[int, str] = {}

    def _error(self, line: int, name: str, problem: str) -> InputError:
        return InputError(f"{self.file}, row {line}, column {name!r}: {problem}")

    def _mark(self, batch: pd.DataFrame, column: int, name: str) -> str:
        if known := self.decimal or self.marks.get(column):
            return known
        cells = _normal(batch[column])
        marked = cells[cells.str.contains("[.,]") & cells.map(looks_numeric)]
        if marked.empty:
            return "."
        # Its own cells decide; only if they cannot, the other columns do.
        proofs = _proofs(marked)
        if not any(proofs.values()):
            proofs = _proofs(_normal(pd.Series(batch.head(2000).to_numpy().ravel())))
            proofs = dict.fromkeys(proofs, 0) if all(proofs.values()) else proofs
        if not any(proofs.values()) and (
            self.separator == ";"
            and batch.shape[1] > 1
            or marked.str.contains(",").any()
        ):
            raise self._error(
                marked.index[0],
                name,
                f"{marked.iloc[0]!r} could have a decimal mark or a thousands mark; "
                "give --decimal=. or --decimal=,",
            )
        return self.marks.setdefault(column, max(proofs, key=lambda mark: proofs[mark]))

    def parse(self, batch: pd.DataFrame, column: int, name: str) -> np.ndarray:
        """The column as float64, with NaN where a value is missing."""
        cells, mark = _normal(batch[column]), self._mark(batch, column, name)
        valid = cells.map(_NUMBER[mark].fullmatch).notna().to_numpy()
        values = np.full(len(cells), np.nan)
        values[valid] = [float(cell.translate(_PLAIN[mark])) for cell in cells[valid]]
        suspects = cells[~np.isfinite(values)]
        if len(bad := suspects[~is_missing(suspects)]):
            cell = bad.iloc[0]
            why = f" under the column's decimal mark {mark!r}" * looks_numeric(cell)
            raise self._error(
                bad.index[0],
                name,
                f"{cell[:40]!r} is not a finite number{why}; correct it, leave it "
                "empty, or remove the row if it holds units or a note",
            )
        return values


def split_censored(cells: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """`<0.2` as the cell 0.2 and the side −1; `>5` as 5 and 1. Other cells have 0."""
    sides = np.zeros(len(cells))
    marked = np.flatnonzero(cells.str.startswith(tuple("<>≤≥＜＞⩽⩾≦≧=")))
    cells = cells.copy()
    for i, cell in zip(marked, _normal(cells.iloc[marked]), strict=True):
        found = re.fullmatch(r"=?(?:([<≤⩽≦])|[>≥⩾≧])=?\s*(.+)", cell)
        if found and looks_numeric(found[2]):
            cells.iloc[i], sides[i] = found[2], -1 if found[1] else 1
    return cells, sides
