"""SDSS spectra and DESI coadds: vacuum Å, with a resolution that varies along the spectrum."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.spectra.formats.raw import Raw, as_sigma
from hpcvp.spectra.formats.rows import table_rows
from hpcvp.spectra.orders import average_repeats

# FULLREJECT, NOSKY, BRIGHTSKY, NODATA and COMBINEREJ. The other bits are warnings, and some cover whole spectra.
_SDSS_FATAL_BITS = 1 << 18 | 1 << 22 | 1 << 23 | 1 << 24 | 1 << 25
_SDSS_DEX_PER_PIXEL = 1e-4
# The bits of ZWARNING named SKY, UNPLUGGED and NODATA.
_SDSS_NOT_TARGETS = {1: "a sky fibre", 1 << 7: "an unplugged fibre", 1 << 9: "a fibre without data"}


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
    flux, resolution = data["flux"].astype(float), _sdss_resolution(data["wdisp"])
    return Raw(10**logarithm, flux, error, "SDSS", "angstrom", False, resolution, "heliocentric", **_sdss_facts(hdus))


def _sdss_resolution(sigma_pixels: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 1 / (FWHM_PER_SIGMA * np.log(10) * _SDSS_DEX_PER_PIXEL * sigma_pixels.astype(float))


def is_spspec(hdu: Any) -> bool:
    return len(hdu.shape) == 2 and hdu.shape[0] in (4, 5) and "COEFF0" in hdu.header


def read_spspec(hdus: Any) -> Raw:
    """DR7's rows are flux, flux less its continuum, error and mask. A later table may hold the LSF's σ in pixels."""
    header, (flux, _, error, mask) = hdus[0].header, hdus[0].data[:4].astype(float)
    error = as_sigma(error, "error") * (mask.astype(np.int64) & _SDSS_FATAL_BITS == 0)
    tables = (table_rows(hdu) for hdu in hdus[1:] if not hdu.is_image and hdu.size)
    sigmas = [rows["dispersion"].ravel() for rows in tables if "dispersion" in (rows.dtype.names or ())]
    resolution = next((_sdss_resolution(sigma) for sigma in sigmas if len(sigma) == len(flux)), None)
    is_quasar = header.get("SPEC_CLN") in (3, 4) and header.get("Z", 0) > 0
    wavelength = 10 ** (header["COEFF0"] + header["COEFF1"] * np.arange(len(flux)))
    z_qso = header["Z"] if is_quasar else None
    raw = Raw(wavelength, flux, error, "SDSS spSpec", "angstrom", False, resolution, "heliocentric", z_qso=z_qso)
    if not all(card in header for card in ("PLATEID", "MJD", "FIBERID", "RAOBJ", "DECOBJ")):
        return raw
    name = f"{header['PLATEID']:04d}-{header['MJD']}-{header['FIBERID']:04d}"
    return replace(raw, survey_id=name, position=(header["RAOBJ"], header["DECOBJ"]))


def _sdss_facts(hdus: Any) -> dict[str, Any]:
    """The fields of ``Raw`` that the pipeline's table fills. Its redshift counts where it is sure of a quasar."""
    try:
        row = table_rows(hdus[2])[0]
        is_quasar = row["class"].strip() in ("QSO", b"QSO") and row["zwarning"] in (0, 16)
        facts: dict[str, Any] = {"z_qso": float(row["z"]) if is_quasar else None}
    except (IndexError, ValueError, TypeError):
        return {}
    facts["not_a_target"] = next((what for bit, what in _SDSS_NOT_TARGETS.items() if row["zwarning"] & bit), "")
    if {"plate", "mjd", "fiberid", "plug_ra", "plug_dec"} <= set(row.dtype.names):
        facts["survey_id"] = f"{row['plate']:04d}-{row['mjd']}-{row['fiberid']:04d}"
        facts["position"] = float(row["plug_ra"]), float(row["plug_dec"])
    return facts


def is_desi(hdu: Any) -> bool:
    return hdu.name in ("B_WAVELENGTH", "R_WAVELENGTH", "Z_WAVELENGTH", "BRZ_WAVELENGTH")


def read_desi(hdus: Any, targets: slice, redshifts: Mapping[int, float]) -> list[Raw]:
    """The arms of each target, which share one grid and one flux scale, averaged. Only that target's rows are read."""
    arms = [hdu.name.removesuffix("WAVELENGTH") for hdu in hdus if hdu.name.endswith("_WAVELENGTH")]
    grids = [hdus[f"{arm}WAVELENGTH"].data.astype(float) for arm in arms]
    fibres = table_rows(hdus["FIBERMAP"])
    names = fibres["targetid"]
    raws = []
    for row in range(len(names))[targets]:
        parts = []
        for arm, wavelength in zip(arms, grids, strict=True):
            flux, ivar, band = (hdus[arm + name].section[row] for name in ("FLUX", "IVAR", "RESOLUTION"))
            good = np.isfinite(flux) & (hdus[f"{arm}MASK"].section[row] == 0 if f"{arm}MASK" in hdus else True)
            parts.append(
                (
                    wavelength,
                    np.nan_to_num(flux.astype(float)),
                    as_sigma(ivar, "ivar") * good,
                    _desi_resolution(band, wavelength),
                )
            )
        wavelength, flux, error, resolution = average_repeats(list(map(np.concatenate, zip(*parts, strict=True))))
        raw = Raw(wavelength, flux, error, "DESI", "angstrom", False, resolution, "barycentric", target=str(names[row]))
        raws.append(replace(raw, z_qso=redshifts.get(int(names[row])), **_desi_facts(fibres[row], bool(error.any()))))
    return raws


def _desi_facts(fibre: np.void, has_data: bool) -> dict[str, Any]:
    """The fields of ``Raw`` that a row of FIBERMAP fills. A fibre that was stuck has a negative TARGETID."""
    known = dict(zip(fibre.dtype.names or (), fibre.tolist(), strict=True))
    is_sky, is_bad = known.get("objtype", "") in ("SKY", b"SKY"), known["targetid"] < 0 or not has_data
    return {
        "survey_id": str(known["targetid"]),
        "position": (known.get("target_ra", np.nan), known.get("target_dec", np.nan)),
        "not_a_target": "a sky fibre" if is_sky else "a bad fibre" * is_bad,
    }


def redrock_redshifts(hdus: Any) -> dict[int, float]:
    """By TARGETID, where redrock is sure of a quasar. A ZWARN of 4 only says that another fit came close."""
    rows = table_rows(hdus["REDSHIFTS"])
    rows = rows[(np.char.strip(rows["spectype"].astype("S")) == b"QSO") & (rows["zwarn"] & ~4 == 0)]
    return dict(zip(rows["targetid"].tolist(), rows["z"].tolist(), strict=True))


def _desi_resolution(band: np.ndarray, wavelength: np.ndarray) -> np.ndarray:
    """R of the Gaussian through the three central diagonals, less the pixel's own width, which the matrix includes."""
    middle = len(band) // 2
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = 1 / np.log(band[middle] ** 2 / (band[middle - 1] * band[middle + 1])) - 1 / 12
        return wavelength / (FWHM_PER_SIGMA * np.sqrt(variance) * np.gradient(wavelength))
