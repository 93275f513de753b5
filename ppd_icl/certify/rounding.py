"""What rounding can do to the two moments, however they were solved for.

To first order, errors Δk and ΔA move them by

    Δμ = Δkᵀb − aᵀΔA b        Δτ = −2aᵀΔk + aᵀΔA a        a = A⁻¹k, b = A⁻¹y

Each entry is taken to be off by eps times the largest that it can be, independently of
the others. That is a model, and no proof; the benchmark's search tests it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ppd_icl import kernels
from ppd_icl.bounds import MomentErrors
from ppd_icl.kernels import GP
from ppd_icl.tasks import Context

# Covers the tails of the errors' sums, and the few roundings that each entry takes.
SAFETY = 2.0


class Accuracy(NamedTuple):
    """How accurate an answer must be.

    Attributes:
      tolerance: on |μ_L − μ|/sd and on |τ_L − τ|/sd².
      added: sd² is this plus the variance of f. It is σ² for a label, and 0 for f.
    """

    tolerance: Any
    added: Any


class Rounding(NamedTuple):
    """The sizes in one problem that rounding is proportional to.

    Attributes:
      top: the largest entry of A.
      features: how many eps a kernel value is off by, since x/ℓ is rounded.
      sums: how many a product by A is off by: the root of its effective terms.
      labels: max |y| of each target, [1, k].
      dual: √(yᵀA⁻¹y)/σ, which is at least ‖b‖, [1, k].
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
        """[q, k], from f's prior and posterior variances, each [q, 1 or k]."""
        eps, noise = SAFETY * self.eps, self.noise
        explained = jnp.maximum(prior - variance, 0)
        # σ²‖a‖² is part of both the variance that is left and that which is explained.
        left = jnp.maximum(variance, 0) + eps * self.sums * prior
        a = jnp.sqrt(jnp.minimum(left, explained)) / noise
        in_k = eps * self.features * jnp.sqrt(explained * self.top)
        in_labels = eps * self.labels * jnp.sqrt(explained) / noise
        # First order is not enough once ΔA can move A's least eigenvalue.
        lost = jnp.where(self.in_matrix < noise**2 / 2, 0, jnp.inf)
        in_mean = (in_k + self.in_matrix * a) * self.dual + in_labels
        in_variance = eps * self.sums * prior + 2 * in_k * a + self.in_matrix * a**2
        return MomentErrors(*jnp.broadcast_arrays(in_mean + lost, in_variance + lost))

    def floor(self, added: Any) -> Array:
        """About the worst relative error, from the densest rows to the sparsest."""
        left = jnp.stack([(self.noise / self.sums) ** 2, self.noise**2, self.top / 2])
        return relative(
            self.errors(self.top, left[:, None]), left[:, None], added
        ).max()


def relative(errors: MomentErrors, variance: Any, added: Any) -> Array:
    """The greater of the mean's error in sd and the variance's relative error."""
    xp = variance.__array_namespace__()  # On the host it needs no compilation.
    least = xp.maximum(variance - errors.variance, 0) + added
    least = xp.maximum(least, xp.finfo(least.dtype).tiny)
    return xp.maximum(errors.mean / xp.sqrt(least), errors.variance / least)


def some_rows(context: Context, count: int) -> Array:
    """The features of rows spread evenly over the table; padding comes last."""
    n = context.masked(jnp.ones(len(context.y), jnp.int32)).sum()
    return context.x[jnp.arange(count) * n // count]


def measure(gp: GP, context: Context, fit: Array) -> Rounding:
    """For labels [n, k]. `fit` is each target's √(yᵀA⁻¹y) or more, [k]."""
    context, eps = context.cleaned(several=True), jnp.finfo(context.x.dtype).eps
    top = context.masked(gp.variance(context.x)).max()
    some = abs(gp.covariance(some_rows(context, 64), context.x))
    sums = jnp.sqrt(1 + context.masked(some).sum(1).max() / top)
    radius = kernels.radius(gp.kernel, context.x * gp.scales[None])
    targets = abs(context.y).max(0)[None], fit[None] / gp.noise
    return Rounding(gp.noise, top, 1 + radius, sums, *targets, eps, eps)
