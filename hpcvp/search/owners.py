"""What the absorbers found so far can explain of the other lines in a spectrum.

A place is never claimed by its position alone. An ion explains a line only if each of its other covered lines is
deep enough too, and if that takes no more of the ion than real gas has.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcvp.physics.atomic import COMMON_IONS, HIGH_IONS, RARE_IONS, AtomicTable, Transition
from hpcvp.physics.detection import RED_SIGMA
from hpcvp.search.features import Features
from hpcvp.search.match import partner_depths

#: Other ions may absorb this many km/s beyond the lead ion, and a given redshift selects what lies this close to it.
SELECT_KMS = 150.0
# An ion explains a line if it can account for this share of its optical depth.
_ENOUGH = 0.6
#: ln of the odds for a line that another of its ion bears out: unrelated lines are some thousands of km/s apart, and
#: this one is placed to about ten. They fall by the second if none does, and again for a rare ion or another phase.
BORNE_OUT, _LONE = 5.5, 1.8


class Owner(NamedTuple):
    """Gas from ``low`` to ``high`` in c·ln(1 + z), found by its line ``lead``. The Milky Way's needs no finding."""

    low: float
    high: float
    lead: Transition | None


MILKY_WAY = Owner(0.0, 0.0, None)


class Owners:
    """The absorbers accepted in one spectrum."""

    def __init__(self, features: Features, table: AtomicTable) -> None:
        self._features, self._table, self._owners = features, table, [MILKY_WAY]
        self._lines = [line for ion in COMMON_IONS for line in table.ions.get(ion, ())[:12]]
        arrays = features.position, features.spectrum.width, features.depth, features.noise
        self._pixels = [np.ascontiguousarray(each, float).data for each in arrays]  # far faster one at a time
        self._known: dict[tuple[float, float], tuple[int, float]] = {}
        self._places = np.array([line.position for line in self._lines])

    def add(self, owner: Owner) -> None:
        self._owners.append(owner)

    def lines_at(
        self, low: float, high: float, asking: Transition, first: int = 0
    ) -> Iterator[tuple[Owner, Transition]]:
        """The owners' lines that may fall between two positions, other than the ``asking`` line itself."""
        ends = np.array([owner[:2] for owner in self._owners[first:]]) + (-SELECT_KMS, SELECT_KMS)
        hits = (self._places + ends[:, :1] < high) & (self._places + ends[:, 1:] > low)
        for owner, number in zip(*np.nonzero(hits), strict=True):
            if self._lines[number] is not asking:
                yield self._owners[first + owner], self._lines[number]

    def odds(self, position: float, asking: Transition) -> float:
        """ln of the odds that the absorption at a position is some owner's line, and not an unrelated one."""
        counted, odds = self._known.get((position, asking.position), (0, 0.0))
        if counted < len(self._owners) and odds < BORNE_OUT:
            needed = _ENOUGH * self._tau(position, -1)
            for owner, line in self.lines_at(position, position, asking, counted):
                odds = max(odds, self._odds(owner, line, float(position - line.position), needed))
            self._known[position, asking.position] = len(self._owners), odds
        return odds

    def _odds(self, owner: Owner, line: Transition, v: float, needed: float) -> float:
        is_alike, is_shown = True, False
        if owner.lead is not None:
            # Ions of one phase share their clouds. Another phase may lie anywhere near.
            is_alike = (line.ion in HIGH_IONS) == (owner.lead.ion in HIGH_IONS)
            near = [v] if is_alike else [owner.low + (owner.high - owner.low) * step / 8 for step in range(9)]
            lead = max(self._tau(owner.lead.position + each, 1) for each in near) / owner.lead.strength
            is_usual = owner.lead.ion in ("MgII", "CIV") and is_alike
            dex = 0.3 if line.ion == owner.lead.ion else COMMON_IONS[line.ion] + (not is_usual)
            if lead * line.strength * 10**dex < needed:
                return 0.0
        for other in self._table.ions[line.ion][:6]:
            if other is not line:  # saturation can make a weaker line as deep as a stronger, but no deeper
                least = needed * min(other.strength / line.strength, 1)
                if self._tau(other.position + v, 2) < least:
                    return 0.0
                is_shown |= self._tau(other.position + v, -RED_SIGMA) > 0
        return BORNE_OUT if is_shown else BORNE_OUT - _LONE * (1 + (not is_alike) + (line.ion in RARE_IONS))

    def without_their_lines(self) -> Features:
        """The features, with the lines that lie where the owners' do no longer counted as unrelated.

        Unrelated lines fall on such places too, so each of the rest stands for as many more as chance would hide.
        """
        ends = np.array([owner[:2] for owner in self._owners]) + self._features.sigma * np.array([-3, 3])
        places = np.array([line.position for ion in COMMON_IONS for line in self._table.ions.get(ion, ())[:6]])
        starts, stops = (np.sort(np.add.outer(places, each).ravel()) for each in ends.T)
        probes = self._features.lines[:, None] + np.append(0, np.linspace(-3000, 3000, 16))
        is_owned = starts.searchsorted(probes) > stops.searchsorted(probes)
        changed = copy.copy(self._features)
        changed.line_counts = np.append(0, np.cumsum(~is_owned[:, 0] / (1 - is_owned[:, 1:].mean(axis=1)).clip(0.1)))
        return changed

    def _tau(self, position: float, sigmas: float) -> float:
        """The optical depth at a position, so many σ deeper. With ``sigmas`` > 0, infinite if black or not covered."""
        positions, widths, depths, noises = self._pixels
        pixel = min(bisect_left(positions, position), len(positions) - 1)
        if abs(positions[pixel] - position) > 2 * widths[pixel] or noises[pixel] > 100:
            return math.inf if sigmas > 0 else 0.0
        light = 1 - depths[pixel] - sigmas * noises[pixel] - math.copysign(0.01, sigmas)
        return math.inf if sigmas > 0 and light < 0.05 else max(-math.log(max(light, 0.05)), 0.0)


def without_line(features: Features, line: Transition, other: Transition, low: float, high: float) -> Features:
    """The features less one ``line`` of the gas from ``low`` to ``high``, as its ion's ``other`` line predicts it.

    What is uncertain in that prediction is added to the noise.
    """
    part = features.spectrum.between(line.position + low - features.sigma, line.position + high + features.sigma)
    if part.stop - part.start < 2:
        return features
    position = features.position[part] + (other.position - line.position)
    depth, noise = features.at(features.depth, position, 0).clip(0), features.at(features.noise, position, 0)
    least, most = partner_depths(depth, noise, other.strength / line.strength, features.sigma)
    light = 1 - np.minimum((2 * least + most) / 3, 0.98)
    changed = copy.copy(features)
    changed.depth, changed.noise, changed.ratio = features.depth.copy(), features.noise.copy(), features.ratio.copy()
    changed.depth[part] = 1 - (1 - features.depth[part]) / light
    changed.noise[part] = (
        np.sqrt(features.noise[part] ** 2 + noise**2 * (noise < 1) + ((most - least) / 3) ** 2) / light
    )
    changed.ratio[part] = changed.depth[part] / changed.noise[part]
    return changed
