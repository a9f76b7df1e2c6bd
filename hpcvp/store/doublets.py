"""Doublet sets: one HDF5 file, or a folder of shards read in name order."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from hpcvp.errors import InputError
from hpcvp.physics.instrument import RESOLUTION_RANGE
from hpcvp.store.output import replacing
from hpcvp.store.stamp import attributes, read_hdf5, write_hdf5

KIND = "doublet set"
TRUTH = ("v", "logn", "b", "snr")
#: What a set of complexes adds: a companion's two lines, the strength ratio in each pair, and the clouds to learn.
COMPLEX = ("complex/flux", "complex/error", "complex/ratio", "complex/clouds")
PIXEL_RANGE = (8, 8192)
# Linux heeds no more than about this much of one request.
_READ_AHEAD_BYTES = 1 << 20
_UNITS = {"velocity": "km / s", "v": "km / s", "b": "km / s", "logn": "dex(1 / cm2)"}


class Rows(NamedTuple):
    """Consecutive doublets: ``flux`` and ``error`` (n, 2, pixels) in float32, and ``resolution`` (n,)."""

    flux: np.ndarray
    error: np.ndarray
    resolution: np.ndarray


class Shard(NamedTuple):
    path: Path
    start: int
    stop: int
    items: frozenset[str]
    resolution: float  # NaN where it is given by row


@dataclass(frozen=True)
class DoubletSet:
    """What a set holds, without its pixels. ``velocity`` is ascending, whatever the files' order."""

    path: Path
    shards: tuple[Shard, ...]
    ion: str
    velocity: np.ndarray
    descending: bool
    id_type: np.dtype
    stamp: dict[str, Any]

    def __len__(self) -> int:
        return self.shards[-1].stop

    @property
    def files(self) -> list[Path]:
        return [shard.path for shard in self.shards]

    @property
    def recipe(self) -> dict[str, Any] | None:
        """The recipe that made the set, if ``generate`` did."""
        return json.loads(self.stamp.get("recipe", "null")) if self.stamp.get("kind") == KIND else None

    @property
    def is_complex(self) -> bool:
        """Whether it holds complexes for training, of any ion, and not single clouds."""
        return self.recipe is not None and all(map(self.has, COMPLEX))

    def has(self, name: str) -> bool:
        """Whether every shard holds this dataset."""
        return all(name in shard.items for shard in self.shards)

    def _parts(self, start: int, stop: int) -> Iterator[tuple[h5py.File, Shard, slice]]:
        for shard in self.shards:
            if max(start, shard.start) < min(stop, shard.stop):
                with read_hdf5(shard.path) as file:
                    yield file, shard, slice(max(start, shard.start) - shard.start, min(stop, shard.stop) - shard.start)

    def blocks(self, start: int, stop: int, size: int) -> Iterator[Rows]:
        """Rows [start, stop), at most ``size`` at a time. Each block reuses the memory of the last."""
        buffers = np.empty((2, min(size, stop - start), 2, len(self.velocity)), np.float32)
        for file, shard, part in self._parts(start, stop):
            datasets = file["flux"], file["error"]
            _read_ahead(file, datasets, part)
            resolution = self._column(file, shard, "resolution", part)
            for first in range(part.start, part.stop, size):
                count = min(size, part.stop - first)
                for dataset, buffer in zip(datasets, buffers, strict=True):
                    dataset.read_direct(buffer[:count], np.s_[first : first + count])
                    if self.descending:
                        buffer[:count] = buffer[:count, :, ::-1].copy()
                yield Rows(buffers[0, :count], buffers[1, :count], resolution[first - part.start :][:count])

    def columns(self, names: tuple[str, ...], start: int = 0, stop: int | None = None) -> list[np.ndarray]:
        """Per-row items. Where absent, ``id`` is the row number and any other is NaN."""
        parts = self._parts(start, len(self) if stop is None else stop)
        found = [[self._column(file, shard, name, part) for name in names] for file, shard, part in parts]
        return [np.concatenate(pieces) for pieces in zip(*found, strict=True)] if found else [np.empty(0)] * len(names)

    def _column(self, file: h5py.File, shard: Shard, name: str, part: slice) -> np.ndarray:
        if name == "id":
            ids = file[name][part] if name in shard.items else shard.start + np.arange(part.start, part.stop)
            return ids.astype(self.id_type)
        if name in shard.items:
            return file[name][part].astype(float)
        return np.full(part.stop - part.start, shard.resolution if name == "resolution" else np.nan)


