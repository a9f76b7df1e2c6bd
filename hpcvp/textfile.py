"""Text tables as people save them: the one place where lines become cells."""

import csv
import gzip
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

from hpcvp.errors import InputError, one_line, suggest

COMMENT_MARKS = ("#", "!", "%", "\\")


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 text file, gzipped or not."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return file.read().split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"{path}: cannot be read ({cause}); check the path, or copy the file again") from None


def separator_of(line: str) -> str | None:
    """The separator of a line of cells, or None for runs of white space."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in ";\t|," if mark in unquoted), None)


def split_cells(line: str, separator: str | None) -> list[str]:
    """The cells of one line, without quotes or padding."""
    if separator is None:
        line, separator = line.strip().replace("\t", " "), " "
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def plain_name(name: str) -> str:
    """A column name without its case, its punctuation or a unit in brackets."""
    return re.sub(r"[^a-z0-9λσ]", "", re.sub(r"[(\[].*", "", name.lower()))


class Row:
    """One row of a table with named columns. Its errors name the file and the line."""

    def __init__(self, where: str, cells: dict[str, str], decimal_comma: bool) -> None:
        self.where, self._cells, self._decimal_comma = where, cells, decimal_comma

    def text(self, column: str) -> str:
        """The cell, or "" where it is empty or absent."""
        return self._cells.get(column, "")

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
    path: Path, columns: Mapping[str, Collection[str]], required: Collection[str], *, strict: bool = False
) -> list[Row]:
    """Read a table whose header names its columns.

    ``columns`` maps each column to the other names that it may go by. The header is the first line that
    has all the ``required`` ones, so titles above it do no harm. Other columns are ignored; with ``strict``,
    one that looks like a misspelling of ours is refused, since ignoring it would change the result.
    """
    known = {plain_name(alias): name for name, aliases in columns.items() for alias in (name, *aliases)}
    lines = read_lines(path)
    for start, line in enumerate(lines):  # noqa: B007
        separator = separator_of(line)
        header = split_cells(line.lstrip("# "), separator)
        names = [known.get(plain_name(cell), "") for cell in header]
        # A sentence of comment can mention a column too.
        if set(required) <= set(names) and (separator and not line.startswith("#") or 2 * names.count("") < len(names)):
            break
    else:
        raise InputError(f"{path}: no line names the columns; add a header with {', '.join(required)}")
    for cell, name in zip(header, names, strict=True):
        if name and names.count(name) > 1:
            raise InputError(f"{path}: two columns stand for '{name}'; keep one")
        if strict and cell and not name and (hint := suggest(cell, columns)).startswith("did"):
            raise InputError(f"{path}: unknown column '{cell}'; {hint}")
    rows = []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = [line.strip().strip('"')] if len(header) == 1 else split_cells(line, separator)
        if not any(cells) or line.lstrip().startswith(COMMENT_MARKS) or cells == header:
            continue
        if any(cells[len(header) :]) or (separator is None and len(cells) < len(header)):
            raise InputError(f"{path}, line {number}: {len(cells)} cells under {len(header)} names; quote or fill them")
        rows.append(Row(f"{path}, line {number}", dict(zip(names, cells, strict=False)), separator != ","))
    return rows
