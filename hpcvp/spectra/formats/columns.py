"""From named columns to a spectrum, with its masks: what every kind of table shares."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hpcvp.errors import InputError
from hpcvp.spectra.formats.medium import says_air
from hpcvp.spectra.formats.names import Roles, unit_named
from hpcvp.spectra.formats.raw import Raw, as_sigma
from hpcvp.textfile import plain_name

_GOOD, _BAD = r"good|valid|ok|use[d]?|included?|keep", r"bad|masked|invalid|rejected|excluded?|flagged"
_SET, _CLEAR = r"1|true|non-?zero", r"0|false|zero"


def from_columns(
    columns: Mapping[int, np.ndarray], names: Sequence[str], roles: Roles, stated: Raw, where: object, about: str = ""
) -> Raw:
    """``stated`` with its pixels filled in. ``about`` is what the file's comments say of its masks."""
    arrays = [columns[index] for index in roles[:3]]
    if len({array.size for array in arrays}) > 1 or any(array.dtype.kind not in "fiu" for array in arrays):
        raise InputError(
            f"{where}: its wavelength, flux and error are not matching numbers; choose them with --columns"
        )
    label, wavelength = names[roles.wavelength], arrays[0].ravel().astype(float)
    flux, error, notes = arrays[1].ravel().astype(float), as_sigma(arrays[2].ravel(), roles.kind), []
    for index, kind in roles.masks:
        if columns[index].size != error.size or columns[index].dtype.kind not in "fiub":
            notes.append(f"{names[index]} ignored, not being a number for each pixel")
            continue
        marked, has_data = np.nan_to_num(columns[index].ravel()) != 0, (error > 0) & np.isfinite(flux)
        if kind == "mask" and marked.all():
            notes.append(f"{names[index]} ignored, as it marks every pixel")
            continue
        kind = (
            _stated_convention(about) or _mask_convention(marked, has_data, names[index], where)
            if kind == "mask"
            else kind
        )
        rejected = has_data & (marked if kind == "bad" else ~marked)
        error[rejected] = 0
        notes += [f"{rejected.sum():,} pixels rejected by {names[index]}"] * bool(rejected.any())
    is_log, order = plain_name(label).startswith("log"), None if roles.order is None else columns[roles.order]
    air = True if plain_name(label) == "awav" else says_air([f"wavelength {label}"])
    return replace(
        stated,
        wavelength=10**wavelength if is_log else wavelength,
        flux=flux,
        error=error,
        unit="angstrom" if is_log else unit_named(label) or stated.unit,
        air=stated.air if air is None else air,
        order=order.ravel() if order is not None and order.size == flux.size else None,
    ).noting(*notes)


def blank(layout: str, **facts: object) -> Raw:
    """What a file states, for ``from_columns`` to fill."""
    return Raw(np.empty(0), np.empty(0), np.empty(0), layout, **facts)  # type: ignore[arg-type]


def _stated_convention(about: str) -> str:
    """What non-zero means by words such as "1 = good" or "bad: 0", or "" if they do not say."""
    for values, words, kind in (
        (_SET, _GOOD, "good"),
        (_SET, _BAD, "bad"),
        (_CLEAR, _GOOD, "bad"),
        (_CLEAR, _BAD, "good"),
    ):
        if re.search(
            rf"\b(({values})\s*(=|:|is|for|means|if)\s*({words})|({words})\s*=\s*({values}))\b", about.lower()
        ):
            return kind
    return ""


def _mask_convention(marked: np.ndarray, has_data: np.ndarray, name: str, where: object) -> str:
    """Non-zero is masked, as in NumPy and astropy. Some programs mean the opposite, so where that would discard most
    of a spectrum the file must bear one reading out, by having no data exactly where its mask is zero.
    """
    if marked[has_data].sum() <= has_data.sum() / 2:
        return "bad"
    if not has_data.all() and not marked[~has_data].any():
        return "good"
    raise InputError(
        f"{where}: {name} is non-zero for most pixels, which may mean good or bad; "
        f"say which, as in --columns WAVE,FLUX,ERR,good:{name} (or bad:{name})"
    )
