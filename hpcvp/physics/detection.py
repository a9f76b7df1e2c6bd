"""Line detection after Schneider et al. (1993): the LSF as a matched filter, and absorbing regions."""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.jit import helper, kernel
from hpcvp.physics.lanes import WIDTH, greatest, leading, load, padded, root, store, total, where_positive, zeros

#: A doublet needs this many σ in its blue member, and then this many in the red one at the same velocities.
BLUE_SIGMA, RED_SIGMA = 5.0, 3.0
#: An absorbing region ends where the significance falls to this.
EDGE_SIGMA = 1.0
_FILTER_REACH_SIGMAS = 3.5
_LARGEST = 3e38


class Finder(NamedTuple):
    """Working space for rows of ``pixels`` pixels. ``depth`` and ``variance`` begin with ``margin`` zeros."""

    pixels: int
    margin: int
    lsf: np.ndarray
    depth: np.ndarray
    variance: np.ndarray
    significance: np.ndarray
    inside: np.ndarray  # of an absorbing region that counts
    bounds: np.ndarray  # the first pixel inside, and the one after the last


def lsf_filter(sigma_pixels: float) -> np.ndarray:
    """A Gaussian sampled at the pixels, summing to 1."""
    margin = max(1, int(np.ceil(_FILTER_REACH_SIGMAS * sigma_pixels - 0.5)))
    weights = np.exp(-0.5 * (np.arange(-margin, margin + 1) / sigma_pixels) ** 2)
    return (weights / weights.sum()).astype(np.float32)


