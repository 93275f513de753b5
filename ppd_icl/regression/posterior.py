"""A fitted model: data, units and hyperparameters, from which queries are answered."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl.distributions import Mixture, Normal
from ppd_icl.kernels import GP
from ppd_icl.regression.passes import Answers
from ppd_icl.regression.predictive import OUTSIDE, Distribution, Predictive
from ppd_icl.regression.solve import Problem, Solver
from ppd_icl.regression.units import Units
from ppd_icl.transformer import head

# A setting lighter than this cannot move any digit that the tolerance covers.
_NEGLIGIBLE = 1e-10

_bin_head = jax.jit(head.bin_head)


@dataclasses.dataclass(frozen=True)
class Posterior:
    """Plain arrays, so it pickles and does not depend on the devices.

    Attributes:
      x, y, gps: in standard units; there are several GPs only in a mixture.
      edges: of the bins, in the target's units (after any log), or None.
    """

    units: Units
    x: NDArray
    y: NDArray
    gps: list[GP]
    weights: NDArray
    solver: Solver
    log: bool
    edges: NDArray | None

    def stream(
        self,
        batches: Iterable[NDArray],
        advance: Callable[[float], Any] = lambda count: None,
    ) -> Iterator[Predictive]:
        """One result for each batch of queries, in the table's own units."""
        kept = np.flatnonzero(self.weights > _NEGLIGIBLE).tolist()
        # A mixture rebuilds each pattern for each batch, to hold one at a time.
        only = self._problem(kept[0]) if len(kept) == 1 else None
        for batch in batches:
            queries = self.units.features(batch)
            parts = [
                (only or self._problem(h)).answer(
                    queries, lambda k: advance(k if only else k / len(kept))
                )
                for h in kept
            ]
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays, -1), *parts)
            yield self._predictive(stacked, self.weights[kept])

    def _problem(self, h: int) -> Problem:
        return Problem(self.gps[h], self.x, self.y, self.solver)

    def _predictive(self, found: Answers, weights: NDArray) -> Predictive:
        answered = np.asarray(~found.diverged.any(-1))
        centre, scale = self.units.y_centre, self.units.y_scale
        mean = np.where(answered[:, None], centre + scale * found.mean, np.nan)
        variance = np.where(answered[:, None], scale**2 * found.variance, np.nan)
        distribution: Distribution
        if len(weights) == 1:
            distribution = Normal(mean[:, 0], variance[:, 0])
        else:
            each = np.tile(weights / weights.sum(), (len(mean), 1))
            distribution = Mixture(each, Normal(mean, variance))

        error = found.error.max(-1)
        certified = answered & (error <= self.solver.tolerance)
        if self.edges is not None:
            with jax.enable_x64(True):
                distribution = jax.device_get(_bin_head(distribution, self.edges))
            outside = distribution.outside  # type: ignore[union-attr]
            answered, certified = (
                answered & (outside <= 0.5),
                certified & (outside <= OUTSIDE),
            )
        depth, layers = found.depth.max(-1), found.layers.max(-1)
        return Predictive(
            distribution, self.log, answered, error, certified, depth, layers
        )


def default_range(y: NDArray, gps: list[GP], amplitude_given: bool) -> NDArray:
    """The labels and the prior mean, and four sd beyond. It never sees a query.

    A fitted amplitude far above the data's spread stands for a trend, and is not
    allowed to make the bins coarse.
    """
    amplitude = gps[0].amplitude if amplitude_given else min(gps[0].amplitude, 2.0)
    margin = 4 * np.hypot(amplitude, max(gp.noise for gp in gps))
    return np.array([min(y.min(), 0) - margin, max(y.max(), 0) + margin])
