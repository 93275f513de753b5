"""Kernels, and the hyperparameters of a Gaussian process.

A kernel is one function from features [n, d] and [m, d], already divided by
their lengthscales, to the [n, m] matrix at amplitude 1.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ppd_icl import naming

Kernel = Callable[[Array, Array], Array]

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


def _root(r2: Array) -> Array:
    """With a finite gradient at 0, for a change below rounding.

    A test for r² > 0 would not do: the compiler may work r² out twice, and differently.
    """
    return jnp.sqrt(jnp.maximum(r2, 0) + jnp.finfo(r2.dtype).eps ** 2)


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
    return exp(-0.5 * squared_distance(x, y))


def matern12(x: Array, y: Array) -> Array:
    """exp(−r) at the distance r: the exponential kernel. Its draws are rough.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    # Its kink would turn an error of eps in r², or in r²'s gradient, into one of √eps.
    return exp(-_root(_by_differences(x, y)))


def matern32(x: Array, y: Array) -> Array:
    """(1 + √3 r) exp(−√3 r) at the distance r. Its draws have one derivative.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    r = 3**0.5 * _root(squared_distance(x, y))
    return (1 + r) * exp(-r)


def matern52(x: Array, y: Array) -> Array:
    """(1 + √5 r + 5r²/3) exp(−√5 r) at the distance r. Its draws have two derivatives.

    Args:
      x, y: features divided by their lengthscales, [n, d] and [m, d].

    Returns:
      The value for each pair of rows, [n, m].
    """
    r = 5**0.5 * _root(squared_distance(x, y))
    return (1 + r + r**2 / 3) * exp(-r)


def exponential(x: Array, y: Array) -> Array:
    """The score of softmax attention: RBF times a constant on a sphere."""
    return exp(matmul(x, y.T))


# Functions of the distance alone, with values from 0 to 1.
STATIONARY = (rbf, matern12, matern32, matern52)
KERNELS = {kernel.__name__: kernel for kernel in (linear, *STATIONARY)}


def get(kernel: str | Kernel) -> Kernel:
    return naming.resolve(kernel, KERNELS, "kernel")


def is_positive(kernel: Kernel) -> bool:
    """Whether every value is known to be ≥ 0."""
    return kernel in (*STATIONARY, exponential)


def diagonal(kernel: Kernel, x: Array, y: Array | None = None) -> Array:
    """κ(x_i, y_i) for each row; by default κ(x_i, x_i)."""
    each = jax.vmap(lambda a, b: kernel(a[None], b[None])[0, 0])
    return each(x, x if y is None else y)


def place(kernel: Kernel, x: Any) -> Any:
    """Coordinates in which the rows that say most of each other are the nearest."""
    return kernel.place(x) if hasattr(kernel, "place") else x


def radius(kernel: Kernel, x: Array) -> Array:
    """How many eps a kernel value is off by, because these features are rounded."""
    if hasattr(kernel, "radius"):
        return kernel.radius(x)
    norm = jnp.linalg.norm(x, axis=1).max()
    if kernel is linear:  # Its error is relative, at any radius.
        return 0 * norm
    return jnp.maximum(norm, norm**2) if x.shape[1] > EXACT_FEATURES else norm


@struct.dataclass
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
        return self.amplitude**2 * self.kernel(x * scales, y * scales)

    def latent_variance(self, x: Array) -> Array:
        """The prior variance of f at each row, k**."""
        return self.amplitude**2 * diagonal(self.kernel, x * self.scales[None])

    def variance(self, x: Array) -> Array:
        """The prior variance of y at each row, k** + σ²."""
        return self.latent_variance(x) + self.noise**2
