"""The model of classes: the same members, whose logits are pooled by a softmax."""

import numpy as np
from flax import struct
from numpy.typing import NDArray
from scipy import optimize, special

from ppd_icl.histogram import Histogram
from ppd_icl.predictor import runner
from ppd_icl.predictor.adaptive import blocks, candidates, members, odds, priors, shifts
from ppd_icl.predictor.adaptive.candidates import Candidate, Parts
from ppd_icl.predictor.adaptive.encoder import Queries, Rows
from ppd_icl.predictor.adaptive.evidence import Problem
from ppd_icl.predictor.adaptive.members import TARGETS, Labelled, Member, Moments
from ppd_icl.predictor.adaptive.settings import KINDS, LOGISTIC, Setting
from ppd_icl.predictor.adaptive.shifts import Shifts
from ppd_icl.support.arrays import Array, namespace, padded
from ppd_icl.transformer.weights import static

# A logistic member's hyperparameters and its sites are fitted in turn, at most so many
# times. They have settled once the leave-one-out log loss falls by under this share.
_ROUNDS, _SETTLED = 6, 0.01

# The prior sd of each member's weight about an even share, and of the weights' sum.
_DOUBT = 0.2


@struct.dataclass(eq=False)
class ClassParams:
    """All that `fit` finds. With the rows, it is all that `read` needs.

    Attributes:
      members, pool: each member's setting, and the weight of its logits, by name.
      sites: what each logistic member is told of the rows.
      shares: of the classes among the rows, with half a row more for each, [C].
      kept, left_out: the places of some rows, and their logits given all the others.
      shifts, neighbors: as `ensemble.Params` has them.
    """

    members: dict[str, Setting]
    pool: dict[str, Array]
    sites: dict[str, Labelled]
    shares: Array
    kept: Array
    left_out: Array
    shifts: Shifts | None = None
    neighbors: int | None = static(default=None)


def _logits(moments: dict[str, Moments], shares: Array) -> dict[str, Array]:
    return {
        name: (odds.logits if name in LOGISTIC else odds.log_frequencies)(own, shares)
        for name, own in moments.items()
    }


def _pooled(pool: dict[str, Array], logits: dict[str, Array]) -> Array:
    """The members' weighted logits. A member has one weight, or one for each token."""
    xp = namespace(pool, logits)
    return sum(xp.reshape(pool[name], (-1, 1)) * own for name, own in logits.items())


@struct.dataclass(eq=False)
class ClassEnsemble:
    """The model of one table of classes. Call it on `Queries`, for a `Histogram`.

    The histogram's bins are the classes' places.
    """

    params: ClassParams
    members: dict[str, Member]

    def probabilities(self, logits: Array) -> Array:
        """The softmax. One row's worth of it follows the shares, so none is 0."""
        xp, n = namespace(logits), len(self.params.kept)
        p = xp.exp(logits - logits.max(1, keepdims=True))
        return (n * p / p.sum(1, keepdims=True) + self.params.shares[None]) / (n + 1)

    def __call__(
        self, queries: Queries, near: dict[str, Array] | None = None
    ) -> Histogram:
        """The classes' probabilities at each query. `near` is as for `Ensemble`."""
        own = self.params
        pool = shifts.of_queries(own.shifts, queries.views, own.pool).pool
        ways = members.of_ways(self.members, queries.views, near)
        each = [self.probabilities(_pooled(pool, _logits(m, own.shares))) for m in ways]
        chance, copied = (
            a.reshape(len(a), -1) for a in (queries.chance, queries.copied)
        )
        return Histogram.of_classes(
            (1 - chance) * sum(each) / len(each) + chance * copied
        )

    def counts(self) -> NDArray:
        """A query's kernel-attention layers, and all its layers."""
        return np.array(next(iter(self.members.values())).counts())


def _weights(logits: dict[str, NDArray], labels: NDArray) -> dict[str, NDArray]:
    """The weights of the members' logits under which the labels are likeliest."""
    each = np.array(list(logits.values()))
    even, is_label = np.full(len(each), 1 / len(each)), np.eye(each.shape[2])[labels]
    precision = (np.eye(len(each)) + 1 - 1 / len(each)) / _DOUBT**2

    def loss(w: NDArray) -> tuple[float, NDArray]:
        log_p = special.log_softmax(np.tensordot(w, each, 1), 1)
        pull, slope = (
            precision @ (w - even),
            np.tensordot(each, np.exp(log_p) - is_label),
        )
        return pull @ (w - even) / 2 - np.sum(log_p * is_label), pull + slope

    found = optimize.minimize(loss, even, jac=True, bounds=[(0, None)] * len(even))
    return dict(zip(logits, found.x, strict=True))


