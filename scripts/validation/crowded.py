"""Crowded sightlines drawn with ``wofz``: ten absorbers with all their usual ions, many of them crossing."""

from typing import NamedTuple

import mocks
import numpy as np
from scipy.ndimage import gaussian_filter1d

from hpcvp.physics.atomic import C_KMS, atomic_table

TABLE, Z_QSO, SPAN = atomic_table().ions, 2.6, (4450, 6800)
#: Each ion's mean log ratio to its lead.
RATIOS = {
    "MgII": {
        "FeII": -0.4,
        "MgI": -1.9,
        "MnII": -2.3,
        "SiII": 0.1,
        "AlII": -1.0,
        "AlIII": -1.2,
        "CII": 0.9,
        "OI": 0.6,
        "CaII": -2.2,
    },
    "CIV": {"SiIV": -0.9, "NV": -1.4},
}


class TrueAbsorber(NamedTuple):
    """``clouds`` has, for each ion, rows of (c·ln(1 + z), b, log N). ``sigmas`` is the weaker member's significance."""

    ion: str
    clouds: dict
    sigmas: float
    shares_a_line: bool


def _clouds(lead, place, rng):
    count = rng.geometric(0.3)
    v, logn = (
        place + rng.normal(0, rng.uniform(15, 70), count) * (count > 1),
        rng.uniform(11.8, rng.uniform(12.5, 14.3), count),
    )
    b = (6 * rng.lognormal(0, 0.45, count)).clip(2, 20) * (1.8 if lead == "CIV" else 1)
    ratios = {ion: (mean, 0.25, 0.25) for ion, mean in RATIOS[lead].items()}
    return mocks.with_companions(v, b, logn + 0.77 * (lead == "CIV"), {lead: (0, 0, 0), **ratios}, rng)


def _places(lead):
    low, high = C_KMS * np.log(SPAN) + (800, -800)
    return low - TABLE[lead][0].position, min(high - TABLE[lead][1].position, C_KMS * np.log1p(Z_QSO))


def draw(number, seed=0):
    """A spectrum and its absorbers. Two pairs share a line of their doublets, and two more cross with other ions."""
    rng, drawn = np.random.default_rng([seed, 7, number]), []
    while len(drawn) < 10:
        lead, crossing = ("MgII", "CIV")[rng.integers(2)], len(drawn) in (1, 3, 5, 7)
        place = rng.uniform(*_places(lead))
        if crossing:
            other, other_place, clouds, _ = drawn[-1]
            theirs = TABLE[other][:2] if len(drawn) < 4 else [line for ion in clouds for line in TABLE[ion][:3]]
            place = (
                other_place
                + rng.choice([line.position for line in theirs])
                - TABLE[lead][rng.integers(2)].position
                + rng.normal(0, 10)
            )
        is_apart = all(abs(place - at) > 750 for ion, at, *_ in drawn if ion == lead)
        if _places(lead)[0] < place < _places(lead)[1] and is_apart:
            drawn.append((lead, place, _clouds(lead, place, rng), len(drawn) < 4))
        elif crossing and rng.random() < 0.02:  # there may be no room for anything that crosses the last one
            drawn.pop()
    every = [(ion, rows) for _, _, clouds, _ in drawn for ion, rows in clouds.items()]
    for lead, place, *_ in drawn:  # the other phase of the same gas, where its own doublet is out of reach
        other = "CIV" if lead == "MgII" else "MgII"
        if rng.random() < 0.5 and not _places(other)[0] - 2000 < place < _places(other)[1] + 2000:
            every += _clouds(other, place, rng).items()
    snr, fine = rng.uniform(20, 60), mocks.fine_grid(*C_KMS * np.log(SPAN), rng)
    spectrum = mocks.spectrum_of(
        fine, sum(mocks.optical_depth(fine, TABLE[ion], rows) for ion, rows in every), snr, rng
    )
    absorbers = []
    for lead, place, clouds, shares in drawn:
        near = place + TABLE[lead][1].position + np.arange(-400, 400, mocks.PIXEL_KMS / 4)
        depth = 1 - np.exp(-mocks.optical_depth(near, TABLE[lead][1:2], clouds[lead]))
        sigma = C_KMS / mocks.RESOLUTION / 2.35482 / mocks.PIXEL_KMS
        sigmas = gaussian_filter1d(depth, 4 * sigma * np.sqrt(2)).max() * snr * np.sqrt(2 * np.sqrt(np.pi) * sigma)
        absorbers.append(TrueAbsorber(lead, clouds, sigmas, shares))
    return spectrum, absorbers
