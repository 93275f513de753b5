"""CSV out: whole or not at all, and safe to open in a spreadsheet."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

import pandas as pd

from ppd_icl.support import files
from ppd_icl.tables import dates, numbers


def as_text(cell: str) -> str:
    """With a leading apostrophe, if a spreadsheet would take it for a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and len(cell) > 1
    return f"'{cell}" if is_formula and not numbers.looks_numeric(cell) else cell


@contextlib.contextmanager
def destination(path: files.PathLike | None) -> Iterator[IO[str]]:
    """A file, or standard output for None. Neither sees anything until the end."""
    if path:
        with (
            files.atomic(path) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            yield file
        return
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool:
        yield spool
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)


def beside(copied: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """The user's columns, made safe and renamed where they clash, then the results."""

    def free(name: str) -> str:
        while name in results:
            name = f"query_{name}"
        return as_text(name)

    def safe(values: pd.Series) -> pd.Series:
        if values.dtype.kind == "m":
            return pd.Series(dates.to_days(values))
        return (
            values.astype(object).map(as_text) if values.dtype.kind == "O" else values
        )

    columns = [
        safe(values).rename(free(str(name)))
        for name, values in copied.reset_index(drop=True).items()
    ]
    return pd.concat([*columns, results], axis=1)


def append(table: pd.DataFrame, file: IO[str], header: bool = True) -> None:
    """Floats get the shortest digits that read back exactly."""
    # A bare carriage return is quoted only if lines end with one. Those ends, which lie
    # outside all quotes, then lose it.
    parts = table.to_csv(header=header, index=False, lineterminator="\r\n").split('"')
    parts[::2] = [part.replace("\r\n", "\n") for part in parts[::2]]
    file.write('"'.join(parts))


def write(table: pd.DataFrame, path: files.PathLike | None) -> None:
    with destination(path) as file:
        append(table, file)
