"""A standard prior-fitted network: nothing in it knows about Gaussian processes."""

from typing import Any

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ppd_icl.errors import require
from ppd_icl.models.network import Network
from ppd_icl.models.settings import Settings, Variables
from ppd_icl.tasks import Context

HEADS = 4


class PFN(nn.Module):
    """A pre-LayerNorm transformer in which every token attends to the context.

    Queries are never keys, so one sequence serves them all.
    """

    depth: int
    width: int
    bins: int
    is_plain: bool = True

    @nn.compact
    def __call__(self, context: Context, queries: Array) -> Array:
        """The logits, [q, C]."""
        context, n = context.cleaned(queries), len(context.y)
        dtype: dict[str, Any] = {"param_dtype": queries.dtype}

        def dense(width: int, z: Array) -> Array:
            return nn.Dense(width, precision="highest", **dtype)(z)

        z = dense(
            self.width, jnp.vstack([context.x, queries]) * queries.shape[1] ** 0.5
        )
        labels = context.y[:, None]
        if not self.is_plain:  # Counts and outliers span too much for a linear map.
            censored = context.extra.get("censored", 0 * context.y)
            labels = jnp.stack([jnp.arcsinh(context.y), censored], 1)
        z = z.at[:n].add(dense(self.width, labels))
        mask = None if context.mask is None else context.mask[None, None, :]
        self.sow("intermediates", "tokens", z[n:])
        for _ in range(self.depth):
            h = nn.LayerNorm(**dtype)(z)
            q, k, v = einops.rearrange(
                dense(3 * self.width, h), "j (qkv h c) -> qkv j h c", qkv=3, h=HEADS
            )
            out = nn.dot_product_attention(
                q, k[:n], v[:n], mask=mask, precision="highest"
            )
            z += dense(self.width, einops.rearrange(out, "j h c -> j (h c)"))
            h = nn.gelu(dense(2 * self.width, nn.LayerNorm(**dtype)(z)))
            z += dense(self.width, h)
            self.sow("intermediates", "tokens", z[n:])
        h = nn.gelu(dense(2 * self.width, nn.LayerNorm(**dtype)(z[n:])))
        return dense(self.bins, h)


class Standard(Network):
    """The family of `PFN`s, whose sizes are the architecture's."""

    def __init__(self) -> None:
        self.is_normal = False

    def module(self, model: Variables) -> nn.Module:
        architecture = model.architecture
        sizes = architecture.depth, architecture.width, len(model.edges) - 1
        return PFN(*sizes, architecture.tasks.has_closed_form)

    def check(self, architecture: Settings) -> None:
        require(
            not architecture.is_fixed,
            "a pfn must be trained; use parameterization=learnable",
        )
