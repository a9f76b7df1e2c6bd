"""Telling columns and extensions apart by their names."""

import functools
import re
from typing import NamedTuple

from hpcvp.errors import InputError, suggest
from hpcvp.textfile import plain_name

UNCERTAINTIES = ("error", "ivar", "var")
#: A "bad" column is non-zero for bad pixels and a "good" one for good pixels. A "mask" does not say which.
MASKS = ("good", "bad", "mask")


class Roles(NamedTuple):
    """Which columns hold what. ``kind`` is one of UNCERTAINTIES, and ``masks`` pairs columns with one of MASKS."""

    wavelength: int
    flux: int
    error: int
    kind: str
    masks: tuple[tuple[int, str], ...] = ()
    order: int | None = None

    @property
    def used(self) -> list[int]:
        return [*self[:3], *(index for index, _ in self.masks), *([] if self.order is None else [self.order])]


# In order of preference, as plain names.
_NAMES = {
    "wavelength": "wavelength wave wavel wav lambda lam wl λ wavelen wavelengths awav spectralaxis loglam logwave "
    "wavedatavacbary wavedataairbary w",
    "flux": "flux fluxreduced flam flambda fl fx fluxdensity normflux fluxnorm nflux normalisedflux normalizedflux "
    "intensity spec spectrum sci scidata f counts",
    "error": "error err errflux fluxerr fluxerror errorflux sigma sig σ uncertainty unc uncert fluxunc fluxuncertainty "
    "errreduced errdata noise er eflux dflux ferr errors errs sigflux fluxsig fluxsigma sigmaflux std stdev stddev "
    "staterr flamerr flamsig countssig normerr errnorm normerror errornorm normalisederror normalizederror e",
    "var": "var variance fluxvar varflux fluxvariance stat",
    "ivar": "ivar invvar inversevariance fluxivar ivarflux",
    "good": "dqwgt good gpm goodpix goodpixel goodpixels goodmask valid isgood",
    "bad": "qual quality qualdata dq flag flags bad bpm badpix badpixel badpixels badmask isbad masked andmask",
    "mask": "mask pixmask pixelmask",
    "order": "order ord echorder sporder",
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


def role_in(label: str) -> str:
    """The role of a longer label, such as ORD13_ERRS or "sigma - background fit", or "" if it has none."""
    words = [word for word in re.split(r"[\W_\d]+", label) if len(word) > 2]
    roles = [found[0] for word in (label, *words) if (found := role_of(word))]
    roles = [role for role in roles if role != "order"]
    return next((role for role in roles if role != "flux"), "flux" if roles else "")


@functools.lru_cache(1024)
def unit_named(text: str) -> str | None:
    """The wavelength unit that a label spells, such as "nm", "wave_nm" or "Wavelength (Å)"."""
    words = [text.strip().lower(), *reversed(re.split(r"[\W_]+", text.lower()))]
    return next((unit for word in words for unit, pattern in _UNIT_WORDS.items() if re.fullmatch(pattern, word)), None)


def choose_columns(names: list[str], chosen: str | None, where: object) -> Roles:
    """The columns that the user ``chosen`` names, or else that their own ``names`` point to."""
    best: dict[str, int] = {}
    for _, index, role in sorted(
        (found[1], index, found[0]) for index, name in enumerate(names) if (found := role_of(name))
    ):
        best.setdefault(role, index)
    masks = tuple((best[role], role) for role in MASKS if role in best)
    if chosen is not None:
        return _chosen_columns(names, chosen, where, masks)._replace(order=best.get("order"))
    kind, listed = next((kind for kind in UNCERTAINTIES if kind in best), None), ", ".join(names)[:120]
    for role in ("wavelength", "flux"):
        if role not in best:
            raise InputError(f"{where}: no {role} column among {listed}; name the three with --columns")
    if kind is None:
        remedy = "add a column with each pixel's error" + ", or name it with --columns" * (len(names) > 2)
        raise InputError(f"{where}: has no errors, only {listed}; {remedy}")
    return Roles(best["wavelength"], best["flux"], best[kind], kind, masks, best.get("order"))


def _chosen_columns(names: list[str], chosen: str, where: object, masks: tuple[tuple[int, str], ...]) -> Roles:
    parts = [part.strip().rpartition(":")[::2] for part in chosen.split(",")]
    allowed = [("",), ("",), ("", "var", "ivar"), ("good", "bad", "ignore")]
    if len(parts) not in (3, 4) or any(kind not in kinds for (kind, _), kinds in zip(parts, allowed, strict=False)):
        raise InputError(
            f"--columns cannot be '{chosen}'; give names or numbers as in WAVE,FLUX,ERR or WAVE,FLUX,ivar:IVAR,bad:MASK"
        )
    indexes, lowered = [], [name.lower() for name in names]
    for _, part in parts:
        if part.isdigit() and 1 <= int(part) <= len(names):
            indexes.append(int(part) - 1)
        elif part.lower() in lowered:
            indexes.append(lowered.index(part.lower()))
        else:
            raise InputError(f"{where}: has no column '{part}'; {suggest(part, names)}")
    if len(parts) == 4:
        masks = () if parts[3][0] == "ignore" else ((indexes[3], parts[3][0]),)
    named = (role_of(names[indexes[2]]) or ("error",))[0]
    return Roles(
        indexes[0], indexes[1], indexes[2], parts[2][0] or (named if named in UNCERTAINTIES else "error"), masks
    )
