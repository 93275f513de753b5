"""What a member's fit minimises: −log p(y), summed over blocks of rows.

Blocks are taken as independent, which is a composite likelihood. A table of up to
`BLOCK` rows is one block, and has its exact marginal likelihood. The gradient and the
curvature are those of `fit/objectives.py`. None of this answers a query.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.fit.objectives import At, Local, Objective, solve
from ppd_icl.kernels import matmul
from ppd_icl.predictor.adaptive.blocks import partition
from ppd_icl.predictor.adaptive.settings import Values
from ppd_icl.predictor.adaptive.warp import Warp
from ppd_icl.support.arrays import Array

# The most rows in a block, and the most blocks.
BLOCK, BLOCKS = 384, 16


class Problem(NamedTuple):
    """What a member is fitted to.

    Attributes:
      x, doubts: the member's columns, and each filled cell's variance, [n, columns].
      t: the labels, [n, targets]. The targets share the kernel.
      excess: adds to each row's noise variance, as a multiple of σ², [n].
      typical: labels that stand for all, by which their transform is standardised.
      is_warped: False if the labels are to be taken as they are.
      targets: how many independent targets the labels are worth.
    """

    x: Array
    doubts: Array
    t: Array
    excess: Array
    typical: Array
    is_warped: Array
    targets: Array = 1.0

    def take(self, index: NDArray) -> "Problem":
        """The problem of the rows at these places."""
        x, doubts, t, excess = (a[index] for a in self[:4])
        return self._replace(x=x, doubts=doubts, t=t, excess=excess)


@struct.dataclass(eq=False)
class Evidence(Objective):
    """The composite likelihood of the first `count` blocks, with the warp's slope.

    Its memory is Σ_i ∇μ(x_i)∇μ(x_i)ᵀ over the rows, for a form with squared distances.

    Attributes:
      blocks: a problem whose rows lie on the axes [`BLOCKS`, rows in a block].
      real: False on the blocks' padding.
    """

    blocks: Problem
    real: Array
    count: Array

    def memory(self, xp: ModuleType) -> Array:
        return xp.zeros((self.blocks.x.shape[2],) * 2, self.blocks.x.dtype)

    def _labels(self, bend: Array) -> Array:
        """The transformed labels and the transform's log slope, [2, blocks, m, k]."""
        warp, t = Warp.of(bend, self.blocks.typical), self.blocks.t
        found = jnp.stack([warp(t), warp.log_slope(t)])
        found = jnp.where(self.blocks.is_warped, found, jnp.stack([t, 0 * t]))
        return found * self.real[None, ..., None]

    def __call__(self, at: At, theta: Array, memory: Any) -> tuple[Local, Array]:
        gp, values = at(theta)
        kernel: Any = gp.kernel
        columns = kernel.values["columns"]
        labels = jax.jvp(self._labels, (values.bend,), (jnp.ones_like(values.bend),))

        def add(i: Array, total: tuple[Local, Array]) -> tuple[Local, Array]:
            x, doubts, real = self.blocks.x[i], self.blocks.doubts[i], self.real[i]
            (y, log_slope), (dy, d_log_slope) = (a[:, i] for a in labels)
            curved, slope = kernel.curved(x, x)
            straight, bars = kernel.straight(x, x), doubts.T * values.bar[:, None] ** 2
            louder, targets = 1 + self.blocks.excess[i], self.blocks.targets
            own = jnp.where(real, gp.noise**2 * louder + bars.sum(0), 1)
            pairs = real[:, None] & real[None]
            system = jnp.where(pairs, curved + straight + 1, 0) + jnp.diag(own)
            value, inverse, a = solve(system, y, real.sum())
            misfit = jnp.sum(y * a) / 2
            value = misfit + (value - misfit) * targets / y.shape[1]
            outer = matmul(a, a.T) if y.shape[1] > 1 else a * a.T
            weights = jnp.where(pairs, targets * inverse - outer, 0) / 2
            # The targets' cross terms nearly cancel, so their sum gives the curvature.
            a, dy, d_log_slope = a.sum(1), dy[:, 0], d_log_slope[:, 0]

            # Each derivative D of the system gives Σ weights ⊙ D by rows, and Da.
            def of_matrix(d: Array) -> Array:
                return jnp.stack([jnp.sum(weights * d, 1), matmul(d, a)])

            on_diagonal = jnp.stack([jnp.diag(weights), a])
            in_noise, floor = on_diagonal * louder[None], gp.noise**2 - values.noise**2
            each = kernel.column_slopes(x, curved, slope, weights, a)
            slopes = Values(
                # To stretch y is to shrink the system by twice as much.
                bend=jnp.stack([a * dy - d_log_slope, -2 * dy]),
                amplitude=2 * (of_matrix(curved) + floor * in_noise),
                noise=2 * values.noise**2 * in_noise,
                line=2 * of_matrix(straight),
                lengthscale=each[:, 0],
                share=each[:, 1],
                bar=2 * bars[None] * on_diagonal[:, None],
            )
            parts, v = jnp.hstack([s.reshape(2, -1, len(a)) for s in slopes])
            parts, v = parts * real[None], v * real[None]
            curvature = matmul(matmul(v, inverse), v.T) / 2
            found = Local(value - log_slope.sum(), parts.sum(1), curvature)

            pull = slope * a[None] * real[:, None]
            rise = x * pull.sum(1, keepdims=True) - matmul(pull, x)
            rise *= (2 * columns.scale**2 * (1 - columns.is_code))[None]
            rise += (columns.line**2 * matmul(a, x))[None] * real[:, None]
            return total[0] + found, total[1] + matmul(rise.T, rise)

        zero = Local(0 * theta[0], 0 * theta, 0 * jnp.diag(theta))
        return jax.lax.fori_loop(0, self.count, add, (zero, self.memory(jnp)))


def of(problem: Problem, places: NDArray, most: int) -> Evidence:
    """The evidence of up to `most` blocks, each of rows that are near in `places`."""
    parts = partition(places, -(-len(places) // BLOCK))[:most]
    longest = max(map(len, parts))
    index = np.full((BLOCKS, longest + -longest % 64), -1)
    for own, rows in zip(index, parts, strict=False):
        own[: len(rows)] = rows
    blocks = problem.take(index)._replace(targets=np.float64(problem.targets))
    return jax.device_put(Evidence(blocks, index >= 0, np.int32(len(parts))))
