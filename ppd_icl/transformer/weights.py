"""The weights of a transformer, as data.

A token is read-only features x and a few named channels z. A layer does

    z_j ← R z_j + Σ_heads (Γ z_j) ⊙ (S z_j + Σ_i w_ij V z_i) / (c·z_j + Σ_i w_ij u·z_i)

and then, on each token by itself, any feed-forward sublayer.

A matrix is `{to_channel: {from_channel: weight}}`, so the structure of the
pytree is the sparsity pattern.

Every channel starts at 0, except `one` (1 on every token), `label` (y_i, and 1
on the query), `is_query`, `position`, and those that the context brings as `extra`.

A *wide* channel holds n numbers on each token, and a weight between two of them is
still one number. `position` is wide, and starts as each row's one-hot place.

A *per-feature* channel holds d numbers in the same way, so the same weights serve any
d. `feature` is one, and starts as x times the transformer's scales. A head's kernel may
read such a channel in place of x, and so see what earlier layers wrote.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ppd_icl.distributions import Normal
from ppd_icl.errors import require
from ppd_icl.kernels import Kernel, holds_kernel, matmul
from ppd_icl.tasks import Context
from ppd_icl.transformer.finish import Finish

Row = dict[str, Any]
Matrix = dict[str, Row]
Group = Literal["all", "context", "earlier", "query", "self"]


def static(**kwargs: Any) -> Any:
    """A field that is part of the structure, not a weight."""
    return struct.field(pytree_node=False, **kwargs)


class State(NamedTuple):
    """Each channel on the context tokens, [q, n], and on the query token, [q, 1].

    An axis that a channel does not vary along may have length 1.
    """

    context: dict[str, Array]
    query: dict[str, Array]


def project(matrix: Array, x: Array) -> Array:
    """K or Q, as `Head.maps` gives it, applied to each row of x."""
    return x * matrix[None] if matrix.ndim == 1 else matmul(x, matrix.T)


@struct.dataclass
class Head:
    """One attention head. It adds this to the channels z of each token j::

        (Γ z_j) ⊙ (S z_j + Σ_i w_ij V z_i) / (c·z_j + Σ_i w_ij u·z_i)

    V, S and Γ are written `{to: {from: weight}}`, and c and u `{from: weight}`. A
    weight is a number, or has one entry for each step of `repeat`.

    Attributes:
      value: V, what each key contributes.
      skip: S, what the token itself contributes.
      gate: Γ. A channel with no row has the gate 1. A gate is one number, or has one
        for each place of its channel.
      sink: c, the token's own part of the denominator.
      mass: u, the keys' part of the denominator. With neither c nor u it is 1.
      scales: the diagonal of K = Q, for w_ij = κ(K x_i, Q x_j). None shares the
        transformer's, and with them one attention pattern.
      score: a channel, for the linear attention w_ij = z_i[score] in place of κ. Or two
        channels (a, b), for w_ij = ⟨z_j[a], z_i[b]⟩.
      keys: the tokens i that are attended to. While a span of rows is being read,
        `context` is that span, and `earlier` the rows before it. Under `self` each
        token attends only to itself, as the query does under `query`.
      absolute: the denominator sums the sizes of w_ij, for kernels that change sign.
      guard: channels (signal, reference). The head adds nothing once the signal is
        rounding error beside the reference, or its denominator is ≤ 0.
      root: divide by the square root of the denominator.
      K, Q: full matrices, [r, d], each in place of the diagonal one.
      kernel: its own κ. A sum of kernels is one such head for each term.
      features: a per-feature channel, which κ reads in place of x. The transformer's
        scales do not apply to it.
    """

    value: Matrix = struct.field(default_factory=dict)
    skip: Matrix = struct.field(default_factory=dict)
    gate: Matrix = struct.field(default_factory=dict)
    sink: Row = struct.field(default_factory=dict)
    mass: Row = struct.field(default_factory=dict)
    scales: Any = None
    score: str | tuple[str, str] | None = static(default=None)
    keys: Group = static(default="context")
    absolute: bool = static(default=False)
    guard: tuple[str, str] | None = static(default=None)
    root: bool = static(default=False)
    K: Any = None
    Q: Any = None
    kernel: Kernel | None = static(default=None)
    features: str | None = static(default=None)

    @property
    def shares_pattern(self) -> bool:
        parts = self.scales, self.K, self.Q, self.kernel, self.features
        return all(own is None for own in parts)

    def maps(self, shared: Array) -> tuple[Array, Array]:
        """K and Q, given the transformer's scales. A diagonal one is a vector."""
        shared = jnp.ones_like(shared, shape=1) if self.features else shared
        scales = shared if self.scales is None else self.scales
        return (
            scales if self.K is None else self.K,
            scales if self.Q is None else self.Q,
        )

    @property
    def pair(self) -> tuple[str, ...]:
        """The channels of a linear score, on the attending token and on the key."""
        return ("one", self.score) if isinstance(self.score, str) else self.score or ()

    @property
    def is_alone(self) -> bool:
        """Whether, in cached weights, a token sees no other."""
        return self.keys in ("query", "self")

    @property
    def uses_kernel(self) -> bool:
        return self.score is None and bool(self.value or self.mass)


