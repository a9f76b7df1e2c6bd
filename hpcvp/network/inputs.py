"""What a network sees of a doublet.

Per-pixel errors give away the noiseless flux, so no network sees them: only the noise of the continuum, and
which pixels are missing.
"""

import math

import numpy as np

from hpcvp.jit import helper, kernel
from hpcvp.physics.detection import Finder, build_finder, continuum_level, take_pixels
from hpcvp.physics.instrument import lsf_sigma_kms
from hpcvp.physics.rebin import valid_pixels
from hpcvp.recipe import Recipe

#: For each member: depth over the doublet's size, apparent optical depth, and whether the pixel is missing.
CHANNELS = 6
#: The logarithms of the doublet's size and of the noise, each member's continuum error, and two
#: things that tell how saturated the doublet is: the excess of its blue member, and its area.
SCALARS = 6
# A pixel this many times noisier than the continuum says nothing.
_USELESS_NOISE = 5.0
#: Of one row of an input. None stands for any length.
Shape = tuple[int | None, ...]


def central_window(recipe: Recipe, velocity: np.ndarray) -> slice:
    """The pixels that any line of the prior can darken: a whole number of the convolutions' strides."""
    reach = 2.4 * recipe.prior.b[1] + 2 * float(lsf_sigma_kms(recipe.instrument.resolution))
    first, stop = np.searchsorted(velocity, [recipe.prior.v[0] - reach, recipe.prior.v[1] + reach])
    stride = math.prod(recipe.network.kernels)
    length = min(-(-(stop - first) // stride), len(velocity) // stride) * stride
    first = min(max(0, (first + stop - length) // 2), len(velocity) - length)
    return slice(int(first), int(first + length))


@helper
def _bridge(finder: Finder, member: int, first: int, stop: int, worst: float, out: np.ndarray) -> None:
    """Copy a member's depths to ``out``, with a straight line across missing pixels."""
    depth, variance = finder.depth[member, finder.margin :], finder.variance[member, finder.margin :]
    for pixel in range(first, stop):
        value, missing = depth[pixel], not 0 < variance[pixel] < worst
        if missing:
            left = right = pixel
            while left >= first and not 0 < variance[left] < worst:
                left -= 1
            while right < stop and not 0 < variance[right] < worst:
                right += 1
            before, after = depth[left] if left >= first else 0, depth[right] if right < stop else 0
            value = before + (after - before) * (pixel - left) / (right - left)
        out[pixel - first, member], out[pixel - first, 4 + member] = min(max(value, -1.0), 1.5), missing


@kernel
def _describe(
    finder: Finder, flux: np.ndarray, error: np.ndarray, first: int, pixels: np.ndarray, scalars: np.ndarray
) -> None:
    length = pixels.shape[1]
    for row in range(len(flux)):
        out, square, variance = pixels[row], 0.0, 0.0
        for member in range(2):
            take_pixels(finder, member, flux[row, member], error[row, member])
            noise, offset = continuum_level(finder, member, first, first + length)
            _bridge(finder, member, first, first + length, (_USELESS_NOISE * noise) ** 2, out)
            scalars[row, 2 + member] = min(max(50 * offset, -2.0), 2.0)
            variance = 0.5 * (variance + noise * noise) if variance > 0 and noise > 0 else variance + noise * noise
            for pixel in range(length):
                square += out[pixel, member] ** 2
        noise = math.sqrt(variance) if variance > 0 else 0.1
        size = math.sqrt(square) + 1e-6
        scalars[row, 0], scalars[row, 1] = math.log(size), math.log(noise) + 3.7
        excess = area = 0.0
        for pixel in range(length):
            both = out[pixel, 0] + out[pixel, 1]
            excess, area = excess + (out[pixel, 0] - out[pixel, 1]) * both, area + both * min(abs(both), 0.3)
        scalars[row, 4], scalars[row, 5] = math.asinh(12 * excess / size**2) - 1.5, 0.5 * area
        for pixel in range(length):
            for member in range(2):
                # −ln F, bent smoothly into a straight line where the flux is within the noise of zero.
                light = 1 - out[pixel, member]
                out[pixel, 2 + member] = -0.5 * math.log(
                    np.float32(0.5 * (light + math.sqrt(light * light + variance + 1e-4)))
                )
                out[pixel, member] *= 3 / size


class Encoder:
    """Turns flux and error, (n, 2, pixels) in float32 on the model's grid, into a network's inputs."""

    def __init__(self, recipe: Recipe, velocity: np.ndarray) -> None:
        self._whole = recipe.network.kind == "paper"
        self._window = slice(0, len(velocity)) if self._whole else central_window(recipe, velocity)
        self._finder = build_finder(len(velocity), 1.0)
        self._length = length = self._window.stop - self._window.start
        self.shapes: list[Shape] = [(length, 2)] if self._whole else [(length, CHANNELS), (SCALARS,)]

    def __call__(self, flux: np.ndarray, error: np.ndarray) -> list[np.ndarray]:
        if self._whole:
            return [np.ascontiguousarray(np.where(valid_pixels(flux, error), flux, 1).transpose(0, 2, 1))]
        pixels, scalars = (
            np.empty((len(flux), self._length, CHANNELS), np.float32),
            np.empty((len(flux), SCALARS), np.float32),
        )
        _describe(self._finder, flux, error, self._window.start, pixels, scalars)
        return [pixels, scalars]