def _read_ahead(file: h5py.File, datasets: tuple[h5py.Dataset, ...], rows: slice) -> None:
    """Have the system fetch these rows in the background, in the order of their use, while we compute."""
    places = [(dataset.id.get_offset(), dataset.nbytes // len(dataset)) for dataset in datasets]
    if any(offset is None for offset, _ in places) or not hasattr(os, "posix_fadvise"):  # not stored in one piece
        return
    handle, step = file.id.get_vfd_handle(), max(1, _READ_AHEAD_BYTES // places[0][1])
    for row in range(rows.start, rows.stop, step):
        for offset, size in places:
            os.posix_fadvise(handle, offset + row * size, min(step, rows.stop - row) * size, os.POSIX_FADV_WILLNEED)


def open_doublets(path: Path) -> DoubletSet:
    """Check every file of a set, and describe it."""
    files = sorted(file for file in path.glob("*.h5") if not file.name.startswith(".")) if path.is_dir() else [path]
    if not files or not path.exists():
        unfinished = path.with_name(f"{path.name}.partial").exists()
        remedy = "its job did not finish: run that command again" if unfinished else "check the path"
        raise InputError(f"{path}: {'holds no *.h5 file' if path.is_dir() else 'no such file or folder'}; {remedy}")
    shards: list[Shard] = []
    id_types, made = [], Counter[tuple[str, int]]()
    for name in files:
        with read_hdf5(name) as file:
            stamp = attributes(file)
            shard, velocity = _inspect(file, stamp, name, shards[-1].stop if shards else 0)
            id_types.append(_id_type(file))
        if not shards:
            first, grid = stamp, velocity
        elif stamp["ion"] != first["ion"] or velocity.shape != grid.shape or not np.allclose(velocity, grid, atol=1e-4):
            raise InputError(
                f"{name}: its ion or velocity grid differs from {files[0].name}'s; keep them in two folders"
            )
        shards.append(shard)
        made[stamp.get("fingerprint", ""), stamp.get("shards", 0)] += 1
    for (_, expected), found in made.items():
        if path.is_dir() and found < expected:
            raise InputError(
                f"{path}: holds {found} of its {expected} shards; copy or generate it again, or name one shard"
            )
    if len(made) > 1:
        first = {"ion": first["ion"]}  # no one recipe describes a mixture
    descending = bool(grid[0] > grid[-1])
    return DoubletSet(
        path, tuple(shards), str(first["ion"]), np.sort(grid), descending, np.result_type(*id_types), first
    )


def _inspect(file: h5py.File, stamp: dict[str, Any], path: Path, start: int) -> tuple[Shard, np.ndarray]:
    def refuse(cause: str, remedy: str = "write it as docs/files.md describes") -> InputError:
        return InputError(f"{path}: {cause}; {remedy}")

    if stamp.get("kind", KIND) == "catalogue":
        raise refuse("is a catalogue", "give a doublet set")
    names = ("flux", "error", "velocity", "id", "z", "resolution", *(f"truth/{name}" for name in TRUTH), *COMPLEX)
    found = {name: item for name in names if isinstance(item := file.get(name), h5py.Dataset)}
    for name in names[:3]:
        if name not in found:
            raise refuse(f"has no dataset '{name}'")
    shape = found["flux"].shape
    if len(shape) != 3 or shape[1] != 2 or not PIXEL_RANGE[0] <= shape[2] <= PIXEL_RANGE[1]:
        raise refuse(
            f"flux has shape {shape}", f"store it as (n, 2, pixels), with {PIXEL_RANGE[0]} to {PIXEL_RANGE[1]} pixels"
        )
    for name, item in found.items():
        wanted = {"flux": shape, "error": shape, "velocity": shape[2:]}.get(name, shape[:1])
        if item.shape != wanted and not (name in COMPLEX and item.shape[:1] == wanted):
            raise refuse(f"{name} has shape {item.shape}", f"store it as {wanted}, to match flux")
        if name != "id" and item.dtype.kind not in "fiu":
            raise refuse(f"{name} does not hold numbers")
    velocity = found["velocity"][:].astype(float)
    if not np.isfinite(velocity).all() or not ((np.diff(velocity) > 0).all() or (np.diff(velocity) < 0).all()):
        raise refuse("velocity is not a strictly ordered row of numbers", "store the pixel centres in km/s")
    if "ion" not in stamp:
        raise refuse("has no attribute 'ion'", "set it, for example to 'MgII'")
    resolution = np.nan
    if "resolution" not in found:
        resolution = stamp.get("resolution", np.nan)
        if not isinstance(resolution, int | float) or not RESOLUTION_RANGE[0] <= resolution <= RESOLUTION_RANGE[1]:
            cause = f"its resolution is {resolution!r}" if "resolution" in stamp else "has no attribute 'resolution'"
            raise refuse(cause, "set it to the resolving power λ/Δλ, for example 45000")
    return Shard(path, start, start + shape[0], frozenset(found), float(resolution)), velocity


def _id_type(file: h5py.File) -> np.dtype:
    if "id" not in file or file["id"].dtype.kind in "iu":
        return np.dtype(np.uint64 if "id" in file and file["id"].dtype == np.uint64 else np.int64)
    ids, step = file["id"], 1 << 16
    if ids.dtype.kind != "O":
        return ids.dtype
    return np.dtype(
        f"S{max((len(name) for at in range(0, len(ids), step) for name in ids[at : at + step]), default=0) or 1}"
    )


def shard_name(number: int) -> str:
    return f"shard-{number:07d}.h5"


def write_doublets(path: Path, stamp: Mapping[str, Any], items: Mapping[str, np.ndarray]) -> None:
    """Write one file of a set. ``stamp`` includes ``ion``, and ``resolution`` unless ``items`` does."""
    with replacing(path) as temporary, write_hdf5(temporary, stamp) as file:
        for name, values in items.items():
            dataset = file.create_dataset(name, data=values)
            if unit := _UNITS.get(name.rpartition("/")[2]):
                dataset.attrs["unit"] = unit
