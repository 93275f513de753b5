"""What Python decides once, at `fit`: precision, room, weights, and which solvers.

No decision looks at a query.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.certify import rounding
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import newton_schulz, readout
from ppd_icl.constructions.record import Build
from ppd_icl.errors import InputError, require
from ppd_icl.estimators.options import Options
from ppd_icl.fit.space import FLOOR
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model
from ppd_icl.solvers import approximate, audited, calibrated, exact, network, refereed
from ppd_icl.solvers.solver import Condition
from ppd_icl.support import limits, sharding
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer import checks, posterior
from ppd_icl.transformer.weights import Transformer

# Up to this many rows float64 costs nothing that can be noticed.
SMALL = 256

# Sites that have not settled by this depth are reported.
_DEEPEST_SWEEP = 412

# Appending more than this share of the rows is slower than factorising again.
_FEW = 0.02


class Plan(NamedTuple):
    """One construction in one precision, the rows that it pads to, and its bytes."""

    options: Options
    dtype: np.dtype
    mesh: Mesh
    size: int
    bytes: float

    @property
    def key(self) -> tuple:
        return self.options.construction, self.dtype

    @property
    def precise(self) -> Mesh:
        return sharding.precise(self.options.dtype)

    def place(self, tree: Any) -> Any:
        """On every device, in the working precision."""
        return jax.device_put(
            sharding.cast(tree, self.dtype), sharding.whole(self.mesh)
        )


@jax.jit
def _degree_and_radius(gp: GP, x: Array) -> tuple[Array, Array]:
    degree = abs(gp.covariance(x, x)).sum(1).max()
    return degree, kernels.radius(gp.kernel, x * gp.scales[None])


def _single_may_do(gp: GP, x: NDArray, options: Options) -> bool:
    """From a sample of the rows. To try float32 in vain is to read them twice."""
    n, eps = len(x), np.finfo(np.float32).eps
    degree, radius = map(
        float, _degree_and_radius(gp, x[np.arange(SMALL) * n // SMALL])
    )
    growth = degree * n / SMALL / gp.noise**2  # It bounds A's condition number.
    if options.is_audited:
        ratio = (gp.amplitude / gp.noise) ** 2
        growth = growth**0.5 * ratio  # Measured: the audit's bound.
        # What a rounded k does to the mean, if yᵀA⁻¹y is about n. The audit doubles it.
        if (
            2 * rounding.SAFETY * eps * (1 + radius) * n**0.5 * ratio
            > 0.75 * options.tolerance
        ):
            return False
    return eps * growth <= min(options.tolerance, 0.01) / 10


def _precisions(gps: list[GP], x: NDArray, options: Options) -> list[np.dtype]:
    """float32 where it is worth trying. The solver's `floor` says if it is kept."""
    if options.dtype is not None:
        return [options.dtype]
    is_deep = (options.depth or limits.MAX_DEPTH) > options.construction.float32_depth
    single = not (len(x) <= SMALL or options.neighbors or is_deep)
    single = single and all(_single_may_do(gp, x, options) for gp in gps)
    return [*map(np.dtype, ["float32", "float64"] if single else ["float64"])]


def _is_refitted_often(n: int, options: Options) -> bool:
    """A search fits a small table again for each new row.

    Spare layers and padding then cost less than the programs that they save.
    """
    return n <= SMALL and not (options.noise and options.amplitude)


def _room(n: int, options: Options, is_growing: bool, span: int) -> tuple[int, float]:
    """The rows to pad to, and how many square matrices of that size are held.

    A table that grows is padded to a size class, to compile less often.
    """
    size = padded_size(n) if is_growing else n
    if options.neighbors:
        return n, 0
    if options.has_network:  # One that trained on a single size need not heed a mask.
        return n, 8
    if options.approximates:  # Small tables take longer to compile for than to pad.
        return padded_size(n) if n <= 128 else size, 10
    if not options.is_audited:
        return size, 3 if options.exact else 2
    if options.depth:
        return size, 8
    return padded_size(size, is_fine=True), 1.3 if is_growing else 0.75


def plans(
    gps: list[GP], x: NDArray, options: Options, is_growing: bool
) -> Iterator[Plan]:
    """From the fastest to the most robust."""
    (n, d), choices = x.shape, [options]
    if options.fallback:
        choices.append(dataclasses.replace(options, construction=options.fallback))
        # A linear kernel's A is solved in d + 1 steps that cost n·d each.
        is_linear = options.kernel is kernels.linear and not options.has_formula
        if is_linear and n > max(SMALL, 2 * d):
            choices.reverse()
    for choice in choices:
        for dtype in _precisions(gps, x, choice):
            mesh = sharding.local(dtype)
            size, matrices = _room(n, choice, is_growing, sharding.span(mesh))
            yield Plan(choice, dtype, mesh, size, matrices * size**2 * dtype.itemsize)


class Problem(NamedTuple):
    """A plan with its rows, on the host and in float64.

    Attributes:
      gp: under a mixture, its settings on a leading axis.
      x: the features, with any padding after the real `rows`.
      earlier: a solver of this plan for the first rows, and their number.
    """

    plan: Plan
    gp: GP
    accuracy: Accuracy
    x: NDArray
    rows: int
    earlier: tuple[Any, int] | None = None


class Recipe(NamedTuple):
    """Weights, the function that reads rows with them, and any factor on the labels."""

    weights: Transformer | None
    condition: Condition
    gain: Any = 1.0


