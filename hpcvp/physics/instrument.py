"""The spectrograph: its line-spread function (LSF), its pixels and its noise."""

import math
from dataclasses import dataclass

import numpy as np

from hpcvp.physics.atomic import C_KMS

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
#: Resolving powers outside this range are a slip, such as a FWHM in km/s given for R.
RESOLUTION_RANGE = (300.0, 1e6)
# A pixel this many times further from one neighbour than from the other borders a gap.
_GAP_RATIO = 1.5


@dataclass(frozen=True)
class Instrument:
    """A resolving power, and the even grid of pixels on which each member of a doublet is recorded."""

    resolution: float = 45000.0
    pixel_kms: float = C_KMS / 135000
    pixels: int = 226
    read_noise: float = 3.0

    @property
    def velocity(self) -> np.ndarray:
        """Pixel centres in km/s."""
        return (np.arange(self.pixels) - (self.pixels - 1) / 2) * self.pixel_kms


def lsf_sigma_kms(resolution: np.ndarray | float) -> np.ndarray:
    """The σ of a Gaussian LSF whose FWHM is c/R."""
    return C_KMS / FWHM_PER_SIGMA / np.asarray(resolution, float)


def pixel_widths(centres: np.ndarray) -> np.ndarray:
    """The widths of pixels with these ascending centres. A pixel beside a gap does not stretch across it."""
    steps = np.diff(centres)
    before, after = np.concatenate([steps[:1], steps]), np.concatenate([steps, steps[-1:]])
    nearer = np.minimum(before, after)
    return np.where(np.maximum(before, after) > _GAP_RATIO * nearer, nearer, (before + after) / 2)


def noise_terms(snr: np.ndarray | float, read_noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Poisson and read terms of the variance of normalised flux F: σ² = poisson·F + read.

    The continuum holds I = (S²/2)(1 + √(1 + 4·RN²/S²)) counts at signal-to-noise S (Churchill et al. 2015).
    """
    square = np.square(snr)
    counts = square / 2 * (1 + np.sqrt(1 + 4 * read_noise**2 / square))
    return 1 / counts, (read_noise / counts) ** 2
