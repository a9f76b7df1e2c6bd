"""``fit``: spectra → catalogue."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError, explain
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import UNKNOWN, AtomicTable, atomic_table
from hpcvp.spectra.spectrum import Resolution, Spectrum, parse_medium
from hpcvp.stages import inputs, survey
from hpcvp.stages.absorber import Rows, Settings, fit_absorber, is_confirmed
from hpcvp.stages.expert import listed_absorbers
from hpcvp.stages.gather import gather_catalogue
from hpcvp.stages.inputs import Sightline
from hpcvp.stages.proposal import network_digest
from hpcvp.stages.sightline import Prepared
from hpcvp.store import catalogue
from hpcvp.store.clouds import read_clouds
from hpcvp.store.journal import Tables
from hpcvp.store.listed import ListedCloud
from hpcvp.store.output import Output
from hpcvp.store.schema import as_rows, fit_tables
from hpcvp.store.stamp import make_stamp

log = logging.getLogger(__name__)
# Room for ":" and a target's name after a file's name.
_TARGET_BYTES = 40
_MOST_INJECTIONS = 100_000


def fit(
    spectra: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    z: Sequence[float] | float | None = None,
    ion: Sequence[str] | str | None = None,
    resolution: Resolution = None,
    z_qso: float | None = None,
    manifest: str | Path | None = None,
    together: bool = False,
    wave_unit: str | None = None,
    air: bool = False,
    vacuum: bool = False,
    columns: str | None = None,
    mask: Sequence[str | tuple[float, float]] | None = None,
    components: str | Path | None = None,
    inject: int = 0,
    atomic: str | Path | None = None,
    overwrite: bool = False,
    comm: Any = None,
    **settings: Any,
) -> Path:
    """Fit the absorbers at redshifts ``z`` in some spectra, or search for them; write the catalogue ``out``,
    and return it.

    The options are those of ``hpcvp fit``; ``settings`` are ``criterion``, ``start``, ``widths``, ``companions``,
    ``alpha`` and ``seed``. A sightline that fails gets a row that says why, unless all do. Collective over ``comm``.
    """
    team, extra = Team(comm), [Path(path) for path in (atomic, components, manifest) if path]
    job = _job(atomic, components, inject, settings)
    source, wanted = (
        inputs.reading(resolution, wave_unit, parse_medium(air, vacuum), columns, mask),
        inputs.request(job.table, z, ion, z_qso),
    )
    pieces: list[list[Sightline]] = []
    files: list[Path] = []

    def plan() -> tuple[dict, dict]:
        sightlines = survey.list_sightlines(spectra, manifest, together, source, wanted, job.table)
        pieces.extend(survey.into_pieces(sightlines))
        files.extend(survey.input_files(sightlines) + extra)
        options = asdict(source) | asdict(wanted) | asdict(job.settings) | {"together": together, "inject": inject}
        options["model"] = network_digest()
        strangers = {cloud.sightline for cloud in job.listed} - {"", *(each.name for each in sightlines)}
        strangers = {name for name in strangers if name.rpartition(":")[0] not in {each.name for each in sightlines}}
        if strangers and not job.for_sightlines(len(sightlines)).is_alone:
            log.warning("%s: rows left out, as no input is named %s", components, ", ".join(sorted(strangers)[:8]))
        widths = [
            max(len(text.encode(errors="replace")) for text in texts)
            for texts in zip(*((each.name, each.source) for each in sightlines), strict=True)
        ]
        return make_stamp(catalogue.KIND, None, options, files), fit_tables(widths[0] + _TARGET_BYTES, widths[1])

    stamp, types = team.on_root(plan)
    job = job.for_sightlines(team.on_root(lambda: sum(map(len, pieces))))

    def work(piece: list[Sightline]) -> Tables:
        return catalogue.join(
            [job.tables(*loaded, types) for sightline in piece for loaded in inputs.load(sightline)], types
        )

    with Output(team, Path(out), stamp, folder=False, overwrite=overwrite, inputs=files) as output:
        if not output.finished:
            gather_catalogue(team, output, types, pieces, work, "fit (pieces)")
            team.on_root(lambda: _refuse_if_all_failed(output))
            output.publish()
    return output.path


def fit_spectrum(
    spectrum: Spectrum | Sequence[Spectrum],
    *,
    z: Sequence[float] | float | None = None,
    ion: Sequence[str] | str | None = None,
    z_qso: float | None = None,
    mask: Sequence[str | tuple[float, float]] | None = None,
    components: str | Path | None = None,
    inject: int = 0,
    atomic: str | Path | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """``fit`` with no files: one sightline in, and the catalogue's tables out, as astropy Tables by name.

    Several spectra are fitted together. Bad input raises ``InputError``.
    """
    ranges = inputs.reading(None, None, None, None, mask).masks
    spectra = [each.without(ranges) for each in ([spectrum] if isinstance(spectrum, Spectrum) else spectrum)]
    job = _job(atomic, components, inject, settings).for_sightlines(1)
    sources = tuple(inputs.Source(Path(each.name)) for each in spectra)
    sightline = replace(inputs.request(job.table, z, ion, z_qso), name=spectra[0].name, sources=sources)
    types = fit_tables(len(sightline.name.encode()), len(sightline.source.encode()))
    return {name: catalogue.as_astropy(rows) for name, rows in job.solve(sightline, spectra, types).items()}


@dataclass(frozen=True)
class _Job:
    """What is the same for every sightline."""

    table: AtomicTable
    settings: Settings
    listed: Sequence[ListedCloud]
    inject: int
    is_alone: bool = False  # one sightline, and listed clouds of one: they belong together whatever their names

    def for_sightlines(self, count: int) -> "_Job":
        return replace(self, is_alone=count == 1 and len({cloud.sightline for cloud in self.listed}) <= 1)

    def tables(self, sightline: Sightline, spectra: list[Spectrum] | InputError, types: dict) -> Tables:
        """A sightline's rows. If it fails, for any reason, one row says why."""
        try:
            if isinstance(spectra, InputError):
                raise spectra
            return self.solve(sightline, spectra, types)
        except Exception as error:
            message = explain(error, sightline.source)
        row = {"id": sightline.name, "source": sightline.source, "status": "failed", "message": message}
        return {name: as_rows(dtype, [row] * (name == "sightlines")) for name, dtype in types.items()}

    def solve(self, sightline: Sightline, spectra: list[Spectrum], types: dict) -> Tables:
        prepared, rows, pixels = Prepared(sightline, spectra, self.table), Rows({name: [] for name in types}), []
        paths: dict[str, np.ndarray] = {}
        if self.listed:
            own = [cloud for cloud in self.listed if cloud.sightline in ("", sightline.name) or self.is_alone]
            absorbers = listed_absorbers(own, prepared)
        else:
            found, paths = prepared.found
            absorbers = [(absorber, []) for absorber in found]
        for absorber, listed in absorbers:
            own_rows, own_pixels = fit_absorber(prepared, absorber, self.settings, listed)
            system = own_rows["systems"][0]
            if paths and not is_confirmed(system):
                continue
            system |= {"id": f"{sightline.name}_{system['ion']}_{system['z']:.5f}", "sightline": sightline.name}
            number = len(rows["systems"])
            for name, new in own_rows.items():
                rows[name] += [row | {"system": number} for row in new]
            pixels += [own_pixels] if own_pixels else []
        if self.listed and (unused := [cloud for cloud in own if cloud not in prepared.refitted]):
            named = ", ".join(f"{cloud.ion} at {cloud.z:.5f}" for cloud in unused[:4]) + ", ..." * (len(unused) > 4)
            prepared.notes.append(f"--components: {len(unused)} left out, with no pixels or at no --z: {named}")
        if self.inject and paths:
            from hpcvp.stages.completeness import inject_doublets

            rows["injections"] = inject_doublets(prepared, spectra, self.inject, self.settings.seed)
        for row, first in zip(
            rows["segments"], np.cumsum([0, *(row["pixels"] for row in rows["segments"])]), strict=False
        ):
            row["first_pixel"] = first
        rows["sightlines"] = [
            {
                "id": sightline.name,
                "source": sightline.source,
                "status": "ok",
                "message": "; ".join(dict.fromkeys(prepared.notes)),
                "assumed": " + ".join(dict.fromkeys(spectrum.assumed for spectrum in spectra)),
                "z_qso": np.nan if prepared.z_qso is None else prepared.z_qso,
                "z_path": float(np.diff(next(iter(paths.values()))[:, :2]).sum()) if paths else 0.0,
                "n_systems": len(rows["systems"]),
            }
        ]
        tables = {name: as_rows(types[name], found) for name, found in rows.items()}
        steps = [
            {
                "sightline": sightline.name.encode(errors="replace"),
                "ion": ion.encode(),
                **dict(zip(("z_min", "z_max", "ew_limit"), path.T, strict=True)),
            }
            for ion, path in paths.items()
        ]
        return tables | {
            "pixels": catalogue.from_columns(types["pixels"], pixels),
            "path": catalogue.from_columns(types["path"], steps),
        }


def _job(atomic: str | Path | None, components: str | Path | None, inject: int, settings: dict[str, Any]) -> _Job:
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
    return _Job(table, Settings(**settings), listed, inject)


def _refuse_if_all_failed(output: Output) -> None:
    with catalogue.open_catalogue(output.result) as result:
        if any((rows["status"] == b"ok").any() for rows in result.blocks("sightlines")):
            return
        count, message = len(result["sightlines"]), result["sightlines"][0]["message"].decode()
    shutil.rmtree(output.work)
    raise InputError(message + (f" (all {count} sightlines failed)" if count > 1 else ""))
