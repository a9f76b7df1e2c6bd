"""The quasar's continuum: a stiff curve through the pixels that show no absorption.

The spectrum is binned, and a Whittaker smoother (least squares with a penalty on second differences) is
refitted while the bins that dip below it are masked. It starts stiff, so that it bridges troughs, and then
loosens, most of all where the data stand above it, so that it climbs emission lines. A dip counts only as far
as it lies below its own rims, or else the flanks of an emission line would be masked and the curve float off.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpcvp.jit import helper, kernel
from hpcvp.physics.detection import runs
from hpcvp.spectra.noise import typical

_BIN_KMS = 25.0
_BLOCK_KMS = 600.0
# Troughs up to this wide are recognised before any fit, by lying under half of what surrounds them.
_TROUGH_KMS = 7000.0
# The smoothing length for S/N 50 in 1 km/s. It grows slowly as the data get poorer.
_LENGTH_KMS, _LENGTH_INFORMATION, _LENGTH_RANGE = 200.0, 2500.0, (170.0, 1000.0)
# No continuum is better than this, so no bin counts for more.
_FLOOR = 0.003
_DIP_SIGMAS, _EDGE_SIGMAS, _EMISSION_SIGMAS = 3.3, 0.5, 3.5
# The stiffness of each round, relative to the last.
_ROUNDS = (10.0, 10.0, 4.0, 2.0, 1.0, 1.0, 1.0, 1.0, 1.0)
_FIRST_LOOSENING = 4
# The widest dip that is bridged whatever its depth, and the cells to each side in which its rims are sought.
_DIP_KMS, _RIM_CELLS = 400.0, 3
# A dip of this depth may be this many times wider.
_DEEP, _WIDER_IF_DEEP = 0.08, 4
# The two sides of a gap wider than this many km/s and pixels need not join, and are fitted apart.
_GAP_KMS, _GAP_PIXELS = 400.0, 30
# A trough's wings are masked with it, out to where they reach this share of the level.
_TROUGH_WINGS = 0.85


@helper
def _smooth(
    value: np.ndarray, weight: np.ndarray, stiffness: np.ndarray, factor: float, scratch: np.ndarray, curve: np.ndarray
) -> None:
    """Solve (W + DᵀΛD)·curve = W·value, whose matrix has five diagonals, by L·D·Lᵀ."""
    n, diagonal, first, second = len(value), scratch[0], scratch[1], scratch[2]
    for i in range(n):
        before = factor * stiffness[i - 1] if i >= 2 else 0.0
        here = factor * stiffness[i] if 1 <= i < n - 1 else 0.0
        after = factor * stiffness[i + 1] if i < n - 2 else 0.0
        # The slight penalty on slope keeps the curve from running away where there are no data.
        slack = 1e-7 * stiffness[0] ** 0.5
        pivot, coupling, right = (
            weight[i] + before + 4 * here + after + slack * ((i > 0) + (i < n - 1)),
            -2 * (here + after) - slack,
            weight[i] * value[i],
        )
        if i >= 1:
            pivot -= first[i - 1] ** 2 * diagonal[i - 1]
            coupling -= first[i - 1] * second[i - 1] * diagonal[i - 1]
            right -= first[i - 1] * curve[i - 1]
        if i >= 2:
            pivot -= second[i - 2] ** 2 * diagonal[i - 2]
            right -= second[i - 2] * curve[i - 2]
        diagonal[i] = max(pivot, 1e-30)
        first[i], second[i], curve[i] = coupling / diagonal[i], after / diagonal[i], right
    for i in range(n - 1, -1, -1):
        curve[i] /= diagonal[i]
        if i < n - 1:
            curve[i] -= first[i] * curve[i + 1]
        if i < n - 2:
            curve[i] -= second[i] * curve[i + 2]


@helper
def _rims(excess: np.ndarray, information: np.ndarray, n: int, cell: int, peaks: np.ndarray, rims: np.ndarray) -> None:
    """How far below the curve the rims around each cell of bins lie: a morphological closing of the residuals."""
    cells = (n + cell - 1) // cell
    for k in range(cells):
        rims[k] = -np.inf
        for i in range(k * cell, min((k + 1) * cell, n)):
            low, high = max(i - 1, 0), min(i + 2, n)
            if information[high] > information[low]:
                variance = 1 / (information[high] - information[low])
                rims[k] = max(rims[k], (excess[high] - excess[low]) * variance - math.sqrt(variance))
    for k in range(cells):
        peaks[k] = -np.inf
        for j in range(max(k - _RIM_CELLS, 0), min(k + _RIM_CELLS + 1, cells)):
            peaks[k] = max(peaks[k], rims[j])
    for k in range(cells):
        rims[k] = 0.0
        # One cell further than a closing goes, so that on a slope the rim is a cell's low end and not its high one.
        for j in range(max(k - _RIM_CELLS - 1, 0), min(k + _RIM_CELLS + 2, cells)):
            rims[k] = min(rims[k], peaks[j]) if peaks[j] > -np.inf else rims[k]


@kernel
def _iterate(
    value: np.ndarray,
    weight: np.ndarray,
    trough: np.ndarray,
    stiffness: np.ndarray,
    cell: int,
    scratch: np.ndarray,
    masked: np.ndarray,
) -> None:
    """Leaves the continuum in the last row of ``scratch``."""
    n, used, excess, information, rims, curve = len(value), scratch[3], scratch[4], scratch[5], scratch[1], scratch[6]
    for number, factor in enumerate(_ROUNDS):
        for i in range(n):
            used[i] = 0.0 if masked[i] else weight[i]
        _smooth(value, used, stiffness, factor, scratch, curve)
        excess[0] = information[0] = 0.0
        for i in range(n):  # running sums, from which a box of any width is one subtraction
            excess[i + 1], information[i + 1] = (
                excess[i] + weight[i] * (value[i] - curve[i]),
                information[i] + weight[i],
            )
            masked[i] = trough[i]
        _rims(excess, information, n, _WIDER_IF_DEEP * cell, scratch[0], rims)
        for i in range(n):
            lack = (1 - _DEEP) * (curve[i] + rims[i // (_WIDER_IF_DEEP * cell)]) - value[i]
            if lack > 0 and lack * lack * weight[i] > _DIP_SIGMAS**2:
                for j in range(max(i - 2, 0), min(i + 3, n)):
                    masked[j] = True
        _rims(excess, information, n, cell, scratch[0], rims)
        for i in range(n):
            excess[i + 1] = excess[i] + weight[i] * (value[i] - curve[i] - rims[i // cell])
        for half in (0, 1, 4):
            start, deep = 0, False
            for i in range(n + 1):
                low, high = max(i - half, 0), min(i + half + 1, n)
                signal, variance = (
                    (excess[high] - excess[low], information[high] - information[low]) if i < n else (0.0, 1.0)
                )
                if signal < 0 and signal * signal > _EDGE_SIGMAS**2 * variance:
                    deep |= signal * signal > _DIP_SIGMAS**2 * variance
                    continue
                if deep:
                    for j in range(max(start - (half == 0), 0), min(i + (half == 0), n)):
                        masked[j] = True
                start, deep = i + 1, False
                if half == 4 and number >= _FIRST_LOOSENING and signal * signal > _EMISSION_SIGMAS**2 * variance > 0:
                    for j in range(max(i - 8, 0), min(i + 9, n)):
                        used[j] = -1.0
        for i in range(n):
            if used[i] < 0:
                stiffness[i] *= 0.35


def _running(values: np.ndarray, half: int, pick: np.ufunc) -> np.ndarray:
    edged = np.concatenate([np.full(half, values[0]), values, np.full(half, values[-1])])
    return pick.reduce(sliding_window_view(edged, 2 * half + 1), axis=1)


def find_continuum(
    position: np.ndarray, width: np.ndarray, flux: np.ndarray, error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The continuum at each pixel, and which pixels it took to be absorbed. ``error`` is 0 where there are no data."""
    pixel_kms, valid = typical(width), np.flatnonzero(error > 0)
    continuum, absorbed = np.zeros(len(flux)), np.zeros(len(flux), bool)
    gaps = np.flatnonzero(np.diff(position[valid]) > max(_GAP_KMS, _GAP_PIXELS * pixel_kms)) + 1
    for piece in np.split(valid, gaps) if len(valid) else ():
        part = slice(piece[0], piece[-1] + 1)
        continuum[part], absorbed[part] = _fit_piece(position[part], width[part], flux[part], error[part], pixel_kms)
    return continuum, absorbed


