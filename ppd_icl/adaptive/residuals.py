"""Attention to a member's leave-one-out residuals, for its local spread and its tails.

Row i was missed by r_i of the member's sd. Each token has the features u = (x, the
member's mean, the log of its sd). One normalised head with a sink, the paper's own
layer, says how large the residuals are nearby:

    c(u) = (λ m + Σ_i w_i |r_i|) / (0.8 (λ + Σ_i w_i))

w_i = κ(u, u_i), and m is the size of residuals everywhere. It is 0.8 for a normal.
Far from all rows the sink λ takes the attention, and the member's own sd decides.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.adaptive import kinds
from ppd_icl.adaptive.kinds import Columns
from ppd_icl.adaptive.search import FEW_ROWS
from ppd_icl.adaptive.stacked import Part
from ppd_icl.distributions import Normal
from ppd_icl.fit import maximize
from ppd_icl.fit.objectives import At, Local, Objective, Shrunk
from ppd_icl.fit.space import Range, Space, space_of
from ppd_icl.kernels import matmul
from ppd_icl.kernels.formula import Formula
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import condition
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat

# E|r| of a standard normal, and how many rows' worth of belief that size has.
_USUAL, _BELIEF = (2 / np.pi) ** 0.5, 10

# The most rows that the head is fitted to predict. They attend to all.
_TERMS = 2048

# The head's values besides its kernel's: their bounds, and the mean and the sd of their
# log, or of a shift itself. `Residuals.part` says what each does.
_VALUES = {
    "sink": ((1e-2, 1e4), (2.0, 1.0)),
    "tail": ((0.02, 1.2), (-0.8, 0.5)),
    "factor": ((0.05, 20.0), (0.0, 0.15)),
    "power": ((0.1, 3.0), (0.0, 0.3)),
    "shift": ((-1.0, 1.0), (0.0, 0.05)),
}


@struct.dataclass
class Residuals:
    """A member's rows, each as the others predict it.

    Attributes:
      rows: x holds the numbers and the codes, and y the transformed labels. `extra`
        has the `low` and the `high` end of each label's cell.
    """

    rows: Context
    left_out: Normal

    @property
    def r(self) -> Array:
        return (self.rows.y - self.left_out.mean) / self.left_out.sd

    def _log_sd(self, found: Normal) -> tuple[Array, Array]:
        """From the rows' usual one; and the same, held within the rows' range."""
        own = jnp.log(self.left_out.sd)
        usual = self.rows.masked(own).sum() / self.rows.count
        own, log_sd = self.rows.masked(own - usual), jnp.log(found.sd) - usual
        return log_sd, log_sd.clip(own.min(), own.max())

    def features(self, x: Array, found: Normal) -> Array:
        return jnp.column_stack([found.mean, 2 * self._log_sd(found)[0], x])

    def size(self, kernel: Formula, u: Array, keys: Array) -> Array:
        """c at each u, by the forward pass. `keys` is 1 on the rows attended to."""
        sink, misses = (kernel.values or {})["sink"][0], self.rows.masked(abs(self.r))
        usual = (_BELIEF * _USUAL + misses.sum()) / (_BELIEF + self.rows.count)
        head = Head(
            value={"size": {"label": 1}},
            skip={"size": {"one": sink * usual}},
            sink={"one": sink},
            mass={"key": 1},
        )
        weights = Transformer(
            blocks=(repeat([Layer((head,))], on="query"),),
            readout={"size": {"size": 1 / _USUAL}},
            scales=jnp.ones(1),
            kernel=kernel,
            channels=("one", "label", "key", "size"),
        )
        own = self.features(self.rows.x, self.left_out)
        context = Context(own, keys * misses, self.rows.mask, {"key": keys})
        return condition(weights, context).output(u).readout["size"]

    def part(self, kernel: Formula, x: Array, found: Normal, keys: Any = None) -> Part:
        """The member's distribution at queries where it has found these moments."""
        keys = jnp.ones_like(self.rows.y) if keys is None else keys
        value = {name: each[0] for name, each in (kernel.values or {}).items()}
        scale = found.sd * self.size(kernel, self.features(x, found), keys)
        # A power of the sd, but not beyond the rows', where the member knows best.
        scale *= jnp.exp((value["power"] - 1) * self._log_sd(found)[1])
        centre, tail = found.mean + value["shift"] * scale, value["tail"]
        # The last factor keeps E|r| about the same at any tail.
        scale *= value["factor"] * jnp.exp(-(tail**2) / 3)
        return Part(centre, scale, tail + 0 * scale)

    def own(self, kernel: Formula, i: Array) -> tuple[Part, Array]:
        """Of row i, which does not attend to itself; and its cell's log probability."""
        x, found = jax.tree.map(lambda a: a[i][None], (self.rows.x, self.left_out))
        keys = (jnp.arange(len(self.rows.y)) != i).astype(x.dtype)
        part = jax.tree.map(lambda a: a[0], self.part(kernel, x, found, keys))
        return part, part.log_mass(*(self.rows.extra[k][i] for k in ("low", "high")))

    def each_own(self, kernel: Formula) -> tuple[Part, Array]:
        places = jnp.arange(len(self.rows.y))
        return _in_blocks(lambda i: self.own(kernel, i), places)


