"""Finished pieces of a catalogue, kept so that a rerun can take them up.

Each process appends to a file of its own, so there is one writer a file and one file a rank, however large
the survey. A record that a kill cut short has no closing mark, and is ignored.
"""

import struct
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

Tables = dict[str, np.ndarray]
_HEADER = struct.Struct("<qq")  # the piece's number, and the length of its body
_CLOSING = b"finished"


class Entry(NamedTuple):
    """Where a finished piece lies."""

    piece: int
    file: str
    offset: int


class Journal:
    """The pieces in one folder."""

    def __init__(self, folder: Path, types: Mapping[str, np.dtype]) -> None:
        self._folder, self._types, self._own = folder, types, f"{uuid.uuid4().hex[:12]}.pieces"

    def append(self, piece: int, tables: Tables) -> Entry:
        """Keep a piece's tables, as bytes: their types are the catalogue's."""
        sizes, path = np.array([len(tables[name]) for name in self._types], "<i8"), self._folder / self._own
        body = [sizes.data, *(tables[name].view(np.uint8).data for name in self._types)]
        try:
            with path.open("ab") as file:
                offset = file.tell() + _HEADER.size
                file.writelines([_HEADER.pack(piece, sum(part.nbytes for part in body)), *body, _CLOSING])
        except OSError as error:
            error.filename = str(path)
            raise
        return Entry(piece, self._own, offset)

    def read(self, entry: Entry) -> Tables:
        with (self._folder / entry.file).open("rb") as file:
            file.seek(entry.offset)
            sizes = np.fromfile(file, "<i8", len(self._types))
            return {
                name: np.fromfile(file, dtype, size)
                for (name, dtype), size in zip(self._types.items(), sizes, strict=True)
            }

    def entries(self) -> Iterator[Entry]:
        """Every whole record of every process, past or present."""
        for path in sorted(self._folder.glob("*.pieces")):
            with path.open("rb") as file:
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    (piece, length), offset = _HEADER.unpack(header), file.tell()
                    if not 0 < length < 2**40 or not file.seek(length, 1) or file.read(len(_CLOSING)) != _CLOSING:
                        break
                    yield Entry(piece, path.name, offset)
