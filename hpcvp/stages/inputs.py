"""From files, options or a manifest to the list of sightlines, and cutting that list into pieces of work."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, AtomicTable
from hpcvp.spectra.formats.pairs import error_partner, flux_partner
from hpcvp.spectra.read import is_fits, read_raw
from hpcvp.spectra.spectrum import Resolution, Spectrum, interpret, parse_range, parse_resolution, parse_unit
from hpcvp.textfile import Row, read_rows

# A piece is about a second's work: this many bytes of input, or this many targets of a many-target file.
_PIECE_BYTES, _PIECE_TARGETS = 1_000_000, 32
# Only files above this size are opened in advance to count their targets.
_MANY_TARGET_BYTES = 12_000_000
_HIGHEST_Z = 15.0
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


@dataclass(frozen=True)
class Source:
    """A file, and how to read it. ``velocity_offset`` is added to its velocities, in km/s."""

    path: Path
    resolution: Resolution = None
    wave_unit: str | None = None
    air: bool | None = None  # None leaves it to the file
    columns: str | None = None
    masks: tuple[tuple[float, float], ...] = ()
    velocity_offset: float = 0.0


@dataclass(frozen=True)
class Sightline:
    """Files to be fitted together. With no ``redshifts``, pairs of z and lead ion, it is searched for ``ions``."""

    name: str
    sources: tuple[Source, ...]
    ions: tuple[str, ...] = ()
    redshifts: tuple[tuple[float, str], ...] = ()
    z_qso: float | None = None
    targets: tuple[int, int | None] = (0, None)  # rows of a many-target file
    fault: str = ""  # in its row of the manifest

    @property
    def source(self) -> str:
        return " + ".join(str(source.path) for source in self.sources)


def request(
    table: AtomicTable, z: Sequence[float] | float | None, ion: Sequence[str] | str | None, z_qso: float | None
) -> Sightline:
    """What to look for, checked, as a sightline with no files yet."""
    redshifts = [] if z is None else np.atleast_1d(z).astype(float).tolist()
    for name, value in [*(("--z", value) for value in redshifts), ("--z-qso", z_qso or 0)]:
        if not -0.01 < value < _HIGHEST_Z:
            raise InputError(f"{name} cannot be {value}; give a redshift from 0 to {_HIGHEST_Z:g}")
    names = ion.split(",") if isinstance(ion, str) else [part for name in ion or () for part in name.split(",")]
    ions = tuple(dict.fromkeys(table.doublet(name)[0].ion for name in names))
    return Sightline("", (), ions, tuple((value, name) for value in redshifts for name in ions or ("MgII",)), z_qso)


def reading(
    resolution: Resolution,
    wave_unit: str | None,
    air: bool,
    columns: str | None,
    masks: Sequence[str | tuple[float, float]] | None,
) -> Source:
    """How to read, checked, as a source with no file yet."""
    parse_resolution(resolution)
    ranges = tuple(
        parse_range(mask if isinstance(mask, str) else "{}-{}".format(*mask), "--mask") for mask in masks or ()
    )
    return Source(Path(), resolution, parse_unit(wave_unit), air or None, columns, ranges)


def list_sightlines(
    paths: Sequence[str | Path] | str | Path,
    manifest: str | Path | None,
    together: bool,
    source: Source,
    wanted: Sightline,
    table: AtomicTable,
) -> list[Sightline]:
    """The sightlines of some files or of a manifest. ``source`` and ``wanted`` hold the options for all of them."""
    files = [Path(paths)] if isinstance(paths, str | Path) else list(dict.fromkeys(map(Path, paths)))
    if bool(files) == bool(manifest):
        raise InputError("give either spectra or a --manifest that lists them")
    if manifest:
        return _from_manifest(Path(manifest), source, wanted, table, together)
    given = set(files)
    # A glob catches error images too.
    files = [
        path
        for path in files
        if not (
            is_fits(path)
            and re.search(r"(e|err|error|sig)\.", path.name, re.IGNORECASE)
            and flux_partner(path) in given
            and _is_lone_image(path)
        )
    ]
    names = _names(files)
    groups = [files] if together else [[path] for path in files]
    return [
        replace(wanted, name=names[group[0]], sources=tuple(replace(source, path=path) for path in group))
        for group in groups
    ]


def _is_lone_image(path: Path) -> bool:
    from hpcvp.spectra.formats.fits import is_lone_image

    return is_lone_image(path)


def _names(files: Sequence[Path]) -> dict[Path, str]:
    """Each file's name without its endings, or its whole path where that would not be unique."""
    stems = {path: re.sub(r"\.\w{1,5}(\.gz)?$", "", path.name) for path in files}
    counts = Counter(stems.values())
    return {path: stem if counts[stem] == 1 else str(path) for path, stem in stems.items()}


