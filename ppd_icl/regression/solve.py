"""The two moments at each query, with a bound on their error. Standard units."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl import constructions, kernels, sharding
from ppd_icl.constructions import certificate
from ppd_icl.distributions import Normal
from ppd_icl.errors import DivergenceError, require
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.models import model as models
from ppd_icl.regression import limits, precision
from ppd_icl.regression.chunks import map_chunks
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared
from ppd_icl.transformer.weights import Transformer

MAX_DEPTH = 4096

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

    def weights(self, gp: GP, depth: int) -> Transformer:
        options: dict[str, Any] = {} if self.normalize else {"normalize": False}
        options |= {} if self.step is None else {"step": self.step}
        return constructions.get(self.construction)(gp, depth, **options)


class Answers(NamedTuple):
    """For each query. `error` bounds both moments' relative errors, or is inf."""

    mean: Any
    variance: Any
    error: Any
    depth: Any
    layers: Any

    @property
    def diverged(self) -> NDArray:
        """Not finite, or with no positive variance."""
        sound = (
            np.isfinite(self.mean) & np.isfinite(self.variance) & (self.variance > 0)
        )
        return ~sound


class Problem:
    """One GP and one context on the devices, ready for any number of queries.

    The attention pattern and the certificate's b are computed once, here.
    """

    def __init__(self, gp: GP, x: NDArray, y: NDArray, solver: Solver) -> None:
        self.solver, self.mesh = solver, sharding.mesh(jax.local_devices())
        amplification = precision.amplification(gp, x, y)
        self.dtype = _dtype(solver, len(y), amplification)
        self.is_safe = precision.is_safe(self.dtype, amplification, solver.tolerance)
        limits.check_memory(len(y), self.dtype.itemsize, 3 if solver.exact else 2)
        offset = gp.noise**2 if solver.latent else 0.0
        target = certificate.Target(gp.noise, solver.tolerance, offset)
        with self._precision():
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
                self.pattern, self.context, self.dual_steps = _prepare(
                    self.gp, self.context, self.target
                )
                _check_step(solver, self.gp, self.pattern)

    def _precision(self) -> Any:
        return jax.enable_x64(self.dtype == np.float64)

    def answer(
        self, queries: NDArray, advance: Callable[[int], Any] = lambda count: None
    ) -> Answers:
        with self._precision(), np.errstate(over="ignore", invalid="ignore"):
            found = map_chunks(
                self._chunk, queries.astype(self.dtype), self.mesh, advance
            )
        error = np.where(self.is_safe & np.isfinite(found.error), found.error, np.inf)
        mean, variance = (a.astype(np.float64) for a in found[:2])
        return found._replace(
            mean=mean, variance=variance - float(self.target.offset), error=error
        )

    def _chunk(self, queries: Array) -> Answers:
        solver = self.solver
        if solver.exact:
            normal = _condition(self.gp, self.context, *self.factors, queries)
            zero = np.zeros(len(queries), int)
            return Answers(normal.mean, normal.variance, zero, zero, zero)
        if solver.model or solver.depth:
            return self._at_depth(queries, solver.depth or 0)
        if solver.construction == "conjugate_gradient":
            return _self_stopping(
                self.gp, self.target, self.context, self.pattern, queries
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
        if solver.model:
            counts = solver.model.layer_counts()
            normal = _trained(solver.model, self.gp, self.context, queries)
        else:
            weights = solver.weights(self.gp, depth)
            counts = weights.counts_after()
            normal, error = _forward(weights, self.target, *shared_inputs)
        if solver.model or solver.construction not in (
            "momentum",
            "conjugate_gradient",
        ):
            error = _against_reference(normal, self.gp, self.target, *shared_inputs)
        each = (np.full(len(queries), count) for count in counts)
        return jax.device_get(Answers(normal.mean, normal.variance, error, *each))


def _dtype(solver: Solver, n: int, amplification: float) -> np.dtype:
    if solver.precision != "auto":
        return np.dtype(solver.precision)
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
        for _ in range(
            50
        ):  # Power iteration stays below λ₁, so no good step is refused.
            v = functools.reduce(kernels.matmul, pattern, v / np.linalg.norm(v))
        largest = float(gp.amplitude**2 * np.linalg.norm(v) + gp.noise**2)
    if solver.step * largest >= 2:
        raise DivergenceError(
            f"richardson diverges: the step is {solver.step * largest / 2:.3g} times "
            "the "
            "admissible one for these data; use a smaller step, or leave it out"
        )


_condition = jax.jit(exact.condition)


@jax.jit
def _prepare(gp: GP, context: Context, target: certificate.Target) -> tuple:
    pattern = shared.encode(constructions.conjugate_gradient(gp, 3), context)
    return pattern, *certificate.with_dual(
        gp, context, MAX_DEPTH, target.tolerance, pattern
    )


@jax.jit
def _self_stopping(
    gp: GP, target: certificate.Target, context: Context, pattern: tuple, queries: Array
) -> Answers:
    weights = certificate.self_stopping(gp, MAX_DEPTH, target)
    output = shared.forward(weights, context, queries, pattern)
    normal, error = (
        head.moments(output),
        certificate.certify(target, output.state, context),
    )
    return Answers(
        normal.mean, normal.variance, error, *weights.counts_after(output.steps)
    )


@jax.jit
def _forward(
    weights: Transformer,
    target: certificate.Target,
    context: Context,
    pattern: tuple,
    queries: Array,
) -> tuple[Normal, Array | None]:
    output = shared.forward(weights, context, queries, pattern)
    has_residual = {"r", "variance"} <= set(weights.channels)
    error = certificate.certify(target, output.state, context) if has_residual else None
    return head.moments(output), error


@jax.jit
def _against_reference(
    normal: Normal, gp: GP, target: certificate.Target, *shared_inputs: Any
) -> Array:
    """The bound for weights with no residual: their gap to a certified answer."""
    tighter = target._replace(tolerance=target.tolerance / 4)
    reference = _self_stopping(gp, tighter, *shared_inputs)
    least = (reference.variance - target.offset) / (1 + reference.error)
    gaps = (
        abs(normal.mean - reference.mean) / least**0.5,
        abs(normal.variance - reference.variance) / least,
    )
    return jnp.maximum(*gaps) + reference.error


@jax.jit
def _trained(model: models.Model, gp: GP, context: Context, queries: Array) -> Normal:
    """A trained model's answer, on data rescaled to its lengthscale and amplitude."""
    stretch, gain = (
        (model.gp.lengthscale * gp.scales)[None],
        model.gp.amplitude / gp.amplitude,
    )
    rescaled = Context(context.x * stretch, context.y * gain)
    normal = models.predict(model, rescaled, queries * stretch).continuous
    assert normal is not None
    return Normal(normal.mean / gain, normal.variance / gain**2)
