import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics.pairwise import haversine_distances
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import oracle

import ppd_icl
from ppd_icl import (
    GP,
    Context,
    InputError,
    PPDRegressor,
    PPDWarning,
    cross_validate,
    kernels,
)
from ppd_icl.experiments import demo
from ppd_icl.support import limits

RNG = np.random.default_rng(0)
X, QUERIES = RNG.uniform(-2, 2, (40, 2)), RNG.uniform(-2, 2, (10, 2))
Y = np.sin(2 * X[:, 0]) + np.cos(X[:, 1]) + 0.2 * RNG.standard_normal(40)
GIVEN = {"lengthscale": [0.9, 1.5], "amplitude": 1.3, "noise": 0.3, "prior_mean": 0.0}
THE_GP = GP(np.array([0.9, 1.5]), 1.3, 0.3)
TRUTH = oracle(THE_GP, Context(X, Y), QUERIES)
SD = np.sqrt(TRUTH.variance)


def predictive(y=Y, **options):
    return PPDRegressor(**GIVEN | options).fit(X, y).predict_distribution(QUERIES)


@pytest.mark.parametrize(
    "construction",
    ["auto", "newton_schulz", "conjugate_gradient", "momentum", "richardson"],
)
def test_automatic_depth_is_within_its_tolerance(construction):
    found = predictive(construction=construction)
    assert found.certified.all() and found.depth.min() > 2
    assert np.all(np.abs(found.mean - TRUTH.mean) / SD <= found.error)
    np.testing.assert_allclose(found.sd**2, TRUTH.variance, rtol=0.01)


def test_the_linear_kernel_with_a_given_prior_mean_passes_through_the_origin():
    truth = oracle(THE_GP.replace(kernel=kernels.linear), Context(X, Y), QUERIES)
    np.testing.assert_allclose(
        predictive(kernel="linear", tolerance=1e-6).mean, truth.mean, atol=1e-6
    )


@pytest.mark.parametrize(("precision", "atol"), [("float32", 1e-4), ("float64", 1e-10)])
def test_jacobi_at_automatic_depth_runs_until_only_rounding_is_left(precision, atol):
    found = predictive(construction="jacobi", precision=precision)
    assert found.certified.all()
    np.testing.assert_allclose([found.mean, found.sd], [TRUTH.mean, SD], atol=atol)


def test_jacobi_keeps_a_given_depth_and_its_bound_holds_midway():
    with pytest.warns(PPDWarning, match="not certified"):
        found = predictive(construction="jacobi", depth=45)
    weights = ppd_icl.jacobi(THE_GP, 45)
    layered = ppd_icl.moments(ppd_icl.forward(weights, Context(X, Y), QUERIES))
    assert set(found.depth) == {45} and set(found.layers) == {weights.num_layers}
    np.testing.assert_allclose(found.mean, layered.mean, atol=1e-5)
    assert np.all(np.abs(found.mean - TRUTH.mean) / SD <= found.error)


def test_a_shallow_answer_is_reported_as_uncertified():
    with pytest.warns(PPDWarning, match="10 of 10 queries are not certified"):
        found = predictive(depth=4)
    assert set(found.depth) == {4} and set(found.layers) == {9}


@pytest.mark.slow
def test_sacramento_is_within_one_percent_of_an_sd_in_every_cell():
    result = demo.run()
    assert len(result.gaps) == 10_000 and "10,000 certified" in result.text
    assert 0 < np.max(result.gaps["mean"].abs() / result.gaps.sd) <= 0.01


@pytest.mark.parametrize(("noise", "dtype"), [(0.5, "float32"), (0.01, "float64")])
def test_float32_is_taken_only_where_it_is_safe(noise, dtype):
    x = np.linspace(-2, 2, 300)[:, None]
    given = GIVEN | {"lengthscale": 1.0, "amplitude": 1.0, "noise": noise}
    assert PPDRegressor(**given).fit(x, np.sin(x[:, 0])).precision_ == dtype


