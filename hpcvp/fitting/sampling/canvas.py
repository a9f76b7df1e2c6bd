"""The forward model kept on a fixed fine grid, so that a change to one cloud redraws only the pixels that it touches.

Each array has two planes: the CURRENT model, and a TRIAL that equals it outside the ``dirty`` ranges.
"""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.importance import SAMPLING_SLACK
from hpcvp.jit import helper, inlined
from hpcvp.physics.forward import LN10, convolved, line_shape, pixel_taps, wing_reach
from hpcvp.physics.lanes import WIDTH, least, load, padded, ramp, store
from hpcvp.physics.scene import ABSENT, ALPHA, COLUMN, PER_SEGMENT, SHIFT, THERMAL, B, V
from hpcvp.physics.voigt import DEEPEST, decay, voigt

CURRENT, TRIAL = 0, 1
# A move is given up once the segments drawn so far have changed χ² by this much more than the prior can make good.
# The rule is the same for a move and for its reverse, so it saves time and leaves the posterior exact.
_HOPELESS = 12.0
_SEGMENT = np.dtype(
    [(name, np.int64) for name in ("index", "first", "stop", "first_line", "stop_line", "ions")]
    + [(name, np.int64) for name in ("first_sample", "stop_sample", "taps", "first_tap")]
    + [(name, np.float64) for name in ("origin", "step", "precision")]
)


class Canvas(NamedTuple):
    """The residual of a pixel is ``offset + gain·depth``: those two hold its flux, weight and calibration."""

    segments: np.ndarray  # the most telling first
    lines: np.ndarray
    taps: np.ndarray
    sample_of: np.ndarray  # the first sample under each pixel
    pixel_of: np.ndarray  # the first pixel over each sample
    tau: np.ndarray
    absorbed: np.ndarray
    depth: np.ndarray
    offset: np.ndarray
    gain: np.ndarray
    dirty: np.ndarray  # rows of (first sample, stop, first pixel, stop)
    work: np.ndarray  # one number: the lanes of samples drawn so far, as a measure of time
    tolerance: float


def build_canvas(data: AbsorberData, depth: np.ndarray, narrowest: float) -> Canvas:
    """A grid fine enough for the LSF and for a line of b = ``narrowest``. ``depth`` orders the segments."""
    scene, segments = data.scene, np.zeros(len(data.observations), _SEGMENT)
    sample_of, pixel_of, samples = np.zeros(data.pixels, np.int64), [], 0
    for index, (own, segment) in enumerate(zip(scene.segments, segments, strict=True)):
        grids, part = scene.grids[index, : own["levels"]], slice(own["first"], own["stop"])
        # A sum with steps of b integrates a thin line to 1e-4, and one with steps of 0.8 σ the LSF exactly.
        level = min(int(np.sum(grids["step"] > min(narrowest, 0.8 * own["sigma"]))), len(grids) - 1)
        pixel_taps(scene, index, level, sample_of)
        taps, count = grids[level]["taps"], sample_of[part][-1] + grids[level]["taps"]
        pixel_of.append(
            own["first"] + (sample_of[part] + taps).searchsorted(np.arange(count + taps + 2 * WIDTH), "right")
        )
        sample_of[part] += samples
        for name in ("first", "stop", "first_line", "stop_line", "origin"):
            segment[name] = own[name]
        segment["ions"] = np.bitwise_or.reduce(1 << scene.lines["ion"][own["first_line"] : own["stop_line"]])
        segment["index"], segment["first_sample"], segment["stop_sample"] = index, samples, samples + count
        segment["taps"], segment["first_tap"], segment["step"] = taps, grids[level]["offset"], grids[level]["step"]
        samples += len(pixel_of[-1])
    telling = np.bincount(data.segment_of, (depth * (1 - depth) * data.weight) ** 2)
    return Canvas(
        segments[np.argsort(-telling, kind="stable")],
        scene.lines,
        scene.taps,
        sample_of,
        np.concatenate(pixel_of),
        padded((2, samples)),
        padded((2, samples)),
        padded((2, data.pixels)),
        padded(data.pixels),
        padded(data.pixels),
        np.zeros((len(scene.lines) + len(segments), 4), np.int64),
        np.zeros(1, np.int64),
        SAMPLING_SLACK * data.tolerance,
    )


