"""Trying a change to a model, with an information criterion as the judge.

A trial refits only the clouds that its change touches, on their own pixels, and one that failed is not repeated
until something near it changes. So the cost of a decomposition grows about linearly with the clouds.
"""

from typing import NamedTuple

import numpy as np

from hpcvp.fitting.criteria import criterion_value
from hpcvp.fitting.engine import MAX_CLOUDS, Engine, Model
from hpcvp.fitting.moves import Move
from hpcvp.fitting.rivals import Rival
from hpcvp.fitting.solver import Effort
from hpcvp.physics.scene import ABSENT, ALPHA, COLUMN, THERMAL, B, V

# A companion ion whose lines add up to less than this in χ² does not pay for its parameter.
_ION_EVIDENCE = 4.0
# A new interloper must beat its penalty by this too, since noise has every pixel in which to imitate one. And
# beside an absorber a weak line is likelier its own than not, so a near tie goes to the cloud.
_INTERLOPER_MARGIN, _OWNERSHIP_MARGIN = 8.0, 2.0
# Companions do not absorb where the lead ion plainly does not. A cloud like that is an interloper.
_ORPHAN_LEAD, _ORPHAN_RATIO, _ORPHAN_PENALTY = 16.0, 8.0, 40.0
# Noise can dress a lone cloud as two in many ways, and the bare criterion falls for it in 3% of cases.
_SPLIT_MARGIN = 6.0
# No parameter costs less than the first of these, and no cloud more than the second.
_LEAST_PENALTY, _MOST_PENALTY = 2.0, 45.0
#: Among no more clouds than this, a trial refits them all if Δα/α is free.
FEW_CLOUDS = 12
_MOST_REPEATS = 3
_LEAST_GAIN = 0.05
_MOST_NEIGHBOURS = 5
# A cloud wider than this share of its segment trades off with the continuum, which must then be free too.
_BROAD_SHARE = 0.15
#: The bound on one absorber's cost, in the engine's units. Counted, not timed, so that the result does not depend
#: on the machine.
MOST_EFFORT = 400_000
_TRIAL = Effort(30, 0.1)


class Child(NamedTuple):
    gain: float  # beyond its margin
    margin: float
    move: Move
    touched: np.ndarray  # the parent's clouds that it replaces
    rows: np.ndarray
    pixels: np.ndarray
    head: np.ndarray


