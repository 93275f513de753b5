"""Classes as a member's targets: one-hot, or as sites for their log odds.

A member of the log odds has a softmax likelihood. As in expectation propagation, each
row's factor is replaced by a normal *site*: a target with its own noise. A row's site
has one noise for all classes, so that all classes share one cache. For two classes that
loses nothing.

C classes have C − 1 targets, which are orthonormal contrasts between them.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from ppd_icl.predictor.adaptive.members import Labelled, Moments
from ppd_icl.support.arrays import Array, namespace

# The logits are the log of the classes' shares, plus this multiple of a member's f.
_SCALE = 3.0

# The least sd of a site, which a row has when it is as likely right as wrong.
NOISE = 2**0.5 / _SCALE

# A site's precision is at least this.
_FAINT = 1e-3

# The width of the softplus, as a probability. It is less for a rare class.
_KNEE = 0.08


def shares_of(labels: NDArray, count: int) -> NDArray:
    """Each class's share of the labels, with half a row more, so that none is 0."""
    return (np.bincount(labels, minlength=count) + 0.5) / (len(labels) + count / 2)


def _contrasts(shares: Array) -> Array:
    """[C − 1, C]"""
    return namespace(shares).asarray(linalg.helmert(len(shares)), shares.dtype)


def _worth(shares: Array) -> tuple[Array, Array]:
    """How many independent targets one-hot labels are worth, and the sd of each."""
    total = (shares * (1 - shares)).sum()
    squares = (shares**2 * (1 - 2 * shares)).sum() + (shares**2).sum() ** 2
    return total**2 / squares, (squares / total) ** 0.5


def one_hot(labels: Array, shares: Array) -> tuple[Labelled, Array]:
    """The classes [n] as standardised targets, and how many targets those are worth."""
    xp, (worth, sd) = namespace(labels, shares), _worth(shares)
    centred = (labels[:, None] == np.arange(len(shares))[None]) - shares[None]
    y = xp.matmul(centred, _contrasts(shares).T) / sd
    return Labelled(y, 0 * y[:, 0]), worth


def _by_class(found: Moments, shares: Array) -> Array:
    xp = namespace(found, shares)
    return xp.matmul(found.means[:, : len(shares) - 1], _contrasts(shares))


def log_frequencies(found: Moments, shares: Array) -> Array:
    """The logits of a one-hot member, [n, C]: the log of its mean of each class.

    That mean may stray below 0, so a softplus bends it away first.
    """
    xp = namespace(found, shares)
    means = shares[None] + _worth(shares)[1] * _by_class(found, shares)
    knee = _KNEE * (4 * shares[None]).clip(max=1)
    return xp.log(knee * (xp.logaddexp(0, means / knee) + 1e-3))


def _softening(found: Moments) -> Array:
    """κ, for which E softmax(f) is about softmax(κ E f), after MacKay (1992)."""
    return (1 + np.pi / 4 * _SCALE**2 * (found.variance - found.noise)[:, None]) ** -0.5


def logits(found: Moments, shares: Array) -> Array:
    """The logits of a member of the log odds, averaged over its doubt, [n, C]."""
    xp = namespace(found, shares)
    return _softening(found) * (
        xp.log(shares)[None] + _SCALE * _by_class(found, shares)
    )


def certain(log_p: NDArray, shares: NDArray) -> Moments:
    """The moments of a member whose `logits` are these, [n, C], with no doubt."""
    means = (log_p - np.log(shares)) @ _contrasts(shares).T / _SCALE
    return Moments(means, np.ones(len(means)), np.ones(len(means)))


def sites(
    left_out: Moments, labels: NDArray, shares: NDArray
) -> tuple[Labelled, float]:
    """Each row's site given the other rows, and how many targets the sites are worth.

    With g the slope of the label's log probability in the leave-one-out mean m, and h
    its curvature along g, the target is m + g/h. Its variance is 1/h less that of f.
    """
    p, gain = (
        special.softmax(logits(left_out, shares), 1),
        _SCALE * _softening(left_out),
    )
    miss = np.eye(len(shares))[labels] - p
    way = miss / np.linalg.norm(miss, axis=1, keepdims=True).clip(1e-100)
    along = np.sum(p * way**2, 1) - np.sum(p * way, 1) ** 2
    h = gain[:, 0] ** 2 * along.clip(_FAINT)
    slope = gain * miss @ _contrasts(shares).T
    y = left_out.means[:, : len(shares) - 1] + slope / h[:, None]
    variance = 1 / h - (left_out.variance - left_out.noise)
    worth = np.sum(p * (1 - p)) / along.clip(_FAINT).sum()
    told = Labelled(y, (variance / NOISE**2 - 1).clip(0))
    return told, float(np.clip(worth, 1, len(shares) - 1))
