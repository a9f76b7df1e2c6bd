"""Information criteria for choosing the number of clouds (Webb et al. 2021)."""

# Compiled into kernels.
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

#: The weight f that each SpIC gives to its AICc-like term.
SPIC_WEIGHTS = {"spic-h": 0.5, "spic-a": 1.0, "spic-b": 0.0}
CRITERIA = (*SPIC_WEIGHTS, "aicc", "bic")
DEFAULT_CRITERION = "spic-h"


def spic_penalty(k: Any, strength: Any, f: float = 0.5) -> Any:
    """The penalty of a cloud with k free parameters and line strength Σ(1 − I)/σ; numbers or arrays.

    2f·k·R/(R − k − 1) + (1 − f)·k·ln R, with R = max(strength, k + 2).
    """
    r = np.maximum(strength, k + 2.0)
    return 2 * f * k * r / (r - k - 1) + (1 - f) * k * np.log(r)


def spic(chi2: float, k: ArrayLike, strength: ArrayLike, f: float = 0.5) -> float:
    """The spectral information criterion of clouds with these ``k`` and ``strength``: f = 1, ½, 0 is A, H, B."""
    return chi2 + float(np.sum(spic_penalty(np.asarray(k), np.asarray(strength), f)))


def aicc(chi2: float, k: float, n: int) -> float:
    """The corrected Akaike criterion for k free parameters and n pixels."""
    return chi2 + 2 * k * n / (n - k - 1) if n > k + 1 else np.inf


def bic(chi2: float, k: float, n: int) -> float:
    """The Bayesian information criterion for k free parameters and n pixels."""
    return chi2 + k * float(np.log(n))


def criterion_value(name: str, chi2: float, k: np.ndarray, strength: np.ndarray, n: int) -> float:
    """Any of CRITERIA, from each cloud's ``k`` and ``strength``."""
    if name in SPIC_WEIGHTS:
        return spic(chi2, k, strength, SPIC_WEIGHTS[name])
    return (aicc if name == "aicc" else bic)(chi2, float(k.sum()), n)
