"""The rows of a catalogue's tables. Each is declared once, here, with its columns' types and units."""

from math import nan
from typing import Annotated, NamedTuple


class Stored(NamedTuple):
    """How a column is stored. A ``dtype`` of text may name a length that the run decides, as in "S{name}"."""

    dtype: str
    unit: str | None = None


Number = Annotated[float, Stored("f8")]
Single = Annotated[float, Stored("f4")]
LogN = Annotated[float, Stored("f8", "dex(1 / cm2)")]
Dex = Annotated[float, Stored("f8", "dex")]
Kms = Annotated[float, Stored("f8", "km / s")]
Angstrom = Annotated[float, Stored("f8", "Angstrom")]
Degrees = Annotated[float, Stored("f8", "deg")]
Kelvin = Annotated[float, Stored("f8", "K")]
Count = Annotated[int, Stored("i4")]
RowNumber = Annotated[int, Stored("i8")]
Ion = Annotated[str, Stored("S10")]
Name = Annotated[str, Stored("S{name}")]


class SightlineRow(NamedTuple):
    id: Name
    source: Annotated[str, Stored("S{source}")]
    status: Annotated[str, Stored("S8")]
    message: Annotated[str, Stored("S{message}")]
    assumed: Annotated[str, Stored("S480")] = ""
    z_qso: Number = nan
    z_path: Number = nan
    n_systems: Count = 0
    ra: Degrees = nan
    dec: Degrees = nan
    survey_id: Annotated[str, Stored("S24")] = ""


class System(NamedTuple):
    """An absorber and its lead ion. ``predict`` writes the columns before ``ew_rest_2``."""

    id: Annotated[str, Stored("S{id}")] = ""
    sightline: Name = ""
    ion: Ion = ""
    z: Number = nan
    n_components: Count = 0
    logn_total: LogN = nan
    logn_total_err: Dex = nan
    ew_rest: Angstrom = nan
    ew_rest_err: Angstrom = nan
    snr: Number = nan
    chi2: Number = nan
    dof: Count = 0
    flags: Count = 0
    logn_total_lo: LogN = nan
    logn_total_hi: LogN = nan
    ew_rest_2: Angstrom = nan
    ew_rest_2_err: Angstrom = nan
    doublet_ratio: Number = nan
    doublet_ratio_err: Number = nan
    logn_aod: LogN = nan
    logn_aod_err: Dex = nan
    dv90: Kms = nan
    dv90_err: Kms = nan
    dalpha: Number = nan
    dalpha_err: Number = nan
    confidence: Number = nan
    noise_pixel: Number = nan
    noise_line: Number = nan
    spic_h: Number = nan
    spic_a: Number = nan
    spic_b: Number = nan
    aicc: Number = nan
    bic: Number = nan
    n_interlopers: Count = 0
    ew_rest_lo: Angstrom = nan
    ew_rest_hi: Angstrom = nan
    dv90_lo: Kms = nan
    dv90_hi: Kms = nan
    dalpha_lo: Number = nan
    dalpha_hi: Number = nan
    covering: Number = nan
    covering_err: Number = nan
    effective_samples: Number = nan
    group: Annotated[str, Stored("S{id}")] = ""


class Component(NamedTuple):
    """One ion of one cloud. ``predict`` writes the columns before ``b_turb``."""

    system: RowNumber = 0
    component: Count = 0
    ion: Ion = ""
    z: Number = nan
    flags: Count = 0
    v: Kms = nan
    v_err: Kms = nan
    v_lo: Kms = nan
    v_hi: Kms = nan
    logn: LogN = nan
    logn_err: Dex = nan
    logn_lo: LogN = nan
    logn_hi: LogN = nan
    b: Kms = nan
    b_err: Kms = nan
    b_lo: Kms = nan
    b_hi: Kms = nan
    b_turb: Kms = nan
    b_turb_err: Kms = nan
    temperature: Kelvin = nan
    temperature_err: Kelvin = nan
    strength: Number = nan
    penalty: Number = nan
    wavelength: Angstrom = nan
    probability: Number = nan


class Total(NamedTuple):
    system: RowNumber = 0
    ion: Ion = ""
    n_components: Count = 0
    logn: LogN = nan
    logn_err: Dex = nan
    flags: Count = 0
    logn_lo: LogN = nan
    logn_hi: LogN = nan


class Line(NamedTuple):
    system: RowNumber = 0
    line: Annotated[str, Stored("S20")] = ""
    ion: Ion = ""
    wavelength: Angstrom = nan
    f: Number = nan
    gamma: Number = nan
    mass: Number = nan
    q: Number = nan
    ew_rest: Angstrom = nan
    ew_rest_err: Angstrom = nan
    logn_aod: LogN = nan
    logn_aod_err: Dex = nan
    flags: Count = 0
    ew_rest_lo: Angstrom = nan
    ew_rest_hi: Angstrom = nan


class Segment(NamedTuple):
    system: RowNumber = 0
    file: Count = 0
    first_pixel: RowNumber = 0
    pixels: Count = 0
    shift: Kms = nan
    shift_err: Kms = nan
    zero: Number = nan
    zero_err: Number = nan
    offset: Kms = nan
    noise_pixel: Number = nan
    noise_line: Number = nan


class Pixel(NamedTuple):
    wavelength: Angstrom
    flux: Single
    error: Single
    model: Single
    resolution: Single
    width: Annotated[float, Stored("f4", "km / s")]
    continuum: Number
    model_lo: Single
    model_hi: Single


class Sample(NamedTuple):
    """One ion of one cloud of one of the posterior's models."""

    system: RowNumber
    sample: Annotated[int, Stored("i2")]
    component: Annotated[int, Stored("i2")]
    ion: Ion
    z: Number
    logn: Annotated[float, Stored("f4", "dex(1 / cm2)")]
    b: Annotated[float, Stored("f4", "km / s")]


class Generation(NamedTuple):
    system: RowNumber = 0
    generation: Count = 0
    move: Annotated[str, Stored("S12")] = ""
    n_components: Count = 0
    n_interlopers: Count = 0
    k: Count = 0
    chi2: Number = nan
    criterion: Number = nan
    dalpha: Number = nan
    dalpha_err: Number = nan


class PathStep(NamedTuple):
    sightline: Name
    ion: Ion
    z_min: Number
    z_max: Number
    ew_limit: Angstrom


class Injection(NamedTuple):
    sightline: Name
    ion: Ion
    z: Number
    ew_rest: Angstrom
    ew_limit: Angstrom
    recovered: Annotated[bool, Stored("?")]


TABLES: dict[str, type] = {
    "sightlines": SightlineRow,
    "systems": System,
    "components": Component,
    "totals": Total,
    "lines": Line,
    "segments": Segment,
    "pixels": Pixel,
    "samples": Sample,
    "generations": Generation,
    "path": PathStep,
    "injections": Injection,
}
