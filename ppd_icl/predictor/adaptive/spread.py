"""The spread: one more member, which predicts by how much the others miss.

Its label is √|r|, for a row's standardised leave-one-out residual r, which is nearly
normal where r is. Its squared prediction scales the members' sd.
"""

from ppd_icl.predictor.adaptive.heads import Summary
from ppd_icl.predictor.adaptive.settings import EXTRA, KINDS
from ppd_icl.support.arrays import Array, namespace, padded

KIND = KINDS["round"]

# E√|r| for a standard normal r, and the rows' worth of belief that residuals have it.
_USUAL, _BELIEF = 0.8222, 10


def columns(summary: Summary) -> Array:
    """The spread's extra columns: the members' mean, and the log of their variance."""
    xp = namespace(summary)
    return padded(xp.column_stack([summary.mean, 2 * xp.log(summary.sd)]), EXTRA, 1)


def labels(residuals: Array) -> tuple[Array, Array]:
    """By what share each row's √|r| exceeds the usual one, and that usual one."""
    roots = abs(residuals) ** 0.5
    usual = (roots.sum() + _BELIEF * _USUAL) / (len(roots) + _BELIEF)
    return roots / usual - 1, usual


def rescaled(summary: Summary, usual: Array, share: Array) -> Summary:
    """The summary, with the sd at which √|r| exceeds the usual one by this share."""
    xp = namespace(summary, share)
    # Below a half it bends away from 0, which a linear prediction could cross.
    root = xp.where(share > -0.5, 1 + share, xp.exp(2 * share.clip(-2.5, 0) + 1) / 2)
    return summary._replace(sd=summary.sd * (usual * root / _USUAL) ** 2)
