"""Features as people have them, to the numbers that a model computes with, and back."""

import dataclasses
import unicodedata
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from ppd_icl.errors import InputError, expect, require, warn
from ppd_icl.tables import dates, globe, numbers

# A date with no time zone counts as UTC. `UNKNOWN` is for files from before kinds.
NUMBER = "numbers"
DATE = "dates"
ZONED = "dates with a time zone"
DURATION = "durations"
CATEGORY = "categories"
UNKNOWN = "unknown"
TIMES = (DATE, ZONED, DURATION)
_EPOCH = np.datetime64(0, "us")

# Formats of dates that read as numbers: their decimals, and the range of such numbers.
_PACKED = {
    "%Y%m%d": (0, 18e6, 22e6),
    "%Y%m": (0, 18e4, 22e4),
    "%Y.%m": (2, 1800, 2200),
    "%m.%Y": (4, 1, 13),
}


def _column_of(series: Any) -> pd.Series:
    """In NumPy's types. A conversion by the frame's own library would need pyarrow."""
    dtype: Any = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _column_of(utc).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_numeric() or dtype == nw.Boolean:
        is_exact = (
            dtype.is_integer() or dtype == nw.Boolean
        ) and not series.null_count()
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
            if any(_typed(frame[i])[0] in TIMES for i in frame):
                return frame
    return None


def _level(value: Any) -> str:
    """1, 1.0 and "1" are one level."""
    is_whole = types.is_float(value) and value % 1 == 0
    return str(int(value) if is_whole else value).strip()


