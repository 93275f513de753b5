"""A table in standard units, in which the fit and the solvers work."""

import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.errors import require
from ppd_icl.kernels import formula
from ppd_icl.likelihoods import survey
from ppd_icl.predictor.model import Target
from ppd_icl.predictor.plain.spec import Given
from ppd_icl.tables.table import Table
from ppd_icl.tables.units import Units, is_constant, measure
from ppd_icl.tasks import Context


def log_bars(bars: NDArray, y: NDArray) -> NDArray:
    """The sd of log y, for a lognormal with the mean y and these sds."""
    return np.sqrt(np.log1p((bars / y) ** 2))


def units_of(table: Table, given: Given, target: Target) -> tuple[Units, float]:
    """A table's standard units, and about how much f varies in them."""
    y, spread = np.log(table.y) if target.log else table.y, 1.0
    mean, scale, features = given.prior_mean, given.amplitude, table.features
    # A given prior mean is the function's value at the origin, if there is one.
    centre = kernels.traits(given.terms[0][0].kernel).is_stationary or mean is None
    centre |= not formula.is_plain(given.terms)
    if not target.has_closed_form:
        offset = np.log(table.columns.get("exposure", 1))
        middle, spread = survey.rough_f(target.likelihood, y, offset)
        mean = middle if mean is None else mean
        spread = np.hypot(spread, middle - mean)
        # Only additive noise lets the labels change their units with f.
        scale, spread = (spread, 1.0) if target.likelihood.additive else (1.0, spread)
    is_given = given.noise is not None or "noise_sd" in table.columns
    layout = list(features.schema.levels), given.anisotropy != "axes", is_given
    return measure(table.x, y, mean, scale, features.lonlat, centre, *layout), spread


def rows_of(table: Table, units: Units, target: Target) -> Context:
    """A table's rows in these units, with its columns as an `Observation`'s fields."""
    y, columns, extra = np.log(table.y) if target.log else table.y, table.columns, {}
    if target.likelihood.additive:
        y = units.labels(y) * ~is_constant(np.concatenate([y, [units.y_centre]]))
    else:
        extra["offset"] = units.y_centre + np.log(columns.get("exposure", 1 + 0 * y))
    if (bars := columns.get("noise_sd")) is not None:
        require(
            np.all(units.ratios == 1),
            "these targets were fitted each on its own scale, and cannot share error "
            "bars; fit again, with noise_sd",
        )
        bars = log_bars(bars, table.y) if target.log else bars
        extra["error_bar"] = bars / units.y_scale
    if table.is_censored:
        extra["censored"] = columns["censored"]
    return Context(units.features(table.x), y, None, extra)
