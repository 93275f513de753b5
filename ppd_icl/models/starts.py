"""The arguments that a construction starts training from.

The start matters more than the number of training steps.
"""

import inspect
from typing import Any

import jax
import numpy as np

from ppd_icl.gp import priors
from ppd_icl.kernels import GP
from ppd_icl.models.architecture import Architecture


def _largest_eigenvalue(tasks: priors.TaskDistribution, gp: GP, n: int) -> float:
    """Above λ₁ + σ² for nearly every context of n rows."""

    x = tasks.some_inputs(16, n)
    largest = np.linalg.eigvalsh(jax.jit(jax.vmap(gp.covariance))(x, x))[:, -1]
    return float(largest.mean() + 4 * largest.std() + gp.noise**2)


def arguments(architecture: Architecture, gp: GP, n_max: int) -> dict[str, Any]:
    """The construction's own start, as the preset and the settings change it."""
    construction = architecture.family.construction
    if not (construction and construction.start):
        return {}
    per_layer = architecture.parameterization == "learnable"
    has_gentle = "gentle" in inspect.signature(construction.start).parameters
    options = {"gentle": True} if has_gentle and architecture.start == "robust" else {}
    start = construction.start(gp, architecture.depth, per_layer, **options)
    changes: dict[str, Any] = {}
    if architecture.start == "paper" and not architecture.is_fixed:
        changes = {"step": 0.01, "layer_scales": 1.0, "feature_scales": 0.83}
    elif not architecture.normalize and "step" in start:
        top = _largest_eigenvalue(architecture.tasks, gp, n_max)
        changes = {"step": start["step"] / top}
    if architecture.step is not None:
        changes["step"] = architecture.step
    if "step" in changes:
        changes["skip_step"] = changes["step"]
    return {k: np.full(np.shape(v), changes.get(k, v), float) for k, v in start.items()}
