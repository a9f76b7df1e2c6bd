"""Finished pieces of a catalogue, kept so that a rerun can take them up.

Each process appends to a file of its own, so there is one writer a file and one file a rank, however large
the survey. Each record carries a checksum, so one that a kill cut short or a dead node damaged is done again.
"""

import mmap
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

Tables = dict[str, np.ndarray]
# A record is this mark, a checksum of all that follows, the piece's number, the length of its body, and the body.
_MARK = b"hpcvp piece\n"
_CHECKSUM, _HEADER = struct.Struct("<I"), struct.Struct("<qq")
_BODY_AT = len(_MARK) + _CHECKSUM.size + _HEADER.size


class Receipt(NamedTuple):
    """Where a finished piece lies."""

    piece: int
    file: str
    offset: int


class Journal:
    """The pieces in one folder."""

    def __init__(self, folder: Path, types: Mapping[str, np.dtype]) -> None:
        self._folder, self._types, self._own = folder, types, f"{uuid.uuid4().hex[:12]}.pieces"

    def append(self, piece: int, tables: Tables) -> Receipt:
        """Keep a piece's tables, as bytes: their types are the catalogue's."""
        sizes, path = np.array([len(tables[name]) for name in self._types], "<i8"), self._folder / self._own
        body = [sizes.data, *(tables[name].view(np.uint8).data for name in self._types)]
        header = _HEADER.pack(piece, sum(part.nbytes for part in body))
        checksum = zlib.crc32(header)
        for part in body:
            checksum = zlib.crc32(part, checksum)
        try:
            with path.open("ab") as file:
                offset = file.tell() + _BODY_AT
                file.writelines([_MARK, _CHECKSUM.pack(checksum), header, *body])
        except OSError as error:
            error.filename = str(path)
            raise
        return Receipt(piece, self._own, offset)

    def read(self, receipt: Receipt) -> Tables:
        with (self._folder / receipt.file).open("rb") as file:
            file.seek(receipt.offset)
            sizes = np.fromfile(file, "<i8", len(self._types))
            return {
                name: np.fromfile(file, dtype, size)
                for (name, dtype), size in zip(self._types.items(), sizes, strict=True)
            }

    def receipts(self) -> Iterator[Receipt]:
        """Every sound record of every earlier process. After a damaged one, reading resumes at the next mark."""
        for path in sorted(path for path in self._folder.glob("*.pieces") if path.stat().st_size):
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                at = 0
                while 0 <= (at := data.find(_MARK, at)) <= len(data) - _BODY_AT:
                    (checksum,), header_at = _CHECKSUM.unpack_from(data, at + len(_MARK)), at + _BODY_AT - _HEADER.size
                    piece, length = _HEADER.unpack_from(data, header_at)
                    end = at + _BODY_AT + length
                    is_sound = length > 0 and end <= len(data) and zlib.crc32(data[header_at:end]) == checksum
                    if is_sound:
                        yield Receipt(piece, path.name, at + _BODY_AT)
                        data.madvise(mmap.MADV_DONTNEED)  # or the whole journal would count as this rank's memory
                    at = end if is_sound else at + 1