def recipe(problem: Problem, depth: int) -> Recipe:
    """By what the construction has declared. `depth` serves if it knows no other."""
    (plan, gp, accuracy, *_), options = problem, problem.plan.options
    construction, given = options.construction, (gp, accuracy)

    def bound(weights: Any, function: Any, *arguments: Any, gain: Any = 1.0) -> Recipe:
        return Recipe(weights, plan.place(Partial(function, *arguments)), gain)

    if options.exact:
        old, first = problem.earlier or (None, 0)
        if old and problem.rows - first <= max(_FEW * problem.rows, 8):
            rows = old.factor, first, problem.rows
            return Recipe(None, Partial(exact.extend, *plan.place(given), *rows))
        return bound(None, exact.condition, *given)
    if options.model and options.has_network:
        return bound(None, network.condition, options.model, options.scaling, *given)
    if model := options.model:
        weights, gain = _trained(model, plan.place(gp))
        return bound(weights, refereed.condition, weights, gain, *given, gain=gain)
    if construction.mixes:
        weights = _lanes(construction.build, plan.place(gp), depth)
        return bound(weights, calibrated.as_written, weights, gp.noise**2, *given)
    if construction.approximates:
        weights = _approximating(options, gp)
        return bound(weights, approximate.condition, weights)
    if construction.whitens:
        weights, of_f = _whitening(problem)
        if options.is_audited:
            return Recipe(weights, functools.partial(_audited, problem, of_f))
    else:  # From the host's GP, since on a device each weight would be a program.
        weights = options.weights(sharding.cast(gp, plan.dtype), depth)
    if not construction.calibrated:
        return bound(weights, refereed.condition, weights, 1.0, *given)
    readout.require_calibrated(sharding.cast(gp, plan.dtype), weights)
    function = calibrated.stopping if options.stops else calibrated.condition
    return bound(weights, function, weights, *given)


@jax.jit
def _trained(model: Model, gp: GP) -> tuple[Transformer, Array]:
    return refereed.rescaled(model.weights, model.gp, gp)


@jax.jit(static_argnames=("build", "depth"))
def _lanes(build: Build, settings: GP, depth: int) -> Transformer:
    """One lane for each setting. The compiler drops what only the evidence needs."""
    return jax.vmap(lambda gp: build(gp, depth, 1.0))(settings)


def _approximating(options: Options, gp: GP) -> Transformer:
    with sharding.float64_on_host():
        weights = jax.device_get(options.weights(gp, options.depth or _DEEPEST_SWEEP))
    require(
        weights.is_cached and "unsettled" in weights.readout,
        "the construction is declared to approximate, and does not; give it cached "
        "weights, and read out `unsettled`",
    )
    return weights


@jax.jit
def _largest_variance(gp: GP, x: Array) -> Array:
    return gp.latent_variance(x).max()


@jax.jit(static_argnames=("build", "depth", "span"))
def _build(build: Build, gp: GP, depth: int, rows: float, span: int | None) -> tuple:
    """The weights; and the same for f, which keeps the digits of a small variance."""
    weights = build(gp, depth, rows=rows, span=span)
    of_f = weights.readout | {"variance": weights.readout["variance"] | {"one": 0}}
    return weights, dataclasses.replace(weights, readout=of_f)


def _whitening(problem: Problem) -> tuple[Transformer, Transformer]:
    """At a given depth the rows are one span: only converged spans can be joined."""
    (plan, own, _, x, rows, _), options = problem, problem.plan.options
    construction, gp, top = options.construction, plan.place(own), own.amplitude**2
    assert construction.whitens is not None
    if not kernels.traits(own.kernel).is_stationary:  # The real rows fill any padding.
        top = float(_largest_variance(gp, plan.place(np.resize(x[:rows], x.shape))))
    span = None if options.depth or options.neighbors else sharding.span(plan.mesh)
    degree = (span or min(options.neighbors or rows, rows)) * top
    noise = own.noise
    if span and _is_refitted_often(rows, options):
        noise = min(noise, FLOOR * own.amplitude)
    depth = options.depth or construction.whitens(min(1 + degree / noise**2, 1e30))
    built = _build(construction.build, gp, depth, degree / own.amplitude**2, span)
    if construction.build is not newton_schulz:
        _require_whitening(built[0], gp)
    return built


def _require_whitening(weights: Transformer, gp: GP) -> None:
    """Checks the parts that the audit takes on trust."""
    models = weights, _build(newton_schulz, gp, 3, 1.0, None)[0]
    trusted = [(w.answering, w.readout, w.finish, w.scales) for w in models]
    try:
        chex.assert_trees_all_close(*jax.device_get(trusted))
        assert weights.kernel == gp.kernel
        assert not any(b.written & {"one", "label"} for b in weights.reading)
    except (AssertionError, ValueError):
        raise InputError(
            "the construction is declared to whiten, and does not; keep the kernel, "
            "the scales, the labels, the last block and the readout of `newton_schulz`"
        ) from None


def _audited(
    problem: Problem, weights: Transformer, context: Context
) -> audited.Audited:
    plan, (old, first) = problem.plan, problem.earlier or (None, 0)
    require(
        context.y.shape[1] == 1 or "z" not in checks.fed_by_labels(weights),
        "this construction's cache reads the labels, so several targets or an "
        "estimated mean cannot share it; use newton_schulz",
    )
    cache = old.posterior.cache if old and weights.span else None
    read = posterior.extend(weights, context, cache, first if cache else 0)
    is_last = plan.options.dtype is not None or plan.dtype == np.float64
    truth = problem.gp, problem.x, problem.accuracy
    return audited.audited(read, *truth, plan.precise, is_last)
