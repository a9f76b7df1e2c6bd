"""Text and CSV: columns of wavelength, flux and error, under any comments, titles and header."""

import re
from pathlib import Path

import numpy as np

from hpcvp.errors import InputError
from hpcvp.physics.instrument import RESOLUTION_RANGE
from hpcvp.spectra.formats.raw import (
    Raw,
    Roles,
    as_sigma,
    choose_columns,
    linear_wavelength,
    role_of,
    says_air,
    unit_named,
)
from hpcvp.textfile import COMMENT_MARKS, read_lines, separator_of, split_cells

_BLANKS = ("", "-", "--", "na", "n/a", "null", "none", "#n/a", "indef")
_MARKS = "".join(COMMENT_MARKS) + " \t"


def read_text(path: Path, columns: str | None) -> Raw:
    lines = read_lines(path)
    start, separator, width = _find_data(lines, path)
    preamble = [line for line in lines[:start] if line.strip(' \t,;"')]
    names = _find_header(preamble, separator, width)
    if names is None and width < 3:
        raise InputError(f"{path}: has {width} columns, so no errors; add a third column with each pixel's error")
    numbered = [f"column {number}" for number in range(1, width + 1)]
    roles = (
        Roles(0, 1, 2, "error")
        if names is None and columns is None
        else choose_columns(names or numbered, columns, path)
    )
    table = _parse(lines, start, separator, width, roles[:3], path)
    label = (names or numbered)[roles.wavelength]
    wavelength, unit = linear_wavelength(table[:, 0], label)
    if names is None and (table[:3, 0] % 1 == 0).all() and (table[0, 0] < 2 or (np.diff(table[:50, 0]) == 0).any()):
        raise InputError(
            f"{path}: its first column is a count, or is split at a decimal comma; name the columns with --columns"
        )
    about = " ".join(line for line in preamble if re.search(r"wave|lambda", line, re.IGNORECASE))
    stated = re.search(
        r"(?:wave|lambda)[^|]{0,60}?(?:units?\s*[:=]\s*|\bin |[(\[])(angstroms?|nm|[uµ]m|microns?)\b",
        about,
        re.IGNORECASE,
    )
    return Raw(
        wavelength,
        table[:, 1],
        as_sigma(table[:, 2], roles.kind),
        "text",
        unit=unit or (unit_named(stated[1]) if stated else None),
        air=says_air(about) if says_air(label) is None else says_air(label),
        resolution=_stated_resolution(preamble),
    )


def _number(cell: str, separator: str | None) -> float:
    cell = cell.lower()
    if cell in _BLANKS:
        return np.nan
    return float((cell if separator == "," else cell.replace(",", ".")).replace("d", "e").replace("−", "-"))


def _cells(line: str, separator: str | None) -> list[str]:
    return split_cells(line.partition(" #")[0], separator)


def _find_data(lines: list[str], path: Path) -> tuple[int, str | None, int]:
    """The first line of numbers, its separator and its number of cells."""
    for start, line in enumerate(lines):
        if line.lstrip().startswith(COMMENT_MARKS):
            continue
        for separator in dict.fromkeys([separator_of(line), None]):
            cells, numbers, words = _cells(line, separator), 0, 0
            for cell in cells:
                try:
                    numbers += cell.lower() not in _BLANKS and _number(cell, separator) is not None
                except ValueError:
                    words += 1
            if numbers >= max(2, words + 1) and any(map(str.isdigit, line)):
                return start, separator, len(cells)
    raise InputError(f"{path}: holds no rows of numbers; give wavelength, flux and error, with no thousands separators")


def _find_header(preamble: list[str], separator: str | None, width: int) -> list[str] | None:
    """The names of the columns, each with its unit where a row of units follows them."""
    units: list[str] = []
    for line in reversed(preamble):
        is_plain = not line.lstrip().startswith(COMMENT_MARKS)
        text = line if is_plain else line.lstrip(_MARKS)
        text = re.sub(r"^(columns?|format)\s*[:=]\s*", "", text, flags=re.IGNORECASE)
        text = re.sub(r"inverse variance", "ivar", text, flags=re.IGNORECASE)
        own = separator_of(text)
        cells = (
            split_cells(text, own)
            if own
            else re.findall(r'"[^"]*"|[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?|[(\[][^)\]]*[)\]]', text)
        )
        cells = [cell.strip('"') for cell in cells]
        known = [role[0] for cell in cells if (role := role_of(cell))]
        if len(cells) == width and (len(set(known)) >= 2 or known == ["wavelength"] and is_plain):
            return [
                f"{cell} [{unit}]" if unit else cell for cell, unit in zip(cells, units or [""] * width, strict=True)
            ]
        if len(set(known)) >= 3 and (is_plain and len(cells) < 2 * width or {"var", "ivar"} & set(known)):
            return [f"column {number}" for number in range(1, width + 1)]  # names that do not line up settle nothing
        if len(cells) == width and len(cells[0].split()) == 1 and cells[0].lower() != "a" and unit_named(cells[0]):
            units = [cells[0].strip("()[] "), *[""] * (width - 1)]
    return None


def _parse(lines: list[str], start: int, separator: str | None, width: int, wanted: tuple, path: Path) -> np.ndarray:
    """The ``wanted`` columns. NumPy reads a clean file; any other goes line by line, to mend it or name the fault."""
    try:
        return np.loadtxt(lines[start:], delimiter=separator, ndmin=2)[:, wanted]
    except (ValueError, IndexError):
        rows = []
    header = [line for line in lines[:start] if line.strip()]
    for number, line in enumerate(lines[start:], start + 1):
        cells = _cells(line, separator)
        if not any(cells) or line.lstrip().startswith(COMMENT_MARKS) or line in header:
            continue
        if any(cells[width:]) or len(cells) <= max(wanted) or (separator is None and len(cells) < width):
            raise InputError(
                f"{path}, line {number}: has {len(cells)} cells where the first row has {width}; mend or remove it"
            )
        try:
            rows.append([_number(cells[column], separator) for column in wanted])
        except ValueError:
            raise InputError(
                f"{path}, line {number}: '{line.strip()[:60]}' is not a row of plain numbers; mend or remove it"
            ) from None
    return np.array(rows)


def _stated_resolution(preamble: list[str]) -> float | None:
    pattern = (
        r"(?:^\W*(?i:(?:spectral )?resolution|resolving power)|\bR)\s*[:=]\s*(\d+(?:\.\d+)?)(?![\d.,]|\s*(?:km|-|–|\d))"
    )
    found = {float(match[1]) for line in preamble for match in re.finditer(pattern, line)}
    return found.pop() if len(found) == 1 and min(found) >= RESOLUTION_RANGE[0] else None
