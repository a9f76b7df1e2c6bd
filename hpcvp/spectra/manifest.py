"""A manifest: a table of spectra, each with its own options."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpcvp.errors import InputError
from hpcvp.physics.atomic import AtomicTable
from hpcvp.spectra.sources import Sightline, Source, file_names, reading, request
from hpcvp.textfile import Row, read_rows

_MANIFEST = {
    "path": ("file", "filename", "spectrum"),
    "sightline": ("name", "qso", "quasar", "object", "target"),
    "resolution": ("r", "res", "resolving_power"),
    "z_qso": ("zem", "z_quasar"),
    "z": ("zabs", "redshift"),
    "ion": ("ions",),
    "wave_unit": ("unit", "units"),
    "air": (),
    "velocity_offset": (),
    "columns": (),
    "mask": (),
}
_YES, _NO = ("1", "true", "yes", "y", "t", "air", "x"), ("0", "false", "no", "n", "f", "vacuum", "vac")


def read_manifest(
    manifest: Path, source: Source, wanted: Sightline, table: AtomicTable, together: bool
) -> list[Sightline]:
    """Its sightlines, where ``source`` and ``wanted`` stand in for empty cells. A bad row gives its own a fault."""

    def located(cell: str) -> Path:
        beside = manifest.parent / os.path.expanduser(cell)
        return beside if os.path.exists(beside) or not os.path.isfile(cell) else Path(cell)

    def is_data(column: str, cell: str) -> bool:
        return os.path.isfile(located(cell)) if column == "path" else column in ("sightline", "")

    rows = read_rows(manifest, _MANIFEST, ("path",), strict=True, is_data=is_data)
    if not rows:
        raise InputError(f"{manifest}: lists no spectra; add a row for each file")
    paths = [located(row.cells.get("path", "")) for row in rows]
    names, sightlines = file_names(paths), dict[str, Sightline]()
    for path, row in zip(paths, rows, strict=True):
        name = row.cells.get("sightline") or names[paths[0] if together else path]
        name = name if row.cells.get("sightline") or row.cells.get("path") else row.where
        known = sightlines.get(name, Sightline(name, ()))
        try:
            row.text("sightline")
            sightlines[name] = _with_row(known, row, replace(source, path=path), wanted, table)
        except InputError as error:
            fault = str(error) if str(error).startswith(row.where) else f"{row.where}: {error}"
            sightlines[name] = replace(known, sources=known.sources or (Source(path),), fault=fault)
    return [_completed(each, wanted, manifest) for each in sightlines.values()]


def _completed(sightline: Sightline, wanted: Sightline, manifest: Path) -> Sightline:
    """A sightline with no redshift of its own takes the command's, for its own ions."""
    redshifts = sightline.redshifts or tuple(
        dict.fromkeys((z, ion) for z, asked in wanted.redshifts for ion in sightline.ions or (asked,))
    )
    if redshifts and (lost := set(sightline.ions) - set(wanted.ions) - {ion for _, ion in redshifts}):
        fault = f"{manifest}: {sightline.name} has a row for {min(lost)} with no z, among rows with one; give it a z"
        return replace(sightline, fault=sightline.fault or fault)
    return replace(sightline, redshifts=redshifts)


def _with_row(known: Sightline, row: Row, source: Source, wanted: Sightline, table: AtomicTable) -> Sightline:
    air, resolution = row.text("air").lower().strip("-"), row.text("resolution")
    if air and air not in _YES + _NO:
        raise InputError(f"air is '{air}'; write yes or no")
    if not row.text("path"):
        raise InputError("path is empty; name a spectrum there")
    power = resolution if ":" in resolution else row.number("resolution")
    own = reading(
        source.resolution if power is None else power,
        row.text("wave_unit").strip("-") or source.wave_unit,
        None,
        row.text("columns") or source.columns,
        [*source.masks, *row.text("mask").split()],
    )
    own = replace(
        own,
        path=source.path,
        air=air in _YES if air else source.air,
        velocity_offset=row.number("velocity_offset") or 0.0,
    )
    z_qso = row.number("z_qso") or known.z_qso or wanted.z_qso
    if known.z_qso not in (None, z_qso, wanted.z_qso):
        raise InputError(f"z_qso differs from that in an earlier row of {known.name}; give one")
    asked = request(
        table,
        row.number("z"),
        re.sub(r"[\s+]+(?=[A-Z][a-z]?[IV]+\b)(?![IV]+\b)", ",", row.text("ion").strip("-")) or wanted.ions,
        z_qso,
        is_searched=not wanted.redshifts,
    )
    sources = {other.path: other for other in known.sources}
    sources[own.path] = _joined(sources.get(own.path, own), own, source)
    ions, redshifts = tuple(dict.fromkeys(known.ions + asked.ions)), known.redshifts + asked.redshifts
    return replace(known, sources=tuple(sources.values()), ions=ions, redshifts=redshifts, z_qso=z_qso)


def _joined(earlier: Source, later: Source, unset: Source) -> Source:
    """How to read a file that two rows name: with the masks of both, and with what either says."""
    changes: dict[str, Any] = {"masks": tuple(dict.fromkeys(earlier.masks + later.masks))}
    for name in ("resolution", "wave_unit", "air", "columns", "velocity_offset"):
        said = {value for each in (earlier, later) if (value := getattr(each, name)) != getattr(unset, name)}
        if len(said) > 1:
            raise InputError(f"{name} differs from that in an earlier row for this file; give one")
        changes[name] = said.pop() if said else getattr(unset, name)
    return replace(earlier, **changes)
