"""VPFIT's files: reading its components, and writing its input with the pixels that we fitted."""

import json
import logging
import math
import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.physics.atomic import C_KMS, UNKNOWN
from hpcvp.store.catalogue import Catalogue
from hpcvp.store.listed import ListedCloud
from hpcvp.textfile import read_lines

log = logging.getLogger(__name__)
_COMPONENT = re.compile(r"\s*(\?\?|>>|<<|<>|__|[A-Z][a-z]?\s*[IVX]+\**)\s+(?=[-+.\d])(.*)")
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[Ee][-+]?\d+)?|\*+|(?i:nan))([A-Za-z%]{0,2})")
_REGION = re.compile(r"\s*(\*|%%|\S+\s+\d+\s+[\d.]+\s+[\d.]+)")
_CALIBRATIONS = (">>", "<<", "<>", "__")
# A column's label after this letter marks a sum and not a tie. It is the usual value of VPFIT's "lastchtied".
_LAST_TIE = "v"
_LABELS = [first + second for first in string.ascii_lowercase[:22] for second in string.ascii_lowercase]
_SIGHTLINE = "! sightline: "


class _Line(NamedTuple):
    """``values`` and ``labels`` are for z, b and log N, and ``errors`` for the last two."""

    number: int
    ion: str
    values: list[float]
    labels: list[str]
    errors: tuple[float, float]


def is_vpfit(path: Path) -> bool:
    return bool(re.search(r"\.f?(13|26)$", path.name)) or any(
        re.match(r"%%\s*\S+\s+\d", line) for line in read_lines(path)
    )


def read_vpfit(path: Path) -> list[ListedCloud]:
    """A lower-case label defines a tie and its upper case follows it. Upper case that follows nothing fixes."""
    text = read_lines(path)
    lines = list(_components(path, text))
    _unsum(path, lines)
    defined = {(place, label) for line in lines for place, label in enumerate(line.labels) if label.islower()}
    name = next((line.removeprefix(_SIGHTLINE).strip() for line in text if line.startswith(f'{_SIGHTLINE}"')), '""')
    clouds = []
    for _, ion, values, labels, errors in lines:
        fixed = tuple(bool(label) and (place, label.lower()) not in defined for place, label in enumerate(labels))
        ties = tuple(
            f"fixed at {value}" if is_fixed else label.lower()
            for value, label, is_fixed in zip(values, labels, fixed, strict=True)
        )
        clouds.append(ListedCloud(ion, values[0], values[1], values[2], ties, fixed, "", json.loads(name), *errors))
    return clouds


def _components(path: Path, text: list[str]) -> Iterator[_Line]:
    """An input line reads "ion log N z b". Output, whose regions begin with %%, reads "ion z ± b ± log N ±"."""
    is_output = path.name.endswith("26") or any(line.lstrip().startswith("%%") for line in text)
    count, skipped = 6 if is_output else 3, 0
    for number, line in enumerate((line.partition("!")[0] for line in text), 1):
        found = _COMPONENT.match(line)
        if not found and (not line.strip() or line.lstrip().startswith("#") or _REGION.match(line)):
            continue
        if found and found[1] in _CALIBRATIONS:
            skipped += 1
            continue
        cells = [cell for word in (found[2].split()[:count] if found else ()) if (cell := _NUMBER.fullmatch(word))]
        if not found or len(cells) < count:
            raise InputError(f"{path}, line {number}: is not a VPFIT component of a known kind; mend or remove it")
        numbers, order = (
            [math.nan if "*" in cell[1] else float(cell[1]) for cell in cells],
            (0, 2, 4) if is_output else (1, 2, 0),
        )
        values = [numbers[place] for place in order]
        values[2] = math.log10(values[2]) if values[2] > 100 else values[2]  # VPFIT takes N itself too
        errors = (numbers[3], numbers[5]) if is_output else (math.nan, math.nan)
        ion = UNKNOWN if found[1] == "??" else found[1].replace(" ", "")
        yield _Line(number, ion, values, [cells[place][2] for place in order], errors)
    if skipped:
        log.warning("%s: %d shifts, continua and zero levels are not used, since hpcvp fits its own", path, skipped)


def _unsum(path: Path, lines: list[_Line]) -> None:
    """In a run of one ion with a summing label, or led by %, the first column is the total: undo that."""
    runs: list[list[_Line]] = []
    for before, line in zip([None, *lines], lines, strict=False):
        label = line.labels[2]
        if "%" not in label and label[:1].lower() <= _LAST_TIE:
            continue
        last = before.labels[2] if before and runs and runs[-1][-1] is before and before.ion == line.ion else ""
        if "%" not in label and ("%" in last or label == last or (label.isupper() and label == last.upper())):
            runs[-1].append(line)
        else:
            runs.append([line])
    for first, *others in runs:
        own = 10 ** first.values[2] - sum(10 ** line.values[2] for line in others)
        if own <= 0:
            raise InputError(f"{path}, line {first.number}: this summed column is below those that it sums; raise it")
        first.values[2] = math.log10(own)
        for line in (first, *others):
            line.labels[2] = ""
    if runs:
        log.warning("%s: summed columns were split into their clouds' own, which are all left free", path)


