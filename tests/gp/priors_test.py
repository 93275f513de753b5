import chex
import jax
import numpy as np
import pytest
from scipy import stats
from support import oracle

from ppd_icl import GP, Context, InputError, TaskDistribution, kernels
from ppd_icl.evaluation import scores
from ppd_icl.gp import priors


def sample(tasks, *sizes):
    return jax.device_get(
        jax.jit(lambda key: tasks.sample(key, *sizes))(jax.random.key(1))
    )


@pytest.mark.parametrize("prior", ["blr", "matern32"])
def test_truth_is_the_posterior_of_the_drawn_context(prior, x64):
    tasks = TaskDistribution(prior, 3)
    task, gp = sample(tasks, 16, 4, 11), tasks.typical_gp()
    real = Context(task.context.x[:11], task.context.y[:11])
    expected = oracle(gp.replace(amplitude=1.0), real, task.queries)
    chex.assert_trees_all_close(task.truth, expected, rtol=1e-5)


def test_padding_changes_no_draw():
    short, long = (sample(TaskDistribution(d=3), size, 4, 11) for size in (11, 16))
    chex.assert_trees_all_close(
        (short.context.y, short.targets), (long.context.y[:11], long.targets), atol=1e-5
    )


def test_labels_have_the_priors_law_and_bins_hold_998_in_1000():
    tasks = TaskDistribution(d=2)
    batch = scores.draw(tasks, 8, contexts=2000, queries=1)
    for y in (batch.context.y[:, 7], batch.targets[:, 0]):
        assert stats.kstest(y, stats.norm(0, 1.04**0.5).cdf).pvalue > 0.01
    assert tasks.label_limit() == pytest.approx(stats.norm.ppf(0.999) * 1.04**0.5)


def test_input_laws():
    z = np.random.default_rng(0).standard_normal((2000, 4))
    normal, uniform, unit = (
        TaskDistribution(d=4, inputs=k).to_inputs(z) for k in priors.INPUTS
    )
    assert stats.kstest(np.ravel(normal), stats.norm(0, 0.5).cdf).pvalue > 0.01
    assert stats.kstest(np.ravel(uniform), stats.uniform(-0.5, 1).cdf).pvalue > 0.01
    np.testing.assert_allclose(np.linalg.norm(unit, axis=1), 1, rtol=1e-6)


def test_mixture_draws_all_nine_settings_and_blr_has_its_thirds():
    gps = jax.vmap(TaskDistribution("mixture", 1).draw_gp)(
        jax.random.split(jax.random.key(0), 200)
    )
    assert (
        len(set(zip(gps.lengthscale[:, 0].tolist(), gps.noise.tolist(), strict=True)))
        == 9
    )
    np.testing.assert_allclose(
        priors.blr(None, 5).scales ** 2, [2, 1, 1, 0.4, 0.4], rtol=1e-6
    )


def cauchy(x, y):
    return 1 / (1 + kernels.squared_distance(x, y))


def test_ard_draws_each_tasks_hyperparameters_and_a_third_of_features_are_irrelevant():
    tasks = TaskDistribution("ard", d=6)
    keys = jax.random.split(jax.random.key(0), 2000)
    gps = jax.vmap(lambda key: tasks.sample(key, 2, 1).gp)(keys)
    is_idle = gps.lengthscale == 1000
    np.testing.assert_allclose(is_idle.mean(0), 1 / 3, atol=0.03)
    drawn = gps.lengthscale[~is_idle], gps.amplitude, gps.noise
    for values, ends in zip(drawn, [(0.3, 2), (0.5, 2), (0.05, 0.5)], strict=True):
        expected = np.geomspace(*ends, 3)
        np.testing.assert_allclose(
            np.quantile(values, [0, 0.5, 1]), expected, rtol=0.07
        )


def test_a_users_prior_and_kernel_are_one_function_each():
    tasks = TaskDistribution(lambda key, d: GP(2.0, noise=0.5, kernel=cauchy), 1)
    task = sample(tasks, 1, 1)
    k = 1 / (1 + ((task.context.x - task.queries) / 2) ** 2)[0]
    chex.assert_trees_all_close(task.truth.mean, k * task.context.y / 1.25, rtol=1e-5)


def test_one_seed_gives_each_purpose_its_own_stream():
    purposes = (priors.TRAINING, priors.VALIDATION, priors.EVALUATION)
    keys = {
        tuple(jax.random.key_data(priors.stream(s, p)).tolist())
        for s in range(3)
        for p in purposes
    }
    assert len(keys) == 9


@pytest.mark.parametrize(
    "bad", [{"prior": "x"}, {"d": 0}, {"noise": -1.0}, {"kernel": "no_such:f"}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(InputError):
        TaskDistribution(**bad)


def test_a_call_in_float64_does_not_change_a_later_one_in_float32():
    tasks = TaskDistribution("rbf", 2, noise=0.123)  # No other test has surveyed it.
    with jax.enable_x64(True):
        chex.assert_type(tasks.typical_gp().noise, np.float64)
    chex.assert_type(tasks.typical_gp().noise, np.float32)
    assert tasks.typical_gp().noise == np.float32(0.123)
