"""One absorber's data and parameters, and the calls into the compiled solver that decomposition is made of."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import likelihood
from hpcvp.fitting.calibration import plan_calibration
from hpcvp.fitting.importance import Sampler, build_sampler, sample_posterior
from hpcvp.fitting.likelihood import (
    FIXED,
    KNEE,
    LIMITS,
    LOWER,
    STIFFNESS,
    UPPER,
    Problem,
    Workspace,
    evaluate,
    line_strength,
    upper_limit,
)
from hpcvp.fitting.solver import Effort, minimise
from hpcvp.fitting.verdicts import UNRESOLVED_FWHM_KMS, WIDE_B, WIDE_LOGN
from hpcvp.jit import kernel
from hpcvp.physics.atomic import UNKNOWN
from hpcvp.physics.detection import runs
from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.physics.lanes import padded
from hpcvp.physics.scene import (
    ABSENT,
    COLUMN,
    THERMAL,
    B,
    Observation,
    Scene,
    V,
    build_scene,
)
from hpcvp.physics.voigt import OPACITY

#: No absorber gets more clouds and interlopers than this. The widest known need about half as many.
MAX_CLOUDS = 160
# Among blended clouds, a line much narrower than the LSF hides any column that noise asks for.
_NARROWEST_FWHMS, _NARROWEST_RANGE = 0.15, (WIDE_B[0], 5.0)
_WIDEST_UNRESOLVED_B = 400.0
# The prior against saturation starts where a narrow line of this b reaches τ = 2.
_TYPICAL_B, _THIN_STIFFNESS = 2.0, 2.5
# Segments lie this far apart on the axis on which pixels are looked up.
_SEGMENT_STRIDE = 1e8


class Model(NamedTuple):
    """A fitted model. ``clouds`` has rows of (v, b, thermal, log N of each ion, log N as an interloper)."""

    head: np.ndarray
    clouds: np.ndarray
    chi2: float = math.inf  # with the priors on the calibration
    strength: np.ndarray = np.empty(0)  # Σ depth/σ of each (cloud, ion)
    evidence: np.ndarray = np.empty(0)  # Σ (depth/σ)²
    converged: bool = True

    @property
    def theta(self) -> np.ndarray:
        return np.concatenate([self.head, self.clouds.ravel()])

    @property
    def is_metal(self) -> np.ndarray:
        return self.clouds[:, -1] <= ABSENT

    @property
    def present(self) -> np.ndarray:
        return self.clouds[:, COLUMN:] > ABSENT


@kernel
def _solve(
    scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, n: int, tolerance: float, effort: Effort
) -> tuple[float, bool]:
    """Leaves ``work.residual`` and ``scene.depth`` at the solution."""
    chi2, converged = minimise(scene, problem, work, theta, n, tolerance, effort) if n else (0.0, True)
    return evaluate(scene, problem, work, theta, np.int64(0), tolerance), converged and chi2 < math.inf


@kernel
def _strengths(
    scene: Scene, weight: np.ndarray, theta: np.ndarray, first: int, tolerance: float, out: np.ndarray
) -> None:
    for cloud in range(out.shape[1]):
        for ion in range(out.shape[2]):
            place = scene.head + (first + cloud) * scene.stride + COLUMN + ion
            if theta[place] > ABSENT:
                out[0, cloud, ion], out[1, cloud, ion] = line_strength(scene, weight, theta, place, tolerance)


@kernel
def _limit(scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, place: int, tolerance: float) -> float:
    return upper_limit(scene, problem, work, theta, place, tolerance)


@kernel
def _posterior(
    scene: Scene, problem: Problem, work: Workspace, sampler: Sampler, theta: np.ndarray, chi2: float, tolerance: float
) -> tuple[float, float]:
    return sample_posterior(scene, problem, work, sampler, theta, chi2, tolerance)


class Engine:
    """The ``observations`` of one absorber, to be fitted with clouds of ``ions`` between the velocities ``reach``.

    ``widths`` is "turbulent", "thermal", "both", or "auto": turbulent until a cloud is given some heat. The
    first observation's file sets the velocity scale, and any other may shift.
    """

    def __init__(
        self,
        observations: Sequence[Observation],
        ions: Sequence[str],
        reach: tuple[float, float],
        *,
        widths: str,
        alpha: bool,
    ) -> None:
        self.observations, self.ions, self.reach, self.widths, self.alpha = (
            observations,
            [*ions, UNKNOWN],
            reach,
            widths,
            alpha,
        )
        self.scene = scene = build_scene(
            [seen.stretch for seen in observations], self.ions, max_clouds=MAX_CLOUDS + 2, isotopes=alpha
        )
        self.work = likelihood.build_workspace(scene, max_clouds=MAX_CLOUDS + 2)
        self.pixels = len(scene.position)
        error = np.concatenate([seen.error for seen in observations])
        self.flux, self.weight = padded(self.pixels), padded(self.pixels)
        self.flux[: self.pixels] = np.concatenate([seen.flux for seen in observations])
        np.divide(1, error, out=self.weight[: self.pixels], where=error > 0, casting="same_kind")
        self.segment_of = np.repeat(np.arange(len(observations)), [len(seen.flux) for seen in observations])
        noise = [float(np.median(seen.error[seen.error > 0])) for seen in observations]
        self.tolerance = likelihood.tolerance_for(min(noise))
        self.everywhere = likelihood.whole_segments(scene)
        self.sigma = float(scene.segments["sigma"].min())
        self.is_unresolved = FWHM_PER_SIGMA * self.sigma > UNRESOLVED_FWHM_KMS
        self.effort_spent = 0
        self._covariance: tuple[np.ndarray, np.ndarray] | None = None

        # Whole lines, one row for each segment that they fall in.
        placed = [
            (index, line)
            for index, seen in enumerate(observations)
            for line in seen.stretch.lines
            if line.ion != UNKNOWN
        ]
        self.lines = [line for _, line in placed]
        self.line_segment = np.array([index for index, _ in placed])
        self.line_ion = np.array([self.ions.index(line.ion) for line in self.lines])
        self.line_position = np.array([line.position for line in self.lines])
        self.line_opacity = np.array([line.strength for line in self.lines]) * OPACITY
        self.opacity = np.zeros(len(self.ions))  # of each ion's strongest line
        np.maximum.at(self.opacity, scene.lines["ion"], scene.lines["opacity"])
        np.maximum.at(self.opacity, self.line_ion, self.line_opacity)
        self.weakest = self.opacity * (np.arange(len(self.ions)) < len(ions))  # and of its weakest
        np.minimum.at(self.weakest, self.line_ion, self.line_opacity)
        self._keys = scene.position + _SEGMENT_STRIDE * self.segment_of
        self._line_keys = self.line_position + _SEGMENT_STRIDE * self.line_segment
        self._segment_keys = _SEGMENT_STRIDE * np.arange(len(observations))

        self.narrowest = float(np.clip(_NARROWEST_FWHMS * FWHM_PER_SIGMA * self.sigma, *_NARROWEST_RANGE))
        metal = [
            reach,
            (self.narrowest, _WIDEST_UNRESOLVED_B if self.is_unresolved else WIDE_B[1]),
            (0, 1),
            *[WIDE_LOGN] * len(self.ions),
        ]
        self.cloud_limits = np.zeros((2, scene.stride, len(LIMITS)))  # of an interloper, and of a metal cloud
        self.cloud_limits[:, :, :2] = metal
        self.cloud_limits[0, V, :2] = scene.position.min(), scene.position.max()
        self.thermal = {"auto": 0.0, "turbulent": 0.0, "thermal": 1.0, "both": 0.5}[widths]
        self.head_limits, self.head_slots = plan_calibration(scene, observations, noise, alpha=alpha)
        self._held_head = np.full(scene.head, FIXED)

    @contextlib.contextmanager
    def preferring_thin(self) -> Iterator[None]:
        """While this lasts, saturated columns carry a weak prior that pulls them down.

        Real columns are distributed as N^-1.45, which costs 2 in χ² for each dex, and the widths near 1 km/s that
        hide such columns are as rare again. Without that, a narrow cloud of enormous column fits the noise in a
        blend a little better than the truth does, and ruins the total.
        """
        columns = self.cloud_limits[1, COLUMN:-1]
        columns[:, STIFFNESS], columns[:, KNEE] = (
            _THIN_STIFFNESS,
            np.log10(2 * _TYPICAL_B / np.maximum(self.weakest[:-1], 1e-30)),
        )
        try:
            yield
        finally:
            columns[:, STIFFNESS] = 0

    def free_parameters(self, clouds: np.ndarray) -> np.ndarray:
        """Which entries of ``clouds`` a fit varies. Heat is told from turbulence only by a second ion."""
        free = clouds > ABSENT
        free[:, V] = True
        free[:, THERMAL] = self.has_temperature(clouds, free[:, COLUMN:])
        return free

    def has_temperature(self, clouds: np.ndarray, ions: np.ndarray) -> np.ndarray:
        """Which clouds have heat as a parameter of its own, given a mask of their ions."""
        wanted = clouds[:, THERMAL] > 0 if self.widths == "auto" else self.widths == "both"
        return wanted & (ions.sum(axis=1) > 1)

    def problem(self, model: Model, free: np.ndarray, spans: np.ndarray, *, calibrate: bool) -> tuple[Problem, int]:
        """``free`` marks the entries of the clouds that vary: True or 1 on its own, and any higher number as a tie."""
        head = self.head_slots if calibrate else self._held_head
        count, labels = int(head.max()) + 1, free.ravel()
        if labels.dtype == bool:
            slots = np.where(labels, count - 1 + np.cumsum(labels), FIXED)
        else:
            labels = np.where(labels == 1, -1 - np.arange(len(labels)), labels)
            slots = np.full(len(labels), FIXED)
            slots[labels != 0] = count + np.unique(labels[labels != 0], return_inverse=True)[1]
        limits = np.concatenate(
            [self.head_limits, self.cloud_limits[model.is_metal.view(np.int8)].reshape(-1, len(LIMITS))]
        )
        slot = np.concatenate([head, slots])
        return Problem(self.flux, self.weight, spans, slot, limits), int(slot.max()) + 1

    def solve(self, model: Model, problem: Problem, n: int, effort: Effort) -> Model:
        """The least-squares model, with its χ² over the problem's spans and no strengths."""
        theta = model.theta
        chi2, converged = _solve(self.scene, problem, self.work, theta, n, self.tolerance, effort)
        self.effort_spent += n + 10
        return Model(
            theta[: self.scene.head], theta[self.scene.head :].reshape(-1, self.scene.stride), chi2, converged=converged
        )

    def strengths(self, model: Model, first: int = 0) -> np.ndarray:
        """Σ depth/σ and Σ (depth/σ)² of the clouds from ``first`` on: shape (2, clouds, ions)."""
        found = np.zeros((2, len(model.clouds) - first, len(self.ions)))
        _strengths(self.scene, self.weight, model.theta, first, self.tolerance, found)
        return found

    def fit(self, model: Model, effort: Effort, *, free: np.ndarray | None = None, calibrate: bool = True) -> Model:
        """Refit everything on every pixel. ``residual``, ``depth`` and ``curvature`` then describe the result."""
        free = self.free_parameters(model.clouds) if free is None else free
        self.last, self.last_count = self.problem(model, free, self.everywhere, calibrate=calibrate)
        fitted = self.solve(model, self.last, self.last_count, effort)
        self.residual, self.depth = (
            self.work.residual[: self.pixels].astype(float),
            self.scene.depth[: self.pixels].astype(float),
        )
        n = self.last_count
        self.curvature, self._covariance = self.work.curvature[: n * n].reshape(n, n).copy(), None
        strength, evidence = self.strengths(fitted)
        return fitted._replace(strength=strength, evidence=evidence)

    def covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the last ``fit``: the covariance of theta, and which of its entries the data leave undetermined.

        The bounds act as a very weak prior, so the matrix is never singular.
        """
        self._covariance = self._covariance or self._invert()
        return self._covariance

    def _invert(self) -> tuple[np.ndarray, np.ndarray]:
        slot, n, limits = self.last.slot, self.last_count, self.last.limits
        prior = np.ones(n + 1)
        prior[slot] = (limits[:, UPPER] - limits[:, LOWER]) ** -2.0
        matrix = np.tril(self.curvature) + np.tril(self.curvature, -1).T + np.diag(prior[:n])
        scale = np.outer(*[matrix.diagonal() ** -0.5] * 2)
        inverse = np.zeros((n + 1, n + 1))  # FIXED points at the last row and column, which stay zero
        inverse[:n, :n] = np.linalg.inv(matrix * scale + 1e-13 * np.eye(n)) * scale
        return inverse[np.ix_(slot, slot)], (inverse.diagonal() * prior > 0.5)[slot]

    def foreseen_gains(self, model: Model, entries: np.ndarray, most: float) -> np.ndarray:
        """How far χ² would fall, to second order, if each fixed entry of the clouds in a mask rose by up to ``most``.

        Everything that the last ``fit`` varied is taken to follow.
        """
        n, count = self.last_count, int(entries.sum())
        slot = self.last.slot.copy()
        slot[self.scene.head :][entries.ravel()] = n + np.arange(count)
        self.solve(model, self.last._replace(slot=slot), n + count, Effort(0))
        cross = self.work.curvature[n * (n + count) : (n + count) ** 2].reshape(count, -1)
        owner = np.zeros(n + 1, int)
        owner[self.last.slot] = np.arange(len(slot))
        following = cross[:, :n] @ self.covariance()[0][np.ix_(owner[:n], owner[:n])]
        stiffness = np.maximum(cross[:, n:].diagonal() - (following * cross[:, :n]).sum(axis=1), 1e-9)
        pull = self.work.gradient[n : n + count] - following @ self.work.gradient[:n]
        step = np.clip(pull / stiffness, 0, most)
        return step * (2 * pull - stiffness * step)

    def upper_limit(self, model: Model, cloud: int, ion: int) -> float:
        """The 3σ limit on the log N of an ion that a cloud lacks."""
        spans = self.spans(self.footprint(model.clouds[cloud : cloud + 1], margin=2, ion=ion))
        problem, _ = self.problem(model, np.zeros(model.clouds.shape, bool), spans, calibrate=False)
        place = self.scene.head + cloud * self.scene.stride + COLUMN + ion
        return _limit(self.scene, problem, self.work, model.theta, place, self.tolerance)

    def posterior(self, model: Model, cloud: int) -> tuple[np.ndarray, float, float]:
        """The summary of one cloud's posterior under the wide prior, its effective samples and its highest log N."""
        labels = self.free_parameters(model.clouds).astype(int)
        labels[cloud, [V, B, COLUMN]] = 2, 3, 4  # which puts them last
        problem, n = self.problem(model, labels, self.everywhere, calibrate=True)
        problem.limits[self.scene.head + cloud * self.scene.stride + B, LOWER] = WIDE_B[0]
        best, sampler = self.solve(model, problem, n, Effort()), build_sampler(n)
        samples, highest = _posterior(self.scene, problem, self.work, sampler, best.theta, best.chi2, self.tolerance)
        return sampler.summary, samples, highest

    def half_widths(self, clouds: np.ndarray) -> np.ndarray:
        """How far, in km/s, each cloud darkens the spectrum."""
        tau = (10 ** clouds[:, COLUMN:] * self.opacity).max(axis=1) / clouds[:, B]
        return clouds[:, B] * np.sqrt(np.log1p(tau) + 2.5) + 1.5 * self.sigma

    def footprints(self, clouds: np.ndarray, margin: float = 0.0) -> np.ndarray:
        """The pixels [first, stop) under each line of each cloud, ``margin`` LSF σ wider: shape (clouds, lines, 2)."""
        half = (self.half_widths(clouds) + margin * self.sigma)[:, None] * (-1, 1) + clouds[:, V, None]
        found = self._keys.searchsorted(self._line_keys[:, None] + half[:, None]) * (
            clouds[:, COLUMN + self.line_ion, None] > ABSENT
        )
        loose = clouds[:, -1] > ABSENT
        if loose.any():
            found[loose, : len(self._segment_keys)] = self._keys.searchsorted(
                self._segment_keys[:, None] + half[loose, None]
            )
        return found

    def footprint(self, clouds: np.ndarray, margin: float = 0.0, ion: int | None = None) -> np.ndarray:
        """A mask of the pixels under any of ``clouds``, or under where they would have lines of ``ion``."""
        if ion is not None:
            clouds = clouds.copy()
            clouds[:, COLUMN:] = np.where(np.arange(len(self.ions)) == ion, WIDE_LOGN[0], ABSENT)
        mask = np.zeros(self.pixels, bool)
        for first, stop in self.footprints(clouds, margin).reshape(-1, 2).tolist():
            mask[first:stop] = True
        return mask

    def pixel_at(self, velocity: np.ndarray) -> np.ndarray:
        """The pixel nearest each velocity in each line, shape (lines, velocities); ``pixels`` where there is none."""
        wanted = self._line_keys[:, None] + velocity
        index = np.minimum((self._keys + self.scene.width / 2).searchsorted(wanted), self.pixels - 1)
        return np.where(abs(self._keys[index] - wanted) <= self.scene.width[index], index, self.pixels)

    def lead_is_visible(self, velocity: np.ndarray) -> np.ndarray:
        """Whether some line of the lead ion is bright enough at each velocity to show another cloud."""
        bright = np.append((self.flux[: self.pixels] > 0.5) & (self.weight[: self.pixels] > 0), False)
        return bright[self.pixel_at(velocity)[self.line_ion == 0]].any(axis=0)

    def spans(self, mask: np.ndarray) -> np.ndarray:
        """The solver's spans for a mask of pixels."""
        rows = []
        for first, stop in runs(mask).tolist():
            for index in range(self.segment_of[first], self.segment_of[stop - 1] + 1):
                rows.append((index, max(first, self.everywhere[index, 1]), min(stop, self.everywhere[index, 2])))
        return np.array(rows, np.int64).reshape(-1, 3)
