"""From rows and the estimator's arguments to a `Posterior`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.errors import require, warn
from ppd_icl.gp import fit as gp_fit
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model
from ppd_icl.regression import averaging, limits, settings
from ppd_icl.regression import units as unit_systems
from ppd_icl.regression.posterior import Posterior, default_range
from ppd_icl.regression.solve import Solver
from ppd_icl.regression.units import Units
from ppd_icl.training import storage

_STATIONARY = (kernels.rbf, kernels.matern32, kernels.matern52)

logger = logging.getLogger("ppd_icl")


def fit(
    x: NDArray,
    y: NDArray,
    names: Sequence[str],
    p: dict[str, Any],
    known: dict[str, Any] | None,
) -> tuple[Posterior, dict[str, Any]]:
    """The posterior, and its hyperparameters in the data's own units.

    Args:
      p: the estimator's arguments.
      known: hyperparameters from an earlier fit of these rows.
    """
    limits.check_table(*x.shape)
    model, log = p["checkpoint"], p["target_transform"] == "log"
    if model is not None:
        model = model if isinstance(model, Model) else storage.load_model(model)
        settings.check_model(model, p["kernel"], x.shape[1] + bool(p["lonlat"]))
    kernel = model.gp.kernel if model else kernels.get(p["kernel"])
    if log:
        require(
            (y > 0).all(),
            f"the log transform needs a positive target, and {np.sum(y <= 0)} values "
            "are not; remove them, or leave the transform out",
        )
        y = np.log(y)
    lonlat = unit_systems.lonlat_columns(names) if p["lonlat"] else None
    # A given prior mean is the function's value at the origin, if there is one.
    centre = kernel in _STATIONARY or p["prior_mean"] is None
    units = unit_systems.measure(x, y, p["prior_mean"], p["amplitude"], lonlat, centre)
    if lonlat:
        names = ["distance", *(name for i, name in enumerate(names) if i not in lonlat)]
    is_flat = unit_systems.is_constant(np.append(y, units.y_centre))
    x, y = units.features(x), units.labels(y) * ~is_flat

    known = known or units.own(_hyperparameters(x, y, names, kernel, units, p))
    gp = gp_fit.fit(x, y, kernel, units.standard(known), units.groups).gp
    solver = _solver(p, units, model)
    gps, weights = [gp], np.ones(1)
    if p["construction"] == "mixture":
        gps = averaging.settings(gp, len(y), *_grid(p, units))
        weights = averaging.weights(gps, x, y, solver)
    if model:
        settings.warn_outside_training(model, gp, x)
    edges = _edges(p, units, y, gps) if p["bins"] else None
    return Posterior(units, x, y, gps, weights, solver, log, edges), known


def _given(p: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    given = {name: p[name] for name in gp_fit.BOUNDS}
    if (
        all(p[f"mixture_{name}s"] is not None for name in ("lengthscale", "noise"))
        and p["amplitude"]
    ):
        # The grid replaces both, and nothing is left to fit.
        given |= {k: np.median(p[f"mixture_{k}s"]) for k in ("lengthscale", "noise")}
    given = {k: np.asarray(v, float) for k, v in given.items() if v is not None}
    if "lengthscale" in given:
        require(
            given["lengthscale"].size in (1, len(names)),
            f"{given['lengthscale'].size} lengthscales were given for "
            f"{', '.join(names)}; give one, or one for each",
        )
    return given


def _hyperparameters(
    x: NDArray,
    y: NDArray,
    names: Sequence[str],
    kernel: kernels.Kernel,
    units: Units,
    p: dict[str, Any],
) -> GP:
    given = units.standard(_given(p, names))
    if len(y) > 1 and len(given) < 3 and not y.any():
        warn(
            "the target is constant, so that constant is predicted, and its sd means "
            "nothing"
        )
        given = {
            "lengthscale": np.ones(len(names)),
            "amplitude": 1.0,
            "noise": 1.0,
        } | given
    if len(y) > p["max_fit_rows"] and len(given) < 3:
        logger.info(
            f"fitting hyperparameters on a random {p['max_fit_rows']:,} of {len(y):,} "
            "rows"
        )
        rows = np.random.default_rng(0).choice(len(y), p["max_fit_rows"], replace=False)
        x, y = x[rows], y[rows]
    result = gp_fit.fit(x, y, kernel, given, units.groups)
    settings.warn_about_fit(result, names)
    if "lengthscale" not in given:
        varies = np.bincount(units.groups, ~unit_systems.is_constant(x)) > 0
        for index in np.flatnonzero(~varies).tolist():
            warn(
                f"the feature {names[index]} is constant, and has no effect; leave it "
                "out"
            )
            result.gp.lengthscale[np.equal(units.groups, index)] = 1e30
    return result.gp


def _solver(p: dict[str, Any], units: Units, model: Model | None) -> Solver:
    step = p["step"]
    if not p["normalize"]:  # An unnormalised step has the units of 1/y².
        step = step * units.y_scale**2
    return Solver(
        # Each head of the mixture is conjugate gradients.
        "conjugate_gradient" if p["construction"] == "mixture" else p["construction"],
        None if p["depth"] == "auto" else int(p["depth"]),
        **{
            name: p[name]
            for name in ("tolerance", "precision", "exact", "latent", "normalize")
        },
        step=step,
        model=model,
    )


def _grid(p: dict[str, Any], units: Units) -> tuple[Any, Any]:
    lengthscales, noises = p["mixture_lengthscales"], p["mixture_noises"]
    if lengthscales is not None:
        scale = units.x_scale[list(units.groups)]
        lengthscales = [value / scale for value in np.atleast_1d(lengthscales)]
    return lengthscales, None if noises is None else np.atleast_1d(
        noises
    ) / units.y_scale


def _edges(p: dict[str, Any], units: Units, y: NDArray, gps: list[GP]) -> NDArray:
    if p["bin_range"] is None:
        ends = units.y_centre + units.y_scale * default_range(
            y, gps, bool(p["amplitude"])
        )
    else:
        ends = (
            np.log(p["bin_range"])
            if p["target_transform"] == "log"
            else np.array(p["bin_range"], float)
        )
    width, noise = (ends[1] - ends[0]) / p["bins"], units.y_scale * gps[0].noise
    if width > noise:
        warn(
            f"the bins ({width:.3g} wide) are coarser than the noise ({noise:.3g}), "
            "and "
            "will blur narrow predictions; use more bins, a narrower range, or none"
        )
    return np.linspace(ends[0], ends[1], p["bins"] + 1)


def mixture_table(posterior: Posterior) -> pd.DataFrame | None:
    """A mixture's settings in the data's own units, and their weights."""
    if len(posterior.gps) == 1:
        return None
    table = pd.DataFrame([posterior.units.own(gp) for gp in posterior.gps])
    return table.assign(weight=posterior.weights)
