import gzip

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.table import Table

import hpcvp
from hpcvp import InputError
from tests.helpers import save, spectrum, table
from tests.reference import C

WAVE, FLUX, ERROR = spectrum({"MgII": [(0, 12.6, 5)]})
STEP = np.log10(WAVE[1] / WAVE[0])
# Morton's (2000) index of refraction: another formula than the product's.
AIR = WAVE / (1 + 8.34254e-5 + 2.406147e-2 / (130 - (1e4 / WAVE) ** 2) + 1.5998e-4 / (38.9 - (1e4 / WAVE) ** 2))
LOG_SCALE = {"CRVAL1": np.log10(WAVE[0]), "CD1_1": STEP, "CRPIX1": 1}


def image(path, data, **cards):
    fits.writeto(path, np.asarray(data), fits.Header(cards))
    return path


def fits_table(path, columns, primary=(), **cards):
    hdu = fits.table_to_hdu(Table(columns))
    hdu.header.update(cards)
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(dict(primary))), hdu]).writeto(path)
    return path


def pair(folder):
    image(folder / "q_e.fits", ERROR, **LOG_SCALE)
    return image(folder / "q_f.fits", FLUX, CTYPE1="LINEAR", **LOG_SCALE)


def desi(folder):
    arms, sigma = {"B": slice(0, 900), "R": slice(900, None)}, np.hypot(C / 45000 / 2.3548 / 2.2, 12**-0.5)
    band = np.exp(-0.5 * (np.arange(-5, 6) / sigma) ** 2)[:, None]
    hdus = [fits.PrimaryHDU(), fits.BinTableHDU(Table({"TARGETID": [7, 8]}), name="FIBERMAP")]
    for arm, part in arms.items():
        parts = {
            "WAVELENGTH": WAVE[part],
            "FLUX": [FLUX[part]] * 2,
            "IVAR": [0 * FLUX[part], ERROR[part] ** -2],
            "RESOLUTION": [band + 0 * FLUX[part]] * 2,
        }
        hdus += [fits.ImageHDU(np.array(values), name=f"{arm}_{name}") for name, values in parts.items()]
    fits.HDUList(hdus).writeto(folder / "coadd.fits")
    return folder / "coadd.fits"


SAVED = {
    "reversed": lambda folder: save(folder / "q.txt", (WAVE[::-1], FLUX[::-1], ERROR)),
    "nm": lambda folder: save(folder / "q.txt", (WAVE / 10, FLUX, ERROR)),
    "cgs": lambda folder: save(folder / "q.txt.gz", (WAVE, 1e-17 * FLUX, 1e-17 * ERROR)),
    "orders": lambda folder: save(folder / "q.txt", [np.r_[array[700:], array[:700]] for array in (WAVE, FLUX, ERROR)]),
    "pair": pair,
    "popler": lambda folder: image(
        folder / "q.fits", [FLUX, 9 * ERROR, ERROR, *np.ones((6, len(WAVE)))], **LOG_SCALE, **{"DC-FLAG": 1}
    ),
    "variance": lambda folder: fits_table(
        folder / "q.fits.gz", {"Lambda": WAVE * units.AA.to("um") * units.um, "Flux": FLUX, "VAR": ERROR**2}
    ),
    "phase 3 in air": lambda folder: fits_table(
        folder / "q.fits",
        {"WAVE": [AIR / 10] * units.nm, "FLUX_REDUCED": [FLUX], "ERR": [ERROR], "QUAL": [np.zeros(len(WAVE), "u4")]},
        TUCD1="em.wl;obs.atmos",
    ),
    "topocentric": lambda folder: fits_table(
        folder / "q.fits",
        {"WAVE": WAVE / (1 + 20 / C), "FLUX": FLUX, "ERR": ERROR},
        {"SPECSYS": "TOPOCENT", "HIERARCH ESO QC VRAD BARYCOR": 20.0},
    ),
    "sdss": lambda folder: fits_table(
        folder / "q.fits",
        {
            "flux": FLUX,
            "loglam": np.log10(WAVE),
            "ivar": ERROR**-2,
            "and_mask": np.full(len(WAVE), 4),
            "wdisp": np.full(len(WAVE), C / 45000 / 2.3548 / 69.03),
        },
    ),
    "desi": desi,
}


def cloud(read):
    return hpcvp.fit_spectrum(read, z=1.0)["components"][0]


@pytest.fixture(scope="module")
def expected():
    return cloud(
        hpcvp.Spectrum.from_arrays(
            WAVE * units.AA.to("nm") * units.nm, FLUX * units.Jy, 1000 * ERROR * units.mJy, 45000
        )
    )


@pytest.mark.parametrize("layout", SAVED)
def test_every_format_gives_the_same_absorber(tmp_path, expected, layout):
    found = cloud(hpcvp.read_spectrum(SAVED[layout](tmp_path), None if layout in ("sdss", "desi") else 45000))
    assert abs(found["z"] - expected["z"]) * C / 2 < 0.1 * expected["v_err"]
    assert all(abs(found[label] - expected[label]) < 0.1 * expected[f"{label}_err"] for label in ("logn", "b"))
    assert abs(expected["logn"] - 12.6) < 3 * expected["logn_err"]


ROWS = [
    ("5000.25", "1.5", "0.25"),
    ("5000.5", "-0.5", "0.5"),
    ("5000.75", "1.25", "0.125"),
    ("5001.5", "2.5", "0.5"),
    ("5002.5", "1.0", "0.25"),
]


