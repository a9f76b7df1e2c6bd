"""χ² of a scene against data, with its gradient and normal matrix.

The model of a segment is (1 + Σ c_k·x^k)·(1 − (1 − zero)·depth), with x from −1 to 1 across the segment.
"""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.jit import helper, inlined
from hpcvp.physics.forward import EVERY_COLUMN, LN10, differentiate, render
from hpcvp.physics.lanes import WIDTH, Lanes, leading, load, padded, store, total, widen, zeros
from hpcvp.physics.scene import (
    ABSENT,
    ALPHA,
    COLUMN,
    CONTINUUM,
    CONTINUUM_TERMS,
    PER_SEGMENT,
    SHIFT,
    THERMAL,
    TOLERANCE,
    ZERO,
    B,
    Scene,
    V,
)

FIXED = -1
LOWER, UPPER, STIFFNESS = LIMITS = range(3)
#: Optical depths below this share of the noise are left out of fits: they move χ² by about 0.02.
TOLERANCE_PER_NOISE = 0.003
_LOOSEST_TOLERANCE = 3e-4


class Problem(NamedTuple):
    """Data, and what may vary to fit them.

    ``slot`` gives each element of theta its place among the free parameters, or FIXED. Elements that share
    a slot are tied, and move by equal steps. A solver asked for n parameters also holds slots ≥ n still.

    The prior adds STIFFNESS·θ² to χ² for a parameter of the calibration, and for each cloud −2 ln of the density
    of its b and its columns, over that density's peak.
    """

    flux: np.ndarray  # padded float32, finite everywhere
    weight: np.ndarray  # 1/σ, and 0 for a missing pixel
    spans: np.ndarray  # rows of (segment, first pixel, stop), ascending: the pixels that count
    slot: np.ndarray
    limits: np.ndarray  # a row of LIMITS for each element of theta
    population: np.ndarray = np.empty((2, 0))  # see ``fitting.population``; empty for a flat prior


class Workspace(NamedTuple):
    """Scratch arrays for the likelihood and the solver. Matrices are flat, with rows as long as the fit's n."""

    residual: np.ndarray  # (data − model)/σ
    response: np.ndarray  # ∂(model/σ)/∂depth
    slopes: np.ndarray
    jacobian: np.ndarray  # (slot, pixel), valid within each slot's ``extent``
    extent: np.ndarray
    normal: np.ndarray  # lower triangle of JᵀJ at the last evaluation
    gradient: np.ndarray  # Jᵀ·residual
    curvature: np.ndarray  # JᵀJ at the solution
    factor: np.ndarray
    covariance: np.ndarray
    state: np.ndarray  # the solver's record of each free parameter
    step: np.ndarray
    trial: np.ndarray


STATE = np.dtype(
    [("owner", np.int64), ("held", np.int64)]
    + [(name, np.float64) for name in ("gradient", "knee", "chain", "scale", "down", "up")]
)


def build_workspace(scene: Scene, *, max_clouds: int) -> Workspace:
    """Room to fit up to ``max_clouds`` clouds. What a fit does not touch takes no memory."""
    pixels, most = len(scene.position), scene.head + max_clouds * scene.stride
    return Workspace(
        residual=padded(pixels),
        response=padded(pixels),
        slopes=padded((3, pixels)),
        jacobian=np.empty((most, pixels + 2 * WIDTH), np.float32),
        extent=np.empty((most, 2), np.int64),
        normal=np.empty(most * most),
        gradient=np.empty(most),
        curvature=np.empty(most * most),
        factor=np.empty(most * most),
        covariance=np.empty(most * most),
        state=np.empty(most, STATE),
        step=np.empty(most),
        trial=np.empty(most),
    )


def whole_segments(scene: Scene) -> np.ndarray:
    """Spans that cover every pixel."""
    return np.column_stack([np.arange(len(scene.segments)), scene.segments["first"], scene.segments["stop"]])


def tolerance_for(noise: float) -> float:
    """How exact the forward model must be for data with this noise."""
    return min(max(TOLERANCE_PER_NOISE * noise, TOLERANCE), _LOOSEST_TOLERANCE)


@inlined
def _open_column(work: Workspace, slot: int, first: int, stop: int) -> int:
    """Stretch a slot's column of the Jacobian over [first, stop) with zeros. Returns where the column starts."""
    low, high, at = work.extent[slot, 0], work.extent[slot, 1], slot * work.jacobian.shape[1]
    if low >= high:
        low = high = first
    for pixel in range(first, low):
        work.jacobian[slot, np.uint64(pixel)] = 0
    for pixel in range(high, stop + WIDTH, WIDTH):
        store(work.jacobian, at + pixel, 0.0)
    work.extent[slot, 0], work.extent[slot, 1] = min(low, first), max(high, stop)
    return at


