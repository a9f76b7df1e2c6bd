"""Reading a spectrum, whatever its format."""

import os
import re
from pathlib import Path

from hpcvp.errors import InputError, suggest
from hpcvp.spectra.formats.raw import Raw
from hpcvp.spectra.formats.text import read_text
from hpcvp.spectra.spectrum import Resolution, Spectrum, interpret, parse_medium


def is_fits(path: Path) -> bool:
    return bool(re.search(r"\.(fits?|fts|fz)(\.gz)?$", path.name, re.IGNORECASE))


def read_raw(path: Path, columns: str | None = None, targets: slice = slice(None)) -> list[Raw]:
    """The spectra in a file, as it has them."""
    if os.path.isdir(path):
        raise InputError(f"{path}: is a folder that cannot be read, or has no spectra; name a FITS or text file")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path}: is a pipe or a device, which could keep a job waiting; save it as a file")
    if not is_fits(path):
        return [read_text(path, columns)]
    from hpcvp.spectra.formats.fits import read_fits  # a third of a second of astropy, which text does not need

    return read_fits(path, columns, targets)


def read_spectrum(
    path: str | Path,
    resolution: Resolution = None,
    wave_unit: str | None = None,
    air: bool = False,
    *,
    vacuum: bool = False,
    columns: str | None = None,
    target: int | str | None = None,
) -> Spectrum:
    """Read a FITS or text spectrum, gzipped or not.

    ``resolution``, ``wave_unit``, ``air`` and ``vacuum`` say what the file does not, and override what it does.
    ``columns`` names wavelength, flux and error, as in "WAVE,FLUX,ivar:WEIGHT". Of a file with many spectra,
    ``target`` picks one, by its row (an int) or its name (a str); by default it is the first that has data.
    """
    raws = read_raw(Path(path), columns, slice(target, target + 1) if isinstance(target, int) else slice(None))
    if target is None:
        chosen = [raw for raw in raws if (raw.error > 0).any()] or raws
    else:
        chosen = [
            raw for raw in raws if raw.target == target or (isinstance(target, int) and (raw.target or target == 0))
        ]
    if not chosen:
        remedy = (
            suggest(str(target), [raw.target for raw in raws[:20]]) if isinstance(target, str) else "count rows from 0"
        )
        raise InputError(f"{path}: has no target {target}; {remedy}")
    others = [f"the first of {len(raws)} targets with data"] * (target is None and len(raws) > 1)
    return interpret(
        chosen[0].noting(*others),
        f"{path}:{chosen[0].target}" if chosen[0].target else str(path),
        resolution,
        wave_unit,
        parse_medium(air, vacuum),
    )
