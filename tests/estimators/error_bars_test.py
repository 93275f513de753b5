"""Known error bars in every solver, against scikit-learn's `alpha`."""

import numpy as np
import pytest
from scipy import special
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from support import problem

import ppd_icl
from ppd_icl import InputError, PPDRegressor, PPDWarning

GP, CONTEXT, QUERIES = problem(q=8)
X, Y, BARS = CONTEXT.x, CONTEXT.y, np.geomspace(0.1, 3, 12)
GIVEN = {"lengthscale": GP.lengthscale, "amplitude": 1.2, "noise": 0.3, "prior_mean": 0}


def theirs(lengthscale=GP.lengthscale, noise=0.3, y=Y, bars=BARS):
    kernel = 1.44 * RBF(lengthscale) + WhiteKernel(noise**2)
    return GaussianProcessRegressor(kernel, alpha=bars**2, optimizer=None).fit(X, y)


def test_error_bars_alone_give_the_known_answer():
    model = PPDRegressor(lengthscale=1, amplitude=1, noise=0, prior_mean=0)
    model.fit([[0], [1], [2]], [1, 2, 0], noise_sd=[0.2, 2, 0.2])
    found = model.predict_distribution([[0.5], [0.5]], noise_sd=[0, 0.5])
    np.testing.assert_allclose(found.mean, 0.909906, atol=1e-6)
    np.testing.assert_allclose(found.sd**2, [0.192694, 0.442694], atol=1e-6)
    assert found.certified.all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exact": True},
        {"construction": "conjugate_gradient"},
        {"construction": "momentum"},
        {"construction": "richardson", "depth": 256},
        {"construction": "expectation_propagation"},
        {"neighbors": 12},
    ],
    ids=str,
)
def test_every_solver_takes_them(options):
    model = PPDRegressor(**GIVEN | options).fit(X, Y, noise_sd=BARS)
    found, (mean, sd) = (
        model.predict_distribution(QUERIES),
        theirs().predict(QUERIES, True),
    )
    error = np.maximum(abs(found.mean - mean) / sd, abs(found.sd**2 / sd**2 - 1))
    assert np.all(found.certified if found.converged is None else found.converged)
    assert np.all(error <= np.minimum(found.error + 1e-12, 0.01))


@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_mixture_weighs_its_settings_with_them(exact):
    grid = {"mixture_lengthscales": [0.7], "mixture_noises": [0.1, 0.9], "exact": exact}
    model = PPDRegressor(**GIVEN | grid, construction="mixture").fit(
        X, Y, noise_sd=BARS
    )
    parts = [theirs(0.7, noise) for noise in (0.1, 0.9)]
    weights = special.softmax([part.log_marginal_likelihood_value_ for part in parts])
    np.testing.assert_allclose(model.mixture_.weight, weights, atol=1e-3)
    expected = weights @ [part.predict(QUERIES) for part in parts]
    np.testing.assert_allclose(model.predict(QUERIES), expected, atol=3e-3)


@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")  # It has few rows.
@pytest.mark.parametrize("neighbors", [None, pytest.param(12, marks=pytest.mark.slow)])
def test_a_trained_model_takes_them(neighbors):
    config = ppd_icl.configure(
        d=2, construction="momentum", parameterization="theory", depth=64
    )
    given = GIVEN | {"noise": (0.24**2 - 0.1**2) ** 0.5}  # With the least bar, its own.
    model = PPDRegressor(
        **given, checkpoint=ppd_icl.untrained(config), neighbors=neighbors
    )
    found = model.fit(X, Y, noise_sd=BARS).predict(QUERIES)
    np.testing.assert_allclose(
        found, theirs(noise=given["noise"]).predict(QUERIES), atol=0.01
    )


@pytest.mark.parametrize(
    "order", [1, -1]
)  # A smaller bar that comes later changes all.
def test_they_are_appended_saved_and_drawn_with(order, tmp_path):
    x, y, bars = X[::order], Y[::order], BARS[::order]
    model = PPDRegressor(**GIVEN).fit(x[:9], y[:9], noise_sd=bars[:9])
    with pytest.raises(InputError, match="earlier rows have noise_sd"):
        model.partial_fit(x[9:], y[9:])
    model.partial_fit(x[9:], y[9:], noise_sd=bars[9:]).save(tmp_path / "m.json")
    found = PPDRegressor.load(tmp_path / "m.json").predict(QUERIES, return_cov=True)
    for ours, expected in zip(
        found, theirs().predict(QUERIES, return_cov=True), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-9)


def test_under_the_log_transform_they_are_in_the_targets_units():
    bars = np.exp(Y) * np.sqrt(np.expm1(BARS**2))
    model = PPDRegressor(**GIVEN, target_transform="log").fit(
        X, np.exp(Y), noise_sd=bars
    )
    median = model.predict_quantiles(QUERIES, 0.5)[:, 0]
    np.testing.assert_allclose(np.log(median), theirs().predict(QUERIES), atol=1e-8)


def test_the_fit_is_scikit_learns_and_needs_no_noise_of_its_own():
    rng = np.random.default_rng(0)
    x, bars = rng.uniform(0, 9, (60, 1)), rng.uniform(0.05, 0.6, 60)
    y = np.sin(x[:, 0]) + 0.7 * bars * rng.standard_normal(60)
    model = PPDRegressor(prior_mean=0).fit(x, y, noise_sd=bars)
    best = GaussianProcessRegressor(1.0 * RBF(), alpha=bars**2).fit(x, y).kernel_
    np.testing.assert_allclose(
        [model.amplitude_**2, *model.lengthscale_], np.exp(best.theta), rtol=0.02
    )
    assert model.noise_ < 0.01


def test_an_outlier_with_a_wide_bar_draws_no_warning():
    x = np.linspace(0, 5, 30)[:, None]
    y, bars = np.sin(x[:, 0]) + 50 * (np.arange(30) == 7), np.full(30, 0.01)
    model = PPDRegressor(lengthscale=1, amplitude=1, noise=0.05)
    with pytest.warns(PPDWarning, match="in row 7 is a gross outlier"):
        model.fit(x, y, noise_sd=bars)
    model.set_params(prior_mean=0).fit(x, y, noise_sd=np.where(y > 9, 100, bars))


@pytest.mark.parametrize(
    ("bars", "options", "cause"),
    [
        (None, {"noise": 0, "likelihood": "student_t"}, "noise=0 needs normal"),
        (-BARS, {}, "-0.1 in row 0"),
        (np.ma.masked_greater(BARS, 2.9), {}, "nan in row 11"),
        (BARS[:5], {}, "does not fit the 12 rows"),
        (BARS, {"likelihood": "poisson", "noise": None}, "error bars need normal"),
    ],
)
def test_bad_error_bars_are_refused(bars, options, cause):
    with pytest.raises(InputError, match=cause):
        PPDRegressor(**GIVEN | options).fit(X, Y, noise_sd=bars)
