"""``train``: doublet set → model."""

import hashlib
from pathlib import Path
from typing import Any

from hpcvp.parallel.team import Team
from hpcvp.recipe import Recipe, recipe_files
from hpcvp.store import model
from hpcvp.store.doublets import open_doublets
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp
from hpcvp.training.batches import training_recipe
from hpcvp.training.loop import fit_network
from hpcvp.training.runtime import start_tensorflow


def train(
    doublets: str | Path,
    out: str | Path,
    *,
    recipe: str | Path | Recipe | None = None,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Train a network on ``doublets`` into the folder ``out``, and return it.

    ``recipe`` gives the network and its training; by default the set's own does. A killed run resumes from its
    last epoch. Collective over ``comm``, an mpi4py communicator; more than one rank needs Horovod.
    """
    team = Team(comm)
    data = team.on_root(lambda: open_doublets(Path(doublets)))
    plan = team.on_root(lambda: training_recipe(data, recipe))
    stamp = team.on_root(lambda: make_stamp(model.KIND, plan.as_dict(), {"doublets": len(data)}, data.files))
    with Output(
        team, Path(out), stamp, folder=True, overwrite=overwrite, inputs=[*data.files, *recipe_files(recipe)]
    ) as output:
        if not output.finished:
            start_tensorflow(team)
            trainer, history = fit_network(data, plan, team, output.work / "checkpoint.npz")
            weights = hashlib.sha256(b"".join(array.tobytes() for array in trainer.model.get_weights())).hexdigest()
            digests = team.all_gather(weights[:16])
            if len(set(digests)) > 1:
                raise RuntimeError(f"the ranks ended with different weights: {digests}")
            team.on_root(lambda: (output.result / model.GRAPH_FILE).write_bytes(trainer.export()))
            record = {"parameters": trainer.model.count_params(), "weights_by_rank": digests, "history": history}
            output.publish(record | {"velocity": data.velocity.tolist()})
    return output.path
