"""Attention to the nearest rows, and the fit by the chain rule."""

import chex
import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from support import finish, oracle, problem, start

import ppd_icl
from ppd_icl import GP, Context, InputError, PPDRegressor, PPDWarning, kernels
from ppd_icl.experiments import neighbors as study
from ppd_icl.gp import neighbors
from ppd_icl.support import limits

PRIOR, CONTEXT, QUERIES = problem(n=40, q=6)
PRIOR = PRIOR.replace(lengthscale=np.array([0.3, 2.0]))
X, Y = CONTEXT.x, CONTEXT.y
GIVEN = {
    "lengthscale": PRIOR.lengthscale,
    "amplitude": 1.2,
    "noise": 0.5,
    "prior_mean": 0,
}
NEAR = np.argsort(cdist(QUERIES / PRIOR.lengthscale, X / PRIOR.lengthscale), 1)[:, :8]


def fit(y=Y, **options):
    return PPDRegressor(**GIVEN | {"neighbors": 8} | options).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [{}, {"exact": True}, {"construction": "newton_schulz"}, {"precision": "float32"}],
    ids=str,
)
def test_each_query_gets_the_gp_of_its_nearest_rows_in_scaled_features(options):
    found = fit(**options).predict_distribution(QUERIES)
    for i, near in enumerate(NEAR):
        truth = oracle(PRIOR, Context(X[near], Y[near]), QUERIES[[i]])
        np.testing.assert_allclose(
            [found.mean[i], found.sd[i]],
            [truth.mean[0], truth.variance[0] ** 0.5],
            atol=0.005,
        )
    assert found.converged.all() and not found.certified.any()
    assert np.isinf(found.error).all()


def test_it_is_the_same_weights_under_a_mask(x64):
    with pytest.warns(PPDWarning, match="did not converge"):
        found = fit(construction="momentum", depth=4).predict_distribution(QUERIES)
    masks = (NEAR[:, :, None] == np.arange(40)).any(1)

    def masked(mask, query):
        return ppd_icl.moments(
            ppd_icl.forward(
                ppd_icl.momentum(PRIOR, 4), Context(X, Y, mask), query[None]
            )
        )

    expected = jax.tree.map(np.ravel, jax.vmap(masked)(masks, QUERIES))
    chex.assert_trees_all_close(found.distribution, expected)


@pytest.mark.slow
def test_another_likelihood_works_on_a_neighbourhood():
    options, counts = {"likelihood": "poisson", "noise": None}, np.round(np.exp(Y))
    found = fit(counts, **options).predict_distribution(QUERIES)
    alone = PPDRegressor(**GIVEN | options).fit(X[NEAR[0]], counts[NEAR[0]])
    assert found.converged.all()
    assert found.mean[0] == pytest.approx(alone.predict(QUERIES[:1])[0], rel=1e-6)


def test_it_works_with_lonlat_the_log_transform_bins_and_a_file(tmp_path):
    # Across the date line, the nearest rows are on both sides.
    x = np.c_[[179.9, -179.9, 170.0, 0.0], np.zeros(4)]
    given = GIVEN | {
        "lengthscale": 100,
        "lonlat": True,
        "target_transform": "log",
        "bins": 512,
    }
    y, query = np.array([1.0, 3, 9, 9]), [[180, 0]]
    PPDRegressor(**given, neighbors=2).fit(x, y).save(tmp_path / "m.json")
    found = PPDRegressor.load(tmp_path / "m.json").predict(query)
    np.testing.assert_allclose(
        found, PPDRegressor(**given).fit(x[:2], y[:2]).predict(query), rtol=1e-3
    )


def test_it_is_chosen_above_the_dense_limit_and_says_so(monkeypatch):
    monkeypatch.setattr(limits, "DENSE_ROWS", 39)
    model = PPDRegressor(**GIVEN).fit(X[:39], Y[:39])
    assert model.neighbors_ is None
    with pytest.warns(PPDWarning, match="40 rows are too many .* 64 nearest"):
        model.partial_fit(X[39:], Y[39:])
    assert model.neighbors_ == 64
    truth = oracle(PRIOR, CONTEXT, QUERIES)
    np.testing.assert_allclose(model.predict(QUERIES), truth.mean, atol=0.005)
    with pytest.warns(PPDWarning, match="too many"):  # Its folds are under the limit.
        scores = ppd_icl.cross_validate(PPDRegressor(**GIVEN), X, Y, 2).scores
    assert scores.rmse.transformer == pytest.approx(scores.rmse.exact, rel=0.01)


def test_twice_the_neighbours_shows_whether_there_are_enough():
    few, more = (
        fit(neighbors=m, exact=True).predict(QUERIES, return_std=True) for m in (8, 16)
    )
    gaps = fit(exact=True).check_neighbors(QUERIES)
    assert gaps["mean"]["max"] == pytest.approx(np.max(abs(few[0] - more[0]) / more[1]))
    assert gaps.sd["median"] == pytest.approx(np.median(few[1] / more[1] - 1))


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (lambda: fit(neighbors=0), "from 1 to 1024"),
        (lambda: fit(neighbors=2.5), "whole number"),
        (lambda: fit(construction="mixture"), "mixture does not work with neighbors"),
        (lambda: fit(exact=True).sample_y(QUERIES), "do not work with neighbors"),
        (lambda: fit(neighbors=None).check_neighbors(QUERIES), "no neighbors to check"),
    ],
)
def test_what_does_not_go_with_neighbours_is_refused(method, cause):
    with pytest.raises(InputError, match=cause):
        method()


