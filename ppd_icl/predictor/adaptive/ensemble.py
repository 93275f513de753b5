"""The model, as a pytree that has read its rows, and `read`, which makes one."""

import jax
import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.histogram import Histogram
from ppd_icl.predictor.adaptive import members, merge, shifts, spread
from ppd_icl.predictor.adaptive.encoder import Queries, Rows
from ppd_icl.predictor.adaptive.heads import Heads, Summary
from ppd_icl.predictor.adaptive.labels import COARSE_BINS, Scale
from ppd_icl.predictor.adaptive.members import Labelled, Member, Moments
from ppd_icl.predictor.adaptive.merge import Limits, Placed
from ppd_icl.predictor.adaptive.settings import Setting
from ppd_icl.predictor.adaptive.shifts import Shifts
from ppd_icl.predictor.adaptive.warp import Warp
from ppd_icl.support.arrays import Array, beside, namespace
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
      shifts: how to answer a new level or a later date, or None if none needs that.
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
    shifts: Shifts | None = None
    neighbors: int | None = static(default=None)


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
    """The members' weighted means, and the root of their weighted variances.

    A member has one weight, or one for each token.
    """
    xp = namespace(pool, moments)
    weights = xp.stack([xp.reshape(pool[name], -1) for name in moments])
    each = jax.tree.map(lambda *a: xp.stack(a), *moments.values())
    means = (weights[..., None] * each.means).sum(0)
    variance, noise = ((weights * a).sum(0) for a in each[1:])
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

    def _histogram(self, found: Array, placed: Placed, *copies: Array) -> Histogram:
        assert self.params.limits
        shared = self.scale, self.warp, self.params.limits, self.params.weights
        return merge.histogram(*shared, found, placed, *copies)

    def __call__(
        self, queries: Queries, near: dict[str, Array] | None = None
    ) -> Histogram:
        """The distribution at each query. `near` is as for `members.of_ways`."""
        views, own = queries.views, self.params
        novel = shifts.of_queries(own.shifts, views, own.pool)
        ways = (
            pooled(novel.pool, m) for m in members.of_ways(self.members, views, near)
        )
        each = jax.tree.map(lambda *a: namespace(a).stack(a), *ways)
        summary = pool = jax.tree.map(lambda a: a.mean(0), each)
        if self.spread:
            found = self.spread(views.mean(1), spread.columns(summary), None)
            share = beside(found, views).means[:, 0]
            summary = spread.rescaled(summary, self.usual, share)
        between = each.mean.var(0)
        variance = own.factor**2 * novel.variance(summary.sd**2, pool.sd**2)
        sd = (variance + _SMOOTHING**2 * between) ** 0.5
        # The heads look for rows that were as uncertain in all.
        summary = summary._replace(sd=(summary.sd**2 + between) ** 0.5)
        placed = Placed(each.mean.T, sd)
        # No row was as unlike the others as a novel query is, so the heads give way.
        found = beside(self.heads(summary, 0 * sd), summary)
        found = found * (1 - novel.share)[:, None, None, None]
        return self._histogram(found, placed, *queries[1:])

    def counts(self) -> NDArray:
        """A query's kernel-attention layers, and all its layers.

        The members run side by side. The spread comes after them, and then the heads.
        """
        first = next(iter(self.members.values()))
        return np.sum([own.counts() for own in (first, self.spread) if own], 0) + 1

    def left_out(self, summary: Summary, tags: Array) -> Histogram:
        """The distribution of each row of `heads.own`, given the other rows."""
        placed, zeros = Placed(summary.mean[:, None], summary.sd), 0 * tags
        found = beside(self.heads(summary, tags), summary)
        return self._histogram(found, placed, zeros + self.scale.low, zeros)


def labelled(setting: Setting, rows: Rows, excess: Array) -> Labelled:
    """A member's targets: the transformed label, and its coarse bin, one-hot."""
    t, xp = transformed(setting, rows.scale, rows.labels.y), namespace(setting, rows)
    bins = rows.labels.coarse_bin[:, None] == np.arange(COARSE_BINS)[None]
    return Labelled(xp.column_stack([t, bins]), excess)


def read_member(
    setting: Setting, rows: Rows, excess: Array, count: int | None
) -> tuple[Member, Moments | None]:
    """`members.read` on the table's rows and labels."""
    x, told = setting.columns(rows.views), labelled(setting, rows, excess)
    return members.read(setting, x, rows.doubts, told, count)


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
        told = Labelled(y[:, None], 0 * y)
        member, found = members.read(params.spread, x, 0 * views[:, 0], told)
        assert found
        summary = spread.rescaled(summary, usual, found.means[:, 0])
    t, edges = (warp(scale.unit(a)) for a in (labels.y, scale.edges))
    attended = Heads.of(summary, labels, t, edges, members.size(len(t)))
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
