"""One cloud in each of many doublets: score a network's proposal, refine it, or sample its posterior."""

import math
from typing import NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.fitting import criteria, likelihood, verdicts
from hpcvp.fitting.importance import (
    DEVIATION,
    HIGH,
    LOW,
    MEAN,
    MEDIAN,
    WANTED_SAMPLES,
    Sampler,
    build_sampler,
    gaussian_summary,
    sample_posterior,
)
from hpcvp.fitting.likelihood import FIXED, LOWER, UPPER, Problem, Workspace, evaluate, line_strength, upper_limit
from hpcvp.fitting.solver import Effort, invert, minimise
from hpcvp.fitting.verdicts import POOR_SIGMAS, UNBOUNDED_DEX, UNRESOLVED_FWHM_KMS, WIDE_B, WIDE_LOGN
from hpcvp.jit import helper, inlined, kernel
from hpcvp.physics.atomic import C_KMS, Transition
from hpcvp.physics.detection import (
    BLUE_SIGMA,
    RED_SIGMA,
    Finder,
    build_finder,
    continuum_level,
    filter_row,
    find_doublet,
    take_pixels,
)
from hpcvp.physics.instrument import lsf_sigma_kms
from hpcvp.physics.lanes import WIDTH, greatest, load, padded, root, store, total, where_positive, zeros
from hpcvp.physics.scene import COLUMN, B, Scene, V, doublet_scene, pack

METHODS = ("network", "fit", "posterior")
_NETWORK, _FIT, _POSTERIOR = range(3)
#: Rows of a result's ``estimate``. Its columns are the value, its error, and the 16th and 84th percentiles.
ESTIMATED = ("v", "b", "logn")
SCORES = np.dtype(
    [(name, float) for name in ("chi2", "ew_rest", "ew_rest_err", "snr")] + [("dof", int), ("flags", int)]
)

_PLACES = (V, B, COLUMN)
_LEAST_PIXELS = 8
# A fit lies clearly outside the prior when leaving it lowers χ² by this: 3.3σ.
_CLEARLY_OUTSIDE = 11.0
# Below this gain in χ² over no line at all, an undetected doublet has only an upper limit.
_LEAST_EVIDENCE = 12.0
# A second cloud is tried where the filtered residuals reach this, in the absorbing region or outside it.
_SUSPECT_INSIDE, _SUSPECT_OUTSIDE, _SUSPECT_CHI2_SIGMAS = 2.7, 4.5, 2.5

_chi2_sigmas, _penalty = inlined(verdicts.chi2_sigmas), inlined(criteria.spic_penalty)
_tolerance_for, _is_unresolved = inlined(likelihood.tolerance_for), inlined(verdicts.is_unresolved)


class _Context(NamedTuple):
    scene: Scene
    boxed: Problem  # within the model's prior
    wide: Problem
    work: Workspace
    sampler: Sampler
    finder: Finder
    thetas: np.ndarray  # three parameter vectors with room for two clouds
    method: int
    has_box: bool
    angstroms_per_kms: float


@helper
def _load_row(context: _Context, flux: np.ndarray, error: np.ndarray) -> tuple[int, int, float]:
    """Returns the number of valid pixels in each member, and the noise of the continuum."""
    finder, problem, blue, red, noise = context.finder, context.wide, 0, 0, 0.0
    for member in range(2):
        take_pixels(finder, member, flux[member], error[member])
        at, valid = member * finder.depth.shape[1] + finder.margin, zeros()
        for pixel in range(0, finder.pixels, WIDTH):
            variance, place = load(finder.variance, at + pixel), member * finder.pixels + pixel
            store(problem.flux, place, 1.0 - load(finder.depth, at + pixel))
            store(problem.weight, place, where_positive(variance, 1.0 / root(greatest(variance, 1e-37))))
            valid += where_positive(variance, zeros() + 1.0)
        blue, red = red, int(total(valid))
        noise = noise or continuum_level(finder, member, np.int64(0), np.int64(0))[0]
    return blue, red, noise


