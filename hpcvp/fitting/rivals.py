"""Models that the criterion refused, and what they add to the errors of the one that it chose.

A covariance knows only the chosen model. In a blend, one with a cloud more or less may fit nearly as well and give
another total column, or another Δα/α.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A rival's odds are exp(−deficit / this). A likelihood would have 2, but the criterion charges more for a cloud
# than real gas warrants: it removes a third of the true ones. With 4, errors on mocks hold the truth as they should.
_TEMPERATURE = 4.0


class Rival(NamedTuple):
    """A change that was tried and refused: by how much it raised the criterion, and how it moved the results."""

    kind: str
    at: float
    deficit: float
    columns: np.ndarray  # each ion's total, in cm⁻²
    alpha: float


def rival_variance(rivals: Sequence[Rival], shifts: Sequence[float]) -> float:
    """The variance to add to a result that each rival would move by its ``shifts``.

    Several changes often end in one model, so only the weightiest counts.
    """
    chances = np.exp(-np.logaddexp(0, np.array([rival.deficit for rival in rivals]) / _TEMPERATURE))
    return float(np.max(chances * np.square(shifts), initial=0))
