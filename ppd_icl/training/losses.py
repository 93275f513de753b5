"""Losses with the same minimiser, from the noisiest to the most exact."""

import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.models.model import Prediction
from ppd_icl.tasks import Task


def sampled_bin(prediction: Prediction, task: Task) -> Array:
    """The paper's loss: cross-entropy on the bin of one sampled label."""
    return -prediction.binned.log_probability(task.targets)


def exact_bins(prediction: Prediction, task: Task) -> Array:
    """Cross-entropy against the exact bin probabilities."""
    truth = bins.integrate(task.truth, prediction.binned.edges).probabilities
    # A truth that lies wholly beyond the edges has no bin probabilities, and no loss.
    truth = jnp.nan_to_num(truth)
    return -jnp.sum(truth * prediction.binned.log_probabilities, -1)


def kl(prediction: Prediction, task: Task) -> Array:
    """KL(PPD ‖ N(μ_L, τ_L)) in closed form. It does not depend on the bins."""
    return task.truth.kl(prediction.continuous)  # type: ignore[arg-type]


def pinsker(prediction: Prediction, task: Task) -> Array:
    """½ √log(τ_L/τ), a bound on a calibrated model's mean TV. No label enters it."""
    assert prediction.continuous is not None
    excess = jnp.log(prediction.continuous.variance / task.truth.variance)
    # The root has no slope at 0, and rounding alone can take the excess below it.
    return 0.5 * jnp.sqrt(jnp.maximum(excess, 0) + 2e-6)


LOSSES = {loss.__name__: loss for loss in (sampled_bin, exact_bins, kl, pinsker)}
