"""A spectrum in hpcvp's one convention: vacuum Å, ascending, with error 0 where there are no data."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS
from hpcvp.physics.instrument import RESOLUTION_RANGE
from hpcvp.physics.rebin import valid_pixels
from hpcvp.spectra.formats.header import SOLAR_FRAMES
from hpcvp.spectra.formats.names import unit_named
from hpcvp.spectra.formats.raw import Raw
from hpcvp.spectra.orders import best_pixels, split_orders

#: One resolving power, one for each pixel, or (low Å, high Å, R) by range, also written "3000-4500:41000,...".
Resolution = float | str | np.ndarray | Sequence[tuple[float, float, float]] | None
MAX_PIXELS = 20_000_000
_ANGSTROMS = {"angstrom": 1.0, "nm": 10.0, "um": 1e4, "m": 1e10}
# From the Lyman limit to the mid-infrared: anything else is in another unit, or is no wavelength.
_PLAUSIBLE = (850.0, 3e5)
_LEAST_PIXELS = 5


@dataclass(frozen=True)
class Spectrum:
    """``wavelength`` (vacuum Å, ascending), ``flux``, ``error`` and ``resolution`` (R, or None if unknown), in float64.

    ``assumed`` tells how the file was understood. Of an echelle's overlapping ``orders`` the arrays hold the
    better at each wavelength, but a fit uses them all, each with its own continuum.

    Make one with ``read_spectrum`` or ``Spectrum.from_arrays``.
    """

    wavelength: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    resolution: np.ndarray | None
    name: str
    assumed: str
    z_qso: float | None = None
    uncorrected_frame: str = ""  # where the file names one that it gives no way to leave
    target: str = ""
    orders: tuple["Spectrum", ...] = ()
    position: tuple[float, float] = (np.nan, np.nan)  # right ascension and declination, in degrees
    survey_id: str = ""

    @staticmethod
    def from_arrays(
        wavelength: Any,
        flux: Any,
        error: Any,
        resolution: Resolution = None,
        *,
        wave_unit: str | None = None,
        air: bool = False,
        z_qso: float | None = None,
        name: str = "spectrum",
    ) -> "Spectrum":
        """From plain arrays, masked arrays or astropy Quantities."""
        if getattr(wavelength, "unit", None) is not None:
            wavelength, wave_unit = wavelength.unit.to("Angstrom", _plain(wavelength)), "angstrom"
        if getattr(flux, "unit", None) is not None and getattr(error, "unit", None) is not None:
            error = error.unit.to(flux.unit, _plain(error))
        arrays = [_plain(values) for values in (wavelength, flux, error)]
        if arrays[0].ndim != 1 or len({array.shape for array in arrays}) > 1:
            raise InputError(
                f"{name}: shapes {[array.shape for array in arrays]} differ; give three rows of one length"
            )
        return interpret(
            Raw(arrays[0], arrays[1], arrays[2], "arrays", z_qso=z_qso), name, resolution, wave_unit, air or None
        )

    def without(self, ranges: Sequence[tuple[float, float]]) -> "Spectrum":
        """With the pixels in these (low, high) ranges of Å masked."""

        def masked(part: Spectrum) -> Spectrum:
            error = part.error.copy()
            for low, high in ranges:
                error[slice(*np.searchsorted(part.wavelength, [low, high]))] = 0
            return replace(part, error=error)

        return self.changed(masked) if ranges else self

    def changed(self, change: Callable[["Spectrum"], "Spectrum"]) -> "Spectrum":
        """With ``change`` made to it and to each of its orders."""
        return replace(change(self), orders=tuple(map(change, self.orders)))


def _plain(values: Any) -> np.ndarray:
    return np.where(getattr(values, "mask", False), np.nan, np.asarray(getattr(values, "unmasked", values), float))


def air_to_vacuum(wavelength: np.ndarray) -> np.ndarray:
    """Å in standard air to Å in vacuum, by iterating Ciddor's (1996) index of refraction."""
    vacuum = wavelength
    for _ in range(3):
        wavenumber_squared = (1e4 / np.maximum(vacuum, 2000)) ** 2
        vacuum = wavelength * (
            1 + 0.05792105 / (238.0185 - wavenumber_squared) + 0.00167917 / (57.362 - wavenumber_squared)
        )
    return np.where(wavelength > 2000, vacuum, wavelength)  # shorter ones are always quoted in vacuum


