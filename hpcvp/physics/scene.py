"""What the forward model looks at: stretches of pixels, the lines that can fall on them, and the parameters.

Positions are rest-frame ``log_velocity`` in km/s, so a cloud at velocity v puts a line at its rest position
plus v. An interloper's line rests at zero: its v is its position.

The parameters are one float64 vector, ``theta``:

    Δα/α in ppm | for each segment: SHIFT, ZERO, CONTINUUM... | for each cloud: V, B, THERMAL, COLUMN...

B is the Doppler width of the first ion, and THERMAL the share of B² that is heat, so an ion of mass m has
b² = B²(1 − THERMAL + THERMAL·m₁/m): 0 is turbulent, 1 thermal, and left free it measures T. There is one
log N for each ion, ABSENT where the cloud lacks it.
"""

# Compiled into kernels.
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, UNKNOWN, Transition
from hpcvp.physics.instrument import FWHM_PER_SIGMA, lsf_sigma_kms, pixel_widths
from hpcvp.physics.lanes import WIDTH, padded
from hpcvp.physics.voigt import MAX_DAMPING, OPACITY

ALPHA = 0
SHIFT, ZERO, CONTINUUM = 0, 1, 2
CONTINUUM_TERMS = 4
PER_SEGMENT = CONTINUUM + CONTINUUM_TERMS
V, B, THERMAL, COLUMN = 0, 1, 2, 3
ABSENT = -99.0

#: The narrowest line for which the model keeps its accuracy, in km/s.
MIN_B = 0.5
#: Optical depths below this are left out, which keeps flux within 1e-4 of the exact model.
TOLERANCE = 2e-5
#: The LSF is cut where 2e-5 of it lies beyond, and renormalised.
LSF_REACH_SIGMAS = 4.3
#: A sum with steps of 1.3σ integrates a Gaussian to 2e-5. Each level of grid is √2 finer than the one before.
COARSEST_STEP_SIGMAS = 1.3
_FINEST_STEP_KMS = 0.07
_MAX_LEVELS = 32

SEGMENT = np.dtype(
    [(name, np.int64) for name in ("first", "stop", "first_line", "stop_line", "levels")]
    + [(name, np.float64) for name in ("origin", "sigma", "reach")]
)
LINE = np.dtype(
    [("ion", np.int64)] + [(name, np.float64) for name in ("position", "opacity", "damping", "mass_ratio", "drift")]
)
GRID = np.dtype([("step", np.float64)] + [(name, np.int64) for name in ("taps", "offset", "built", "built_stop")])
PROFILE = np.dtype(
    [(name, np.int64) for name in ("cloud", "line")]
    + [(name, np.float64) for name in ("centre", "b", "tau", "a", "reach")]
)


class Stretch(NamedTuple):
    """Ascending pixel positions and widths in km/s, resolving power (one, or one a pixel), and lines in play."""

    position: np.ndarray
    width: np.ndarray
    resolution: np.ndarray | float
    lines: Sequence[Transition]


class Observation(NamedTuple):
    """A stretch with its data: normalised flux, calibrated errors (0 for no data), and where they came from."""

    stretch: Stretch
    flux: np.ndarray
    error: np.ndarray
    continuum: np.ndarray
    file: int = 0
    noise_pixel: float = 1.0
    noise_line: float = 1.0
    shade: np.ndarray | float = 1.0  # the light that other absorbers leave, by which flux and error were divided
    line_density: float = 3e-4  # unrelated lines to each km/s nearby; by default, as redward of a quasar's forest


class Scene(NamedTuple):
    """Stretches of pixels laid end to end as segments, with the working space of the forward model."""

    head: int  # where the clouds start in theta
    stride: int  # parameters per cloud
    segments: np.ndarray
    lines: np.ndarray
    position: np.ndarray
    width: np.ndarray
    sigma: np.ndarray  # of the LSF
    abscissa: np.ndarray  # −1 to 1 across each segment, for its continuum
    grids: np.ndarray  # (segment, level)
    taps: np.ndarray  # each pixel's weights on each grid, computed when first needed
    profiles: np.ndarray
    fine: np.ndarray  # (4, samples): absorbed light, and three derivatives
    depth: np.ndarray  # 1 − flux in each pixel


