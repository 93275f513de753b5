"""The estimators beyond normal noise. Tables have 30 rows, to share their programs."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppd_icl
from ppd_icl import InputError, PPDClassifier, PPDRegressor, PPDWarning

RNG = np.random.default_rng(0)
X = np.linspace(0, 5, 30)[:, None]
pytestmark = pytest.mark.filterwarnings("ignore:.*far beyond the rows")  # As 40 is.
F, QUERIES = np.sin(X[:, 0]), np.array([[1.5], [4.0], [40.0]])
Y = F + 0.04 * RNG.standard_normal(30)
EXPOSURE = RNG.uniform(1, 20, 30)
COUNTS = RNG.poisson(EXPOSURE * np.exp(F))
SPOILT = np.where(np.arange(30) == 12, 50, Y)
GIVEN = {"lengthscale": 1.5, "amplitude": 1.0, "prior_mean": 0.0}


def test_two_classes_get_probabilities_and_normal_noise_a_warning():
    y = 1 * (np.arange(30) >= 15)
    with pytest.warns(PPDWarning, match="all 0 and 1.*bernoulli"):
        PPDRegressor().fit(X, y)
    model = PPDRegressor(likelihood="bernoulli").fit(X, y)
    found = model.predict_distribution(X[[0, 14, 29]])
    assert (
        0 < found.mean[0] < 0.05
        and 0.05 < found.mean[1] < 0.5
        and 0.95 < found.mean[2] < 1
    )
    assert found.converged.all() and not found.certified.any()
    assert model.construction_ == "expectation_propagation" and model.noise_ is None
    assert 2 < model.amplitude_ < 20  # The likelihood alone would go on to 100.
    np.testing.assert_array_equal(found.quantile(0.5), [0, 0, 1])
    np.testing.assert_allclose(found.exceeds(0), found.mean)
    assert np.all(np.diff(found.summary()[["low", "high"]]) > 0)


def test_an_outlier_is_named_under_normal_noise_and_discounted_under_student_t():
    y = pd.Series(SPOILT, 100 + np.arange(30))
    with pytest.warns(PPDWarning) as warned:
        PPDRegressor().fit(X, y)
    assert "the label 50 in row 112 is a gross outlier" in str(warned[-1].message)
    model = PPDRegressor(likelihood="student_t").fit(X, y)
    mean, sd = model.predict(QUERIES, return_std=True)
    assert mean[0] == pytest.approx(0.997, abs=0.03) and sd[0] < 0.08
    assert list(model.discounted_rows().index) == [112]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(QUERIES), mean
    )
    # Units and offsets do not matter.
    moved = PPDRegressor(likelihood="student_t").fit(X * 1e3, 1e9 + 1e3 * y)
    np.testing.assert_allclose(
        (moved.predict(QUERIES * 1e3) - 1e9) / 1e3, mean, atol=1e-3
    )


def test_counts_take_an_exposure_and_have_whole_quantiles_and_bins(tmp_path):
    with pytest.warns(PPDWarning, match="small counts.*poisson"):
        PPDRegressor(**GIVEN, noise=1).fit(X, COUNTS // 8)
    model = PPDRegressor(likelihood="poisson").fit(X, COUNTS, exposure=EXPOSURE)
    rate = model.predict(QUERIES)
    np.testing.assert_allclose(rate[:2], np.exp(np.sin(QUERIES[:2, 0])), rtol=0.25)
    np.testing.assert_allclose(
        model.predict(QUERIES, exposure=[1, 2, 3]), rate * [1, 2, 3]
    )
    model.save(tmp_path / "m.json")
    found = PPDRegressor.load(
        tmp_path / "m.json", bins=40, bin_range=(0, 39)
    ).predict_distribution(QUERIES)
    np.testing.assert_array_equal(found.mean, rate)
    np.testing.assert_array_equal(found.edges, np.arange(41) - 0.5)
    below = np.cumsum(found.probabilities * (1 - found.outside[:, None]), 1)
    np.testing.assert_allclose(below[:, 0], np.exp(found.log_density(0)), rtol=1e-4)
    np.testing.assert_array_equal(found.quantile(0.9), np.sum(below < 0.9, 1))


def test_censored_labels_are_not_taken_at_their_limits():
    y, sides = Y.clip(-0.5, 0.8), np.sign(Y - Y.clip(-0.5, 0.8))
    model = PPDRegressor(**GIVEN, noise=0.04).fit(X, y, censored=sides)
    mean, covariance = model.predict(QUERIES, return_cov=True)
    np.testing.assert_allclose(mean[:2], np.sin(QUERIES[:2, 0]), atol=0.12)
    np.testing.assert_allclose(
        np.diag(covariance) ** 0.5, model.predict(QUERIES, True)[1]
    )
    mirrored = PPDRegressor(**GIVEN, noise=0.04).fit(X, -y, censored=-sides)
    np.testing.assert_allclose(mirrored.predict(QUERIES), -mean, atol=1e-4)
    logged = PPDRegressor(**GIVEN, noise=0.04, target_transform="log").fit(
        X, np.exp(y), censored=sides
    )
    np.testing.assert_allclose(
        logged.predict_quantiles(QUERIES, 0.5)[:, 0], np.exp(mean), rtol=1e-6
    )
    # With none censored there is a closed form, until one is appended.
    first = sides == 0
    model.fit(X[first], y[first], censored=sides[first])
    assert model.predict_distribution(QUERIES).certified.all()
    model.partial_fit(X[~first], y[~first], censored=sides[~first])
    np.testing.assert_allclose(model.predict(QUERIES), mean, atol=1e-4)


def own_poisson(y, f):
    return y * f - jnp.exp(f) - jax.scipy.special.gammaln(y + 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own", [own_poisson, ppd_icl.Likelihood(own_poisson, "counts")]
)
def test_a_users_function_does_what_the_built_in_does_and_is_saved(own, tmp_path):
    PPDRegressor(likelihood=own).fit(X, COUNTS).save(tmp_path / "m.json")
    with pytest.warns(PPDWarning, match="vary more"):  # The exposure is left out.
        built_in = PPDRegressor(likelihood="poisson").fit(X, COUNTS)
    models = (
        PPDRegressor.load(tmp_path / "m.json", allow=[f"{__name__}:own_poisson"]),
        built_in,
    )
    ours, expected = (model.predict_distribution(QUERIES) for model in models)
    np.testing.assert_allclose(
        [ours.mean, ours.exceeds(9)], [expected.mean, expected.exceeds(9)], rtol=2e-3
    )
    np.testing.assert_array_equal(ours.quantile(0.5), expected.quantile(0.5))


def test_the_log_transform_is_refused_where_y_has_no_known_mean():
    def log_density(y, f, noise):
        return jax.scipy.stats.laplace.logpdf(y, f, noise)

    plain = ppd_icl.Likelihood(log_density, "real", additive=True)
    averaged = ppd_icl.Likelihood(
        log_density, "real", average=plain.predictive, additive=True
    )
    for own in (plain, averaged):
        with pytest.raises(InputError, match="the log transform needs"):
            PPDRegressor(likelihood=own, target_transform="log").fit(X, np.exp(Y))


def test_a_function_with_no_name_is_not_saved(tmp_path):
    model = PPDRegressor(
        **GIVEN, noise=0.1, exact=True, kernel=lambda x, y: ppd_icl.kernels.rbf(x, y)
    )
    with pytest.raises(InputError, match="kernel cannot be saved"):
        model.fit(X, Y).save(tmp_path / "m.json")
    assert not list(tmp_path.iterdir())


def test_sites_that_have_not_settled_are_reported():
    model = PPDRegressor(**GIVEN, likelihood="student_t", noise=0.04, depth=16).fit(
        X, SPOILT
    )
    with pytest.warns(PPDWarning, match="3 of 3 queries .* did not converge"):
        found = model.predict_distribution(QUERIES)
    assert not found.converged.any() and list(found.depth) == [16] * 3


def test_the_classifier_takes_any_labels_and_more_classes(tmp_path):
    table = pd.DataFrame({"x": X[:, 0]})
    y = np.array(["low", "mid", "top"])[np.arange(30) // 10]
    model = PPDClassifier(**GIVEN | {"amplitude": 5}).fit(table, y)
    model.save(tmp_path / "m.json")
    loaded, queries = (
        PPDClassifier.load(tmp_path / "m.json"),
        table.iloc[[2, 15, 27]].assign(other=1),
    )
    assert list(loaded.predict(queries)) == ["low", "mid", "top"]
    each = [
        PPDRegressor(**GIVEN | {"amplitude": 5}, likelihood="bernoulli")
        .fit(table, 1 * (y == c))
        .predict(queries)
        for c in model.classes_
    ]
    np.testing.assert_allclose(loaded.predict_proba(queries).T, each / np.sum(each, 0))
    two = model.fit(table, y == "top").predict_proba(queries)
    np.testing.assert_allclose(two, np.c_[1 - each[2], each[2]])


@pytest.mark.parametrize(
    ("options", "y", "columns", "scores"),
    [
        (
            {"likelihood": "bernoulli", "amplitude": 4},
            1 * (Y > 0),
            {},
            "log_score brier error_rate",
        ),
        (
            {"likelihood": "poisson"},
            COUNTS,
            {"exposure": EXPOSURE},
            "rmse crps log_score coverage_50",
        ),
        (
            {"noise": 0.04},
            Y.clip(0),
            {"censored": -1 * (Y < 0)},
            "log_score coverage_50",
        ),
    ],
)
@pytest.mark.slow
def test_validation_has_the_scores_that_suit_the_labels(options, y, columns, scores):
    table, rows = ppd_icl.cross_validate(
        PPDRegressor(**GIVEN | options), X, y, 3, **columns
    )
    assert list(table.index) == ["transformer", "constant", "linear"]
    assert " ".join(table.columns[::2]).startswith(scores)
    assert table.log_score.transformer < table.log_score.constant - 0.2
    if "pit" in rows:
        assert (
            stats.kstest(rows.pit[rows.model == "transformer"], "uniform").pvalue > 0.01
        )


@pytest.mark.parametrize(
    ("options", "y", "columns", "cause"),
    [
        ({"likelihood": "bernoulli"}, COUNTS, {}, "must be 0 or 1"),
        ({"likelihood": "poisson"}, Y, {}, "whole numbers from 0, and 30 are not"),
        ({"likelihood": "poisson"}, -COUNTS, {}, "whole numbers from 0"),
        ({"likelihood": "poisson"}, 0 * COUNTS, {}, "all alike"),
        ({"likelihood": "poisson", "noise": 1}, COUNTS, {}, "has no noise"),
        ({"likelihood": "poisson", "exact": True}, COUNTS, {}, "exact needs normal"),
        (
            {"likelihood": "poisson", "construction": "mixture"},
            COUNTS,
            {},
            "needs normal",
        ),
        ({"likelihood": "poisson"}, COUNTS, {"exposure": 0}, "exposure is 0 in row 0"),
        (
            {"likelihood": "student_t", "target_transform": "log"},
            Y,
            {},
            "log transform",
        ),
        ({"likelihood": "student_t", "df": 1}, Y, {}, "df is 1"),
        ({"likelihood": "student_t", "depth": 8}, Y, {}, "from 16"),
        (
            {"likelihood": "student_t"},
            Y,
            {"censored": 1},
            "censored labels need normal",
        ),
        ({"df": 3}, Y, {}, "df belongs to Student-t"),
        ({}, Y, {"exposure": 2}, "an exposure needs counts"),
        ({}, Y, {"censored": Y > 0}, "true or false"),
        ({}, Y, {"censored": 2}, "censored is 2"),
        ({}, Y, {"censored": -1}, "all censored"),
        (
            {"checkpoint": "sacramento-L32"},
            Y,
            {"censored": 1},
            "a checkpoint needs normal",
        ),
    ],
)
def test_what_does_not_go_together_is_refused(options, y, columns, cause):
    with pytest.raises(InputError, match=cause):
        PPDRegressor(**options).fit(X, y, **columns)


def test_only_f_is_drawn_jointly_and_there_is_no_exact_twin():
    model = PPDRegressor(**GIVEN, likelihood="poisson").fit(X, COUNTS)
    for method, cause in [
        (lambda: model.sample_y(QUERIES), "use latent"),
        (model.exact_twin, "no closed form"),
        (model.discounted_rows, "discounts no row"),
    ]:
        with pytest.raises(InputError, match=cause):
            method()
    rate = model.predict(QUERIES)
    mean, covariance = (
        model.set_params(latent=True).fit(X, COUNTS).predict(QUERIES, return_cov=True)
    )
    np.testing.assert_allclose(np.exp(mean + np.diag(covariance) / 2), rate)
