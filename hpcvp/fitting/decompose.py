"""Growing a model by generations, with an information criterion as the judge (Webb et al. 2021).

A trial refits only the clouds that its change touches, on their own pixels. A generation keeps the best
child, together with the best in every other part of the absorber, and then refits the whole. A trial that
failed is not repeated until something near it changes. So the cost grows about linearly with the clouds.
"""

from typing import NamedTuple

import numpy as np

from hpcvp.fitting.criteria import criterion_value
from hpcvp.fitting.engine import MAX_CLOUDS, Engine, Model
from hpcvp.fitting.moves import Move, Proposer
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
_FEW_CLOUDS = 12
_MOST_REPEATS = 3
_LEAST_GAIN = 0.05
_MOST_NEIGHBOURS = 5
# A cloud wider than this share of its segment trades off with the continuum, which must then be free too.
_BROAD_SHARE = 0.15
# The bound on one absorber's cost, in generations and in the engine's units. Counted, not timed, so that the
# result does not depend on the machine.
_MOST_GENERATIONS, _MOST_EFFORT = 80, 400_000
_TRIAL, _POLISH = Effort(30, 0.1), Effort(25, 0.1)
_SPIKE_SIGMAS = 4.5


class Generation(NamedTuple):
    move: str
    n_components: int
    n_interlopers: int
    k: int
    chi2: float
    criterion: float
    dalpha: float
    dalpha_err: float


class _Child(NamedTuple):
    gain: float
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


