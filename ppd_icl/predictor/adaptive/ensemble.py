"""The model, as a pytree that has read its rows, and `read`, which makes one."""

import dataclasses

import jax
import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.predictor.adaptive import members, merge, spread
from ppd_icl.predictor.adaptive.encoder import Queries, Rows
from ppd_icl.predictor.adaptive.heads import Heads, Summary
from ppd_icl.predictor.adaptive.histogram import Histogram
from ppd_icl.predictor.adaptive.labels import COARSE_BINS, Scale
from ppd_icl.predictor.adaptive.members import (
    EXTRA,
    KINDS,
    Member,
    Moments,
    Setting,
    Values,
)
from ppd_icl.predictor.adaptive.merge import Limits, Placed
from ppd_icl.predictor.adaptive.warp import Warp
from ppd_icl.support.arrays import Array, beside, namespace, padded
from ppd_icl.tasks import Context, padded_size
from ppd_icl.transformer.weights import static

# The ways to fill a query's missing cells are smoothed by this share of their sd.
_SMOOTHING = 0.25


@struct.dataclass(eq=False)
class Params:
    """All that `fit` finds. With the rows, it is all that `read` needs.

    Attributes:
      members, pool: each member's setting and its weight, by name.
      factor: on each query's sd. A row that is left out has still helped to set the
        hyperparameters, and so is missed by less than a new one.
      excess: of each row's noise variance, as a multiple of σ². It discounts a row that
        the others missed by far.
      kept: the places of the rows that the spread and the heads attend to.
      left_out: the pooled members' summary of those rows, each given all the others.
      spread: the setting of the member that predicts the size of residuals, or None.
      weights: of the heads, as `heads.mix` takes them.
      limits: on the labels.
      neighbors: how many nearest rows a member attends to, or None for all.
    """

    members: dict[str, Setting]
    pool: dict[str, Array]
    factor: Array
    excess: Array
    kept: Array
    left_out: Summary
    spread: Setting | None = None
    weights: Array = None
    limits: Limits | None = None
    neighbors: int | None = static(default=None)

    def named(self) -> dict[str, NDArray]:
        """Each array under its path, such as `members.round.values.noise`."""
        return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(self)}

    @classmethod
    def of(cls, arrays: dict[str, NDArray], neighbors: int | None) -> "Params":
        """The parameters whose arrays `named` gave."""
        setting = Setting(KINDS["product"], Values(*[0] * len(Values._fields)), 0, 0)
        names = [name for name in KINDS if f"pool.{name}" in arrays]
        outline = cls(
            members=dict.fromkeys(names, setting),
            pool=dict.fromkeys(names, 0),
            spread=setting if "spread.directions" in arrays else None,
            factor=0,
            excess=0,
            kept=0,
            left_out=Summary(0, 0, 0, 0),
            weights=0,
            limits=Limits(0, 0, 0),
            neighbors=neighbors,
        )
        return jax.tree.map_with_path(lambda path, _: arrays[_name(path)][()], outline)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _warp(setting: Setting, scale: Scale) -> Warp:
    return Warp.of(setting.values.bend[0], scale.typical)


def transformed(setting: Setting, scale: Scale, y: Array) -> Array:
    """Labels under the transform, which all members share."""
    return _warp(setting, scale)(scale.unit(y))


def residuals(params: Params, rows: Rows) -> Array:
    """The kept rows' leave-one-out residuals, in sd of the pooled members."""
    setting = next(iter(params.members.values()))
    t = transformed(setting, rows.scale, rows.labels.y[params.kept])
    return (t - params.left_out.mean) / params.left_out.sd


def pooled(pool: dict[str, Array], moments: dict[str, Moments]) -> Summary:
    """The members' weighted means, and the root of their weighted variances."""
    each = [jax.tree.map(lambda a, k=k: pool[k] * a, moments[k]) for k in moments]
    means, variance, noise = jax.tree.map(lambda *a: sum(a), *each)
    leverage = (1 - noise / variance).clip(0, 1)
    return Summary(means[:, 0], variance**0.5, means[:, 1:], leverage)