def text(separator=" ", head="", end="\n", order=(0, 1, 2), point="."):
    return head + "".join(separator.join(row[column] for column in order).replace(".", point) + end for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        text(",", "Wavelength,Flux,Error\r\n", "\r\n"),
        text(";", "\ufeffQ0001 2024 run;;\n\nLAMBDA (Å);FLUX;Sigma\n", point=","),
        text("\t", "My flux calibrated spectrum, night 2\n\n", "\n\n"),
        text(" ", "# err flux wave\n", order=(2, 1, 0)),
        text(",", '"flux","wave_vac","err"\n', ",\n", order=(1, 0, 2)).replace('"err"', '"err",'),
        text(" ", point=","),
        text(",", end="\n,,\n"),
    ],
)
def test_text_as_people_save_it_reads_clean(tmp_path, content):
    (tmp_path / "q.csv").write_bytes(content.encode())
    read = hpcvp.read_spectrum(tmp_path / "q.csv")
    assert np.transpose([read.wavelength, read.flux, read.error]).tolist() == [list(map(float, row)) for row in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text(order=(0, 1)), "no errors"),
        (text(",", "wave,flux,continuum\n"), "no errors.*--columns"),
        (text(",", point=","), "decimal comma"),
        (text() + "5003.0 1.", "line 6: has 2 cells"),
        (text().replace("2.5 ", "2.5x ", 1), "line 4"),
        (text().replace(" 0.", " -0."), "no valid pixel"),
        (text().replace("500", "150"), "--wave-unit"),
        ("just words\n", "no rows of numbers"),
    ],
)
def test_text_that_is_ambiguous_or_broken_names_the_cause(tmp_path, content, message):
    (tmp_path / "q.txt").write_text(content)
    with pytest.raises(InputError, match=f"q.txt.*{message}"):
        hpcvp.read_spectrum(tmp_path / "q.txt")


def test_a_damaged_file_or_a_lone_flux_image_is_refused(tmp_path):
    whole = pair(tmp_path).read_bytes()
    (tmp_path / "cut.fits").write_bytes(whole[:4000])
    (tmp_path / "cut.txt.gz").write_bytes(gzip.compress(text().encode())[:30])
    (tmp_path / "alone.fits").write_bytes(whole)
    for name, message in (("cut.fits", "truncated"), ("cut.txt.gz", "cannot be read"), ("alone.fits", "no errors")):
        with pytest.raises(InputError, match=message):
            hpcvp.read_spectrum(tmp_path / name)


def test_resolution_by_range_and_named_columns(tmp_path):
    path = fits_table(tmp_path / "q.fits", {"X": AIR, "Y": FLUX, "W8": ERROR**-2})
    read = hpcvp.read_spectrum(path, "5000-5600:40000,5600-6000:50000", air=True, columns="x,y,ivar:w8")
    assert (read.resolution == np.where(WAVE < 5600, 40000, 50000)).all()
    assert read.error == pytest.approx(ERROR) and read.wavelength == pytest.approx(WAVE, abs=2e-4)


def test_overlapping_orders_keep_the_better_side_of_each():
    blue, red = np.arange(5000, 5010, 0.05), np.arange(5006.02, 5016, 0.05)
    error = np.r_[np.linspace(0.1, 0.3, 200), np.linspace(0.3, 0.1, 200)]
    read = hpcvp.Spectrum.from_arrays(np.r_[blue, red], np.ones(400), error)
    assert np.diff(read.wavelength).min() > 0.025 and read.error.max() < 0.265


def test_a_topocentric_file_is_corrected_from_its_time_and_site(tmp_path):
    # At the March equinox the Earth moves at 30 km/s towards RA 270°, Dec −23.4°.
    cards = {
        "SPECSYS": "TOPOCENT",
        "RA": 270.0,
        "DEC": -23.4,
        "MJD-OBS": 57101.9,
        "HIERARCH ESO TEL GEOLON": -70.4,
        "HIERARCH ESO TEL GEOLAT": -24.6,
    }
    read = hpcvp.read_spectrum(fits_table(tmp_path / "q.fits", {"WAVE": WAVE, "FLUX": FLUX, "ERR": ERROR}, cards))
    assert C * (read.wavelength[0] / WAVE[0] - 1) == pytest.approx(29.9, abs=0.7)


@pytest.mark.parametrize(
    "comment", ["wavelength in air (not vacuum)\n# Columns: wave flux ivar", "wave_air flux inverse variance"]
)
def test_comments_that_speak_of_air_and_inverse_variance_are_heeded(tmp_path, comment):
    (tmp_path / "q.txt").write_text(text(head=f"# {comment}\n"))
    read = hpcvp.read_spectrum(tmp_path / "q.txt")
    assert (read.wavelength[0], read.error[0]) == pytest.approx((5001.645, 2), abs=0.002)


def test_a_glob_fits_a_pair_once_and_every_whole_table(tmp_path):
    pair(tmp_path)
    for name in ("night_e.fits", "night_f.fits"):
        fits_table(tmp_path / name, {"WAVE": WAVE, "FLUX": FLUX, "ERR": ERROR})
    path = hpcvp.fit(sorted(tmp_path.glob("*.fits")), tmp_path / "cat.h5", z=1.0, resolution=45000)
    assert table(path, "sightlines")["id"].tolist() == [b"night_e", b"night_f", b"q_f"]
