"""Each pipeline's layout gives the pixels that it holds, and no others."""

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord, SpectralCoord
from astropy.io import fits
from astropy.table import Table

import hpcvp
from hpcvp import InputError
from hpcvp.spectra.formats.medium import says_air
from tests.helpers import save, spectrum, table
from tests.reference import C
from tests.spectra.test_formats import AIR, ERROR, FLUX, LOG_SCALE, STEP, WAVE, fits_table, image

BAD = (np.arange(len(WAVE)) > 100) & (np.arange(len(WAVE)) < 110)
MOST = np.arange(len(WAVE)) > 300
COLUMNS = {"WAVE": WAVE, "FLUX": FLUX, "ERR": ERROR}
HALVES = (slice(0, 1000), slice(len(WAVE) - 1000, None))


def written(path, *hdus, **cards):
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(cards)), *hdus]).writeto(path)
    return path


def extensions(path, header=(), **planes):
    return written(
        path, *(fits.ImageHDU(np.array(data), fits.Header(dict(header)), name) for name, data in planes.items())
    )


def pypeit(path, names, parts):
    columns = [
        {"OPT_WAVE": WAVE[at], "OPT_COUNTS": FLUX[at], "OPT_COUNTS_IVAR": ERROR[at] ** -2, "OPT_MASK": ~BAD[at]}
        for at in parts
    ]
    return written(path, *(fits.BinTableHDU(Table(own), name=name) for own, name in zip(columns, names, strict=True)))


def multispec(path):
    """A logarithmic order, and one with a Legendre function, in cards that IRAF has cut at 68 characters."""
    terms = np.polynomial.legendre.legfit(np.linspace(-1, 1, 1000), WAVE[HALVES[1]] - 2, 4)
    text = f'wtype=multispec spec1 = "1 1 1 {np.log10(WAVE[0])} {STEP} 1000 0. 1. 2." '
    text += f'spec2 = "2 2 2 1. 1. 1000 0. 3. 4. 1. 2. 2 5 1. 1000. {" ".join(map(str, terms))}"'
    cards = {f"WAT2_{at // 68 + 1:03d}": text[at : at + 68] for at in range(0, len(text), 68)}
    bands = [[array[at] for at in HALVES] for array in (FLUX, 5 * FLUX, ERROR)]
    return image(
        path, bands, CTYPE1="MULTISPE", BANDID1="spectrum - clean", BANDID2="raw", BANDID3="sigma - clean", **cards
    )


def spspec(path):
    rows = [FLUX, FLUX - 1, ERROR, BAD * 2**24 + 2**16]
    return image(path, np.float32(rows), COEFF0=np.log10(WAVE[0]), COEFF1=STEP)


def unnamed(path):
    fits.HDUList([fits.PrimaryHDU(FLUX, fits.Header(LOG_SCALE)), fits.ImageHDU(ERROR)]).writeto(path)
    return path


def ipac(path):
    Table({"wave": WAVE / 10 * units.nm, "flux": FLUX, "err": ERROR}).write(path.with_suffix(".tbl"), format="ipac")
    return path.with_suffix(".tbl")


def text(path, head, *more):
    rows = "\n".join(" ".join(map(str, row)) for row in zip(WAVE, FLUX, ERROR, *more, strict=True))
    path.with_suffix(".txt").write_bytes(f"{head}\n{rows}".encode("latin-1"))
    return path.with_suffix(".txt")


