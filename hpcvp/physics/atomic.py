"""Transitions, the atomic table, and which ions go together."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hpcvp.errors import InputError, suggest
from hpcvp.textfile import Row, read_rows

C_KMS = 299792.458
#: b_thermal = THERMAL_KMS · √(T/m), with T in K and m in amu.
THERMAL_KMS = 0.12895
UNKNOWN = "unknown"

#: Ions that usually share the clouds of a lead ion, and join its fit where they are covered.
COMPANIONS = {
    "MgII": ("FeII", "MgI", "MnII", "CaII"),
    "CIV": ("SiIV", "NV"),
    "SiIV": ("CIV", "NV"),
    "NV": ("CIV", "SiIV"),
    "CII": ("CII*",),
    "CI": ("CI*", "CI**"),
}
#: Ions of gas near 10⁴·⁵ K or hotter, in which heat is a large part of the line width.
HIGH_IONS = frozenset(
    {"CIV", "SiIV", "NV", "OVI", "NIV", "OIV", "OV", "SIV", "SV", "SVI", "PIV", "PV", "NeVIII", "MgX"}
)
#: Hydrogen's lines are far wider than its metals', and do not share their clouds.
HYDROGEN = frozenset({"HI", "DI"})
#: The ions that ordinary absorbers show, with the most column that a cloud has of each, in dex over its MgII or CIV.
#: These are about ten times the solar ratios (Asplund et al. 2009), or the highest seen in ionised or cold gas.
COMMON_IONS = {
    **{"MgII": 1.0, "FeII": 1.0, "SiII": 1.2, "AlII": 0.0, "AlIII": 0.0, "CII": 2.0, "OI": 2.2, "MgI": -0.7},
    **{"CIV": 2.5, "SiIV": 1.5, "SiIII": 1.5, "NV": 0.5, "CII*": 0.3, "CI": 0.0, "SII": 0.5, "NaI": -0.5},
    **{"MnII": -1.0, "CaII": -1.0, "TiII": -1.3, "CrII": -0.8, "NiII": -0.3, "ZnII": -1.2},
}
#: Those of them that only a minority of absorbers show.
RARE_IONS = frozenset({"NV", "CII*", "CI", "SII", "NaI", "MnII", "CaII", "TiII", "CrII", "NiII", "ZnII"})

# Mg's isotopes spread over 0.3 km/s and matter only at the highest resolutions; the hyperfine parts of
# MnII and AlIII spread over more than 1 km/s, which always shows in b.
_ISOTOPE_RESOLUTION = 100_000
_ALWAYS_SPLIT_KMS = 0.8
#: No part lies further than this from its whole line. Lines of one ion that are closer are measured as one.
PART_REACH_KMS = 30.0
_ION = re.compile(r"[A-Z][a-z]?[IVX]+\**")
_COLUMNS = {
    "ion": ("species",),
    "wavelength": ("wave", "lambda", "wrest"),
    "f": ("fosc", "oscillator_strength"),
    "gamma": ("damping",),
    "mass": ("amu",),
    "q": (),
    "fraction": (),
}


def log_velocity(wavelength: np.ndarray | float) -> np.ndarray:
    """c·ln(λ/Å) in km/s: the coordinate in which a redshift is a plain shift."""
    return C_KMS * np.log(wavelength)


def shifted_redshift(z: np.ndarray | float, v: np.ndarray | float) -> np.ndarray:
    """The redshift of gas at ``v`` km/s from redshift ``z``."""
    return (1 + z) * np.exp(v / C_KMS) - 1


@dataclass(frozen=True)
class Transition:
    """One line: vacuum wavelength in Å, gamma in s⁻¹, mass in amu, q in cm⁻¹ (NaN where unknown)."""

    ion: str
    wavelength: float
    f: float
    gamma: float
    mass: float
    q: float = math.nan
    parts: tuple["Transition", ...] = ()
    decimals: int = 0  # in its name, where another line of the ion lies in the same Å

    @property
    def name(self) -> str:
        return f"{self.ion} {int(self.wavelength * 10**self.decimals) / 10**self.decimals:.{self.decimals}f}"

    @functools.cached_property
    def position(self) -> float:
        """The rest wavelength as a ``log_velocity``."""
        return C_KMS * math.log(self.wavelength)

    @property
    def strength(self) -> float:
        """f·λ, to which the optical depth is proportional."""
        return self.f * self.wavelength

    def resolved(self, resolution: float) -> tuple["Transition", ...]:
        """Its parts where they matter at this resolving power, or else the whole line."""
        variance = sum(part.f * (part.position - self.position) ** 2 for part in self.parts) / self.f
        if self.parts and (resolution > _ISOTOPE_RESOLUTION or variance > _ALWAYS_SPLIT_KMS**2):
            return self.parts
        return (self,)


#: An unrelated line has no known constants; by convention its column is quoted as if it were Lyα.
INTERLOPER = Transition(UNKNOWN, 1215.6701, 0.4164, 0.0, 1.0, 0.0)


@dataclass(frozen=True)
class AtomicTable:
    """The transitions of each ion, strongest first."""

    ions: dict[str, tuple[Transition, ...]]

    def name(self, ion: str) -> str:
        """The table's spelling of an ion. "mg ii" and "Mg2" are MgII."""
        text = re.sub(r"[\s_-]", "", ion)
        numerals = {"1": "I", "2": "II", "3": "III", "4": "IV", "5": "V", "6": "VI"}
        text = re.sub(r"\d$", lambda digit: numerals.get(digit[0], digit[0]), text)
        matches = [text] if text in self.ions else [name for name in self.ions if name.lower() == text.lower()]
        if len(matches) != 1:
            raise InputError(f"unknown ion '{ion}'; {suggest(text, self.ions)}")
        return matches[0]

    def line(self, text: str) -> Transition:
        """The line that "FeII 2382" or "fe2_2382.76" names: the ion's nearest within 1 Å."""
        named = re.fullmatch(r"\s*(.+?)[\s_:λ-]*(\d{3,5}(?:\.\d*)?)\s*", text)
        if not named:
            raise InputError(f"'{text}' names no line; give an ion and a wavelength, as in 'FeII 2382'")
        lines = self.ions[self.name(named[1])]
        nearest = min(
            lines, key=lambda line: (line.name.split()[1] != named[2], abs(line.wavelength - float(named[2])))
        )
        if abs(nearest.wavelength - float(named[2])) >= 1:
            raise InputError(f"'{text}' is not in the atomic table; the nearest is {nearest.name}")
        return nearest

    def without(self, names: Sequence[str], *, without_q: bool = False) -> "AtomicTable":
        """Less the lines with these names and, if asked, all that have no q."""
        if not names and not without_q:
            return self
        kept = {
            ion: [line for line in lines if line.name not in names and not (without_q and math.isnan(line.q))]
            for ion, lines in self.ions.items()
        }
        return AtomicTable({ion: tuple(lines) for ion, lines in kept.items()})

    def leading(self, ion: str) -> list[Transition]:
        """The lines by which an ion can lead a fit: those with over a thousandth of its strongest's strength."""
        return [line for line in self.ions[ion] if line.strength > 1e-3 * self.ions[ion][0].strength]

    def has_doublet(self, ion: str) -> bool:
        """Whether an ion's two strongest lines lie side by side. CaII's are the furthest apart, by 2,700 km/s."""
        lines = self.ions[ion]
        return len(lines) > 1 and abs(lines[0].position - lines[1].position) < 3000

    def doublet(self, ion: str) -> tuple[Transition, Transition]:
        """An ion's two strongest lines, blue first."""
        lines = self.ions[self.name(ion)]
        if len(lines) < 2:
            raise InputError(
                f"{ion} has only one line in the atomic table; give its redshift with --z, or choose a doublet"
            )
        blue, red = sorted(lines[:2], key=lambda line: line.wavelength)
        return blue, red


