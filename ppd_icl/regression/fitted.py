"""A fitted table: rows, units and hyperparameters, and a solver that has read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import limits, sharding, solvers
from ppd_icl.bounds import MomentErrors
from ppd_icl.distributions import Normal
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.regression import certifying, labelling, observed
from ppd_icl.regression.joint import Joint
from ppd_icl.regression.predictive import Predictive
from ppd_icl.solvers.kriging import Kriged
from ppd_icl.solvers.solver import Solution
from ppd_icl.tasks import Context
from ppd_icl.units import Units

_covariance = jax.jit(GP.covariance)


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Answers queries in the table's own units.

    Attributes:
      rows, gps: in standard units; there are several GPs only in a mixture.
      hyperparameters: by name, in the table's units.
      edges: of the bins, in the target's units (after any log), or None.
    """

    options: Options
    units: Units
    rows: Context
    gps: list[GP]
    hyperparameters: dict[str, Any]
    edges: NDArray | None

    def _prepare(self, earlier: Any = None) -> solvers.Prepared | Kriged:
        options, gp = self.options, self.gps[0]
        sd = self.units.y_scale * np.hypot(gp.amplitude, gp.noise)
        share = certifying.share_of_tolerance(
            sd, options.log, len(self.gps) > 1, bool(options.bins)
        )
        if not options.approximates:
            options = dataclasses.replace(options, tolerance=share * options.tolerance)
        kind = Kriged if options.estimates_mean else solvers.Prepared
        return kind(self.gps, self.rows, options, earlier)

    @functools.cached_property
    def prepared(self) -> solvers.Prepared | Kriged:
        return self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays; its first query prepares them again."""
        return {name: v for name, v in vars(self).items() if name != "prepared"}

    def after(self, earlier: "Fitted") -> "Fitted":
        """Itself, prepared without reading again the rows that it begins with."""
        vars(self)["prepared"] = self._prepare(earlier.prepared)
        return self

    @property
    def prior_mean(self) -> float:
        """The estimate, where one is made for all queries."""
        shift = self.prepared.mean if isinstance(self.prepared, Kriged) else None
        return self.units.y_centre + self.units.y_scale * (shift or 0.0)

    def mixture_table(self) -> pd.DataFrame | None:
        """A mixture's settings in the data's own units, and their weights."""
        if len(weights := self.prepared.solver.shares.weights) == 1:
            return None
        return pd.DataFrame([self.units.own(gp) for gp in self.gps]).assign(
            weight=weights
        )

    def predict(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        **columns: NDArray,
    ) -> Predictive:
        """`columns` are any `noise_sd` and `exposure` of the labels to be predicted."""
        found = self.prepared.answer(self.units.features(queries), advance)
        return self._predictive(found, **columns)

    def predict_joint(self, queries: NDArray) -> Joint:
        limits.check_joint(len(queries))
        self.options.check_joint()
        x, [gp] = self.units.features(queries), self.gps
        found = self.prepared.answer(x, joint=True)
        assert found.factors is not None
        with sharding.float64_on_host():
            prior = np.asarray(_covariance(gp, x, x))
        left, right = (factor.astype(float) for factor in found.factors)
        with np.errstate(all="ignore"):  # A query with no answer is NaN already.
            covariance = self.units.y_scale**2 * (prior - left @ right.T)
        return Joint.of(self._predictive(found), covariance, self.options.tolerance)

    def _predictive(
        self, found: Solution, noise_sd: Any = 0.0, exposure: Any = 1.0
    ) -> Predictive:
        shares, options = self.prepared.solver.shares, self.options
        centre, scale = self.units.y_centre, self.units.y_scale
        with np.errstate(all="ignore"):
            mean = centre + scale * found.mean + np.log(np.c_[exposure])
            f = Normal(mean, scale**2 * found.variance)
            errors = MomentErrors(
                scale * found.errors.mean, scale**2 * found.errors.variance
            )
        noises = scale * np.array([self.gps[h].noise for h in shares.kept])
        bars = np.c_[noise_sd]
        if options.log and bars.any():
            bars = observed.log_bars(bars, np.exp(f.mean))
        noises = np.hypot(noises, bars)
        found = found._replace(mean=f.mean, variance=f.variance, errors=errors)
        return labelling.predictive(found, noises, shares, self.edges, options)
