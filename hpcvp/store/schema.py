"""The columns of a catalogue's tables, and their units."""

import numpy as np

_ION = "S10"
_LOGN, _KMS, _ANGSTROM = "dex(1 / cm2)", "km / s", "Angstrom"
# The first entry whose name begins a column's gives its unit.
_UNITS = {
    "logn": _LOGN,
    "v": _KMS,
    "b_": _KMS,
    "dv90": _KMS,
    "shift": _KMS,
    "offset": _KMS,
    "width": _KMS,
    "ew_": _ANGSTROM,
    "wave": _ANGSTROM,
    "temperature": "K",
}


def unit_of(column: str) -> str | None:
    """A column's unit, as astropy spells it."""
    if column.startswith("logn") and column.endswith("_err"):
        return "dex"
    return _KMS if column == "b" else next((unit for start, unit in _UNITS.items() if column.startswith(start)), None)


def _floats(names: str) -> list[tuple[str, str]]:
    return [(name, "f8") for name in names.split()]


def _measured(names: str) -> list[tuple[str, str]]:
    return [(name + suffix, "f8") for name in names.split() for suffix in ("", "_err")]


def _systems(id_type: np.dtype, sightline_type: np.dtype) -> list:
    return [
        ("id", id_type),
        ("sightline", sightline_type),
        ("ion", _ION),
        ("z", "f8"),
        ("n_components", "i4"),
        *_measured("logn_total ew_rest"),
        *_floats("snr chi2"),
        ("dof", "i4"),
        ("flags", "i4"),
    ]


_COMPONENTS = [
    ("system", "i8"),
    ("component", "i4"),
    ("ion", _ION),
    ("z", "f8"),
    ("flags", "i4"),
    *[(name + suffix, "f8") for name in ("v", "logn", "b") for suffix in ("", "_err", "_lo", "_hi")],
]


def predict_tables(id_type: np.dtype) -> dict[str, np.dtype]:
    """The tables of a catalogue from ``predict``."""
    return {"systems": np.dtype(_systems(id_type, id_type)), "components": np.dtype(_COMPONENTS)}


def fit_tables(name_bytes: int, source_bytes: int) -> dict[str, np.dtype]:
    """The tables of a catalogue from ``fit``, for sightline names and file lists of at most these lengths."""
    name, system, line = np.dtype(f"S{name_bytes}"), ("system", "i8"), ("line", "S20")
    tables = {
        "sightlines": [
            ("id", name),
            ("source", f"S{source_bytes}"),
            ("status", "S8"),
            ("message", f"S{2 * source_bytes + 480}"),
            ("assumed", "S480"),
            *_floats("z_qso z_path"),
            ("n_systems", "i4"),
        ],
        "systems": [
            *_systems(np.dtype(f"S{name_bytes + 24}"), name),
            *_measured("ew_rest_2 doublet_ratio logn_aod dv90 dalpha"),
            *_floats("confidence noise_pixel noise_line spic_h spic_a spic_b aicc bic"),
            ("n_interlopers", "i4"),
        ],
        "components": [*_COMPONENTS, *_measured("b_turb temperature"), *_floats("strength penalty wavelength")],
        "totals": [system, ("ion", _ION), ("n_components", "i4"), *_measured("logn"), ("flags", "i4")],
        "lines": [
            system,
            line,
            ("ion", _ION),
            *_floats("wavelength f gamma mass q"),
            *_measured("ew_rest logn_aod"),
            ("flags", "i4"),
        ],
        "segments": [
            system,
            ("file", "i4"),
            ("first_pixel", "i8"),
            ("pixels", "i4"),
            *_measured("shift zero"),
            *_floats("offset noise_pixel noise_line"),
        ],
        "pixels": [
            ("wavelength", "f8"),
            *[(name, "f4") for name in ("flux", "error", "model", "resolution", "width")],
            ("continuum", "f8"),
        ],
        "generations": [
            system,
            ("generation", "i4"),
            ("move", "S12"),
            ("n_components", "i4"),
            ("n_interlopers", "i4"),
            ("k", "i4"),
            *_floats("chi2 criterion"),
            *_measured("dalpha"),
        ],
        "path": [("sightline", name), ("ion", _ION), *_floats("z_min z_max ew_limit")],
        "injections": [("sightline", name), ("ion", _ION), *_floats("z ew_rest ew_limit"), ("recovered", "?")],
    }
    return {table: np.dtype(columns) for table, columns in tables.items()}


def as_rows(dtype: np.dtype, rows: list[dict]) -> np.ndarray:
    """A table from one dict a row. Numbers that a row leaves out are NaN or 0, and text is UTF-8, cut to fit."""
    if not rows:
        return np.empty(0, dtype)
    names = dtype.names or ()
    blanks = [{"f": np.nan, "S": ""}.get(dtype[name].kind, 0) for name in names]

    def cell(value: object, name: str) -> object:
        if not isinstance(value, str):
            return value
        return value.encode(errors="replace")[: dtype[name].itemsize].decode(errors="ignore").encode()

    return np.array(
        [tuple(cell(row.get(name, blank), name) for name, blank in zip(names, blanks, strict=True)) for row in rows],
        dtype,
    )
