"""Between an absorber's engine and the network for complexes: its lines on a grid, and its clouds in both forms."""

import numpy as np

from hpcvp.fitting.engine import Engine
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
from hpcvp.physics.rebin import rebin
from hpcvp.physics.scene import ABSENT, COLUMN, B, V


class NetworkView:
    """The two strongest lines of an engine's lead ion, and those of the ion numbered ``companion``, if any."""

    def __init__(self, engine: Engine, companion: int | None) -> None:
        self._engine, self._companion = engine, companion
        self._rows: dict[int, list[int]] = {}  # the engine's rows for each of the network's lines: one a file
        order = np.argsort(-engine.line_opacity, kind="stable").tolist()
        for first, ion in ((0, 0), (2, companion)):
            own = [row for row in order if engine.line_ion[row] == ion]
            for number, line in enumerate(list(dict.fromkeys(engine.lines[row] for row in own))[:2], first):
                self._rows[number] = [row for row in own if engine.lines[row] == line]

    def lines(self, velocity: np.ndarray) -> Lines:
        """The pixels on this grid. Files that share a line are averaged."""
        engine = self._engine
        light, weight = np.zeros((2, LINES, len(velocity)))
        opacity, sigmas, shares = np.zeros(LINES), [], []
        for number, rows in self._rows.items():
            opacity[number] = engine.line_opacity[rows[0]]
            for row in rows:
                seen = engine.observations[engine.line_segment[row]]
                flux, error = rebin(seen.stretch.position - engine.line_position[row], seen.flux, seen.error, velocity)
                precision = np.divide(1, error**2, out=np.zeros_like(error), where=error > 0)
                light[number] += precision * flux
                weight[number] += precision
                sigmas.append(engine.scene.segments["sigma"][engine.line_segment[row]])
                shares.append(precision.sum() * (number < 2) + 1e-30)
        safe = np.where(weight > 0, weight, np.inf)
        ratio = np.divide(opacity[1::2], opacity[::2], out=np.full(2, 0.5), where=opacity[1::2] > 0)
        return Lines(
            (light / safe)[None], safe[None] ** -0.5, ratio[None], np.array([np.dot(sigmas, shares) / sum(shares)])
        )

    def describe(self, rows: np.ndarray) -> np.ndarray:
        """The engine's clouds as the network's. An interloper belongs to the nearest of its lines."""
        engine = self._engine
        clouds, area = np.zeros((len(rows), len(FIELDS))), rows[:, COLUMN:] + np.log10(engine.opacity + 1e-30)
        clouds[:, VELOCITY], clouds[:, WIDTH], clouds[:, AREA] = rows[:, V], rows[:, B], area[:, 0]
        if self._companion is not None:
            clouds[:, COMPANION] = np.maximum(area[:, self._companion] - area[:, 0], FAINTEST_COMPANION)
        for cloud in np.flatnonzero(rows[:, -1] > ABSENT):
            away = {number: rows[cloud, V] - engine.line_position[own[0]] for number, own in self._rows.items()}
            number = min(away, key=lambda number: abs(away[number]))
            clouds[cloud] = 1 + number, away[number], rows[cloud, B], area[cloud, -1], 0
        return clouds[clouds[:, AREA] > -3]

    def rows(self, clouds: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """The network's clouds as the engine's. ``ratios`` is each ion's typical τ over the lead's; 0 if unseen."""
        engine = self._engine
        rows = np.full((len(clouds), engine.scene.stride), ABSENT)
        rows[:, :COLUMN] = np.column_stack([clouds[:, VELOCITY], clouds[:, WIDTH], np.full(len(rows), engine.thermal)])
        area = clouds[:, AREA, None] + np.log10(np.maximum(ratios, 10**FAINTEST_COMPANION))
        if self._companion is not None:
            area[:, self._companion] = clouds[:, AREA] + np.maximum(clouds[:, COMPANION], FAINTEST_COMPANION)
        rows[:, COLUMN:-1] = np.where(ratios > 0, area - np.log10(engine.opacity[:-1] + 1e-30), ABSENT)
        for cloud in np.flatnonzero(clouds[:, KIND] != METAL):
            own = self._rows[int(clouds[cloud, KIND]) - 1]
            rows[cloud, V] += engine.line_position[own[0]]
            rows[cloud, B + 1 :] = 0, *[ABSENT] * len(ratios), clouds[cloud, AREA] - np.log10(engine.opacity[-1])
        return rows
