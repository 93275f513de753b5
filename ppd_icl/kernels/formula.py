"""Sums of products of kernels, such as `linear + periodic(time) * rbf`, as one pytree.

    κ ∝ Σ_h α_h² Π κ_hf · Π_c (ρ_c + (1 − ρ_c) δ_c)  +  Σ_c a_c² δ_c  +  any constant

δ_c is 1 where two rows share category c's level. A plain kernel is one term. A term is
one attention head; the heads have the same V, so their patterns are added, and applied
once.

Every value can be moved into a map of the features, which turns and scales them, winds
a periodic one round a circle, and adds a column for each amplitude. The estimator does
that in float64, so its solvers, bounds and neighbours see a kernel with no values.
"""

import ast
import dataclasses
import itertools
import math
from typing import Any, ClassVar, cast

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import NDArray

from ppd_icl import kernels
from ppd_icl.errors import InputError, require
from ppd_icl.kernels import GP, Kernel
from ppd_icl.support import naming

MAX_TERMS = 12

# Names that wind a feature round a circle, with the kernel that is used there.
_ON_A_CIRCLE = {"periodic": kernels.rbf}

# Levels go round a circle in these steps, so that none is much farther than another.
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)

# Hyperparameters by name, each a vector.
Values = dict[str, Any]


def weight(x: Array, y: Array) -> Array:
    """A term's variance, from a column that holds its amplitude."""
    return x[:, :1] * y[None, :, 0]


def same_level(x: Array, y: Array) -> Array:
    """ρ + (1 − ρ) δ, from the columns √ρ, √(1 − ρ) and the level's code."""
    is_same = x[:, 2:] == y[None, :, 2]
    return weight(x, y) + is_same * weight(x[:, 1:], y[:, 1:])


def _turned(x: Any, angles: Any, xp: Any) -> Any:
    """One turn for each pair of axes. Of two, the first goes anticlockwise."""
    axes = list(x.T)
    for angle, (i, j) in zip(
        angles, itertools.combinations(range(len(axes)), 2), strict=True
    ):
        cos, sin = xp.cos(angle), xp.sin(angle)
        axes[i], axes[j] = cos * axes[i] + sin * axes[j], cos * axes[j] - sin * axes[i]
    return xp.stack(axes, axis=1)


def _circle(radius: Any, code: Any) -> Any:
    xp, angle = code.__array_namespace__(), _GOLDEN_ANGLE * code
    return xp.column_stack([radius * xp.cos(angle), radius * xp.sin(angle)])


@dataclasses.dataclass(frozen=True)
class Factor:
    """One kernel of a product. Its last three fields are names of values.

    Attributes:
      columns: those that it reads. As parsed they are names, and none stands for all.
      groups: for each column, the place of its lengthscale.
      name: the kernel's, as it was written.
      scale: its lengthscale.
    """

    kernel: Kernel
    columns: tuple[Any, ...] = ()
    groups: tuple[int, ...] = ()
    name: str = ""
    scale: str = ""
    angle: str = ""
    period: str = ""

    is_level: ClassVar[bool] = False

    @property
    def is_linear(self) -> bool:
        """Whether the factor is a trend, which says nothing of which rows are near."""
        return kernels.traits(self.kernel).is_linear

    @property
    def width(self) -> int:
        """How many columns `features` gives."""
        return len(self.columns) * (2 if self.period else 1)

    def of(self, x: Any) -> Any:
        """The columns of x that the factor reads."""
        run = range(self.columns[0], self.columns[-1] + 1)
        is_run = self.columns == tuple(run)
        return x[:, run.start : run.stop] if is_run else x[:, np.array(self.columns)]

    def number(self, values: Values) -> Any:
        """The value of a factor that has only one."""
        return values[self.scale][0]

    def _coordinates(self, values: Values, x: Any) -> tuple[Any, Any]:
        """The factor's columns, turned or wound; and the lengthscale of each."""
        x, xp, lengthscale = self.of(x), x.__array_namespace__(), values[self.scale]
        if self.period:  # RBF on a circle is exp(−2 sin²(π Δ/p) / ℓ²).
            phase = 2 * np.pi * x / values[self.period][0]
            return xp.hstack([xp.cos(phase), xp.sin(phase)]), xp.repeat(lengthscale, 2)
        x = _turned(x, values[self.angle], xp) if self.angle else x
        return x, lengthscale[np.array(self.groups)]

    def features(self, values: Values, x: Any, unit: Any) -> Any:
        """What the factor's kernel reads. `unit` divides an amplitude."""
        x, lengthscale = self._coordinates(values, x)
        return x / lengthscale[None]

    def gram(self, values: Values, x: Array, y: Array) -> Any:
        """The kernel on its `features`, in a form that is cheap to differentiate."""
        (x, lengthscale), (y, _) = (self._coordinates(values, u) for u in (x, y))
        return kernels.scaled_gram(self.kernel, x, y, 1 / lengthscale)

    def place(self, lifted: Any) -> Any:
        """Coordinates in which rows that this factor finds alike are near."""
        return self.of(lifted)