# The file, and the pixels that it marks bad.
LAYOUTS = {
    "pypeit orders": (lambda path: pypeit(path, ["OBJ0001-DET01-ORDER0064", "OBJ0001-DET01-ORDER0063"], HALVES), BAD),
    "pypeit coadd": (lambda path: fits_table(path, COLUMNS | {"mask": 1 * ~MOST}, {"PYP_SPEC": "keck_esi"}), MOST),
    "qual on most": (lambda path: fits_table(path, COLUMNS | {"QUAL": 4 * MOST}), MOST),
    "cos": (lambda path: fits_table(path, COLUMNS | {"DQ": 4 * MOST + 8 * BAD, "DQ_WGT": 1.0 * ~BAD}), BAD),
    "stis": (lambda path: fits_table(path, COLUMNS | {"DQ": 1024 * MOST + 4 * BAD}, SDQFLAGS=4), BAD),
    "rows of arrays": (
        lambda path: fits_table(path, {name: [array[at] for at in HALVES] for name, array in COLUMNS.items()}),
        None,
    ),
    "awav": (lambda path: fits_table(path, {"AWAV": AIR, "FLUX": FLUX, "ERR": ERROR}), None),
    "quality image": (lambda path: extensions(path, LOG_SCALE, FLUX=FLUX, ERRS=ERROR, QUAL=32 * BAD), BAD),
    "espresso": (
        lambda path: extensions(
            path,
            **{
                name: [array[at] for at in HALVES]
                for name, array in {
                    "SCIDATA": FLUX,
                    "ERRDATA": ERROR,
                    "QUALDATA": 1 * BAD,
                    "WAVEDATA_AIR_BARY": AIR,
                }.items()
            },
        ),
        BAD,
    ),
    "pc matrix": (
        lambda path: extensions(
            path,
            {
                "CTYPE1": "WAVE-LOG",
                "CUNIT1": "nm",
                "CRVAL1": WAVE[9] / 10,
                "CRPIX1": 10,
                "CDELT1": 0.5,
                "PC1_1": WAVE[9] / 5 * 2.2 / C,
            },
            FLUX=FLUX,
            IVAR=ERROR**-2,
        ),
        None,
    ),
    "multispec": (multispec, None),
    "bands": (lambda path: image(path, [[FLUX], [2 * FLUX], [0 * FLUX], [ERROR]], **LOG_SCALE), None),
    "stacked": (lambda path: image(path, [WAVE, FLUX, ERROR]), None),
    "stacked on its side": (lambda path: image(path, np.transpose([WAVE, FLUX, ERROR])), None),
    "spSpec": (spspec, BAD),
    "unnamed error": (unnamed, None),
    "ipac": (ipac, None),
    "latin-1 comment": (lambda path: text(path, "# Ångström, by Müller"), None),
    "mask": (lambda path: text(path, "# wave flux error mask", 1 * BAD), BAD),
    "mask, explained": (lambda path: text(path, "# mask: 1 = good\n# wave flux error mask", 1 * ~BAD), BAD),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_all_its_pixels_and_its_mask(tmp_path, layout):
    write, bad = LAYOUTS[layout]
    read = hpcvp.read_spectrum(write(tmp_path / "q.fits"))
    assert read.wavelength == pytest.approx(WAVE, abs=3e-4) and read.flux == pytest.approx(FLUX, abs=1e-6)
    assert read.error == pytest.approx(ERROR if bad is None else ERROR * ~bad)


def test_a_mask_that_could_mean_either_is_asked_about(tmp_path):
    path = text(tmp_path / "q", "wave flux error mask", 1 * ~BAD)
    with pytest.raises(InputError, match="q.txt: mask .*,good:mask"):
        hpcvp.read_spectrum(path)
    assert ((hpcvp.read_spectrum(path, columns="1,2,3,good:mask").error == 0) == BAD).all()


def test_two_objects_on_a_slit_are_two_sightlines_and_a_cut_file_is_refused(tmp_path):
    path = pypeit(tmp_path / "q.fits", ["SPAT0100-SLIT0100-DET01", "SPAT0300-SLIT0100-DET01"], [slice(None)] * 2)
    rows = table(hpcvp.fit(path, tmp_path / "cat.h5", resolution=45000), "systems")
    assert rows["sightline"].tolist() == [b"q:SPAT0100-SLIT0100-DET01", b"q:SPAT0300-SLIT0100-DET01"]
    with fits.open(path) as hdus:
        path.with_name("cut.fits").write_bytes(path.read_bytes()[: hdus[2].fileinfo()["hdrLoc"] + 800])
    with pytest.raises(InputError, match="cut.fits.*truncated"):
        hpcvp.read_spectrum(path.with_name("cut.fits"))


def test_blazed_orders_are_both_used_each_with_its_own_continuum(tmp_path):
    orders = []
    for seed, (span, peak) in enumerate((((5540, 5612), 900), ((5585, 5660), 2500))):
        wavelength, clean, _ = spectrum({"MgII": [(0, 12.7, 6)]}, snr=np.inf, span=span)
        blaze = peak * np.sinc(np.linspace(-0.6, 0.6, len(clean))) ** 2
        orders.append([wavelength, blaze * clean + np.random.default_rng(seed).normal(0, blaze**0.5), blaze**0.5])
    both, first = (
        hpcvp.fit_spectrum(hpcvp.read_spectrum(save(tmp_path / "q.txt", arrays), 45000))["systems"][0]
        for arrays in (np.hstack(orders), orders[0])
    )
    assert both["n_interlopers"] == 0 and abs(both["logn_total"] - 12.7) < 3 * both["logn_total_err"]
    assert both["logn_total_err"] < 0.7 * first["logn_total_err"]


@pytest.mark.parametrize(
    ("words", "air"),
    [
        ("AIRORVAC = air", True),
        ("VACUUM = F", True),
        ("Wavelengths are in air; convert to vacuum before use", True),
        ("wavelengths not converted to vacuum", True),
        ("air2vac applied: no", True),
        ("wavelength scale converted from vacuum to air", True),
        ("Wavelengths were in air, converted to vacuum", False),
        ("1: wavelength, vacuum, helio-corrected", False),
        ("wavelengths in vacuum (not air)", False),
        ("AIRMASS = 1.3", None),
        ("air temperature 10", None),
        ("wavelengths: air to vacuum", "wavelengths: air to vacuum"),
        ("wavelengths in air and in vacuum", "wavelengths in air and in vacuum"),
    ],
)
def test_words_on_the_medium_are_read_or_called_ambiguous(words, air):
    assert says_air([words]) == air


def test_an_ambiguous_medium_is_settled_by_an_option(tmp_path):
    path = text(tmp_path / "q", "# wavelengths: air to vacuum")
    with pytest.raises(InputError, match="--air or --vacuum"):
        hpcvp.read_spectrum(path)
    assert hpcvp.read_spectrum(path, vacuum=True).wavelength[0] == WAVE[0]


def shift_kms(tmp_path, **cards):
    return C * (hpcvp.read_spectrum(fits_table(tmp_path / "q.fits", COLUMNS, cards)).wavelength[0] / WAVE[0] - 1)


def test_a_geocentric_file_is_corrected_by_the_earths_orbit(tmp_path):
    cards = {"SPECSYS": "GEOCENTR", "RA": "18:00:00", "DEC": "-23:24:00", "DATE-OBS": "2015-03-20T22:00:00"}
    assert shift_kms(tmp_path, **cards) == pytest.approx(29.9, abs=0.2)


@pytest.mark.parametrize("frame", ["LSRK", "LSRD"])
def test_a_local_standard_of_rest_is_left_as_astropy_would(tmp_path, frame):
    still = {
        "pm_ra_cosdec": 0 * units.mas / units.yr,
        "pm_dec": 0 * units.mas / units.yr,
        "radial_velocity": 0 * units.km / units.s,
    }
    sun, target = (SkyCoord(40 * units.deg, 10 * units.deg, distance=far * units.kpc, **still) for far in (1e-12, 1e3))
    seen = SpectralCoord(5000 * units.AA, observer=sun, target=target).with_observer_stationary_relative_to(
        frame.lower()
    )
    assert shift_kms(tmp_path, SPECSYS=frame, RA=40.0, DEC=10.0) == pytest.approx(C * (5000 / seen.value - 1), abs=0.03)
