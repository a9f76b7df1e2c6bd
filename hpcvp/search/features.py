"""A normalised spectrum as the search sees it: smoothed depths, their significance, and how crowded it is."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpcvp.physics.detection import BLUE_SIGMA, absorbing_regions, lsf_filter, significance
from hpcvp.physics.instrument import FWHM_PER_SIGMA, lsf_sigma_kms
from hpcvp.spectra.noise import typical
from hpcvp.spectra.normalise import Normalised

# A second filter, this many times wider than the LSF, finds broad shallow lines. Below this depth they may be
# errors of the continuum.
_BROAD, _SHALLOWEST_BROAD = 3.0, 0.012
# Where the LSF is wider than this σ, in km/s, every line has its shape.
_LINES_UNRESOLVED_KMS = 25.0
# Lines are counted within this many km/s, or resolution elements, to each side.
_CROWD_KMS, _CROWD_FWHMS = 6000.0, 130
# A wide region counts as one line for every so many km/s.
_LINE_KMS = 80.0
# A depression shallower than this, over most of five blocks of this many km/s, is the continuum's and no line.
_UNDULATION_DEPTH, _UNDULATION_KMS = 0.05, 60.0


def _undulation(spectrum: Normalised) -> np.ndarray:
    """The depth of the shallow, broad dips that blaze and flat-field leave. Two of them would pass for a doublet."""
    size = max(8, round(_UNDULATION_KMS / spectrum.width[len(spectrum.width) // 2]))
    count = len(spectrum.flux) // size
    if count < 5:
        return np.zeros(1)
    means = ((1 - spectrum.flux) * (spectrum.error > 0))[: count * size].reshape(count, size).mean(axis=1)
    level = np.sort(sliding_window_view(means, 5), axis=1)[:, 2]
    return np.interp(
        np.arange(len(spectrum.flux)),
        (np.arange(len(level)) + 2.5) * size,
        level * ((level > 0) & (level < _UNDULATION_DEPTH)),
    )


class Features:
    """``depth`` and ``noise`` are smoothed by the LSF; ``ratio`` is the significance in the better filter."""

    def __init__(self, spectrum: Normalised) -> None:
        self.spectrum, self.position = spectrum, spectrum.position
        sigmas = lsf_sigma_kms(spectrum.resolution)
        self.sigma, self.sigma_pixels = typical(sigmas), typical(sigmas / spectrum.width)
        valid, lsf = spectrum.error > 0, lsf_filter(self.sigma_pixels).astype(float)
        inner = slice(len(lsf) // 2, len(lsf) // 2 + len(valid))
        cover = np.convolve(valid, lsf)[inner]
        self.covered = cover > 0.4
        cover[~self.covered] = np.inf
        flux = spectrum.flux + _undulation(spectrum) if self.sigma < _LINES_UNRESOLVED_KMS else spectrum.flux
        self.depth = np.convolve((1 - flux) * valid, lsf)[inner] / cover
        self.noise = np.where(self.covered, np.sqrt(np.convolve(spectrum.error**2, lsf**2)[inner]) / cover, 1e3)
        self.ratio = self.depth / self.noise
        #: The equivalent width, in km/s, of an unresolved line for each unit of smoothed depth.
        self.width_per_depth = spectrum.width / (lsf**2).sum()
        if self.sigma < _LINES_UNRESOLVED_KMS:
            broad = significance(flux, spectrum.error, _BROAD * self.sigma_pixels)
            # The broad filter would widen and join narrow features, so it speaks only where it sees more than they do.
            for first, stop in absorbing_regions(broad, 3.0):
                own, wide = self.ratio[first:stop], broad[first:stop]
                if own.max() < wide.max() < 3 * BLUE_SIGMA and self.depth[first:stop].max() > _SHALLOWEST_BROAD:
                    np.maximum(own, np.where(wide > 0.4 * wide.max(), wide, own), out=own)
        self.regions = absorbing_regions(self.ratio, BLUE_SIGMA)
        ends = self.position[self.regions - (0, 1)]
        self.lines = np.repeat(ends.mean(axis=1), 1 + (np.diff(ends)[:, 0] / (_LINE_KMS + 10 * self.sigma)).astype(int))
        self.line_counts = np.arange(len(self.lines) + 1.0)  # of unrelated lines, up to each of ``lines``
        self.crowd_kms = max(_CROWD_KMS, _CROWD_FWHMS * FWHM_PER_SIGMA * self.sigma)

    def at(self, values: np.ndarray, position: np.ndarray, outside: float) -> np.ndarray:
        """One of the per-pixel arrays at other, ascending positions; ``outside`` where no pixel is near."""
        part = self.spectrum.between(position[0] - 5 * self.sigma, position[-1] + 5 * self.sigma)
        if part.stop - part.start < 2:
            return np.full(len(position), outside)
        return np.interp(position, self.position[part], values[part], outside, outside)

    def lines_between(self, low: float, high: float) -> float:
        """How many absorption lines lie between two positions."""
        first, stop = self.lines.searchsorted((low, high))
        return float(self.line_counts[stop] - self.line_counts[first])

    def line_density(self, own: Sequence[np.ndarray]) -> float:
        """Unrelated lines to each km/s, near an absorber's ``own`` ranges of (low, high) and outside them.

        For each line that shows, one more is taken to be too weak to; and where none shows, there may still be one.
        """
        middle = float(np.mean(own))
        count = self.lines_between(middle - self.crowd_kms, middle + self.crowd_kms)
        count -= sum(self.lines_between(*ends) for ends in own)
        return (max(count, 0) + 1) / self.crowd_kms