@helper
def _add_slope(work: Workspace, slot: int, n: int, plane: int, factor: float, first: int, stop: int) -> None:
    if 0 <= slot < n:
        at, source = _open_column(work, slot, first, stop), plane * work.slopes.shape[1]
        for pixel in range(first, stop, WIDTH):
            slope = leading(load(work.slopes, source + pixel) * load(work.response, pixel), stop - pixel)
            store(work.jacobian, at + pixel, load(work.jacobian, at + pixel) + factor * slope)


@inlined
def _dot(left: np.ndarray, left_at: int, right: np.ndarray, right_at: int, first: int, stop: int) -> float:
    summed = widen(zeros())
    for pixel in range(first, stop, WIDTH):
        summed += widen(load(left, left_at + pixel)) * widen(load(right, right_at + pixel))
    return total(summed)


@inlined
def continuum(theta: np.ndarray, at: int, x: Lanes) -> Lanes:
    level = zeros()
    for term in range(CONTINUUM_TERMS - 1, -1, -1):
        level = level * x + theta[at + CONTINUUM + term]
    return level + 1.0


@helper
def _add_calibration(
    scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, n: int, at: int, first: int, stop: int
) -> None:
    """The Jacobian's columns for a segment's zero level and continuum."""
    for place in range(at + ZERO, at + PER_SEGMENT):
        if not 0 <= problem.slot[place] < n:
            continue
        column = _open_column(work, problem.slot[place], first, stop)
        for pixel in range(first, stop, WIDTH):
            x, depth = load(scene.abscissa, pixel), load(scene.depth, pixel)
            slope = continuum(theta, at, x) * depth if place == at + ZERO else 1.0 - (1 - theta[at + ZERO]) * depth
            for _ in range(place - at - CONTINUUM):
                slope *= x
            store(work.jacobian, column + pixel, leading(slope * load(problem.weight, pixel), stop - pixel))


@helper
def _accumulate(work: Workspace, n: int) -> None:
    """Add one span's columns to the normal equations. Columns that share no pixel cost nothing."""
    row, extent = work.jacobian.shape[1], work.extent
    for i in range(n):
        if extent[i, 0] < extent[i, 1]:
            work.gradient[i] += _dot(work.jacobian, i * row, work.residual, 0, extent[i, 0], extent[i, 1])
            for j in range(i + 1):
                first, stop = max(extent[i, 0], extent[j, 0]), min(extent[i, 1], extent[j, 1])
                if first < stop:
                    work.normal[i * n + j] += _dot(work.jacobian, i * row, work.jacobian, j * row, first, stop)


@inlined
def _add_prior(work: Workspace, n: int, slot: int, slope: float, stiffness: float) -> None:
    if 0 <= slot < n:
        work.gradient[slot] -= slope
        work.normal[slot * n + slot] += stiffness


@helper
def _gas_cost(population: np.ndarray, slot: np.ndarray, work: Workspace, row: np.ndarray, n: int) -> float:
    """The prior's cost of one cloud, whose ``row`` has these slots."""
    kind = law.kind_of(row)
    own, lead = population[kind], COLUMN if kind == law.METAL else len(row) - 1
    cost, slope, stiffness = law.student_cost(math.log(row[B]), own[law.B_MEDIAN], own[law.B_SPREAD])
    _add_prior(work, n, slot[B], slope / row[B], stiffness / row[B] ** 2)
    if row[lead] <= ABSENT:
        return cost
    more, slope, stiffness = law.column_cost(row[lead], own)
    _add_prior(work, n, slot[lead], slope, stiffness)
    cost += more
    for place in range(lead + 1, len(row) - 1):
        if row[place] > ABSENT:
            at, i, j = 2 * (place - lead - 1), max(slot[place], slot[lead]), min(slot[place], slot[lead])
            ratio = LN10 * (row[place] - row[lead])
            more, slope, stiffness = law.student_cost(ratio, own[law.RATIO + at], own[law.SCATTER + at])
            cost += more
            _add_prior(work, n, slot[place], LN10 * slope, LN10**2 * stiffness)
            _add_prior(work, n, slot[lead], -LN10 * slope, LN10**2 * stiffness)
            if j >= 0 and i < n:
                work.normal[i * n + j] -= LN10**2 * stiffness
    return cost