@helper
def _misfit(context: _Context, chi2: float, dof: int) -> float:
    """The σ by which the χ² just evaluated is too high, over the whole row or in the absorbing region."""
    finder, local, count = context.finder, 0.0, 0
    for pixel in range(finder.bounds[0], finder.bounds[1]):
        if finder.inside[pixel]:
            for place in (pixel, finder.pixels + pixel):
                local += context.work.residual[place] ** 2
                count += context.wide.weight[place] > 0
    return max(_chi2_sigmas(chi2, dof), _chi2_sigmas(local, count))


@helper
def _guess_from_pixels(context: _Context, theta: np.ndarray) -> None:
    """A start for data that the network does not know, from the strongest feature's area and depth."""
    finder, scene, peak, best = context.finder, context.scene, 0, -math.inf
    for pixel in range(finder.pixels):
        joint = finder.significance[0, pixel] + finder.significance[1, pixel] + 1e6 * finder.inside[pixel]
        if joint > best:
            peak, best = pixel, joint
    member = int(finder.significance[0, peak] <= 0)
    depth, area, moment, deepest = finder.depth[member, finder.margin :], 1e-3, 0.0, 0.01
    for direction in (-1, 1):
        pixel = peak + (direction > 0)
        while 0 <= pixel < finder.pixels and finder.significance[member, pixel] > 1:
            area += depth[pixel] * scene.width[pixel]
            moment += depth[pixel] * scene.width[pixel] * (scene.position[pixel] - scene.position[peak])
            deepest, pixel = max(deepest, depth[pixel]), pixel + direction
    area, deepest = max(area, 1e-3), min(deepest, 0.98)
    theta[scene.head + V] = scene.position[peak] + moment / area - context.scene.lines[0]["position"]
    theta[scene.head + B] = max(0.4 * area / deepest, 2.0)
    theta[scene.head + COLUMN] = math.log10(-math.log(1 - deepest) * area / deepest / scene.lines[0]["opacity"] / 1.77)


@inlined
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for place in range(len(source)):
        target[place] = source[place]


@helper
def _refine(context: _Context, theta: np.ndarray, dof: int, tolerance: float) -> tuple[float, int, bool]:
    """Least squares from ``theta``. Returns χ², flags, and whether the fit left the model's prior."""
    scene, work, head, three = context.scene, context.work, context.scene.head, np.int64(3)
    other, effort = context.thetas[1, : len(theta)], Effort(100, 0.003, math.inf)
    chi2, converged = minimise(scene, context.boxed, work, theta, three, tolerance, effort)
    poor = not _misfit(context, evaluate(scene, context.wide, work, theta, np.int64(0), tolerance), dof) < POOR_SIGMAS
    pressed = False
    for place in _PLACES:
        pressed |= (
            not context.boxed.limits[head + place, LOWER]
            < theta[head + place]
            < context.boxed.limits[head + place, UPPER]
        )
    left, found = not context.has_box, 0
    if poor or pressed:
        saturated = theta[head + COLUMN] >= context.boxed.limits[head + COLUMN, UPPER]
        unresolved = theta[head + B] <= context.boxed.limits[head + B, LOWER]
        free, best = math.inf, context.thetas[2, : len(theta)]
        for attempt in range(1 + poor):
            _copy(theta, other)
            if attempt:
                _guess_from_pixels(context, other)
            reached = minimise(scene, context.wide, work, other, three, tolerance, effort)[0]
            if reached < free:
                free = reached
                _copy(other, best)
        if context.has_box and chi2 - free > _CLEARLY_OUTSIDE:
            left, found = True, flags.OUTSIDE_MODEL
        # A least-squares value stays at the prior's edge only where a flag will say so.
        left |= context.method == _FIT and not (saturated or unresolved)
        if left and free < math.inf:
            _copy(best, theta)
        chi2, converged = minimise(
            scene, context.wide if left else context.boxed, work, theta, three, tolerance, effort
        )
        poor = (
            not _misfit(context, evaluate(scene, context.wide, work, theta, np.int64(0), tolerance), dof) < POOR_SIGMAS
        )
    return chi2, found | flags.POOR_FIT * poor | flags.NOT_CONVERGED * (not converged), left


