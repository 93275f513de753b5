"""Expectation propagation's weights, against the closed form, quadrature and MCMC."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from scipy import special
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from support import oracle, padded, problem

import ppd_icl
from ppd_icl import GP, Context, InputError, bins, expectation_propagation, likelihoods
from ppd_icl.evaluation import metrics
from ppd_icl.experiments import laplace
from ppd_icl.experiments.likelihoods import PRIORS
from ppd_icl.gp import oracle as mcmc
from ppd_icl.transformer import dense, literal

pytestmark = pytest.mark.usefixtures("x64")


def classes(n=5):
    gp, context, queries = problem(n=n)
    return gp, Context(context.x, 1.0 * (context.y > 0)), queries


def perturbed(weights):
    """The steps' gains only fall, since larger ones diverge."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda w: w * (1 - 0.01 * rng.random(np.shape(w))), weights)


def test_literal_equals_cached_in_every_layer_on_perturbed_propagation():
    gp, context, queries = classes()
    weights = perturbed(expectation_propagation(gp, 21, "bernoulli"))
    expected = literal.trace(weights, context, queries)
    assert weights.depth == 21 and len(expected["t"]) == weights.num_layers + 1
    chex.assert_tree_all_finite(expected)
    chex.assert_trees_all_close(
        ppd_icl.trace(weights, context, queries), expected, rtol=1e-6, atol=1e-8
    )


@pytest.mark.slow
def test_it_stops_when_the_sites_settle_whatever_the_padding():
    gp, context, queries = classes()
    weights = expectation_propagation(gp, 400, "bernoulli", tolerance=1e-4, stops=True)
    found = ppd_icl.forward(weights, padded(context), queries)
    expected = literal.forward(weights, context, queries)
    assert 2 < found.steps[0] < 20 and not found.readout["unsettled"].any()
    chex.assert_trees_all_close(
        (found.readout, found.steps), (expected.readout, expected.steps)
    )
    # One sweep fewer is reported.
    blocks = [
        dataclasses.replace(b, steps=int(found.steps[0]) - 1) if b.until else b
        for b in weights.blocks
    ]
    short = ppd_icl.forward(weights.replace(blocks=tuple(blocks)), context, queries)
    assert short.readout["unsettled"].all()


def test_under_normal_noise_it_is_the_exact_gp_and_has_no_factorisation():
    gp, context, queries = problem()
    weights, truth = expectation_propagation(gp, 16), oracle(gp, context, queries)
    program = ppd_icl.forward.lower(weights, context, queries)
    f = ppd_icl.moments(program.compile()(weights, context, queries))
    np.testing.assert_allclose(
        [f.mean, f.variance + 0.25], [truth.mean, truth.variance], atol=1e-5
    )
    assert not any(word in program.as_text() for word in ("cholesky", "lapack", "eigh"))


def test_one_site_matches_the_true_moments_and_marginal_likelihood():
    gp, x, y = (
        GP(np.ones(1), np.float64(3), np.float64(1)),
        np.zeros((1, 1)),
        np.ones(1),
    )
    f = np.linspace(-30, 30, 20_001)
    mass = special.softmax(-(f**2) / 18) * special.expit(f + 1)
    mean = mass @ f / mass.sum()
    context = Context(x, y, extra={"offset": np.ones(1)})
    found = ppd_icl.moments(
        ppd_icl.forward(expectation_propagation(gp, 16, "bernoulli"), context, x)
    )
    np.testing.assert_allclose(
        [found.mean[0], found.variance[0]],
        [mean, mass @ (f - mean) ** 2 / mass.sum()],
        rtol=1e-5,
    )


def test_laplaces_method_is_scikit_learns():
    gp, context, queries = classes(12)
    theirs = GaussianProcessClassifier(1.44 * RBF(gp.lengthscale), optimizer=None)
    expected = theirs.fit(context.x, context.y).latent_mean_and_variance(queries)
    found = laplace.posterior(likelihoods.BERNOULLI, gp, context, queries)
    np.testing.assert_allclose([found.mean, found.variance], expected, atol=1e-4)


@pytest.mark.slow
def test_the_oracle_finds_the_closed_form_within_its_own_error():
    gp, context, queries = problem(q=16)
    edges = np.linspace(-4, 4, 65)
    found = mcmc.posterior(
        likelihoods.NORMAL, gp, padded(context), queries, edges, jax.random.key(0)
    )
    tv = metrics.binned_tv(
        found.binned, bins.integrate(oracle(gp, context, queries), edges)
    )
    assert found.error.mean() / 3 < tv.mean() < 3 * found.error.mean() < 0.02


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("prior", PRIORS)
def test_it_is_near_mcmc_and_nearer_than_laplace(prior):
    tasks = ppd_icl.TaskDistribution(d=2, **PRIORS[prior])
    gp, likelihood = tasks.typical_gp(), tasks.likelihood_record
    task = jax.jit(tasks.sample, static_argnums=(1, 2))(jax.random.key(0), 32, 16)
    inputs = task.context, task.queries
    # Below a detection limit, all that a new label can say is that it is below.
    edges = (
        np.arange(25) - 0.5
        if likelihood.labels.is_discrete
        else np.append(-99, np.linspace(0, 4, 41))
    )
    truth = mcmc.posterior(
        likelihood, gp, *inputs, edges, jax.random.key(0), draws=4000
    )

    @jax.jit
    def tv(f):
        return metrics.binned_tv(
            truth.binned, bins.integrate(likelihood.predictive(f, gp.noise), edges)
        ).mean()

    ours = tv(
        ppd_icl.moments(
            ppd_icl.forward(expectation_propagation(gp, 52, likelihood), *inputs)
        )
    )
    assert ours < min(0.01, tv(laplace.posterior(likelihood, gp, *inputs)))


def test_the_export_has_every_layer_and_shallow_or_spanned_weights_are_refused():
    gp, context, queries = classes()
    weights = expectation_propagation(gp, 16, "poisson")
    layers = dense.export(weights, n=5)
    assert len(layers) == weights.num_layers
    assert sum(layer.feed_forward is not None for layer in layers) == 2
    with pytest.raises(InputError, match="at least 16"):
        expectation_propagation(gp, 15)
    with pytest.raises(InputError, match="without spans"):
        ppd_icl.forward(
            expectation_propagation(gp, 20, stops=True).replace(span=2),
            context,
            queries,
        )
