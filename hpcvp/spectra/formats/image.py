"""FITS images. Flux, errors, masks and wavelengths may be extensions, bands or rows, or files side by side."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.spectra.formats import scales
from hpcvp.spectra.formats.columns import blank, from_columns
from hpcvp.spectra.formats.header import described
from hpcvp.spectra.formats.medium import says_air
from hpcvp.spectra.formats.names import UNCERTAINTIES, choose_columns, role_in, role_of, unit_named
from hpcvp.spectra.formats.raw import Raw, as_sigma, split_rows

_POPLER_FLUX, _POPLER_FLUCTUATION, _POPLER_STATUS, _POPLER_ROWS = 0, 2, 4, 9
# What bands hold where no card says: two are flux and error, and IRAF's apall writes four.
_USUAL_BANDS = {2: ["flux", "error"], 4: ["flux", "raw", "background", "error"]}
# More rows than this, with no scale for each, are a picture of the slit.
_MOST_STACKED = 12
#: Extensions that look like spectra, but not of the target.
NOT_THE_TARGET = re.compile(r"SKY|BACK|BKG|MODEL|CONT|TELL|BLAZE|ARC|FLAT|RAW|DLL")
Planes = dict[str, np.ndarray]


def is_popler(hdu: Any) -> bool:
    if len(hdu.shape) != 2 or hdu.shape[0] <= _POPLER_STATUS or scales.is_multispec(hdu.header):
        return False
    is_alike = hdu.shape[0] == _POPLER_ROWS and (hdu.data[_POPLER_STATUS] % 1 == 0).all()
    return "UP_ARR01" in hdu.header or "UP_WLSRT" in hdu.header or is_alike


def read_popler(hdus: Any, path: Path) -> Raw:
    """The expected fluctuation, not the formal error, is what χ² needs after UVES_popler's redispersion."""
    data, header = hdus[0].data, hdus[0].header
    error = np.where(data[_POPLER_STATUS] == 1, as_sigma(data[_POPLER_FLUCTUATION], "error"), 0)
    wavelength, facts = scales.wavelengths(hdus, header, (1, data.shape[1]), path)
    facts = {"unit": "angstrom", "air": False, "frame": "heliocentric", **described(header), **facts}
    return Raw(wavelength[0], data[_POPLER_FLUX].astype(float), error, "UVES_popler", **facts)


def group_images(images: list[Any]) -> tuple[list[list[Any]], list[Any]]:
    """Each flux image followed by those that go with it, and the images that were left out."""
    images, left = images.copy(), list[Any]()
    fluxes = [hdu for hdu in images if role_in(hdu.name) == "flux" and not NOT_THE_TARGET.search(hdu.name)]
    if not fluxes or (images[0].name == "PRIMARY" and images[0].shape != fluxes[0].shape and images[0].data.ndim == 1):
        fluxes.insert(0, next((hdu for hdu in images if not role_in(hdu.name)), images[0]))
    groups, current = [[hdu] for hdu in fluxes], 0
    for hdu in images:
        if hdu in fluxes:
            current = fluxes.index(hdu)
            continue
        # Its flux is the one of the same version and name, as FLUX_B is for ERR_B, or else the last before it.
        alike = [number for number, flux in enumerate(fluxes) if _family(flux) == _family(hdu)]
        group = groups[alike[0] if len(alike) == 1 else current]
        belongs = (role_in(hdu.name) or not hdu.name) and not NOT_THE_TARGET.search(hdu.name)
        (group if belongs and hdu.data.size in (group[0].data.size, group[0].shape[-1]) else left).append(hdu)
    return groups, left


def _family(hdu: Any) -> tuple:
    return hdu.ver, [word for word in re.findall(r"[A-Z]+|\d+", hdu.name) if len(word) < 3 or not role_of(word)]


