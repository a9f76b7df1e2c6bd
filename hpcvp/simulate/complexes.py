"""Absorbers of many clouds, with the statistics of real MgII systems (Churchill et al. 2020)."""

from collections.abc import Sequence

import numpy as np

from hpcvp.physics.atomic import C_KMS, INTERLOPER, UNKNOWN, Transition, atomic_table
from hpcvp.physics.instrument import Instrument, noise_terms
from hpcvp.physics.profile import absorb
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, Observation, Stretch, V
from hpcvp.physics.voigt import OPACITY
from hpcvp.recipe import Recipe
from hpcvp.simulate.noise import add_noise_to_spectrum, unit_normals

#: Each lead ion's companions, with the median and the scatter of their log column ratio to it.
RATIOS = {
    "MgII": {"FeII": (-0.33, 0.4), "MgI": (-1.8, 0.25), "MnII": (-2.2, 0.25), "SiII": (0.1, 0.3), "AlII": (-1.0, 0.3)},
    "CIV": {"SiIV": (-0.9, 0.4), "NV": (-1.3, 0.3)},
}
# 43% of absorbers are weak, with 2.7 clouds on average; the strong ones have 10.3. A geometric and a negative
# binomial distribution with those means make 16% of absorbers single, against 13% observed.
_WEAK_SHARE, _WEAK_CLOUDS, _STRONG_CLOUDS = 0.43, 2.7, 10.3
# f(N) falls as N^-1.45 above the knee. Below it the survey is incomplete, and we take f flat in log N.
_KNEE, _SLOPE, _FAINTEST, _FAINT_SHARE = 12.4, 0.45, 11.6, 0.45
_THICKEST_WEAK, _THICKEST = 13.1, 14.8
# A log-normal b with this median and a spread of 4.4 km/s.
_MEDIAN_B, _LOG_B_SCATTER, _B_RANGE = 5.7, 0.59, (1.5, 30.0)
# Pairs of clouds are separated by Gaussians of 25, 69 and 207 km/s: these spreads about the centre.
_SPREADS_KMS, _SPREAD_SHARES = np.array([25, 69, 207]) / np.sqrt(2), (0.55, 0.35, 0.1)
_FURTHEST_KMS = 330.0
# Hot ions have wider lines.
_WIDER = {"CIV": 1.9, "SiIV": 1.5, "NV": 1.9, "OVI": 2.8}
# For training: the chances of seeing 0, 1 or 2 lines of a companion, the scatter of its ln S/N about the doublet's,
# the share of absorbers with thermal widths, and the range of pixels to the resolution element.
_COMPANION_LINES, _SNR_SCATTER, _WARM_SHARE, _SAMPLING = (0.22, 0.1, 0.68), 0.25, 0.25, (2.3, 4.5)


def draw_clouds(ions: Sequence[str], rng: np.random.Generator, *, count: int | None = None) -> np.ndarray:
    """Rows of (v, b, thermal share, log N of each of ``ions``), led by the first. The gas is turbulent."""
    weak = count is None and rng.random() < _WEAK_SHARE
    if count is None:
        count = rng.geometric(1 / _WEAK_CLOUDS) if weak else 2 + rng.negative_binomial(3, 3 / (1 + _STRONG_CLOUDS))
    top = (_THICKEST_WEAK if weak else _THICKEST) - _KNEE
    strong = _KNEE - np.log10(1 - rng.random(count) * (1 - 10 ** (-_SLOPE * top))) / _SLOPE
    column = np.where(rng.random(count) < _FAINT_SHARE, rng.uniform(_FAINTEST, _KNEE, count), strong)
    table = atomic_table()
    # Another doublet gets the columns that give it the same optical depths.
    column += np.log10(table.ions["MgII"][0].strength / table.ions[ions[0]][0].strength)
    v = rng.normal(0, rng.choice(_SPREADS_KMS, count, p=_SPREAD_SHARES))
    v = np.where(abs(v) > _FURTHEST_KMS, v / 2, v) * (count > 1)
    b = np.clip(_MEDIAN_B * rng.lognormal(0, _LOG_B_SCATTER, count), *_B_RANGE) * _WIDER.get(ions[0], 1)
    others = [column + rng.normal(*RATIOS[ions[0]][ion], count) for ion in ions[1:]]
    return np.column_stack([v, b, np.zeros(count), column, *others])[np.argsort(v)]