@helper
def evaluate(scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, n: int, tolerance: float) -> float:
    """χ² plus the priors, and with n > 0 the normal equations of the first n free parameters."""
    for i in range(n):
        work.gradient[i] = 0
        for j in range(i + 1):
            work.normal[i * n + j] = 0
    chi2, slot = 0.0, problem.slot
    for span in range(len(problem.spans)):
        index, first, stop = problem.spans[span, 0], problem.spans[span, 1], problem.spans[span, 2]
        at = 1 + PER_SEGMENT * index
        rendering = render(scene, theta, index, first, stop, tolerance, np.int64(EVERY_COLUMN))
        squares, contrast = widen(zeros()), np.float32(1 - theta[at + ZERO])
        for pixel in range(first, stop, WIDTH):
            weight, level = load(problem.weight, pixel), continuum(theta, at, load(scene.abscissa, pixel))
            model = level * (1.0 - contrast * load(scene.depth, pixel))
            residual = leading((load(problem.flux, pixel) - model) * weight, stop - pixel)
            store(work.residual, pixel, residual)
            store(work.response, pixel, level * weight * -contrast)
            squares += widen(residual) * widen(residual)
        chi2 += total(squares)
        if n == 0:
            continue
        for i in range(n):
            work.extent[i, 0] = work.extent[i, 1] = 0
        _add_calibration(scene, problem, work, theta, n, at, first, stop)
        for number in range(rendering.profiles):
            profile = scene.profiles[number]
            cloud, line = profile["cloud"], scene.lines[profile["line"]]
            places = (cloud + V, at + SHIFT, ALPHA, cloud + B, cloud + THERMAL, cloud + COLUMN + line["ion"])
            free = False
            for place in places:
                free |= 0 <= slot[place] < n
            if not free:
                continue
            low, high = differentiate(scene, rendering, number, work.slopes)
            if low < high:
                b, lead_b = profile["b"], theta[cloud + B]
                factors = (1.0, 1.0, line["drift"], b / lead_b, lead_b**2 * (line["mass_ratio"] - 1) / (2 * b), 1.0)
                planes = (0, 0, 0, 1, 1, 2)
                for k in range(len(places)):
                    _add_slope(work, slot[places[k]], n, planes[k], factors[k], low, high)
        _accumulate(work, n)
    for place in range(scene.head):
        stiffness = problem.limits[place, STIFFNESS]
        if stiffness > 0:
            chi2 += stiffness * theta[place] ** 2
            _add_prior(work, n, slot[place], stiffness * theta[place], stiffness)
    if problem.population.shape[1]:
        for cloud in range(scene.head, len(theta), scene.stride):
            chi2 += _gas_cost(problem.population, slot[cloud:], work, theta[cloud : cloud + scene.stride], n)
    return chi2


@helper
def line_strength(
    scene: Scene, weight: np.ndarray, theta: np.ndarray, place: int, tolerance: float
) -> tuple[float, float]:
    """Σ depth/σ and Σ (depth/σ)² of the one column at ``theta[place]``, alone, over every pixel."""
    linear = square = widen(zeros())
    for index in range(len(scene.segments)):
        segment = scene.segments[index]
        rendering = render(scene, theta, index, segment["first"], segment["stop"], tolerance, place)
        for pixel in range(rendering.first, rendering.stop, WIDTH):
            signal = widen(leading(load(scene.depth, pixel) * load(weight, pixel), rendering.stop - pixel))
            linear += signal
            square += signal * signal
    return total(linear), total(square)


#: An upper limit is the column at which χ² has risen by this: 3σ.
LIMIT_DELTA_CHI2 = 9.0


@helper
def upper_limit(
    scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, place: int, tolerance: float
) -> float:
    """The 3σ upper limit on the log N at ``theta[place]``, all else held. NaN where no pixel bounds it."""
    kept, probe = theta[place], 11.0
    theta[place] = probe
    square = line_strength(scene, problem.weight, theta, place, tolerance)[1]
    limit, before, rise = math.nan, 0.0, 0.15
    if square > 0:
        theta[place] = ABSENT
        best = evaluate(scene, problem, work, theta, np.int64(0), tolerance)
        theta[place] = probe - 0.5 * math.log10(square) - rise  # under one σ, if the line were weak and unblended
        while theta[place] < problem.limits[place, UPPER] and math.isnan(limit):
            chi2 = evaluate(scene, problem, work, theta, np.int64(0), tolerance)
            best = min(best, chi2)
            sigmas = math.sqrt(chi2 - best)
            if chi2 - best > LIMIT_DELTA_CHI2:  # σ grows about linearly with N
                share = (sigmas - math.sqrt(LIMIT_DELTA_CHI2)) / (sigmas - before)
                limit = theta[place] + math.log10(1 - share * (1 - 10**-rise))
            before = sigmas
            theta[place] += rise
    theta[place] = kept
    return limit
