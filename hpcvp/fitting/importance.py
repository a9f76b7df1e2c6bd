"""The exact posterior of one cloud under flat priors, by importance sampling.

A saturated line's posterior is a long curved ridge in (log N, b). We walk along it, fitting everything else
at each log N; the fits make a proposal that is close to the posterior itself; and quasi-random samples from
it, weighted by the real likelihood, correct what is left. Where a few probes show that χ² is quadratic and
no bound is near, the Gaussian is the answer already.

The cloud's v, b and log N must be the last three free parameters, in that order.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.intervals import PERCENTILES
from hpcvp.fitting.likelihood import LOWER, UPPER, Problem, Workspace, evaluate
from hpcvp.fitting.solver import Effort, factorise, invert, minimise
from hpcvp.jit import helper, inlined
from hpcvp.physics.scene import Scene

MEAN, DEVIATION, LOW, MEDIAN, HIGH = range(5)
# χ² two σ out must be within this of 4, which bounds the shift of a percentile by about 0.09σ.
_QUADRATIC_SLACK = 0.45
_CLEAR_OF_BOUND_SIGMAS = 3.3
_NODES = 96
# The walk ends where the posterior has fallen by this many e-folds.
_RIDGE_DEPTH = 7.0
_LONGEST_STRIDE_DEX = 0.2
# The logistic distribution of this scale covers a unit Gaussian with little waste and heavier tails.
_LOGISTIC_SCALE = 0.62
_ROUND, _MOST_SAMPLES = 16, 4096
#: Sampling stops at this effective sample size, and a posterior that cannot reach a third of it is flagged.
WANTED_SAMPLES = 150
#: A sample's weight may be off by a few per cent, so its model may be this many times less exact than a fit's.
SAMPLING_SLACK = 6.0
_BINS = 240


class Sampler(NamedTuple):
    """Working space, and the result: ``summary`` has rows v, b, log N and columns MEAN ... HIGH."""

    points: np.ndarray
    centres: np.ndarray  # (node, parameter)
    factors: np.ndarray  # each node's conditional Cholesky factor
    heights: np.ndarray  # ln of the marginal posterior of log N at each node
    cumulative: np.ndarray
    offset: np.ndarray
    owners: np.ndarray
    samples: np.ndarray  # (v, b, log N, weight) of each
    histogram: np.ndarray
    summary: np.ndarray


@functools.cache
def _points(n: int) -> np.ndarray:
    """Points in the unit cube: Halton's for log N, b and v, and seeded random ones for anything else."""
    points = np.random.default_rng(0).random((_MOST_SAMPLES, n))
    for axis, base in enumerate((2, 3, 5)):
        digits = np.arange(_MOST_SAMPLES)[:, None] // base ** np.arange(13) % base
        half_cell = 0.5 * base ** -np.ceil(np.log(4 * _ROUND) / np.log(base) - 1e-9)
        points[:, axis] = np.clip((digits @ float(base) ** -np.arange(1, 14) + half_cell) % 1, 1e-4, 1 - 1e-4)
    return points


def build_sampler(n: int) -> Sampler:
    """Room for n free parameters."""
    return Sampler(
        points=_points(n),
        centres=np.zeros((_NODES, n)),
        factors=np.zeros(_NODES * n * n),
        heights=np.zeros(_NODES),
        cumulative=np.zeros(_NODES),
        offset=np.zeros(n),
        owners=np.zeros(n, np.int64),
        samples=np.zeros((_MOST_SAMPLES, 4)),
        histogram=np.zeros(_BINS),
        summary=np.zeros((3, 5)),
    )


@inlined
def _assign(problem: Problem, theta: np.ndarray, values: np.ndarray, n: int) -> None:
    for place in range(len(theta)):
        if 0 <= problem.slot[place] < n:
            theta[place] = values[problem.slot[place]]


@helper
def gaussian_summary(work: Workspace, theta: np.ndarray, n: int, summary: np.ndarray) -> None:
    """The summary that the covariance at the solution implies."""
    for label in range(3):
        i = n - 3 + label
        value, error = theta[work.state[i]["owner"]], math.sqrt(work.covariance[i * n + i])
        summary[label, MEAN], summary[label, MEDIAN], summary[label, DEVIATION] = value, value, error
        summary[label, LOW], summary[label, HIGH] = value - error, value + error