def draw_interlopers(position: np.ndarray, ions: int, rng: np.random.Generator) -> np.ndarray:
    """Rows for unrelated lines at each ``position``, in a table whose last ion, after ``ions`` others, is theirs."""
    rows = np.full((len(position), COLUMN + ions + 1), ABSENT)
    rows[:, :COLUMN] = np.column_stack([position, rng.uniform(3, 15, len(position)), np.zeros(len(position))])
    tau = 10 ** rng.uniform(-1.2, 0.2, len(position))
    rows[:, -1] = np.log10(tau * rows[:, B] / (OPACITY * INTERLOPER.strength))
    return rows


def noisy(flux: np.ndarray, snr: float, read_noise: float, deviates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flux with noise, and its error. ``deviates`` are unit Gaussians in float32, and are used up."""
    error = np.empty_like(deviates)
    add_noise_to_spectrum((1 - flux).astype(np.float32), *map(float, noise_terms(snr, read_noise)), deviates, error)
    return deviates.astype(float), error.astype(float)


def observe_complex(
    clouds: np.ndarray,
    ions: Sequence[str],
    lines: Sequence[Transition],
    instrument: Instrument,
    snr: float,
    rng: np.random.Generator,
    *,
    interlopers: float = 0.0,
    alpha_ppm: float | None = None,
    margin_kms: float = 120.0,
) -> tuple[list[Observation], np.ndarray]:
    """Normalised pixels around each of ``lines``, with a mean number of ``interlopers`` among them.

    Returns the observations, and the true rows with a last column for interlopers.
    """
    low, high = clouds[:, V].min() - margin_kms, clouds[:, V].max() + margin_kms
    windows: list[list[float]] = []
    for centre in sorted(line.position for line in lines):
        if windows and centre + low < windows[-1][1]:
            windows[-1][1] = centre + high
        else:
            windows.append([centre + low, centre + high])
    places = [
        lines[line].position + rng.uniform(low + margin_kms / 2, high - margin_kms / 2)
        for line in rng.integers(len(lines), size=rng.poisson(interlopers))
    ]
    truth = np.concatenate(
        [np.column_stack([clouds, np.full(len(clouds), ABSENT)]), draw_interlopers(np.array(places), len(ions), rng)]
    )
    observations = []
    for start, stop in windows:
        position = np.arange(start + rng.uniform(0, instrument.pixel_kms), stop, instrument.pixel_kms)
        own = [line for line in lines if start < line.position + (low + high) / 2 < stop]
        stretch = Stretch(
            position, np.full(len(position), instrument.pixel_kms), instrument.resolution, [*own, INTERLOPER]
        )
        flux = absorb(*stretch, [*ions, UNKNOWN], truth, alpha_ppm=alpha_ppm)
        observations.append(
            Observation(
                stretch, *noisy(flux, snr, instrument.read_noise, unit_normals(rng, flux.shape)), np.ones(len(flux))
            )
        )
    return observations, truth


def draw_absorber(
    recipe: Recipe, snr: float, rng: np.random.Generator
) -> tuple[list[str], list[Observation], np.ndarray]:
    """One of a recipe's complexes, within its pixels, on some spectrograph: its ions, observations and true rows."""
    table, plan = atomic_table(), recipe.complexes
    shares = np.array(list(plan.doublets.values()))
    lead = list(plan.doublets)[rng.choice(len(shares), p=shares / shares.sum())]
    count = rng.choice(3, p=_COMPANION_LINES) * (lead in RATIOS)
    ions = [lead, *list(RATIOS.get(lead, ()))[: min(count, 1)]]
    groups = [table.doublet(lead)]
    if count:
        lines = sorted(table.ions[ions[1]], key=lambda line: -line.strength)[: 2 + (rng.random() < 0.4)]
        groups.append([lines[number] for number in rng.permutation(len(lines))[:count]])  # type: ignore[arg-type]

    clouds, edge = draw_clouds(ions, rng), recipe.instrument.velocity[-1]
    clouds[:, V] = (clouds[:, V] + rng.normal(0, edge / 8) + edge) % (2 * edge) - edge
    clouds[:, THERMAL] = (rng.random() < _WARM_SHARE) * rng.random(len(clouds))
    resolution = float(np.exp(rng.uniform(*np.log(plan.resolution))))
    instrument = Instrument(resolution, C_KMS / resolution / rng.uniform(*_SAMPLING), 0, recipe.instrument.read_noise)
    observations, truth = list[Observation](), list[np.ndarray]()
    for group in groups:
        mean = plan.interlopers * len(group) / 4
        seen, rows = observe_complex(clouds, ions, group, instrument, snr, rng, interlopers=mean)
        observations += seen
        truth.append(rows[len(clouds) if truth else 0 :])
        snr *= rng.lognormal(0, _SNR_SCATTER)
    return ions, observations, np.concatenate(truth)
