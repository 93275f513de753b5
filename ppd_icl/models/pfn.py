"""A standard prior-fitted network: nothing in it knows about Gaussian processes."""

from typing import TYPE_CHECKING, Any

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ppd_icl.bins import Binned
from ppd_icl.errors import require
from ppd_icl.models.family import Family, HeadOutput
from ppd_icl.tasks import Context

if TYPE_CHECKING:
    from ppd_icl.models.architecture import Architecture
    from ppd_icl.models.model import Model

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
    def __call__(self, context: Context, queries: Array) -> tuple[Array, Array]:
        """The logits [q, C], and the query tokens [depth + 1, q, width] by layer."""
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


def _network(model: "Model") -> PFN:
    architecture = model.architecture
    sizes = architecture.depth, architecture.width, len(model.edges) - 1
    return PFN(*sizes, architecture.tasks.has_closed_form)


class Standard(Family):
    """The family of `PFN`s."""

    schedule: tuple[int, float] | None = 20_000, 1e-3

    def check(self, architecture: "Architecture") -> None:
        require(
            not architecture.is_fixed,
            "a pfn must be trained; use parameterization=learnable",
        )

    def init(self, model: "Model", key: Array) -> dict[str, Any]:
        x = jnp.zeros((1, model.architecture.tasks.d))
        return dict(_network(model).init(key, Context(x, x[:, 0]), x)["params"])

    def _run(self, model: "Model", context: Context, queries: Array) -> Any:
        return _network(model).apply({"params": model.params}, context, queries)

    def apply(
        self, model: "Model", context: Context, queries: Array, remat: bool
    ) -> HeadOutput:
        log_p = nn.log_softmax(self._run(model, context, queries)[0])
        return HeadOutput(Binned(model.edges, log_p, jnp.zeros(len(queries))), None)

    def activations(self, model: "Model", context: Context, queries: Array) -> Array:
        return self._run(model, context, queries)[1]
