"""Finding absorbers, with or without a redshift to look at.

Candidates are accepted best first. A later one loses its evidence where an accepted absorber's other lines can
explain its pixels, so that FeII or SiII does not come back as a false doublet. One that fails because another line
lies on it is tested again with that line taken out.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcvp.physics.atomic import C_KMS, COMPANIONS, AtomicTable, Transition
from hpcvp.physics.detection import BLUE_SIGMA, RED_SIGMA, absorbing_regions
from hpcvp.search.features import Features
from hpcvp.search.match import Candidate, examine
from hpcvp.search.owners import BORNE_OUT, SELECT_KMS, Owner, Owners, without_line
from hpcvp.search.path import is_clear, path_steps, searched

#: Features this close in km/s are one absorber.
LINK_KMS = 500.0
#: An absorber below this confidence is doubtful.
SURE = 0.95
# A feature is accepted at odds of 3 to 1. Beside an accepted one of its own ion, or at the redshift of another
# ion's, it is this many e-folds likelier from the start.
_ACCEPT, _LINKED, _COINCIDENT = math.log(3), 2.5, 2.0
# Always searched, asked for or not, so that their lines have an owner: each ion's lines, by rank in strength.
_ANCHORS = (("MgII", 0, 1), ("CIV", 0, 1), ("FeII", 0, 2), ("FeII", 1, 3), ("SiIV", 0, 1), ("AlIII", 0, 1))
# A doublet at a redshift that the user named is this many e-folds likelier than one met in a search.
_ASKED_FOR = 6.0
_FURTHEST_LINK_KMS = 3000.0


class Absorber(NamedTuple):
    """Where a lead ion absorbs: rows of (low, high) in c·ln(1 + z). No rows means that nothing was found."""

    ion: str
    ranges: np.ndarray
    confidence: float
    centre: float  # c·ln(1 + z) of its strongest feature, or of the redshift that was asked for
    is_detected: bool = True


class Search:
    """The search of one sightline."""

    def __init__(self, features: Features, table: AtomicTable, z_qso: float | None, z_forest: float | None) -> None:
        self._features, self._table, self._z_qso, self._z_forest = features, table, z_qso, z_forest

    def blind(self, ions: Sequence[str]) -> tuple[list[Absorber], dict[str, np.ndarray]]:
        """The absorbers of these ions and of the anchors, and the steps of the path searched for each of ``ions``."""
        features, table = self._features, self._table
        usable, candidates, paths = features.covered & is_clear(features.position, self._z_forest), [], {}
        for ion, first, second in dict.fromkeys([*((ion, 0, 1) for ion in ions), *_ANCHORS]):
            strong, weak = table.ions[ion][first], table.ions[ion][second]
            regions = self._with_partner(features.regions, strong, weak)
            if ion in ions and ion not in paths or len(regions):
                pixels = searched(features, usable, strong, weak, self._z_qso)
                if ion in ions and ion not in paths:
                    paths[ion] = path_steps(features, pixels, strong)
                candidates += [
                    self._examine(region, strong, weak)
                    for region in regions.tolist()
                    if pixels[slice(*region)].mean() > 0.5
                ]
        accepted = self._accept(candidates, [])
        every = dict.fromkeys(candidate.strong.ion for candidate, _ in accepted)
        return [absorber for ion in every for absorber in self._group(ion, accepted, candidates)], paths

    def at(self, z: float, ion: str) -> Absorber | None:
        """The absorber of ``ion`` at about this redshift, or None if no line of it is covered there."""
        features, centre = self._features, C_KMS * math.log1p(z)
        near = np.linspace(centre - SELECT_KMS, centre + SELECT_KMS, 31)
        lines = [
            line
            for line in self._table.ions[ion]
            if features.at(features.covered, line.position + near, 0).mean() > 0.3
        ]
        if not lines:
            return None
        lines = [line for line in lines if is_clear(line.position + near, self._z_forest).all()] or lines
        # Two lines of very different strengths test each other poorly.
        pairs = [pair for pair in itertools.pairwise(lines[:4]) if pair[0].strength < 3 * pair[1].strength]
        strong, weak = pairs[0] if pairs else (lines[0], lines[0])
        part = features.spectrum.between(*(lines[0].position + centre + np.array([-1, 1]) * _FURTHEST_LINK_KMS))
        ends = features.position[features.regions - (0, 1)] - strong.position - centre
        regions = self._with_partner(features.regions[(abs(ends) < _FURTHEST_LINK_KMS).any(axis=1)], strong, weak)
        candidates = [self._examine(region, strong, weak) for region in regions.tolist()] if strong is not weak else []

        def is_near(low: float, high: float) -> bool:
            return low < centre + SELECT_KMS and high > centre - SELECT_KMS

        chosen = [candidate for candidate in candidates if is_near(candidate.low, candidate.high)]
        if chosen:
            best = max(chosen, key=lambda candidate: self._odds(candidate, []))
            accepted = self._accept(
                [other for other in candidates if other is not best], [(best, self._odds(best, []) + _ASKED_FOR)]
            )
            return next(
                group for group in self._group(ion, accepted, candidates) if (group.ranges[:, 0] == best.low).any()
            )
        # No doublet by the 5σ/3σ rule, but the user's redshift is evidence too: fit what the strongest line shows.
        faint = absorbing_regions(features.ratio[part], 4.0) + part.start
        ranges = np.array(
            [row for row in features.position[faint - (0, 1)] - lines[0].position if is_near(*row)]
        ).reshape(-1, 2)
        seen = self._with_half_seen(np.vstack([ranges, (centre, centre)]), strong, weak)[len(ranges) + 1 :]
        is_detected = (
            (strong is weak or not self._table.has_doublet(ion))
            and len(ranges) > 0
            or any(is_near(*row) for row in seen)
        )
        ranges = np.vstack([ranges, seen]) if is_detected or len(ranges) else ranges
        return Absorber(ion, ranges, math.nan, float(ranges.mean()) if len(ranges) else centre, is_detected)

    def _with_half_seen(self, ranges: np.ndarray, strong: Transition, weak: Transition) -> np.ndarray:
        """An absorber's ranges, and after them the features beside it in one member where the other has no data."""
        features, found = self._features, []
        ends = features.position[features.regions - (0, 1)]
        for line, other in ((strong, weak), (weak, strong)):
            for row in (
                ends[abs(ends.mean(axis=1) - line.position - ranges.mean()) < _FURTHEST_LINK_KMS] - line.position
            ):
                if features.at(features.covered, other.position + np.linspace(row[0], row[1], 9), 0).mean() < 0.5:
                    found.append(row)
        for row in sorted(found, key=lambda row: abs(row.mean() - ranges.mean())):
            apart = max(row[0] - ranges.max(), ranges.min() - row[1])
            gap = abs(weak.position - strong.position)
            is_image = (
                gap
                and (
                    abs(abs(row.mean() - ranges.mean(axis=1)) - gap) < np.diff(ranges)[:, 0] / 2 + features.sigma
                ).any()
            )
            if apart < LINK_KMS and not is_image:
                ranges = np.vstack([ranges, row])
        return ranges

    def _with_partner(self, regions: np.ndarray, strong: Transition, weak: Transition) -> np.ndarray:
        """The regions inside which the ``weak`` member reaches 3σ."""
        features = self._features
        places = features.position.searchsorted(
            features.position[regions - (0, 1)] + (weak.position - strong.position)
        ) + (-1, 1)
        return regions[
            [
                first >= 0 and first < stop - 1 and features.ratio[first:stop].max() >= RED_SIGMA
                for first, stop in places.tolist()
            ]
        ]

    def _examine(
        self, region: Sequence[int], strong: Transition, weak: Transition, features: Features | None = None
    ) -> Candidate:
        ions = self._table.ions
        supporters = [
            line
            for ion in COMPANIONS.get(strong.ion, ())[:2]
            for line in ions[ion][:2]
            if ion != "MgI" or line is ions[ion][0]
        ]
        return examine(features or self._features, region[0], region[1], strong, weak, supporters)

    def _odds(
        self, candidate: Candidate, accepted: list[tuple[Candidate, float]], owners: Owners | None = None
    ) -> float:
        bonus, evidence = 0.0, []
        for other, _ in accepted:
            apart = max(other.low - candidate.high, candidate.low - other.high)
            same = other.strong.ion == candidate.strong.ion
            bonus = max(bonus, _LINKED * (same and apart < LINK_KMS), _COINCIDENT * (apart < SELECT_KMS))
        for peak in candidate.peaks:
            if owners is None:  # the most that it can come to
                evidence.append(max(peak.evidence, 0))
                continue
            least, most = sorted(
                owners.odds(line.position + peak.centre, line) for line in (candidate.strong, candidate.weak)
            )
            # A line that has another owner is no evidence, but neither is it a fault that it does not match.
            floor = 0 if most > BORNE_OUT / 2 > least else min(peak.evidence, -1 if least > BORNE_OUT / 2 else 0)
            evidence.append(floor if least == BORNE_OUT else max(peak.evidence - least - most, floor))
        return candidate.prior + sum(evidence) + bonus * (max(evidence) > 0)

    def _accept(
        self, candidates: list[Candidate], accepted: list[tuple[Candidate, float]]
    ) -> list[tuple[Candidate, float]]:
        owners = Owners(self._features, self._table)

        def accept(candidate: Candidate, odds: float) -> None:
            accepted.append((candidate, odds))
            owners.add(Owner(candidate.low, candidate.high, candidate.strong))

        for candidate, _ in accepted:
            owners.add(Owner(candidate.low, candidate.high, candidate.strong))
        waiting = sorted(candidates, key=lambda candidate: -self._odds(candidate, []))
        features, tried = self._features, set[tuple]()
        while True:  # until a pass accepts nothing: an acceptance can lift a neighbour that was passed over
            count = len(accepted)
            for candidate in waiting:
                if (
                    self._odds(candidate, accepted) > _ACCEPT
                    and (odds := self._odds(candidate, accepted, owners)) > _ACCEPT
                ):
                    accept(candidate, odds)
            waiting = [each for each in waiting if all(each is not other for other, _ in accepted[count:])]
            if (
                len(accepted) == count
                and (rest := owners.without_their_lines()).line_counts[-1] < 0.8 * features.line_counts[-1]
            ):
                # Fewer lines are now unrelated, so a chance match is less likely than it was.
                features, waiting = rest, [each for each in waiting if not self._is_owned(each, owners)]
                waiting = [self._examine(each.region, each.strong, each.weak, rest) for each in waiting]
                waiting.sort(key=lambda candidate: -self._odds(candidate, []))
                continue
            if len(accepted) == count:
                blends = [
                    blend
                    for each in waiting
                    for blend in self._unblended(features, each, waiting, accepted, owners, tried)
                ]
                for odds, candidate, original, partner in sorted(blends, key=lambda blend: -blend[0]):
                    if odds > _ACCEPT and any(original is each for each in waiting):
                        for each in (candidate, *(each for each in waiting if each is partner)):
                            accept(each, odds)
                        waiting = [each for each in waiting if each is not original and each is not partner]
            if len(accepted) == count:
                return accepted

    def _is_owned(self, candidate: Candidate, owners: Owners) -> bool:
        members = candidate.strong, candidate.weak
        return all(
            owners.odds(line.position + peak.centre, line) == BORNE_OUT for peak in candidate.peaks for line in members
        )

    def _unblended(
        self,
        features: Features,
        candidate: Candidate,
        waiting: list[Candidate],
        accepted: list[tuple[Candidate, float]],
        owners: Owners,
        tried: set[tuple],
    ) -> Iterator[tuple[float, Candidate, Candidate, Candidate | None]]:
        """The odds of a candidate with each line that lies on it taken out; what it then is, and was; and the other.

        The line may be an accepted absorber's, or a member of another waiting candidate, which then shares its fate.
        """
        for member, clean in ((candidate.strong, candidate.weak), (candidate.weak, candidate.strong)):
            low, high = member.position + candidate.low, member.position + candidate.high
            if all(owners.odds(clean.position + peak.centre, clean) > BORNE_OUT / 2 for peak in candidate.peaks):
                continue
            lying: list[tuple[Transition, Transition, float, float, Candidate | None]] = [
                (line, other, each.low, each.high, each)
                for each in waiting
                for line, other in ((each.strong, each.weak), (each.weak, each.strong))
                if line.position + each.low < high and line.position + each.high > low and line is not member
                if each.prior + candidate.prior + BORNE_OUT + _ACCEPT > 0  # or no match could make up for the two
            ]
            for owner, line in owners.lines_at(low, high, member):
                middle = (
                    max(low - line.position, owner.low - SELECT_KMS)
                    + min(high - line.position, owner.high + SELECT_KMS)
                ) / 2
                others = [
                    each
                    for each in self._table.ions[line.ion][:6]
                    if each is not line and 1 / 3 < each.strength / line.strength < 3
                ]
                others = [
                    each
                    for each in others
                    if features.at(features.ratio, each.position + np.array([middle]), 0)[0] > RED_SIGMA
                ]
                lying += [(line, other, owner.low - SELECT_KMS, owner.high + SELECT_KMS, None) for other in others[:1]]
            for line, other, start, stop, partner in lying:
                if (key := (candidate.region, candidate.strong, member, line, start)) in tried:
                    continue
                tried.add(key)
                if (
                    partner is not None
                    and owners.odds(other.position + self._deepest(other, start, stop), other) > BORNE_OUT / 2
                ):
                    continue
                rest = without_line(features, line, other, start, stop)
                if rest.ratio[slice(*candidate.region)].max() < BLUE_SIGMA:
                    continue
                found = self._examine(candidate.region, candidate.strong, candidate.weak, rest)
                lost = [owners.odds(clean.position + peak.centre, clean) for peak in found.peaks]
                peaks = [
                    peak._replace(evidence=peak.evidence - each) for peak, each in zip(found.peaks, lost, strict=True)
                ]
                yield (
                    self._odds(found._replace(peaks=peaks), accepted) + (0 if partner is None else partner.prior),
                    found,
                    candidate,
                    partner,
                )

    def _deepest(self, line: Transition, low: float, high: float) -> float:
        """The velocity between two others at which a line is deepest."""
        velocity = np.linspace(low, high, 3 + int((high - low) / self._features.sigma))
        return velocity[self._features.at(self._features.depth, line.position + velocity, 0).argmax()]

    def _group(self, ion: str, accepted: list[tuple[Candidate, float]], candidates: list[Candidate]) -> list[Absorber]:
        """Join an ion's accepted features into absorbers."""
        groups: list[list[tuple[Candidate, float]]] = []
        for feature in sorted((pair for pair in accepted if pair[0].strong.ion == ion), key=lambda pair: pair[0].low):
            if groups and feature[0].low - max(other.high for other, _ in groups[-1]) < LINK_KMS:
                groups[-1].append(feature)
            else:
                groups.append([feature])
        absorbers = []
        for group in groups:
            best, odds = max(group, key=lambda pair: pair[1])
            low, high = group[0][0].low, max(other.high for other, _ in group)
            # Features close by that failed the match may be blended clouds. The fit decides.
            close = [
                other
                for other in candidates
                if other.strong.ion == ion and other.low < high + SELECT_KMS and other.high > low - SELECT_KMS
            ]
            ranges = np.unique([(other.low, other.high) for other in close + [other for other, _ in group]], axis=0)
            ranges = self._with_half_seen(ranges, best.strong, best.weak)
            centre = max(best.peaks, key=lambda peak: peak.evidence).centre
            absorbers.append(Absorber(ion, ranges, 1 / (1 + math.exp(-max(odds, -50))), centre))
        return absorbers
