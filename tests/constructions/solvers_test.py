import dataclasses

import chex
import jax
import numpy as np
import pytest
from scipy import special
from scipy.sparse.linalg import cg
from support import SKLEARN_KERNELS, oracle, problem

import ppd_icl
from ppd_icl import (
    Context,
    conjugate_gradient,
    forward,
    kernels,
    moments,
    momentum,
    richardson,
    trace,
)
from ppd_icl.certify import residual
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import schedules
from ppd_icl.transformer.cache import Cache


def matrices(gp, context, queries):
    """G, and k as columns, from scikit-learn."""
    x, kernel = context.x / gp.lengthscale, gp.amplitude**2 * SKLEARN_KERNELS[gp.kernel]
    return kernel(x), kernel(x, queries / gp.lengthscale)


@pytest.mark.parametrize("normalize", [False, True])
def test_each_layer_is_one_richardson_step(normalize, x64):
    gp, context, queries = problem(q=1)
    gram, k = matrices(gp, context, queries)
    scores, step = np.vstack([gram, k.T]), 0.9 if normalize else 0.05
    degree = scores.sum(1) + gp.noise**2 if normalize else 1
    history = trace(richardson(gp, 6, step, normalize=normalize), context, queries)
    for name, v in (("mean", context.y), ("reduction", k[:, 0])):
        u = np.zeros(13)
        for layer in range(2, 7):
            u = u + step * (scores @ (v - u[:-1]) - gp.noise**2 * u) / degree
            chex.assert_trees_all_close(history[name][layer, 0], u)


def test_each_three_layers_are_one_step_of_scipys_cg(x64):
    gp, context, queries = problem(q=1)
    (gram, k), iterates = matrices(gp, context, queries), []
    cg(
        gram + gp.noise**2 * np.eye(12),
        k[:, 0],
        maxiter=4,
        callback=lambda a: iterates.append(a.copy()),
    )
    found = trace(conjugate_gradient(gp, 6), context, queries)["a"][4:14:3, 0, :-1]
    chex.assert_trees_all_close(found, np.array(iterates))


@pytest.mark.parametrize("steps", [1, 2, 11])
@pytest.mark.parametrize("kernel", [kernels.rbf, kernels.linear])
def test_jacobis_layers_sum_the_geometric_series(kernel, steps, x64):
    gp, context, queries = problem(kernel)
    gram, k = matrices(gp, context, queries)
    a = gram + gp.noise**2 * np.eye(12)
    remainder = np.linalg.matrix_power(np.eye(12) - a / abs(a).sum(0), steps)
    found = forward(ppd_icl.jacobi(gp, steps + 2), context, queries).state.context["a"]
    chex.assert_trees_all_close(
        found.T, np.linalg.solve(a, k - remainder @ k), atol=1e-12
    )


CONVERGED = {
    "unnormalized": lambda gp: richardson(gp, 3000, 0.04, normalize=False),
    "constant": lambda gp: richardson(gp, 6000, 1.0),
    "nu": lambda gp: richardson(gp, 1500, nu=2.0),
    "momentum": lambda gp: momentum(gp, 3000, nu=2.0),
    "conjugate_gradient": lambda gp: conjugate_gradient(gp, 60),
    "newton_schulz": lambda gp: ppd_icl.newton_schulz(gp, 12),
    "in spans": lambda gp: ppd_icl.newton_schulz(gp, 12, span=5),
}


@pytest.mark.parametrize("kernel", [kernels.rbf, kernels.linear, kernels.matern32])
@pytest.mark.parametrize("name", CONVERGED)
def test_mean_and_variance_converge_to_scikit_learn_also_far_from_the_data(
    name, kernel, x64
):
    gp, context, queries = problem(kernel)
    queries[0] = 3.0
    found = moments(forward(CONVERGED[name](gp), context, queries))
    chex.assert_trees_all_close(found, oracle(gp, context, queries), atol=1e-6)


@pytest.mark.parametrize("build", [richardson, momentum])
def test_softmax_attention_is_rbf_attention_on_the_sphere(build, x64):
    gp, context, queries = problem()
    gp = gp.replace(lengthscale=np.full(2, 0.7))
    x, queries = (
        z / np.linalg.norm(z, axis=1, keepdims=True) for z in (context.x, queries)
    )
    weights = build(gp, 3000, 1.0, softmax=True)
    assert weights.kernel is kernels.exponential
    found = moments(forward(weights, Context(x, context.y), queries))
    chex.assert_trees_all_close(
        found, oracle(gp, Context(x, context.y), queries), atol=1e-6
    )


