"""The two moments at each query, with a bound on their error. Standard units."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl import constructions, kernels, sharding
from ppd_icl.constructions import certificate
from ppd_icl.constructions.jacobi import converged_steps, fold
from ppd_icl.errors import DivergenceError, require
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.models import model as models
from ppd_icl.regression import limits, passes, precision
from ppd_icl.regression.chunks import map_chunks
from ppd_icl.regression.passes import MAX_DEPTH, Answers
from ppd_icl.tasks import Context
from ppd_icl.transformer.weights import Transformer

# Richardson's ν schedule loses its digits in float32 beyond this depth.
_FLOAT32_DEPTH = 128


@dataclasses.dataclass(frozen=True)
class Solver:
    """How to answer; see `PPDRegressor`. A depth of None is `auto`."""

    construction: str | constructions.Construction = "conjugate_gradient"
    depth: int | None = None
    tolerance: float = 0.01
    precision: str = "auto"
    exact: bool = False
    latent: bool = False
    step: float | None = None
    normalize: bool = True
    model: models.Model | None = None

    @property
    def is_folded(self) -> bool:
        return self.construction == "jacobi" and not self.exact

    @property
    def matrices(self) -> int:
        """How many of n × n it holds at once."""
        return 6 if self.is_folded else 3 if self.exact else 2

    def weights(self, gp: GP, depth: int) -> Transformer:
        options: dict[str, Any] = {} if self.normalize else {"normalize": False}
        options |= {} if self.step is None else {"step": self.step}
        return constructions.get(self.construction)(gp, depth, **options)


class Problem:
    """One GP and one context on the devices, ready for any number of queries.

    The attention pattern, the certificate's b and any folded steps are computed once.
    """

    def __init__(self, gp: GP, x: NDArray, y: NDArray, solver: Solver) -> None:
        self.solver, self.mesh = solver, sharding.mesh(jax.local_devices())
        amplification = precision.amplification(gp, x, y)
        self.dtype = _dtype(solver, len(y), amplification)
        self.is_safe = precision.is_safe(self.dtype, amplification, solver.tolerance)
        limits.check_memory(len(y), self.dtype.itemsize, solver.matrices)
        offset = gp.noise**2 if solver.latent else 0.0
        target = certificate.Target(gp.noise, solver.tolerance, offset)
        with jax.enable_x64(self.dtype == np.float64):
            cast = jax.tree.map(
                lambda a: np.asarray(a, self.dtype), (gp, Context(x, y), target)
            )
            self.gp, self.context, self.target = sharding.replicate(cast, self.mesh)
            if solver.exact:
                self.factors = jax.jit(exact.factorize)(self.gp, self.context)
                require(
                    np.isfinite(self.factors[1]).all(),
                    f"the covariance matrix is singular in {self.dtype}; "
                    "give a larger noise",
                )
            else:
                self.pattern, self.context, self.dual_steps = passes.prepare(
                    self.gp, self.context, self.target
                )
                _check_step(solver, self.gp, self.pattern)
            if solver.is_folded:
                self.depth = solver.depth or converged_steps(self.gp, self.context) + 2
                self.folded = fold(self.gp, self.context, self.depth - 2)

    def answer(
        self, queries: NDArray, advance: Callable[[int], Any] = lambda count: None
    ) -> Answers:
        with np.errstate(over="ignore"):
            queries = queries.astype(self.dtype)
        rows = len(self.context.y)
        found = map_chunks(self._chunk, queries, rows, self.mesh, advance)
        error = np.where(self.is_safe & np.isfinite(found.error), found.error, np.inf)
        mean, variance = (a.astype(np.float64) for a in found[:2])
        return found._replace(
            mean=mean, variance=variance - float(self.target.offset), error=error
        )

    def _chunk(self, queries: Array) -> Answers:
        solver = self.solver
        if solver.exact:
            normal = passes.closed_form(self.gp, self.context, *self.factors, queries)
            zero = np.zeros(len(queries), int)
            return Answers(normal.mean, normal.variance, zero, zero, zero)
        if solver.is_folded:
            inputs = self.context, self.pattern, queries
            normal, error = passes.folded(self.gp, self.folded, self.target, *inputs)
            depths = np.full(len(queries), self.depth)
            return Answers(normal.mean, normal.variance, error, depths, depths + 1)
        if solver.model or solver.depth:
            return self._at_depth(queries, solver.depth or 0)
        if solver.construction == "conjugate_gradient":
            return passes.self_stopping(
                self.mesh, self.gp, self.target, self.context, self.pattern, queries
            )
        # Other schedules depend on their length, so it is doubled. A query keeps
        # the first answer that is certified, whatever its neighbours need.
        depth, best = 16, self._at_depth(queries, 16)
        while depth < MAX_DEPTH and (open_ := ~(best.error <= solver.tolerance)).any():
            depth *= 2
            deeper = self._at_depth(queries, depth)
            best = jax.tree.map(
                lambda new, old: np.where(open_, new, old), deeper, best
            )
        return best

    def _at_depth(self, queries: Array, depth: int) -> Answers:
        solver, shared_inputs = self.solver, (self.context, self.pattern, queries)
        has_residual = solver.construction in constructions.CALIBRATED
        target = self.target if has_residual and not solver.model else None
        if solver.model:
            counts = solver.model.layer_counts()
            normal = passes.trained(solver.model, self.gp, self.context, queries)
        else:
            weights = solver.weights(self.gp, depth)
            counts = weights.counts_after()
            normal, error = passes.at_depth(weights, target, *shared_inputs)
        if target is None:
            error = passes.against_reference(
                self.mesh, normal, self.gp, self.target, *shared_inputs
            )
        each = (np.full(len(queries), count) for count in counts)
        return jax.device_get(Answers(normal.mean, normal.variance, error, *each))


def _dtype(solver: Solver, n: int, amplification: float) -> np.dtype:
    if solver.precision != "auto":
        return np.dtype(solver.precision)
    if solver.is_folded:  # P is rounded before it meets k, which costs a digit.
        amplification *= 10
    is_deep = (solver.depth or MAX_DEPTH) > _FLOAT32_DEPTH and not solver.model
    single = (
        n > precision.SMALL
        and precision.is_safe(np.float32, amplification, solver.tolerance)
        and not (solver.construction == "richardson" and is_deep)
    )
    return np.dtype(np.float32 if single else np.float64)


def _check_step(solver: Solver, gp: GP, pattern: tuple) -> None:
    """Reports a Richardson step that must diverge, however few layers show it."""
    if solver.step is None or solver.construction != "richardson":
        return
    largest = 1.0  # Of D⁻¹A.
    if not solver.normalize:
        v = np.random.default_rng(0).random(len(pattern[0])).astype(pattern[0].dtype)
        # Power iteration stays below λ₁, so no good step is refused.
        for _ in range(50):
            v = functools.reduce(kernels.matmul, pattern, v / np.linalg.norm(v))
        largest = float(gp.amplitude**2 * np.linalg.norm(v) + gp.noise**2)
    if solver.step * largest >= 2:
        raise DivergenceError(
            f"richardson diverges: the step is {solver.step * largest / 2:.3g} times "
            "the admissible one for these data; use a smaller step, or leave it out"
        )
