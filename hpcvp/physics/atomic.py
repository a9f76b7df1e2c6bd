"""Transitions, the atomic table, and which ions go together."""

import functools
import math
import re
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
}
#: Ions of gas near 10⁴·⁵ K or hotter, in which heat is a large part of the line width.
HIGH_IONS = frozenset({"CIV", "SiIV", "NV", "OVI"})

# Mg's isotopes spread over 0.3 km/s and matter only at the highest resolutions; the hyperfine parts of
# MnII and AlIII spread over more than 1 km/s, which always shows in b.
_ISOTOPE_RESOLUTION = 100_000
_ALWAYS_SPLIT_KMS = 0.8
#: No isotope or hyperfine part lies further than this from its whole line.
PART_REACH_KMS = 30.0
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

    @property
    def name(self) -> str:
        return f"{self.ion} {int(self.wavelength)}"

    @functools.cached_property
    def position(self) -> float:
        """The rest wavelength as a ``log_velocity``."""
        return C_KMS * math.log(self.wavelength)

    @property
    def strength(self) -> float:
        """f·λ, to which the optical depth is proportional."""
        return self.f * self.wavelength

    def resolved(self, resolution: float) -> tuple["Transition", ...]:
        """The isotope or hyperfine parts where they matter at this resolving power, or else the whole line."""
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

    def doublet(self, ion: str) -> tuple[Transition, Transition]:
        """An ion's two strongest lines, blue first."""
        lines = self.ions[self.name(ion)]
        if len(lines) < 2:
            raise InputError(f"{ion} has only one line in the atomic table; choose an ion with a doublet")
        blue, red = sorted(lines[:2], key=lambda line: line.wavelength)
        return blue, red


def atomic_table(extra: str | Path | None = None) -> AtomicTable:
    """The built-in table. The lines in ``extra`` are added to it, and replace its lines at the same place."""
    lines = _built_in()
    if extra:
        own = _read_table(Path(extra), {line.ion.lower(): line for line in lines})
        lines = [line for line in lines if not any(_same_line(line, other) for other in own)] + own
    ions: dict[str, tuple[Transition, ...]] = {}
    for line in sorted(lines, key=lambda line: -line.strength):
        ions[line.ion] = (*ions.get(line.ion, ()), line)
    return AtomicTable(ions)


@functools.cache
def _built_in() -> list[Transition]:
    return _read_table(Path(__file__).with_name("lines.csv"), {})


def _same_line(one: Transition, other: Transition) -> bool:
    return one.ion == other.ion and abs(one.position - other.position) < PART_REACH_KMS


def _read_table(path: Path, known: dict[str, Transition]) -> list[Transition]:
    lines: list[Transition] = []
    rows = read_rows(path, _COLUMNS, ("ion", "wavelength"))
    for row in sorted(rows, key=lambda row: (row.number("fraction") or 1) < 1):  # whole lines first
        ion = row.text("ion").replace(" ", "")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9*+]{0,9}", ion):
            raise InputError(f"{row.where}: '{ion}' is no ion; name it in up to ten letters, as in NaI")
        like = known.get(ion.lower()) or next((line for line in lines if line.ion.lower() == ion.lower()), None)
        ion, wavelength, fraction = like.ion if like else ion, _positive(row, "wavelength"), row.number("fraction") or 1
        if fraction == 1:
            mass = like.mass if like and row.number("mass") is None else _positive(row, "mass")
            q = row.number("q")
            line = Transition(ion, wavelength, _positive(row, "f"), _positive(row, "gamma"), mass)
            if any(_same_line(line, other) for other in lines):
                raise InputError(f"{row.where}: {line.name} is listed twice; keep one, or give each part a fraction")
            lines.append(line if q is None else replace(line, q=q))
            continue
        place = Transition(ion, wavelength, 0, 0, 0)
        index = next((index for index, line in enumerate(lines) if _same_line(line, place)), None)
        if index is None:
            raise InputError(f"{row.where}: this part has no whole line near it; add a row without a fraction")
        whole = lines[index]
        mass = row.number("mass") or whole.mass
        part = replace(whole, wavelength=wavelength, f=whole.f * fraction, mass=mass, parts=())
        lines[index] = replace(whole, parts=(*whole.parts, part))
    if not lines:
        raise InputError(f"{path}: lists no lines; add rows of ion, wavelength, f, gamma and mass")
    return lines


def _positive(row: Row, column: str) -> float:
    value = row.number(column)
    if value is None or not 0 < value < math.inf:
        raise InputError(f"{row.where}: {row.text('ion')} has no positive {column}; a line cannot be fitted without it")
    return value
