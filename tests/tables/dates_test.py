"""Dates as spreadsheets and databases export them, in files and in any frame."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ppd_icl import InputError, PPDClassifier, PPDRegressor, read_training
from ppd_icl.tables.schema import Schema


@pytest.fixture
def column(tmp_path):
    def read(cells, form=None, features=("day",)):
        path = tmp_path / "t.csv"
        pd.DataFrame({"day": cells, "y": range(len(cells))}).to_csv(path, index=False)
        return read_training(path, "y", features, date_format=form)[0].day

    return read


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("1/13/2012 3:00:00 PM", "2012-01-13 15:00"),
        ("1/13/2012, 12:05 am", "2012-01-13 00:05"),
        ("13.01.2012 15:00", "2012-01-13 15:00"),
        ("31-JAN-2012", "2012-01-31"),
        ("31-JAN-2012 10.30.00.250000 PM", "2012-01-31 22:30:00.25"),
        ("31JAN2012:10:30:00", "2012-01-31 10:30"),
        ("Jan 31 2012  3:00PM", "2012-01-31 15:00"),
        ("Tuesday, January 31, 2012", "2012-01-31"),
        ("Tue Jan 31 10:00:00 2012", "2012-01-31 10:00"),
        ("Sept. 3rd, 2012", "2012-09-03"),
        ("20120131T101500", "2012-01-31 10:15"),
        ("20120131 10:15", "2012-01-31 10:15"),
        ("31/01/2012 1015", "2012-01-31 10:15"),
        ("Jan 31 3:00 PM 2012", "2012-01-31 15:00"),
        ("2012 Jan 31", "2012-01-31"),
        ("2012/1/2", "2012-01-02"),
        ("2012-01-25 3:00 PM", "2012-01-25 15:00"),
        ("2012-01-25 01:00:00 UTC", "2012-01-25 01:00Z"),
        ("2012-01-25 01:00:00.5+01", "2012-01-25 00:00:00.5Z"),
        ("2012-01-25 01:00:00.0000000 -05:00", "2012-01-25 06:00Z"),
        ("Tue Jan 31 2012 10:00:00 GMT+0100", "2012-01-31 09:00Z"),
        ("05/2021", "2021-05-01"),
        ("2021/05", "2021-05-01"),
        ("Nov 2021", "2021-11-01"),
    ],
)
def test_each_export_is_read_from_a_file_and_from_a_frame(column, cell, meant):
    assert list(column([cell, cell])) == [pd.Timestamp(meant)] * 2
    frame = pd.DataFrame({"day": [cell, None]}, index=[7, 7])
    days = pd.Timestamp(meant).timestamp() / 86_400
    np.testing.assert_allclose(
        Schema.of(frame).encode(frame).day, [days, np.nan], 1e-14
    )


def test_the_forms_in_one_column_may_differ(column):
    may = [f"{day} May 2012" for day in range(13, 25)]
    assert list(column([*may, "15 Jun 2012", "1 July 2012"]).dt.month[-3:]) == [5, 6, 7]
    found = column(["1/2/2012", "1/13/2012 3:00:00 PM"])
    assert list(found.dt.strftime("%m %d %H")) == ["01 02 00", "01 13 15"]
    mixed = ["2012-01-02 05:00+02", "2012-01-02 05:00"]
    with pytest.raises(InputError, match="row 3.*has no zone"):
        column(mixed)
    assert list(column(mixed, "ISO8601").dt.hour) == [3, 5]


def test_the_order_of_day_and_month_is_one_for_the_column(column):
    cells = ["1/2/2012 3:00 PM", "3/4/2012 4:00 PM"]
    with pytest.raises(InputError, match="--date_format=%d/%m/%Y or %m/%d/%Y"):
        column(cells)
    assert list(column(cells, "%d/%m/%Y").dt.month) == [2, 4]
    assert list(column(cells, "%m/%d/%Y").dt.month) == [1, 3]
    with pytest.raises(InputError, match="cannot read"):
        column(["13/1/2012", "1/13/2012"])


@pytest.mark.parametrize("form", [None, "%d/%m/%Y"])
@pytest.mark.parametrize("cell", ["today", "now", "13/01/2012 10:00 EST", "May"])
def test_a_cell_that_names_no_fixed_time_is_refused(column, cell, form):
    with pytest.raises(InputError, match=f"row 4.*cannot read '{cell}'"):
        column(["13/01/2012", "14/01/2012", cell], form)


def test_two_digit_years_are_never_in_the_far_future(column):
    assert list(column(["1/1/99", "1/1/01"], "%d/%m/%y").dt.year) == [1999, 2001]
    found = column([f"1/1/{year}" for year in range(65, 71)], "%d/%m/%y")
    assert list(found.dt.year) == list(range(1965, 1971))


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        ("11.2021 12.2021 01.2022", "%m.%Y"),
        ("11.2021 12.2021 1.2022", "%m.%Y"),
        ("2021.11 2021.12 2022.01", "%Y.%m"),
        ("202111 202112 202201", "%Y%m"),
    ],
)
def test_months_that_look_like_numbers_are_dates(column, cells, form):
    for given in (None, form):
        assert list(column(cells.split(), given).dt.month) == [11, 12, 1]


@pytest.mark.parametrize(
    "cells", ["1.2 2.2 3.2", "5.1995 5.2001 5.2013", "2010.1 2011.1 2012.1", "1 2 3"]
)
def test_ordinary_numbers_are_not_taken_for_months(column, cells):
    assert list(column(cells.split())) == list(map(float, cells.split()))


def test_codes_and_names_are_no_dates():
    for cells in (["A1 2020", "B2 2020"], ["May", "June"], ["Box 2021", "Box 2022"]):
        assert Schema.of(pd.DataFrame({"c": cells})).kinds == ("categories",)


TIMES = [dt.datetime(2020, 1, 1) + dt.timedelta(hours=7 * i) for i in range(12)]
COLUMNS = {
    "time": TIMES,
    "zoned": [t.replace(tzinfo=dt.UTC) for t in TIMES],
    "day": [t.date() for t in TIMES],
    "wait": [t - TIMES[0] for t in TIMES],
    "size": [i / 3 for i in range(12)],
    "count": list(range(12)),
    "is_wet": [True, False] * 6,
    "text": list("abc") * 4,
    "code": [10, 20] * 6,
}


def arrow(columns):
    table = pa.table(columns)
    return table.set_column(8, "code", table["code"].dictionary_encode())


FRAMES = {
    "polars": lambda c: pl.DataFrame(c).with_columns(
        pl.col("code").cast(pl.String).cast(pl.Categorical)
    ),
    "arrow": arrow,
    "pandas on arrow": lambda c: arrow(c).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("library", FRAMES)
def test_any_frame_is_encoded_as_pandas_own_with_its_missing_cells(library):
    holed = {name: [*values[:-1], None] for name, values in COLUMNS.items()}
    for columns in (COLUMNS, holed):
        own = pd.DataFrame(columns).astype({"code": "category"})
        frame, schema = FRAMES[library](columns), Schema.of(own)
        assert Schema.of(frame) == schema
        np.testing.assert_array_equal(
            schema.encode(frame).to_numpy(float), schema.encode(own).to_numpy(float)
        )


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_any_frame_gives_pandas_answer_and_is_matched_by_name(library):
    columns = {name: COLUMNS[name] for name in ("time", "size")}
    y, given = np.sin(COLUMNS["count"]), {"amplitude": 1, "noise": 0.3, "exact": True}
    model = PPDRegressor(lengthscale=[1, 9], **given)
    expected = model.fit(pd.DataFrame(columns), y).predict(pd.DataFrame(columns))
    model.fit(library(columns), pl.Series("sales", y))
    turned = library(dict(reversed(columns.items())))
    np.testing.assert_allclose(model.predict(turned), expected)
    assert model.target_name_ == "sales"


def test_a_lazy_frame_is_refused():
    with pytest.raises(InputError, match="lazy; collect it"):
        PPDClassifier().fit(pl.LazyFrame(COLUMNS), COLUMNS["text"])
