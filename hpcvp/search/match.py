"""The odds that a feature is the strong member of a doublet, and not two unrelated lines or a line and noise.

Voigt profiles of any number of clouds obey F_strong ≤ F_weak ≤ F_strong^(1/r) in every pixel, where r is the
ratio of f·λ: the upper end when resolved, and towards the lower when narrow cores saturate. Each peak of the
feature is tested against that band, and for its position. A peak that fails may be a blend, so it counts
against the feature only a little, and a black or partly blended absorber passes on its other peaks and edges.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcvp.physics.atomic import COMPANIONS, AtomicTable, Transition
from hpcvp.physics.detection import RED_SIGMA
from hpcvp.physics.peaks import prominent_peaks
from hpcvp.search.features import Features

# Depths agree to this share, and to this much of the continuum, however good the data.
_DEPTH_SLACK, _CONTINUUM_SLACK = 0.05, 0.004
# Positions agree to this many km/s, plus this share of the feature's width.
_SHIFT_SLACK_KMS, _SHIFT_SLACK_SHARE = 0.4, 0.06
# A line can hide a saturated core once its equivalent width passes about this, in km/s.
_SATURATION_KMS = 7.0
# The share of unrelated lines whose strength and width would pass for the partner.
_LOOKALIKES = 0.12
# The likelihood of a peak that does not match, for a true doublet, relative to an unrelated line.
_BLEND = 0.3
_NOISE_OCCAM, _BESIDE_ANOTHER = 1.5, 2.0
_SUPPORT, _SUPPORT_SIGMAS = 2.5, 4.0


class Peak(NamedTuple):
    """A peak of a candidate: its extent and centre as c·ln(1 + z), and its log likelihood ratio."""

    low: float
    centre: float
    high: float
    evidence: float


class Candidate(NamedTuple):
    """A feature that may be a doublet's strong member. Velocities are c·ln(1 + z)."""

    strong: Transition
    weak: Transition
    low: float
    high: float
    deepest: float
    region: tuple[int, int]
    peaks: list[Peak]
    prior: float  # log odds before the match, with any support from other ions

    @property
    def best_odds(self) -> float:
        """The most that its odds can come to, if the peaks that do not match have another line on them."""
        return self.prior + sum(max(peak.evidence, 0) for peak in self.peaks)

    def is_at(self, other: "Candidate") -> bool:
        """Whether both are of one feature and one doublet."""
        return self.region == other.region and self.strong is other.strong


