"""Between an absorber's data and the network for complexes: its lines on a grid, and its clouds in both forms."""

import numpy as np

from hpcvp.fitting.data import AbsorberData
from hpcvp.network.clouds import (
    AREA,
    COMPANION,
    FAINTEST_COMPANION,
    FIELDS,
    KIND,
    LINES,
    METAL,
    VELOCITY,
    WIDTH,
    Lines,
)
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.rebin import rebin
from hpcvp.physics.scene import ABSENT


class NetworkView:
    """The two strongest lines of the lead ion, and those of the ion numbered ``companion``, if any."""

    def __init__(self, data: AbsorberData, companion: int | None) -> None:
        self._data, self._companion = data, companion
        self._rows: dict[
            int, list[int]
        ] = {}  # the entries of the data's lines for each of the network's lines: one a file
        order = np.argsort(-data.lines.opacity, kind="stable").tolist()
        for first, ion in ((0, 0), (2, companion)):
            own = [row for row in order if data.lines.ion[row] == ion]
            for number, line in enumerate(list(dict.fromkeys(data.lines.transitions[row] for row in own))[:2], first):
                self._rows[number] = [row for row in own if data.lines.transitions[row] == line]

    def lines(self, velocity: np.ndarray) -> Lines:
        """The pixels on this grid. Files that share a line are averaged."""
        data = self._data
        light, weight = np.zeros((2, LINES, len(velocity)))
        opacity, sigmas, shares = np.zeros(LINES), [], []
        for number, rows in self._rows.items():
            opacity[number] = data.lines.opacity[rows[0]]
            for row in rows:
                seen = data.observations[data.lines.segment[row]]
                flux, error = rebin(seen.stretch.position - data.lines.position[row], seen.flux, seen.error, velocity)
                precision = np.divide(1, error**2, out=np.zeros_like(error), where=error > 0)
                light[number] += precision * flux
                weight[number] += precision
                sigmas.append(data.scene.segments["sigma"][data.lines.segment[row]])
                shares.append(precision.sum() * (number < 2) + 1e-30)
        safe = np.where(weight > 0, weight, np.inf)
        ratio = np.divide(opacity[1::2], opacity[::2], out=np.full(2, 0.5), where=opacity[1::2] > 0)
        return Lines(
            (light / safe)[None], safe[None] ** -0.5, ratio[None], np.array([np.dot(sigmas, shares) / sum(shares)])
        )

    def describe(self, clouds: Clouds) -> np.ndarray:
        """Clouds in the network's form. An interloper belongs to the nearest of its lines."""
        data = self._data
        rows, area = np.zeros((len(clouds), len(FIELDS))), clouds.logn + np.log10(data.opacity)
        rows[:, VELOCITY], rows[:, WIDTH], rows[:, AREA] = clouds.v, clouds.b, area[:, 0]
        if self._companion is not None:
            rows[:, COMPANION] = np.maximum(area[:, self._companion] - area[:, 0], FAINTEST_COMPANION)
        for cloud in np.flatnonzero(~clouds.is_metal):
            away = {number: clouds.v[cloud] - data.lines.position[own[0]] for number, own in self._rows.items()}
            number = min(away, key=lambda number: abs(away[number]))
            rows[cloud] = 1 + number, away[number], clouds.b[cloud], area[cloud, -1], 0
        return rows[rows[:, AREA] > -3]

    def clouds(self, rows: np.ndarray, ratios: np.ndarray) -> Clouds:
        """The reverse. ``ratios`` is each ion's typical τ over the lead's, and 0 if it is unseen."""
        data, area = self._data, rows[:, AREA, None] + np.log10(np.maximum(ratios, 10**FAINTEST_COMPANION))
        if self._companion is not None:
            area[:, self._companion] = rows[:, AREA] + np.maximum(rows[:, COMPANION], FAINTEST_COMPANION)
        logn = np.where(ratios > 0, area - np.log10(data.opacity[:-1]), ABSENT)
        clouds = Clouds.metals(rows[:, VELOCITY], rows[:, WIDTH], data.first_thermal, logn)
        for cloud in np.flatnonzero(rows[:, KIND] != METAL):
            position = rows[cloud, VELOCITY] + data.lines.position[self._rows[int(rows[cloud, KIND]) - 1][0]]
            logn = rows[cloud, AREA] - np.log10(data.opacity[-1])
            clouds.rows[cloud] = Clouds.interloper(position, rows[cloud, WIDTH], logn, len(ratios)).rows
        return clouds
