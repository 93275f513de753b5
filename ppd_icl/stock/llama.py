"""Llama's block as a Flax module, and how a table becomes its tokens."""

from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppd_icl.errors import require
from ppd_icl.kernels import matmul
from ppd_icl.tasks import Context

NORM_EPSILON, ROPE_THETA = 1e-6, 10_000.0

# The directions before the features: the anchor, three flags, and the label.
FIRST = 5

# Each layer's parameters, with their names in Hugging Face's files.
NAMES = {name: f"self_attn.{name}_proj" for name in "qkvo"}
NAMES |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
NAMES |= {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


def _normalised(z: Array, gain: Array) -> Array:
    return gain[None] * (
        z * jax.lax.rsqrt(jnp.mean(z**2, 1, keepdims=True) + NORM_EPSILON)
    )


def _rotated(x: Array, positions: Array) -> Array:
    """x is [heads, tokens, width], and each half is turned with the other."""
    a, b = jnp.split(x, 2, -1)
    speeds = ROPE_THETA ** -np.linspace(0, 1, a.shape[-1], endpoint=False)
    angles = jnp.outer(positions, jnp.asarray(speeds)).astype(x.dtype)[None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Llama(nn.Module):
    """The block of `LlamaForCausalLM`, as a module `(context, queries) -> logits`.

    Attributes:
      layers, width: the number of blocks, and the size of the residual stream.
      heads, head_width: of the attention.
      hidden: the neurons in a SwiGLU sublayer.
      bins: the words.
      anchor: the constant in each token's first direction. 1 suits a random start.
      places: how many directions hold a row's one-hot place.
      is_shared: one sequence serves all queries, since nothing attends to them.
    """

    layers: int = 4
    width: int = 64
    heads: int = 4
    head_width: int = 16
    hidden: int = 128
    bins: int = 256
    anchor: float = 1.0
    places: int = 0
    is_shared: bool = True

    @nn.nowrap
    def tokens(self, context: Context, queries: Any, xp: Any = jnp) -> tuple[Any, Any]:
        """A table as this network's input embeddings and attention mask.

        The embeddings are [sequences, tokens, width]. A sequence has a sink, the rows,
        and its queries. The mask, [tokens, tokens], is True where attention is allowed.
        """
        (n, d), dtype = context.x.shape, queries.dtype
        require(
            FIRST + d + self.places <= self.width,
            f"{d} features do not fit a width of {self.width}; use a wider module",
        )

        def embedded(kind: int, label: Any, *rest: Any) -> Any:
            first = np.append(self.anchor, np.arange(3) == kind).astype(dtype)
            z = xp.column_stack([xp.tile(first, (len(label), 1)), label, *rest])
            return xp.pad(z.astype(dtype), ((0, 0), (0, self.width - z.shape[1])))

        rows = embedded(1, context.y, context.x, np.eye(n, self.places))
        start = xp.vstack([embedded(0, np.zeros(1)), rows])
        own = embedded(2, np.ones(len(queries)), queries)
        own = own[None] if self.is_shared else own[:, None]
        z = xp.concatenate([xp.tile(start, (len(own), 1, 1)), own], 1)
        real = np.ones(n, bool) if context.mask is None else context.mask
        last = np.full(own.shape[1], not self.is_shared)
        is_key, is_sink = (
            xp.hstack([np.ones(1, bool), real, last]),
            np.arange(z.shape[1]) == 0,
        )
        return z, xp.where(is_sink[:, None], is_sink[None], is_key[None])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the parameters. A matrix is [outputs, inputs], after any layers."""
        width, inner = self.width, self.heads * self.head_width
        each: dict[str, tuple[int, ...]] = dict.fromkeys("qkv", (inner, width))
        each |= {"o": (width, inner), "down": (width, self.hidden)}
        each |= dict.fromkeys(("gate", "up"), (self.hidden, width))
        each |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
        last = {"norm": (width,), "head": (self.bins, width)}
        return {name: (self.layers, *shape) for name, shape in each.items()} | last

    def check_trainable(self) -> None:
        """Refuses to start training from compiled weights with wide channels."""
        require(
            not self.places or self.anchor == 1,
            "compiled weights with wide channels, such as newton_schulz's, do not "
            "survive one step of training; start from compiled richardson or momentum",
        )

    def setup(self) -> None:
        def start(key: Array, name: str, shape: tuple[int, ...]) -> Array:
            if name.endswith("norm"):
                return jnp.ones(shape)
            terms = shape[-1] * (2 * self.layers if name in ("o", "down") else 1)
            return jax.random.normal(key, shape) / terms**0.5

        self.weights = {k: self.param(k, start, k, v) for k, v in self.shapes.items()}

    def sequence(
        self, z: Array, allowed: Array, positions: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """One sequence through all blocks.

        Args:
          z: the embedded tokens, [tokens, width].
          allowed: True where a token may attend to another, [tokens, tokens].
          positions: [tokens]. By default all are 0, so nothing is rotated.

        Returns:
          The logits, [tokens, bins]; the stream before each block and after the last,
          [layers + 1, tokens, width]; and the attention patterns, [layers, heads,
          tokens, tokens].
        """

        def block(z: Array, w: dict[str, Array]) -> tuple[Array, Any]:
            h = _normalised(z, w["attention_norm"])
            q, k, v = (
                einops.rearrange(matmul(h, w[m].T), "j (h c) -> h j c", h=self.heads)
                for m in "qkv"
            )
            if positions is not None:
                q, k = _rotated(q, positions), _rotated(k, positions)
            logits = matmul(q, k.mT) * self.head_width**-0.5
            pattern = jax.nn.softmax(jnp.where(allowed[None], logits, -jnp.inf))
            z += matmul(
                einops.rearrange(matmul(pattern, v), "h j c -> j (h c)"), w["o"].T
            )
            h = _normalised(z, w["mlp_norm"])
            z += matmul(
                nn.silu(matmul(h, w["gate"].T)) * matmul(h, w["up"].T), w["down"].T
            )
            return z, (z, pattern)

        w = self.weights
        last, seen = jax.lax.scan(block, z, {name: w[name] for name in NAMES})
        logits = matmul(_normalised(last, w["norm"]), w["head"].T)
        return logits, jnp.concatenate([z[None], seen[0]]), seen[1]

    def __call__(self, context: Context, queries: Array) -> Array:
        """The logits, [q, bins]."""
        n = len(context.y)
        require(
            not self.places or n <= self.places,
            f"this network has room for {self.places} rows, and gets {n}; use fewer",
        )
        z, allowed = self.tokens(context.cleaned(queries), queries)
        logits, stream, _ = jax.vmap(self.sequence, (0, None))(z, allowed)
        if not self.is_initializing():
            for tokens in einops.rearrange(
                stream[:, :, n + 1 :], "s l q w -> l (s q) w"
            ):
                self.sow("intermediates", "tokens", tokens)
        return logits[:, n + 1 :].reshape(len(queries), self.bins)
