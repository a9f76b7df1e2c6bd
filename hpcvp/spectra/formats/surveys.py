"""SDSS spectra and DESI coadds: vacuum Å, with a resolution that varies along the spectrum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.spectra.formats.raw import Raw, as_sigma

# FULLREJECT, BRIGHTSKY, NODATA and COMBINEREJ. The other bits are warnings, and some cover whole spectra.
_SDSS_FATAL_BITS = 1 << 18 | 1 << 22 | 1 << 24 | 1 << 25
_SDSS_DEX_PER_PIXEL = 1e-4


def is_sdss(hdu: Any) -> bool:
    return not hdu.is_image and {"loglam", "ivar", "wdisp"} <= {name.lower() for name in hdu.columns.names}


def read_sdss(hdus: Any) -> Raw:
    data = hdus[1].data
    error = as_sigma(data["ivar"], "ivar")
    if "and_mask" in (name.lower() for name in data.names):
        error[data["and_mask"] & _SDSS_FATAL_BITS != 0] = 0
    # float32 logarithms are off by up to 80 m/s, but the true ones are whole steps.
    logarithm = data["loglam"].astype(float)
    even = np.round(logarithm / _SDSS_DEX_PER_PIXEL) * _SDSS_DEX_PER_PIXEL
    logarithm = even if np.allclose(even, logarithm, rtol=0, atol=5e-7) else logarithm
    with np.errstate(divide="ignore"):
        resolution = 1 / (FWHM_PER_SIGMA * np.log(10) * _SDSS_DEX_PER_PIXEL * data["wdisp"].astype(float))
    flux = data["flux"].astype(float)
    return Raw(10**logarithm, flux, error, "SDSS", "angstrom", False, resolution, "heliocentric", z_qso=_sdss_redshift(hdus))


def _sdss_redshift(hdus: Any) -> float | None:
    """The pipeline's redshift, where it is sure of a quasar."""
    try:
        row = hdus[2].data[0]
        return float(row["Z"]) if row["CLASS"].strip() == "QSO" and row["ZWARNING"] in (0, 16) else None
    except (IndexError, KeyError, TypeError):
        return None


def is_desi(hdus: Any) -> bool:
    return hdus[1].name == "FIBERMAP" or hdus[1].name.endswith("_WAVELENGTH") and "FIBERMAP" in hdus


def read_desi(hdus: Any, targets: slice) -> Iterator[Raw]:
    """The arms of each target end to end. Only that target's rows are read."""
    arms = [hdu.name.removesuffix("WAVELENGTH") for hdu in hdus if hdu.name.endswith("_WAVELENGTH")]
    grids = [hdus[f"{arm}WAVELENGTH"].data.astype(float) for arm in arms]
    names = hdus["FIBERMAP"].data["TARGETID"]
    for row in range(len(names))[targets]:
        parts = []
        for arm, wavelength in zip(arms, grids, strict=True):
            flux, ivar, band = (hdus[arm + name].section[row] for name in ("FLUX", "IVAR", "RESOLUTION"))
            good = hdus[f"{arm}MASK"].section[row] == 0 if f"{arm}MASK" in hdus else True
            parts.append((wavelength, flux.astype(float), as_sigma(ivar, "ivar") * good, _desi_resolution(band, wavelength)))
        wavelength, flux, error, resolution = map(np.concatenate, zip(*parts, strict=True))
        yield Raw(wavelength, flux, error, "DESI", "angstrom", False, resolution, "barycentric", target=str(names[row]))


def _desi_resolution(band: np.ndarray, wavelength: np.ndarray) -> np.ndarray:
    """R of the Gaussian through the three central diagonals, less the pixel's own width, which the matrix includes."""
    middle = len(band) // 2
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = 1 / np.log(band[middle] ** 2 / (band[middle - 1] * band[middle + 1])) - 1 / 12
        return wavelength / (FWHM_PER_SIGMA * np.sqrt(variance) * np.gradient(wavelength))
