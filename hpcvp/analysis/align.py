"""Several files of one sightline: their offsets in velocity, and their sum for the search."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpcvp.physics.atomic import C_KMS
from hpcvp.physics.detection import runs
from hpcvp.physics.rebin import rebin
from hpcvp.search.features import Features
from hpcvp.search.path import is_clear
from hpcvp.spectra.normalise import Normalised

# Air against vacuum is 83 km/s, and the Earth's motion adds up to 30 on each side.
_FURTHEST_KMS = 150.0
# An offset is believed when the profiles then correlate this well, and this much better than without it.
_GOOD_MATCH, _CLEAR_GAIN = 0.6, 0.08
# Parts of one absorber whose offsets differ by more than this, in km/s and resolution elements, cannot be mended.
_TORN_KMS, _TORN_FWHMS, _TORN_GAIN = 8.0, 1.5, 0.3


def _profile(features: Features, position: np.ndarray) -> np.ndarray:
    """Significant absorption at ``position``, and NaN where there are no data."""
    depth = features.at(features.depth, position, 0) * (features.at(features.ratio, position, 0) > 3)
    return np.where(features.at(features.covered, position, 0) > 0.5, np.minimum(depth, 1), np.nan)


def _correlations(reference: np.ndarray, other: np.ndarray, lags: int) -> np.ndarray:
    """The normalised correlation over their common pixels, as ``other`` is moved by −lags ... lags steps."""
    size = 1 << int(len(other) + lags).bit_length()

    def slide(fixed: np.ndarray, moved: np.ndarray) -> np.ndarray:
        product = np.fft.irfft(
            np.fft.rfft(np.nan_to_num(fixed), size) * np.fft.rfft(np.nan_to_num(moved), size).conj(), size
        )
        return np.maximum(np.roll(product, lags)[: 2 * lags + 1], 0)

    norm = slide(reference**2, np.isfinite(other) * 1.0) * slide(np.isfinite(reference) * 1.0, other**2)
    return slide(reference, other) / np.sqrt(norm + 1e-6 * norm.max() + 1e-12)


def _believed(correlations: np.ndarray, step: float) -> float:
    best, none = int(correlations.argmax()), len(correlations) // 2
    is_clear_gain = correlations[best] > max(_GOOD_MATCH, correlations[none] + _CLEAR_GAIN)
    return (best - none) * step * is_clear_gain


def overlap_offset(reference: Features, other: Features) -> float | None:
    """What to add to ``other``'s velocities, from the lines that both show. None if they share no line."""
    step = max(reference.sigma, other.sigma) / 2
    position = np.arange(
        max(reference.position[0], other.position[0]), min(reference.position[-1], other.position[-1]), step
    )
    lags = max(2, round(_FURTHEST_KMS / step))
    if len(position) < 2 * lags:
        return None
    clear = is_clear(position, None)
    correlations = _correlations(_profile(reference, position) * clear, _profile(other, position) * clear, lags)
    return _believed(correlations, step) if correlations.max() > _GOOD_MATCH else None


def absorber_offset(
    templates: Sequence[tuple[Features, float]], other: Features, lines: Sequence[float], low: float, high: float
) -> float:
    """What to add to ``other`` for an ion's ``lines`` to match the best of the ``templates``; NaN if nothing will do.

    A line, and each template, is the position that it has at v = 0. The absorber lies from ``low`` to ``high``.
    """
    step = other.sigma / 2
    velocity, lags = np.arange(low - _FURTHEST_KMS, high + _FURTHEST_KMS, step), max(2, round(_FURTHEST_KMS / step))
    own, inside = _profile(other, lines[0] + velocity), (velocity > low) & (velocity < high)
    if not np.nansum(own) > 0:
        return 0.0
    references = [_profile(features, place + velocity) * inside for features, place in templates]
    reference = max(references, key=lambda profile: _correlations(profile, own, lags).max())
    offset = _believed(_correlations(reference, own, lags), step)
    # Any two lone lines match at some offset. It is the same gas only if several peaks match, or a second line does.
    peaks = len(runs(np.nan_to_num(reference) > 0.1 * np.nanmax(reference, initial=0)))
    seconds = (_correlations(reference, _profile(other, each + velocity), lags) for each in lines[1:3])
    if offset and peaks < 3 and not any(each[lags + round(offset / step)] > _GOOD_MATCH for each in seconds):
        return 0.0
    # Each third of the absorber should ask for that offset. One dissenter may be an unrelated line, and is
    # heeded only in a file that is already known to be off.
    third, dissenters = (velocity - low) * 3 // (high - low + step), 0
    for part in (_correlations(reference, np.where(third == number, own, np.nan), lags) for number in range(3)):
        is_far = abs((part.argmax() - lags) * step - offset) > max(
            _TORN_KMS, _TORN_FWHMS * C_KMS / other.spectrum.resolution.min()
        )
        dissenters += bool(is_far and part.max() > max(_GOOD_MATCH, part[lags + round(offset / step)] + _TORN_GAIN))
    return np.nan if dissenters > (offset == 0) else offset


def combine(first: Normalised, second: Normalised) -> Normalised:
    """One spectrum for the search: the weighted mean on ``first``'s pixels, and ``second``'s own beyond them."""
    flux, error = rebin(second.position, second.flux, second.error, first.position)
    weights = [np.divide(1, sigma**2, out=np.zeros_like(sigma), where=sigma > 0) for sigma in (first.error, error)]
    summed = np.maximum(weights[0] + weights[1], 1e-300)
    merged = replace(
        first,
        flux=np.where(summed > 1e-300, (weights[0] * first.flux + weights[1] * flux) / summed, 1),
        error=summed**-0.5 * (summed > 1e-300),
    )
    after = first.position.searchsorted(second.position).clip(1, len(first.position) - 1)
    nearest = np.minimum(abs(first.position[after] - second.position), abs(first.position[after - 1] - second.position))
    beyond = nearest > 0.5 * (first.width[after] + second.width)
    order = np.argsort(np.concatenate([first.position, second.position[beyond]]), kind="stable")
    arrays = {name: values for name, values in vars(merged).items() if isinstance(values, np.ndarray)}
    joined: dict[str, Any] = {
        name: np.concatenate([values, getattr(second, name)[beyond]])[order] for name, values in arrays.items()
    }
    return replace(merged, **joined)


def combine_all(orders: Sequence[Normalised]) -> Normalised:
    """The sum of a file's orders, by halves so that the cost is n·log n."""
    half = len(orders) // 2
    return combine(combine_all(orders[:half]), combine_all(orders[half:])) if half else orders[0]
