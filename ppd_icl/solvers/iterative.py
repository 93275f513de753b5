"""Solvers that run every layer for every query, and bound the error that is left."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ppd_icl import kernels, sharding
from ppd_icl.constructions import certificate, conjugate_gradient, readout
from ppd_icl.constructions.jacobi import converged_steps, fold, forward_folded
from ppd_icl.errors import DivergenceError
from ppd_icl.kernels import GP
from ppd_icl.limits import MAX_DEPTH
from ppd_icl.models import model as models
from ppd_icl.options import Options
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Output, Transformer


class Rows(NamedTuple):
    """What all queries share: the context with the certificate's b, and its pattern."""

    gp: GP
    target: certificate.Target
    context: Context
    pattern: Any


@jax.jit
def read_rows(
    gp: GP, target: certificate.Target, context: Context
) -> tuple[Rows, Array]:
    """Also the steps that b took."""
    pattern = shared.encode(conjugate_gradient(gp, 3), context)
    context, steps = certificate.with_dual(
        gp, context, MAX_DEPTH, target.tolerance, pattern
    )
    return Rows(gp, target, context, pattern), steps


def _solution(mean: Array, variance: Array, error: Array, counts: tuple) -> Solution:
    each = (jnp.broadcast_to(count, mean.shape) for count in counts)
    return Solution(mean, variance, error, *each)


def _certified(output: Output, rows: Rows, counts: tuple) -> Solution:
    f = head.moments(output)
    error = certificate.certify(rows.target, f.variance, output.state, rows.context)
    return _solution(f.mean, f.variance, error, counts)


@functools.partial(jax.jit, static_argnames=("mesh", "stops"))
def calibrated(
    mesh: Mesh, stops: bool, weights: Transformer, rows: Rows, queries: Array
) -> Solution:
    """For weights that certify themselves, by their own residual."""
    weights = readout.without_noise(rows.gp, weights)
    if stops:
        weights = certificate.self_stopping(weights, MAX_DEPTH, rows.target)

    def answer(queries: Array) -> Solution:
        output = shared.forward(weights, rows.context, queries, rows.pattern)
        return _certified(output, rows, weights.counts_after(output.steps))

    return sharding.on_each_device(answer, mesh)(queries)


@functools.partial(jax.jit, static_argnames="mesh")
def _refereed(
    mesh: Mesh, label: Any, counts: tuple, rows: Rows, queries: Array
) -> Solution:
    """For any other answer the bound is its gap to a certified one."""
    gp, target = rows.gp, rows.target._replace(tolerance=rows.target.tolerance / 4)
    variance = label.variance - gp.noise**2
    referee = calibrated(
        mesh, True, conjugate_gradient(gp, 3), rows._replace(target=target), queries
    )
    least = (referee.variance + target.added) / (1 + referee.error)
    gap = jnp.maximum(
        abs(label.mean - referee.mean) / least**0.5,
        abs(variance - referee.variance) / least,
    )
    return _solution(label.mean, variance, gap + referee.error, counts)


@jax.jit
def _moments(
    weights: Transformer, context: Context, queries: Array, pattern: Any
) -> Any:
    return head.moments(shared.forward(weights, context, queries, pattern))


def deepen(
    at_depth: Callable[[int], Solution], depth: int, tolerance: float
) -> Solution:
    """Doubles the depth. Each query keeps its own first certified answer."""
    best = jax.device_get(at_depth(depth))
    while depth < MAX_DEPTH:
        done = (best.error <= tolerance).reshape(len(best.error), -1).all(1)
        if done.all():
            break
        depth *= 2
        best = jax.tree.map(
            lambda old, new, done=done: np.where(done, old.T, np.asarray(new).T).T,
            best,
            at_depth(depth),
        )
    return best


