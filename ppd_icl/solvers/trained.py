"""A trained model, on data rescaled to the lengthscale and amplitude that it knows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model
from ppd_icl.options import Options
from ppd_icl.solvers import passes
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer


def _rescaled(
    model: Model, gp: GP, context: Context
) -> tuple[Transformer, Context, Array, Array]:
    """The weights, the rows, and the factors on x and on y."""
    weights, stretch = model.weights, gp.scales
    stretch = stretch.at[: len(model.gp.lengthscale)].multiply(model.gp.lengthscale)[
        None
    ]
    if error_bars.has_bars(gp):  # Their feature keeps its scale in every layer.

        def longer(path: tuple[Any, ...], weight: Array) -> Array:
            name = getattr(path[-1], "name", None)
            if name in ("K", "Q"):
                return jnp.pad(weight, ((0, 0), (0, 1), (0, 1))).at[:, -1, -1].set(1)
            if name != "scales":
                return weight
            ones = jnp.ones((*weight.shape[:-1], 1), weight.dtype)
            return jnp.concatenate([weight, ones], -1)

        weights = jax.tree.map_with_path(longer, weights)
        weights = dataclasses.replace(weights, kernel=gp.kernel)
    gain = model.gp.amplitude / gp.amplitude
    return (
        weights,
        Context(context.x * stretch, context.y * gain, context.mask),
        stretch,
        gain,
    )


@jax.jit
def _encode(model: Model, gp: GP, context: Context) -> Any:
    """A pattern would be one more matrix to hold, and most models share none."""
    weights, context, *_ = _rescaled(model, gp, context)
    return shared.encode(weights, context) if weights.is_cached else None


@jax.jit
def label_of(
    model: Model, gp: GP, context: Context, cache: Any, queries: Array
) -> Normal:
    weights, context, stretch, gain = _rescaled(model, gp, context)
    label = head.moments(shared.forward(weights, context, queries * stretch, cache))
    return Normal(label.mean / gain, label.variance / gain**2)


class Trained(Solver):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.model is not None

    def prepare(self, problem: Problem, earlier: Any) -> None:
        assert problem.options.model is not None
        self.model, self.mesh = problem.options.model, problem.mesh
        self.rows, self.floor = passes.prepare(problem)
        self.cache = _encode(self.model, self.rows.gp, self.rows.context)
        self.counts = self.model.layer_counts()

    def answer(self, queries: Array, joint: bool) -> Solution:
        label = label_of(
            self.model, self.rows.gp, self.rows.context, self.cache, queries
        )
        return passes.refereed(self.mesh, label, self.counts, self.rows, queries)