@inlined
def _paint(
    canvas: Canvas, segment: np.void, line: np.void, row: np.ndarray, shift: float, sign: float
) -> tuple[int, int]:
    """Add or subtract one line of one cloud. Returns the samples that it changed."""
    b, tau, a = line_shape(line, row[B], row[THERMAL], math.exp(LN10 * row[COLUMN + line["ion"]]))
    per_step = 1 / segment["step"]
    reach = b * per_step * math.sqrt(max(wing_reach(tau, a, canvas.tolerance), math.log(1 + tau / canvas.tolerance)))
    middle = (line["position"] + row[V] + shift - segment["origin"]) * per_step + segment["first_sample"]
    first = int(max(middle - reach + 1, segment["first_sample"]))
    stop = int(min(middle + reach + 1, segment["stop_sample"]))
    pace, peak, damping, at = segment["step"] / b, np.float32(tau), np.float32(a), canvas.tau.shape[1]
    canvas.work[0] += max(stop - first, 0) // WIDTH + 2
    for sample in range(first, stop, WIDTH):
        # The cap keeps the rounding small when a black line is taken away again.
        own = least(peak * voigt(damping, (ramp() + (sample - middle)) * pace)[0], DEEPEST)
        store(canvas.tau, at + sample, load(canvas.tau, at + sample) + own * sign)
    return first, first + (stop - first + WIDTH - 1) // WIDTH * WIDTH


@inlined
def _develop(canvas: Canvas, segment: np.void, first: int, stop: int, number: int) -> float:
    """From optical depths in samples [first, stop) to pixels. Returns the change in χ²."""
    at, taps, change = canvas.tau.shape[1], segment["taps"], 0.0
    for sample in range(first, stop, WIDTH):
        store(canvas.absorbed, at + sample, 1.0 - decay(load(canvas.tau, at + sample)))
    low, high = canvas.pixel_of[first], canvas.pixel_of[stop + taps - 1]
    canvas.dirty[number, 0], canvas.dirty[number, 1], canvas.dirty[number, 2], canvas.dirty[number, 3] = (
        first,
        stop,
        low,
        high,
    )
    tap = segment["first_tap"] + (low - segment["first"]) * taps
    for pixel in range(np.uint64(low), np.uint64(high)):
        old, gain = canvas.depth[TRIAL, pixel], canvas.gain[pixel]
        new = convolved(canvas.taps, tap, canvas.absorbed, at + canvas.sample_of[pixel], taps)
        change += gain * (new - old) * (np.float32(2) * canvas.offset[pixel] + gain * (new + old))
        canvas.depth[TRIAL, pixel] = new
        tap += taps
    return change


@helper
def redraw(
    canvas: Canvas, head: np.ndarray, rows: np.ndarray, leaving: int, ions: int, even: float, exact: bool
) -> tuple[float, int]:
    """Take the first ``leaving`` of ``rows`` out of the trial and put the rest in, for a bit mask of ``ions``.

    With ``leaving`` −1, ``rows`` are the whole model, and segments with those ions are drawn afresh.
    ``even`` is the change in χ² at which the move has an even
    chance, or NaN never to give up. Returns the change, infinite if it gave up, and the number of dirty ranges.
    """
    change, count = 0.0, 0
    for segment in canvas.segments:
        if not segment["ions"] & ions:
            continue
        if (abs(change) if exact else change) > _HOPELESS + abs(even):
            return math.inf, count
        low = high = 0
        if leaving < 0:
            low, high = segment["first_sample"], segment["stop_sample"]
            for sample in range(low, high + WIDTH, WIDTH):
                store(canvas.tau, canvas.tau.shape[1] + sample, 0.0)
        for number in range(segment["first_line"], segment["stop_line"] + 1):
            first, stop = len(canvas.pixel_of), -1
            if number < segment["stop_line"]:
                line = canvas.lines[number]
                shift = head[1 + PER_SEGMENT * segment["index"] + SHIFT] + line["drift"] * head[ALPHA]
                for cloud in range(len(rows) if leaving < 0 or ions >> line["ion"] & 1 else 0):
                    if rows[cloud, COLUMN + line["ion"]] > ABSENT:
                        start, end = _paint(canvas, segment, line, rows[cloud], shift, -1.0 if cloud < leaving else 1.0)
                        if start < end:
                            first, stop = min(first, start), max(stop, end)
                if stop < 0:
                    continue
            if low < high and (first > high or stop < low):
                change += _develop(canvas, segment, low, high, count)
                count, high = count + 1, low
            low, high = (min(low, first), max(high, stop)) if low < high else (first, stop)
    return change, count


@helper
def settle(canvas: Canvas, count: int, accepted: bool) -> None:
    """Make the two planes equal again, after a ``redraw`` that left so many dirty ranges."""
    source, target = (TRIAL, CURRENT) if accepted else (CURRENT, TRIAL)
    samples, pixels = canvas.tau.shape[1], canvas.depth.shape[1]
    for number in range(count):
        for sample in range(canvas.dirty[number, 0], canvas.dirty[number, 1], WIDTH):
            store(canvas.tau, target * samples + sample, load(canvas.tau, source * samples + sample))
            store(canvas.absorbed, target * samples + sample, load(canvas.absorbed, source * samples + sample))
        for pixel in range(canvas.dirty[number, 2], canvas.dirty[number, 3], WIDTH):
            store(canvas.depth, target * pixels + pixel, load(canvas.depth, source * pixels + pixel))
