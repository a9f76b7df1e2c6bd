"""Columns that saturation leaves unbounded, among blended clouds.

On the flat part of the curve of growth least squares can settle anywhere along a valley decades long, so its
value is no limit at all. Such a column is walked back down the valley, to the least that the data allow.
"""

import numpy as np

from hpcvp.fitting.engine import Engine, Model
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.verdicts import UNBOUNDED_DEX
from hpcvp.physics.scene import ABSENT, COLUMN, B, V

# An ion whose weakest line is thinner than this at a cloud's centre is not saturated there.
_THIN = 1.5
# A higher column is allowed at 2σ, and a limit is one-sided at 95%.
_ALLOWED_DELTA_CHI2, _LIMIT_DELTA_CHI2 = 4.0, 2.7
# Column that only passes to a neighbour is a blend, not saturation: their sum must change by this share of the step.
_SUM_SHARE = 0.2
_BLACK = 0.03
_STEPS_DEX = (0.05, 0.05, 0.1, 0.1, 0.15, *[0.2] * 20)
_EFFORT = Effort(20, 0.05)


def black_columns(engine: Engine, model: Model) -> np.ndarray:
    """For each (cloud, ion), whether even its weakest line is black there, so that anything could hide in it."""
    pixel = engine.pixel_at(model.clouds[:, V])
    seen = np.append(engine.weight[: engine.pixels] > 0, False)[pixel]
    dark = np.append(
        1 - engine.depth < np.clip(1 / np.maximum(engine.weight[: engine.pixels], 1e-9), _BLACK, 2 * _BLACK), False
    )[pixel]
    black = np.zeros(model.present.shape, bool)
    for ion in np.unique(engine.line_ion):
        own = engine.line_ion == ion
        black[:, ion] = (dark | ~seen)[own].all(axis=0) & seen[own].any(axis=0)
    return black & model.present


def settle_saturation(engine: Engine, model: Model, free: np.ndarray, known: np.ndarray) -> tuple[Model, np.ndarray]:
    """The model with each unbounded column at its lower limit, and which (cloud, ion) those are.

    ``known`` marks those that other tests have found unbounded already.
    """
    limited, weakest = known.copy(), engine.weakest
    thick = 10 ** model.clouds[:, COLUMN:] * weakest / model.clouds[:, B, None] > _THIN
    for cloud, ion in np.argwhere(thick & (free[:, COLUMN:] > 0)).tolist():
        place, halves = (cloud, COLUMN + ion), engine.half_widths(model.clouds)
        near = abs(model.clouds[:, V] - model.clouds[cloud, V]) < halves[cloud] + 0.5 * halves
        moving = free * near[:, None]
        moving[place] = 0
        problem, n = engine.problem(
            model, moving, engine.spans(engine.footprint(model.clouds[near], margin=3)), calibrate=False
        )
        best = engine.solve(model, problem, 0, _EFFORT).chi2
        summed = near & (model.clouds[:, COLUMN + ion] > ABSENT)

        def moved(start: Model, dex: float) -> tuple[Model, float]:
            """The refit with this column changed, and the change in the sum over its neighbours."""
            clouds = start.clouds.copy()
            clouds[place] += dex  # noqa: B023
            fitted = engine.solve(start._replace(clouds=clouds), problem, n, _EFFORT)  # noqa: B023
            after, before = (np.sum(10 ** each.clouds[summed, place[1]]) for each in (fitted, model))  # noqa: B023
            return fitted, float(np.log10(after / before))

        higher, rise = moved(model, UNBOUNDED_DEX)
        is_open = higher.chi2 - best < _ALLOWED_DELTA_CHI2 and rise > _SUM_SHARE * UNBOUNDED_DEX
        lowest, fall = model, 0.0
        for step in _STEPS_DEX:
            lower, change = moved(lowest, -step)
            if lower.chi2 - best > _LIMIT_DELTA_CHI2 or change > -fall - 0.2 * _SUM_SHARE * step:
                break
            lowest, fall = lower, -change
            if 10 ** lower.clouds[place] * weakest[ion] / lower.clouds[cloud, B] < _THIN:
                break
        limited[cloud, ion] |= is_open or fall > 0.6 * UNBOUNDED_DEX
        if limited[cloud, ion]:
            model = model._replace(clouds=lowest.clouds)
    return model, limited
