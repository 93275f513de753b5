"""The closed-form posterior predictive distribution (PPD): every model's oracle.

With A = G + σ²I:  μ = kᵀA⁻¹y  and  τ = k** + σ² − kᵀA⁻¹k.

Like JAX's Cholesky factorisation, these functions give NaN when A is not
positive definite to working precision. No jitter is added.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from ppd_icl.distributions import Mixture, Normal, mix
from ppd_icl.kernels import GP, matmul
from ppd_icl.tasks import Context


def system(gp: GP, context: Context, variance: Array | None = None) -> Array:
    """A = G + σ²I, with rows of the identity for padding.

    Args:
      variance: each row's own noise variance, [n], in place of σ².
    """
    gram = gp.covariance(context.x, context.x)
    eye = jnp.eye(len(gram), dtype=gram.dtype)
    a = gram + (gp.noise**2 if variance is None else variance[None]) * eye
    if context.mask is None:
        return a
    return jnp.where(context.mask[:, None] & context.mask[None, :], a, eye)


def factorize(gp: GP, context: Context) -> tuple[Array, Array]:
    """The Cholesky factor L of A, and the whitened labels L⁻¹y."""
    context = context.cleaned()
    factor = jnp.linalg.cholesky(system(gp, context), symmetrize_input=False)
    return factor, solve_triangular(factor, context.y, lower=True)


def log_density(factor: Array, whitened: Array, count: Any) -> Array:
    """log p(y), from the results of `factorize` for `count` real rows.

    Several targets, [n, k], add theirs. Padding has 1 in L and 0 in L⁻¹y.
    """
    each = jnp.log(jnp.diag(factor)).sum() + count * math.log(2 * math.pi) / 2
    return -jnp.sum(whitened**2) / 2 - whitened[0].size * each


def function_at(
    gp: GP, context: Context, factor: Array, whitened: Array, queries: Array
) -> tuple[Normal, Array]:
    """f at each query, from the results of `factorize`; and L⁻¹k, [n, q]."""
    k = context.masked(gp.covariance(queries, context.cleaned(queries).x))
    v = solve_triangular(factor, k.T, lower=True)
    variance = gp.latent_variance(queries) - jnp.sum(v**2, 0)
    return Normal(matmul(whitened, v), variance), v


def label_at(
    gp: GP, context: Context, factor: Array, whitened: Array, queries: Array
) -> Normal:
    """The PPD at each query, from the results of `factorize`."""
    f, v = function_at(gp, context, factor, whitened, queries)
    return Normal(f.mean, gp.variance(queries) - jnp.sum(v**2, 0))


@jax.jit
def posterior(gp: GP, context: Context, queries: Array) -> Normal:
    """The exact posterior predictive distribution, by a Cholesky factorisation.

    Args:
      gp: the hyperparameters.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].

    Returns:
      The mean and the variance at each query, [q]. The variance includes the noise.
    """
    return label_at(gp, context, *factorize(gp, context), queries)


@jax.jit
def log_marginal_likelihood(gp: GP, context: Context) -> Array:
    """log p(y) = −½ yᵀA⁻¹y − ½ log det A − (n/2) log 2π.

    Args:
      gp: the hyperparameters.
      context: the n observed rows, with d features each.

    Returns:
      A scalar, in nats.
    """
    return log_density(*factorize(gp, context), context.count)


@jax.jit
def mixture_posterior(settings: GP, context: Context, queries: Array) -> Mixture:
    """The exact PPD under a uniform prior on H settings.

    Args:
      settings: H settings of the hyperparameters: a `GP` whose fields have a leading
        axis of H.
      context: the n observed rows, with d features each.
      queries: the points to predict at, [q, d].

    Returns:
      A mixture of H normal distributions for each query.
    """

    def under(gp: GP) -> tuple[Array, Normal]:
        return log_marginal_likelihood(gp, context), posterior(gp, context, queries)

    return mix(*jax.lax.map(under, settings))


class Latent(NamedTuple):
    """For white ε, f is `root` ε at the rows; at a query, N(`cross` ε, `variance`)."""

    root: Array
    cross: Array
    variance: Array


def latent(gp: GP, context: Context, queries: Array) -> Latent:
    """By eigenvalues, since G alone is singular. Those lost in rounding count as 0."""
    gram = context.masked(context.masked(gp.covariance(context.x, context.x)).T)
    values, vectors = jnp.linalg.eigh(gram)
    # Largest first, so that padding gets the last entries of ε.
    values, vectors = values[None, ::-1], vectors[:, ::-1]
    is_kept = values > 4 * jnp.finfo(gram.dtype).eps * values.max()
    sd = jnp.sqrt(jnp.where(is_kept, values, 1))
    k = context.masked(gp.covariance(queries, context.x))
    cross = matmul(k, vectors * is_kept / sd)
    variance = gp.latent_variance(queries) - jnp.sum(cross**2, 1)
    return Latent(vectors * is_kept * sd, cross, jnp.maximum(variance, 0))
