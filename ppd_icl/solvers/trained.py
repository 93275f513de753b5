"""A trained model, on data rescaled to the lengthscale and amplitude that it knows."""

from typing import Any

import jax
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.kernels import GP
from ppd_icl.models import explicit
from ppd_icl.models.model import Model
from ppd_icl.options import Options
from ppd_icl.solvers import passes
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import shared


def _rescaled(model: Model, gp: GP, context: Context) -> tuple[Context, Array, Array]:
    """The rows, and the factors on x and on y."""
    stretch = (model.gp.lengthscale * gp.scales)[None]
    gain = model.gp.amplitude / gp.amplitude
    return Context(context.x * stretch, context.y * gain, context.mask), stretch, gain


@jax.jit
def _encode(model: Model, gp: GP, context: Context) -> Any:
    """A pattern would be one more matrix to hold, and most models share none."""
    weights = model.weights
    return (
        shared.encode(weights, _rescaled(model, gp, context)[0])
        if weights.is_cached
        else None
    )


@jax.jit
def _label(
    model: Model, gp: GP, context: Context, cache: Any, queries: Array
) -> Normal:
    context, stretch, gain = _rescaled(model, gp, context)
    label = explicit.label(model, context, queries * stretch, cache)
    return Normal(label.mean / gain, label.variance / gain**2)


class Trained(Solver):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.model is not None

    def prepare(self, problem: Problem, earlier: Any) -> None:
        [gp], context = problem.placed()
        assert problem.options.model is not None
        self.model, self.mesh = problem.options.model, problem.mesh
        self.rows, _ = passes.read_rows(
            gp, context, problem.options.tolerance, problem.added(gp)
        )
        self.floor = passes.floor(self.rows)
        self.cache, self.counts = (
            _encode(self.model, gp, context),
            self.model.layer_counts(),
        )

    def answer(self, queries: Array, joint: bool) -> Solution:
        label = _label(self.model, self.rows.gp, self.rows.context, self.cache, queries)
        return passes.refereed(self.mesh, label, self.counts, self.rows, queries)
