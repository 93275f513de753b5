"""The theory as functions, with every constant written out.

docs/mathematics.md derives them. They are NumPy functions in float64, for a
kernel with κ(x, x) = 1 and values in [0, 1], such as RBF and Matérn, unless they
take the data. A bound that needs no data holds for every placing of the n rows,
so it does not depend on the lengthscale.
"""

from typing import Any, NamedTuple

import chex
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from ppd_icl.errors import require


class Spectrum(NamedTuple):
    """An interval that holds the eigenvalues of A, or of D⁻¹A when normalised.

    Attributes:
      low, high: its ends.
      coupling: max_j D_j / D*, which says how strongly the context's error drives a
        normalised query token. It is 0 without normalisation.
    """

    low: float
    high: float
    coupling: float = 0.0

    @property
    def condition(self) -> float:
        """The condition number, high / low."""
        return self.high / self.low


class MomentErrors(NamedTuple):
    """Bounds on the errors of a transformer's two moments.

    Attributes:
      mean: on the error of μ, in the labels' units.
      variance: on the error of τ, in those units squared.
    """

    mean: Any
    variance: Any


def spectrum(gram: ArrayLike, noise: float, rank: int | None = None) -> Spectrum:
    """The interval of one context's A, for any kernel.

    Args:
      gram: G, the covariance of f between the rows, [n, n].
      noise: σ, the noise's sd.
      rank: of G, if it is less than n. k lies in G's range, so the other eigenvalues
        never enter the error.
    """
    gram = np.asarray(gram, np.float64)
    chex.assert_shape(gram, (len(gram),) * 2)
    values = np.linalg.eigvalsh(gram) + noise**2
    return Spectrum(values[-(rank or len(values))], values[-1])


def preconditioned_spectrum(gram: ArrayLike, noise: float) -> Spectrum:
    """The interval of D⁻¹A, whose condition number still grows like n (Theorem 5.2).

    Args:
      gram: G, [n, n].
      noise: σ, a standard deviation.
    """
    gram = np.asarray(gram, np.float64)
    chex.assert_shape(gram, (len(gram),) * 2)
    degree = np.abs(gram).sum(-1) + noise**2
    a = (gram + noise**2 * np.eye(len(gram))) / np.sqrt(np.outer(degree, degree))
    return Spectrum(*np.linalg.eigvalsh(a)[[0, -1]])


def normalized_spectrum(gram: ArrayLike, noise: float, cross: ArrayLike) -> Spectrum:
    """The interval of D⁻¹A, widened to hold σ²/D of each query token.

    Args:
      gram: G, the covariance of f between the rows, [n, n].
      noise: σ, the noise's sd.
      cross: the covariance between the queries and the rows, [q, n].
    """
    gram, cross = np.asarray(gram, np.float64), np.atleast_2d(cross)
    chex.assert_shape([gram, cross], (None, len(gram)))
    degree, query = (np.abs(k).sum(-1) + noise**2 for k in (gram, cross))
    values = np.append(preconditioned_spectrum(gram, noise)[:2], noise**2 / query)
    return Spectrum(values.min(), values.max(), degree.max() / query.min())


def worst_spectrum(
    n: int, amplitude: float, noise: float, normalize: bool = False
) -> Spectrum:
    """An interval for every context of n rows, from 0 ≤ λ(G) ≤ nα² (Theorem 5.2).

    Args:
      n: the number of rows.
      amplitude: α, the prior sd of f.
      noise: σ, the noise's sd.
      normalize: give the interval of D⁻¹A, in place of A's.
    """
    top = n * amplitude**2 + noise**2
    if normalize:
        return Spectrum(noise**2 / top, 1.0, top / noise**2)
    return Spectrum(noise**2, top)


def typical_largest_eigenvalue(
    n: int, amplitude: float, lengthscale: ArrayLike, input_sd: ArrayLike
) -> float:
    """λ₁(G) for large n, under the RBF kernel and independent normal features.

    An asymptotic value, not a bound. It says how the lengthscale enters the
    admissible step: λ₁ grows like n (Theorem 5.1) and falls as ℓ shortens.

    Args:
      n: the number of rows.
      amplitude: α, the prior sd of f.
      lengthscale: ℓ, [d].
      input_sd: each feature's sd: one number, or [d].
    """
    ratio = (np.asarray(input_sd) / np.asarray(lengthscale)) ** 2
    share = (0.5 + ratio + np.sqrt(0.25 + ratio)) ** -0.5
    return float(n * amplitude**2 * np.prod(share))


