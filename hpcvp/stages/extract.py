"""``extract``: spectra → a doublet set of their real absorbers, rebinned for ``predict``."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcvp.analysis.sightline import Prepared
from hpcvp.errors import InputError, Skipped, explain
from hpcvp.parallel.progress import progress
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import C_KMS, AtomicTable, atomic_table
from hpcvp.physics.detection import apparent_optical_depth, optical_depth_quantiles
from hpcvp.physics.instrument import FWHM_PER_SIGMA, Instrument, lsf_sigma_kms
from hpcvp.physics.rebin import rebin
from hpcvp.search.candidates import Absorber
from hpcvp.spectra import sources, survey
from hpcvp.spectra.spectrum import Resolution, parse_medium
from hpcvp.store import doublets
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp


class _Doublet(NamedTuple):
    id: bytes
    z: float
    resolution: float
    flux: np.ndarray
    error: np.ndarray


def extract(
    spectra: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    z: Sequence[float] | float | None = None,
    ion: str | None = None,
    resolution: Resolution = None,
    z_qso: float | None = None,
    manifest: str | Path | None = None,
    together: bool = False,
    wave_unit: str | None = None,
    air: bool = False,
    vacuum: bool = False,
    columns: str | None = None,
    mask: Sequence[str | tuple[float, float]] | None = None,
    atomic: str | Path | None = None,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Cut the doublets of one ion out of spectra into ``out``, a file if it ends in .h5 and else a folder, and
    return it.

    The options are ``fit``'s. Collective over ``comm``.
    """
    team, path, table = Team(comm), Path(out), atomic_table(atomic)
    source, wanted = (
        sources.reading(resolution, wave_unit, parse_medium(air, vacuum), columns, mask),
        sources.request(table, z, ion, z_qso),
    )
    sightlines: list[sources.Sightline] = []
    team.on_root(lambda: sightlines.extend(survey.list_sightlines(spectra, manifest, together, source, wanted, table)))
    ions = team.on_root(lambda: _one_ion(sightlines))
    files = survey.input_files(sightlines) + [Path(extra) for extra in (manifest, atomic) if extra]
    stamp = team.on_root(
        lambda: make_stamp(doublets.KIND, None, asdict(source) | asdict(wanted) | {"together": together}, files)
    )
    with Output(team, path, stamp, folder=path.suffix != ".h5", overwrite=overwrite, inputs=files) as output:
        if output.finished:
            return output.path
        results: dict[int, list[_Doublet | str]] = {}

        def work(numbered: tuple[int, list[sources.Sightline]]) -> tuple[int, list[_Doublet | str]]:
            return numbered[0], [
                item for sightline in numbered[1] for item in _cut(replace(sightline, ions=ions), table)
            ]

        def collect(receipt: tuple[int, list[_Doublet | str]]) -> None:
            results[receipt[0]] = receipt[1]
            advance(1)

        def write() -> dict[str, Any]:
            items = [item for number in sorted(results) for item in results[number]]
            found, failed = (
                [item for item in items if isinstance(item, _Doublet)],
                [item for item in items if isinstance(item, str)],
            )
            if not found:
                raise InputError(
                    failed[0]
                    if failed
                    else f"{sightlines[0].source}: no {ions[0]} doublet was found; give its redshift with --z"
                )
            arrays = {
                name: np.array(values) for name, values in zip(_Doublet._fields, zip(*found, strict=True), strict=True)
            }
            record = {"ion": ions[0], "failed": len(failed), "first_failure": "".join(failed[:1])}
            target = output.result if path.suffix == ".h5" else output.result / doublets.shard_name(0)
            doublets.write_doublets(target, stamp | record, arrays | {"velocity": Instrument().velocity})
            return record

        pieces = survey.into_pieces(sightlines)
        with progress(team, "extract (pieces)", len(pieces)) as advance:
            share_out(team, enumerate(pieces), work, collect)
        output.publish(team.on_root(write))
    return output.path


def _one_ion(sightlines: Sequence[sources.Sightline]) -> tuple[str, ...]:
    ions = {ion for sightline in sightlines for ion in (*sightline.ions, *(ion for _, ion in sightline.redshifts))} or {
        "MgII"
    }
    if len(ions) > 1:
        raise InputError(f"a doublet set holds one ion, not {' and '.join(sorted(ions))}; extract each on its own")
    return tuple(ions)


def _cut(sightline: sources.Sightline, table: AtomicTable) -> Iterator[_Doublet | str]:
    """Each doublet of a sightline, or why there are none."""
    for target, spectra in sources.load(sightline):
        try:
            if isinstance(spectra, Skipped):
                continue
            if isinstance(spectra, InputError):
                raise spectra
            prepared = Prepared(target, spectra, table)
            yield from [_rebinned(prepared, absorber) for absorber in prepared.found[0]]
        except Exception as error:
            yield explain(error, target.source)


def _rebinned(prepared: Prepared, absorber: Absorber) -> _Doublet:
    """Both members on the standard grid, about the redshift that halves the blue member's optical depth."""
    spectrum, pair, velocity, centre = (
        prepared.whole.spectrum,
        prepared.table.doublet(absorber.ion),
        Instrument().velocity,
        absorber.centre,
    )
    own = spectrum.position - pair[0].position
    inside = ((own[:, None] >= absorber.ranges[:, 0]) & (own[:, None] <= absorber.ranges[:, 1])).any(axis=1) & (
        spectrum.error > 0
    )
    if inside.any():
        tau = apparent_optical_depth(spectrum.flux[inside], spectrum.error[inside])
        centre = float(
            np.nan_to_num(optical_depth_quantiles(own[inside], spectrum.width[inside], tau, [0.5])[0], nan=centre)
        )
    pixels = np.zeros((2, 2, len(velocity)), np.float32)
    for member, line in enumerate(pair):
        part = spectrum.between(*(line.position + centre + 2 * velocity[[0, -1]]))
        if part.stop - part.start > 2:
            pixels[:, member] = rebin(
                spectrum.position[part] - line.position - centre, spectrum.flux[part], spectrum.error[part], velocity
            )
    # The old pixels blurred the lines once when they were recorded, and once more in being spread over the new.
    pixel = min(int(own.searchsorted(centre)), len(own) - 1)
    sigma = np.hypot(lsf_sigma_kms(spectrum.resolution[pixel]), spectrum.width[pixel] / np.sqrt(6))
    z = float(np.expm1(centre / C_KMS))
    return _Doublet(
        f"{prepared.sightline.name}_{z:.5f}".encode(errors="replace"),
        z,
        C_KMS / FWHM_PER_SIGMA / sigma,
        pixels[0],
        pixels[1],
    )