@struct.dataclass
class FeedForward:
    """A token-wise sublayer: z[writes] += function(params, z[reads]).

    Attributes:
      function: pure, from `params` and one token's [reads] to its [writes].
      reads, writes: channels that are not wide. The places of a per-feature channel
        follow one another.
      params: any pytree of arrays. `repeat` gives each step a copy.
    """

    function: Callable[[Any, Array], Array] = static()
    reads: tuple[str, ...] = static()
    writes: tuple[str, ...] = static()
    params: Any = ()

    def __call__(self, z: dict[str, Array], widths: dict[str, int]) -> dict[str, Array]:
        """The channels after it, each [lanes, tokens].

        Args:
          widths: of the per-feature channels, whose lanes are their places.
        """
        read = [z[k].T[None] if k in widths else z[k][..., None] for k in self.reads]
        shape = jnp.broadcast_shapes(*(a.shape[:2] for a in read))
        sized = zip(read, (widths.get(k, 1) for k in self.reads), strict=True)
        inputs = jnp.dstack([jnp.broadcast_to(a, (*shape, size)) for a, size in sized])
        tokens = inputs.reshape(-1, inputs.shape[2])
        with jax.default_matmul_precision("highest"):
            outputs = jax.vmap(self.function, (None, 0))(self.params, tokens)
        ends = np.cumsum([widths.get(k, 1) for k in self.writes])
        chex.assert_shape(outputs, (len(tokens), ends[-1]))
        outputs = outputs.astype(inputs.dtype).reshape(*shape, -1)
        added = zip(self.writes, jnp.split(outputs, ends[:-1], 2), strict=True)
        return z | {k: z[k] + (a[0].T if k in widths else a[..., 0]) for k, a in added}


@struct.dataclass
class Layer:
    """One layer: z ← Rz plus the heads' outputs, and then any feed-forward sublayer.

    Attributes:
      heads: they all read the tokens as they were before the layer.
      residual: the rows in which R differs from the identity. An empty row clears its
        channel.
      feed_forward: a token-wise sublayer, or None.
    """

    heads: tuple[Head, ...] = ()
    residual: Matrix = struct.field(default_factory=dict)
    feed_forward: FeedForward | None = None

    @property
    def uses_kernel(self) -> bool:
        return any(head.uses_kernel for head in self.heads)


@struct.dataclass
class Block:
    """Layers that are applied in turn, `steps` times over.

    Attributes:
      layers: every weight has a leading axis, one entry for each step.
      until: `(state, context) -> [q] bool`, a `jax.tree_util.Partial`. With it the
        leading axis has length 1, and each query leaves once its test holds. In
        cached weights the rows leave together, and the test sees no query.
      frozen: training leaves these weights alone.
      on: the tokens that it updates. Weights that update the rows first, and then
        only the query, are *cached*: the first part runs once for all queries.
    """

    layers: tuple[Layer, ...]
    steps: int = static()
    until: Callable[[State, Context], Array] | None = None
    frozen: bool = static(default=False)
    on: Group = static(default="all")

    @property
    def heads(self) -> list[Head]:
        return [head for layer in self.layers for head in layer.heads]

    @property
    def sublayers(self) -> list[FeedForward]:
        return [layer.feed_forward for layer in self.layers if layer.feed_forward]

    @property
    def written(self) -> set[str]:
        """The channels that the block can change."""
        matrices: list[Any] = [layer.residual for layer in self.layers]
        matrices += [sublayer.writes for sublayer in self.sublayers]
        return set().union(*matrices, *(h.value | h.skip for h in self.heads))


def repeat(
    layers: Sequence[Layer], steps: int = 1, frozen: bool = False, on: Group = "all"
) -> Block:
    """A block that runs these layers several times over.

    Args:
      layers: their weights are numbers, or have one entry for each step, [steps].
      steps: how many times.
      frozen: training leaves the block as it is.
      on: the tokens that it updates: `all`; or, in cached weights, `context`, `earlier`
        or `query`.
    """

    def spread(path: tuple[Any, ...], weight: Any) -> Array:
        weight = jnp.asarray(weight, float)
        if jax.tree_util.GetAttrKey("params") in path:
            return jnp.broadcast_to(weight, (steps, *weight.shape))
        rank = {"scales": 1, "K": 2, "Q": 2}.get(getattr(path[-1], "name", ""), 0)
        return jnp.broadcast_to(weight, (steps, *weight.shape[-rank:] * (rank > 0)))

    return Block(
        jax.tree.map_with_path(spread, tuple(layers)), steps, frozen=frozen, on=on
    )