def parameter_counts(engine: Engine, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Each cloud's k, and which of its ions count: the lead, an interloper's line, and companions that show."""
    counted = model.evidence > (0, *[_ION_EVIDENCE] * (len(engine.ions) - 2), 0)
    return 2 + np.maximum(counted.sum(axis=1), 1) + engine.has_temperature(model.clouds, counted), counted


def _neighbours(footprints: np.ndarray, pixels: np.ndarray, besides: list[int]) -> np.ndarray:
    """The clouds whose ``footprints`` lie most under a mask of ``pixels``."""
    covered = np.concatenate([[0], np.cumsum(pixels)])[footprints]
    overlap = np.diff(covered).sum(axis=(1, 2)) / np.maximum(np.diff(footprints).sum(axis=(1, 2)), 1)
    overlap[besides] = 0
    return np.argsort(-overlap, kind="stable")[: min(_MOST_NEIGHBOURS, int(np.count_nonzero(overlap)))]


def _margin(model: Model, move: Move, neighbours: int) -> float:
    """By how much a child must beat its parent. The reverse change gets the same as a bonus."""
    loose = int(np.count_nonzero(move.new[:, -1] > ABSENT) - np.count_nonzero(~model.is_metal[list(move.old)]))
    if loose:
        return loose * (_OWNERSHIP_MARGIN if len(move.new) == len(move.old) else _INTERLOPER_MARGIN)
    is_alone = neighbours + min(len(move.new), len(move.old)) <= 1
    return _SPLIT_MARGIN * is_alone * float(np.sign(len(move.new) - len(move.old)))


class Judge:
    """Scores one absorber's models, and remembers the changes that it has refused as ``rivals``."""

    def __init__(self, engine: Engine, criterion: str) -> None:
        self._engine, self._criterion = engine, criterion
        self.rivals: list[Rival] = []
        self.near_misses: list[Child] = []  # the latest model's refused children
        self._made: list[tuple[str, int]] = []

    def score(self, model: Model) -> float:
        """The criterion that the model will have once its faint companions are dropped."""
        k, counted = parameter_counts(self._engine, model)
        chi2, strength = model.chi2 + model.evidence[~counted].sum(), (model.strength * counted).sum(axis=1)
        lead, companion = model.evidence[:, 0], model.evidence[:, 1:-1].max(axis=1, initial=0)
        if (orphans := (lead < _ORPHAN_LEAD) & (companion > _ORPHAN_RATIO * np.maximum(lead, 1))).any():
            chi2 += _ORPHAN_PENALTY * self._engine.lead_is_visible(model.clouds[orphans, V]).sum()
        return criterion_value(self._criterion, chi2, k, strength, int(np.count_nonzero(self._engine.weight)))

    def children(self, model: Model, moves: list[Move]) -> list[Child]:
        """The children that beat their parent, which is the engine's latest fit; best first."""
        engine, children = self._engine, []
        moves = [move for move in moves if self._is_fresh(move)]
        if not moves:
            return []
        footprints, parent, squares = engine.footprints(model.clouds), self.score(model), engine.residual**2
        for move in moves:
            if len(model.clouds) + len(move.new) - len(move.old) > MAX_CLOUDS or engine.effort_spent > MOST_EFFORT:
                continue
            child = self._child(model, move, footprints, parent, squares)
            if child.gain > _LEAST_GAIN:
                children.append(child)
                continue
            self.add_rival(model, child, -child.gain - child.margin)
            self.near_misses.append(child)
        return sorted(children, key=lambda child: -child.gain)

    def add_rival(self, model: Model, child: Child, deficit: float) -> None:
        before, after, whole = (
            (10 ** rows[:, COLUMN:]).sum(axis=0) for rows in (model.clouds[child.touched], child.rows, model.clouds)
        )
        growth, shift = (after - before) / np.maximum(whole, 1), child.head[ALPHA] - model.head[ALPHA]
        self.rivals.append(Rival(child.move.kind, child.move.at, deficit, growth, shift))

    def forget(self) -> None:
        """Let every change be tried again, as when the data or what is free have changed."""
        self.rivals, self.near_misses = [], []

    def times_made(self, move: Move) -> int:
        return self._made.count((move.kind, round(move.at / self._engine.sigma)))

    def note_adopted(self, parent: Model, children: list[Child]) -> None:
        """Let what failed near these changes be tried again."""
        engine, self.near_misses = self._engine, []
        for child in children:
            rows = np.concatenate([parent.clouds[child.touched], child.rows])
            halves = engine.half_widths(rows)
            self.rivals = [each for each in self.rivals if not (abs(each.at - rows[:, V]) < halves).any()]
            self._made.append((child.move.kind, round(child.move.at / engine.sigma)))

    def _is_fresh(self, move: Move) -> bool:
        """Whether a change has not just failed. One that keeps being undone would be redone for ever."""
        sigma = self._engine.sigma
        has_failed = any(each.kind == move.kind and abs(each.at - move.at) < sigma for each in self.rivals)
        return not has_failed and self.times_made(move) < _MOST_REPEATS

    def _child(self, model: Model, move: Move, footprints: np.ndarray, parent: float, squares: np.ndarray) -> Child:
        engine, old = self._engine, list(move.old)
        changed = np.concatenate([model.clouds[old], move.new])
        core = engine.footprint(changed)
        neighbours = _neighbours(footprints, core, old)
        margin = 0.0 if move.is_bare else _margin(model, move, len(neighbours))
        # Among few clouds Δα/α can stand in for a missing one, so a trial must be free to take it back.
        is_whole = engine.alpha and len(model.clouds) <= FEW_CLOUDS
        neighbours = np.delete(np.arange(len(model.clouds)), old) if is_whole else neighbours
        is_whole |= move.kind == "remove" and changed[0, B] > _BROAD_SHARE * (engine.reach[1] - engine.reach[0]) / 2
        still = np.ones(len(model.clouds), bool)
        still[old], still[neighbours] = False, False
        moving = np.concatenate([model.clouds[neighbours], move.new])
        trial, held = Model(model.head, np.concatenate([model.clouds[still], moving])), int(still.sum())

        pixels = engine.footprint(np.concatenate([changed, moving]), margin=3) | is_whole
        free = engine.free_parameters(trial.clouds)
        free[:held] = False
        problem, n = engine.problem(trial, free, engine.spans(pixels), calibrate=is_whole)
        elsewhere = squares[~pixels].sum()
        least_gain = _LEAST_PENALTY if len(move.new) > len(old) or move.kind == "heat" else -_MOST_PENALTY
        target = model.chi2 - elsewhere - least_gain - max(margin, 0)
        trial = engine.solve(trial, problem, n, _TRIAL._replace(target=target))
        gain = -np.inf
        if trial.chi2 < target:
            kept = np.array([model.strength[still], model.evidence[still]])
            strength, evidence = np.concatenate([kept, engine.strengths(trial, held)], axis=1)
            gain = (
                parent
                - margin
                - self.score(Model(trial.head, trial.clouds, trial.chi2 + elsewhere, strength, evidence))
            )
            if gain > 0 and abs(trial.clouds[held:, :THERMAL] - moving[:, :THERMAL]).max(initial=0) > engine.sigma:
                # A cloud has left the pixels that were fitted, so judge the child on all of them.
                whole = engine.solve(trial, problem._replace(spans=engine.everywhere), 0, _TRIAL)
                gain -= whole.chi2 - trial.chi2 - elsewhere
        return Child(gain, margin, move, np.flatnonzero(~still), trial.clouds[held:], core, trial.head)
