"""The settings that the estimator's mixture averages over, and their weights."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray
from scipy import special

from ppd_icl.constructions import mixture
from ppd_icl.errors import DivergenceError, require
from ppd_icl.gp import exact
from ppd_icl.kernels import GP
from ppd_icl.regression import limits
from ppd_icl.regression.passes import MAX_DEPTH
from ppd_icl.regression.solve import Problem, Solver
from ppd_icl.tasks import Context, padded_size

MAX_SETTINGS = 100

_heads = jax.jit(mixture.heads, static_argnums=1)


def settings(
    gp: GP,
    n: int,
    lengthscales: Sequence[NDArray] | None,
    noises: Sequence[float] | None,
) -> list[GP]:
    """Every pair. By default three of each, as far apart as n rows leave in doubt."""
    around = np.array([-1, 0, 1])
    if lengthscales is None:
        lengthscales = [
            gp.lengthscale * f for f in np.exp(around * min(0.7, 3 / n**0.5))
        ]
    if noises is None:
        noises = list(gp.noise * np.exp(around * min(0.5, 1.5 / n**0.5)))
    require(
        len(lengthscales) * len(noises) <= MAX_SETTINGS,
        f"the mixture has more than {MAX_SETTINGS} settings; use a coarser grid",
    )
    return [
        dataclasses.replace(gp, lengthscale=lengthscale, noise=noise)
        for lengthscale, noise in itertools.product(lengthscales, noises)
    ]


def weights(gps: list[GP], x: NDArray, y: NDArray, solver: Solver) -> NDArray:
    """The posterior over the settings, from the layers unless the solver is exact."""
    n, context = len(y), Context(x, y)
    limits.check_memory(n, 8, solver.matrices)
    with jax.enable_x64(True):
        if solver.exact:
            evidence = np.array(
                [exact.log_marginal_likelihood(gp, context) for gp in gps]
            )
        else:
            # As many probes as rows can be a basis, which leaves no noise.
            probes = n**0.5 * np.eye(n) if n <= 64 else None
            stacked = jax.tree.map(lambda *leaves: np.array(leaves), *gps)
            depth = solver.depth or _depth(gps, x, y, solver)
            evidence = np.asarray(_heads(stacked, depth, context, x[:1], probes)[0])
    if not np.isfinite(evidence).all():
        raise DivergenceError("a setting's likelihood is not finite; use larger noises")
    return special.softmax(evidence)


def _depth(gps: list[GP], x: NDArray, y: NDArray, solver: Solver) -> int:
    """Half as deep again as the hardest setting needs to solve for y."""
    least = min(gp.noise for gp in gps)
    steps = max(
        int(Problem(gp, x, y, solver).dual_steps) for gp in gps if gp.noise == least
    )
    return min(padded_size(3 * steps // 2 + 8), MAX_DEPTH)
