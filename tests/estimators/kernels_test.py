"""Sums, products, categories, turned axes and an unknown mean, against derivations."""

import pickle

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from support import ordinary_kriging, problem

import ppd_icl
from ppd_icl import Head, InputError, PPDClassifier, PPDRegressor, PPDWarning, kernels
from ppd_icl.fit import periods
from ppd_icl.kernels.formula import Factor, Formula, Weight
from ppd_icl.tables.schema import Schema
from ppd_icl.transformer import literal

RNG = np.random.default_rng(0)
T = np.arange(96.0)[:, None]
SEASON = (
    10 + T[:, 0] / 2 + 4 * np.sin(2 * np.pi * T[:, 0] / 12) + 0.3 * RNG.normal(size=96)
)
GP, CONTEXT, QUERIES = problem(n=24, q=6)
GIVEN = {"lengthscale": GP.lengthscale, "amplitude": 1.2, "noise": 0.5}
slow = pytest.mark.slow


def assert_close(found, mean, variance, tolerance=0.01):
    error = np.maximum(
        abs(found.mean - mean) / variance**0.5, abs(found.sd**2 / variance - 1)
    )
    assert np.all(found.certified if found.converged is None else found.converged)
    assert np.all(error <= np.minimum(found.error + 1e-9, tolerance))


@pytest.fixture(scope="module")
def seasonal():
    return PPDRegressor(kernel="linear+periodic*rbf").fit(T, SEASON)


def test_a_trend_and_a_season_are_found_and_carried_on(seasonal):
    found = seasonal.predict_distribution([[119]])
    assert found.mean == pytest.approx(67.5, abs=0.4) and found.certified.all()
    assert seasonal.hyperparameters_["periodic*rbf.period"] == pytest.approx(
        12, abs=0.05
    )


def test_the_reported_values_are_scikit_learns_kernel(seasonal):
    h = seasonal.hyperparameters_
    slope = seasonal.model_.units.y_scale / h["linear.lengthscale"][0]
    own = {k.partition("rbf.")[2]: v for k, v in h.items()}
    cycle = sk.ExpSineSquared(own["smoothness"], own["period"]) * sk.RBF(
        own["lengthscale"]
    )
    kernel = slope**2 * sk.DotProduct(1e-9) + own["amplitude"] ** 2 * cycle
    theirs = GaussianProcessRegressor(
        kernel + sk.WhiteKernel(h["noise"] ** 2), optimizer=None
    )
    queries = np.array([[3.5], [100], [140]])
    mean, sd = theirs.fit(T - T.mean(), SEASON - SEASON.mean()).predict(
        queries - T.mean(), True
    )
    assert_close(seasonal.predict_distribution(queries), mean + SEASON.mean(), sd**2)


def test_it_is_saved_pickled_and_extended(seasonal, tmp_path):
    seasonal.save(tmp_path / "m.json")
    loaded = PPDRegressor.load(tmp_path / "m.json")
    for again in (loaded, pickle.loads(pickle.dumps(seasonal))):
        np.testing.assert_array_equal(again.predict([[119]]), seasonal.predict([[119]]))
    assert loaded.partial_fit([[119]], [69]).predict([[119]]) > seasonal.predict(
        [[119]]
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_periodogram_finds_a_period_among_uneven_rows_with_a_trend(seed):
    rng = np.random.default_rng(seed)
    t, period = rng.uniform(0, 100, 300), rng.uniform(2, 20)
    y = (
        np.sign(np.sin(2 * np.pi * t / period))
        + (t / 20) ** 2
        + rng.normal(size=300) / 2
    )
    assert periods.likely(t, y)[0] == pytest.approx(period, rel=0.02)


def test_a_sum_is_one_head_for_each_term(x64):
    """A formula's kernel on lifted features, against two heads on the plain ones."""
    terms = (
        (Weight(scale="size"), Factor(kernels.rbf, (0, 1), (0, 1), scale="l")),
        (Weight(), Factor(kernels.linear, (1,), (0,), scale="slope")),
    )
    values = {
        "size": np.array([0.5]),
        "l": GP.lengthscale,
        "slope": np.array([2]),
    }
    formula = Formula(terms, values)
    kernel, x, queries = formula.lifted(), *map(formula.features, (CONTEXT.x, QUERIES))
    summed = ppd_icl.conjugate_gradient(GP.replace(lengthscale=1.0, kernel=kernel), 6)
    expected = ppd_icl.forward(summed, CONTEXT.replace(x=x), queries).readout

    def split(layer):
        if not layer.uses_kernel:
            return layer
        [head] = layer.heads
        steps = len(jax.tree.leaves(head)[0])
        first = head.replace(value=jax.tree.map(lambda v: 0.2 * v, head.value))
        rest = jax.tree.map(lambda v: 0.8 * v, head.value)  # As 1 is to 0.5².
        scales = np.tile([0, 1 / 2], (steps, 1))
        second = Head(rest, scales=scales, keys=head.keys, kernel=kernels.linear)
        return layer.replace(heads=(first, second))

    weights = ppd_icl.conjugate_gradient(GP, 6)
    blocks = (b.replace(layers=tuple(map(split, b.layers))) for b in weights.blocks)
    heads = weights.replace(blocks=tuple(blocks))
    for forward in (ppd_icl.forward, literal.forward):
        chex.assert_trees_all_close(forward(heads, CONTEXT, QUERIES).readout, expected)


def test_turned_axes_find_a_diagonal_wave():
    x, queries = np.split(np.random.default_rng(0).uniform(0, 5, (480, 2)), [80])

    def wave(x):
        return np.sin(4 * x.sum(1) / 2**0.5)

    model = PPDRegressor(anisotropy="rotated").fit(
        x, wave(x) + 0.1 * RNG.normal(size=80)
    )
    assert np.mean((model.predict(queries) - wave(queries)) ** 2) ** 0.5 < 0.07
    assert model.hyperparameters_["angle"] == pytest.approx(135, abs=2)
    assert model.lengthscale_[0] > 10 * model.lengthscale_[1]


def test_with_no_anisotropy_one_lengthscale_is_fitted_in_the_features_own_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2)) * [0.5, 1.5]  # Enough rows for the prior to be gone.
    y = np.sin(x.sum(1)) + 0.1 * rng.normal(size=40)
    theirs = GaussianProcessRegressor(1.0 * sk.RBF() + sk.WhiteKernel(0.1)).fit(
        x, y - y.mean()
    )
    found = PPDRegressor(anisotropy="none").fit(x, y).lengthscale_
    np.testing.assert_allclose(found, [theirs.kernel_.k1.k2.length_scale], rtol=0.01)


