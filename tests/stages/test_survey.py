"""No input stops a survey, and no row of a user's table is lost unsaid."""

import gzip
import os

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import hpcvp
import hpcvp.spectra.sources
from hpcvp import flags
from tests.helpers import contents, run, save, spectrum, table

BASE = spectrum({"MgII": [(0, 12.7, 6)]})


def bad_inputs(folder):
    """Cells for a manifest's path, each bad in its own way."""
    fits.writeto(folder / "picture.fits", np.ones((50, 60)))
    fits.writeto(folder / "lone.fits", BASE[1], fits.Header({"CRVAL1": 5000.0, "CDELT1": 0.1}))
    fits.PrimaryHDU().writeto(folder / "header.fits")
    whole = (folder / "lone.fits").read_bytes()
    contents = {
        "zeros.txt": bytes(300_000),
        "zeros.fits": bytes(28800),
        "empty.txt": b"",
        "cut.fits": whole[:4000],
        "card.fits": whole.replace(b"NAXIS1  =  ", b"NAXIS1  = x"),
        "cut.txt.gz": gzip.compress(b"1 2 3\n" * 1000)[:30],
        "plain.txt.gz": b"1 2 3\n",
        "noise.txt": np.random.default_rng(0).bytes(5000).replace(b"\0", b"a"),
        "long.txt": b"x" * 300_000,
        "page.txt": b"<html>404</html>",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    arrays = {
        "two.txt": BASE[:2],
        "nan.txt": (BASE[0], np.nan * BASE[1], BASE[2]),
        "dark.txt": (BASE[0], 0 * BASE[1], BASE[2]),
        "short.txt": [array[:8] for array in BASE],
    }
    for name, columns in arrays.items():
        save(folder / name, columns)
    (folder / "folder").mkdir()
    (folder / "loop.txt").symlink_to("loop.txt")
    os.mkfifo(folder / "pipe.txt")
    others = ["picture.fits", "lone.fits", "header.fits", "folder", "loop.txt", "pipe.txt", "gone.txt"]
    return [*contents, *arrays, *others, "~no-such-user/q.txt", "x" * 300 + "/q.txt", "two.txt/q.txt", "a.txt,too,many"]


def test_bad_inputs_each_get_a_row_on_one_rank_and_on_two(tmp_path):
    rows = []
    for number, cell in enumerate(bad := bad_inputs(tmp_path)):
        rows += [f"bad{number},{cell}", f"good{number},{save(tmp_path / f'good{number}.txt', BASE).name}"]
    (tmp_path / "list.csv").write_text("\n".join(["sightline,path", *rows]))
    for ranks in (None, 2):
        out = tmp_path / f"{ranks}.h5"
        run("fit", "--manifest", tmp_path / "list.csv", "--resolution", 45000, "--out", out, ranks=ranks, status=3)
        found = table(out, "sightlines")
        assert len(bad) > 20 and found["status"].tolist() == [b"failed", b"ok"] * len(bad)
        assert not [message for message in found["message"] if b"internal" in message]
    assert contents(tmp_path / "None.h5") == contents(tmp_path / "2.h5")


@pytest.mark.parametrize("fault", [PermissionError(13, "Permission denied"), MemoryError(), RuntimeError("odd")])
def test_whatever_a_file_raises_the_rest_go_on(tmp_path, monkeypatch, fault):
    paths, real = [save(tmp_path / name, BASE) for name in ("a.txt", "b.txt")], os.stat

    def stat(path, **options):
        if str(path).endswith("a.txt") and isinstance(fault, OSError):  # root can read any folder
            raise fault
        return real(path, **options)

    def read_raw(path, *arguments, real=hpcvp.spectra.sources.read_raw):
        if path.name == "a.txt":
            raise fault
        return real(path, *arguments)

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr("hpcvp.spectra.sources.read_raw", read_raw)
    assert table(hpcvp.fit(paths, tmp_path / "cat.h5", resolution=45000), "sightlines")["status"].tolist() == [
        b"failed",
        b"ok",
    ]


def test_odd_names_survive_a_manifest_an_export_and_a_refit(tmp_path, caplog):
    save(tmp_path / "q.txt", BASE)
    names = ["#12", "+J0100", "=x", "'-y"]
    rows = [f"{name.replace(chr(39), 2 * chr(39))},q.txt,7102" for name in names]
    (tmp_path / "list.csv").write_text("\n".join(["sightline,path,plate", *rows, "# gone,q.txt,1"]))
    options = {"manifest": tmp_path / "list.csv", "resolution": 45000}
    first = hpcvp.fit([], tmp_path / "cat.h5", **options)
    assert "columns not used: plate" in caplog.text and "line 6" in caplog.text
    for name in ("clouds.csv", "clouds.ecsv"):
        again = hpcvp.fit([], tmp_path / f"{name}.h5", components=hpcvp.export(first, tmp_path / name), **options)
        assert table(again, "systems")["sightline"].astype(str).tolist() == names


def test_a_manifests_ion_is_kept_beside_z(tmp_path):
    save(tmp_path / "q.txt", spectrum({"CIV": [(0, 13.5, 10)]}, z=2.61))
    (tmp_path / "list.csv").write_text("path ion plate mjd fibre\nq.txt CIV 1 2 3\n")
    path = hpcvp.fit([], tmp_path / "cat.h5", manifest=tmp_path / "list.csv", z=2.61, resolution=45000)
    assert table(path, "systems")[["ion", "n_components"]].tolist() == [(b"CIV", 1)]


def refit(tmp_path, arrays, name, content, **options):
    (tmp_path / name).write_text(content)
    return hpcvp.fit_spectrum(hpcvp.Spectrum.from_arrays(*arrays, 45000), components=tmp_path / name, **options)


def test_listed_hydrogen_is_fitted_in_the_forest_and_what_has_no_pixels_is_named(tmp_path):
    arrays = spectrum({"CIV": [(0, 13.5, 10)], "HI": [(0, 13.6, 25)]}, z=2, span=(3600, 4700))
    tables = refit(tmp_path, arrays, "c.csv", "ion,z,logn,b\nCIV,2,13,9\nHI,2.00001,13,20\nMgII,2,12,5", z_qso=2.2)
    (row,) = [row for row in tables["components"] if row["ion"] == "HI" and not row["flags"] & flags.UPPER_LIMIT]
    assert row["logn"] == pytest.approx(13.6, abs=0.03) and "MgII at 2.0" in tables["sightlines"]["message"][0]


def test_fixing_one_ions_width_holds_its_whole_cloud(tmp_path):
    arrays = spectrum({"MgII": [(0, 12.7, 6)], "FeII": [(0, 12.5, 6)]}, span=(5150, 5640))
    rows = refit(tmp_path, arrays, "c.csv", "ion,component,z,logn,b,fix\nMgII,0,1,12,7,\nFeII,0,1,12,7,b")["components"]
    assert list(rows["component"]) == [0, 0] and list(rows["b"]) == [7, 7]


def test_vpfits_summed_columns_and_its_restart_layout_are_read(tmp_path):
    arrays = spectrum({"MgII": [(-20, 12.3, 5), (0, 12.6, 5), (25, 12.2, 5)]}, snr=80)
    summed = "  *\nq.txt 1 5588 5612\n  *\nMgII 12.87x 0.999867 5\nMgII 12.5X 1.0 5\nMgII 12.3X 1.000167 5\n"
    restart = "%% q.txt 1 5588 5612\n" + "".join(f"MgII {z} 2e-6 5 0.2 12.4 0.01 0\n" for z in (0.999867, 1, 1.000167))
    for content in (summed, restart):
        found = refit(tmp_path, arrays, "fort.13", content)["components"]["logn"]
        assert list(found) == pytest.approx([12.3, 12.6, 12.2], abs=0.03)


def test_a_vpfit_export_has_a_file_for_each_sightline_with_normalised_vacuum_pixels(tmp_path):
    from tests.spectra.test_formats import AIR

    paths = [save(tmp_path / f"{name}.txt", (AIR / 10, 50 * BASE[1], 50 * BASE[2])) for name in "ab"]
    hpcvp.export(hpcvp.fit(paths, tmp_path / "cat.h5", resolution=45000, air=True), tmp_path / "vpfit/fort.13")
    assert sorted(path.name for path in tmp_path.glob("vpfit/*.13")) == ["fort-a.13", "fort-b.13"]
    regions = [line.split() for line in (tmp_path / "vpfit/fort-a.13").read_text().splitlines() if "vfwhm" in line]
    wavelength, flux, error, _ = np.loadtxt(tmp_path / "vpfit" / regions[0][0]).T
    assert len(regions) == 2 and float(regions[0][2]) < 5592.7 < float(regions[0][3])
    assert flux == pytest.approx(np.interp(wavelength, *BASE[:2]), abs=0.015) and error == pytest.approx(0.02, rel=0.15)


def test_a_folder_of_desi_coadds_gets_redshifts_and_positions_and_skips_the_sky(tmp_path):
    wavelength, flux, error = spectrum({"MgII": [(0, 13.5, 40)]}, span=(5000, 6200), resolution=3000, pixel=45)
    band = np.broadcast_to(np.exp(-0.5 * np.arange(-2, 3) ** 2)[:, None], (4, 5, len(flux)))
    fibres = {
        "TARGETID": [11, 12, -3, 14],
        "OBJTYPE": ["TGT", "SKY", "", "TGT"],
        "TARGET_RA": [10.5] * 4,
        "TARGET_DEC": [-2.0] * 4,
    }
    images = {"WAVELENGTH": wavelength, "FLUX": [flux] * 4, "IVAR": [error**-2] * 4, "RESOLUTION": band}
    redshifts = {"TARGETID": [14, 11], "Z": [1.9, 1.5], "ZWARN": [0, 0], "SPECTYPE": ["QSO", "QSO"]}
    (folder := tmp_path / "survey/dark/7").mkdir(parents=True)
    hdus = [
        fits.BinTableHDU(Table(fibres), name="FIBERMAP"),
        *(fits.ImageHDU(np.array(data), name=f"B_{name}") for name, data in images.items()),
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(folder / "coadd-dark-7.fits")
    fits.BinTableHDU(Table(redshifts), name="REDSHIFTS").writeto(folder / "redrock-dark-7.fits")
    (tmp_path / "survey/README.txt").write_text("Spectra.")
    (tmp_path / "survey/quasars.csv").write_text("My quasars\nTargetID;Z\n14;2,1\n\n99;3\n")
    done = run("fit", tmp_path / "survey", "--quasars", tmp_path / "survey/quasars.csv", "--out", tmp_path / "cat.h5")
    rows = table(tmp_path / "cat.h5", "sightlines")
    assert "3 skipped" in done.stdout and rows["status"].tolist() == [b"skipped", b"ok", b"skipped", b"skipped", b"ok"]
    assert rows[[1, 4]][["survey_id", "z_qso", "ra", "dec", "n_systems"]].tolist() == [
        (b"11", 1.5, 10.5, -2, 1),
        (b"14", 2.1, 10.5, -2, 1),
    ]


def test_sdss_spectra_are_known_by_plate_mjd_and_fibre(spectra, tmp_path):
    Table({"PLATE": [650], "MJD": [52143], "FIBERID": [199], "Z": [1.777]}).write(tmp_path / "quasars.fits")
    path = hpcvp.fit(
        spectra / "formats/spec-0650-52143-0199.fits", tmp_path / "cat.h5", quasars=tmp_path / "quasars.fits"
    )
    (row,), header = table(path, "sightlines"), fits.getheader(spectra / "formats/spec-0650-52143-0199.fits")
    assert (row["survey_id"], row["z_qso"]) == (b"0650-52143-0199", 1.777)
    assert (row["ra"], row["dec"]) == pytest.approx((header["PLUG_RA"], header["PLUG_DEC"]), abs=1e-4)
