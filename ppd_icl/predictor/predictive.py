"""A predictive distribution in a table's own units, as NumPy arrays."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ppd_icl.bins import Binned, integrate
from ppd_icl.distributions import Normal
from ppd_icl.errors import require, warn
from ppd_icl.support import sharding

# A query's bins may miss this much mass before its answer is uncertified.
OUTSIDE = 0.01

_CRPS_LEVELS = (np.arange(400) + 0.5) / 400


_integrate = jax.jit(integrate)


@functools.partial(jax.jit, static_argnums=1)
def _call(distribution: Any, name: str, *arguments: Any) -> Any:
    member = getattr(distribution, name)
    return member(*arguments) if arguments else member


def _member(distribution: Any, name: str, *arguments: Any) -> NDArray:
    if (stored := vars(distribution).get(name)) is not None:
        return stored
    if getattr(distribution, "runs_in_numpy", False):  # It then compiles nothing.
        member = getattr(distribution, name)
        return member(*arguments) if arguments else member
    with sharding.float64_on_host():
        return np.asarray(_call(distribution, name, *arguments))


def _mean(distribution: Any, log: bool) -> NDArray:
    return _member(distribution, "mgf", 1.0) if log else _member(distribution, "mean")


def integrated(distribution: Any, edges: NDArray | None) -> Binned | None:
    """A distribution's exact probabilities between these edges, if there are any."""
    if edges is None:
        return None
    with sharding.float64_on_host():
        return jax.device_get(_integrate(distribution, edges))


def moments(distribution: Any, log: bool) -> tuple[NDArray, NDArray]:
    """The mean and the sd of y, from the distribution of y or of log y."""
    mean = _mean(distribution, log)
    with np.errstate(invalid="ignore", over="ignore"):
        if not log:
            return mean, np.sqrt(_member(distribution, "variance"))
        if isinstance(distribution, Normal):  # Keeps the digits of a small τ.
            return mean, mean * np.sqrt(np.expm1(distribution.variance))
        return mean, np.sqrt(_member(distribution, "mgf", 2.0) - mean**2)


