"""Candidates compete for a spectrum's lines.

They are accepted best first. A later one loses its evidence where an accepted absorber's other lines can explain its
pixels, so that FeII or SiII does not come back as a false doublet. One that fails because another line lies on it is
tested again with that line taken out.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcvp.physics.atomic import AtomicTable, Transition
from hpcvp.physics.detection import BLUE_SIGMA, RED_SIGMA
from hpcvp.search.features import Features
from hpcvp.search.match import Candidate, examine
from hpcvp.search.owners import BORNE_OUT, SELECT_KMS, Owner, Owners, without_line

#: Features this close in km/s are one absorber.
LINK_KMS = 500.0
# A feature is accepted at odds of 3 to 1. Beside an accepted one of its own ion, or at the redshift of another
# ion's, it is this many e-folds likelier from the start.
_ACCEPT, _LINKED, _COINCIDENT = math.log(3), 2.5, 2.0
# From these odds, a line is taken to have an owner.
_OWNED = BORNE_OUT / 2


class _Cover(NamedTuple):
    """A ``line`` that lies on a candidate, from gas between two velocities, and the ``other`` that predicts it."""

    line: Transition
    other: Transition
    low: float
    high: float
    partner: Candidate | None  # if it is a member of a candidate that is waiting too


class Contest:
    """``accepted`` lists candidates with the ln of their odds."""

    def __init__(self, features: Features, table: AtomicTable, candidates: list[Candidate]) -> None:
        self._features, self._table, self._owners = features, table, Owners(features, table)
        self._waiting, self._tried = list(candidates), set[tuple]()
        self.accepted: list[tuple[Candidate, float]] = []

    def accept(self, candidate: Candidate, odds: float) -> None:
        self.accepted.append((candidate, odds))
        self._owners.add(Owner(candidate.low, candidate.high, candidate.strong))
        self._waiting = [each for each in self._waiting if not each.is_at(candidate)]

    def run(self) -> list[tuple[Candidate, float]]:
        """Each step can open the way for another, so they are repeated until none changes anything."""
        while self._waiting and (self._accept_matches() or self._recount() or self._accept_blends()):
            pass
        return self.accepted

    def _accept_matches(self) -> bool:
        count = len(self.accepted)
        for candidate in sorted(self._waiting, key=lambda each: -each.best_odds):
            if candidate.best_odds + _LINKED > _ACCEPT and (odds := self._odds(candidate)) > _ACCEPT:
                self.accept(candidate, odds)
        return len(self.accepted) > count

    def _recount(self) -> bool:
        """If a fifth fewer lines are now unrelated, a chance match is less likely, and all are examined again."""
        rest = self._owners.without_their_lines() if self.accepted else self._features
        if rest.line_counts[-1] >= 0.8 * self._features.line_counts[-1]:
            return False
        open_ones = [each for each in self._waiting if min(map(min, self._owned(each))) < BORNE_OUT]
        self._features = rest
        self._waiting = [examine(rest, self._table, each.region, each.strong, each.weak) for each in open_ones]
        return True

    def _accept_blends(self) -> bool:
        count, blends = len(self.accepted), [blend for each in self._waiting for blend in self._unblended(each)]
        for odds, candidate, partner in sorted(blends, key=lambda blend: -blend[0]):
            if odds > _ACCEPT and any(each.is_at(candidate) for each in self._waiting):
                for each in (candidate, *(each for each in self._waiting if each is partner)):
                    self.accept(each, odds)
        return len(self.accepted) > count

    def _owned(self, candidate: Candidate) -> list[tuple[float, float]]:
        """For each peak, the odds that its strong and its weak member have another owner."""
        odds, strong, weak = self._owners.odds, candidate.strong, candidate.weak
        return [
            (odds(strong.position + peak.centre, strong), odds(weak.position + peak.centre, weak))
            for peak in candidate.peaks
        ]

    def _odds(self, candidate: Candidate) -> float:
        evidence = []
        for peak, (least, most) in zip(candidate.peaks, map(sorted, self._owned(candidate)), strict=True):
            # A line that has another owner is no evidence, but neither is it a fault that it does not match.
            floor = 0 if most > _OWNED > least else min(peak.evidence, -1 if least > _OWNED else 0)
            evidence.append(floor if least == BORNE_OUT else max(peak.evidence - least - most, floor))
        return self._with_prior(candidate, evidence)

    def _with_prior(self, candidate: Candidate, evidence: list[float]) -> float:
        bonus = 0.0
        for other, _ in self.accepted if max(evidence) > 0 else ():
            apart, is_same = (
                max(other.low - candidate.high, candidate.low - other.high),
                other.strong.ion == candidate.strong.ion,
            )
            bonus = max(bonus, _LINKED * (is_same and apart < LINK_KMS), _COINCIDENT * (apart < SELECT_KMS))
        return candidate.prior + sum(evidence) + bonus

    def _unblended(self, candidate: Candidate) -> Iterator[tuple[float, Candidate, Candidate | None]]:
        """For each line on a candidate: the odds without it, the candidate then, and the line's own candidate."""
        for number, (member, clean) in enumerate(
            ((candidate.strong, candidate.weak), (candidate.weak, candidate.strong))
        ):
            if all(owned[1 - number] > _OWNED for owned in self._owned(candidate)):
                continue
            for cover in self._covers(candidate, member):
                if (key := (candidate.region, candidate.strong, member, cover.line, cover.low)) in self._tried:
                    continue
                self._tried.add(key)
                rest = without_line(self._features, *cover[:4])
                if rest.ratio[slice(*candidate.region)].max() >= BLUE_SIGMA:
                    found = examine(rest, self._table, candidate.region, candidate.strong, candidate.weak)
                    evidence = [
                        peak.evidence - self._owners.odds(clean.position + peak.centre, clean) for peak in found.peaks
                    ]
                    odds = self._with_prior(found, [max(each, 0) for each in evidence])
                    yield odds + (0 if cover.partner is None else cover.partner.prior), found, cover.partner

    def _covers(self, candidate: Candidate, member: Transition) -> Iterator[_Cover]:
        features, (low, high) = self._features, member.position + np.array([candidate.low, candidate.high])
        for each in self._waiting:
            for line, other in ((each.strong, each.weak), (each.weak, each.strong)):
                is_on = line.position + each.low < high and line.position + each.high > low and line is not member
                # No match could make up for two priors that are poorer than this.
                if is_on and each.prior + candidate.prior + BORNE_OUT + _ACCEPT > 0:
                    position = other.position + np.linspace(
                        each.low, each.high, 3 + int((each.high - each.low) / features.sigma)
                    )
                    if self._owners.odds(position[features.at(features.depth, position, 0).argmax()], other) <= _OWNED:
                        yield _Cover(line, other, each.low, each.high, each)
        for owner, line in self._owners.lines_at(low, high, member):
            start, stop = owner.low - SELECT_KMS, owner.high + SELECT_KMS
            middle = np.array([max(low - line.position, start) + min(high - line.position, stop)]) / 2
            for other in self._table.ions[line.ion][:6]:
                is_like = other is not line and 1 / 3 < other.strength / line.strength < 3
                if is_like and features.at(features.ratio, other.position + middle, 0)[0] > RED_SIGMA:
                    yield _Cover(line, other, start, stop, None)
                    break
