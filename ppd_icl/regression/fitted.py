"""A fitted table: rows, units and hyperparameters, and a solver that has read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import solvers
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.kernels import GP
from ppd_icl.likelihoods import Likelihood
from ppd_icl.options import Options
from ppd_icl.regression.predictive import OUTSIDE, Predictive
from ppd_icl.transformer import head
from ppd_icl.units import Units

_bin_head = jax.jit(head.bin_head)


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Answers queries in the table's own units.

    Attributes:
      x, y, gps: in standard units; there are several GPs only in a mixture.
      hyperparameters: by name, in the table's units.
      edges: of the bins, in the target's units (after any log), or None.
    """

    options: Options
    units: Units
    x: NDArray
    y: NDArray
    gps: list[GP]
    hyperparameters: dict[str, Any]
    edges: NDArray | None

    @functools.cached_property
    def prepared(self) -> solvers.Prepared:
        return solvers.Prepared(self.gps, self.x, self.y, self.options)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays; its first query prepares them again."""
        return {name: v for name, v in vars(self).items() if name != "prepared"}

    def mixture_table(self) -> pd.DataFrame | None:
        """A mixture's settings in the data's own units, and their weights."""
        weights = self.prepared.solver.weights
        table = pd.DataFrame([self.units.own(gp) for gp in self.gps])
        return table.assign(weight=weights) if len(weights) > 1 else None

    def predict(
        self, queries: NDArray, advance: Callable[[int], Any] = lambda count: None
    ) -> Predictive:
        found = self.prepared.answer(self.units.features(queries), advance)
        weights = self.prepared.solver.weights
        noises = np.array([gp.noise for gp in self.gps])[weights > 0]
        likelihood = Likelihood(0 if self.options.latent else noises**2)
        parts = likelihood.predictive(Normal(found.mean, found.variance))
        answered = (
            np.isfinite(parts.mean + parts.variance) & (parts.variance > 0)
        ).all(1)
        centre, scale = self.units.y_centre, self.units.y_scale
        mean = np.where(answered[:, None], centre + scale * parts.mean, np.nan)
        variance = np.where(answered[:, None], scale**2 * parts.variance, np.nan)
        distribution: Any = Normal(mean[:, 0], variance[:, 0])
        if len(noises) > 1:
            each = np.tile(weights[weights > 0] / weights.sum(), (len(mean), 1))
            distribution = Mixture(each, Normal(mean, variance))

        error = found.error.max(1)
        certified = answered & (error <= self.options.tolerance)
        if self.edges is not None:
            with jax.enable_x64(True):
                distribution = jax.device_get(_bin_head(distribution, self.edges))
            answered &= distribution.outside <= 0.5
            certified &= distribution.outside <= OUTSIDE
        counts = found.depth, found.layers
        return Predictive(
            distribution, self.options.log, answered, error, certified, *counts
        )
