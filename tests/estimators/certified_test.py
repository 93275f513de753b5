"""`certified` is true of the numbers returned. The oracle works in long doubles."""

import numpy as np
import pytest
from support import oracle, problem

from ppd_icl import PPDRegressor, kernels
from ppd_icl.experiments.benchmark import certificate, long_double
from ppd_icl.experiments.benchmark.long_double import Hyperparameters

pytestmark = [
    pytest.mark.filterwarnings("ignore::ppd_icl.errors.PPDWarning"),
    pytest.mark.skipif(not long_double.IS_PRECISE, reason="no long double here"),
]

BASE = Hyperparameters("rbf", 1.0, 1.0, 0.2)
METHODS = [{}, {"construction": "conjugate_gradient"}, {"exact": True}]


def even(low, high, n):
    return np.linspace(low, high, n)[:, None]


def judged(setting, x, y, queries, settings=None, **options):
    """The answers, and their true errors, which no bound may be below."""
    model = PPDRegressor(**setting._asdict(), prior_mean=0.0, **options).fit(x, y)
    found, log = model.predict_distribution(queries), "target_transform" in options
    mean, variance = long_double.moments(
        settings or [setting], x, y, queries, model.latent, log
    )
    error = np.maximum(
        abs(found.mean - mean) / variance**0.5, abs(found.sd**2 / variance - 1)
    )
    assert np.all(
        error[found.answered] <= found.error[found.answered] * (1 + 1e-9) + 1e-14
    )
    assert np.all(error[found.certified] <= model.tolerance)
    return found, error


def test_the_oracle_agrees_with_scikit_learn():
    for kernel in ("linear", "rbf", "matern32", "matern52"):
        gp, context, queries = problem(kernels.get(kernel), d=1)
        found = long_double.moments(
            [Hyperparameters(kernel, 0.8, 1.2, 0.5)], context.x, context.y, queries
        )
        truth = oracle(gp, context, queries)
        np.testing.assert_allclose(np.array(found, float), [truth.mean, truth.variance])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("options", "is_right"),
    [
        ({"latent": True, "bins": 64}, False),
        ({"bins": 256, "bin_range": (-1.5, 1.5)}, None),
        ({"latent": True, "bins": 4096}, True),
    ],
)
def test_bins_are_part_of_the_error(method, options, is_right):
    x = even(0, 5, 200)
    found, error = judged(BASE, x, np.sin(x[:, 0]), even(0, 5, 41), **options, **method)
    assert found.certified[error < 0.004].all()
    assert set(found.certified) == ({True, False} if is_right is None else {is_right})


@pytest.mark.parametrize("method", METHODS)
def test_a_tiny_latent_variance_keeps_its_digits_in_float32(method):
    x, options = even(-1, 1, 50), {"latent": True, "precision": "float32"}
    found, _ = judged(
        BASE._replace(kernel="linear"), x, 2 * x[:, 0], [[1e-4]], **options, **method
    )
    assert found.certified[0]
    assert found.sd[0] ** 2 == pytest.approx(
        1e-8 * 0.04 / (np.sum(x**2) + 0.04), rel=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_conditioning_and_the_size_of_the_labels_multiply(method):
    setting, rough = BASE._replace(noise=1e-4), np.cos(np.arange(60.0) ** 2)
    found, error = judged(
        setting, even(0, 5, 60), 100 * rough, even(-1, 6, 41), **method
    )
    assert error.max() > 0.01 and not found.certified.all()
    found, _ = judged(setting, even(0, 5, 60), 1e-4 * rough, even(-1, 6, 41), **method)
    assert found.certified.all()


@pytest.mark.slow
def test_the_error_of_a_mixtures_weights_is_covered():
    x, queries = even(0, 20, 100), even(19, 23, 9)
    y = np.sin(x[:, 0]) + 0.2 * np.random.default_rng(0).standard_normal(100)
    grid = {
        "construction": "mixture",
        "mixture_lengthscales": [1.3, 2.2],
        "mixture_noises": [0.2],
    }
    settings = [BASE._replace(lengthscale=ell) for ell in grid["mixture_lengthscales"]]
    found, error = judged(BASE, x, y, queries, settings, **grid)
    assert error.max() > 0.01 and not found.certified.all()
    assert judged(BASE, x, y, queries, settings, exact=True, **grid)[0].certified.all()


@pytest.mark.parametrize("method", METHODS)
def test_under_the_log_transform_it_speaks_of_y_and_not_of_its_logarithm(method):
    x, setting = even(0, 9, 60), Hyperparameters("matern32", 0.5, 2.0, 0.7)
    y = np.exp(2 * np.sin(3 * x[:, 0]))
    found, _ = judged(setting, x, y, even(-2, 11, 41), target_transform="log", **method)
    assert found.certified.all()


def test_the_cache_certifies_nearly_noise_free_data_by_a_second_look():
    rng = np.random.default_rng(0)
    x, setting = rng.random((200, 2)), Hyperparameters("rbf", 0.2, 1.0, 3e-4)
    found, _ = judged(
        setting,
        x,
        np.sin(6 * x[:, 0]),
        rng.random((32, 2)),
        construction="newton_schulz",
    )
    assert found.certified.all()


@pytest.mark.slow
def test_a_part_of_the_search_finds_no_false_certificate():
    answers = certificate.search([0, 1, 5, 11], problems=8)
    certified = answers[answers.certified]
    assert (certified.error <= certified.tolerance).all()
    # It tries what is hard, and does not decline everything.
    assert 0.25 < len(certified) / len(answers) < 0.9
