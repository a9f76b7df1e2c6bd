"""Finished pieces of a catalogue, kept so that a rerun can take them up.

Each process appends to a file of its own, so there is one writer a file and one file a rank, however large
the survey. A record that a kill cut short has no closing mark, and is ignored.
"""

import io
import struct
import uuid
from collections.abc import Iterator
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

    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, f"{uuid.uuid4().hex[:12]}.pieces"

    def append(self, piece: int, tables: Tables) -> Entry:
        body = io.BytesIO()
        for array in (np.array(list(tables)), *tables.values()):
            np.save(body, array, allow_pickle=False)
        path = self._folder / self._own
        try:
            with path.open("ab") as file:
                offset = file.tell() + _HEADER.size
                file.writelines([_HEADER.pack(piece, body.tell()), body.getbuffer(), _CLOSING])
        except OSError as error:
            error.filename = str(path)
            raise
        return Entry(piece, self._own, offset)

    def read(self, entry: Entry) -> Tables:
        with (self._folder / entry.file).open("rb") as file:
            file.seek(entry.offset)
            return {str(name): np.load(file, allow_pickle=False) for name in np.load(file, allow_pickle=False)}

    def entries(self) -> Iterator[Entry]:
        """Every whole record of every process, past or present."""
        for path in sorted(self._folder.glob("*.pieces")):
            with path.open("rb") as file:
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    (piece, length), offset = _HEADER.unpack(header), file.tell()
                    if not 0 < length < 2**40 or not file.seek(length, 1) or file.read(len(_CLOSING)) != _CLOSING:
                        break
                    yield Entry(piece, path.name, offset)