@dataclasses.dataclass(frozen=True)
class Weight(Factor):
    """A term's variance. `scale` names its amplitude, which is otherwise 1."""

    kernel: Kernel = weight
    width = 1

    def number(self, values: Values) -> Any:
        return values[self.scale][0] if self.scale else 1.0

    def features(self, values: Values, x: Any, unit: Any) -> Any:
        return x.__array_namespace__().ones_like(x[:, :1]) * self.number(values) / unit

    def gram(self, values: Values, x: Array, y: Array) -> Any:
        return self.number(values) ** 2


@dataclasses.dataclass(frozen=True)
class Level(Factor):
    """A category: 1 within a level, and ρ between two. `scale` names ρ, else 0."""

    kernel: Kernel = same_level
    is_level = True
    width = 3

    def number(self, values: Values) -> Any:
        return values[self.scale][0] if self.scale else 0.0

    def features(self, values: Values, x: Any, unit: Any) -> Any:
        xp, rho = x.__array_namespace__(), self.number(values)
        ones = xp.ones_like(x[:, :1])
        return xp.hstack([ones * rho**0.5, ones * (1 - rho) ** 0.5, self.of(x)])

    def gram(self, values: Values, x: Array, y: Array) -> Any:
        return jnp.where(self.of(x) == self.of(y).T, 1, self.number(values))

    def place(self, lifted: Any) -> Any:
        return _circle(*self.of(lifted).T[1:])


Terms = tuple[tuple[Factor, ...], ...]


