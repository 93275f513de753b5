"""Features as people have them, to the numbers that a model computes with, and back."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from ppd_icl.errors import InputError, expect, require, warn
from ppd_icl.tables import dates, globe, numbers, text
from ppd_icl.tables.source import fold

# A date with no time zone counts as UTC. `UNKNOWN` is for files from before kinds.
NUMBER = "numbers"
DATE = "dates"
ZONED = "dates with a time zone"
DURATION = "durations"
CATEGORY = "categories"
UNKNOWN = "unknown"
TIMES = (DATE, ZONED, DURATION)
_EPOCH = np.datetime64(0, "us")


def _column_of(series: Any) -> pd.Series:
    """In NumPy's types. A conversion by the frame's own library would need pyarrow."""
    dtype: Any = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _column_of(utc).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_numeric() or dtype == nw.Boolean:
        is_whole = dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
        is_exact = (is_whole or dtype == nw.Boolean) and not series.null_count()
        values = (series if is_exact else series.cast(nw.Float64)).to_numpy()
    elif dtype.is_temporal():
        values = (series.cast(nw.Datetime) if dtype == nw.Date else series).to_numpy()
    else:
        is_labelled = dtype in (nw.Categorical, nw.Enum)
        values = pd.Series(
            series.to_list(), dtype="category" if is_labelled else object
        )
    return pd.Series(values, name=series.name or None)


def _without_arrow(column: pd.Series) -> pd.Series:
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    arrow = nw.from_native(column.array.__arrow_array__(), series_only=True)
    return _column_of(arrow).set_axis(column.index).rename(column.name)


def familiar(values: Any) -> Any:
    """Frames and columns of any library as pandas', and masked entries as missing."""
    if isinstance(values, pd.Series):
        return _without_arrow(values)
    if isinstance(values, pd.DataFrame):
        if not any(isinstance(dtype, pd.ArrowDtype) for dtype in values.dtypes):
            return values
        return pd.concat([_without_arrow(v) for _, v in values.items()], axis=1)
    found = nw.from_native(values, pass_through=True, allow_series=True)
    require(not isinstance(found, nw.LazyFrame), "the frame is lazy; collect it first")
    if isinstance(found, nw.Series):
        return _column_of(found)
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({c.name: _column_of(c) for c in found.iter_columns()})
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.stack(values)
    if not np.ma.is_masked(values):
        return values
    if values.dtype.kind in "mM":
        return values.filled(values.dtype.type("NaT"))
    kind = float if values.dtype.kind in "biuf" else object
    return values.astype(kind).filled(np.nan)


def _frame(X: Any) -> pd.DataFrame | None:
    """None for an array of numbers, and for what scikit-learn will refuse."""
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(X, list | tuple) or hasattr(X, "__array__"):
        array = np.asarray(X)
        if array.ndim == 2 and array.size and array.dtype.kind in "mMO":
            frame = pd.DataFrame(array)
            if any(_typed(frame[i], NUMBER)[0] in TIMES for i in frame):
                return frame
    return None


def _level(value: Any) -> str:
    """1, 1.0 and "1" are one level."""
    is_whole = types.is_float(value) and value % 1 == 0
    return str(int(value) if is_whole else value).strip()


def _cells(values: pd.Series) -> pd.Series:
    """A column with text in it, as a file would give it."""
    cells = values.astype(object).map(_level, na_action="ignore")
    return cells.astype(object).where(values.notna().to_numpy(), "")


def _has_text(values: pd.Series) -> bool:
    is_loose = types.is_string_dtype(values.dtype) or values.dtype == object
    return is_loose and any(isinstance(cell, str) for cell in values)


def _parsed(values: pd.Series, own: str | None) -> tuple[str, pd.Series]:
    """The kind and values of a column of text, read as the commands read a file."""
    cells, name = _cells(values), str(values.name)
    cells = cells if cells.index.is_unique else cells.reset_index(drop=True)
    kind = "dates" if own in (DATE, ZONED) else text.kind_of(cells)
    if own in (NUMBER, UNKNOWN) and (kind != "dates" or numbers.is_numeric(cells)):
        kind = "numbers"
    try:
        if kind == "dates":
            return _typed(dates.parse(cells, None, lambda i: f"row {i} of {name!r}")[0])
        if kind == "numbers":
            found = numbers.Parser("the table", ",", None).parse(
                cells.to_frame(0), 0, name
            )
            return NUMBER, pd.Series(found)
    except InputError as error:
        raise InputError(
            f"{error}. In Python, convert the column with pandas, or fit with it made "
            "categorical"
        ) from None
    return CATEGORY, values


