"""Whole sightlines: every absorber found, every line given to its owner, and any ion measured."""

import numpy as np
import pytest

import hpcvp
from hpcvp import flags
from hpcvp.physics.atomic import atomic_table
from tests.helpers import LINES, refusal, run, save, spectrum, table
from tests.reference import C


def fit(arrays, **options):
    return hpcvp.fit_spectrum(hpcvp.Spectrum.from_arrays(*arrays, 45000), **options)


def through(absorbers, span, snr=50, seed=0):
    """A spectrum of several (z, clouds by ion)."""
    wavelength, flux, error = spectrum({}, span=span, snr=snr, seed=seed)
    light = np.prod([spectrum(clouds, z=z, span=span, snr=np.inf)[1] for z, clouds in absorbers], axis=0)
    return wavelength, flux - 1 + light, error


def where(line, other, z):
    """The redshift at which ``line`` falls on ``other`` at z, and 4 km/s beyond."""
    line, other = atomic_table().line(line), atomic_table().line(other)
    return other.wavelength * (1 + z) / line.wavelength * (1 + 4 / C) - 1


def totals_of(tables, system=0):
    return {row["ion"]: row for row in tables["totals"][tables["totals"]["system"] == system]}


@pytest.mark.parametrize(
    ("line", "other", "logn"),
    [("CIV 1548", "MgII 2796", 13.4), ("CIV 1550", "MgII 2803", 13.6), ("MgII 2796", "MgII 2803", 12.5)],
)
def test_two_absorbers_that_share_a_line_are_both_found_and_measured(line, other, logn):
    ion, z = line.split()[0], where(line, other, 1.0)
    systems = fit(through([(1.0, {"MgII": [(0, 12.7, 6)]}), (z, {ion: [(0, logn, 11)]})], (5540, 5680)))["systems"]
    assert list(systems["ion"]) == ["MgII", ion] and list(systems["n_interlopers"]) == [0, 0]
    assert (
        np.array(systems["logn_total"]) == pytest.approx([12.7, logn], abs=0.05)
        and (systems["flags"] & flags.BLENDED).all()
    )


@pytest.mark.parametrize("z", [None, 1.0])
def test_one_absorbers_civ_is_not_anothers_manganese(z):
    crossing = (where("CIV 1548", "MnII 2576", 1.0), {"CIV": [(0, 13.9, 9)]})
    found = totals_of(fit(through([(1.0, {"MgII": [(0, 12.7, 6)]}), crossing], (5100, 5650)), z=z))
    assert found["MnII"]["flags"] & flags.UPPER_LIMIT and found["MnII"]["logn"] < 12.2


def test_another_absorbers_line_is_identified_and_is_no_interloper():
    """SiII 1526 lies on the CIV, and only SiII 1304 and the FeII say whose it is."""
    low = {"FeII": [(0, 13.0, 5)], "MgII": [(0, 13.2, 5)], "SiII": [(0, 13.4, 5)]}
    z = where("CIV 1548", "SiII 1526", 1.8)
    tables = fit(through([(1.8, low), (z, {"CIV": [(0, 13.5, 14)]})], (3600, 7900)), z=z, ion="CIV", method="fit")
    assert tables["systems"]["n_interlopers"][0] == 0 and tables["systems"]["logn_total"][0] == pytest.approx(
        13.5, abs=0.05
    )


@pytest.mark.parametrize("clouds", [[(0, 15.5, 25)], [(0, 16.2, 12)], [(-60, 15, 30), (0, 15.3, 25), (70, 14.9, 35)]])
def test_a_black_doublet_is_found(clouds):
    for seed in range(3):
        assert list(
            fit(spectrum({"CIV": clouds}, z=2, span=(4500, 4800), seed=seed), method="fit")["systems"]["ion"]
        ) == ["CIV"]


def test_any_ion_may_lead_and_others_join_it():
    clouds = {
        "SiIII": [(0, 12.6, 7)],
        "SiII": [(0, 13.0, 7)],
        "OI": [(0, 14.0, 7)],
        "CII": [(0, 13.8, 7)],
        "CII*": [(0, 13.0, 7)],
    }
    arrays = spectrum(clouds, z=2.5, span=(4150, 4720))
    (alone,) = fit(arrays, z=2.5, ion="SiIII")["systems"]
    assert alone["logn_total"] == pytest.approx(12.6, abs=0.04) and alone["flags"] == 0
    found = totals_of(fit(arrays, z=2.5, ion="si3", also=["all", "ZnII"]))
    assert [found[ion]["logn"] for ion in clouds] == pytest.approx([each[0][1] for each in clouds.values()], abs=0.08)
    assert all(row["flags"] & (flags.UPPER_LIMIT | flags.NO_DATA) for ion, row in found.items() if ion not in clouds)
    assert found["NiII"]["flags"] & flags.UPPER_LIMIT and found["ZnII"]["flags"] == flags.NO_DATA