def build_scene(
    stretches: Sequence[Stretch],
    ions: Sequence[str],
    *,
    max_clouds: int,
    isotopes: bool = False,
    lead_mass: float | None = None,
) -> Scene:
    """Lay out ``stretches`` for clouds that hold ``ions``. ``isotopes`` splits lines at any resolution.

    ``lead_mass`` is needed only if no line of the first ion is among them.
    """
    segments = np.zeros(len(stretches), SEGMENT)
    grids = np.zeros((len(stretches), _MAX_LEVELS), GRID)
    masses = (line.mass for stretch in stretches for line in stretch.lines if line.ion == ions[0])
    lead_mass = lead_mass or next(masses, 1.0)
    rows: list[tuple] = []
    sigmas = [np.broadcast_to(lsf_sigma_kms(stretch.resolution), stretch.position.shape) for stretch in stretches]
    pixels = pool = samples = 0
    for index, (stretch, sigma) in enumerate(zip(stretches, sigmas, strict=True)):
        count, first_line, sharpest = len(stretch.position), len(rows), float(sigma.min())
        resolution = math.inf if isotopes else round(C_KMS / FWHM_PER_SIGMA / sharpest)
        rows += [_line_row(part, ions, lead_mass) for line in stretch.lines for part in line.resolved(resolution)]
        reach = float((LSF_REACH_SIGMAS * sigma + stretch.width / 2).max())
        levels = max(1, 1 + math.ceil(2 * math.log2(COARSEST_STEP_SIGMAS * sharpest / _FINEST_STEP_KMS)))
        origin = stretch.position[0] - reach
        segments[index] = pixels, pixels + count, first_line, len(rows), levels, origin, sharpest, reach
        steps = COARSEST_STEP_SIGMAS * sharpest * 0.5 ** (np.arange(levels) / 2)
        taps = WIDTH * np.ceil((2 * reach / steps + 1) / WIDTH).astype(int)
        grid = grids[index, :levels]
        grid["step"], grid["taps"], grid["offset"] = steps, taps, pool + count * (np.cumsum(taps) - taps)
        pixels, pool = pixels + count, pool + count * int(taps.sum())
        samples = max(samples, int((stretch.position[-1] + reach - origin) / steps[-1]))
    abscissa = padded(pixels)
    abscissa[:pixels] = np.concatenate([_across(stretch.position) for stretch in stretches])
    return Scene(
        head=1 + PER_SEGMENT * len(stretches),
        stride=COLUMN + len(ions),
        segments=segments,
        lines=np.array(rows, LINE),
        position=np.concatenate([stretch.position for stretch in stretches], dtype=float),
        width=np.concatenate([stretch.width for stretch in stretches], dtype=float),
        sigma=np.concatenate(sigmas),
        abscissa=abscissa,
        grids=grids,
        taps=np.empty(pool, np.float32),  # mostly never touched, and so never resident
        profiles=np.empty(max_clouds * int((segments["stop_line"] - segments["first_line"]).max()), PROFILE),
        fine=np.empty((4, samples + 6 * WIDTH), np.float32),
        depth=padded(pixels),
    )


def doublet_scene(doublet: Sequence[Transition], velocity: np.ndarray, resolution: float, *, max_clouds: int) -> Scene:
    """Both members of a doublet on one grid of velocities. Each can reach into the other's window."""
    width = pixel_widths(velocity)
    stretches = [Stretch(line.position + velocity, width, resolution, doublet) for line in doublet]
    return build_scene(stretches, [doublet[0].ion], max_clouds=max_clouds)


def pack(scene: Scene, clouds: np.ndarray) -> np.ndarray:
    """``theta`` for rows of (v, b, thermal, log N...), with a perfect continuum and calibration."""
    return np.concatenate([np.zeros(scene.head), np.ravel(clouds)])


def _across(position: np.ndarray) -> np.ndarray:
    return (2 * position - position[0] - position[-1]) / (position[-1] - position[0])


def _line_row(line: Transition, ions: Sequence[str], lead_mass: float) -> tuple:
    damping = 1e-13 * line.gamma * line.wavelength / (4 * math.pi)
    if damping / MIN_B > MAX_DAMPING:
        raise InputError(f"{line.name}: gamma = {line.gamma:g}/s is beyond any line that hpcvp models; check its unit")
    if line.ion == UNKNOWN:
        return ions.index(line.ion), 0.0, OPACITY * line.strength, damping, 1.0, 0.0
    # Δα/α moves the wavenumber by 2q·Δα/α; the next order is a millionth of that.
    drift = -2e-14 * C_KMS * line.wavelength * (0.0 if math.isnan(line.q) else line.q)
    return ions.index(line.ion), line.position, OPACITY * line.strength, damping, lead_mass / line.mass, drift
