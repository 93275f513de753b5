"""From a solver's bounds on f to one bound on the numbers that a user receives."""

import numpy as np
from numpy.typing import NDArray

from ppd_icl.bounds import MomentErrors
from ppd_icl.distributions import Normal
from ppd_icl.solvers.solver import Shares


def _exponentiated(parts: Normal, errors: MomentErrors) -> tuple[Normal, MomentErrors]:
    """The moments of exp(y). Both are convex and rising in μ and in τ."""

    def lognormal(mu: NDArray, tau: NDArray) -> tuple[NDArray, NDArray]:
        return np.exp(mu + tau / 2), np.expm1(tau) * np.exp(2 * mu + tau)

    here = lognormal(parts.mean, parts.variance)
    above = lognormal(parts.mean + errors.mean, parts.variance + errors.variance)
    return Normal(*here), MomentErrors(*np.subtract(above, here))


def bound(
    mean: NDArray,
    variance: NDArray,
    parts: Normal,
    errors: MomentErrors,
    shares: Shares,
    noise: NDArray,
    log: bool,
) -> NDArray:
    """The returned mean's error in sd, or the variance's relative error; [q].

    Bins need no term of their own, since they are part of the gap between the returned
    moments and those of the parts.

    Args:
      parts, errors: [q, settings], for y, or for log y under `log`.
      noise: a variance that no part's can be below, [q or 1, settings].
    """
    with np.errstate(all="ignore"):
        # Putting the units back rounds once more.
        errors = errors._replace(mean=errors.mean + 2 * np.spacing(abs(parts.mean)))
        least = np.maximum(parts.variance - errors.variance, noise)
        if log:
            least = np.expm1(least) * np.exp(2 * (parts.mean - errors.mean) + least)
            parts, errors = _exponentiated(parts, errors)
        w, doubt = shares.weights[shares.kept], shares.errors[shares.kept]
        w = w / w.sum()
        centre = parts.mean @ w
        offset = parts.mean - centre[:, None]
        second = parts.variance + offset**2
        spread = second @ w

        shift = errors.mean @ (w + doubt) + abs(offset) @ doubt
        slack = errors.variance @ (w + doubt)
        if len(w) > 1:  # The parts can move apart, and their weights can change.
            slack += (errors.mean * (2 * abs(offset) + errors.mean)) @ (w + doubt)
            slack += abs(second - spread[:, None]) @ doubt + shift**2
        least = np.maximum(spread - slack, least.min(1))
        error = np.maximum(
            (abs(mean - centre) + shift) / np.sqrt(least),
            (abs(variance - spread) + slack) / least,
        )
    return np.where(np.isnan(error), np.inf, error)


def share_of_tolerance(prior_sd: float, log: bool, mixed: bool, binned: bool) -> float:
    """How much of the tolerance the solver may use, so that `bound` stays within it."""
    sd = min(prior_sd, 3.0) * log
    return 1 / ((1 + 2 * sd + 2 * sd**2) * (4 if mixed else 1) * (2 if binned else 1))
