"""An independent, slow forward model: SciPy's Faddeeva function on a very fine grid."""

import numpy as np
from scipy.special import ndtr, wofz

C = 299792.458


def exact_flux(position, width, resolution, lines, clouds):
    """Flux in pixels at ``position`` (c·ln λ, km/s) from ``clouds`` of (v, log N, b) in each of ``lines``."""
    sigma = C / resolution / np.sqrt(8 * np.log(2))
    step = min(min(b for _, _, b in clouds) / 25, sigma / 6)
    reach = 7 * sigma + np.max(width)
    grid = np.arange(position[0] - reach, position[-1] + reach, step)
    tau = np.zeros_like(grid)
    for line in lines:
        for v, logn, b in clouds:
            a = 1e-13 * line.gamma * line.wavelength / (4 * np.pi * b)
            x = (grid - C * np.log(line.wavelength) - v) / b
            tau += 1.497364e-15 * 10**logn * line.f * line.wavelength / b * wofz(x + 1j * a).real
    light, flux = np.exp(-tau), []
    for centre, size in zip(position, np.broadcast_to(width, position.shape), strict=True):
        near = slice(*np.searchsorted(grid, [centre - reach, centre + reach]))
        offset = grid[near] - centre
        weight = ndtr((offset + size / 2) / sigma) - ndtr((offset - size / 2) / sigma)
        flux.append(weight @ light[near] / weight.sum())
    return np.array(flux)