@struct.dataclass
class Formula:
    """A kernel whose hyperparameters are its leaves. Like any, it has amplitude 1.

    Attributes:
      terms: each one's first factor is its `Weight`.
      values: by name, in the features' and the labels' units. None once they are lifted
        into the features.
    """

    terms: Terms = struct.field(pytree_node=False)
    values: Values | None = None

    def __call__(self, x: Array, y: Array) -> Array:
        x, y = jnp.asarray(x), jnp.asarray(y)

        def gram(factor: Factor) -> Any:
            if self.values is None:
                return factor.kernel(factor.of(x), factor.of(y))
            return factor.gram(self.values, x, y)

        each = (math.prod(map(gram, term)) for term in self.terms)
        total = jnp.broadcast_to(cast(Array, sum(each)), (len(x), len(y)))
        return total if self.values is None else total / self.amplitude**2

    @property
    def amplitude(self) -> Any:
        """Of all terms together, but for a constant one that stands for the mean."""
        weights = (term[0] for term in self.terms if not term[0].name)
        return sum(w.number(self.values or {}) ** 2 for w in weights) ** 0.5

    def gp(self, noise: Any) -> GP:
        return GP(1.0, self.amplitude, noise, self)

    def features(self, x: Any) -> Any:
        """What `lifted` reads, in NumPy or in JAX as x is."""
        values, unit = self.values or {}, self.amplitude
        blocks = [f.features(values, x, unit) for term in self.terms for f in term]
        return x.__array_namespace__().hstack(blocks)

    def lifted(self) -> "Formula":
        """The same kernel with no values, for `features`."""
        places = itertools.count()

        def bare(factor: Factor) -> Factor:
            columns = tuple(itertools.islice(places, factor.width))
            return type(factor)(factor.kernel, columns)

        return Formula(tuple(tuple(map(bare, term)) for term in self.terms))

    @property
    def factors(self) -> list[Factor]:
        """Without the weights."""
        return [factor for term in self.terms for factor in term[1:]]

    @property
    def _offsets(self) -> list[tuple[Factor, ...]]:
        return [t for t in self.terms if len(t) == 2 and t[1].is_level]

    def place(self, x: Any) -> Any:
        """Trends say nothing of nearness, unless there is nothing else.

        Levels lie on a circle. A large offset widens it, so that neighbours come from
        few levels, with enough rows of each to tell its offset.
        """
        if self.values is not None:
            return self.lifted().place(self.features(x))
        xp = x.__array_namespace__()
        terms = [
            t for t in self.terms if not all(f.is_level or f.is_linear for f in t[1:])
        ]
        local = [f for term in terms for f in term[1:] if not f.is_linear]
        blocks = [factor.place(x) for factor in local or self.factors]
        if terms:  # Weights are shares of the whole amplitude, which a query may zero.
            rest = sum(term[0].of(x)[:, 0] ** 2 for term in terms) ** 0.5 + 1e-30
            for size, level in self._offsets:
                radius = xp.minimum(size.of(x)[:, 0] / rest, 2) / len(self._offsets)
                blocks.append(_circle(radius, level.of(x)[:, 2]))
        return xp.hstack(blocks or [0 * x[:, :1]])

    def levels(self, x: Any) -> Any:
        """Each category's level, [n, categories]."""
        if self.values is not None:
            return self.lifted().levels(self.features(x))
        return x[:, np.array([level.columns[2] for _, level in self._offsets], int)]

    def radius(self, x: Array) -> Array:
        """Of a lifted one."""
        rounded = (f for f in self.factors if not f.is_level)
        each = (kernels.radius(f.kernel, f.of(x)) for f in rounded)
        return sum(each, jnp.asarray(len(self.factors), x.dtype))

    def last_alone(self, width: int) -> NDArray:
        """False on the lifted columns that a query zeroes, to ask for the last term."""
        return ~np.isin(range(width), [term[0].columns for term in self.terms[:-1]])


def simplified(gp: GP, width: int) -> GP:
    """A formula's GP as an ordinary one, if it is one kernel on all these columns."""
    kernel = cast(Formula, gp.kernel)
    [first, *rest], values = kernel.factors or [Weight()], kernel.values or {}
    is_whole = first.columns == tuple(range(width)) and len(kernel.terms) == 1
    if rest or first.angle or first.period or not is_whole:
        return gp
    lengthscale = values[first.scale][np.array(first.groups)]
    return GP(lengthscale, kernel.terms[0][0].number(values), gp.noise, first.kernel)


def _named(name: str, features: tuple[str, ...]) -> Factor:
    kernel = naming.resolve(name, kernels.KERNELS | _ON_A_CIRCLE, "kernel")
    return Factor(kernel, features, name=name, period="period" * (name in _ON_A_CIRCLE))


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
        return ((Factor(kernels.get(kernel), name="kernel"),),)
    try:
        return _expanded(ast.parse(kernel.strip(), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise InputError(
            f"cannot read the kernel {kernel[:80]!r}; join names with + and *, as in "
            "linear+periodic(time)*rbf, and quote a feature whose name has a space"
        ) from None


def is_plain(terms: Terms) -> bool:
    """Whether what was parsed is one kernel on all the features."""
    [first, *rest] = itertools.chain(*terms)
    return not (rest or first.columns or first.period)
