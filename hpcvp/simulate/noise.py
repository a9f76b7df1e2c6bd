"""Read noise and Poisson noise."""

import math

import numpy as np

from hpcvp.jit import helper, kernel


def unit_normals(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Gaussian deviates in float32, by Box and Muller's method: NumPy's SIMD functions make it the fastest."""
    count = math.prod(shape)
    half = (count + 1) // 2
    deviates = rng.bit_generator.random_raw(half).view(np.uint32).astype(np.float32)
    radius, angle = deviates[:half], deviates[half:]
    radius += 0.5
    radius *= 2.0**-32
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle *= 2 * np.pi * 2.0**-32
    cosine = np.cos(angle)
    np.sin(angle, out=angle)
    angle *= radius
    radius *= cosine
    return deviates[:count].reshape(shape)


@helper
def add_noise(depth: np.ndarray, poisson: float, read: float, flux: np.ndarray, error: np.ndarray) -> None:
    """Turn the unit deviates in ``flux`` into noisy flux, with σ² = poisson·F + read in ``error``."""
    for pixel in range(len(flux)):
        clean = max(np.float32(1) - depth[pixel], np.float32(0))
        # A black pixel without read noise must not look like a missing one.
        error[pixel] = np.sqrt(np.float32(poisson) * clean + np.float32(max(read, 1e-6 * poisson)))
        flux[pixel] = clean + error[pixel] * flux[pixel]


@kernel
def add_noise_to_spectrum(depth: np.ndarray, poisson: float, read: float, flux: np.ndarray, error: np.ndarray) -> None:
    """``add_noise``, for Python."""
    add_noise(depth, poisson, read, flux, error)
