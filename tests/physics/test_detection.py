import numpy as np
import pytest

from hpcvp.physics.detection import absorbing_regions, optical_depth_quantiles, significance
from hpcvp.physics.instrument import noise_terms, pixel_widths
from hpcvp.physics.rebin import rebin


def test_significance_is_schneiders_ratio():
    rng = np.random.default_rng(0)
    flux, error, lsf = (
        rng.normal(1, 0.1, 300),
        rng.uniform(0.05, 0.2, 300),
        np.exp(-0.5 * (np.arange(-4, 5) / 1.27) ** 2),
    )
    expected = np.convolve(1 - flux, lsf, "same") / np.sqrt(np.convolve(error**2, lsf**2, "same"))
    assert significance(flux, error, 1.27) == pytest.approx(expected, abs=1e-4)


def test_a_region_needs_its_threshold_and_ends_at_one_sigma():
    assert absorbing_regions(np.array([0, 2, 4, 2, 0, 1.5, 6, 3, 0.5]), 5).tolist() == [[5, 8]]


def test_the_median_halves_the_optical_depth():
    assert optical_depth_quantiles(np.arange(4.0), np.ones(4), np.array([1.0, 0, 1, 2]), [0.5]) == pytest.approx(2.5)


def test_the_continuum_has_the_signal_to_noise_that_was_asked_for():
    assert np.sqrt(sum(noise_terms(np.array([9.0, 90]), 3))) == pytest.approx([1 / 9, 1 / 90])


def test_rebinning_conserves_absorption_and_information():
    old, new = np.cumsum(np.random.default_rng(1).uniform(1.0, 1.3, 400)) - 230, np.arange(-150, 150, 2.22)
    flux, error = 1 - 0.7 * np.exp(-0.5 * (old / 6) ** 2), np.full(400, 0.02)
    rebinned, errors = rebin(old, flux, error, new)
    assert 2.22 * np.sum(1 - rebinned) == pytest.approx((1 - flux) @ pixel_widths(old), rel=1e-6)
    assert np.mean(errors) == pytest.approx(0.02 * np.sqrt(1.15 / 2.22), rel=0.01)
    error[abs(old) < 10] = 0
    assert not rebin(old, flux, error, new)[1][abs(new) < 8].any()
