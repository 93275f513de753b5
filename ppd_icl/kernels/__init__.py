"""Kernels, and the hyperparameters of a Gaussian process.

A kernel is one function from features [n, d] and [m, d], already divided by
their lengthscales, to the [n, m] matrix at amplitude 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
from flax import serialization, struct
from jax import Array

from ppd_icl.support import naming

Kernel = Callable[[Array, Array], Array]
_Class = TypeVar("_Class", bound=type)

# With more features, distances come from a matmul: it is 2 to 3 times as fast,
# and has an absolute error of about eps · ‖x‖².
EXACT_FEATURES = 3


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision; accelerators default to fewer bits."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def exp(x: Array) -> Array:
    """To the last digit; a TPU's default is off by about a hundred of them."""
    return jax.lax.exp(x, accuracy=jax.lax.AccuracyMode.HIGHEST)


def check_rows(x: Array, y: Array) -> None:
    """Two matrices of real numbers, with the same number of features."""
    chex.assert_rank([x, y], 2)
    chex.assert_equal_shape_suffix([x, y], 1)
    chex.assert_type([1.0 * x, 1.0 * y], float)


def _by_differences(x: Array, y: Array) -> Array:
    """‖x_i − y_j‖². Differences do not cancel, and a few of them fuse into one pass."""
    check_rows(x, y)

    def add(total: Any, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (pair[0][:, None] - pair[1][None, :]) ** 2, None

    total = add(0.0, (x[:, 0], y[:, 0]))[0]
    if x.shape[1] > 16:  # A gradient then keeps no matrix for each feature.
        return jax.lax.scan(jax.checkpoint(add), total, (x.T[1:], y.T[1:]))[0]
    for pair in zip(x.T[1:], y.T[1:], strict=True):
        total = add(total, pair)[0]
    return total


@jax.custom_jvp
def squared_distance(x: Array, y: Array) -> Array:
    """r² = ‖xᵢ − yⱼ‖², from which to write a kernel of your own.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    check_rows(x, y)
    if x.shape[1] <= EXACT_FEATURES or len(x) == len(y) == 1:
        return _by_differences(x, y)
    x2, y2 = (jnp.sum(u**2, 1, keepdims=True) for u in (x, y))
    left = jnp.hstack([-2 * x, x2, jnp.ones_like(x2)])
    return matmul(left, jnp.hstack([y, jnp.ones_like(y2), y2]).T)


@squared_distance.defjvp
def _squared_distance_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """(x − y)·(dx − dy) as matmuls, which transpose into cheap gradients."""
    (x, y), (dx, dy) = primals, tangents

    def moved(u: Array, du: Array) -> Array:
        return 2 * jnp.hstack([du, jnp.sum(u * du, 1, keepdims=True)])

    def fixed(u: Array) -> Array:
        return jnp.hstack([-u, jnp.ones_like(u[:, :1])])

    tangent = matmul(moved(x, dx), fixed(y).T) + matmul(fixed(x), moved(y, dy).T)
    return squared_distance(x, y), tangent


def root(r2: Array) -> Array:
    """√r², with a finite gradient at 0, for a change below rounding.

    A test for r² > 0 would not do: the compiler may work r² out twice, and differently.
    """
    return jnp.sqrt(jnp.maximum(r2, 0) + jnp.finfo(r2.dtype).eps ** 2)


def _rbf(r2: Array) -> Array:
    return exp(-0.5 * r2)


def _matern12(r2: Array) -> Array:
    return exp(-root(r2))


def _matern32(r2: Array) -> Array:
    r = 3**0.5 * root(r2)
    return (1 + r) * exp(-r)


def _matern52(r2: Array) -> Array:
    r = 5**0.5 * root(r2)
    return (1 + r + r**2 / 3) * exp(-r)


def linear(x: Array, y: Array) -> Array:
    """xᵀy: Bayesian linear regression, with prior variance 1/ℓ² on each weight.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    check_rows(x, y)
    return matmul(x, y.T)


def rbf(x: Array, y: Array) -> Array:
    """exp(−r²/2) at the distance r. Its draws are very smooth.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    return _rbf(squared_distance(x, y))


def matern12(x: Array, y: Array) -> Array:
    """exp(−r) at the distance r: the exponential kernel. Its draws are rough.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    # Its kink would turn an error of eps in r², or in r²'s gradient, into one of √eps.
    return _matern12(_by_differences(x, y))


def matern32(x: Array, y: Array) -> Array:
    """(1 + √3 r) exp(−√3 r) at the distance r. Its draws have one derivative.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    return _matern32(squared_distance(x, y))


def matern52(x: Array, y: Array) -> Array:
    """(1 + √5 r + 5r²/3) exp(−√5 r) at the distance r. Its draws have two derivatives.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    return _matern52(squared_distance(x, y))


def matern32_slope(x: Array, y: Array) -> Array:
    """−2 ∂κ/∂r² for `matern32`."""
    return 3 * exp(-(3**0.5) * root(squared_distance(x, y)))


def matern52_slope(x: Array, y: Array) -> Array:
    """−2 ∂κ/∂r² for `matern52`."""
    r = 5**0.5 * root(squared_distance(x, y))
    return 5 / 3 * (1 + r) * exp(-r)


def exponential(x: Array, y: Array) -> Array:
    """The score of softmax attention: RBF times a constant on a sphere."""
    return exp(matmul(x, y.T))


class KernelTraits(NamedTuple):
    """What is known of a kernel besides its values. Of a user's own, nothing is.

    Attributes:
      profile: the kernel as a function of r² alone, with values from 0 to 1.
      distance: the function that finds r² well enough for that profile.
      is_linear: it is xᵀy. So it has rank d, and only α/ℓ matters.
      is_positive: no value is below 0.
      has_softmax: on a sphere it is a multiple of softmax attention's score.
      slope: −2 ∂κ/∂r² as a kernel, if that is bounded.
    """

    profile: Callable[[Array], Array] | None = None
    distance: Kernel = squared_distance
    is_linear: bool = False
    is_positive: bool = False
    has_softmax: bool = False
    slope: Kernel | None = None

    @property
    def is_stationary(self) -> bool:
        """Whether it depends on the distance alone, so that κ(x, x) = 1."""
        return self.profile is not None


_TRAITS: dict[Kernel, KernelTraits] = {
    linear: KernelTraits(is_linear=True),
    rbf: KernelTraits(_rbf, is_positive=True, has_softmax=True, slope=rbf),
    matern12: KernelTraits(_matern12, _by_differences, is_positive=True),
    matern32: KernelTraits(_matern32, is_positive=True, slope=matern32_slope),
    matern52: KernelTraits(_matern52, is_positive=True, slope=matern52_slope),
    exponential: KernelTraits(is_positive=True),
}
KERNELS = {k.__name__: k for k in (linear, rbf, matern12, matern32, matern52)}


def get(kernel: str | Kernel) -> Kernel:
    """The kernel of this name or `module:function`; or the function itself."""
    return naming.resolve(kernel, KERNELS, "kernel")


def traits(kernel: Kernel) -> KernelTraits:
    """What a kernel can do. One that holds values need not be hashable."""
    return next((own for k, own in _TRAITS.items() if k is kernel), KernelTraits())


def gram(kernel: Kernel, x: Array, y: Array) -> Array:
    """κ(x_i, y_j). A user's kernel gets full precision in its own matmuls too."""
    with jax.default_matmul_precision("highest"):
        return kernel(x, y)


@jax.custom_jvp
def _weighted(r2: Array, x: Array, y: Array, weights: Array) -> Array:
    """r² = Σ_c w_c (x_c − y_c)², as it is given, with its slopes in w."""
    return r2


@_weighted.defjvp
def _weighted_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (r2, x, y, w), dw = primals, tangents[3][None]
    x, y = x - y[:1], y - y[:1]
    left = -2 * x * dw, jnp.broadcast_to(dw, x.shape), matmul(x**2, dw.T)
    right = y, y**2, jnp.ones_like(y[:, :1])
    # Where rows coincide the product is all rounding, which a kink would blow up.
    rounding = 64 * jnp.finfo(r2.dtype).eps * matmul(x**2, w)[:, None]
    tangent = matmul(jnp.hstack(left), jnp.hstack(right).T)
    return r2, tangents[0] + jnp.where(r2 > rounding + 1e-20, tangent, 0)


def scaled_gram(kernel: Kernel, x: Array, y: Array, scales: Array) -> Array:
    """`gram` of the features times `scales`, [d].

    For a built-in kernel, the slopes of each row's sum in all d scales take one product
    with 2d + 1 vectors. Otherwise they would take an array [n, m, d].
    """
    if (own := traits(kernel)).is_linear:
        return kernel(x * scales[None] ** 2, y)
    if own.profile is None:
        return gram(kernel, x * scales[None], y * scales[None])
    held = jax.lax.stop_gradient(scales)[None]
    return own.profile(_weighted(own.distance(x * held, y * held), x, y, scales**2))


def diagonal(kernel: Kernel, x: Array, y: Array | None = None) -> Array:
    """κ(x_i, y_i) for each row; by default κ(x_i, x_i)."""
    each = jax.vmap(lambda a, b: gram(kernel, a[None], b[None])[0, 0])
    return each(x, x if y is None else y)


def place(kernel: Kernel, x: Any) -> Any:
    """Coordinates in which the rows that say most of each other are the nearest."""
    return kernel.place(x) if hasattr(kernel, "place") else x


def radius(kernel: Kernel, x: Array) -> Array:
    """How many eps a kernel value is off by, because these features are rounded."""
    if hasattr(kernel, "radius"):
        return kernel.radius(x)
    norm = jnp.linalg.norm(x, axis=1).max()
    if traits(kernel).is_linear:  # Its error is relative, at any radius.
        return 0 * norm
    return jnp.maximum(norm, norm**2) if x.shape[1] > EXACT_FEATURES else norm


def holds_kernel(cls: _Class) -> _Class:
    """`struct.dataclass`, but the static field `kernel` is data if it has values."""
    fields = dataclasses.fields(cls)
    static = {f.name for f in fields if not f.metadata.get("pytree_node", True)}

    def split(self: Any) -> tuple[dict[str, Any], tuple]:
        has_values = isinstance(getattr(self.kernel, "values", None), dict)
        fixed = static - {"kernel"} if has_values else static
        items = [(f.name, getattr(self, f.name)) for f in fields]
        data = {name: value for name, value in items if name not in fixed}
        return data, (tuple(data), tuple(item for item in items if item[0] in fixed))

    def flatten(self: Any) -> tuple[list, tuple]:
        data, rest = split(self)
        return [(jax.tree_util.GetAttrKey(k), v) for k, v in data.items()], rest

    def unflatten(rest: tuple, data: Any) -> Any:
        return cls(**dict(zip(rest[0], data, strict=True)), **dict(rest[1]))

    def restore(self: Any, state: dict) -> Any:
        return self.replace(**serialization.from_state_dict(split(self)[0], state))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    serialization.register_serialization_state(
        cls, lambda self: serialization.to_state_dict(split(self)[0]), restore
    )
    cls.replace = dataclasses.replace  # type: ignore[attr-defined]
    return cls


@holds_kernel
@dataclasses.dataclass(frozen=True)
class GP:
    """A Gaussian process: y = f(x) + noise, with the covariance α² κ(x/ℓ, x'/ℓ).

    Attributes:
      lengthscale: ℓ, in the features' units: one number, or [d].
      amplitude: α, the prior sd of f, in the labels' units.
      noise: σ, the noise's sd, in the labels' units.
      kernel: κ, a function of two arrays of scaled features, such as `kernels.rbf`.
    """

    lengthscale: Any
    amplitude: Any = 1.0
    noise: Any = 0.2
    kernel: Kernel = struct.field(pytree_node=False, default=rbf)

    @property
    def scales(self) -> Array:
        """1/ℓ, the diagonal of the attention's K and Q."""
        return 1 / jnp.atleast_1d(jnp.asarray(self.lengthscale))

    def covariance(self, x: Array, y: Array) -> Array:
        """The prior covariance of f between two sets of rows, [n, m].

        Args:
          x, y: features in their own units, [n, d] and [m, d].
        """
        scales = self.scales[None]
        return self.amplitude**2 * gram(self.kernel, x * scales, y * scales)

    def latent_variance(self, x: Array) -> Array:
        """The prior variance of f at each row, k**."""
        return self.amplitude**2 * diagonal(self.kernel, x * self.scales[None])

    def variance(self, x: Array) -> Array:
        """The prior variance of y at each row, k** + σ²."""
        return self.latent_variance(x) + self.noise**2
