"""`posterior_`, `weights_` and `context_`: a fitted table as pure JAX."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import oracle, problem

import ppd_icl
from ppd_icl import Context, InputError, PPDRegressor

GP, CONTEXT, QUERIES = problem(n=30, q=5)
slow = pytest.mark.slow

# Units far from the standard ones, so that a missed conversion shows.
X, AT, Y = 100 + 20 * CONTEXT.x, 100 + 20 * QUERIES, 50 + 10 * CONTEXT.y
OWN = ppd_icl.GP(20 * GP.lengthscale, 12.0, 5.0)
GIVEN = {"lengthscale": OWN.lengthscale, "amplitude": 12, "noise": 5, "prior_mean": 50}


def fit(y=Y, **options):
    return PPDRegressor(**GIVEN | options).fit(X, y)


def slopes(function, queries, step=1e-4):
    moves = step * np.eye(queries.shape[1])
    each = [(function(queries + d) - function(queries - d)) / (2 * step) for d in moves]
    return np.stack(each, 1)


@pytest.mark.parametrize("x64", [False, True])
def test_an_acquisition_function_has_scikit_learns_gradient(x64):
    def bound(normal):
        return normal.mean + 2 * normal.variance**0.5

    model, rows = fit(), Context(X, Y - 50)
    with jax.enable_x64(x64):
        # The first use is inside the trace.
        one = jax.value_and_grad(lambda x: bound(model.posterior_(x[None]))[0])
        values, found = jax.device_get(jax.jit(jax.vmap(one))(AT))
    assert values.dtype == (np.float64 if x64 else np.float32)
    tolerance = {"atol": 1e-7 if x64 else 1e-3}
    np.testing.assert_allclose(values, 50 + bound(oracle(OWN, rows, AT)), **tolerance)
    expected = slopes(lambda q: bound(oracle(OWN, rows, q)), AT)
    np.testing.assert_allclose(found, expected, **tolerance)


@pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning")  # Some are shallow.
@pytest.mark.parametrize(
    "options",
    [
        {"latent": True},
        {"exact": True},
        {"neighbors": 8, "tolerance": 1e-7},
        pytest.param({"prior_mean": "estimated"}, marks=slow),
        pytest.param({"construction": "richardson", "depth": 8}, marks=slow),
        pytest.param({"construction": "momentum", "depth": 8}, marks=slow),
        pytest.param({"checkpoint": "sacramento-L32"}, marks=slow),
        pytest.param({"construction": "expectation_propagation"}, marks=slow),
        pytest.param({"construction": "mixture", "depth": 8}, marks=slow),
        pytest.param({"construction": "mixture", "exact": True}, marks=slow),
    ],
    ids=str,
)
def test_it_gives_the_estimators_answers_and_their_slopes(options, x64):
    model = fit(**options)
    found = model.posterior_(AT)
    np.testing.assert_allclose(
        [found.mean, found.variance**0.5], model.predict(AT, True), 1e-6
    )
    gradient = jax.grad(lambda x: model.posterior_(x).mean.sum())(AT)
    np.testing.assert_allclose(gradient, slopes(model.predict, AT, 1e-3), atol=2e-3)


def test_it_takes_degrees_dates_categories_and_error_bars(x64):
    table = pd.DataFrame(
        {"lon": X[:, 0] / 10, "lat": X[:, 1] / 10, "soil": ["a", "b"] * 15}
    )
    table["day"] = pd.date_range("2020-01-01", periods=30)
    model = PPDRegressor(lonlat=True, lengthscale=[200, 20], amplitude=12, noise=5)
    with pytest.warns(ppd_icl.PPDWarning, match="pure noise"):
        model.fit(table, Y, noise_sd=np.linspace(1, 9, 30))
    found = jax.jit(lambda posterior, x: posterior(x))(model.posterior_, model.X_train_)
    np.testing.assert_allclose([found.mean, found.sd], model.predict(table, True))
    with pytest.raises(InputError, match="takes an array"):
        model.posterior_(table)


def test_under_the_log_transform_it_describes_log_y(x64):
    found = fit(np.exp(Y), target_transform="log").posterior_(AT)
    truth = oracle(OWN, Context(X, Y - 50), AT)
    chex.assert_trees_all_close(found, truth.replace(mean=50 + truth.mean))


@slow
def test_under_another_likelihood_it_describes_f(x64):
    options = {"likelihood": "poisson", "noise": None, "amplitude": 1, "prior_mean": 1}
    counts = np.round(np.exp(1 + CONTEXT.y))
    found, latent = (
        fit(counts, **options).posterior_(AT),
        fit(counts, latent=True, **options),
    )
    np.testing.assert_allclose([found.mean, found.sd], latent.predict(AT, True))


def test_float32_is_refused_where_it_would_be_wrong():
    smooth = 50 + 10 * np.sin(CONTEXT.x[:, 0])
    model = fit(smooth, noise=0.005)
    assert model.construction_ == "newton_schulz"
    with pytest.raises(InputError, match="in float32.*enable_x64"):
        model.posterior_  # noqa: B018
    with jax.enable_x64(True):
        posterior = model.posterior_
        np.testing.assert_allclose(posterior(AT).mean, model.predict(AT))
    with pytest.raises(InputError, match="is in float64"):
        posterior(jnp.asarray(AT))


@pytest.mark.parametrize("bars", [None, np.linspace(1, 9, 30)])
def test_the_weights_and_the_context_give_its_answers_in_standard_units(bars, x64):
    model = PPDRegressor(**GIVEN, latent=True).fit(X, Y, noise_sd=bars)
    rows = model.context_
    queries = rows.x[:4] * (np.arange(rows.x.shape[1]) < 2)[None]
    found = ppd_icl.condition(model.weights_, rows)(queries)
    np.testing.assert_allclose(50 + 12 * found.mean, model.predict(X[:4]))
    assert model.weights_.depth == model.predict_distribution(AT).depth[0]


@pytest.mark.parametrize(
    ("options", "name", "cause"),
    [
        ({"construction": "momentum"}, "posterior_", "give a depth"),
        ({"construction": "conjugate_gradient"}, "weights_", "give a depth"),
        ({"exact": True}, "weights_", "closed form"),
    ],
)
def test_what_cannot_exist_is_refused_by_name(options, name, cause):
    model = fit(**options)
    assert not hasattr(model, name) and not hasattr(PPDRegressor(), name)
    with pytest.raises(InputError, match=cause):
        getattr(model, name)


def test_showing_a_model_in_a_notebook_builds_nothing():
    model = fit()
    assert "PPDRegressor" in model._repr_html_() and "noise_" in dir(model)
    assert not model.model_._posteriors


def test_it_follows_appended_rows_and_a_pickle(x64):
    model = PPDRegressor(**GIVEN).fit(X[:20], Y[:20])
    before = model.posterior_
    model = pickle.loads(pickle.dumps(model.partial_fit(X[20:], Y[20:])))
    for posterior, n in ((before, 20), (model.posterior_, 30)):
        truth = oracle(OWN, Context(X[:n], Y[:n] - 50), AT)
        np.testing.assert_allclose(posterior(AT).mean, 50 + truth.mean)
