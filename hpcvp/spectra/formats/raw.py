"""What a reader hands back, and telling columns apart by name."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcvp.errors import InputError, suggest
from hpcvp.textfile import plain_name


@dataclass(frozen=True)
class Raw:
    """A spectrum as its file has it. ``error`` is a σ, and 0 where the file marks a pixel bad."""

    wavelength: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    layout: str
    unit: str | None = None
    air: bool | None = None
    resolution: np.ndarray | float | None = None
    frame: str | None = None
    correction_kms: float | None = None  # from the topocentric frame to the barycentric one
    z_qso: float | None = None
    target: str = ""  # where a file holds several


class Roles(NamedTuple):
    """Which columns hold what, and whether the uncertainty is an "error", a "var" or an "ivar"."""

    wavelength: int
    flux: int
    error: int
    kind: str


# In order of preference, as plain names.
_NAMES = {
    "wavelength": "wavelength wave wavel wav lambda lam wl λ wavelen wavelengths optwave spectralaxis loglam logwave w",
    "flux": "flux fluxreduced flam flambda fl fx fluxdensity normflux fluxnorm nflux normalisedflux normalizedflux "
    "optflam optcounts intensity spec f counts",
    "error": "error err errflux fluxerr fluxerror errorflux sigma sig σ uncertainty "
    "unc fluxunc fluxuncertainty errreduced "
    "noise er eflux dflux ferr errors errs sigflux fluxsig fluxsigma sigmaflux "
    "std stdev stddev staterr flamerr optflamsig "
    "optcountssig normerr errnorm normerror errornorm normalisederror normalizederror e",
    "var": "var variance fluxvar varflux fluxvariance",
    "ivar": "ivar invvar inversevariance fluxivar ivarflux",
}
_ROLE_OF = {name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names.split())}
_WAVE_SUFFIX = re.compile(r"(obs(erved)?|vac(uum)?|air|helio|bary|angstroms?|ang|aa|a|nm|um|microns?)+$")
_UNIT_WORDS = {
    "angstrom": r"angstro?e?ms?|ångströms?|ang|aa|å|a|0\.1 ?nm",
    "nm": r"nm|nanomet(?:er|re)s?",
    "um": r"[uµμ]m|microns?|micromet(?:er|re)s?",
    "m": r"m",
}


@functools.lru_cache(1024)
def role_of(name: str) -> tuple[str, int] | None:
    """The role that a column's name gives it, and its rank among that role's names."""
    plain = plain_name(name)
    if plain in _ROLE_OF:
        return _ROLE_OF[plain]
    stem = plain_name(re.split(r"[_/ ]", name.strip())[0])
    stems = [plain[:end] for end in range(2, len(plain)) if _WAVE_SUFFIX.fullmatch(plain[end:])]
    stems += [stem, re.sub(r"^(obs(erved)?|vac(uum)?|air)", "", plain)]
    is_wave = any(_ROLE_OF.get(stem, ("",))[0] == "wavelength" for stem in stems)
    return ("wavelength", len(_ROLE_OF)) if is_wave and not re.search(r"err|rest|disp", plain) else None


@functools.lru_cache(1024)
def unit_named(text: str) -> str | None:
    """The wavelength unit that a label spells, such as "nm", "wave_nm" or "Wavelength (Å)"."""
    words = [text.strip().lower(), *reversed(re.split(r"[\W_]+", text.lower()))]
    return next((unit for word in words for unit, pattern in _UNIT_WORDS.items() if re.fullmatch(pattern, word)), None)


def says_air(text: str) -> bool | None:
    """Whether a label speaks of air (True), vacuum (False) or neither. "Air to vacuum" and "not air" are no air."""
    text = re.sub(r"\b(not?|without)( in| converted to| corrected to)? (air|vacuum)", "", text, flags=re.IGNORECASE)
    if re.search(r"vac(uum)?[ _-]*(to|2|->)[ _-]*air", text, re.IGNORECASE):
        return True
    if re.search(r"(?<![a-z])vac", text, re.IGNORECASE):
        return False
    return True if re.search(r"(?<![a-z])air(?![a-z]| ?mass)", text, re.IGNORECASE) else None


def choose_columns(names: list[str], chosen: str | None, where: object) -> Roles:
    """The columns that the user ``chosen`` names, or else that their own ``names`` point to."""
    if chosen is not None:
        return _chosen_columns(names, chosen, where)
    best: dict[str, int] = {}
    for _, index, role in sorted(
        (found[1], index, found[0]) for index, name in enumerate(names) if (found := role_of(name))
    ):
        best.setdefault(role, index)
    kind = next((kind for kind in ("error", "ivar", "var") if kind in best), "error")
    for role in ("wavelength", "flux", kind):
        if role not in best:
            raise InputError(f"{where}: no {role} column among {', '.join(names)[:120]}; name the three with --columns")
    return Roles(best["wavelength"], best["flux"], best[kind], kind)


def _chosen_columns(names: list[str], chosen: str, where: object) -> Roles:
    parts = [part.strip() for part in chosen.split(",")]
    if len(parts) != 3:
        raise InputError(f"--columns cannot be '{chosen}'; give three names or numbers, as in WAVE,FLUX,ERR")
    kind, _, parts[2] = parts[2].rpartition(":")
    if kind not in ("", "var", "ivar"):
        raise InputError(f"--columns cannot be '{chosen}'; the third may begin only with 'var:' or 'ivar:'")
    indexes, lowered = [], [name.lower() for name in names]
    for part in parts:
        if part.isdigit() and 1 <= int(part) <= len(names):
            indexes.append(int(part) - 1)
        elif part.lower() in lowered:
            indexes.append(lowered.index(part.lower()))
        else:
            raise InputError(f"{where}: has no column '{part}'; {suggest(part, names)}")
    named = (role_of(names[indexes[2]]) or ("error",))[0]
    return Roles(indexes[0], indexes[1], indexes[2], kind or (named if named in ("var", "ivar") else "error"))


def as_sigma(values: np.ndarray, kind: str) -> np.ndarray:
    """An uncertainty as σ in float64, and 0 where it is not positive."""
    values = np.asarray(values, float)
    return np.power(values, {"error": 1, "var": 0.5, "ivar": -0.5}[kind], out=np.zeros_like(values), where=values > 0)


def linear_wavelength(values: np.ndarray, name: str) -> tuple[np.ndarray, str | None]:
    """A wavelength column, undoing a logarithm that its name declares, and the unit that the name gives."""
    values = np.asarray(values, float)
    return (10**values, "angstrom") if plain_name(name).startswith("log") else (values, unit_named(name))
