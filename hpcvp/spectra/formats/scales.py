"""The wavelengths of an image's pixels: the FITS standard's scales through astropy, and IRAF's own."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.spectra.formats.header import number
from hpcvp.spectra.formats.medium import says_air
from hpcvp.spectra.formats.names import unit_named

# No spectrum starts below 10 in its own unit with steps this small, unless both are logarithms (or microns).
_LARGEST_LOG, _LARGEST_LOG_STEP = 10.0, 1e-3
_SPECTRAL_TYPES = re.compile(r"(WAVE|AWAV|FREQ|ENER|WAVN|VRAD|VOPT|ZOPT|VELO|BETA)(-[A-Z2]{3})?$")
# IRAF cuts its attributes into cards of this many characters, whose trailing spaces FITS drops.
_WAT_WIDTH = 68


def has_scale(header: Any) -> bool:
    return is_multispec(header) or any(number(header, f"CRVAL{axis}") is not None for axis in (1, 2, 3))


def is_multispec(header: Any) -> bool:
    return str(header.get("CTYPE1", "")).upper().startswith("MULTISPE")


def wavelengths(hdus: Any, header: Any, shape: tuple[int, int], path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """The wavelengths of (rows, pixels), and the fields of ``Raw`` that the scale fills."""
    axis = next((axis for axis in (1, 2, 3) if header.get(f"NAXIS{axis}") == shape[1]), 1)
    attributes = _attributes(header, 1)
    units = re.search(r"units=(\w+)", attributes)
    unit = unit_named(str(header.get(f"CUNIT{axis}") or (units[1] if units else "")))
    cards = [card for name in ("CRVAL", "CTYPE", "CUNIT") if (card := f"{name}{axis}") in header]
    labels = [attributes, str(header.get(f"CTYPE{axis}", "")), *(header.comments[card] for card in cards)]
    air = labels[1].upper().startswith("AWAV") or says_air(f"wavelength {label}" for label in labels)
    facts: dict[str, Any] = {} if air is None else {"air": air}
    try:
        if is_multispec(header):
            values = _multispec(header, shape)
        else:
            values, unit = _standard(hdus, header, axis, shape[1], unit)
            facts["notes"] = ("no CRPIX, so taken as 1",) * (f"CRPIX{axis}" not in header)
    except (ValueError, KeyError, IndexError, StopIteration, RuntimeError) as error:
        raise InputError(
            f"{path}: has no usable wavelength scale ({one_line(error)[-70:]}); save it as a table with wavelengths"
        ) from None
    return np.broadcast_to(values, shape), facts | ({"unit": unit} if unit else {})


def _standard(hdus: Any, header: Any, axis: int, count: int, unit: str | None) -> tuple[np.ndarray, str | None]:
    from astropy import units
    from astropy.wcs import WCS

    names = {f"{name}{axis}": f"{name}1" for name in ("CRVAL", "CRPIX", "CDELT")}
    names |= {f"{name}{axis}_{axis}": f"{name}1_1" for name in ("CD", "PC")} | {
        "RESTFRQ": "RESTFRQ",
        "RESTWAV": "RESTWAV",
    }
    names |= {f"{name}{axis}_{term}": f"{name}1_{term}" for name in ("PV", "PS") for term in range(7)}
    cards = {"WCSAXES": 1, "CRPIX1": 1.0} | {new: header[old] for old, new in names.items() if old in header}
    kind = str(header.get(f"CTYPE{axis}", "")).upper().strip()
    start, step = (
        cards["CRVAL1"],
        cards.get("CD1_1") or cards.get("CDELT1", 0) * cards.get("PC1_1", 1) or cards.get("PC1_1"),
    )
    if not step and not kind.endswith("-TAB"):
        raise ValueError("no CDELT or CD")
    cards = {name: value for name, value in cards.items() if name != "CD1_1" or value}
    is_log = number(header, "DC-FLAG") == 1 or "LOG" in kind or (start > 2.5 and abs(step or 1) < _LARGEST_LOG_STEP)
    if is_log and start < _LARGEST_LOG and (unit not in ("um", "m") or number(header, "DC-FLAG") == 1):
        return 10 ** WCS(cards).wcs_pix2world(np.arange(count), 0)[0], unit  # IRAF's logarithm, not the standard's
    is_wavelength = kind.startswith(("WAVE", "AWAV"))
    if _SPECTRAL_TYPES.match(kind):
        stated = (unit or "").replace("angstrom", "Angstrom") if is_wavelength else header.get(f"CUNIT{axis}", "")
        cards |= {"CTYPE1": kind, "CUNIT1": stated}
    scale = WCS(type(header)(cards), hdus)
    if _SPECTRAL_TYPES.match(kind) and not is_wavelength:
        scale.wcs.sptr("WAVE-???")
        unit = "angstrom"
    values = scale.wcs_pix2world(np.arange(count), 0)[0]
    # wcslib answers in metres for the types that it knows, and takes a scale with no unit to be in metres already.
    return (scale.wcs.cunit[0].to(units.Unit(unit), values) if "CTYPE1" in cards and unit else values), unit


def _attributes(header: Any, axis: int) -> str:
    return "".join(str(header[card]).ljust(_WAT_WIDTH) for card in sorted(header[f"WAT{axis}_*"]))


def _multispec(header: Any, shape: tuple[int, int]) -> np.ndarray:
    """Each row is "aperture beam type first step pixels z low high", and then its functions if the type is 2."""
    listed = dict(re.findall(r'spec(\d+)\s*=\s*"([^"]*)"', _attributes(header, 2)))
    pixel = (np.arange(1, shape[1] + 1) - header.get("LTV1", 0)) / header.get("LTM1_1", 1)
    rows = []
    for row in range(1, shape[0] + 1):
        line = round((row - header.get("LTV2", 0)) / header.get("LTM2_2", 1))
        _, _, kind, first, step, count, z, _, _, *functions = map(
            float, listed[str(line)].upper().replace("D", "E").split()
        )
        if kind < 0:
            raise ValueError("it is not calibrated in wavelength")
        values = sum(_dispersion_functions(functions, pixel)) if kind == 2 else first + step * (pixel - 1)
        rows.append(np.where(pixel <= count, (10**values if kind == 1 else values) / (1 + z), 0))
    return np.array(rows)


def _dispersion_functions(numbers: list[float], pixel: np.ndarray) -> Iterator[np.ndarray]:
    """Each is "weight offset type size", its range of pixels if it has one, and its coefficients."""
    from scipy.interpolate import BSpline

    while numbers:
        weight, offset, kind, size = *numbers[:2], int(numbers[2]), int(numbers[3])
        start, count = {1: (6, size), 2: (6, size), 3: (6, size + 3), 4: (6, size + 1), 5: (4, size), 6: (5, 2 * size)}[
            kind
        ]
        terms, share = numbers[start : start + count], (pixel - numbers[4]) / (numbers[5] - numbers[4])
        if kind <= 2:
            values = (np.polynomial.Chebyshev, np.polynomial.Legendre)[kind - 1](terms)(2 * share - 1)
        elif kind == 3:  # IRAF's cubic basis is six times the usual one
            values = 6 * BSpline(np.arange(-3, size + 4), terms, 3)(share * size)
        elif kind == 4:
            values = np.interp(share * size, np.arange(size + 1), terms)
        else:
            values = np.interp(pixel, *((np.arange(1, size + 1), terms) if kind == 5 else (terms[::2], terms[1::2])))
        yield weight * (offset + values)
        numbers = numbers[start + count :]
