"""A fitted table: rows, units and hyperparameters, and a solver that has read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from ppd_icl import kernels
from ppd_icl.bins import Binned
from ppd_icl.bounds import MomentErrors
from ppd_icl.errors import require
from ppd_icl.estimators import answers, diagnostics, hyperparameters, observed
from ppd_icl.estimators.bin_range import bin_edges
from ppd_icl.estimators.joint import Joint
from ppd_icl.estimators.observed import Observed
from ppd_icl.estimators.options import Options
from ppd_icl.estimators.predictive import Predictive
from ppd_icl.estimators.prepared import Prepared
from ppd_icl.kernels import GP, formula
from ppd_icl.likelihoods import survey
from ppd_icl.solvers import network
from ppd_icl.solvers.solver import Solution
from ppd_icl.support import limits, sharding
from ppd_icl.tables.schema import Features
from ppd_icl.tables.units import Units, is_constant, measure
from ppd_icl.tasks import Context

_covariance = jax.jit(GP.covariance)


@dataclasses.dataclass(frozen=True)
class Fitted:
    """Answers queries in the table's own units.

    Attributes:
      rows, gps: in standard units; there are several GPs only in a mixture.
      hyperparameters: by name, in the table's units, which are the first target's.
      edges: of the bins, in the target's units (after any log), or None.
    """

    options: Options
    units: Units
    rows: Context
    gps: list[GP]
    hyperparameters: dict[str, Any]
    edges: NDArray | None

    def _prepare(self, earlier: Prepared | None = None) -> Prepared:
        options, gp = self.options, self.gps[0]
        sd = np.max(self.units.y_scales) * np.hypot(gp.amplitude, gp.noise)
        share = answers.share_of_tolerance(
            sd, options.log, len(self.gps) > 1, bool(options.bins)
        )
        if not options.approximates:
            options = dataclasses.replace(options, tolerance=share * options.tolerance)
        return Prepared(self.gps, self.rows, options, earlier)

    @functools.cached_property
    def prepared(self) -> Prepared:
        return self._prepare()

    @functools.cached_property
    def functions(self) -> dict[Any, Any]:
        """What `in_jax` has made of it, on first use."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no device arrays; its first query prepares them again."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}

    def _with_edges(self) -> "Fitted":
        if not self.options.bins:
            return self
        edges = bin_edges(self.options, self.units, self.rows, self.gps)
        return dataclasses.replace(self, edges=edges)

    @property
    def prior_mean(self) -> Any:
        """With the estimate, where one is made for all queries."""
        if not self.options.estimates_mean or self.options.neighbors:
            return self.units.y_centre
        x, kernel = self.rows.x[:1], self.gps[0].kernel
        alone = kernel.last_alone(x.shape[1])  # type: ignore[attr-defined]
        return self.in_units(self.prepared.answer(x * alone)).mean[0, ..., 0][()]

    def mixture_table(self) -> pd.DataFrame | None:
        """A mixture's settings in the data's own units, and their weights."""
        if len(weights := self.prepared.reading.shares.weights) == 1:
            return None
        settings = pd.DataFrame([self.units.own(gp) for gp in self.gps])
        return settings.assign(weight=weights)

    def in_units(self, found: Solution) -> Solution:
        """In the targets' units, and with no axis for them if there is only one."""
        centre, scale = (
            np.c_[np.ravel(a)] for a in (self.units.y_centre, self.units.y_scales)
        )
        in_mean, in_variance = found.errors
        with np.errstate(all="ignore"):
            errors = MomentErrors(scale * in_mean, scale**2 * in_variance)
            own = centre + scale * found.mean, scale**2 * found.variance, errors
        if self.rows.y.ndim == 1:
            own = jax.tree.map(lambda a: a[:, 0], own)
        return found._replace(mean=own[0], variance=own[1], errors=own[2])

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
            covariance = np.multiply.outer(
                prior - left @ right.T, self.units.y_scales**2
            )
        return Joint.of(self._predictive(found), covariance, self.options.tolerance)

    def _predictive(
        self, found: Solution, noise_sd: Any = 0.0, exposure: Any = 1.0
    ) -> Predictive:
        reading, options, found = (
            self.prepared.reading,
            self.options,
            self.in_units(found),
        )
        each_query = (-1,) + (1,) * self.rows.y.ndim
        with np.errstate(all="ignore"):
            found = found._replace(
                mean=found.mean + np.log(np.reshape(exposure, each_query))
            )
        noises = [self.gps[h].noise for h in reading.kept]
        noises, bars = (
            np.multiply.outer(self.units.y_scales, noises),
            np.reshape(noise_sd, each_query),
        )
        if options.log and bars.any():
            bars = observed.log_bars(bars, np.exp(found.mean))
        shares = jax.tree.map(lambda a: a[reading.kept], reading.shares)
        own = None
        if options.model and options.scaling and found.log_probabilities is not None:
            *_, gain, level = options.scaling
            edges = (np.asarray(options.model.edges, float) - level) / gain
            edges = self.units.y_centre + self.units.y_scale * edges
            log_p = special.log_softmax(found.log_probabilities.astype(float), 1)
            own = Binned(edges, log_p, np.zeros(len(log_p)))
        noises = np.hypot(noises, bars)
        return answers.predictive(found, noises, shares, self.edges, options, own)


