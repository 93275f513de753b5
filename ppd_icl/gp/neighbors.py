"""Which rows are near which, and what a row's neighbours say of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from numpy.typing import NDArray
from sklearn.neighbors import NearestNeighbors

from ppd_icl import kernels
from ppd_icl.kernels import GP, Kernel, matmul

# Groups are worked on this many at a time, which keeps them in the processor's cache.
BATCH = 128


def places(kernel: Kernel, x: Any) -> tuple[Any, Any]:
    """Coordinates for nearness, and each category's level, [n, categories]."""
    levels = kernel.levels(x) if hasattr(kernel, "levels") else x[:, :0]
    return kernels.place(kernel, x), levels


def turns(ranks: Any, is_own: Any, xp: Any) -> Any:
    """When a row is taken, by its rank among all rows and in the query's groups.

    Half of the turns go to the nearest rows, and the groups share the other half.

    Args:
      ranks, is_own: [1 + categories, ...]; the second is False outside the group.
    """
    count = len(ranks) - 1
    steps = xp.asarray([1] + [count] * count).reshape(-1, *[1] * (ranks.ndim - 1))
    return xp.where(is_own, (ranks + 0.5) * steps + 0.1 * (steps > 1), xp.inf)


class Search:
    """The nearest rows in the kernel's coordinates, and those of a query's own groups.

    Ties fall the same way at every call.
    """

    def __init__(self, x: NDArray, kernel: Kernel = kernels.rbf) -> None:
        self.kernel, (place, self.levels) = kernel, places(kernel, x)
        # No two rows of a group are as far apart as two groups are.
        self.gap = 1 + 2 * np.linalg.norm(np.ptp(place, 0))
        self.indices = [
            NearestNeighbors().fit(v) for v in self._views(place, self.levels)
        ]

    def _views(self, place: NDArray, levels: NDArray) -> list[NDArray]:
        return [place, *(np.column_stack([place, self.gap * c]) for c in levels.T)]

    def __call__(self, queries: NDArray, count: int) -> NDArray:
        """[queries, count], or all rows if there are fewer; the first to take first."""
        # A query beyond the range of numbers is far from whichever rows are taken.
        place, levels = (
            np.nan_to_num(a).clip(-1e100, 1e100) for a in places(self.kernel, queries)
        )
        count, views = min(count, len(self.levels)), self._views(place, levels)
        found = np.stack(
            [
                i.kneighbors(v, count, False)
                for i, v in zip(self.indices, views, strict=True)
            ]
        )
        if len(found) == 1:
            return found[0]
        is_own = np.ones(found.shape, bool)
        for k, own in enumerate(levels.T):
            is_own[k + 1] = self.levels[found[k + 1], k] == own[:, None]
        when = np.hstack(list(turns(0 * found + np.arange(count), is_own, np)))
        order = np.argsort(when, axis=1, kind="stable")
        found = np.take_along_axis(np.hstack(list(found)), order, 1)
        return _first(found, _is_new(found), count)


def _is_new(found: NDArray) -> NDArray:
    """True at each value's first place in its row."""
    order = np.argsort(found, axis=1, kind="stable")
    is_new = np.empty(found.shape, bool)
    steps = np.diff(np.take_along_axis(found, order, 1), prepend=-1)
    np.put_along_axis(is_new, order, steps > 0, 1)
    return is_new


class Groups(NamedTuple):
    """Rows, each last in a group of m + 1 with the neighbours that predict it.

    Attributes:
      x: [groups, m + 1, d].
      y: [groups, m + 1, targets].
      variance, real: [groups, m + 1]: squared error bars, and no padding.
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


def others(x: NDArray, rows: NDArray, m: int, kernel: Kernel = kernels.rbf) -> NDArray:
    """For each of `rows`, its m nearest other rows."""
    found = Search(x, kernel)(x[rows], m + 1)
    return _first(found, found != rows[:, None], m)


def earlier(x: NDArray, rows: NDArray, m: int, kernel: Kernel = kernels.rbf) -> NDArray:
    """For each of `rows`, its m nearest among those before it, in a shuffled table."""
    result, stop = np.full((len(rows), m), -1), len(x)
    while stop > 1:
        # At least half of this search's rows come before each row that it serves.
        here = (rows >= stop // 2) & (rows < stop)
        if here.any():
            found = Search(x[:stop], kernel)(x[rows[here]], 4 * m)
            result[here] = _first(found, found < rows[here, None], m)
        stop //= 2
    return result


def gather(
    x: NDArray, y: NDArray, variance: NDArray, rows: NDArray, near: NDArray
) -> Groups:
    """In whole batches: the groups that fill the last one are all padding."""
    index = np.column_stack([near, rows])
    index = np.pad(index, ((0, -len(rows) % BATCH), (0, 0)), constant_values=-1)
    labels = y.reshape(len(y), -1)[index] * (index >= 0)[..., None]
    return Groups(x[index], labels, variance[index], index >= 0)


def miss(gp: GP, group: Groups) -> tuple[Array, Array]:
    """One group's last labels minus their prediction, [targets], and its variance.

    The prediction's weights minimise that variance. So both have the right gradient
    with the solve held still, which costs far less than to differentiate it.
    """
    eye = jnp.eye(len(group.y))
    a = gp.covariance(group.x, group.x) + eye * (gp.noise**2 + group.variance)[None]
    a = jnp.where(group.real[:, None] & group.real[None], a, eye)
    still = jax.lax.stop_gradient(a)
    factor = jnp.linalg.cholesky(still[:-1, :-1], symmetrize_input=False)
    solved = cho_solve((factor, True), jnp.column_stack([still[:-1, -1], group.y[:-1]]))
    u, b = jnp.append(-solved[:, 0], 1), jnp.pad(solved[:, 1:], ((0, 1), (0, 0)))
    moved = jnp.sum(((a - still) * u[:, None])[..., None] * b[None], (0, 1))
    return matmul(u, group.y) - moved, jnp.sum(a * u[:, None] * u[None])


def in_batches(groups: Groups) -> Groups:
    """With a leading axis of batches."""
    return Groups(*(a.reshape(-1, BATCH, *a.shape[1:]) for a in groups))
