"""``export``: catalogue → CSV, ECSV, FITS or fort.13."""

from pathlib import Path

from hpcvp.errors import InputError, suggest
from hpcvp.store.catalogue import open_catalogue
from hpcvp.store.exports import WRITERS
from hpcvp.store.output import refuse_existing, replacing


def export(catalogue: str | Path, out: str | Path, *, table: str = "components", overwrite: bool = False) -> Path:
    """Write a catalogue in the format that ``out`` ends in, and return it. CSV and ECSV hold the one ``table``."""
    path = Path(out)
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"{path}: has no known ending; end it in .csv, .ecsv, .fits or .13")
    with open_catalogue(Path(catalogue)) as result:
        if table not in result.tables:
            raise InputError(f"{catalogue}: has no table '{table}'; {suggest(table, result.tables)}")
        refuse_existing(path, overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            WRITERS[path.suffix.lower()](result, temporary, table)
    return path