def _typed(values: pd.Series, own: str | None = None) -> tuple[str, pd.Series]:
    """The column's kind, and its values in the dtype of that kind.

    Args:
      own: the kind that it had at the fit, which settles what could be either.
    """
    if isinstance(values.dtype, pd.CategoricalDtype):
        return CATEGORY, values
    if _has_text(values):
        return _parsed(values, own)
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif values.dtype == object:
        held = types.infer_dtype(values, skipna=True)
        if held in ("date", "datetime", "datetime64"):
            zones = {getattr(v, "tzinfo", None) is not None for v in values.dropna()}
            require(
                len(zones) == 1,
                f"only some times in {values.name!r} have a zone; give them all one",
            )
            values = pd.to_datetime(values, utc=zones.pop())
        elif held in ("timedelta", "timedelta64"):
            values = pd.to_timedelta(values)
        else:  # NumPy cannot convert pd.NA.
            values = values.where(values.notna(), np.nan)
    elif values.dtype.kind in "iuf" and own in (None, DATE):
        plain = pd.Series(values.to_numpy(float, na_value=np.nan))
        found = dates.unpacked(plain) if own or dates.is_packed(plain) else None
        values = values if found is None else found
    if types.is_datetime64_any_dtype(values):
        return ZONED if values.dt.tz else DATE, values
    return DURATION if types.is_timedelta64_dtype(values) else NUMBER, values


def _levels_in(values: pd.Series, known: Collection[str] = ()) -> list[str]:
    """In text, marks such as `?` are missing. A categorical dtype keeps them all."""
    found = set(map(_level, values.dropna().unique()))
    is_declared = isinstance(values.dtype, pd.CategoricalDtype)
    return sorted(found if is_declared else found - text.gaps(found, known))


def _check_levels(name: Any, levels: list[str], rows: int) -> None:
    if len(levels) > 10 and text.is_free_text(len(levels), rows):
        warn(
            f"{name!r} is used as {len(levels):,} categories in {rows:,} rows, which "
            "can say little; leave it out if it holds names or notes"
        )
        return
    seen: dict[str, str] = {}
    for level in levels:
        if (twin := seen.setdefault(fold(level).rstrip("."), level)) != level:
            warn(
                f"{name!r} has the categories {twin!r} and {level!r}, which are kept "
                "apart; spell them alike if they are the same"
            )
            return


@dataclasses.dataclass(frozen=True)
class Schema:
    """Dates and durations become days, and a category the place of its level.

    Attributes:
      kinds: of each feature; empty if they are all numbers.
      levels: of each category, by the feature's place.
    """

    kinds: tuple[str, ...] = ()
    levels: dict[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, X: Any) -> Self:
        if (frame := _frame(familiar(X))) is None:
            return cls()
        kinds, levels = [], {}
        for i, (name, column) in enumerate(frame.items()):
            kind, values = _typed(column)
            kinds.append(kind)
            if kind == CATEGORY:
                levels[i] = tuple(found := _levels_in(values))
                _check_levels(name, found, values.count())
        return cls(tuple(kinds) if set(kinds) != {NUMBER} else (), levels)

    def kind(self, i: int) -> str:
        return self.kinds[i] if i < len(self.kinds) else NUMBER

    def extended(self, X: Any) -> Self:
        """With any new levels after the old ones, which keep their places."""
        if (frame := _frame(familiar(X))) is None or frame.shape[1] != len(self.kinds):
            return self
        levels = {
            i: tuple(dict.fromkeys([*old, *_levels_in(frame.iloc[:, i], old)]))
            for i, old in self.levels.items()
        }
        return dataclasses.replace(self, levels=levels)

    def _codes(self, i: int, values: pd.Series) -> NDArray:
        (codes, found), own = pd.factorize(values), self.levels[i]
        names = pd.Index([_level(value) for value in found], object)
        if new := sorted(set(_levels_in(values, own)) - set(own)):
            warn(
                f"{values.name!r} has categories that the data lack, such as "
                f"{new[0][:40]!r}; their answers are wider"
            )
        places = pd.Index([*own, *new], object).get_indexer(names)
        return np.append(np.where(places < 0, np.nan, places), np.nan)[codes]

    def _column(self, i: int, column: pd.Series) -> Any:
        if (own := self.kind(i)) == CATEGORY:
            return self._codes(i, column)
        kind, values = _typed(column, own)
        if own == UNKNOWN and kind in TIMES:
            warn(
                f"this model was saved before dates were read, so {column.name!r} must "
                "be in the time unit that it was fitted with; fit it again"
            )
        if own == UNKNOWN or (own == NUMBER and kind not in TIMES):
            if kind == CATEGORY:
                return _parsed(column, NUMBER)[1]
            return column if kind in TIMES else values
        if values.isna().all():
            return np.full(len(column), np.nan)
        require(
            kind == own or {kind, own} == {DATE, ZONED},
            f"the feature {column.name!r} held {own}, and now holds {kind}; convert it",
        )
        require(
            kind == own or (kind == ZONED and str(values.dt.tz) == "UTC"),
            f"{column.name!r} has a time zone in only one of the data and these rows; "
            "give both a zone, or neither",
        )
        return dates.to_days(values)

    def encode(self, X: Any) -> Any:
        """X with numbers in place of the rest, and NaN for what is missing."""
        if (frame := _frame(X := familiar(X))) is None:
            require(
                set(self.kinds) <= {UNKNOWN},
                "the model has dates or categories among its features; give a "
                "DataFrame like the one that it was fitted on",
            )
            return X
        if not self.kinds and all(dtype.kind in "biuf" for dtype in frame.dtypes):
            return X
        columns = [self._column(i, frame.iloc[:, i]) for i in range(frame.shape[1])]
        table = pd.DataFrame({i: pd.Series(c).array for i, c in enumerate(columns)})
        return table.set_axis(frame.columns, axis=1)

    def decode(self, x: NDArray, names: Any) -> pd.DataFrame:
        """What `encode` would turn into x. A level with no name is missing."""

        def column(i: int, values: NDArray) -> Any:
            if (kind := self.kind(i)) == CATEGORY:
                codes = np.where(values < len(self.levels[i]), values, -1)
                return pd.Categorical.from_codes(codes.astype(int), self.levels[i])
            if kind not in TIMES:
                return values
            found = dates.from_days(values)
            found = found if kind == DURATION else found + _EPOCH
            return found.dt.tz_localize("UTC") if kind == ZONED else found

        table = pd.DataFrame({i: column(i, values) for i, values in enumerate(x.T)})
        return table.set_axis(list(names), axis=1)


