"""Cutting an absorber's pixels out of a sightline's files."""

from collections.abc import Sequence

import numpy as np

from hpcvp.physics.atomic import INTERLOPER, AtomicTable, Transition
from hpcvp.physics.detection import runs
from hpcvp.physics.scene import Observation, Stretch
from hpcvp.search.candidates import Absorber
from hpcvp.search.features import Features
from hpcvp.search.path import is_clear
from hpcvp.spectra.normalise import Normalised

# The continuum on each side of an absorber, in km/s and in LSF σ. Clouds may lie in the inner half of it.
_MARGIN_KMS, _MARGIN_SIGMAS = 110.0, 9.0
# A companion's line needs this share of its pixels, and a window this many.
_LEAST_COVER, _LEAST_PIXELS = 0.3, 8
# A line weaker than this share of its ion's strongest covered one joins only if that is this deep.
_WEAK_SHARE, _DEEP = 0.1, 0.7


def margin_kms(features: Features) -> float:
    return max(_MARGIN_KMS, _MARGIN_SIGMAS * features.sigma)


def extent(absorber: Absorber) -> tuple[float, float]:
    """The absorber's first and last velocity about its centre."""
    ranges = absorber.ranges - absorber.centre if len(absorber.ranges) else np.zeros(1)
    return float(ranges.min()), float(ranges.max())


def covered_lines(
    features: Features,
    absorber: Absorber,
    ions: Sequence[str],
    table: AtomicTable,
    z_qso: float | None,
    *,
    every_line: bool = False,
) -> list[Transition]:
    """The lines of ``ions`` worth fitting in one file, each ion's strongest first.

    A companion's line is left out where the forest or the sky would swamp it, and where it can add nothing.
    With ``every_line``, as for the ions that a user lists, each ion is treated as the lead is.
    """
    low, high = extent(absorber)
    velocity = absorber.centre + np.linspace(low - 20, high + 20, 8 + min(round((high - low) / features.sigma), 200))
    chosen: list[Transition] = []
    for ion in ions:
        strongest, depth = 0.0, 0.0
        for rank, line in enumerate(table.ions[ion]):
            position = line.position + velocity
            if position[-1] < features.position[0] or position[0] > features.position[-1]:
                continue
            is_lead = (every_line or ion == absorber.ion) and (
                rank < 2 or sum(other.ion == ion for other in chosen) < 2
            )
            cover = features.at(features.covered, position, 0).mean()
            if not (cover > 0 if is_lead else cover >= _LEAST_COVER and is_clear(position, z_qso).all()):
                continue
            if not strongest:
                strongest, depth = line.strength, features.at(features.depth, position, 0).max()
                shows = features.at(features.ratio, position, 0).max() > 3
            elif not is_lead and (not shows or (line.strength < _WEAK_SHARE * strongest and depth < _DEEP)):
                continue
            chosen.append(line)
    return chosen


def _orders_showing(orders: Sequence[Normalised], start: float, stop: float) -> list[Normalised]:
    """An order's continuum is poor where it ends in a line, so one that ends here serves only if none runs through."""
    some = [order for order in orders if order.position[0] < stop and order.position[-1] > start]
    return [order for order in some if order.position[0] <= start and order.position[-1] >= stop] or some


def cut_out(
    orders: Sequence[Normalised],
    features: Features,
    absorber: Absorber,
    lines: Sequence[Transition],
    ions: Sequence[str],
    table: AtomicTable,
    file: int,
    margin: float,
) -> list[Observation]:
    """The pixels around ``lines``, in the rest frame of the absorber's centre. Windows that overlap become one.

    ``features`` are those of the sum of a file's ``orders``.
    """
    low, high = extent(absorber)
    windows: list[list[float]] = []
    for place in sorted(line.position for line in lines):
        if windows and place + low - margin < windows[-1][1]:
            windows[-1][1] = place + high + margin
        else:
            windows.append([place + low - margin, place + high + margin])
    observations = []
    shown = [
        (start, stop, order)
        for start, stop in windows
        for order in _orders_showing(orders, start + absorber.centre, stop + absorber.centre)
    ]
    for start, stop, spectrum in shown:
        part = spectrum.between(start + absorber.centre, stop + absorber.centre)
        position, error = spectrum.position[part] - absorber.centre, spectrum.error[part].copy()
        own = [
            line
            for ion in ions
            for line in table.ions[ion]
            if start - high - margin / 2 < line.position < stop - low + margin / 2
        ]
        ours = np.zeros(len(position), bool)
        for line in own:
            ours |= (position > line.position + low - margin / 2) & (position < line.position + high + margin / 2)
        # Absorption that runs out of the window is another's, and cannot be fitted from one side.
        ratio = np.interp(spectrum.position[part], features.position, features.ratio)
        for first, last in runs(ratio > 1):
            if (first == 0 or last == len(error)) and ratio[first:last].max() > 4:
                error[first:last] *= ours[first:last]
        if np.count_nonzero(error) >= _LEAST_PIXELS:
            stretch = Stretch(position, spectrum.width[part], spectrum.resolution[part], [*own, INTERLOPER])
            factors = float(spectrum.noise_pixel[part].mean()), float(spectrum.noise_line[part].mean())
            density = features.line_density([line.position + absorber.centre + np.array([low, high]) for line in own])
            observations.append(
                Observation(stretch, spectrum.flux[part], error, spectrum.continuum[part], file, *factors, density)
            )
    return observations
