"""The bin head: two moments to ψ, ψ to logits, logits to bin probabilities."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.transformer.weights import Output


def moments(output: Output) -> Normal:
    """(μ_L, τ_L), as the readout gives them."""
    mean, variance = output.readout["mean"], output.readout["variance"]
    chex.assert_equal_shape([mean, variance])
    chex.assert_type([mean, variance], float)
    return Normal(mean, variance)


def bin_head(distribution: Normal | Mixture, edges: Array) -> bins.Binned:
    """softmax of ψ·(ξ, ξ²) over the midpoints ξ, for ψ = (μ/τ, −1/(2τ)).

    The square is completed first. That shifts all logits alike, and keeps the
    ones that matter small however narrow the distribution is. A mixture mixes
    the probabilities of its parts, each weighted by its mass inside the edges.
    """
    chex.assert_rank(edges, 1)
    chex.assert_type([1.0 * edges, 1.0 * distribution.mean], float)
    mixture = distribution.as_mixture()
    mean, variance = mixture.parts.mean[..., None], mixture.parts.variance[..., None]
    xi = jnp.expand_dims(bins.midpoints(edges), range(mean.ndim - 1))
    log_width = jnp.expand_dims(jnp.log(jnp.diff(edges)), range(mean.ndim - 1))
    log_p = jax.nn.log_softmax(log_width - (xi - mean) ** 2 / (2 * variance))
    if isinstance(distribution, Normal):
        log_p = log_p[..., 0, :]
    else:
        inside = 1 - bins.mass_outside(mixture.parts, edges)
        share = mixture.weights * (inside + jnp.finfo(inside.dtype).eps)
        log_p = jax.nn.logsumexp(log_p + jnp.log(share)[..., None], -2)
        log_p = jax.nn.log_softmax(log_p)
    return bins.Binned(edges, log_p, bins.mass_outside(distribution, edges))


def from_natural(psi_1: Array, psi_2: Array) -> Normal:
    """The normal whose log density is ψ·(y, y²) plus a constant."""
    return Normal(-psi_1 / (2 * psi_2), -1 / (2 * psi_2))


def smooth_max(variance: Array, floor: Array | float, sharpness: float) -> Array:
    """max(τ, floor), rounded, for trained readouts that can pass through 0."""
    return floor * (1 + jax.nn.softplus(sharpness * (variance / floor - 1)) / sharpness)


class FormulaHead(nn.Module):
    """ψ by its formula, with a learned scale on each of the two parts."""

    @nn.compact
    def __call__(self, normal: Normal) -> Normal:
        scale = jnp.exp(self.param("log_scale", nn.initializers.zeros, (2,), float))
        precision = 1 / normal.variance
        return from_natural(
            scale[0] * normal.mean * precision, -scale[1] * precision / 2
        )


class MLPHead(nn.Module):
    """ψ from a token-wise ReLU network, as in the paper's Theorem 4.1."""

    width: int = 64

    @nn.compact
    def __call__(self, normal: Normal) -> Normal:
        z = jnp.stack([normal.mean, jnp.log(normal.variance)], -1)
        options: dict[str, Any] = {"precision": "highest", "param_dtype": z.dtype}
        hidden = nn.relu(nn.Dense(self.width, **options)(z))
        out = nn.Dense(2, kernel_init=nn.initializers.zeros, **options)(hidden)
        # A residual network in (μ, log τ) keeps ψ₂ < 0, so the logits have a peak.
        mean, log_variance = jnp.moveaxis(z + out / self.width, -1, 0)
        precision = jnp.exp(-log_variance)
        return from_natural(mean * precision, -precision / 2)
