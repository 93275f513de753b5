"""Attention to each query's nearest rows: the same weights, under a mask.

A masked row changes nothing, so only the m rows that are not masked are gathered. The
forward pass is then mapped over the queries, and its cost does not depend on n. Error
bounds are against the GP of those m rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from ppd_icl import kernels, sharding
from ppd_icl.gp import error_bars, neighbors
from ppd_icl.kernels import GP
from ppd_icl.models.model import Model
from ppd_icl.options import Options
from ppd_icl.solvers import approximate, exact, iterative, passes, trained
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import head, shared

# Neighbourhoods go in batches with about this many entries in their patterns,
# which then stay in the processor's cache.
_ENTRIES = 2**16

# `(what it is made of, gp, context, accuracy, query) -> Solution`, for one query.
Method = Callable[..., Solution]


def _exact(
    _: None, gp: GP, context: Context, accuracy: tuple, query: Array
) -> Solution:
    found = exact.answer_from([exact.factorize(gp, context)], context, query, False)
    return jax.tree.map(lambda a: a.reshape(1), found)


def _approximate(
    weights: Any, gp: GP, context: Context, accuracy: tuple, query: Array
) -> Solution:
    return approximate.solve(weights, context, None, query)


def _rows(gp: GP, context: Context, accuracy: tuple) -> passes.Rows:
    return passes.read_rows(gp, error_bars.scaled(gp, context)[0], *accuracy)[0]


def _stopping(
    weights: Any, gp: GP, context: Context, accuracy: tuple, query: Array
) -> Solution:
    return passes.self_certified(True, weights, _rows(gp, context, accuracy), query)


def _refereed(
    made: Any, gp: GP, context: Context, accuracy: tuple, query: Array
) -> Solution:
    rows = _rows(gp, context, accuracy)
    if isinstance(made, Model):
        label = trained.label_of(made, gp, rows.context, None, query)
        counts = made.layer_counts()
    else:
        label = head.moments(shared.forward(made, rows.context, query))
        counts = made.counts_after()
    return passes.by_referee(label, counts, rows, query)


@functools.partial(jax.jit, static_argnames=("mesh", "method"))
def _answer(mesh: Mesh, method: Method, common: tuple, chunk: tuple) -> Solution:
    def answer(common: tuple, chunk: tuple[Context, Array]) -> Solution:
        made, gp, accuracy = common

        def one(own: tuple[Context, Array]) -> Solution:
            found = method(made, gp, own[0], accuracy, own[1][None])
            return jax.tree.map(lambda a: a[0], found)

        # A power of 2 divides the chunk, which then needs only one program.
        batch = 1 << max((_ENTRIES // chunk[0].y.shape[1] ** 2).bit_length() - 1, 0)
        return jax.lax.map(one, chunk, batch_size=min(batch, len(chunk[1])))

    return sharding.on_each_device(answer, mesh)(common, chunk)


class Local(Solver):
    is_light = True

    @staticmethod
    def suits(options: Options) -> bool:
        return options.neighbors is not None

    @staticmethod
    def room(rows: int, options: Options, earlier: Any) -> tuple[int, float]:
        return rows, 0

    def prepare(self, problem: Problem, earlier: Any) -> None:
        options, [gp] = problem.options, problem.gps
        self.problem, self.gp = problem, gp
        self.search = neighbors.Search(self._place(problem.context.x))
        self.built = functools.cache(self._built)
        self.depth = options.depth or (3 if options.construction.can_stop else 16)
        self.built(self.depth)
        if options.step is not None:
            first = self.gather(problem.context.x[:1].astype(problem.dtype))[0]
            context = jax.tree.map(lambda a: a[0], first)
            iterative.check_step(
                options, _rows(self.built(self.depth)[1][1], context, (1.0, 0.0))
            )

    def _place(self, x: NDArray) -> NDArray:
        return kernels.place(self.gp.kernel, x / self.gp.lengthscale)

    def _built(self, depth: int) -> tuple[Method, tuple]:
        problem, options = self.problem, self.problem.options
        gp = jax.tree.map(lambda a: np.asarray(a, problem.dtype), self.gp)
        method: Method = _refereed
        made: Any = options.model
        if options.exact:
            method = _exact
        elif options.approximates:
            method, made = _approximate, approximate.built(problem)
        elif not options.model:
            made = iterative.checked_weights(options, gp, depth)
            if options.construction.can_stop and not options.depth:
                method = _stopping
        accuracy = np.array([options.tolerance, problem.added(self.gp)], problem.dtype)
        return method, sharding.replicate((made, gp, tuple(accuracy)), problem.mesh)

    def gather(self, queries: NDArray) -> tuple[Context, NDArray]:
        assert self.problem.options.neighbors is not None
        # A query beyond the range of numbers is far from whichever rows are taken.
        place = np.nan_to_num(self._place(queries)).clip(-1e100, 1e100)
        near = self.search(place, self.problem.options.neighbors)
        context = self.problem.context
        return jax.tree.map(lambda a: a[near].astype(queries.dtype), context), queries

    def answer(self, queries: Any, joint: bool) -> Solution:
        options = self.problem.options

        def at_depth(depth: int) -> Solution:
            return _answer(self.problem.mesh, *self.built(depth), queries)

        if options.depth or options.model or self.built(self.depth)[0] is not _refereed:
            return at_depth(self.depth)
        added = self.problem.added(self.gp)
        return passes.deepen(at_depth, self.depth, options.tolerance, added)
