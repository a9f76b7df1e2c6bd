"""What FITS headers say of resolution, medium and frame, in the cards that archives share."""

from typing import Any

from hpcvp.physics.instrument import RESOLUTION_RANGE

_FRAMES = {"TOPO": "topocentric", "HELI": "heliocentric", "BARY": "barycentric"}
_RESOLUTION = ("SPEC_RES", "SPECRES", "SPEC_RP", "RESOLUTION", "RESOLVE")
_QUASAR = ("Z_QSO", "ZQSO", "ZEM", "Z_EM", "UP_ZEM")
_CARDS = frozenset((*_RESOLUTION, *_QUASAR, "VACUUM", "AIRORVAC", "SPECSYS"))


def number(header: Any, *names: str) -> float | None:
    """The first of these cards that holds a number."""
    values = (header.get(name) for name in names)
    return next(
        (float(value) for value in values if isinstance(value, int | float) and not isinstance(value, bool)), None
    )


def described(*headers: Any) -> dict[str, Any]:
    """The fields of ``Raw`` that the headers fill. Earlier headers win."""
    found: dict[str, Any] = {}
    for header in reversed(headers):
        header = {card: header[card] for card in _CARDS.intersection(header)}  # a missing card costs astropy dearly
        resolution = number(header, *_RESOLUTION)
        if resolution is not None and resolution >= RESOLUTION_RANGE[0]:
            found["resolution"] = resolution
        if isinstance(header.get("VACUUM"), bool):
            found["air"] = not header["VACUUM"]
        if str(header.get("AIRORVAC", "")).lower().startswith(("air", "vac")):
            found["air"] = header["AIRORVAC"].lower().startswith("air")
        if frame := _FRAMES.get(str(header.get("SPECSYS", ""))[:4].upper()):
            found["frame"] = frame
        if (z := number(header, *_QUASAR)) and z > 0:
            found["z_qso"] = z
    if found.get("frame") == "topocentric":
        found["correction_kms"] = next(
            (value for header in headers if (value := _correction(header)) is not None), None
        )
    return found


def _correction(header: Any) -> float | None:
    """The velocity to add for the barycentric frame: the pipeline's own, or else from the time and the site."""
    stated = number(header, "ESO QC VRAD BARYCOR", "ESO QC VRAD HELICOR", "ESO QC BERV", "ESO DRS BERV", "BERV")
    cards = ("RA", "DEC", "MJD-OBS", "ESO TEL GEOLON", "ESO TEL GEOLAT")
    ra, dec, start, longitude, latitude = values = [number(header, card) for card in cards]
    if stated is not None or start is None or None in values:
        return stated
    from astropy.coordinates import EarthLocation, SkyCoord
    from astropy.time import Time
    from astropy.utils import iers

    end = number(header, "MJD-END") or start + (number(header, "EXPTIME") or 0) / 86400
    if end - start > 0.5:  # a sum of several nights has no one velocity
        return None
    site = EarthLocation.from_geodetic(longitude, latitude, number(header, "ESO TEL GEOELEV") or 0)
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        moment = Time((start + end) / 2, format="mjd")
        return SkyCoord(ra, dec, unit="deg").radial_velocity_correction(obstime=moment, location=site).to_value("km/s")
