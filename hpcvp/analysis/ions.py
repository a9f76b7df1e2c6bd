"""Which ions share an absorber's clouds, and which need clouds of their own."""

from collections.abc import Sequence

import numpy as np

from hpcvp.analysis import cutout
from hpcvp.analysis.sightline import SEARCHED_IONS, Prepared
from hpcvp.physics.atomic import C_KMS, COMMON_IONS, COMPANIONS, HIGH_IONS, HYDROGEN
from hpcvp.physics.detection import BLUE_SIGMA
from hpcvp.search.candidates import Absorber
from hpcvp.search.owners import SELECT_KMS

#: For ``--also``: every metal ion that has a line outside the forest.
ALL = "all"


def is_same_phase(one: str, other: str) -> bool:
    return (one in HIGH_IONS) == (other in HIGH_IONS) and (one in HYDROGEN) == (other in HYDROGEN)


def is_same_gas(one: Absorber, other: Absorber) -> bool:
    (low, high), (start, stop) = (np.add(cutout.extent(each), each.centre) for each in (one, other))
    return bool(low < stop + SELECT_KMS and start < high + SELECT_KMS)


def _asked_for(prepared: Prepared, also: Sequence[str]) -> list[str]:
    """With ALL spelled out, the usual ions first."""
    every = [ion for ion in (*COMMON_IONS, *prepared.table.ions) if ion not in HYDROGEN] if ALL in also else []
    return list(dict.fromkeys([*(ion for ion in also if ion != ALL), *every]))


def ions_of(prepared: Prepared, absorber: Absorber, also: Sequence[str], *, companions: bool) -> list[str]:
    """The ions on an absorber's clouds, the lead first.

    An ion that was asked for brings those whose lines lie on its own, as MgI and CrII do on ZnII's.
    """
    asked = [ion for ion in _asked_for(prepared, also) if is_same_phase(ion, absorber.ion)]
    table, (low, high) = prepared.table.ions, cutout.extent(absorber)
    usual = [absorber.ion, *COMPANIONS.get(absorber.ion, ()) * companions]
    if not companions or (not asked and absorber.ion in SEARCHED_IONS):
        return list(dict.fromkeys([*usual, *asked]))
    own = [absorber.ion, *asked]
    used = cutout.covered_lines(
        prepared.whole, absorber, own, prepared.table, prepared.z_forest, needed=[absorber.ion, *also]
    )
    places = np.array([np.inf, *(line.position for line in used)])
    blended = [
        ion
        for ion in COMMON_IONS
        if is_same_phase(ion, absorber.ion)
        if any(abs(places - line.position).min() < min(high - low, SELECT_KMS) + SELECT_KMS for line in table[ion][:2])
    ]
    return list(dict.fromkeys([*usual, *asked, *blended]))


def other_phases(prepared: Prepared, absorbers: Sequence[Absorber], also: Sequence[str]) -> list[Absorber]:
    """An absorber for the ions in ``also`` that cannot share the clouds of any found there.

    Its lead is the first of them that shows, or else the first that is covered.
    """
    added: list[Absorber] = []
    for absorber in absorbers if also else ():
        for ion in _asked_for(prepared, also):
            if any(is_same_phase(ion, other.ion) and is_same_gas(absorber, other) for other in (*absorbers, *added)):
                continue
            velocity = absorber.centre + np.linspace(*cutout.extent(absorber), 30)
            ions = [each for each in _asked_for(prepared, also) if is_same_phase(each, ion)]
            lines = cutout.covered_lines(
                prepared.whole, absorber._replace(ion=""), ions, prepared.table, prepared.z_forest, needed=also
            )
            shown = [
                line
                for line in lines
                if prepared.whole.at(prepared.whole.ratio, line.position + velocity, 0).max() > BLUE_SIGMA
            ]
            found = prepared.search.at(np.expm1(absorber.centre / C_KMS), (shown or lines)[0].ion) if lines else None
            if found is None:
                break
            added.append(found)
    return added
