"""The weights of a mixture's settings, and how far they can be from the exact ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from ppd_icl import limits
from ppd_icl.constructions import rounding
from ppd_icl.errors import DivergenceError
from ppd_icl.gp import error_bars, exact
from ppd_icl.kernels import GP
from ppd_icl.solvers.solver import Problem, Shares
from ppd_icl.tasks import Context

# A lighter setting cannot matter even if its mean is 10¹⁰ sd from the others'.
_NEGLIGIBLE = 1e-25


@jax.jit
def _exact(gp: GP, context: Context) -> tuple[Array, Array]:
    """log p(y) up to a constant, and its rounding: ½ bᵀΔA b, and ½ tr A⁻¹ΔA."""
    context, jacobian = error_bars.scaled(gp, context)
    factor, whitened = exact.factorize(gp, context)
    sizes = rounding.measure(gp, context, jnp.linalg.norm(whitened))
    error = sizes.in_matrix * (sizes.dual**2 + len(whitened) / gp.noise**2) / 2
    return jacobian - jnp.sum(whitened**2 / 2 + jnp.log(jnp.diag(factor))), error


def shares(problem: Problem, evidence: Any = None) -> Shares:
    """From each setting's log marginal likelihood; by default the exact one.

    Random probes give no bound on log det A, so the exact value is their referee. It
    enters the errors, and never the weights.
    """
    limits.check_memory(problem.rows, 2 * 8 * len(problem.context.y) ** 2)
    with (precise := problem.in_float64()).working():
        gps, context = precise.placed()
        truth, slack = np.array([_exact(gp, context) for gp in gps]).T
    evidence = truth if evidence is None else np.asarray(evidence, float)
    if not np.isfinite(evidence).all():
        raise DivergenceError("a setting's likelihood is not finite; use larger noises")
    weights, signs = special.softmax(evidence), 2 * np.eye(len(gps)) - 1
    ends = [np.diag(special.softmax(truth + s * signs * slack, 1)) for s in (-1, 1)]
    errors = np.nan_to_num(np.abs(np.subtract(ends, weights)).max(0), nan=1.0)
    matters = weights + errors > _NEGLIGIBLE
    return Shares(weights * matters, errors * matters)
