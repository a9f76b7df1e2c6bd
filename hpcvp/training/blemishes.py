"""What real spectra have and simulated ones lack, added afresh to each training batch."""

import numpy as np

# The share of doublets that gets each blemish. Most stay clean, so that clean data lose nothing.
_DEAD_SHARE, _GAP_SHARE, _CONTINUUM_SHARE, _INTERLOPER_SHARE = 0.3, 0.03, 0.1, 0.05
_MOST_DEAD = 0.1
_CONTINUUM_ERROR = 0.01
_INTERLOPER_REACH_KMS = 70.0


def add_blemishes(
    flux: np.ndarray, error: np.ndarray, velocity: np.ndarray, rng: np.random.Generator, *, interlopers: bool = True
) -> None:
    """Add dead pixels, gaps, continuum errors and unrelated lines to arrays of shape (n, 2, pixels), in place."""
    pixels = len(velocity)

    def some(share: float) -> np.ndarray:
        return np.flatnonzero(rng.random(len(flux)) < share)

    rows = some(_CONTINUUM_SHARE)
    level, slope = rng.normal(0, _CONTINUUM_ERROR, (2, len(rows), 2, 1)).astype(np.float32)
    flux[rows] *= 1 + level + slope * np.linspace(-1, 1, pixels, dtype=np.float32)

    rows = some(_INTERLOPER_SHARE * interlopers)
    member = rng.integers(2, size=len(rows))
    centre, width, depth = rng.uniform(
        [-_INTERLOPER_REACH_KMS, 3, 0], [_INTERLOPER_REACH_KMS, 12, 0.8], (len(rows), 3)
    ).T
    dip = (depth**2)[:, None] * np.exp(-0.5 * np.minimum(((velocity - centre[:, None]) / width[:, None]) ** 2, 60))
    # Dimming the flux dims its noise too; put back what photon statistics would leave.
    noise = error[rows, member] * np.sqrt(dip * (1 - dip)) * rng.standard_normal(dip.shape, np.float32)
    flux[rows, member] = flux[rows, member] * (1 - dip) + noise

    rows = some(_DEAD_SHARE)
    rows = np.repeat(rows, rng.integers(1, int(2 + 2 * pixels * _MOST_DEAD), len(rows)))
    error.reshape(len(flux), -1)[rows, rng.integers(2 * pixels, size=len(rows))] = 0

    rows = some(_GAP_SHARE)
    member, middle = rng.integers(2, size=len(rows)), rng.integers(pixels, size=(len(rows), 1))
    error[rows, member] *= abs(np.arange(pixels) - middle) > pixels ** rng.random((len(rows), 1))
