"""Models that the criterion refused, and what they add to the errors of the one that it chose.

A covariance knows only the chosen model. In a blend, one with a cloud more or less may fit nearly as well and give
another total column, or another Δα/α.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# A rival's odds are exp(−deficit / this). A likelihood would have 2, but the criterion charges more for a cloud
# than real gas warrants: it removes a third of the true ones. With 4, errors on mocks hold the truth as they should.
_TEMPERATURE = 4.0
# About the width of a typical cloud.
_SAME_PLACE_KMS = 6.0


class Rival(NamedTuple):
    """A change that was tried and refused: by how much it raised the criterion, and how it moved the results."""

    kind: str
    at: float
    deficit: float
    growth: np.ndarray  # of each ion's total column, as a share of it
    alpha: float


def leaders(places: Sequence[float], weights: ArrayLike) -> list[int]:
    """The weightiest change at each place, weightiest first. Changes at one place often end in one model."""
    chosen: list[int] = []
    for number in np.argsort(-np.asarray(weights), kind="stable").tolist():
        if all(abs(places[number] - places[other]) > _SAME_PLACE_KMS for other in chosen):
            chosen.append(number)
    return chosen


def rival_variance(rivals: Sequence[Rival], shifts: Sequence[float]) -> float:
    """The variance to add to a result that each rival would move by its ``shifts``."""
    chances = np.exp(-np.logaddexp(0, np.array([rival.deficit for rival in rivals]) / _TEMPERATURE))
    variances = chances * np.square(shifts)
    return float(variances[leaders([rival.at for rival in rivals], variances)].sum())