def vpfit_files(result: Catalogue, path: Path) -> Iterator[tuple[Path, str]]:
    """The names and texts of an export: an input file for each sightline, each after the files of its pixels."""
    rows, names = result["components"][:], result["systems"]["sightline"]
    rows = rows[np.isfinite(rows["v"]) & (rows["flags"] & (flags.UPPER_LIMIT | flags.NO_DATA) == 0)]
    if not len(rows) or not np.isfinite(rows["z"]).all():
        raise InputError(f"{result.path}: has no clouds, or clouds without redshifts; export it as .csv")
    if not result.is_from_fit:
        yield path, "\n".join(["   *", "  *", *_cloud_lines(rows, result.path), ""])
        return
    groups, segments = (
        np.split(rows, np.flatnonzero(np.diff(np.unique(names, return_inverse=True)[1][rows["system"]])) + 1),
        result["segments"][:],
    )
    taken: set[str] = set()
    for number, own in enumerate(groups):
        name = names[own["system"][0]].decode(errors="replace")
        stem = re.sub(r"[^\w.+-]", "_", path.stem + f"-{name[-40:]}" * (len(result["sightlines"]) > 1), flags=re.ASCII)
        stem += f"-{number}" * (stem.lower() in taken)
        taken.add(stem.lower())
        regions = []
        for layer, parts in enumerate(_layers(result, segments[np.isin(segments["system"], own["system"])]), 1):
            data = path.with_name(f"{stem}-pixels{layer}.txt")
            yield (
                data,
                "".join(f"{wave:.7f} {flux:.6g} {error:.6g} 1\n" for part in parts for wave, flux, error, _ in part),
            )
            regions += [
                f"{data.name}    1  {part[0, 0]:.4f}  {part[-1, 0]:.4f}  vfwhm={C_KMS / np.median(part[:, 3]):.3f}"
                for part in parts
            ]
        lines = [_SIGHTLINE + json.dumps(name), "   *", *regions, "  *", *_cloud_lines(own, result.path), ""]
        yield path.with_name(stem + path.suffix) if len(result["sightlines"]) > 1 else path, "\n".join(lines)


def _layers(result: Catalogue, segments: np.ndarray) -> list[list[np.ndarray]]:
    """Rows of (wavelength, flux, error, R) for each segment, dealt into as few ascending files as will hold them.

    The fitted shift and zero level are taken out. A pixel that two absorbers share is written once.
    """
    parts, written = [], dict[tuple[int, float, float], int]()
    for segment in segments:
        pixels = result["pixels"][segment["first_pixel"] : segment["first_pixel"] + segment["pixels"]]
        keys = [(segment["file"], round(wave, 6), width) for wave, width in pixels[["wavelength", "width"]].tolist()]
        pixels = pixels[[written.setdefault(key, segment["system"]) == segment["system"] for key in keys]]
        contrast, wavelength = 1 - segment["zero"], pixels["wavelength"] * math.exp(-segment["shift"] / C_KMS)
        error = np.where(pixels["error"] > 0, pixels["error"] / contrast, -1)
        parts += [np.column_stack([wavelength, 1 - (1 - pixels["flux"]) / contrast, error, pixels["resolution"]])] * (
            len(pixels) > 1
        )
    layers: list[list[np.ndarray]] = []
    for part in sorted(parts, key=lambda part: part[0, 0]):
        if (layer := next((layer for layer in layers if layer[-1][-1, 0] < part[0, 0]), None)) is None:
            layers.append(layer := [])
        layer.append(part)
    return layers


def _cloud_lines(rows: np.ndarray, source: Path) -> Iterator[str]:
    """Each cloud's ions, tied in z and b."""
    clouds, labels = (
        np.split(rows, np.flatnonzero(np.diff(rows["system"]) | np.diff(rows["component"])) + 1),
        iter(_LABELS),
    )
    if sum(len(cloud) > 1 for cloud in clouds) > len(_LABELS):
        raise InputError(f"{source}: has more clouds in a sightline than VPFIT can label; export it as .csv")
    for cloud in clouds:
        label = next(labels) if len(cloud) > 1 else "  "
        for number, row in enumerate(cloud):
            ion, tie = (
                "??" if row["ion"] == UNKNOWN.encode() else row["ion"].decode(),
                label.upper() if number else label,
            )
            # A temperature on the first ion of a tie fixes it; 1 K makes the widths turbulent.
            kelvin = row["temperature"] if "temperature" in (rows.dtype.names or ()) else math.nan
            heat = 0.0 if number or len(cloud) == 1 else kelvin if kelvin > 1 else 1.0
            yield f"   {ion:<6} {row['logn']:10.5f} {row['z']:14.8f}{tie} {row['b']:9.4f}{tie}     0.00   {heat:.2E}  0"
