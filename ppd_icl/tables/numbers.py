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

# A currency before a number, or a currency or a per cent sign after it.
_SIGNS = "$€£¥₹₩₽₺₪฿₫₱₦%"
_CURRENCY = rf"[A-Z]{{0,2}}\$|[{_SIGNS[1:-1]}]"
_AMOUNT = re.compile(rf"([+-]?)(?:({_CURRENCY}) ?(.+)|(.+?) ?({_CURRENCY}|%))")


def _normal(cells: pd.Series) -> pd.Series:
    if "".join(cells).isascii():
        return cells
    return cells.str.normalize("NFKC").str.replace("−", "-")


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def _split_sign(cell: str) -> tuple[str, str]:
    """`-$5` and `($5)` as -5 and `$`; `5%` as 5 and `%`. Other cells have no sign."""
    is_debit = cell.startswith("(") and cell.endswith(")")
    if not (found := _AMOUNT.fullmatch(f"-{cell[1:-1]}" if is_debit else cell)):
        return cell, ""
    number = found[1] + (found[3] or found[4])
    return (number, found[2] or found[5]) if looks_numeric(number) else (cell, "")


def _bare(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The cells without currency or per cent signs, and each sign that was there."""
    cells = _normal(cells)
    if not any(map("".join(cells).__contains__, _SIGNS)):
        return cells, cells[:0]
    bare, signs = (
        pd.Series(part, cells.index, object)
        for part in zip(*map(_split_sign, cells), strict=True)
    )
    return bare, signs[(signs != "").to_numpy()]


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(MISSING)


def is_numeric(cells: pd.Series) -> bool:
    """Whether most cells with a value hold a number; the others are then errors.

    Of a long column, some thousands that are spread evenly decide.
    """
    present = cells[~is_missing(cells)]
    present = _bare(present.iloc[:: len(present) // 4000 + 1])[0]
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
        self.signs: dict[int, str] = {}

    def _error(self, line: int, name: str, problem: str) -> InputError:
        return InputError(f"{self.file}, row {line}, column {name!r}: {problem}")

    def _mark(self, batch: pd.DataFrame, column: int, name: str) -> str:
        if known := self.decimal or self.marks.get(column):
            return known
        cells, signs = _bare(batch[column])
        marked = cells[cells.str.contains("[.,]") & cells.map(looks_numeric)]
        if marked.empty:
            return "."
        # Its own cells decide; only if they cannot, the other columns do.
        proofs = _proofs(marked)
        if any(proofs.values()):
            return self.marks.setdefault(column, max(proofs, key=lambda k: proofs[k]))
        proofs = _proofs(_bare(pd.Series(batch.head(2000).to_numpy().ravel()))[0])
        shown = [mark for mark in proofs if proofs[mark]]
        own = "," if marked.str.contains(",").any() else "."
        mark = shown[0] if len(shown) == 1 else "."
        if set(signs) - {"%"}:  # Money seldom has three decimals: `$1,200` is 1200.
            is_leading = batch[column].str.match(rf"[(+-]?(?:{_CURRENCY})").any()
            is_clear = mark != own and (len(shown) == 1 or is_leading)
        else:  # Only commas between the cells speak against a decimal comma.
            has_commas = self.separator == "," or batch.shape[1] == 1
            is_clear = len(shown) == 1 or (own == "." and has_commas)
        if not is_clear:
            raise self._error(
                marked.index[0],
                name,
                f"{marked.iloc[0]!r} could have a decimal mark or a thousands mark; "
                "give --decimal=. or --decimal=,",
            )
        return self.marks.setdefault(column, mark)

    def _unsigned(self, cells: pd.Series, column: int, name: str) -> pd.Series:
        """The cells without their column's currency or per cent sign.

        A second sign is refused. So is a bare number beside per cents: 0.1 may be 10%.
        """
        bare, signs = _bare(cells)
        if len(signs):
            self.signs.setdefault(column, signs.iloc[0])
        sign = self.signs.get(column, "")
        others = signs.index[signs != sign]
        if sign == "%" and others.empty:
            others = cells.index[cells.map(looks_numeric) & cells.str.contains("[1-9]")]
        if len(others):
            raise self._error(
                others[0],
                name,
                f"{cells[others[0]][:40]!r} lacks the {sign} of other cells; give the "
                "whole column one unit",
            )
        return bare

    def parse(self, batch: pd.DataFrame, column: int, name: str) -> np.ndarray:
        """The column as float64, with NaN where a value is missing. `5%` is 5."""
        cells = self._unsigned(batch[column], column, name)
        mark = self._mark(batch, column, name)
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
        if found and looks_numeric(_split_sign(found[2])[0]):
            cells.iloc[i], sides[i] = found[2], -1 if found[1] else 1
    return cells, sides