def _from_manifest(
    manifest: Path, source: Source, wanted: Sightline, table: AtomicTable, together: bool
) -> list[Sightline]:
    rows = read_rows(manifest, _MANIFEST, ("path",), strict=True)
    if not rows:
        raise InputError(f"{manifest}: lists no spectra; add a row for each file")
    paths = [manifest.parent / Path(row.text("path")).expanduser() for row in rows]
    paths = [
        path if path.exists() or not Path(row.text("path")).is_file() else Path(row.text("path"))
        for path, row in zip(paths, rows, strict=True)
    ]
    names, sightlines = _names(paths), dict[str, Sightline]()
    for path, row in zip(paths, rows, strict=True):
        name = row.text("sightline") or names[paths[0] if together else path]
        known = sightlines.get(name, Sightline(name, ()))
        try:
            sightlines[name] = _with_row(known, row, replace(source, path=path), wanted, table)
        except InputError as error:
            fault = str(error) if str(error).startswith(row.where) else f"{row.where}: {error}"
            sightlines[name] = replace(known, sources=known.sources or (Source(path),), fault=fault)
    return [
        replace(each, redshifts=each.redshifts or wanted.redshifts, ions=each.ions or wanted.ions)
        for each in sightlines.values()
    ]


def _with_row(known: Sightline, row: Row, source: Source, wanted: Sightline, table: AtomicTable) -> Sightline:
    air, resolution = row.text("air").lower().strip("-"), row.text("resolution")
    if air and air not in _YES + _NO:
        raise InputError(f"air is '{air}'; write yes or no")
    if not row.text("path"):
        raise InputError("path is empty; name a spectrum there")
    own = reading(
        resolution if ":" in resolution else row.number("resolution") or source.resolution,
        row.text("wave_unit").strip("-") or source.wave_unit,
        False,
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


def input_files(sightlines: Sequence[Sightline]) -> list[Path]:
    """Every file that the result depends on."""
    paths = [source.path for sightline in sightlines for source in sightline.sources]
    return paths + [
        partner
        for path in paths
        if re.search(r"(f|flux|flx)\.", path.name, re.IGNORECASE) and (partner := error_partner(path))
    ]


def into_pieces(sightlines: Sequence[Sightline]) -> list[list[Sightline]]:
    """Consecutive sightlines in pieces of about equal size, which do not depend on the ranks."""
    pieces: list[list[Sightline]] = []
    room = 0
    for sightline in sightlines:
        size, path = (
            sum(source.path.stat().st_size for source in sightline.sources if source.path.is_file()),
            sightline.sources[0].path,
        )
        if size > _MANY_TARGET_BYTES and is_fits(path) and len(sightline.sources) == 1:
            from hpcvp.spectra.formats.fits import count_targets

            pieces += [
                [replace(sightline, targets=(row, row + _PIECE_TARGETS))]
                for row in range(0, count_targets(path), _PIECE_TARGETS)
            ]
            room = 0
            continue
        if room <= 0:
            pieces.append([])
            room = _PIECE_BYTES
        pieces[-1].append(sightline)
        room -= max(size, _PIECE_BYTES // _PIECE_TARGETS)
    return pieces


def load(sightline: Sightline) -> Iterator[tuple[Sightline, list[Spectrum] | InputError]]:
    """The sightline with its spectra, or with why they cannot be read. A many-target file gives many."""
    try:
        if sightline.fault:
            raise InputError(sightline.fault)
        raws = [read_raw(source.path, source.columns, slice(*sightline.targets)) for source in sightline.sources]
        if len(raws) > 1 and max(map(len, raws)) > 1:
            raise InputError(f"{sightline.source}: a file of many targets cannot join others; fit it alone")
    except InputError as error:
        yield sightline, error
        return
    for files in zip(*raws, strict=True):
        target = f":{files[0].target}" if files[0].target else ""
        try:
            spectra: list[Spectrum] | InputError = [
                _offset(
                    interpret(raw, f"{source.path}{target}", source.resolution, source.wave_unit, source.air), source
                )
                for raw, source in zip(files, sightline.sources, strict=True)
            ]
        except InputError as error:
            spectra = error
        yield replace(sightline, name=sightline.name + target), spectra


def _offset(spectrum: Spectrum, source: Source) -> Spectrum:
    if source.velocity_offset:
        wavelength, assumed = (
            spectrum.wavelength * (1 + source.velocity_offset / C_KMS),
            f"{spectrum.assumed}; moved by {source.velocity_offset:+g} km/s",
        )
        spectrum = replace(spectrum, wavelength=wavelength, assumed=assumed, is_topocentric=False)
    return spectrum.without(source.masks)
