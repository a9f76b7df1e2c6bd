"""The forward model: optical depths on a fine grid, then exp(−τ), then the LSF and the pixel in one sum.

A sum over an even grid converges exponentially for a smooth integrand, so the grid is only as fine as the
sharpest line on it needs, and each line is computed only as far out as its wings matter.
"""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.jit import helper, inlined, kernel
from hpcvp.physics.lanes import WIDTH, load, ramp, store, total, zeros
from hpcvp.physics.scene import (
    ABSENT,
    ALPHA,
    COARSEST_STEP_SIGMAS,
    COLUMN,
    PER_SEGMENT,
    SHIFT,
    THERMAL,
    TOLERANCE,
    B,
    Scene,
    V,
)
from hpcvp.physics.voigt import decay, erf, voigt

LN10 = math.log(10)
EVERY_COLUMN = -1
# A line needs steps h with (b/h)² ≥ _CORE + _EDGES·ln(1 + τ₀): saturation sharpens its edges. Both were set
# against a finely sampled wofz model, for a worst flux error of 4e-5.
_CORE, _EDGES = 1.0, 2.2


class Rendering(NamedTuple):
    """Where ``render`` found absorption: pixels [first, stop) of a segment, from so many profiles."""

    segment: int
    level: int
    first: int
    stop: int
    profiles: int


@inlined
def _first_sample(scene: Scene, segment: np.void, per_step: float, pixel: int) -> int:
    """The first sample of the fine grid under a pixel's taps."""
    return int((scene.position[pixel] - scene.position[segment["first"]]) * per_step)


@inlined
def _pixel_after(position: np.ndarray, first: int, stop: int, place: float) -> int:
    """The first pixel of [first, stop) beyond ``place``. Pixels are nearly even, so a guess lands close."""
    if place < position[first]:
        return first
    if place >= position[stop - 1]:
        return stop
    pixel = first + int((place - position[first]) / (position[stop - 1] - position[first]) * (stop - 1 - first))
    while position[pixel] > place:
        pixel -= 1
    while position[pixel] <= place:
        pixel += 1
    return pixel


@helper
def _build_taps(scene: Scene, index: int, level: int, first: int, stop: int) -> None:
    """Weights of the fine samples in pixels [first, stop): the LSF integrated over the pixel, summing to 1."""
    segment, grid = scene.segments[index], scene.grids[index, level]
    count, step = grid["taps"], grid["step"]
    for pixel in range(first, stop):
        at = grid["offset"] + (pixel - segment["first"]) * count
        scale = 1 / (math.sqrt(2) * scene.sigma[pixel])
        start = segment["origin"] + _first_sample(scene, segment, 1 / step, pixel) * step - scene.position[pixel]
        half = 0.5 * scene.width[pixel] * scale
        summed = zeros()
        for tap in range(0, count, WIDTH):
            x = ramp() * (step * scale) + (start + tap * step) * scale
            weight = erf(x + half) - erf(x - half)
            store(scene.taps, at + tap, weight)
            summed += weight
        norm = 1 / total(summed)
        for tap in range(at, at + count, WIDTH):
            store(scene.taps, tap, load(scene.taps, tap) * norm)


@inlined
def line_shape(line: np.void, b: float, thermal: float, column: float) -> tuple[float, float, float]:
    """The b, the central optical depth and the damping parameter of a line, in a cloud with this N of its ion."""
    if thermal > 0:
        b *= math.sqrt(1 + thermal * (line["mass_ratio"] - 1))
    return b, column * line["opacity"] / b, line["damping"] / b


@inlined
def wing_reach(tau: float, a: float, tolerance: float) -> float:
    """The x² at which the damping wing, a·τ₀/(√π·x²), falls to ``tolerance``."""
    return tau * a / (math.sqrt(math.pi) * tolerance) + 2


@inlined
def convolved(taps: np.ndarray, at: int, fine: np.ndarray, sample: int, count: int) -> float:
    """One pixel's sum over ``count`` samples of a fine grid."""
    summed = zeros()
    for tap in range(0, count, WIDTH):
        summed += load(taps, at + tap) * load(fine, sample + tap)
    return total(summed)


