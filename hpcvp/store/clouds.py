"""Tables of clouds from people and other programs."""

import math
import re
from pathlib import Path

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.store.listed import ListedCloud
from hpcvp.store.vpfit import is_vpfit, read_vpfit
from hpcvp.textfile import Row, read_rows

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


def read_clouds(path: Path) -> list[ListedCloud]:
    """The clouds in a table of ion, z, logn and b, or in VPFIT's input or output. Upper limits are left out."""
    if is_vpfit(path):
        clouds = read_vpfit(path)
    else:
        rows = read_rows(path, _COLUMNS, PARAMETERS)
        clouds = [
            _from_row(row) for row in rows if not int(row.number("flags") or 0) & (flags.UPPER_LIMIT | flags.NO_DATA)
        ]
    if not clouds:
        raise InputError(f"{path}: lists no clouds; add rows with ion, z, logn and b")
    for cloud in clouds:
        if not (-0.1 < cloud.z < 30 and 0 < cloud.b <= 1000 and 5 < cloud.logn < 25):
            raise InputError(
                f"{path}: z = {cloud.z}, logn = {cloud.logn}, b = {cloud.b} is no cloud; give log10 N, and b in km/s"
            )
    return clouds


def _from_row(row: Row) -> ListedCloud:
    fixed = set(re.split(r"[\s,;+|]+", row.text("fix").lower())) - {"", "-", "--"}
    for name in fixed - {*PARAMETERS, "v"}:
        raise InputError(f"{row.where}: cannot fix '{name}'; list any of z, b and logn")
    fixed |= {"z"} if "v" in fixed else set()
    # The ions of one component share z and b unless the table ties them otherwise.
    shared = f"component {row.text('component')}" if row.text("component") else f"z {row.number('z')}"
    errors = (math.nan if (value := row.number(name)) is None else value for name in ("b_err", "logn_err"))
    return ListedCloud(
        row.text("ion"),
        row.required("z"),
        row.required("b"),
        row.required("logn"),
        tuple(row.text(f"tie_{name}").strip("-") or shared * (name != "logn") for name in PARAMETERS),
        tuple(name in fixed for name in PARAMETERS),
        row.text("system"),
        row.text("sightline"),
        *errors,
    )
