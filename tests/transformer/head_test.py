import jax
import numpy as np
import pytest
from scipy import special, stats

from ppd_icl import Mixture, Normal, bin_head

EDGES = np.linspace(-4, 4, 257)
head = jax.jit(bin_head)


def normal(mean, variance):
    return Normal(np.float32([mean]), np.float32([variance]))


def test_probabilities_are_the_softmax_of_psi():
    xi, mean, variance = (EDGES[1:] + EDGES[:-1]) / 2, 0.7, 0.3
    expected = special.softmax(mean / variance * xi - xi**2 / (2 * variance))
    np.testing.assert_allclose(
        head(normal(mean, variance), EDGES).probabilities[0], expected, atol=1e-7
    )


def test_a_narrow_prediction_keeps_its_sd():
    assert head(normal(2, 0.001), EDGES).variance[0] ** 0.5 == pytest.approx(
        0.032, abs=0.002
    )


def test_mass_outside_is_reported():
    assert head(normal(6, 0.04), EDGES).outside[0] == 1
    assert head(normal(3, 1), EDGES).outside[0] == pytest.approx(
        stats.norm.sf(1), rel=1e-4
    )


def test_a_mixture_mixes_probabilities_even_with_a_part_cut_off():
    parts = Normal(np.float32([[-1, 3.5]]), np.float32([[0.3, 1]]))
    cdf = 0.4 * stats.norm.cdf(EDGES, -1, 0.3**0.5) + 0.6 * stats.norm.cdf(
        EDGES, 3.5, 1
    )
    found = head(Mixture(np.float32([[0.4, 0.6]]), parts), EDGES).probabilities[0]
    np.testing.assert_allclose(found, np.diff(cdf) / np.ptp(cdf), atol=3e-6)
