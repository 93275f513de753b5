"""What rounding can do to the two moments, however they were solved for.

To first order, errors Δk and ΔA move them by

    Δμ = Δkᵀb − aᵀΔA b        Δτ = −2aᵀΔk + aᵀΔA a        a = A⁻¹k, b = A⁻¹y

Each entry is taken to be off by eps times the largest that it can be, independently of
the others. That is a model, and no proof; the benchmark's search tests it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl import kernels
from ppd_icl.bounds import MomentErrors
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context

# Covers the tails of the errors' sums, and the few roundings that each entry takes.
SAFETY = 2.0


class Rounding(NamedTuple):
    """The sizes in one problem that rounding is proportional to.

    Attributes:
      top: the largest entry of A.
      features: how many eps a kernel value is off by, since x/ℓ is rounded.
      sums: how many a product by A is off by: the root of its effective terms.
      labels: max |y|.
      dual: √(yᵀA⁻¹y)/σ, which is at least ‖b‖.
      eps, matrix_eps: of the queries' arithmetic, and of that in which A was seen.
    """

    noise: Any
    top: Any
    features: Any
    sums: Any
    labels: Any
    dual: Any
    eps: Any
    matrix_eps: Any

    @property
    def in_matrix(self) -> Array:
        """The size of an entry of ΔA."""
        return SAFETY * self.matrix_eps * (self.features + self.sums) * self.top

    def errors(self, prior: Any, variance: Any) -> MomentErrors:
        """For queries at which f has these prior and posterior variances."""
        xp = variance.__array_namespace__()  # On the host it needs no compilation.
        eps, noise = SAFETY * self.eps, self.noise
        explained = xp.maximum(prior - variance, 0)
        # σ²‖a‖² is part of both the variance that is left and that which is explained.
        left = xp.maximum(variance, 0) + eps * self.sums * prior
        a = xp.sqrt(xp.minimum(left, explained)) / noise
        in_k = eps * self.features * xp.sqrt(explained * self.top)
        in_labels = eps * self.labels * xp.sqrt(explained) / noise
        # First order is not enough once ΔA can move A's least eigenvalue.
        lost = xp.where(self.in_matrix < noise**2 / 2, 0, xp.inf)
        return MomentErrors(
            (in_k + self.in_matrix * a) * self.dual + in_labels + lost,
            eps * self.sums * prior + 2 * in_k * a + self.in_matrix * a**2 + lost,
        )


def relative(errors: MomentErrors, variance: Any, added: Any) -> Array:
    """The greater of the mean's error in sd and the variance's relative error."""
    xp = variance.__array_namespace__()
    least = xp.maximum(variance - errors.variance, 0) + added
    least = xp.maximum(least, xp.finfo(least.dtype).tiny)
    return xp.maximum(errors.mean / xp.sqrt(least), errors.variance / least)


def some_rows(context: Context, count: int) -> Array:
    """The features of rows spread evenly over the table; padding comes last."""
    n = context.masked(jnp.ones(len(context.y), jnp.int32)).sum()
    return context.x[jnp.arange(count) * n // count]


def measure(gp: GP, context: Context, fit: Array) -> Rounding:
    """`fit` is √(yᵀA⁻¹y), or more."""
    context, eps = context.cleaned(), jnp.finfo(context.x.dtype).eps
    top = context.masked(gp.variance(context.x)).max()
    degree = context.masked(abs(gp.covariance(some_rows(context, 64), context.x))).sum(
        1
    )
    radius = kernels.radius(gp.kernel, context.x * gp.scales[None])
    sizes = top, 1 + radius, jnp.sqrt(1 + degree.max() / top), abs(context.y).max()
    return Rounding(gp.noise, *sizes, fit / gp.noise, eps, eps)


def floor(sizes: Rounding, added: Any) -> float:
    """About the worst relative error, from the densest rows to the sparsest."""
    sizes, added = jax.device_get((sizes, added))
    variances = np.array(
        [(sizes.noise / sizes.sums) ** 2, sizes.noise**2, sizes.top / 2]
    )
    with np.errstate(all="ignore"):
        return float(
            relative(sizes.errors(sizes.top, variances), variances, added).max()
        )
