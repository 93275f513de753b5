"""Files of every format version still open, and give the answers they gave.

Never regenerate tests/stored: a new version adds files, and a migration.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ppd_icl
from ppd_icl.estimators import storage
from ppd_icl.models.model import predict

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "answers.json").read_text())
MORE = json.loads((STORED / "more-answers.json").read_text())
LATEST = json.loads((STORED / "answers-v3.json").read_text())
MODELS = EXPECTED["models"] | MORE["models"] | LATEST["models"]
REGRESSORS = {"regressor-v1.json": EXPECTED["regressor"]} | MORE["regressors"]
REGRESSORS |= json.loads((STORED / "answers-v2.json").read_text())["regressors"]
REGRESSORS |= LATEST["regressors"]
REGRESSORS |= json.loads((STORED / "answers-v4.json").read_text())["regressors"]
REGRESSORS |= json.loads((STORED / "answers-in-layers-v4.json").read_text())
CLASSIFIERS = json.loads((STORED / "answers-v4.json").read_text())["classifiers"]
CLASSIFIERS |= LATEST["classifiers"]
X = np.float32([[0, 0.5], [1, -0.5], [-0.7, 0.2]])

# The solver's default, in predictive sd. An estimator's answers are promised to that.
TOLERANCE = 0.01


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    context = ppd_icl.Context(X, np.float32([1, -1, 0.5]))
    binned = predict(ppd_icl.load_model(STORED / name), context, X / 2).binned
    np.testing.assert_allclose([binned.mean, binned.variance], MODELS[name], atol=1e-4)


@pytest.mark.parametrize("name, answers", [("run-v1", EXPECTED), ("run-v2", LATEST)])
def test_a_stored_run_resumes(name, answers, tmp_path):
    shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    metadata = json.loads((tmp_path / "checkpoints/2/metadata/metadata").read_text())
    run = ppd_icl.train(ppd_icl.configure(**metadata["settings"]), tmp_path)
    np.testing.assert_allclose(run.history.loss, answers["losses"], rtol=1e-3)


# The trained and the shallow one are uncertified, and say so.
@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")
@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("name", REGRESSORS)
def test_estimators(name):
    fitted = ppd_icl.PPDRegressor.load(STORED / name)
    found = fitted.predict(fitted.training_table()[0][:3], return_std=True)
    expected = np.array(REGRESSORS[name])
    assert np.max(abs(found - expected) / expected[1]) <= TOLERANCE


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(name):
    fitted = ppd_icl.PPDClassifier.load(STORED / name)
    assert list(fitted.classes_) == ["high", "low", "mid"]
    found = fitted.predict_proba(pd.DataFrame({"lat": [-2.0, 0, 2]}))
    np.testing.assert_allclose(found, CLASSIFIERS[name], rtol=TOLERANCE)


def stored_queries(fitted, stored):
    """The first rows, with the changes that make some a new level or a later date."""
    X = fitted.training_table()[0][:4]
    return X.assign(**stored.get("changes", {}))


@pytest.mark.filterwarnings("ignore:.*categories that the data lack")
def test_the_adaptive_classifier():
    stored = json.loads((STORED / "answers-adaptive-classifier-v1.json").read_text())
    fitted = ppd_icl.AdaptiveClassifier.load(STORED / "adaptive-classifier-v1.json")
    assert list(fitted.classes_) == stored["classes"]
    found = fitted.predict_proba(stored_queries(fitted, stored))
    np.testing.assert_allclose(found, stored["probabilities"], atol=TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*categories that the data lack")
@pytest.mark.parametrize("version", [2, 3])
def test_the_adaptive_estimator(version):
    stored = json.loads((STORED / f"answers-adaptive-v{version}.json").read_text())
    fitted = ppd_icl.AdaptiveRegressor.load(STORED / f"adaptive-v{version}.json")
    found = fitted.predict_quantiles(stored_queries(fitted, stored))
    expected = np.array(stored["quantiles"])
    sd = (expected[:, 2:] - expected[:, :1]) / 3.29  # From the 90% interval.
    assert np.max(abs(found - expected) / sd) <= TOLERANCE


def test_an_earlier_adaptive_model_is_fitted_again_from_all_that_it_stored():
    stored = json.loads((STORED / "adaptive-v1.json").read_text())
    with pytest.warns(ppd_icl.PPDWarning, match="24 rows were fitted again"):
        fitted = ppd_icl.AdaptiveRegressor.load(STORED / "adaptive-v1.json")
    rows, (X, y) = storage.unpack(stored["rows"]), fitted.training_table()
    np.testing.assert_array_equal(fitted.X_train_, rows["x"])
    np.testing.assert_array_equal(y, rows["y"])
    assert (list(X), y.name) == (stored["feature_names"], stored["target_name"])
    assert fitted.get_params() == stored["params"]
    fresh = ppd_icl.AdaptiveRegressor(**stored["params"]).fit(X, y)
    found = fitted.predict_quantiles(X[:4])
    np.testing.assert_allclose(found, fresh.predict_quantiles(X[:4]))
    answers = json.loads((STORED / "answers-adaptive-v1.json").read_text())
    low, _, high = np.transpose(answers["quantiles"])
    assert np.all((low < found[:, 1]) & (found[:, 1] < high))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("PPDRegressor", "regressor-targets-v4"),
        ("PPDClassifier", "classifier-v2"),
        ("AdaptiveRegressor", "adaptive-v3"),
        ("AdaptiveClassifier", "adaptive-classifier-v1"),
    ],
)
def test_the_newest_formats_are_written_as_they_were_stored(kind, name, tmp_path):
    getattr(ppd_icl, kind).load(STORED / f"{name}.json").save(tmp_path / "m.json")
    old, new = (
        json.loads(path.read_text())
        for path in (STORED / f"{name}.json", tmp_path / "m.json")
    )
    assert old.keys() == new.keys()
    assert old.pop("params").items() <= new["params"].items()
    for key in old.keys() - {"rows", "fitted", "digest"}:
        assert new[key] == old[key], key
    before, after = (storage.unpack(each["rows"]) for each in (old, new))
    np.testing.assert_equal({"numbers": 0} | after, before | {"numbers": 0})


def test_a_refused_change_to_an_earlier_adaptive_model_tells_of_no_fit(recwarn):
    with pytest.raises(ppd_icl.InputError, match="bins is 1"):
        ppd_icl.AdaptiveRegressor.load(STORED / "adaptive-v1.json", bins=1)
    assert not recwarn


def test_other_files_are_refused(tmp_path):
    with pytest.raises(ppd_icl.InputError, match="is not a ppd-icl model"):
        ppd_icl.load_model(STORED / "regressor-v1.json")
    later = json.loads((STORED / "regressor-v1.json").read_text()) | {
        "format_version": 99
    }
    (tmp_path / "later.json").write_text(json.dumps(later))
    with pytest.raises(ppd_icl.InputError, match="upgrade"):
        ppd_icl.PPDRegressor.load(tmp_path / "later.json")
