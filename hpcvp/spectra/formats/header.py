"""What FITS cards say of resolution, medium, frame, position and quasar. Text files and IPAC tables use them too."""

from collections import ChainMap
from typing import Any

from hpcvp.physics.instrument import RESOLUTION_RANGE
from hpcvp.spectra.formats.medium import says_air

_RESOLUTION = ("SPEC_RES", "SPECRES", "SPEC_RP", "RESOLUTION", "RESOLVE")
_QUASAR = ("Z_QSO", "ZQSO", "ZEM", "Z_EM", "UP_ZEM")
_MEDIUM = ("VACUUM", "AIRORVAC", "AIR", "MEDIUM", "WAVEMED", "WAVETYPE")
_REMARKS = ("COMMENT", "HISTORY")
_FRAME = ("SPECSYS", "VEL_TYPE", "HELCORR")
_CARDS = frozenset((*_RESOLUTION, *_QUASAR, *_MEDIUM, *_REMARKS, *_FRAME, "RA", "DEC", "RA_TARG", "DEC_TARG"))
# By the first four letters of the FITS standard's names, and of PypeIt's and Hubble's.
_FRAMES = {
    **dict.fromkeys(("TOPO", "OBSE", "OMIT"), "topocentric"),
    **dict.fromkeys(("HELI", "COMP"), "heliocentric"),
    "BARY": "barycentric",
    "GEOC": "geocentric",
}
#: These two differ by 13 m/s at most.
SOLAR_FRAMES = (None, "barycentric", "heliocentric")


def number(header: Any, *names: str) -> float | None:
    """The first of these cards that holds a number."""
    values = (header.get(name) for name in names)
    return next(
        (float(value) for value in values if isinstance(value, int | float) and not isinstance(value, bool)), None
    )


def _position(ra: Any, dec: Any) -> tuple[float, float] | None:
    """In degrees. A right ascension in several parts is in hours."""
    if isinstance(ra, int | float) and isinstance(dec, int | float):
        return float(ra), float(dec)
    if not (isinstance(ra, str) and isinstance(dec, str)):
        return None
    from astropy.coordinates import Angle

    try:
        return float(Angle(ra, "hourangle" if {*ra.strip()} & {*": h"} else "deg").deg), float(Angle(dec, "deg").deg)
    except ValueError:
        return None


def described(*headers: Any) -> dict[str, Any]:
    """The fields of ``Raw`` that the headers fill. Earlier headers win, and cards win over remarks."""
    found: dict[str, Any] = {}
    cards: dict[str, Any] = {}
    for header in reversed(headers):
        cards |= {card: header[card] for card in _CARDS.intersection(header)}  # a missing card costs astropy dearly
    if (resolution := number(cards, *_RESOLUTION)) and resolution >= RESOLUTION_RANGE[0]:
        found["resolution"] = resolution
    if (z := number(cards, *_QUASAR)) and z > 0:
        found["z_qso"] = z
    if position := _position(*(cards.get(f"{name}_TARG", cards.get(name)) for name in ("RA", "DEC"))):
        found["position"] = position
    air = says_air(f"{card} = {cards[card]}" for card in _MEDIUM if card in cards)
    if air is None:
        air = says_air(line for card in _REMARKS for line in cards.get(card, ()))
    if air is not None:
        found["air"] = air
    if frame := next((name for card in _FRAME if (name := str(cards.get(card) or "").strip().upper())), None):
        found["frame"] = _FRAMES.get(frame[:4], frame)
    if found.get("frame") not in SOLAR_FRAMES:
        from hpcvp.spectra.formats.frames import barycentric_correction

        found["correction_kms"] = barycentric_correction(
            found["frame"], found.get("position"), ChainMap(*map(dict, headers))
        )
    return found