@pytest.mark.long
@pytest.mark.slow
def test_intervals_are_calibrated_under_the_full_prior():
    table = study.against_exact([4], [4, 16, 64], 256, 48).set_index(["metric", "m"])
    coverage = table.loc["coverage_90"]
    assert np.all(abs(coverage.value - 0.9) < 3 * coverage.stderr)
    assert table.loc["mean_gap"].value.is_monotonic_decreasing


def test_neighbours_are_the_nearest_earlier_rows_on_a_grid_with_duplicates():
    grid = np.indices((15, 15)).reshape(2, -1).T
    x = np.random.default_rng(0).permutation(np.vstack([grid, grid])).astype(float)
    found, distances = neighbors.earlier(x, np.arange(450), 20), cdist(x, x)
    for i, near in enumerate(found):
        near = near[near >= 0]
        assert len(set(near)) == len(near) and np.all(near < i)
        np.testing.assert_array_equal(
            distances[i, near], np.sort(distances[i, :i])[:20]
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"neighbors": 16}, {"exact": True}], ids=str)
def test_the_fit_sees_structure_that_a_sample_would_miss(options):
    rng = np.random.default_rng(0)
    x = np.arange(1200.0)[:, None]
    y = np.convolve(
        rng.standard_normal(1240),
        stats.norm.pdf(np.arange(-20, 21), 0, 2**0.5),
        "valid",
    )
    model = PPDRegressor(max_fit_rows=20, **options).fit(
        x, y + 0.05 * rng.standard_normal(1200)
    )
    np.testing.assert_allclose([*model.lengthscale_, model.noise_], [2, 0.05], rtol=0.1)


def test_a_ridge_on_a_grid_with_duplicates_is_ordinary_input():
    """Of a random walk, only α²/ℓ is known."""
    rng = np.random.default_rng(0)
    x, f = (
        np.repeat(np.arange(600.0), 2)[:, None],
        np.repeat(np.cumsum(rng.standard_normal(600)), 2),
    )
    model = PPDRegressor(kernel="matern12", neighbors=16, max_fit_rows=20)
    model.fit(x, f + 0.5 * rng.standard_normal(1200))
    assert 2 * model.amplitude_**2 / model.lengthscale_[0] == pytest.approx(1, rel=0.2)
    assert model.noise_ == pytest.approx(0.5, rel=0.1)


def test_a_fit_ends_at_the_optimum_of_all_rows_and_not_of_its_sample(monkeypatch):
    """On a line the exponential kernel is Markov, so the chain rule is nearly exact."""
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 4, 600))[:, None]
    y = np.linalg.cholesky(np.exp(-cdist(x, x))) @ rng.standard_normal(600)
    monkeypatch.setattr("ppd_icl.fit.maximize.TERMS", 40)
    options = {"kernel": "matern12", "noise": 0.001, "max_fit_rows": 20}
    model = PPDRegressor(**options, neighbors=16).fit(x, y)
    theirs = GaussianProcessRegressor(1.0 * Matern(nu=0.5), alpha=1e-6)
    best = theirs.fit(x, y - y.mean()).log_marginal_likelihood_value_
    theta = np.log([model.amplitude_**2, *model.lengthscale_])
    assert theirs.log_marginal_likelihood(theta) == pytest.approx(best, abs=0.1)


@pytest.mark.parametrize("d", [2, 5, 20])
def test_the_exponential_kernel_keeps_its_digits_at_close_rows(d):
    x = np.float32(30 + np.random.default_rng(0).standard_normal((6, d)) * 1e-3)
    gp = GP(np.full(d, 2.0, np.float32), kernel=kernels.matern12)
    total = jax.jit(jax.value_and_grad(lambda gp: gp.covariance(x, x).sum()))
    (value, slopes), r = total(gp), cdist(x, x) / 2
    assert value == pytest.approx(np.exp(-r).sum(), rel=1e-6)
    assert slopes.lengthscale.sum() == pytest.approx(
        np.sum(r * np.exp(-r)) / 2, rel=0.02
    )


ON_DEVICES = """
import sys, numpy as np, ppd_icl
queries = np.load(sys.argv[1])
np.save(sys.argv[1], ppd_icl.PPDRegressor.load(sys.argv[2]).predict(queries, True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"likelihood": "student_t"}])
def test_eight_devices_give_the_answers_of_one(options, tmp_path):
    queries, model = np.random.default_rng(0).normal(size=(301, 2)), fit(**options)
    np.save(tmp_path / "q.npy", queries)
    model.save(tmp_path / "m")
    finish(start("-c", ON_DEVICES, tmp_path / "q.npy", tmp_path / "m", devices=8))
    expected = model.predict(queries, return_std=True)
    np.testing.assert_allclose(np.load(tmp_path / "q.npy"), expected, atol=1e-4)
