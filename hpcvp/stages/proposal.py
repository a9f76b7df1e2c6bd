"""Between an absorber's engine and the network for complexes: its lines on a grid, and its clouds in both forms."""

import functools

import numpy as np

from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.engine import Engine, Model
from hpcvp.fitting.moves import Proposer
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
    decode,
)
from hpcvp.network.inference import CloudFinder
from hpcvp.physics.instrument import lsf_sigma_kms
from hpcvp.physics.rebin import rebin
from hpcvp.physics.scene import ABSENT, COLUMN, B, V
from hpcvp.store.model import SHIPPED, open_model

# The network is trusted this far beyond the resolutions that it was trained on.
_RESOLUTION_SLACK = 1.1
# It knows only lead ions whose second line is about half as strong as the first.
_DOUBLET_RATIO = (0.42, 0.58)
_MODEL = SHIPPED / "complexes"
# It sees this many km/s beyond where clouds may lie, and names clouds down to this probability.
_CONTEXT_KMS, _LEAST_CHANCE = 8.0, 0.04


def decompose(engine: Engine, search: Decomposition, start: str) -> Model:
    """The best model from ``start``, "network" or "residuals". Data outside the network's range get the second."""
    proposal = propose(engine, search.proposer) if start == "network" else None
    return search.grow() if proposal is None else search.confirm(*proposal)


def propose(engine: Engine, proposer: Proposer) -> tuple[np.ndarray, np.ndarray] | None:
    """The network's clouds, as the engine's rows, and the probability of each. None outside its range."""
    if engine.is_unresolved:
        return None
    network, view = _shipped_network(), View(engine, proposer.companion)
    velocity = network.grid(engine.reach[0] - _CONTEXT_KMS, engine.reach[1] + _CONTEXT_KMS)
    lines, (widest, narrowest) = view.lines(velocity), lsf_sigma_kms(np.array(network.recipe.complexes.resolution))
    is_doublet = lines.error[0, :2].any(axis=1).all() and _DOUBLET_RATIO[0] < lines.ratio[0, 0] < _DOUBLET_RATIO[1]
    if not is_doublet or not narrowest / _RESOLUTION_SLACK < lines.sigma[0] < widest * _RESOLUTION_SLACK:
        return None
    clouds, chances = decode(network(lines)[0], velocity, _LEAST_CHANCE)
    inside = (clouds[:, VELOCITY] > engine.reach[0]) & (clouds[:, VELOCITY] < engine.reach[1])
    inside &= np.append(True, lines.error[0].any(axis=1))[clouds[:, KIND].astype(int)]  # no interloper without pixels
    return view.rows(clouds[inside], proposer.ratios), chances[inside]


def network_digest() -> str:
    """What tells this network from any other."""
    return open_model(_MODEL).digest


@functools.cache
def _shipped_network() -> CloudFinder:
    model = open_model(_MODEL)
    return CloudFinder(model.graph, model.recipe, model.path)


class View:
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
