"""What is asked of the plain model, and which of those things do not go together."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.errors import require
from ppd_icl.kernels import formula
from ppd_icl.likelihoods import survey
from ppd_icl.predictor.model import Spec
from ppd_icl.predictor.plain.methods import Method
from ppd_icl.support import limits
from ppd_icl.tables.table import Table


class MixtureGrid(NamedTuple):
    """A mixture's settings in the table's units.

    If an axis is None, three values around the fitted one are used.
    """

    lengthscales: NDArray | None
    noises: NDArray | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Given:
    """What the user said of the GP, in the table's units. What is None is fitted.

    Attributes:
      terms: the kernel, as it was parsed.
      has_categories: the table has some, which the kernel gets terms for.
      estimates_mean: the mean has a flat prior, as in ordinary kriging.
      grid: the settings of a mixture, or None for one GP.
      max_fit_rows: the most rows whose joint likelihood the fit works out.
    """

    terms: formula.Terms
    anisotropy: str
    lonlat: bool
    has_categories: bool
    lengthscale: NDArray | None
    period: NDArray | None
    amplitude: float | None
    noise: float | None
    prior_mean: float | None
    estimates_mean: bool
    grid: MixtureGrid | None
    max_fit_rows: int

    def __post_init__(self) -> None:
        count = sum(bool(factor.period) for factor in itertools.chain(*self.terms))
        require(
            self.period is None or len(self.period) == count,
            f"the kernel has {count} periodic parts; give a period for each, as with "
            "kernel=periodic*rbf, or leave period out",
        )
        require(
            self.amplitude is None or len(self.terms) == 1,
            "each term of a sum has its own amplitude, which is fitted; leave it out",
        )
        require(
            not (self.lonlat and self.anisotropy == "rotated"),
            "anisotropy=rotated does not work with lonlat; use projected coordinates",
        )

    @property
    def formula(self) -> str | None:
        """What the kernel has besides lengthscales, in words; or None if nothing."""
        parts = {
            "this kernel": not formula.is_plain(self.terms),
            "a category": self.has_categories,
            "anisotropy=rotated": self.anisotropy == "rotated",
            "prior_mean=estimated": self.estimates_mean,
        }
        return _first(parts)


def _first(conditions: Mapping[str, object]) -> str | None:
    """The name of the first condition that holds, if one does."""
    return next((name for name, holds in conditions.items() if holds), None)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PlainSpec(Spec):
    """What is asked of one GP, or of a mixture of them.

    Attributes:
      given: what the fit is told.
      methods: the ways to solve it, in the order to try them. All have the same
        abilities, so only the first is checked.
      dtype: the precision that was asked for, or None for float32 where it is safe.
    """

    given: Given
    methods: tuple[Method, ...]
    dtype: np.dtype | None

    def __post_init__(self) -> None:
        given, target, method = self.given, self.target, self.method
        if method.fits:
            self._check_in_context()
        require(
            not (self.neighbors and given.grid),
            "the mixture does not work with neighbors, which over "
            f"{limits.DENSE_ROWS:,} rows need; leave one out, or use fewer rows",
        )
        require(
            target.has_closed_form or method.approximates,
            f"{method.words} needs normal noise and no censored label; leave it out, "
            "and expectation_propagation is used",
        )
        require(
            given.noise is None or target.likelihood.has_noise,
            "this likelihood has no noise to give; leave noise out",
        )
        other = _first(
            {"the mixture": given.grid, method.words: not method.takes_formula}
        )
        require(
            not (given.formula and other),
            f"{given.formula} does not work with {other}; leave one of them out",
        )
        require(
            not (given.estimates_mean and method.approximates),
            "prior_mean=estimated needs normal noise, no censored label, and not "
            "expectation_propagation; leave it out, and the mean is fitted",
        )

    def _check_in_context(self) -> None:
        """Refuses what layers that find the hyperparameters cannot honour."""
        given, words = self.given, self.method.words
        lacking = {
            f"a given {name}": getattr(given, name) is not None
            for name in ("lengthscale", "amplitude", "noise")
        }
        lacking |= {
            "neighbors": bool(self.neighbors),
            "lonlat": given.lonlat,
            "anisotropy=none": given.anisotropy == "none",
            "this kernel": not kernels.traits(given.terms[0][0].kernel).slope,
        }
        require(
            not (other := _first(lacking)),
            f"{other} does not work with {words}, whose layers find the amplitude, the "
            "noise and each feature's lengthscale for rbf, matern32 or matern52; leave "
            "one of them out",
        )

    @property
    def method(self) -> Method:
        """The method to try first."""
        return self.methods[0]

    @property
    def certifies(self) -> bool:
        """Whether answers can be bounded against the exact GP on all the rows."""
        return not (self.method.approximates or self.method.fits or self.neighbors)

    def check_columns(self, columns: dict[str, NDArray]) -> None:
        require(
            self.method.takes_bars or "noise_sd" not in columns,
            f"{self.method.words} reads no error bars; leave one of them out",
        )
        super().check_columns(columns)

    def check_joint(self) -> None:
        lacking = {
            "bins": self.target.bins,
            "the mixture": self.given.grid,
            "neighbors": self.neighbors,
            self.method.words: not self.method.has_joint,
        }
        require(
            not (other := _first(lacking)),
            f"covariances and joint draws do not work with {other}; leave that out",
        )
        require(
            self.target.is_normal,
            "under this likelihood, covariances and joint draws are of f; use latent",
        )

    def check_table(self, table: Table) -> None:
        """Refuses labels, and columns beside them, that this model cannot take."""
        target, y = self.target, table.y
        self.check_columns(table.columns)
        require(
            not self.method.fits or len(y) <= limits.MAX_IN_CONTEXT_ROWS,
            f"{self.method.words} takes at most {limits.MAX_IN_CONTEXT_ROWS:,} rows, "
            f"and the data have {len(y):,}; take a random sample, or leave it out",
        )
        lacking = {
            "this likelihood, or censored labels": not target.has_closed_form,
            "expectation_propagation": self.method.approximates,
            "the mixture": self.given.grid,
            "bins": target.bins,
            self.method.words: not self.method.takes_several,
            "error bars under the log transform": "noise_sd" in table.columns
            and target.log,
        }
        require(
            not (other := _first(lacking)) or y.ndim == 1,
            f"several targets do not work with {other}; fit one target at a time",
        )
        if not target.has_closed_form:
            survey.check_labels(target.likelihood, y, table.rows)
        require(
            not target.log or (y > 0).all(),
            f"the log transform needs a positive target, and {np.sum(y <= 0)} values "
            "are not; remove them, or leave the transform out",
        )
