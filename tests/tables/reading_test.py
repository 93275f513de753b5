import numpy as np
import pytest
from ppd_icl.launch.query_file import QueryFile

from ppd_icl import InputError, PPDWarning, read_training

CLEAN = "größe,site,y\n1.5,a,1200.5\n2.75,b,-3.25\n0.125,c,7\n"
GERMAN = "größe;site;y\n1,5;a;1.200,5\n2,75;b;-3,25\n0,125;c;7\n"


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


SAME = {
    "decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "   "),
    "quoted commas": 'größe,y\n"1,5","1200,5"\n"2,75","-3,25"\n"0,125",7\n',
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("-3", "−3"),
    "spaced thousands": GERMAN.replace("1.200", "1\u00a0200"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "UTF-16 little-endian with no BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "titles": "Survey of y\ny\nExported,2020\n\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": CLEAN.replace("5\n", "5\n\n,,\n  \n") + ",,\n",
    "loose header": CLEAN.replace("größe,site,y", " größe , Site, Y "),
    "padded quotes": CLEAN.replace(",a,", ', "a, or b"  ,'),
    "a quote in a title": '"Survey" of y\n' + CLEAN,
    "a quote inside a cell": CLEAN.replace(",a,", ',5" pipe,'),
    "a cell of two lines": CLEAN.replace(",a,", ',"wet, cold,\nand windy",'),
    "a long cell": CLEAN.replace(",a,", f",{'a' * 200_000},"),
    "a place called Mean": CLEAN.replace(",c,", ",Mean Creek,"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("features", [None, ["GRÖSSE"]])
@pytest.mark.parametrize("variant", SAME)
def test_files_as_people_save_them(file, variant, features):
    X, y = read_training(file(SAME[variant]), "y", features)
    assert X.to_dict("list") == {"größe": [1.5, 2.75, 0.125]} and list(y) == [
        1200.5,
        -3.25,
        7,
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            CLEAN.replace("2.75", "about 2"),
            "row 3, column 'größe': 'about 2' is not a finite number",
        ),
        (CLEAN.replace("-3.25", "inf"), "row 3, column 'y'"),
        (CLEAN.replace("-3.25", "1e999"), "row 3, column 'y'"),
        (CLEAN.replace("2.75", '"2,75"'), "row 3, column 'größe'.*decimal mark"),
        (CLEAN.replace("2.75", "2,75"), "row 3 has 4 cells"),
        (CLEAN + "Source: a survey\n", "row 5 has 1 cells"),
        ("site,x,y\na,1.5,2\nb,2.5,3\nTotal,4,5\n", "row 4 looks like a summary"),
        ('x,y\n1,"1,200"\n3,"2,500"\n', "'1,200' could have .* --decimal"),
        ("x;y\n1;1.200\n3;950\n", "'1.200' could have"),
        ("x,z\n1,2\n", "no column 'y'; its columns are 'x', 'z'"),
        ("x,y,y\n1,2,3\n", "2 columns named"),
        ("x,y\n", "no rows"),
        ("x,y\n1,\n3,NA\n", "no row .* is complete"),
        ("site,y\na,1\nb,2\n", "no column of numbers"),
        ("", "is empty"),
        (CLEAN.replace(",b,", ',"big one,'), "row 3 has a quote that does not close"),
        (CLEAN.replace(",a,", ',"a,').replace(",c,", ',c",'), "row 2 has a quote"),
        (CLEAN.replace(",a,", ',"a,').replace(",c,", ',"c",'), "row 2 has a quote"),
        (CLEAN.replace(",b,", ",b\0,"), "row 3 has a NUL byte"),
        (CLEAN + "\0" * 999, "row 5 has a NUL byte"),
        (b"PK\x03\x04...", "save it as CSV"),
        (b"x,y\n\x81\x8d,2\n", "--encoding"),
    ],
)
def test_a_bad_or_ambiguous_file_names_the_cause(file, content, cause):
    with pytest.raises(InputError, match=cause):
        read_training(file(content), "y")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["ÉÈÀÇ", "µg/m³ °C", "prix €", "“q”"])
@pytest.mark.parametrize("rows", [3, 4, 2000])
def test_a_name_survives_each_encoding_among_numbers_and_symbols(
    file, name, encoding, rows
):
    text = f"{name},note,y\n" + "".join(f"{i}.5,-?*,{i % 7}\n" for i in range(rows))
    assert list(read_training(file(text.encode(encoding)), "y")[0]) == [name]


def test_a_given_encoding_is_used_unless_the_file_has_a_mark(file):
    for encoding in ("cp1250", "utf-8-sig", "utf-16"):
        path = file(CLEAN.replace("größe", "řeka").encode(encoding))
        assert list(read_training(path, "y", encoding="cp1250")[0]) == ["řeka"]
    with pytest.raises(InputError, match="cannot be read as 'latin-99'"):
        read_training(file(CLEAN), "y", encoding="latin-99")


def test_the_decimal_mark_can_be_given(file):
    path = file("x;y\n1;1.200\n3;950\n")
    assert [read_training(path, "y", decimal=mark)[1].iloc[0] for mark in ".,"] == [
        1.2,
        1200,
    ]


@pytest.mark.parametrize("spelling", ["", "NA", "n/a", "NaN", "null", "#N/A", "-", "?"])
def test_missing_values_are_counted(file, spelling):
    with pytest.warns(PPDWarning, match="1 of 3 rows .*1 in 'y'"):
        assert len(read_training(file(CLEAN.replace("-3.25", spelling)), "y")[1]) == 2