@helper
def _prefers_two_clouds(context: _Context, theta: np.ndarray, dof: int, tolerance: float) -> bool:
    """Whether SpIC prefers a second cloud to the best single one, ``theta``. Spoils the finder's depths."""
    scene, finder, problem, head = context.scene, context.finder, context.wide, context.scene.head
    chi2 = evaluate(scene, problem, context.work, theta, np.int64(0), tolerance)
    for member in range(2):
        depth, model = finder.depth[member, finder.margin :], scene.depth[member * finder.pixels :]
        variance = finder.variance[member, finder.margin :]
        for pixel in range(finder.pixels):
            depth[pixel] = depth[pixel] - model[pixel] if variance[pixel] > 0 else np.float32(0)
        filter_row(finder, member)
    peak, excess = 0, -math.inf
    for pixel in range(finder.pixels):
        joint = 0.894 * finder.significance[0, pixel] + 0.447 * finder.significance[1, pixel]  # strengths 2 : 1
        joint -= _SUSPECT_INSIDE if finder.inside[pixel] else _SUSPECT_OUTSIDE
        if joint > excess:
            peak, excess = pixel, joint
    if excess < 0 and _misfit(context, chi2, dof) < _SUSPECT_CHI2_SIGMAS:
        return False

    single = chi2 + _penalty(3.0, line_strength(scene, problem.weight, theta, head + COLUMN, tolerance)[0], 0.5)
    pair, second = context.thetas[1], head + scene.stride
    for attempt in range(1 + (excess > 0 or finder.inside[peak])):
        _copy(theta, pair)
        _copy(theta[head:], pair[second:])
        if attempt == 0:  # split it
            for cloud, side in ((head, -0.5), (second, 0.5)):
                pair[cloud + V] += side * theta[head + B]
                pair[cloud + B] *= 0.7
                pair[cloud + COLUMN] -= 0.3
        else:  # add one where most is missing
            pair[second + V], pair[second + B] = scene.position[peak] - scene.lines[0]["position"], 1.5 * scene.sigma[0]
            tau = max(2 * finder.depth[0, finder.margin + peak], 0.01)
            pair[second + COLUMN] = math.log10(tau * pair[second + B] / scene.lines[0]["opacity"])
        value = minimise(scene, problem, context.work, pair, np.int64(6), tolerance, Effort(25, 0.05, chi2 - 6))[0]
        for cloud in (head, second):
            value += _penalty(3.0, line_strength(scene, problem.weight, pair, cloud + COLUMN, tolerance)[0], 0.5)
        if value < single:
            return True
    return False


@helper
def _estimate(context: _Context, theta: np.ndarray, dof: int, tolerance: float) -> tuple[float, int]:
    """Fill the sampler's summary by least squares or from the posterior. Returns the least χ², and flags."""
    scene, summary, head = context.scene, context.sampler.summary, context.scene.head
    chi2, found, left = _refine(context, theta, dof, tolerance)
    problem, spare = context.wide if left else context.boxed, context.thetas[2, : len(theta)]
    if not chi2 < math.inf:
        return chi2, found
    if context.method == _FIT:
        invert(problem, context.work, np.int64(3))
        gaussian_summary(context.work, theta, np.int64(3), summary)
        highest = summary[2, MEAN] + 2 * summary[2, DEVIATION]
    else:
        _copy(theta, spare)
        samples, highest = sample_posterior(scene, problem, context.work, context.sampler, spare, chi2, tolerance)
        found |= flags.NOT_CONVERGED * (samples < WANTED_SAMPLES / 3)
        for label in range(3 * left):  # under a wide prior a long thin tail can drag the mean far away
            summary[label, MEAN] = summary[label, MEDIAN]
    is_open = highest >= problem.limits[head + COLUMN, UPPER] - 1e-6 or (
        left and highest > summary[2, MEAN] + UNBOUNDED_DEX
    )
    is_dark = theta[head + COLUMN] + math.log10(scene.lines[0]["opacity"] / theta[head + B]) > 0
    found |= flags.LOWER_LIMIT * (is_open and is_dark)
    found |= flags.UNRESOLVED * _is_unresolved(summary[1, LOW], summary[1, DEVIATION], problem.limits[head + B, LOWER])
    return chi2, found | flags.MULTIPLE * _prefers_two_clouds(context, theta, dof, tolerance)


