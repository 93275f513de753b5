"""From a solver's f, in the table's own units, to what a user gets, with its bound."""

import functools
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl import bins
from ppd_icl.bounds import MomentErrors
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.likelihoods.record import Likelihood
from ppd_icl.predictor.model import Target
from ppd_icl.predictor.plain.spec import PlainSpec
from ppd_icl.predictor.predictive import OUTSIDE, Predictive, integrated, moments
from ppd_icl.solvers.mixture import Shares
from ppd_icl.solvers.solver import Solution
from ppd_icl.support import sharding
from ppd_icl.transformer.bin_head import bin_head

_bin_head = jax.jit(bin_head)
_average = jax.jit(Likelihood.predictive, static_argnums=0)


def averaged(likelihood: Likelihood, f: Normal, noise: NDArray) -> Any:
    """`Likelihood.predictive` in float64, as NumPy arrays."""
    with sharding.float64_on_host():
        return jax.device_get(_average(likelihood, f, noise))


def _known(normal: Normal) -> tuple[Normal, NDArray]:
    """The normals, with NaN for a query with an unsound part; and which are sound."""
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(normal.mean + normal.variance)
    answered = (is_finite & (normal.variance > 0)).all(-1)
    blank = functools.partial(np.where, ~answered[..., None], np.nan)
    return jax.tree.map(blank, normal), answered


def _exponentiated(parts: Normal, errors: MomentErrors) -> tuple[Normal, MomentErrors]:
    """The moments of exp(y). Both are convex and rising in μ and in τ."""

    def lognormal(mu: NDArray, tau: NDArray) -> tuple[NDArray, NDArray]:
        return np.exp(mu + tau / 2), np.expm1(tau) * np.exp(2 * mu + tau)

    here = lognormal(parts.mean, parts.variance)
    above = lognormal(parts.mean + errors.mean, parts.variance + errors.variance)
    return Normal(*here), MomentErrors(*np.subtract(above, here))


def _bound(
    mean: NDArray,
    variance: NDArray,
    parts: Normal,
    errors: MomentErrors,
    shares: Shares,
    noise: NDArray,
    log: bool,
) -> NDArray:
    """The returned mean's error in sd, or the variance's relative error.

    Bins need no term of their own, since they are part of the gap between the returned
    moments and those of the parts.

    Args:
      parts, errors: [q, settings] or [q, k, settings], for y, or for log y under `log`.
      noise: a variance that no part's can be below.
    """
    with np.errstate(all="ignore"):
        # Putting the units back rounds once more.
        errors = errors._replace(mean=errors.mean + 2 * np.spacing(abs(parts.mean)))
        least = np.maximum(parts.variance - errors.variance, noise)
        if log:
            least = np.expm1(least) * np.exp(2 * (parts.mean - errors.mean) + least)
            parts, errors = _exponentiated(parts, errors)
        w, doubt = shares.weights / shares.weights.sum(), shares.errors
        centre = parts.mean @ w
        offset = parts.mean - centre[..., None]
        second = parts.variance + offset**2
        spread = second @ w

        shift = errors.mean @ (w + doubt) + abs(offset) @ doubt
        slack = errors.variance @ (w + doubt)
        if len(w) > 1:  # The parts can move apart, and their weights can change.
            slack += (errors.mean * (2 * abs(offset) + errors.mean)) @ (w + doubt)
            slack += abs(second - spread[..., None]) @ doubt + shift**2
        least = np.maximum(spread - slack, least.min(-1))
        error = np.maximum(
            (abs(mean - centre) + shift) / np.sqrt(least),
            (abs(variance - spread) + slack) / least,
        )
    return np.where(np.isnan(error), np.inf, error)


def share_of_tolerance(prior_sd: float, target: Target, is_mixed: bool) -> float:
    """How much of the tolerance the solver may use, for `_bound` to stay within it."""
    sd = min(prior_sd, 3.0) * target.log
    factors = 1 + 2 * sd + 2 * sd**2, 4 if is_mixed else 1, 2 if target.bins else 1
    return 1 / math.prod(factors)


def _not_normal(
    found: Solution, noises: NDArray, edges: NDArray | None, target: Target
) -> Predictive:
    """The answers under another likelihood. Their bins change no summary."""
    # A linear kernel knows f at the origin exactly, and quadrature needs a width.
    variance = np.where(found.variance == 0, 1e-200, found.variance)
    f, answered = _known(Normal(found.mean, variance))
    f = Normal(f.mean[:, 0], f.variance[:, 0])
    distribution = averaged(target.likelihood, f, noises[:, 0])
    binned = integrated(distribution, edges)
    progress = found.depth, found.layers, found.settled
    return Predictive.unbounded(distribution, target.log, answered, *progress, binned)


def predictive(
    found: Solution,
    noises: NDArray,
    shares: Shares,
    edges: NDArray | None,
    spec: PlainSpec,
    own: bins.Binned | None = None,
) -> Predictive:
    """What a user gets for each query, with the bound on its error.

    Args:
      found: f in the table's units, [q, settings], or [q, k, settings] for k targets.
      noises: the scale of each label's noise, which broadcasts with them.
      shares: of those settings.
      own: a network's own bins, which are then the answer.
    """
    if not (target := spec.target).is_normal:
        return _not_normal(found, noises, edges, target)
    noises = noises * (not target.latent)
    with np.errstate(all="ignore"):
        parts, answered = _known(Normal(found.mean, found.variance + noises**2))
    distribution: Any = Normal(parts.mean[..., 0], parts.variance[..., 0])
    if noises.shape[-1] > 1:
        weights = shares.weights / shares.weights.sum()
        distribution = Mixture(np.tile(weights, (len(answered), 1)), parts)
    is_held, binned = answered, None
    if own is not None:
        distribution, binned = own, integrated(own, edges)
    elif edges is not None:
        with sharding.float64_on_host():
            distribution = jax.device_get(_bin_head(distribution, edges))
        is_held = answered & (distribution.outside <= OUTSIDE)
        answered = answered & (distribution.outside <= 0.5)

    mean, sd = (
        np.where(answered, a, np.nan) for a in moments(distribution, target.log)
    )
    error = _bound(mean, sd**2, parts, found.errors, shares, noises**2, target.log)
    is_close = is_held & (error <= spec.tolerance)
    own_parts, counts = (
        (distribution, target.log, answered),
        (found.depth, found.layers),
    )
    if spec.certifies:
        return Predictive(*own_parts, error, is_close, *counts, binned=binned)
    converged = is_close if found.settled is None else found.settled
    return Predictive.unbounded(*own_parts, *counts, converged, binned)
