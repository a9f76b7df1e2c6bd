"""Text, CSV and IPAC tables: columns of wavelength, flux and error, under any comments, titles and header."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError, one_line
from hpcvp.physics.instrument import RESOLUTION_RANGE
from hpcvp.spectra.formats.columns import blank, from_columns
from hpcvp.spectra.formats.header import described
from hpcvp.spectra.formats.names import MASKS, Roles, choose_columns, role_of, unit_named
from hpcvp.spectra.formats.raw import Raw
from hpcvp.textfile import COMMENT_MARKS, read_lines, separator_of, split_cells

_BLANKS = ("", "-", "--", "na", "n/a", "null", "none", "#n/a", "indef")
_TRUTHS = {"true": 1.0, "false": 0.0, "t": 1.0, "f": 0.0}
_MARKS = "".join(COMMENT_MARKS) + " \t"


def read_text(path: Path, columns: str | None) -> Raw:
    lines = read_lines(path)
    first = next((line for line in lines if line.strip() and not line.startswith("\\")), "")
    if re.match(r"\|.*\|\s*$", first) and not next(line for line in reversed(lines) if line.strip()).startswith("|"):
        return _read_ipac(lines, path, columns)
    start, separator, width = _find_data(lines, path)
    preamble = [line for line in lines[:start] if line.strip(' \t,;"')]
    header = _find_header(preamble, separator, width)
    if header is None and width < 3:
        raise InputError(f"{path}: has no errors, only {width} columns; add a third with each pixel's error")
    names = header or [f"column {number}" for number in range(1, width + 1)]
    roles = Roles(0, 1, 2, "error") if header is None and columns is None else choose_columns(names, columns, path)
    table = _parse(lines, start, separator, width, roles.used, path)
    if header is None and (table[:3, 0] % 1 == 0).all() and (table[0, 0] < 2 or (np.diff(table[:50, 0]) == 0).any()):
        raise InputError(
            f"{path}: its first column is a count, or is split at a decimal comma; name the columns with --columns"
        )
    # Each column's own name is read with it: a header that lists wave_air and wave_vac says nothing of either.
    remarks = [line for line in preamble if not header or not all(name.partition(" [")[0] in line for name in names)]
    stated = blank("text", **_stated(remarks, preamble))
    if header is None and width > len(set(roles.used)):
        stated = stated.noting(f"{width - len(set(roles.used))} of its {width} unnamed columns not used")
    return from_columns(dict(zip(roles.used, table.T, strict=True)), names, roles, stated, path, " ".join(preamble))


def _read_ipac(lines: list[str], path: Path, columns: str | None) -> Raw:
    from astropy.io import ascii

    try:
        table = ascii.read(lines, format="ipac", guess=False)
    except (ValueError, IndexError) as error:
        raise InputError(f"{path}: is not a sound IPAC table ({one_line(error)[:70]}); mend it there") from None
    roles, remarks = choose_columns(table.colnames, columns, path), [line for line in lines if line.startswith("\\")]
    facts, unit = _stated(remarks, remarks), table.columns[roles.wavelength].unit
    facts |= {"unit": unit_named(str(unit)) or str(unit)} if unit else {}
    used = {index: table.columns[index] for index in roles.used}
    used = {
        index: np.where(np.ma.getmaskarray(own), np.nan, own) if own.dtype.kind in "fi" else own
        for index, own in used.items()
    }
    return from_columns(used, table.colnames, roles, blank("IPAC table", **facts), path, " ".join(remarks))


def _stated(remarks: list[str], preamble: list[str]) -> dict[str, Any]:
    """The fields of ``Raw`` that the comments fill, in words or as FITS cards."""
    cards: dict[str, Any] = {"COMMENT": remarks}
    for line in remarks:
        if card := re.match(r"(?:HIERARCH )?([\w -]+?)\s*[=:]\s*['\"]?([^'\"/,;]*)", line.lstrip(_MARKS)):
            value = card[2].strip()
            cards.setdefault(card[1].upper(), float(value) if re.fullmatch(r"[-+]?\d+\.?\d*", value) else value)
    for name in ("HISTORY", "VACUUM", "AIR", "MEDIUM", "RESOLUTION"):  # these may go on in words, which are read whole
        cards.pop(name, None)
    facts, about = described(cards), " ".join(line for line in preamble if re.search(r"(?i)wave|lambda", line))
    unit = re.search(
        r"(?i)(?:wave|lambda)[^|]{0,60}?(?:units?\s*[:=]\s*|\bin |[(\[])(angstroms?|nm|[uµ]m|microns?)\b", about
    )
    return facts | {
        "unit": unit and unit_named(unit[1]),
        "resolution": _stated_resolution(preamble) or facts.get("resolution"),
    }


def _number(cell: str, separator: str | None) -> float:
    cell = cell.lower()
    if cell in _BLANKS:
        return np.nan
    if cell in _TRUTHS:
        return _TRUTHS[cell]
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
    raise InputError(f"{path}: holds no rows of numbers; give wavelength, flux and error as plain UTF-8 text")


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
        known = [role[0] for cell in cells if (role := role_of(cell)) and role[0] not in (*MASKS, "order")]
        if len(cells) == width and (len(set(known)) >= 2 or known == ["wavelength"] and is_plain):
            return [
                f"{cell} [{unit}]" if unit else cell for cell, unit in zip(cells, units or [""] * width, strict=True)
            ]
        if len(set(known)) >= 3 and (is_plain and len(cells) < 2 * width or {"var", "ivar"} & set(known)):
            return [f"column {number}" for number in range(1, width + 1)]  # names that do not line up settle nothing
        if len(cells) == width and len(cells[0].split()) == 1 and cells[0].lower() != "a" and unit_named(cells[0]):
            units = [cells[0].strip("()[] "), *[""] * (width - 1)]
    return None


def _parse(
    lines: list[str], start: int, separator: str | None, width: int, wanted: list[int], path: Path
) -> np.ndarray:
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
