"""From rows and options to a `Fitted`, in standard units."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.errors import require
from ppd_icl.gp import fit as gp_fit
from ppd_icl.gp import terms
from ppd_icl.likelihoods import survey
from ppd_icl.options import Options
from ppd_icl.regression import doubts, hyperparameters, observed
from ppd_icl.regression.edges import with_edges
from ppd_icl.regression.features import Features
from ppd_icl.regression.fitted import Fitted
from ppd_icl.regression.formulas import Bound
from ppd_icl.regression.observed import Observed
from ppd_icl.tasks import Context
from ppd_icl.units import Units, embedded_columns, is_constant, measure


def fit(
    data: Observed, features: Features, options: Options, known: dict[str, Any] | None
) -> Fitted:
    """`known` are hyperparameters from an earlier fit of these rows."""
    if model := options.model:
        d, width = model.architecture.tasks.d, features.width + options.lonlat
        require(
            d == width,
            f"the checkpoint takes {d} features and the data have {width}; train "
            f"one with d={width}",
        )
    likelihood = survey.with_support(
        options.likelihood, data.y, options.noise, options.latent
    )
    options = dataclasses.replace(options, likelihood=likelihood)
    _check(data, options)
    units, spread = _units(data, features, options)
    bound = (
        Bound(features.names, features.schema, units, options)
        if options.has_formula
        else None
    )
    rows, is_new = _standard(data, units, options), known is None
    names = _lengthscale_names(features.names, units)
    known = known or hyperparameters.find(rows, names, units, spread, options, bound)
    if "prior_mean" in known:
        units = dataclasses.replace(units, y_centre=float(known["prior_mean"]))
    if bound:
        units, gp = bound.lifted(known, units, rows.x[:1])
    else:
        given = {"noise": 1.0} | {k: v for k, v in known.items() if k != "prior_mean"}
        space = gp_fit.space_of(options.kernel, units.groups, units.standard(given))
        gp = gp_fit.unfitted(space).gp
    if bound or "prior_mean" in known:
        rows = _standard(data, units, options)
    gps = (
        hyperparameters.grid(gp, len(rows.y), units, options)
        if options.construction.mixes
        else [gp]
    )
    if model:
        doubts.warn_outside_training(model, gp, rows.x, options.neighbors)
    if is_new and options.has_closed_form:
        doubts.warn_about_labels(data, gp, rows, options)
    if options.step and not options.normalize:  # Such a step has the units of 1/y².
        options = dataclasses.replace(options, step=options.step * units.y_scale**2)
    return with_edges(Fitted(options, units, rows, gps, known, None))


def extend(fitted: Fitted, data: Observed, options: Options) -> Fitted:
    """For rows that begin with the fitted ones, at the same units and hyperparameters.

    Args:
      options: for all the rows, which may now be censored, or need neighbours.
    """
    kept = {name: getattr(fitted.options, name) for name in ("likelihood", "step")}
    options = dataclasses.replace(options, **kept)
    _check(data, options)
    rows = _standard(data, fitted.units, options)
    return with_edges(dataclasses.replace(fitted, options=options, rows=rows)).after(
        fitted
    )


def _check(data: Observed, options: Options) -> None:
    observed.check_use(data.columns, options)
    survey.check_labels(options.likelihood, data.y, data.rows)
    require(
        not options.log or (data.y > 0).all(),
        f"the log transform needs a positive target, and {np.sum(data.y <= 0)} values "
        "are not; remove them, or leave the transform out",
    )
    require(
        options.noise != 0 or np.all(data.columns.get("noise_sd", 0) > 0),
        "noise is 0, and some rows have no error bar above 0; use a positive number",
    )


def _labels(data: Observed, options: Options) -> NDArray:
    return np.log(data.y) if options.log else data.y


def _lengthscale_names(names: Sequence[str], units: Units) -> list[str]:
    owners = [units.groups[c[0]] for c in embedded_columns(len(names), units.lonlat)]
    return [
        names[owners.index(group)] if owners.count(group) == 1 else "distance"
        for group in range(len(units.x_scale))
    ]


def _units(data: Observed, features: Features, options: Options) -> tuple[Units, float]:
    """Also about how much f varies, in those units."""
    # A given prior mean is the function's value at the origin, if there is one.
    centre = options.kernel in kernels.STATIONARY or options.prior_mean is None
    centre |= not terms.is_plain(options.terms)
    y, mean, scale = _labels(data, options), options.prior_mean, options.amplitude
    spread = 1.0
    if not options.has_closed_form:
        offset = np.log(data.columns.get("exposure", 1))
        middle, spread = survey.rough_f(options.likelihood, y, offset)
        mean = middle if mean is None else mean
        spread = np.hypot(spread, middle - mean)
        # Only additive noise lets the labels change their units with f.
        scale, spread = (spread, 1.0) if options.likelihood.additive else (1.0, spread)
    layout = list(features.schema.levels), options.anisotropy != "axes"
    return measure(data.x, y, mean, scale, features.lonlat, centre, *layout), spread


def _standard(data: Observed, units: Units, options: Options) -> Context:
    """In standard units, with the columns as the fields of a `Row`."""
    y, columns, extra = _labels(data, options), data.columns, {}
    if options.likelihood.additive:
        y = units.labels(y) * ~is_constant(np.append(y, units.y_centre))
    else:
        extra["offset"] = units.y_centre + np.log(columns.get("exposure", 1 + 0 * y))
    if "noise_sd" in columns:
        bars = columns["noise_sd"]
        extra["error_bar"] = (
            observed.log_bars(bars, data.y) if options.log else bars
        ) / units.y_scale
    if data.is_censored:
        extra["censored"] = columns["censored"]
    return Context(units.features(data.x), y, None, extra)
