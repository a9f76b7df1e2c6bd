"""Echelle orders, and pixels that are descending, shuffled or repeated.

Every function takes a list of arrays: wavelength, flux, error and any others.
"""

import numpy as np

from hpcvp.errors import InputError

Arrays = list[np.ndarray]
# Ascending runs shorter than this, on average, are shuffled rows and not echelle orders.
_SHORTEST_ORDER = 20
# Pixels closer than this share of their wavelength (0.3 m/s) are the same pixel.
_SAME = 1e-9
# Far more repeats of each wavelength than any file has exposures: the column was rounded, or is not a wavelength.
_MOST_ADJACENT_REPEATS = 0.2


def split_orders(arrays: Arrays, labels: np.ndarray | None, name: str) -> list[Arrays]:
    """The orders that hold data, blue to red, each strictly ascending.

    ``labels`` gives each pixel's order, if the file does. Otherwise an order starts where the wavelengths go back
    over ground already covered.
    """
    if labels is None:
        orders = _runs(arrays, name)
    else:
        orders = [
            run for label in np.unique(labels) for run in _runs([array[labels == label] for array in arrays], name)
        ]
    if len(orders) == 1:
        return orders
    distinct = {(order[0].tobytes(), order[1].tobytes()): order for order in orders if (order[2] > 0).any()}
    return sorted(distinct.values(), key=lambda order: order[0][0])


def _runs(arrays: Arrays, name: str) -> list[Arrays]:
    steps = np.diff(arrays[0])
    if (steps < 0).sum() > (steps > 0).sum():
        arrays, steps = [array[::-1] for array in arrays], -steps[::-1]
    if (steps > _SAME * arrays[0][1:]).all():
        return [[np.ascontiguousarray(array) for array in arrays]]
    if (steps == 0).mean() > _MOST_ADJACENT_REPEATS:
        raise InputError(f"{name}: neighbouring rows repeat their wavelengths; save the wavelengths with more digits")
    starts = np.flatnonzero(steps < 0) + 1
    lows, highs = np.sort(arrays[0][np.r_[0, starts]]), np.sort(arrays[0][np.r_[starts - 1, -1]])
    covered_twice = np.diff(np.sort(arrays[0]).searchsorted([lows[1:], highs[:-1]]), axis=0).max(initial=0)
    if (
        len(steps) < _SHORTEST_ORDER * (len(starts) + 1)
        or covered_twice < 2
        or np.diff(np.r_[0, starts, len(steps)]).min() < 2
    ):
        return [average_repeats(arrays)]
    return [average_repeats(list(run)) for run in zip(*(np.split(array, starts) for array in arrays), strict=True)]


def average_repeats(arrays: Arrays) -> Arrays:
    """In ascending order, with repeats of one pixel averaged by inverse variance."""
    order = np.argsort(arrays[0], kind="stable")
    wavelength, flux, error, *others = (array[order] for array in arrays)
    starts = np.flatnonzero(np.diff(wavelength, prepend=0) > _SAME * wavelength)
    # Rows that are exact copies add no information.
    error[1:][(np.diff(wavelength) == 0) & (np.diff(flux) == 0) & (np.diff(error) == 0)] = 0
    unit = error.max(initial=0, where=np.isfinite(error))
    weight = np.divide(unit, error, out=np.zeros_like(error), where=error > 0) ** 2
    summed = np.add.reduceat(weight, starts)
    means = [
        np.divide(
            np.add.reduceat(np.where(weight > 0, array, 0) * weight, starts),
            summed,
            out=array[starts],
            where=summed > 0,
        )
        for array in (flux, *others)
    ]
    error = np.divide(unit, np.sqrt(summed), out=np.zeros_like(summed), where=summed > 0)
    return [wavelength[starts], means[0], error, *means[1:]]


def best_pixels(orders: list[Arrays]) -> Arrays:
    """One ascending row from ``orders``. Where two overlap, each keeps the side on which its S/N is the higher."""
    kept = [orders[0]]
    for red in orders[1:]:
        blue = kept[-1]
        shared = blue[0] >= red[0][0]
        if shared.any():
            snr = [np.divide(part[1], part[2], out=np.zeros_like(part[1]), where=part[2] > 0) for part in (blue, red)]
            lead = np.cumsum(np.r_[0, snr[0][shared] - np.interp(blue[0][shared], red[0], snr[1], right=0)])
            count = max(1, len(shared) - int(shared.sum()) + int(lead.argmax()))
            kept[-1] = [array[:count] for array in blue]
        beyond = red[0] > kept[-1][0][-1] + np.ptp(red[0]) / len(red[0]) / 2
        if beyond.any():
            kept.append([array[beyond] for array in red])
    return [np.concatenate(arrays) for arrays in zip(*kept, strict=True)]
