"""An expert's table of clouds, as absorbers to refit."""

import math
from collections.abc import Sequence

import numpy as np

from hpcvp.fitting.engine import Engine
from hpcvp.physics.atomic import C_KMS, INTERLOPER, UNKNOWN
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V
from hpcvp.spectra.cutout import covered_lines
from hpcvp.spectra.search import LINK_KMS, SELECT_KMS, Absorber
from hpcvp.stages.sightline import SEARCHED_IONS, Prepared
from hpcvp.store.clouds import FIXED, Cloud


def _velocity(cloud: Cloud) -> float:
    return C_KMS * math.log1p(cloud.z)


def listed_absorbers(clouds: Sequence[Cloud], prepared: Prepared) -> list[tuple[Absorber, list[Cloud]]]:
    """The clouds grouped into absorbers: those at the sightline's redshifts, or all.

    Each is led by one of its ions that is covered: a lead ion if it has one, and else the first listed.
    """
    leads, redshifts = prepared.sightline.ions or SEARCHED_IONS, [z for z, _ in prepared.sightline.redshifts]
    groups: list[list[Cloud]] = []
    for cloud in sorted((cloud for cloud in clouds if cloud.ion != UNKNOWN), key=lambda cloud: (cloud.system, cloud.z)):
        if (
            groups
            and cloud.system == groups[-1][-1].system
            and (cloud.system or _velocity(cloud) - _velocity(groups[-1][-1]) < LINK_KMS)
        ):
            groups[-1].append(cloud)
        else:
            groups.append([cloud])
    absorbers = []
    for group in groups:
        ranges = np.array([(_velocity(cloud) - 2 * cloud.b, _velocity(cloud) + 2 * cloud.b) for cloud in group])
        if redshifts and not any(
            ranges.min() - SELECT_KMS < C_KMS * math.log1p(z) < ranges.max() + SELECT_KMS for z in redshifts
        ):
            continue
        present = [cloud.ion for cloud in clouds if cloud in group]
        choices = [
            Absorber(ion, ranges, math.nan, float(ranges.mean()))
            for ion in dict.fromkeys((*leads, *present))
            if ion in present
        ]
        covered = (each for each in choices if covered_lines(prepared.whole, each, [each.ion], prepared.table, None))
        loose = [cloud for cloud in clouds if cloud.ion == UNKNOWN and cloud.system == group[0].system]
        absorbers.append((next(covered, choices[0]), group + loose))
    if not absorbers:
        prepared.notes.append(
            f"{prepared.sightline.name}: --components lists no cloud for it{' at that --z' * bool(redshifts)}"
        )
    return absorbers


def starting_rows(clouds: Sequence[Cloud], engine: Engine, centre: float) -> tuple[np.ndarray, np.ndarray]:
    """The engine's rows, and its labels of what is free (1), fixed (0) and tied (higher).

    Ions whose z and b follow the same rules become one cloud. If their widths differ, the difference is heat.
    """
    masses = {line.ion: line.mass for line in engine.lines}
    merged: dict[tuple, dict[str, Cloud]] = {}
    for number, cloud in enumerate(clouds):
        seen = abs(engine.scene.position - (INTERLOPER.position + _velocity(cloud) - centre)).min() < 2 * cloud.b
        if cloud.ion in masses or (cloud.ion == UNKNOWN and seen):
            z_rule, b_rule, _ = cloud.rules
            key: tuple = (z_rule, b_rule, cloud.z if z_rule == FIXED else 0)
            # Fixed widths are each ion's own, unless they agree.
            key = (*key, cloud.b * (b_rule == FIXED)) if z_rule and b_rule and cloud.ion != UNKNOWN else (number,)
            merged.setdefault((number,) if cloud.ion in merged.get(key, {}) else key, {})[cloud.ion] = cloud
    rows, labels = (
        np.full((len(merged), engine.scene.stride), ABSENT),
        np.zeros((len(merged), engine.scene.stride), int),
    )
    ties: dict[tuple[int, str], int] = {}

    def label(parameter: int, rule: str) -> int:
        return 0 if rule == FIXED else ties.setdefault((parameter, rule), len(ties) + 2) if rule else 1

    for row, free, ions in zip(rows, labels, merged.values(), strict=True):
        first, *others = (ions[ion] for ion in engine.ions if ion in ions)
        lightness = [
            masses[engine.ions[0]] / masses.get(cloud.ion, masses[engine.ions[0]]) - 1 for cloud in (first, *others)
        ]
        share = engine.thermal if engine.widths == "thermal" and first.ion != UNKNOWN else 0.0
        if others and engine.widths != "thermal":
            ratio = (others[-1].b / first.b) ** 2
            share = float(np.clip((ratio - 1) / (lightness[-1] - ratio * lightness[0] or math.inf), 0, 1))
        row[V] = _velocity(first) - centre + INTERLOPER.position * (first.ion == UNKNOWN)
        row[B], row[THERMAL] = first.b / math.sqrt(1 + share * lightness[0]), share
        free[V], free[B] = label(V, first.rules[0]), label(B, first.rules[1])
        free[THERMAL] = engine.has_temperature(row[None], np.ones((1, len(ions))))[0] and free[B] > 0
        for cloud in ions.values():
            place = COLUMN + engine.ions.index(cloud.ion)
            row[place], free[place] = cloud.logn, label(COLUMN, cloud.rules[2])
    return rows, labels
