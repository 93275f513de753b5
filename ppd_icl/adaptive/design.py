"""From a table's features, missing cells included, to the columns that members read."""

import dataclasses
import functools
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ppd_icl.adaptive.kinds import Columns
from ppd_icl.errors import require
from ppd_icl.tables.missing import Filler
from ppd_icl.tables.units import is_constant

# Further from the rows than this many sd, a variance could overflow.
_FAR = 1e30

# Rows are completed this many at a time.
_BATCH = 4096


@dataclasses.dataclass(frozen=True)
class Design:
    """One table's features.

    Attributes:
      x: the rows', with NaN where one is missing.
      categories: the places of those that are codes.
    """

    x: NDArray
    categories: list[int]
    filler: Filler

    @classmethod
    def of(cls, x: NDArray, categories: list[int], rng: np.random.Generator) -> Self:
        found = cls(x, categories, Filler(*np.zeros((3, 0))))
        return dataclasses.replace(found, filler=Filler.of(found._standard(x), rng))

    @functools.cached_property
    def numbers(self) -> list[int]:
        """The places of the numbers that vary."""
        seen = (column[~np.isnan(column)] for column in self.x.T)
        varying = (i for i, own in enumerate(seen) if len(own) and not is_constant(own))
        return [i for i in varying if i not in self.categories]

    @functools.cached_property
    def _ticks(self) -> list[int]:
        """Of those that have one value or none, as a box that is ticked or not."""
        mixed = np.flatnonzero(np.isnan(self.x).any(0) & ~np.isnan(self.x).all(0))
        return [i for i in mixed.tolist() if i not in (*self.numbers, *self.categories)]

    @functools.cached_property
    def columns(self) -> Columns:
        has_holes = bool(np.isnan(self.x[:, self.numbers]).any())
        return Columns(len(self.numbers), len(self.categories + self._ticks), has_holes)

    @functools.cached_property
    def _units(self) -> tuple[NDArray, NDArray]:
        with np.errstate(over="ignore", invalid="ignore"):
            numbers = self.x[:, self.numbers]
            centre, scale = np.nanmean(numbers, 0), np.nanstd(numbers, 0)
        require(
            np.all((scale > 0) & (scale < np.inf)),
            "the values are too large or too small to square; rescale the columns",
        )
        return centre, scale

    def _standard(self, x: NDArray) -> NDArray:
        with np.errstate(over="ignore"):
            z = (x[:, self.numbers] - self._units[0]) / self._units[1]
        require(
            not np.any(abs(z) > _FAR),
            f"a query lies over {_FAR:g} sd from the rows; correct it, or leave it out",
        )
        return z

    @functools.cached_property
    def _knots(self) -> list[tuple[NDArray, NDArray]]:
        """Each number's distinct values, and their ranks with an sd of about 1."""
        found = []
        for column in self._standard(self.x).T:
            values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            share = (counts.cumsum() - counts / 2) / counts.sum()
            found.append((values, 12**0.5 * (share - 0.5)))
        return found

    def _ranked(self, x: NDArray) -> NDArray:
        """Beyond the rows a rank goes on as the value does, so that answers widen."""
        ranks = np.empty_like(x)
        for c, (values, own) in enumerate(self._knots):
            beyond = x[..., c] - x[..., c].clip(values[0], values[-1])
            ranks[..., c] = np.interp(x[..., c], values, own) + beyond
        return ranks

    def has_holes(self, x: NDArray) -> NDArray:
        return np.isnan(x[:, self.numbers]).any(1)

    def _ways(self, x: NDArray, ranks: bool) -> NDArray:
        z = self._standard(x)
        values = [own for own, _ in self._knots]
        ways = self.filler.completed(z, values) if np.isnan(z).any() else z[None]
        return self._ranked(ways) if ranks else ways

    def _joined(
        self, x: NDArray, numbers: NDArray, sds: NDArray, tags: NDArray
    ) -> NDArray:
        """A missing category is a level of its own."""
        more = (0, 0), (0, self.columns.width - len(self.numbers))
        parts = [np.pad(numbers, more), np.nan_to_num(x[:, self.categories], nan=-1)]
        parts.append(1.0 * np.isnan(x[:, self._ticks]))
        if self.columns.has_holes:
            marks = 1.0 * np.isnan(x[:, self.numbers])
            parts += [np.pad(sds, more), np.pad(marks, more), tags[:, None]]
        return np.hstack(parts)

    def rows(self, ranks: bool) -> NDArray:
        """A missing cell has the mean of its ways, and their sd beside it."""
        found = []
        for x in np.split(self.x, range(_BATCH, len(self.x), _BATCH)):
            ways = self._ways(x, ranks)
            is_missing = np.isnan(x[:, self.numbers])
            found.append(
                (np.where(is_missing, ways.mean(0), ways[0]), is_missing * ways.std(0))
            )
        numbers, sds = map(np.vstack, zip(*found, strict=True))
        # The tags are too small to count in a distance.
        return self._joined(self.x, numbers, sds, 1e-12 * (1 + np.arange(len(self.x))))

    def queries(self, x: NDArray, ranks: bool) -> NDArray:
        """[ways, q, columns], with one way if no cell is missing."""
        zero = np.zeros((len(x), len(self.numbers)))
        each = (
            self._joined(x, way, zero, np.zeros(len(x))) for way in self._ways(x, ranks)
        )
        return np.stack(list(each))
