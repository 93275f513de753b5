"""The heads' two sets of bins as one histogram, in the target's own units."""

from typing import NamedTuple

from flax import struct

from ppd_icl.histogram import Histogram
from ppd_icl.predictor.adaptive import heads
from ppd_icl.predictor.adaptive.labels import BINS, Scale
from ppd_icl.predictor.adaptive.warp import Warp
from ppd_icl.support.arrays import Array, namespace


@struct.dataclass(eq=False)
class Limits:
    """Where labels stop: at 0, or at an atom that is the least or the greatest label.

    Attributes:
      kept: the share of its mass that each of the labels' bins keeps, with one more bin
        at each end for all that lies beyond them, [`BINS` + 2].
      sent: 1 where a bin's lost mass goes to the floor, and where to the ceiling,
        [2, `BINS` + 2]. Other lost mass is dropped, and the rest scaled up.
      atoms: 1 on the floor's bin, and on the ceiling's, [2, `BINS` + 2].
    """

    kept: Array
    sent: Array
    atoms: Array


class Placed(NamedTuple):
    """Where each query's residuals are put, on the transformed labels' scale.

    Attributes:
      means: one for each way to fill its missing cells, with equal shares, [q, ways].
      sd: about each of those, [q].
    """

    means: Array
    sd: Array


def _between(masses: Array, places: Array) -> Array:
    """The mass between each place among the bins and the next, by the nearer tail."""
    xp = namespace(masses, places)
    # Each bin's piece of the two tails is a line in the place. A place is often at an
    # edge, where the compiler may round it both ways, so one lookup fetches all.
    starts = masses * xp.arange(BINS)[None]
    below = masses.cumsum(1) - masses - starts
    above = masses[:, ::-1].cumsum(1)[:, ::-1] + starts
    index = places.astype(int).clip(0, BINS - 1)[None]
    slope, below, above = xp.take_along_axis(xp.stack([masses, below, above]), index, 2)
    below, above = below + slope * places, above - slope * places
    return xp.where(places[:, 1:] < BINS / 2, xp.diff(below), -xp.diff(above)).clip(0)


def histogram(
    scale: Scale,
    warp: Warp,
    limits: Limits,
    weights: Array,
    found: Array,
    placed: Placed,
    copied: Array,
    chance: Array,
) -> Histogram:
    """One distribution for each query, on the edges of both sets of bins.

    Args:
      weights, found: of the heads, as `heads.mix` takes them.
      copied, chance: a label, and the probability that the query is its copy, [q].
    """
    xp = namespace(found, placed)
    (residuals, labels), half = heads.mix(weights, found), scale.step / 2
    mean, sd = placed.means.mean(1, keepdims=True), placed.sd[:, None]
    whole_sd = xp.sqrt(sd**2 + placed.means.var(1, keepdims=True))
    own = mean + whole_sd * xp.asarray(heads.RESIDUAL_EDGES, sd.dtype)[None]
    own = scale.low + scale.span * warp.inverse(own)
    own = xp.where(scale.step, xp.floor(own) + 0.5, own)
    shared = xp.broadcast_to(scale.edges, own.shape)
    edges = xp.column_stack([shared, copied - half, copied + half, own])
    order = xp.argsort(edges, 1, stable=True)
    edges, is_shared = xp.take_along_axis(edges, order, 1), order[:, :-1] <= BINS

    # Each merged bin lies in one of the labels' bins, or beyond them all.
    index, widths = is_shared.cumsum(1), xp.diff(edges)
    whole = xp.pad(xp.diff(scale.edges), 1)[index]
    shares = xp.where(whole > 0, widths / xp.where(whole > 0, whole, 1), is_shared)
    r = (warp(scale.unit(edges))[None] - placed.means.T[..., None]) / sd[None]
    masses = sum(_between(residuals, way) for way in heads.residual_place(r)) / len(r)
    masses += shares * xp.take_along_axis(xp.pad(labels, ((0, 0), (1, 1))), index, 1)

    kept = masses * limits.kept[index]
    moved = xp.sum((masses - kept)[None] * limits.sent[:, index], 2, keepdims=True)
    masses = kept + shares * xp.sum(moved * limits.atoms[:, index], 0)
    masses *= (1 - chance[:, None]) / masses.sum(1, keepdims=True)

    copied = copied[:, None]
    is_copy = (edges[:, :-1] == copied - half) & (edges[:, 1:] == copied + half)
    masses += chance[:, None] * is_copy / is_copy.sum(1, keepdims=True).clip(1)
    return Histogram(edges, masses, xp.broadcast_to(scale.step, len(edges)))
