import chex
import jax
import numpy as np
import pytest
from support import padded, problem

import ppd_icl
from ppd_icl import configure, evaluate, untrained
from ppd_icl.constructions import mixture
from ppd_icl.gp import exact, priors
from ppd_icl.transformer import literal

heads = jax.jit(mixture.heads, static_argnums=1)


def test_with_a_basis_as_probes_the_layers_give_the_marginal_likelihood(x64):
    gp, context, queries = problem()
    settings = priors.grid(gp, (0.5, 2.0), (0.1, 0.9))
    basis = np.pad(12**0.5 * np.eye(12), ((0, 0), (0, 4)), constant_values=1)
    evidence, parts = heads(settings, 40, padded(context), queries, basis)
    expected = jax.vmap(exact.log_marginal_likelihood, (0, None))(settings, context)
    chex.assert_trees_all_close(evidence - 6 * np.log(2 * np.pi), expected, atol=1e-3)
    chex.assert_trees_all_close(
        parts, jax.vmap(exact.posterior, (0, None, None))(settings, context, queries)
    )


def test_literal_equals_shared_on_perturbed_weights(x64):
    gp, context, queries = problem(n=5, q=2)
    rng = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda w: w * (1 + 0.02 * rng.standard_normal(np.shape(w))),
        mixture.mixture_head(gp, 5, 0.7),
    )
    context = context.replace(extra={"probe": np.array([1.0, -1, 1, 1, -1])})
    ours, theirs = (
        e.forward(weights, context, queries).readout for e in (ppd_icl, literal)
    )
    chex.assert_tree_all_finite(theirs)
    chex.assert_trees_all_close(ours, theirs)


def test_no_factorisation_is_in_the_program():
    gp, context, queries = problem()
    text = heads.lower(priors.grid(gp, (1,), (1,)), 5, context, queries).as_text()
    assert "dot_general" in text
    assert not any(
        word in text for word in ("cholesky", "lapack", "eigh", "triangular")
    )


@pytest.mark.slow
def test_close_to_the_exact_mixture_on_the_papers_prior():
    config = configure(
        prior="mixture",
        d=16,
        construction="mixture",
        depth=50,
        parameterization="fixed",
    )
    table = evaluate(untrained(config), [128], contexts=8, queries=8).set_index(
        "metric"
    )
    assert table.value.binned_tv <= 0.005
