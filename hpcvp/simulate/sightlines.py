"""Whole mock sightlines: a quasar, absorbers with their companions, unrelated lines, a forest, and defects."""

from typing import NamedTuple

import numpy as np

from hpcvp.physics.atomic import C_KMS, INTERLOPER, UNKNOWN, Transition, atomic_table, log_velocity
from hpcvp.physics.detection import significance
from hpcvp.physics.instrument import lsf_sigma_kms
from hpcvp.physics.profile import absorb
from hpcvp.physics.scene import COLUMN, B, V
from hpcvp.recipe import Recipe
from hpcvp.simulate.complexes import RATIOS, draw_clouds, draw_interlopers, noisy
from hpcvp.simulate.noise import unit_normals

# Lyα, NV, SiIV, CIV, CIII] and MgII: rest Å, and a typical peak over the continuum.
_EMISSION = ((1215.7, 1.8), (1240.1, 0.5), (1398.0, 0.25), (1549.1, 0.9), (1908.7, 0.35), (2798.8, 0.4))
_EMISSION_SIGMA_KMS = (1000.0, 2500.0)
# An echelle's orders leave a ripple of about this size and period.
_RIPPLE, _RIPPLE_KMS = 0.01, (2500.0, 5000.0)
_FOREST_LINES_PER_KMS, _FOREST_B = 1 / 300, (18.0, 45.0)
# Absorbers keep this far from the edges of the search, and those of one ion from each other, so that each is one.
_EDGE_KMS, _APART_KMS = 800.0, 1800.0
_GAP_KMS = (30.0, 400.0)


class TrueAbsorber(NamedTuple):
    """``clouds`` are rows of (c·ln(1 + z), b, 0, log N of each of ``ions``); the first ion leads."""

    ions: list[str]
    clouds: np.ndarray
    ew_rest: float
    significance: float  # of the weaker member, in σ


class MockSightline(NamedTuple):
    wavelength: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    continuum: np.ndarray
    z_qso: float
    absorbers: list[TrueAbsorber]


def doublet_strength(
    position: np.ndarray,
    width: np.ndarray,
    resolution: np.ndarray | float,
    pair: tuple[Transition, ...],
    clouds: np.ndarray,
) -> tuple[float, np.ndarray, slice]:
    """The strong member's rest equivalent width in Å, and the weak member's flux on the pixels of the slice
    returned.
    """
    reach = 150 + 5 * float(lsf_sigma_kms(np.min(resolution))) + 4 * clouds[:, B].max()
    fluxes, resolution = [], np.broadcast_to(resolution, position.shape)
    for line in pair:
        part = slice(
            *position.searchsorted(line.position + np.array([clouds[:, V].min() - reach, clouds[:, V].max() + reach]))
        )
        flux = (
            absorb(position[part], width[part], resolution[part], [line], [line.ion], clouds[:, : COLUMN + 1])
            if part.stop > part.start + 3
            else np.ones(part.stop - part.start)
        )
        fluxes.append((flux, part))
    return float((1 - fluxes[0][0]) @ width[fluxes[0][1]]) * pair[0].wavelength / C_KMS, *fluxes[1]


def draw_sightline(recipe: Recipe, rng: np.random.Generator) -> MockSightline:
    mock, instrument, table = recipe.mock, recipe.instrument, atomic_table()
    start, stop = log_velocity(np.array(mock.wavelength))
    position = np.arange(start, stop, instrument.pixel_kms)
    width, z_qso, snr = np.full(len(position), instrument.pixel_kms), rng.uniform(*mock.z_qso), rng.uniform(*mock.snr)
    quasar, flux, drawn = C_KMS * np.log1p(z_qso), np.ones(len(position)), []
    forest_end = min(INTERLOPER.position + quasar, position[-1])

    for lead, mean in mock.absorbers.items():
        ions, (blue, red), places = [lead, *RATIOS.get(lead, ())], table.doublet(lead), list[float]()
        low, high = (
            max(max(position[0], forest_end + 1500) - blue.position, 0) + _EDGE_KMS,
            min(position[-1] - red.position, quasar) - _EDGE_KMS,
        )
        for place in rng.uniform(low, high, rng.poisson(mean)) if high > low else ():
            if all(abs(place - other) > _APART_KMS for other in places):
                clouds = draw_clouds(ions, rng)
                clouds[:, V] += place
                flux *= absorb(
                    position,
                    width,
                    instrument.resolution,
                    [line for ion in ions for line in table.ions[ion]],
                    ions,
                    clouds,
                )
                places.append(place)
                drawn.append((ions, clouds))

    forest = draw_interlopers(
        rng.uniform(
            position[0],
            max(forest_end, position[0]),
            rng.poisson(max(forest_end - position[0], 0) * _FOREST_LINES_PER_KMS),
        ),
        0,
        rng,
    )
    forest[:, B], forest[:, -1] = (
        rng.uniform(*_FOREST_B, len(forest)),
        np.minimum(12.5 + rng.exponential(0.8, len(forest)), 17),
    )
    unrelated = np.concatenate(
        [forest, draw_interlopers(rng.uniform(position[0], position[-1], rng.poisson(mock.unrelated_lines)), 0, rng)]
    )
    if len(unrelated):
        flux *= absorb(position, width, instrument.resolution, [INTERLOPER], [UNKNOWN], unrelated)

    taps = np.array([mock.correlation, 1, mock.correlation]) / np.sqrt(1 + 2 * mock.correlation**2)
    flux, error = noisy(
        flux, snr, instrument.read_noise, np.convolve(unit_normals(rng, flux.shape), taps, "same").astype(np.float32)
    )
    spikes = rng.integers(len(flux), size=rng.poisson(mock.spikes))
    flux[spikes] += rng.uniform(6, 40, len(spikes)) / snr
    for start, length in zip(
        rng.uniform(position[0], position[-1], gaps := rng.poisson(mock.gaps)),
        rng.uniform(*_GAP_KMS, gaps),
        strict=True,
    ):
        flux[(position > start) & (position < start + length)] = error[
            (position > start) & (position < start + length)
        ] = 0

    absorbers = []
    for ions, clouds in drawn:
        ew_rest, weak, part = doublet_strength(position, width, instrument.resolution, table.ions[ions[0]][:2], clouds)
        sigmas = significance(
            weak,
            (error[part] > 0) * taps.sum() / snr,
            float(lsf_sigma_kms(instrument.resolution)) / instrument.pixel_kms,
        )
        absorbers.append(TrueAbsorber(ions, clouds, ew_rest, float(sigmas.max())))
    continuum = _continuum(position - quasar, rng)
    return MockSightline(
        np.exp(position / C_KMS),
        flux * continuum,
        error * continuum * rng.uniform(*mock.error_factor),
        continuum,
        z_qso,
        absorbers,
    )


def _continuum(rest: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A power law with emission lines and a ripple, at rest-frame positions."""
    lines = sum(
        peak
        * rng.uniform(0.5, 1.5)
        * np.exp(-0.5 * np.minimum(((rest - log_velocity(wavelength)) / rng.uniform(*_EMISSION_SIGMA_KMS)) ** 2, 100))
        for wavelength, peak in _EMISSION
    )
    ripple = 1 + _RIPPLE * np.sin(2 * np.pi * (rest / rng.uniform(*_RIPPLE_KMS) + rng.random()))
    return 100 * np.exp(rng.normal(-1.5, 0.5) * (rest - rest[0]) / C_KMS) * (1 + lines) * ripple
