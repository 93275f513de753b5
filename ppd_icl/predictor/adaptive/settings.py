"""What sets one member apart: its kind, its hyperparameters, and its columns."""

from typing import NamedTuple

import jax
import numpy as np
from flax import struct

from ppd_icl.kernels import GP
from ppd_icl.predictor.adaptive.blocks import Blocks
from ppd_icl.predictor.adaptive.covariance import GROUP, Column, Covariance, Form
from ppd_icl.predictor.adaptive.encoder import RANKS, TAMED, VALUES
from ppd_icl.support.arrays import Array, namespace

# A member reads this many columns of its own, before the table's.
EXTRA = GROUP
_NO_EXTRA = np.zeros((1, EXTRA), np.float32)

# The noise's sd is at least this share of the amplitude.
FLOOR = 3e-5


class Kind(NamedTuple):
    """What sets a member apart: its view of the numbers, and its kernel's form."""

    view: Array
    form: Form


# The order matters. The first member fits the labels' transform, and one that follows a
# Matérn also reads the directions along which that one's mean changes most.
KINDS = {
    "product": Kind(TAMED, Form(is_product=1.0)),
    "stepped": Kind(RANKS, Form()),
    "round": Kind(TAMED, Form(is_squared=1.0, is_matern=1.0)),
    "turned": Kind(VALUES, Form(is_squared=1.0)),
}

# The names of the members that only some tables get. The first reads no category of
# many levels, and so suits a new level. The others model the log odds of classes.
UNGROUPED = "ungrouped"
LOGISTIC = {f"{name} logistic": name for name in ("product", "round", "stepped")}

NAMES = (*KINDS, UNGROUPED, *LOGISTIC)


class Values(NamedTuple):
    """A member's hyperparameters, in standard units. The last three are [columns].

    Attributes:
      bend: of the labels' transform.
      amplitude, noise, line: α, σ and λ.
      lengthscale, share: ℓ, which is infinite on a column that is not read, and w.
      bar: how much error in the label a unit of error in a filled cell brings.
    """

    bend: Array
    amplitude: Array
    noise: Array
    line: Array
    lengthscale: Array
    share: Array
    bar: Array


def gp_of(form: Form, values: Values, is_code: Array) -> GP:
    """The Gaussian process with these hyperparameters. Its kernel holds nearly all."""
    xp, scale = namespace(values), 1 / values.lengthscale
    is_number = (scale > 0) * (1 - is_code) * (xp.arange(len(scale)) >= EXTRA)
    columns = Column(scale, values.share, is_code, values.line * is_number)
    kernel = Covariance(
        {"form": form, "columns": columns, "signal": values.amplitude**2}
    )
    return GP(1.0, 1.0, xp.hypot(values.noise, FLOOR * values.amplitude), kernel)


@struct.dataclass(eq=False)
class Setting:
    """All that the fit settles for one member.

    Attributes:
      values: `Values` with a first axis over their draws. The mode is one draw.
      directions: its extra columns are the table's times these, [columns, `EXTRA`].
      is_code: 1 on each column that is a code, extra ones included.
      blocks: of a large table's rows, or None if it reads them all together.
    """

    kind: Kind
    values: Values
    directions: Array
    is_code: Array
    blocks: Blocks | None = None

    def columns(self, views: Array, extra: Array = _NO_EXTRA) -> Array:
        """What the member reads of tokens [n, views, columns], with `extra` added."""
        xp = namespace(self, views)
        own = xp.take(views, self.kind.view, 1)
        return xp.hstack([extra + xp.matmul(own, self.directions), own])

    def tokens(self, views: Array, extra: Array = _NO_EXTRA) -> Array:
        """Queries as the kernel takes them. They have no tag and no error bar."""
        columns = self.columns(views, extra)
        return namespace(columns).pad(columns, ((0, 0), (0, 2)))

    def gp(self, draw: int = 0) -> GP:
        """The Gaussian process of one draw."""
        own = jax.tree.map(lambda a: a[draw], self.values)
        return gp_of(self.kind.form, own, self.is_code)

    def places(self, tokens: Array) -> Array:
        """Coordinates in which tokens that say most of each other are the nearest."""
        return self.gp().kernel.coordinates(tokens)  # type: ignore[attr-defined]
