"""Weights that whiten the rows once, at `fit`, so that a query attends only once."""

import dataclasses
import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ppd_icl import kernels, sharding
from ppd_icl.constructions import audit, newton_schulz, rounding
from ppd_icl.constructions.record import Build
from ppd_icl.errors import InputError
from ppd_icl.kernels import GP
from ppd_icl.options import Options
from ppd_icl.solvers import passes
from ppd_icl.solvers.chunks import map_chunks
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context
from ppd_icl.transformer import cached, head, shared
from ppd_icl.transformer.weights import Transformer

# Rows read at a time. Shorter spans make slow matmuls, and longer ones costly steps.
SPAN = 128

_empty = jax.jit(cached.empty)
_read = jax.jit(cached.read, donate_argnames="cache")


@jax.jit
def _top(gp: GP, context: Context) -> Array:
    return context.masked(gp.latent_variance(context.x)).max()


@functools.partial(jax.jit, static_argnames=("build", "depth", "span"))
def _build(
    build: Build, gp: GP, depth: int, rows: float, span: int | None
) -> tuple[Transformer, Any]:
    """The weights, which read out f; and the parts that the audit takes on trust."""
    weights, model = build(gp, depth, rows=rows, span=span), newton_schulz(gp, 3)
    trusted = [(w.answering, w.readout, w.finish, w.scales) for w in (weights, model)]
    readout = weights.readout | {"variance": weights.readout["variance"] | {"one": 0}}
    return dataclasses.replace(weights, readout=readout), trusted


@functools.partial(jax.jit, static_argnames=("mesh", "joint", "looks_twice"))
def _answer(
    mesh: Mesh, joint: bool, looks_twice: bool, prepared: tuple, queries: Array
) -> Solution:
    def answer(prepared: tuple, queries: Array) -> Solution:
        gp, weights, context, cache, checked, counts = prepared
        output = shared.forward(weights, context, queries, cache)
        f, w = head.moments(output), output.state.query["w"]
        errors = checked.errors(
            kernels.matmul(w, checked.residuals),
            gp.latent_variance(queries),
            f.variance,
        )
        if looks_twice:
            closer = audit.second_look(
                checked, gp, context, cache["z"], queries, w, f.variance
            )
            errors = errors._replace(variance=jnp.fmin(errors.variance, closer))
        return passes.solution(f, errors, counts, (w, w) if joint else None)

    return sharding.on_each_device(answer, mesh)(prepared, queries)


class Cached(Solver):
    """At a given depth the rows are one span: only converged spans can be joined."""

    is_light = True

    @staticmethod
    def suits(options: Options) -> bool:
        return options.construction.whitens is not None

    @staticmethod
    def room(rows: int, options: Options, earlier: Any) -> tuple[int, float]:
        size = Solver.room(rows, options, earlier)[0]
        if options.depth:
            return size, 8
        return math.ceil(size / SPAN) * SPAN, 1.2 if earlier else 0.7

    def prepare(self, problem: Problem, earlier: Any) -> None:
        gp, context = problem.single()
        options, self.rows, self.mesh = problem.options, problem.rows, problem.mesh
        if context.mask is None:  # A full table shares the programs of a padded one.
            mask = sharding.replicate(np.ones(self.rows, bool), self.mesh)
            context = dataclasses.replace(context, mask=mask)
        span = None if options.depth else SPAN
        weights = _weights(problem, gp, context, span)
        is_kept = earlier and span
        self.cache = _empty(weights, context, earlier.cache if is_kept else None)
        self.cache = _read(weights, context, self.cache, earlier.rows if is_kept else 0)

        with (precise := problem.in_float64()).working():
            true_gp, truth = precise.single()
            mask, z = jax.device_put(
                (context.mask, self.cache["z"]), sharding.whole(precise.mesh)
            )
            truth = dataclasses.replace(truth, mask=mask)
            added = problem.added(problem.gps[0])
            checked, worst = audit.measure(true_gp, truth, z, added)
        checked = sharding.replicate(checked, self.mesh)
        self.floor = 2 * worst  # Other queries can be harder than those tried.
        counts = weights.counts_after(spans=len(weights.spans(self.rows)))
        self.prepared = gp, weights, context, self.cache, checked, counts
        # Where float64 is still open, it is the cheaper cure.
        is_last = options.dtype is not None or problem.dtype == np.float64
        self.looks_twice = is_last and not self.floor <= options.tolerance / 2
        if self.looks_twice:
            self.floor = 2 * self._worst_at_rows(problem)

    def _worst_at_rows(self, problem: Problem) -> float:
        x = problem.context.x[np.arange(32) * self.rows // 32].astype(problem.dtype)
        found = map_chunks(functools.partial(self.answer, joint=False), x, self.mesh)
        added = problem.added(problem.gps[0])
        with np.errstate(all="ignore"):
            return float(rounding.relative(found.errors, found.variance, added).max())

    def answer(self, queries: Array, joint: bool) -> Solution:
        return _answer(self.mesh, joint, self.looks_twice, self.prepared, queries)


def _weights(
    problem: Problem, gp: GP, context: Context, span: int | None
) -> Transformer:
    construction, [own] = problem.options.construction, problem.gps
    assert construction.whitens is not None
    top = own.amplitude**2 if gp.kernel in kernels.STATIONARY else _top(gp, context)
    degree = (span or problem.rows) * float(top)
    condition, rows = min(1 + degree / own.noise**2, 1e30), degree / own.amplitude**2
    depth = problem.options.depth or construction.whitens(condition)
    weights, trusted = _build(construction.build, gp, depth, rows, span)
    try:
        chex.assert_trees_all_close(*jax.device_get(trusted))
        assert weights.kernel == gp.kernel
        assert not any(b.written & {"one", "label"} for b in weights.reading)
    except (AssertionError, ValueError):
        raise InputError(
            "the construction is declared to whiten, and does not; keep the kernel, "
            "the scales, the labels, the last block and the readout of `newton_schulz`"
        ) from None
    return weights
