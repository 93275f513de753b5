"""Constructions: pure functions `(gp, depth) -> Transformer` that see no data."""

from collections.abc import Callable

from ppd_icl import naming
from ppd_icl.constructions.conjugate_gradient import conjugate_gradient
from ppd_icl.constructions.jacobi import jacobi
from ppd_icl.constructions.momentum import momentum
from ppd_icl.constructions.richardson import richardson
from ppd_icl.transformer.weights import Transformer

__all__ = ["conjugate_gradient", "jacobi", "momentum", "richardson"]

Construction = Callable[..., Transformer]

CONSTRUCTIONS: dict[str, Construction] = {
    "richardson": richardson,
    "momentum": momentum,
    "jacobi": jacobi,
    "conjugate_gradient": conjugate_gradient,
}


# Those whose channel `r` is known to be the true residual, which certifies them.
CALIBRATED = ("momentum", "jacobi", "conjugate_gradient")


def get(construction: str | Construction) -> Construction:
    return naming.resolve(construction, CONSTRUCTIONS, "construction")
