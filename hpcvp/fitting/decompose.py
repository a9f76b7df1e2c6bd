"""Growing a model by generations (Webb et al. 2021).

A generation keeps the best child, together with the best in every other part of the absorber, and then refits the
whole. The cheap and likely changes are tried first, and the others only when those are spent.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hpcvp.fitting import fit as fitting
from hpcvp.fitting.data import MAX_CLOUDS, AbsorberData
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.moves import DOUBTFUL, Move, Proposer
from hpcvp.fitting.prior import BELIEFS, Prior
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.trials import MOST_EFFORT, TRIAL, Child, Judge, parameter_counts
from hpcvp.fitting.verdicts import IN_LINE, POOR_SIGMAS, chi2_sigmas
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.scene import ABSENT, ALPHA, PER_SEGMENT, ZERO
from hpcvp.spectra.normalise import SPIKE_SIGMAS
from hpcvp.store.records import Generation

_MOST_GENERATIONS = 80
#: A network's cloud starts in the model from this probability.
LIKELY = 0.3
# A proposal that needs this many generations was not near the answer.
_TRUSTED_GENERATIONS = 5
Step = Callable[[Fit], list[Move]]


class Decomposition:
    """One absorber's search for its model. ``history`` lists the generations."""

    def __init__(self, data: AbsorberData, criterion: str) -> None:
        self.data, self.judge, self.proposer = data, Judge(criterion, data.sigma), Proposer(data)
        self.prior = Prior.about(data, self.proposer.filters.ratios)
        self.history: list[Generation] = []

    def grow(self) -> Fit:
        """The best model reached from a cloud at each peak of the optical depth."""
        # With the calibration free from the first step, a continuum would sink to meet clouds not yet found.
        return self._run("peaks", self.proposer.first_clouds(), self._every_step, calibrated=False)

    def confirm(self, clouds: Clouds, chances: np.ndarray) -> Fit:
        """The best model reached from a network's ``clouds``, which have these probabilities.

        Its unlikely clouds take the place of the long shots, unless it proves wrong, or Δα/α is at stake.
        """
        unlikely = [Move("unlikely", clouds.v[each], (), clouds[each]) for each in np.flatnonzero(chances < LIKELY)]

        def untried(fit: Fit) -> list[Move]:
            return [move for move in unlikely if not self.judge.times_made(move)]

        def fallback(fit: Fit) -> list[Move]:
            inside = fit.residual[fit.depth > IN_LINE]
            is_poor = chi2_sigmas(inside @ inside, max(len(inside), 1)) > POOR_SIGMAS
            is_needed = is_poor or self.data.alpha or len(self.history) > _TRUSTED_GENERATIONS
            return self._every_pruning(fit) + self._long_shots(fit) if is_needed else []

        steps: list[Step] = [self._growth, lambda fit: self.proposer.pruning(fit, thorough=False), untried, fallback]
        return self._run("network", clouds[chances >= LIKELY], steps, calibrated=True)

    def sketch(self) -> Fit:
        """A model with about the right profile, from a few generations of growth and no pruning."""
        fit = fitting.fit(
            self.data, self.proposer.first_clouds()[:MAX_CLOUDS], self.prior, effort=TRIAL, calibrate=False
        )
        for _ in range(_TRUSTED_GENERATIONS):
            moves = [move for move in self.proposer.growth(fit, thorough=False) if move.promise > DOUBTFUL]
            if not (children := self.judge.children(fit, moves)):
                break
            fit = self._adopt(fit, children, calibrate=False)
        return fit.refit(fit.clouds, TRIAL)

    def prune(self, clouds: Clouds) -> Fit:
        """These clouds, fitted, less those that the criterion does not keep."""
        return self._run("given", clouds, [self._every_pruning], calibrated=True)

    def relist(self, fit: Fit, clouds: Clouds) -> Fit:
        """The best model reached from a sample of the posterior, whose lines keep the owners that they have in it."""

        def keeping_owners(step: Step) -> Step:
            return lambda fit: [move for move in step(fit) if move.kind not in ("interloper", "disown")]

        self.data, self.prior = fit.data, fit.prior
        self.judge.forget()
        steps = [keeping_owners(step) for step in (self._every_pruning, self._growth)]
        return self._run("posterior", clouds, steps, calibrated=True, head=fit.head)

    @property
    def _every_step(self) -> list[Step]:
        return [self._growth, self._every_pruning, self._long_shots]

    def _every_pruning(self, fit: Fit) -> list[Move]:
        return self.proposer.pruning(fit, thorough=True)

    def _growth(self, fit: Fit) -> list[Move]:
        """Heat must compete with the splits, since two cold clouds can pass for a warm one."""
        return self.proposer.growth(fit, thorough=False) + self.proposer.heating(fit)

    def _long_shots(self, fit: Fit) -> list[Move]:
        return [] if self.data.is_unresolved else self.proposer.growth(fit, thorough=True)

    def _run(
        self, start: str, clouds: Clouds, steps: list[Step], *, calibrated: bool, head: np.ndarray | None = None
    ) -> Fit:
        fit = fitting.fit(self.data, clouds[:MAX_CLOUDS], self.prior, head=head, effort=TRIAL, calibrate=calibrated)
        self._record(start, fit)
        fit, finished = self._evolve(fit, steps, calibrated=calibrated)
        if len(steps) > 1 and not fit.prior.is_partly_covered and (covered := self._partly_covered(fit)) is not None:
            fit, finished = covered
        clouds = fit.clouds.copy()
        clouds.logn[~parameter_counts(fit.data, clouds, fit.evidence)[1]] = ABSENT
        fit = fit.refit(clouds[clouds.present.any(axis=1)].in_order(), Effort(300, 0.01))
        self._record("final", fit)
        converged = fit.solution.converged and finished and len(fit.clouds) < MAX_CLOUDS
        return replace(fit, solution=fit.solution._replace(converged=converged))

    def _evolve(self, fit: Fit, steps: list[Step], *, calibrated: bool) -> tuple[Fit, bool]:
        """The last generation, and whether nothing more could improve it."""
        judge, last = self.judge, len(self.history) + _MOST_GENERATIONS
        while len(self.history) < last and judge.effort < MOST_EFFORT:
            tried = (judge.children(fit, step(fit)) for step in (steps if calibrated else steps[:1]))
            if children := next(filter(None, tried), None):
                if not calibrated and (len(self.history) >= 2 or self.data.alpha):
                    calibrated = True
                    judge.forget()
                fit = self._adopt(fit, children, calibrate=calibrated)
                self._record(children[0].move.kind, fit)
            elif not calibrated:
                fit, calibrated = fit.refit(fit.clouds, TRIAL), True
                judge.forget()
            elif len(steps) > 1 and (spikes := _spikes(fit)).any():
                fit = fitting.fit(fit.data.without(spikes), fit.clouds, fit.prior, head=fit.head, effort=TRIAL)
                judge.forget()
            elif (better := self._exchange(fit)) is not None:
                fit = better
                self._record("exchange", fit)
            else:
                return fit, judge.effort < MOST_EFFORT
        return fit, False

    def _partly_covered(self, fit: Fit) -> tuple[Fit, bool] | None:
        """The model with a covering fraction, if it is better by more than that costs. Only a doublet can tell."""
        data, clouds = fit.data, fit.clouds
        pixels = data.pixel_at(clouds.v[clouds.is_metal])[data.lines.ion == 0]
        depths = np.append(fit.depth, 0)[pixels].max(axis=1, initial=0)
        # Lines of very different strengths and nearly one depth, short of black, are what it looks like.
        shown = np.sort(depths[depths > 0])[::-1]
        if data.is_unresolved or len(shown) < 2 or shown[0] > 0.95 or 1 - shown[1] > 0.97 * math.sqrt(1 - shown[0]):
            return None
        # Its prior odds, and what the criterion charges for one parameter of a strong line.
        cost = -2 * math.log(BELIEFS.partly_covered) + math.log(fit.evidence.sum())
        head, start, score = fit.head.copy(), clouds[clouds.is_metal], self.judge.score(fit)
        head[1 + ZERO :: PER_SEGMENT] = max(1 - 1.05 * shown[0], 0)
        start.b[:] = np.maximum(start.b, data.sigma)
        trial = fitting.fit(data, start, fit.prior.partly_covered(), head=head, effort=TRIAL)
        if self.judge.score(trial) > score:
            return None
        self.judge.forget()
        before = len(self.history)
        self._record("covering", trial)
        trial, finished = self._evolve(trial, self._every_step, calibrated=True)
        if self.judge.score(trial) + cost < score:
            return trial, finished
        del self.history[before:]
        return None

    def _exchange(self, fit: Fit) -> Fit | None:
        """A better model that has the nearest miss in place of another cloud, if there is one.

        Such a model lies beyond a ridge that neither adding nor removing would cross alone.
        """
        judge, refused = self.judge, self.judge.refused
        added = [each for each in judge.near_misses if len(each.clouds) > len(each.touched) > 0]
        child = max(added, key=lambda each: each.gain, default=None)
        if child is None or child.gain < -2 * POOR_SIGMAS:
            return None
        larger = self._adopt(fit, [child], calibrate=True)
        newest = int((abs(larger.clouds.v - child.clouds.v[-1]) + abs(larger.clouds.b - child.clouds.b[-1])).argmin())
        moves = [move for move in self.proposer.pruning(larger, thorough=False) if len(move.old) == len(move.new) + 1]
        smaller = judge.children(larger, [move for move in moves if move.old != (newest,)])
        if smaller and judge.score(larger) - smaller[0].gain < judge.score(fit) - 5 * TRIAL.precision:
            return self._adopt(larger, smaller[:1], calibrate=True)
        judge.refused = refused
        return None

    def _record(self, move: str, fit: Fit) -> None:
        metals, k = int(fit.clouds.is_metal.sum()), parameter_counts(fit.data, fit.clouds, fit.evidence)[0]
        alpha = (fit.head[ALPHA], fit.errors.head[ALPHA]) if self.data.alpha else (np.nan, np.nan)
        self.history.append(
            Generation(
                generation=len(self.history),
                move=move,
                n_components=metals,
                n_interlopers=len(fit.clouds) - metals,
                k=int(k.sum()),
                chi2=fit.chi2,
                criterion=self.judge.score(fit),
                dalpha=1e-6 * alpha[0],
                dalpha_err=1e-6 * alpha[1],
            )
        )

    def _adopt(self, fit: Fit, children: list[Child], *, calibrate: bool) -> Fit:
        """The next generation: the best child with those that leave it alone, or the best only if they clash."""
        chosen, taken, pixels = list[Child](), np.zeros(len(fit.clouds), bool), np.zeros(fit.data.pixels, bool)
        for child in children:
            is_full = len(fit.clouds) + len(chosen) >= MAX_CLOUDS and chosen
            if not (taken[child.touched].any() or (pixels & child.pixels).any() or is_full):
                chosen.append(child)
                taken[child.touched], pixels = True, pixels | child.pixels
        for group in (chosen, chosen[:1]):
            kept = fit.clouds.without(np.concatenate([child.touched for child in group]))
            clouds = Clouds.joined([kept, *(child.clouds for child in group)]).in_order()
            adopted = fitting.fit(fit.data, clouds, fit.prior, head=group[0].head, effort=TRIAL, calibrate=calibrate)
            if len(group) == 1 or self.judge.score(adopted) < self.judge.score(fit) - 0.5 * group[0].gain:
                break
        self.judge.note_adopted(fit, group)
        return adopted


def _spikes(fit: Fit) -> np.ndarray:
    """Single pixels far above the model: spikes inside lines, which the continuum could not show."""
    scale = np.array([min(seen.noise_line / seen.noise_pixel, 1.5) for seen in fit.data.observations])
    high = fit.residual * scale[fit.data.segment_of]
    return (high > SPIKE_SIGMAS) & (high > 3 * np.convolve(np.maximum(high, 0), [0.5, 0, 0, 0, 0.5], "same"))
