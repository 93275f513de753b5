"""Two classes: f is the log of the odds of a 1."""

import jax
from jax import Array

from ppd_icl.likelihoods.record import Likelihood


def log_density(y: Array, f: Array) -> Array:
    return jax.nn.log_sigmoid((2 * y - 1) * f)


def _sample(key: Array, f: Array, noise: Array) -> Array:
    return jax.random.bernoulli(key, jax.nn.sigmoid(f)).astype(f.dtype)


BERNOULLI = Likelihood(log_density, "binary", _sample)