def _fit_piece(
    position: np.ndarray, width: np.ndarray, flux: np.ndarray, error: np.ndarray, pixel_kms: float
) -> tuple[np.ndarray, np.ndarray]:
    per_bin = max(2, round(_BIN_KMS / pixel_kms))
    bin_kms = per_bin * pixel_kms
    place = (
        np.cumsum(np.maximum(np.rint(np.diff(position, prepend=position[0]) / np.maximum(width, 0.1 * pixel_kms)), 1))
        - 1
    )
    index = (place * (1 / per_bin) + 1e-6).astype(np.intp)
    per_block = max(2, round(_BLOCK_KMS / bin_kms))
    count = (index[-1] // per_block + 1) * per_block
    weight = np.divide(1, error * error, out=np.zeros_like(error), where=error > 0)
    light, weight = np.bincount(index, weight * flux, count), np.bincount(index, weight, count)
    value = light / np.maximum(weight, 1e-300)

    # The level that the continuum has at least: the blocks' means, with troughs filled by a morphological closing.
    block_light, block_weight = (array.reshape(-1, per_block).sum(axis=1) for array in (light, weight))
    filled = np.flatnonzero(block_weight > 0)
    half = round(_TROUGH_KMS / 2 / (per_block * bin_kms))
    means = (block_light[filled] / block_weight[filled])[np.arange(-half, len(filled) + half).clip(0, len(filled) - 1)]
    closed = _running(_running(means, half, np.maximum), half, np.minimum)[half:-half]
    bins, centres = np.arange(count), (filled + 0.5) * per_block - 0.5
    level = np.interp(bins, centres, closed)
    trough = (0.5 * level - value) * np.sqrt(weight) > 2
    if trough.sum() * bin_kms > _BLOCK_KMS:
        low = runs(value < _TROUGH_WINGS * level)
        for first, stop in low[(low[:, 1] - low[:, 0]) * bin_kms > _BLOCK_KMS]:
            trough[first:stop] |= trough[first:stop].sum() * bin_kms > _BLOCK_KMS
    weight = weight / (1 + weight * (_FLOOR * level) ** 2)
    usual = _running(weight.reshape(-1, per_block).mean(axis=1)[filled], 2, np.maximum)
    information = np.maximum(block_weight[filled] * closed**2, 1e-12) / (per_block * bin_kms)
    length = np.clip(_LENGTH_KMS * (information / _LENGTH_INFORMATION) ** (-1 / 8), *_LENGTH_RANGE)
    stiffness = np.interp(bins, centres, usual * np.maximum(length / bin_kms, 2) ** 4)

    unit = math.sqrt(usual[len(usual) // 2])
    scratch, masked, cell = (
        np.empty((7, count + 1)),
        trough.copy(),
        max(2, round((_DIP_KMS + 12 * pixel_kms) / (2 * _RIM_CELLS + 1) / bin_kms)),
    )
    _iterate(value * unit, weight / unit**2, trough, stiffness / unit**2, cell, scratch, masked)
    return np.interp(place, bins * per_bin + (per_bin - 1) / 2, scratch[-1, :count] / unit), masked[index]