def test_results_do_not_depend_on_units_or_offsets():
    scale, offset = np.array([1e-6, 1e4]), np.array([3e-3, -7e8])
    converged = PPDRegressor(tolerance=1e-7)  # Midway, CG amplifies rounding.
    plain = converged.fit(X, Y).predict(QUERIES, return_std=True)
    mean, sd = converged.fit(X * scale + offset, 1e5 * Y + 1e9).predict(
        QUERIES * scale + offset, True
    )
    np.testing.assert_allclose([(mean - 1e9) / 1e5, sd / 1e5], plain, atol=1e-5)


@pytest.mark.parametrize("options", [{"exact": True}, {"bins": 1024}])
def test_the_log_transform_gives_a_lognormal(options):
    found = predictive(np.exp(Y), target_transform="log", **options)
    truth = stats.lognorm(SD, scale=np.exp(TRUTH.mean))
    np.testing.assert_allclose(
        [
            found.mean,
            found.sd,
            found.quantile(0.9),
            found.exceeds(0.0),
            found.cdf(truth.median()),
        ],
        [truth.mean(), truth.std(), truth.ppf(0.9), np.ones(10), np.full(10, 0.5)],
        rtol=2e-3,
    )
    np.testing.assert_allclose(
        found.log_density(truth.median()), truth.logpdf(truth.median()), atol=2e-3
    )
    t = np.linspace(0, 80, 80_001)[:, None]
    np.testing.assert_allclose(
        found.crps(2.0),
        np.trapezoid((truth.cdf(t) - (t >= 2)) ** 2, t, axis=0),
        rtol=5e-3,
    )


def test_latent_leaves_out_the_noise_and_is_certified_against_its_own_sd():
    found, sd = predictive(latent=True), np.sqrt(TRUTH.variance - 0.09)
    np.testing.assert_allclose(found.sd**2, sd**2, rtol=0.01)
    assert np.all(np.abs(found.mean - TRUTH.mean) <= 0.01 * sd)


def test_samples_and_exceedances_follow_the_distribution():
    found = predictive(exact=True)
    np.testing.assert_allclose(found.exceeds(0.4), stats.norm.sf(0.4, TRUTH.mean, SD))
    assert (
        stats.kstest(((found.sample(100) - TRUTH.mean) / SD).ravel(), "norm").pvalue
        > 0.01
    )


def test_lonlat_measures_across_the_date_line_and_finds_its_columns_by_name():
    points = pd.DataFrame({"Lat": [60.0, 61.0], "lon": [179.5, -179.0]})
    fitted = PPDRegressor(**GIVEN | {"lengthscale": 200.0, "lonlat": True}).fit(
        points[:1], [1.0]
    )
    km = 6371.0088 * haversine_distances(np.radians(points))[0, 1]
    expected = 1.69 * np.exp(-0.5 * (km / 200) ** 2) / 1.78
    assert fitted.predict(points[1:])[0] == pytest.approx(expected, rel=1e-4)


def test_the_mixture_matches_its_closed_form():
    grid = {
        "construction": "mixture",
        "mixture_lengthscales": [0.8, 1.0],
        "mixture_noises": [0.2, 0.3],
        "amplitude": 1.0,
    }
    ours = PPDRegressor(**grid).fit(X, Y)
    exact = ours.exact_twin()
    assert np.sort(exact.mixture_.weight)[-2] > 0.05
    np.testing.assert_allclose(ours.mixture_.weight, exact.mixture_.weight, atol=1e-3)
    np.testing.assert_allclose(
        ours.predict_quantiles(QUERIES), exact.predict_quantiles(QUERIES), atol=0.005
    )
    default = PPDRegressor(construction="mixture", exact=True).fit(X, Y)
    assert len(default.mixture_) == 9 and default.mixture_.weight.idxmax() == 4


