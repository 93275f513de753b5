"""The weights of the members and of the heads, from the rows that were left out.

All of this runs once, on a few thousand rows at most, and is not worth compiling.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from ppd_icl.predictor.adaptive import heads
from ppd_icl.predictor.adaptive.heads import Summary
from ppd_icl.predictor.adaptive.labels import BINS, Labels, Scale
from ppd_icl.predictor.adaptive.merge import Limits
from ppd_icl.predictor.adaptive.warp import Warp

# On this many rows, half of the members' misses are taken as independent by belief.
_EVEN_ROWS = 45

# The rows' worth of belief in nearly normal tails, and against every other part. Even a
# hundredth of the mass on a part that is too wide would swell every variance.
_NORMAL_COUNT, _OTHER_COUNT = 2.0, -0.25

# Heavy tails keep this weight, so that no label is all but impossible.
_LEAST_HEAVY = 1e-4

_EM_STEPS = 200

# A label's cell reaches at most this many sd to each side.
_CELL = 0.25

# In ranges of the labels, a distance that stands for infinity.
_ENDLESS = 1e9


def pool(misses: NDArray) -> NDArray:
    """The members' weights whose mean of the misses [members, n] has the least square.

    They are at least 0, and sum to 1. On few rows a ridge keeps them nearly even.
    """
    squares = misses @ misses.T
    squares += np.diag(np.diag(squares)) * (_EVEN_ROWS / misses.shape[1]) ** 2
    squares = squares / max(squares.max(), 1e-300) + 1e-12 * np.eye(len(squares))
    # The least wᵀSw − 2Σw over w ≥ 0 is a multiple of the answer.
    root = np.linalg.cholesky(squares)
    weights = optimize.nnls(root.T, np.linalg.solve(root, np.ones(len(root))))[0]
    return weights / weights.sum()


def stack(probabilities: NDArray, counts: NDArray) -> NDArray:
    """The weights of a mixture with the best log score, by EM.

    Args:
      probabilities: what each part gives each row's label, [n, parts].
      counts: the rows' worth of belief in each part, [parts]. A part whose count is
        negative must explain that many rows, or it gets no weight.
    """
    weights = np.full(len(counts), 1 / len(counts))
    for _ in range(_EM_STEPS):
        mixed = (probabilities @ weights).clip(1e-300)
        weights = counts + weights * (probabilities / mixed[:, None]).sum(0)
        weights = weights.clip(0) / weights.clip(0).sum()
    return weights


class LeftOut(NamedTuple):
    """Rows with their labels, and what the other rows say of each."""

    scale: Scale
    warp: Warp
    summary: Summary
    labels: Labels

    def shares(self, low: NDArray, high: NDArray) -> tuple[NDArray, NDArray]:
        """How much of each residual bin and each label bin lies from `low` to `high`.

        The ends are [n], in the target's units, and both results are [n, `BINS`].
        """
        t = self.warp(self.scale.unit(np.stack([low, high])))
        places = heads.residual_place((t - self.summary.mean) / self.summary.sd)
        first, last = (places[..., None] - np.arange(BINS)).clip(0, 1)
        left, right = self.scale.edges[:-1], self.scale.edges[1:]
        inside = np.minimum(high[:, None], right) - np.maximum(low[:, None], left)
        widths = np.where(right > left, right - left, 1)
        return last - first, np.where(
            right > left, inside.clip(0) / widths, inside >= 0
        )

    def cell_end(self, side: int) -> NDArray:
        """The lower (−1) or the upper (1) end of the values that each label stands for.

        A density could gain without limit on tied labels, and a cell's probability
        cannot. It runs halfway to the next label, but not so far that a sharp answer
        would look no better than a blunt one. An atom at an end stands for all beyond.
        """
        y, unit = self.labels.y, self.scale.unit(self.labels.y)
        near = self.warp.inverse(self.warp(unit) + side * _CELL * self.summary.sd)
        gaps = self.labels.gaps[:, int(side > 0)]
        reach = np.minimum(gaps / 2, self.scale.span * abs(near - unit))
        reach = np.where(self.scale.step, 0.5, reach)
        is_limit = self.labels.is_atom & np.isinf(gaps)
        return y + side * np.where(is_limit, _ENDLESS * self.scale.span, reach)


def head_weights(rows: LeftOut, found: NDArray, kinds: Collection[str]) -> NDArray:
    """The weights for `heads.mix` that give the rows' cells the best log score.

    Args:
      found: the heads' masses for each row, which did not attend to itself.
      kinds: of the heads that may have a weight.
    """
    residuals, labels = rows.shares(rows.cell_end(-1), rows.cell_end(1))
    tails = residuals @ heads.TAILS.T
    each = [
        np.matvec(own, labels if score.has_labels else residuals)
        + (1 - own.sum(2)).clip(0) * tails.mean(1, keepdims=True)
        for own, score in zip(found.swapaxes(0, 1), heads.SCORES, strict=True)
    ]
    is_on = [True, *(score.kind in kinds for score in heads.SCORES)]
    weights = _OTHER_COUNT * np.column_stack([is_on, is_on])
    weights[0, 1] = _NORMAL_COUNT
    is_used = weights != 0
    weights[is_used] = stack(np.stack([tails, *each], 1)[:, is_used], weights[is_used])
    weights[0, 0] += _LEAST_HEAVY
    return weights / weights.sum()


def limits(rows: LeftOut, residuals: NDArray, y: NDArray) -> Limits:
    """How much mass stays below 0, and beyond an atom at either end of the labels.

    Where m labels were expected beyond such an atom and none came, 1/(m + 1)² of the
    mass stays there. Below 0, if no label is, m is the number of rows.

    Args:
      residuals: each row's masses in the residuals' bins, [n, `BINS`].
      y: all the table's labels.
    """
    scale, own, places = rows.scale, rows.labels, np.arange(-1, BINS + 1)
    kept, sent, atoms = np.ones(BINS + 2), *np.zeros((2, 2, BINS + 2))
    if y.min() >= 0:
        is_negative = np.append(
            True, (scale.edges < 0) & (np.append(scale.edges[1:], 1) <= 0)
        )
        kept[is_negative] = (len(y) + 1.0) ** -2
    for k, (side, i) in enumerate([(-1, own.y.argmin()), (1, own.y.argmax())]):
        if own.is_atom[i] and np.isinf(own.gaps[i, k]):
            ends = own.y[i] + side * np.array([scale.step / 2, _ENDLESS * scale.span])
            beyond = rows.shares(*(end + 0 * own.y for end in np.sort(ends)))[0]
            sent[k], atoms[k] = side * (places - own.bin[i]) > 0, places == own.bin[i]
            share = (np.sum(residuals * beyond) + 1) ** -2
            kept = np.where(sent[k], np.minimum(kept, share), kept)
    return Limits(kept, sent, atoms)