FAR = np.vstack([QUERIES, [[50.0, 0]]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exact": True},
        pytest.param({"construction": "conjugate_gradient"}, marks=slow),
        pytest.param({"construction": "momentum"}, marks=slow),
        pytest.param({"precision": "float32"}, marks=slow),
    ],
    ids=str,
)
def test_an_estimated_mean_is_ordinary_kriging(options):
    y, bars = CONTEXT.y + 100, np.geomspace(0.1, 2, 24)
    model = PPDRegressor(**GIVEN | options, prior_mean="estimated")
    model.fit(CONTEXT.x, y, noise_sd=bars)
    mean, covariance = ordinary_kriging(GP, CONTEXT.x, y, FAR, bars)
    assert_close(model.predict_distribution(FAR), mean, np.diag(covariance) + 0.25)
    assert model.prior_mean_ == pytest.approx(mean[-1], abs=0.01)
    found = model.predict(FAR, return_cov=True)[1]
    np.testing.assert_allclose(found, covariance + 0.25 * np.eye(7), atol=5e-3)


def test_with_neighbours_each_query_estimates_its_own_mean():
    model = PPDRegressor(**GIVEN, prior_mean="estimated", neighbors=8)
    found, expected = model.fit(CONTEXT.x, CONTEXT.y).predict_distribution(FAR), []
    for query in FAR:
        near = np.argsort(np.sum(((CONTEXT.x - query) / GP.lengthscale) ** 2, 1))[:8]
        pair = ordinary_kriging(GP, CONTEXT.x[near], CONTEXT.y[near], query[None])
        expected.append([part.item() for part in pair])
    mean, variance = np.transpose(expected)
    assert_close(found, mean, variance + 0.25)


@slow
def test_a_shallow_solvers_bound_covers_the_estimated_mean():
    mean, covariance = ordinary_kriging(GP, CONTEXT.x, CONTEXT.y, FAR)
    for depth in (6, 10):
        model = PPDRegressor(**GIVEN, prior_mean="estimated", depth=depth)
        found = model.fit(CONTEXT.x, CONTEXT.y).model_.predict(FAR)
        variance = np.diag(covariance) + 0.25
        assert np.all(abs(found.mean - mean) / variance**0.5 <= found.error)
        assert np.all(abs(found.sd**2 / variance - 1) <= found.error)


SOILS = pd.DataFrame(
    {"x": np.linspace(0, 6, 60), "soil": ["clay", "sand", "peat"] * 20}
)
YIELD = np.sin(SOILS.x) + np.tile([0, 2, -1], 20) + 0.1 * RNG.normal(size=60)


@pytest.fixture(scope="module")
def soils():
    return PPDRegressor().fit(SOILS, YIELD)


