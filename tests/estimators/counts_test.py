"""Counts that vary more than Poisson's, exposures in scores, and heavy tails."""

import jax
import numpy as np
import pytest
import sklearn
from scipy import integrate, stats
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from ppd_icl import (
    GP,
    Context,
    InputError,
    Normal,
    PPDRegressor,
    PPDWarning,
    cross_validate,
    likelihoods,
)
from ppd_icl.gp import oracle

X = np.linspace(0, 6, 60)[:, None]
GIVEN = {"lengthscale": 1.5, "amplitude": 1, "prior_mean": 1}
ENDS = [[np.pi / 2], [3 * np.pi / 2]]


@pytest.mark.parametrize("noise", [1e-4, 0.2, 1, 4])
def test_the_negative_binomials_average_is_scipys(noise, x64):
    z, weights = np.polynomial.legendre.leggauss(600)
    z, weights = 9 * z, 9 * weights * stats.norm.pdf(9 * z)
    mean, sd = np.repeat([-1.0, 2, 6], 4), np.tile([0.01, 0.5], 6)
    y = np.floor(np.exp(mean) * np.tile([0, 0.5, 1, 4], 3))
    r, rates = noise**-2, np.exp(mean[:, None] + sd[:, None] * z[None])
    each = stats.nbinom(r, r / (r + rates))

    @jax.jit
    def summaries(noise):
        own = likelihoods.NEGATIVE_BINOMIAL.predictive(Normal(mean, sd**2), noise)
        found = own.cdf(y), own.survival(y), own.log_density(y)
        return *found, own.variance, own.quantile(0.99 + 0 * y)

    cdf, survival, log_p, variance, top = summaries(noise)
    expected = each.cdf(y[:, None]) @ weights
    np.testing.assert_allclose([cdf, 1 - survival], [expected] * 2, atol=1e-5)
    np.testing.assert_allclose(np.exp(log_p), each.pmf(y[:, None]) @ weights, atol=1e-6)
    second = (each.var() + rates**2) @ weights
    np.testing.assert_allclose(variance, second - (rates @ weights) ** 2, rtol=1e-5)
    below, reached = (each.cdf(np.asarray(top)[:, None] - k) @ weights for k in (1, 0))
    assert np.all((below < 0.99 + 1e-6) & (reached > 0.99 - 1e-6))


def test_the_crps_of_counts_is_its_sum(x64):
    mean, y = np.array([0.1, 3, 40, 40, 900]), np.array([0.0, 30, 2, 45, 700])
    own = likelihoods.NEGATIVE_BINOMIAL.predictive(
        Normal(np.log(mean), 1e-12 + 0 * y), 0.5
    )
    k = np.arange(20_000)[:, None]
    expected = np.sum((stats.nbinom.cdf(k, 4, 4 / (4 + mean)) - (y <= k)) ** 2, 0)
    np.testing.assert_allclose(jax.jit(type(own).crps)(own, y), expected, rtol=3e-3)


def test_the_negative_binomials_draws_are_scipys():
    sample = jax.jit(likelihoods.NEGATIVE_BINOMIAL.sample)
    draws = sample(jax.random.key(0), np.full(20_000, np.log(5), np.float32), 0.5)
    shares = [np.mean(draws <= k) for k in range(15)]
    np.testing.assert_allclose(shares, stats.nbinom.cdf(range(15), 4, 4 / 9), atol=0.01)


@pytest.mark.filterwarnings("ignore:the lengthscale")
def test_overdispersed_counts_name_the_negative_binomial_which_finds_the_rate(tmp_path):
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 6, (80, 1))
    y = rng.negative_binomial(1, 1 / (1 + 200 * np.exp(np.sin(x[:, 0]))))
    with pytest.warns(PPDWarning, match="use likelihood=negative_binomial"):
        PPDRegressor(likelihood="poisson").fit(x, y)
    model = PPDRegressor(likelihood="negative_binomial").fit(x, y, exposure=2)
    np.testing.assert_allclose(model.predict(ENDS, exposure=2), [544, 74], rtol=0.3)
    assert model.noise_ == pytest.approx(1, abs=0.15)
    model.save(tmp_path / "m.json")
    again = PPDRegressor.load(tmp_path / "m.json")
    np.testing.assert_allclose(again.predict(ENDS), model.predict(ENDS))


@pytest.mark.slow
def test_poisson_counts_with_a_steep_rate_get_no_warning_under_either_likelihood():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, (80, 1))
    y = rng.poisson(1000 * np.exp(np.sin(3 * x[:, 0])))
    models = [
        PPDRegressor(likelihood=name).fit(x, y)
        for name in ("poisson", "negative_binomial")
    ]
    np.testing.assert_allclose(*(model.predict(x[:2]) for model in models), rtol=0.01)
    assert models[1].noise_ < 0.03


@pytest.mark.long
@pytest.mark.slow
def test_held_out_counts_are_covered_by_the_negative_binomial():
    rng = np.random.default_rng(0)
    x, years = rng.uniform(0, 6, (300, 1)), rng.uniform(1, 4, 300)
    y = rng.negative_binomial(2, 2 / (2 + 20 * years * np.exp(np.sin(x[:, 0]))))
    model = PPDRegressor(likelihood="negative_binomial")
    scores = cross_validate(model, x, y, 3, exposure=years).scores
    assert scores.log_score.idxmin() == "transformer"
    assert scores.coverage_90.transformer == pytest.approx(0.9, abs=0.05)


