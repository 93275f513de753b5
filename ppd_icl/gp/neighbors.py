"""Which rows are near which, and what a row's neighbours say of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from numpy.typing import NDArray
from sklearn.neighbors import NearestNeighbors

from ppd_icl.kernels import GP, matmul

# Groups are worked on this many at a time, which keeps them in the processor's cache.
BATCH = 128


class Search:
    """The nearest rows by Euclidean distance. Ties fall the same way at every call."""

    def __init__(self, x: NDArray) -> None:
        self.index, self.rows = NearestNeighbors().fit(x), len(x)

    def __call__(self, queries: NDArray, count: int) -> NDArray:
        """[queries, count], or all rows if there are fewer; the nearest first."""
        return self.index.kneighbors(queries, min(count, self.rows), False)


class Groups(NamedTuple):
    """Rows, each last in a group of m + 1 with the neighbours that predict it.

    Attributes:
      x: [groups, m + 1, d].
      y, variance, real: [groups, m + 1]: labels, squared error bars, and no padding.
    """

    x: Any
    y: Any
    variance: Any
    real: Any


def _first(found: NDArray, allowed: NDArray, m: int) -> NDArray:
    """The first m that are allowed, with −1 where they run out."""
    order = np.argsort(~allowed, axis=1, kind="stable")[:, :m]
    kept = np.take_along_axis(np.where(allowed, found, -1), order, 1)
    return np.pad(kept, ((0, 0), (0, m - kept.shape[1])), constant_values=-1)


def others(x: NDArray, rows: NDArray, m: int) -> NDArray:
    """For each of `rows`, its m nearest other rows."""
    found = Search(x)(x[rows], m + 1)
    return _first(found, found != rows[:, None], m)


def earlier(x: NDArray, rows: NDArray, m: int) -> NDArray:
    """For each of `rows`, its m nearest among those before it, in a shuffled table."""
    result, stop = np.full((len(rows), m), -1), len(x)
    while stop > 1:
        # At least half of this search's rows come before each row that it serves.
        here = (rows >= stop // 2) & (rows < stop)
        if here.any():
            found = Search(x[:stop])(x[rows[here]], 4 * m)
            result[here] = _first(found, found < rows[here, None], m)
        stop //= 2
    return result


def gather(
    x: NDArray, y: NDArray, variance: NDArray, rows: NDArray, near: NDArray
) -> Groups:
    """In whole batches: the groups that fill the last one are all padding."""
    index = np.column_stack([near, rows])
    index = np.pad(index, ((0, -len(rows) % BATCH), (0, 0)), constant_values=-1)
    return Groups(x[index], y[index] * (index >= 0), variance[index], index >= 0)


def miss(gp: GP, group: Groups) -> tuple[Array, Array]:
    """One group's last label minus its prediction, and the variance of that.

    The prediction's weights minimise that variance. So both have the right gradient
    with the solve held still, which costs far less than to differentiate it.
    """
    eye = jnp.eye(len(group.y))
    a = gp.covariance(group.x, group.x) + eye * (gp.noise**2 + group.variance)[None]
    a = jnp.where(group.real[:, None] & group.real[None], a, eye)
    still = jax.lax.stop_gradient(a)
    factor = jnp.linalg.cholesky(still[:-1, :-1], symmetrize_input=False)
    solved = cho_solve((factor, True), jnp.stack([still[:-1, -1], group.y[:-1]], 1))
    u, b = jnp.append(-solved[:, 0], 1), jnp.append(solved[:, 1], 0)
    moved = jnp.sum((a - still) * u[:, None] * b[None])
    return matmul(u, group.y) - moved, jnp.sum(a * u[:, None] * u[None])


def in_batches(groups: Groups) -> list[Groups]:
    starts = range(0, len(groups.y), BATCH)
    return [Groups(*(a[start : start + BATCH] for a in groups)) for start in starts]