def parse_range(text: str, option: str) -> tuple[float, float]:
    """ "LOW-HIGH" as two numbers."""
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*[-:,]\s*(\d+\.?\d*)\s*", text)
    if not found or float(found[1]) >= float(found[2]):
        raise InputError(f"{option} cannot hold '{text}'; write a range of Å as LOW-HIGH, as in 5430-5432.5")
    return float(found[1]), float(found[2])


def parse_resolution(given: Resolution) -> np.ndarray | None:
    """A checked resolving power: shape () for one, (pixels,) for each pixel, or (ranges, 3)."""
    if given is None:
        return None
    try:
        if isinstance(given, str) and ":" in given:
            parts = [part.rpartition(":") for part in re.split(r"[,; ]+", given.strip())]
            given = [(*parse_range(where, "--resolution"), float(power)) for where, _, power in parts]
        values = np.array(given, float)
        powers = values[:, 2] if values.ndim == 2 else values
    except (ValueError, IndexError):
        powers = np.array(np.nan)
    if not ((powers >= RESOLUTION_RANGE[0]) & (powers <= RESOLUTION_RANGE[1])).all():
        raise InputError(
            f"--resolution cannot be '{given}'; give the resolving power λ/Δλ (45000, not a FWHM), with no comma"
        )
    return values


def parse_medium(air: bool, vacuum: bool) -> bool | None:
    """Whether the user says that wavelengths are in air. None leaves it to the file."""
    if air and vacuum:
        raise InputError("--air and --vacuum contradict each other; give one")
    return bool(air) if air or vacuum else None


def parse_unit(given: str | None) -> str | None:
    if given is not None and unit_named(given) is None:
        raise InputError(f"--wave-unit cannot be '{given}'; use angstrom, nm or um")
    return given and unit_named(given)