def read_images(
    hdus: Any, group: list[Any], path: Path, chosen: str | None, errors: tuple[Path, np.ndarray] | None
) -> list[Raw]:
    """The spectra of one flux image. ``errors`` is the file beside it and its data, if there is one."""
    image, facts, layout = group[0], described(group[0].header, hdus[0].header), "FITS image"
    planes = _extensions(group)
    if errors and not planes.keys() & set(UNCERTAINTIES):
        if errors[1].size != image.data.size:
            raise InputError(
                f"{path}: has {image.data.size} pixels, but {errors[0]} has {errors[1].size}; replace that file"
            )
        planes["error"], layout = errors[1], f"FITS image, with errors from {errors[0].name}"
    if planes.keys() & set(UNCERTAINTIES):
        planes = {"flux": image.data} | planes
        facts["notes"] = ("the unnamed extension taken for the errors",) * any(not hdu.name for hdu in group[1:2])
    else:
        planes = _stacked(image, path, chosen) | planes
    shape = np.atleast_2d(np.squeeze(next(iter(planes.values())))).shape
    if len(shape) > 2 or (
        shape[0] > _MOST_STACKED and "wavelength" not in planes and not scales.is_multispec(image.header)
    ):
        raise InputError(f"{path}: is an image of shape {image.shape}; give an extracted, one-dimensional spectrum")

    if scale := next((hdu for hdu in group if role_in(hdu.name) == "wavelength"), None):
        facts["unit"], air = unit_named(str(scale.header.get("BUNIT", ""))), says_air([scale.name])
        facts |= ({} if air is None else {"air": air}) | (
            {"frame": "barycentric", "correction_kms": None} if "BARY" in scale.name else {}
        )
    elif not any(role_in(name) == "wavelength" for name in planes) and (
        scales.has_scale(image.header) or chosen is None
    ):
        header = image.header if scales.has_scale(image.header) else hdus[0].header
        planes["wavelength"], stated = scales.wavelengths(hdus, header, (shape[0], shape[1]), path)
        facts |= stated | {"notes": (*facts.get("notes", ()), *stated.get("notes", ()))}
    names = list(planes)
    columns = {
        index: np.broadcast_to(np.reshape(plane, (-1, shape[1])), shape) for index, plane in enumerate(planes.values())
    }
    raw = from_columns(columns, names, choose_columns(names, chosen, path), blank(layout, **facts), path)
    raw = replace(raw, target=str(image.header.get("OBJECT", "")))
    if image.name == "SCIDATA":  # ESPRESSO has each order twice, once for each slice of its pupil
        return [replace(raw, layout="ESPRESSO S2D", order=np.repeat(np.arange(shape[0]), shape[1]))]
    return split_rows(raw, shape[0])


def _extensions(group: list[Any]) -> Planes:
    """What follows a flux image, by role. With no names the order is error, then wavelength, as linetools writes."""
    planes: Planes = {}
    for number, hdu in enumerate(group[1:]):
        unnamed = "error" if number == 0 else "wavelength" if _is_scale(hdu.data.ravel()) else ""
        role = role_in(hdu.name) if hdu.name else unnamed
        # astropy's and ESO's extensions say in a card what kind of uncertainty they hold.
        stated = {"InverseVariance": "ivar", "VarianceUncertainty": "var", "MSE": "var", "INVMSE": "ivar"}
        kind = hdu.header.get("UTYPE") or hdu.header.get("HDUCLAS3")
        planes.setdefault(stated.get(kind, role) if role == "error" else role, hdu.data)
    planes.pop("", None)
    return planes


def _stacked(image: Any, path: Path, chosen: str | None) -> Planes:
    """The bands or rows of one image, named by its cards or else by their usual order."""
    data = np.squeeze(image.data)
    data = data.T if data.ndim == 2 and data.shape[0] > data.shape[1] else data
    is_one_band = scales.is_multispec(image.header) and (image.data.ndim < 3 or len(image.data) == 1)
    if data.ndim == 1 or is_one_band:
        raise InputError(
            f"{path}: has no errors; put its error image beside it, named as in NAME_f.fits and NAME_e.fits"
        )
    if len(data) > _MOST_STACKED:
        raise InputError(f"{path}: is an image of shape {image.shape}; give an extracted, one-dimensional spectrum")
    labels = [
        next(
            (
                str(image.header[card])
                for stem in ("BANDID", "ARRAY", "ROW")
                if (card := f"{stem}{number}") in image.header
            ),
            "",
        )
        for number in range(1, len(data) + 1)
    ]
    names = [role_in(re.split(r" - |[:,]", label)[0]) for label in labels]
    if not any(names) and data.ndim == 2 and _is_scale(data[0]):
        names = ["wavelength", "flux", "error", *names][: len(data)]
    elif not any(names) and (len(data) == 2 or image.data.ndim == 3):
        names = _USUAL_BANDS.get(len(data), names)
    if chosen is None and not set(names) & set(UNCERTAINTIES):
        raise InputError(
            f"{path}: has no errors, or does not say which of its {len(data)} rows holds them; "
            "give the rows of flux and error, as in --columns wavelength,1,2"
        )
    return {
        name if name and name not in names[:number] else f"row {number + 1}": row
        for number, (name, row) in enumerate(zip(names, data, strict=True))
    }


def _is_scale(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(max((steps > 0).mean(), (steps < 0).mean()) > 0.99 and values.min() > 0)
