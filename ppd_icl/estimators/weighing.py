"""Which of a mixture's settings matter, by how much, and how deep its heads start."""

from typing import Any

import jax
import numpy as np

from ppd_icl.certify import residual
from ppd_icl.certify.rounding import Accuracy
from ppd_icl.constructions import mixture as layers
from ppd_icl.errors import DivergenceError
from ppd_icl.estimators.plans import Plan
from ppd_icl.gp import error_bars
from ppd_icl.kernels import GP
from ppd_icl.solvers import mixture
from ppd_icl.support import limits, sharding
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer.cache import Cache

_heads = jax.jit(layers.heads, static_argnames=("depth", "build"))


@jax.jit
def _steps(gp: GP, context: Context, tolerance: Any) -> jax.Array:
    rows, accuracy = error_bars.scaled(gp, context)[0], Accuracy(tolerance, 0.0)
    return residual.solve_dual(gp, rows, accuracy, limits.MAX_DEPTH, Cache()).steps


def stack(gps: list[GP]) -> GP:
    return jax.tree.map(lambda *leaves: np.array(leaves), *gps)


def _depth(plan: Plan, gps: list[GP], rows: Context) -> int:
    """Half as deep again as the hardest setting needs to solve for y."""
    least, tolerance = min(gp.noise for gp in gps), plan.options.tolerance
    hardest = (plan.place(gp) for gp in gps if gp.noise == least)
    most = max(int(_steps(gp, rows, tolerance)) for gp in hardest)
    return min(padded_size(3 * most // 2 + 8), limits.MAX_DEPTH)


def weigh(plan: Plan, gps: list[GP], context: Context) -> tuple[mixture.Shares, int]:
    """The layers give each setting's evidence, unless the closed form is to."""
    options, n, evidence, depth = plan.options, plan.size, None, 0
    if not options.exact:
        rows = plan.place(context)
        depth = options.depth or _depth(plan, gps, rows)
        # As many probes as rows can be a basis, which leaves no noise.
        probes = n**0.5 * np.eye(n) if n <= 64 else None
        inputs = plan.place(stack(gps)), depth, rows.first_target(), rows.x[:1], probes
        evidence = jax.device_get(_heads(*inputs, options.construction.build)[0])
    limits.check_memory(n, 2 * 8 * n**2)
    with sharding.working(np.float64, plan.precise):
        shares = jax.device_get(mixture.shares(stack(gps), context, evidence))
    if not np.isfinite(shares.evidence).all():
        raise DivergenceError("a setting's likelihood is not finite; use larger noises")
    if options.exact:  # It holds a factor for each setting that is kept.
        matrices = int(np.count_nonzero(shares.weights + shares.errors)) + 2
        limits.check_memory(n, matrices * n**2 * plan.dtype.itemsize)
    return shares, depth