@helper
def _place_profiles(
    scene: Scene, theta: np.ndarray, index: int, low: float, high: float, tolerance: float, only: int
) -> tuple[int, float]:
    """List the profiles that reach positions [low, high]. Returns their number and the 1/h² that they need."""
    segment = scene.segments[index]
    shift = theta[1 + PER_SEGMENT * index + SHIFT]
    count, sharpness, e_folds = 0, 0.0, -math.log(tolerance)
    for cloud in range(scene.head, len(theta), scene.stride):
        ion, column = -1, 0.0
        for number in range(segment["first_line"], segment["stop_line"]):
            line = scene.lines[number]
            place = cloud + COLUMN + line["ion"]
            if theta[place] <= ABSENT or (only >= 0 and place != only):
                continue
            if line["ion"] != ion:
                ion, column = line["ion"], math.exp(LN10 * theta[place])
            centre = line["position"] + theta[cloud + V] + shift + line["drift"] * theta[ALPHA]
            b, tau, a = line_shape(line, theta[cloud + B], theta[cloud + THERMAL], column)
            wing = wing_reach(tau, a, tolerance)
            away = max(low - centre, centre - high, 0.0) / b
            if away * away > max(wing, 36.0):
                continue
            saturation = math.log(1 + tau)
            profile = scene.profiles[count]
            profile["cloud"], profile["line"], profile["centre"] = cloud, number, centre
            profile["b"], profile["tau"], profile["a"] = b, tau, a
            profile["reach"] = b * math.sqrt(max(wing, saturation + e_folds))
            count += 1
            if away < 6:
                sharpness = max(sharpness, (_CORE + _EDGES * saturation) / (b * b))
    # The error of the sum falls exponentially with 1/h, so a looser tolerance allows a coarser grid.
    return count, (sharpness + 1 / (COARSEST_STEP_SIGMAS * segment["sigma"]) ** 2) * e_folds / -math.log(TOLERANCE)


@inlined
def _samples_of(profile: np.void, origin: float, per_step: float, first: int, stop: int) -> tuple[int, int]:
    """The samples of [first, stop) that a profile reaches."""
    centre, reach = (profile["centre"] - origin) * per_step, profile["reach"] * per_step
    return int(max(centre - reach + 1, first)), int(min(centre + reach + 1, stop))


@helper
def render(
    scene: Scene, theta: np.ndarray, index: int, first: int, stop: int, tolerance: float, only: int
) -> Rendering:
    """Fill ``scene.depth`` for pixels [first, stop) of segment ``index``.

    Optical depths below ``tolerance`` are left out. ``only`` is EVERY_COLUMN, or the place in ``theta`` of the
    one log N to draw.
    """
    segment, fine, depth = scene.segments[index], scene.fine, scene.depth
    origin, reach = segment["origin"], segment["reach"]
    for pixel in range(first, stop):
        depth[np.uint64(pixel)] = 0
    low, high = scene.position[first] - reach, scene.position[stop - 1] + reach
    count, needed = _place_profiles(scene, theta, index, low, high, tolerance, only)
    low, high = np.inf, -np.inf
    for number in range(count):
        profile = scene.profiles[number]
        low, high = min(low, profile["centre"] - profile["reach"]), max(high, profile["centre"] + profile["reach"])
    first, stop = (
        _pixel_after(scene.position, first, stop, low - reach),
        _pixel_after(scene.position, first, stop, high + reach),
    )
    if first >= stop:
        return Rendering(index, 0, stop, stop, 0)

    level = 0
    while level < segment["levels"] - 1 and needed * scene.grids[index, level]["step"] ** 2 > 1:
        level += 1
    grid = scene.grids[index, level]
    if grid["built"] == grid["built_stop"]:
        grid["built"] = grid["built_stop"] = first
    if first < grid["built"] or stop > grid["built_stop"]:
        _build_taps(scene, index, level, first, grid["built"])
        _build_taps(scene, index, level, grid["built_stop"], stop)
        grid["built"], grid["built_stop"] = min(first, grid["built"]), max(stop, grid["built_stop"])

    step, per_step, taps = grid["step"], 1 / grid["step"], grid["taps"]
    begin, end = (
        _first_sample(scene, segment, per_step, first),
        _first_sample(scene, segment, per_step, stop - 1) + taps,
    )
    for sample in range(begin, end + WIDTH, WIDTH):
        store(fine, sample, 0.0)
    dark, dark_stop = end, begin
    for number in range(count):
        profile = scene.profiles[number]
        start, finish = _samples_of(profile, origin, per_step, begin, end)
        dark, dark_stop = min(dark, start), max(dark_stop, finish)
        pace, tau, a = step / profile["b"], np.float32(profile["tau"]), np.float32(profile["a"])
        middle = (profile["centre"] - origin) * per_step
        for sample in range(start, finish, WIDTH):
            store(fine, sample, load(fine, sample) + tau * voigt(a, (ramp() + (sample - middle)) * pace)[0])
    for sample in range(dark, min(dark_stop + WIDTH, end), WIDTH):
        store(fine, sample, 1.0 - decay(load(fine, sample)))

    at = grid["offset"] + (first - segment["first"]) * taps
    for pixel in range(first, stop):
        depth[np.uint64(pixel)] = convolved(scene.taps, at, fine, _first_sample(scene, segment, per_step, pixel), taps)
        at += taps
    return Rendering(index, level, first, stop, count)


