import chex
import numpy as np
import pytest
from support import oracle, problem, slow, squash

import ppd_icl
from ppd_icl import (
    FeedForward,
    InputError,
    Layer,
    bounds,
    forward,
    repeat,
    with_relu_head,
)
from ppd_icl.constructions.relu_head import psi_network
from ppd_icl.experiments import relu_head
from ppd_icl.transformer import dense, literal

RANGES = 3.0, (0.25, 1.7)


def in_numpy(network, tokens):
    (a, b), (c, d), (e, f) = network
    return np.maximum(np.maximum(tokens @ a.T + b, 0) @ c.T + d, 0) @ e.T + f


@pytest.mark.parametrize("width", [4, 16, 128])
def test_the_network_stays_under_its_bound_and_comes_close_to_it(width):
    mu, tau = np.meshgrid(np.linspace(-3, 3, 151), np.geomspace(0.25, 1.7, 401))
    network = psi_network(width, *RANGES)
    assert [matrix.shape for matrix, _ in network] == [
        (width, 2),
        (width, width),
        (2, width),
    ]
    psi = in_numpy(network, np.stack([mu, tau], -1))
    worst = abs(psi - np.stack([mu / tau, -0.5 / tau], -1)).max((0, 1))
    bound = np.array(bounds.relu_head_errors(width, *RANGES))
    assert np.all((worst <= bound * (1 + 1e-9)) & (worst > bound / 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda gp: ppd_icl.conjugate_gradient(gp, 20),
        lambda gp: ppd_icl.newton_schulz(gp, 11),
    ],
)
def test_the_forward_pass_ends_in_the_exact_gps_psi(build, x64):
    gp, context, queries = problem()
    weights, truth = (
        with_relu_head(build(gp), 128, *RANGES),
        oracle(gp, context, queries),
    )
    found, (first, second) = (
        forward(weights, context, queries).readout,
        bounds.relu_head_errors(128, *RANGES),
    )
    np.testing.assert_allclose(found["psi_1"], truth.mean / truth.variance, atol=first)
    np.testing.assert_allclose(found["psi_2"], -0.5 / truth.variance, atol=second)
    chex.assert_trees_all_close(
        found, literal.forward(weights, context, queries).readout
    )
    assert weights.counts_after() == (build(gp).depth, build(gp).num_layers + 1)


def test_the_export_holds_the_network_as_matrices(x64):
    weights = with_relu_head(ppd_icl.richardson(problem()[0], 2), 8, *RANGES)
    names, sub = dense.labels(weights, 2), dense.export(weights)[-1].feed_forward
    chex.assert_trees_all_close(sub.params, psi_network(8, *RANGES))
    assert [names[i] for i in sub.Read.argmax(1)] == ["head_mean", "head_variance"]
    assert [names[i] for i in sub.Write.argmax(0)] == ["psi_1", "psi_2"]


def squashing(gp, depth):
    weights = ppd_icl.richardson(gp, depth)
    sublayer = FeedForward(squash, ("mean",), ("mean",), np.full((1, 1), 0.5))
    return weights.replace(
        blocks=(*weights.blocks, repeat([Layer(feed_forward=sublayer)]))
    )


@pytest.mark.parametrize("kind", ["learnable", *slow("dense")])
def test_a_sublayers_parameters_train_and_are_stored(kind, tmp_path):
    small = {"d": 2, "depth": 3, "n_min": 8, "n_max": 8, "steps": 20}
    config = ppd_icl.configure(construction=squashing, parameterization=kind, **small)
    model = ppd_icl.train(config).model
    ppd_icl.save_model(model, tmp_path / "m.json")
    before, after, loaded = (
        m.weights.blocks[-1].sublayers[0].params
        for m in (
            ppd_icl.untrained(config),
            model,
            ppd_icl.load_model(tmp_path / "m.json", allow=["support:squash"]),
        )
    )
    assert abs(after - before).max() > 1e-3
    chex.assert_trees_all_equal(after, loaded)


def test_bad_ranges_and_wide_channels_are_refused():
    gp, context, queries = problem()
    weights = ppd_icl.newton_schulz(gp, 3)
    for width, variances in ((7, (1, 2)), (8, (0, 2)), (8, (2, 1))):
        with pytest.raises(InputError, match="even number|variances"):
            with_relu_head(weights, width, 1.0, variances)
    layer = Layer(feed_forward=FeedForward(squash, ("w",), ("mean",)))
    with pytest.raises(InputError, match="mix wide and narrow"):
        forward(
            weights.replace(blocks=(*weights.blocks, repeat([layer], on="query"))),
            context,
            queries,
        )


def test_the_study_falls_like_the_square_of_the_width():
    table = relu_head.against_width([32, 128], 2)
    assert (table.mean_tv < table.worst_logit_error).all()
    assert (table.worst_logit_error <= table.bound).all()
    assert 8 < table.worst_logit_error[0] / table.worst_logit_error[1] < 32
