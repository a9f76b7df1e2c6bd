"""Mock surveys: a folder of FITS sightlines, and one table of their true clouds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcvp.textfile import read_rows

KIND = "mock survey"
TRUTH_FILE = "truth.csv"
#: One row for each cloud and ion. ``lead``, ``ew_rest`` and ``significance`` are its absorber's.
TRUTH_COLUMNS = ("sightline", "system", "lead", "ew_rest", "significance", "component", "ion", "z", "logn", "b")


class Truth(NamedTuple):
    """A true absorber: its lead ion's lowest and highest redshift, and its total column."""

    sightline: str
    ion: str
    z_min: float
    z_max: float
    logn: float
    ew_rest: float
    significance: float


def write_sightline(path: Path, columns: dict[str, np.ndarray], resolution: float, z_qso: float) -> None:
    """A FITS table of ``columns``, of which the first is the wavelength."""
    from astropy.io import fits

    table = fits.BinTableHDU.from_columns(
        [
            fits.Column(name, "E" if number else "D", None if number else "Angstrom", array=values)
            for number, (name, values) in enumerate(columns.items())
        ],
        name="SPECTRUM",
    )
    table.header.update(SPEC_RES=resolution, Z_QSO=z_qso, SPECSYS="BARYCENT", VACUUM=True)
    with path.open("wb") as file:
        table.writeto(file)


def read_truth(folder: Path) -> list[Truth]:
    groups: dict[tuple[str, str], list] = {}
    for row in read_rows(folder / TRUTH_FILE, dict.fromkeys(TRUTH_COLUMNS, ()), TRUTH_COLUMNS):
        if row.text("ion") == row.text("lead"):
            groups.setdefault((row.text("sightline"), row.text("system")), []).append(row)
    truths = []
    for (sightline, _), rows in groups.items():
        z, column = [row.required("z") for row in rows], sum(10 ** row.required("logn") for row in rows)
        truths.append(
            Truth(
                sightline,
                rows[0].text("ion"),
                min(z),
                max(z),
                np.log10(column),
                rows[0].required("ew_rest"),
                rows[0].required("significance"),
            )
        )
    return truths