@helper
def differentiate(scene: Scene, rendering: Rendering, number: int, slopes: np.ndarray) -> tuple[int, int]:
    """Derivatives of the depth just rendered by one profile's centre, b and log N.

    They go to the three rows of ``slopes``, for the pixels [first, stop) that are returned.
    """
    segment, grid = scene.segments[rendering.segment], scene.grids[rendering.segment, rendering.level]
    profile, fine = scene.profiles[number], scene.fine
    reach = profile["reach"] + segment["reach"]
    first = _pixel_after(scene.position, rendering.first, rendering.stop, profile["centre"] - reach)
    stop = _pixel_after(scene.position, rendering.first, rendering.stop, profile["centre"] + reach)
    if first >= stop:
        return stop, stop
    step, per_step, taps, row = grid["step"], 1 / grid["step"], grid["taps"], fine.shape[1]
    begin, end = (
        _first_sample(scene, segment, per_step, first),
        _first_sample(scene, segment, per_step, stop - 1) + taps,
    )
    for sample in range(begin, end, WIDTH):
        for plane in range(1, 4):
            store(fine, plane * row + sample, 0.0)
    start, finish = _samples_of(profile, segment["origin"], per_step, begin, end)
    pace, tau, a = step / profile["b"], np.float32(profile["tau"]), np.float32(profile["a"])
    middle = (profile["centre"] - segment["origin"]) * per_step
    for sample in range(start, finish, WIDTH):
        x = (ramp() + (sample - middle)) * pace
        value, by_x, by_a = voigt(a, x)
        light = tau * (1.0 - load(fine, sample))
        store(fine, row + sample, light * by_x)
        store(fine, 2 * row + sample, light * (value + x * by_x + a * by_a))
        store(fine, 3 * row + sample, light * value)

    at, per_b = grid["offset"] + (first - segment["first"]) * taps, np.float32(-1 / profile["b"])
    for pixel in range(first, stop):
        sample = _first_sample(scene, segment, per_step, pixel)
        by_centre = by_b = by_column = zeros()
        for tap in range(0, taps, WIDTH):
            weight = load(scene.taps, at + tap)
            by_centre += weight * load(fine, row + sample + tap)
            by_b += weight * load(fine, 2 * row + sample + tap)
            by_column += weight * load(fine, 3 * row + sample + tap)
        slopes[0, np.uint64(pixel)] = total(by_centre) * per_b
        slopes[1, np.uint64(pixel)] = total(by_b) * per_b
        slopes[2, np.uint64(pixel)] = total(by_column) * np.float32(LN10)
        at += taps
    return first, stop


@helper
def render_all(scene: Scene, theta: np.ndarray, tolerance: float) -> None:
    """Fill ``scene.depth`` for every pixel."""
    for index in range(len(scene.segments)):
        segment = scene.segments[index]
        render(scene, theta, index, segment["first"], segment["stop"], tolerance, np.int64(EVERY_COLUMN))


@kernel
def _render_all(scene: Scene, theta: np.ndarray) -> None:
    render_all(scene, theta, TOLERANCE)


@kernel
def pixel_taps(scene: Scene, index: int, level: int, samples: np.ndarray) -> None:
    """Fill ``scene.taps`` for all of a segment on one grid, and ``samples`` with each pixel's first."""
    segment = scene.segments[index]
    _build_taps(scene, index, level, segment["first"], segment["stop"])
    for pixel in range(segment["first"], segment["stop"]):
        samples[pixel] = _first_sample(scene, segment, 1 / scene.grids[index, level]["step"], pixel)


def transmission(scene: Scene, theta: np.ndarray) -> np.ndarray:
    """The normalised flux in every pixel of a scene, before any continuum or zero level."""
    _render_all(scene, theta)
    return 1 - scene.depth[: len(scene.position)].astype(float)
