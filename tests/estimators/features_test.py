"""Masks, dates and degrees in arrays and DataFrames; and how rows are held out."""

import numpy as np
import pandas as pd
import pytest

from ppd_icl import InputError, PPDClassifier, PPDRegressor, cross_validate
from ppd_icl.tables import globe
from ppd_icl.tables.queries import Grid
from ppd_icl.tables.schema import Features, Schema
from ppd_icl.validation import scoring, splits

GIVEN = {"lengthscale": 1, "amplitude": 1, "noise": 0.2, "prior_mean": 0, "exact": True}
X = np.arange(12.0)[:, None] / 2
Y = np.sin(X[:, 0])
DAYS = pd.Series(pd.date_range("2020-03-23", periods=12), name="day")


def masked(values):
    is_hidden = np.arange(12).reshape(values.shape) == 5
    return np.ma.array(np.where(is_hidden, -9999, values), mask=is_hidden)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.fit(X, masked(Y)),
        lambda model: model.fit(masked(X), Y),
        lambda model: model.fit(list(masked(X)), Y),
        lambda model: model.fit(X, Y).predict(masked(X.astype(int))),
        lambda model: model.fit(X, Y).partial_fit(X, masked(Y)),
        lambda model: cross_validate(model, X, masked(Y)),
        lambda model: cross_validate(model, masked(X), Y),
        lambda model: PPDClassifier().fit(masked(X), Y > 0),
        lambda model: PPDClassifier().fit(X, masked(1 * (Y > 0))),
    ],
)
def test_a_masked_value_is_refused_as_a_nan_is(use):
    with pytest.raises(ValueError, match="NaN"):
        use(PPDRegressor(**GIVEN))


@pytest.mark.parametrize(
    "written",
    [
        lambda days: days.dt.as_unit("us").to_frame(),
        lambda days: days.dt.as_unit("ns").to_frame(),
        lambda days: days.dt.date.to_frame(),
        lambda days: days.dt.strftime("%F").to_frame(),
        lambda days: days.dt.to_period("D").to_frame(),
        lambda days: days.dt.tz_localize("UTC").to_frame(),
    ],
)
def test_dates_are_days_in_any_unit(written):
    model = PPDRegressor(**GIVEN | {"lengthscale": 2}).fit(
        DAYS.dt.as_unit("s").to_frame(), Y
    )
    expected = PPDRegressor(**GIVEN).fit(X, Y).predict(X)
    np.testing.assert_allclose(model.predict(written(DAYS)), expected, atol=1e-9)


def test_arrays_of_dates_and_durations_are_days_too():
    expected = PPDRegressor(**GIVEN).fit(2 * X, Y).predict(2 * X)
    for values in (DAYS.to_numpy()[:, None], (DAYS - DAYS[0]).to_numpy()[:, None]):
        kind = values.dtype.name.partition("[")[0]
        model = PPDRegressor(**GIVEN).fit(values.astype(f"{kind}[D]"), Y)
        np.testing.assert_allclose(model.predict(values), expected, atol=1e-9)


def test_time_zones_name_the_same_instants_through_a_file(tmp_path):
    paris = DAYS.dt.tz_localize("Europe/Paris")
    model = PPDRegressor(**GIVEN).fit(paris.to_frame(), Y)
    model.save(tmp_path / "m.json")
    loaded, tokyo = PPDRegressor.load(tmp_path / "m.json"), paris.dt.tz_convert("Japan")
    np.testing.assert_array_equal(
        loaded.predict(tokyo.to_frame()), model.predict(paris.to_frame())
    )
    assert (loaded.training_table()[0].day == paris).all()
    with pytest.raises(InputError, match="give both a zone"):
        model.predict(DAYS.to_frame())


