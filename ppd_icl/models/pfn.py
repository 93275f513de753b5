"""A standard prior-fitted network: nothing in it knows about Gaussian processes."""

from typing import Any

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ppd_icl.tasks import Context

HEADS = 4


class PFN(nn.Module):
    """A pre-LayerNorm transformer in which every token attends to the context.

    Queries are never keys, so one sequence serves them all.
    """

    depth: int
    width: int
    bins: int

    @nn.compact
    def __call__(self, context: Context, queries: Array) -> tuple[Array, Array]:
        """The logits [q, C], and the query tokens [depth + 1, q, width] by layer."""
        context, n = context.cleaned(), len(context.y)
        dtype: dict[str, Any] = {"param_dtype": queries.dtype}

        def dense(width: int, z: Array) -> Array:
            return nn.Dense(width, precision="highest", **dtype)(z)

        z = dense(
            self.width, jnp.vstack([context.x, queries]) * queries.shape[1] ** 0.5
        )
        z = z.at[:n].add(dense(self.width, context.y[:, None]))
        mask = None if context.mask is None else context.mask[None, None, :]
        tokens = [z[n:]]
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
            tokens.append(z[n:])
        h = nn.gelu(dense(2 * self.width, nn.LayerNorm(**dtype)(z[n:])))
        return dense(self.bins, h), jnp.stack(tokens)
