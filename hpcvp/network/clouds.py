"""What the network for complexes sees, what it learns, and how its answer becomes a list of clouds.

It sees four lines on an even grid of velocities: the doublet, and the two strongest lines of a companion ion.
A cloud is a row of (kind, v, b, area, companion). Its area is log₁₀(τ₀·b) of its strongest line, which makes the
network blind to the ion, and ``companion`` is log₁₀ of the companion's τ₀ over the lead's.
"""

from typing import NamedTuple

import numpy as np

LINES = 4
#: A cloud's kind is METAL, or 1 + the number of the line in which it is an interloper.
METAL = 0
KIND, VELOCITY, WIDTH, AREA, COMPANION = FIELDS = range(5)
#: The network has two maps for metal clouds, so that a narrow one can lie on a broad one, and one for each line's
#: interlopers. A map gives each pixel the expected number of clouds, and their offset, ln b, area and companion.
MAPS = 2 + LINES
CHANNELS = 5 * LINES + 3
_BROAD_KMS = 7.0
# A cloud is taught as a Gaussian of this many pixels, and gathered from this many either side.
_BLUR, _REACH = 0.8, 2
_NEARBY = np.arange(-_REACH, _REACH + 1)
#: Companions weaker than this are all alike to the network.
FAINTEST_COMPANION = -1.7


class Lines(NamedTuple):
    """Absorbers on one grid: ``flux`` and ``error`` (n, LINES, pixels), with error 0 where there is no pixel."""

    flux: np.ndarray
    error: np.ndarray
    ratio: np.ndarray  # (n, 2): the weaker line's optical depth over the stronger's, in each pair
    sigma: np.ndarray  # (n,): the LSF's, in km/s


def encode(lines: Lines) -> np.ndarray:
    """The network's input, (n, pixels, CHANNELS). Of the errors it holds only each line's typical one."""
    flux, error = lines.flux.astype(np.float32), lines.error.astype(np.float32)
    valid = error > 0
    bright = np.where(valid, np.clip(flux, 0.05, 1) ** 4, 0)
    noise = ((bright * error).sum(axis=2, keepdims=True) + 1e-9) / (bright.sum(axis=2, keepdims=True) + 1e-9)
    # A missing pixel takes the value of the last good one, if that is near.
    pixel = np.arange(flux.shape[2])
    last = np.maximum.accumulate(np.where(valid, pixel, -9), axis=2)
    depth = np.where(pixel - last < 4, 1 - np.take_along_axis(flux, np.maximum(last, 0), 2).clip(-0.5, 2), 0)
    light = 1 - depth
    out = np.empty((len(flux), CHANNELS, len(pixel)), np.float32)
    out[:, :LINES] = 2 * depth
    # −ln F, bent smoothly into a straight line where the flux is within the noise of zero.
    out[:, LINES : 2 * LINES] = -np.log(0.5 * (light + np.sqrt(light * light + 4 * np.minimum(noise, 0.2) ** 2)))
    out[:, 2 * LINES : 3 * LINES] = 0.5 * np.arcsinh(depth / (2 * noise))
    out[:, 3 * LINES : 4 * LINES] = ~valid
    out[:, 4 * LINES : 5 * LINES] = 0.5 * np.log(noise) + 1.5
    out[:, 5 * LINES : -1], out[:, -1] = 2 * lines.ratio[..., None] - 1, np.log(lines.sigma)[:, None] - 1
    return np.ascontiguousarray(out.transpose(0, 2, 1))


def targets(clouds: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """The maps (n, pixels, MAPS, 5) that stand for ``clouds``, (n, most, 5), whose spare rows are NaN."""
    maps = np.zeros((len(clouds), len(velocity), MAPS, len(FIELDS)), np.float32)
    absorber, number = np.nonzero(np.isfinite(clouds[..., KIND]))
    kind, v, b, area, companion = clouds[absorber, number].T[..., None]
    place = (v - velocity[0]) / (velocity[1] - velocity[0])
    pixel = np.rint(place).astype(int) + _NEARBY
    share = np.exp(-0.5 * ((pixel - place) / _BLUR) ** 2)
    share /= share.sum(axis=1, keepdims=True)
    which = np.where(kind == METAL, b > _BROAD_KMS, kind + 1).astype(int)
    values = np.stack(np.broadcast_arrays(share, place - pixel, np.log(b), area, companion), axis=-1)
    inside = (pixel >= 0) & (pixel < len(velocity))
    order = np.argsort(share[inside], kind="stable")  # so that a pixel ends with its nearest cloud's values
    at = tuple(each[inside][order] for each in np.broadcast_arrays(absorber[:, None], pixel, which))
    maps[(*at, slice(1, None))] = values[inside][order, 1:]
    np.add.at(maps, (*at, 0), share[inside][order])
    return maps


def decode(maps: np.ndarray, velocity: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The clouds in one absorber's ``maps`` whose probability is at least ``least``, and those probabilities.

    The likeliest place gives up one cloud's worth of its expected number, until none has enough left.
    """
    clouds, chances, box = [], [], np.ones(len(_NEARBY))
    step, left = velocity[1] - velocity[0], maps[..., 0].astype(float)
    for kind in np.flatnonzero(np.add.reduceat(left.sum(axis=0), [0, *range(2, MAPS)]) >= least).tolist():
        own = slice(0, 2) if kind == METAL else slice(kind + 1, kind + 2)
        while True:
            count = left[:, own].sum(axis=1)
            gathered = np.convolve(count, box, "same")
            if gathered.max() < least:
                break
            middle = int(np.convolve(count * (gathered >= least), [0.3, 0.8, 1, 0.8, 0.3], "same").argmax())
            if gathered[middle] < least:
                middle = int(gathered.argmax())
            near = slice(max(middle - _REACH, 0), middle + _REACH + 1)
            shares = left[near, own]
            totals = shares.sum(axis=0)
            best = int(totals.argmax())
            weight = shares[:, best] / totals[best]
            offset, log_b, area, companion = weight @ maps[near, own.start + best, 1:]
            clouds.append((kind, weight @ velocity[near] + step * offset, np.exp(log_b), area, companion))
            chances.append(min(gathered[middle], 1))
            owed = max(1 - totals[best], 0)
            shares[:, best] *= 1 - min(1 / totals[best], 1)
            shares *= 1 - min(owed / max(shares.sum(), 1e-9), 1)
    return np.array(clouds).reshape(-1, len(FIELDS)), np.array(chances)
