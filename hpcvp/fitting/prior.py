"""What is believed about an absorber before its pixels are seen. ``population`` has the laws themselves."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.likelihood import FIXED, LIMITS, LOWER, STIFFNESS, UPPER
from hpcvp.physics.atomic import HIGH_IONS, INTERLOPER
from hpcvp.physics.detection import runs
from hpcvp.physics.forward import LN10
from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.physics.scene import ALPHA, CONTINUUM, CONTINUUM_TERMS, MIN_B, PER_SEGMENT, SHIFT, ZERO, Observation, V
from hpcvp.physics.voigt import OPACITY


@dataclass(frozen=True)
class Beliefs:
    """A pair is a typical value, and the σ in dex by which absorbers differ: the posterior infers each one's own.

    Those σ are chosen wide, so that a few clouds overrule the typical value.
    """

    # Churchill et al. 2020, from 2,989 MgII clouds in 422 absorbers.
    mean_clouds: float = 7.0
    velocity_spread_kms: tuple[float, float] = (20.0, 0.6)
    knee_kms: tuple[float, float] = (2.6, 0.5)  # τ₀·b of the lead ion's strongest line; log N = 12.0 for MgII
    top_kms: tuple[float, float] = (820.0, 1.0)  # the same where the power law ends; log N = 14.5 for MgII
    median_b_kms: tuple[float, float] = (5.7, 0.15)
    ln_b_spread: tuple[float, float] = (0.59, 0.1)
    # Rauch et al. 1996, for CIV.
    median_high_ion_b_kms: float = 10.0
    # FeII and MgI scatter by 0.4 and 0.25 dex about their mean ratios to MgII in HE 0515−4414 (Kotuš et al. 2017).
    ratio_scatter_dex: tuple[float, float] = (0.33, 0.15)
    # Nothing is assumed of the mean ratio but that it is within about this of equal optical depths.
    mean_ratio_dex: float = 2.0
    # The exponent of the law of heat. Turbulent and thermal absorbers are both within 1σ.
    coldness: tuple[float, float] = (2.0, 0.7)
    # Unrelated lines are metal lines or Lyα, whose median b are 6 and 28 km/s.
    interloper_b_kms: float = 12.0
    ln_interloper_b_spread: float = 0.8
    # The bounds of b and of log N.
    b_range_kms: tuple[float, float] = (MIN_B, 1000.0)
    logn_range: tuple[float, float] = (8.0, 23.0)
    # Gaussian σ: of the continuum's level, slope, curvature and next term; of a zero level; of a file's shift.
    continuum: tuple[float, ...] = (0.02, 0.015, 0.01, 0.005)
    zero_level: float = 0.03
    shift_kms: float = 5.0
    alpha_range_ppm: float = 1000.0
    # The σ, in b, between the centres of one cloud's ions; it enters Δα/α alone. Two clouds 0.8 b apart pass for one,
    # and the scatter of their ratios then parts the ions by 0.2 b. This takes one cloud in forty to be such a pair.
    ion_offset: float = 0.03
    # A segment really has a share p of its calibrated 1/σ², with density ∝ p^(this − 1): seldom under three quarters.
    precision_exponent: float = 8.0
    # The share of absorbers that cover only part of the quasar, counting only those where it would show.
    partly_covered: float = 0.001

    def record(self) -> dict[str, Any]:
        """Every number of the prior, for a catalogue."""
        return asdict(self) | {"column_slope": law.SLOPE, "student_freedom": law.FREEDOM}


BELIEFS = Beliefs()
# Each term of the continuum is fitted in segments that are at least this many km/s and pixels long.
_TERM_NEEDS = np.array([(0, 0), (0, 0), (350, 60), (900, 120)])
# A core this dark, over more than a resolution element, shows where zero is.
_BLACK_FLUX = 0.08


@dataclass(frozen=True, eq=False)
class Prior:
    """``BELIEFS``, laid out for one absorber's data.

    Least squares holds ``population`` where it is, and the posterior lets it vary by ``hyperprior``. An empty
    population is flat within the limits.
    """

    population: np.ndarray
    hyperprior: np.ndarray  # for each entry of the metals' population: its centre, its σ, and whether that is of its ln
    cloud_limits: np.ndarray  # (kind, parameter, LIMITS)
    head_limits: np.ndarray  # of Δα/α and the calibration
    head_slots: np.ndarray
    is_partly_covered: bool = False

    @classmethod
    def about(cls, data: AbsorberData, ratios: np.ndarray | None = None) -> "Prior":
        """``ratios`` are each ion's optical depth over the lead's as the pixels show it, from which the mean starts."""
        limits = np.zeros((2, data.scene.stride, len(LIMITS)))
        widest = min(BELIEFS.b_range_kms[1], (data.reach[1] - data.reach[0]))
        limits[:, :, :2] = [data.reach, (MIN_B, widest), (0, 1), *[BELIEFS.logn_range] * (len(data.ions) + 1)]
        limits[law.INTERLOPER, V, :2] = data.scene.position.min(), data.scene.position.max()
        return cls(
            *_population(data, np.ones(len(data.ions)) if ratios is None else ratios), limits, *_calibration(data)
        )

    def flat(self) -> "Prior":
        """The same limits and calibration, with no belief about gas."""
        return replace(self, population=np.empty((2, 0)))

    def partly_covered(self) -> "Prior":
        """With one free share of the light that passes the absorber by, in place of the zero levels."""
        zeros, limits = np.arange(1 + ZERO, len(self.head_slots), PER_SEGMENT), self.head_limits.copy()
        ties = self.head_slots.copy()
        limits[zeros], ties[zeros] = (0, 0.95, 0), ties.max() + 1
        return replace(self, head_limits=limits, head_slots=_numbered(ties), is_partly_covered=True)

    @property
    def interloper_cost(self) -> float:
        """What an interloper pays in χ² for its position, beyond what a cloud does: clouds lie closer together."""
        metals, lines = self.population[law.METAL], self.population[law.INTERLOPER, law.RATE]
        return max(2 * math.log(BELIEFS.mean_clouds / (metals[law.V_HIGH] - metals[law.V_LOW]) / lines), 0)


def _population(data: AbsorberData, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    population, (low, high) = np.zeros((2, law.RATIO + 2 * len(data.ions) - 2)), data.reach
    hyperprior, metals = np.zeros((population.shape[1], 3)), population[law.METAL]
    opacity = max(line.strength for line in data.lines.transitions if line.ion == data.ions[0]) * OPACITY
    b = BELIEFS.median_high_ion_b_kms if data.ions[0] in HIGH_IONS else BELIEFS.median_b_kms[0]
    # What an unresolved spectrum shows as one cloud is a whole absorber.
    blend = BELIEFS.mean_clouds if data.is_unresolved else 1.0
    equal = np.log(data.opacity[0] / data.opacity[1:-1])
    hyperprior[law.KNEE] = math.log(blend * BELIEFS.knee_kms[0] / opacity), LN10 * BELIEFS.knee_kms[1], False
    hyperprior[law.TOP] = math.log(blend * BELIEFS.top_kms[0] / opacity), LN10 * BELIEFS.top_kms[1], False
    hyperprior[law.B_MEDIAN] = math.log(blend * b), LN10 * BELIEFS.median_b_kms[1], False
    hyperprior[law.V_CENTRE] = (low + high) / 2, (high - low) / 2, False
    hyperprior[law.RATIO :: 2, 0], hyperprior[law.RATIO :: 2, 1] = equal, LN10 * BELIEFS.mean_ratio_dex
    hyperprior[law.SCATTER :: 2] = *(LN10 * np.array(BELIEFS.ratio_scatter_dex)), True
    for place, (typical, dex) in ((law.B_SPREAD, BELIEFS.ln_b_spread), (law.V_SPREAD, BELIEFS.velocity_spread_kms)):
        hyperprior[place] = typical, LN10 * dex, True
    if data.widths in ("auto", "both") and len(data.ions) > 1:
        hyperprior[law.COLD] = BELIEFS.coldness[0], LN10 * BELIEFS.coldness[1], True
    metals[:] = hyperprior[:, 0]
    metals[[law.RATE, law.V_LOW, law.V_HIGH]] = 1 - 1 / BELIEFS.mean_clouds, low, high
    metals[law.RATIO :: 2] = equal + np.log(np.where(ratios[1:] > 0, ratios[1:], 1))
    population[law.INTERLOPER, : law.V_CENTRE] = (
        np.mean([seen.line_density for seen in data.observations]),
        math.log(blend * BELIEFS.knee_kms[0] / (OPACITY * INTERLOPER.strength)),
        math.log(blend * BELIEFS.top_kms[0] / (OPACITY * INTERLOPER.strength)),
        math.log(blend * BELIEFS.interloper_b_kms),
        BELIEFS.ln_interloper_b_spread,
    )
    law.normalise(population)
    return population, hyperprior


def _calibration(data: AbsorberData) -> tuple[np.ndarray, np.ndarray]:
    """The limits and the slot of Δα/α, and of each segment's shift, zero level and continuum terms."""
    observations, sigmas = data.observations, data.scene.segments["sigma"]
    limits, ties = np.zeros((data.scene.head, len(LIMITS))), np.full(data.scene.head, FIXED)
    limits[:, LOWER], limits[:, UPPER] = -0.5, 0.5
    limits[ALPHA, :2], ties[ALPHA] = (-BELIEFS.alpha_range_ppm, BELIEFS.alpha_range_ppm), ALPHA if data.alpha else FIXED
    black = [index for index, seen in enumerate(observations) if _has_black_core(seen, sigmas[index])]
    for index, seen in enumerate(observations):
        at, position = 1 + PER_SEGMENT * index, seen.stretch.position
        family = [other for other, peer in enumerate(observations) if peer.file == seen.file]
        if seen.file != observations[0].file:
            ties[at + SHIFT] = 1 + PER_SEGMENT * family[0] + SHIFT
            limits[at + SHIFT] = -10 * BELIEFS.shift_kms, 10 * BELIEFS.shift_kms, BELIEFS.shift_kms**-2 / len(family)
        if shown := [other for other in black if other in family]:
            nearest = min(shown, key=lambda other: abs(observations[other].stretch.position[0] - position[0]))
            ties[at + ZERO] = 1 + PER_SEGMENT * nearest + ZERO
            limits[at + ZERO] = -0.2, 0.2, BELIEFS.zero_level**-2 * (nearest == index)
        terms = np.arange(at + CONTINUUM, at + CONTINUUM + CONTINUUM_TERMS)
        ties[terms] = np.where(((position[-1] - position[0], len(position)) >= _TERM_NEEDS).all(axis=1), terms, FIXED)
        limits[terms, STIFFNESS] = (np.array(BELIEFS.continuum) * max(1, 10 * data.noise[index])) ** -2
    return limits, _numbered(ties)


def _numbered(ties: np.ndarray) -> np.ndarray:
    slots = np.full(len(ties), FIXED)
    slots[ties >= 0] = np.unique(ties[ties >= 0], return_inverse=True)[1]
    return slots


def _has_black_core(seen: Observation, sigma: float) -> bool:
    dark = (seen.flux < _BLACK_FLUX + np.minimum(seen.error, _BLACK_FLUX)) & (seen.error > 0)
    return bool(dark.any() and np.diff(runs(dark)).max() * seen.stretch.width.mean() > 1.5 * FWHM_PER_SIGMA * sigma)
