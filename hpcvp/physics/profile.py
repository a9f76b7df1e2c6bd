"""The forward model on plain wavelengths, for users and for simulated sightlines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, Transition, atomic_table, log_velocity
from hpcvp.physics.forward import transmission
from hpcvp.physics.instrument import pixel_widths
from hpcvp.physics.scene import ALPHA, MIN_B, Stretch, build_scene, pack

# A long spectrum is drawn in parts of at most this many km/s, which bounds the fine grid.
_PART_KMS = 4000.0


def absorb(
    position: np.ndarray,
    width: np.ndarray,
    resolution: np.ndarray | float,
    lines: Sequence[Transition],
    ions: Sequence[str],
    clouds: np.ndarray,
    *,
    alpha_ppm: float | None = None,
) -> np.ndarray:
    """Flux at rest-frame ``position`` from ``clouds``, rows of (v, b, thermal share, log N of each ion)."""
    parts = np.array_split(np.arange(len(position)), min(len(position) // 2, 1 + int(np.ptp(position) / _PART_KMS)))
    resolution = np.broadcast_to(resolution, position.shape)
    stretches = [Stretch(position[part], width[part], resolution[part], lines) for part in parts]
    scene = build_scene(stretches, ions, max_clouds=len(clouds), isotopes=alpha_ppm is not None)
    theta = pack(scene, clouds)
    theta[ALPHA] = alpha_ppm or 0
    return transmission(scene, theta)


def model_flux(
    wavelength: ArrayLike, ion: str, *, z: ArrayLike, logn: ArrayLike, b: ArrayLike, resolution: ArrayLike
) -> np.ndarray:
    """The normalised flux in pixels centred at ``wavelength`` (vacuum Å, ascending) from all the lines of ``ion``.

    ``z``, ``logn`` (cm⁻²) and ``b`` (km/s) are numbers, or arrays with one entry a cloud. ``resolution`` is the
    resolving power: one number, or one a pixel.
    """
    table, position = atomic_table(), log_velocity(np.asarray(wavelength, float))
    z, logn, b = np.broadcast_arrays(*np.atleast_1d(z, logn, b))
    power = np.asarray(resolution, float)
    if (
        len(position) < 2
        or not (np.diff(position) > 0).all()
        or not (b >= MIN_B).all()
        or not (power > 0).all()
        or not np.isfinite([z, logn, b]).all()
    ):
        raise InputError(
            f"model_flux: give ascending wavelengths, finite clouds with b ≥ {MIN_B} km/s, and a positive resolution"
        )
    clouds = np.column_stack([C_KMS * np.log1p(z), b, np.zeros(len(b)), logn])
    return absorb(position, pixel_widths(position), power, table.ions[table.name(ion)], [table.name(ion)], clouds)
