"""The plainest models under any likelihood: one value of f, or a linear f."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

from ppd_icl.likelihoods.record import Likelihood, Observation
from ppd_icl.support import sharding
from ppd_icl.tasks import padded_size


class Constant(NamedTuple):
    """`misfit` is −log p(y)."""

    f: float
    noise: float
    misfit: float


@functools.partial(jax.jit, static_argnums=0)
def _terms(likelihood: Likelihood, rows: Observation, f: Array, noise: Array) -> Array:
    return jax.vmap(lambda row: likelihood.of_row(row, noise)(jnp.asarray(f)))(rows)


def fit(
    likelihood: Likelihood, rows: Observation, centre: float, spread: float
) -> Constant:
    """By maximum likelihood, from a rough centre and spread of f."""
    n = len(rows.label)
    padded = Observation(*(np.pad(a, (0, padded_size(n) - n), "edge") for a in rows))

    def at(theta: np.ndarray) -> Constant:
        f, noise = centre + spread * theta[0], spread * np.exp(theta[1].clip(-30, 30))
        terms = np.asarray(_terms(likelihood, padded, f, noise))
        return Constant(f, noise, np.nan_to_num(-terms[:n].sum(), nan=np.inf))

    simplex = {"initial_simplex": np.eye(3, 2) / 2}
    with sharding.float64_on_host():
        best = optimize.minimize(
            lambda theta: at(theta).misfit,
            np.zeros(2),
            method="Nelder-Mead",
            options=simplex,
        )
        return at(best.x)


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=4)
def _misfit(
    likelihood: Likelihood, rows: Observation, x: Array, is_real: Array, theta: Array
) -> Array:
    """θ has f, the log of the noise, and the slopes."""
    rows = rows._replace(offset=rows.offset + jnp.sum(x * theta[None, 2:], 1))
    terms = _terms(likelihood, rows, theta[0], jnp.exp(theta[1]))
    return jnp.sum(theta[2:] ** 2) / 2 - jnp.where(is_real, terms, 0).sum()


def with_slopes(
    likelihood: Likelihood, rows: Observation, x: np.ndarray, flat: Constant
) -> tuple[Constant, np.ndarray]:
    """On from the constant, with a standard normal prior on each column's slope."""
    places = np.arange(padded_size(len(x)))
    padded = jax.tree.map(lambda a: a[places.clip(max=len(x) - 1)], (rows, x))
    start = np.append([flat.f, np.log(flat.noise)], np.zeros(x.shape[1]))
    # The slopes can explain few rows exactly, and leave no noise.
    ends = [(None, None), (start[1] - 7, start[1] + 1), *[(None, None)] * x.shape[1]]

    def at(theta: np.ndarray) -> tuple:
        return jax.device_get(_misfit(likelihood, *padded, places < len(x), theta))

    with sharding.float64_on_host():
        best = optimize.minimize(at, start, jac=True, bounds=ends)
    return Constant(best.x[0], np.exp(best.x[1]), best.fun), best.x[2:]