def test_categories_have_the_kernel_that_the_manual_states(soils):
    h, queries = (
        soils.hyperparameters_,
        pd.DataFrame({"soil": ["sand", "loam"], "x": 2.0}),
    )

    def kernel(a, b):
        same, rho = (
            a.soil.to_numpy()[:, None] == b.soil.to_numpy(),
            h["soil.correlation"],
        )
        smooth = h["amplitude"] ** 2 * sk.RBF(h["lengthscale"])(a[["x"]], b[["x"]])
        return smooth * (rho + (1 - rho) * same) + h["soil.amplitude"] ** 2 * same

    k = kernel(SOILS, queries)
    a = np.linalg.solve(kernel(SOILS, SOILS) + h["noise"] ** 2 * np.eye(60), k)
    variance = np.diag(kernel(queries, queries) - k.T @ a) + h["noise"] ** 2
    with pytest.warns(
        PPDWarning, match="categories that the data lack, such as 'loam'"
    ):
        found = soils.predict_distribution(queries)
    assert_close(found, YIELD.mean() + (YIELD - YIELD.mean()) @ a, variance)
    assert found.mean[0] == pytest.approx(np.sin(2) + 2, abs=0.1)
    assert found.sd[1] > 5 * found.sd[0]


@pytest.mark.parametrize("twin", ["Wet Clay", "wet\xa0clay", "wet  clay", "wet clay."])
def test_levels_that_look_alike_are_named(twin):
    with pytest.warns(PPDWarning, match="'wet clay'.*kept apart"):
        schema = Schema.of(pd.DataFrame({"soil": ["wet clay", twin, "A+", "A-"]}))
    assert set(schema.levels[0]) == {"wet clay", twin, "A+", "A-"}


def test_a_new_level_is_learned_and_saved(soils, tmp_path):
    new = pd.DataFrame({"x": [1.0, 2.0, 3.0], "soil": pd.Categorical(["ash"] * 3)})
    pickle.loads(pickle.dumps(soils)).partial_fit(new, np.sin(new.x) + 1).save(
        tmp_path / "m"
    )
    loaded = PPDRegressor.load(tmp_path / "m")
    np.testing.assert_allclose(loaded.predict(new), np.sin(new.x) + 1, atol=0.1)
    assert list(loaded.training_table()[0].soil) == [*SOILS.soil, *new.soil]


@slow
def test_a_formula_works_with_neighbours_bins_and_the_chain_rule():
    options = {"kernel": "linear+periodic*rbf", "neighbors": 32, "max_fit_rows": 20}
    model = PPDRegressor(**options, bins=4096).fit(T, SEASON)
    found = model.predict_distribution([[107]])
    assert found.mean == pytest.approx(61.5, abs=0.6) and found.converged.all()


@slow
def test_a_formula_works_under_other_likelihoods(tmp_path):
    rng, X = (
        np.random.default_rng(1),
        pd.DataFrame({"t": T[:, 0], "side": ["a", "b"] * 48}),
    )
    f = 2 + np.sin(2 * np.pi * X.t / 7) + (X.side == "a")
    model = PPDRegressor(kernel="periodic", likelihood="poisson").fit(
        X, rng.poisson(np.exp(f))
    )
    assert model.hyperparameters_["period"] == pytest.approx(7, abs=0.05)
    np.testing.assert_allclose(model.predict(X), np.exp(f), rtol=0.25)
    classes = PPDClassifier(kernel="periodic", period=7).fit(
        X, f + rng.normal(size=96) / 4 > 2.5
    )
    classes.save(tmp_path / "c.json")
    assert PPDClassifier.load(tmp_path / "c.json").score(X, f > 2.5) > 0.85


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kernel": "rbf+"}, "cannot read the kernel"),
        ({"kernel": "2*rbf"}, "cannot read the kernel"),
        ({"kernel": "rbf+spherical"}, "unknown kernel 'spherical'"),
        ({"kernel": "*".join(["(rbf+linear)"] * 40)}, "more than 12 terms"),
        ({"kernel": "rbf(c)"}, "names 'c'"),
        ({"kernel": "periodic"}, "periodic takes one feature"),
        ({"period": 12}, "0 periodic parts"),
        ({"kernel": "rbf+linear", "amplitude": 1}, "its own amplitude"),
        ({"kernel": "rbf+linear", "construction": "mixture"}, "with the mixture"),
        ({"anisotropy": "rotated", "checkpoint": "sacramento-L32"}, "a checkpoint"),
        ({"anisotropy": "rotated", "lonlat": True}, "with lonlat"),
        ({"anisotropy": "full"}, "unknown anisotropy"),
        ({"prior_mean": "estimated", "likelihood": "student_t"}, "needs normal noise"),
        ({"prior_mean": "mean"}, "a number, or estimated"),
    ],
)
def test_what_does_not_go_together_is_refused_by_name(options, cause):
    with pytest.raises(InputError, match=cause):
        PPDRegressor(**options).fit(CONTEXT.x, CONTEXT.y)
