"""An expert's table of clouds, as absorbers to refit."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcvp.analysis.cutout import covered_lines
from hpcvp.analysis.sightline import SEARCHED_IONS, Prepared
from hpcvp.errors import InputError
from hpcvp.fitting import fit as fitting
from hpcvp.fitting.data import MAX_CLOUDS, AbsorberData
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.moves import Proposer
from hpcvp.fitting.prior import Prior
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.trials import Judge
from hpcvp.physics.atomic import C_KMS, INTERLOPER, UNKNOWN
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.detection import RED_SIGMA
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V
from hpcvp.search.candidates import Absorber
from hpcvp.search.contest import LINK_KMS
from hpcvp.search.owners import SELECT_KMS
from hpcvp.store.listed import ListedCloud


def _velocity(cloud: ListedCloud) -> float:
    return C_KMS * math.log1p(cloud.z)


def listed_absorbers(clouds: Sequence[ListedCloud], prepared: Prepared) -> list[tuple[Absorber, list[ListedCloud]]]:
    """The clouds grouped into absorbers: those at the sightline's redshifts, or all.

    Each is led by one of its ions that is covered: a lead ion if it has one, and else the first listed.
    """
    leads, redshifts = prepared.sightline.ions or SEARCHED_IONS, [z for z, _ in prepared.sightline.redshifts]
    groups: list[list[ListedCloud]] = []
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
        covered = (
            each
            for each in choices
            if covered_lines(prepared.whole, each, [each.ion], prepared.table, None, needed=[each.ion], every_line=True)
        )
        loose = [cloud for cloud in clouds if cloud.ion == UNKNOWN and cloud.system == group[0].system]
        absorbers.append((next(covered, choices[0]), group + loose))
    if not absorbers:
        prepared.notes.append(
            f"{prepared.sightline.name}: --components lists no cloud for it{' at that --z' * bool(redshifts)}"
        )
    return absorbers


def is_seen(cloud: ListedCloud, data: AbsorberData, centre: float) -> bool:
    """Whether an absorber's pixels show a listed cloud."""
    if cloud.ion != UNKNOWN:
        return cloud.ion in data.ions
    return bool(abs(data.scene.position - (INTERLOPER.position + _velocity(cloud) - centre)).min() < 2 * cloud.b)


def _merged(clouds: Sequence[ListedCloud]) -> list[list[ListedCloud]]:
    """Ions that are tied in both z and b are one cloud, unless they are fixed at different values."""
    merged: list[list[ListedCloud]] = []

    def joins(cloud: ListedCloud, other: ListedCloud) -> bool:
        clash = any(
            cloud.fixed[place] and other.fixed[place] and cloud[1 + place] != other[1 + place] for place in (0, 1)
        )
        return (
            UNKNOWN not in (cloud.ion, other.ion)
            and cloud.ion != other.ion
            and all(cloud.ties[:2])
            and cloud.ties[:2] == other.ties[:2]
            and not clash
        )

    for cloud in clouds:
        if (ions := next((ions for ions in merged if all(joins(cloud, other) for other in ions)), None)) is None:
            merged.append(ions := [])
        ions.append(cloud)
    return merged


def fit_listed(listed: Sequence[ListedCloud], data: AbsorberData, centre: float, criterion: str) -> tuple[Fit, bool]:
    """The least-squares fit of a user's clouds, and whether any parameter is fixed or tied to another cloud's.

    The clouds are also tried all shifted to where they fit best, since a redshift by eye is often off. If they
    include no interloper, those that the criterion wants are added.
    """
    if len(_merged(listed)) > MAX_CLOUDS:
        raise InputError(
            f"--components lists {len(_merged(listed))} clouds in one absorber; fit at most {MAX_CLOUDS} at a time"
        )
    (clouds, labels), prior = _starting_clouds(listed, data, centre), Prior.about(data)
    movable, starts = clouds.is_metal & (labels[:, V] > 0), [clouds]
    if movable.any() and (movable == clouds.is_metal).all():
        problem, _ = fitting.pose(data, prior.flat(), clouds, labels * 0, data.everywhere, calibrate=False)
        shifts = np.arange(data.reach[0] - clouds.v[movable].min(), data.reach[1] - clouds.v[movable].max(), data.sigma)
        moved = [Clouds(clouds.rows + np.outer(movable * shift, np.arange(data.scene.stride) == V)) for shift in shifts]
        costs = [
            fitting.solve(data, fitting.Solution(np.zeros(data.scene.head), each), problem, 0, Effort()).cost
            for each in moved
        ]
        starts += [moved[int(np.argmin(costs))]] if moved else []
    fits = [fitting.fit(data, start, prior.flat(), free=labels, effort=Effort(300, 0.01)) for start in starts]
    best = fits[-1] if fits[-1].chi2 < fits[0].chi2 - RED_SIGMA**2 else fits[0]
    best = _with_interlopers(best, prior, criterion) if clouds.is_metal.all() else best
    is_fixed = (labels[:, [V, B]] == 0).any() or (labels[:, COLUMN:][clouds.present] == 0).any()
    return replace(best, prior=prior), bool(is_fixed or (np.bincount(labels.ravel())[2:] > 1).any())