def fit_table(
    data: Observed,
    features: Features,
    options: Options,
    known: dict[str, Any] | None,
    earlier: dict[str, Any] | None = None,
) -> Fitted:
    """`known` are these rows' hyperparameters, and `earlier` ones to start from."""
    if model := options.model:
        d, width = model.architecture.tasks.d, features.width + options.lonlat
        require(
            d == width,
            f"the checkpoint takes {d} features and the data have {width}; train "
            f"one with d={width}",
        )
    if not options.likelihood.support and data.y.ndim == 1:
        labels = data.y, options.noise, options.latent
        likelihood = survey.with_support(options.likelihood, *labels)
        options = dataclasses.replace(options, likelihood=likelihood)
    _check(data, options)
    units, spread = _units(data, features, options)
    kernel = hyperparameters.Kernel.of(features, units, options)
    rows, is_new = _standard(data, units, options), known is None
    if known is None:
        given = units, spread, options, earlier or {}
        known = hyperparameters.find(kernel, rows, *given)
    else:
        hyperparameters.check(kernel, known, options)
    gp, lift = kernel.gp(known, options)
    if lift or "prior_mean" in known:
        centre = float(known["prior_mean"]) if "prior_mean" in known else units.y_centre
        units = dataclasses.replace(units, y_centre=centre, lift=lift)
        rows = _standard(data, units, options)
    gps = (
        hyperparameters.grid(gp, len(rows.y), units, options)
        if options.construction.mixes
        else [gp]
    )
    if model:
        diagnostics.warn_outside_training(model, gp, rows.x, options.neighbors)
    if model and options.has_network:
        options = dataclasses.replace(options, scaling=network.scaling(model, gp, rows))
    if is_new and options.has_closed_form:
        diagnostics.warn_about_labels(data, features.names, gp, rows, options)
    if is_new and options.neighbors and not options.merges_repeats:
        diagnostics.warn_if_crowded(data.x, options.neighbors)
    if options.step and not options.normalize:  # Such a step has the units of 1/y².
        options = dataclasses.replace(options, step=options.step * units.y_scale**2)
    return Fitted(options, units, rows, gps, known, None)._with_edges()


def extend(fitted: Fitted, data: Observed, options: Options) -> Fitted:
    """For rows that begin with the fitted ones, at the same units and hyperparameters.

    Args:
      options: for all the rows, which may now be censored, or need neighbours.
    """
    kept = {
        name: getattr(fitted.options, name)
        for name in ("likelihood", "step", "scaling")
    }
    options = dataclasses.replace(options, **kept)
    _check(data, options)
    require(
        fitted.gps[0].noise or np.all(data.columns.get("noise_sd", 0) > 0),
        "noise is 0, and some new rows have no error bar above 0; give each one, or "
        "fit all the rows again",
    )
    rows = _standard(data, fitted.units, options)
    longer = dataclasses.replace(fitted, options=options, rows=rows)._with_edges()
    vars(longer)["prepared"] = longer._prepare(fitted.prepared)
    return longer


def _check(data: Observed, options: Options) -> None:
    observed.check_use(data.columns, options)
    if data.y.ndim > 1:
        options.check_several("noise_sd" in data.columns)
    if not options.has_closed_form:
        survey.check_labels(options.likelihood, data.y, data.rows)
    require(
        not options.log or (data.y > 0).all(),
        f"the log transform needs a positive target, and {np.sum(data.y <= 0)} values "
        "are not; remove them, or leave the transform out",
    )


def _labels(data: Observed, options: Options) -> NDArray:
    return np.log(data.y) if options.log else data.y


def _units(data: Observed, features: Features, options: Options) -> tuple[Units, float]:
    """Also about how much f varies, in those units."""
    # A given prior mean is the function's value at the origin, if there is one.
    centre = kernels.traits(options.kernel).is_stationary or options.prior_mean is None
    centre |= not formula.is_plain(options.terms)
    y, mean, scale = _labels(data, options), options.prior_mean, options.amplitude
    spread = 1.0
    if not options.has_closed_form:
        offset = np.log(data.columns.get("exposure", 1))
        middle, spread = survey.rough_f(options.likelihood, y, offset)
        mean = middle if mean is None else mean
        spread = np.hypot(spread, middle - mean)
        # Only additive noise lets the labels change their units with f.
        scale, spread = (spread, 1.0) if options.likelihood.additive else (1.0, spread)
    is_given = options.noise is not None or "noise_sd" in data.columns
    layout = list(features.schema.levels), options.anisotropy != "axes", is_given
    return measure(data.x, y, mean, scale, features.lonlat, centre, *layout), spread


def _standard(data: Observed, units: Units, options: Options) -> Context:
    """In standard units, with the columns as the fields of an `Observation`."""
    y, columns, extra = _labels(data, options), data.columns, {}
    if options.likelihood.additive:
        y = units.labels(y) * ~is_constant(np.concatenate([y, [units.y_centre]]))
    else:
        extra["offset"] = units.y_centre + np.log(columns.get("exposure", 1 + 0 * y))
    if "noise_sd" in columns:
        require(
            np.all(units.ratios == 1),
            "these targets were fitted each on its own scale, and cannot share error "
            "bars; fit again, with noise_sd",
        )
        bars = columns["noise_sd"]
        extra["error_bar"] = (
            observed.log_bars(bars, data.y) if options.log else bars
        ) / units.y_scale
    if data.is_censored:
        extra["censored"] = columns["censored"]
    return Context(units.features(data.x), y, None, extra)