def partner_depths(depth: np.ndarray, noise: np.ndarray, ratio: float, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """The depth of a line ``ratio`` times weaker than one of this ``depth``: if resolved, and if most saturated."""
    resolved = 1 - np.maximum(1 - depth, np.minimum(2 * noise + 0.03, 0.3)) ** (1 / ratio)
    hidden = np.clip(depth.max() * 3.5 * sigma / _SATURATION_KMS, 0.1, 1)
    return resolved, resolved + (depth - resolved) * hidden


def examine(
    features: Features, table: AtomicTable, region: Sequence[int], strong: Transition, weak: Transition
) -> Candidate:
    """Test an absorbing ``region`` of pixels as the ``strong`` member of a doublet."""
    first, stop = region
    pad = math.ceil(features.sigma_pixels) + 1
    part = slice(max(first - pad, 0), stop + pad)
    position, gap = features.position[part], weak.position - strong.position
    depth, noise = features.depth[part], features.noise[part]
    partner, partner_noise = (
        features.at(features.depth, position + gap, 0),
        features.at(features.noise, position + gap, 1e3),
    )
    ratio = strong.strength / weak.strength

    least, most = partner_depths(depth, noise, ratio, features.sigma)
    # In an absorber wider than the doublet, each member lies under the other member of another cloud.
    lookalikes = _LOOKALIKES
    if features.at(features.ratio, position + 2 * gap, 0).max() > RED_SIGMA + 1:
        beyond = np.clip(features.at(features.depth, position + 2 * gap, 0), 0, 1)
        most, lookalikes = 1 - (1 - most) * (1 - beyond) ** ratio, 2 * lookalikes
    if features.at(features.ratio, position - gap, 0).max() > RED_SIGMA + 2:
        before = np.clip(features.at(features.depth, position - gap, 0), 0, 0.95)
        least, lookalikes = (
            np.minimum(
                least, partner_depths(np.maximum(1 - (1 - depth) / (1 - before), 0), noise, ratio, features.sigma)[0]
            ),
            2 * lookalikes,
        )
    variance = partner_noise**2 + (0.75 * noise) ** 2 + (_DEPTH_SLACK * depth) ** 2 + _CONTINUUM_SLACK**2
    expected = np.clip(partner, np.minimum(least, most), np.maximum(least, most))
    misfit = (partner - expected) ** 2 / variance
    gain = (partner**2 - (partner - expected) ** 2) / (partner_noise**2 + _CONTINUUM_SLACK**2)
    pixels_per_value = max(1.0, 3.5 * features.sigma_pixels)  # the smoothing has correlated them

    low, high = features.position[first] - strong.position, features.position[stop - 1] - strong.position
    middle = (position[0] + position[-1] + gap) / 2
    own = sum(features.lines_between(line.position + low - 250, line.position + high + 250) for line in (strong, weak))
    crowd = max(features.lines_between(middle - features.crowd_kms, middle + features.crowd_kms) - own, 0) + 2

    def evidence_in(inside: slice, extent: float) -> float:
        """The log likelihood ratio of some pixels, for a peak ``extent`` km/s across."""
        shift, error = _shift(position[inside], (least + most)[inside] / 2, partner[inside], variance[inside])
        error = math.hypot(error * math.sqrt(pixels_per_value), _SHIFT_SLACK_KMS + _SHIFT_SLACK_SHARE * extent / 2)
        excess = (misfit[inside] - 1).sum() / pixels_per_value
        match = math.exp(-0.5 * max(excess, 0) - 0.5 * (shift / error) ** 2)
        by_noise = _NOISE_OCCAM * math.exp(-0.7 * max(gain[inside].sum() / pixels_per_value, 0))
        by_chance = crowd / (2 * features.crowd_kms) * lookalikes * 2.5 * min(error, extent + features.sigma)
        return math.log(match / (by_noise + by_chance) + _BLEND)

    peaks, found = [], list(prominent_peaks(depth, noise, 4.0)) or [(int(depth.argmax()), 0, len(depth) - 1)]
    for top, left, right in found:
        extent, core = (
            position[right] - position[left],
            slice(max(left - (right < left + 2), 0), right + 1 + (right < left + 2)),
        )
        evidence = evidence_in(core, extent)
        if len(found) == 1:  # a lone peak should match out to its wings, unless another line lies beside it
            evidence = max(evidence_in(slice(None), extent), evidence - _BESIDE_ANOTHER, math.log(_BLEND))
        start, centre, end = position[[left, top, right]] - strong.position
        peaks.append(Peak(start, centre, end, evidence))

    top = int(depth.argmax())
    # Only a companion's strong lines count: its first two, if they are alike.
    ions = [table.ions[ion] for ion in COMPANIONS.get(strong.ion, ())[:2]]
    supporters = [line for lines in ions for line in lines[:2] if 3 * line.strength > lines[0].strength]
    support = sum(_supports(features, position + line.position - strong.position, depth, top) for line in supporters)
    return Candidate(
        strong,
        weak,
        low,
        high,
        float(depth[top]),
        (first, stop),
        peaks,
        math.log(0.7 / crowd) + _SUPPORT * min(support, 2),
    )


def _shift(position: np.ndarray, template: np.ndarray, seen: np.ndarray, variance: np.ndarray) -> tuple[float, float]:
    """How far ``seen`` lies from ``template``, by fitting it and its slope, with the error for independent pixels."""
    slope = np.zeros(len(template))
    slope[1:-1] = (template[2:] - template[:-2]) / (position[2:] - position[:-2])
    basis = np.array([template, -slope]) / np.sqrt(variance)
    (tt, ts), (_, ss) = (basis @ basis.T).tolist()
    on_template, on_slope = (basis @ (seen / np.sqrt(variance))).tolist()
    determinant = tt * ss - ts * ts
    amplitude = (ss * on_template - ts * on_slope) / determinant if determinant > 0 else 0
    if amplitude <= 0.1:
        return 0.0, 1e3
    return (tt * on_slope - ts * on_template) / determinant / amplitude, math.sqrt(tt / determinant) / amplitude


def _supports(features: Features, position: np.ndarray, depth: np.ndarray, top: int) -> bool:
    """Whether another ion's line, at ``position``, peaks where the feature is near its deepest, and is no deeper."""
    if features.at(features.ratio, position[top : top + 1], 0)[0] < _SUPPORT_SIGMAS:
        return False
    other = features.at(features.depth, position, 0)
    return bool(
        depth[other.argmax()] > 0.8 * depth[top]
        and other.max() < 1.2 * depth[top]
        and max(other[0], other[-1]) < 0.6 * other.max()
    )
