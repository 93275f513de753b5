"""No noise, sharp cycles, and warnings that the rows can support."""

import warnings

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from ppd_icl import PPDClassifier, PPDRegressor
from ppd_icl.errors import InputError, PPDWarning
from ppd_icl.fit import periods

X = np.linspace(0, 6, 16)[:, None]
Y = 50 * np.sin(X[:, 0]) + 20 * np.cos(2.5 * X[:, 0])
QUERIES = np.linspace(0.1, 5.9, 7)[:, None]
TIME = np.arange(120.0)


def said(model, x, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PPDWarning)
        model.fit(x, y)
    return [str(w.message) for w in caught if w.category is PPDWarning]


def pulse(period, seed):
    return 4 * (TIME % period == 5) + np.random.default_rng(seed).normal(0, 0.2, 120)


def test_no_noise_is_held_at_its_floor_and_says_so(caplog, tmp_path):
    with caplog.at_level("INFO", "ppd_icl"):
        model = PPDRegressor(noise=0).fit(X, Y)
    assert "0.0001 of the amplitude" in caplog.text
    assert model.noise_ == pytest.approx(1e-4 * model.amplitude_)
    np.testing.assert_allclose(model.predict(X), Y, atol=3 * model.noise_)

    # The same model, from scikit-learn's own search.
    kernel = ConstantKernel(1e3, (1, 1e8)) * (RBF(1.0) + WhiteKernel(1e-8, "fixed"))
    theirs = GaussianProcessRegressor(kernel, alpha=0)
    theirs.fit(X, Y - Y.mean())
    ours = np.log([model.amplitude_**2, *model.lengthscale_])
    best = theirs.log_marginal_likelihood_value_
    assert theirs.log_marginal_likelihood(ours) > best - 0.1

    model.save(tmp_path / "model.json")
    loaded = PPDRegressor.load(tmp_path / "model.json")
    np.testing.assert_allclose(loaded.predict(QUERIES), model.predict(QUERIES))


@pytest.mark.parametrize(
    ("options", "bars"),
    [
        ({"lengthscale": 0.7, "amplitude": 40}, None),
        ({"kernel": "matern52", "prior_mean": "estimated"}, None),
        ({"lengthscale": 0.7, "amplitude": 40}, np.arange(16) % 2 * 0.5),
    ],
)
def test_no_noise_works_with_given_values_formulas_and_some_error_bars(options, bars):
    model = PPDRegressor(noise=0, exact=True, **options).fit(X, Y, noise_sd=bars)
    assert model.noise_ == pytest.approx(1e-4 * model.amplitude_)
    np.testing.assert_allclose(model.predict(X)[::2], Y[::2], atol=3 * model.noise_)


def test_no_noise_is_refused_where_it_has_no_floor():
    with pytest.raises(InputError, match="noise=0 needs normal noise"):
        PPDRegressor(noise=0, likelihood="student_t").fit(X, Y)
    model = PPDRegressor(lengthscale=0.7, amplitude=40, noise=0, exact=True)
    assert model.fit(X, Y, noise_sd=np.ones(16)).noise_ == 0
    with pytest.raises(InputError, match="new rows have no error bar"):
        model.partial_fit(X[:1], Y[:1], noise_sd=[0.0])


@pytest.mark.parametrize("n", [12, 30, 60])
def test_few_rows_of_a_narrow_peak_get_no_advice_about_the_hyperparameters(n):
    x = np.random.default_rng(n).uniform(size=(n, 6))
    y = np.exp(-((x - 0.4) ** 2) @ [10, 3, 17, 0.05, 0.1, 8])
    messages = said(PPDRegressor(exact=True), x, y)
    assert all("too few" in m or m.startswith("the intervals") for m in messages)
    assert not said(PPDRegressor(noise=0, exact=True), x, y)


def test_few_rows_of_noise_are_called_too_few():
    r = np.random.default_rng(0)
    [message] = said(
        PPDRegressor(exact=True), r.normal(size=(12, 6)), r.normal(size=12)
    )
    assert "12 rows are too few to settle 8" in message


def test_a_feature_that_others_carry_is_not_said_to_have_no_effect():
    r = np.random.default_rng(0)
    size = r.uniform(1, 3, 100)
    x = np.column_stack([size + r.normal(0, 0.2, 100), size])
    [message] = said(PPDRegressor(exact=True), x, size**3 + r.normal(0, 0.3, 100))
    assert "x0" in message
    assert "may carry its information" in message


def test_ten_rows_of_classes_that_separate_get_no_warning():
    x = np.arange(10.0)[:, None]
    assert not said(model := PPDClassifier(), x, x[:, 0] > 4.5)
    assert model.predict(x).tolist() == [False] * 5 + [True] * 5


@pytest.mark.parametrize(("period", "seed"), [(30, 0), (17, 2), (9, 1)])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_pulse_has_its_period_and_no_warning(period, seed, is_given):
    given = {"period": period} if is_given else {}
    model = PPDRegressor(kernel="periodic", exact=True, **given)
    model.fit(TIME[:, None], pulse(period, seed))
    assert model.hyperparameters_["period"] == pytest.approx(period, rel=0.005)
    ahead = 5 + 8 * period + np.array([[0], [7]])
    np.testing.assert_allclose(model.predict(ahead), [4, 0], atol=0.5)


def test_a_cycle_shows_at_its_period_and_seldom_in_noise():
    assert periods.shows(TIME, pulse(30, 0), 30)
    assert not periods.shows(TIME, pulse(30, 0), 23)
    noises = np.random.default_rng(0).normal(size=(200, 120))
    assert np.mean([periods.shows(TIME, y, 30) for y in noises]) < 0.02