def test_a_trained_model_is_used_rescaled_and_saved_whole(tmp_path):
    model = ppd_icl.untrained(
        ppd_icl.configure(
            d=2, depth=200, construction="momentum", parameterization="theory"
        )
    )
    options = GIVEN | {"noise": 0.26, "checkpoint": model}
    with pytest.warns(PPDWarning, match="outside what .*40 rows against 64 to 128"):
        fitted = PPDRegressor(**options).fit(X, Y)
        fitted.save(tmp_path / "m.json")
        loaded = PPDRegressor.load(tmp_path / "m.json")
    np.testing.assert_allclose(
        fitted.predict(QUERIES), fitted.exact_twin().predict(QUERIES), atol=3e-3
    )
    np.testing.assert_allclose(
        loaded.predict(QUERIES), fitted.predict(QUERIES), atol=1e-5
    )
    with pytest.raises(InputError, match="takes 2 features"):
        PPDRegressor(checkpoint=model).fit(X[:, :1], Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, RNG.standard_normal(40), "pure noise"),
        (X, np.sin(2 * X[:, 0]), "lengthscale of x1 ended at its upper bound"),
        (X, np.sin(X.sum(1)), "noise ended at its lower bound"),
        (X * [1, 0], Y, "x1 is constant"),
    ],
)
def test_a_doubtful_fit_warns(x, y, message):
    with pytest.warns(PPDWarning) as caught:
        PPDRegressor().fit(x, y)
    assert any(message in str(warning.message) for warning in caught)


def test_a_large_table_is_fitted_on_a_stated_sample_and_predicted_from_every_row(
    caplog,
):
    x = RNG.uniform(-2, 2, (100, 2))
    y = np.sin(2 * x[:, 0]) + np.cos(x[:, 1]) + 0.2 * RNG.standard_normal(100)
    with caplog.at_level("INFO", "ppd_icl"):
        fitted = PPDRegressor(max_fit_rows=40, prior_mean=0.0, exact=True).fit(x, y)
    assert "by Vecchia's approximation, on all 100 rows" in caplog.text
    truth = oracle(
        GP(fitted.lengthscale_, fitted.amplitude_, fitted.noise_),
        Context(x, y),
        QUERIES,
    )
    np.testing.assert_allclose(fitted.predict(QUERIES), truth.mean)


def test_limits_are_refused_before_the_memory_is_taken(monkeypatch):
    with pytest.raises(InputError, match="more than 2,000,000 rows"):
        PPDRegressor().fit(np.zeros((2_000_001, 1)), np.zeros(2_000_001))
    monkeypatch.setattr(limits, "memory_bytes", lambda: 10_000)
    with pytest.raises(InputError, match="at most 24 rows"):
        predictive()


def test_pipeline_grid_search_and_pickle():
    pipeline = make_pipeline(StandardScaler(), PPDRegressor(amplitude=1.0, noise=0.2))
    search = GridSearchCV(
        pipeline, {"ppdregressor__lengthscale": [0.01, 1.0]}, cv=2
    ).fit(X, Y)
    assert search.best_params_ == {"ppdregressor__lengthscale": 1.0}
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(search)).predict(X), search.predict(X)
    )


def test_cross_validation_matches_one_done_by_hand():
    scores, _ = cross_validate(PPDRegressor(**GIVEN), X, Y, folds=2)
    mean, sd = np.zeros((2, 40))
    for train, test in KFold(2, shuffle=True, random_state=0).split(X):
        truth = oracle(THE_GP, Context(X[train], Y[train]), X[test])
        mean[test], sd[test] = truth.mean, np.sqrt(truth.variance)
    expected = [
        np.sqrt(np.mean((mean - Y) ** 2)),
        -stats.norm.logpdf(Y, mean, sd).mean(),
        np.mean(np.abs(Y - mean) <= 1.6449 * sd),
    ]
    np.testing.assert_allclose(
        scores.loc["exact", ["rmse", "log_score", "coverage_90"]], expected
    )
    assert scores.crps["transformer"] == pytest.approx(scores.crps["exact"], rel=0.01)
    assert scores.crps["constant"] > 1.5 * scores.crps["exact"]
