"""Growing a model by generations (Webb et al. 2021).

A generation keeps the best child, together with the best in every other part of the absorber, and then refits the
whole. The cheap and likely changes are tried first, and the others only when those are spent.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.engine import MAX_CLOUDS, Engine, Model
from hpcvp.fitting.moves import Move, Proposer
from hpcvp.fitting.rivals import leaders
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.trials import FEW_CLOUDS, MOST_EFFORT, Child, Judge, parameter_counts
from hpcvp.fitting.verdicts import IN_LINE, POOR_SIGMAS, chi2_sigmas
from hpcvp.physics.scene import ABSENT, ALPHA, COLUMN, B, V

_MOST_GENERATIONS = 80
_POLISH = Effort(25, 0.1)
_SPIKE_SIGMAS = 4.5
#: A network's cloud starts in the model from this probability.
LIKELY = 0.3
# From this one it is no chance find, and so needs no margin.
_FORESEEN = 0.15
# A proposal that needs this many generations was not near the answer.
_TRUSTED_GENERATIONS = 5
# An added cloud that fails by less than this may still let another go, at a gain of at least the second.
_NEAR_MISS, _LEAST_EXCHANGE = 6.0, 0.5
Step = Callable[[Model], list[Move]]


class Generation(NamedTuple):
    move: str
    n_components: int
    n_interlopers: int
    k: int
    chi2: float
    criterion: float
    dalpha: float
    dalpha_err: float


class Decomposition:
    """One absorber's search for its model. ``history`` lists the generations."""

    def __init__(self, engine: Engine, criterion: str) -> None:
        self._engine = engine
        self.judge, self.proposer = Judge(engine, criterion), Proposer(engine)
        self.history: list[Generation] = []

    def grow(self) -> Model:
        """The best model reached from a cloud at each peak of the optical depth."""
        # With the calibration free from the first step, a continuum would sink to meet clouds not yet found.
        steps: list[Step] = [self._growth, lambda model: self.proposer.pruning(model, thorough=True), self._long_shots]
        return self._run("peaks", self.proposer.first_clouds(), steps, calibrated=False)

    def confirm(self, clouds: np.ndarray, chances: np.ndarray) -> Model:
        """The best model reached from a network's ``clouds``, which have these probabilities.

        Its unlikely clouds take the place of the long shots, unless it proves wrong, or Δα/α is at stake.
        """
        hunches = [
            Move("hunch", row[V], (), row[None], is_bare=chance >= _FORESEEN)
            for row, chance in zip(clouds, chances, strict=True)
            if chance < LIKELY
        ]

        def untried(model: Model) -> list[Move]:
            return [move for move in hunches if not self.judge.times_made(move)]

        def fallback(model: Model) -> list[Move]:
            inside = self._engine.residual[self._engine.depth > IN_LINE]
            is_poor = chi2_sigmas(inside @ inside, max(len(inside), 1)) > POOR_SIGMAS
            is_needed = is_poor or self._engine.alpha or len(self.history) > _TRUSTED_GENERATIONS
            return self.proposer.pruning(model, thorough=True) + self._long_shots(model) if is_needed else []

        steps: list[Step] = [
            self._growth,
            lambda model: _bare(self.proposer.pruning(model, thorough=False)),
            untried,
            fallback,
        ]
        return self._run("network", clouds[chances >= LIKELY], steps, calibrated=True)

    def prune(self, clouds: np.ndarray) -> Model:
        """These clouds, fitted, less those that the bare criterion does not keep."""
        return self._run(
            "given", clouds, [lambda model: _bare(self.proposer.pruning(model, thorough=True))], calibrated=True
        )

    def _growth(self, model: Model) -> list[Move]:
        """Heat must compete with the splits, since two cold clouds can pass for a warm one."""
        return self.proposer.growth(model, thorough=False) + self.proposer.heating(model)

    def _long_shots(self, model: Model) -> list[Move]:
        return [] if self._engine.is_unresolved else self.proposer.growth(model, thorough=True)

    def _run(self, start: str, clouds: np.ndarray, steps: list[Step], *, calibrated: bool) -> Model:
        engine = self._engine
        with engine.preferring_thin():
            model = engine.fit(Model(np.zeros(engine.scene.head), clouds[:MAX_CLOUDS]), _POLISH, calibrate=calibrated)
            self._record(start, model)
            model, finished = self._evolve(model, steps, calibrated=calibrated)
            if engine.alpha and len(steps) > 1 and len(model.clouds) > FEW_CLOUDS:
                self._weigh_rivals(model)
            model = self._without_faint_ions(model)
        model = engine.fit(model, Effort(0))
        self._record("final", model)
        return model._replace(converged=finished and len(model.clouds) < MAX_CLOUDS)

    def _evolve(self, model: Model, steps: list[Step], *, calibrated: bool) -> tuple[Model, bool]:
        """The last generation, and whether nothing more could improve it."""
        engine, judge, may_grow = self._engine, self.judge, len(steps) > 1
        while len(self.history) < _MOST_GENERATIONS and engine.effort_spent < MOST_EFFORT:
            tried = (judge.children(model, step(model)) for step in (steps if calibrated else steps[:1]))
            if children := next(filter(None, tried), None):
                if not calibrated and (len(self.history) >= 2 or engine.alpha):
                    calibrated = True
                    judge.forget()
                model, move = self._adopt(model, children, calibrate=calibrated), children[0].move.kind
                self._record(move, model)
            elif not calibrated:
                model, calibrated = engine.fit(model, _POLISH), True
                judge.forget()
            elif may_grow and self._mask_spikes():
                model = engine.fit(model, _POLISH)
                judge.forget()
            elif (better := self._exchange(model)) is not None:
                model = better
                self._record("exchange", model)
            else:
                return model, engine.effort_spent < MOST_EFFORT
        return model, False

    def _exchange(self, model: Model) -> Model | None:
        """A better model that has the nearest miss in place of another cloud, if there is one.

        Such a model lies beyond a ridge that neither adding nor removing would cross alone.
        """
        judge, rivals = self.judge, self.judge.rivals
        added = [each for each in judge.near_misses if len(each.rows) > len(each.touched) > 0]
        child = max(added, key=lambda each: each.gain, default=None)
        if child is None or child.gain < -_NEAR_MISS:
            return None
        larger = self._adopt(model, [child], calibrate=True)
        newest = int(abs(larger.clouds[:, [V, B]] - child.rows[-1, [V, B]]).sum(axis=1).argmin())
        moves = [move for move in self.proposer.pruning(larger, thorough=False) if len(move.old) == len(move.new) + 1]
        smaller = judge.children(larger, _bare([move for move in moves if move.old != (newest,)]))
        if smaller and judge.score(larger) - smaller[0].gain < judge.score(model) - _LEAST_EXCHANGE:
            return self._adopt(larger, smaller[:1], calibrate=True)
        judge.rivals = rivals
        return None

    def _weigh_rivals(self, model: Model) -> None:
        """Refit the nearest miss at each place whole, since among many clouds a trial holds Δα/α still."""
        engine, judge = self._engine, self.judge
        model = engine.fit(model, Effort(0))
        judge.forget()
        better = judge.children(model, self.proposer.pruning(model, thorough=False) + self._long_shots(model))
        changes = [child for child in better + judge.near_misses if len(child.rows) != len(child.touched)]
        changes = [child for child in changes if child.gain > -np.inf]
        for number in leaders([each.move.at for each in changes], [each.gain + each.margin for each in changes]):
            child = changes[number]
            clouds = np.concatenate([np.delete(model.clouds, child.touched, axis=0), child.rows])
            rival = engine.fit(Model(model.head, clouds), _POLISH)
            judge.add_rival(model, child._replace(head=rival.head), judge.score(rival) - judge.score(model))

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
                self.judge.score(model),
                *(1e-6 * value for value in alpha),
            )
        )

    def _adopt(self, model: Model, children: list[Child], *, calibrate: bool) -> Model:
        """The next generation: the best child with those that leave it alone, or, if they clash after all, the
        best only.
        """
        engine, chosen = self._engine, list[Child]()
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
            if len(group) == 1 or self.judge.score(fitted) < self.judge.score(model) - 0.5 * group[0].gain:
                break
        self.judge.note_adopted(model, group)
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


def _bare(moves: list[Move]) -> list[Move]:
    return [move._replace(is_bare=True) for move in moves]
