"""The lines that other absorbers put on an absorber's pixels.

Absorbers whose lines cross are first fitted quickly, each away from the pixels of those not yet fitted. Each final
fit then sees the others' models, and hands on its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hpcvp.analysis import cutout
from hpcvp.analysis.ions import is_same_gas, is_same_phase
from hpcvp.analysis.sightline import Prepared
from hpcvp.fitting.fit import Fit
from hpcvp.physics.atomic import COMMON_IONS, Transition
from hpcvp.physics.detection import BLUE_SIGMA, RED_SIGMA
from hpcvp.physics.profile import absorb
from hpcvp.physics.scene import ABSENT, COLUMN, Stretch, V
from hpcvp.search.candidates import Absorber


class Gas(NamedTuple):
    """One ion of a fitted absorber: rows of (c·ln(1 + z), b, 0, log N), and the positions that each line darkens."""

    clouds: np.ndarray
    lines: Sequence[Transition]
    ends: np.ndarray


class Neighbours:
    """A sightline's ``absorbers``, whose clouds have ``ions``."""

    def __init__(self, prepared: Prepared, absorbers: Sequence[Absorber], ions: Sequence[Sequence[str]]) -> None:
        self._prepared, self._absorbers, self._ions = prepared, absorbers, ions
        self._gas: dict[int, dict[str, Gas]] = {}
        self._pending: dict[int, np.ndarray] = {}  # the places of the lines of absorbers that are yet to be fitted

    def _places(self, absorber: Absorber, ions: Sequence[str], margin: float) -> tuple[list[Transition], np.ndarray]:
        lines = [line for ion in ions for line in self._prepared.table.ions[ion][:6]]
        ends = np.add.outer([line.position + absorber.centre for line in lines], cutout.extent(absorber))
        return lines, ends.reshape(-1, 2) + (-margin, margin)

    def _absorbs(self, ends: np.ndarray) -> np.ndarray:
        """Which ranges of positions have a line."""
        whole = self._prepared.whole
        return np.array(
            [
                whole.ratio[first:stop].max(initial=0) > RED_SIGMA + 1
                for first, stop in whole.position.searchsorted(ends)
            ],
            bool,
        )

    def settle(self, quick_fit: Callable[[int, Sequence[str]], Fit | None]) -> None:
        """Fit every absorber that has a line among another's pixels, with the ions that those lines need."""
        if len(self._absorbers) < 2:
            return
        # The ions that the first pass adds have pixels too, on which yet other absorbers may lie.
        first = self._crossing(self._ions)
        crossing = self._crossing([first.get(number, own) for number, own in enumerate(self._ions)]) if first else {}
        crossing |= first
        for number in crossing:
            ends = self._places(self._absorbers[number], self._ions[number], self._prepared.whole.sigma)[1]
            self._pending[number] = ends[self._absorbs(ends)]
        for number in self.surest_first(list(crossing)):
            del self._pending[number]
            self.update(number, quick_fit(number, crossing[number]))

    def _crossing(self, fitted: Sequence[Sequence[str]]) -> dict[int, list[str]]:
        """The ions to fit of each absorber that has a line among the pixels of the others' ``fitted`` ions."""
        absorbers, margin = self._absorbers, cutout.margin_kms(self._prepared.whole)
        windows = [self._places(each, own, margin)[1] for each, own in zip(absorbers, fitted, strict=True)]
        crossing: dict[int, list[str]] = {}
        for number, (absorber, own) in enumerate(zip(absorbers, self._ions, strict=True)):
            others = np.concatenate([ends for other, ends in enumerate(windows) if other != number])
            # An ion is not fitted here if it has clouds of its own in the same gas.
            taken = {
                ion
                for other, ions in zip(absorbers, self._ions, strict=True)
                if is_same_gas(absorber, other)
                for ion in ions
            }
            likely = [ion for ion in COMMON_IONS if ion not in taken and is_same_phase(ion, absorber.ion)]
            lines, ends = self._places(absorber, [*own, *likely], 0)
            near = np.flatnonzero(((ends[:, :1] < others[:, 1]) & (ends[:, 1:] > others[:, 0])).any(axis=1))
            if ions := [lines[each].ion for each in near[self._absorbs(ends[near])]]:
                crossing[number] = list(dict.fromkeys([*own, *ions]))
        return crossing

    def surest_first(self, numbers: list[int]) -> list[int]:
        return sorted(numbers, key=lambda number: -np.nan_to_num(self._absorbers[number].confidence, nan=1))

    def update(self, number: int, fit: Fit | None) -> None:
        """Take a fit as an absorber's model, for the ions that it has. With None, the absorber is not there."""
        known = self._gas.setdefault(number, {})
        if fit is None or len(self._absorbers) < 2:
            known.clear()
            return
        table, masses = self._prepared.table.ions, [self._prepared.table.ions[ion][0].mass for ion in fit.data.ions]
        # Where all of an ion's lines lie under other absorbers, its column is anyone's guess, and must not hide them.
        is_open = np.append((fit.data.weight > 0) & (fit.data.shade > 0.5), False)[fit.data.pixel_at(fit.clouds.v)]
        for ion, name in enumerate(fit.data.ions):
            known.pop(name, None)
            own = fit.clouds[(fit.clouds.logn[:, ion] > ABSENT) & is_open[fit.data.lines.ion == ion].any(axis=0)]
            if len(own):
                rows = np.zeros((len(own), COLUMN + 1))
                rows[:, V], rows[:, COLUMN] = own.v + self._absorbers[number].centre, own.logn[:, ion]
                rows[:, V + 1] = own.b * np.sqrt(1 + own.thermal * (masses[0] / masses[ion] - 1))
                half = 1.5 * fit.data.half_widths(own)
                ends = np.add.outer(
                    [line.position for line in table[name]], [(rows[:, V] - half).min(), (rows[:, V] + half).max()]
                )
                known[name] = Gas(rows, table[name], ends)

    def _allows(self, position: np.ndarray, light: np.ndarray) -> bool:
        """Whether the data are dark enough for a model. It may come from pixels that could not test it here."""
        whole = self._prepared.whole
        depth, noise = whole.at(whole.depth, position, 1), whole.at(whole.noise, position, 1)
        return bool((0.6 * (1 - light) < depth + BLUE_SIGMA * noise + 0.03).all())

    def light(self, number: int, stretch: Stretch) -> np.ndarray:
        """The share of the light that the other absorbers leave in some observed pixels; 0 where it is not known."""
        light, (low, high) = np.ones(len(stretch.position)), stretch.position[[0, -1]]
        for other, known in self._gas.items():
            for ion, gas in known.items() if other != number else ():
                if (near := np.flatnonzero((gas.ends[:, 0] < high) & (gas.ends[:, 1] > low))).size:
                    own = absorb(*stretch[:3], [gas.lines[each] for each in near.tolist()], [ion], gas.clouds)
                    light *= own if self._allows(stretch.position, own) else 1
        for other, ends in self._pending.items():
            # A lead ion was seen to absorb. A companion only may, and so hides no other absorber's lead.
            is_open = self._is_lead(number, stretch.position) & ~self._is_lead(other, stretch.position)
            light[_within(stretch.position, ends) & ~is_open] = 0
        return light

    def _is_lead(self, number: int, position: np.ndarray) -> np.ndarray:
        absorber = self._absorbers[number]
        return _within(position, self._places(absorber, [absorber.ion], self._prepared.whole.sigma)[1])


def _within(position: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.asarray(((position > ends[:, :1]) & (position < ends[:, 1:])).any(axis=0))
