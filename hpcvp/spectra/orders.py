"""Making one ascending row of pixels from descending, shuffled or overlapping ones."""

import numpy as np

from hpcvp.errors import InputError

# Ascending runs shorter than this, on average, are shuffled rows and not echelle orders.
_SHORTEST_ORDER = 20
# Pixels closer than this share of their wavelength (0.3 m/s) are the same pixel.
_SAME = 1e-9
# Far more repeats of each wavelength than any file has exposures: the column was rounded, or is not a wavelength.
_MOST_ADJACENT_REPEATS = 0.2


def merge_orders(arrays: list[np.ndarray], name: str) -> list[np.ndarray]:
    """``arrays`` are wavelength, flux, error and any others. Returns them with strictly ascending wavelengths.

    Repeats of one pixel are averaged by inverse variance. Where two orders overlap on different grids, each
    keeps the side on which it is the less noisy, since resampling would blur the lines.
    """
    steps = np.diff(arrays[0])
    if (steps < 0).sum() > (steps > 0).sum():
        arrays, steps = [array[::-1] for array in arrays], -steps[::-1]
    if (steps > _SAME * arrays[0][1:]).all():
        return [np.ascontiguousarray(array) for array in arrays]
    if (steps == 0).mean() > _MOST_ADJACENT_REPEATS:
        raise InputError(f"{name}: neighbouring rows repeat their wavelengths; save the wavelengths with more digits")
    wavelength, error = arrays[0], arrays[2]
    keep, orders = np.ones(len(wavelength), bool), np.split(np.arange(len(wavelength)), np.flatnonzero(steps < 0) + 1)
    if len(wavelength) >= _SHORTEST_ORDER * len(orders):
        orders.sort(key=lambda order: wavelength[order[0]])
        for number, red in enumerate(orders[1:], 1):
            for blue in orders[max(0, number - 3) : number]:
                _settle_overlap(wavelength, error, keep, blue[keep[blue]], red[keep[red]])
    order = np.flatnonzero(keep)[np.argsort(wavelength[keep], kind="stable")]
    wavelength, flux, error, *others = (array[order] for array in arrays)
    starts = np.flatnonzero(np.diff(wavelength, prepend=0) > _SAME * wavelength)
    # Rows that are exact copies add no information.
    error[1:][(np.diff(wavelength) == 0) & (np.diff(flux) == 0) & (np.diff(error) == 0)] = 0
    unit = np.median(error[error > 0])
    weight = np.divide(unit, error, out=np.zeros_like(error), where=error > 0) ** 2
    summed = np.add.reduceat(weight, starts)
    means = [
        np.divide(np.add.reduceat(weight * array, starts), summed, out=array[starts], where=summed > 0)
        for array in (flux, *others)
    ]
    return [
        wavelength[starts],
        means[0],
        np.divide(unit, np.sqrt(summed), out=np.zeros_like(summed), where=summed > 0),
        *means[1:],
    ]


def _settle_overlap(
    wavelength: np.ndarray, error: np.ndarray, keep: np.ndarray, blue: np.ndarray, red: np.ndarray
) -> None:
    if not len(blue) or not len(red):
        return
    inner = blue[
        (wavelength[blue] >= wavelength[red[0]] * (1 - _SAME)) & (wavelength[blue] <= wavelength[red[-1]] * (1 + _SAME))
    ]
    half_pixel = np.ptp(wavelength[red]) / len(red) / 2
    red = red[wavelength[red] <= wavelength[blue[-1]] + half_pixel]
    if not len(inner) or (
        len(inner) == len(red) and np.allclose(wavelength[inner], wavelength[red], rtol=_SAME, atol=0)
    ):
        return
    noise = np.where(error > 0, error, 10 * error.max())
    blue_is_better = noise[inner] <= np.interp(wavelength[inner], wavelength[red], noise[red])
    cut = wavelength[inner[np.argmax(np.cumsum(np.where(blue_is_better, 1, -1)))]]
    keep[inner[wavelength[inner] > cut]] = keep[red[wavelength[red] <= cut + half_pixel]] = False