def admissible_step(eigenvalues: Spectrum) -> float:
    """Richardson converges exactly when 0 < η < this (Theorem 3.1).

    Args:
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
    """
    return 2 / eigenvalues.high


def optimal_step(eigenvalues: Spectrum) -> float:
    """The constant step with the smallest contraction rate.

    Args:
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
    """
    return 2 / (eigenvalues.low + eigenvalues.high)


def contraction_rate(eigenvalues: Spectrum, step: float) -> float:
    """ρ, the largest size of 1 − ηλ: what each layer multiplies the error by.

    Args:
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      step: η, the same in every layer.
    """
    return max(abs(1 - step * eigenvalues.low), abs(1 - step * eigenvalues.high))


def sufficient_depth(eigenvalues: Spectrum, reduction: float) -> int:
    """A depth at which ρ^(L−1) ≤ `reduction` with the optimal step (Theorem 5.3).

    Args:
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      reduction: the factor to shrink the error by, between 0 and 1.
    """
    require(0 < reduction < 1, "the reduction must lie between 0 and 1")
    return 1 + int(np.ceil(eigenvalues.condition / 2 * np.log(1 / reduction)))


def richardson_errors(
    depth: ArrayLike, step: float, eigenvalues: Spectrum, k: ArrayLike, fit: float
) -> MomentErrors:
    """Bounds for `richardson` with a constant step.

    Args:
      depth: L, the number of layers with kernel attention.
      step: η, the same in every layer.
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      k: the prior variance of f at the query, which is α² for a stationary kernel.
      fit: √(yᵀA⁻¹y). It is about √n under the prior, and at most ‖y‖/σ.
    """
    t, rho = np.asarray(depth) - 1, contraction_rate(eigenvalues, step)
    factor = rho**t + eigenvalues.coupling * step * t * rho ** (t - 1)
    return MomentErrors(np.sqrt(k) * fit * factor, np.multiply(k, factor))


def _calibrated_errors(factor: NDArray, k: ArrayLike, fit: float) -> MomentErrors:
    """From ‖a − A⁻¹k‖_A ≤ factor · ‖A⁻¹k‖_A; the variance is second order in it."""
    return MomentErrors(np.sqrt(k) * fit * factor, np.multiply(k, factor**2))


def momentum_errors(
    depth: int, eigenvalues: Spectrum, k: ArrayLike, fit: float, nu: float = 1.0
) -> MomentErrors:
    """For `momentum`: the ν-method's polynomial, at its largest on the interval.

    Args:
      depth: L, the number of layers with kernel attention.
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      k: the prior variance of f at the query, which is α² for a stationary kernel.
      fit: √(yᵀA⁻¹y). It is about √n under the prior, and at most ‖y‖/σ.
      nu: ν of the schedule.
    """
    t, a, b = depth - 2, 2 * nu - 0.5, -0.5
    ends = 1 - 2 * np.array([eigenvalues.high, eigenvalues.low])
    turns = special.roots_jacobi(t - 1, a + 1, b + 1)[0] if t > 1 else ends
    values = special.eval_jacobi(t, a, b, np.append(ends, np.clip(turns, *ends)))
    return _calibrated_errors(
        abs(values).max() / special.eval_jacobi(t, a, b, 1), k, fit
    )


def conjugate_gradient_errors(
    depth: ArrayLike, eigenvalues: Spectrum, k: ArrayLike, fit: float
) -> MomentErrors:
    """For `conjugate_gradient`: Chebyshev's bound, in A's own condition number.

    Args:
      depth: L, the number of layers with kernel attention.
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      k: the prior variance of f at the query, which is α² for a stationary kernel.
      fit: √(yᵀA⁻¹y). It is about √n under the prior, and at most ‖y‖/σ.
    """
    root = np.sqrt(eigenvalues.condition)
    factor = 2 * ((root - 1) / (root + 1)) ** (np.asarray(depth) - 2)
    return _calibrated_errors(np.minimum(factor, 1), k, fit)


