"""The prior on a member's hyperparameters, and the vector θ that the fit moves.

θ holds the bend itself, each share's logit, and the log of all else. Its prior is
normal. A vector's entries share a centre, so they stay together until rows part them.
"""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from numpy.typing import NDArray

from ppd_icl.kernels import GP
from ppd_icl.predictor.adaptive.covariance import Form
from ppd_icl.predictor.adaptive.encoder import Rows
from ppd_icl.predictor.adaptive.settings import EXTRA, Kind, Values, gp_of
from ppd_icl.support.arrays import Array, namespace

# The fields of `Values` that are one number, which come first.
_SCALARS = 4


def flat(values: Values) -> NDArray:
    """One entry for each of θ's, from one for each hyperparameter and column."""
    return np.hstack(list(values))


def unflat(theta: Array) -> Values:
    """θ's entries by name."""
    return Values(*theta[:_SCALARS], *theta[_SCALARS:].reshape(3, -1))


@struct.dataclass(eq=False)
class MemberSpace:
    """The values that θ may take, and the Gaussian process that each stands for.

    Attributes:
      low, high: θ's bounds. An entry for which they are equal is not fitted.
      is_code, is_read: of each column that the member may read, extra ones included.
    """

    form: Form
    low: Array
    high: Array
    is_code: Array
    is_read: Array

    @property
    def is_free(self) -> NDArray:
        """Whether each entry of θ is fitted."""
        return self.low < self.high

    def ends(self, xp: ModuleType = np) -> tuple[Array, Array]:
        """θ's lower and upper bounds."""
        return self.low, self.high

    def with_bend(self, bend: float) -> "MemberSpace":
        """The same space, with the labels' transform held."""
        low, high = (flat(unflat(end)._replace(bend=bend)) for end in self.ends())
        return dataclasses.replace(self, low=low, high=high)

    def values(self, theta: Array) -> Values:
        """The hyperparameters at θ."""
        xp, own = namespace(self, theta), unflat(theta)
        found = jax.tree.map(xp.exp, own)
        return found._replace(
            bend=own.bend,
            lengthscale=xp.where(self.is_read, found.lengthscale, xp.inf),
            share=self.is_read * found.share / (1 + found.share),
        )

    def at(self, theta: Array) -> tuple[GP, Values]:
        """The Gaussian process at θ, and its hyperparameters."""
        values = self.values(theta)
        return gp_of(self.form, values, self.is_code), values


class Prior(NamedTuple):
    """A normal distribution of θ.

    Attributes:
      centre: its mean.
      shared, own: for each entry, the sd of its vector's centre, and its own about it.
      parting: multiplies the lengthscales' own sd. The evidence picks it.
    """

    centre: NDArray
    shared: NDArray
    own: NDArray
    parting: float = 1.0

    def precision(self, among: Any = slice(None)) -> NDArray:
        """The inverse covariance, or its block for some entries."""
        names = np.repeat(Values._fields, list(map(np.size, unflat(self.centre))))[
            among
        ]
        own = self.own[among] * np.where(names == "lengthscale", self.parting, 1)
        pull, is_together = self.shared[among] / own**2, names[:, None] == names[None]
        total = 1 + is_together @ (self.shared[among] * pull)
        return np.diag(own**-2.0) - is_together * np.outer(pull / total, pull)


# The values that θ may take, and their prior.
Belief = tuple[MemberSpace, Prior]


class _Entry(NamedTuple):
    """One hyperparameter's part of a `Prior` and of its space. Fields broadcast."""

    centre: Array
    own: Array
    low: Array
    high: Array
    shared: Array = 0.0
    is_free: Array = True


