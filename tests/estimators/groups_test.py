"""Neighbours on tables with groups, and with rows that have the same features."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import ppd_icl
from ppd_icl import Context, PPDRegressor, PPDWarning
from ppd_icl.gp import repeats

GIVEN = {"lengthscale": 1.5, "amplitude": 1, "prior_mean": 0}
QUERIES = np.linspace(0, 6, 20)[:, None]


def rmse(model, X, truth):
    return np.sqrt(np.mean((model.predict(X) - truth) ** 2))


def firms(count, times, seed=1):
    rng = np.random.default_rng(seed)
    firm, t = np.divmod(np.arange(count * times), times)
    f = rng.normal(0, 3, count)[firm] + np.sin(t / 4)
    X = pd.DataFrame({"t": 1.0 * t, "firm": pd.Categorical(firm)})
    return X, f + 0.2 * rng.normal(size=len(f)), f


def test_a_query_sees_its_own_group_and_is_within_twice_the_error(tmp_path, x64):
    X, y, f = firms(15, 40)
    whole = PPDRegressor(exact=True).fit(X, y)
    whole.save(tmp_path / "m.json")
    local = PPDRegressor.load(tmp_path / "m.json", neighbors=32)
    assert rmse(local, X, f) < 2 * rmse(whole, X, f) < 0.1
    # The tree and the pure function find the same rows, for an unknown firm too.
    prepared, x = local.model_.solver, np.array([[7.31, 3], [39.2, 14], [20.4, 15]])
    x = local.model_.units.features(x)
    by_tree = prepared.near(x)
    by_distance = jax.jit(jax.vmap(prepared.solver.nearest))(x)
    np.testing.assert_array_equal(np.sort(by_tree), np.sort(by_distance))
    assert all(len(set(rows)) == 32 for rows in by_tree)
    assert np.all(np.sum(local.X_train_[by_tree[:2], 1] == [[3], [14]], 1) >= 16)


@pytest.mark.long
@pytest.mark.slow
def test_many_groups_are_fitted_by_the_chain_rule_and_keep_their_own_rows():
    X, y, f = firms(600, 8)
    model = PPDRegressor(neighbors=32).fit(X, y)
    assert model.noise_ == pytest.approx(0.2, rel=0.05)
    assert rmse(model, X[:800], f[:800]) < 2 * 0.2 / 8**0.5


def sites(count=25, times=70):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.repeat(rng.uniform(0, 6, count), times))
    return x[:, None], np.sin(x) + 0.3 * rng.normal(size=len(x))


@pytest.mark.parametrize("has_bars", [False, True])
def test_repeats_count_as_one_row_with_its_error_bar(has_bars, x64):
    x, y = sites(8, 30)
    bars = np.random.default_rng(1).uniform(0, 1, len(y)) * has_bars
    more = {"noise_sd": bars} if has_bars else {}
    model = PPDRegressor(neighbors=8, noise=0.3, **GIVEN).fit(x, y, **more)
    oracle = GaussianProcessRegressor(RBF(1.5), alpha=0.09 + bars**2, optimizer=None)
    mean, sd = oracle.fit(x, y).predict(QUERIES, True)
    found = model.predict_distribution(QUERIES)
    assert found.converged.all() and len(model.context_.y) == 8
    np.testing.assert_allclose(found.mean, mean, atol=0.003)
    np.testing.assert_allclose(found.sd, np.hypot(sd, 0.3), rtol=0.005)


def test_the_fit_of_repeats_is_within_twice_the_error_of_all_rows():
    x, y = sites()
    model, truth = PPDRegressor(neighbors=64).fit(x, y), np.sin(QUERIES[:, 0])
    oracle = GaussianProcessRegressor(RBF(2), alpha=0.09, optimizer=None).fit(x, y)
    assert model.noise_ == pytest.approx(0.3, rel=0.03)
    assert rmse(model, QUERIES, truth) < 2 * rmse(oracle, QUERIES, truth)


def test_the_noise_of_repeats_is_their_pooled_sd_less_any_error_bar():
    x, y = sites(5, 9)
    site = repeats.sites_of(x)
    pooled = pd.Series(y).groupby(site).var().mean()
    for bar, expected in ((0, pooled), (0.2, pooled - 0.04), (1, 0)):
        rows = Context(x, y, None, {"error_bar": np.full(45, bar)})
        assert repeats.pure_error(rows, site) ** 2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_repeated_poisson_counts_add_up():
    (x, _), rng = sites(8, 10), np.random.default_rng(0)
    years = rng.uniform(1, 3, 80)
    y = rng.poisson(years * np.exp(np.sin(x[:, 0])))
    found = (
        PPDRegressor(likelihood="poisson", neighbors=m, **GIVEN)
        .fit(x, y, exposure=years)
        .predict(QUERIES, True)
        for m in (8, None)
    )
    np.testing.assert_allclose(*found, rtol=0.01)


def test_repeats_that_cannot_be_merged_are_warned_of():
    x, y = sites(8, 30)
    with pytest.warns(PPDWarning, match="up to 30 rows have the same features"):
        ppd_icl.PPDClassifier(neighbors=8, **GIVEN).fit(x, y > 0)
