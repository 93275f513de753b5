import chex
import jax
import numpy as np
import pytest
from scipy import special
from support import SKLEARN_KERNELS, oracle, padded, problem, sklearn_gp

from ppd_icl import kernels
from ppd_icl.gp import exact, priors

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.parametrize("kernel", SKLEARN_KERNELS)
def test_posterior_and_likelihood_match_scikit_learn_under_padding(kernel, d):
    gp, context, queries = problem(kernel, d=d)
    ours = exact.posterior(gp, padded(context), queries)
    chex.assert_trees_all_close(ours, oracle(gp, context, queries), rtol=1e-9)
    expected = sklearn_gp(gp, context).log_marginal_likelihood_value_
    chex.assert_trees_all_close(
        exact.log_marginal_likelihood(gp, padded(context)), expected
    )


@pytest.mark.parametrize("d", [2, 5])
@pytest.mark.parametrize("kernel", [kernels.rbf, kernels.matern32, kernels.matern52])
def test_kernel_gradients_match_finite_differences_where_points_coincide(kernel, d):
    rng = np.random.default_rng(0)
    x, direction, weights = (
        rng.normal(size=(3, d)),
        rng.normal(size=(3, d)),
        rng.normal(size=(3, 3)),
    )
    f = jax.jit(jax.value_and_grad(lambda x: (weights * kernel(x, x)).sum()))
    slope = (f(x + 1e-5 * direction)[0] - f(x - 1e-5 * direction)[0]) / 2e-5
    chex.assert_trees_all_close(np.sum(f(x)[1] * direction), slope, rtol=1e-6)


def test_mixture_follows_bayes_rule():
    gp, context, queries = problem()
    settings = priors.grid(gp, (0.5, 2.0), (0.3, 0.9))
    each = [jax.tree.map(lambda a, h=h: np.asarray(a[h]), settings) for h in range(4)]
    each = [g.replace(amplitude=float(g.amplitude)) for g in each]
    weights = special.softmax(
        [sklearn_gp(g, context).log_marginal_likelihood_value_ for g in each]
    )
    means = np.array([oracle(g, context, queries).mean for g in each])
    mixture = exact.mixture_posterior(settings, context, queries)
    chex.assert_trees_all_close(
        (mixture.weights[0], mixture.mean), (weights, weights @ means)
    )