class Features(NamedTuple):
    """A schema with names, or None for an array, and the places of any degrees."""

    width: int
    given_names: list[str] | None
    schema: Schema
    lonlat: tuple[int, int] | None

    @classmethod
    def of(cls, count: int, names: Any, schema: Schema, is_lonlat: bool) -> Self:
        found = cls(count, None if names is None else list(names), schema, None)
        if not is_lonlat:
            return found
        return found._replace(
            lonlat=globe.columns(found.names, found.numeric, names is not None)
        )

    @property
    def names(self) -> list[str]:
        return self.given_names or [f"x{i}" for i in range(self.width)]

    @property
    def numeric(self) -> list[int]:
        """The places of those that are neither times nor categories."""
        return [i for i in range(self.width) if self.schema.kind(i) == NUMBER]

    def table(self, x: NDArray) -> pd.DataFrame:
        return self.schema.decode(x, self.names)

    def describe(self, estimator: Any) -> None:
        """Gives a loaded estimator what scikit-learn's checks would have at `fit`."""
        estimator.n_features_in_ = self.width
        if self.given_names is not None:
            estimator.feature_names_in_ = np.array(self.given_names, object)

    def stored(self) -> dict[str, Any]:
        kept = {"feature_names": self.given_names, "lonlat_columns": self.lonlat}
        levels = list(self.schema.levels.items())
        return kept | {"kinds": self.schema.kinds, "levels": levels}

    @classmethod
    def restored(cls, stored: dict[str, Any], count: int) -> Self:
        found = cls(count, stored["feature_names"], Schema((UNKNOWN,) * count), None)
        expect(found.given_names is None or len(found.given_names) == count)
        if "kinds" in stored:
            levels = {i: tuple(names) for i, names in stored["levels"]}
            schema = Schema(tuple(stored["kinds"]), levels)
            lonlat = stored["lonlat_columns"]
            kinds = dict(enumerate(schema.kinds))
            expect(len(kinds) in (0, count))
            expect(set(schema.kinds) <= {NUMBER, CATEGORY, UNKNOWN, *TIMES})
            expect(set(schema.levels) == {i for i in kinds if kinds[i] == CATEGORY})
            expect(bool(lonlat) == bool(stored["params"].get("lonlat")))
            return found._replace(schema=schema, lonlat=lonlat and tuple(lonlat))
        if stored["params"].get("lonlat"):
            return found._replace(lonlat=globe.columns_of_old_files(found.names))
        return found
