"""The exact GP in long doubles: an oracle that shares no code with the solvers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# On some platforms a long double is only a double.
IS_PRECISE = bool(np.finfo(np.longdouble).eps < np.finfo(float).eps)

_OF_DISTANCE = {
    "rbf": lambda r2: np.exp(-r2 / 2),
    "matern32": lambda r2: (1 + np.sqrt(3 * r2)) * np.exp(-np.sqrt(3 * r2)),
    "matern52": lambda r2: (
        (1 + np.sqrt(5 * r2) + 5 * r2 / 3) * np.exp(-np.sqrt(5 * r2))
    ),
}


class Hyperparameters(NamedTuple):
    kernel: str
    lengthscale: float
    amplitude: float
    noise: float


def _covariance(setting: Hyperparameters, x: NDArray) -> NDArray:
    x = x / np.longdouble(setting.lengthscale)
    function = _OF_DISTANCE.get(setting.kernel)
    values = function(np.sum((x[:, None] - x[None]) ** 2, -1)) if function else x @ x.T
    return np.longdouble(setting.amplitude) ** 2 * values


def posterior(
    setting: Hyperparameters, x: ArrayLike, y: ArrayLike, queries: ArrayLike
) -> tuple[NDArray, ...]:
    """The mean and variance of f, and log p(y) up to a constant."""
    y = np.asarray(y, np.longdouble)
    n = len(y)
    joint = _covariance(setting, np.vstack([x, queries]).astype(np.longdouble))
    rows = np.vstack([joint[:, :n], y])
    rows[:n] += np.longdouble(setting.noise) ** 2 * np.eye(n)
    # Cholesky's recurrence also whitens the rows below the factor: each k, and y.
    for j in range(n):
        rows[j:, j] -= rows[j:, :j] @ rows[j, :j]
        rows[j:, j] /= np.sqrt(rows[j, j])
    w, u = rows[n:-1], rows[-1]
    evidence = -u @ u / 2 - np.log(np.diag(rows)).sum()
    return w @ u, np.diag(joint)[n:] - np.sum(w**2, 1), evidence


def moments(
    settings: list[Hyperparameters],
    x: ArrayLike,
    y: ArrayLike,
    queries: ArrayLike,
    latent: bool = False,
    log: bool = False,
) -> tuple[NDArray, NDArray]:
    """The predictive mean and variance, with a prior mean of 0 and equal prior odds."""
    y = np.log(np.asarray(y, np.longdouble)) if log else y
    parts = (posterior(setting, x, y, queries) for setting in settings)
    mean, variance, evidence = map(np.array, zip(*parts, strict=True))
    if not latent:
        variance += np.array([[s.noise] for s in settings], np.longdouble) ** 2
    if log:
        mean = np.exp(mean + variance / 2)
        variance = np.expm1(variance) * mean**2
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    return weights @ mean, weights @ (variance + (mean - weights @ mean) ** 2)
