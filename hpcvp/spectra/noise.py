"""How far a spectrum's errors are from its real scatter.

Two factors are measured in the continuum. The first compares single pixels, and judges the goodness of a fit.
The second compares sums over a line's width, which is what matters when rebinning has correlated the pixels,
and sets significance and intervals.
"""

import numpy as np

# The sums are this many resolution elements long.
_LINE_FWHMS, _LEAST_LINE_PIXELS = 2.5, 6
# A factor is measured over three chunks, each this many sums long: to about 3%.
_CHUNK_SUMS = 150
_CLIP_SIGMAS = 3.5
_CLIPPED_VARIANCE = 0.9939
# A chunk with few clean pixels leans on the whole spectrum, which counts for this many independent values.
_PRIOR_VALUES = 20


def line_pixels(fwhm_pixels: float) -> int:
    return max(_LEAST_LINE_PIXELS, round(_LINE_FWHMS * fwhm_pixels))


def line_deviates(flux: np.ndarray, error: np.ndarray, usable: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Differences between nearby sums of ``size`` usable pixels, in units of their stated error, and their places.

    Differences need no continuum, and lose nothing to one that has followed the noise.
    """
    step = max(1, size // 3)
    size = size // step * step
    lag, count = size // step + 1, len(flux) // step
    if count <= 2 * lag:
        return np.empty(0), np.empty(0, int)
    values = np.array([flux, error * error, usable])[:, : count * step] * usable[: count * step]
    steps = values.reshape(3, count, step) @ np.ones(step)
    light, variance, pixels = np.sum([steps[:, at : count + 2 - lag + at] for at in range(lag - 1)], axis=0)
    whole = np.flatnonzero((pixels[lag:] == size) & (pixels[:-lag] == size))
    return (light[whole + lag] - light[whole]) / np.sqrt(variance[whole + lag] + variance[whole]), whole * step + size


def robust_scale(deviates: np.ndarray) -> float:
    """The σ of the Gaussian with the same median size. NaN for too few values."""
    sizes = np.abs(deviates[:: 1 + len(deviates) // 4000])
    return 1.4826 * float(np.partition(sizes, len(sizes) // 2)[len(sizes) // 2]) if len(sizes) >= 10 else np.nan


def local_scale(
    deviates: np.ndarray, places: np.ndarray, pixels: int, size: int, *, per_value: float, prior: float
) -> np.ndarray:
    """The clipped r.m.s. of the ``deviates`` near each pixel. ``per_value`` of them make one independent value."""
    chunks = max(1, round(pixels / (_CHUNK_SUMS * size)))
    chunk, square = places * chunks // pixels, deviates * deviates
    overall = robust_scale(deviates)
    variance = np.full(chunks, (overall if overall > 0 else prior) ** 2)
    prior_variance, prior_count = variance[0] if chunks > 1 else prior**2, _PRIOR_VALUES * per_value
    for _ in range(3):
        kept = square < _CLIP_SIGMAS**2 * variance[chunk]
        summed, count = (
            np.convolve(np.bincount(chunk, values, chunks), [1, 1, 1])[1:-1] for values in (square * kept, kept)
        )
        variance = (summed / _CLIPPED_VARIANCE + prior_count * prior_variance) / (count + prior_count)
    return np.interp(np.arange(pixels), (np.arange(chunks) + 0.5) * pixels / chunks, np.sqrt(variance))


def typical(values: np.ndarray) -> float:
    """The median of about 500 of ``values``, spread evenly. NumPy's own takes longer to start than this to finish."""
    sample = np.sort(values[:: 1 + len(values) // 500])
    return float(sample[(len(sample) - 1) // 2] + sample[len(sample) // 2]) / 2
