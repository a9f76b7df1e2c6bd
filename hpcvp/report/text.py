"""What the terminal shows of a result."""

from collections.abc import Mapping, Sequence

import numpy as np

from hpcvp import flags

# Clouds are listed when a catalogue has no more absorbers than this.
_WITH_CLOUDS = 3


def prior(ranges: Mapping[str, Sequence[float]]) -> str:
    return "  prior: " + ", ".join(f"{name} {low:g} to {high:g}" for name, (low, high) in ranges.items())


def flag_counts(counts: Sequence[int]) -> list[str]:
    """One line on how many systems carry each flag. ``counts`` is by bit."""
    found = [f"{meaning} {count:,}" for meaning, count in zip(flags.MEANINGS.values(), counts, strict=False) if count]
    return [f"  flags: {'; '.join(found) or 'none'}"]


def measured(value: float, error: float, digits: int, bits: int = 0) -> str:
    """A value with its error, or as the limit that ``bits`` say it is."""
    if not np.isfinite(value):
        return "-"
    if bits & (flags.UPPER_LIMIT | flags.LOWER_LIMIT):
        return f"{'<' if bits & flags.UPPER_LIMIT else '>'} {value:.2f}"
    return f"{value:.{digits}f} ± {error:.{digits}f}" if np.isfinite(error) else f"{value:.{digits}f}"


def total_column(system: np.void, digits: int) -> str:
    """A system's column. Only ``fit`` puts a lower limit itself there; ``predict`` keeps the mean under its prior."""
    is_from_fit = "confidence" in (system.dtype.names or ())
    return measured(system["logn_total"], system["logn_total_err"], digits, system["flags"] * is_from_fit)


def _table(header: Sequence[str], rows: list[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "",
        *(
            "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in (header, *rows)
        ),
    ]


def absorbers(systems: np.ndarray, components: np.ndarray, totals: np.ndarray) -> list[str]:
    """A table of the absorbers, and for a few, of their clouds."""
    if not len(systems):
        return []
    rows = [
        (
            row["sightline"].decode(),
            row["ion"].decode(),
            f"{row['z']:.6f}",
            str(row["n_components"]),
            total_column(row, 3),
            measured(row["ew_rest"], row["ew_rest_err"], 4),
            f"{row['chi2'] / row['dof']:.2f}" if row["dof"] > 0 else "-",
            flags.describe(row["flags"]),
        )
        for row in systems
    ]
    lines = _table(("sightline", "ion", "z", "clouds", "total log N", "W (Å)", "χ²/dof", "flags"), list(rows))
    for number, system in enumerate(systems if len(systems) <= _WITH_CLOUDS else ()):
        own = components[components["system"] == number]
        ions, clouds = list(dict.fromkeys(own["ion"])), []
        for component in np.unique(own["component"]):
            by_ion = {row["ion"]: row for row in own[own["component"] == component]}
            first = next(iter(by_ion.values()))
            columns = [
                measured(by_ion[ion]["logn"], by_ion[ion]["logn_err"], 3, by_ion[ion]["flags"]) if ion in by_ion else ""
                for ion in ions
            ]
            place = (
                f"{first['wavelength']:.2f} Å"
                if np.isfinite(first["wavelength"])
                else measured(first["v"], first["v_err"], 2)
            )
            clouds.append((str(component), place, measured(first["b"], first["b_err"], 2), *columns))
        sums = {
            row["ion"]: measured(row["logn"], row["logn_err"], 3, row["flags"])
            for row in totals[totals["system"] == number]
        }
        clouds += [("total", "", "", *(sums.get(ion, "") for ion in ions))] * int(system["n_components"] > 1)
        lines += _table(("cloud", "v (km/s)", "b (km/s)", *(f"log N {ion.decode()}" for ion in ions)), list(clouds))
        if np.isfinite(system["dalpha"]):
            lines.append(f"  Δα/α = ({measured(1e6 * system['dalpha'], 1e6 * system['dalpha_err'], 2)}) × 10⁻⁶")
    return lines
