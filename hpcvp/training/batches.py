"""A doublet set as a stream of training batches, each rank reading only its own part."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from hpcvp.errors import InputError
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import atomic_table
from hpcvp.physics.instrument import Instrument
from hpcvp.recipe import Recipe, load_recipe, recipe_from_dict
from hpcvp.store.doublets import DoubletSet
from hpcvp.training.examples import LABELS, Complexes, SingleClouds

# Blocks are shuffled together this many at a time.
_MIXED_BLOCKS = 8
_LEAST_ROWS, _LEAST_HELD = 32, 8
# A rank's part of a batch is never smaller: batch statistics need it. More ranks then mean a larger batch.
_LEAST_BATCH = 16


def training_recipe(data: DoubletSet, recipe: object) -> Recipe:
    """The network and training of ``recipe`` (by default the set's own), with the ion, instrument and prior of
    the data.
    """
    if not data.is_complex and not all(data.has(name) for name in LABELS):
        raise InputError(
            f"{data.path}: has no truth/v, truth/logn and truth/b to learn; train on a set from 'hpcvp generate'"
        )
    if len(data) < _LEAST_ROWS:
        raise InputError(f"{data.path}: holds {len(data)} doublets; generate at least {_LEAST_ROWS}, and best 100,000")
    made = recipe_from_dict(data.recipe or _measured_recipe(data), str(data.path))
    wanted = made if recipe is None else load_recipe(recipe)  # type: ignore[arg-type]
    if (wanted.network.kind == "complex") != data.is_complex:
        raise InputError(
            f"{data.path}: holds {'complexes' if data.is_complex else 'single clouds'}, which a "
            f"'{wanted.network.kind}' network cannot learn; generate and train with one recipe"
        )
    plan = dataclasses.replace(made, network=wanted.network, training=wanted.training, tune=wanted.tune)
    return recipe_from_dict(plan.as_dict(), str(data.path))


def _measured_recipe(data: DoubletSet) -> dict:
    """The instrument and prior of a set that its user wrote."""
    resolution, snr, *labels = data.columns(("resolution", "truth/snr", *LABELS))
    if not np.isfinite(labels).all() or not np.ptp(resolution) <= 0.01 * resolution[0]:
        raise InputError(
            f"{data.path}: its truth has gaps or its resolution varies; train on whole labels from one instrument"
        )
    ranges = {"v": labels[0], "logn": labels[1], "b": labels[2]} | ({"snr": snr} if np.isfinite(snr).all() else {})
    instrument = Instrument(float(resolution[0]), float(np.diff(data.velocity).mean()), len(data.velocity))
    return {
        "ion": atomic_table().name(data.ion),
        "instrument": dataclasses.asdict(instrument),
        "prior": {name: [float(values.min()), float(values.max())] for name, values in ranges.items()},
    }


class BatchStream:
    """One rank's batches. Every rank gets the same number of ``steps`` an epoch, or Horovod would deadlock."""

    def __init__(self, data: DoubletSet, recipe: Recipe, team: Team) -> None:
        self._training, self._rank = recipe.training, team.rank
        self.examples = (Complexes if recipe.network.kind == "complex" else SingleClouds)(data, recipe)
        self._rows = max(1, min(self.examples.block_rows, len(data) // 200))
        blocks = np.random.default_rng(recipe.training.seed).permutation(len(data) // self._rows)
        held = max(-(-_LEAST_HELD // self._rows), round(recipe.training.validation * len(blocks)))
        self._held, rest = blocks[:held][team.rank :: team.size], blocks[held:]
        # With more ranks than blocks, some ranks repeat another's.
        self._blocks = np.resize(rest, max(len(rest) // team.size, 2) * team.size)[team.rank :: team.size]
        own = len(self._blocks) * self._rows
        self._batch = min(max(recipe.training.batch_size // team.size, _LEAST_BATCH), own)
        self.steps = own // self._batch

    def _read(self, blocks: np.ndarray, rng: np.random.Generator | None) -> list[np.ndarray]:
        """The inputs and labels of some blocks, blemished if there is an ``rng``."""
        rng = rng if self._training.blemishes else None
        parts = [part for start in blocks * self._rows for part in self.examples.read(start, start + self._rows, rng)]
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def training(self, epoch: int) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """The ``steps`` batches of one epoch."""
        rng = np.random.default_rng([self._training.seed, epoch, self._rank])
        order, left = rng.permutation(self._blocks), None
        group = max(_MIXED_BLOCKS, _MIXED_BLOCKS * self.examples.block_rows // self._rows)
        for first in range(0, len(order), group):
            arrays = self._read(order[first : first + group], rng)
            if left is not None and len(left[0]):
                arrays = [np.concatenate(pair) for pair in zip(left, arrays, strict=True)]
            shuffled = rng.permutation(len(arrays[0]))
            whole = len(shuffled) - len(shuffled) % self._batch
            for rows in shuffled[:whole].reshape(-1, self._batch):
                yield [array[rows] for array in arrays[:-1]], arrays[-1][rows]
            left = [array[shuffled[whole:]] for array in arrays]

    def validation(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """This rank's part of the doublets that are held out, unblemished."""
        group = max(1, self.examples.block_rows // self._rows)
        for first in range(0, len(self._held), group):
            *inputs, labels = self._read(self._held[first : first + group], None)
            yield inputs, labels
