"""`AdaptiveClassifier`, against the probabilities that made its labels."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import log_loss

from ppd_icl import AdaptiveClassifier, InputError, PPDWarning, cross_validate
from ppd_icl.predictor.adaptive import blocks
from ppd_icl.predictor.adaptive import model as adaptive_model

NAMES = np.array(["cat", "dog", "eel"])


def pets(n, seed=0):
    """Features, labels, and the labels' true probabilities."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"size": rng.normal(size=n), "idle": rng.normal(size=n)})
    X["home"] = rng.choice(["flat", "farm"], n)
    p = special.softmax(np.c_[0 * X.idle, 3 * X["size"], 5 * (X.home == "farm") - 3], 1)
    y = NAMES[(rng.random((n, 1)) > p.cumsum(1)).sum(1)]
    return X, pd.Series(y, name="pet"), p


X, Y, _ = pets(120)
QUERIES, LABELS, TRUTH = pets(256, 1)


@pytest.fixture(scope="module")
def fitted():
    return AdaptiveClassifier().fit(X.mask(np.eye(120, 3, dtype=bool)), Y)


def test_it_comes_close_to_the_true_probabilities(fitted):
    p = fitted.predict_proba(QUERIES)
    assert list(fitted.classes_) == list(NAMES)
    np.testing.assert_allclose(p.sum(1), 1)
    assert special.rel_entr(TRUTH, p).sum(1).mean() < 0.06
    np.testing.assert_array_equal(fitted.predict(QUERIES), NAMES[p.argmax(1)])
    assert fitted.members_.weight.sum() == pytest.approx(1)
    assert "3 classes" in fitted.describe() and "log loss" in fitted.describe()


def test_a_missing_cell_is_averaged_over(fitted):
    queries = pd.DataFrame({"size": [np.nan, -2, 2], "idle": 0.0, "home": "flat"})
    dog = fitted.predict_proba(queries)[:, 1]
    assert dog[1] < 0.1 and 0.3 < dog[0] < 0.7 and dog[2] > 0.9


def test_a_file_and_a_pickle_give_the_same_answers(fitted, tmp_path):
    fitted.save(path := tmp_path / "m.json")
    for own in AdaptiveClassifier.load(path), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_allclose(
            own.predict_proba(QUERIES), fitted.predict_proba(QUERIES)
        )
        pd.testing.assert_series_equal(own.training_table()[1], Y, check_dtype=False)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"classes": list("abc")}))
    with pytest.raises(InputError, match="damaged"):
        AdaptiveClassifier.load(path)


@pytest.mark.slow
def test_it_explains_the_likeliest_class(fitted):
    found = fitted.explain(QUERIES[:3])
    total = found.shares.sum(axis=1) + found.baseline
    np.testing.assert_allclose(total, fitted.predict_proba(QUERIES[:3]).max(1))
    assert list(found.rows.label) == list(Y[found.rows.row])
    size, idle, home = fitted.feature_importances_
    assert idle < min(size, home) / 3


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.zeros(120), "1 class;"),
        (np.arange(120) % 101, "101 classes"),
        (Y.shift(), "missing"),
    ],
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_labels_that_cannot_be_fitted_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        AdaptiveClassifier().fit(X, y)


@pytest.mark.slow
def test_validation_scores_many_classes_even_where_a_fold_lacks_one():
    y = Y.mask(Y.index == 0, "yak")
    scores = cross_validate(AdaptiveClassifier(), X, y, 3).scores
    assert list(scores.index) == ["adaptive", "constant", "linear"]
    assert scores.log_score.adaptive < min(scores.log_score.linear + 0.1, 0.8)
    assert scores.error_rate.adaptive < 0.35 < scores.error_rate.constant


@pytest.mark.slow
@pytest.mark.long
def test_a_hundred_classes():
    rng = np.random.default_rng(0)
    y = np.tile(np.arange(100), 8)
    x = rng.normal(size=(100, 6))[y] + 0.2 * rng.normal(size=(800, 6))
    model = AdaptiveClassifier().fit(x[:600], y[:600])
    assert model.score(x[600:], y[600:]) > 0.93
    assert log_loss(y[600:], model.predict_proba(x[600:])) < 0.4


@pytest.mark.slow
def test_repeated_rows_lend_their_labels_and_make_no_other_query_sure():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(150, 2)), rng.integers(0, 2, 150)
    index = np.repeat(np.arange(100), rng.integers(1, 4, 100))
    model = AdaptiveClassifier().fit(x[index], y[index])
    p = model.predict_proba(x)[np.arange(150), y]
    assert p[:100].min() > 0.9 and abs(p[100:] - 0.5).mean() < 0.15


@pytest.mark.slow
def test_the_rows_of_a_table_of_counts_are_no_copies():
    smokes, is_ill = np.arange(200) >= 180, np.arange(200) % 20 == 19
    fitted = AdaptiveClassifier().fit(1.0 * smokes[:, None], smokes ^ is_ill)
    found = fitted.predict_proba([[0], [1], [np.nan]])[:, 1]
    np.testing.assert_allclose(found, [0.05, 0.95, 0.14], atol=0.1)
    assert "duplicate" not in fitted.describe()


@pytest.mark.slow
def test_a_new_level_is_answered_no_surer_than_is_right():
    rng = np.random.default_rng(0)
    shop = np.repeat(np.arange(60), 12)
    X = pd.DataFrame({"u": rng.normal(size=720), "shop": shop.astype(str)}).astype(
        {"shop": "category"}
    )
    y = rng.random(720) < special.expit(2 * X.u + 3 * rng.normal(size=60)[shop])
    model = AdaptiveClassifier().fit(X[:300], y[:300])
    with pytest.warns(PPDWarning, match="categories that the data lack"):
        found = log_loss(y[300:], model.predict_proba(X[300:]))
    truth = special.expit(
        2 * X.u[300:].to_numpy()[:, None] + 3 * rng.normal(size=999)
    ).mean(1)
    assert found < log_loss(y[300:], truth) + 0.04


@pytest.mark.slow
def test_it_takes_neighbours():
    p = AdaptiveClassifier(neighbors=32).fit(X, Y).predict_proba(QUERIES)
    assert special.rel_entr(TRUTH, p).sum(1).mean() < 0.1


@pytest.mark.slow
def test_it_takes_a_table_that_needs_blocks(monkeypatch):
    monkeypatch.setattr(adaptive_model, "DENSE_ROWS", 256)
    monkeypatch.setattr(blocks, "SIZES", (256, 64))
    X, y, _ = pets(600, 2)
    fitted = AdaptiveClassifier().fit(X.assign(more=np.cos(range(600))), y)
    assert "a block of 256" in fitted.describe()
    p = fitted.predict_proba(QUERIES.assign(more=0))
    assert special.rel_entr(TRUTH, p).sum(1).mean() < 0.03
