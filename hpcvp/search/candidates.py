"""Finding absorbers, with or without a redshift to look at."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcvp.physics.atomic import C_KMS, AtomicTable, Transition
from hpcvp.physics.detection import RED_SIGMA, absorbing_regions
from hpcvp.search.contest import LINK_KMS, Contest
from hpcvp.search.features import Features
from hpcvp.search.match import Candidate, examine
from hpcvp.search.owners import SELECT_KMS
from hpcvp.search.path import is_clear, path_steps, searched

#: An absorber below this confidence is doubtful.
SURE = 0.95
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
                    examine(features, self._table, region, strong, weak)
                    for region in regions.tolist()
                    if pixels[slice(*region)].mean() > 0.5
                ]
        accepted = Contest(features, table, candidates).run()
        every = dict.fromkeys(candidate.strong.ion for candidate, _ in accepted)
        return [absorber for ion in every for absorber in self._group(ion, accepted, candidates)], paths

    def at(self, z: float, ion: str) -> Absorber | None:
        """The absorber of ``ion`` at about this redshift, or None if no line of it is covered there."""
        features, centre = self._features, C_KMS * math.log1p(z)
        near = np.linspace(centre - SELECT_KMS, centre + SELECT_KMS, 31)
        lines = [
            line
            for line in self._table.leading(ion)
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
        candidates = (
            [examine(features, self._table, region, strong, weak) for region in regions.tolist()]
            if strong is not weak
            else []
        )

        def is_near(low: float, high: float) -> bool:
            return low < centre + SELECT_KMS and high > centre - SELECT_KMS

        chosen = [candidate for candidate in candidates if is_near(candidate.low, candidate.high)]
        if chosen:
            best, contest = (
                max(chosen, key=lambda candidate: candidate.best_odds),
                Contest(features, self._table, candidates),
            )
            contest.accept(best, best.best_odds + _ASKED_FOR)
            accepted = contest.run()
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
