"""From a sightline's spectra to its rows of every table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.analysis.absorber import Settings, refit_absorber
from hpcvp.analysis.expert import listed_absorbers
from hpcvp.analysis.frame import AbsorberRows
from hpcvp.analysis.ions import ALL, is_same_gas
from hpcvp.analysis.sightline import Prepared
from hpcvp.analysis.together import fit_together
from hpcvp.errors import InputError, Skipped, explain
from hpcvp.physics.atomic import UNKNOWN, AtomicTable, atomic_table
from hpcvp.search.candidates import Absorber
from hpcvp.spectra.quasars import Quasars
from hpcvp.spectra.sources import Sightline
from hpcvp.spectra.spectrum import Spectrum
from hpcvp.store import catalogue
from hpcvp.store.clouds import read_clouds
from hpcvp.store.journal import Tables
from hpcvp.store.listed import ListedCloud
from hpcvp.store.records import SightlineRow
from hpcvp.store.tables import as_rows

_MOST_INJECTIONS = 100_000


@dataclass(frozen=True)
class Job:
    """What is the same for every sightline."""

    table: AtomicTable
    settings: Settings
    listed: Sequence[ListedCloud]
    inject: int
    quasars: Quasars | None
    is_alone: bool = False  # one sightline, and listed clouds of one: they belong together whatever their names

    def for_sightlines(self, count: int) -> "Job":
        return replace(self, is_alone=count == 1 and len({cloud.sightline for cloud in self.listed}) <= 1)

    def tables(self, sightline: Sightline, spectra: list[Spectrum] | InputError, types: dict) -> Tables:
        """A sightline's rows. If it fails, for any reason, one row says why."""
        try:
            if isinstance(spectra, InputError):
                raise spectra
            return self.solve(sightline, spectra, types)
        except Exception as error:
            message = explain(error, sightline.source)
        row = SightlineRow(
            sightline.name, sightline.source, "skipped" if isinstance(spectra, Skipped) else "failed", message
        )
        return {name: as_rows(dtype, [row] * (name == "sightlines")) for name, dtype in types.items()}

    def solve(self, sightline: Sightline, spectra: list[Spectrum], types: dict) -> Tables:
        spectra = [self.quasars.completed(each, sightline.name) for each in spectra] if self.quasars else spectra
        ra, dec = next((each.position for each in spectra if np.isfinite(each.position[0])), (np.nan, np.nan))
        prepared = Prepared(sightline, spectra, self.table)
        paths: dict[str, np.ndarray] = {}
        if self.listed:
            own = [cloud for cloud in self.listed if cloud.sightline in ("", sightline.name) or self.is_alone]
            fitted = [
                (each, refit_absorber(prepared, each, self.settings, listed))
                for each, listed in listed_absorbers(own, prepared)
            ]
        else:
            fitted, paths = fit_together(prepared, self.settings), prepared.found[1]
        rows, columns = _numbered(fitted, sightline.name)
        if self.listed and (unused := [cloud for cloud in own if cloud not in prepared.refitted]):
            named = ", ".join(f"{cloud.ion} at {cloud.z:.5f}" for cloud in unused[:4]) + ", ..." * (len(unused) > 4)
            prepared.notes.append(f"--components: {len(unused)} left out, with no pixels or at no --z: {named}")
        if self.inject and paths:
            from hpcvp.analysis.injections import inject_doublets

            rows["injections"] = inject_doublets(prepared, spectra, self.inject, self.settings)
        rows["sightlines"] = [
            SightlineRow(
                id=sightline.name,
                source=sightline.source,
                status="ok",
                message="; ".join(dict.fromkeys(prepared.notes)),
                assumed=" + ".join(dict.fromkeys(spectrum.assumed for spectrum in spectra)),
                z_qso=np.nan if prepared.z_qso is None else prepared.z_qso,
                z_path=float(np.diff(next(iter(paths.values()))[:, :2]).sum()) if paths else 0.0,
                n_systems=len(rows["systems"]),
                ra=ra,
                dec=dec,
                survey_id=spectra[0].survey_id,
            )
        ]
        columns["path"] = [
            {"sightline": sightline.name.encode(errors="replace"), "ion": ion.encode()}
            | dict(zip(("z_min", "z_max", "ew_limit"), path.T, strict=True))
            for ion, path in paths.items()
        ]
        return {
            name: catalogue.from_columns(dtype, columns[name])
            if name in columns
            else as_rows(dtype, rows.get(name, []))
            for name, dtype in types.items()
        }


def _numbered(fitted: list[tuple[Absorber, AbsorberRows]], sightline: str) -> tuple[dict[str, list], dict[str, list]]:
    """A sightline's records, and the parts of its long tables, with their references to one another filled in."""
    absorbers = [each for _, each in fitted]
    rows: dict[str, list] = {
        name: [row._replace(system=number) for number, each in enumerate(absorbers) for row in getattr(each, name)]
        for name in ("components", "totals", "lines", "segments", "generations")
    }
    rows["systems"] = [
        each.system._replace(id=f"{sightline}_{each.system.ion}_{each.system.z:.5f}", sightline=sightline)
        for each in absorbers
    ]
    for number, (absorber, _) in enumerate(fitted):
        phases = (
            row.group
            for row, (other, _) in zip(rows["systems"], fitted[:number], strict=False)
            if other.ion != absorber.ion and is_same_gas(absorber, other)
        )
        rows["systems"][number] = rows["systems"][number]._replace(group=next(phases, rows["systems"][number].id))
    firsts = np.cumsum([0, *(row.pixels for row in rows["segments"])])
    rows["segments"] = [row._replace(first_pixel=first) for row, first in zip(rows["segments"], firsts, strict=False)]
    return rows, {
        "pixels": [each.pixels for each in absorbers if each.pixels],
        "samples": [each.samples | {"system": number} for number, each in enumerate(absorbers) if each.samples],
    }


def make_job(
    atomic: str | Path | None,
    components: str | Path | None,
    inject: int,
    settings: dict[str, Any],
    quasars: str | Path | None = None,
) -> Job:
    table = atomic_table(atomic)
    listed = read_clouds(Path(components)) if components else []
    try:
        listed = [
            cloud._replace(ion=UNKNOWN if cloud.ion.lower() == UNKNOWN else table.name(cloud.ion or "MgII"))
            for cloud in listed
        ]
    except InputError as error:
        raise InputError(f"{components}: {error}") from None
    if not 0 <= inject <= _MOST_INJECTIONS:
        raise InputError(f"--inject cannot be {inject}; give a number from 0 to {_MOST_INJECTIONS}")
    also, skipped = (
        [each] if isinstance(each := settings.get(name) or (), str) else each for name in ("also", "skip_line")
    )
    ions = [ALL if name.strip().lower() == ALL else table.name(name) for names in also for name in names.split(",")]
    if ions and listed:
        raise InputError(f"{components}: --also cannot add ions to listed clouds; add their rows to this table")
    lines = [table.line(name).name for names in skipped for name in names.split(",")]
    return Job(
        table,
        replace(Settings(**settings), also=tuple(ions), skip_line=tuple(lines)),
        listed,
        inject,
        Quasars(Path(quasars)) if quasars else None,
    )
