"""Heads whose values are bins: from a query's moments to the shape of its distribution.

Each head is the paper's normalised attention with a sink, run by `condition`. A query
attends to the rows whose leave-one-out predictions look like its own, and gets the mean
of their values. A *residual* head's values are each row's standardised residual, in
bins that move with the query's mean and sd. A *label* head's values are the labels
themselves, in bins that stay where they are, so it finds ties, limits and peaks.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy import special

from ppd_icl import kernels
from ppd_icl.predictor.adaptive.labels import BINS, COARSE_BINS, Labels
from ppd_icl.support import sharding
from ppd_icl.support.arrays import Array, namespace, padded
from ppd_icl.tasks import Context
from ppd_icl.transformer.posterior import condition
from ppd_icl.transformer.weights import Head, Layer, Transformer, repeat

# A residual r lies in the bin of asinh(asinh r), which runs from −_REACH to _REACH. So
# the middle bins are an eighteenth of an sd wide, and the last end millions of sd out.
_REACH = 3.5
RESIDUAL_EDGES = np.sinh(np.sinh(np.linspace(-_REACH, _REACH, BINS + 1)))


def _student(df: float) -> np.ndarray:
    """The residual bins' masses under Student's t, scaled to a normal's E|r|."""
    size = df**0.5 * special.gamma((df - 1) / 2) / special.gamma(df / 2) / 2**0.5
    lower = np.diff(special.stdtr(df, size * RESIDUAL_EDGES[: BINS // 2 + 1]))
    return np.append(lower, lower[::-1])


# Heavy tails and nearly normal ones, which need no attention, [2, BINS].
TAILS = np.stack([_student(3), _student(30)])


class Summary(NamedTuple):
    """What the members say of each token, on the transformed labels' scale.

    Attributes:
      mean, sd: of its label, [n].
      bins: the probability of each coarse bin, [n, `COARSE_BINS`].
      leverage: the share of its variance that is not noise, [n].
    """

    mean: Array
    sd: Array
    bins: Array
    leverage: Array


class Score(NamedTuple):
    """How a head scores the rows: exp(−d²/h²), at the distance d in some features.

    Attributes:
      kind: its values and its features, as `_features` has them.
      reach, nearest: h is `reach` times the distance to the row that is `nearest`-th.
      has_labels: its values are the labels, and not the residuals.
    """

    kind: str
    reach: float
    nearest: int
    has_labels: bool


SCORES = (
    Score("residuals", 1, 1, False),
    Score("residuals by mean", 3, 40, False),
    *(Score("labels by bins", 1, count, True) for count in (2, 8, 40)),
    *(Score("labels by running sums", 1, count, True) for count in (8, 40)),
)
_NEAREST = max(score.nearest for score in SCORES)
_HAS_LABELS = np.array([score.has_labels for score in SCORES])

# One more head measures whether any row is like the query. This is its sink.
_UNLIKE = 0.3


def _features(summary: Summary) -> Array:
    """Each head's features of each token, and then its least width, [heads + 1, n, 14].

    A row's own label moves its leave-one-out mean away from its near rows', by about
    its leverage times its residual. A narrower head would read the label off that.
    """
    xp, (mean, sd, bins, leverage) = namespace(summary), summary
    leak = leverage * (1 - leverage) + 1e-6
    table = {
        "residuals": ([0 * mean], 1 + 0 * sd),
        "residuals by mean": ([mean], 2 * leak * sd),
        "labels by bins": ([bins], leak),
        "labels by running sums": ([bins.cumsum(1), mean], leak),
    }
    each = [*(table[score.kind] for score in SCORES), ([mean, 5 * sd], sd)]
    return xp.stack(
        [
            xp.column_stack([padded(xp.column_stack(own), COARSE_BINS + 1, 1), least])
            for own, least in each
        ]
    )


@struct.dataclass(eq=False)
class _Nearby:
    """A `Score` as a kernel. A token ends with its least width and its tag.

    A row with the tag 0 is padding, and no query attends to a row with its own tag.
    """

    values: dict[str, Any]

    def __call__(self, rows: Array, queries: Array) -> Array:
        squares = kernels.squared_distance(queries[:, :-2], rows[:, :-2]).clip(0)
        tags = rows[None, :, -1]
        is_key = (tags > 0) & (tags != queries[:, -1:])
        far = jnp.where(is_key, squares, 1e30).astype(jnp.float32)
        order = jax.lax.top_k(-far, _NEAREST)[1]
        rank = jnp.minimum(self.values["nearest"], is_key.sum(1, keepdims=True)) - 1
        index = jnp.take_along_axis(order, rank.astype(int), 1)
        width = self.values["reach"] ** 2 * jnp.take_along_axis(squares, index, 1)
        scores = kernels.exp(-squares / (width + queries[:, -2:-1] ** 2 + 1e-14))
        return jnp.where(is_key, scores, 0).T


def _smoothed(edges: Array, centres: Array, sds: Array) -> Array:
    """The bins' masses under a logistic distribution at each centre, [n, bins]."""
    xp = namespace(edges, centres, sds)
    masses = xp.diff(xp.tanh(0.9 * (edges[None] - centres[:, None]) / sds[:, None]))
    return masses / masses.sum(1, keepdims=True).clip(1e-300)


@struct.dataclass(eq=False)
class Heads:
    """The rows that the heads attend to. Call it on a `Summary` of the queries.

    Attributes:
      rows: the rows' leave-one-out summary.
      tags: each row's number from 1, or 0 on padding, [n].
      values: residuals and labels, each sharp and then smooth, [2, n, 2 × `BINS`].
    """

    rows: Summary
    tags: Array
    values: Array

    @classmethod
    def of(
        cls, rows: Summary, labels: Labels, t: Array, edges: Array, size: int
    ) -> "Heads":
        """Heads over rows with the transformed labels t, padded to `size`.

        Args:
          edges: of the labels' bins, transformed as t is.
        """
        xp, r = namespace(rows, t), (t - rows.mean) / rows.sd
        # The rule of thumb for a kernel density, shrunk so that it adds no variance.
        widths = [k * len(r) ** -0.2 for k in (0.3, 1.3)]
        residuals = [
            _smoothed(
                RESIDUAL_EDGES, r / (1 + h**2) ** 0.5, h / (1 + h**2) ** 0.5 + 0 * r
            )
            for h in widths
        ]
        exact = 1.0 * (labels.bin[:, None] == xp.arange(BINS)[None])
        smooth = _smoothed(edges, t, rows.sd / 4)
        smooth = xp.where(labels.is_atom[:, None], exact, smooth)
        values = xp.stack([xp.hstack(residuals), xp.hstack([exact, smooth])])
        rows = jax.tree.map(lambda a: padded(a, size, fill=1), rows)
        return cls(rows, padded(1.0 + xp.arange(len(r)), size), padded(values, size, 1))

    def own(self, n: int) -> tuple[Summary, Array]:
        """The n rows as queries: their summary, and their tags."""
        return jax.tree.map(lambda a: a[:n], (self.rows, self.tags))

    @sharding.quickly_compiled
    def __call__(self, queries: Summary, tags: Array) -> Array:
        """Each head's two sets of bin masses for each query, [q, heads, 2, `BINS`].

        A label head's masses sum to less than 1 where no row is like the query, as
        beyond the rows on a trend. `tags` names the row that a query skips, or is 0.
        """

        def attend(own: tuple[Array, ...]) -> Array:
            keys, asked, reach, nearest, has_labels, sink = own
            head = Head({"bins": {"label": 1}}, mass={"one": 1}, sink={"one": sink})
            weights = Transformer(
                blocks=(repeat([Layer((head,))], on="query"),),
                readout={"bins": {"bins": 1.0}},
                scales=jnp.ones(1),
                kernel=_Nearby({"reach": reach, "nearest": nearest}),
                channels=("one", "label", "bins"),
            )
            rows = Context(
                jnp.column_stack([keys, self.tags]),
                jnp.asarray(self.values)[has_labels],
            )
            output = condition(weights, rows).output(jnp.column_stack([asked, tags]))
            return output.readout["bins"].T

        table = [(*score[1:], 1e-30) for score in SCORES] + [(0, 1, 0, _UNLIKE)]
        reach, nearest, has_labels, sinks = np.array(table, float).T
        each = _features(self.rows), _features(queries), reach, nearest
        found = jax.lax.map(attend, (*each, has_labels.astype(int), sinks))
        likeness = found[-1].sum(1)[None] / 2
        found = found[:-1] * jnp.where(_HAS_LABELS[:, None], likeness, 1)[..., None]
        return found.reshape(len(SCORES), -1, 2, BINS).swapaxes(0, 1)


def mix(weights: Array, found: Array) -> tuple[Array, Array]:
    """The masses of the residuals' bins and of the labels' bins, each [q, `BINS`].

    Args:
      weights: of the two `TAILS`, and then of each head's two values, [1 + heads, 2].
      found: what `Heads` gave. The mass that a head lacks goes to the tails.
    """
    each = (weights[None, 1:, :, None] * found).sum(2)
    residuals, labels = each[:, ~_HAS_LABELS].sum(1), each[:, _HAS_LABELS].sum(1)
    tails = (weights[0, :, None] * TAILS.astype(found.dtype)).sum(0) / weights[0].sum()
    rest = (1 - each.sum((1, 2))).clip(weights[0].sum())
    return residuals + rest[:, None] * tails[None], labels


def residual_place(r: Array) -> Array:
    """How many of the residuals' bins lie below r, from 0 to `BINS`."""
    xp = namespace(r)
    return (BINS / 2 * (1 + xp.arcsinh(xp.arcsinh(r)) / _REACH)).clip(0, BINS)