def test_zinc_is_told_from_the_magnesium_and_chromium_on_its_lines():
    columns = {"FeII": 14.6, "ZnII": 12.0, "CrII": 13.2, "MgI": 12.9}
    arrays = spectrum(
        {ion: [(-25, logn, 9), (25, logn, 9)] for ion, logn in columns.items()}, span=(4000, 4800), snr=80
    )
    found = totals_of(fit(arrays, z=1.0, ion="FeII", also="ZnII", method="fit"))
    assert [found[ion]["logn"] - np.log10(2) for ion in columns] == pytest.approx(list(columns.values()), abs=0.08)


def test_high_ions_get_their_own_clouds_in_the_same_group():
    arrays = spectrum(
        {"SiII": [(0, 13.5, 4)], "CIV": [(40, 13.7, 15)], "SiIV": [(40, 13.0, 15)]}, z=2, span=(3880, 4700)
    )
    tables = fit(arrays, z=2, ion="SiII", also="CIV,SiIV")
    assert list(tables["systems"]["ion"]) == ["SiII", "CIV"] and set(tables["systems"]["group"]) == {
        tables["systems"]["id"][0]
    }
    assert totals_of(tables, 1)["SiIV"]["logn"] == pytest.approx(13.0, abs=0.05) and "CIV" not in totals_of(tables)


def test_a_line_can_be_skipped(tmp_path):
    wavelength, flux, error = spectrum({"MgII": [(0, 12.7, 6)], "FeII": [(0, 12.8, 6)]}, span=(4650, 5650))
    path, out = (
        save(tmp_path / "q.txt", (wavelength, np.where(abs(wavelength - 4765.5) < 1, 1, flux), error)),
        tmp_path / "cat.h5",
    )
    options = ("--resolution", 45000, "--z", 1, "--out", out)
    assert "the nearest is FeII 2382" in refusal("fit", path, *options, "--skip-line", "FeII 2390")
    run("fit", path, *options, "--skip-line", "feii 2383")
    assert b"FeII 2382" not in table(out, "lines")["line"] and table(out, "totals")["logn"][1] == pytest.approx(
        12.8, abs=0.05
    )


def test_a_hand_written_table_may_leave_interlopers_out(tmp_path):
    (tmp_path / "clouds.csv").write_text("ion,z,logn,b\nMgII,1,12.5,5\n")
    arrays = spectrum({"MgII": [(0, 12.7, 6)]}, interlopers=[(5592.708 * (1 + 12 / C), 0.4, 7)])
    (system,) = fit(arrays, components=tmp_path / "clouds.csv")["systems"]
    assert system["n_interlopers"] == 1 and system["logn_total"] == pytest.approx(12.7, abs=0.05)


def test_files_that_show_different_gas_are_not_shifted_and_lose_no_absorber():
    red = hpcvp.Spectrum.from_arrays(*spectrum({"MgII": [(0, 12.7, 6)]}), 45000)
    blue = spectrum({}, span=(4700, 4830), interlopers=[(2 * 2382.764 * (1 - 87 / C), 0.5, 5)])
    coarse = hpcvp.Spectrum.from_arrays(
        *spectrum({"MgII": [(0, 12.7, 6)]}, span=(5400, 5800), resolution=2000, pixel=60, snr=30), 2000
    )
    tables = hpcvp.fit_spectrum([red, hpcvp.Spectrum.from_arrays(*blue, 45000)])
    assert (
        len(tables["systems"]) == 1
        and not tables["segments"]["offset"].any()
        and not tables["sightlines"]["message"][0]
    )
    assert hpcvp.fit_spectrum([coarse, red])["systems"]["logn_total"] == pytest.approx([12.7], abs=0.05)


def test_the_table_has_excited_levels_and_tells_close_lines_and_like_names_apart(tmp_path):
    assert len(LINES) > 60 and {"SiII", "SIII", "NiII", "NIII", "CII*", "DI"} <= set(LINES)
    assert atomic_table().line("CII* 1335").f == pytest.approx(0.115 + 0.01277)
    assert all(len({line.name for line in own}) == len(own) for own in LINES.values())
    (tmp_path / "own.csv").write_text("ion,wavelength,f,gamma,mass\nXeI,1500.1,0.1,1e8,131\nXeI,1500.7,0.2,1e8,131\n")
    assert [line.name for line in atomic_table(tmp_path / "own.csv").ions["XeI"]] == ["XeI 1500.7", "XeI 1500.1"]
