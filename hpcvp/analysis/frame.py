"""From an absorber's own velocities to redshifts and observed wavelengths."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.measure import KEPT_SAMPLES, Measurement
from hpcvp.fitting.posterior import Posterior
from hpcvp.physics.atomic import C_KMS, INTERLOPER, UNKNOWN
from hpcvp.store.records import Component, Generation, Line, Segment, System, Total


class AbsorberRows(NamedTuple):
    """One absorber's part of each table. The two long tables come as columns."""

    system: System
    components: Sequence[Component]
    totals: Sequence[Total] = ()
    lines: Sequence[Line] = ()
    segments: Sequence[Segment] = ()
    generations: Sequence[Generation] = ()
    pixels: dict[str, Any] | None = None
    samples: dict[str, Any] | None = None


def in_observed_frame(
    found: Measurement, data: AbsorberData, posterior: Posterior | None, centre: float, offsets: dict[int, float]
) -> AbsorberRows:
    """``centre`` is the data's zero as c·ln(1 + z). The velocities that come out are about the absorber's redshift."""
    components = []
    for row in found.components:
        place, origin, wavelength = centre + (found.middle if math.isnan(row.v) else row.v), found.middle, math.nan
        if row.ion == UNKNOWN:  # it has a wavelength, the z of Lyα there, and a velocity beside the nearest line
            wavelength, place = math.exp(place / C_KMS), place - INTERLOPER.position
            origin += data.lines.position[abs(data.lines.position - row.v).argmin()]
        velocities = {name: getattr(row, name) - origin for name in ("v", "v_lo", "v_hi")}
        components.append(row._replace(z=math.expm1(place / C_KMS), wavelength=wavelength, **velocities))
    return AbsorberRows(
        found.system._replace(z=math.expm1((centre + found.middle) / C_KMS)),
        components,
        found.totals,
        found.lines,
        [row._replace(offset=offsets[row.file]) for row in found.segments],
        pixels=found.pixels | {"wavelength": np.exp((found.pixels["position"] + centre) / C_KMS)},
        samples=None if posterior is None else _samples(posterior.thinned(KEPT_SAMPLES), data, centre),
    )


def _samples(kept: Posterior, data: AbsorberData, centre: float) -> dict[str, Any]:
    order = np.lexsort((kept.clouds.v, kept.owner))
    clouds, masses = kept.clouds[order], {line.ion: line.mass for line in data.lines.transitions}
    cloud, ion = np.nonzero(clouds.present)
    excess = np.array([*(masses[data.ions[0]] / masses[name] - 1 for name in data.ions), 0])
    return {
        "sample": kept.owner[cloud],
        "component": cloud - kept.owner.searchsorted(kept.owner[cloud]),
        "ion": np.array([*data.ions, UNKNOWN], "S")[ion],
        "z": np.expm1((centre + clouds.v - INTERLOPER.position * ~clouds.is_metal)[cloud] / C_KMS),
        "logn": clouds.logn[cloud, ion],
        "b": clouds.b[cloud] * np.sqrt(1 + clouds.thermal[cloud] * excess[ion]),
    }
