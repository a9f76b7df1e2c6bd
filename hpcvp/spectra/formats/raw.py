"""What a reader hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcvp.errors import InputError

# Rows that all share this much of their wavelengths are several objects, and not the orders of one.
_SAME_RANGE = 0.9


@dataclass(frozen=True)
class Raw:
    """A spectrum as its file has it. ``error`` is a σ, and 0 where the file marks a pixel bad."""

    wavelength: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    layout: str
    unit: str | None = None
    air: bool | str | None = None  # text is the file's own words, where they are ambiguous
    resolution: np.ndarray | float | None = None
    frame: str | None = None
    correction_kms: float | None = None  # from that frame to the barycentric one
    z_qso: float | None = None
    target: str = ""  # where a file holds several
    order: np.ndarray | None = None  # a number for each pixel, where the file tells its orders apart
    position: tuple[float, float] = (np.nan, np.nan)  # right ascension and declination, in degrees
    survey_id: str = ""  # a TARGETID, or PLATE-MJD-FIBRE
    not_a_target: str = ""  # what it is, if the survey says that it is no object's spectrum
    notes: tuple[str, ...] = ()  # what was left out, or taken on trust

    def noting(self, *notes: str) -> "Raw":
        return replace(self, notes=(*self.notes, *notes))


def as_sigma(values: np.ndarray, kind: str) -> np.ndarray:
    """An uncertainty, which is an "error", a "var" or an "ivar", as σ in float64; 0 where it is not positive."""
    values = np.asarray(values, float)
    return np.power(values, {"error": 1, "var": 0.5, "ivar": -0.5}[kind], out=np.zeros_like(values), where=values > 0)


def split_rows(raw: Raw, count: int, names: Sequence[str] = ()) -> list[Raw]:
    """A spectrum of ``count`` equal rows end to end: as one of many orders, or as a target for each row.

    Rows are targets if they have ``names`` that differ, or if they all cover the same wavelengths.
    """
    if count == 1:
        return [raw]
    rows = [array.reshape(count, -1) for array in (raw.wavelength, raw.flux, raw.error)]
    low, high = np.where(rows[0] > 0, rows[0], np.inf).min(axis=1), np.nanmax(rows[0], axis=1)
    if len(set(names)) < count and high.min() - low.max() < _SAME_RANGE * (high.max() - low.min()):
        return [replace(raw, order=np.repeat(np.arange(count), rows[0].shape[1]))]
    names = names if len(set(names)) == count else [f"row{number + 1}" for number in range(count)]
    return [
        replace(raw, wavelength=wavelength, flux=flux, error=error, target=name)
        for wavelength, flux, error, name in zip(*rows, names, strict=True)
    ]


def join_extensions(parts: Sequence[Raw], path: object) -> list[Raw]:
    """One spectrum for each target, whose orders are the extensions that show it."""
    targets: dict[str, list[Raw]] = {}
    for part in parts:
        targets.setdefault(part.target, []).append(part)
    joined = []
    for name, own in targets.items():
        raw = own[0]
        if len(own) > 1:
            if len({(part.unit, part.air, part.frame) for part in own}) > 1:
                raise InputError(f"{path}: its extensions differ in unit, medium or frame; save each as its own file")
            orders = [np.zeros(len(part.flux), int) if part.order is None else part.order for part in own]
            powers = [np.broadcast_to(part.resolution or np.nan, part.flux.shape) for part in own]
            raw = replace(
                raw,
                wavelength=np.concatenate([part.wavelength for part in own]),
                flux=np.concatenate([part.flux for part in own]),
                error=np.concatenate([part.error for part in own]),
                resolution=np.concatenate(powers) if any(part.resolution for part in own) else None,
                order=np.concatenate([order * len(own) + number for number, order in enumerate(orders)]),
                notes=tuple(dict.fromkeys(note for part in own for note in part.notes)),
            )
        joined.append(replace(raw, target=name if len(targets) > 1 else ""))
    return joined
