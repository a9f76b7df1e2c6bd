"""Absorbers that owe nothing to hpcvp's prior or to its forward model: SciPy's ``wofz``, under a curved continuum."""

import csv
import functools
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.special import wofz

import hpcvp
from hpcvp.physics.atomic import C_KMS, atomic_table

SPECTRA = Path(__file__).parents[3] / "shared/spectra"
RESOLUTION, PIXEL_KMS, SAMPLES = 45000, 2.2, 11
Z = {"MgII": 1.0, "CIV": 2.0}


def fine_grid(low, high, rng):
    """Positions, as c·ln λ, at SAMPLES to a pixel."""
    return low + rng.uniform(0, PIXEL_KMS) + np.arange(int((high - low) / PIXEL_KMS) * SAMPLES) * PIXEL_KMS / SAMPLES


def optical_depth(position, lines, clouds, *, isotopes=False):
    """Of ``clouds``, rows of (v, b, log N), in ``lines``."""
    tau = np.zeros(len(position))
    for line in (part for whole in lines for part in whole.resolved(np.inf if isotopes else RESOLUTION)):
        for v, b, logn in clouds:
            peak = 1.497364e-15 * 10**logn * line.f * line.wavelength / b
            a = 1e-13 * line.gamma * line.wavelength / (4 * np.pi * b)
            reach, centre = b * np.sqrt(25 + peak * a / 3e-5), line.position + v
            near = slice(*position.searchsorted([centre - reach, centre + reach]))
            tau[near] += peak * wofz((position[near] - centre) / b + 1j * a).real
    return tau


def spectrum_of(fine, tau, snr, rng, z=0.0):
    """Through the LSF and the pixels, under a curved continuum, with noise."""
    sigma = C_KMS / RESOLUTION / 2.35482 / PIXEL_KMS * SAMPLES
    light = uniform_filter1d(gaussian_filter1d(np.exp(-tau), sigma), SAMPLES)[SAMPLES // 2 :: SAMPLES]
    position, x = fine[SAMPLES // 2 :: SAMPLES], np.linspace(-1, 1, len(light))
    continuum = 1 + rng.normal(0, 0.1) * x + rng.normal(0, 0.1) * x**2
    continuum *= 1 + 0.03 * np.sin(2 * np.pi * position / rng.uniform(4000, 12000) + rng.uniform(0, 7))
    error = continuum * np.sqrt(0.8 * light + 0.2) / snr
    flux = continuum * light + error * rng.standard_normal(len(x))
    return hpcvp.Spectrum.from_arrays(np.exp(position / C_KMS) * (1 + z), flux, error, RESOLUTION)


def observe(clouds, snr, rng, *, isotopes=False):
    """A spectrum of one absorber's ``clouds``: for each ion, the lead first, rows of (v, b, log N)."""
    lead = next(iter(clouds))
    low, high = (2300, 2900) if lead == "MgII" else (1300, 1600)
    lines = {
        ion: [line for line in atomic_table().ions[ion] if low < line.wavelength < high and line.f > 1e-3]
        for ion in clouds
    }
    places = [line.position for own in lines.values() for line in own]
    fine = fine_grid(min(places) - 3000, max(places) + 3000, rng)
    tau = sum(optical_depth(fine, own, clouds[ion], isotopes=isotopes) for ion, own in lines.items())
    return spectrum_of(fine, tau, snr, rng, Z[lead])


@functools.cache
def _published_models():
    """PG 0117+213's fits that have MgII, and those of HE 0515−4414 in stretches of 150 km/s."""
    fits = defaultdict(lambda: defaultdict(list))
    with (SPECTRA / "published-components.csv").open() as file:
        for row in csv.DictReader(line for line in file if not line.startswith("#")):
            v = C_KMS * np.log1p(float(row["z"]))
            stretch = v // 150 if row["fit"].startswith("HE") else 0
            fits[row["fit"], stretch][row["ion"]].append((v, max(float(row["b"]), 0.5), float(row["logn"])))
    models = [{ion: np.array(fit[ion]) for ion in ("MgII", "FeII", "MgI") if ion in fit} for fit in fits.values()]
    return [model for model in models if len(model.get("MgII", ())) >= 5]


def published(rng):
    model = _published_models()[rng.integers(len(_published_models()))]
    centre = model["MgII"][model["MgII"][:, 2].argmax(), 0]
    return {ion: rows - (centre, 0, 0) for ion, rows in model.items()}


def with_companions(v, b, logn, ratios, rng):
    """``ratios`` gives each ion's mean log ratio to the lead, the spread of that mean, and the clouds' scatter."""
    return {
        ion: np.column_stack([v, b, logn + rng.normal(mean, spread) + rng.normal(0, scatter, len(v))])
        for ion, (mean, spread, scatter) in ratios.items()
    }


LOW_IONS = {"MgII": (0, 0, 0), "FeII": (-0.35, 0.15, 0.35), "MgI": (-1.9, 0.15, 0.25), "MnII": (-2.3, 0.15, 0.25)}


def black_core(rng):
    count = rng.integers(8, 21)
    v, b = rng.normal(0, rng.uniform(25, 70), count), (6 * rng.lognormal(0, 0.45, count)).clip(1.5, 20)
    logn, core = rng.uniform(11.8, 13.8, count), np.argsort(abs(v))[: rng.integers(2, 5)]
    logn[core] = rng.uniform(13.8, 15.0, len(core))
    return with_companions(v, b, logn, LOW_IONS, rng)


def ten_clouds(rng):
    """With the columns of Churchill et al. 2020, up to log N = 14.5."""
    logn = 12.0 - np.log10(1 - rng.random(10) * (1 - 10 ** (-0.45 * 2.5))) / 0.45
    v, b = rng.normal(0, 50, 10), (5.7 * rng.lognormal(0, 0.5, 10)).clip(1.5, 20)
    return with_companions(v, b, logn, {ion: LOW_IONS[ion] for ion in ("MgII", "FeII", "MgI")}, rng)


def high_ions(rng):
    count = rng.integers(1, 9)
    kelvin, turbulence = 10 ** rng.uniform(4, 5, count), 7 * rng.lognormal(0, 0.5, count)
    ratios = {"CIV": (0, 0, 0), "SiIV": (-0.9, 0.3, 0.3)}
    clouds = with_companions(rng.normal(0, 45, count), turbulence, rng.uniform(12.5, 14.3, count), ratios, rng)
    for ion, rows in clouds.items():
        rows[:, 1] = np.sqrt(turbulence**2 + 0.12895**2 * kelvin / atomic_table().ions[ion][0].mass)
    return clouds


FAMILIES = {family.__name__: family for family in (published, black_core, high_ions, ten_clouds)}


def mock(family, number, seed=0):
    """The clouds, the spectrum at S/N 20 to 80, and the options with which to fit it."""
    rng = np.random.default_rng([seed, list(FAMILIES).index(family), number])
    clouds = FAMILIES[family](rng)
    lead, rows = next(iter(clouds.items()))
    z = (1 + Z[lead]) * np.exp(rows[rows[:, 2].argmax(), 0] / C_KMS) - 1
    return clouds, observe(clouds, rng.uniform(20, 80), rng), {"z": z, "ion": lead}