@helper
def _is_gaussian(
    scene: Scene, problem: Problem, work: Workspace, sampler: Sampler, theta: np.ndarray, chi2: float, tolerance: float
) -> bool:
    n, best = len(sampler.owners), sampler.centres[_NODES // 2]
    for i in range(n - 3, n):
        limits = problem.limits[sampler.owners[i]]
        room = min(best[i] - limits[LOWER], limits[UPPER] - best[i])
        if room < _CLEAR_OF_BOUND_SIGMAS * math.sqrt(work.covariance[i * n + i]):
            return False
    for probe in range(4):
        i = n - 1 - probe // 2
        length = (2.0 if probe % 2 else -2.0) / math.sqrt(work.covariance[i * n + i])
        for j in range(n):
            sampler.offset[j] = best[j] + length * work.covariance[i * n + j]
        _assign(problem, theta, sampler.offset, n)
        if not abs(evaluate(scene, problem, work, theta, np.int64(0), tolerance) - chi2 - 4) < _QUADRATIC_SLACK:
            return False
    return True


@helper
def _walk_ridge(
    scene: Scene, problem: Problem, work: Workspace, sampler: Sampler, theta: np.ndarray, tolerance: float
) -> tuple[int, int]:
    """Fit the other parameters at a row of log N on both sides of the best fit. Returns the first and last node."""
    n, middle, centres, heights = len(sampler.owners), _NODES // 2, sampler.centres, sampler.heights
    m, slope = n - 1, sampler.offset
    limits, variance = problem.limits[sampler.owners[m]], work.covariance[m * n + m]
    first, last, peak = middle, middle, -math.inf
    for direction in (1, -1):
        node, stride = middle, min(0.8 * math.sqrt(variance), 0.5 * _LONGEST_STRIDE_DEX)
        for j in range(n):
            slope[j] = work.covariance[m * n + j] / variance
        for count in range(middle):
            if count > 0:
                room = (limits[UPPER] if direction > 0 else limits[LOWER]) - centres[node, m]
                if abs(room) < 1e-9 or heights[node] < peak - _RIDGE_DEPTH:
                    break
                move = room if abs(room) < 1.3 * stride else direction * stride
                for j in range(n):
                    centres[node + direction, j] = centres[node, j] + move * slope[j]
                node += direction
            elif direction < 0:
                continue
            _assign(problem, theta, centres[node], n)
            heights[node] = -0.5 * minimise(scene, problem, work, theta, m, tolerance, Effort(4, 0.1, math.inf))[0]
            factorise(problem, work, m, sampler.factors, node * n * n)
            for j in range(m):
                centres[node, j] = theta[sampler.owners[j]]
                heights[node] -= math.log(sampler.factors[node * n * n + j * m + j])
            peak, first, last = max(peak, heights[node]), min(first, node), max(last, node)
            if count > 0:
                before = node - direction
                for j in range(n):
                    slope[j] = (centres[node, j] - centres[before, j]) / (centres[node, m] - centres[before, m])
                change = abs(heights[node] - heights[before])
                stride = min(stride * (1.5 if change < 0.8 else 0.7 if change > 3 else 1.0), _LONGEST_STRIDE_DEX)
    for node in range(first, last + 1):
        heights[node] -= peak
    return first, last


@helper
def _draw(problem: Problem, sampler: Sampler, number: int, first: int, last: int) -> float:
    """Put one sample of the proposal into ``sampler.offset``, and return 1/(its density), up to a constant."""
    n, point, centres, values = len(sampler.owners), sampler.points[number], sampler.centres, sampler.offset
    m, node = n - 1, first
    wanted = point[0] * sampler.cumulative[last]
    while sampler.cumulative[node + 1] < wanted:
        node += 1
    # Between two nodes the density of log N is a straight line.
    left, right = math.exp(sampler.heights[node]), math.exp(sampler.heights[node + 1])
    share = (wanted - sampler.cumulative[node]) / (sampler.cumulative[node + 1] - sampler.cumulative[node])
    density = math.sqrt(left * left + share * (right * right - left * left))
    along = share * (left + right) / (left + density)
    at, volume = (node + (along > 0.5)) * n * n, 1 / density
    for i in range(m - 1, -1, -1):
        pull = 0.0
        for j in range(i + 1, m):
            pull += sampler.factors[at + j * m + i] * values[j]
        centre = centres[node, i] + along * (centres[node + 1, i] - centres[node, i])
        middle, scale = (
            centre - pull / sampler.factors[at + i * m + i],
            _LOGISTIC_SCALE / sampler.factors[at + i * m + i],
        )
        lower, upper = problem.limits[sampler.owners[i], LOWER], problem.limits[sampler.owners[i], UPPER]
        middle = min(max(middle, lower), upper)
        below = 1 / (1 + math.exp((middle - lower) / scale)) if middle - lower < 12 * scale else 0.0
        above = 1 / (1 + math.exp((upper - middle) / scale)) if upper - middle < 12 * scale else 0.0
        p = below + point[m - i] * (1 - below - above)
        values[i] = min(max(middle + scale * math.log(p / (1 - p)), lower), upper) - centre
        volume *= scale * (1 - below - above) / (p * (1 - p))
    values[m] = 0
    for i in range(n):
        values[i] += centres[node, i] + along * (centres[node + 1, i] - centres[node, i])
    return volume


@helper
def _summarise(sampler: Sampler, count: int, mass: float) -> None:
    samples, histogram, summary = sampler.samples, sampler.histogram, sampler.summary
    for label in range(3):
        mean = variance = 0.0
        for number in range(count):
            mean += samples[number, 3] * samples[number, label] / mass
        for number in range(count):
            variance += samples[number, 3] * (samples[number, label] - mean) ** 2 / mass
        # By Cantelli's inequality the percentiles lie within 2.4 deviations of the mean.
        deviation = math.sqrt(variance)
        start, size = mean - 2.5 * deviation, 5 * deviation / _BINS + 1e-300
        for cell in range(_BINS):
            histogram[cell] = 0
        for number in range(count):
            histogram[int(min(max((samples[number, label] - start) / size, 0), _BINS - 1))] += samples[number, 3] / mass
        summary[label, MEAN], summary[label, DEVIATION] = mean, deviation
        cell, below = 0, 0.0
        for k in range(3):
            while cell < _BINS - 1 and below + histogram[cell] < PERCENTILES[k] / 100:
                below += histogram[cell]
                cell += 1
            summary[label, LOW + k] = start + size * (cell + (PERCENTILES[k] / 100 - below) / histogram[cell])


@helper
def sample_posterior(
    scene: Scene, problem: Problem, work: Workspace, sampler: Sampler, theta: np.ndarray, chi2: float, tolerance: float
) -> tuple[float, float]:
    """Fill ``sampler.summary``, given that ``minimise`` has just left ``theta`` at ``chi2``. Spoils ``theta``.

    Returns the effective sample size (infinite for the Gaussian form), and the highest log N at which the
    posterior is still within 2σ of its peak.
    """
    n, centres = len(sampler.owners), sampler.centres
    invert(problem, work, n)
    gaussian_summary(work, theta, n, sampler.summary)
    for i in range(n):
        sampler.owners[i] = work.state[i]["owner"]
        centres[_NODES // 2, i] = theta[sampler.owners[i]]
    if _is_gaussian(scene, problem, work, sampler, theta, chi2, tolerance):
        return math.inf, sampler.summary[2, MEAN] + 2 * sampler.summary[2, DEVIATION]

    first, last = _walk_ridge(scene, problem, work, sampler, theta, tolerance)
    sampler.cumulative[first], highest = 0.0, centres[first, n - 1]
    for node in range(first, last):
        area = math.exp(sampler.heights[node]) + math.exp(sampler.heights[node + 1])
        sampler.cumulative[node + 1] = sampler.cumulative[node] + area * (
            centres[node + 1, n - 1] - centres[node, n - 1]
        )
        if sampler.heights[node + 1] > -2:
            highest = centres[node + 1, n - 1]
    if not sampler.cumulative[last] > 0:
        return 0.0, highest
    count, mass, square, unit = 0, 0.0, 0.0, 0.0
    while count < _MOST_SAMPLES and (count % _ROUND or not mass * mass > WANTED_SAMPLES * square):
        volume = _draw(problem, sampler, count, first, last)
        _assign(problem, theta, sampler.offset, n)
        found = evaluate(scene, problem, work, theta, np.int64(0), SAMPLING_SLACK * tolerance)
        unit = unit or volume
        weight = volume / unit * math.exp(min(0.5 * (chi2 - found), 100.0))
        for label in range(3):
            sampler.samples[count, label] = sampler.offset[n - 3 + label]
        sampler.samples[count, 3] = weight
        count, mass, square = count + 1, mass + weight, square + weight * weight
    if not square > 0:
        return 0.0, highest
    _summarise(sampler, count, mass)
    return mass * mass / square, highest
