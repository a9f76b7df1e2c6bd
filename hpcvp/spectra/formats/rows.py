"""A FITS table's rows as a plain array.

astropy takes 40 ms to set up the columns of an SDSS file, four times what the whole fit may take. The files of
a survey share their layouts, so each layout is worked out once, and the bytes are then read straight into it.
"""

import re
from typing import Any

import numpy as np

_LAYOUT_CARDS = re.compile(rb"(?:TTYPE|TFORM|TDIM|TSCAL|TZERO)\d+ *=[^/]{0,70}")
_MOST_LAYOUTS = 256
_layouts: dict[tuple[bytes, ...], np.dtype | None] = {}


def table_rows(hdu: Any) -> np.ndarray:
    """The rows, with the columns under their names in lower case."""
    place = hdu.fileinfo()
    place["file"].seek(place["hdrLoc"])
    header = place["file"].read(place["datLoc"] - place["hdrLoc"])
    key = tuple(_LAYOUT_CARDS.findall(header))
    if len(_layouts) > _MOST_LAYOUTS:
        _layouts.clear()
    if key not in _layouts:
        _layouts[key] = _plain_layout(hdu) if header.startswith(b"XTENSION= 'BINTABLE") else None
    if (layout := _layouts[key]) is not None:
        place["file"].seek(place["datLoc"])
        count = hdu.header["NAXIS2"]
        return np.frombuffer(place["file"].read(count * layout.itemsize), layout, count)
    columns = [np.asarray(hdu.data[name]) for name in hdu.columns.names]
    columns = [np.concatenate(list(column))[None] if column.dtype == object else column for column in columns]
    layout = np.dtype(
        [
            (name.lower(), column.dtype, column.shape[1:])
            for name, column in zip(hdu.columns.names, columns, strict=True)
        ]
    )
    return np.rec.fromarrays(columns, layout).view(np.ndarray)


def _plain_layout(hdu: Any) -> np.dtype | None:
    """The type of a row, unless some column needs astropy to decode it."""
    if any(column.bscale or column.bzero or re.search("[PQLX]", column.format) for column in hdu.columns):
        return None
    layout = hdu.columns.dtype.newbyteorder(">")
    return np.dtype([(name.lower(), layout[name]) for name in layout.names])
