"""A catalogue's absorbers with their pixels, whichever command made it: what ``plot`` and ``evaluate`` look at."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, Transition, atomic_table, log_velocity
from hpcvp.physics.instrument import pixel_widths
from hpcvp.physics.profile import absorb
from hpcvp.physics.rebin import valid_pixels
from hpcvp.physics.scene import MIN_B
from hpcvp.store.catalogue import Catalogue
from hpcvp.store.doublets import open_doublets


class Window(NamedTuple):
    """Normalised pixels at ``position`` in the absorber's rest frame. ``error`` is 0 where there are no data."""

    position: np.ndarray
    width: np.ndarray
    resolution: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    model: np.ndarray
    file: int
    band: tuple[np.ndarray, np.ndarray] | None = None  # the 16th and 84th percentiles of the posterior's models

    def through(self, lines: Sequence[Transition], clouds: Sequence[tuple[str, float, float, float]]) -> np.ndarray:
        """The flux that clouds of (ion, v, b, log N) would give here."""
        flux = np.ones(len(self.position))
        for ion in {cloud[0] for cloud in clouds} & {line.ion for line in lines}:
            rows = np.array([(v, max(b, MIN_B), 0, logn) for name, v, b, logn in clouds if name == ion])
            flux *= absorb(
                self.position, self.width, self.resolution, [line for line in lines if line.ion == ion], [ion], rows
            )
        return flux


class StoredAbsorber(NamedTuple):
    """``components`` are the measured ones, and ``lines`` are the lead ion's first, each ion's strongest first."""

    system: np.void
    components: np.ndarray
    lines: list[Transition]
    windows: list[Window]


def is_measured(components: np.ndarray) -> np.ndarray:
    return np.isfinite(components["v"]) & (components["flags"] & (flags.UPPER_LIMIT | flags.NO_DATA) == 0)


def as_clouds(components: np.ndarray) -> list[tuple[str, float, float, float]]:
    return [(row["ion"].decode(), row["v"], row["b"], row["logn"]) for row in components]


class StoredAbsorbers:
    """Index with a row number of the systems table. A catalogue from ``predict`` needs its ``doublets``."""

    def __init__(self, result: Catalogue, doublets: Path | None = None) -> None:
        self._result, self.files = result, [result.path]
        if not result.is_from_fit:
            source, atomic = doublets or Path(result.options["doublets"]), result.options.get("atomic")
            if not source.exists() or len(data := open_doublets(source)) != len(result["systems"]):
                raise InputError(
                    f"{result.path}: its doublet set, {source}, has moved or changed; put it back, or predict again"
                )
            self._data, self._doublet = data, list(atomic_table(atomic).doublet(data.ion))
            self.files += [*data.files, *([Path(atomic)] if atomic else [])]

    def __getitem__(self, number: int) -> StoredAbsorber:
        result, system = self._result, self._result["systems"][number]
        components = result["components"][
            result.span("components", number) if result.is_from_fit else slice(number, number + 1)
        ]
        components = components[is_measured(components)]
        if not result.is_from_fit:
            return StoredAbsorber(system, components, self._doublet, self._doublet_windows(number, components))
        rows, windows = result["lines"][result.span("lines", number)], []
        lines = [
            Transition(row["ion"].decode(), *(row[name] for name in ("wavelength", "f", "gamma", "mass")))
            for row in rows
        ]
        ions = [system["ion"].decode(), *(ion.decode() for ion in components["ion"]), *(line.ion for line in lines)]
        for segment in result["segments"][result.span("segments", number)]:
            pixels = result["pixels"][segment["first_pixel"] : segment["first_pixel"] + segment["pixels"]]
            position = log_velocity(pixels["wavelength"]) - C_KMS * np.log1p(system["z"]) - segment["shift"]
            columns = {name: pixels[name].astype(float) for name in ("width", "resolution", "flux", "error", "model")}
            has_band = "model_lo" in pixels.dtype.names and np.isfinite(pixels["model_lo"]).all()
            band = (pixels["model_lo"], pixels["model_hi"]) if has_band else None
            windows.append(Window(position, file=segment["file"], band=band, **columns))
        return StoredAbsorber(
            system, components, sorted(lines, key=lambda line: (ions.index(line.ion), -line.strength)), windows
        )

    def _doublet_windows(self, number: int, components: np.ndarray) -> list[Window]:
        rows, velocity, windows = next(self._data.blocks(number, number + 1, 1)), self._data.velocity, []
        for line, flux, error in zip(self._doublet, rows.flux[0], rows.error[0], strict=True):
            resolution = np.full(len(velocity), rows.resolution[0])
            window = Window(
                line.position + velocity,
                pixel_widths(velocity),
                resolution,
                flux,
                np.where(valid_pixels(flux, error), error, 0),
                flux,
                0,
            )
            windows.append(window._replace(model=window.through(self._doublet, as_clouds(components))))
        return windows