@helper
def _equivalent_width(context: _Context, v: float, score: np.void) -> None:
    """Of the blue member, over its absorbing regions or else around ``v``. The model fills missing pixels."""
    scene, finder, problem = context.scene, context.finder, context.wide
    anywhere, width, variance = finder.bounds[1] > 0, 0.0, 0.0
    centre, reach = scene.lines[0]["position"] + v, 3 * scene.sigma[0] + 10
    for pixel in range(finder.bounds[0], finder.bounds[1] if anywhere else finder.pixels):
        if finder.inside[pixel] if anywhere else abs(scene.position[pixel] - centre) < reach:
            valid = problem.weight[pixel] > 0
            width += scene.width[pixel] * (1 - problem.flux[pixel] if valid else scene.depth[pixel])
            variance += (scene.width[pixel] / problem.weight[pixel]) ** 2 if valid else 0.0
    if variance > 0:
        score["ew_rest"], score["ew_rest_err"] = (
            width * context.angstroms_per_kms,
            math.sqrt(variance) * context.angstroms_per_kms,
        )


@kernel
def _measure(
    context: _Context,
    flux: np.ndarray,
    error: np.ndarray,
    proposal: np.ndarray,
    estimate: np.ndarray,
    scores: np.ndarray,
) -> None:
    scene, summary, head = context.scene, context.sampler.summary, context.scene.head
    theta, limits = context.thetas[0, : head + scene.stride], context.boxed.limits
    for row in range(len(flux)):
        score = scores[row]
        blue, red, noise = _load_row(context, flux[row], error[row])
        if blue + red < _LEAST_PIXELS:
            score["flags"] = flags.NO_DATA
            continue
        found, dof, tolerance = (
            flags.MISSING_PIXELS * (blue + red < 2 * context.finder.pixels),
            blue + red - 3,
            _tolerance_for(noise),
        )
        detected = find_doublet(context.finder, BLUE_SIGMA, RED_SIGMA if red else 0.0)
        for label in range(3):
            value, low, high = proposal[row, label, 0], proposal[row, label, 1], proposal[row, label, 2]
            summary[label, MEAN], summary[label, DEVIATION] = value, 0.5 * (high - low)
            summary[label, LOW], summary[label, HIGH] = low, high
            theta[head + _PLACES[label]] = value if abs(value) < math.inf else limits[head + _PLACES[label], LOWER]
        least = math.inf
        if context.method != _NETWORK:
            least, more = _estimate(context, theta, dof, tolerance)
            found |= more
        for label in range(3):
            place = head + _PLACES[label]
            theta[place] = min(
                context.wide.limits[place, UPPER], max(context.wide.limits[place, LOWER], summary[label, MEAN])
            )
        chi2 = evaluate(scene, context.wide, context.work, theta, np.int64(0), tolerance)
        if not (chi2 < math.inf and abs(summary[2, MEAN]) < math.inf):
            score["flags"] = found | flags.NOT_CONVERGED
            continue
        if context.method == _NETWORK:
            # The network knows only its prior, so what it cannot reproduce is taken to lie outside it.
            found |= (flags.POOR_FIT | flags.OUTSIDE_MODEL) * (_misfit(context, chi2, dof) > POOR_SIGMAS)
            margin = summary[2, DEVIATION] if summary[2, DEVIATION] > 0 else 0.1
            found |= flags.LOWER_LIMIT * (summary[2, MEAN] + 2 * margin > limits[head + COLUMN, UPPER])
            found |= flags.UNRESOLVED * _is_unresolved(summary[1, LOW], summary[1, DEVIATION], limits[head + B, LOWER])
        _equivalent_width(context, theta[head + V], score)
        for label in range(3):
            for column, source in enumerate((MEAN, DEVIATION, LOW, HIGH)):
                estimate[row, label, column] = summary[label, source]
        if not detected:
            found |= flags.NOT_DETECTED
            theta[head + V], theta[head + B], theta[head + COLUMN] = 0.0, 2 * scene.sigma[0], WIDE_LOGN[0]
            empty = evaluate(scene, context.wide, context.work, theta, np.int64(0), tolerance)
            if empty - min(least, chi2) < _LEAST_EVIDENCE:
                for label in range(3):
                    for column in range(4):
                        estimate[row, label, column] = math.nan
                limit = upper_limit(scene, context.wide, context.work, theta, head + COLUMN, tolerance)
                found &= flags.NOT_DETECTED | flags.MISSING_PIXELS | flags.POOR_FIT
                found |= flags.NO_DATA if math.isnan(limit) else flags.UPPER_LIMIT
                estimate[row, 2, 0], chi2, dof = limit, empty, dof + 3
        score["chi2"], score["dof"], score["snr"], score["flags"] = chi2, dof, 1 / noise, found