def test_the_sink_and_the_plain_first_layer_are_both_needed(x64):
    gp, context, queries = problem()
    queries[0] = 3.0
    truth = oracle(gp, context, queries)
    no_sink = moments(forward(richardson(gp, 3000, 0.5, sink=False), context, queries))
    assert not np.isfinite(no_sink.mean[0])
    first = moments(
        forward(richardson(gp, 3000, 1.0, normalize_first=True), context, queries)
    )
    assert np.all(np.abs(first.variance - truth.variance) > 0.02)


@pytest.mark.parametrize("nu", [0.5, 1.0])
def test_both_schedules_give_the_jacobi_polynomial(nu):
    lam = np.linspace(0, 1, 50)
    expected = special.eval_jacobi(9, 2 * nu - 0.5, -0.5, 1 - 2 * lam)
    previous = error = np.ones(50)
    for beta, omega in zip(*schedules.nu_method(9, nu), strict=True):
        previous, error = error, (1 + beta - omega * lam) * error - beta * previous
    product = np.prod(1 - np.outer(schedules.nu_steps(9, nu), lam), 0)
    np.testing.assert_allclose(
        [error, product], [expected / expected[0]] * 2, atol=1e-10
    )


def test_depth_counts_kernel_layers():
    gp, *_ = problem()
    counts = [
        build(gp, 32).counts_after()
        for build in (richardson, momentum, conjugate_gradient)
    ]
    assert counts == [(32, 32), (32, 33), (32, 93)]


@pytest.mark.parametrize("depth", [3, 4, 7])
@pytest.mark.parametrize("build", [momentum, conjugate_gradient])
def test_readout_is_the_error_variance_whatever_the_solvers_weights(build, depth, x64):
    gp, context, queries = problem(q=1)
    weights, rng = build(gp, depth), np.random.default_rng(0)
    first, solver, last = weights.blocks
    solver = jax.tree.map(
        lambda w: w * (1 + 0.2 * rng.standard_normal(w.shape)), solver
    )
    weights = dataclasses.replace(weights, blocks=(first, solver, last))
    # μ_L is linear in y, so the unit vectors give its coefficients.
    found = [
        moments(forward(weights, Context(context.x, y), queries)) for y in np.eye(12)
    ]
    error = np.append([-normal.mean[0] for normal in found], 1)
    joint = Context(np.vstack([context.x, queries]), None)
    covariance = matrices(gp, joint, queries)[0] + gp.noise**2 * np.eye(13)
    assert found[0].variance[0] == pytest.approx(error @ covariance @ error)


@pytest.mark.parametrize("name", ["momentum", "conjugate_gradient"])
def test_ninety_percent_intervals_cover_ninety_percent_at_depth_three(name):
    model = ppd_icl.untrained(
        ppd_icl.configure(construction=name, depth=3, parameterization="fixed")
    )
    table = ppd_icl.evaluate(model, [64], contexts=512).set_index("metric")
    assert table.value.log_binned_tv > -2  # Far from converged.
    assert table.value.coverage_90 == pytest.approx(0.9, abs=0.01)


@pytest.mark.slow
def test_untrained_conjugate_gradients_beat_the_papers_best_model():
    config = ppd_icl.configure(
        construction="conjugate_gradient", d=16, parameterization="fixed"
    )
    table = ppd_icl.evaluate(ppd_icl.untrained(config), [960], contexts=8).set_index(
        "metric"
    )
    assert table.value.log_binned_tv <= -4.0


def test_guard_survives_a_zero_right_hand_side_and_running_past_convergence():
    gp, context, queries = problem(n=3)
    queries[:2] = [[1e3, 0], [9, 0]]  # k is 0, and then near underflow.
    found = moments(forward(conjugate_gradient(gp, 300), context, queries))
    chex.assert_trees_all_close(found, oracle(gp, context, queries), atol=1e-5)


@pytest.mark.parametrize("dual_steps", [2, 200])
def test_certificate_bounds_the_error_with_an_outlier(dual_steps, x64):
    gp, context, queries = problem(n=60, q=40)
    gp = gp.replace(noise=0.1)
    context.y[0] = 50
    truth = oracle(gp, context, queries)
    rows = context.replace(y=context.y[:, None])
    dual = residual.solve_dual(gp, rows, Accuracy(0.01, 0.01), dual_steps, Cache())
    for weights in (
        conjugate_gradient(gp, 14),
        residual.self_stopping(conjugate_gradient(gp, 3), 200, dual),
    ):
        output = forward(weights, context, queries)
        found = moments(output)
        r, prior = output.state.context["r"], output.state.query["kernel"]
        errors = dual.errors(r, prior, found.variance[:, None] - 0.01)
        errors = jax.tree.map(np.ravel, errors)
        assert np.all(np.abs(found.mean - truth.mean) <= errors.mean)
        assert np.all(found.variance - truth.variance <= errors.variance)
    assert np.all(errors.mean <= 0.01 * truth.sd)
    assert np.all(errors.variance <= 0.01 * truth.variance)
