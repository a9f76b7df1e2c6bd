"""A value with its interval."""

# Compiled into kernels.
from typing import Any, NamedTuple

import numpy as np

#: The percentiles of a Gaussian at −1σ, 0 and +1σ.
PERCENTILES = (15.8655, 50.0, 84.1345)


class Interval(NamedTuple):
    """``lo`` and ``hi`` are the 16th and 84th percentiles."""

    value: float
    err: float
    lo: float
    hi: float

    @classmethod
    def gaussian(cls, value: float, err: float) -> "Interval":
        return cls(value, err, value - err, value + err)

    @classmethod
    def of(cls, samples: np.ndarray) -> "Interval":
        """The median. Its error is the standard deviation, with samples beyond 2σ drawn in to there.

        One sample in a thousand may be far out, and would otherwise decide it. A Gaussian loses 4% by this.
        """
        least, lo, median, hi, most = np.percentile(samples, [2.275, *PERCENTILES, 97.725]).tolist()
        return cls(median, float(samples.clip(least, most).std()) / 0.9594, lo, hi)

    def named(self, name: str, *, ends: bool = True) -> dict[str, Any]:
        """As a record's columns."""
        return {name: self.value, f"{name}_err": self.err} | (
            {f"{name}_lo": self.lo, f"{name}_hi": self.hi} if ends else {}
        )
