"""Warnings about what was fitted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ppd_icl.errors import warn
from ppd_icl.gp.fit import Fit
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model

_MEANINGS = {
    ("lengthscale", "lower"): "nearby rows tell nothing about each other",
    ("lengthscale", "upper"): "the feature has almost no effect, and can be left out",
    ("noise", "lower"): "the target looks free of noise; give the noise if it is known",
}


def warn_about_fit(fit: Fit, lengthscale_names: Sequence[str]) -> None:
    if fit.gain < max(3, fit.free):
        warn(
            "the data look like pure noise: the fit hardly beats a constant; check "
            "the target and the features, or add rows"
        )
    for name, index, side in fit.at_bound:
        of = f" of {lengthscale_names[index]}" if name == "lengthscale" else ""
        meaning = _MEANINGS.get((name, side), "do not trust it; give it if it is known")
        warn(f"the {name}{of} ended at its {side} bound: {meaning}")


def warn_outside_training(model: Model, gp: GP, x: NDArray) -> None:
    """Data are rescaled to the model's ℓ and α. That leaves three things to differ."""
    n_min, n_max = (int(model.constants[name]) for name in ("n_min", "n_max"))
    ours, theirs = gp.noise / gp.amplitude, model.gp.noise / model.gp.amplitude
    z = np.random.default_rng(0).standard_normal((1024, x.shape[1]))
    trained_x = np.asarray(model.architecture.tasks.to_inputs(z))  # type: ignore[arg-type]
    spread = np.linalg.norm(x.std(0) / gp.lengthscale)
    trained = np.linalg.norm(trained_x.std(0) / model.gp.lengthscale)
    ratio, stretch = ours / theirs, spread / trained
    reasons = {
        f"{len(x)} rows against {n_min} to {n_max}": n_min <= len(x) <= n_max,
        f"noise/amplitude {ours:.3g} against {theirs:.3g}": 0.8 < ratio < 1.25,
        f"a spread of {spread:.3g} lengthscales against {trained:.3g}": 0.67
        < stretch
        < 1.5,
    }
    if found := [reason for reason, is_fine in reasons.items() if not is_fine]:
        warn(
            "the data are outside what the checkpoint was trained for "
            f"({'; '.join(found)}); train one for them, or leave the checkpoint out"
        )
