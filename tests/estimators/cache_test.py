"""The automatic choice, joint predictions, and appended rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import oracle, problem, sklearn_gp

import ppd_icl
from ppd_icl import Context, InputError, PPDRegressor, kernels
from ppd_icl.solvers import exact
from ppd_icl.support import limits
from ppd_icl.transformer import posterior

GP, CONTEXT, QUERIES = problem(n=300, q=6)
GIVEN = {"lengthscale": GP.lengthscale, "amplitude": 1.2, "noise": 0.5, "prior_mean": 0}
BASE = {"lengthscale": 1.0, "amplitude": 1.0, "noise": 0.2, "prior_mean": 0.0}
JOINT = [{}, {"exact": True}, {"construction": "conjugate_gradient", "tolerance": 1e-8}]


def fit(n=40, y=CONTEXT.y, **options):
    return PPDRegressor(**GIVEN | options).fit(CONTEXT.x[:n], y[:n])


@pytest.mark.parametrize(
    ("n", "options", "chosen"),
    [
        (40, {}, ("newton_schulz", "float64")),
        (300, {}, ("newton_schulz", "float32")),
        (300, {"noise": 0.02}, ("newton_schulz", "float64")),
        (300, {"kernel": "linear", "noise": 2.0}, ("conjugate_gradient", "float32")),
        (40, {"depth": 30}, ("conjugate_gradient", "float64")),
        (40, {"construction": "jacobi"}, ("newton_schulz", "float64")),
        (40, {"exact": True}, ("exact", "float64")),
    ],
)
def test_auto_says_what_it_chose_and_certifies_it(n, options, chosen):
    fitted = fit(n, **options)
    assert (fitted.construction_, fitted.precision_) == chosen
    assert fitted.predict_distribution(QUERIES).certified.all()


def test_auto_falls_back_on_conjugate_gradients_where_the_cache_loses_its_digits():
    x = np.linspace(0, 5, 20)[:, None]
    fitted = PPDRegressor(**BASE | {"noise": 1e-5, "tolerance": 1e-3}).fit(
        x, np.sin(x[:, 0])
    )
    assert fitted.construction_ == "conjugate_gradient"
    assert fitted.predict_distribution([[2.5]]).certified[0]


def test_auto_takes_what_fits_in_memory(monkeypatch):
    monkeypatch.setattr(limits, "memory_bytes", lambda: 600_000)
    assert fit(300, kernel="linear", noise=2.0).construction_ == "newton_schulz"


def test_a_depth_with_no_construction_is_conjugate_gradients_at_that_depth(x64):
    with pytest.warns(ppd_icl.PPDWarning, match="not certified"):
        found = fit(depth=5).predict(QUERIES)
    rows = Context(CONTEXT.x[:40], CONTEXT.y[:40])
    expected = ppd_icl.forward(ppd_icl.conjugate_gradient(GP, 5), rows, QUERIES)
    np.testing.assert_allclose(found, expected.readout["mean"])
    with pytest.raises(InputError, match="richardson or momentum"):
        fit(step=1.0)


def test_the_default_is_the_forward_pass_and_counts_every_span(x64):
    fitted = fit(300, precision="float64")
    found = fitted.predict_distribution(QUERIES)
    steps, remainder = divmod(found.depth[0] - 1, 3)
    weights = ppd_icl.newton_schulz(GP, steps + 1, rows=128, span=128)
    assert remainder == 0 and found.layers[0] == weights.counts_after(spans=3)[1]
    expected = ppd_icl.moments(ppd_icl.forward(weights, CONTEXT, QUERIES))
    np.testing.assert_allclose([found.mean, found.sd], [expected.mean, expected.sd])


@pytest.mark.parametrize("options", JOINT)
def test_the_covariance_matches_scikit_learn(options):
    mean, covariance = fit(**options).predict(QUERIES, return_cov=True)
    rows = Context(CONTEXT.x[:40], CONTEXT.y[:40])
    expected = sklearn_gp(GP, rows).predict(QUERIES / GP.lengthscale, return_cov=True)
    np.testing.assert_allclose(mean, expected[0], atol=1e-7)
    np.testing.assert_allclose(covariance, expected[1], atol=1e-7)


@pytest.mark.parametrize("options", JOINT)
def test_close_queries_are_drawn_together(options):
    fitted = PPDRegressor(**BASE, latent=True, **options).fit(
        [[0], [1], [2]], [1, 2, 0]
    )
    mean, covariance = fitted.predict([[3], [3.2]], return_cov=True)
    np.testing.assert_allclose(
        covariance, [[0.560529, 0.619270], [0.619270, 0.702926]], atol=1e-6
    )
    draws = fitted.sample_y([[3], [3.2], [3.2]], 4000, random_state=1)
    law = stats.norm(mean[0] - mean[1], 0.157842)
    assert stats.kstest(draws[0] - draws[1], law.cdf).pvalue > 0.01
    np.testing.assert_allclose(draws[1], draws[2], atol=1e-6)
    np.testing.assert_array_equal(draws, fitted.sample_y([[3], [3.2], [3.2]], 4000, 1))


@pytest.mark.slow
def test_a_shallow_covariance_is_still_positive_semidefinite_and_too_wide():
    with pytest.warns(ppd_icl.PPDWarning, match="not certified"):
        shallow = [
            fit(construction=name, depth=4, latent=True).predict(
                QUERIES, return_cov=True
            )[1]
            for name in ("newton_schulz", "momentum")
        ]
    truth = fit(exact=True, latent=True).predict(QUERIES, return_cov=True)[1]
    assert np.linalg.eigvalsh(np.array(shallow) - truth).min() > -1e-12


def test_the_log_transform_gives_lognormal_draws_and_their_covariance():
    fitted = fit(y=np.exp(CONTEXT.y), target_transform="log", latent=True)
    draws = fitted.sample_y(QUERIES, 10_000)
    mean, covariance = fitted.predict(QUERIES, return_cov=True)
    np.testing.assert_allclose(
        np.log(draws), fit(latent=True).sample_y(QUERIES, 10_000), atol=1e-8
    )
    np.testing.assert_allclose(
        np.diag(covariance), fitted.predict(QUERIES, True)[1] ** 2
    )
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.1 * covariance.max())
    np.testing.assert_allclose(draws.mean(1), mean, rtol=0.03)


@pytest.mark.parametrize(
    ("options", "queries", "cause"),
    [
        ({}, np.zeros((5001, 2)), "at most 5,000 queries"),
        ({"bins": 256}, QUERIES, "with bins"),
        ({"construction": "mixture", "exact": True}, QUERIES, "with the mixture"),
        ({"construction": "richardson"}, QUERIES, "with this construction"),
    ],
)
def test_joint_queries_are_refused_by_name(options, queries, cause):
    fitted = fit(**options)
    for ask in (
        lambda: fitted.predict(queries, return_cov=True),
        lambda: fitted.sample_y(queries),
    ):
        with pytest.raises(InputError, match=cause):
            ask()
    with pytest.raises(InputError, match="exclude each other"):
        fitted.predict(QUERIES, True, True)


@pytest.mark.parametrize(
    "options",
    [*JOINT, {"kernel": "linear"}, {"construction": "newton_schulz", "depth": 14}],
)
def test_appended_rows_give_the_answer_of_all_rows(options):
    fitted, gp = (
        fit(120, **options),
        GP.replace(kernel=kernels.get(options.get("kernel", "rbf"))),
    )
    for start, stop in ((120, 121), (121, 128), (128, 129), (129, 190)):
        fitted.partial_fit(CONTEXT.x[start:stop], CONTEXT.y[start:stop])
        found = fitted.predict_distribution(QUERIES)
        truth = oracle(gp, Context(CONTEXT.x[:stop], CONTEXT.y[:stop]), QUERIES)
        np.testing.assert_allclose(
            [found.mean, found.sd**2], [truth.mean, truth.variance], atol=1e-7
        )
        assert found.certified.all()


@pytest.mark.slow
def test_a_mixture_is_weighed_again_on_the_appended_rows():
    grid = {
        "construction": "mixture",
        "mixture_lengthscales": [0.5, 2],
        "mixture_noises": [1],
    }
    grown = fit(10, **grid).partial_fit(CONTEXT.x[10:20], CONTEXT.y[10:20])
    whole = fit(20, exact=True, **grid)
    np.testing.assert_allclose(grown.mixture_.weight, whole.mixture_.weight, atol=1e-3)
    np.testing.assert_allclose(
        grown.predict(QUERIES), whole.predict(QUERIES), atol=5e-3
    )


@pytest.mark.slow
def test_appending_reads_no_finished_row_again_and_compiles_few_shapes(monkeypatch):
    fitted, closed_form, calls, read = (
        fit(200),
        fit(200, exact=True),
        [],
        posterior.extend,
    )

    def watched(weights, context, cache, first_row):
        calls.append((len(context.y), first_row))
        return read(weights, context, cache, first_row)

    monkeypatch.setattr(posterior, "extend", watched)
    monkeypatch.setattr(exact, "condition", None)
    for n in range(200, 300, 5):
        for model in (fitted, closed_form):
            model.partial_fit(CONTEXT.x[n : n + 5], CONTEXT.y[n : n + 5])
    sizes, firsts = zip(*calls, strict=True)
    assert set(sizes) == {256, 384} and firsts == tuple(range(200, 300, 5))
    np.testing.assert_allclose(fitted.predict(QUERIES), closed_form.predict(QUERIES))


def test_appending_keeps_what_was_fitted_through_save_and_pickle(tmp_path):
    X = pd.DataFrame(CONTEXT.x[:60], columns=["a", "b"])
    y = np.sin(2 * X.a) + X.b + 0.2 * CONTEXT.y[:60] + 3 * (X.index >= 40)
    fitted = PPDRegressor(kernel="matern52").partial_fit(X[:40], y[:40])
    before = fitted.lengthscale_.tolist(), fitted.noise_, fitted.prior_mean_
    fitted.partial_fit(X[40:][["b", "a"]], y[40:]).save(tmp_path / "m.json")
    gp = ppd_icl.GP(
        fitted.lengthscale_, fitted.amplitude_, fitted.noise_, kernels.matern52
    )
    truth = (
        oracle(gp, Context(X.to_numpy(), y - y[:40].mean()), QUERIES).mean
        + y[:40].mean()
    )
    for model in (
        fitted,
        PPDRegressor.load(tmp_path / "m.json"),
        pickle.loads(pickle.dumps(fitted)),
    ):
        assert (model.lengthscale_.tolist(), model.noise_, model.prior_mean_) == before
        np.testing.assert_allclose(
            model.predict(pd.DataFrame(QUERIES, columns=["a", "b"])), truth
        )


def test_refused_rows_change_nothing():
    fitted = fit(y=np.exp(CONTEXT.y), target_transform="log")
    before = fitted.predict(QUERIES)
    with pytest.raises(InputError, match="positive target"):
        fitted.partial_fit(QUERIES, -np.ones(6))
    with pytest.raises(InputError, match="more than 2,000,000 rows"):
        fitted.partial_fit(np.zeros((1_999_961, 2)), np.ones(1_999_961))
    assert len(fitted.y_train_) == 40
    np.testing.assert_array_equal(fitted.predict(QUERIES), before)


def test_a_users_cached_construction_works_declared_or_not():
    def slower(gp, depth, rows=1024, span=None):
        return ppd_icl.newton_schulz(
            gp, depth, gains=1.5 - 0.5 * (np.arange(depth - 2) > 9), span=span
        )

    def other_kernel(gp, depth, **more):
        return slower(gp.replace(lengthscale=2 * gp.lengthscale), depth, **more)

    truth, whitens = (
        fit(exact=True).predict(QUERIES),
        ppd_icl.declare(whitens=lambda _: 20),
    )
    np.testing.assert_allclose(
        fit(construction=slower).predict(QUERIES), truth, atol=5e-3
    )
    np.testing.assert_allclose(
        fit(construction=whitens(slower)).predict(QUERIES, return_cov=True)[0], truth
    )
    with pytest.raises(InputError, match="declared to whiten"):
        fit(construction=whitens(other_kernel))
