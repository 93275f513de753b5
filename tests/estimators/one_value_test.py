"""A fitted model never mixes old and new, and a stored file runs only what it may."""

import copy
import json
import sys

import numpy as np
import pandas as pd
import pytest
from support import ROOT, slow

import ppd_icl
from ppd_icl import InputError, PPDClassifier, PPDRegressor, PPDWarning

STORED = ROOT / "tests/stored"
X = pd.DataFrame({"a": np.linspace(0, 6, 9), "b": np.cos(np.arange(9))})
Y = 3 + np.sin(X.a)
GIVEN = {"lengthscale": 1.0, "amplitude": 1, "prior_mean": 3}


def regressor(**changes):
    return PPDRegressor(**GIVEN | {"noise": 0.2, "exact": True} | changes)


@pytest.mark.parametrize(
    "change",
    [
        {"kernel": "matern12"},
        {"target_transform": "log"},
        {"likelihood": "poisson"},
        {"latent": True, "bins": 8, "neighbors": 2},
    ],
)
def test_what_was_fitted_stays_in_force_until_the_next_fit(change, tmp_path):
    plain, changed = (regressor().fit(X[:8], Y[:8]) for _ in range(2))
    changed.set_params(**change).save(tmp_path / "m.json")
    for other in (
        changed,
        PPDRegressor.load(tmp_path / "m.json"),
        changed.exact_twin(),
    ):
        np.testing.assert_array_equal(other.predict(X, True), plain.predict(X, True))
    longer = (m.partial_fit(X[8:], Y[8:]).predict(X, True) for m in (plain, changed))
    np.testing.assert_array_equal(*longer)
    assert changed.get_params().items() >= change.items()


def test_a_refused_fit_leaves_the_earlier_one():
    model = regressor().fit(X, Y)
    before = model.predict(X)
    with pytest.raises(InputError, match="positive target"):
        model.set_params(target_transform="log").fit(X[["b", "a"]], -Y)
    with pytest.raises(PPDWarning):  # The suite makes warnings errors.
        model.set_params(target_transform=None, depth=8).fit(X[["b"]], Y)
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_classifier_is_one_value_and_keeps_classes_that_are_dates(tmp_path):
    days = pd.to_datetime(["2020-01-01", "2021-05-01 10:00"], format="ISO8601")
    model = PPDClassifier(**GIVEN).fit(X, days[1 * (Y > 3)])
    before = model.predict_proba(X)
    with pytest.raises(InputError, match="have 1 class"):
        model.fit(X[["b", "a"]], np.ones(9))
    with pytest.raises(InputError, match="labels are missing"):
        model.fit(X, ["a", np.nan, "b"] * 3)
    model.set_params(kernel="matern12").save(tmp_path / "m.json")
    for each in (model, PPDClassifier.load(tmp_path / "m.json")):
        np.testing.assert_allclose(each.predict_proba(X), before)
        assert list(each.classes_) == list(days)


def test_a_depth_beside_the_closed_form_is_warned_of():
    with pytest.warns(PPDWarning, match="depth is ignored"):
        regressor(depth=8).fit(X, Y)


def test_half_of_a_place_on_the_globe_is_refused():
    places = X.set_axis(["lon", "lat"], axis=1)
    with pytest.raises(InputError, match="lon and lat are one place"):
        PPDRegressor(kernel="rbf(lat)", lonlat=True).fit(places, Y)


def paths(stored, depth=3):
    """The keys that lead to each value in some JSON."""
    keys = stored if isinstance(stored, dict) else range(min(len(stored), 2))
    for key in keys:
        yield (key,)
        if depth > 1 and isinstance(stored[key], dict | list):
            yield from ((key, *rest) for rest in paths(stored[key], depth - 1))


DELETED = object()


def edited(stored, path, value, file):
    node = whole = copy.deepcopy(stored)
    for key in path[:-1]:
        node = node[key]
    if value is DELETED:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    file.write_text(json.dumps(whole))
    return file


LOADERS = {
    "regressor": PPDRegressor.load,
    "classifier": PPDClassifier.load,
    "adaptive": lambda path, **_: ppd_icl.AdaptiveRegressor.load(path),
}


@pytest.mark.parametrize(
    "name",
    ["regressor-v3", *slow("regressor-counts-v3", "classifier-v2", "adaptive-v1")]
    + ["adaptive-v2"],
)
def test_a_file_that_lacks_any_part_is_refused(name, tmp_path):
    stored = json.loads((STORED / f"{name}.json").read_text())
    for path in paths(stored, 2 if "regressor" in name else 3):
        # No answer depends on these.
        if (
            path[-1] == "warm_start"
            or path[0] in ("column_names", "levels")
            and path[1:]
        ):
            continue
        with pytest.raises(InputError, match="damaged|no format version"):
            LOADERS[name.split("-")[0]](edited(stored, path, DELETED, tmp_path / "m"))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("params", "colour"), "red"),
        (("fitted_rows",), 0),
        (("fitted_rows",), 10**6),
        (("fitted", "noise"), -1),
        (("fitted", "noise"), float("nan")),
        (("fitted", "rbf.lengthscale"), [1, 2, 3]),
        (("feature_names",), ["one"]),
        (("target_name",), ["a", "b"]),
        (("levels",), []),
    ],
)
def test_a_file_with_a_value_that_cannot_be_is_refused(path, value, tmp_path):
    stored = json.loads((STORED / "regressor-v3.json").read_text())
    with pytest.raises(InputError, match="is damaged"):
        PPDRegressor.load(edited(stored, path, value, tmp_path / "m.json"))


@pytest.fixture
def marker(tmp_path, monkeypatch):
    (tmp_path / "marker.py").write_text("def f(*arguments): pass")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("marker", None)


@pytest.mark.parametrize("value", ["marker:f", {"text": "marker:f"}])
@pytest.mark.parametrize("name", ["regressor-trained-v1", "classifier-v2", "model-v2"])
@pytest.mark.filterwarnings("ignore")
def test_no_setting_of_a_file_imports_what_is_not_allowed(
    name, value, marker, tmp_path
):
    stored, refusals = json.loads((STORED / f"{name}.json").read_text()), 0
    load = LOADERS.get(name.split("-")[0], ppd_icl.load_model)
    names = "kernel", "likelihood", "construction", "prior", "module", "checkpoint"
    places = [path for path in paths(stored, 4) if path[-1] in names]
    for path in [*places, (*places[0][:-1], "likelihood")]:
        try:
            load(edited(stored, path, value, tmp_path / "m.json"), allow=[])
        except InputError as error:
            refusals += "marker:f, which is not allowed" in str(error)
        assert "marker" not in sys.modules, path
    assert refusals
