"""From the reference frame that a file states to the barycentric one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import EarthLocation, SkyCoord
from astropy.time import Time
from astropy.utils import iers

from hpcvp.physics.atomic import C_KMS
from hpcvp.spectra.formats.header import number

# The Sun's velocity in each frame, in km/s along the Galactic axes. LSRK is 20 km/s towards 18h +30° (1900), LSRD
# (9, 12, 7); the next two add 220 and 300 km/s of rotation, and the last is 368 km/s towards (263.85°, 48.25°).
_SOLAR_MOTION = {
    "LSR": (10.27, 15.32, 7.74),
    "LSRK": (10.27, 15.32, 7.74),
    "LSRD": (9.0, 12.0, 7.0),
    "GALACTOC": (9.0, 232.0, 7.0),
    "LOCALGRP": (0.0, 300.0, 0.0),
    "CMBDIPOL": (-26.25, -243.63, 274.55),
}
_PIPELINE_CORRECTIONS = ("ESO QC VRAD BARYCOR", "ESO QC VRAD HELICOR", "ESO QC BERV", "ESO DRS BERV", "BERV")
# A sum of exposures over longer than this has no one velocity.
_LONGEST_DAYS = 0.5


def barycentric_correction(frame: str, position: tuple[float, float] | None, cards: Mapping[str, Any]) -> float | None:
    """The velocity to add, in km/s, or None if the ``cards`` do not give enough to find it."""
    if frame == "topocentric" and (stated := number(cards, *_PIPELINE_CORRECTIONS)) is not None:
        return stated
    if frame == "SOURCE":
        z = number(cards, "ZSOURCE")
        return z and z * C_KMS
    if position is None:
        return None
    try:
        target = SkyCoord(*position, unit=units.deg)
        if frame in _SOLAR_MOTION:
            return -float(np.dot(_SOLAR_MOTION[frame], target.galactic.cartesian.xyz.value))
        return _earths_motion(frame, target, cards) if frame in ("topocentric", "geocentric") else None
    except (KeyError, TypeError, ValueError):
        return None


def _earths_motion(frame: str, target: SkyCoord, cards: Mapping[str, Any]) -> float | None:
    """Without a site the Earth's centre stands in, which is right to 0.5 km/s."""
    start = number(cards, "MJD-OBS", "MJD", "EXPSTART")
    if start is None:
        start = Time(cards["DATE-OBS"] if "T" in cards["DATE-OBS"] else f"{cards['DATE-OBS']}T{cards['UT']}").mjd
    end = number(cards, "MJD-END", "EXPEND") or start + (number(cards, "EXPTIME") or 0) / 86400
    if end - start > _LONGEST_DAYS:
        return None
    longitude, latitude = number(cards, "ESO TEL GEOLON", "OBSGEO-L"), number(cards, "ESO TEL GEOLAT", "OBSGEO-B")
    site = EarthLocation.from_geocentric(0, 0, 0, unit="m")
    if frame == "topocentric" and longitude is not None and latitude is not None:
        site = EarthLocation.from_geodetic(longitude, latitude, number(cards, "ESO TEL GEOELEV", "OBSGEO-H") or 0)
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        moment = Time((start + end) / 2, format="mjd")
        # The barycentric kind divides by the site's distance from the Earth's centre. They differ by 13 m/s.
        kind = "barycentric" if site.x.value else "heliocentric"
        return float(target.radial_velocity_correction(kind, moment, site).to_value("km/s"))
