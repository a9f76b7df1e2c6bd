"""A quasar catalogue, which gives sightlines their redshifts and positions."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpcvp.errors import InputError
from hpcvp.spectra.read import is_fits
from hpcvp.spectra.spectrum import Spectrum
from hpcvp.textfile import read_rows

# The names that each column may go by, the most trusted first.
_COLUMNS = {
    "z_qso": ("z_quasar", "zem", "z_sys", "z", "redshift", "z_vi"),
    "targetid": (),
    "plate": (),
    "mjd": (),
    "fiberid": ("fiber", "fibre", "fibreid"),
    "name": ("sightline", "qso", "quasar", "object", "target", "id"),
    "ra": ("target_ra", "radeg"),
    "dec": ("target_dec", "decdeg"),
}
_NUMBERS, _SDSS_KEY = ("z_qso", "ra", "dec"), ("plate", "mjd", "fiberid")


class Quasars:
    """A FITS or text table, whose rows are known by TARGETID, by plate, MJD and fibre, or by name."""

    def __init__(self, path: Path) -> None:
        columns = _fits_columns(path) if is_fits(path) else _text_columns(path)
        keys = [np.char.strip(columns[name].astype("U")) for name in ("targetid", "name") if name in columns]
        if {*_SDSS_KEY} <= columns.keys():
            plate, mjd, fibre = (
                np.nan_to_num(columns[name].astype(float)).astype(int).astype("U6") for name in _SDSS_KEY
            )
            keys.append(plate + "-" + mjd + "-" + fibre)
        if "z_qso" not in columns or not keys:
            raise InputError(
                f"{path}: is no quasar table; give it a column z, and TARGETID, name, or plate, mjd and fiberid"
            )
        every = np.char.encode(np.concatenate(keys))
        self._order = every.argsort(kind="stable")
        self._keys, self._count = every[self._order], len(keys[0])
        self._values = np.column_stack([columns.get(name, np.full(self._count, np.nan)) for name in _NUMBERS]).astype(
            float
        )

    def completed(self, spectrum: Spectrum, sightline: str) -> Spectrum:
        """A spectrum with its row's redshift, and its position if it had none; or as it is, if it has no row."""
        for key in filter(None, (re.sub(r"\b0+(?=\d)", "", spectrum.survey_id), sightline)):
            place = min(int(self._keys.searchsorted(key.encode(errors="replace"))), len(self._keys) - 1)
            if self._keys[place] == key.encode(errors="replace"):
                z, ra, dec = self._values[self._order[place] % self._count].tolist()
                position = (ra, dec) if math.isnan(spectrum.position[0]) else spectrum.position
                return replace(spectrum, z_qso=z if z > 0 else spectrum.z_qso, position=position)
        return replace(spectrum, assumed=f"{spectrum.assumed}; not in the quasar table")


def _fits_columns(path: Path) -> dict[str, np.ndarray]:
    """Only the columns that are wanted, since a survey's table has hundreds."""
    from astropy.io import fits

    try:
        with fits.open(path) as hdus:
            data = next(hdu.data for hdu in hdus if not hdu.is_image and hdu.size)
            names = {name.lower(): name for name in data.names}
            found = {
                column: next((names[each] for each in (column, *others) if each in names), "")
                for column, others in _COLUMNS.items()
            }
            return {column: np.array(data[name]) for column, name in found.items() if name}
    except (OSError, StopIteration, TypeError, ValueError):
        raise InputError(f"{path}: cannot be read as a FITS table; check the path, or copy the file again") from None


def _text_columns(path: Path) -> dict[str, np.ndarray]:
    rows = read_rows(path, _COLUMNS, ("z_qso",), is_data=lambda column, _: column == "name")
    if not rows:
        raise InputError(f"{path}: lists no quasars; add a row for each")
    return {
        name: np.array([row.number(name) for row in rows], float)
        if name in _NUMBERS + _SDSS_KEY
        else np.array([row.text(name) for row in rows])
        for name in _COLUMNS
        if name in rows[0].cells
    }
