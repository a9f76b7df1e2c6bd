"""``info``: a few lines on any of our files, or on a spectrum."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.recipe import r2_labels
from hpcvp.report import text
from hpcvp.store import catalogue, doublets, model
from hpcvp.store.doublets import open_doublets
from hpcvp.store.stamp import is_whole, read_stamp

# A catalogue from fit with no more systems than this is printed whole.
_PRINTED_SYSTEMS, _PRINTED_NOTES = 30, 5


def info(path: str | Path, **reading: Any) -> str:
    """Describe a doublet set, model, catalogue, report or spectrum. ``reading`` goes to ``read_spectrum``."""
    path = Path(path)
    stamp = read_stamp(path)
    kind = stamp.get("kind")
    if kind not in (None, doublets.KIND) and path.is_dir() and not is_whole(path):
        raise InputError(f"{path}: has files missing or changed; copy it again, or rerun the command that made it")
    if kind == catalogue.KIND:
        lines = _catalogue(path)
    elif kind == model.KIND:
        lines = _model(path)
    elif "summary" in stamp:
        lines = [f"{path}: {kind}", *stamp["summary"]]
    elif path.is_dir() or stamp or path.suffix in (".h5", ".hdf5") or not path.exists():
        lines = _doublets(path)
    else:
        lines = _spectrum(path, reading)
    return "\n".join(lines)


def failures(path: Path) -> str:
    """One line on the sightlines that failed in a result, or nothing."""
    stamp = read_stamp(path)
    count, first = int(stamp.get("failed", 0)), stamp.get("first_failure", "")
    if stamp.get("kind") == catalogue.KIND:
        with catalogue.open_catalogue(path) as result:
            for rows in result.blocks("sightlines"):
                failed = rows["message"][rows["status"] == b"failed"]
                count, first = count + len(failed), first or b"".join(failed[:1]).decode()
    return f"{count} sightline{'s' * (count > 1)} failed and the rest are done; the first: {first}" if count else ""


def _doublets(path: Path) -> list[str]:
    data = open_doublets(path)
    resolution = data.shards[0].resolution
    lines = [
        f"{path}: doublet set of {len(data):,} {'complexes' if data.is_complex else f'{data.ion} doublets'} in "
        f"{len(data.shards)} file{'s' * (len(data.shards) > 1)}",
        f"  {len(data.velocity)} pixels from {data.velocity[0]:.1f} to {data.velocity[-1]:.1f} km/s, "
        + (f"R = {resolution:.0f}" if np.isfinite(resolution) else "R given for each"),
    ]
    if data.recipe and path.is_dir():
        draws = json.loads(data.stamp["options"])["count"]
        if data.is_complex:
            return [*lines, f"  {_complexes(data.recipe)}"]
        lines += [
            f"  {draws:,} draws, {100 * (1 - len(data) / draws):.1f}% not detected",
            text.prior(data.recipe["prior"]),
        ]
    return lines


def _complexes(recipe: dict[str, Any]) -> str:
    (low, high), snr = recipe["complexes"]["resolution"], recipe["prior"]["snr"]
    names = " and ".join(recipe["complexes"]["doublets"])
    return f"complexes of {names} at R = {low:.0f} to {high:.0f} and S/N {snr[0]:g} to {snr[1]:g}"


def _model(path: Path) -> list[str]:
    found = model.open_model(path)
    recipe, last = found.recipe, found.stamp["history"][-1]
    title = f"{path}: {recipe.network.kind} model of {found.stamp['parameters']:,} parameters, for"
    subject = [f"{title} {recipe.ion} at R = {recipe.instrument.resolution:.0f}", text.prior(recipe.as_dict()["prior"])]
    return [
        *([f"{title} {_complexes(recipe.as_dict())}"] if recipe.network.kind == "complex" else subject),
        f"  {len(found.stamp['history'])} epochs; held-out R² of {r2_labels(recipe)}: "
        f"{', '.join(f'{value:.4f}' for value in last['r2'])}",
    ]


def _catalogue(path: Path) -> list[str]:
    with catalogue.open_catalogue(path) as result:
        count = len(result["systems"])
        lines = [f"{path}: catalogue of {count:,} absorber{'s' * (count != 1)}"]
        if not result.is_from_fit:
            lines[0] += f", by method {result.options['method']}"
        else:
            lines[0] += f" in {len(result['sightlines']):,} sightline{'s' * (len(result['sightlines']) != 1)}"
            if skipped := sum(int((rows["status"] == b"skipped").sum()) for rows in result.blocks("sightlines")):
                lines[0] += f", of which {skipped:,} skipped"
            first = result["sightlines"][:1000]
            notes = dict.fromkeys(
                [
                    *(b"read as: " + note for note in first["assumed"] if note),
                    *first["message"][first["status"] == b"ok"],
                ]
            )
            lines += [f"  {note.decode()}" for note in list(filter(None, notes))[:_PRINTED_NOTES]]
            if count <= _PRINTED_SYSTEMS:
                return lines + text.absorbers(result["systems"][:], result["components"][:], result["totals"][:])
        return lines + text.flag_counts(result.stamp["flag_counts"])


def _spectrum(path: Path, reading: dict[str, Any]) -> list[str]:
    from hpcvp.spectra.read import read_spectrum

    if path.suffix == ".toml":
        raise InputError(f"{path}: is a recipe; give a doublet set, a model, a catalogue or a spectrum")
    spectrum = read_spectrum(path, **reading)
    valid = spectrum.error > 0
    return [
        f"{spectrum.name}: spectrum of {len(valid):,} pixels, {valid.sum():,} valid, from "
        f"{spectrum.wavelength[0]:.2f} to {spectrum.wavelength[-1]:.2f} Å",
        f"  read as: {spectrum.assumed}",
        f"  median S/N {np.median(spectrum.flux[valid] / spectrum.error[valid]):.4g} a pixel",
        *["  it states no resolution: fit needs --resolution"] * (spectrum.resolution is None),
    ]
