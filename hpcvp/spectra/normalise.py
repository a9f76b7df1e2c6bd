"""From a spectrum to what the search and the fit use: normalised flux, with calibrated errors and no spikes."""

from dataclasses import dataclass, replace

import numpy as np

from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, log_velocity
from hpcvp.physics.detection import runs
from hpcvp.physics.instrument import pixel_widths
from hpcvp.spectra import noise
from hpcvp.spectra.continuum import find_continuum
from hpcvp.spectra.spectrum import Spectrum

SPIKE_SIGMAS, _SPIKE_EDGE_SIGMAS = 4.5, 2.0
# Errors further than this factor from the scatter are not errors at all.
_WORST_FACTOR = 12.0
# Below this S/N a pixel has no continuum to speak of.
_LEAST_SNR = 0.2
_LEAST_PIXELS = 20
# Black cores scatter about a zero level that may be off, but flux clearly below this is a defect.
_LOWEST_FLUX = -0.2


@dataclass(frozen=True)
class Normalised:
    """``position`` is observed ``log_velocity``.

    ``error`` is scaled by ``noise_line``, and 0 where there are no data.
    """

    position: np.ndarray
    width: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    resolution: np.ndarray
    continuum: np.ndarray
    noise_pixel: np.ndarray
    noise_line: np.ndarray
    name: str

    def shifted(self, kms: float) -> "Normalised":
        return replace(self, position=self.position + kms)

    def between(self, low: float, high: float) -> slice:
        """The pixels at positions from ``low`` to ``high``."""
        return slice(*self.position.searchsorted((low, high)).tolist())


def normalise(spectrum: Spectrum) -> Normalised:
    """Fit the continuum, calibrate the noise, and mask upward spikes."""
    if spectrum.resolution is None:
        raise InputError(f"{spectrum.name}: does not state its resolution; give the resolving power with --resolution")
    valid = spectrum.error > 0
    if valid.sum() < _LEAST_PIXELS:
        raise InputError(f"{spectrum.name}: has only {valid.sum()} valid pixels; a fit needs at least {_LEAST_PIXELS}")
    position = log_velocity(spectrum.wavelength)
    width, unit = pixel_widths(position), noise.typical(spectrum.error[valid])
    size = noise.line_pixels(C_KMS / noise.typical(spectrum.resolution * width))
    flux, error = spectrum.flux / unit, np.where(spectrum.error < 1e12 * unit, spectrum.error / unit, 0)
    valid = error > 0

    rough = noise.robust_scale(noise.line_deviates(flux, error, valid, size)[0])
    rough = rough if 1 / _WORST_FACTOR < rough < np.inf else 1.0
    continuum, absorbed = find_continuum(position, width, flux, rough * error * ~_towering(flux, error * rough))
    valid &= continuum > _LEAST_SNR * rough * error
    if valid.sum() < _LEAST_PIXELS:
        raise InputError(f"{spectrum.name}: shows no continuum above its errors; check its columns, or leave it out")
    scale = np.divide(1, continuum, out=np.zeros_like(continuum), where=valid)
    flux, error = np.where(valid, flux * scale, 1), error * scale

    deviates = np.divide(flux - 1, error, out=np.zeros_like(flux), where=valid)
    clean = np.flatnonzero(valid & ~absorbed)
    overall = noise.robust_scale(deviates[clean])
    if overall > _WORST_FACTOR or (1e-3 < overall < 1 / _WORST_FACTOR and error[clean].mean() > 0.2):
        raise InputError(
            f"{spectrum.name}: its flux scatters by {overall:.2g} times its errors; if that column is a variance or an "
            "inverse variance, say so with --columns 1,2,var:3 or 1,2,ivar:3"
        )
    if not overall > 1 / _WORST_FACTOR:  # a noiseless simulation, or too few pixels: the errors are all there is
        per_pixel = per_line = np.ones(len(flux))
    else:
        per_pixel = noise.local_scale(deviates[clean], clean, len(flux), size, per_value=1, prior=overall)
        valid &= ~_spikes(deviates / per_pixel) & (flux > _LOWEST_FLUX - SPIKE_SIGMAS * error * per_pixel)
        sums, places = noise.line_deviates(flux, error, valid & ~absorbed, size)
        per_line = noise.local_scale(sums, places, len(flux), size, per_value=4, prior=overall)
    error = np.where(valid, error * per_line, 0)
    return _with_gaps_marked(
        Normalised(
            position, width, flux, error, spectrum.resolution, continuum * unit, per_pixel, per_line, spectrum.name
        ),
        size,
    )


def _with_gaps_marked(spectrum: Normalised, most: int) -> Normalised:
    """With up to ``most`` pixels without data at each side of a gap, so that nothing is carried across it."""
    position, width = spectrum.position, spectrum.width
    sizes = np.maximum(width[1:], width[:-1])
    missing = np.rint(np.diff(position) / sizes).astype(int) - 1
    if not (gaps := np.flatnonzero(missing > 0)).size:
        return spectrum
    counts = np.minimum(missing[gaps], 2 * most)
    before = np.repeat(gaps, counts)
    number = np.arange(len(before)) - np.repeat(np.cumsum(counts) - counts, counts)
    number += (missing[before] - 2 * most).clip(0) * (number >= most)
    added = {
        "flux": 1.0,
        "error": 0.0,
        "position": position[before] + np.diff(position)[before] * (number + 1) / (missing[before] + 1),
    }
    arrays = {name: values for name, values in vars(spectrum).items() if name != "name"}
    return Normalised(
        name=spectrum.name,
        **{name: np.insert(values, before + 1, added.get(name, values[before])) for name, values in arrays.items()},
    )


def _towering(flux: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Pixels far above the spectrum three pixels to either side, which would pull up the continuum."""
    towering = np.zeros(len(flux), bool)
    towering[3:-3] = flux[3:-3] - np.maximum(flux[:-6], flux[6:]) > SPIKE_SIGMAS * error[3:-3]
    return towering


def _spikes(deviates: np.ndarray) -> np.ndarray:
    """Runs of pixels above the continuum that reach SPIKE_SIGMAS. Negative flux is data, and stays."""
    spikes, high = np.zeros(len(deviates), bool), runs(deviates > _SPIKE_EDGE_SIGMAS)
    for first, stop in high[np.maximum.reduceat(deviates, high[:, 0]) > SPIKE_SIGMAS] if len(high) else ():
        spikes[first:stop] = True
    return spikes
