import jax
import numpy as np
import pytest
from support import oracle, problem

from ppd_icl import (
    bin_head,
    bins,
    bounds,
    conjugate_gradient,
    forward,
    kernels,
    moments,
    momentum,
    richardson,
)
from ppd_icl.evaluation import metrics

pytestmark = pytest.mark.usefixtures("x64")


def setting(seed=0, kernel=kernels.rbf):
    gp, context, queries = problem(kernel, seed=seed)
    queries[0] = 2.5
    gram, cross = (
        np.asarray(gp.covariance(z, context.x)) for z in (context.x, queries)
    )
    fit = (
        context.y @ np.linalg.solve(gram + gp.noise**2 * np.eye(12), context.y)
    ) ** 0.5
    return gp, context, queries, gram, cross, fit


@jax.jit
def total_variation(truth, found, edges):
    return metrics.continuous_tv(truth, bin_head(found, edges))


@pytest.mark.parametrize(
    "kind", ["unnormalized", "normalized", "momentum", "conjugate_gradient"]
)
def test_errors_stay_under_the_bounds_and_the_bounds_fall(kind):
    normalize = kind in ("normalized", "momentum")
    for depth, seed in (
        (d, s) for d in ((4, 40) if kind[0] == "c" else (4, 900)) for s in range(4)
    ):
        gp, context, queries, gram, cross, fit = setting(seed)
        exact = (
            bounds.normalized_spectrum(gram, gp.noise, cross)
            if normalize
            else bounds.spectrum(gram, gp.noise)
        )
        worst = bounds.worst_spectrum(12, gp.amplitude, gp.noise, normalize)
        step, k = bounds.optimal_step(worst), gp.amplitude**2
        if kind == "momentum":
            weights = momentum(gp, depth)
            limits = [bounds.momentum_errors(depth, s, k, fit) for s in (exact, worst)]
        elif kind == "conjugate_gradient":
            weights = conjugate_gradient(gp, depth)
            limits = [
                bounds.conjugate_gradient_errors(depth, s, k, fit)
                for s in (exact, worst)
            ]
        else:
            weights = richardson(gp, depth, step, normalize=normalize)
            limits = [
                bounds.richardson_errors(depth, step, s, k, fit) for s in (exact, worst)
            ]
        found, truth = (
            moments(forward(weights, context, queries)),
            oracle(gp, context, queries),
        )
        edges = np.linspace(-6, 6, 257)
        for limit in limits:
            assert np.all(np.abs(found.mean - truth.mean) <= limit.mean + 1e-13)
            assert np.all(
                np.abs(found.variance - truth.variance) <= limit.variance + 1e-13
            )
            tv = bounds.total_variation(
                limit, gp.noise, 256, 12, np.asarray(bins.mass_outside(truth, edges))
            )
            assert np.all((total_variation(truth, found, edges) <= tv) | (tv == 1))
            assert depth == 4 or np.all(tv < 0.05)


def test_the_admissible_step_is_sharp():
    gp, context, queries, gram, *_ = setting()
    spectrum, truth = bounds.spectrum(gram, gp.noise), oracle(gp, context, queries)
    for factor, converges in ((0.98, True), (1.02, False)):
        step = factor * bounds.admissible_step(spectrum)
        found = moments(
            forward(richardson(gp, 900, step, normalize=False), context, queries)
        )
        assert np.allclose(found.mean, truth.mean, atol=1e-6) == converges
        assert (bounds.contraction_rate(spectrum, step) < 1) == converges


def test_sufficient_depth_suffices_and_grows_like_n():
    spectra = [bounds.worst_spectrum(n, 1.0, 0.2) for n in (100, 1000)]
    depths = [bounds.sufficient_depth(s, 1e-3) for s in spectra]
    rate = bounds.contraction_rate(spectra[0], bounds.optimal_step(spectra[0]))
    assert 0.9e-3 < rate ** (depths[0] - 1) <= 1e-3
    assert depths[1] / depths[0] == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_condition_number_grows_like_n_after_preconditioning_too(seed):
    x, sizes, found = np.random.default_rng(seed).normal(size=(800, 2)), (100, 800), []
    for n in sizes:
        gram = np.asarray(kernels.rbf(x[:n], x[:n]))
        a = gram + 0.04 * np.eye(n)
        degree = a.sum(1)
        values = np.linalg.eigvals(a / degree[:, None]).real
        found.append(bounds.preconditioned_spectrum(gram, 0.2).condition)
        assert found[-1] == pytest.approx(values.max() / values.min())
        # The Rayleigh quotient of eᵢ − eⱼ, for each pair of rows.
        pairs = (degree + degree[:, None]) / (2 * (1.04 - gram))
        least = pairs[np.triu_indices(n, 1)].max()
        assert least <= found[-1] <= bounds.worst_spectrum(n, 1, 0.2, True).condition
    assert np.log(found[1] / found[0]) / np.log(8) == pytest.approx(1, abs=0.1)


def test_typical_largest_eigenvalue():
    x, lengthscale = (
        np.random.default_rng(0).standard_normal((800, 2)),
        np.array([0.7, 2.0]),
    )
    largest = np.linalg.eigvalsh(4 * kernels.rbf(x / lengthscale, x / lengthscale))[-1]
    assert bounds.typical_largest_eigenvalue(800, 2, lengthscale, 1) == pytest.approx(
        largest, rel=0.06
    )