def _log_loss(logits: NDArray, labels: NDArray) -> float:
    return -special.log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()


def _problem(rows: Rows, told: Labelled, worth: float) -> Problem:
    """The targets are padded, so that from 3 to 14 classes share their programs."""
    k = told.y.shape[1]
    y = padded(told.y, k if k == 1 else k + -k % TARGETS, 1)
    return Problem(None, None, y, told.excess, rows.scale.typical, False, worth)


def _cavities(parts: Parts, setting: Setting, rows: Rows, told: Labelled) -> Moments:
    """Every row's leave-one-out moments, which a large table gets from small blocks."""
    n, count = len(rows.views), parts.neighbors
    if n > blocks.SIZES[0] and blocks.size_for(n, 1):
        setting, count = candidates.in_blocks(setting, rows, blocks.SIZES[-1]), None
    return candidates.left_out(setting, rows, told, count, np.arange(n))[1]


def _logistic(
    parts: Parts, rows: Rows, name: str, start: Moments, shares: NDArray
) -> tuple[Candidate, Labelled, Moments]:
    """A member of the log odds, its sites, and its `_cavities`.

    Args:
      start: another member's cavities, which give the first sites.
    """
    kind, labels = KINDS[LOGISTIC[name]], rows.labels.y.astype(int)
    belief = priors.of_logistic(kind, rows, odds.NOISE)
    fitted, loss = None, np.inf
    for _ in range(_ROUNDS):
        told, worth = odds.sites(start, labels, shares)
        problem = _problem(rows, told, worth)
        fitted = candidates.fit_one(
            parts, rows, problem, kind, belief, 0, earlier=fitted
        )
        start = _cavities(parts, fitted.setting, rows, told)
        loss, before = _log_loss(odds.logits(start, shares), labels), loss
        if loss > (1 - _SETTLED) * before:
            break
    assert fitted
    fitted = candidates.finished(parts, fitted, rows, problem, belief)
    return fitted, odds.sites(start, labels, shares)[0], start


def fit(
    parts: Parts, rows: Rows, count: int, advance: runner.Advance = runner.unwatched
) -> ClassEnsemble:
    """The model of rows whose labels are places among `count` classes.

    The members of `parts` are fitted to one-hot labels. The first one's leave-one-out
    probabilities start the logistic members.
    """
    labels, kept = rows.labels.y.astype(int), candidates.kept(rows)
    shares = odds.shares_of(labels, count)
    one_hot, worth = odds.one_hot(labels, shares)
    problem = _problem(rows, one_hot, worth)
    fitted = candidates.fit(
        parts, rows, problem, (0.0, 0.0), 0, advance, priors.of_one_hot
    )
    start = _cavities(parts, fitted[parts.members[0]].setting, rows, one_hot)
    start, sites = odds.certain(odds.log_frequencies(start, shares), shares), {}
    for name in LOGISTIC:
        fitted[name], sites[name], start = _logistic(parts, rows, name, start, shares)
        advance(1)
    told = dict.fromkeys(fitted, one_hot) | sites
    read, moments = {}, {}
    for name, own in fitted.items():
        read[name], moments[name] = own.read(rows, told[name], parts.neighbors)
    pool = _weights(logits := _logits(moments, shares), labels[kept])

    def shift(study: shifts.Study) -> shifts.Shift:
        y, held = labels[study.rows], _logits(study.held_out, shares)
        usual = _log_loss(_pooled(pool, _logits(study.usual, shares)), y)
        loss = _log_loss(_pooled(pool, held), y) / usual
        return shifts.Shift(shifts.strength(loss), _weights(held, y))

    settings = {name: own.setting for name, own in fitted.items()}
    novel = shifts.fit(rows, settings, told, shift)
    found = settings, pool, sites, shares, kept, _pooled(pool, logits), novel
    return ClassEnsemble(ClassParams(*found, parts.neighbors), read)


def read(params: ClassParams, rows: Rows) -> ClassEnsemble:
    """The model with these parameters, once it has read the rows, in float64."""
    one_hot = odds.one_hot(rows.labels.y, params.shares)[0]

    def member(name: str, setting: Setting) -> Member:
        x, told = setting.columns(rows.views), params.sites.get(name, one_hot)
        return members.read(setting, x, rows.doubts, told, params.neighbors)[0]

    return ClassEnsemble(params, {k: member(k, v) for k, v in params.members.items()})
