"""Catalogues: one HDF5 file of tables that astropy and plain h5py both read."""

import contextlib
import functools
import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.store.journal import Tables
from hpcvp.store.stamp import attributes, missing_parts, read_hdf5, write_hdf5
from hpcvp.store.tables import unit_of

KIND = "catalogue"
_REFERENCES = {"system": "systems", "first_pixel": "pixels"}
_CHUNK_BYTES = 1 << 16
# Small pieces are gathered into writes of this size, since HDF5 charges by the call.
_BUFFER_BYTES = 1 << 20


@contextlib.contextmanager
def write_catalogue(
    path: Path, stamp: Mapping[str, Any], types: Mapping[str, np.dtype]
) -> Iterator[Callable[[Tables], None]]:
    """Yields a function that appends a piece. A piece's references to rows count from its own first row."""
    with write_hdf5(path, stamp) as file:
        datasets = {name: _create_table(file, name, dtype) for name, dtype in types.items()}
        waiting: list[Tables] = []
        size, before = 0, Counter[str]()
        flag_counts = np.zeros(len(flags.MEANINGS), int)  # by bit, so that a summary need not read the tables

        def flush() -> None:
            for name, dataset in datasets.items():
                parts = [piece[name] for piece in waiting if len(piece[name])]
                if parts:
                    rows = parts[0] if len(parts) == 1 else stacked(parts, parts[0].dtype)
                    dataset.resize(len(dataset) + len(rows), axis=0)
                    dataset[-len(rows) :] = rows
            waiting.clear()

        def append(piece: Tables) -> None:
            nonlocal size
            _renumber(piece, before)
            waiting.append(piece)
            values, counts = np.unique(piece["systems"]["flags"], return_counts=True)
            flag_counts[:] += counts @ (values[:, None] >> np.arange(len(flag_counts)) & 1)
            size += sum(rows.nbytes for rows in piece.values())
            if size > _BUFFER_BYTES:
                size = 0
                flush()

        yield append
        flush()
        file.attrs["flag_counts"] = flag_counts


def _renumber(piece: Tables, before: Counter[str]) -> None:
    """Count a piece's references to rows from the lengths of the tables ``before`` it, and add its own to those."""
    for rows in piece.values():
        for column, table in _REFERENCES.items():
            if column in (rows.dtype.fields or ()) and len(rows):
                rows[column] += before[table]
    before.update({table: len(rows) for table, rows in piece.items()})


def join(pieces: list[Tables], types: Mapping[str, np.dtype]) -> Tables:
    """Several pieces as one."""
    before = Counter[str]()
    for piece in pieces:
        _renumber(piece, before)
    return {name: stacked([piece[name] for piece in pieces], dtype) for name, dtype in types.items()}


def stacked(parts: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Tables of one type end to end, joined as bytes: NumPy would compare their fields one by one."""
    return np.frombuffer(bytearray().join(part.tobytes() for part in parts), dtype)


def from_columns(dtype: np.dtype, parts: list[dict[str, Any]]) -> np.ndarray:
    """A table from parts that each give every column, as an array or as one value."""
    tables = [
        np.empty(max(np.size(part[name]) for name in dtype.names or () if not isinstance(part[name], bytes)), dtype)
        for part in parts
    ]
    for table, part in zip(tables, parts, strict=True):
        for name in dtype.names or ():
            table[name] = part[name]
    return stacked(tables, dtype)


def _create_table(file: h5py.File, name: str, dtype: np.dtype) -> h5py.Dataset:
    """An empty table, with its units where astropy looks for them."""
    lines = ["datatype:"]
    for column in dtype.names or ():
        unit = f", unit: {unit}" if (unit := unit_of(column)) else ""
        lines.append(
            f"- {{name: {column}{unit}, datatype: {'string' if dtype[column].kind == 'S' else dtype[column].name}}}"
        )
    file[f"{name}.__table_column_meta__"] = np.array(lines, "S")
    chunks = (max(1, _CHUNK_BYTES // dtype.itemsize),)
    return file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=chunks, fletcher32=True)


class Catalogue:
    """An open catalogue. Index it with a table's name for an h5py dataset, which reads only what is asked for."""

    def __init__(self, path: Path, file: h5py.File) -> None:
        self.path, self._file, self.stamp = path, file, attributes(file)
        if self.stamp.get("kind") == KIND and (missing := missing_parts(file)):
            raise InputError(
                f"{path}: is damaged, lacking all or part of {', '.join(missing)}; copy it or make it again"
            )
        if not all(isinstance(file.get(name), h5py.Dataset) for name in ("systems", "components")):
            raise InputError(f"{path}: is not a catalogue; give a file that 'hpcvp predict' or 'hpcvp fit' wrote")
        self.options = json.loads(self.stamp.get("options", "{}"))
        self.tables = [name for name in file if "." not in name]
        self.is_from_fit = "sightlines" in file

    def __getitem__(self, table: str) -> h5py.Dataset:
        return self._file[table]

    def blocks(self, table: str, rows: int = 1 << 16) -> Iterator[np.ndarray]:
        """A table, a bounded number of rows at a time."""
        for start in range(0, len(self[table]), rows):
            yield self[table][start : start + rows]

    def span(self, table: str, system: int) -> slice:
        """The rows of ``table`` that belong to a system."""
        numbers = self[table].fields("system")
        return slice(*(bisect_left(numbers, bound, 0, len(self[table])) for bound in (system, system + 1)))


@contextlib.contextmanager
def open_catalogue(path: Path) -> Iterator[Catalogue]:
    with read_hdf5(path) as file:
        yield Catalogue(path, file)


def as_astropy(rows: np.ndarray) -> Any:
    """A table as an astropy Table, with units and with text decoded."""
    from astropy.table import Column, Table

    names = rows.dtype.names or ()
    columns = [
        np.char.decode(rows[name], "utf-8", "replace") if rows.dtype[name].kind == "S" else rows[name] for name in names
    ]
    return Table(
        [Column(values, name, unit=_unit(name)) for values, name in zip(columns, names, strict=True)], copy=False
    )


@functools.cache
def _unit(column: str) -> Any:
    from astropy.units import Unit

    return Unit(unit) if (unit := unit_of(column)) else None
