"""Finding by name the file that goes with another: an error image, a flux image, or DESI's redshifts."""

import os
import re
from collections.abc import Callable
from pathlib import Path

_ENDINGS = (
    ("f", "e"),
    ("F", "E"),
    ("flux", "err"),
    ("flux", "error"),
    ("flux", "sig"),
    ("flx", "err"),
    ("", "e"),
    ("", "_e"),
    ("", "_err"),
    ("", ".sig"),
)


Exists = Callable[[Path], bool]


def _partner(path: Path, endings: tuple[tuple[str, str], ...], exists: Exists) -> Path | None:
    name = re.fullmatch(r"(.*?)(\.fits?)(\.gz)?", path.name, re.IGNORECASE)
    for own, other in endings if name else ():
        if name and name[1].endswith(own):
            for zipped in ("", ".gz"):
                partner = path.with_name(name[1].removesuffix(own) + other + name[2] + zipped)
                if exists(partner):
                    return partner
    return None


def error_partner(path: Path, exists: Exists = os.path.isfile) -> Path | None:
    """The error image beside a flux image."""
    return _partner(path, _ENDINGS, exists)


def flux_partner(path: Path, exists: Exists = os.path.isfile) -> Path | None:
    """The flux image beside a file that is named as an error image."""
    return _partner(path, tuple((error, flux) for flux, error in _ENDINGS), exists)


def redrock_partner(path: Path, exists: Exists = os.path.isfile) -> Path | None:
    """The file of redshifts beside a DESI coadd, if there is one."""
    partner = path.with_name(path.name.replace("coadd-", "redrock-", 1)) if path.name.startswith("coadd-") else None
    return partner if partner and exists(partner) else None
