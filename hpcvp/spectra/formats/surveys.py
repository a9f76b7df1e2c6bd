"""SDSS spectra and DESI coadds: vacuum Å, with a resolution that varies along the spectrum."""

from typing import Any

import numpy as np

from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.spectra.formats.raw import Raw, as_sigma
from hpcvp.spectra.formats.rows import table_rows

# FULLREJECT, BRIGHTSKY, NODATA and COMBINEREJ. The other bits are warnings, and some cover whole spectra.
_SDSS_FATAL_BITS = 1 << 18 | 1 << 22 | 1 << 24 | 1 << 25
_SDSS_DEX_PER_PIXEL = 1e-4


def is_sdss(rows: np.ndarray) -> bool:
    return {"loglam", "ivar", "wdisp"} <= set(rows.dtype.names or ())


def read_sdss(data: np.ndarray, hdus: Any) -> Raw:
    error = as_sigma(data["ivar"], "ivar")
    if "and_mask" in (data.dtype.names or ()):
        error[data["and_mask"] & _SDSS_FATAL_BITS != 0] = 0
    # float32 logarithms are off by up to 80 m/s, but the true ones are whole steps.
    logarithm = data["loglam"].astype(float)
    even = np.round(logarithm / _SDSS_DEX_PER_PIXEL) * _SDSS_DEX_PER_PIXEL
    logarithm = even if np.allclose(even, logarithm, rtol=0, atol=5e-7) else logarithm
    with np.errstate(divide="ignore"):
        resolution = 1 / (FWHM_PER_SIGMA * np.log(10) * _SDSS_DEX_PER_PIXEL * data["wdisp"].astype(float))
    flux = data["flux"].astype(float)
    return Raw(
        10**logarithm, flux, error, "SDSS", "angstrom", False, resolution, "heliocentric", z_qso=_sdss_redshift(hdus)
    )


def _sdss_redshift(hdus: Any) -> float | None:
    """The pipeline's redshift, where it is sure of a quasar."""
    try:
        row = table_rows(hdus[2])[0]
        return float(row["z"]) if row["class"].strip() in ("QSO", b"QSO") and row["zwarning"] in (0, 16) else None
    except (IndexError, ValueError, TypeError):
        return None


def is_desi(hdu: Any) -> bool:
    return hdu.name in ("B_WAVELENGTH", "R_WAVELENGTH", "Z_WAVELENGTH", "BRZ_WAVELENGTH")


def read_desi(hdus: Any, targets: slice) -> list[Raw]:
    """The arms of each target end to end. Only that target's rows are read."""
    arms = [hdu.name.removesuffix("WAVELENGTH") for hdu in hdus if hdu.name.endswith("_WAVELENGTH")]
    grids = [hdus[f"{arm}WAVELENGTH"].data.astype(float) for arm in arms]
    names = hdus["FIBERMAP"].data["TARGETID"]
    raws = []
    for row in range(len(names))[targets]:
        parts = []
        for arm, wavelength in zip(arms, grids, strict=True):
            flux, ivar, band = (hdus[arm + name].section[row] for name in ("FLUX", "IVAR", "RESOLUTION"))
            good = hdus[f"{arm}MASK"].section[row] == 0 if f"{arm}MASK" in hdus else True
            parts.append(
                (wavelength, flux.astype(float), as_sigma(ivar, "ivar") * good, _desi_resolution(band, wavelength))
            )
        wavelength, flux, error, resolution = map(np.concatenate, zip(*parts, strict=True))
        raws.append(
            Raw(wavelength, flux, error, "DESI", "angstrom", False, resolution, "barycentric", target=str(names[row]))
        )
    return raws


def _desi_resolution(band: np.ndarray, wavelength: np.ndarray) -> np.ndarray:
    """R of the Gaussian through the three central diagonals, less the pixel's own width, which the matrix includes."""
    middle = len(band) // 2
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = 1 / np.log(band[middle] ** 2 / (band[middle - 1] * band[middle + 1])) - 1 / 12
        return wavelength / (FWHM_PER_SIGMA * np.sqrt(variance) * np.gradient(wavelength))
