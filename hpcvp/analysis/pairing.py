"""Which rows of a catalogue answer to which entries of a truth or of another fitter's table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.analysis.stored import is_measured
from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, UNKNOWN
from hpcvp.report.metrics import LABELS, STRONG_SIGMAS, Paired
from hpcvp.store.catalogue import Catalogue
from hpcvp.store.doublets import DoubletSet
from hpcvp.store.listed import ListedCloud
from hpcvp.store.mocks import Truth

# A reference cloud belongs to an absorber that has a cloud this near, in km/s.
_SAME_ABSORBER_KMS = 100.0
_Clouds = list[tuple[str, float, float, float]]


class Pairing(NamedTuple):
    """The paired clouds, the reference's (ion, v, b, log N) for some systems, and the summed columns compared."""

    paired: Paired
    models: dict[int, _Clouds]
    totals: list[dict[str, Any]]


def pair_with_truth(result: Catalogue, data: DoubletSet, most_models: int) -> Pairing:
    """Row by row."""
    if not all(data.has(f"truth/{label}") for label in LABELS):
        raise InputError(f"{data.path}: has no truth; give a simulated set, or a table of z, logn and b")
    ids, *values = data.columns(("id", *(f"truth/{label}" for label in LABELS)))
    if result.is_from_fit or len(ids) != len(result["systems"]) or (ids != result["systems"]["id"]).any():
        raise InputError(f"{result.path}: was not predicted from {data.path}; give the set that it came from")
    rows = result["components"][:]
    kept = is_measured(rows) & np.isfinite(values).all(axis=0)
    models = {
        int(row): [(rows["ion"][row].decode(), values[0][row], values[2][row], values[1][row])]
        for row in np.flatnonzero(kept)[:most_models]
    }
    return Pairing(
        Paired(rows[kept], {label: column[kept] for label, column in zip(LABELS, values, strict=True)}), models, []
    )


def pair_with_clouds(result: Catalogue, clouds: Sequence[ListedCloud], most_models: int) -> Pairing:
    """By redshift. Within an absorber and ion, two clouds pair if each is the other's nearest, and within its width."""
    systems, rows = result["systems"][:], result["components"][:]
    rows = rows[is_measured(rows) & np.isfinite(rows["z"]) & (rows["ion"] != UNKNOWN.encode())]
    by_sightline = defaultdict(list)
    for cloud in clouds:
        by_sightline[cloud.sightline].append(cloud)
    chosen, reference, models, totals = [], [], dict[int, _Clouds](), []
    for own in np.split(rows, np.flatnonzero(np.diff(rows["system"])) + 1) if len(rows) else ():
        number = int(own["system"][0])
        system, name = (
            systems[number],
            systems["sightline"][number : number + 1].astype(bytes)[0].decode(errors="replace"),
        )
        theirs = [
            (
                cloud.ion or system["ion"].decode(),
                C_KMS * np.log((1 + cloud.z) / (1 + system["z"])),
                cloud.b,
                cloud.logn,
            )
            for cloud in by_sightline[name] + by_sightline[""]
        ]
        theirs = [
            cloud
            for cloud in theirs
            if abs(cloud[1] - own["v"]).min() < _SAME_ABSORBER_KMS and cloud[0].encode() in own["ion"]
        ]
        if theirs and len(models) < most_models:
            models[number] = theirs
        for ion in dict.fromkeys(cloud[0] for cloud in theirs):
            ours, (v, b, logn) = (
                own[own["ion"] == ion.encode()],
                np.array([cloud[1:] for cloud in theirs if cloud[0] == ion]).T,
            )
            apart = abs(ours["v"][:, None] - v)
            for row, other in enumerate(apart.argmin(axis=1)):
                if apart[:, other].argmin() == row and apart[row, other] < max(b[other], ours["b"][row], 3):
                    chosen.append(ours[row])
                    reference.append((v[other], logn[other], b[other]))
            sums = {"logn": np.log10(np.sum(10 ** ours["logn"])), "reference logn": np.log10(np.sum(10**logn))}
            counts = {
                "clouds": len(ours),
                "reference clouds": len(v),
                "lower limit": bool((ours["flags"] & flags.LOWER_LIMIT).any()),
            }
            totals.append({"system": number, "z": f"{system['z']:.5f}", "ion": ion, **sums, **counts})
    return Pairing(
        Paired(np.array(chosen, rows.dtype), dict(zip(LABELS, np.reshape(reference, (-1, 3)).T, strict=True))),
        models,
        totals,
    )


def match_survey(result: Catalogue, truths: Sequence[Truth]) -> tuple[dict[str, Any], list[Truth], np.ndarray]:
    """Completeness and purity; the true absorbers of the sightlines and ions that were searched, and which were
    found.
    """
    systems, names = result["systems"][:], {name.decode() for name in result["sightlines"]["id"]}
    ions = set(result.options["ions"]) or {ion.decode() for ion in np.unique(result["path"]["ion"])} or {"MgII"}
    truths, rows_of = [truth for truth in truths if truth.sightline in names and truth.ion in ions], defaultdict(list)
    for number, system in enumerate(systems):
        rows_of[system["sightline"].decode(), system["ion"].decode()].append(number)
    found, is_real, pulls = np.zeros(len(truths), bool), np.zeros(len(systems), bool), []
    for index, truth in enumerate(truths):
        slack = _SAME_ABSORBER_KMS / C_KMS * (1 + truth.z_min)
        own = [
            number
            for number in rows_of[truth.sightline, truth.ion]
            if truth.z_min - slack < systems["z"][number] < truth.z_max + slack
        ]
        found[index], is_real[own] = bool(own), True
        if len(own) == 1 and not systems["flags"][own[0]] & flags.LOWER_LIMIT:
            pulls.append((systems["logn_total"][own[0]] - truth.logn) / systems["logn_total_err"][own[0]])
    strong = np.array([truth.significance > STRONG_SIGMAS for truth in truths], bool)

    def share(mask: np.ndarray) -> float:
        return float(mask.mean()) if len(mask) else np.nan

    figures = {
        "sightlines": len(names),
        "true_absorbers": len(truths),
        "true_above_6_sigma": int(strong.sum()),
        "reported": len(systems),
        "false": int((~is_real).sum()),
        "completeness": share(found[strong]),
        "completeness_of_all": share(found),
        "purity": share(is_real),
        "unsaturated_totals_within_2_sigma": share(np.abs(pulls) < 2),
    }
    return figures, truths, found
