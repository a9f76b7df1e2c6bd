"""Rows of a doublet set as a network's inputs and labels. Given a generator, each reading is varied afresh."""

from collections.abc import Iterator

import numpy as np

from hpcvp.network import clouds
from hpcvp.network.inputs import Encoder, Shape
from hpcvp.physics.instrument import lsf_sigma_kms
from hpcvp.recipe import Recipe
from hpcvp.store.doublets import COMPLEX, DoubletSet
from hpcvp.training.blemishes import add_blemishes

LABELS = ("truth/v", "truth/logn", "truth/b")
_SAMPLE_ROWS = 200_000


class SingleClouds:
    block_rows = 2048

    def __init__(self, data: DoubletSet, recipe: Recipe) -> None:
        self._data, self._encode = data, Encoder(recipe, data.velocity)
        self.shapes = self._encode.shapes
        self._mirrors = np.allclose(data.velocity, -data.velocity[::-1]) and recipe.prior.v[0] == -recipe.prior.v[1]

    def sample_labels(self) -> np.ndarray:
        """Enough labels, the same on every rank, to standardise by."""
        return np.column_stack(self._data.columns(LABELS, 0, _SAMPLE_ROWS))

    def read(self, start: int, stop: int, rng: np.random.Generator | None) -> Iterator[list[np.ndarray]]:
        labels = np.column_stack(self._data.columns(LABELS, start, stop)).astype(np.float32)
        for flux, error, _ in self._data.blocks(start, stop, stop - start):
            truth, labels = labels[: len(flux)], labels[len(flux) :]
            if rng is not None:
                add_blemishes(flux, error, self._data.velocity, rng)
            inputs = self._encode(flux, error)
            if rng is not None and self._mirrors and rng.random() < 0.5:  # a mirrored doublet is as good as new
                inputs[0], truth[:, 0] = inputs[0][:, ::-1], -truth[:, 0]
            yield [*inputs, truth]


class Complexes:
    block_rows = 256

    def __init__(self, data: DoubletSet, recipe: Recipe) -> None:
        self._data, unit = data, 2 ** len(recipe.network.kernels)
        self._length = (len(data.velocity) - 1) // unit * unit
        self.shapes: list[Shape] = [(None, clouds.CHANNELS)]

    def sample_labels(self) -> np.ndarray:
        """None, since maps are not standardised."""
        return np.empty((0, 3))

    def read(self, start: int, stop: int, rng: np.random.Generator | None) -> Iterator[list[np.ndarray]]:
        velocity, spare = self._data.velocity, len(self._data.velocity) - self._length
        names = ("flux", "error", "resolution", *COMPLEX)
        flux, error, resolution, other_flux, other_error, ratio, kept = self._data.columns(names, start, stop)
        window = np.arange(self._length) + spare // 2
        if rng is not None:
            for pair in ((flux, error), (other_flux, other_error)):
                add_blemishes(*pair, velocity, rng, interlopers=False)
            # A shift changes how the pixels pair up at each level, and a mirrored complex is as good as new.
            window = (np.arange(self._length) + rng.integers(spare + 1))[:: rng.choice([-1, 1])]
        flux, error = (np.concatenate(pair, axis=1)[..., window] for pair in ((flux, other_flux), (error, other_error)))
        lines = clouds.Lines(flux, error, ratio, lsf_sigma_kms(resolution))
        yield [clouds.encode(lines), clouds.targets(kept, velocity[window])]