class Iterative(Solver):
    """Any construction: to a given depth, or until each query is certified."""

    @staticmethod
    def suits(options: Options) -> bool:
        return True

    def prepare(self, problem: Problem) -> None:
        [gp], context, self.options, self.mesh = problem
        self.rows, _ = read_rows(gp, problem.target(gp), context)
        self.weights_at = functools.cache(functools.partial(_weights, self.options, gp))
        self.weights_at(self.options.depth or 3)
        _check_step(self.options, self.rows)

    def answer(self, queries: Array) -> Solution:
        options, at_depth = self.options, functools.partial(self._at_depth, queries)
        if options.depth:
            return at_depth(options.depth)
        if options.construction.can_stop:
            return calibrated(self.mesh, True, self.weights_at(3), self.rows, queries)
        return deepen(at_depth, 16, options.tolerance)

    def _at_depth(self, queries: Array, depth: int) -> Solution:
        weights, rows = self.weights_at(depth), self.rows
        if self.options.construction.calibrated:
            return calibrated(self.mesh, False, weights, rows, queries)
        label = _moments(weights, rows.context, queries, rows.pattern)
        return _refereed(self.mesh, label, weights.counts_after(), rows, queries)


def _weights(options: Options, gp: GP, depth: int) -> Transformer:
    gp = jax.device_get(gp)  # On the device, each weight would be a program to compile.
    weights = options.weights(gp, depth)
    if options.construction.calibrated:
        readout.require_calibrated(gp, weights)
    return weights


def _check_step(options: Options, rows: Rows) -> None:
    """Reports a step that must diverge, however few layers show it."""
    if options.step is None:
        return
    largest = 1.0  # Of D⁻¹A.
    if not options.normalize:
        v = (
            np.random.default_rng(0)
            .random(len(rows.context.y))
            .astype(rows.context.x.dtype)
        )
        # Power iteration stays below λ₁, so no good step is refused.
        for _ in range(50):
            v = functools.reduce(kernels.matmul, rows.pattern, v / np.linalg.norm(v))
        largest = float(rows.gp.amplitude**2 * np.linalg.norm(v) + rows.gp.noise**2)
    if (excess := options.step * largest / options.construction.stable_step) >= 1:
        raise DivergenceError(
            f"the construction diverges: the step is {excess:.3g} times the admissible "
            "one for these data; use a smaller step, or leave it out"
        )


@jax.jit
def _rescaled(model: models.Model, gp: GP, context: Context, queries: Array) -> Any:
    """A trained model's answer, on data rescaled to its lengthscale and amplitude."""
    stretch = (model.gp.lengthscale * gp.scales)[None]
    gain = model.gp.amplitude / gp.amplitude
    context = dataclasses.replace(
        context, x=context.x * stretch, y=context.y * gain, extra={}
    )
    label: Any = models.predict(model, context, queries * stretch).continuous
    return type(label)(label.mean / gain, label.variance / gain**2)


class Trained(Iterative):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.model is not None

    def answer(self, queries: Array) -> Solution:
        model, rows = self.options.model, self.rows
        assert model is not None
        label = _rescaled(model, rows.gp, rows.context, queries)
        return _refereed(self.mesh, label, model.layer_counts(), rows, queries)


@jax.jit
def _folded(operator: Array, depth: Any, rows: Rows, queries: Array) -> Solution:
    output = forward_folded(rows.gp, operator, rows.context, queries, rows.pattern)
    return _certified(output, rows, (depth, depth + 1))


class Folded(Iterative):
    matrices: float = 6

    @staticmethod
    def suits(options: Options) -> bool:
        return options.construction.folds

    def prepare(self, problem: Problem) -> None:
        super().prepare(problem)
        gp, context = self.rows.gp, self.rows.context
        self.depth = self.options.depth or converged_steps(gp, context) + 2
        self.operator = fold(gp, context, self.depth - 2)

    def answer(self, queries: Array) -> Solution:
        return _folded(self.operator, self.depth, self.rows, queries)
