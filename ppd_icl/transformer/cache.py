"""The key-value cache: what reading the rows leaves for all queries."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl.kernels import matmul
from ppd_icl.transformer.weights import static

# An accelerator waits on each product, so there are few. Eight panels do 9/16 of the
# square's work, where the triangle itself would do half.
PANELS = 8


@struct.dataclass
class Triangle:
    """A wide channel of the cache: Zᵀ, [n places, n tokens].

    A span writes only its own places, on its own tokens and on earlier ones. So the
    matrix is block lower triangular, and is held as a few panels of whole spans.

    Attributes:
      panels: the places from `start` to `stop`, on the tokens before `stop`.
      filled: while the rows are read, how many places are. Products skip the rest.
      is_transposed: it stands for Z.
    """

    panels: tuple[Array, ...]
    filled: Any = None
    is_transposed: bool = static(default=False)

    @classmethod
    def zeros(cls, spans: int, span: int, dtype: Any) -> "Triangle":
        count = min(spans, PANELS)
        ends = itertools.pairwise(spans * p // count * span for p in range(count + 1))
        return cls(
            tuple(jnp.zeros((stop - start, stop), dtype) for start, stop in ends)
        )

    @property
    def T(self) -> "Triangle":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    @property
    def size(self) -> int:
        return self.panels[-1].shape[1]

    def _placed(self) -> list[tuple[int, int, Array]]:
        return [(a.shape[1] - len(a), a.shape[1], a) for a in self.panels]

    def times(self, right: Array) -> Array:
        """Its product with `right`, [n, columns], in the precision of that."""

        def part(start: int, stop: int, panel: Array) -> Array:
            def product() -> Array:
                left = panel.astype(right.dtype)
                if self.is_transposed:
                    return matmul(left.T, right[start:stop])
                return matmul(left, right[:stop])

            if self.filled is None:
                return product()
            shape = panel.shape[self.is_transposed], right.shape[1]
            return jax.lax.cond(
                start < self.filled, product, lambda: jnp.zeros(shape, right.dtype)
            )

        parts = list(itertools.starmap(part, self._placed()))
        if not self.is_transposed:
            return jnp.vstack(parts)
        padded = (jnp.pad(a, ((0, self.size - len(a)), (0, 0))) for a in parts[:-1])
        return sum(padded, parts[-1])

    def dense(self) -> Array:
        rows = [jnp.pad(a, ((0, 0), (0, self.size - a.shape[1]))) for a in self.panels]
        return jnp.vstack(rows).T if self.is_transposed else jnp.vstack(rows)

    def with_places(self, places: Array, first: Any) -> "Triangle":
        """With one span's places, [span, n], from the place `first`."""

        def written(start: int, stop: int, panel: Array) -> Array:
            at = jnp.clip(first - start, 0, stop - start - len(places))
            old = jax.lax.dynamic_slice_in_dim(panel, at, len(places))
            new = jnp.where((start <= first) & (first < stop), places[:, :stop], old)
            return jax.lax.dynamic_update_slice_in_dim(panel, new, at, 0)

        return Triangle(tuple(itertools.starmap(written, self._placed())))

    def with_start_of(self, other: "Triangle", count: Any) -> "Triangle":
        """With the first `count` places of a smaller one, and zeros after them."""

        def copied(start: int, stop: int, panel: Array) -> Array:
            for low, high, old in other._placed():
                if (a := max(start, low)) < (b := min(stop, high)):
                    part = old[a - low : b - low, :stop]
                    panel = panel.at[a - start : b - start, : part.shape[1]].set(part)
            return jnp.where(jnp.arange(start, stop)[:, None] < count, panel, 0)

        return Triangle(tuple(itertools.starmap(copied, self._placed())))

    def cut(self, n: int) -> "Triangle":
        """Without the padding of its last span."""
        start, _, last = self._placed()[-1]
        return Triangle((*self.panels[:-1], last[: n - start, :n]))


@struct.dataclass
class Cache:
    """All that the forward pass can work out before it sees a query.

    Attributes:
      channels: the keys and values of cached weights: each [1, n], or a `Triangle`.
      pooled: Σ_i v_i b_iᵀ over the rows, by the names (b, v), for linear attention.
      steps: that a self-stopping block took on the rows.
      pattern: in other weights the rows' channels depend on the query, and only their
        kernel scores do not. These are factors of that [n, n] matrix.
    """

    channels: dict[str, Any] = struct.field(default_factory=dict)
    pooled: dict[tuple[str, str], Any] = struct.field(default_factory=dict)
    steps: Any = None
    pattern: tuple[Array, ...] | None = None
