"""The fit in the forward pass, against scikit-learn's likelihood and SciPy's L-BFGS."""

import chex
import jax
import numpy as np
import pytest
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from support import oracle, padded, problem, slow

import ppd_icl
from ppd_icl import GP, Context, InputError, configure, empirical_bayes, kernels
from ppd_icl.constructions.empirical_bayes import STANDARD
from ppd_icl.models.model import predict
from ppd_icl.transformer import literal

pytestmark = pytest.mark.usefixtures("x64")

NU = {kernels.rbf: np.inf, kernels.matern32: 1.5, kernels.matern52: 2.5}


def table(n=40, d=3, noise=0.2, seed=0):
    """Standardised rows, on which only the first feature counts; and four queries."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n + 4, d))
    y = np.sin(2 * x[:n, 0]) + noise * rng.standard_normal(n)
    return Context(x[:n], (y - y.mean()) / y.std()), x[n:]


def fit_of(centre, rows):
    """The objective as a function of θ, and the GP at θ."""
    d, nu = rows.x.shape[1], NU[centre.kernel]

    def gp_at(theta):
        amplitude, noise = np.exp(theta[d:]) * (centre.amplitude, centre.noise)
        lengthscale = centre.lengthscale * np.exp(theta[:d])
        return GP(
            lengthscale, amplitude, np.hypot(noise, amplitude / 100), centre.kernel
        )

    def objective(theta):
        gp = gp_at(theta)
        kernel = gp.amplitude**2 * sk.Matern(gp.lengthscale, nu=nu)
        model = GaussianProcessRegressor(kernel, alpha=gp.noise**2, optimizer=None)
        evidence = model.fit(rows.x, rows.y).log_marginal_likelihood_value_
        return theta @ theta / 2 - evidence

    return objective, gp_at


def converged(centre, rows):
    objective, gp_at = fit_of(centre, rows)
    start = np.zeros(rows.x.shape[1] + 2)
    found = optimize.minimize(objective, start, method="L-BFGS-B", jac="3-point")
    return gp_at(found.x)


def assert_answers_as(gp, weights, rows, queries, sds=0.01):
    found, expected = (
        ppd_icl.condition(weights, rows)(queries),
        oracle(gp, rows, queries),
    )
    assert np.all(abs(found.mean - expected.mean) < sds * expected.sd)
    np.testing.assert_allclose(found.sd, expected.sd, rtol=sds)


@pytest.mark.parametrize("kernel", [kernels.rbf, *slow(*list(NU)[1:])])
def test_the_layers_reach_the_optimum_of_an_independent_fit(kernel):
    centre, (rows, queries) = GP(2.5, 0.9, 0.4, kernel), table()
    weights, gp = empirical_bayes(centre, 24), converged(centre, rows)
    read, state, _ = ppd_icl.condition(weights, rows).output(queries)
    found = state.query["lengthscale"][0], read["amplitude"][0], read["noise"][0]
    chex.assert_trees_all_close(
        found, (gp.lengthscale, gp.amplitude, gp.noise), rtol=0.01
    )
    assert not read["unsettled"].any()
    assert_answers_as(gp, weights, rows, queries)


def test_labels_without_noise_end_at_the_optimum_on_the_floor():
    """A step that was only clipped at the floor would leave α far too large, and
    one with no damping after an overshoot would never settle."""
    centre, (rows, queries) = GP(2.5, 0.9, 0.4), table(noise=0)
    gp = converged(centre, rows)
    assert gp.noise < 0.012 * gp.amplitude
    assert_answers_as(gp, empirical_bayes(centre, 24), rows, queries)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(3, 1), (12, 20), (70, 2)])
def test_one_set_of_weights_takes_any_rows_and_features(n, d):
    weights, (rows, queries) = empirical_bayes(STANDARD, 24, growth=0.5), table(n, d)
    centre = STANDARD.replace(lengthscale=STANDARD.lengthscale * d**0.5)
    assert_answers_as(converged(centre, rows), weights, rows, queries)


@pytest.mark.slow
def test_no_rounds_give_the_centres_posterior_and_say_that_they_did_not_converge():
    gp, rows, queries = problem()
    weights = empirical_bayes(gp, 0)
    floored = gp.replace(noise=np.hypot(gp.noise, gp.amplitude / 100))
    assert_answers_as(floored, weights, rows, queries, 1e-7)
    assert ppd_icl.forward(weights, rows, queries).readout["unsettled"].all()


@pytest.mark.slow
def test_beyond_1024_rows_the_floor_rises_and_the_solve_stays_exact():
    rows, queries = table(1300, 1, noise=0)
    gp = GP(30.0, 1.0, 0.01 * (1300 / 1024) ** 0.5)
    weights = empirical_bayes(gp.replace(noise=1e-9), 0)
    assert_answers_as(gp, weights, rows, queries, 1e-3)


def test_literal_equals_cached_in_every_layer_on_perturbed_weights():
    gp, rows, queries = problem(kernels.matern32, n=4, q=2)
    rng = np.random.default_rng(0)
    # They only fall, since larger gains diverge.
    weights = jax.tree.map(
        lambda w: w * (1 - 0.01 * rng.random(np.shape(w))), empirical_bayes(gp, 2)
    )
    expected = literal.trace(weights, rows, queries)
    chex.assert_tree_all_finite(expected)
    chex.assert_shape(expected["lengthscale"], (weights.num_layers + 1, 2, 5, 2))
    chex.assert_trees_all_close(
        ppd_icl.trace(weights, rows, queries), expected, rtol=1e-6, atol=1e-8
    )


@pytest.mark.slow
def test_the_trace_shows_the_true_gradient_and_an_irrelevant_feature_fading():
    centre, (rows, queries) = GP(2.5, 0.9, 0.4), table()
    names = "lengthscale", "noise", "gradient"
    history = ppd_icl.trace(empirical_bayes(centre, 8), rows, queries[:1], names)
    assert set(history) == set(names)
    lengthscale, noise, gradient = (history[k][2::32, 0, 0] for k in names)
    expected = optimize.approx_fprime(np.zeros(5), fit_of(centre, rows)[0], 1e-6)
    np.testing.assert_allclose(gradient[1], expected, rtol=1e-3, atol=5e-3)
    np.testing.assert_allclose(lengthscale[0], 2.5)
    assert lengthscale[-1, 0] < 1.5 and lengthscale[-1, 1:].min() > 2 * 2.5
    assert len(set(np.asarray(noise))) == 9
    with pytest.raises(InputError, match="channel"):
        ppd_icl.trace(empirical_bayes(centre, 8), rows, queries, ("lengthscales",))


@pytest.mark.slow
def test_it_stops_once_it_has_converged_whatever_the_padding():
    rows, queries = table()
    found = ppd_icl.forward(
        empirical_bayes(STANDARD, 64, stops=True), padded(rows), queries
    )
    rounds = int(found.steps[0])
    assert 4 < rounds < 20 and not found.readout["unsettled"].any()
    same, fewer = (
        ppd_icl.forward(empirical_bayes(STANDARD, r), rows, queries).readout
        for r in (rounds, rounds - 1)
    )
    chex.assert_trees_all_close(found.readout, same)
    assert fewer["unsettled"].all()


@pytest.mark.slow
def test_each_target_gets_its_own_fit_and_constant_labels_stay_finite():
    rows, queries = table()
    weights, y = empirical_bayes(STANDARD, 40), np.c_[rows.y, 0 * rows.y]
    with jax.enable_x64(False):
        both = ppd_icl.condition(weights, Context(rows.x, y))(queries)
        first = ppd_icl.condition(weights, rows)(queries)
    np.testing.assert_allclose(both.mean[:, 0], first.mean, atol=1e-3)
    assert not both.mean[:, 1].any() and np.all(both.variance[:, 1] < 1e-8)


def test_the_program_has_no_factorisation_and_asks_for_full_precision():
    text = ppd_icl.forward.lower(empirical_bayes(STANDARD, 2), *table()).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert not any(w in text for w in ("cholesky", "lapack", "eigh", "triangular"))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: empirical_bayes(GP(1.0, kernel=kernels.matern12), 2), "use rbf"),
        (lambda: empirical_bayes(STANDARD, -1), "rounds is -1"),
        (
            lambda: ppd_icl.stock.compile(empirical_bayes(STANDARD, 2), STANDARD, 8),
            "empirical_bayes",
        ),
        (
            lambda: configure(construction=empirical_bayes, attention="full"),
            "own K and Q",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


@pytest.mark.slow
def test_training_moves_its_prior_and_its_steps_and_the_file_keeps_them(tmp_path):
    settings = {"prior": "ard", "d": 3, "depth": 2, "n_min": 24, "n_max": 24}
    with jax.enable_x64(False):
        config = configure(construction="empirical_bayes", steps=60, **settings)
        model = ppd_icl.train(config).model
        before, after = (
            ppd_icl.evaluate(m, 24).set_index("metric").value.log_score
            for m in (ppd_icl.untrained(config), model)
        )
        assert after < before - 0.1
        moved = model.params["arguments"]
        assert all(moved[k][-1] for k in ("shift", "spread", "step_sizes", "momenta"))
        ppd_icl.save_model(model, tmp_path / "m.json")
        answers = (
            predict(m, *jax.tree.map(np.float32, table(24))).continuous
            for m in (model, ppd_icl.load_model(tmp_path / "m.json"))
        )
        chex.assert_trees_all_close(*answers)


@pytest.mark.slow
def test_a_probe_finds_each_tasks_hyperparameters_once_the_query_has_read_them():
    settings = {"prior": "ard", "d": 2, "depth": 6, "parameterization": "fixed"}
    model = ppd_icl.untrained(configure(construction="empirical_bayes", **settings))
    table = ppd_icl.probe(model, 64, contexts=256, queries=1, targets={})
    r2 = table.pivot(index="layer", columns="target", values="r2")
    drawn = r2[["1/lengthscale 0", "1/lengthscale 1", "log noise"]]
    assert drawn.iloc[0].max() < 0.05 and drawn.iloc[-1].min() > 0.5
