"""FITS tables: one row a pixel, or ESO Phase 3's one row of arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.spectra.formats.header import described
from hpcvp.spectra.formats.raw import Raw, as_sigma, choose_columns, linear_wavelength, says_air, unit_named


def read_table(rows: np.ndarray, header: Any, primary: Any, path: Path, columns: str | None) -> Raw:
    names = list(rows.dtype.names or ())
    roles = choose_columns(names, columns, path)
    arrays = [rows[names[index]] for index in roles[:3]]
    if len({array.size for array in arrays}) > 1 or any(array.dtype.kind not in "fiu" for array in arrays):
        raise InputError(f"{path}: its wavelength, flux and error are not matching numbers; choose them with --columns")
    wavelength, unit = linear_wavelength(arrays[0].ravel(), names[roles.wavelength])
    error = as_sigma(arrays[2].ravel(), roles.kind)
    for name in names:
        if name in ("qual", "quality", "mask", "dq") and rows[name].size == error.size:
            error[_rejected(rows[name].ravel())] = 0

    card, facts = roles.wavelength + 1, described(header, primary)
    stated = str(header.get(f"TUNIT{card}") or "").strip()
    air = says_air(f"{names[roles.wavelength]} {header.get(f'TCOMM{card}')}")
    if "obs.atmos" in str(header.get(f"TUCD{card}")) or air is not None:
        facts["air"] = air is not False
    layout = "ESO Phase 3" if arrays[0].ndim == 2 and len(rows) == 1 else "FITS table"
    return Raw(
        wavelength,
        arrays[1].ravel().astype(float),
        error,
        layout,
        unit=unit or unit_named(stated) or stated or None,
        **facts,
    )


def _rejected(mask: np.ndarray) -> np.ndarray:
    """Some files mark good pixels with 0 and some with 1, but in all of them most pixels are good."""
    marked = mask != 0
    return marked if marked.mean() < 0.5 else ~marked
