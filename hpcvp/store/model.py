"""Model folders: an ONNX graph, and a JSON record of the data that it was trained for."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.recipe import Recipe, recipe_from_dict
from hpcvp.store.stamp import STAMP_FILE, read_stamp

KIND = "model"
GRAPH_FILE = "network.onnx"
SHIPPED = Path(__file__).parents[1] / "models"


@dataclass(frozen=True)
class Model:
    """A trained network. ``recipe`` holds its ion, instrument and prior, and ``velocity`` its pixels."""

    path: Path
    graph: bytes
    recipe: Recipe
    velocity: np.ndarray
    stamp: dict[str, Any]

    @property
    def files(self) -> list[Path]:
        return [self.path / GRAPH_FILE, self.path / STAMP_FILE]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.graph + self.stamp["recipe"].encode()).hexdigest()[:24]


def open_model(path: Path | None = None) -> Model:
    """Read a model folder, or the default model. Nothing in it is run."""
    path = SHIPPED / "default" if path is None else path
    stamp = read_stamp(path)
    if stamp.get("kind") != KIND or not {"recipe", "velocity"} <= stamp.keys() or not (path / GRAPH_FILE).is_file():
        cause = f"lacks a model's {STAMP_FILE} or {GRAPH_FILE}" if path.exists() else "no such folder"
        raise InputError(f"{path}: {cause}; give a folder that 'hpcvp train' made")
    recipe = recipe_from_dict(json.loads(stamp["recipe"]), str(path))
    return Model(path, (path / GRAPH_FILE).read_bytes(), recipe, np.array(stamp["velocity"], float), stamp)
