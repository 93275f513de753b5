"""Error bounds for a cache Z, from one measurement of E = I − ZᵀAZ.

With w = Zᵀk, u = Zᵀy, e ≥ ‖Ew‖ and δ ≥ ‖E‖, since (I − E)⁻¹ = I + E + E(I − E)⁻¹E,

    |τ_L − τ| ≤ |wᵀEw| + e²/(1 − δ)        |μ_L − μ| ≤ |wᵀEu| + e‖Eu‖/(1 − δ)

E itself would cost n³. It is applied to u and to a few normal probes Ω, in float64, so
it sees the rounding of a float32 A too. For any v, ‖ΩᵀEv‖² is ‖Ev‖² times a χ²
variable, which gives e and δ, and |wᵀEw| ≤ ‖w‖e. The audit enters the bounds, never the
answer.

At very low noise ‖w‖e is far above the true error: w is large on the first span, and Ew
on the later ones. A diagonal S with w's usual size on each span then gives the closer
|wᵀEw| ≤ ‖S⁻¹w‖‖SEw‖, from the probes SΩ. Where even that fails, `second_look` bounds
τ_L by the query's own residual, which makes it five times as costly.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppd_icl.bounds import MomentErrors
from ppd_icl.certify import rounding
from ppd_icl.kernels import GP, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer.cache import Triangle

# A χ² with 48 degrees of freedom is below 8 less than once in 10¹⁰ draws.
PROBES, _LEAST_CHI2, _TRIALS = 48, 8.0, 16

# With more rows, a copy of the cache in float64 costs more than it does to compile.
_LARGE = 4096


class Audit(NamedTuple):
    """What was measured.

    Attributes:
      residuals: [k + PROBES, n]: Eu for each target, and then EΩ. If there are
        `scales`, ESΩ follows.
      misfit: ‖Eu‖, [1, k].
      scales: the diagonal of S, [n, 1], or None.
    """

    residuals: Any
    misfit: Any
    delta: Any
    rounding: rounding.Rounding
    scales: Any = None

    def errors(self, w: Array, prior: Array, variance: Array) -> MomentErrors:
        """[q, k], for queries with these w, [n, q], and variances of f, [q, 1 or k]."""
        k, seen = self.misfit.shape[1], matmul(self.residuals, w)
        e = _norm(seen[k : k + PROBES])
        beyond = jnp.where(self.delta < 1, e / (1 - self.delta), jnp.inf)
        first = jnp.sqrt(abs(prior - variance)) * e
        if self.scales is not None:
            first = jnp.fmin(first, _norm(w / self.scales) * _norm(seen[-PROBES:]))
        rounded = self.rounding.errors(prior, variance)
        shift = abs(seen[:k].T) + beyond * self.misfit
        return MomentErrors(shift + rounded.mean, first + beyond * e + rounded.variance)

    def sharpened(self, weighted: "Audit", scales: Any) -> "Audit":
        """With a second measurement, whose probes were multiplied by `scales`."""
        both = jnp.vstack([self.residuals, weighted.residuals[-PROBES:]])
        return self._replace(residuals=both, scales=scales)


def _norm(columns: Array) -> Array:
    """Of each, [columns, 1]."""
    return jnp.linalg.norm(columns, axis=0)[:, None]


def _masked(context: Context, columns: Array) -> Array:
    return jnp.where(context.mask[:, None], columns, 0)


def _times_a(gp: GP, context: Context, b: Array, blocks: int) -> Array:
    """Ab, from that many blocks of A's rows, one at a time."""
    n, d = context.x.shape
    x = jnp.pad(context.x, ((0, -n % blocks), (0, 0))).reshape(blocks, -1, d)
    parts = jax.lax.map(lambda x: matmul(gp.covariance(x, context.x), b), x)
    return _masked(context, parts.reshape(-1, b.shape[1])[:n] + gp.noise**2 * b)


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
    k = _masked(context, gp.covariance(context.x, queries))
    a, prior = z.T.times(w), gp.latent_variance(queries)[:, None]
    r = k - _times_a(gp, context, a, len(z.panels))
    rest = _norm(z.times(r)) ** 2 / jnp.maximum(1 - audit.delta, 0)
    sizes = audit.rounding._replace(matrix_eps=audit.rounding.eps)
    gap = abs(prior - jnp.sum(a * (k + r), 0)[:, None] - variance)
    return gap + rest + sizes.errors(prior, variance).variance


def draw_probes(n: int) -> NDArray:
    """Ω over the root of the least χ², [n, PROBES]. More rows extend the same ones."""
    return np.random.default_rng(0).standard_normal((n, PROBES)) / _LEAST_CHI2**0.5


def measure(
    gp: GP,
    context: Context,
    z: Triangle,
    u: Array,
    probes: Array,
    added: Any,
    span: int,
) -> tuple[Audit, Array, Array]:
    """Also about the worst relative error, from some rows taken as queries; and S.

    Args:
      gp, context: in float64, whatever z is in. With a mask, and labels [n, k].
      u: Zᵀy, as the cache holds it.
    """
    (n, k), dtype = context.y.shape, z.panels[0].dtype
    context, x = context.cleaned(several=True), rounding.some_rows(context, _TRIALS)
    if n > _LARGE:  # Each product is then a branch, which frees its float64 panel.
        z = Triangle(z.panels, context.mask.sum())
    u, blocks = u.reshape(k, n).T.astype(x.dtype), -(-n // span)
    vectors = _masked(context, jnp.hstack([u, probes]))
    ab = _times_a(gp, context, z.T.times(vectors), blocks)
    trials = _masked(context, gp.covariance(context.x, x))
    whitened, w = jnp.split(z.times(jnp.hstack([ab, trials])), [k + PROBES], 1)
    residuals = vectors - whitened
    sizes = rounding.measure(gp, context, _norm(u)[:, 0])
    sizes = sizes._replace(eps=jnp.finfo(dtype).eps)
    delta = jnp.linalg.norm(residuals[:, k:])
    audit = Audit(residuals.T, _norm(residuals[:, :k]).T, delta, sizes)

    prior = gp.latent_variance(x)[:, None]
    variance = prior - _norm(w) ** 2
    worst = rounding.relative(audit.errors(w, prior, variance), variance, added).max()
    spans = jnp.arange(n) // span
    usual = jax.ops.segment_sum(jnp.sum(w**2, 1), spans, blocks)[spans]
    scales = jnp.sqrt(usual + jnp.finfo(dtype).eps * usual.max())[:, None]
    # Other queries can be harder than those tried.
    return jax.tree.map(lambda a: jnp.asarray(a, dtype), (audit, 2 * worst, scales))
