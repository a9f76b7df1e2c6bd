"""Catalogues in other programs' formats."""

import csv
import math
import re
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, UNKNOWN
from hpcvp.store.catalogue import Catalogue, as_astropy, from_columns
from hpcvp.store.delimited import inert, write_csv
from hpcvp.store.schema import unit_of

_LABELS = [first + second for first in string.ascii_lowercase for second in string.ascii_lowercase]


def _blocks(result: Catalogue, table: str) -> Iterator[np.ndarray]:
    """A table's rows, led by the id and sightline of their system so that they make sense alone. Never empty."""
    for rows in result.blocks(table) if len(result[table]) else [result[table][:]]:
        if "system" in (rows.dtype.names or ()):
            first, last = (rows["system"][0], rows["system"][-1]) if len(rows) else (0, -1)
            owners = result["systems"].fields(["id", "sightline"])[first : last + 1][rows["system"] - first]
            parts = {name: part[name] for part in (owners, rows) for name in part.dtype.names or ()}
            rows = from_columns(np.dtype([(name, values.dtype) for name, values in parts.items()]), [parts])
        yield rows


def _csv_rows(result: Catalogue, table: str) -> Iterator[tuple]:
    for rows in _blocks(result, table):
        yield from rows.tolist()


def to_csv(result: Catalogue, path: Path, table: str) -> None:
    write_csv(path, next(_blocks(result, table)).dtype.names or (), _csv_rows(result, table))


def to_ecsv(result: Catalogue, path: Path, table: str) -> None:
    """astropy writes the header, and the rows follow in the same dialect, a block at a time."""
    with path.open("w", newline="", encoding="utf-8") as file:
        as_astropy(next(_blocks(result, table))[:0]).write(file, format="ascii.ecsv", delimiter=",")
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(
            [inert(cell) if isinstance(cell, bytes) else cell for cell in row] for row in _csv_rows(result, table)
        )


def to_fits(result: Catalogue, path: Path, _: str) -> None:
    """Every table, each as an extension."""
    from astropy.io import fits

    primary = fits.PrimaryHDU()
    primary.header.update(CREATOR=f"hpcvp {result.stamp.get('hpcvp_version', '')}")
    hdus = fits.HDUList([primary])
    for name in sorted(result.tables, key=lambda name: (name != "systems", name != "components", name)):
        rows = result[name][:]
        for column in (column for column in rows.dtype.names if rows.dtype[column].kind == "S"):
            text = rows[column].copy().view(np.uint8)  # FITS holds ASCII only
            text[text > 126] = ord("?")
            rows[column] = text.view(rows.dtype[column])
        hdus.append(hdu := fits.BinTableHDU(rows, name=name.upper()))
        for column in hdu.columns:
            unit = unit_of(column.name)
            column.unit = {"dex(1 / cm2)": "log(cm-2)", "dex": None, "km / s": "km/s"}.get(unit or "", unit)
    with path.open("wb") as file:
        hdus.writeto(file)


def to_fort13(result: Catalogue, path: Path, _: str) -> None:
    """VPFIT's input: the fitted regions, then the clouds, with each cloud's ions tied in z and b."""
    rows = result["components"][:]
    rows = rows[np.isfinite(rows["v"]) & (rows["flags"] & (flags.UPPER_LIMIT | flags.NO_DATA) == 0)]
    clouds = (
        np.split(rows, np.flatnonzero(np.diff(rows["system"]) | np.diff(rows["component"])) + 1) if len(rows) else []
    )
    if not np.isfinite(rows["z"]).all() or sum(len(cloud) > 1 for cloud in clouds) > len(_LABELS):
        raise InputError(
            f"{result.path}: has clouds without redshifts, or more than VPFIT can label; export it as .csv"
        )
    lines, labels = ["   *", *(_regions(result) if result.is_from_fit else ()), "  *"], iter(_LABELS)
    for cloud in clouds:
        label = next(labels) if len(cloud) > 1 else "  "
        for number, row in enumerate(cloud):
            ion, tie = (
                "??" if row["ion"] == UNKNOWN.encode() else row["ion"].decode(),
                label.upper() if number else label,
            )
            # A temperature on the first ion of a tie fixes it; 1 K makes the widths turbulent.
            kelvin = row["temperature"] if result.is_from_fit else math.nan
            heat = 0.0 if number or len(cloud) == 1 else kelvin if kelvin > 1 else 1.0
            lines.append(
                f"   {ion:<6} {row['logn']:10.5f} {row['z']:14.8f}{tie} {row['b']:9.4f}{tie}     0.00   {heat:.2E}  0"
            )
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _regions(result: Catalogue) -> Iterator[str]:
    sources = {row["id"]: row["source"].decode().split(" + ") for row in result["sightlines"][:]}
    names = result["systems"]["sightline"]
    for segment in result["segments"][:]:
        pixels = result["pixels"][segment["first_pixel"] : segment["first_pixel"] + segment["pixels"]]
        source = re.sub(r"[\s!]", "_", sources[names[segment["system"]]][segment["file"]])
        low, high = pixels["wavelength"][[0, -1]]
        yield f"{source}    1  {low:.3f}  {high:.3f}  vfwhm={C_KMS / np.median(pixels['resolution']):.3f}"


WRITERS = {".csv": to_csv, ".ecsv": to_ecsv, ".fits": to_fits, ".13": to_fort13, ".f13": to_fort13}
