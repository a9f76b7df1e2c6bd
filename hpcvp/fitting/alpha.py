"""Δα/α, with an error that allows for structure too fine for any model of the clouds to show."""

import numpy as np

from hpcvp.fitting.fit import Fit
from hpcvp.fitting.intervals import PERCENTILES, Interval
from hpcvp.fitting.posterior import Posterior
from hpcvp.fitting.prior import BELIEFS
from hpcvp.physics.scene import ALPHA


def _offset_error(fit: Fit) -> float:
    """In ppm: what comes of each cloud's ions having centres that differ a little.

    Each cloud counts by how well it gives the velocity between its lead ion and the companion that is clearest.
    """
    metals, lines = fit.clouds.is_metal, fit.data.scene.lines
    evidence, b = fit.evidence[metals, :-1], fit.clouds.b[metals]
    if not evidence[:, 1:].any():
        return 0.0
    other = 1 + int(evidence[:, 1:].sum(axis=0).argmax())
    drifts = [np.average(lines["drift"], weights=lines["opacity"] * (lines["ion"] == ion)) for ion in (0, other)]
    weights = evidence[:, 0] * evidence[:, other] / (evidence[:, 0] + evidence[:, other] + 1e-30) / b**2
    # Where the lines of one ion differ more than the ions do, as FeII 1608 does from the rest, they decide.
    lever = max(abs(drifts[1] - drifts[0]), np.ptp(lines["drift"][np.isin(lines["ion"], (0, other))]), 1e-9)
    return float(np.linalg.norm(BELIEFS.ion_offset * b * weights / (weights.sum() + 1e-30)) / lever)


def measure_alpha(fit: Fit, posterior: Posterior | None, seed: int) -> Interval:
    offset = _offset_error(fit)
    if posterior is None:
        return Interval.gaussian(1e-6 * fit.head[ALPHA], 1e-6 * float(np.hypot(fit.errors.head[ALPHA], offset)))
    drawn = posterior.heads[:, ALPHA]
    median, noise = float(np.median(drawn)), np.random.default_rng(seed).standard_normal((20, len(drawn)))
    lo, _, hi = np.percentile(drawn + offset * noise, PERCENTILES)
    # No sample is drawn in here: the rare models with a hidden blend are what this error is for.
    error = np.sqrt(np.mean((drawn - median) ** 2) + offset**2)
    return Interval(*(1e-6 * np.array([median, error, lo, hi])).tolist())
