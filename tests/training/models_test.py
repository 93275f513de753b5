import dataclasses

import chex
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats
from support import padded, problem, slow

import ppd_icl
from ppd_icl import InputError, configure, untrained
from ppd_icl.evaluation import scores
from ppd_icl.gp import exact
from ppd_icl.models.model import predict
from ppd_icl.training import losses, step

SMALL = {"d": 2, "depth": 4, "bins": 32, "n_min": 8, "n_max": 8}
VARIANTS = {
    "learnable": {},
    "theory, paper's loss": {
        "parameterization": "theory",
        "preset": "paper",
        "normalize": False,
        "prior": "blr",
    },
    "robust": {"preset": "robust"},
    "softmax, mlp": {
        "softmax": True,
        "inputs": "unit_norm",
        "head": "mlp",
        "loss": "exact_bins",
    },
    "momentum": {"construction": "momentum"},
    "momentum, pinsker": {"construction": "momentum", "loss": "pinsker"},
    "dense": {"parameterization": "dense", "depth": 3},
    "pfn": {"construction": "pfn", "width": 8, "depth": 2},
}


def shaken(model, size):
    vector, unravel = ravel_pytree(model.params)
    return model.replace(
        params=unravel(
            vector + size * np.random.default_rng(0).standard_normal(vector.shape)
        )
    )


@pytest.mark.parametrize(
    "variant", [*sorted({*VARIANTS} - {"dense", "pfn"}), *slow("dense", "pfn")]
)
def test_gradients_match_finite_differences(variant, x64):
    config = configure(**SMALL | VARIANTS[variant])
    model = shaken(untrained(config), 1e-3)
    batch = scores.draw(config.architecture.tasks, 8, contexts=2, queries=3)
    vector, unravel = ravel_pytree(model.params)
    remat = variant == "momentum"
    f = jax.jit(
        jax.value_and_grad(
            lambda v: step.batch_loss(
                model.replace(params=unravel(v)), batch, config.loss, remat
            )
        )
    )
    direction = np.random.default_rng(1).standard_normal(vector.shape)
    slope = (f(vector + 1e-7 * direction)[0] - f(vector - 1e-7 * direction)[0]) / 2e-7
    assert abs(slope) > 1e-4
    chex.assert_trees_all_close(f(vector)[1] @ direction, slope, rtol=1e-5)


def test_padding_and_other_queries_change_no_answer_of_the_pfn():
    model, (_, context, queries) = (
        untrained(configure(**SMALL | VARIANTS["pfn"])),
        problem(),
    )
    alone = predict(model, context, queries[:1]).binned.log_probabilities
    among = predict(model, padded(context), queries).binned.log_probabilities
    chex.assert_trees_all_close(alone, among[:1], atol=1e-5)


@pytest.mark.parametrize("kind", ["theory", "learnable", *slow("dense")])
def test_training_cannot_reach_momentums_first_layer_or_readout(kind):
    model = untrained(
        configure(**SMALL, construction="momentum", parameterization=kind)
    )
    before, after = model.weights, shaken(model, 1.0).weights
    assert "head" not in model.params
    chex.assert_trees_all_equal(
        *(dataclasses.replace(w, blocks=w.blocks[::2]) for w in (before, after))
    )
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close(before.blocks[1], after.blocks[1])
    assert "label" not in str(jax.tree.structure(after.blocks[1]))


def test_the_paper_preset_is_the_published_protocol():
    config = configure("paper")
    assert (config.loss, config.steps, config.batch, config.queries) == (
        "sampled_bin",
        100_000,
        128,
        1,
    )
    rates = step.learning_rates(config)
    np.testing.assert_allclose(rates[[5000, -1]], [2e-4, 2e-5], rtol=1e-3)
    assert rates.argmax() == pytest.approx(5000, abs=20)
    model = untrained(config)
    head = model.weights.blocks[1].layers[0].heads[0]
    np.testing.assert_allclose(head.value["mean"]["label"], 0.01)
    np.testing.assert_allclose(head.scales, 0.83)
    free = [
        leaf
        for name, leaf in model.params["weights"].items()
        if name.startswith("blocks:1")
    ]
    assert sum(leaf.size for leaf in free) == 31 * (8 + 6)


def test_the_pinsker_loss_is_the_root_of_half_the_kl_expected_over_labels():
    gp, context, queries = problem(q=1)
    weights, prior = ppd_icl.momentum(gp, 4), exact.system(gp, context)
    labels = np.random.default_rng(0).multivariate_normal(np.zeros(12), prior, 20_000)

    def both(y):
        drawn = ppd_icl.Context(context.x, y)
        normal = ppd_icl.moments(ppd_icl.forward(weights, drawn, queries))
        task = losses.Task(drawn, queries, None, exact.posterior(gp, drawn, queries))
        prediction = losses.HeadOutput(None, normal)
        return losses.kl(prediction, task), losses.pinsker(prediction, task)

    kl, pinsker = jax.vmap(both)(labels)
    np.testing.assert_allclose(pinsker, np.sqrt(kl.mean() / 2), rtol=0.02)


