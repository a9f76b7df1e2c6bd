"""A cloud as a table or another program lists it."""

import math
from typing import NamedTuple


class ListedCloud(NamedTuple):
    """One ion of one cloud. An interloper's z is that of Lyα.

    ``ties`` and ``fixed`` are for z, b and log N. Parameters with the same tie, unless it is "", move together.
    """

    ion: str
    z: float
    b: float
    logn: float
    ties: tuple[str, ...] = ("", "", "")
    fixed: tuple[bool, ...] = (False, False, False)
    system: str = ""
    sightline: str = ""
    b_err: float = math.nan
    logn_err: float = math.nan
