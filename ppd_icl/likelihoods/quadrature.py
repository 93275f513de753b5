"""Integrals of a normal density times a likelihood, which may be far narrower than it.

Gauss–Legendre panels are laid across the normal, and in a geometric ladder around the
place where the likelihood is steepest. That resolves a peak, a step and a kink alike.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.distributions import Normal

# Panel ends, in sd.
ACROSS = np.array([-8, -5.5, -3.5, -1.75, 0, 1.75, 3.5, 5.5, 8])
_LADDER = np.outer([-1, 1], 4 * 3.0 ** -np.arange(9)).ravel()
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)


def panels(ends: Array) -> tuple[Array, Array]:
    """Nodes and weights for the integral from the least of `ends` to the greatest."""
    ends = jnp.sort(ends)
    middle, half = (ends[1:] + ends[:-1])[:, None] / 2, jnp.diff(ends)[:, None] / 2
    nodes, weights = (jnp.asarray(a, ends.dtype)[None] for a in (_NODES, _WEIGHTS))
    return (middle + half * nodes).ravel(), (half * weights).ravel()


def zoom(
    score: Callable[[Array], Array], low: Array, high: Array, passes: int
) -> Array:
    """Where `score` of an even grid is greatest. A pass gains one decimal digit."""

    def narrow(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        grid = jnp.linspace(*ends, 33)
        best = jnp.argmax(score(grid))
        return grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 2, 32)]

    low, high = jax.lax.fori_loop(0, passes, narrow, (low, high))
    return (low + high) / 2


def steepest(
    log_p: Callable[[Array], Array], low: Array, high: Array, passes: int = 4
) -> Array:
    """Where p changes fastest."""

    def rise(grid: Array) -> Array:
        values = jax.vmap(log_p)(grid)
        values = jnp.where(jnp.isnan(values), -jnp.inf, values)
        return jnp.abs(jnp.diff(jnp.exp(values - values.max())))

    return zoom(rise, low, high, passes)


def tilted(
    log_p: Callable[[Array], Array], prior: Normal, guess: Normal | None = None
) -> tuple[Array, Normal]:
    """log ∫ N(f; prior) p(f) df, and the moments of that product. All are scalars.

    Args:
      guess: where the product is thought to lie, if that is far out in the prior.
    """
    across, ladder = (jnp.asarray(a, prior.sd.dtype) for a in (ACROSS, _LADDER))

    def standard(z: Array) -> Array:
        return log_p(prior.mean + prior.sd * z)

    ends = across
    if guess is not None:
        ends = jnp.append(
            ends, (guess.mean - prior.mean + guess.sd * across) / prior.sd
        )
    low, high = jax.lax.stop_gradient((ends.min(), ends.max()))
    near = jnp.clip(steepest(standard, low, high) + ladder, low, high)
    z, weights = panels(jax.lax.stop_gradient(jnp.append(ends, near)))

    terms = jax.vmap(standard)(z) - z**2 / 2 + jnp.log(weights / (2 * np.pi) ** 0.5)
    shares = jax.nn.softmax(terms)
    mean = jnp.sum(shares * z)
    variance = jnp.sum(shares * (z - mean) ** 2)
    moments = Normal(prior.mean + prior.sd * mean, prior.variance * variance)
    return jax.nn.logsumexp(terms), moments


def log_average(log_p: Callable[[Array], Array], f: Normal) -> Array:
    """log E p(f). A second pass follows a product that lies far out in the tail."""
    first = tilted(log_p, f)[1]
    return tilted(log_p, f, Normal(first.mean, f.variance))[0]