def test_the_three_losses_agree_in_expectation():
    gp, context, _ = problem()
    edges, truth = (
        np.linspace(-6, 6, 601),
        ppd_icl.Normal(np.float32([0.2]), np.float32([0.5])),
    )
    normal = ppd_icl.Normal(np.float32([0.5]), np.float32([0.8]))
    prediction = losses.HeadOutput(
        ppd_icl.bin_head(normal, jax.device_put(edges)), normal
    )
    y = 0.2 + 0.5**0.5 * np.random.default_rng(0).standard_normal(4000)
    task = losses.Task(context, None, y, truth)
    entropy = 0.5 * np.log(2 * np.pi * np.e * 0.5) - np.log(0.02)
    expected = float(losses.kl(prediction, task)[0] + entropy)
    assert losses.exact_bins(prediction, task)[0] == pytest.approx(expected, abs=1e-3)
    assert losses.sampled_bin(prediction, task).mean() == pytest.approx(
        expected, abs=0.03
    )


def test_the_tv_loss_is_the_distance_between_two_shifted_normals():
    truth, normal = (ppd_icl.Normal(np.float32([m]), np.float32([1])) for m in (0, 0.6))
    binned = ppd_icl.bin_head(normal, jax.device_put(np.linspace(-6, 6, 601)))
    found = losses.tv(
        losses.HeadOutput(binned, normal), losses.Task(*[None] * 3, truth)
    )
    assert found[0] == pytest.approx(2 * stats.norm.cdf(0.3) - 1, abs=1e-4)


@pytest.mark.parametrize(("preset", "is_held"), [("fast", False), ("robust", True)])
def test_only_the_robust_preset_holds_the_sink_at_the_true_noise(preset, is_held):
    model = untrained(configure(preset, **SMALL))
    params = jax.tree.map(lambda offset: offset + 0.5, model.params)
    [head] = dataclasses.replace(model, params=params).weights.blocks[1].layers[0].heads
    assert np.allclose(head.sink["one"], 0.2**2) == is_held


@pytest.mark.parametrize(("d", "depth"), [(2, 32), (8, 8)])
def test_a_robust_model_starts_from_smaller_steps(d, depth):
    fast, robust = (
        untrained(configure(preset, d=d, depth=depth)).constants["start"]["step"].max()
        for preset in ("fast", "robust")
    )
    assert robust < fast / 2


@pytest.mark.parametrize(
    ("preset", "depth", "share"),
    [("robust", 8, 0), ("robust", 16, 0.1), ("fast", 8, 0.1)],
)
def test_only_a_shallow_robust_run_ends_at_rest(preset, depth, share):
    rates = step.learning_rates(configure(preset, depth=depth))
    assert rates[-1] / rates.max() == pytest.approx(share, abs=1e-3)


def test_a_schedule_in_float64_does_not_change_a_later_one_in_float32():
    config = configure("fast", steps=123)  # No other test has asked for it.
    with jax.enable_x64(True):
        assert step.learning_rates(config).dtype == np.float64
    assert step.learning_rates(config).dtype == np.float32


def test_a_robust_bounded_head_nears_its_floor_more_slowly():
    low = ppd_icl.Normal(np.zeros(2), np.array([-1, 0.04]))
    fast, robust = (
        untrained(configure(preset, **SMALL, head="bounded")).weights.finish(low)
        for preset in ("fast", "robust")
    )
    np.testing.assert_allclose([fast.variance[0], robust.variance[0]], 0.04, rtol=1e-5)
    assert robust.variance[1] > 1.3 * fast.variance[1]


@pytest.mark.parametrize(("law", "median"), [("uniform", 288), ("log_uniform", 181)])
def test_a_range_of_n_follows_its_law_with_few_shapes(law, median):
    config = configure(n_min=64, n_max=512, n_law=law)
    n, sizes = zip(*(step.context_sizes(config, i) for i in range(1500)), strict=True)
    assert set(sizes) == {96, 128, 192, 256, 384, 512}
    assert np.all(np.max(n, 1) <= sizes) and (np.min(n), np.max(n)) == (64, 512)
    assert np.median(n) == pytest.approx(median, rel=0.06)


@pytest.mark.parametrize(
    "bad",
    [
        {"construction": "conjugate_gradient"},
        {"softmax": True},
        {"construction": "pfn", "loss": "kl"},
        {"loss": "pinsker"},
        {"loss": "tv", "construction": "pfn", "likelihood": "poisson"},
        {"loss": "pinsker", "construction": "momentum", "head": "mlp"},
        {"loss": "pinsker", "construction": "momentum", "prior": "mixture"},
        {"stpes": 3},
    ],
)
def test_impossible_settings_are_refused(bad):
    with pytest.raises(InputError):
        configure(**bad)


def test_probes_find_the_iterates_in_the_construction_that_runs_them():
    model = untrained(configure(**SMALL, parameterization="fixed", step=1.0))
    r2 = ppd_icl.probe(model, 8, steps=3, contexts=32).set_index(["target", "layer"]).r2
    for t in (1, 2, 3):
        assert r2[f"richardson iterate {t}", t + 1] > 0.9999
    assert r2["richardson iterate 1", 1] < 0.1 and r2["richardson update 3", 2] < 0.9


def test_reading_a_loaded_models_weights_does_not_change_it():
    model, again = (ppd_icl.load_model("rbf-d4-L4-n128") for _ in range(2))
    assert model.weights.depth == 4
    chex.assert_trees_all_equal(model.params, again.params)
