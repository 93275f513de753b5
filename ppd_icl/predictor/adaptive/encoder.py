"""From a table, missing cells included, to the tokens that the model reads.

A number has three views: its standardised *value*; its *rank* among the rows; and a
*tamed* value, in which a long tail is drawn in by an asinh. A category, or the mark of
a missing cell, is a *code*, and is the same in all three.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from flax import struct
from numpy.typing import NDArray
from scipy import special

from ppd_icl.errors import require
from ppd_icl.gp.repeats import sites_of
from ppd_icl.predictor.adaptive import copies, labels, seasons
from ppd_icl.predictor.adaptive.seasons import Season
from ppd_icl.support.arrays import Array, namespace, padded
from ppd_icl.tables.missing import Filler
from ppd_icl.tables.units import is_constant
from ppd_icl.transformer.weights import static

VALUES, RANKS, TAMED = range(3)

# Columns are padded to this many, or to a multiple, so that widths share programs.
COLUMNS = 64

# Further from the rows than this many sd, a variance could overflow.
_FAR = 1e30

# Rows are completed this many at a time.
_BATCH = 4096

# A column is tamed if that leaves this share of its distance from a normal one, less a
# distance that chance could give. The distance is 1 − the correlation of the quantiles.
_CLEARLY, _NEAR_ENOUGH = 0.5, 0.005

# An asinh of this width is a straight line.
_UNTAMED = 1e6


class Queries(NamedTuple):
    """Tokens to predict at.

    Attributes:
      views: [q, ways, 3, columns]. There is one way, unless cells are missing.
      copied, chance: the label of a row with the same features, and the probability
        that the query is a copy of it, each [q]. For classes, `copied` has their
        shares among such rows, [q, classes].
    """

    views: Array
    copied: Array
    chance: Array


class Rows(NamedTuple):
    """The tokens of a table's n rows.

    Attributes:
      views: [n, 3, columns]. A missing cell has the mean of its ways.
      doubts: the variance of those ways, [n, columns].
      is_code, is_read: whether a column is a code, and is no padding, [columns].
      is_mark, is_date: whether a column marks a missing cell, or is a date, [columns].
    """

    views: Array
    doubts: Array
    is_code: Array
    is_read: Array
    is_mark: Array
    is_date: Array
    scale: labels.Scale
    labels: labels.Labels

    @property
    def numbers(self) -> int:
        """How many columns are numbers."""
        return int(np.sum(self.is_read & ~self.is_code))

    @property
    def features(self) -> int:
        """How many columns are numbers or categories."""
        return int(np.sum(self.is_read & ~self.is_mark))

    @property
    def levels(self) -> NDArray:
        """How many levels each category has in the rows, or else 0, [columns]."""
        each = zip(self.views[:, VALUES].T, self.is_code & ~self.is_mark, strict=True)
        return np.array([len(np.unique(own)) if is_own else 0 for own, is_own in each])


def _taming(column: NDArray) -> tuple[float, float, float, float]:
    """The centre and the width of an asinh, and the mean and the sd that it leaves."""
    levels = (np.arange(64) + 0.5) / 64
    own, normal = np.quantile(column, levels), special.ndtri(levels)
    centres = column.min(), np.median(column), column.max()
    each = [(c, width) for c in centres for width in np.geomspace(1e-4, 1, 9)]
    # A width far below the gaps between values would only pull ties apart.
    finest = np.quantile(abs(np.diff(np.unique(column))), 0.1) / 4
    each = [(0.0, _UNTAMED), *((c, width) for c, width in each if width > finest)]
    misfits = np.ones(len(each))
    if np.ptp(own):
        tamed = np.array([np.arcsinh((own - c) / width) for c, width in each])
        misfits = 1 - np.corrcoef(normal, tamed)[0, 1:]
    is_clear = misfits.min() < _CLEARLY * misfits[0] - _NEAR_ENOUGH
    centre, width = each[misfits.argmin() * is_clear]
    tamed = np.arcsinh((column - centre) / width)
    return centre, width, tamed.mean(), tamed.std()


@struct.dataclass(eq=False)
class Tokenizer:
    """The encoder's pure half, from complete features to tokens.

    Attributes:
      centre, scale: of each number.
      knots: each number's distinct standardised values, and their ranks.
      tamings: `_taming` of each number, [4, numbers].
      keys, copied, chance: if queries may be copies, the rows' sorted keys, and what
        `Queries` has for a query with each.
      seasons: their phases follow the table's own features, as further numbers.
      numbers, categories: their places among those.
      marked: the places of the features that get a mark where they are missing.
      width: the number of columns with padding.
    """

    centre: Array
    scale: Array
    knots: list[tuple[Array, Array]]
    tamings: Array
    keys: Array
    copied: Array
    chance: Array
    seasons: tuple[Season, ...] = static()
    numbers: tuple[int, ...] = static()
    categories: tuple[int, ...] = static()
    marked: tuple[int, ...] = static()
    width: int = static()

    def standard(self, x: Array) -> Array:
        """The standardised numbers of features [n, d]."""
        own = seasons.extended(x, self.seasons)[:, np.array(self.numbers, int)]
        return (own - self.centre[None]) / self.scale[None]

    def views(self, x: Array, z: Array) -> Array:
        """The tokens [n, 3, columns] of features x whose standardised numbers are z."""
        xp = namespace(self, x, z)
        # Beyond the rows a rank goes on as the value does, so that answers widen.
        ranks = [
            xp.interp(own, values, ranks) + own - own.clip(values[0], values[-1])
            for own, (values, ranks) in zip(z.T, self.knots, strict=True)
        ]
        centre, width, mean, sd = self.tamings[:, None]
        tamed = (xp.arcsinh((z - centre) / width) - mean) / sd
        tamed = xp.where(width < _UNTAMED, tamed, z)
        # A missing category is a level of its own.
        codes = xp.nan_to_num(x[:, np.array(self.categories, int)], nan=-1)
        marks = 1.0 * xp.isnan(x[:, np.array(self.marked, int)])
        each = z, xp.column_stack([z[:, :0], *ranks]), tamed
        found = xp.stack([xp.hstack([own, codes, marks]) for own in each], 1)
        return padded(found, self.width, 2)

    def key(self, views: Array) -> Array:
        """A number that two tokens share only if their features are the same."""
        return (views[:, VALUES] * np.cos(np.arange(self.width))[None]).sum(1)

    def queries(self, views: Array) -> Queries:
        """Tokens [q, ways, 3, columns], with the label of any row that they repeat."""
        xp, key = namespace(self, views), self.key(views.mean(1))
        place = xp.searchsorted(self.keys[:-1], key - 1e-12)
        is_same = abs(xp.take(self.keys, place) - key) < 1e-12
        copied, chance = (xp.take(a, place, 0) for a in (self.copied, self.chance))
        return Queries(views, copied, chance * is_same)

    def __call__(self, x: Array) -> Queries:
        """The tokens of features [q, d] in which no number is missing."""
        return self.queries(self.views(x, self.standard(x))[:, None])


def _features(
    x: NDArray, categories: list[int], cycles: tuple[Season, ...], unit: int
) -> Tokenizer:
    given, x = x.shape[1], seasons.extended(x, cycles)
    is_missing = np.isnan(x)
    seen = [column[~own] for column, own in zip(x.T, is_missing.T, strict=True)]
    others = [i for i, own in enumerate(seen) if len(own) and i not in categories]
    numbers = [i for i in others if i >= given or not is_constant(seen[i])]
    marked = [i for i in others if i < given and is_missing[:, i].any()]
    with np.errstate(over="ignore", invalid="ignore"):
        centre, scale = np.nanmean(x[:, numbers], 0), np.nanstd(x[:, numbers], 0)
    # A phase keeps its circle, however little of it the rows cover.
    is_phase = np.array(numbers, int) >= given
    centre[is_phase], scale[is_phase] = 0, 0.5**0.5
    require(
        np.all((scale > 0) & (scale < np.inf)),
        "the values are too large or too small to square; rescale the columns",
    )
    knots, tamings = [], np.zeros((4, len(numbers)))
    for k, i in enumerate(numbers):
        column = (seen[i] - centre[k]) / scale[k]
        values, counts = np.unique(column, return_counts=True)
        share = (counts.cumsum() - counts / 2) / counts.sum()
        # Ranks would pull apart one month's phases, which leap years move a little.
        knots.append((values, 12**0.5 * (share - 0.5) if i < given else values))
        tamings[:, k] = _taming(column) if i < given else (0, _UNTAMED, 0, 1)
    places = tuple(numbers), tuple(categories), tuple(marked)
    width = max(-(-sum(map(len, places)) // unit), 1) * unit
    no_copies = np.zeros(1), np.zeros(1), np.zeros(1)
    return Tokenizer(centre, scale, knots, tamings, *no_copies, cycles, *places, width)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A table on the host, with all that turns it and its queries into tokens.

    Attributes:
      x, y: the features, [n, d], with NaN where one is missing; and the labels, [n].
      categories: the places of the features that are codes.
      seed: of the ways in which missing cells are filled.
      unit: the columns are padded to a multiple of this.
      dates, seasons: the places of the features that are dates, and their cycles.
      classes: how many there are, if the labels are places among classes; or else 0.
    """

    x: NDArray
    y: NDArray
    categories: list[int]
    seed: int
    unit: int = COLUMNS
    dates: tuple[int, ...] = ()
    seasons: tuple[Season, ...] = ()
    classes: int = 0

    @functools.cached_property
    def _copies(self) -> tuple[NDArray, float]:
        find = copies.distinct_classes if self.classes else copies.distinct
        return find(self.x, self.y)

    @property
    def places(self) -> NDArray:
        """Where each of `rows` is in the table."""
        return self._copies[0]

    @functools.cached_property
    def _distinct(self) -> tuple[NDArray, NDArray, float]:
        return self.x[self.places], self.y[self.places], self._copies[1]

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        return _features(self._distinct[0], self.categories, self.seasons, self.unit)

    @functools.cached_property
    def _filler(self) -> Filler:
        z = self._plain.standard(self._distinct[0])
        return Filler.of(z, np.random.default_rng(self.seed))

    @functools.cached_property
    def features(self) -> Tokenizer:
        """The pure half, which a JAX function can hold."""
        _, y, chance = self._distinct
        if not chance:
            return self._plain
        keys = self._plain.key(self.rows.views)
        keys, site, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        if not self.classes:
            copied, chances = np.bincount(site, y) * (sizes == 1), chance * (sizes == 1)
        else:  # A Dirichlet process at each site, around the model's probabilities.
            same = sites_of(np.column_stack([self.x, self.y]))
            counts = np.zeros((len(keys), self.classes))
            np.add.at(
                counts, (site, y.astype(int)), np.bincount(same)[same[self.places]]
            )
            sizes = counts.sum(1)
            copied, chances = counts / sizes[:, None], sizes / (sizes + 1 / chance - 1)
        found = {"keys": keys, "copied": copied, "chance": chances}
        return dataclasses.replace(self._plain, **found)

    def has_holes(self, x: NDArray) -> NDArray:
        """Whether each of the rows x lacks a number."""
        x = seasons.extended(x, self.seasons)
        return np.isnan(x[:, list(self._plain.numbers)]).any(1)

    def _ways(self, x: NDArray) -> NDArray:
        """The tokens of x in each way of filling its cells, [n, ways, 3, columns]."""
        with np.errstate(over="ignore"):
            z = self._plain.standard(x)
        require(
            not np.any(abs(z) > _FAR),
            f"a query lies over {_FAR:g} sd from the rows; correct it, or leave it out",
        )
        values = [own for own, _ in self._plain.knots]
        ways = self._filler.completed(z, values) if np.isnan(z).any() else z[None]
        return np.stack([self._plain.views(x, way) for way in ways], 1)

    def queries(self, x: NDArray) -> Queries:
        """The tokens of features [q, d], in which cells may be missing."""
        return self.features.queries(self._ways(x))

    @functools.cached_property
    def rows(self) -> Rows:
        """The tokens of the table's own rows, less any copies."""
        (x, y, _), own = self._distinct, self._plain
        views, doubts = [], []
        for batch in np.split(x, range(_BATCH, len(x), _BATCH)):
            ways = self._ways(batch)
            moves = ways - ways[:, :1]  # Exactly 0 on a cell that is there.
            views.append(ways[:, 0] + moves.mean(1))
            doubts.append(moves[:, :, VALUES].var(1))
        ends = np.cumsum([len(own.numbers), len(own.categories), len(own.marked)])
        places = np.arange(own.width)
        is_read = places < ends[2]
        flags = is_read & (places >= ends[0]), is_read, is_read & (places >= ends[1])
        is_date = padded(np.isin(own.numbers, self.dates), own.width)
        return Rows(np.vstack(views), np.vstack(doubts), *flags, is_date, *labels.of(y))
