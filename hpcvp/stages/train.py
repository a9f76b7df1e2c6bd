"""``train``: doublet set → model."""

import hashlib
import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.network.runtime import Averager, start_tensorflow
from hpcvp.parallel.progress import progress
from hpcvp.parallel.team import Team
from hpcvp.recipe import Recipe, Training, r2_labels, recipe_files
from hpcvp.stages.batches import BatchStream, training_recipe
from hpcvp.store import model
from hpcvp.store.doublets import DoubletSet, open_doublets
from hpcvp.store.output import Output, replacing
from hpcvp.store.stamp import make_stamp

log = logging.getLogger(__name__)
History = list[dict[str, Any]]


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


def fit_network(
    data: DoubletSet, recipe: Recipe, team: Team, checkpoint: Path, *, verbose: bool = True
) -> tuple[Any, History]:
    """Run the epochs that ``checkpoint`` does not hold yet. Returns the trainer, and a record of each epoch."""
    from hpcvp.network.trainer import Trainer

    stream, training = BatchStream(data, recipe, team), recipe.training
    trainer = Trainer(
        recipe, stream.examples.shapes, stream.examples.sample_labels(), stream.steps * training.epochs, Averager(team)
    )
    history, state = team.on_root(lambda: _load(checkpoint))
    say = log.info if verbose and team.is_root else log.debug
    if history:
        trainer.resume(state, len(history) * stream.steps)
        say("resuming after epoch %d", len(history))
    steps = stream.steps * training.epochs
    with progress(team, "train (steps)", steps, stream.steps * len(history), shown=verbose) as advance:
        while not _is_done(history, training):
            started = time.monotonic()
            loss = trainer.train(stream.training(len(history)), advance)
            # Every rank decides on the same pooled numbers, so none stops alone.
            losses, sums = zip(*team.all_gather((loss, trainer.sums(stream.validation()))), strict=True)
            rows, held_loss, count, labels, squares, misses = np.sum(sums, axis=0)
            if not np.isfinite([*losses, *held_loss]).all():
                raise InputError(f"{data.path}: training diverged; lower training.learning_rate in the recipe")
            r2 = 1 - misses / np.maximum(squares - labels**2 / count, 1e-12)
            history.append(
                {
                    "loss": float(np.mean(losses)),
                    "validation_loss": held_loss[0] / rows[0],
                    "r2": r2.tolist(),
                    "rms": np.sqrt(misses / count).tolist(),
                    "seconds": round(time.monotonic() - started, 2),
                }
            )
            team.on_root(lambda: _save(checkpoint, history, trainer.state))
            report = "epoch %d: loss %.4f, held out %.4f; R² of %s: %.4f, %.4f, %.4f"
            say(report, len(history), history[-1]["loss"], history[-1]["validation_loss"], r2_labels(recipe), *r2)
    return trainer, history


def _is_done(history: History, training: Training) -> bool:
    best, waited = np.inf, 0
    for epoch in history:
        best, waited = (epoch["loss"], 0) if epoch["loss"] < best - training.least_improvement else (best, waited + 1)
    return len(history) >= training.epochs or 0 < training.patience <= waited


def _save(path: Path, history: History, state: list[np.ndarray]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, json.dumps(history), *state)


def _load(path: Path) -> tuple[History, list[np.ndarray]]:
    try:
        with np.load(path, allow_pickle=False) as saved:
            history, *state = saved.values()
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):  # a damaged one fails its checksums
        return [], []
    return json.loads(str(history)), state
