"""Fitting given clouds to an absorber by least squares under a prior, and what such a fit knows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.likelihood import FIXED, LIMITS, LOWER, UPPER, Problem, Workspace, evaluate, line_strength
from hpcvp.fitting.prior import Prior
from hpcvp.fitting.solver import Effort, minimise
from hpcvp.jit import kernel
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, Scene, V


class Solution(NamedTuple):
    """``head`` is Δα/α and the calibration. ``cost`` is χ² over the problem's pixels, plus −2 ln of the prior."""

    head: np.ndarray
    clouds: Clouds
    cost: float = math.inf
    converged: bool = True

    @property
    def theta(self) -> np.ndarray:
        return np.concatenate([self.head, self.clouds.rows.ravel()])


@kernel
def _solve(
    scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, n: int, tolerance: float, effort: Effort
) -> tuple[float, bool]:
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


def free_parameters(data: AbsorberData, clouds: Clouds) -> np.ndarray:
    """Which entries of the clouds' rows a fit varies."""
    free = clouds.rows > ABSENT
    free[:, V], free[:, THERMAL] = True, data.has_temperature(clouds, clouds.present)
    return free


def pose(
    data: AbsorberData, prior: Prior, clouds: Clouds, free: np.ndarray, spans: np.ndarray, *, calibrate: bool
) -> tuple[Problem, int]:
    """A problem for the solver, and its number of parameters.

    ``free`` marks the entries of the clouds that vary: True or 1 on its own, and any higher number as a tie.
    """
    head = prior.head_slots if calibrate else np.full(len(prior.head_slots), FIXED)
    count, labels = int(head.max()) + 1, free.ravel()
    if labels.dtype == bool:
        slots = np.where(labels, count - 1 + np.cumsum(labels), FIXED)
    else:
        labels = np.where(labels == 1, -1 - np.arange(len(labels)), labels)
        slots = np.full(len(labels), FIXED)
        slots[labels != 0] = count + np.unique(labels[labels != 0], return_inverse=True)[1]
    limits = prior.cloud_limits[clouds.is_metal.view(np.int8)].reshape(-1, len(LIMITS))
    slot, limits = np.concatenate([head, slots]), np.concatenate([prior.head_limits, limits])
    return Problem(data.padded[0], data.padded[1], spans, slot, limits, prior.population), int(slot.max()) + 1


def solve(data: AbsorberData, start: Solution, problem: Problem, n: int, effort: Effort) -> Solution:
    """The least cost near ``start``. With n = 0, just the cost there."""
    theta, scene = start.theta, data.scene
    cost, converged = _solve(scene, problem, data.work, theta, n, data.tolerance, effort)
    return Solution(theta[: scene.head], Clouds(theta[scene.head :].reshape(-1, scene.stride)), cost, converged)


def strengths(data: AbsorberData, solution: Solution, first: int = 0) -> np.ndarray:
    """Σ depth/σ and Σ (depth/σ)² of the clouds from ``first`` on, each ion alone: shape (2, clouds, ions + 1)."""
    found = np.zeros((2, len(solution.clouds) - first, len(data.ions) + 1))
    _strengths(data.scene, data.padded[1], solution.theta, first, data.tolerance, found)
    return found


