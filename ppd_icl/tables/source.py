"""Finds a file's encoding, separator and header, and streams its rows as text."""

import collections
import csv
import dataclasses
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import chardet
import pandas as pd

from ppd_icl.errors import InputError, require
from ppd_icl.support.files import PathLike
from ppd_icl.tables import numbers

SEPARATORS = ",;\t| "

# The header is looked for in this many rows.
_HEAD_ROWS = 200

# Characters in a line, or in a cell.
MAX_LINE = 2**25

_MARKED = "utf-8-sig", "utf-16", "utf-32"
_ENCODINGS = *_MARKED, "utf-8", "utf-16-le", "utf-16-be", "cp1252"

logger = logging.getLogger("ppd_icl")


def fold(name: str) -> str:
    """A column name without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _encoding(path: Path, given: str | None) -> str:
    data = path.read_bytes()
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )
    # A header such as `BMI` or a comment can look like another kind of file's start.
    kind = found["mime_type"] or ""
    is_binary = kind != "application/octet-stream" and not kind.startswith("text/")
    is_binary &= min(data[:4096], default=9) < 9  # Text has no such control codes.
    require(
        not is_binary and kind not in ("text/xml", "text/html"),
        f"{path} is a workbook or an archive, not text; save it as CSV",
    )
    is_marked = found["encoding"] in _MARKED
    encoding = (not is_marked and given) or found["encoding"] or "utf-8"
    try:
        _check_text(path, data.decode(encoding))
    except (LookupError, UnicodeError):
        raise InputError(
            f"{path} cannot be read as {encoding!r}; save it as CSV in UTF-8, or give "
            "an --encoding like cp1250"
        ) from None
    if encoding == "cp1252" and not given and not data.isascii():
        logger.info(f"{path} is read as Windows-1252; --encoding sets another")
    return encoding


def _check_text(path: Path, text: str) -> None:
    if (place := text.find("\0")) >= 0:
        line = max(text.count(end, 0, place) for end in "\n\r") + 1
        raise InputError(
            f"{path}, row {line} has a NUL byte, so the file is damaged or is not "
            "text; remove the byte, or export the table again"
        )
    start = 0
    while start + MAX_LINE < len(text):
        start = 1 + max(text.rfind(end, start, start + MAX_LINE) for end in "\n\r")
        require(
            start,
            f"{path} has a line of over {MAX_LINE // 2**20} MiB; give a CSV file with "
            "each row on a line of its own",
        )


def _records(
    lines: Iterable[str], separator: str, first: int = 1, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each record's line number and cells, without blank lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # A strict reader would refuse the spaces that line up a quoted column.
    padding = re.compile(rf'" +(?={re.escape(separator)}|[\r\n]|$)')
    if separator != " ":
        lines = (padding.sub('"', text) if '" ' in text else text for text in lines)
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = first
    try:
        for cells in reader:
            if cells and not (len(cells) == 1 and cells[0].isspace()):
                is_long = strict and reader.line_num + first > line + 1
                if is_long and _holds_a_row(cells, separator):
                    raise csv.Error
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + first
    except csv.Error:
        if strict:
            raise csv.Error(line) from None


def _holds_a_row(cells: list[str], separator: str) -> bool:
    """Whether a stray quote has swallowed rows, up to another stray one."""
    inner = (t.split(separator) for cell in cells for t in cell.splitlines()[1:])
    return any(
        len(row) == len(cells) and any(numbers.looks_numeric(c.strip()) for c in row)
        for row in inner
    )


@dataclasses.dataclass(frozen=True)
class Source:
    """A table on disk. Rows are numbered by their line in the file."""

    path: Path
    encoding: str
    separator: str
    header_line: int
    columns: tuple[str, ...]

    def matches(self, name: str) -> list[int]:
        """The positions of a name; an exact match wins over a loose one."""
        found = [i for i, column in enumerate(self.columns) if column == name.strip()]
        return found or [i for i, c in enumerate(self.columns) if fold(c) == fold(name)]

    def find(self, name: str) -> int:
        """The position of the one column of that name."""
        found = self.matches(name)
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

    def count(self, most: int | None = None) -> int:
        """About how many rows there are, without parsing them."""
        with self.path.open(encoding=self.encoding) as file:
            lines = itertools.islice(file, self.header_line, None)
            filled = (1 for line in lines if line.strip(f"{self.separator} \n"))
            return sum(itertools.islice(filled, most))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        with self.path.open(encoding=self.encoding, newline="") as file:
            lines = itertools.islice(file, self.header_line - 1, None)
            try:
                yield from _records(lines, self.separator, self.header_line, True)
            except csv.Error as line:
                raise InputError(
                    f"{self.path}, row {line} has a quote that does not close at the "
                    'end of its cell; close it, or write a quote inside a cell as ""'
                ) from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, empty = len(self.columns), []
        for line, cells in self._records():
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
                    f"has {width}; remove the row if it is a note, or quote cells that "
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
    width = _width(cells)
    return (score(best)[0], fit if width > 1 else 0, width), line, cells[:width]


def open_table(
    path: PathLike,
    wanted: Sequence[str],
    encoding: str | None = None,
    likely: Sequence[str] = (),
) -> Source:
    """The reading of a file under which its header holds the wanted columns.

    Those that are only `likely` help to find the header, and may be absent.
    """
    path = Path(path)
    require(
        path.is_file(),
        f"there is no file {path}; give a CSV file, not a folder or a pipe",
    )
    encoding, readings = _encoding(path, encoding), {}
    with path.open(encoding=encoding, newline="") as file:
        lines = list(itertools.islice(file, 10 * _HEAD_ROWS))
    for separator in SEPARATORS:
        head = list(itertools.islice(_records(lines, separator), _HEAD_ROWS))
        if any(any(cells) for _, cells in head):
            readings[separator] = _header(head, [*wanted, *likely])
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
