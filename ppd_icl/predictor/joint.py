"""Several queries together: their covariance, and draws of all of them at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from ppd_icl.errors import DivergenceError, require
from ppd_icl.predictor.predictive import Predictive
from ppd_icl.support import limits


def check_draws(count: object) -> None:
    """Refuses a number of joint draws that is no whole number within the limit."""
    require(
        isinstance(count, int | np.integer) and 1 <= count <= limits.MAX_DRAWS,
        f"cannot make {count} draws; ask for 1 to {limits.MAX_DRAWS:,}",
    )


class Joint(NamedTuple):
    """The distribution of q queries together.

    Attributes:
      inner: the covariance of y, or of log y; NaN where there is no answer. It is
        [q, q], or [q, q, k] for k targets, which are independent.
    """

    marginals: Predictive
    inner: NDArray
    tolerance: float

    @classmethod
    def of(cls, marginals: Predictive, latent: NDArray, tolerance: float) -> "Joint":
        """The labels' joint distribution, from the covariance of f between them."""
        inner, answered = (latent + latent.swapaxes(0, 1)) / 2, marginals.answered
        inner[np.diag_indices(len(inner))] = marginals.distribution.variance
        is_known = answered[:, None] & answered[None]
        return cls(marginals, np.where(is_known, inner, np.nan), tolerance)

    @property
    def covariance(self) -> NDArray:
        """The covariance of the labels, in their own units."""
        mean = self.marginals.mean
        return (
            mean[:, None] * mean[None] * np.expm1(self.inner)
            if self.marginals.log
            else self.inner
        )

    def sample(
        self, count: int, random_state: int | np.random.RandomState | None
    ) -> NDArray:
        """Joint draws, [queries, count], or [queries, targets, count]."""
        check_draws(count)
        if self.inner.ndim > 2:
            state, parts = check_random_state(random_state), self.marginals.by_target()
            each = (
                Joint(p, self.inner[..., j], self.tolerance)
                for j, p in enumerate(parts)
            )
            return np.stack([joint.sample(count, state) for joint in each], 1)
        known = self.marginals.answered
        inner = self.inner[np.ix_(known, known)]
        sd = np.sqrt(np.diag(inner))
        values, vectors = np.linalg.eigh(inner / np.outer(sd, sd))
        # Close queries make the matrix singular, and rounding then leaves eigenvalues
        # just below 0. They count as 0 only if no variance moves by the tolerance.
        if np.any(vectors**2 @ np.minimum(values, 0) < -self.tolerance):
            raise DivergenceError(
                "the covariance is too inexact to draw from; use precision=float64, an "
                "automatic depth, or a larger noise"
            )
        # The symmetric root is unique, so a seed gives the same draws from any solver.
        normals = check_random_state(random_state).standard_normal((count, len(sd))).T
        unit = (vectors * np.sqrt(np.maximum(values, 0))) @ (vectors.T @ normals)
        draws = np.full((len(known), count), np.nan)
        draws[known] = (
            self.marginals.distribution.mean[known, None] + sd[:, None] * unit
        )
        return np.exp(draws) if self.marginals.log else draws
