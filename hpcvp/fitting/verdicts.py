"""The tests that set a fit's flags, and the widest ranges that any fit may use."""

# Compiled into kernels.
import math

#: The wide prior: flat in log N (cm⁻²) and in b (km/s).
WIDE_LOGN = (9.0, 18.0)
WIDE_B = (0.5, 100.0)
#: Where the LSF's FWHM is above this, in km/s, no metal line's width is measured.
UNRESOLVED_FWHM_KMS = 50.0
#: A column that can be this many dex above its estimate, within 2σ, is not bounded from above.
UNBOUNDED_DEX = 0.5
#: One good fit in 30,000 is called poor.
POOR_SIGMAS = 4.0
#: A pixel that the model darkens by more than this is in a line.
IN_LINE = 0.02


def chi2_sigmas(chi2: float, dof: float) -> float:
    """How many Gaussian σ a χ² lies above its expectation (Wilson and Hilferty's cube root)."""
    spread = 2 / (9 * max(dof, 1))
    return ((chi2 / max(dof, 1)) ** (1 / 3) - 1 + spread) / math.sqrt(spread)


def is_unresolved(b_lo: float, b_err: float, narrowest: float) -> bool:
    """Whether a line's width reaches the ``narrowest`` allowed within 1.5σ, and so is not bounded from below."""
    return b_lo - 0.5 * b_err < narrowest
