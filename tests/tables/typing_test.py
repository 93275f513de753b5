"""A column is read as what it holds, by one rule for files and for DataFrames."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from ppd_icl.launch.query_file import QueryFile

from ppd_icl import (
    AdaptiveRegressor,
    InputError,
    PPDClassifier,
    PPDRegressor,
    PPDWarning,
    cross_validate,
    read_observations,
    read_training,
)
from ppd_icl.tables.schema import Schema

GIVEN = {"lengthscale": 1.0, "amplitude": 1.0, "noise": 0.3}
FLAGS = " ".join(f"--{name}={value}" for name, value in GIVEN.items())


def days(*dates):
    return [(pd.Timestamp(date) - pd.Timestamp(0)).days for date in dates]


@pytest.fixture
def written(tmp_path):
    """A file with these columns, four times over, and a target."""

    def write(sep=",", **columns):
        table = pd.concat([pd.DataFrame(columns)] * 4, ignore_index=True)
        table = table if "y" in table else table.assign(y=np.arange(len(table)) % 5)
        table.to_csv(tmp_path / "t.csv", sep=sep, index=False)
        return tmp_path / "t.csv"

    return write


# The cells, their kind, and their numbers; or their levels, with None for a gap.
COLUMNS = [
    (["1Fam", "2fmCon", "Duplex"], "categories", ["1Fam", "2fmCon", "Duplex"]),
    (["12years", ">16years"], "categories", ["12years", ">16years"]),
    (["0", "1", "2", "3+"], "categories", ["0", "1", "2", "3+"]),
    (["EU", "NA", "AS", ""], "categories", ["EU", "NA", "AS", None]),
    (["EMEA", "NA", "?"], "categories", ["EMEA", "NA", None]),
    (["K", "Na", "NA"], "categories", ["K", "Na", None]),
    (["+", "-"], "categories", ["+", "-"]),
    (["red", "NA", "None", "-"], "categories", ["red", None, "None", None]),
    (["YES", "NO", "NA"], "categories", ["YES", "NO", None]),
    (["5%", "12.5 %", "-50%", "0", "NA"], "numbers", [5, 12.5, -50, 0, np.nan]),
    (["$1,200", "$950", "-$3,000", "($5)"], "numbers", [1200, 950, -3000, -5]),
    (["1.200,50 €", "3 €"], "numbers", [1200.5, 3]),
    (["£1,200.50", "7"], "numbers", [1200.5, 7]),
    (["1.234.567", "2.345.678"], "numbers", [1234567, 2345678]),
    (["20120131", "20120201"], "dates", days("2012-01-31", "2012-02-01")),
    (["201112", "201201", "201202"], "dates", days("2011-12", "2012-01", "2012-02")),
    (["2011.10", "2012.01", "2012.02"], "dates", days("2011-10", "2012-01", "2012-02")),
    (["20120131", "20120199"], "numbers", [20120131, 20120199]),
    (["2010.1", "2011.1", "2012.1"], "numbers", [2010.1, 2011.1, 2012.1]),
]


@pytest.mark.parametrize(("cells", "kind", "expected"), COLUMNS)
def test_a_column_is_the_same_feature_by_every_route(cells, kind, expected, written):
    path = written(a=cells)
    tables = [
        read_observations(path, "y", features, adaptive=True)[0]
        for features in (["a"], None)
    ]
    tables.append(pd.read_csv(path, dtype=str, keep_default_na=False)[["a"]])
    tables.append(pd.read_csv(path, keep_default_na=False)[["a"]])
    tables.append(pl.DataFrame({"a": cells * 4}))
    for X in tables:
        schema = Schema.of(X)
        queries = next(QueryFile(path, ["a"], schema=schema).batches(99)).x
        for x in (np.asarray(schema.encode(X), float), queries):
            found = x[: len(cells), 0]
            assert schema.kind(0) == kind
            if kind == "categories":
                levels = schema.levels[0]
                assert [levels[int(k)] if k == k else None for k in found] == expected
            else:
                np.testing.assert_array_equal(found, expected)


def test_one_query_is_read_as_the_data_were():
    X = pd.DataFrame({"a": ["EU", "NA"], "b": [20120131, 20120201], "c": ["5%", "9%"]})
    schema = Schema.of(X)
    one = schema.encode(X[1:]).to_numpy(float)
    np.testing.assert_array_equal(one, [[1, *days("2012-02-01"), 9]])
    # A model that was fitted on such numbers as numbers keeps them.
    assert Schema(("numbers", "numbers")).encode(X[["b", "c"]]).b[0] == 20120131


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["Nov-21", "Dec-21", "Jan-22"], "--date_format.*%b-%y"),
        (["2021-03-01 10:00+02:00", "2021-03-01 11:00"], "no zone.*--date_format"),
        (["5%", "7%", "0.1"], "lacks the %"),
        (["$5", "€7"], r"lacks the \$"),
        (["€1.200", "€950"], "decimal mark or a thousands mark"),
        ([f"{k}.5 kg" for k in range(40)], "not a finite number"),
        (["1", "2", "tree"], "'tree' is not a finite number"),
    ],
)
def test_what_is_unclear_is_refused_by_both_routes(cells, cause, written):
    with pytest.raises(InputError, match=cause):
        read_training(written(a=cells), "y", ["a"])
    with pytest.raises(InputError, match=f"{cause}.*In Python"):
        Schema.of(pd.DataFrame({"a": cells * 4}))


def test_the_flag_that_a_refusal_names_reads_the_dates(written):
    for cells, form, first in (
        (["Nov-21", "Dec-21"], "%b-%y", "2021-11-01"),
        (
            ["2021-03-01 11:00", "2021-03-01 10:00+02:00"],
            "ISO8601",
            "2021-03-01 11:00Z",
        ),
        (["01/02/60", "01/02/68", "01/02/99"], "%d/%m/%y", "1960-02-01"),
    ):
        X = read_training(written(a=cells), "y", ["a"], date_format=form)[0]
        assert X.a[0] == pd.Timestamp(first)


def test_two_digit_years_of_an_unclear_century_are_refused(written):
    soon = (datetime.date.today().year + 5) % 100
    path = written(a=[f"01/02/{soon}", f"01/02/{soon + 20}", f"01/02/{soon + 40}"])
    with pytest.raises(InputError, match="century is unclear"):
        read_training(path, "y", ["a"], date_format="%d/%m/%y")


@pytest.mark.parametrize("sep", ";\t| ")
def test_a_point_before_three_digits_is_asked_about_unless_commas_separate(
    sep, written
):
    cells = ["950", "1.200", "2.500"]
    with pytest.raises(InputError, match="give --decimal"):
        read_training(written(sep, a=cells), "y")
    X = read_training(written(sep, a=cells), "y", decimal=",")[0]
    assert list(X.a[:3]) == [950, 1200, 2500]


def test_other_columns_never_give_money_three_decimals(written):
    other = ["0,5", "1,5"]
    with pytest.raises(InputError, match="give --decimal"):
        read_training(written(";", a=["$3,237", "$950"], b=other), "y")
    assert (
        read_training(written(";", a=["3.237 €", "9 €"], b=other), "y")[0].a[0] == 3237
    )


@pytest.mark.parametrize("code", [-999, -99, 9999, -9999.9, 99])
@pytest.mark.parametrize("name", ["y", "a"])
def test_a_far_code_is_refused_until_the_user_says_what_it_means(code, name, written):
    columns = {"a": [1.5, 2, 3, 4], "y": [-2.0, 7, 5, 1]}
    columns[name][1] = code
    path = written(**columns)
    with pytest.raises(InputError, match=f"{code} in '{name}'.*--missing={code}"):
        read_training(path, "y")
    with pytest.warns(PPDWarning, match="4 of 16 rows"):
        assert len(read_training(path, "y", missing=[code])[1]) == 12
    assert len(read_training(path, "y", missing=[])[1]) == 16


def test_the_command_takes_missing_for_the_data_and_the_queries(written, command):
    written(a=[1.5, 2, -999, 4, 3], y=[0.1, 0.7, 0.5, 1, 0.2])
    line = f"predict --data=t.csv --target=y --queries=t.csv --output=o.csv {FLAGS}"
    assert command(line)[0] == 2
    for told, empty in (("-999", 4), ("", 0)):
        assert command(f"{line} --missing={told}")[0] == 0
        assert pd.read_csv("o.csv")["mean"].isna().sum() == empty


def test_a_code_is_missing_among_categories_and_dates_too(written):
    path = written(a=[1, 2, -999], b=[20120131, 20120201, -999])
    told = {"categorical": ["a"], "missing": [-999]}
    X = read_observations(path, "y", ["b"], adaptive=True, **told)[0]
    assert (schema := Schema.of(X)).levels == {1: ("1", "2")}
    queries = QueryFile(path, list(X), schema=schema, missing=[-999])
    expected = [[*days("2012-01-31"), 0], [*days("2012-02-01"), 1], [np.nan, np.nan]]
    np.testing.assert_array_equal(next(queries.batches(3)).x, expected)


def test_a_plot_does_not_compare_counts_that_lack_their_exposure(written, refused):
    path = written(a=[1, 2, 4], b=[3, 1, 2], c=[0.5, 2, 1], years=[1, 2, 5])
    pd.read_csv(path).drop(columns="years").to_csv("new.csv", index=False)
    assert "need their exposure" in refused(
        "predict --data=t.csv --target=y --likelihood=poisson --exposure_column=years "
        "--queries=new.csv --plot=p.png"
    )


def test_a_code_among_its_like_is_a_number(written):
    assert (
        len(read_training(written(a=[400, 999, 700], y=[-99, 20, -50]), "y")[1]) == 12
    )


def test_a_sparse_column_goes_before_the_rows_do_unless_it_was_named(written):
    path = written(a=np.arange(7) / 2, b=[1, 2, *[None] * 5], c=[None, *range(6)])
    with pytest.warns(PPDWarning) as said:
        X = read_training(path, "y")[0]
    assert list(X) == ["a", "c"] and len(X) == 24
    assert "'b' (20 of 28)" in str(said[0].message)
    with pytest.warns(PPDWarning, match="20 of 28 rows"):
        assert list(read_training(path, "y", ["a", "b"])[0]) == ["a", "b"]


@pytest.mark.parametrize(
    "first",
    ["# -*- coding: utf-8 -*-\né,y", "#!/usr/bin/env python\né,y", "BMI,y", "ID3,y"],
)
def test_a_start_like_another_kind_of_file_is_read(first, tmp_path):
    (tmp_path / "t.csv").write_text(f"{first}\n1.5,2\n2.5,3\n", "utf-8")
    X, y = read_training(tmp_path / "t.csv", "y")
    assert list(X) == [first.split("\n")[-1][:-2]] and list(y) == [2, 3]


def test_nanoseconds_and_wide_integers_keep_their_values():
    X = pd.DataFrame({"a": pd.to_timedelta([100, 250, 999], "ns")})
    x = (schema := Schema.of(X)).encode(X).to_numpy()
    np.testing.assert_allclose(x[:, 0] * 86_400e9, [100, 250, 999])
    pd.testing.assert_frame_equal(schema.decode(x, ["a"]), X)
    wide = pl.DataFrame({"a": pl.Series([1, 2**100], dtype=pl.Int128)})
    assert list(Schema.of(wide).encode(wide).a) == [1, 2.0**100]


FRAME = pd.DataFrame({"age": np.linspace(0, 5, 12), "lat": np.arange(12) % 3})
LABELS = pd.Series(np.arange(12) % 4 + 20)


@pytest.mark.parametrize("names", [["age", "lat"], ["age", "weight"]])
def test_lonlat_refuses_names_that_are_not_both_coordinates(names):
    with pytest.raises(InputError, match="name those columns lon and lat"):
        PPDRegressor(lonlat=True).fit(FRAME.set_axis(names, axis=1), LABELS)


def test_indexes_in_different_orders_are_refused():
    fitted, turned = PPDRegressor(**GIVEN).fit(FRAME, LABELS), FRAME[::-1]
    for call in (
        lambda: PPDRegressor().fit(turned, LABELS),
        lambda: PPDRegressor().fit(FRAME, LABELS, noise_sd=LABELS[::-1]),
        lambda: AdaptiveRegressor().fit(turned, LABELS),
        lambda: AdaptiveRegressor().score(turned, LABELS),
        lambda: PPDClassifier().fit(turned, LABELS),
        lambda: PPDClassifier().score(turned, LABELS),
        lambda: fitted.partial_fit(turned, LABELS),
        lambda: fitted.score(turned, LABELS),
        lambda: cross_validate(fitted, FRAME, LABELS, groups=LABELS[::-1]),
    ):
        with pytest.raises(InputError, match="same index in different orders"):
            call()
    score = fitted.score(FRAME, LABELS)
    assert fitted.score(turned, LABELS[::-1]) == pytest.approx(score)
    assert fitted.score(FRAME, LABELS.set_axis(LABELS.index + 100)) == score


def test_no_quantiles_get_a_message():
    with pytest.raises(InputError, match="no quantiles"):
        PPDRegressor(**GIVEN).fit(FRAME, LABELS).predict_quantiles(FRAME, [])
