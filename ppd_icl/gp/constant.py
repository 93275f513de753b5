"""The best model with no features: one value of f for all rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

from ppd_icl import sharding
from ppd_icl.likelihoods.record import Likelihood, Row
from ppd_icl.tasks import padded_size


class Constant(NamedTuple):
    """`misfit` is −log p(y)."""

    f: float
    noise: float
    misfit: float


@functools.partial(jax.jit, static_argnums=0)
def _terms(likelihood: Likelihood, rows: Row, f: Array, noise: Array) -> Array:
    return jax.vmap(lambda row: likelihood.of_row(row, noise)(jnp.asarray(f)))(rows)


def fit(likelihood: Likelihood, rows: Row, centre: float, spread: float) -> Constant:
    """By maximum likelihood, from a rough centre and spread of f."""
    n = len(rows.label)
    padded = Row(*(np.pad(a, (0, padded_size(n) - n), "edge") for a in rows))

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
