"""A mixture over hyperparameters: one head of one transformer for each setting."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.constructions import certificate, mixture
from ppd_icl.constructions.record import Build
from ppd_icl.distributions import Normal
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.limits import MAX_DEPTH
from ppd_icl.options import Options
from ppd_icl.solvers import evidence, passes
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer import head
from ppd_icl.transformer.weights import Output

_heads = jax.jit(mixture.heads, static_argnames=("depth", "build"))


def _stack(gps: list[GP]) -> GP:
    return jax.tree.map(lambda *leaves: np.array(leaves), *gps)


@functools.partial(jax.jit, static_argnames=("build", "depth"))
def _answer(
    build: Build,
    settings: GP,
    context: Context,
    tolerance: float,
    queries: Array,
    depth: int,
) -> Solution:
    def read(gp: GP, output: Output, context: Context) -> tuple[Normal, Any]:
        context, _ = certificate.with_dual(gp, context, MAX_DEPTH, tolerance)
        target = certificate.target_for(gp, context, tolerance, 0)
        label = head.moments(output)
        f = Normal(label.mean, label.variance - gp.noise**2)
        errors = certificate.certify(target, f.variance, output.state, context)
        # σ² was added by the readout, and is taken off again here.
        lost = jnp.finfo(f.mean.dtype).eps * gp.noise**2
        return f, errors._replace(variance=errors.variance + lost)

    # The evidence is known from `prepare`, so the compiler drops the probes.
    parts = mixture.heads(settings, depth, context, queries, build=build, read=read)[1]
    counts = build(jax.tree.map(lambda a: a[0], settings), depth, 1.0).counts_after()
    f, errors = jax.tree.map(jnp.transpose, parts)
    return passes.solution(f, errors, counts)


def _depth(problem: Problem, gps: list[GP], context: Context) -> int:
    """Half as deep again as the hardest setting needs to solve for y."""
    least = min(gp.noise for gp in gps)
    hardest = (gp for gp in gps if gp.noise == least)
    tolerance = problem.options.tolerance
    steps = max(
        int(passes.read_rows(gp, error_bars.scaled(gp, context)[0], tolerance, 0.0)[1])
        for gp in hardest
    )
    return min(padded_size(3 * steps // 2 + 8), MAX_DEPTH)


class Mixed(Solver):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.construction.mixes

    def prepare(self, problem: Problem, earlier: Any) -> None:
        (gps, context), self.options = problem.placed(), problem.options
        build, n = self.options.construction.build, len(context.y)
        self.depth = self.options.depth or _depth(problem, gps, context)
        # As many probes as rows can be a basis, which leaves no noise.
        probes = n**0.5 * np.eye(n) if n <= 64 else None
        found, _ = _heads(
            _stack(gps), self.depth, context, context.x[:1], probes, build
        )
        self.shares = evidence.shares(problem, found)
        kept = _stack([gps[h] for h in self.shares.kept])
        self.added = problem.added(kept)[None]
        self.at_depth = functools.partial(
            _answer, build, kept, context, self.options.tolerance
        )

    def answer(self, queries: Array, joint: bool) -> Solution:
        at_depth = functools.partial(self.at_depth, queries)
        if self.options.depth:
            return at_depth(self.depth)
        return passes.deepen(at_depth, self.depth, self.options.tolerance, self.added)
