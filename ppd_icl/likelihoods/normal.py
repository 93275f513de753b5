"""Normal noise. Unless a label is censored, the posterior has a closed form."""

import jax
from jax import Array
from jax.scipy import stats

from ppd_icl.distributions import Normal
from ppd_icl.likelihoods.record import Likelihood


def log_density(y: Array, f: Array, noise: Array) -> Array:
    return stats.norm.logpdf(y, f, noise)


def _log_cdf(y: Array, f: Array, noise: Array) -> Array:
    return stats.norm.logcdf(y, f, noise)


def _sample(key: Array, f: Array, noise: Array) -> Array:
    return f + noise * jax.random.normal(key, f.shape, f.dtype)


def _average(f: Normal, noise: Array) -> Normal:
    return Normal(f.mean, f.variance + noise**2)


NORMAL = Likelihood(
    log_density, "real", _sample, _average, additive=True, log_cdf=_log_cdf
)
