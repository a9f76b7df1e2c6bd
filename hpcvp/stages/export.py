"""``export``: catalogue → CSV, ECSV, FITS or fort.13."""

from pathlib import Path

from hpcvp.errors import InputError, suggest
from hpcvp.store.catalogue import open_catalogue
from hpcvp.store.exports import WRITERS
from hpcvp.store.output import blaming, refuse_existing, replacing
from hpcvp.store.vpfit import vpfit_files

_VPFIT = (".13", ".f13")


def export(catalogue: str | Path, out: str | Path, *, table: str = "components", overwrite: bool = False) -> Path:
    """Write a catalogue in the format that ``out`` ends in, and return it. CSV and ECSV hold the one ``table``.

    VPFIT's input comes with files of pixels. Several sightlines get an input file each, named after ``out`` and
    beside it, and their folder is returned.
    """
    path, source = Path(out), Path(catalogue)
    if path.suffix.lower() not in (*WRITERS, *_VPFIT):
        raise InputError(f"{path}: has no known ending; end it in .csv, .ecsv, .fits or .13")
    with open_catalogue(source) as result:
        if table not in result.tables:
            raise InputError(f"{catalogue}: has no table '{table}'; {suggest(table, result.tables)}")
        texts = dict(vpfit_files(result, path)) if path.suffix.lower() in _VPFIT else {}
        spectra = result["sightlines"]["source"] if result.is_from_fit and overwrite else ()
        inputs = [source, *(Path(name) for names in spectra for name in names.decode().split(" + "))]
        for name in texts or [path]:
            refuse_existing(name, overwrite, inputs)
        with blaming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        for name in texts or [path]:
            with blaming(name), replacing(name) as temporary:
                if texts:
                    temporary.write_text(texts[name], encoding="utf-8")
                else:
                    WRITERS[path.suffix.lower()](result, temporary, table)
    return path if not texts or path in texts else path.parent
