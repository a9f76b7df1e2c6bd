"""Which of Δα/α, the shifts, the zero levels and the continuum terms a fit varies, and which are tied."""

from collections.abc import Sequence

import numpy as np

from hpcvp.fitting.likelihood import FIXED, KNEE, LIMITS, LOWER, STIFFNESS, UPPER
from hpcvp.physics.detection import runs
from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.physics.scene import ALPHA, CONTINUUM, CONTINUUM_TERMS, PER_SEGMENT, SHIFT, ZERO, Observation, Scene

# How far the automatic continuum may be off in level, slope, curvature and the next term, and the segment
# widths, in km/s and in pixels, from which each term is fitted.
_CONTINUUM_SIGMAS = np.array([0.02, 0.015, 0.01, 0.005])
_CONTINUUM_KMS, _CONTINUUM_PIXELS = np.array([0, 0, 350, 900]), np.array([0, 0, 60, 120])
_ZERO_SIGMA, _SHIFT_SIGMA_KMS, _ALPHA_RANGE_PPM = 0.03, 5.0, 1000.0
# A core this dark over this many resolution elements shows where zero is.
_BLACK_FLUX, _BLACK_FWHMS = 0.08, 1.5


def plan_calibration(
    scene: Scene, observations: Sequence[Observation], noise: list[float], *, alpha: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The limits and the slot of each parameter in the head of theta. ``noise`` is each observation's."""
    limits, ties = np.zeros((scene.head, len(LIMITS))), np.full(scene.head, FIXED)
    limits[:, LOWER], limits[:, UPPER] = -0.5, 0.5
    limits[ALPHA, :2], ties[ALPHA] = (-_ALPHA_RANGE_PPM, _ALPHA_RANGE_PPM), ALPHA if alpha else FIXED
    black = [index for index, seen in enumerate(observations) if _has_black_core(seen, scene.segments["sigma"][index])]
    for index, seen in enumerate(observations):
        at, position = 1 + PER_SEGMENT * index, seen.stretch.position
        family = [other for other, peer in enumerate(observations) if peer.file == seen.file]
        if seen.file != observations[0].file:
            ties[at + SHIFT] = 1 + PER_SEGMENT * family[0] + SHIFT
            limits[at + SHIFT, :KNEE] = (
                -10 * _SHIFT_SIGMA_KMS,
                10 * _SHIFT_SIGMA_KMS,
                _SHIFT_SIGMA_KMS**-2 / len(family),
            )
        if shown := [other for other in black if other in family]:
            nearest = min(shown, key=lambda other: abs(observations[other].stretch.position[0] - position[0]))
            ties[at + ZERO] = 1 + PER_SEGMENT * nearest + ZERO
            limits[at + ZERO, :KNEE] = -0.2, 0.2, _ZERO_SIGMA**-2 * (nearest == index)
        terms = np.arange(at + CONTINUUM, at + CONTINUUM + CONTINUUM_TERMS)
        is_free = (position[-1] - position[0] >= _CONTINUUM_KMS) & (len(position) >= _CONTINUUM_PIXELS)
        ties[terms] = np.where(is_free, terms, FIXED)
        limits[terms, STIFFNESS] = (_CONTINUUM_SIGMAS * max(1, 10 * noise[index])) ** -2
    slots = np.full(len(ties), FIXED)
    slots[ties >= 0] = np.unique(ties[ties >= 0], return_inverse=True)[1]
    return limits, slots


def _has_black_core(seen: Observation, sigma: float) -> bool:
    dark = (seen.flux < _BLACK_FLUX + np.minimum(seen.error, _BLACK_FLUX)) & (seen.error > 0)
    width = _BLACK_FWHMS * FWHM_PER_SIGMA * sigma
    return bool(dark.any() and np.diff(runs(dark)).max() * seen.stretch.width.mean() > width)
