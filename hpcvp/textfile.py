"""Text tables as people save them: the one place where lines become cells."""

import csv
import difflib
import gzip
import logging
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from hpcvp.errors import InputError, one_line

log = logging.getLogger(__name__)
COMMENT_MARKS = ("#", "!", "%", "\\")
#: Text that a spreadsheet would run, under any apostrophes. We write it with one more, and read it with one less.
FORMULA = re.compile(r"'* *[-=+@\t\r]")
# A column this like one of ours is a misspelling of it.
_MISSPELT = 0.85


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 text file, gzipped or not. A byte that is not UTF-8 becomes U+FFFD."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"{path}: cannot be read ({cause}); check the path, or copy the file again") from None
    if "\0" in text:
        raise InputError(
            f"{path}: holds zero bytes, so is damaged or is not UTF-8 text; copy it again, or save it as UTF-8"
        )
    return text.split("\n")


def separator_of(line: str) -> str | None:
    """The separator of a line of cells, or None for runs of white space."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in ";\t|," if mark in unquoted), None)


def split_cells(line: str, separator: str | None) -> list[str]:
    """The cells of one line, without quotes or padding."""
    if separator is None:
        line, separator = line.strip().replace("\t", " "), " "
    cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(cells, [])]


def plain_name(name: str) -> str:
    """A column name without its case, its punctuation or a unit in brackets."""
    return re.sub(r"[^a-z0-9λσ]", "", re.sub(r"[(\[].*", "", name.lower()))


class Row:
    """One row of a table with named columns. Its errors name the file and the line."""

    def __init__(self, where: str, cells: dict[str, str], decimal_comma: bool, fault: str = "") -> None:
        self.where, self.cells, self._decimal_comma, self.fault = where, cells, decimal_comma, fault

    def text(self, column: str) -> str:
        """The cell, or "" where it is empty or absent."""
        text = self.cells.get(column, "")
        if self.fault or "\ufffd" in text:
            raise InputError(f"{self.where}: {self.fault or f'{column} is not UTF-8 text; save the file as UTF-8'}")
        return text

    def number(self, column: str) -> float | None:
        """The cell as a number, or None where it is empty or absent."""
        text = self.text(column)
        if text.lower() in ("", "nan", "na", "n/a", "none", "null", "-", "--"):
            return None
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise InputError(f"{self.where}: the comma in {column} '{text}' is ambiguous; write it without, or a point")
        try:
            return float((text.replace(",", ".") if self._decimal_comma else text).replace("−", "-"))
        except ValueError:
            raise InputError(f"{self.where}: {column} is '{text}'; write a plain number there") from None

    def required(self, column: str) -> float:
        """The cell as a number that must be there."""
        value = self.number(column)
        if value is None:
            raise InputError(f"{self.where}: {column} is empty; write a number there")
        return value


def read_rows(
    path: Path,
    columns: Mapping[str, Collection[str]],
    required: Collection[str],
    *,
    strict: bool = False,
    is_data: Callable[[str, str], bool] = lambda column, cell: column in ("sightline", ""),
) -> list[Row]:
    """Read a table whose header names its columns. A row that does not fit it raises an error when it is used.

    ``columns`` maps each column to the other names that it may go by. Other columns are ignored. With ``strict``
    that is logged, and one that looks like a misspelling of ours is refused.

    A whole row may begin with a comment mark, as a sightline named #12 does. ``is_data`` is given the first column
    ("" if it is not ours) and that cell. If it says no, the row is logged as commented out.
    """
    lines = read_lines(path)
    start, separator, header, names = _find_header(path, lines, columns, required)
    others = [cell for cell, name in zip(header, names, strict=True) if cell and not name]
    for cell in others if strict else ():
        for name in columns.keys() - set(names):
            pair = plain_name(cell), plain_name(name)
            if difflib.SequenceMatcher(None, *pair).ratio() >= _MISSPELT or sorted(pair[0]) == sorted(pair[1]):
                raise InputError(f"{path}: unknown column '{cell}'; did you mean '{name}'?")
    if strict and others:
        log.warning("%s: columns not used: %s", path, ", ".join(others))
    rows, commented = [], []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = [line.strip().strip('"')] if len(header) == 1 else split_cells(line, separator)
        if not any(cells) or cells == header:
            continue
        fits = not any(cells[len(header) :]) and (separator is not None or len(cells) >= len(header))
        if line.lstrip().startswith(COMMENT_MARKS):
            is_whole = fits and (len(cells) >= len(header) or sum(map(bool, cells)) > max(1, len(required)))
            if not (is_whole and re.match(r"\W[^\s#]", cells[0]) and is_data(names[0], cells[0])):
                commented += [str(number)] * (is_whole and len(header) > 1)
                continue
        cells = [cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell for cell in cells]
        fault = "" if fits else f"{len(cells)} cells under {len(header)} names; quote or fill them"
        rows.append(Row(f"{path}, line {number}", dict(zip(names, cells, strict=False)), separator != ",", fault))
    if commented:
        log.warning("%s: skipped as comments: line%s %s", path, "s" * (len(commented) > 1), ", ".join(commented[:20]))
    return rows


def _find_header(
    path: Path, lines: list[str], columns: Mapping[str, Collection[str]], required: Collection[str]
) -> tuple[int, str | None, list[str], list[str]]:
    """The first line that names the ``required`` columns: its number, separator and cells, and our name for each."""
    known = {plain_name(alias): name for name, aliases in columns.items() for alias in (name, *aliases)}
    for start, line in enumerate(lines):
        separator = separator_of(line)
        header = split_cells(line.lstrip("# "), separator)
        names = [known.get(plain_name(cell), "") for cell in header]
        if not set(required) <= set(names):
            continue
        # A title or a comment can mention a column too, but the rows below do not line up with it.
        below = next((other for other in lines[start + 1 :] if other.strip() and not other.startswith("# ")), "")
        lines_up = len(split_cells(below, separator)) == len(header) and separator_of(below) == separator
        if (separator and not line.startswith("#")) or 2 * names.count("") < len(names) or lines_up:
            break
    else:
        raise InputError(f"{path}: no line names the columns; add a header with {', '.join(required)}")
    for name in {name for name in names if name and names.count(name) > 1}:
        own = [plain_name(cell) == plain_name(name) for cell in header]
        if sum(own) != 1:
            raise InputError(f"{path}: two columns stand for '{name}'; keep one, or call the right one '{name}'")
        names = ["" if other == name and not is_own else other for other, is_own in zip(names, own, strict=True)]
    return start, separator, header, names
