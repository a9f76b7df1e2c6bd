"""Peaks in a noisy profile."""

from collections.abc import Iterator

import numpy as np

# Two peaks are separate when the lower one rises this many σ above the dip between them.
_PROMINENCE_SIGMAS = 2.1
# A peak's extent ends where the profile has fallen to this share of it.
_FOOT = 0.3


def local_peaks(values: np.ndarray, threshold: np.ndarray | float, half: int) -> list[int]:
    """The places above ``threshold`` that nothing within ``half`` of them exceeds."""
    inner = values[1:-1]
    places = np.flatnonzero((inner > values[:-2]) & (inner >= values[2:]) & (values > threshold)[1:-1]) + 1
    return [at for at in places.tolist() if values[at] >= values[max(0, at - half) : at + half + 1].max()]


def prominent_peaks(profile: np.ndarray, spread: np.ndarray, sigmas: float) -> Iterator[tuple[int, int, int]]:
    """The peaks above ``sigmas`` × ``spread`` that a clear dip parts from their neighbours, each with its two ends."""
    kept = local_peaks(profile, sigmas * spread, 2)
    while True:
        dips = [left + int(profile[left:right].argmin()) for left, right in zip(kept, kept[1:], strict=False)]
        lower = [min(pair, key=profile.__getitem__) for pair in zip(kept, kept[1:], strict=False)]
        rises = (profile[lower] - profile[dips]) / np.hypot(spread[lower], spread[dips]) if dips else np.empty(0)
        if not len(rises) or rises.min() > _PROMINENCE_SIGMAS:
            break
        kept.remove(lower[rises.argmin()])
    for peak, left, right in zip(kept, [0, *dips], [*dips, len(profile) - 1], strict=False):
        faint = np.flatnonzero(profile[left : right + 1] < _FOOT * profile[peak]) + left
        yield peak, max([left, *faint[faint < peak]]), min([right, *faint[faint > peak]])