class Decomposition:
    """One absorber's search for its model. ``history`` lists the generations."""

    def __init__(self, engine: Engine, criterion: str) -> None:
        self._engine, self._criterion = engine, criterion
        self.proposer = Proposer(engine)
        self.history: list[Generation] = []
        self._failed: list[tuple[str, float]] = []
        self._made: list[tuple[str, int]] = []

    def score(self, model: Model) -> float:
        """The criterion that the model will have once its faint companions are dropped."""
        k, counted = parameter_counts(self._engine, model)
        chi2, strength = model.chi2 + model.evidence[~counted].sum(), (model.strength * counted).sum(axis=1)
        lead, companion = model.evidence[:, 0], model.evidence[:, 1:-1].max(axis=1, initial=0)
        if (orphans := (lead < _ORPHAN_LEAD) & (companion > _ORPHAN_RATIO * np.maximum(lead, 1))).any():
            chi2 += _ORPHAN_PENALTY * self._engine.lead_is_visible(model.clouds[orphans, V]).sum()
        return criterion_value(self._criterion, chi2, k, strength, int(np.count_nonzero(self._engine.weight)))

    def run(self, clouds: np.ndarray, *, grow: bool = True) -> Model:
        """The best model reached from these first ``clouds``. Without ``grow``, they are only fitted,
        and pruned by the bare criterion.
        """
        self._is_growing = grow
        with self._engine.preferring_thin():
            model, finished = self._evolve(clouds, grow)
            model = self._without_faint_ions(model)
        model = self._engine.fit(model, Effort(0))
        self._record("final", model)
        return model._replace(converged=finished and len(model.clouds) < MAX_CLOUDS)

    def _evolve(self, clouds: np.ndarray, grow: bool) -> tuple[Model, bool]:
        engine = self._engine
        model = Model(np.zeros(engine.scene.head), clouds[:MAX_CLOUDS])
        # With the calibration free from the first step, a continuum would sink to meet clouds not yet found.
        model = engine.fit(model, _POLISH, calibrate=not grow)
        self._record("start", model)
        calibrated, finished = not grow, False
        while len(self.history) < _MOST_GENERATIONS and engine.effort_spent < _MOST_EFFORT and not finished:
            children = self._try(model, self.proposer.growth(model, thorough=False)) if grow else []
            if not children and not calibrated:
                model, calibrated = engine.fit(model, _POLISH), True
                self._failed.clear()
                continue
            children = children or self._try(model, list(self.proposer.pruning(model)))
            children = children or (
                self._try(model, self.proposer.growth(model, thorough=True))
                if grow and not engine.is_unresolved
                else []
            )
            if children:
                calibrated |= len(self.history) >= 2 or engine.alpha
                model = self._adopt(model, children, calibrate=calibrated)
            elif grow and self._mask_spikes():
                model = engine.fit(model, _POLISH)
            else:
                finished = True
        return model, finished

    def _record(self, move: str, model: Model) -> None:
        engine, metals = self._engine, int(model.is_metal.sum())
        alpha = (model.head[ALPHA], np.sqrt(engine.covariance()[0][ALPHA, ALPHA])) if engine.alpha else (np.nan, np.nan)
        k = int(parameter_counts(engine, model)[0].sum())
        self.history.append(
            Generation(
                move,
                metals,
                len(model.clouds) - metals,
                k,
                model.chi2,
                self.score(model),
                *(1e-6 * value for value in alpha),
            )
        )

    def _try(self, model: Model, moves: list[Move]) -> list[_Child]:
        """The children that beat their parent, best first."""
        engine, children = self._engine, []
        moves = [
            move
            for move in moves
            if not any(kind == move.kind and abs(at - move.at) < engine.sigma for kind, at in self._failed)
        ]
        moves = [move for move in moves if self._made.count((move.kind, round(move.at / engine.sigma))) < _MOST_REPEATS]
        if not moves:
            return []
        footprints, parent, squares = engine.footprints(model.clouds), self.score(model), engine.residual**2
        for move in moves:
            if len(model.clouds) + len(move.new) - len(move.old) > MAX_CLOUDS or engine.effort_spent > _MOST_EFFORT:
                continue
            child = self._child(model, move, footprints, parent, squares)
            if child.gain > _LEAST_GAIN:
                children.append(child)
            else:
                self._failed.append((move.kind, move.at))
        return sorted(children, key=lambda child: -child.gain)

    def _child(self, model: Model, move: Move, footprints: np.ndarray, parent: float, squares: np.ndarray) -> _Child:
        engine, old = self._engine, list(move.old)
        changed = np.concatenate([model.clouds[old], move.new])
        core = engine.footprint(changed)
        neighbours = _neighbours(footprints, core, old)
        margin = _margin(model, move, len(neighbours)) if self._is_growing else 0.0
        # Among few clouds Δα/α can stand in for a missing one, so a trial must be free to take it back.
        is_whole = engine.alpha and len(model.clouds) <= _FEW_CLOUDS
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
        return _Child(gain, move, np.flatnonzero(~still), trial.clouds[held:], core, trial.head)

    def _adopt(self, model: Model, children: list[_Child], *, calibrate: bool) -> Model:
        """The next generation: the best child with those that leave it alone, or, if they clash after all, the
        best only.
        """
        engine, chosen = self._engine, list[_Child]()
        taken, pixels = np.zeros(len(model.clouds), bool), np.zeros(engine.pixels, bool)
        for child in children:
            grown = len(model.clouds) + len(chosen) >= MAX_CLOUDS and chosen
            if not (taken[child.touched].any() or (pixels & child.pixels).any() or grown):
                chosen.append(child)
                taken[child.touched], pixels = True, pixels | child.pixels
        for group in (chosen, chosen[:1]):
            kept = np.delete(model.clouds, np.concatenate([child.touched for child in group]), axis=0)
            clouds = np.concatenate([kept, *(child.rows for child in group)])
            fitted = engine.fit(
                Model(group[0].head, clouds[np.argsort(clouds[:, V], kind="stable")]), _POLISH, calibrate=calibrate
            )
            if len(group) == 1 or self.score(fitted) < self.score(model) - 0.5 * group[0].gain:
                break
        for child in group:
            rows = np.concatenate([model.clouds[child.touched], child.rows])
            halves = engine.half_widths(rows)
            self._failed = [(kind, at) for kind, at in self._failed if not (abs(at - rows[:, V]) < halves).any()]
        # A change that keeps being undone would be redone for ever.
        self._made += [(child.move.kind, round(child.move.at / engine.sigma)) for child in group]
        self._record(group[0].move.kind, fitted)
        return fitted

    def _mask_spikes(self) -> bool:
        """Mask single pixels far above the model: spikes inside lines, which the continuum could not show."""
        engine = self._engine
        scale = np.array([min(seen.noise_line / seen.noise_pixel, 1.5) for seen in engine.observations])[
            engine.segment_of
        ]
        high = engine.residual * scale
        beside = np.convolve(np.maximum(high, 0), [0.5, 0, 0, 0, 0.5], "same")
        spikes = (high > _SPIKE_SIGMAS) & (high > 3 * beside)
        engine.weight[: engine.pixels][spikes] = 0
        return bool(spikes.any())

    def _without_faint_ions(self, model: Model) -> Model:
        clouds = model.clouds.copy()
        clouds[:, COLUMN:][~parameter_counts(self._engine, model)[1]] = ABSENT
        clouds = clouds[(clouds[:, COLUMN:] > ABSENT).any(axis=1)]
        return self._engine.fit(Model(model.head, clouds[np.argsort(clouds[:, V], kind="stable")]), Effort(60, 0.01))
