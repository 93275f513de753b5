"""What a missing cell may hold, given the other numbers in its row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

# A row with missing cells is completed in this many ways.
WAYS = 16

# EM takes this many steps, on at most this many rows.
_STEPS, _ROWS = 20, 4096


def _conditionals(
    x: NDArray, precision: NDArray
) -> Iterator[tuple[NDArray, NDArray, NDArray, NDArray]]:
    """Centred rows with k holes each: their places, the holes', and those's moments."""
    is_missing = np.isnan(x)
    counts = is_missing.sum(1)
    for k in np.unique(counts[counts > 0]):
        places = np.flatnonzero(counts == k)
        for rows in np.array_split(places, 1 + len(places) * k**2 // 2**22):
            holes = np.nonzero(is_missing[rows])[1].reshape(len(rows), k)
            covariance = np.linalg.inv(precision[holes[:, :, None], holes[:, None]])
            pull = np.take_along_axis(np.nan_to_num(x[rows]) @ precision, holes, 1)
            yield rows[:, None], holes, -np.matvec(covariance, pull), covariance


class Filler(NamedTuple):
    """A joint normal distribution of standardised features.

    Attributes:
      draws: standard normals, [ways, d]. All rows share them, so that no answer depends
        on what else was asked.
    """

    mean: NDArray
    covariance: NDArray
    draws: NDArray

    @classmethod
    def of(cls, x: NDArray, rng: np.random.Generator) -> "Filler":
        """By EM, with one row's worth of belief that the features are independent."""
        x, d = x[rng.permutation(len(x))[:_ROWS]], x.shape[1]
        mean, covariance = np.zeros(d), np.eye(d)
        for _ in range(_STEPS if np.isnan(x).any() else 1):
            filled, scatter = x - mean, np.eye(d)
            for rows, holes, *found in _conditionals(
                x - mean, np.linalg.inv(covariance)
            ):
                filled[rows, holes] = found[0]
                np.add.at(scatter, (holes[:, :, None], holes[:, None]), found[1])
            mean, filled = mean + filled.mean(0), filled - filled.mean(0)
            covariance = (scatter + filled.T @ filled) / (len(x) + 1)
        even = special.ndtri((np.arange(WAYS) + 0.5) / WAYS)
        draws = rng.permuted(np.tile(even[:, None] / even.std(), d), axis=0)
        return cls(mean, covariance, draws)

    def completed(self, x: NDArray, values: list[NDArray]) -> NDArray:
        """[ways, n, d]. A cell takes the nearest of its feature's sorted `values`."""
        ways = np.repeat(x[None], len(self.draws), 0)
        precision = np.linalg.inv(self.covariance)
        for rows, holes, mean, covariance in _conditionals(x - self.mean, precision):
            moves = np.matvec(np.linalg.cholesky(covariance), self.draws[:, holes])
            ways[:, rows, holes] = self.mean[holes] + mean + moves
        for c, (own, holes) in enumerate(zip(values, np.isnan(x).T, strict=True)):
            places = np.searchsorted((own[1:] + own[:-1]) / 2, ways[:, holes, c])
            ways[:, holes, c] = own[places]
        return ways
