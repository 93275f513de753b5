"""Finds a file's encoding, separator and header, and streams its rows as text."""

import codecs
import collections
import csv
import dataclasses
import itertools
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from ppd_icl.errors import InputError, require
from ppd_icl.files import PathLike
from ppd_icl.tables import numbers

SEPARATORS = ",;\t| "

# The header is looked for in this many rows.
_HEAD_ROWS = 200

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"%PDF")

logger = logging.getLogger("ppd_icl")


def fold(name: str) -> str:
    """A column name without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            while file.read(1 << 20):
                pass
    except UnicodeError:
        return False
    return True


def _encoding(path: Path, given: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    require(
        not start.startswith(_ARCHIVES),
        f"{path} is a workbook or an archive, not text; save it as CSV",
    )
    candidates = [name for mark, name in _MARKS.items() if start.startswith(mark)][:1]
    if given and not candidates:
        try:
            candidates = [codecs.lookup(given).name]
        except LookupError:
            raise InputError(
                f"unknown encoding {given!r}; use a name like cp1250"
            ) from None
    elif not candidates and b"\0" in start:  # UTF-16 with no mark.
        candidates = [
            "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        ]
    for encoding in candidates or ["utf-8", "cp1252"]:
        if _decodes(path, encoding):
            if encoding == "cp1252" and not given:
                logger.info(
                    f"{path} is not UTF-8, and is read as Windows-1252; --encoding "
                    "sets another"
                )
            return encoding
    raise InputError(
        f"{path} is not text in a known encoding; save it as UTF-8, or give --encoding"
    )


def _records(
    path: Path, encoding: str, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number and cells, without blank lines."""
    with path.open(encoding=encoding, newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if cells and not (len(cells) == 1 and cells[0].isspace()):
                    yield line, [cell.strip() for cell in cells]
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, row {line}: {error}; look for an unclosed quote"
            ) from None


@dataclasses.dataclass(frozen=True)
class Source:
    """A table on disk. Rows are numbered by their line in the file."""

    path: Path
    encoding: str
    separator: str
    header_line: int
    columns: tuple[str, ...]

    def find(self, name: str) -> int:
        """The position of a column; an exact match wins over a loose one."""
        found = [i for i, column in enumerate(self.columns) if column == name.strip()]
        found = found or [
            i for i, c in enumerate(self.columns) if fold(c) == fold(name)
        ]
        require(
            found,
            f"{self.path} has no column {name!r}; its columns are "
            f"{', '.join(map(repr, self.columns[:30]))}",
        )
        require(
            len(found) == 1,
            f"{self.path} has {len(found)} columns named {name!r}; rename all but one",
        )
        return found[0]

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, empty = len(self.columns), []
        for line, cells in _records(self.path, self.encoding, self.separator):
            if line <= self.header_line:
                continue
            if not any(cells):
                # Bare separators count as a row only if a real one follows.
                if len(cells) >= width:
                    empty.append((line, [""] * width))
                continue
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{self.path}, row {line} has {len(cells)} cells and the header "
                    "has "
                    f"{width}; remove the row if it is a note, or quote cells that "
                    f"contain {self.separator!r}"
                )
            yield from empty
            empty.clear()
            yield line, cells[:width]

    def batches(self, size: int) -> Iterator[pd.DataFrame]:
        """Text cells, with columns by position and line numbers as the index."""
        rows = self._rows()
        while batch := dict(itertools.islice(rows, size)):
            yield pd.DataFrame(list(batch.values()), list(batch), dtype=object)


def _width(cells: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def _header(
    head: list[tuple[int, list[str]]], wanted: Sequence[str]
) -> tuple[tuple[int, int, int], int, list[str]]:
    """The likeliest header among these records, behind a score to compare it by."""
    head = [(line, cells) for line, cells in head if any(cells)]
    widths = collections.Counter(_width(cells) for _, cells in head[len(head) // 2 :])
    usual = widths.most_common(1)[0][0]

    def score(index: int) -> tuple[int, int, int]:
        cells = head[index][1]
        named = len({fold(name) for name in wanted} & set(map(fold, cells)))
        is_text = not any(map(numbers.looks_numeric, cells))
        # A title may hold a wanted name too, but is narrower than the table.
        return named, _width(cells) >= usual, is_text

    best = max(range(len(head)), key=score)
    line, cells = head[best]
    fits = sum(len(row) >= _width(cells) >= _width(row) for _, row in head[best:])
    fit = round(10 * fits / len(head[best:]))
    return (
        (score(best)[0], fit if _width(cells) > 1 else 0, _width(cells)),
        line,
        cells[: _width(cells)],
    )


def open_table(
    path: PathLike, wanted: Sequence[str], encoding: str | None = None
) -> Source:
    """The reading of a file under which its header holds the wanted columns."""
    path = Path(path)
    require(
        path.is_file(),
        f"there is no file {path}; give a CSV file, not a folder or a pipe",
    )
    encoding, readings = _encoding(path, encoding), {}
    for separator in SEPARATORS:
        head = list(itertools.islice(_records(path, encoding, separator), _HEAD_ROWS))
        if any(any(cells) for _, cells in head):
            readings[separator] = _header(head, wanted)
    require("," in readings, f"{path} is empty; give a CSV file with a header and rows")
    if len(readings[","][2]) > 1:  # Spaces are the last resort: names may hold them.
        readings.pop(" ", None)
    separator = max(readings, key=lambda s: readings[s][0])
    _, line, columns = readings[separator]
    if len(columns) == 1 and readings.get(";", ())[1:] == (line, columns):
        separator = ";"  # With one column, a comma in a row belongs to its number.
    source = Source(path, encoding, separator, line, tuple(columns))
    for name in wanted:
        source.find(name)
    return source