def _with_interlopers(fit: Fit, prior: Prior, criterion: str) -> Fit:
    """With unrelated lines added one at a time, for as long as one of them is what the model most lacks."""
    proposer, judge, fit = Proposer(fit.data), Judge(criterion, fit.data.sigma), replace(fit, prior=prior)
    while len(fit.clouds) < MAX_CLOUDS:
        children = judge.children(fit, proposer.growth(fit, thorough=False))
        if not children or children[0].move.kind != "interloper":
            break
        line = children[0].clouds[-1]
        free = np.vstack([fit.free, fitting.free_parameters(fit.data, line)])
        trial = fitting.fit(
            fit.data, fit.clouds + line, prior.flat(), head=fit.head, free=free, effort=Effort(300, 0.01)
        )
        if judge.score(trial := replace(trial, prior=prior)) >= judge.score(fit):
            break
        fit = trial
    return fit


def _starting_clouds(clouds: Sequence[ListedCloud], data: AbsorberData, centre: float) -> tuple[Clouds, np.ndarray]:
    """The clouds, and labels of what is free (1), fixed (0) and tied (higher).

    Where the widths of a cloud's ions differ, the difference is heat. Fixing a parameter holds all that is tied to it.
    """
    masses, merged = {line.ion: line.mass for line in data.lines.transitions}, _merged(clouds)
    rows, labels = (
        np.full((len(merged), data.scene.stride), ABSENT),
        np.zeros((len(merged), data.scene.stride), int),
    )
    held = {
        (place, cloud.ties[place]) for cloud in clouds for place in range(3) if cloud.fixed[place] and cloud.ties[place]
    }
    ties: dict[tuple[int, str], int] = {}
    ions_and_unknown = [*data.ions, UNKNOWN]

    def label(cloud: ListedCloud, place: int) -> int:
        if cloud.fixed[place] or (place, cloud.ties[place]) in held:
            return 0
        return ties.setdefault((place, cloud.ties[place]), len(ties) + 2) if cloud.ties[place] else 1

    for row, free, ions in zip(rows, labels, merged, strict=True):
        ions.sort(key=lambda cloud: (not cloud.fixed[1], ions_and_unknown.index(cloud.ion)))
        first, last, placed = ions[0], ions[-1], max(ions, key=lambda cloud: cloud.fixed[0])
        excess = [masses[data.ions[0]] / masses.get(cloud.ion, masses[data.ions[0]]) - 1 for cloud in (first, last)]
        share = data.first_thermal if data.widths == "thermal" and first.ion != UNKNOWN else 0.0
        if len(ions) > 1 and data.widths in ("auto", "both"):
            ratio = (last.b / first.b) ** 2
            share = float(np.clip((ratio - 1) / (excess[1] - ratio * excess[0] or math.inf), 0, 1))
        row[V] = _velocity(placed) - centre + INTERLOPER.position * (first.ion == UNKNOWN)
        row[B], row[THERMAL] = first.b / math.sqrt(1 + share * excess[0]), share
        free[V], free[B] = label(placed, 0), label(first, 1)
        free[THERMAL] = data.has_temperature(Clouds(row[None]), np.ones((1, len(ions))))[0] and free[B] > 0
        for cloud in ions:
            place = COLUMN + ions_and_unknown.index(cloud.ion)
            row[place], free[place] = cloud.logn, label(cloud, 2)
    return Clouds(rows), labels
