"""Catalogues in other programs' formats."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpcvp.store.catalogue import Catalogue, as_astropy, from_columns
from hpcvp.store.delimited import inert, write_csv
from hpcvp.store.tables import unit_of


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


WRITERS = {".csv": to_csv, ".ecsv": to_ecsv, ".fits": to_fits}
