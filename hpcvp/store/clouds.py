"""Tables of clouds from people and other programs: a text table, or VPFIT's fort.13 and fort.26."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.physics.atomic import UNKNOWN
from hpcvp.textfile import Row, read_lines, read_rows

#: A parameter's rule is "" for free, FIXED, or a label that it shares with those that it is tied to.
FIXED = "fixed"
PARAMETERS = ("z", "b", "logn")
_COLUMNS = {
    "ion": ("species",),
    "z": ("redshift", "zabs"),
    "logn": ("log_n", "log10n", "column"),
    "b": ("doppler", "b_kms"),
    "logn_err": ("e_logn", "err_logn"),
    "b_err": ("e_b", "err_b"),
    "fix": ("fixed",),
    **dict.fromkeys(("system", "sightline", "component", "flags", "tie_z", "tie_b", "tie_logn"), ()),
}
_VPFIT_ION = re.compile(r"\s*(\?\?|>>|<<|<>|__|[A-Z][a-z]?\s*[IVX]+\**)\s+(?=[-+.\d])(.*)")
_VPFIT_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[Ee][-+]?\d+)?|\*+|(?i:nan))([A-Za-z%]{0,2})")


class Cloud(NamedTuple):
    """One ion of one cloud. ``rules`` are for z, b and log N. An interloper's z is that of Lyα."""

    ion: str
    z: float
    b: float
    logn: float
    rules: tuple[str, str, str] = ("", "", "")
    system: str = ""
    sightline: str = ""
    b_err: float = math.nan
    logn_err: float = math.nan


def read_clouds(path: Path) -> list[Cloud]:
    """The clouds in a table of ion, z, logn and b, or in a file named like fort.13 or fort.26.

    Upper limits are left out.
    """
    if found := re.search(r"\.f?(13|26)$", path.name):
        clouds = _read_vpfit(path, is_output=found[1] == "26")
    else:
        rows = read_rows(path, _COLUMNS, PARAMETERS)
        clouds = [
            _from_row(row) for row in rows if not int(row.number("flags") or 0) & (flags.UPPER_LIMIT | flags.NO_DATA)
        ]
    if not clouds:
        raise InputError(f"{path}: lists no clouds; add rows with ion, z, logn and b")
    for cloud in clouds:
        if not (-0.1 < cloud.z < 30 and 0 < cloud.b < 1000 and 0 < cloud.logn < 25):
            raise InputError(
                f"{path}: z = {cloud.z}, logn = {cloud.logn}, b = {cloud.b} is no cloud; give log10 N, and b in km/s"
            )
    return clouds


def _from_row(row: Row) -> Cloud:
    fixed = set(re.split(r"[\s,;+|]+", row.text("fix").lower())) - {"", "-", "--"}
    for name in fixed - {*PARAMETERS, "v"}:
        raise InputError(f"{row.where}: cannot fix '{name}'; list any of z, b and logn")
    fixed |= {"z"} if "v" in fixed else set()
    # The ions of one component share z and b unless the table ties them otherwise.
    shared = f"component {row.text('component')}" if row.text("component") else f"z {row.text('z')}"
    z, b, logn = (
        FIXED if name in fixed else row.text(f"tie_{name}").strip("-") or shared * (name != "logn")
        for name in PARAMETERS
    )
    errors = (math.nan if (value := row.number(name)) is None else value for name in ("b_err", "logn_err"))
    return Cloud(
        row.text("ion"),
        row.required("z"),
        row.required("b"),
        row.required("logn"),
        (z, b, logn),
        row.text("system"),
        row.text("sightline"),
        *errors,
    )


def _read_vpfit(path: Path, *, is_output: bool) -> list[Cloud]:
    """A lower-case label defines a tie and its upper case follows it; an upper-case label that follows nothing
    fixes.
    """
    entries = []
    for number, line in enumerate(read_lines(path), 1):
        found = _VPFIT_ION.match(line.partition("!")[0])
        if found and found[1] not in (">>", "<<", "<>", "__"):  # shifts, continua and zero levels are fitted anew
            cells = [_VPFIT_NUMBER.fullmatch(cell) for cell in found[2].split()[: 6 if is_output else 3]]
            numbers = [(math.nan if "*" in cell[1] else float(cell[1]), cell[2]) for cell in cells if cell]
            if len(numbers) < (6 if is_output else 3):
                raise InputError(f"{path}, line {number}: is not a VPFIT component; mend or remove it")
            z, b, logn = numbers[::2] if is_output else (numbers[1], numbers[2], numbers[0])
            errors = (numbers[3][0], numbers[5][0]) if is_output else (math.nan, math.nan)
            entries.append((UNKNOWN if found[1] == "??" else found[1].replace(" ", ""), (z, b, logn), errors))
    defined = {(place, label) for _, values, _ in entries for place, (_, label) in enumerate(values) if label.islower()}
    clouds = []
    for ion, values, errors in entries:
        z_rule, b_rule, logn_rule = (
            "" if not label else label.lower() if (place, label.lower()) in defined else FIXED
            for place, (_, label) in enumerate(values)
        )
        clouds.append(
            Cloud(ion, values[0][0], values[1][0], values[2][0], (z_rule, b_rule, logn_rule), "", "", *errors)
        )
    return clouds
