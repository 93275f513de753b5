"""What a trained model does to its two moments, between the readout and the bins."""

from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.distributions import Normal


def from_natural(psi_1: Array, psi_2: Array) -> Normal:
    """The normal whose log density is ψ·(y, y²) plus a constant."""
    return Normal(-psi_1 / (2 * psi_2), -1 / (2 * psi_2))


def smooth_max(variance: Array, floor: Array | float, sharpness: float) -> Array:
    """max(τ, floor), rounded, for trained readouts that can pass through 0."""
    return floor * (1 + jax.nn.softplus(sharpness * (variance / floor - 1)) / sharpness)


class MLPHead(nn.Module):
    """ψ from a token-wise ReLU network, as in the paper's Theorem 4.1."""

    width: int = 64

    @nn.compact
    def __call__(self, normal: Normal) -> Normal:
        z = jnp.stack([normal.mean, jnp.log(normal.variance)], -1)
        options: dict[str, Any] = {"precision": "highest", "param_dtype": z.dtype}
        hidden = nn.relu(nn.Dense(self.width, **options)(z))
        out = nn.Dense(2, kernel_init=nn.initializers.zeros, **options)(hidden)
        # A residual network in (μ, log τ) keeps ψ₂ < 0, so the logits have a peak.
        mean, log_variance = jnp.moveaxis(z + out / self.width, -1, 0)
        precision = jnp.exp(-log_variance)
        return from_natural(mean * precision, -precision / 2)


@struct.dataclass
class Finish:
    """A floor on τ, and then a learned head.

    Attributes:
      floor, sharpness: of `smooth_max`, or None.
      params: an `MLPHead`'s; or `log_scale`, which scales each part of ψ; or none.
    """

    floor: Any = None
    sharpness: Any = None
    params: dict[str, Any] = struct.field(default_factory=dict)

    @property
    def is_formula(self) -> bool:
        return set(self.params) <= {"log_scale"}

    def __call__(self, normal: Normal) -> Normal:
        if self.floor is not None:
            variance = smooth_max(normal.variance, self.floor, self.sharpness)
            normal = Normal(normal.mean, variance)
        if not self.params:
            return normal
        if not self.is_formula:
            return cast(Normal, MLPHead().apply({"params": self.params}, normal))
        first, second = jnp.exp(self.params["log_scale"])
        precision = 1 / normal.variance
        return from_natural(first * normal.mean * precision, -second * precision / 2)
