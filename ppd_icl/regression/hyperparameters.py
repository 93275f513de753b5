"""The hyperparameters of a table: those given, those fitted, and a mixture's grid."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppd_icl import limits
from ppd_icl.errors import require, warn
from ppd_icl.gp import fit as gp_fit
from ppd_icl.gp.search import BOUNDS, Space
from ppd_icl.kernels import GP
from ppd_icl.likelihoods.record import Row, rows_of
from ppd_icl.options import Options
from ppd_icl.regression import doubts
from ppd_icl.regression.formulas import Bound
from ppd_icl.tasks import Context
from ppd_icl.units import Units, is_constant

logger = logging.getLogger("ppd_icl")


def _given(options: Options, names: Sequence[str]) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in BOUNDS}
    grid = options.mixture_lengthscales, options.mixture_noises
    if grid[0] is not None and grid[1] is not None and options.amplitude:
        # The grid replaces both, and nothing is left to fit.
        given |= {"lengthscale": np.median(grid[0]), "noise": np.median(grid[1])}
    if not options.likelihood.has_noise:
        given["noise"] = 1.0  # Nothing reads it.
    if options.has_formula:  # It knows its own.
        given = {"noise": given["noise"]}
    count = np.size(given.get("lengthscale", 1))
    require(
        count in (1, len(names)),
        f"{count} lengthscales for {', '.join(names)}; give one, or one for each",
    )
    return {name: value for name, value in given.items() if value is not None}


def _under_normal_noise(rows: Context, space: Space, options: Options) -> gp_fit.Fit:
    n, bars, exact_rows = len(rows.y), rows.extra.get("error_bar"), options.max_fit_rows
    if space.names and not rows.y.any():
        warn(
            "the target is constant, so that constant is predicted, and its sd means "
            "nothing"
        )
        return gp_fit.unfitted(space)
    if space.names and n > exact_rows:
        logger.info(f"fitting hyperparameters by the chain rule, on all {n:,} rows")
        # Queries that see only neighbours are best served by terms that do too.
        exact_rows *= not options.neighbors
    return gp_fit.fit(rows.x, rows.y, space, bars, exact_rows)


def _by_propagation(
    rows: Context, space: Space, spread: float, options: Options
) -> gp_fit.Fit:
    x, each, most = rows.x, rows_of(rows.y, rows.extra), options.max_fit_rows
    fits_mean, likelihood = options.prior_mean is None, options.likelihood
    if fits_mean or space.names:
        if len(x) > most:
            logger.info(
                f"fitting hyperparameters on a random {most:,} of {len(x):,} rows"
            )
            sample = np.random.default_rng(0).choice(len(x), most, replace=False)
            x, each = x[sample], Row(*(a[sample] for a in each))
        is_flat = is_constant(each.label) and (
            likelihood.additive or likelihood.labels.is_binary or not each.label.any()
        )
        require(
            not (is_flat or abs(each.censored.mean()) == 1),
            "the labels are all alike (one class, one value, or all censored on one "
            "side), so nothing can be fitted; add other rows, or give every "
            "hyperparameter and the prior mean",
        )
    return gp_fit.propagate(likelihood, x, each, space, spread, fits_mean)


def find(
    rows: Context,
    names: Sequence[str],
    units: Units,
    spread: float,
    options: Options,
    bound: Bound | None,
) -> dict[str, Any]:
    """By name, in the table's units. Without a closed form the prior mean is one.

    Args:
      names: of the lengthscales.
      bound: the kernel's formula, if it has one.
    """
    given = units.standard(_given(options, names))
    space = (
        bound.space(rows, given)
        if bound
        else gp_fit.space_of(options.kernel, units.groups, given)
    )
    require(
        len(rows.y) > 1 or not space.names,
        "one row (1 sample) is too few to fit hyperparameters; add rows, or give "
        "the lengthscale, amplitude and noise",
    )
    if options.has_closed_form:
        result = _under_normal_noise(rows, space, options)
    else:
        result = _by_propagation(rows, space, spread, options)
    doubts.warn_about_fit(result, names, options, "error_bar" in rows.extra)
    if "lengthscale" in space.bounds:
        varies = np.bincount(units.groups, ~is_constant(rows.x)) > 0
        for i in np.flatnonzero(~varies).tolist():
            warn(f"the feature {names[i]} is constant, and has no effect; leave it out")
            if not bound:
                result.gp.lengthscale[np.equal(units.groups, i)] = 1e30
    found = bound.own(result, rows.x) if bound else units.own(result.gp)
    if not options.has_closed_form:
        found["prior_mean"] = units.y_centre + units.y_scale * result.mean
    if not options.likelihood.has_noise:
        del found["noise"]
    return found


def grid(gp: GP, n: int, units: Units, options: Options) -> list[GP]:
    """Every pair. By default three of each, as far apart as n rows leave in doubt."""
    around = np.array([-1, 0, 1])
    lengthscales = np.outer(np.exp(around * min(0.7, 3 / n**0.5)), gp.lengthscale)
    noises = np.unique(gp.noise * np.exp(around * min(0.5, 1.5 / n**0.5)))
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