def atomic_table(extra: str | Path | None = None) -> AtomicTable:
    """The built-in table. The lines in ``extra`` are added to it, and replace its lines at the same place."""
    if not extra:
        return _built_in()
    lines = [line for own in _built_in().ions.values() for line in own]
    own = _read_table(Path(extra), {line.ion: line for line in lines})
    return _by_ion([line for line in lines if not any(_same_line(line, other) for other in own)] + own)


def _by_ion(lines: list[Transition]) -> AtomicTable:
    ions: dict[str, tuple[Transition, ...]] = {}
    names = Counter(line.name for line in lines)
    for line in sorted(lines, key=lambda line: -line.strength):
        ions[line.ion] = (*ions.get(line.ion, ()), replace(line, decimals=1) if names[line.name] > 1 else line)
    return AtomicTable(ions)


@functools.cache
def _built_in() -> AtomicTable:
    return _by_ion(_read_table(Path(__file__).with_name("lines.csv"), {}))


def _same_line(one: Transition, other: Transition) -> bool:
    return one.ion == other.ion and abs(one.position - other.position) < PART_REACH_KMS


def _read_table(path: Path, known: dict[str, Transition]) -> list[Transition]:
    lines: dict[str, list[Transition]] = {}
    rows = read_rows(path, _COLUMNS, ("ion", "wavelength"))
    for row in sorted(rows, key=lambda row: (row.number("fraction") or 1) < 1):  # whole lines first
        ion = row.text("ion").replace(" ", "")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9*+]{0,9}", ion):
            raise InputError(f"{row.where}: '{ion}' is no ion; name it in up to ten letters, as in NaI")
        # Case is forgiven only where that is safe: SiII and SIII are different ions.
        alike = [name for name in known if name.lower() == ion.lower()]
        own = lines.setdefault(ion := alike[0] if len(alike) == 1 and not _ION.fullmatch(ion) else ion, [])
        like = known.get(ion) or next(iter(own), None)
        wavelength, fraction = _positive(row, "wavelength"), row.number("fraction") or 1
        place = Transition(ion, wavelength, 0, 0, 0)
        index = next((index for index, line in enumerate(own) if _same_line(line, place)), None)
        if fraction == 1:
            mass = like.mass if like and row.number("mass") is None else _positive(row, "mass")
            q, gamma = row.number("q"), 0.0 if row.number("gamma") == 0 else _positive(row, "gamma")
            line = Transition(ion, wavelength, _positive(row, "f"), gamma, mass, math.nan if q is None else q)
            if index is None:
                own.append(line)
            elif any(part.wavelength == wavelength for part in own[index].parts or own[index : index + 1]):
                raise InputError(f"{row.where}: {line.name} is listed twice; keep one, or give each part a fraction")
            else:
                own[index] = _blend((*(own[index].parts or own[index : index + 1]), line))
        elif index is None:
            raise InputError(f"{row.where}: this part has no whole line near it; add a row without a fraction")
        else:
            whole = own[index]
            mass = row.number("mass") or whole.mass
            part = replace(whole, wavelength=wavelength, f=whole.f * fraction, mass=mass, parts=())
            own[index] = replace(whole, parts=(*whole.parts, part))
    if not lines:
        raise InputError(f"{path}: lists no lines; add rows of ion, wavelength, f, gamma and mass")
    return [line for own in lines.values() for line in own]


def _blend(parts: tuple[Transition, ...]) -> Transition:
    f = sum(part.f for part in parts)
    strongest = max(parts, key=lambda part: part.f)
    return replace(strongest, wavelength=sum(part.f * part.wavelength for part in parts) / f, f=f, parts=parts)


def _positive(row: Row, column: str) -> float:
    value = row.number(column)
    if value is None or not 0 < value < math.inf:
        raise InputError(f"{row.where}: {row.text('ion')} has no positive {column}; a line cannot be fitted without it")
    return value
