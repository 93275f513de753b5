"""From a solver's f, in the table's own units, to the distribution that a user gets."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl import bins, likelihoods, sharding
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.options import Options
from ppd_icl.regression import certifying
from ppd_icl.regression.predictive import OUTSIDE, Predictive, moments
from ppd_icl.solvers.solver import Shares, Solution
from ppd_icl.transformer import head

_bin_head, _integrate = jax.jit(head.bin_head), jax.jit(bins.integrate)
_average = jax.jit(Likelihood.predictive, static_argnums=0)


def averaged(likelihood: Likelihood, f: Normal, noise: Any) -> Any:
    """`Likelihood.predictive` in float64, as NumPy arrays."""
    with sharding.float64_on_host():
        return jax.device_get(_average(likelihood, f, noise))


def _known(normal: Normal) -> tuple[Normal, NDArray]:
    """With NaN for each query that has a part which is no distribution."""
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(normal.mean + normal.variance)
    answered = (is_finite & (normal.variance > 0)).all(1)
    blank = functools.partial(np.where, ~answered[:, None], np.nan)
    return jax.tree.map(blank, normal), answered


def _not_normal(
    found: Solution, noises: NDArray, edges: NDArray | None, options: Options
) -> Predictive:
    """Bins hold exact probabilities here, and change no summary."""
    # A linear kernel knows f at the origin exactly, and quadrature needs a width.
    variance = np.where(found.variance == 0, 1e-200, found.variance)
    f, answered = _known(Normal(found.mean, variance))
    f = Normal(f.mean[:, 0], f.variance[:, 0])
    distribution, binned = averaged(options.likelihood, f, noises[:, 0]), None
    if edges is not None:
        with sharding.float64_on_host():
            binned = jax.device_get(_integrate(distribution, edges))
    unbounded = np.full(len(answered), np.inf), np.zeros_like(answered)
    counts, converged = (found.depth, found.layers), found.settled & answered
    return Predictive(
        distribution, False, answered, *unbounded, *counts, converged, binned
    )


def predictive(
    found: Solution,
    noises: NDArray,
    shares: Shares,
    edges: NDArray | None,
    options: Options,
) -> Predictive:
    """`noises` is the scale of each label's noise, [q or 1, settings]."""
    if not (options.latent or options.likelihood == likelihoods.NORMAL):
        return _not_normal(found, noises, edges, options)
    noises = noises * (not options.latent)
    with np.errstate(all="ignore"):
        parts = likelihoods.NORMAL.predictive(
            Normal(found.mean, found.variance), noises
        )
    parts, answered = _known(parts)
    distribution: Any = Normal(parts.mean[:, 0], parts.variance[:, 0])
    if noises.shape[1] > 1:
        weights = shares.weights[shares.kept] / shares.weights.sum()
        distribution = Mixture(np.tile(weights, (len(answered), 1)), parts)
    is_held = answered
    if edges is not None:
        with sharding.float64_on_host():
            distribution = jax.device_get(_bin_head(distribution, edges))
        is_held = answered & (distribution.outside <= OUTSIDE)
        answered = answered & (distribution.outside <= 0.5)

    mean, sd = (
        np.where(answered, a, np.nan) for a in moments(distribution, options.log)
    )
    error = certifying.bound(
        mean, sd**2, parts, found.errors, shares, noises**2, options.log
    )
    is_close = is_held & (error <= options.tolerance)
    result = Predictive(
        distribution, options.log, answered, error, is_close, found.depth, found.layers
    )
    if options.certifies:
        return result
    converged = is_close if found.settled is None else found.settled & answered
    unbounded = {
        "error": np.full(len(error), np.inf),
        "certified": np.zeros_like(answered),
    }
    return dataclasses.replace(result, converged=converged, **unbounded)  # type: ignore[arg-type]
