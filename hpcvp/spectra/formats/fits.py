"""Telling the FITS layouts apart."""

import contextlib
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from astropy.io import fits

from hpcvp.errors import InputError, one_line
from hpcvp.spectra.formats import image, surveys
from hpcvp.spectra.formats.pairs import flux_partner
from hpcvp.spectra.formats.raw import Raw, role_of
from hpcvp.spectra.formats.rows import table_rows
from hpcvp.spectra.formats.table import read_table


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
        if image.is_popler(hdus[0]):
            return [image.read_popler(hdus[0], path)]
        images, unknown = [], None
        for hdu in hdus:  # which reads each header only when it comes to it
            if surveys.is_desi(hdu):
                return surveys.read_desi(hdus, targets)
            if not hdu.fileinfo()["datSpan"]:  # its size, which astropy would work out afresh from the header
                continue
            if hdu.is_image:
                images.append(hdu)
            elif "FIBERMAP" not in hdu.name:
                rows = table_rows(hdu)
                if columns is None and surveys.is_sdss(rows):
                    return [surveys.read_sdss(rows, hdus)]
                if any(role_of(name) for name in rows.dtype.names or ()):
                    return [read_table(rows, hdu.header, hdus[0].header, path, columns)]
                unknown = unknown or (rows, hdu.header)
        if not images and unknown:
            return [read_table(*unknown, hdus[0].header, path, columns)]
        if not images:
            raise InputError(f"{path}: holds no data, or is truncated; copy the file again")
        if len(images) > 1 or not (partner := flux_partner(path)):
            return [image.read_image(hdus, next((hdu for hdu in images if hdu.name == "FLUX"), images[0]), path)]
    return read_fits(partner, columns, targets)


def is_lone_image(path: Path) -> bool:
    """Whether a file is one image and nothing else, and so needs a partner to be a spectrum."""
    with contextlib.suppress(InputError), _opened(path) as hdus:
        return [hdu.is_image for hdu in hdus if hdu.size] == [True] and not image.is_popler(hdus[0])
    return False


def count_targets(path: Path) -> int:
    """How many spectra a file holds. One that cannot be read counts as one, and fails when its turn comes."""
    with contextlib.suppress(InputError), _opened(path) as hdus:
        if any(surveys.is_desi(hdu) for hdu in hdus):
            return hdus["FIBERMAP"].header["NAXIS2"]
    return 1
