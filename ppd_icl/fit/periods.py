"""Cycles in the labels: where to look for one, and whether one shows."""

import numpy as np
import scipy  # Its `signal` is slow to import, and loads on first use.
from numpy.typing import NDArray


def _without_trend(t: NDArray, y: NDArray) -> NDArray:
    """[targets, n], less a cubic."""
    targets = y.reshape(len(y), -1).T
    return np.array([a - np.polynomial.Polynomial.fit(t, a, 3)(t) for a in targets])


def _binned(t: NDArray, rests: NDArray, step: float) -> NDArray:
    places = np.round((t - t.min()) / step).astype(int)
    return np.array([np.bincount(places, rest) for rest in rests])


def _best_lag(binned: NDArray) -> int:
    """At which the series is most like itself, once it has first been unlike itself."""
    alike = sum(
        scipy.signal.correlate(a, a, method="fft")[len(a) - 1 :] for a in binned
    )
    first = int(np.argmax(alike < 0))
    return first + int(np.argmax(np.asarray(alike)[first:]))


def likely(t: NDArray, y: NDArray, count: int = 3) -> list[float]:
    """The periodogram's highest peaks; twice the first; and a longer lag that repeats.

    Rows are binned on a grid finer than they are, so gaps and uneven steps do no harm.
    """
    if len(times := np.unique(t)) < 5:
        return [float(np.ptp(t)) or 1.0]
    span, rests = np.ptp(t), _without_trend(t, y)
    spacing = max(float(np.median(np.diff(times))), span / 2**18)
    binned = _binned(t, rests, spacing / 4)
    frequency, powers = scipy.signal.periodogram(
        binned, 4 / spacing, nfft=8 * binned.shape[1]
    )
    power = powers.sum(0)
    peaks = scipy.signal.find_peaks(power)[0]
    peaks = peaks[(frequency[peaks] > 1.5 / span) & (frequency[peaks] < 0.5 / spacing)]
    highest = peaks[np.argsort(-power[peaks])[:count]]
    found = (1 / frequency[highest]).tolist() or [span / 4]
    lag = spacing * _best_lag(_binned(t, rests, spacing))
    # A pulse has many equal harmonics. On even steps, each fits as well as its period.
    orders = np.round(cycles := lag * frequency[highest]).astype(int)
    is_even = len(highest) > 2 and power[highest[2]] > power[highest[0]] / 2
    if is_even and orders.all() and np.allclose(cycles, orders, atol=0.1):
        return [lag, lag / int(np.gcd.reduce(orders))]
    return [*found, 2 * found[0]] + [lag] * int(1.5 * found[0] < lag < span / 1.5)


def shows(t: NDArray, y: NDArray, period: float) -> bool:
    """Whether rows that are next in phase are more alike than by chance, at 3 sd."""
    if len(np.unique(t)) < 5:
        return False
    rests = _without_trend(t, y)[:, np.argsort(t % period)]
    alike = np.sum(rests * np.roll(rests, 1, 1))
    return bool(alike > 3 * np.sum(rests**2) / rests.size**0.5)
