"""The members: Gaussian processes on one view of the columns, solved by attention.

A member's moments come from the weights of `newton_schulz`, through `condition`. The
moments of rows that are left out are a formula in the same cache.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from numpy.typing import NDArray

from ppd_icl.constructions.newton_schulz import newton_schulz
from ppd_icl.distributions import Normal
from ppd_icl.predictor.adaptive.labels import COARSE_BINS
from ppd_icl.predictor.adaptive.settings import EXTRA, Setting, Values, gp_of
from ppd_icl.solvers import neighbors
from ppd_icl.support import sharding
from ppd_icl.support.arrays import Array, beside, namespace, padded
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer.posterior import Posterior, condition
from ppd_icl.transformer.weights import static

# Kernel-attention layers that reach any noise above `_least_noise`. The gains, which
# are weights, suit them to the noise at hand, so that all members share a program.
DEPTH = 21

# Targets are padded to a multiple of this: a label, and its coarse bins.
TARGETS = 1 + COARSE_BINS


class Labelled(NamedTuple):
    """What a member is told of n rows.

    Attributes:
      y: its targets, [n, targets].
      excess: adds to each row's noise variance, as a multiple of σ², [n].
    """

    y: Array
    excess: Array


class Moments(NamedTuple):
    """What a member says of each token.

    Attributes:
      means: of the transformed label, and of each further target, [n, targets].
      variance: of the transformed label, with the noise, [n].
      noise: the noise's part of that variance, [n].
    """

    means: Array
    variance: Array
    noise: Array


def mixed(weights: Array, parts: Moments) -> Moments:
    """The moments of a mixture over the first axis. The weights are [parts, n]."""
    means = (weights[..., None] * parts.means).sum(0)
    second = parts.variance + (parts.means[..., 0] - means[None, :, 0]) ** 2
    return Moments(means, (weights * second).sum(0), (weights * parts.noise).sum(0))


def _moments(posterior: Posterior, queries: Array) -> Moments:
    normal, noise = posterior(queries), posterior.weights.readout["variance"]["one"]
    variance = normal.variance[:, 0]
    return Moments(normal.mean, variance, noise + 0 * variance)


def _scores(posterior: Posterior, queries: Array) -> tuple[Array, Array]:
    """Each row's place in the table, and the last layer's score ⟨w, z_i⟩ for it."""
    w = posterior.output(queries).state.query["w"][0]
    scores = posterior.cache.channels["z"].T.times(w.T).T
    places = (posterior.context.x[:, -2] - 1).clip(0).astype(int)
    return jnp.broadcast_to(places, scores.shape), posterior.context.masked(scores)


@struct.dataclass(eq=False)
class Member:
    """A member that has read its rows.

    Attributes:
      posteriors: a `condition` on a first axis, for each draw of the hyperparameters or
        else for each block of rows.
      neighbors: how many nearest rows a query attends to, or None for all.
    """

    setting: Setting
    posteriors: Any
    neighbors: int | None = static()

    def _each(self, function: Callable, queries: Array, near: Array | None) -> Any:
        """`function(posterior, queries)` on each query's own rows, [draws, q, ...]."""
        if blocks := self.setting.blocks:
            places = self.setting.places(queries)
            found = blocks.answer(function, self.posteriors, places, queries)
            return jax.tree.map(lambda a: a[None], found)

        def one(draw: Any) -> Any:
            if self.neighbors:
                return draw.each(function, queries, near)
            return function(draw, queries)

        return jax.lax.map(one, self.posteriors)

    @sharding.quickly_compiled
    def __call__(
        self, views: Array, extra: Array, near: Array | None = None
    ) -> Moments:
        """The moments at queries. `near` has each one's rows, if a tree found them."""
        parts = self._each(_moments, self.setting.tokens(views, extra), near)
        return mixed(jnp.full_like(parts.variance, 1 / len(parts.variance)), parts)

    @sharding.quickly_compiled
    def attention(self, views: Array, near: Array | None) -> tuple[Array, Array]:
        """The places of the rows that each query attends to, and their weights, [q, m].

        A query's mean is the sum of those rows' targets under these weights.
        """
        places, scores = self._each(_scores, self.setting.tokens(views), near)
        return places[0], scores.mean(0)

    def precision(self) -> NDArray:
        """ZZᵀ over all the rows, which is A⁻¹, under the first draw, on the host."""
        z = jax.tree.map(
            lambda a: a[0], jax.device_get(self.posteriors.cache)
        ).channels["z"]
        root = np.vstack([padded(panel, z.size, 1) for panel in z.panels])
        return root.T @ root

    def counts(self) -> tuple[int, int]:
        """A query's kernel-attention layers, and all its layers."""
        if self.neighbors:
            return self.posteriors.inner.args[0].counts_after()
        weights, rows = self.posteriors.weights, self.posteriors.context.y.shape[1]
        return weights.counts_after(None, -(-rows // weights.span))


def of_ways(
    members: dict[str, Member], views: Array, near: dict[str, Array] | None
) -> list[dict[str, Moments]]:
    """Each member's moments at tokens [q, ways, 3, columns], for each of the ways.

    Args:
      near: by member, each way's nearest rows, [q, ways, count], if a tree has found
        them. Otherwise a member with neighbours measures every distance.
    """
    nothing = np.zeros((len(views), EXTRA), views.dtype)

    def of_way(way: int) -> dict[str, Moments]:
        return {
            name: member(views[:, way], nothing, near and near[name][:, way])
            for name, member in members.items()
        }

    return beside(list(map(of_way, range(views.shape[1]))), views)


def _least_noise(rows: int) -> float:
    """σ/s, where s is the largest prior sd of a row, and a query reads so many rows.

    `FLOOR` is a share of the amplitude, and a steep trend lifts s far above it.
    Rounding moves a variance by about ε√κ s², with κ = rows s²/σ². Here that is σ²/100.
    The margin is for repeated rows, where a variance below 0 makes the steps diverge.
    """
    return float(100 * np.finfo(np.float64).eps * rows**0.5) ** (1 / 3)


def _left_out(posterior: Posterior, noise: Array) -> Moments:
    """Each row's labels given the other rows, from the cache Z of `newton_schulz`:

    mean = y_i − (ZZᵀy)_i/‖z_i‖²      variance = 1/‖z_i‖²
    """
    z, rows = posterior.cache.channels["z"], posterior.context
    squares = jax.tree.map(jnp.square, z)
    precision = squares.T.times(jnp.ones((z.size, 1), rows.x.dtype))
    precision = jnp.where(rows.mask[:, None], precision, 1)
    dual = z.T.times(posterior.cache.pooled["z", "label"][:, 0].T)
    return Moments(
        rows.y - dual / precision, 1 / precision[:, 0], noise + 0 * dual[:, 0]
    )


def _read(
    setting: Setting, rows: Context, doubts: Array, span: int, count: int | None
) -> tuple[Member, Moments | None]:
    def one(values: Values) -> tuple[Any, Moments | None]:
        gp = gp_of(setting.kind.form, values, setting.is_code)
        excess = rows.extra["excess"] * gp.noise**2
        bar = jnp.sqrt(jnp.sum(doubts * values.bar[None] ** 2, 1) + excess)
        x = jnp.column_stack([rows.x, rows.extra["tag"], bar])
        line = jnp.sum((rows.x * gp.kernel.values["columns"].line[None]) ** 2, 1)  # type: ignore[attr-defined]
        top = jnp.max(values.amplitude**2 + line + 1 + bar**2)
        noise = jnp.maximum(gp.noise, _least_noise(count or len(x)) * top**0.5)
        gp, own = dataclasses.replace(gp, noise=noise), Context(x, rows.y, rows.mask)
        if count:
            weights = newton_schulz(gp, DEPTH, rows=count * top)
            # All draws attend to the rows that are nearest under the first.
            reader = Partial(condition, weights)
            local = neighbors.condition(reader, setting.gp(), count, own)
            return local, None
        posterior = condition(newton_schulz(gp, DEPTH, rows=span * top, span=span), own)
        found = _left_out(posterior, noise**2)
        # A new label at the row's place would have no excess.
        variance = jnp.maximum(found.variance - excess, noise**2)
        return posterior, found._replace(variance=variance)

    posteriors, parts = jax.lax.map(one, setting.values)
    member = Member(setting, posteriors, count)
    if parts is None:
        return member, None
    # Each draw has seen the row that is left out, which its importance weight undoes.
    log_p = Normal(parts.means[..., 0], parts.variance).log_density(rows.y[None, :, 0])
    return member, mixed(jax.nn.softmax(-log_p, 0), parts)


def size(n: int) -> int:
    """The size to pad n rows to. Past 512 rows padding costs time, so it adds less."""
    return max(padded_size(n, is_fine=n > 512), 64)


def _read_together(
    setting: Setting, rows: Context, doubts: Array, count: int | None
) -> tuple[Member, Moments | None]:
    """`_read` on rows that are padded to a size class, and to whole sets of targets."""
    n, k = rows.y.shape
    whole = dataclasses.replace(rows, y=padded(rows.y, k + -k % TARGETS, 1))
    whole, doubts = whole.padded(size(n)), padded(doubts, size(n))
    span = min(sharding.span(sharding.local(np.float64)), size(n))
    program = sharding.quickly_compiled(_read, "span", "count")
    member, left_out = program(setting, whole, doubts, span, count)
    return member, jax.tree.map(lambda a: a[:n], beside(left_out, rows))


def read(
    setting: Setting, x: Array, doubts: Array, told: Labelled, count: int | None = None
) -> tuple[Member, Moments | None]:
    """A member that has read the rows, and each row's moments given the others.

    Args:
      x: the rows, as `setting.columns` gives them.
      doubts: the variance of each cell that was filled in, as `Rows` has it.
      count: each query attends to this many nearest rows. No row is then left out.
    """
    xp, extra = namespace(setting, x, told), {"excess": told.excess}
    rows = Context(x, told.y, None, extra | {"tag": 1.0 + np.arange(len(x))})
    doubts = xp.pad(doubts, ((0, 0), (EXTRA, 0)))
    if not (blocks := setting.blocks):
        return _read_together(setting, rows, doubts, count)
    one = dataclasses.replace(setting, blocks=None)
    each = [_read_together(one, rows.take(i), doubts[i], None) for i in blocks.rows]
    posteriors = (member.posteriors for member, _ in each)
    stacked = jax.tree.map(lambda *a: jnp.concatenate(a), *posteriors)
    left_out = (found for _, found in each)
    left_out = jax.tree.map(lambda *a: xp.concatenate(a)[blocks.homes], *left_out)
    return Member(setting, stacked, None), left_out
