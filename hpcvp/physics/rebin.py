"""Flux-conserving rebinning."""

import numpy as np

from hpcvp.physics.instrument import pixel_widths

# A new pixel that valid old ones cover less than this is missing.
_LEAST_COVER = 0.5


def valid_pixels(flux: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Where there are data: a finite flux with a finite, positive error."""
    return (error > 0) & np.isfinite(error) & np.isfinite(flux)


def _edges(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's two edges: halfway to its neighbours, except across a gap."""
    steps = centres[1:] - centres[:-1]
    if steps.max() < 1.5 * steps.min():  # no gap, as is usual
        edges = np.concatenate([centres[:1] - steps[0] / 2, centres[:-1] + steps / 2, centres[-1:] + steps[-1] / 2])
        return edges[:-1], edges[1:]
    width = pixel_widths(centres)
    below, above = np.concatenate([steps[:1], steps]), np.concatenate([steps, steps[-1:]])
    return centres - np.where(below > 1.5 * width, width, below) / 2, centres + np.where(
        above > 1.5 * width, width, above
    ) / 2


def rebin(old: np.ndarray, flux: np.ndarray, error: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flux and error, shape (..., len(old)), on pixels centred at ``new``. Missing pixels get flux 1, error 0.

    Each new pixel is the mean of the old ones weighted by overlap. Its error keeps the information per km/s,
    so sums over a line have the right variance although neighbours now share noise.
    """
    (old_low, old_high), (new_low, new_high) = _edges(old), _edges(new)
    first = np.searchsorted(old_high, new_low)
    most = int((np.searchsorted(old_low, new_high) - first).max())
    valid = valid_pixels(flux, error)
    flux, density = np.where(valid, flux, 0), np.where(valid, error, 0) ** 2 * (old_high - old_low).astype(error.dtype)
    cover, light, variance = np.zeros((3, *flux.shape[:-1], len(new)), flux.dtype)
    for step in range(most):
        index = np.minimum(first + step, len(old) - 1)
        low, high = np.maximum(old_low[index], new_low), np.minimum(old_high[index], new_high)
        overlap = np.where(first + step < len(old), np.maximum(high - low, 0), 0).astype(flux.dtype)
        cover += valid[..., index] * overlap
        light += flux[..., index] * overlap
        variance += density[..., index] * overlap
    covered = cover >= _LEAST_COVER * (new_high - new_low)
    cover[~covered] = 1
    return np.where(covered, light / cover, 1), np.where(covered, np.sqrt(variance) / cover, 0)
