"""Any other weights, trained ones too: the bound is their gap to a certified answer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.bounds import MomentErrors
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import conjugate_gradient
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.solvers import calibrated
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import posterior
from ppd_icl.transformer.weights import Transformer, moments


def referee_of(gp: GP, accuracy: Accuracy, context: Context) -> calibrated.Calibrated:
    stricter = accuracy._replace(tolerance=accuracy.tolerance / 4)
    return calibrated.stopping(conjugate_gradient(gp, 3), gp, stricter, context)


def judged(
    referee: calibrated.Calibrated, queries: Array, mean: Array, variance: Array
) -> tuple[tuple[Array, Array], MomentErrors]:
    """From a label's moments, those of f, and bounds on their errors."""
    f = mean, variance - referee.dual.rounding.noise**2
    # Reverse mode cannot pass the referee's loop, and has no need to.
    referee, queries = jax.lax.stop_gradient((referee, queries))
    truth = referee.solve(queries)
    gaps = MomentErrors(abs(f[0] - truth.mean), abs(f[1] - truth.variance))
    return f, jax.tree.map(jnp.add, gaps, truth.errors)


@struct.dataclass(eq=False)
class Refereed(Solver):
    """The posterior describes a label times `gain`. The referee enters no answer."""

    posterior: posterior.Posterior
    gain: Array | float
    referee: calibrated.Calibrated
    floor: Array | float

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        output = self.posterior.output(queries)
        label = moments(output)
        own = label.mean.T / self.gain, label.variance.T / self.gain**2
        f, errors = judged(self.referee, queries, *own)
        return Solution(*f, errors, *self.posterior.counts(output.steps[0]))


@jax.jit
def condition(
    weights: Transformer,
    gain: Array | float,
    gp: GP,
    accuracy: Accuracy,
    context: Context,
) -> Refereed:
    """`gain` takes the labels to the amplitude that the weights are made for."""
    read = posterior.condition(
        weights, dataclasses.replace(context, y=gain * context.y)
    )
    referee = referee_of(gp, accuracy, context)
    return Refereed(posterior.without_pattern(read), gain, referee, referee.floor)


def rescaled(weights: Transformer, theirs: GP, ours: GP) -> Transformer:
    """Weights that were trained for one GP, made to read another's features."""
    stretch = ours.scales.at[: len(theirs.lengthscale)].multiply(theirs.lengthscale)
    more = len(stretch) - len(theirs.lengthscale)  # Error bars bring a feature.

    def stretched(path: tuple[Any, ...], weight: Array) -> Array:
        name = getattr(path[-1], "name", None)
        if name in ("K", "Q"):
            if more:
                weight = jnp.pad(weight, ((0, 0), (0, 1), (0, 1))).at[:, -1, -1].set(1)
        elif name == "scales":
            lead = weight.shape[:-1]
            own = jnp.broadcast_to(weight, (*lead, len(theirs.lengthscale)))
            weight = jnp.concatenate([own, jnp.ones((*lead, more), weight.dtype)], -1)
        else:
            return weight
        return weight * jnp.expand_dims(stretch, range(weight.ndim - 1))

    weights = jax.tree.map_with_path(stretched, weights)
    if error_bars.has_bars(ours):
        weights = dataclasses.replace(weights, kernel=ours.kernel)
    return weights
