"""The arguments that `richardson` and `momentum` start training from.

The start matters more than the number of training steps.
"""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.constructions import schedules
from ppd_icl.gp import priors
from ppd_icl.kernels import GP
from ppd_icl.models.architecture import Architecture


def _largest_eigenvalue(tasks: priors.TaskDistribution, gp: GP, n: int) -> float:
    """Above λ₁ + σ² for nearly every context of n rows."""

    def gram(z: jax.Array) -> jax.Array:
        return gp.covariance(tasks.to_inputs(z), tasks.to_inputs(z))

    z = np.random.default_rng(0).standard_normal((16, n, tasks.d))
    largest = np.linalg.eigvalsh(jax.jit(jax.vmap(gram))(z))[:, -1]
    return float(largest.mean() + 4 * largest.std() + gp.noise**2)


def _fast(architecture: Architecture, gp: GP, steps: int) -> dict[str, NDArray]:
    """The ν schedule, except where a range of scales did better on validation."""
    ones, rising = np.ones(steps), np.linspace(1, 2, steps)
    per_layer = architecture.parameterization == "learnable"
    multiscale = per_layer and gp.kernel is not kernels.linear
    if architecture.construction == "momentum":
        if multiscale:
            return {"step": ones, "beta": 0.3 * ones, "layer_scales": rising[::-1]}
        beta, omega = schedules.nu_method(steps)
        return {"step": omega, "beta": beta, "layer_scales": ones}
    if multiscale and architecture.depth <= (8 if architecture.tasks.d <= 4 else 4):
        return {"step": ones, "layer_scales": rising}
    return {"step": schedules.nu_steps(steps), "layer_scales": ones}


def arguments(architecture: Architecture, gp: GP, n_max: int) -> dict[str, Any]:
    """Arrays for the arguments, and for the GP's values that may be trained."""
    if not architecture.has_steps:
        return {}
    is_momentum = architecture.construction == "momentum"
    steps = architecture.depth - (2 if is_momentum else 1)
    start = _fast(architecture, gp, steps) | {"feature_scales": 1 / gp.lengthscale}
    if architecture.start == "paper" and not architecture.is_fixed:
        start["step"], start["layer_scales"] = np.full(steps, 0.01), np.ones(steps)
        start["feature_scales"] = np.full(architecture.tasks.d, 0.83)
    elif not architecture.normalize:
        start["step"] = start["step"] / _largest_eigenvalue(
            architecture.tasks, gp, n_max
        )
    if architecture.step is not None:
        start["step"] = np.full(steps, architecture.step)
    if architecture.parameterization != "learnable":
        del start["layer_scales"]
    return (
        start
        if is_momentum
        else start | {"skip_step": start["step"], "noise": gp.noise}
    )
