"""Telling the FITS layouts apart."""

import contextlib
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from astropy.io import fits

from hpcvp.errors import InputError, one_line
from hpcvp.spectra.formats import image, surveys, table
from hpcvp.spectra.formats.pairs import error_partner, flux_partner, redrock_partner
from hpcvp.spectra.formats.raw import Raw, join_extensions
from hpcvp.spectra.formats.rows import table_rows


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file, fits.open(file, memmap=False) as hdus:
            yield hdus
    except (OSError, EOFError, TypeError, ValueError, KeyError, zlib.error, fits.VerifyError) as error:
        cause = getattr(error, "strerror", None) or f"truncated or damaged: {one_line(error)[:70]}"
        raise InputError(f"{path}: cannot be read as FITS ({cause}); check the path, or copy the file again") from None


def read_fits(path: Path, columns: str | None, targets: slice) -> list[Raw]:
    with _opened(path) as hdus:
        if surveys.is_spspec(hdus[0]):
            return [surveys.read_spspec(hdus)]
        if image.is_popler(hdus[0]):
            return [image.read_popler(hdus, path)]
        images, tables = [], []
        for hdu in hdus:  # which reads each header only when it comes to it
            if surveys.is_desi(hdu):
                return surveys.read_desi(hdus, targets, _redshifts_beside(path))
            if not hdu.fileinfo()["datSpan"]:  # its size, which astropy would work out afresh from the header
                continue
            if hdu.is_image:
                images.append(hdu)
            elif "FIBERMAP" not in hdu.name:
                rows = table_rows(hdu)
                if columns is None and surveys.is_sdss(rows):
                    return [surveys.read_sdss(rows, hdus)]
                tables.append((hdu, rows))
        _check_length(hdus, path)
        spectra = [(hdu, rows) for hdu, rows in tables if table.is_spectrum(rows)]
        if spectra or (tables and not images):
            parts, left = _read_tables(spectra or tables, hdus[0].header, path, columns), images
        elif not images:
            raise InputError(f"{path}: holds no data, or is truncated; copy the file again")
        elif len(images) == 1 and (partner := flux_partner(path)) and is_lone_image(partner):
            return read_fits(partner, columns, targets)
        else:
            (groups, left), errors = image.group_images(images), _error_image(path)
            parts = [raw for group in groups for raw in image.read_images(hdus, group, path, columns, errors)]
        note = f"images not used: {', '.join(hdu.name or 'unnamed' for hdu in left)}"
        return [raw.noting(*[note] * bool(left)) for raw in join_extensions(parts, path)][targets]


def _redshifts_beside(path: Path) -> dict[int, float]:
    if not (partner := redrock_partner(path)):
        return {}
    with _opened(partner) as hdus:
        return surveys.redrock_redshifts(hdus)


def _check_length(hdus: Any, path: Path) -> None:
    """astropy stops without a word at a header that is cut short or damaged, which would lose the later orders."""
    place = hdus[-1].fileinfo()
    place["file"].seek(place["datLoc"] + place["datSpan"])
    if place["file"].read(2880).strip(b"\0 \n") or len(hdus) - 1 < (hdus[0].header.get("NSPEC") or 0) * (
        "PYPELINE" in hdus[0].header
    ):
        raise InputError(f"{path}: is truncated or damaged after extension {len(hdus) - 1}; copy the file again")


def _read_tables(tables: list[tuple[Any, Any]], primary: Any, path: Path, columns: str | None) -> list[Raw]:
    """Every table that holds a spectrum of the target. If some do, the others are named in a note."""
    parts, left, faults = list[Raw](), [], []
    for hdu, rows in tables:
        try:
            if len(tables) > 1 and image.NOT_THE_TARGET.search(hdu.name):
                raise InputError(f"{path}: its table {hdu.name} is not the target's spectrum; give a file that has it")
            parts += table.read_table(rows, hdu.header, primary, path, columns)
        except InputError as error:
            faults.append(error)
            left.append(f"extension {hdu.name} left out: {str(error).removeprefix(f'{path}: ').partition(';')[0]}")
    if not parts:
        raise faults[0]
    return [raw.noting(*left) for raw in parts]


def _error_image(path: Path) -> tuple[Path, Any] | None:
    if not (partner := error_partner(path)):
        return None
    with _opened(partner) as hdus:
        return next(((partner, hdu.data) for hdu in hdus if hdu.is_image and hdu.size), None)


def is_lone_image(path: Path) -> bool:
    """Whether a file is one image and nothing else, and so needs a partner to be a spectrum."""
    with contextlib.suppress(Exception), _opened(path) as hdus:
        found = [hdu for hdu in hdus if hdu.size]
        return len(found) == 1 and found[0].is_image and not image.is_popler(hdus[0])
    return False


def count_targets(path: Path) -> int:
    """How many targets a DESI file holds, and 0 for any other. One that cannot be read fails when its turn comes."""
    with contextlib.suppress(Exception), _opened(path) as hdus:
        if any(surveys.is_desi(hdu) for hdu in hdus):
            return int(hdus["FIBERMAP"].header["NAXIS2"])
    return 0
