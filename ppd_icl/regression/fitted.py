"""A fitted table: rows, units and hyperparameters, and a solver that has read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import limits, solvers
from ppd_icl.bounds import MomentErrors
from ppd_icl.distributions import Mixture, Normal
from ppd_icl.kernels import GP
from ppd_icl.likelihoods import Likelihood
from ppd_icl.options import Options
from ppd_icl.regression import certifying
from ppd_icl.regression.joint import Joint
from ppd_icl.regression.predictive import OUTSIDE, Predictive
from ppd_icl.solvers.solver import Solution
from ppd_icl.transformer import head
from ppd_icl.units import Units

_bin_head, _covariance = jax.jit(head.bin_head), jax.jit(GP.covariance)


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

    def _prepare(self, earlier: solvers.Prepared | None = None) -> solvers.Prepared:
        options, gp = self.options, self.gps[0]
        sd = self.units.y_scale * np.hypot(gp.amplitude, gp.noise)
        share = certifying.share_of_tolerance(
            sd, options.log, len(self.gps) > 1, bool(options.bins)
        )
        options = dataclasses.replace(options, tolerance=share * options.tolerance)
        return solvers.Prepared(self.gps, self.x, self.y, options, earlier)

    @functools.cached_property
    def prepared(self) -> solvers.Prepared:
        return self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays; its first query prepares them again."""
        return {name: v for name, v in vars(self).items() if name != "prepared"}

    def grown(self, x: NDArray, y: NDArray, edges: NDArray | None) -> "Fitted":
        """For rows that begin with these, which the solver need not read again."""
        grown = dataclasses.replace(self, x=x, y=y, edges=edges)
        vars(grown)["prepared"] = grown._prepare(self.prepared)
        return grown

    def mixture_table(self) -> pd.DataFrame | None:
        """A mixture's settings in the data's own units, and their weights."""
        if len(weights := self.prepared.solver.shares.weights) == 1:
            return None
        return pd.DataFrame([self.units.own(gp) for gp in self.gps]).assign(
            weight=weights
        )

    def predict(
        self, queries: NDArray, advance: Callable[[int], Any] = lambda count: None
    ) -> Predictive:
        return self._predictive(
            self.prepared.answer(self.units.features(queries), advance)
        )

    def predict_joint(self, queries: NDArray) -> Joint:
        limits.check_joint(len(queries))
        self.options.check_joint()
        x, [gp] = self.units.features(queries), self.gps
        found = self.prepared.answer(x, joint=True)
        assert found.factors is not None
        with jax.enable_x64(True):
            prior = np.asarray(_covariance(gp, x, x))
        left, right = (factor.astype(float) for factor in found.factors)
        with np.errstate(all="ignore"):  # A query with no answer is NaN already.
            covariance = self.units.y_scale**2 * (prior - left @ right.T)
        return Joint.of(self._predictive(found), covariance, self.options.tolerance)

    def _predictive(self, found: Solution) -> Predictive:
        shares, options = self.prepared.solver.shares, self.options
        centre, scale = self.units.y_centre, self.units.y_scale
        noises = scale * np.array([self.gps[h].noise for h in shares.kept])
        likelihood = Likelihood(noises**2 * (not options.latent))
        with np.errstate(all="ignore"):
            parts = likelihood.predictive(
                Normal(centre + scale * found.mean, scale**2 * found.variance)
            )
            errors = MomentErrors(
                scale * found.errors.mean, scale**2 * found.errors.variance
            )
            answered = (
                np.isfinite(parts.mean + parts.variance) & (parts.variance > 0)
            ).all(1)
        parts = jax.tree.map(lambda a: np.where(answered[:, None], a, np.nan), parts)
        distribution: Any = Normal(parts.mean[:, 0], parts.variance[:, 0])
        if len(noises) > 1:
            weights = shares.weights[shares.kept] / shares.weights.sum()
            distribution = Mixture(np.tile(weights, (len(answered), 1)), parts)
        is_held = answered
        if self.edges is not None:
            with jax.enable_x64(True):
                distribution = jax.device_get(_bin_head(distribution, self.edges))
            is_held = answered & (distribution.outside <= OUTSIDE)
            answered = answered & (distribution.outside <= 0.5)

        draft = Predictive(
            distribution,
            options.log,
            answered,
            answered,
            answered,
            found.depth,
            found.layers,
        )
        moments = draft.mean, draft.sd**2
        error = certifying.bound(
            *moments, parts, errors, shares, likelihood.variance, options.log
        )
        certified = is_held & (error <= options.tolerance)
        return dataclasses.replace(draft, error=error, certified=certified)
