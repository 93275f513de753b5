"""Weights that solve afresh for each query, and bound it by its own residual."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.certify import residual
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import readout
from ppd_icl.kernels import GP
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.support.limits import MAX_DEPTH
from ppd_icl.tasks import Context
from ppd_icl.transformer import posterior
from ppd_icl.transformer.weights import Transformer


@struct.dataclass(eq=False)
class Calibrated(Solver):
    """`added` is what the readout's variance has besides f's."""

    posterior: posterior.Posterior
    dual: residual.Dual
    added: Array | float
    floor: Array | float

    def solve(self, queries: Array, joint: bool = False) -> Solution:
        rows, (read, state, steps) = (
            self.posterior.context,
            self.posterior.output(queries),
        )
        mean, variance = read["mean"].T, read["variance"].T - self.added
        k, a, r = (rows.masked(state.context[name][0]) for name in ("kernel", "a", "r"))
        bound = functools.partial(
            self.dual.errors, prior=state.query["kernel"][0], variance=variance
        )
        if mean.shape[1] == 1:
            errors = bound(r)
        else:  # A solver that reads the labels leaves each target its own residual.
            each = jax.vmap(bound)(rows.masked(state.context["r"]))
            errors = jax.tree.map(lambda e: jnp.diagonal(e, 0, 0, 2), each)
        lost = jnp.finfo(mean.dtype).eps * self.added
        errors = errors._replace(variance=errors.variance + lost)
        # Cov(f − aᵀy, f' − a'ᵀy) = k** − aᵀk' − rᵀa', as for the variance.
        factors = (jnp.hstack([a, r]), jnp.hstack([k, a])) if joint else None
        return Solution(
            mean, variance, errors, *self.posterior.counts(steps[0]), factors
        )


@jax.jit
def as_written(
    weights: Transformer,
    added: Array | float,
    gp: GP,
    accuracy: Accuracy,
    context: Context,
) -> Calibrated:
    """For any weights that hold the calibrated readout's channels at the end."""
    read = posterior.condition(weights, context)
    dual = residual.solve_dual(gp, context, accuracy, MAX_DEPTH, read.cache)
    return Calibrated(read, dual, added, dual.floor())


@jax.jit
def condition(
    weights: Transformer, gp: GP, accuracy: Accuracy, context: Context
) -> Calibrated:
    """For weights from `calibrated`, at their own depth."""
    return as_written(readout.without_noise(gp, weights), 0.0, gp, accuracy, context)


@jax.jit
def stopping(
    weights: Transformer, gp: GP, accuracy: Accuracy, context: Context
) -> Calibrated:
    """For weights that `can_stop`: each query goes on until it is accurate."""
    solver = condition(weights, gp, accuracy, context)
    weights = residual.self_stopping(solver.posterior.weights, MAX_DEPTH, solver.dual)
    read = dataclasses.replace(solver.posterior, weights=weights)
    return dataclasses.replace(solver, posterior=read)
