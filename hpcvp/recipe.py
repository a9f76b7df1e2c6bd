"""Recipes: TOML files that say what to simulate and how to train. Unset keys come from a built-in recipe."""

import json
import math
import tomllib
import typing
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, Literal

from hpcvp.errors import InputError, one_line, suggest
from hpcvp.physics.atomic import atomic_table
from hpcvp.physics.instrument import RESOLUTION_RANGE, Instrument

Range = tuple[float, float]
_BUILT_IN = Path(__file__).with_name("recipes")
MAX_COUNT = 10**10

# What each number may be. The upper ends are far above real use, and keep a slip from filling a machine.
_ALLOWED: dict[str, Range] = {
    "count": (1, MAX_COUNT),
    "instrument.resolution": RESOLUTION_RANGE,
    "instrument.pixel_kms": (0.05, 500),
    "instrument.pixels": (16, 8192),
    "instrument.read_noise": (0, 1000),
    "prior.snr": (0.5, 1e6),
    "prior.v": (-1e5, 1e5),
    "prior.logn": (8, 22),
    "prior.b": (0.5, 300),
    "detection.blue_sigma": (0, 1000),
    "detection.red_sigma": (0, 1000),
    "complexes.doublets": (0, 1000),
    "complexes.resolution": (10_000, 300_000),
    "complexes.interlopers": (0, 10),
    "network.kernels": (1, 64),
    "network.filters": (1, 512),
    "network.dense": (1, 8192),
    "network.dropout": (0, 0.9),
    "training.learning_rate": (1e-8, 1),
    "training.batch_size": (2, 65536),
    "training.epochs": (1, 10000),
    "training.validation": (0.001, 0.9),
    "training.patience": (0, 10000),
    "training.least_improvement": (0, 1000),
    "training.seed": (0, 2**31 - 1),
    "tune.kernels": (1, 64),
    "tune.filters": (1, 512),
    "tune.dense": (1, 8192),
    "mock.wavelength": (900, 30000),
    "mock.z_qso": (0.01, 8),
    "mock.snr": (0.5, 1e4),
    "mock.absorbers": (0, 100),
    "mock.unrelated_lines": (0, 10000),
    "mock.gaps": (0, 100),
    "mock.spikes": (0, 10000),
    "mock.error_factor": (0.05, 20),
    "mock.correlation": (0, 0.5),
}
_LONGEST_LIST = 32


@dataclass(frozen=True)
class Prior:
    """Flat ranges of S/N per pixel, v (km/s), log N (cm⁻²) and b (km/s)."""

    snr: Range
    v: Range
    logn: Range
    b: Range


@dataclass(frozen=True)
class Detection:
    blue_sigma: float
    red_sigma: float


@dataclass(frozen=True)
class Complexes:
    """What a "complex" network learns from: the share of each doublet, and mean interlopers per absorber."""

    doublets: dict[str, float]
    resolution: Range
    interlopers: float


@dataclass(frozen=True)
class Network:
    """One kernel size and one filter count for each convolution, then the widths of the dense layers.

    A "complex" network has a level for each convolution, and each level has half the pixels of the last.
    """

    kind: Literal["compact", "paper", "complex"]
    kernels: tuple[int, ...]
    filters: tuple[int, ...]
    dense: tuple[int, ...]
    dropout: float


@dataclass(frozen=True)
class Training:
    """Training stops after ``patience`` epochs in which the loss has not fallen by ``least_improvement``."""

    optimizer: Literal["muon", "adam", "rmsprop"]
    learning_rate: float
    schedule: Literal["cosine", "constant"]
    batch_size: int
    epochs: int
    validation: float
    patience: int
    least_improvement: float
    blemishes: bool
    seed: int


@dataclass(frozen=True)
class Tune:
    kernels: tuple[int, ...]
    filters: tuple[int, ...]
    dense: tuple[int, ...]


@dataclass(frozen=True)
class Mock:
    """Whole sightlines. Counts are means per sightline."""

    wavelength: Range
    z_qso: Range
    snr: Range
    absorbers: dict[str, float]
    unrelated_lines: float
    gaps: float
    spikes: float
    error_factor: Range
    correlation: float


@dataclass(frozen=True)
class Recipe:
    ion: str
    count: int
    instrument: Instrument
    prior: Prior
    detection: Detection
    complexes: Complexes
    network: Network
    training: Training
    tune: Tune
    mock: Mock

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def load_recipe(source: "str | Path | Recipe" = "default") -> Recipe:
    """A built-in recipe by name, or a TOML file. A file's ``base`` names the built-in that it starts from."""
    if isinstance(source, Recipe):
        return source
    return recipe_from_dict(_read(str(source)), str(source))


def recipe_files(source: "str | Path | Recipe | None") -> list[Path]:
    """The user's file that a recipe was read from, if it was."""
    return [Path(source)] if isinstance(source, str | Path) and str(source) not in _built_in_names() else []


