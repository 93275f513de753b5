"""Losses with the same minimiser, from the noisiest to the most exact."""

import jax.numpy as jnp
from jax import Array

from ppd_icl import bins
from ppd_icl.models.family import HeadOutput
from ppd_icl.tasks import Task


def sampled_bin(output: HeadOutput, task: Task) -> Array:
    """The paper's loss: cross-entropy on the bin of one sampled label."""
    return -output.binned.log_probability(task.targets)


def _true_bins(output: HeadOutput, task: Task) -> Array:
    """All 0 where the truth lies wholly beyond the edges, which gives no gradient."""
    return jnp.nan_to_num(bins.integrate(task.truth, output.binned.edges).probabilities)


def exact_bins(output: HeadOutput, task: Task) -> Array:
    """Cross-entropy against the exact bin probabilities."""
    return -jnp.sum(_true_bins(output, task) * output.binned.log_probabilities, -1)


def tv(output: HeadOutput, task: Task) -> Array:
    """Total variation from the exact bins. A few hard queries sway it less than KL."""
    return (
        jnp.sum(jnp.abs(_true_bins(output, task) - output.binned.probabilities), -1) / 2
    )


def kl(output: HeadOutput, task: Task) -> Array:
    """KL(PPD ‖ N(μ_L, τ_L)) in closed form. It does not depend on the bins."""
    return task.truth.kl(output.continuous)  # type: ignore[arg-type]


def pinsker(output: HeadOutput, task: Task) -> Array:
    """½ √log(τ_L/τ), a bound on a calibrated model's mean TV. No label enters it."""
    assert output.continuous is not None
    excess = jnp.log(output.continuous.variance / task.truth.variance)
    # The root has no slope at 0, and rounding alone can take the excess below it.
    return 0.5 * jnp.sqrt(jnp.maximum(excess, 0) + 2e-6)


LOSSES = {loss.__name__: loss for loss in (sampled_bin, exact_bins, tv, kl, pinsker)}