def test_a_mean_that_is_all_tail_says_so():
    y = np.where(X[:, 0] > 3, np.random.default_rng(0).poisson(1e5, 60), 0)
    model = PPDRegressor(likelihood="poisson").fit(X, y)
    with pytest.warns(PPDWarning, match="1 of 2 queries have a mean that is all tail"):
        found = model.predict_distribution([[1.55], [4]])
    assert found.mean[0] > 2 * found.quantile(0.99)[0]
    assert found.mean[1] == pytest.approx(1e5, rel=0.01)


def test_scores_take_the_exposure_and_are_refused_without_it():
    rng = np.random.default_rng(0)
    years = rng.uniform(1, 50, 60)
    y = rng.poisson(years * np.exp(1 + np.sin(X[:, 0])))
    model, given = PPDRegressor(likelihood="poisson", **GIVEN), {"exposure": years}
    folds = KFold(2, shuffle=True, random_state=0)
    assert model.fit(X, y, **given).score(X, y, **given) > 0.96
    with pytest.raises(InputError, match="fitted with an exposure.*metadata_routing"):
        cross_val_score(model, X, y, cv=folds, params=given, error_score="raise")
    with sklearn.config_context(enable_metadata_routing=True):
        assert cross_val_score(model, X, y, cv=folds, params=given).min() > 0.9
        search = GridSearchCV(model, {"lengthscale": [0.01, 1.5]}, cv=folds)
        assert search.fit(X, y, **given).best_params_ == {"lengthscale": 1.5}
        assert search.best_score_ > 0.9


def test_student_t_works_with_the_log_transform():
    y = np.exp(np.sin(X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=60))
    y[10] *= 1000
    given = GIVEN | {"noise": 0.1, "likelihood": "student_t"}
    model = PPDRegressor(target_transform="log", **given).fit(X, y)
    found = model.predict_distribution(ENDS)
    logs = PPDRegressor(**given).fit(X, np.log(y)).predict_distribution(ENDS)
    np.testing.assert_allclose(np.log(found.quantile(0.9)), logs.quantile(0.9))
    np.testing.assert_allclose(np.log(found.mean), [1, -1], atol=0.15)
    levels = np.linspace(0.005, 0.995, 199)
    values = np.array([found.quantile(level) for level in levels])
    mean, square = (integrate.simpson(values**k, levels, axis=0) / 0.99 for k in (1, 2))
    np.testing.assert_allclose(found.mean, mean, rtol=1e-4)
    np.testing.assert_allclose(found.sd, np.sqrt(square - mean**2), rtol=0.01)
    [(row, (_, fitted, _))] = model.discounted_rows(0.05).iterrows()
    assert row == 10 and fitted == pytest.approx(np.exp(np.sin(X[10, 0])), rel=0.1)


@pytest.mark.slow
def test_mostly_censored_labels_warn_and_half_of_them_do_no_harm():
    y = np.sin(X[:, 0]) + 0.1 * np.random.default_rng(4).normal(size=60)

    def fitted(share):
        limit = np.quantile(y, share)
        return PPDRegressor().fit(X, y.clip(limit), censored=-1 * (y < limit))

    with pytest.warns(PPDWarning, match="90% of the labels are censored"):
        fitted(0.9)
    found = fitted(0.5).predict_distribution(X)
    assert np.mean(abs(found.cdf(y) - 0.5) < 0.45) > 0.8


def two_clusters():
    x = np.where(abs(X - 3) < 0.8, 3, X)
    noise = 0.1 * np.random.default_rng(0).normal(size=60)
    return x, np.sin(x[:, 0]) + noise + (x[:, 0] == 3) * np.tile([-0.6, 0.6], 30)


def test_outliers_that_agree_are_warned_of():
    model = PPDRegressor(likelihood="student_t", noise=0.1, **GIVEN)
    with pytest.warns(PPDWarning, match=r"outliers near row [23]\d .* two clusters"):
        model.fit(*two_clusters())


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "mean", "worst"),
    [
        ((X, np.round(2 * np.sin(X[:, 0])) / 2), 0.01, 0.02),
        (two_clusters(), 0.02, 0.06),
    ],
    ids=["rounded", "two clusters"],
)
def test_student_t_is_as_near_mcmc_as_the_manual_says(table, mean, worst, x64):
    model = PPDRegressor(likelihood="student_t", bins=256, bin_range=(-5, 5)).fit(
        *table
    )
    found, centre = model.predict_distribution(X[::5]), model.prior_mean_
    gp = GP(model.lengthscale_, model.amplitude_, model.noise_)
    rows, edges = Context(table[0], table[1] - centre), found.edges - centre
    truth = oracle.posterior(
        likelihoods.get("student_t"), gp, rows, X[::5], edges, jax.random.key(0)
    )
    tv = abs(truth.binned.probabilities - found.probabilities).sum(1) / 2
    assert found.converged.all() and tv.mean() < mean and tv.max() < worst