@pytest.mark.parametrize(
    ("fitted_on", "asked", "cause"),
    [
        (DAYS, range(12), "held dates, and now holds numbers"),
        (range(12), DAYS, "held numbers, and now holds dates"),
        (range(12), ["a"] * 12, "row 0, column 'c': 'a' is not a finite number"),
        (["1.5"] * 11 + ["1,5"], None, "row 11, column 'c': '1,5'"),
        (DAYS.mask(DAYS.index == 3), None, "NaN"),
        (["a", "b", None] * 4, None, "NaN"),
    ],
)
def test_a_column_of_the_wrong_kind_is_refused(fitted_on, asked, cause):
    with pytest.raises(ValueError, match=cause):
        model = PPDRegressor(**GIVEN).fit(pd.DataFrame({"c": fitted_on}), Y)
        model.predict(pd.DataFrame({"c": asked}))


@pytest.mark.parametrize(
    "names",
    [
        "Y X",
        "lat lon",
        "Latitude Longitude",
        "decimalLatitude decimalLongitude",
        "lat_deg lon_deg",
    ],
)
def test_longitude_is_found_by_name(names):
    assert globe.columns(names.split(), [0, 1], True) == (1, 0)


@pytest.mark.parametrize(
    ("longitudes", "grid"),
    [
        ([170, 179, -175, -170], [170, 175, 180, -175, -170]),
        ([350, 359, 5, 10], [350, 355, 360, 5, 10]),
        ([-10, 0, 10], [-10, -5, 0, 5, 10]),
        (range(-180, 181, 20), [-180, -90, 0, 90, 180]),
    ],
)
def test_a_grid_goes_the_short_way_round(longitudes, grid):
    table = Grid(pd.DataFrame({"lon": np.array(longitudes, float)}), 5, None, 0).table()
    np.testing.assert_allclose(table.lon, grid)


def folds(table, lonlat=False, **way):
    schema, ways = Schema.of(table), dict.fromkeys(("groups", "blocks", "time"))
    features = Features.of(table.shape[1], table.columns, schema, lonlat)
    return splits.make(
        np.asarray(schema.encode(table), float), features, 3, 0, **ways | way
    )


def test_blocks_do_not_split_at_the_date_line():
    table = pd.DataFrame(
        {"lat": [0, 1, 0, 1, 0, 1], "lon": [179, -179, 60, 61, -60, 301]}
    )
    held = sorted(list(test) for _, test in folds(table, True, blocks=3))
    assert held == [[0, 1], [2, 3], [4, 5]]


def test_groups_stay_together_and_time_runs_forward():
    days = DAYS.repeat(2).sample(frac=1, random_state=0).reset_index(drop=True)
    for train, test in folds(days.to_frame(), groups=days.astype(str)):
        assert not set(days[train]) & set(days[test])
    for train, test in folds(days.to_frame(), time="day"):
        assert days[train].max() < days[test].min() and len(test) == 6


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ({"groups": [1] * 12}, "one group"),
        ({"groups": [1, 2]}, "one value for each row"),
        ({"blocks": 13}, "use 2 to 12"),
        ({"time": "when"}, "name a feature"),
        ({"time": ["early", "late"] * 6}, "give dates or numbers"),
        ({"time": Y, "blocks": 3}, "choose one"),
    ],
)
def test_a_way_of_holding_out_that_cannot_work_is_refused(way, cause):
    with pytest.raises(InputError, match=cause):
        cross_validate(PPDRegressor(**GIVEN), X, Y, **way)


@pytest.mark.parametrize(
    ("misses", "words"),
    [
        (lambda z: z, None),
        (lambda z: 1.5 * z, "too narrow; try a rougher kernel"),
        (lambda z: z / 2, "too wide"),
        (lambda z: np.exp(z) / 2 - 0.8, "--transform=log"),
        (lambda z: z**3 / 4, "--likelihood=student_t"),
    ],
)
def test_coverage_that_is_off_gets_a_sentence(misses, words):
    prior = PPDRegressor(**GIVEN | {"amplitude": 0.6, "noise": 0.8, "prior_mean": 50})
    found = prior.fit([[99]], [50]).predict_distribution(np.zeros((500, 1)))
    y = 50 + misses(np.random.default_rng(0).normal(size=500))
    advice = scoring.advice(scoring.pointwise(found, y))
    assert words in advice if words else advice is None
