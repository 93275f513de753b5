"""A solver that has read a table, and any number of queries through it, in chunks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl.certify import rounding
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.errors import DivergenceError, require
from ppd_icl.estimators import plans, stability, weighing
from ppd_icl.estimators.options import Options
from ppd_icl.estimators.plans import Plan, Problem
from ppd_icl.gp import error_bars, repeats
from ppd_icl.gp.neighbors import Search
from ppd_icl.kernels import GP
from ppd_icl.predictor.runner import map_chunks
from ppd_icl.solvers import kriging, mixture, neighbors
from ppd_icl.solvers.solver import Solution, Solver
from ppd_icl.support import limits, sharding
from ppd_icl.tasks import Context

# Up to this many rows a chunk's memory is small, and so is worth spending: more
# queries wait to refill the slots, and a second chunk runs beside the first, since
# the work between two matmuls is too short to be split over cores.
FEW_ROWS = 2048


class Reading:
    """The rows, read under one plan.

    Attributes:
      solver: the composed posterior, at the `depth` that queries start from.
      extra: by how much the rows' least noise variance exceeds a new label's.
      shares, kept: a mixture's weights, and the settings that queries are answered for.
    """

    solver: Solver

    def __init__(
        self,
        plan: Plan,
        gps: list[GP],
        context: Context,
        extra: float,
        earlier: "Reading | None",
    ) -> None:
        self.plan, self.extra, self.rows = plan, extra, len(context.y)
        options, padded = plan.options, _padded(context, plan, bool(earlier))
        self.depth = options.depth or (3 if options.stops else 16)
        self.shares = mixture.Shares(np.zeros(1), np.ones(1), np.zeros(1))
        self.context, gp, self.kept = plan.place(padded), gps[0], [0]
        if options.construction.mixes:
            self.shares, self.depth = weighing.weigh(plan, gps, padded)
            self.kept = np.flatnonzero(
                self.shares.weights + self.shares.errors
            ).tolist()
            gp = weighing.stack([gps[h] for h in self.kept])
        self.problem = Problem(plan, gp, self._accuracy(gp), padded.x, self.rows)
        self.recipe = functools.cache(functools.partial(plans.recipe, self.problem))
        if earlier and not options.construction.mixes:
            # Only this call holds the earlier cache, which can then be freed.
            old = getattr(earlier.solver, "inner", earlier.solver), earlier.rows
            first = plans.recipe(self.problem._replace(earlier=old), self.depth)
        else:
            first = self.recipe(self.depth)
        self.weights, self.gain = first.weights, first.gain
        self.solver = self.read(first)

    def _accuracy(self, gp: GP) -> Accuracy:
        shared, options = gp.noise**2 - self.extra, self.plan.options
        added = shared * (shared > 0) * (not options.latent)
        return Accuracy(options.tolerance + 0 * added, added)

    def read(self, recipe: plans.Recipe) -> Solver:
        """Each option wraps the `condition` so far, whichever that is."""
        plan, gp, x = self.plan, self.problem.gp, self.problem.x
        options, read = plan.options, recipe.condition
        kernel: Any = gp.kernel
        if options.has_bars:
            read = Partial(error_bars.condition, read, plan.place(gp))
            x, kernel = x[:, :-1], kernel.kernel
        if options.construction.mixes:
            evidence = plan.place(self.shares.evidence[self.kept])
            read = Partial(mixture.condition, read, evidence)
        if options.estimates_mean:
            c, alone = (
                gp.amplitude * x[0, -1],
                kernel.last_alone(self.context.x.shape[1]),
            )
            read = Partial(kriging.condition, read, *plan.place((c, alone)))
        if options.neighbors:
            read = Partial(neighbors.condition, read, plan.place(gp), options.neighbors)
        return read(self.context)


def _padded(context: Context, plan: Plan, is_growing: bool) -> Context:
    """With labels [n, k]. A full table gets a mask if padded ones share its size."""
    n, more = len(context.y), [(0, plan.size - len(context.y)), (0, 0)]
    context = dataclasses.replace(context, y=context.y.reshape(n, -1))
    if n == plan.size and not (is_growing or plan.options.is_audited):
        return context
    context = jax.tree.map(lambda a: np.pad(a, more[: a.ndim]), context)
    return dataclasses.replace(context, mask=np.arange(plan.size) < n)


def _without_repeats(
    gp: GP, context: Context, options: Options
) -> tuple[list[GP], Context]:
    site = repeats.sites_of(context.x)
    sizes, count = np.bincount(site), options.neighbors or 0
    # A stray repeat crowds out nothing, and is not worth every row's error bar.
    if len(sizes) > 0.95 * len(site) and sizes.max() <= max(count / 4, 1):
        return [gp], context
    if options.approximates:
        return [gp], repeats.summed(context, site)
    quiet = dataclasses.replace(gp, noise=0 * gp.noise)
    return [quiet], repeats.merged(context, site, gp.noise)


class Prepared:
    """The first plan that fits in memory and can reach the tolerance, or the best.

    Args:
      context: the rows. Its `extra` has what else they bring; see `Observation`.
      earlier: one for the first of these rows, whose work is kept where it can be.
    """

    reading: Reading

    def __init__(
        self,
        gps: list[GP],
        context: Context,
        options: Options,
        earlier: "Prepared | None" = None,
    ) -> None:
        noise = gps[0].noise
        if options.neighbors and options.merges_repeats:
            gps, context = _without_repeats(gps[0], context, options)
        x, bars, extra = context.x, context.extra.get("error_bar"), 0.0
        has_bars = bars is not None and not options.approximates
        self.tolerance, self.search = options.tolerance, None
        inner = options.tolerance * (kriging.SHARE if options.estimates_mean else 1)
        options = dataclasses.replace(options, tolerance=inner, has_bars=has_bars)
        if bars is not None and has_bars:
            extra = float(bars.min() ** 2 + (gps[0].noise ** 2 - noise**2))
            gps, x = error_bars.absorb(gps, x, bars)
            context = Context(x, context.y)
        self.context = context
        old = None if options.neighbors or not earlier else earlier.reading
        if old and (old.extra != extra or old.plan.options.has_bars != has_bars):
            old = None
        tried = list(plans.plans(gps, x, options, bool(old)))
        if old and old.plan.key in (keys := [plan.key for plan in tried]):
            # Going back to a faster plan would read every row again.
            del tried[: keys.index(old.plan.key)]
        available = limits.check_memory(len(x), min(plan.bytes for plan in tried))
        least = None
        for plan in (plan for plan in tried if plan.bytes <= available):
            same = old if old and old.plan.key == plan.key else None
            with sharding.working(plan.dtype, plan.mesh):
                reading = Reading(plan, gps, context, extra, same)
                floor = _floor(reading)
            if least is None or floor <= least:
                self.reading, least = reading, floor
            if floor <= options.tolerance / 2:
                break
        self.plan = self.reading.plan
        if options.neighbors:
            self.search = Search(x / gps[0].lengthscale, gps[0].kernel)
        if options.step is not None and not (options.exact or options.model):
            x = x[self._near(x[:1])[0]] if self.search else x
            stability.check_step(options.step, self.plan, gps[0], x)

    def _near(self, queries: NDArray) -> NDArray:
        assert self.search and self.plan.options.neighbors
        scaled = queries / self.reading.problem.gp.lengthscale
        return self.search(scaled, self.plan.options.neighbors).astype(np.int32)

    def answer(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        joint: bool = False,
    ) -> Solution:
        """In float64, with moments [q, targets, settings that are kept]."""
        reading, plan, depth = self.reading, self.plan, self.reading.depth
        with np.errstate(over="ignore"):
            more = (0, 0), (0, int(plan.options.has_bars))
            queries = np.pad(queries, more).astype(plan.dtype)
        best = self._solve(reading.solver, queries, advance, joint)
        # The depth doubles, and each query keeps its own first certified answer.
        while plan.options.deepens and depth < limits.MAX_DEPTH:
            added = np.reshape(reading.problem.accuracy.added, (1, 1, -1))
            with np.errstate(all="ignore"):
                error = rounding.relative(best.errors, best.variance, added)
            if not (left := ~(error <= self.tolerance).all((1, 2))).any():
                break
            with sharding.working(plan.dtype, plan.mesh):
                solver = reading.read(reading.recipe(depth := 2 * depth))
            deeper = self._solve(solver, queries[left], lambda count: None, joint)
            best = jax.tree.map(np.array, best)
            for whole, part in zip(*map(jax.tree.leaves, (best, deeper)), strict=True):
                whole[left] = part
        return best

    def _solve(
        self, solver: Solver, queries: NDArray, advance: Callable, joint: bool
    ) -> Solution:
        options, mesh = self.plan.options, self.plan.mesh
        is_light = options.is_audited or options.approximates or bool(options.neighbors)
        found = map_chunks(
            functools.partial(solve_chunk, mesh, joint, solver),
            queries,
            mesh,
            advance,
            is_light or self.reading.rows <= FEW_ROWS,
            options.neighbors or self.plan.size,
            lambda chunk: (chunk, self._near(chunk)) if self.search else (chunk,),
            options.exact and bool(options.neighbors),
        )
        moments = jax.tree.map(lambda a: np.atleast_3d(a).astype(float), found[:3])
        return Solution(*moments, *found[3:])


def _floor(reading: Reading) -> float:
    """The one number that comes back from the device, to decide the precision by."""
    floor, options = float(reading.solver.floor), reading.plan.options
    require(
        not (options.exact and np.isnan(floor)),
        f"the covariance is singular in {reading.plan.dtype}; give a larger noise",
    )
    if options.approximates and np.isnan(floor):
        raise DivergenceError(
            "the sites left the finite numbers; use precision=float64, give a smaller "
            "amplitude or a larger noise, or check the likelihood"
        )
    return np.inf if np.isnan(floor) else floor


@jax.jit(static_argnames=("mesh", "joint"))
def solve_chunk(mesh: Mesh, joint: bool, solver: Solver, chunk: tuple) -> Solution:
    """The queries, and any of their neighbours' places, are split over the mesh."""

    def solve(solver: Any, chunk: tuple) -> Solution:
        return solver.solve(chunk[0], joint, *chunk[1:])

    return sharding.on_each_device(solve, mesh)(solver, chunk)
