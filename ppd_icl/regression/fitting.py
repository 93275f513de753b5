"""From rows and options to a `Fitted`: units, hyperparameters, and the bins' edges."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels, limits
from ppd_icl.errors import require, warn
from ppd_icl.gp import fit as gp_fit
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.regression import doubts
from ppd_icl.regression.fitted import Fitted
from ppd_icl.units import Units, is_constant, lonlat_columns, measure

logger = logging.getLogger("ppd_icl")


def fit(
    x: NDArray,
    y: NDArray,
    names: Sequence[str],
    options: Options,
    known: dict[str, Any] | None,
) -> Fitted:
    """`known` are hyperparameters from an earlier fit of these rows."""
    limits.check_table(*x.shape)
    if model := options.model:
        d, features = model.architecture.tasks.d, x.shape[1] + options.lonlat
        require(
            d == features,
            f"the checkpoint takes {d} features and the data have {features}; train "
            f"one with d={features}",
        )
    y = _transformed(y, options)
    lonlat = lonlat_columns(names) if options.lonlat else None
    # A given prior mean is the function's value at the origin, if there is one.
    centre = options.kernel in kernels.STATIONARY or options.prior_mean is None
    units = measure(x, y, options.prior_mean, options.amplitude, lonlat, centre)
    if lonlat:
        names = ["distance", *(name for i, name in enumerate(names) if i not in lonlat)]
    is_flat = is_constant(np.append(y, units.y_centre))
    x, y = units.features(x), units.labels(y) * ~is_flat

    known = known or units.own(_hyperparameters(x, y, names, units, options))
    gp = gp_fit.fit(x, y, options.kernel, units.standard(known), units.groups).gp
    gps = _grid(gp, len(y), units, options) if options.construction.mixes else [gp]
    if model:
        doubts.warn_outside_training(model, gp, x)
    if options.step and not options.normalize:  # Such a step has the units of 1/y².
        options = dataclasses.replace(options, step=options.step * units.y_scale**2)
    return Fitted(options, units, x, y, gps, known, _edges(y, gps, units, options))


def extend(fitted: Fitted, x: NDArray, y: NDArray) -> Fitted:
    """With more rows, at the same units and hyperparameters."""
    units, options = fitted.units, fitted.options
    limits.check_table(len(fitted.y) + len(y), x.shape[1])
    x = np.vstack([fitted.x, units.features(x)])
    y = np.append(fitted.y, units.labels(_transformed(y, options)))
    return fitted.grown(x, y, _edges(y, fitted.gps, units, options))


def _transformed(y: NDArray, options: Options) -> NDArray:
    require(
        not options.log or (y > 0).all(),
        f"the log transform needs a positive target, and {np.sum(y <= 0)} values are "
        "not; remove them, or leave the transform out",
    )
    return np.log(y) if options.log else y


def _given(options: Options, names: Sequence[str]) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in gp_fit.BOUNDS}
    grid = options.mixture_lengthscales, options.mixture_noises
    if grid[0] is not None and grid[1] is not None and options.amplitude:
        # The grid replaces both, and nothing is left to fit.
        given |= {"lengthscale": np.median(grid[0]), "noise": np.median(grid[1])}
    count = np.size(given["lengthscale"])
    require(
        count in (1, len(names)),
        f"{count} lengthscales for {', '.join(names)}; give one, or one for each",
    )
    return {name: value for name, value in given.items() if value is not None}


def _hyperparameters(
    x: NDArray, y: NDArray, names: Sequence[str], units: Units, options: Options
) -> GP:
    given, most = units.standard(_given(options, names)), options.max_fit_rows
    if len(y) > 1 and len(given) < 3 and not y.any():
        warn(
            "the target is constant, so that constant is predicted, and its sd means "
            "nothing"
        )
        given = {"lengthscale": np.ones(len(names)), "amplitude": 1, "noise": 1} | given
    if len(y) > most and len(given) < 3:
        logger.info(f"fitting hyperparameters on a random {most:,} of {len(y):,} rows")
        rows = np.random.default_rng(0).choice(len(y), most, replace=False)
        x, y = x[rows], y[rows]
    result = gp_fit.fit(x, y, options.kernel, given, units.groups)
    doubts.warn_about_fit(result, names)
    if "lengthscale" not in given:
        varies = np.bincount(units.groups, ~is_constant(x)) > 0
        for i in np.flatnonzero(~varies).tolist():
            warn(f"the feature {names[i]} is constant, and has no effect; leave it out")
            result.gp.lengthscale[np.equal(units.groups, i)] = 1e30
    return result.gp


def _grid(gp: GP, n: int, units: Units, options: Options) -> list[GP]:
    """Every pair. By default three of each, as far apart as n rows leave in doubt."""
    around = np.array([-1, 0, 1])
    lengthscales = np.outer(np.exp(around * min(0.7, 3 / n**0.5)), gp.lengthscale)
    noises = gp.noise * np.exp(around * min(0.5, 1.5 / n**0.5))
    if options.mixture_lengthscales is not None:
        scale = units.x_scale[list(units.groups)]
        lengthscales = options.mixture_lengthscales[:, None] / scale
    if options.mixture_noises is not None:
        noises = options.mixture_noises / units.y_scale
    require(
        len(lengthscales) * len(noises) <= limits.MAX_SETTINGS,
        f"the mixture has more than {limits.MAX_SETTINGS} settings; use a coarser grid",
    )
    pairs = itertools.product(lengthscales, noises)
    return [GP(ell, gp.amplitude, noise, gp.kernel) for ell, noise in pairs]


def _edges(y: NDArray, gps: list[GP], units: Units, options: Options) -> NDArray | None:
    """By default the labels and the prior mean, and four sd beyond; never a query."""
    if not options.bins:
        return None
    if options.bin_range is None:
        # A fitted amplitude far above the data's spread stands for a trend.
        amplitude = (
            gps[0].amplitude if options.amplitude else min(gps[0].amplitude, 2.0)
        )
        margin = 4 * np.hypot(amplitude, max(gp.noise for gp in gps))
        ends = np.array([min(y.min(), 0) - margin, max(y.max(), 0) + margin])
        ends = units.y_centre + units.y_scale * ends
    else:
        ends = np.log(options.bin_range) if options.log else options.bin_range
    width, noise = (ends[1] - ends[0]) / options.bins, units.y_scale * gps[0].noise
    if width > noise:
        warn(
            f"the bins ({width:.3g} wide) are coarser than the noise ({noise:.3g}) "
            "and will blur narrow predictions; use more bins, a narrower range, or none"
        )
    return np.linspace(ends[0], ends[1], options.bins + 1)