def recipe_from_dict(values: dict[str, Any], where: str) -> Recipe:
    """Check ``values``, and fill what they leave out. ``where`` names their file in messages."""
    values = dict(values)
    base, names = values.pop("base", "default"), _built_in_names()
    if base not in names:
        raise InputError(f"{where}: unknown base '{base}'; {suggest(str(base), names)}")
    try:
        recipe = _convert(_merge(_merge(_read("default"), _read(base)), values), Recipe, "")
        _check_together(recipe)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return recipe


def recipe_as_toml(values: dict[str, Any]) -> str:
    """A whole recipe as the text of a file."""

    def pair(key: str, value: Any) -> str:
        return f"{key} = " + (
            f"{{ {', '.join(pair(*item) for item in value.items())} }}"
            if isinstance(value, dict)
            else json.dumps(value)
        )

    lines = [pair(key, value) for key, value in values.items() if not isinstance(value, dict)]
    for name, section in values.items():
        lines += ["", f"[{name}]", *(pair(*item) for item in section.items())] if isinstance(section, dict) else []
    return "\n".join(lines) + "\n"


def check_draws(count: int, seed: int, most: int = MAX_COUNT) -> None:
    """Refuse a count or a seed that cannot be meant."""
    if not 1 <= count <= most:
        raise InputError(f"--count cannot be {count}; give a number from 1 to {most:,}")
    if seed < 0:
        raise InputError(f"--seed cannot be {seed}; give 0 or more")


def r2_labels(recipe: Recipe) -> str:
    """What the three R² of training are for."""
    return "offset from the pixel, log N, ln b" if recipe.network.kind == "complex" else "v, log N, b"


def _built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def _read(source: str) -> dict[str, Any]:
    names = _built_in_names()
    path = _BUILT_IN / f"{source}.toml" if source in names else Path(source)
    if not path.is_file():
        raise InputError(f"{source}: no such recipe file or built-in recipe; {suggest(source, names)}")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source}: is not UTF-8 TOML ({one_line(error)}); correct it there") from None


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key; any other value is replaced whole."""
    return base | {
        key: base[key] | value if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_dataclass(kind) or origin is dict:
        if not isinstance(value, dict):
            raise InputError(f"{key} must be a table; write [{key}] with its keys below")
        if origin is dict:
            return {_ion(name): _convert(item, float, key) for name, item in value.items()}
        fields, prefix = typing.get_type_hints(kind), f"{key}." if key else ""
        for name in value.keys() - fields.keys():
            raise InputError(f"unknown key '{prefix}{name}'; {suggest(name, fields)}")
        return kind(**{name: _convert(value[name], field, prefix + name) for name, field in fields.items()})  # type: ignore[operator]
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{key} cannot be '{value}'; {suggest(str(value), arguments)}")
        return value
    if origin is tuple:
        is_range = arguments[1] is float
        if not isinstance(value, list | tuple) or not (
            len(value) == 2 if is_range else 0 < len(value) <= _LONGEST_LIST
        ):
            raise InputError(
                f"{key} must be {'[low, high]' if is_range else f'a list of 1 to {_LONGEST_LIST} numbers'}"
            )
        items = tuple(_convert(item, arguments[0], key) for item in value)
        if is_range and items[0] > items[1]:
            raise InputError(f"{key} = {list(value)} runs backwards; write [low, high]")
        return items
    if kind in (str, bool):
        if not isinstance(value, kind):
            raise InputError(f"{key} must be {'a name in quotes' if kind is str else 'true or false'}")
        return _ion(value) if key == "ion" else value
    low, high = _ALLOWED[key]
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
    if not is_number or (kind is int and value != math.floor(value)):
        raise InputError(f"{key} cannot be {value!r}; give a {'whole ' * (kind is int)}number from {low:g} to {high:g}")
    return kind(value)


def _ion(name: str) -> str:
    return atomic_table().doublet(name)[0].ion


def _check_together(recipe: Recipe) -> None:
    edge = recipe.instrument.velocity[-1]
    if max(map(abs, recipe.prior.v)) > edge:
        raise InputError(f"prior.v reaches beyond the pixels, which end at ±{edge:.0f} km/s; narrow it, or add pixels")
    if recipe.network.kind == "complex" and not sum(recipe.complexes.doublets.values()) > 0:
        raise InputError("complexes.doublets has no share above 0; give one, such as { MgII = 1 }")
    if recipe.network.kind == "complex" and recipe.instrument.pixels < 2 * 2 ** len(recipe.network.kernels):
        raise InputError("network.kernels has more levels than instrument.pixels can be halved; add pixels")
    if len(recipe.network.kernels) != len(recipe.network.filters):
        raise InputError("network.kernels and network.filters differ in length; give one of each per convolution")
