"""From files or a manifest to the list of sightlines, and cutting that list into pieces of work.

Nothing here raises an error about one file: that file gets its own when its turn comes.
"""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpcvp.errors import InputError
from hpcvp.physics.atomic import AtomicTable
from hpcvp.spectra.formats.pairs import error_partner, flux_partner, redrock_partner
from hpcvp.spectra.manifest import read_manifest
from hpcvp.spectra.read import is_fits
from hpcvp.spectra.sources import Sightline, Source, file_names

# A piece is about a second's work: this many bytes of input, or this many targets of a many-target file.
_PIECE_BYTES, _PIECE_TARGETS = 1_000_000, 32
# Only files above this size are opened in advance to count their targets.
_MANY_TARGET_BYTES = 12_000_000
_TEXT = re.compile(r"\.(txt|dat|spec|asc|ascii|tbl|e?csv|tsv)(\.gz)?$", re.IGNORECASE)
_DESI_OTHERS = re.compile(r"(redrock|rrmodel|zbest|zmtl|emline|qso_mgii|qso_qn|spectra|hpixexp)-")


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
        return read_manifest(Path(manifest), source, wanted, table, together)
    named, files = set(files), list(dict.fromkeys(each for path in files for each in _spectra_under(path)))
    given = set(files)
    # A glob catches error images too.
    files = [
        path
        for path in files
        if not (
            is_fits(path)
            and re.search(r"(e|err|error|sig)\.", path.name, re.IGNORECASE)
            and flux_partner(path, given.__contains__)
            and _is_lone_image(path)
        )
    ]
    names = file_names(files)
    groups = [files] if together else [[path] for path in files]
    return [
        replace(
            wanted,
            name=names[group[0]],
            sources=tuple(replace(source, path=path, is_named=path in named) for path in group),
        )
        for group in groups
    ]


def _spectra_under(path: Path) -> list[Path]:
    """A file itself; or the files anywhere under a folder that may be spectra, and the folder if there are none."""
    found, errors = list[Path](), list[OSError]()
    for folder, folders, names in os.walk(path, onerror=errors.append) if os.path.isdir(path) else ():
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # Beside its coadds, DESI keeps several other kinds of FITS file.
        is_desi = any(name.startswith("coadd-") for name in names)
        found += [
            Path(folder, name)
            for name in sorted(names)
            if _may_be_spectrum(name) and not (is_desi and _DESI_OTHERS.match(name))
        ]
    return found + [Path(error.filename) for error in errors] or [path]


def _may_be_spectrum(name: str) -> bool:
    return not name.lower().startswith((".", "readme", "licen")) and (is_fits(Path(name)) or bool(_TEXT.search(name)))


def _is_lone_image(path: Path) -> bool:
    from hpcvp.spectra.formats.fits import is_lone_image

    return is_lone_image(path)


def input_files(sightlines: Sequence[Sightline]) -> list[Path]:
    """Every file that the result may depend on, with the partners of flux and error images."""

    @functools.cache
    def listing(folder: Path) -> set[str] | None:
        with contextlib.suppress(OSError, ValueError):
            return set(os.listdir(folder))
        return None

    def exists(path: Path) -> bool:  # one call for each folder, and not forty for each file
        return os.path.isfile(path) if (names := listing(path.parent)) is None else path.name in names

    paths = [source.path for sightline in sightlines for source in sightline.sources]
    return paths + [
        partner
        for path in paths
        for find in (error_partner, flux_partner, redrock_partner)
        if (partner := find(path, exists))
    ]


def into_pieces(sightlines: Sequence[Sightline]) -> list[list[Sightline]]:
    """Consecutive sightlines in pieces of about equal size, which do not depend on the ranks."""
    pieces: list[list[Sightline]] = []
    room = 0
    for sightline in sightlines:
        paths = [source.path for source in sightline.sources]
        size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
        if size > _MANY_TARGET_BYTES and is_fits(paths[0]) and len(paths) == 1 and not sightline.fault:
            from hpcvp.spectra.formats.fits import count_targets

            if rows := range(0, count_targets(paths[0]), _PIECE_TARGETS):
                pieces += [[replace(sightline, targets=(row, row + _PIECE_TARGETS))] for row in rows]
                room = 0
                continue
        if room <= 0:
            pieces.append([])
            room = _PIECE_BYTES
        pieces[-1].append(sightline)
        room -= max(size, _PIECE_BYTES // _PIECE_TARGETS)
    return pieces
