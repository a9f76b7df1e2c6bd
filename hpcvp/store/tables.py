"""From the declarations in ``records`` to NumPy tables."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from hpcvp.store.records import TABLES, Component, Stored, System


def _columns(record: type) -> dict[str, Stored]:
    return {name: hint.__metadata__[0] for name, hint in record.__annotations__.items()}


@functools.cache
def _units() -> dict[str, str | None]:
    return {name: stored.unit for record in TABLES.values() for name, stored in _columns(record).items()}


def unit_of(column: str) -> str | None:
    """A column's unit, as astropy spells it. A name has one unit in every table."""
    return _units().get(column)


def predict_tables(id_type: np.dtype) -> dict[str, np.dtype]:
    """The tables of a catalogue from ``predict``."""

    def before(last: str, record: type) -> np.dtype:
        columns = itertools.takewhile(lambda column: column[0] != last, _columns(record).items())
        return np.dtype([(name, id_type if "{" in stored.dtype else stored.dtype) for name, stored in columns])

    return {"systems": before("ew_rest_2", System), "components": before("b_turb", Component)}


def fit_tables(name_bytes: int, source_bytes: int) -> dict[str, np.dtype]:
    """The tables of a catalogue from ``fit``, for sightline names and file lists of at most these lengths."""
    lengths = {"name": name_bytes, "id": name_bytes + 24, "source": source_bytes, "message": 2 * source_bytes + 480}
    return {
        table: np.dtype([(name, stored.dtype.format(**lengths)) for name, stored in _columns(record).items()])
        for table, record in TABLES.items()
    }


def as_rows(dtype: np.dtype, records: Sequence[tuple]) -> np.ndarray:
    """A table of records. Text is UTF-8, cut to fit."""
    if not records:
        return np.empty(0, dtype)
    sizes = [(place, dtype[place].itemsize) for place in range(len(dtype.names or ())) if dtype[place].kind == "S"]
    rows = [list(record) for record in records]
    for row, (place, size) in itertools.product(rows, sizes):
        row[place] = row[place].encode(errors="replace")[:size].decode(errors="ignore").encode()
    return np.array(list(map(tuple, rows)), dtype)
