"""FITS tables: one row a pixel, or rows of arrays as in ESO Phase 3 and Hubble's x1d; and PypeIt's spec1d."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.spectra.formats.columns import blank, from_columns
from hpcvp.spectra.formats.header import described, number
from hpcvp.spectra.formats.medium import says_air
from hpcvp.spectra.formats.names import Roles, choose_columns, role_of, unit_named
from hpcvp.spectra.formats.raw import Raw, split_rows

_IDENTIFIERS = ("targetid", "object", "objid", "target", "name", "id")
# PypeIt's optimal extraction before its boxcar, and calibrated flux before counts.
_PYPEIT = [(f"{how}_wave", f"{how}_{flux}", f"{how}_mask") for how in ("opt", "box") for flux in ("flam", "counts")]


def is_spectrum(rows: np.ndarray) -> bool:
    """Whether a table has columns named as a wavelength and a flux."""
    names = rows.dtype.names or ()
    roles = {found[0] for name in names if (found := role_of(name))}
    return {"wavelength", "flux"} <= roles or _pypeit_roles(list(names)) is not None


def read_table(rows: np.ndarray, header: Any, primary: Any, path: Path, chosen: str | None) -> list[Raw]:
    """The spectrum in one extension, or those of its several targets."""
    names, facts = list(rows.dtype.names or ()), described(header, primary)
    pypeit, target = _pypeit_roles(names), str(header.get("OBJECT", ""))
    roles = pypeit if pypeit and chosen is None else choose_columns(names, chosen, path)
    layout, count = "FITS table", len(rows) if rows[names[roles.flux]].ndim == 2 else 1
    if pypeit or "PYP_SPEC" in primary or "PYP_SPEC" in header:
        layout, facts = "PypeIt", {"unit": "angstrom", "air": False} | facts
        roles = roles._replace(masks=tuple((index, kind.replace("mask", "good")) for index, kind in roles.masks))
        target = re.sub(r"-(DET|MSC)\d+-ORDER\d+$|-ORDER\d+.*$", "", header.get("EXTNAME", "")) if pypeit else target
    elif rows[names[roles.flux]].ndim == 2 and len(rows) == 1:
        layout = "FITS table of arrays"

    if "dq_wgt" in names:  # Hubble's weights say which of its flags matter
        roles = roles._replace(masks=tuple(mask for mask in roles.masks if names[mask[0]] != "dq" or chosen))
    columns = {index: rows[names[index]] for index in roles.used}
    if "dq" in names and names.index("dq") in columns and (serious := number(header, "SDQFLAGS")) is not None:
        columns[names.index("dq")] = rows["dq"].astype(int) & int(serious)

    card = roles.wavelength + 1
    if unit := str(header.get(f"TUNIT{card}") or "").strip():
        facts["unit"] = unit_named(unit) or unit
    air = "obs.atmos" in str(header.get(f"TUCD{card}")) or says_air([f"wavelength {_remarks(header, card)}"])
    facts |= {} if air is None else {"air": air}
    about = " ".join(_remarks(header, index + 1) for index, _ in roles.masks)
    raw = from_columns(columns, names, roles, blank(layout, **facts), path, about)
    identifier = next((name for name in _IDENTIFIERS if name in names and rows[name].ndim == 1), None)
    labels = np.char.strip(rows[identifier].astype(str)).tolist() if identifier and count > 1 else []
    return split_rows(replace(raw, target=target), count, labels)


def _remarks(header: Any, column: int) -> str:
    cards = [card for card in (f"TTYPE{column}", f"TUNIT{column}") if card in header]
    return "; ".join([str(header.get(f"TCOMM{column}", "")), *(header.comments[card] for card in cards)])


def _pypeit_roles(names: list[str]) -> Roles | None:
    for wave, flux, mask in _PYPEIT:
        for suffix, kind in (("_sig", "error"), ("_ivar", "ivar")):
            if {wave, flux, flux + suffix} <= set(names):
                masks = ((names.index(mask), "good"),) if mask in names else ()
                return Roles(names.index(wave), names.index(flux), names.index(flux + suffix), kind, masks)
    return None
