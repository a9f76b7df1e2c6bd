"""One absorber's pixels and lines, and where on them a cloud falls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcvp.fitting import likelihood
from hpcvp.fitting.verdicts import UNRESOLVED_FWHM_KMS
from hpcvp.physics.atomic import UNKNOWN, Transition
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.detection import runs
from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.physics.lanes import padded
from hpcvp.physics.scene import Observation, Scene, build_scene
from hpcvp.physics.voigt import OPACITY

#: No absorber gets more clouds and interlopers than this. The widest known need about half as many.
MAX_CLOUDS = 160


@dataclass(frozen=True)
class Lines:
    """Whole lines, with one entry for each segment that a line falls in."""

    transitions: list[Transition]
    segment: np.ndarray
    ion: np.ndarray
    position: np.ndarray
    opacity: np.ndarray  # τ₀·b/N


@dataclass(frozen=True, eq=False)
class AbsorberData:
    """The ``observations`` of one absorber, whose clouds hold ``ions`` and lie between the velocities ``reach``.

    The first ion leads. ``widths`` is "turbulent", "thermal", "both", or "auto": turbulent until a cloud is given
    some heat. With ``alpha``, Δα/α is free. The first observation's file sets the velocity scale.
    """

    observations: Sequence[Observation]
    ions: Sequence[str]
    reach: tuple[float, float]
    widths: str = "auto"
    alpha: bool = False

    def without(self, pixels: np.ndarray) -> "AbsorberData":
        """The same data with a mask of pixels left out."""
        parts = np.split(pixels, self.everywhere[1:, 1])
        kept = [seen._replace(error=seen.error * ~part) for seen, part in zip(self.observations, parts, strict=True)]
        return replace(self, observations=kept)

    @cached_property
    def scene(self) -> Scene:
        stretches = [seen.stretch for seen in self.observations]
        return build_scene(stretches, [*self.ions, UNKNOWN], max_clouds=MAX_CLOUDS + 2, isotopes=self.alpha)

    @cached_property
    def work(self) -> likelihood.Workspace:
        """Scratch space for the solver, which holds nothing from one call to the next."""
        return likelihood.build_workspace(self.scene, max_clouds=MAX_CLOUDS + 2)

    @cached_property
    def pixels(self) -> int:
        return len(self.scene.position)

    @cached_property
    def padded(self) -> np.ndarray:
        """Flux and weight as kernels take them."""
        both, error = padded((2, self.pixels)), np.concatenate([seen.error for seen in self.observations])
        both[0, : self.pixels] = np.concatenate([seen.flux for seen in self.observations])
        np.divide(1, error, out=both[1, : self.pixels], where=error > 0, casting="same_kind")
        return both

    @cached_property
    def flux(self) -> np.ndarray:
        return self.padded[0, : self.pixels].astype(float)

    @cached_property
    def weight(self) -> np.ndarray:
        """1/σ, and 0 where there are no data."""
        return self.padded[1, : self.pixels].astype(float)

    @cached_property
    def shade(self) -> np.ndarray:
        """The light that other absorbers leave in each pixel."""
        return np.concatenate([np.broadcast_to(seen.shade, seen.flux.shape) for seen in self.observations])

    @cached_property
    def segment_of(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.observations)), [len(seen.flux) for seen in self.observations])

    @cached_property
    def everywhere(self) -> np.ndarray:
        return likelihood.whole_segments(self.scene)

    @cached_property
    def noise(self) -> np.ndarray:
        """The typical error in each segment."""
        errors = (np.sort(seen.error[seen.error > 0]) for seen in self.observations)
        return np.array([error[len(error) // 2] if len(error) else 1.0 for error in errors])

    @cached_property
    def tolerance(self) -> float:
        return likelihood.tolerance_for(float(self.noise.min()))

    @cached_property
    def sigma(self) -> float:
        """The σ of the sharpest LSF, in km/s."""
        return float(self.scene.segments["sigma"].min())

    @property
    def is_unresolved(self) -> bool:
        return FWHM_PER_SIGMA * self.sigma > UNRESOLVED_FWHM_KMS

    @cached_property
    def lines(self) -> Lines:
        placed = [
            (index, line)
            for index, seen in enumerate(self.observations)
            for line in seen.stretch.lines
            if line.ion != UNKNOWN
        ]
        return Lines(
            [line for _, line in placed],
            np.array([index for index, _ in placed]),
            np.array([self.ions.index(line.ion) for _, line in placed]),
            np.array([line.position for _, line in placed]),
            np.array([line.strength for _, line in placed]) * OPACITY,
        )

    @cached_property
    def opacity(self) -> np.ndarray:
        """Of each ion's strongest line, and last of an interloper's."""
        opacity = np.full(len(self.ions) + 1, 1e-30)
        np.maximum.at(opacity, self.scene.lines["ion"], self.scene.lines["opacity"])
        np.maximum.at(opacity, self.lines.ion, self.lines.opacity)
        return opacity

    @cached_property
    def weakest(self) -> np.ndarray:
        """The opacity of each ion's weakest line."""
        weakest = self.opacity.copy()
        np.minimum.at(weakest, self.lines.ion, self.lines.opacity)
        return weakest

    @property
    def first_thermal(self) -> float:
        """The share of heat with which a new cloud starts."""
        return {"thermal": 1.0, "both": 0.5}.get(self.widths, 0.0)

    def has_temperature(self, clouds: Clouds, ions: np.ndarray) -> np.ndarray:
        """Which clouds have heat as a parameter of its own, given a mask of their ions. It takes two to tell."""
        wanted = clouds.thermal > 0 if self.widths == "auto" else self.widths == "both"
        return wanted & (ions.sum(axis=1) > 1)

    def half_widths(self, clouds: Clouds) -> np.ndarray:
        """How far, in km/s, each cloud darkens the spectrum."""
        tau = (10**clouds.logn * self.opacity).max(axis=1) / clouds.b
        return clouds.b * np.sqrt(np.log1p(tau) + 2.5) + 1.5 * self.sigma

    @cached_property
    def _keys(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pixels, lines and segments on one ascending axis, along which the segments lie far apart."""
        segments = 1e8 * np.arange(len(self.observations))
        return (
            self.scene.position + segments[self.segment_of],
            self.lines.position + segments[self.lines.segment],
            segments,
        )

    def footprints(self, clouds: Clouds, margin: float = 0.0) -> np.ndarray:
        """The pixels [first, stop) under each line of each cloud, ``margin`` LSF σ wider: shape (clouds, lines, 2)."""
        pixels, lines, segments = self._keys
        half = (self.half_widths(clouds) + margin * self.sigma)[:, None] * (-1, 1) + clouds.v[:, None]
        found = pixels.searchsorted(lines[:, None] + half[:, None]) * clouds.present[:, self.lines.ion, None]
        if (loose := ~clouds.is_metal).any():
            found[loose, : len(segments)] = pixels.searchsorted(segments[:, None] + half[loose, None])
        return found

    def footprint(self, clouds: Clouds, margin: float = 0.0) -> np.ndarray:
        """A mask of the pixels under any of ``clouds``."""
        mask = np.zeros(self.pixels, bool)
        for first, stop in self.footprints(clouds, margin).reshape(-1, 2).tolist():
            mask[first:stop] = True
        return mask

    def pixel_at(self, velocity: np.ndarray) -> np.ndarray:
        """The pixel nearest each velocity in each line, shape (lines, velocities); ``pixels`` where there is none."""
        pixels, lines, _ = self._keys
        wanted = lines[:, None] + velocity
        index = np.minimum((pixels + self.scene.width / 2).searchsorted(wanted), self.pixels - 1)
        return np.where(abs(pixels[index] - wanted) <= self.scene.width[index], index, self.pixels)

    def spans(self, mask: np.ndarray) -> np.ndarray:
        """The solver's spans for a mask of pixels."""
        rows = []
        for first, stop in runs(mask).tolist():
            for index in range(self.segment_of[first], self.segment_of[stop - 1] + 1):
                rows.append((index, max(first, self.everywhere[index, 1]), min(stop, self.everywhere[index, 2])))
        return np.array(rows, np.int64).reshape(-1, 3)
