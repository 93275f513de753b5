"""Constructions: pure functions `(gp, depth) -> Transformer` that see no data."""

from ppd_icl.constructions.conjugate_gradient import conjugate_gradient
from ppd_icl.constructions.empirical_bayes import empirical_bayes
from ppd_icl.constructions.expectation_propagation import expectation_propagation
from ppd_icl.constructions.jacobi import jacobi
from ppd_icl.constructions.mixture import mixture_head
from ppd_icl.constructions.momentum import momentum
from ppd_icl.constructions.newton_schulz import newton_schulz
from ppd_icl.constructions.record import Build, Construction
from ppd_icl.constructions.richardson import richardson
from ppd_icl.support import naming

CONSTRUCTIONS: dict[str, Build] = {
    "richardson": richardson,
    "momentum": momentum,
    "jacobi": jacobi,
    "conjugate_gradient": conjugate_gradient,
    "newton_schulz": newton_schulz,
    "mixture": mixture_head,
    "expectation_propagation": expectation_propagation,
    "empirical_bayes": empirical_bayes,
}
NAMES = {build: name for name, build in CONSTRUCTIONS.items()}


def get(construction: str | Build, *others: str) -> Construction:
    """The record of a name, of `module:function`, or of a function.

    Args:
      others: names that the caller has dealt with, for the error to offer too.
    """
    known = dict.fromkeys(others) | CONSTRUCTIONS
    return Construction.of(naming.resolve(construction, known, "construction"))
