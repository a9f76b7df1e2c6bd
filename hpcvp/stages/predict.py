"""``predict``: doublet set and model → catalogue."""

from pathlib import Path
from typing import Any

from hpcvp.analysis.doublets import DoubletMeasurer
from hpcvp.errors import InputError, suggest
from hpcvp.fitting.single import METHODS
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import atomic_table
from hpcvp.store import catalogue
from hpcvp.store.doublets import open_doublets
from hpcvp.store.gather import gather_catalogue
from hpcvp.store.model import open_model
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp
from hpcvp.store.tables import predict_tables

# Pixels of one member in a piece, which takes a second or less.
_PIECE_PIXELS = {"network": 16384 * 226, "fit": 8192 * 226, "posterior": 2048 * 226}


def predict(
    doublets: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    method: str = "posterior",
    atomic: str | Path | None = None,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Measure one cloud in each doublet of a set, write the catalogue ``out``, and return it.

    ``method`` is "network", "fit" or "posterior"; ``model`` a folder from ``train`` (by default the shipped
    one); ``atomic`` a table of extra lines. Collective over ``comm``, an mpi4py communicator.
    """
    if method not in METHODS:
        raise InputError(f"--method cannot be '{method}'; {suggest(method, METHODS)}")
    team, extra = Team(comm), [Path(atomic)] if atomic else []
    data = team.on_root(lambda: open_doublets(Path(doublets)))
    if data.is_complex:
        raise InputError(f"{doublets}: holds complexes of several ions, for training; give a set of single clouds")
    network = team.on_root(lambda: open_model(Path(model) if model else None))
    table = atomic_table(atomic)
    try:
        doublet = table.doublet(data.ion)
    except InputError as error:
        raise InputError(f"{doublets}: {error}") from None
    measure = DoubletMeasurer(data, doublet, network, method)
    options = {
        "method": method,
        "model": network.digest,
        "doublets": data.path.resolve(),
        "atomic": atomic and Path(atomic).resolve(),
    }
    files = data.files + extra + network.files
    if data.path.is_dir() and Path(out).resolve().parent == data.path.resolve() and Path(out).suffix == ".h5":
        raise InputError(f"{out}: would be taken for a shard of {doublets}; put the catalogue outside that folder")
    stamp = team.on_root(lambda: make_stamp(catalogue.KIND, network.recipe.as_dict(), options, files))
    with Output(team, Path(out), stamp, folder=False, overwrite=overwrite, inputs=files) as output:
        if not output.finished:
            size = _PIECE_PIXELS[method] // len(data.velocity)
            pieces = [(start, min(start + size, len(data))) for start in range(0, len(data), size)]
            gather_catalogue(team, output, predict_tables(data.id_type), pieces, measure.piece, "predict (pieces)")
            output.publish()
    return output.path
