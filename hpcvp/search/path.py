"""Where a sightline is searched, and how weak a line could be found there."""

import numpy as np

from hpcvp.physics.atomic import C_KMS, Transition, log_velocity
from hpcvp.physics.detection import BLUE_SIGMA, runs
from hpcvp.search.features import Features

#: The search runs this far past the quasar, and absorbers within this of it are flagged.
NEAR_QUASAR_KMS = 5000.0
# The forest is taken to end this far beyond the quasar's Lyα, since its redshift is seldom better known.
_LYMAN_ALPHA, _FOREST_MARGIN_KMS = 1215.67, 1500.0
# The O₂ B and A bands, and the water bands that are nearly black, in Å.
_TELLURIC = log_velocity(
    np.array([(6865, 6945), (7590, 7705), (9300, 9660), (11150, 11550), (13450, 14900), (17950, 19600)])
)
# Without the quasar's redshift, a forest is where blocks this long, three in a row, are this much absorbed.
_FOREST_BLOCK_KMS, _FOREST_SHARE, _FOREST_DEPTH = 4000.0, 0.08, 0.15
# The path is recorded in steps of this many km/s, or pixels.
_STEP_KMS, _STEP_PIXELS = 1500.0, 50


def is_clear(position: np.ndarray, z_qso: float | None) -> np.ndarray:
    """Whether positions lie outside the Lyα forest and the strong telluric bands."""
    clear = _TELLURIC.ravel().searchsorted(position) % 2 == 0
    return (
        clear if z_qso is None else clear & (position > log_velocity(_LYMAN_ALPHA * (1 + z_qso)) + _FOREST_MARGIN_KMS)
    )


def forest_redshift(features: Features) -> float | None:
    """The redshift of a quasar whose forest would end where this spectrum's does; None if it shows no forest."""
    usable = features.covered & is_clear(features.position, None)
    block = ((features.position - features.position[0]) / _FOREST_BLOCK_KMS).astype(int)
    dark = np.bincount(block, usable & (features.ratio > 3) & (features.depth > _FOREST_DEPTH))
    crowded = np.convolve(dark > _FOREST_SHARE * np.bincount(block, usable), np.ones(5))[2:-2] >= 4
    # A forest ends at the quasar, and has no beginning. Crowding redward of clear sky is something else.
    if not crowded.any() or crowded[: np.flatnonzero(crowded)[-1] + 1].mean() <= 0.3:
        return None
    end = features.position[0] + (np.flatnonzero(crowded)[-1] + 2) * _FOREST_BLOCK_KMS - _FOREST_MARGIN_KMS
    return float(np.exp(end / C_KMS)) / _LYMAN_ALPHA - 1


def searched(
    features: Features, usable: np.ndarray, strong: Transition, weak: Transition, z_qso: float | None
) -> np.ndarray:
    """Which pixels are searched as the ``strong`` member."""
    position = features.position
    both = usable & (np.interp(position + (weak.position - strong.position), position, usable, 0, 0) > 0.5)
    return both if z_qso is None else both & (position - strong.position < C_KMS * np.log1p(z_qso) + NEAR_QUASAR_KMS)


def path_steps(features: Features, pixels: np.ndarray, strong: Transition) -> np.ndarray:
    """Rows of (z_min, z_max, the rest equivalent width in Å of a 5σ unresolved line) along the searched ``pixels``."""
    position, width = features.position, features.spectrum.width
    size = max(_STEP_PIXELS, round(_STEP_KMS / width[len(width) // 2]))
    jumps = np.flatnonzero(np.diff(position) > 3 * width[1:]) + 1
    edges = np.union1d(np.concatenate([runs(pixels).ravel(), jumps, [len(pixels)]]), np.arange(0, len(pixels), size))
    first, last = edges[:-1], edges[1:] - 1
    limit = (
        np.add.reduceat(features.noise * features.width_per_depth, first)
        / (last - first + 1)
        * (BLUE_SIGMA * strong.wavelength / C_KMS)
    )
    ends = np.column_stack([position[first] - width[first] / 2, position[last] + width[last] / 2])
    return np.column_stack([np.expm1((ends - strong.position) / C_KMS), limit])[pixels[first]]