@struct.dataclass(eq=False)
class Ensemble:
    """The model of one table. Call it on `Queries`, for a `Histogram`.

    It is a pytree, so it passes through `jit`, `vmap` and `grad` whole.

    Attributes:
      members: by name, each with its cache of the rows.
      spread: the member that predicts the size of residuals, or None.
      usual: the rows' usual √|r|, for the standardised residuals r.
      heads: with the rows that they attend to.
    """

    params: Params
    scale: Scale
    warp: Warp
    members: dict[str, Member]
    spread: Member | None
    usual: Array
    heads: Heads

    def _histogram(
        self,
        summary: Summary,
        tags: Array,
        placed: Placed,
        copied: Array,
        chance: Array,
    ) -> Histogram:
        assert self.params.limits
        shared = self.scale, self.warp, self.params.limits, self.params.weights
        found = beside(self.heads(summary, tags), summary)
        return merge.histogram(*shared, found, placed, copied, chance)

    def __call__(
        self, queries: Queries, near: dict[str, Array] | None = None
    ) -> Histogram:
        """The predictive distribution at each of q queries.

        Args:
          near: by member, each way's nearest rows, [q, ways, count], if a tree has
            found them. Otherwise a member with neighbours measures every distance.
        """
        views, own = queries.views, self.params
        nothing = np.zeros((len(views), EXTRA), views.dtype)

        def of_way(way: int) -> Summary:
            moments = {
                name: member(views[:, way], nothing, near and near[name][:, way])
                for name, member in self.members.items()
            }
            return pooled(own.pool, beside(moments, views))

        ways = map(of_way, range(views.shape[1]))
        each = jax.tree.map(lambda *a: namespace(a).stack(a), *ways)
        summary = jax.tree.map(lambda a: a.mean(0), each)
        if self.spread:
            found = self.spread(views.mean(1), spread.columns(summary), None)
            share = beside(found, views).means[:, 0]
            summary = spread.rescaled(summary, self.usual, share)
        between = each.mean.var(0)
        sd = ((own.factor * summary.sd) ** 2 + _SMOOTHING**2 * between) ** 0.5
        # The heads look for rows that were as uncertain in all.
        summary = summary._replace(sd=(summary.sd**2 + between) ** 0.5)
        placed = Placed(each.mean.T, sd)
        return self._histogram(summary, nothing[:, 0], placed, *queries[1:])

    def counts(self) -> NDArray:
        """A query's kernel-attention layers, and all its layers.

        The members run side by side. The spread comes after them, and then the heads.
        """
        first = next(iter(self.members.values()))
        return np.sum([own.counts() for own in (first, self.spread) if own], 0) + 1

    def left_out(self, summary: Summary, tags: Array) -> Histogram:
        """The distribution of each row of `heads.own`, given the other rows."""
        placed, zeros = Placed(summary.mean[:, None], summary.sd), 0 * tags
        return self._histogram(summary, tags, placed, zeros + self.scale.low, zeros)


def _size(n: int) -> int:
    """The size to pad n rows to. Past 512 rows padding costs time, so it adds less."""
    return max(padded_size(n, is_fine=n > 512), 64)


def _read(
    setting: Setting, rows: Context, doubts: Array, count: int | None
) -> tuple[Member, Moments | None]:
    """`members.read` on rows that are padded to a size class, and to all targets."""
    xp, n = namespace(setting, rows), len(rows.y)
    whole = dataclasses.replace(rows, y=padded(rows.y, 1 + COARSE_BINS, 1))
    whole = whole.padded(_size(n))
    doubts = padded(xp.pad(doubts, ((0, 0), (EXTRA, 0))), _size(n))
    member, left_out = members.read(setting, whole, doubts, count)
    return member, jax.tree.map(lambda a: a[:n], beside(left_out, rows))


def read_member(
    setting: Setting, rows: Rows, excess: Array, count: int | None
) -> tuple[Member, Moments | None]:
    """A member whose targets are the transformed label and its coarse bin, one-hot.

    It comes with each row's moments given the others, unless it has `count` neighbours.
    """
    t, xp = transformed(setting, rows.scale, rows.labels.y), namespace(setting, rows)
    y = xp.column_stack(
        [t, rows.labels.coarse_bin[:, None] == np.arange(COARSE_BINS)[None]]
    )
    x = setting.columns(rows.views, np.zeros((1, EXTRA)))
    return _read(setting, Context(x, y, None, {"excess": excess}), rows.doubts, count)


def assemble(params: Params, rows: Rows, read_members: dict[str, Member]) -> Ensemble:
    """The model around members that have read the rows. It reads their residuals."""
    warp, scale = _warp(next(iter(params.members.values())), rows.scale), rows.scale
    views, labels = jax.tree.map(lambda a: a[params.kept], (rows.views, rows.labels))
    (y, usual), summary, member = (
        spread.labels(residuals(params, rows)),
        params.left_out,
        None,
    )
    if params.spread:
        x = params.spread.columns(views, spread.columns(summary))
        own = Context(x, y[:, None], None, {"excess": 0 * y})
        member, found = _read(params.spread, own, 0 * views[:, 0], None)
        assert found
        summary = spread.rescaled(summary, usual, found.means[:, 0])
    t, edges = (warp(scale.unit(a)) for a in (labels.y, scale.edges))
    attended = Heads.of(summary, labels, t, edges, _size(len(t)))
    return Ensemble(params, scale, warp, read_members, member, usual, attended)


def read(params: Params, rows: Rows) -> Ensemble:
    """The model with these parameters, once it has read the rows.

    It is pure, and works under `jit`. It needs JAX to be in float64.
    """
    each = {
        name: read_member(setting, rows, params.excess, params.neighbors)[0]
        for name, setting in params.members.items()
    }
    return assemble(params, rows, each)
