"""Draws of θ from its posterior, by Hamiltonian Monte Carlo on the fit's objective."""

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.fit.objectives import Box, Objective
from ppd_icl.kernels import matmul

# Leapfrog steps in a proposal, and proposals for each draw. As many draws again as a
# quarter of those that are asked for come first, to leave the mode and to set the step.
_LEAPS, _THINNING = 3, 2

_ACCEPTED = 0.75


def draws(
    objective: Objective, space: Box, mode: Array, root: Array, key: Array, count: int
) -> Array:
    """[count, θ], for an objective with no memory that is a negative log posterior.

    Args:
      root: R with RRᵀ about the posterior's covariance. The chain moves in R⁻¹θ.
    """
    (low, high), warming = space.ends(jnp), count * _THINNING // 4

    def at(theta: Array) -> tuple[Array, Array, Array]:
        found = objective(space.at, theta.clip(low, high), None)[0]
        is_inside = ((low - 1e-9 <= theta) & (theta <= high + 1e-9)).all()
        return (
            theta,
            jnp.where(is_inside, found.value, jnp.inf),
            matmul(found.gradient, root),
        )

    def propose(carry: tuple, each: tuple[Array, Array]) -> tuple[tuple, Array]:
        (old, size), (index, key) = carry, each
        push, chance = jax.random.split(key)
        momentum = jax.random.normal(push, mode.shape, mode.dtype)
        jitter, threshold = jax.random.uniform(chance, (2,), mode.dtype)
        # The first proposal stays at the mode, and only works the objective out there.
        step = size * (0.7 + 0.6 * jitter) * (index > 0)

        def leap(_: int, state: tuple) -> tuple:
            (theta, _, slope), p = state
            p -= step / 2 * slope
            new = at(theta + step * matmul(root, p))
            return new, p - step / 2 * new[2]

        new, p = jax.lax.fori_loop(0, _LEAPS, leap, (old, momentum))
        gain = old[1] - new[1] + jnp.sum(momentum**2 - p**2) / 2
        odds = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0)))
        kept = jax.tree.map(lambda a, b: jnp.where(threshold < odds, a, b), new, old)
        size *= jnp.exp((odds - _ACCEPTED) * (index > 0) * (index <= warming) / 2)
        return (kept, size), kept[0]

    steps = 1 + warming + count * _THINNING
    start = (mode, jnp.inf + 0 * mode[0], 0 * mode), 0.5 + 0 * mode[0]
    chain = jax.lax.scan(
        propose, start, (jnp.arange(steps), jax.random.split(key, steps))
    )
    return chain[1][warming + _THINNING :: _THINNING]
