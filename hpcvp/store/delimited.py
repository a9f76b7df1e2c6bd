"""Writing CSV that a spreadsheet cannot take for formulas."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from hpcvp.textfile import FORMULA


def inert(cell: object) -> object:
    """A cell with an apostrophe before any text that a spreadsheet would run."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
    return f"'{text}" if isinstance(text, str) and FORMULA.match(text) else text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([inert(cell) if isinstance(cell, str | bytes) else cell for cell in row] for row in rows)
