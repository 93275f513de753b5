"""A trained Flax module on a table. Its bound is its gap to a certified answer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl.certify.rounding import Accuracy
from ppd_icl.errors import InputError
from ppd_icl.gp import simulators
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model, predict
from ppd_icl.solvers import calibrated, refereed
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.tasks import Context


class Scaling(NamedTuple):
    """The model reads stretch·x + shift, and the labels gain·y + level."""

    stretch: Any
    shift: Any
    gain: Array | float
    level: Any

    def features(self, x: Array) -> Array:
        return x * self.stretch[None] + self.shift[None]


def scaling(model: Model, gp: GP, rows: Context) -> Scaling:
    """To its GP's lengthscales and amplitude, or to a simulator's means and sds."""
    tasks, theirs = model.architecture.tasks, jax.device_get(model.gp)
    if "low" not in model.constants:  # Only a simulator's bins have one.
        stretch = theirs.lengthscale / gp.lengthscale
        return Scaling(stretch, 0 * stretch, theirs.amplitude / gp.amplitude, 0.0)
    simulator = tasks.simulator
    if simulator is None:
        raise InputError(
            "the model was loaded without its prior, whose scale the table needs; load "
            "it again where that can be imported"
        )
    size = simulators.fixed_rows(simulator) or int(model.constants["n_max"])
    drawn = simulators.survey(simulator, size, 256).context
    x: Any = np.ma.array(drawn.x, float, mask=False)
    y: Any = np.ma.array(drawn.y, float, mask=False)
    if drawn.mask is not None:
        x[~drawn.mask] = y[~drawn.mask] = np.ma.masked

    def matched(tasks: Any, own: Any) -> tuple[Any, Any]:
        factor = np.array(tasks.std(1).mean(0)) / np.where(own.std(0), own.std(0), 1)
        return factor, np.array(tasks.mean((0, 1))) - factor * own.mean(0)

    return Scaling(*matched(x, rows.x), *matched(y, rows.y))


@struct.dataclass(eq=False)
class Learned(Solver):
    model: Model
    scaling: Scaling
    rows: Context
    referee: calibrated.Calibrated
    floor: Array | float

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        binned, normal = predict(self.model, self.rows, self.scaling.features(queries))
        label, (*_, gain, level) = normal or binned, self.scaling
        mean, variance = (label.mean - level) / gain, label.variance / gain**2
        f, errors = refereed.judged(
            self.referee, queries, mean[:, None], variance[:, None]
        )
        depth, layers = (
            jnp.full(len(queries), k or 0) for k in self.model.layer_counts()
        )
        log_p = None if normal else binned.log_probabilities
        return Solution(*f, errors, depth, layers, log_probabilities=log_p)


@jax.jit
def condition(
    model: Model, scaling: Scaling, gp: GP, accuracy: Accuracy, context: Context
) -> Learned:
    x, y = scaling.features(context.x), scaling.gain * context.y[:, 0] + scaling.level
    referee = refereed.referee_of(gp, accuracy, context)
    rows = dataclasses.replace(context, x=x, y=y)
    return Learned(model, scaling, rows, referee, referee.floor)