def _in_blocks(function: Callable[[Array], Any], places: Array) -> Any:
    """Those of a size class are one block, or whole blocks of 64."""
    count = len(places)
    return jax.lax.map(function, places, batch_size=count if count <= 128 else 64)


@struct.dataclass(eq=False)
class _LogScore(Objective):
    """Of the first rows. Its curvature sums their gradients' outer products."""

    residuals: Residuals

    def __call__(self, at: At, theta: Array, memory: None) -> tuple[Local, None]:
        rows = self.residuals.rows

        def term(i: Array) -> tuple[Array, Array]:
            def score(theta: Array) -> Array:
                kernel: Any = at(theta)[0].kernel
                return -self.residuals.own(kernel, i)[1]

            found = jax.value_and_grad(score)(theta)
            return jax.tree.map(lambda a: jnp.where(rows.mask[i], a, 0), found)

        value, slopes = _in_blocks(term, jnp.arange(min(len(rows.y), _TERMS)))
        return Local(value.sum(), slopes.sum(0), matmul(slopes.T, slopes)), None


def space_for(columns: Columns, rows: int = 0) -> Space:
    terms, ranges = kinds.terms_on(kernels.rbf, columns.width + 2, columns.categories)
    ranges = {factor.scale: ranges[factor.scale] for factor in terms[0][1:]}
    # Among few rows the sd all but names a row, and a query's differs from that row's.
    least = np.full(columns.width + 2, 1e-3)
    least[1] = 0.25 if rows < FEW_ROWS else least[1]
    ranges["lengthscale"] = Range(np.ones(len(least)), (least, 1e3))
    ranges |= {name: Range(np.ones(1), each[0]) for name, each in _VALUES.items()}
    return space_of(terms[:1], ranges, {"amplitude": np.ones(1), "noise": np.ones(1)})


def fit(
    residuals: Residuals, columns: Columns, start: maximize.Starter
) -> dict[str, NDArray]:
    """The head's values by name, for the best leave-one-out log score under a prior."""
    space = space_for(columns, int(np.sum(residuals.rows.mask)))
    root = np.log(max(columns.numbers, 1)) / 2
    by_name: dict[str, Any] = {name: each[1] for name, each in _VALUES.items()}
    by_name |= {
        "lengthscale": (root + 0.3, 0.7, 0.7),
        "correlation": (1.0, 0.7),
    }
    centre, covariance = kinds.normal_prior(space, by_name)
    first = space.names.index(("lengthscale", 0))
    # The mean and the sd each count for as much as a lone feature would.
    centre[first : first + 2] = 0
    objective = Shrunk(_LogScore(residuals), centre, np.linalg.inv(covariance))
    found = start(space).race(jax.device_put(objective), [centre], 0.1)[0]
    return space.values(found.theta)
