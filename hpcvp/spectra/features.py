"""A normalised spectrum as the search sees it: smoothed depths, their significance, and how crowded it is."""

import numpy as np

from hpcvp.physics.detection import BLUE_SIGMA, absorbing_regions, lsf_filter, significance
from hpcvp.physics.instrument import FWHM_PER_SIGMA, lsf_sigma_kms
from hpcvp.spectra.normalise import Normalised

# A second filter, this many times wider than the LSF, finds broad shallow lines. Below this depth they may be
# errors of the continuum.
_BROAD, _SHALLOWEST_BROAD = 3.0, 0.012
# Where the LSF is wider than this σ, in km/s, every line has its shape.
_LINES_UNRESOLVED_KMS = 25.0
# Lines are counted within this many km/s, or resolution elements, to each side.
_CROWD_KMS, _CROWD_FWHMS = 6000.0, 130


class Features:
    """``depth`` and ``noise`` are smoothed by the LSF; ``ratio`` is the significance in the better filter."""

    def __init__(self, spectrum: Normalised) -> None:
        self.spectrum, self.position = spectrum, spectrum.position
        sample = slice(None, None, 1 + len(spectrum.flux) // 200)
        sigmas = lsf_sigma_kms(spectrum.resolution[sample])
        self.sigma, self.sigma_pixels = float(np.median(sigmas)), float(np.median(sigmas / spectrum.width[sample]))
        valid, lsf = spectrum.error > 0, lsf_filter(self.sigma_pixels).astype(float)
        inner = slice(len(lsf) // 2, len(lsf) // 2 + len(valid))
        cover = np.convolve(valid, lsf)[inner]
        self.covered = cover > 0.4
        cover[~self.covered] = np.inf
        self.depth = np.convolve((1 - spectrum.flux) * valid, lsf)[inner] / cover
        self.noise = np.where(self.covered, np.sqrt(np.convolve(spectrum.error**2, lsf**2)[inner]) / cover, 1e3)
        self.ratio = self.depth / self.noise
        #: The equivalent width, in km/s, of an unresolved line for each unit of smoothed depth.
        self.width_per_depth = spectrum.width / (lsf**2).sum()
        if self.sigma < _LINES_UNRESOLVED_KMS:
            broad = significance(spectrum.flux, spectrum.error, _BROAD * self.sigma_pixels)
            # The broad filter would widen and join narrow features, so it speaks only where it sees more than they do.
            for first, stop in absorbing_regions(broad, 3.0):
                own, wide = self.ratio[first:stop], broad[first:stop]
                if own.max() < wide.max() < 3 * BLUE_SIGMA and self.depth[first:stop].max() > _SHALLOWEST_BROAD:
                    np.maximum(own, np.where(wide > 0.4 * wide.max(), wide, own), out=own)
        self.regions = absorbing_regions(self.ratio, BLUE_SIGMA)
        inner_ratio = self.ratio[1:-1]
        is_peak = (inner_ratio > BLUE_SIGMA) & (inner_ratio > self.ratio[:-2]) & (inner_ratio >= self.ratio[2:]) & (self.depth[1:-1] < 0.9)
        self._peaks = self.position[1:-1][is_peak]
        self.crowd_kms = max(_CROWD_KMS, _CROWD_FWHMS * FWHM_PER_SIGMA * self.sigma)

    def at(self, values: np.ndarray, position: np.ndarray, outside: float) -> np.ndarray:
        """One of the per-pixel arrays at other, ascending positions; ``outside`` where no pixel is near."""
        part = self.spectrum.between(position[0] - 5 * self.sigma, position[-1] + 5 * self.sigma)
        if part.stop - part.start < 2:
            return np.full(len(position), outside)
        return np.interp(position, self.position[part], values[part], outside, outside)

    def lines_between(self, low: float, high: float) -> int:
        """How many absorption lines lie between two positions."""
        first, stop = self._peaks.searchsorted((low, high))
        return int(stop - first)
