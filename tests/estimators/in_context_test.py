"""`PPDRegressor` and the commands, when the layers find the hyperparameters."""

import chex
import numpy as np
import pandas as pd
import pytest
from support import oracle

import ppd_icl
from ppd_icl import GP, Context, InputError, PPDRegressor, PPDWarning
from ppd_icl.fit import newton

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.standard_normal((66, 2)) * [10, 0.1] + 5, columns=["t", "idle"])
Y = 100 + 30 * np.sin(X.t / 5) + 4 * RNG.standard_normal(66)
X, Y, QUERIES = X[:60], Y[:60], X[60:]


@pytest.fixture(autouse=True)
def no_optimiser(monkeypatch):
    monkeypatch.setattr(newton, "begin", None)


def fit(X=X, y=Y, **arguments):
    return PPDRegressor(**{"construction": "empirical_bayes"} | arguments).fit(X, y)


def assert_it_is_the_gp_that_it_reports(model, X=X, y=Y):
    gp = GP(model.lengthscale_, model.amplitude_, model.noise_)
    rows = Context(X.to_numpy(), y.to_numpy() - model.prior_mean_)
    expected = oracle(gp, rows, QUERIES.to_numpy())
    chex.assert_trees_all_close(
        model.predict(QUERIES, return_std=True),
        (expected.mean + model.prior_mean_, expected.sd),
        rtol=1e-6,
    )


def test_no_fit_runs_and_the_estimator_reports_what_the_layers_found():
    model = fit()
    assert_it_is_the_gp_that_it_reports(model)
    assert 3 < model.noise_ < 5 and model.construction_ == "empirical_bayes"
    in_sds = model.lengthscale_ / X.std().to_numpy()
    assert in_sds[1] > 8 * in_sds[0]
    found = model.predict_distribution(QUERIES)
    assert found.converged.all() and not found.certified.any()
    twin = model.exact_twin()
    for ours, exact in zip(
        model.predict(QUERIES, return_cov=True),
        twin.predict(QUERIES, return_cov=True),
        strict=True,
    ):
        np.testing.assert_allclose(ours, exact, atol=1e-4)


@pytest.mark.slow
def test_too_few_rounds_say_so():
    with pytest.warns(PPDWarning, match="did not converge"):
        found = fit(depth=2).predict_distribution(QUERIES)
    assert not found.converged.any() and set(found.layers) == {94}


@pytest.mark.slow
def test_every_table_gets_the_same_weights_and_they_can_be_traced(x64):
    other = fit(X[["t"]][:30], Y[:30] ** 2, depth=16)
    chex.assert_trees_all_equal(fit(depth=16).weights_, other.weights_)
    model = fit()
    rows = model.context_
    noise = ppd_icl.trace(model.weights_, rows, rows.x[:1], ("noise",))["noise"]
    np.testing.assert_allclose(noise[-1, 0, 0] * Y.std(ddof=0), model.noise_)
    found = model.posterior_(QUERIES.to_numpy())
    chex.assert_trees_all_close((found.mean, found.sd), model.predict(QUERIES, True))


@pytest.mark.slow
def test_appended_rows_move_the_hyperparameters_and_a_file_keeps_them(tmp_path):
    model = fit(X[:50], Y[:50])
    before = model.noise_
    assert model.partial_fit(X[50:], Y[50:]).noise_ != before
    assert_it_is_the_gp_that_it_reports(model)
    for saved in model, model.exact_twin():
        saved.save(tmp_path / "m.json")
        loaded = PPDRegressor.load(tmp_path / "m.json")
        chex.assert_trees_all_close(
            *((m.hyperparameters_, m.predict(QUERIES, True)) for m in (loaded, saved))
        )


@pytest.mark.slow
def test_a_constant_feature_changes_no_answer():
    with pytest.warns(PPDWarning, match="k is constant"):
        model = fit(X.assign(k=3.0), depth=16)
    chex.assert_trees_all_close(
        model.predict(QUERIES.assign(k=9.0), True),
        fit(depth=16).predict(QUERIES, True),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"kernel": "matern32", "bins": 512},
        {"latent": True, "prior_mean": 90},
        {"target_transform": "log", "precision": "float32"},
    ],
)
def test_other_options_give_the_answers_of_their_closed_form(arguments):
    model = fit(**arguments)
    (mean, sd), exact = (m.predict(QUERIES, True) for m in (model, model.exact_twin()))
    assert np.all(abs(np.array([mean, sd]) - exact) < 0.01 * sd)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_trained_rounds_take_a_table_of_another_width_with_no_fit(tmp_path):
    PPDRegressor(checkpoint="ard-d8-R16").fit(X, Y).save(tmp_path / "m.json")
    model = PPDRegressor.load(tmp_path / "m.json")
    assert_it_is_the_gp_that_it_reports(model)
    assert 3 < model.noise_ < 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"noise": 1.0}, "a given noise"),
        ({"lengthscale": 1.0}, "a given lengthscale"),
        ({"kernel": "matern12"}, "this kernel"),
        ({"kernel": "rbf+linear"}, "this kernel"),
        ({"neighbors": 8}, "neighbors"),
        ({"lonlat": True, "X": X.set_axis(["lon", "lat"], axis=1)}, "lonlat"),
        ({"anisotropy": "none"}, "anisotropy"),
        ({"anisotropy": "rotated"}, "anisotropy"),
        ({"prior_mean": "estimated"}, "prior_mean"),
        ({"likelihood": "student_t"}, "normal noise"),
        ({"exact": True}, "exact"),
        ({"X": X.assign(c=list("ab" * 30))}, "a category"),
        ({"y": np.c_[Y, Y]}, "several targets"),
        ({"X": np.arange(50_000.0)[:, None], "y": np.arange(50_000)}, "at most 2,000"),
    ],
)
def test_what_the_layers_cannot_honour_is_refused_by_name(arguments, cause):
    with pytest.raises(InputError, match=cause) as error:
        fit(**arguments)
    assert "empirical_bayes" in str(error.value)


def test_error_bars_are_refused_by_name():
    with pytest.raises(InputError, match="empirical_bayes reads no error bars"):
        PPDRegressor(construction="empirical_bayes").fit(X, Y, noise_sd=Y / 50)


@pytest.mark.slow
def test_the_commands_take_the_flag_and_compile_refuses_it(command, refused):
    X.assign(y=Y).to_csv("a.csv", index=False)
    QUERIES.to_csv("q.csv", index=False)
    given = "--data=a.csv --target=y --construction=empirical_bayes"
    status, _, err = command(
        f"predict {given} --queries=q.csv --output=o.csv --plot=o.png"
    )
    model, found = fit(), pd.read_csv("o.csv")
    assert status == 0 and f"noise={model.noise_:.6g}" in err and "converged in" in err
    np.testing.assert_allclose(found["mean"], model.predict(QUERIES), rtol=1e-5)
    assert found.converged.all()
    assert command(f"validate {given}")[0] == 0
    line = refused("compile --construction=empirical_bayes --output=llama")
    assert "stock block" in line and "empirical_bayes" in line