@dataclass(frozen=True, eq=False)
class Fit:
    """The best ``solution`` of a ``problem`` with ``n`` parameters, on all of an absorber's pixels."""

    data: AbsorberData
    prior: Prior
    solution: Solution
    free: np.ndarray
    problem: Problem
    n: int
    residual: np.ndarray  # (flux − model)/σ
    depth: np.ndarray  # 1 − the model, before the continuum and the zero level
    curvature: np.ndarray  # the lower triangle of half the cost's second derivatives
    gradient: np.ndarray

    @property
    def clouds(self) -> Clouds:
        return self.solution.clouds

    @property
    def head(self) -> np.ndarray:
        return self.solution.head

    @property
    def chi2(self) -> float:
        return float(self.residual @ self.residual)

    @cached_property
    def strengths(self) -> np.ndarray:
        return strengths(self.data, self.solution)

    @property
    def evidence(self) -> np.ndarray:
        """The χ² that each ion of each cloud accounts for by itself."""
        return self.strengths[1]

    @cached_property
    def _vague(self) -> np.ndarray:
        """The bounds as a very weak prior on each slot, with which the curvature is never singular."""
        vague = np.ones(self.n + 1)
        vague[self.problem.slot] = (self.problem.limits[:, UPPER] - self.problem.limits[:, LOWER]) ** -2.0
        return vague

    @cached_property
    def slot_covariance(self) -> np.ndarray:
        """Of the free parameters, with a last row and column of zeros, at which FIXED points."""
        n, inverse = self.n, np.zeros((self.n + 1, self.n + 1))
        matrix = np.tril(self.curvature) + np.tril(self.curvature, -1).T + np.diag(self._vague[:n])
        scale = np.outer(*[matrix.diagonal() ** -0.5] * 2)
        inverse[:n, :n] = np.linalg.inv(matrix * scale + 1e-13 * np.eye(n)) * scale
        return inverse

    def covariance(self, places: np.ndarray | slice) -> np.ndarray:
        """Of some entries of theta."""
        slots = self.problem.slot[places]
        return self.slot_covariance[slots[:, None], slots]

    @property
    def errors(self) -> Solution:
        """The standard error of every parameter."""
        return self._unpacked(np.sqrt(self.slot_covariance.diagonal()))

    @property
    def undetermined(self) -> Solution:
        """Which parameters the data hold no better than their bounds do."""
        return self._unpacked(self.slot_covariance.diagonal() * self._vague > 0.5)

    @property
    def on_bound(self) -> Clouds:
        """Which free entries of the clouds are pressed against a bound. A share of heat may well be 0 or 1."""
        pressed = (abs(self.solution.theta[:, None] - self.problem.limits[:, :2]) < 1e-6).any(axis=1)
        rows = (pressed & (self.problem.slot >= 0))[len(self.head) :].reshape(self.free.shape)
        rows[:, THERMAL] = False
        return Clouds(rows)

    def place(self, cloud: np.ndarray | int, entry: np.ndarray | int) -> np.ndarray:
        """Where in theta an entry of some clouds' rows lies."""
        return len(self.head) + np.asarray(cloud) * self.data.scene.stride + entry

    def _unpacked(self, by_slot: np.ndarray) -> Solution:
        values = by_slot[self.problem.slot]
        return Solution(values[: len(self.head)], Clouds(values[len(self.head) :].reshape(self.free.shape)))

    def refit(self, clouds: Clouds, effort: Effort, *, calibrate: bool = True) -> "Fit":
        """Other clouds, from this fit's calibration."""
        return fit(self.data, clouds, self.prior, head=self.head, effort=effort, calibrate=calibrate)

    def from_data_alone(self) -> "Fit":
        """The same solution, with a covariance to which the beliefs about gas add nothing."""
        flat = fit(self.data, self.clouds, self.prior.flat(), head=self.head, free=self.free, effort=Effort(0))
        return replace(flat, solution=flat.solution._replace(converged=self.solution.converged))


def fit(
    data: AbsorberData,
    clouds: Clouds,
    prior: Prior,
    *,
    head: np.ndarray | None = None,
    free: np.ndarray | None = None,
    effort: Effort = Effort(),  # noqa: B008
    calibrate: bool = True,
) -> Fit:
    """Least squares from ``clouds``. ``free`` is as for ``pose``; without ``calibrate``, the head is held."""
    free = free_parameters(data, clouds) if free is None else free
    problem, n = pose(data, prior, clouds, free, data.everywhere, calibrate=calibrate)
    solution = solve(data, Solution(np.zeros(data.scene.head) if head is None else head, clouds), problem, n, effort)
    residual, depth = (values[: data.pixels].astype(float) for values in (data.work.residual, data.scene.depth))
    curvature, gradient = data.work.curvature[: n * n].reshape(n, n).copy(), data.work.state["gradient"][:n].copy()
    return Fit(data, prior, solution, free, problem, n, residual, depth, curvature, gradient)
