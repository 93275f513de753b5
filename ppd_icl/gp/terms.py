"""Kernels by name, with sums and products: `linear + periodic(time) * rbf`."""

import ast
import itertools
from typing import Any, NamedTuple

from ppd_icl import kernels, naming
from ppd_icl.errors import InputError, require
from ppd_icl.kernels import Kernel

MAX_TERMS = 12

# Names that wind a feature round a circle, with the kernel that is used there.
_ON_A_CIRCLE = {"periodic": kernels.rbf}


class Named(NamedTuple):
    """One kernel of a product. With no `features` named it takes them all."""

    name: str
    kernel: Kernel
    features: tuple[str, ...] = ()
    is_periodic: bool = False

    @property
    def label(self) -> str:
        return self.name + (f"({','.join(self.features)})" if self.features else "")


Terms = tuple[tuple[Named, ...], ...]


def _named(name: str, features: tuple[str, ...]) -> Named:
    kernel = naming.resolve(name, kernels.KERNELS | _ON_A_CIRCLE, "kernel")
    return Named(name, kernel, features, name in _ON_A_CIRCLE)


def _feature(node: ast.expr) -> str:
    match node:
        case ast.Name(name) | ast.Constant(str(name)):
            return name
    raise SyntaxError


def _expanded(node: ast.expr) -> Terms:
    match node:
        case ast.Name(name):
            return ((_named(name, ()),),)
        case ast.Call(ast.Name(name), features, []):
            return ((_named(name, tuple(map(_feature, features))),),)
        case ast.BinOp(left, ast.Add(), right):
            terms = _expanded(left) + _expanded(right)
        case ast.BinOp(left, ast.Mult(), right):
            pairs = itertools.product(_expanded(left), _expanded(right))
            terms = tuple(a + b for a, b in pairs)
        case _:
            raise SyntaxError
    require(
        len(terms) <= MAX_TERMS,
        f"the kernel has more than {MAX_TERMS} terms; use a simpler one",
    )
    return terms


def parse(kernel: Any) -> Terms:
    """Brackets are multiplied out. A function, or its name, is a term by itself."""
    if not isinstance(kernel, str) or naming.is_name(kernel):
        return ((Named("kernel", kernels.get(kernel)),),)
    try:
        return _expanded(ast.parse(kernel.strip(), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise InputError(
            f"cannot read the kernel {kernel[:80]!r}; join names with + and *, as in "
            "linear+periodic(time)*rbf, and quote a feature whose name has a space"
        ) from None


def is_plain(terms: Terms) -> bool:
    """Whether it is one kernel on all the features."""
    [first, *rest] = itertools.chain(*terms)
    return not (rest or first.features or first.is_periodic)