def blank_results(count: int) -> tuple[np.ndarray, np.ndarray]:
    """``estimate`` (count, 3, 4) and SCORES of rows that have no data."""
    return np.full((count, 3, 4), np.nan), np.full(count, np.array((np.nan,) * 4 + (0, flags.NO_DATA), SCORES))


class SingleCloudFitter:
    """Measures doublets on one grid at one resolution.

    ``box`` is the prior's (low, high) of v, b and log N, or None for the wide prior.
    """

    def __init__(
        self,
        doublet: tuple[Transition, Transition],
        velocity: np.ndarray,
        resolution: float,
        method: str,
        box: np.ndarray | None,
    ) -> None:
        scene = doublet_scene(doublet, velocity, resolution, max_clouds=2)
        theta = pack(scene, np.zeros((2, scene.stride)))
        places = scene.head + np.array([0, scene.stride])[:, None] + _PLACES
        slot, limits = np.full(len(theta), FIXED), np.zeros((len(theta), len(likelihood.LIMITS)))
        slot[places] = np.arange(6).reshape(2, 3)
        limits[places, :2] = np.array([velocity[[0, -1]], WIDE_B, WIDE_LOGN])
        pixels = 2 * len(velocity)
        wide = Problem(padded(pixels), padded(pixels), likelihood.whole_segments(scene), slot, limits)
        boxed = wide._replace(limits=limits.copy())
        if box is not None:
            boxed.limits[places, :2] = box
        self._unresolved = C_KMS / resolution > UNRESOLVED_FWHM_KMS
        self._context = _Context(
            scene,
            boxed,
            wide,
            likelihood.build_workspace(scene, max_clouds=2),
            build_sampler(3),
            build_finder(len(velocity), float(lsf_sigma_kms(resolution) / np.median(scene.width))),
            np.tile(theta, (3, 1)),
            METHODS.index(method),
            box is not None,
            doublet[0].wavelength / C_KMS,
        )

    def __call__(self, flux: np.ndarray, error: np.ndarray, proposal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``estimate`` (n, 3, 4) and SCORES, from a ``proposal`` (n, 3, 3) whose rows are in ESTIMATED's order."""
        estimate, scores = blank_results(len(flux))
        _measure(self._context, flux, error, np.ascontiguousarray(proposal), estimate, scores)
        if self._unresolved:
            scores["flags"][np.isfinite(estimate[:, 1, 0])] |= flags.UNRESOLVED
        return estimate, scores
