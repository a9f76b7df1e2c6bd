"""FITS images: UVES_popler's stack of rows, and flux images whose errors are in a partner file or extension."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from hpcvp.errors import InputError
from hpcvp.spectra.formats.header import described, number
from hpcvp.spectra.formats.pairs import error_partner
from hpcvp.spectra.formats.raw import Raw, as_sigma, role_of, unit_named

_POPLER_FLUX, _POPLER_FLUCTUATION, _POPLER_STATUS = 0, 2, 4
# No spectrum starts below 10 in its own unit with steps this small, unless both are logarithms (or microns).
_LARGEST_LOG, _LARGEST_LOG_STEP = 10.0, 1e-3


def is_popler(hdu: Any) -> bool:
    return (
        len(hdu.shape) == 2
        and hdu.shape[0] > _POPLER_STATUS
        and ("UP_ARR01" in hdu.header or "UP_WLSRT" in hdu.header or hdu.shape[0] == 9)
    )


def read_popler(hdu: Any, path: Path) -> Raw:
    """The expected fluctuation, not the formal error, is what χ² needs after UVES_popler's redispersion."""
    data = hdu.data
    error = np.where(data[_POPLER_STATUS] == 1, as_sigma(data[_POPLER_FLUCTUATION], "error"), 0)
    wavelength, facts = _wavelengths(hdu.header, data.shape[1], path)
    facts = {"unit": "angstrom", "air": False, "frame": "heliocentric", **described(hdu.header), **facts}
    return Raw(wavelength, data[_POPLER_FLUX].astype(float), error, "UVES_popler", **facts)


def read_image(hdus: Any, image: Any, path: Path) -> Raw:
    flux = np.squeeze(image.data).astype(float)
    if flux.ndim != 1:
        raise InputError(f"{path}: is an image of shape {flux.shape}; give an extracted, one-dimensional spectrum")
    others = {role[0]: hdu for hdu in hdus if hdu.is_image and (role := role_of(hdu.name)) and hdu.shape == image.shape}
    kind = next((kind for kind in ("error", "ivar", "var") if kind in others), None)
    partner = None if kind else error_partner(path)
    if kind is None and partner is None:
        raise InputError(
            f"{path}: has no errors; put its error image beside it, named as in NAME_f.fits and NAME_e.fits"
        )
    error = np.squeeze(others[kind].data if kind else fits.getdata(partner, memmap=False))
    if error.shape != flux.shape:
        raise InputError(
            f"{path}: has {flux.size} pixels, but {partner} has {error.size}; put the right error image there"
        )
    if "wavelength" in others:
        wavelength = others["wavelength"].data.ravel().astype(float)
        facts: dict[str, Any] = {"unit": unit_named(str(others["wavelength"].header.get("BUNIT", "")))}
    else:
        wavelength, facts = _wavelengths(image.header, len(flux), path)
    layout = f"FITS image, with errors from {partner.name}" if partner else "FITS image"
    return Raw(
        wavelength, flux, as_sigma(error, kind or "error"), layout, **described(image.header, hdus[0].header) | facts
    )


def _wavelengths(header: Any, count: int, path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    start, step = number(header, "CRVAL1"), number(header, "CD1_1") or number(header, "CDELT1")
    kind = str(header.get("CTYPE1", "")).upper()
    if (
        start is None
        or not step
        or kind.startswith("MULTISPE")
        or re.search(r"-(TAB|F2W|V2W|GRI|GRA)|^(FREQ|VELO|WAVN)", kind)
    ):
        raise InputError(f"{path}: has no linear or logarithmic wavelength scale; save it as a table with wavelengths")
    reference = number(header, "CRPIX1")
    offset = (np.arange(1, count + 1) - (1 if reference is None else reference)) * step
    units = re.search(r"units=(\w+)", str(header.get("WAT1_001", "")))
    unit = unit_named(str(header.get("CUNIT1") or (units[1] if units else "")))
    facts: dict[str, Any] = {"air": True} if kind.startswith("AWAV") else {}
    if kind.endswith("-LOG") and (start > _LARGEST_LOG or unit in ("um", "m")):  # the FITS standard's own form
        wavelength = start * np.exp(offset / start)
    elif (
        number(header, "DC-FLAG") == 1
        or "LOG" in kind
        or (2.5 < start < _LARGEST_LOG and abs(step) < _LARGEST_LOG_STEP and unit != "um")
    ):
        wavelength = 10 ** (start + offset)
    else:
        wavelength = start + offset
    return wavelength, facts | ({"unit": unit} if unit else {})
