"""Checks of the estimator's arguments, and warnings about what it fitted."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppd_icl import constructions, kernels
from ppd_icl.errors import InputError, require, require_choice, warn
from ppd_icl.gp.fit import Fit
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model
from ppd_icl.regression import limits
from ppd_icl.regression.passes import MAX_DEPTH

_POSITIVE = ("amplitude", "noise", "tolerance", "step")
_POSITIVE_LISTS = ("lengthscale", "mixture_lengthscales", "mixture_noises")


def _numbers(name: str, value: Any) -> NDArray:
    try:
        values = np.asarray(value, float)
    except (TypeError, ValueError):
        raise InputError(f"{name} is {value!r}; give a number") from None
    require(
        values.size and np.isfinite(values).all(),
        f"{name} is {value}; give a finite number",
    )
    return values


def _is_count(value: Any, low: int, high: float) -> bool:
    return isinstance(value, numbers.Integral) and low <= int(value) <= high


def check(p: dict[str, Any]) -> None:
    """Refuses arguments that are wrong, alone or together."""
    kernels.get(p["kernel"])
    is_mixture = p["construction"] == "mixture"
    if not is_mixture:
        constructions.get(p["construction"])
    require_choice("precision", p["precision"], ("auto", "float32", "float64"))
    require_choice("transform", p["target_transform"] or "none", ("none", "log"))
    for name in (*_POSITIVE, *_POSITIVE_LISTS, "prior_mean"):
        if p[name] is not None or name == "tolerance":
            values = _numbers(name, p[name])
            require(
                values.ndim <= (name in _POSITIVE_LISTS),
                f"{name} has the wrong shape; give fewer numbers",
            )
            require(
                name == "prior_mean" or (values > 0).all(),
                f"{name} is {p[name]}; use a positive number",
            )
    least = 2 if p["construction"] == "richardson" else 3
    require(
        p["depth"] == "auto" or _is_count(p["depth"], least, 16 * MAX_DEPTH),
        f"depth is {p['depth']}; use auto, or a whole number from {least} to "
        f"{16 * MAX_DEPTH}",
    )
    require(
        p["bins"] is None or _is_count(p["bins"], 2, limits.MAX_BINS),
        f"bins is {p['bins']}; use a whole number from 2 to {limits.MAX_BINS}",
    )
    require(
        _is_count(p["max_fit_rows"], 2, np.inf),
        f"max_fit_rows is {p['max_fit_rows']}; use a whole number, at least 2",
    )
    if p["bin_range"] is not None:
        ends = _numbers("bin_range", p["bin_range"])
        require(p["bins"], "a bin range needs bins; give their number")
        require(
            ends.shape == (2,) and ends[0] < ends[1], "the bin range must be low,high"
        )
        require(
            p["target_transform"] != "log" or ends[0] > 0,
            "under the log transform the bin range must be positive; raise its low end",
        )
    require(
        is_mixture
        or (p["mixture_lengthscales"] is None and p["mixture_noises"] is None),
        "a grid of settings needs the mixture; use construction=mixture",
    )
    require(
        p["construction"] in ("richardson", "momentum")
        or (p["step"] is None and p["normalize"]),
        "step and normalize apply to richardson and momentum only; choose one of them",
    )
    require(
        p["normalize"] or p["step"] is not None,
        "without normalisation the step must suit the data; give a step",
    )
    require(
        p["checkpoint"] is None
        or (p["construction"], p["depth"], p["exact"])
        == ("conjugate_gradient", "auto", False),
        "a checkpoint has its own construction and depth; leave those, and exact, out",
    )


def warn_about_fit(fit: Fit, lengthscale_names: Sequence[str]) -> None:
    if fit.gain < max(3, fit.free):
        warn(
            "the data look like pure noise: the fit hardly beats a constant; check "
            "the target and the features, or add rows"
        )
    meanings = {
        ("lengthscale", "lower"): "nearby rows tell nothing about each other",
        (
            "lengthscale",
            "upper",
        ): "the feature has almost no effect, and can be left out",
        (
            "noise",
            "lower",
        ): "the target looks free of noise; give the noise if it is known",
    }
    for name, index, side in fit.at_bound:
        of = f" of {lengthscale_names[index]}" if name == "lengthscale" else ""
        meaning = meanings.get((name, side), "do not trust it; give it if it is known")
        warn(f"the {name}{of} ended at its {side} bound: {meaning}")


def check_model(model: Model, kernel: Any, features: int) -> None:
    """Refuses a trained model that cannot take this table at all."""
    architecture = model.architecture
    require(
        architecture.construction not in ("pfn", "mixture")
        and not architecture.softmax,
        "this checkpoint works on its own prior only; use `evaluate`, or train "
        "richardson or momentum with kernel attention",
    )
    require(
        architecture.tasks.d == features,
        f"the checkpoint takes {architecture.tasks.d} features and the data have "
        f"{features}; train one with d={features}",
    )
    require(
        kernel == "rbf" or kernels.get(kernel) is model.gp.kernel,
        "the checkpoint was trained for another kernel; leave the kernel out",
    )


def warn_outside_training(model: Model, gp: GP, x: NDArray) -> None:
    """Data are rescaled to the model's ℓ and α. That leaves three things to differ."""
    n_min, n_max = (int(model.constants[name]) for name in ("n_min", "n_max"))
    ours, theirs = gp.noise / gp.amplitude, model.gp.noise / model.gp.amplitude
    z = np.random.default_rng(0).standard_normal((1024, x.shape[1]))
    trained_x = np.asarray(model.architecture.tasks.to_inputs(z))  # type: ignore[arg-type]
    spread = np.linalg.norm(x.std(0) / gp.lengthscale)
    trained = np.linalg.norm(trained_x.std(0) / model.gp.lengthscale)
    reasons = {
        f"{len(x)} rows against {n_min} to {n_max}": not n_min <= len(x) <= n_max,
        f"noise/amplitude {ours:.3g} against {theirs:.3g}": not 0.8
        < ours / theirs
        < 1.25,
        f"a spread of {spread:.3g} lengthscales against {trained:.3g}": not 0.67
        < spread / trained
        < 1.5,
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        warn(
            "the data are outside what the checkpoint was trained for "
            f"({'; '.join(found)}); "
            "train one for them, or leave the checkpoint out"
        )
