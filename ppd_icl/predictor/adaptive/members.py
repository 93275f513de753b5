"""The members: Gaussian processes on one view of the columns, solved by attention.

A member's moments come from the weights of `newton_schulz`, through `condition`. Each
row's leave-one-out moments are a formula in the same cache.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial

from ppd_icl.constructions.newton_schulz import newton_schulz
from ppd_icl.distributions import Normal
from ppd_icl.kernels import GP
from ppd_icl.predictor.adaptive.covariance import GROUP, Column, Covariance, Form
from ppd_icl.predictor.adaptive.encoder import RANKS, TAMED, VALUES
from ppd_icl.solvers import neighbors
from ppd_icl.support import sharding
from ppd_icl.support.arrays import Array, namespace
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import Posterior, condition
from ppd_icl.transformer.weights import static

# A member reads this many columns of its own, before the table's.
EXTRA = GROUP

# The noise's sd is at least this share of the amplitude.
FLOOR = 3e-5

# Kernel-attention layers that reach any noise above `_least_noise`. The gains, which
# are weights, suit them to the noise at hand, so that all members share a program.
DEPTH = 21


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
    """

    kind: Kind
    values: Any
    directions: Array
    is_code: Array

    def columns(self, views: Array, extra: Array) -> Array:
        """What the member reads of tokens [n, views, columns], with `extra` added."""
        xp = namespace(self, views)
        own = xp.take(views, self.kind.view, 1)
        return xp.hstack([extra + xp.matmul(own, self.directions), own])

    def tokens(self, views: Array, extra: Array) -> Array:
        """Queries as the kernel takes them. They have no tag and no error bar."""
        columns = self.columns(views, extra)
        return namespace(columns).pad(columns, ((0, 0), (0, 2)))

    def gp(self, draw: int = 0) -> GP:
        """The Gaussian process of one draw."""
        own = jax.tree.map(lambda a: a[draw], self.values)
        return gp_of(self.kind.form, own, self.is_code)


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


@struct.dataclass(eq=False)
class Member:
    """A member that has read its rows.

    Attributes:
      posteriors: a `condition` for each draw of the hyperparameters, on a first axis.
      noises: each draw's noise variance.
      neighbors: how many nearest rows a query attends to, or None for all.
    """

    setting: Setting
    posteriors: Any
    noises: Array
    neighbors: int | None = static()

    @sharding.quickly_compiled
    def __call__(
        self, views: Array, extra: Array, near: Array | None = None
    ) -> Moments:
        """The moments at queries. `near` has each one's rows, if a tree found them."""
        queries = self.setting.tokens(views, extra)

        def one(draw: tuple[Any, Array]) -> Moments:
            if self.neighbors:
                mean, variance = draw[0].solve(queries, near=near)[:2]
            else:
                normal = draw[0](queries)
                mean, variance = normal.mean, normal.variance
            return Moments(mean, variance[:, 0], draw[1] + 0 * variance[:, 0])

        parts = jax.lax.map(one, (self.posteriors, self.noises))
        return mixed(jnp.full_like(parts.variance, 1 / len(self.noises)), parts)

    def counts(self) -> tuple[int, int]:
        """A query's kernel-attention layers, and all its layers."""
        if self.neighbors:
            return self.posteriors.inner.args[0].counts_after()
        weights, rows = self.posteriors.weights, self.posteriors.context.y.shape[1]
        return weights.counts_after(None, -(-rows // weights.span))


def _least_noise(rows: int) -> float:
    """σ/s, where s is the largest prior sd of a row, and a query reads so many rows.

    `FLOOR` is a share of the amplitude, and a steep trend lifts s far above it.
    Rounding moves a variance by about ε√κ s², with κ = rows s²/σ². Here that is σ²/4.
    """
    return float(4 * np.finfo(np.float64).eps * rows**0.5) ** (1 / 3)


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
    def one(values: Values) -> tuple[Any, Array, Moments | None]:
        gp = gp_of(setting.kind.form, values, setting.is_code)
        excess = rows.extra["excess"] * gp.noise**2
        bar = jnp.sqrt(jnp.sum(doubts * values.bar[None] ** 2, 1) + excess)
        x = jnp.column_stack([rows.x, 1 + jnp.arange(len(bar)), bar])
        line = jnp.sum((rows.x * gp.kernel.values["columns"].line[None]) ** 2, 1)  # type: ignore[attr-defined]
        top = jnp.max(values.amplitude**2 + line + 1 + bar**2)
        noise = jnp.maximum(gp.noise, _least_noise(count or len(x)) * top**0.5)
        gp, own = dataclasses.replace(gp, noise=noise), Context(x, rows.y, rows.mask)
        if count:
            weights = newton_schulz(gp, DEPTH, rows=count * top)
            # All draws attend to the rows that are nearest under the first.
            reader = Partial(condition, weights)
            local = neighbors.condition(reader, setting.gp(), count, own)
            return local, noise**2, None
        posterior = condition(newton_schulz(gp, DEPTH, rows=span * top, span=span), own)
        found = _left_out(posterior, noise**2)
        # A new label at the row's place would have no excess.
        variance = jnp.maximum(found.variance - excess, noise**2)
        return posterior, noise**2, found._replace(variance=variance)

    posteriors, noises, parts = jax.lax.map(one, setting.values)
    member = Member(setting, posteriors, noises, count)
    if parts is None:
        return member, None
    # Each draw has seen the row that is left out, which its importance weight undoes.
    log_p = Normal(parts.means[..., 0], parts.variance).log_density(rows.y[None, :, 0])
    return member, mixed(jax.nn.softmax(-log_p, 0), parts)


def read(
    setting: Setting, rows: Context, doubts: Array, count: int | None
) -> tuple[Member, Moments | None]:
    """A member that has read the rows, and each row's moments given the others.

    Args:
      rows: x has the member's columns, y its targets, and the mask marks padding.
        Its extra `excess` adds to each row's noise variance, as a multiple of σ².
      doubts: the variance of each cell that was filled in, with the shape of x.
      count: each query attends to this many nearest rows. No row is then left out.
    """
    span = min(sharding.span(sharding.local(np.float64)), len(rows.y))
    program = sharding.quickly_compiled(_read, "span", "count")
    return program(setting, rows, doubts, span, count)
