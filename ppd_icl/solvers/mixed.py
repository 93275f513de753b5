"""A mixture over hyperparameters: one head of one transformer for each setting."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy import special

from ppd_icl.constructions import certificate, mixture
from ppd_icl.constructions.record import Build
from ppd_icl.errors import DivergenceError
from ppd_icl.kernels import GP
from ppd_icl.limits import MAX_DEPTH
from ppd_icl.options import Options
from ppd_icl.solvers import iterative
from ppd_icl.solvers.solver import Problem, Solution, Solver
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer import head
from ppd_icl.transformer.weights import Output

# A setting lighter than this cannot move any digit that the tolerance covers.
_NEGLIGIBLE = 1e-10

_heads = jax.jit(mixture.heads, static_argnames=("depth", "build"))


def posterior_weights(evidence: Any) -> NDArray:
    """From each setting's log marginal likelihood."""
    if not np.isfinite(evidence).all():
        raise DivergenceError("a setting's likelihood is not finite; use larger noises")
    weights = special.softmax(np.asarray(evidence, float))
    return np.where(weights > _NEGLIGIBLE, weights, 0)


def _stack(gps: list[GP]) -> GP:
    return jax.tree.map(lambda *leaves: np.array(leaves), *gps)


@functools.partial(jax.jit, static_argnames=("build", "depth", "latent"))
def _answer(
    build: Build,
    settings: GP,
    context: Context,
    tolerance: float,
    latent: bool,
    queries: Array,
    depth: int,
) -> Solution:
    def read(gp: GP, output: Output, context: Context) -> tuple[Array, ...]:
        target = certificate.Target(gp.noise, tolerance, 0 if latent else gp.noise**2)
        context, _ = certificate.with_dual(gp, context, MAX_DEPTH, tolerance)
        label = head.moments(output)
        variance = label.variance - gp.noise**2
        return (
            label.mean,
            variance,
            certificate.certify(target, variance, output.state, context),
        )

    # The evidence is known from `prepare`, so the compiler drops the probes.
    parts = mixture.heads(settings, depth, context, queries, build=build, read=read)[1]
    counts = build(jax.tree.map(lambda a: a[0], settings), depth, 1.0).counts_after()
    return Solution(*(a.T for a in parts), *(jnp.full(len(queries), c) for c in counts))


class Mixed(Solver):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.construction.mixes

    def prepare(self, problem: Problem) -> None:
        gps, context, self.options, _ = problem
        build, n = self.options.construction.build, len(context.y)
        self.depth = self.options.depth or _depth(problem)
        # As many probes as rows can be a basis, which leaves no noise.
        probes = n**0.5 * np.eye(n) if n <= 64 else None
        evidence, _ = _heads(
            _stack(gps), self.depth, context, context.x[:1], probes, build
        )
        self.weights = posterior_weights(evidence)
        kept = _stack([gps[h] for h in np.flatnonzero(self.weights)])
        self.at_depth = functools.partial(
            _answer, build, kept, context, self.options.tolerance, self.options.latent
        )

    def answer(self, queries: Array) -> Solution:
        at_depth = functools.partial(self.at_depth, queries)
        if self.options.depth:
            return at_depth(self.depth)
        return iterative.deepen(at_depth, self.depth, self.options.tolerance)


def _depth(problem: Problem) -> int:
    """Half as deep again as the hardest setting needs to solve for y."""
    least = min(gp.noise for gp in problem.gps)
    steps = max(
        int(iterative.read_rows(gp, problem.target(gp), problem.context)[1])
        for gp in problem.gps
        if gp.noise == least
    )
    return min(padded_size(3 * steps // 2 + 8), MAX_DEPTH)