def newton_schulz_step(low: Any) -> tuple[Any, Any]:
    """For a spectrum from `low` to 1: its lower end after a step, and that step's gain.

    The gain takes both ends to the same value, about 6.75 `low` while that is small.

    Args:
      low: the lower end before the step, between 0 and 1.
    """
    gain = 3 / (1 + low**0.5 + low)
    return gain * low * (3 - gain * low) ** 2 / 4, gain


def newton_schulz_errors(
    depth: int, eigenvalues: Spectrum, k: ArrayLike, fit: float
) -> MomentErrors:
    """For `newton_schulz` in one span, with gains made for this spectrum of D⁻¹A.

    Args:
      depth: L, the number of layers with kernel attention.
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      k: the prior variance of f at the query, which is α² for a stationary kernel.
      fit: √(yᵀA⁻¹y). It is about √n under the prior, and at most ‖y‖/σ.
    """
    low = 1 / eigenvalues.condition
    for _ in range(depth - 2):
        low = min(newton_schulz_step(low)[0], 1)
    return MomentErrors(np.sqrt(k) * fit * (1 - low), np.multiply(k, 1 - low))


def newton_schulz_depth(eigenvalues: Spectrum, reduction: float) -> int:
    """The least depth at which ‖I − M‖ ≤ `reduction`. It grows like log n.

    Args:
      eigenvalues: an interval that holds the spectrum of the matrix that is solved.
      reduction: the error to reach, between 0 and 1.
    """
    require(0 < reduction < 1, "the reduction must lie between 0 and 1")
    require(
        0 < eigenvalues.low <= eigenvalues.high < np.inf,
        "the spectrum must be positive and finite",
    )
    low, gap = 1 / eigenvalues.condition, 1 - 1 / eigenvalues.condition
    depth = 2
    while gap > reduction or depth < 3:
        # Near 1 the gap is followed by its own bound, which keeps its digits.
        low, depth = newton_schulz_step(low)[0], depth + 1
        gap = 1 - low if gap > 1e-4 else gap**2 / 5
    return depth


def relu_head_errors(
    width: ArrayLike, mean_limit: float, variances: tuple[float, float]
) -> tuple[NDArray, NDArray]:
    """On the errors of ψ₁ and ψ₂ under `with_relu_head`. Both fall like 1/width².

    For bins within ±b, `total_variation`'s `logit_error` is b times the first, plus b²
    times the second.

    Args:
      width, mean_limit, variances: as given to `with_relu_head`.
    """
    width, (low, high) = np.asarray(width), variances
    # A chord of 1/τ is off by the squared step in τ^(−½), and one of t² by h²/4.
    reciprocal = ((low**-0.5 - high**-0.5) / (width - 2)) ** 2
    product = (6 / width) ** 2 / 16 / low
    return mean_limit * (reciprocal + product), reciprocal / 2


def total_variation(
    errors: MomentErrors,
    noise: float,
    bins: ArrayLike,
    span: float,
    outside: ArrayLike = 0.0,
    logit_error: float = 0.0,
) -> NDArray:
    """Theorem 4.1: the TV between the PPD and the bin head's density.

    It also bounds the TV to the truncated PPD, and the binned TV.

    Args:
      errors: from one of the functions above.
      noise: σ, the noise's sd.
      bins: C, the number of bins.
      span: b − a, the range that the bins cover.
      outside: the PPD's mass beyond that range.
      logit_error: the most that an MLP head changes a logit; 0 for the formula.
    """
    # τ ≥ σ², so τ_L ≥ least. If that is not positive, nothing can be said.
    least = noise**2 - errors.variance
    known = least > 0
    least = np.where(known, least, noise**2)
    moments = errors.mean / noise + np.log(noise**2 / least) / np.sqrt(np.e)
    binning = span / np.asarray(bins) / np.sqrt(least)
    inside = (2 * moments + binning) / np.sqrt(2 * np.pi) / (1 - np.asarray(outside))
    return np.where(known, np.minimum(inside + logit_error + outside, 1), 1)