def _entries(kind: Kind, rows: Rows, extra: int, bends: tuple[float, float]) -> Values:
    is_extra = np.arange(EXTRA + len(rows.is_read)) < extra
    is_code, is_mark, is_read, has_holes = (
        np.pad(a, (EXTRA, 0))
        for a in (rows.is_code, rows.is_mark, rows.is_read, rows.doubts.any(0))
    )
    is_read |= is_extra
    # Distances add up over the d columns, so each counts for less among many.
    log_d, is_product = np.log(max(rows.features, 1)), kind.form.is_product > 0
    if is_product:
        lengths = np.where(is_code, -0.5, 1.0)
    elif kind.form.is_squared:
        lengths = np.where(is_extra, 0.7, log_d / 2 + 0.3 + (extra > 0) + 1.5 * is_mark)
    else:
        lengths = log_d + 1 + 1.5 * is_mark
    is_bent = bends[0] < bends[1]
    return Values(
        bend=_Entry(0.0 if is_bent else bends[0], 2.5, *bends, is_free=is_bent),
        amplitude=_Entry(0.3, 1.0, -7, 7),
        noise=_Entry(-1.2, 1.5, -12, 2),
        line=_Entry(-log_d / 2 - 1.5, 1.5, -12, 4),
        lengthscale=_Entry(lengths, 0.8, -6, 9, 1.2, is_read),
        share=_Entry(1 - log_d - 1.5 * is_mark, 1.5, -12, 8, 1.5, is_read & is_product),
        bar=_Entry(-log_d / 2 - 0.5, 2.0, -12, 4, 1.0, has_holes),
    )


def _built(kind: Kind, rows: Rows, entries: Values) -> Belief:
    centre, own, low, high, shared, is_free = np.hstack(
        [np.array(np.broadcast_arrays(*each), float).reshape(6, -1) for each in entries]
    )
    low, high = (np.where(is_free, end, centre) for end in (low, high))
    is_code = np.pad(1.0 * rows.is_code, (EXTRA, 0))
    space = MemberSpace(kind.form, low, high, is_code, entries.lengthscale.is_free)
    return space, Prior(centre, shared * is_free, own)


def of_member(kind: Kind, rows: Rows, extra: int, bends: tuple[float, float]) -> Belief:
    """A member's space and prior on this table.

    Args:
      extra: how many columns of its own the member reads.
      bends: the bounds on its transform's bend.
    """
    return _built(kind, rows, _entries(kind, rows, extra, bends))


def of_one_hot(
    kind: Kind, rows: Rows, extra: int, bends: tuple[float, float]
) -> Belief:
    """`of_member` for classes. Tied labels would gain without limit from less noise."""
    own = _entries(kind, rows, extra, bends)
    return _built(kind, rows, own._replace(noise=own.noise._replace(low=-1.8)))


def of_logistic(kind: Kind, rows: Rows, noise: float) -> Belief:
    """The space and prior of a member of the log odds, whose noise is known."""
    own = _entries(kind, rows, 0, (0.0, 0.0))
    own = own._replace(
        amplitude=own.amplitude._replace(centre=-0.5),
        line=own.line._replace(centre=own.line.centre + 1),
        noise=own.noise._replace(centre=np.log(noise), is_free=False),
    )
    return _built(kind, rows, own)


def of_spread(kind: Kind, rows: Rows, has_draws: bool) -> Belief:
    """The spread's space, and a prior that expects little but a normal's scatter."""
    own = _entries(kind, rows, 2, (0.0, 0.0))
    # A row's own label moves its leave-one-out mean. With draws it also weighs those,
    # and so moves its variance. At a fine scale, the spread would read it off either.
    least = np.full(EXTRA + len(rows.is_read), float(own.lengthscale.low))
    least[:2] = -1, 0.7 if has_draws else -1
    own = own._replace(
        amplitude=own.amplitude._replace(centre=-1.5, own=0.8),
        noise=own.noise._replace(centre=-0.85, own=0.3),
        # With no line, the spread leaves the members' sd as it is far from all rows.
        line=own.line._replace(centre=-300.0, is_free=False),
        lengthscale=own.lengthscale._replace(low=least),
        bar=own.bar._replace(is_free=0 * own.bar.is_free),
    )
    return _built(kind, rows, own)
