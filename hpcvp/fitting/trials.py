"""Trying a change to a model. The judge is an information criterion, with the prior's cost added to χ².

A trial refits only the clouds that its change touches, on their own pixels, and one that failed is not repeated
until something near it changes. So the cost of a decomposition grows about linearly with the clouds.
"""

from typing import NamedTuple

import numpy as np

from hpcvp.fitting.criteria import criterion_value
from hpcvp.fitting.data import MAX_CLOUDS, AbsorberData
from hpcvp.fitting.fit import Fit, Solution, free_parameters, pose, solve, strengths
from hpcvp.fitting.moves import Move
from hpcvp.fitting.solver import Effort
from hpcvp.physics.clouds import Clouds

#: A companion ion whose lines add up to less than this in χ² does not pay for its parameter: 2σ.
ION_EVIDENCE = 4.0
#: The bound on one absorber's cost, in parameters fitted. Counted, not timed, so that every machine agrees.
MOST_EFFORT = 400_000
#: How hard a model is fitted while it grows.
TRIAL = Effort(30, 0.1)
# A trial frees at most this many neighbours; or, where Δα/α is free, all of a model that has no more than the second.
_MOST_NEIGHBOURS, _FEW_CLOUDS = 5, 12


class Child(NamedTuple):
    gain: float
    move: Move
    touched: np.ndarray  # the parent's clouds that it replaces
    clouds: Clouds
    pixels: np.ndarray
    head: np.ndarray


def parameter_counts(data: AbsorberData, clouds: Clouds, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cloud's k, and which of its ions count: the lead, an interloper's line, and companions that show."""
    counted = evidence > (0, *[ION_EVIDENCE] * (len(data.ions) - 1), 0)
    return 2 + np.maximum(counted.sum(axis=1), 1) + data.has_temperature(clouds, counted), counted


def _neighbours(footprints: np.ndarray, pixels: np.ndarray, besides: list[int]) -> np.ndarray:
    """The clouds whose ``footprints`` lie most under a mask of ``pixels``."""
    covered = np.concatenate([[0], np.cumsum(pixels)])[footprints]
    overlap = np.diff(covered).sum(axis=(1, 2)) / np.maximum(np.diff(footprints).sum(axis=(1, 2)), 1)
    overlap[besides] = 0
    return np.argsort(-overlap, kind="stable")[: min(_MOST_NEIGHBOURS, int(np.count_nonzero(overlap)))]


class Judge:
    """Scores one absorber's models, and remembers the changes that it has ``refused``."""

    def __init__(self, criterion: str, sigma: float) -> None:
        self._criterion, self._sigma, self.effort = criterion, sigma, 0
        self.refused: list[Move] = []
        self.near_misses: list[Child] = []  # the latest model's refused children
        self._made: list[tuple[str, int]] = []

    def score(self, fit: Fit) -> float:
        """The criterion, with the prior's cost, that the model will have once its faint companions are dropped."""
        return self._score(fit, fit.clouds, fit.solution.cost, fit.strengths)

    def _score(self, parent: Fit, clouds: Clouds, cost: float, found: np.ndarray) -> float:
        (strength, evidence), data = found, parent.data
        k, counted = parameter_counts(data, clouds, evidence)
        cost += evidence[~counted].sum() + parent.prior.interloper_cost * np.count_nonzero(~clouds.is_metal)
        pixels = int(np.count_nonzero(data.weight))
        return criterion_value(self._criterion, cost, k, (strength * counted).sum(axis=1), pixels)

    def children(self, fit: Fit, moves: list[Move]) -> list[Child]:
        """The children that beat their parent; best first."""
        moves, children = [move for move in moves if self._is_fresh(move)], []
        if not moves:
            return []
        footprints, score = fit.data.footprints(fit.clouds), self.score(fit)
        for move in moves:
            if len(fit.clouds) + len(move.new) - len(move.old) > MAX_CLOUDS or self.effort > MOST_EFFORT:
                continue
            child = self._child(fit, move, footprints, score)
            if child.gain > TRIAL.precision:
                children.append(child)
            else:
                self.refused.append(move)
                self.near_misses.append(child)
        return sorted(children, key=lambda child: -child.gain)

    def forget(self) -> None:
        """Let every change be tried again, as when the data or what is free have changed."""
        self.refused, self.near_misses = [], []

    def times_made(self, move: Move) -> int:
        return self._made.count((move.kind, round(move.at / self._sigma)))

    def note_adopted(self, parent: Fit, children: list[Child]) -> None:
        """Let what failed near these changes be tried again."""
        self.near_misses = []
        for child in children:
            changed = parent.clouds[child.touched] + child.clouds
            halves = parent.data.half_widths(changed)
            self.refused = [move for move in self.refused if not (abs(move.at - changed.v) < halves).any()]
            self._made.append((child.move.kind, round(child.move.at / self._sigma)))

    def _is_fresh(self, move: Move) -> bool:
        """Whether a change has not just failed. One that keeps being undone would be redone for ever."""
        has_failed = any(each.kind == move.kind and abs(each.at - move.at) < self._sigma for each in self.refused)
        return not has_failed and self.times_made(move) < 3

    def _child(self, fit: Fit, move: Move, footprints: np.ndarray, score: float) -> Child:
        data, clouds, old = fit.data, fit.clouds, list(move.old)
        changed = clouds[old] + move.new
        core = data.footprint(changed)
        # Among few clouds Δα/α can stand in for a missing one, so a trial must be free to take it back.
        is_whole = data.alpha and len(clouds) <= _FEW_CLOUDS
        neighbours = np.delete(np.arange(len(clouds)), old) if is_whole else _neighbours(footprints, core, old)
        # A cloud that fills most of the reach trades off with the continuum, which must then be free too.
        is_whole |= len(move.new) < len(old) and 12 * changed.b.max() > data.reach[1] - data.reach[0]
        still = np.ones(len(clouds), bool)
        still[old], still[neighbours] = False, False
        moving, held = clouds[neighbours] + move.new, int(still.sum())
        start = Solution(fit.head, clouds[still] + moving)

        pixels = data.footprint(changed + moving, margin=3) | is_whole
        free = free_parameters(data, start.clouds)
        free[:held] = False
        problem, n = pose(data, fit.prior, start.clouds, free, data.spans(pixels), calibrate=is_whole)
        elsewhere = np.square(fit.residual[~pixels]).sum()
        # Every criterion charges at least 2 for a parameter, and for a cloud never more than 45.
        allowed = -2.0 if len(move.new) > len(old) or move.kind == "heat" else 45.0 * max(len(old), 1)
        target = fit.solution.cost - elsewhere + allowed
        trial, gain = solve(data, start, problem, n, TRIAL._replace(target=target)), -np.inf
        self.effort += n + 10
        if trial.cost < target:
            found = np.concatenate([fit.strengths[:, still], strengths(data, trial, held)], axis=1)
            gain = score - self._score(fit, trial.clouds, trial.cost + elsewhere, found)
            moved = trial.clouds[held:]
            if (
                gain > 0
                and max(abs(moved.v - moving.v).max(initial=0), abs(moved.b - moving.b).max(initial=0)) > data.sigma
            ):
                # A cloud has left the pixels that were fitted, so judge the child on all of them.
                gain -= (
                    solve(data, trial, problem._replace(spans=data.everywhere), 0, TRIAL).cost - trial.cost - elsewhere
                )
        return Child(gain, move, np.flatnonzero(~still), trial.clouds[held:], core, trial.head)
