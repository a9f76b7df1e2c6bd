"""Cutting an absorber's pixels out of a sightline's files."""

from collections.abc import Callable, Sequence

import numpy as np

from hpcvp.physics.atomic import INTERLOPER, AtomicTable, Transition
from hpcvp.physics.detection import RED_SIGMA, runs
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
# Another absorber's model is taken to be uncertain by this share of light × depth, and hides all below this light.
_SHADE_ERROR, _LEAST_LIGHT = 0.2, 0.05
#: The share of the light that other absorbers leave in some observed pixels.
Light = Callable[[Stretch], np.ndarray]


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
    z_forest: float | None,
    *,
    needed: Sequence[str],
    every_line: bool = False,
) -> list[Transition]:
    """The lines of ``ions`` worth fitting in one file, each ion's strongest first.

    A line is left out where the forest or the sky would swamp it, unless its ion is ``needed`` and has no other, or
    ``every_line`` is wanted. So is one that can add nothing, as the line before it is too weak to show.
    """
    low, high = extent(absorber)
    velocity = absorber.centre + np.linspace(low - 20, high + 20, 8 + min(round((high - low) / features.sigma), 200))
    first, last = features.position[0] - velocity[-1], features.position[-1] - velocity[0]
    chosen: list[Transition] = []
    for ion in ions:
        inside = [line for line in table.ions[ion] if first < line.position < last]
        if (every_line or ion == absorber.ion) and not {*inside} & {*table.leading(ion)}:
            continue
        cover = {line: features.at(features.covered, line.position + velocity, 0).mean() for line in inside}
        usable = [
            line
            for line in inside
            if cover[line] >= _LEAST_COVER and is_clear(line.position + velocity, z_forest).all()
        ]
        sure: list[Transition] = []
        if ion in needed:
            covered = [line for line in inside if cover[line] > 0]
            # A doublet's members go together, wherever one of them lies.
            is_pair = table.has_doublet(ion) and covered[:2] == list(table.ions[ion][:2])
            if every_line or is_pair and (not usable or {*covered[:2]} & {*usable}):
                sure = covered[:2]
            else:  # the forest thickens towards the blue
                sure = usable[:2] or sorted(covered[:2], key=lambda line: line.wavelength)[-1:]
        deepest = 0.0
        for line in (own := sorted({*usable, *sure}, key=lambda line: -line.strength)):
            if (
                line is not own[0]
                and line not in sure
                and (deepest == 0 or (line.strength < _WEAK_SHARE * own[0].strength and deepest < _DEEP))
            ):
                break
            chosen.append(line)
            shows = features.at(features.ratio, line.position + velocity, 0).max() > RED_SIGMA
            deepest = max(deepest, features.at(features.depth, line.position + velocity, 0).max()) * shows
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
    light: Light | None,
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
        if len(position) < _LEAST_PIXELS:
            continue
        shade = (
            light(Stretch(spectrum.position[part], spectrum.width[part], spectrum.resolution[part], ()))
            if light
            else np.ones(len(error))
        )
        error = np.hypot(error, _SHADE_ERROR * shade * (1 - shade)) * (error > 0) * (shade > _LEAST_LIGHT)
        shade = np.maximum(shade, _LEAST_LIGHT)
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
                Observation(
                    stretch,
                    spectrum.flux[part] / shade,
                    error / shade,
                    spectrum.continuum[part],
                    file,
                    *factors,
                    shade,
                    density,
                )
            )
    return observations