def _typed(values: pd.Series) -> tuple[str, pd.Series]:
    """The column's kind, and its values in the dtype of that kind."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return CATEGORY, values
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif types.is_string_dtype(values.dtype):
        held = types.infer_dtype(values, skipna=True)
        if held in ("date", "datetime", "datetime64"):
            is_zoned = getattr(values.dropna().iloc[0], "tzinfo", None) is not None
            values = pd.to_datetime(values, utc=is_zoned)
        elif held in ("timedelta", "timedelta64"):
            values = pd.to_timedelta(values)
        elif held == "string":
            text = values.fillna("").astype(object).str.strip()
            if not dates.is_dated(text):
                return NUMBER if numbers.is_quantity(text) else CATEGORY, values
            values = dates.parse(text, None, lambda i: f"row {i} of {text.name!r}")[0]
    if types.is_datetime64_any_dtype(values):
        return ZONED if values.dt.tz else DATE, values
    return DURATION if types.is_timedelta64_dtype(values) else NUMBER, values


def _only_numbers(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "O":
        cells = column.astype(object)
        text = cells[[isinstance(cell, str) for cell in cells]]
        if len(bad := text[pd.to_numeric(text, errors="coerce").isna()]):
            raise InputError(
                f"the feature {column.name!r} holds {bad.iloc[0][:40]!r} in row "
                f"{bad.index[0]}, which is no number; correct it, or fit with that "
                "column made categorical"
            )
        return cells.where(cells.notna(), np.nan)  # NumPy cannot convert pd.NA.
    return column


def _levels_in(values: pd.Series) -> list[str]:
    return sorted(set(map(_level, values.dropna().unique())))


def _look(level: str) -> str:
    """The same for levels that a reader would take for one."""
    return " ".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")


def warn_if_packed(name: object, values: NDArray) -> None:
    """20120131 is followed by 20120201, seventy later; and 12.2021 by 01.2022."""
    values = np.unique(values[:2000][~np.isnan(values[:2000])])
    for form, (decimals, low, high) in _PACKED.items():
        has_day = "%d" in form
        is_like = len(values) > 2 - has_day and low < values[0] < values[-1] < high
        if not (is_like and np.array_equal(values.round(decimals), values)):
            continue
        text = pd.Series([f"{value:.{decimals}f}" for value in values], dtype=object)
        found = dates.read(text, form).dt
        # Other numbers fit by chance: 2010.1 and 2011.1, or 1.2 as 1.2000.
        is_varied = found.month.nunique() > 1 and (found.year % 10).any()
        if (is_varied or not decimals) and found.year.between(1800, 2199).all():
            warn(
                f"{name!r} looks like dates written as {text[0]}, and is used as a "
                "number, which jumps when a month or a year ends; name it in "
                f"--features with --date_format={form}, or convert it with "
                "pandas.to_datetime"
            )


def _check_levels(name: Any, levels: list[str], rows: int) -> None:
    if len(levels) > 2 and all(map(dates.has_short_year, levels)):
        warn(
            f"{name!r} looks like dates written as {levels[0]}, and is used as "
            "categories, which have no order; give --date_format, such as %b-%y, or "
            "convert it with pandas.to_datetime"
        )
        return
    if len(levels) > max(10, rows / 2):
        warn(
            f"{name!r} is used as {len(levels):,} categories in {rows:,} rows, which "
            "can say little; leave it out if it holds names or notes"
        )
        return
    seen: dict[str, str] = {}
    for level in levels:
        if (twin := seen.setdefault(_look(level), level)) != level:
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
                _check_levels(name, found, len(values))
            elif values.dtype.kind in "iuf":
                first = values.iloc[:2000].to_numpy(float, na_value=np.nan)
                warn_if_packed(name, first)
        return cls(tuple(kinds) if set(kinds) != {NUMBER} else (), levels)

    def kind(self, i: int) -> str:
        return self.kinds[i] if i < len(self.kinds) else NUMBER

    def extended(self, X: Any) -> Self:
        """With any new levels after the old ones, which keep their places."""
        if (frame := _frame(familiar(X))) is None or frame.shape[1] != len(self.kinds):
            return self
        levels = {
            i: tuple(dict.fromkeys([*old, *_levels_in(frame.iloc[:, i])]))
            for i, old in self.levels.items()
        }
        return dataclasses.replace(self, levels=levels)

    def _codes(self, i: int, values: pd.Series) -> NDArray:
        codes, found = pd.factorize(values)
        names = pd.Index([_level(value) for value in found], object)
        if len(new := names.difference(pd.Index(self.levels[i], object))):
            warn(
                f"{values.name!r} has categories that the data lack, such as "
                f"{new[0][:40]!r}; their answers are wider"
            )
        places = pd.Index([*self.levels[i], *new], object).get_indexer(names)
        return np.append(places, np.nan)[codes]

    def _column(self, i: int, column: pd.Series) -> Any:
        if (own := self.kind(i)) == CATEGORY:
            return self._codes(i, column)
        kind, values = _typed(column)
        if own == UNKNOWN and kind in TIMES:
            warn(
                f"this model was saved before dates were read, so {column.name!r} must "
                "be in the time unit that it was fitted with; fit it again"
            )
        if own == UNKNOWN or (own == NUMBER and kind not in TIMES):
            return _only_numbers(column)
        if column.isna().all():
            return np.full(len(column), np.nan)
        require(
            kind == own or {kind, own} == {DATE, ZONED},
            f"the feature {column.name!r} held {own}, and now holds {kind}; convert it",
        )
        if kind != own and (kind == DATE or str(values.dt.tz) != "UTC"):
            warn(
                f"{column.name!r} has a time zone in only one of the data and these "
                "rows, and times without one are taken as UTC; give both a zone"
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

    def stored(self) -> dict[str, Any]:
        return {"kinds": self.kinds, "levels": list(self.levels.items())}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        return cls(tuple(stored["kinds"]), {i: tuple(v) for i, v in stored["levels"]})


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
        return kept | self.schema.stored()

    @classmethod
    def restored(cls, stored: dict[str, Any], count: int) -> Self:
        found = cls(count, stored["feature_names"], Schema((UNKNOWN,) * count), None)
        expect(found.given_names is None or len(found.given_names) == count)
        if "kinds" in stored:
            schema, lonlat = Schema.restored(stored), stored["lonlat_columns"]
            kinds = dict(enumerate(schema.kinds))
            expect(len(kinds) in (0, count))
            expect(set(schema.kinds) <= {NUMBER, CATEGORY, UNKNOWN, *TIMES})
            expect(set(schema.levels) == {i for i in kinds if kinds[i] == CATEGORY})
            expect(bool(lonlat) == bool(stored["params"].get("lonlat")))
            return found._replace(schema=schema, lonlat=lonlat and tuple(lonlat))
        if stored["params"].get("lonlat"):
            return found._replace(lonlat=globe.columns_of_old_files(found.names))
        return found
