"""Completeness: how many doublets, injected into a sightline's own spectra, the search finds again."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hpcvp.analysis.absorber import Settings
from hpcvp.analysis.sightline import Prepared
from hpcvp.analysis.together import fit_together
from hpcvp.physics.atomic import C_KMS, log_velocity
from hpcvp.physics.detection import BLUE_SIGMA
from hpcvp.physics.instrument import pixel_widths
from hpcvp.physics.profile import absorb
from hpcvp.physics.scene import COLUMN, V
from hpcvp.search.candidates import Absorber
from hpcvp.search.features import Features
from hpcvp.search.owners import SELECT_KMS
from hpcvp.simulate.complexes import RATIOS, draw_clouds
from hpcvp.simulate.sightlines import doublet_strength
from hpcvp.spectra.spectrum import Spectrum
from hpcvp.store.records import Injection

# Several go in at once, but so sparsely that they neither meet nor make the spectrum look crowded.
_KMS_EACH, _APART_KMS = 25_000.0, 3000.0
# Half of the single clouds are made up to this many dex thinner, to reach the limit of the best spectra. Real
# absorbers that weak are single too, and a thinned complex would be harder to find than they are.
_THINNER_DEX = 1.3


def inject_doublets(prepared: Prepared, spectra: Sequence[Spectrum], count: int, settings: Settings) -> list[Injection]:
    """One row for each of ``count`` absorbers of each searched ion, placed evenly in redshift along its path."""
    rng, rows = np.random.default_rng([settings.seed, zlib.crc32(prepared.sightline.name.encode(errors="replace"))]), []
    (real, paths), whole = prepared.found, prepared.whole.spectrum
    for lead, path in paths.items():
        ions, lengths = [lead, *RATIOS.get(lead, ())], path[:, 1] - path[:, 0]
        lines = [line for ion in ions for line in prepared.table.ions[ion]]
        steps = rng.choice(len(path), count, p=lengths / lengths.sum()) if len(path) else np.empty(0, int)
        waiting = list(zip(steps, C_KMS * np.log1p(rng.uniform(path[steps, 0], path[steps, 1])), strict=True))
        most = 1 + np.sum(C_KMS * lengths / (1 + path[:, 0])) // _KMS_EACH
        while waiting:
            batch, later = list[tuple[int, np.ndarray]](), []
            for step, place in waiting:
                if len(batch) >= most or any(abs(place - clouds[0, V]) < _APART_KMS for _, clouds in batch):
                    later.append((step, place))
                    continue
                clouds = draw_clouds(ions, rng)
                clouds[:, V] += place
                clouds[:, COLUMN:] -= max(rng.uniform(-_THINNER_DEX, _THINNER_DEX), 0) * (len(clouds) == 1)
                batch.append((step, clouds))
            waiting, all_clouds = later, np.concatenate([clouds for _, clouds in batch])
            changed = [
                spectrum.changed(partial(_absorbed, prepared, number, lines, ions, all_clouds, rng))
                for number, spectrum in enumerate(spectra)
            ]
            # As for the catalogue, the fit must bear out what the search finds. That does not depend on the method.
            again, is_near = Prepared(prepared.sightline, changed, prepared.table), partial(_is_near, lead, all_clouds)
            found = [each for each, _ in fit_together(again, replace(settings, method="fit", also=()), is_near)]
            for step, clouds in batch:
                low, high = clouds[:, V].min() - SELECT_KMS, clouds[:, V].max() + SELECT_KMS
                # One that lands on a real absorber would be found whatever its strength, and so tells nothing.
                if not any(each.ion == lead and each.ranges.min() < high and each.ranges.max() > low for each in real):
                    doublet, z = prepared.table.ions[lead][:2], np.expm1(np.median(clouds[:, V]) / C_KMS)
                    width = doublet_strength(whole.position, whole.width, whole.resolution, doublet, clouds)[0]
                    recovered = any(each.ranges.min() < high and each.ranges.max() > low for each in found)
                    rows.append(Injection(prepared.sightline.name, lead, z, width, path[step, 2], recovered))
    return rows


def _is_near(lead: str, clouds: np.ndarray, absorber: Absorber) -> bool:
    inside = (clouds[:, V] > absorber.ranges.min() - SELECT_KMS) & (clouds[:, V] < absorber.ranges.max() + SELECT_KMS)
    return absorber.ion == lead and bool(inside.any())


def _absorbed(
    prepared: Prepared,
    number: int,
    lines: list,
    ions: list[str],
    clouds: np.ndarray,
    rng: np.random.Generator,
    spectrum: Spectrum,
) -> Spectrum:
    """The spectrum seen through more gas, with the noise and the errors that a real line there would have."""
    if number not in prepared.files or spectrum.resolution is None:
        return spectrum
    position = log_velocity(spectrum.wavelength) + prepared.offsets[number]
    light = np.minimum(absorb(position, pixel_widths(position), spectrum.resolution, lines, ions, clouds), 1)
    features = prepared.files[number]
    variance = 1 - _photon_share(features) * (1 - light)
    noise = spectrum.error * np.interp(position, features.position, features.spectrum.noise_pixel)
    noise *= np.sqrt(variance - light**2) * rng.standard_normal(len(light))
    return replace(spectrum, flux=spectrum.flux * light + noise, error=spectrum.error * np.sqrt(variance))


def _photon_share(features: Features) -> float:
    """The share of the variance that the quasar's own light makes, from how the errors fall in real lines.

    Without any, it is taken as a half. It is kept under 0.95, so that no error becomes zero.
    """
    variance, valid = features.spectrum.error**2, features.spectrum.error > 0
    inside, clear = valid & (features.ratio > BLUE_SIGMA), valid & (features.ratio < 1)
    if not clear.any():
        return 0.5
    fall = 1 - variance[inside] / np.interp(features.position[inside], features.position[clear], variance[clear])
    depth = features.depth[inside].clip(0, 1)
    return float(np.clip((depth @ fall + 0.05) / (depth @ depth + 0.1), 0, 0.95))
