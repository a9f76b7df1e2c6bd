"""FITS tables: one row a pixel, or ESO Phase 3's one row of arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.errors import InputError
from hpcvp.spectra.formats.header import described
from hpcvp.spectra.formats.raw import Raw, as_sigma, choose_columns, linear_wavelength, says_air, unit_named


def read_table(hdus: Any, table: Any, path: Path, columns: str | None) -> Raw:
    names, header = table.columns.names, table.header
    roles = choose_columns(names, columns, path)
    arrays = [table.data.field(index) for index in roles[:3]]
    if arrays[0].dtype == object:
        arrays = [np.concatenate(list(array)) for array in arrays]
    if len({array.size for array in arrays}) > 1 or any(array.dtype.kind not in "fiu" for array in arrays):
        raise InputError(f"{path}: its wavelength, flux and error are not matching numbers; choose them with --columns")
    wavelength, unit = linear_wavelength(arrays[0].ravel(), names[roles.wavelength])
    error = as_sigma(arrays[2].ravel(), roles.kind)
    for name in names:
        if name.upper() in ("QUAL", "QUALITY", "MASK", "DQ") and table.data[name].size == error.size:
            error[_rejected(table.data[name].ravel())] = 0

    card = roles.wavelength + 1
    stated = str(header.get(f"TUNIT{card}") or "").strip()
    facts = described(header, hdus[0].header)
    air = True if "obs.atmos" in str(header.get(f"TUCD{card}")) else says_air(f"{names[roles.wavelength]} {header.get(f'TCOMM{card}')}")
    if air is not None:
        facts["air"] = air
    layout = "ESO Phase 3" if arrays[0].ndim == 2 and len(arrays[0]) == 1 else "FITS table"
    return Raw(wavelength, arrays[1].ravel().astype(float), error, layout, unit=unit or unit_named(stated) or stated or None, **facts)


def _rejected(mask: np.ndarray) -> np.ndarray:
    """Some files mark good pixels with 0 and some with 1, but in all of them most pixels are good."""
    marked = mask != 0
    return marked if marked.mean() < 0.5 else ~marked
