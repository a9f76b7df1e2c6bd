"""Against published fits of real quasars."""

import json
import re

import numpy as np
import pytest

import hpcvp
from hpcvp import flags
from hpcvp.store.clouds import read_clouds
from tests.helpers import run, table


def total(tables, z, ion, lead="MgII"):
    systems, totals = tables["systems"], tables["totals"]
    number = np.argmin(abs(systems["z"] - z) + (systems["ion"] != lead))
    return totals[(totals["system"] == number) & (totals["ion"] == ion)][0]


def has_cloud(tables, ion, z):
    rows = tables["components"][
        (tables["components"]["ion"] == ion) & (tables["components"]["flags"] & flags.UPPER_LIMIT == 0)
    ]
    return abs(rows["z"] - z).min() < 1e-4 * (1 + z)


def test_every_file_opens(spectra):
    paths = [path for path in spectra.glob("*/*") if re.search(r"\.(fits|gz|dat|spec)$|hires.txt", path.name)]
    assert len(paths) >= 20
    for path in paths:
        read = hpcvp.read_spectrum(path, wave_unit="angstrom" if path.parent.name == "cos" else None)
        assert 1000 < read.wavelength[0] < 10000 and (np.diff(read.wavelength) > 0).all() and (read.error > 0).any()


def test_one_weak_cloud_matches_voigtfit(spectra, tmp_path):
    run("fit", spectra / "he0515-uves/uves580.dat", "--z", 0.94063, "--resolution", 55000, "--out", tmp_path / "cat.h5")
    row = table(tmp_path / "cat.h5")[0]
    assert table(tmp_path / "cat.h5", "systems")["n_components"].tolist() == [1]
    assert abs(row["logn"] - 11.42) < 0.05 and abs(row["b"] - 4.6) < 0.7


def test_an_sdss_absorber_gives_its_width_and_no_b(spectra):
    (system,) = hpcvp.fit_spectrum(hpcvp.read_spectrum(spectra / "formats/spec-0650-52143-0199.fits"))["systems"]
    assert system["ew_rest"] == pytest.approx(2.0, rel=0.15) and system["flags"] & flags.UNRESOLVED


@pytest.mark.parametrize(
    ("name", "resolution", "published"),
    [
        (
            "hires",
            55600,
            {
                (0.729, "MgII"): 13.10,
                (0.729, "FeII"): 12.78,
                (1.048, "MgII"): 13.20,
                (1.048, "FeII"): 12.70,
                (1.343, "FeII"): 12.62,
                (0.5764, "MgI"): 12.12,
            },
        ),
        (
            "uves",
            60000,
            {
                (0.729, "MgII"): 13.13,
                (0.729, "FeII"): 12.75,
                (1.048, "MgII"): 13.20,
                (1.048, "FeII"): 12.74,
                (1.343, "MgII"): 13.28,
                (1.343, "FeII"): 12.58,
                (0.5764, "MgI"): 12.11,
            },
        ),
    ],
)
def test_a_blind_search_of_pg0117_finds_its_absorbers_and_their_published_totals(spectra, name, resolution, published):
    # HIRES's MgII at z = 1.343 is not listed: docs/validation.md tells how it differs.
    tables = hpcvp.fit_spectrum(hpcvp.read_spectrum(spectra / f"pg0117/{name}.txt.gz", resolution), z_qso=1.49)
    for (z, ion), logn in published.items():
        assert total(tables, z, ion)["logn"] == pytest.approx(logn, abs=0.06 if ion == "MgII" else 0.1)
    assert total(tables, 0.5764, "MgII")["flags"] & flags.LOWER_LIMIT
    assert all(has_cloud(tables, "CIV", z) for z in (1.42417, 1.44772, 1.50613, 1.50933)) and has_cloud(
        tables, "MgII", 1.325
    )
    assert has_cloud(tables, "MgII", 1.44773) == (name == "hires")  # UVES ends short of it


def test_he0515_gives_its_feii_total_and_one_mgii_doublet(spectra):
    read = hpcvp.read_spectrum(spectra / "he0515-uves/uves580.dat", 55000)
    assert hpcvp.fit_spectrum(read, z=1.15, ion="FeII")["systems"]["logn_total"][0] == pytest.approx(14.30, abs=0.04)
    assert hpcvp.fit_spectrum(read)["systems"]["z"].tolist() == pytest.approx([0.94063], abs=1e-5)


def test_he0940_gives_its_four_civ_redshifts(spectra):
    tables = hpcvp.fit_spectrum(hpcvp.read_spectrum(spectra / "formats/HE0940m1050m.txt.gz", 45000), z_qso=3.09)
    assert all(has_cloud(tables, "CIV", z) for z in (2.82657, 2.83454, 2.86089, 2.91706))


def test_the_faulty_bhros_file_is_flagged_and_the_rest_fit(spectra):
    tables = hpcvp.fit_spectrum(
        [hpcvp.read_spectrum(path, 140000) for path in sorted(spectra.glob("he0515-bhros/*.fits"))], z=1.15
    )
    (system,) = tables["systems"]
    assert system["chi2"] / system["dof"] < 1.2 and system["flags"] & flags.FILE_LEFT_OUT
    assert "MgI2852_up.fits: left out" in tables["sightlines"]["message"][0]
    assert total(tables, 1.15, "FeII")["logn"] == pytest.approx(14.30, abs=0.08)


def test_vpfit_files_read_with_their_ties(spectra):
    first, *_ = clouds = read_clouds(spectra / "vpfit/J0108-0037.f26")
    assert (len(clouds), *first[:4], first.logn_err) == (16, "CrII", 1.370923, 4.59, 13.262, 0.456) and clouds[
        5
    ].ties == first.ties
    assert read_clouds(spectra / "vpfit/fit_c_iso.f13")[0][:5] == (
        "MgII",
        1.1483032,
        8.6237,
        11.61637,
        ("aa", "aa", ""),
    )


def test_evaluate_sets_totals_beside_another_fitters(spectra, tmp_path):
    lines = (spectra / "published-components.csv").read_text().splitlines()
    (tmp_path / "theirs.csv").write_text("\n".join([lines[0], *(line for line in lines if "UVES_1.048" in line)]))
    path = hpcvp.fit(spectra / "pg0117/uves.txt.gz", tmp_path / "cat.h5", z=1.048, resolution=60000)
    metrics = json.loads(
        (hpcvp.evaluate(path, tmp_path / "theirs.csv", tmp_path / "report") / "metrics.json").read_text()
    )
    row = next(row for row in metrics["totals"] if row["ion"] == "MgII")
    assert (row["logn"], row["reference logn"]) == pytest.approx((13.20, 13.20), abs=0.02) and metrics["compared"] > 10