def build_finder(pixels: int, sigma_pixels: float, *, rows: int = 2) -> Finder:
    """A finder for an LSF whose σ is ``sigma_pixels``."""
    lsf = lsf_filter(sigma_pixels)
    shape = (rows, pixels + len(lsf))
    arrays = padded(shape), padded(shape), padded(shape), np.zeros(pixels, bool), np.zeros(2, np.int64)
    return Finder(pixels, len(lsf) // 2, lsf, *arrays)


@helper
def take_pixels(finder: Finder, row: int, flux: np.ndarray, error: np.ndarray) -> None:
    """Load one row. A pixel with error ≤ 0, or with a value that is not finite, gets no depth and no variance."""
    depth, variance = finder.depth[row, finder.margin :], finder.variance[row, finder.margin :]
    for pixel in range(finder.pixels):
        square = error[pixel] * error[pixel]
        valid = (error[pixel] > 0) & (square < np.float32(_LARGEST)) & (abs(flux[pixel]) < np.float32(_LARGEST))
        depth[pixel] = np.float32(1) - flux[pixel] if valid else np.float32(0)
        variance[pixel] = square if valid else np.float32(0)


@helper
def continuum_level(finder: Finder, row: int, first: int, stop: int) -> tuple[float, float]:
    """The noise and the mean depth of a loaded row's continuum: its pixels within 3σ of 1, outside [first, stop).

    A row with no continuum gets the noise of whatever pixels it has, and one with no pixels 0.
    """
    at = row * finder.depth.shape[1] + finder.margin
    for clipped in (True, False):
        count = weights = depths = zeros()
        for start, end in ((0, first if clipped else stop), (stop, finder.pixels)):
            for pixel in range(start, end, WIDTH):
                depth, variance = (
                    load(finder.depth, at + pixel),
                    leading(load(finder.variance, at + pixel), end - pixel),
                )
                test = 9.0 * variance - depth * depth if clipped else variance
                weight = where_positive(test, 1.0 / greatest(variance, 1e-30))
                count, weights, depths = count + weight * variance, weights + weight, depths + weight * depth
        if total(weights) > 0:
            return math.sqrt(total(count) / total(weights)), total(depths) / total(weights)
    return 0.0, 0.0


@helper
def filter_row(finder: Finder, row: int) -> None:
    """Fill a row of ``significance`` with w/σ_w = ΣP(1 − F)/√(ΣP²σ²)."""
    at = row * finder.depth.shape[1]
    for pixel in range(0, finder.pixels, WIDTH):
        signal = noise = zeros()
        for tap in range(len(finder.lsf)):
            weight = finder.lsf[tap]
            signal += weight * load(finder.depth, at + pixel + tap)
            noise += weight * weight * load(finder.variance, at + pixel + tap)
        ratio = where_positive(noise, signal / root(greatest(noise, 1e-37)))
        store(finder.significance, at + pixel, leading(ratio, finder.pixels - pixel))


@helper
def grow_region(significance: np.ndarray, variance: np.ndarray, seed: int, pixels: int) -> tuple[int, int]:
    """The absorbing region [first, stop) around a pixel. It crosses missing pixels, but does not end on one."""
    first = last = seed
    for direction in (-1, 1):
        pixel = seed + direction
        while 0 <= pixel < pixels and (significance[pixel] > EDGE_SIGMA or variance[pixel] == 0):
            if variance[pixel] > 0:
                first, last = min(first, pixel), max(last, pixel)
            pixel += direction
    return first, last + 1


@helper
def find_doublet(finder: Finder, blue_sigma: float, red_sigma: float) -> bool:
    """Whether the two loaded rows hold a doublet. The regions that count are marked in ``finder.inside``."""
    blue, red, variance = finder.significance[0], finder.significance[1], finder.variance[0, finder.margin :]
    for member in range(2):
        filter_row(finder, member)
    for pixel in range(finder.bounds[0], finder.bounds[1]):
        finder.inside[pixel] = False
    pixel, found, finder.bounds[0], finder.bounds[1] = 0, False, 0, 0
    while pixel < finder.pixels:
        if blue[np.uint64(pixel)] < blue_sigma:
            pixel += 1 if total(greatest(load(blue, pixel) - 0.999 * blue_sigma, 0.0)) > 0 else WIDTH
            continue
        first, pixel = grow_region(blue, variance, pixel, finder.pixels)
        confirmed = False
        for inner in range(first, pixel):
            confirmed |= red[inner] >= red_sigma
        if confirmed:
            for inner in range(first, pixel):
                finder.inside[inner] = True
            finder.bounds[0], finder.bounds[1], found = finder.bounds[0] if found else first, pixel, True
    return found


@kernel
def _filter_spectrum(finder: Finder, flux: np.ndarray, error: np.ndarray) -> None:
    take_pixels(finder, np.int64(0), flux, error)
    filter_row(finder, np.int64(0))


def significance(flux: np.ndarray, error: np.ndarray, sigma_pixels: float) -> np.ndarray:
    """How many σ of absorption a Gaussian filter finds at each pixel of a normalised spectrum."""
    finder = build_finder(len(flux), sigma_pixels, rows=1)
    _filter_spectrum(finder, np.ascontiguousarray(flux, np.float32), np.ascontiguousarray(error, np.float32))
    return finder.significance[0, : len(flux)]


def runs(mask: np.ndarray) -> np.ndarray:
    """The [first, stop) of each run of True, shape (n, 2)."""
    bounded = np.zeros(len(mask) + 2, bool)
    bounded[1:-1] = mask
    return np.flatnonzero(bounded[1:] != bounded[:-1]).reshape(-1, 2)


def absorbing_regions(ratio: np.ndarray, threshold: float) -> np.ndarray:
    """The [first, stop) of each stretch above EDGE_SIGMA in which ``ratio`` reaches ``threshold``."""
    regions = runs(ratio > EDGE_SIGMA)
    return regions[np.maximum.reduceat(ratio, regions[:, 0]) >= threshold] if len(regions) else regions


def apparent_optical_depth(flux: np.ndarray, error: np.ndarray) -> np.ndarray:
    """−ln F, with F floored at its error so that black pixels stay finite."""
    return -np.log(np.maximum(flux, error))


def optical_depth_quantiles(
    position: np.ndarray, width: np.ndarray, tau: np.ndarray, shares: list[float]
) -> np.ndarray:
    """The positions at which the summed optical depth first reaches these shares of its total."""
    summed = np.concatenate([[0], np.cumsum(tau * width)])
    edges = np.concatenate([position[:1] - width[:1] / 2, position + width / 2])
    if summed[-1] <= 0:
        return np.full(len(shares), np.nan)
    target = np.multiply(shares, summed[-1])
    after = np.searchsorted(np.maximum.accumulate(summed), target)
    share = (target - summed[after - 1]) / (summed[after] - summed[after - 1])
    return edges[after - 1] + share * (edges[after] - edges[after - 1])
