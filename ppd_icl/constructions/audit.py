"""Error bounds for a cache Z, from one measurement of E = I − ZᵀAZ.

With w = Zᵀk, u = Zᵀy, e ≥ ‖Ew‖ and δ ≥ ‖E‖, since (I − E)⁻¹ = I + E + E(I − E)⁻¹E,

    |τ_L − τ| ≤ ‖w‖e + e²/(1 − δ)        |μ_L − μ| ≤ |wᵀEu| + e‖Eu‖/(1 − δ)

E itself would cost n³. It is applied to u and to a few normal probes Ω, in float64, so
it sees the rounding of a float32 A too. For any v, ‖ΩᵀEv‖² is ‖Ev‖² times a χ²
variable, which gives e and δ. The audit enters the bounds, never the answer.

At very low noise ‖w‖e is far above the true error. `second_look` then bounds τ_L by
each query's own residual, which makes a query five times as costly.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.bounds import MomentErrors
from ppd_icl.constructions import rounding
from ppd_icl.kernels import GP, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer.triangle import Triangle

# A χ² with 48 degrees of freedom is below 8 less than once in 10¹⁰ draws.
PROBES, _LEAST_CHI2, _TRIALS = 48, 8.0, 16


class Audit(NamedTuple):
    """What was measured.

    Attributes:
      residuals: [n, 1 + PROBES]: Eu, and EΩ over the root of the least χ².
      misfit: ‖Eu‖.
    """

    residuals: Any
    misfit: Any
    delta: Any
    rounding: rounding.Rounding

    def errors(self, seen: Any, prior: Any, variance: Any) -> MomentErrors:
        """For queries with these variances of f; `seen` is w times `residuals`."""
        xp = variance.__array_namespace__()
        e = xp.linalg.norm(seen[:, 1:], axis=1)
        beyond = xp.where(self.delta < 1, e / (1 - self.delta), xp.inf)
        shift = abs(seen[:, 0]) + beyond * self.misfit
        excess = (xp.sqrt(abs(prior - variance)) + beyond) * e
        rounded = self.rounding.errors(prior, variance)
        return MomentErrors(shift + rounded.mean, excess + rounded.variance)


_times = jax.jit(Triangle.times, static_argnames="transposed")


@jax.jit
def _trial(gp: GP, context: Context) -> tuple[Array, Array, rounding.Rounding]:
    x = rounding.some_rows(context, _TRIALS)
    k = context.masked(gp.covariance(x, context.x))
    return k, gp.latent_variance(x), rounding.measure(gp, context, jnp.zeros(()))


@jax.jit
def _times_a(gp: GP, context: Context, b: Array) -> Array:
    def column(x: Array) -> Array:
        return matmul(gp.covariance(x[None], context.x)[0], b.T)

    return context.masked(
        jax.lax.map(column, context.x, batch_size=64).T + gp.noise**2 * b
    )


def second_look(
    audit: Audit,
    gp: GP,
    context: Context,
    z: Triangle,
    queries: Array,
    w: Array,
    variance: Array,
) -> Array:
    """With a = Zw and r = k − Aa, f's variance is k** − aᵀ(k + r) − rᵀA⁻¹r."""
    k = context.masked(gp.covariance(queries, context.x))
    a, prior = z.times(w, transposed=True), gp.latent_variance(queries)
    r = k - _times_a(gp, context, a)
    rest = jnp.sum(z.times(r) ** 2, 1) / jnp.maximum(1 - audit.delta, 0)
    sizes = audit.rounding._replace(matrix_eps=audit.rounding.eps)
    gap = abs(prior - jnp.sum(a * (k + r), 1) - variance)
    return gap + rest + sizes.errors(prior, variance).variance


def measure(gp: GP, context: Context, z: Triangle, added: float) -> tuple[Audit, float]:
    """Also the worst relative error at some of the rows, taken as queries.

    Args:
      gp, context: in float64, whatever z is in, and with a mask.
    """
    (k, prior, sizes), y, mask = jax.device_get(
        (_trial(gp, context), context.y, context.mask)
    )
    vectors = np.random.default_rng(0).standard_normal((len(y), 1 + PROBES)).T
    vectors = vectors * mask / _LEAST_CHI2**0.5
    # Zeros give this product the shape of the last one, and so its program.
    whitened = np.asarray(
        _times(z, np.pad(np.vstack([y, k]), ((0, PROBES - _TRIALS), (0, 0))))
    )
    vectors[0], w = whitened[0], whitened[1 : 1 + _TRIALS]
    ab = _times_a(gp, context, _times(z, vectors, transposed=True))
    residuals = vectors - np.asarray(_times(z, np.asarray(ab)))
    with np.errstate(all="ignore"):  # A cache that rounding has ruined holds NaN.
        fit, misfit, delta = map(
            np.linalg.norm, (vectors[0], residuals[0], residuals[1:])
        )
        sizes = sizes._replace(dual=fit / sizes.noise, eps=np.finfo(z.tiles.dtype).eps)
        audit = Audit(residuals.T, misfit, delta, sizes)
        variance = prior - np.sum(w**2, 1)
        errors = audit.errors(w @ residuals.T, prior, variance)
        worst = float(rounding.relative(errors, variance, added).max())
        return jax.tree.map(lambda a: np.asarray(a, z.tiles.dtype), audit), worst
