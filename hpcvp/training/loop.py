"""The epochs of training, with a checkpoint after each."""

import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.parallel.progress import progress
from hpcvp.parallel.team import Team
from hpcvp.recipe import Recipe, Training, r2_labels
from hpcvp.store.doublets import DoubletSet
from hpcvp.store.output import replacing
from hpcvp.training.batches import BatchStream
from hpcvp.training.runtime import Averager

log = logging.getLogger(__name__)
History = list[dict[str, Any]]


def fit_network(
    data: DoubletSet, recipe: Recipe, team: Team, checkpoint: Path, *, verbose: bool = True
) -> tuple[Any, History]:
    """Run the epochs that ``checkpoint`` does not hold yet. Returns the trainer, and a record of each epoch."""
    from hpcvp.training.trainer import Trainer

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
