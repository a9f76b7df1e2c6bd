"""A sightline: its files, how to read them, and what to look for."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hpcvp.errors import InputError, Skipped, explain
from hpcvp.physics.atomic import C_KMS, AtomicTable
from hpcvp.spectra.read import read_raw
from hpcvp.spectra.spectrum import Resolution, Spectrum, interpret, parse_range, parse_resolution, parse_unit

_HIGHEST_Z = 15.0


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
    is_named: bool = True  # by the user, and not just found in a folder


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
    table: AtomicTable,
    z: Sequence[float] | float | None,
    ion: Sequence[str] | str | None,
    z_qso: float | None,
    *,
    is_searched: bool = True,
) -> Sightline:
    """What to look for, checked, as a sightline with no files yet. A search needs ions with a doublet."""
    redshifts = [] if z is None else np.atleast_1d(z).astype(float).tolist()
    for name, value in [*(("--z", value) for value in redshifts), ("--z-qso", z_qso or 0)]:
        if not -0.01 < value < _HIGHEST_Z:
            raise InputError(f"{name} cannot be {value}; give a redshift from 0 to {_HIGHEST_Z:g}")
    names = ion.split(",") if isinstance(ion, str) else [part for name in ion or () for part in name.split(",")]
    ions = tuple(
        dict.fromkeys(
            table.name(name) if redshifts or not is_searched else table.doublet(name)[0].ion for name in names
        )
    )
    return Sightline("", (), ions, tuple((value, name) for value in redshifts for name in ions or ("MgII",)), z_qso)


def reading(
    resolution: Resolution,
    wave_unit: str | None,
    air: bool | None,
    columns: str | None,
    masks: Sequence[str | tuple[float, float]] | None,
) -> Source:
    """How to read, checked, as a source with no file yet."""
    parse_resolution(resolution)
    ranges = tuple(
        parse_range(mask if isinstance(mask, str) else "{}-{}".format(*mask), "--mask") for mask in masks or ()
    )
    return Source(Path(), resolution, parse_unit(wave_unit), air, columns, ranges)


def file_names(files: Sequence[Path]) -> dict[Path, str]:
    """Each file's name without its endings, or its whole path where that would not be unique."""
    stems = {path: re.sub(r"\.\w{1,5}(\.gz)?$", "", path.name) for path in files}
    counts = Counter(stems.values())
    return {path: stem if counts[stem] == 1 else str(path) for path, stem in stems.items()}


def load(sightline: Sightline) -> Iterator[tuple[Sightline, list[Spectrum] | InputError]]:
    """The sightline with its spectra, or with why they cannot be read. A many-target file gives many."""
    try:
        if sightline.fault:
            raise InputError(sightline.fault)
        raws = [read_raw(source.path, source.columns, slice(*sightline.targets)) for source in sightline.sources]
        if len(raws) > 1 and max(map(len, raws)) > 1:
            raise InputError(f"{sightline.source}: a file of many targets cannot join others; fit it alone")
        if not all(raws):
            raise InputError(f"{sightline.source}: holds no target; leave it out")
    except Exception as error:
        # A folder of spectra often has a table about them too.
        is_table = any(not each.is_named and each.path.suffix.lower() == ".csv" for each in sightline.sources)
        yield sightline, (Skipped if is_table else InputError)(explain(error, sightline.source))
        return
    for files in zip(*raws, strict=True):
        target = f":{files[0].target}" if files[0].target else ""
        if what := files[0].not_a_target:
            yield (
                replace(sightline, name=sightline.name + target),
                Skipped(f"{sightline.source}{target}: is {what}; give a quasar's spectrum"),
            )
            continue
        try:
            spectra: list[Spectrum] | InputError = [
                _offset(
                    interpret(raw, f"{source.path}{target}", source.resolution, source.wave_unit, source.air), source
                )
                for raw, source in zip(files, sightline.sources, strict=True)
            ]
        except Exception as error:
            spectra = InputError(explain(error, sightline.source + target))
        yield replace(sightline, name=sightline.name + target), spectra


def _offset(spectrum: Spectrum, source: Source) -> Spectrum:
    def moved(part: Spectrum) -> Spectrum:
        assumed = f"{part.assumed}; moved by {source.velocity_offset:+g} km/s"
        wavelength = part.wavelength * (1 + source.velocity_offset / C_KMS)
        return replace(part, wavelength=wavelength, assumed=assumed, uncorrected_frame="")

    spectrum = spectrum.changed(moved) if source.velocity_offset else spectrum
    return spectrum.without(source.masks)