@dataclasses.dataclass(frozen=True)
class Predictive:
    """A predictive distribution for each of q queries, in the target's own units.

    Attributes and summaries are NumPy arrays of shape [q], unless they say otherwise.
    With k targets they are [q, k], apart from `depth` and `layers`.

    Attributes:
      distribution: of y, or of log y if `log`.
      log: whether the model has the log transform.
      answered: False where there is no answer, and every summary is NaN.
      error: a bound on `mean`'s error in sd, and on the variance's relative error.
      certified: the answer is within tolerance of the exact GP's, and at most 1% lies
        outside any bins. `cross_validate` tests whether that GP suits the data.
      depth: kernel-attention layers used; 0 for the closed form.
      layers: all layers used.
      converged: with neighbours, no closed form or `empirical_bayes`, nothing is
        certified, and `error` is infinite. This then says that the solver finished, or
        that the fit in the layers converged. Otherwise None.
      binned: the bins, where they are not the `distribution` itself.
      beyond: the query lies far outside the rows, and the model has no trend; or None.
    """

    distribution: Any
    log: bool
    answered: NDArray
    error: NDArray
    certified: NDArray
    depth: NDArray
    layers: NDArray
    converged: NDArray | None = None
    binned: Binned | None = None
    beyond: NDArray | None = None

    @classmethod
    def unbounded(
        cls,
        distribution: Any,
        log: bool,
        answered: NDArray,
        depth: NDArray,
        layers: NDArray,
        converged: NDArray | bool,
        binned: Binned | None = None,
    ) -> "Predictive":
        """A `Predictive` whose `error` is infinite, so that nothing is certified."""
        bounds = np.full(answered.shape, np.inf), np.zeros_like(answered)
        counts, converged = (depth, layers), converged & answered
        return cls(distribution, log, answered, *bounds, *counts, converged, binned)

    def by_target(self) -> list["Predictive"]:
        """A `Predictive` for each target, in their order."""
        if self.answered.ndim == 1:
            return [self]
        own = {
            k: v for k, v in vars(self).items() if k not in ("log", "depth", "layers")
        }
        return [
            dataclasses.replace(self, **jax.tree.map(lambda a, j=j: a[:, j], own))
            for j in range(self.answered.shape[1])
        ]

    def _shown(self, values: NDArray) -> NDArray:
        return np.where(self.answered.T, values.T, np.nan).T

    def _get(self, name: str, argument: ArrayLike) -> NDArray:
        each = np.broadcast_to(np.asarray(argument, float), self.answered.shape)
        return self._shown(_member(self.distribution, name, each))

    def _inner(self, y: ArrayLike) -> NDArray:
        y = np.asarray(y, float)
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(y, 0)) if self.log else y

    @property
    def mean(self) -> NDArray:
        """The mean. Under the log transform it is E y, and not exp(E log y).

        With both that transform and Student-t noise it is infinite. The mean and the sd
        are then those of the central 99% of the distribution.
        """
        return self._shown(_mean(self.distribution, self.log))

    @property
    def sd(self) -> NDArray:
        """The standard deviation, with the noise unless the model is `latent`."""
        return self._shown(moments(self.distribution, self.log)[1])

    def quantile(self, level: ArrayLike) -> NDArray:
        """The least y with P(Y ≤ y) ≥ level.

        Args:
          level: a probability from 0 to 1, or one for each query.
        """
        level = np.asarray(level, float)
        require(
            np.all((level >= 0) & (level <= 1)),
            "a quantile's level must lie between 0 and 1; write 5% as 0.05",
        )
        values = self._get("quantile", level)
        return np.exp(values) if self.log else values

    def cdf(self, y: ArrayLike) -> NDArray:
        """P(Y ≤ y).

        Args:
          y: in the target's units: one number, or one for each query.
        """
        return self._get("cdf", self._inner(y))

    def exceeds(self, y: ArrayLike) -> NDArray:
        """P(Y > y), which stays accurate in the upper tail.

        Args:
          y: in the target's units: one number, or one for each query.
        """
        return self._get("survival", self._inner(y))

    def log_density(self, y: ArrayLike) -> NDArray:
        """The natural log of the density at y, or of the probability of a point mass.

        Args:
          y: in the target's units: one number, or one for each query.
        """
        inner = self._inner(y)
        jacobian = np.where(np.isfinite(inner), inner, 0) if self.log else 0
        return self._get("log_density", inner) - jacobian

    def crps(self, y: ArrayLike) -> NDArray:
        """The continuous ranked probability score, in y's units. Lower is better.

        Where there is no formula, it is twice the mean of 400 quantile losses.

        Args:
          y: in the target's units: one number, or one for each query.
        """
        if not self.log and hasattr(self.distribution, "crps"):
            return self._get("crps", y)
        misses = ((np.asarray(y) - self.quantile(p), p) for p in _CRPS_LEVELS)
        return 2 * np.mean([miss * (p - (miss < 0)) for miss, p in misses], 0)

    def sample(self, count: int, seed: int = 0) -> NDArray:
        """Draws, [count, q]. They are independent; `sample_y` gives joint ones.

        Args:
          count: how many to draw for each query.
          seed: of the random numbers.
        """
        levels = np.random.default_rng(seed).random((count, *self.answered.shape))
        return np.array([self.quantile(row) for row in levels])

    def _binned(self) -> Binned:
        binned = self.binned or self.distribution
        require(isinstance(binned, Binned), "there are no bins; set `bins`")
        return binned

    @property
    def edges(self) -> NDArray:
        """The edges of the C bins, [C + 1]. It needs `bins`."""
        edges = self._binned().edges
        return np.exp(edges) if self.log else edges

    @property
    def probabilities(self) -> NDArray:
        """The probability of each bin, [q, C]. It needs `bins`."""
        return self._shown(np.exp(self._binned().log_probabilities))

    @property
    def outside(self) -> NDArray:
        """The probability that lies beyond the bins. It needs `bins`."""
        return self._binned().outside

    def summary(self) -> pd.DataFrame:
        """The `mean`, and the 5% and 95% quantiles as `low` and `high`.

        For two classes all three are of the probability of a 1. With several targets,
        the columns have each one's place as their first level.
        """
        if self.answered.ndim > 1:
            each = [part.summary() for part in self.by_target()]
            return pd.concat(each, axis=1, keys=range(len(each)))
        if hasattr(self.distribution, "band"):
            low, high = self._shown(self.distribution.band).T
        else:
            low, high = self.quantile(0.05), self.quantile(0.95)
        return pd.DataFrame({"mean": self.mean, "low": low, "high": high})

    def _is_all_tail(self) -> NDArray:
        """Whether the mean is over twice the 99% quantile, and for counts over 1."""
        own = self.distribution
        is_count = getattr(own, "is_count", False)
        # No lognormal with a smaller variance is so skewed.
        is_lognormal = self.log and isinstance(own, Normal)
        if not (is_count or self.log) or (
            is_lognormal and not np.any(own.variance > 9)
        ):
            return np.zeros_like(self.answered)
        mean = self.mean
        return (mean > is_count) & (self.cdf(np.minimum(mean, 1e300) / 2) > 0.99)

    def doubts(self, among: NDArray | bool = True) -> collections.Counter[str]:
        """How many of these queries have each problem; see `warn_of`."""
        cut = np.zeros_like(self.answered)
        if self.binned or isinstance(self.distribution, Binned):
            cut = self.outside > OUTSIDE
        kind, is_done = "uncertified", self.certified
        if self.converged is not None:
            kind, is_done = "unconverged", self.converged
        kinds = {
            "queries": np.ones_like(cut),
            "cut": cut,
            "diverged": ~self.answered & ~cut,
            kind: self.answered & ~is_done & ~cut,
            "tail": self._is_all_tail(),
            "beyond": np.zeros_like(cut) if self.beyond is None else self.beyond,
        }
        each = {k: holds.reshape(len(cut), -1).any(1) for k, holds in kinds.items()}
        counts = {name: int(np.sum(holds & among)) for name, holds in each.items()}
        return +collections.Counter(counts)


