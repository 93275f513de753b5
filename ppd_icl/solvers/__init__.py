"""The solvers, and the choice among them, which never looks at a query."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels, limits, sharding
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.solvers import precision
from ppd_icl.solvers.approximate import Approximate
from ppd_icl.solvers.cached import Cached
from ppd_icl.solvers.chunks import FEW_ROWS, map_chunks
from ppd_icl.solvers.exact import Exact
from ppd_icl.solvers.iterative import Iterative
from ppd_icl.solvers.local import Local
from ppd_icl.solvers.mixed import Mixed
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.solvers.trained import Trained
from ppd_icl.tasks import Context

# The first that suits the options is taken.
SOLVERS: tuple[type[Solver], ...] = (
    Local,
    Exact,
    Trained,
    Mixed,
    Approximate,
    Cached,
    Iterative,
)


class Plan(NamedTuple):
    """A solver for one construction in one precision, and the room that it takes."""

    kind: type[Solver]
    options: Options
    dtype: np.dtype
    size: int
    bytes: float

    @property
    def key(self) -> tuple:
        return self.options.construction, self.dtype


def _plans(gps: list[GP], x: NDArray, options: Options, earlier: Any) -> Iterator[Plan]:
    """From the fastest to the most robust."""
    (n, d), choices = x.shape, [options]
    if options.fallback:
        choices.append(dataclasses.replace(options, construction=options.fallback))
        # A linear kernel's A is solved in d + 1 steps that cost n·d each.
        is_linear = options.kernel is kernels.linear and not options.has_formula
        if is_linear and n > max(precision.SMALL, 2 * d):
            choices.reverse()
    for choice in choices:
        kind = next(kind for kind in SOLVERS if kind.suits(choice))
        size, matrices = kind.room(n, choice, earlier)
        for dtype in precision.candidates(gps, x, choice):
            yield Plan(kind, choice, dtype, size, matrices * size**2 * dtype.itemsize)


class Prepared:
    """The first plan that fits in memory and can reach the tolerance, or the best.

    Args:
      context: the rows. Its `extra` has what else they bring, as the fields of `Row`.
      earlier: one for the first of these rows, whose work is kept where it can be.
    """

    plan: Plan
    solver: Solver

    def __init__(
        self,
        gps: list[GP],
        context: Context,
        options: Options,
        earlier: "Prepared | None" = None,
    ) -> None:
        x, y, extra = context.x, context.y, context.extra
        self.rows = len(y)
        self.least_bar: float | None = None
        if "error_bar" in extra and not options.approximates:
            self.least_bar = float(extra["error_bar"].min())
            (gps, x), extra = error_bars.absorb(gps, x, extra["error_bar"]), {}
        if options.neighbors or (earlier and earlier.least_bar != self.least_bar):
            earlier = None
        plans = list(_plans(gps, x, options, earlier and earlier.solver))
        keys = [plan.key for plan in plans]
        if earlier and earlier.plan.key in keys:
            # Going back to a faster plan would read every row again.
            del plans[: keys.index(earlier.plan.key)]
        available = limits.check_memory(len(y), min(plan.bytes for plan in plans))
        least = None
        for plan in (plan for plan in plans if plan.bytes <= available):
            rows = _padded(Context(x, y, None, extra), plan.size, bool(earlier))
            problem = Problem(
                gps,
                rows,
                len(y),
                plan.options,
                plan.dtype,
                sharding.local(plan.dtype),
                self.least_bar or 0.0,
            )
            same = earlier.solver if earlier and earlier.plan.key == plan.key else None
            solver = plan.kind()
            with problem.working():
                solver.prepare(problem, same)
            floor = np.nan_to_num(solver.floor, nan=np.inf)
            if least is None or floor <= least:
                self.plan, self.solver, least = plan, solver, floor
                self.mesh = problem.mesh
            if floor <= options.tolerance / 2:
                break

    def answer(
        self,
        queries: NDArray,
        advance: Callable[[int], Any] = lambda count: None,
        joint: bool = False,
    ) -> Solution:
        """In float64, with a column of moments for each GP that is kept."""
        if self.least_bar is not None:
            queries = np.pad(queries, ((0, 0), (0, 1)))
        with np.errstate(over="ignore"):
            queries = queries.astype(self.plan.dtype)
        answer = functools.partial(self.solver.answer, joint=joint)
        is_light = self.solver.is_light or self.rows <= FEW_ROWS
        found = map_chunks(
            answer, queries, self.mesh, advance, is_light, self.solver.gather
        )
        columns = jax.tree.map(lambda a: a.reshape(len(a), -1).astype(float), found[:3])
        return Solution(*columns, *found[3:])


def _padded(context: Context, size: int, is_growing: bool) -> Context:
    n = len(context.y)
    if n == size and not is_growing:
        return context
    more = [(0, size - n), (0, 0)]
    context = jax.tree.map(lambda a: np.pad(a, more[: a.ndim]), context)
    return dataclasses.replace(context, mask=np.arange(size) < n)