@holds_kernel
@dataclasses.dataclass(frozen=True)
class Transformer:
    """Blocks of layers, and a linear readout of the query token.

    Attributes:
      blocks: from `repeat`, in the order in which they run.
      readout: rows named `mean` and `variance`, and any others.
      scales: 1/ℓ, [d], for every head that has no scales of its own.
      kernel: κ.
      channels: the order of the channels in dense matrices and pictures.
      wide: the channels that hold n numbers. Only cached weights have any.
      span: cached weights read this many rows at a time. None is all at once.
      finish: what a trained model's head then does to `mean` and `variance`.
      per_feature: pairs (name, more), for channels that hold d + more numbers. Only
        cached weights have any.
    """

    blocks: tuple[Block, ...]
    readout: Matrix
    scales: Any
    kernel: Kernel = static()
    channels: tuple[str, ...] = static()
    wide: tuple[str, ...] = static(default=())
    span: int | None = static(default=None)
    finish: Finish | None = None
    per_feature: tuple[tuple[str, int], ...] = static(default=())

    @property
    def vectors(self) -> tuple[str, ...]:
        """The channels that are wide or per-feature."""
        return *self.wide, *dict(self.per_feature)

    def widths(self, d: int) -> dict[str, int]:
        """How many numbers each per-feature channel holds, on d features."""
        return {name: d + more for name, more in self.per_feature}

    def scaled(self, x: Array) -> dict[str, Array]:
        """The start of the channel `feature`, [d, tokens], if the weights have it."""
        has_it = "feature" in dict(self.per_feature)
        return {"feature": project(self.scales, x).T} if has_it else {}

    def finished(self, rows: dict[str, Array]) -> dict[str, Array]:
        """The readout's rows, after any head."""
        if self.finish is None:
            return rows
        normal = self.finish(Normal(rows["mean"], rows["variance"]))
        return rows | {"mean": normal.mean, "variance": normal.variance}

    @property
    def is_cached(self) -> bool:
        return any(block.on != "all" for block in self.blocks)

    @property
    def reading(self) -> tuple[Block, ...]:
        """The blocks that no query touches."""
        return tuple(b for b in self.blocks if b.on in ("context", "earlier"))

    @property
    def answering(self) -> tuple[Block, ...]:
        return self.blocks[len(self.reading) :]

    def spans(self, n: int) -> list[tuple[int, int]]:
        """Where each span of n rows starts and stops."""
        size = self.span or n
        return [(start, min(start + size, n)) for start in range(0, n, size)]

    @property
    def depth(self) -> int:
        """The paper's L, the layers with kernel attention, first and readout too."""
        return self.counts_after()[0]

    @property
    def num_layers(self) -> int:
        """All layers, those with linear attention too."""
        return self.counts_after()[1]

    @property
    def is_readout_frozen(self) -> bool:
        """A frozen last block keeps training from the readout and the head too."""
        return self.blocks[-1].frozen

    def counts_after(self, steps: Any = None, spans: Any = 1) -> tuple[Any, Any]:
        """Both counts, for a query that left a self-stopping block after `steps`.

        Spans are read one after another, so each adds its layers to the depth.
        """
        depth = num_layers = 0
        for block in self.blocks:
            times = steps if block.until and steps is not None else block.steps
            times *= 1 if block.on in ("all", "query") else spans
            depth += times * sum(layer.uses_kernel for layer in block.layers)
            num_layers += times * len(block.layers)
        return depth, num_layers

    def heads(self) -> Iterator[Head]:
        for block in self.blocks:
            yield from block.heads


class Output(NamedTuple):
    """The readout's rows, each [q]; the last state; each query's steps in a loop."""

    readout: dict[str, Array]
    state: State
    steps: Array


def moments(output: Output) -> Normal:
    """The mean and the variance that the readout gives for each query, [q].

    Args:
      output: from `forward`.
    """
    mean, variance = output.readout["mean"], output.readout["variance"]
    chex.assert_equal_shape([mean, variance])
    chex.assert_type([mean, variance], float)
    return Normal(mean, variance)


def embed(channels: Sequence[str], context: Context) -> State:
    """The state before the first layer."""
    zero = jnp.zeros((1, 1), context.x.dtype)
    rows = {k: jnp.atleast_2d(z).astype(zero.dtype) for k, z in context.extra.items()}
    rows |= {"one": zero + 1, "label": context.y[None]}
    query = dict.fromkeys(("one", "label", "is_query"), zero + 1)
    return State(
        {name: rows.get(name, zero) for name in channels},
        {name: query.get(name, zero) for name in channels},
    )


def is_resolved(signal: Array, reference: Array) -> Array:
    """The guard's test, on squared norms; the second term keeps clear of underflow."""
    info = jnp.finfo(signal.dtype)
    return signal > jnp.maximum(info.eps**2 * reference, info.tiny / info.eps**2)


def require_fixed_depth(weights: Transformer) -> None:
    require(
        not any(block.until for block in weights.blocks),
        "these weights stop each query by itself; build them with a fixed depth",
    )