def class_summary(probabilities: NDArray, y: NDArray) -> pd.DataFrame:
    """The scores of the classes' probabilities, [q, C], for the true places y.

    `mean` is the probability of one event, and `observed` is 1 where it came about. Of
    two classes that event is the second, and of more it is the likeliest. `brier` is
    half the squared error over all classes. A y that is NaN has no scores.
    """
    p, best = probabilities, probabilities.argmax(1)
    is_label = np.where(
        np.isnan(y[:, None]), np.nan, y[:, None] == np.arange(p.shape[1])
    )
    rows, event = np.arange(len(p)), best if p.shape[1] > 2 else 1
    with np.errstate(divide="ignore"):
        return pd.DataFrame(
            {
                "mean": p[rows, event],
                "observed": is_label[rows, event],
                "brier": np.sum((p - is_label) ** 2, 1) / 2,
                "log_score": -np.log(np.sum(p * is_label, 1)),
                "error": 1 - is_label[rows, best],
            }
        )


_DOUBTS = {
    "diverged": "have no answer, since the solver diverged or gave a variance ≤ 0; "
    "use the default construction, a smaller step or more depth",
    "uncertified": "are not certified to be within the tolerance of the exact GP; "
    "use the default construction, depth and precision, finer and wider bins or none, "
    "or a larger noise",
    "unconverged": "come from a solver that did not converge, and may be far off; use "
    "the default construction, depth and precision, finer bins or none, a larger "
    "noise, or a larger df",
    "tail": "have a mean that is all tail, at over twice their 99% quantile, since the "
    "rows say little of the logarithm there; use the quantiles, and not the mean or "
    "the sd",
    "beyond": "lie far beyond the rows, where this kernel falls back to the mean and "
    "its intervals may not hold; for a trend use kernel=linear+rbf, or --adaptive",
    "cut": "have over 1% of their mass outside the bins (over half, and results from "
    "the bins are left empty); widen the bin range",
}


def warn_of(counts: collections.Counter[str]) -> None:
    """Gives one warning for each kind of doubt that `Predictive.doubts` counted."""
    for kind in (kind for kind in _DOUBTS if counts[kind]):
        warn(f"{counts[kind]:,} of {counts['queries']:,} queries {_DOUBTS[kind]}")