def interpret(raw: Raw, name: str, resolution: Resolution, wave_unit: str | None, air: bool | None) -> Spectrum:
    """Convert what a file holds. The user's options win over the file's own statements."""
    if not _LEAST_PIXELS <= raw.wavelength.size <= MAX_PIXELS:
        raise InputError(
            f"{name}: has {raw.wavelength.size} pixels; give a spectrum of {_LEAST_PIXELS} to {MAX_PIXELS:,}"
        )
    placed = np.isfinite(raw.wavelength) & (raw.wavelength > 0)
    valid = valid_pixels(raw.flux, raw.error)
    if not (placed & valid).any():
        raise InputError(f"{name}: has no valid pixel (a finite flux with a positive error); check its columns")
    unit, why = _unit(raw, parse_unit(wave_unit), raw.wavelength[placed], name)
    notes = [raw.layout, f"{unit} ({why})"]
    wavelength = raw.wavelength * _ANGSTROMS[unit]
    in_air = raw.air if air is None else air
    if isinstance(in_air, str):
        raise InputError(f"{name}: '{in_air}' could mean air or vacuum wavelengths; give --air or --vacuum")
    if in_air:
        wavelength = air_to_vacuum(wavelength)
    notes.append(
        f"{'air, converted' if in_air else 'vacuum'} "
        f"({'given' if air is not None else 'assumed' if raw.air is None else 'stated'})"
    )
    uncorrected = str(raw.frame) if raw.frame not in SOLAR_FRAMES and raw.correction_kms is None else ""
    if raw.correction_kms is not None:
        wavelength = wavelength * (1 + raw.correction_kms / C_KMS)
        notes.append(f"{raw.frame}, corrected by {raw.correction_kms:+.2f} km/s")
    elif uncorrected:
        notes.append(f"{raw.frame}, and NOT corrected, for want of a time or position")
    else:
        notes.append(f"{raw.frame} (stated)" if raw.frame else "barycentric (assumed)")

    power = _resolution(raw, parse_resolution(resolution), wavelength, name)
    arrays = [wavelength, np.where(np.isfinite(raw.flux), raw.flux, 0), np.where(valid, raw.error, 0)]
    if power is not None:
        known = (power >= RESOLUTION_RANGE[0]) & (power <= RESOLUTION_RANGE[1])
        if not (known & valid).any():
            raise InputError(
                f"{name}: no resolution is known where it has data; give --resolution for those wavelengths"
            )
        if not known[valid & placed].all() and (resolution is not None or raw.order is not None):
            arrays[2] = np.where(known, arrays[2], 0)
            notes.append("pixels of no known resolution ignored")
        low, high = power[known & valid].min(), power[known & valid].max()
        notes.append(
            f"R = {low:.0f}{f' to {high:.0f}' * bool(high > low)} ({'stated' if resolution is None else 'given'})"
        )
        arrays.append(power if known.all() else np.interp(np.arange(len(power)), np.flatnonzero(known), power[known]))
    labels = None if raw.order is None else raw.order[placed]
    orders = split_orders(arrays if placed.all() else [array[placed] for array in arrays], labels, name)
    assumed = "; ".join([*notes, *[f"{len(orders)} orders"] * (len(orders) > 1), *raw.notes])

    def made(parts: list[np.ndarray]) -> Spectrum:
        known = parts[3] if power is not None else None
        return Spectrum(
            parts[0],
            parts[1],
            parts[2],
            known,
            name,
            assumed,
            raw.z_qso,
            uncorrected,
            raw.target,
            (),
            raw.position,
            raw.survey_id,
        )

    return made(orders[0]) if len(orders) == 1 else replace(made(best_pixels(orders)), orders=tuple(map(made, orders)))


def _unit(raw: Raw, given: str | None, wavelength: np.ndarray, name: str) -> tuple[str, str]:
    low, high = wavelength.min(), wavelength.max()
    fitting = [
        unit for unit, size in _ANGSTROMS.items() if _PLAUSIBLE[0] <= low * size and high * size <= _PLAUSIBLE[1]
    ]
    span = f"wavelengths run from {low:g} to {high:g}"
    if given or raw.unit:
        if (given or raw.unit) not in fitting:
            raise InputError(
                f"{name}: {span}, which cannot be {given or raw.unit}; give their true unit with --wave-unit"
            )
        return given or str(raw.unit), "given" if given else "stated"
    # Beyond 2.6 µm nobody works in nm. Short of 2,600 the ultraviolet in Å looks like the infrared in nm.
    if "angstrom" in fitting and high > 2600:
        return "angstrom", "assumed"
    if fitting == ["nm"] and low >= 290:
        return "nm", "the only unit that fits"
    raise InputError(f"{name}: {span}, in no stated unit; give --wave-unit (angstrom, nm or um)")


def _resolution(raw: Raw, given: np.ndarray | None, wavelength: np.ndarray, name: str) -> np.ndarray | None:
    """R at each pixel, NaN where it is unknown."""
    if given is not None and given.ndim == 1 and len(given) != len(wavelength):
        raise InputError(
            f"{name}: has {len(wavelength)} pixels but {len(given)} resolutions; give one, or one for each"
        )
    if given is None or given.ndim < 2:
        chosen = raw.resolution if given is None else given
        return None if chosen is None else np.broadcast_to(np.asarray(chosen, float), wavelength.shape)
    power = np.full(len(wavelength), np.nan if raw.resolution is None else raw.resolution)
    for low, high, value in given:
        power[(wavelength >= low) & (wavelength <= high)] = value
    return power