def test_text_constants_and_row_numbers_are_never_silently_features(file, caplog):
    path = file(
        ",ID,name,k,year,y\n0,17,a,5,1990,1\n1,40,b,5,1991,2\n2,93,c,5,1992,4\n"
    )
    with (
        caplog.at_level("INFO", "ppd_icl"),
        pytest.warns(PPDWarning, match="IDs: '', 'ID'"),
    ):
        assert list(read_training(path, "y")[0]) == ["year"]
    assert "'name' (text), 'k' (constant)" in caplog.text
    with pytest.warns(PPDWarning, match="only possible feature, 'id'"):
        read_training(file("id,y\n0,1\n1,2\n2,0\n"), "y")


@pytest.mark.parametrize(
    "content", ["x\n0,5\nNA\n2\n", 'x\n0.5\n""\n\n2\n', "x,a\n0.5,u\n,\n2,v\n,\n"]
)
def test_query_rows_keep_their_place_over_batches(file, content):
    x = np.vstack([batch.x for batch in QueryFile(file(content), ["x"]).batches(2)])
    np.testing.assert_array_equal(x[:, 0], [0.5, np.nan, 2])


@pytest.mark.parametrize(
    "rows",
    [
        "Total (23 rows),63.25,1.1",
        "TOTAL:,4,5",
        "Sum of all sites,4,5",
        "North total,4,5",
        "Average - 2 sites,2,2.5\nMax,2.5,3",
        "Subtotal,4,5\n" + "c,1,1\n" * 20,
    ],
)
def test_summary_rows_are_refused_however_they_are_worded(file, rows):
    with pytest.raises(InputError, match="row 4 looks like a summary"):
        read_training(file(f"site,x,y\na,1.5,2\nb,2.5,3\n{rows}\n"), "y")


def test_a_space_before_a_closing_quote_swallows_nothing(file):
    text = 'name,x,y\n"Smith, John ",0.5,1\n' + "other,1.5,2\n" * 20_000
    assert len(read_training(file(text), "y")[1]) == 20_001


def test_one_huge_line_is_refused(file):
    with pytest.raises(InputError, match="a line of over 32 MiB"):
        read_training(file(b"x,y\n" + b"1," * 2**25), "y")


@pytest.mark.parametrize(
    ("name", "values"),
    [("hour", range(24)), ("day", range(1, 25)), ("NO", [7, 12, 9, 30] * 6)],
)
def test_a_column_that_counts_is_a_feature_unless_its_name_says_not(file, name, values):
    rows = "".join(f"{v},{i % 5}.5,{i}\n" for i, v in enumerate(values))
    assert list(read_training(file(f"{name},wind,y\n{rows}"), "y")[0]) == [name, "wind"]


@pytest.mark.parametrize("name", ["No.", "sample_no", "OBJECTID", "Unnamed: 0", "case"])
def test_a_guess_at_row_numbers_is_warned_of(file, name):
    with pytest.warns(PPDWarning, match=f"row numbers or IDs: '{name}'"):
        X, _ = read_training(file(f"{name},x,y\n1,.5,1\n2,.7,2\n3,.1,4\n"), "y")
    assert list(X) == ["x"]


@pytest.mark.parametrize(
    ("first", "second", "form"),
    [
        ("2012-01-02", "2012-01-31", None),
        ("2012-01-02 00:00", "2012-01-31T00:00:00", None),
        ("2012-01-02T01:00+01:00", "2012-01-31T00:00Z", None),
        ("2012/01/02", "2012/01/31", None),
        ("02.01.2012", "31.01.2012", None),
        ("1/2/2012", "1/31/2012", None),
        ("2 Jan 2012", "31 Jan 2012", None),
        ("02/01/12", "31/01/12", "%d/%m/%y"),
        ("20120102", "20120131", "%Y%m%d"),
    ],
)
@pytest.mark.parametrize("features", [["day"], None])
def test_dates_as_people_write_them(file, first, second, form, features):
    path = file(f"day,y\n{first},1\n{second},2\n")
    days = read_training(path, "y", features, date_format=form)[0].day
    assert list(days.dt.strftime("%F %T")) == [
        f"2012-01-{d} 00:00:00" for d in ("02", "31")
    ]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("01/02/2012 03/04/2012", "the day or the month first; give --date_format"),
        ("01/02/12 03/04/12", "--date_format"),
        ("2012-01-02 2012-01-03 2012-02-31", "row 4, column 'c': cannot read"),
        ("5kg 7kg", "not a finite number.*--categorical"),
    ],
)
def test_a_named_column_is_never_a_category_by_mistake(file, cells, cause):
    with pytest.raises(InputError, match=cause):
        read_training(
            file("c,y\n" + "".join(f"{c},1\n" for c in cells.split())), "y", ["c"]
        )


def test_text_and_named_codes_are_categories(file):
    path = file("dose,zone,x,y\nNone,1,.5,1\nhigh,2,.7,2\n")
    X, _ = read_training(path, "y", ["x", "dose"], categorical=["zone"])
    assert list(X.dtypes.map(str)) == ["float64", "category", "category"]
    assert list(X.dose) == ["None", "high"] and list(X.zone) == ["1", "2"]
