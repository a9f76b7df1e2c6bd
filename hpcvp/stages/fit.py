"""``fit``: spectra → catalogue."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hpcvp.analysis.job import make_job
from hpcvp.analysis.proposal import network_digest
from hpcvp.errors import InputError
from hpcvp.fitting.prior import BELIEFS
from hpcvp.parallel.team import Team
from hpcvp.spectra import sources, survey
from hpcvp.spectra.sources import Sightline
from hpcvp.spectra.spectrum import Resolution, Spectrum, parse_medium
from hpcvp.store import catalogue
from hpcvp.store.gather import gather_catalogue
from hpcvp.store.journal import Tables
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp
from hpcvp.store.tables import fit_tables

log = logging.getLogger(__name__)
# Room for ":" and a target's name after a file's name.
_TARGET_BYTES = 40


def fit(
    spectra: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    z: Sequence[float] | float | None = None,
    ion: Sequence[str] | str | None = None,
    resolution: Resolution = None,
    z_qso: float | None = None,
    quasars: str | Path | None = None,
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

    The options are those of ``hpcvp fit``; ``settings`` are ``method``, ``effort``, ``criterion``, ``start``,
    ``widths``, ``companions``, ``also``, ``skip_line``, ``alpha`` and ``seed``. A sightline that fails gets a row
    that says why, unless all do. Collective over ``comm``.
    """
    team, extra = Team(comm), [Path(path) for path in (atomic, components, manifest, quasars) if path]
    job = make_job(atomic, components, inject, settings, quasars)
    source, wanted = (
        sources.reading(resolution, wave_unit, parse_medium(air, vacuum), columns, mask),
        sources.request(job.table, z, ion, z_qso, is_searched=not (manifest or components)),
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
        stamp = make_stamp(catalogue.KIND, None, options, files) | {"prior": json.dumps(BELIEFS.record())}
        return stamp, fit_tables(widths[0] + _TARGET_BYTES, widths[1])

    stamp, types = team.on_root(plan)
    job = job.for_sightlines(team.on_root(lambda: sum(map(len, pieces))))

    def work(piece: list[Sightline]) -> Tables:
        return catalogue.join(
            [job.tables(*loaded, types) for sightline in piece for loaded in sources.load(sightline)], types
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
    ranges = sources.reading(None, None, None, None, mask).masks
    spectra = [each.without(ranges) for each in ([spectrum] if isinstance(spectrum, Spectrum) else spectrum)]
    job = make_job(atomic, components, inject, settings).for_sightlines(1)
    files = tuple(sources.Source(Path(each.name)) for each in spectra)
    sightline = replace(
        sources.request(job.table, z, ion, z_qso, is_searched=not components), name=spectra[0].name, sources=files
    )
    types = fit_tables(len(sightline.name.encode()), len(sightline.source.encode()))
    return {name: catalogue.as_astropy(rows) for name, rows in job.solve(sightline, spectra, types).items()}


def _refuse_if_all_failed(output: Output) -> None:
    with catalogue.open_catalogue(output.result) as result:
        if any((rows["status"] == b"ok").any() for rows in result.blocks("sightlines")):
            return
        count, message = len(result["sightlines"]), result["sightlines"][0]["message"].decode()
    shutil.rmtree(output.work)
    raise InputError(message + (f" (all {count} sightlines failed)" if count > 1 else ""))
