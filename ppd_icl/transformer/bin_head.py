"""The bin head: two moments to ψ, ψ to logits, logits to bin probabilities."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.distributions import Mixture, Normal


def bin_head(distribution: Normal | Mixture, edges: Array) -> bins.Binned:
    """Cuts a distribution into bins, as the transformer's last layer does.

    The probabilities are the softmax of ψ·(ξ, ξ²) over the midpoints ξ, for
    ψ = (μ/τ, −1/(2τ)). The square is completed first, which keeps the logits that
    matter small however narrow the distribution is. A mixture mixes the probabilities
    of its parts, each weighted by its mass inside the edges.

    Args:
      distribution: of any shape, [...].
      edges: increasing, in the labels' units, [C + 1].

    Returns:
      The probabilities, [..., C].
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
