import json

import numpy as np
import pytest

import hpcvp
from hpcvp.spectra.normalise import normalise
from tests.helpers import spectrum, table


def search(*arrays, **options):
    return hpcvp.fit_spectrum(hpcvp.Spectrum.from_arrays(*arrays, 45000), **options)


def test_the_continuum_survives_an_emission_line_and_a_wide_black_trough():
    wavelength, flux, error = spectrum({"MgII": [(v, 14.5, 25) for v in range(-250, 251, 50)]}, span=(5300, 5900))
    continuum = 3 * (wavelength / 5500) ** -2 * (1 + np.exp(-0.5 * ((wavelength - 5450) / 20) ** 2))
    found = normalise(hpcvp.Spectrum.from_arrays(wavelength, flux * continuum, error * continuum, 45000)).continuum
    assert abs(found / continuum - 1).max() < 0.03


def test_noise_is_measured_on_both_scales_and_spikes_go_but_negative_flux_stays():
    wavelength, flux, error = spectrum({"MgII": [(0, 14.5, 20)]}, snr=1e9, span=(5400, 5800))
    flux += (
        np.convolve(np.random.default_rng(0).standard_normal(len(flux)), [0.5, 1, 0.5], "same") / np.sqrt(1.5) * 0.02
    )
    flux[1000] = 1.3
    found = normalise(hpcvp.Spectrum.from_arrays(wavelength, flux, np.full(len(flux), 0.05), 45000))
    assert np.median(found.noise_pixel) == pytest.approx(0.4, rel=0.04)
    assert np.median(found.noise_line) == pytest.approx(0.4 * 2 / np.sqrt(1.5), rel=0.1)
    assert found.error[1000] == 0 and (flux < 0).sum() > 10 and found.error[flux < 0].all()


def test_a_variance_taken_for_an_error_is_refused():
    wavelength, flux, error = spectrum({})
    with pytest.raises(hpcvp.InputError, match="variance"):
        search(wavelength, flux, error**2)


def test_a_mock_survey_is_found_complete_and_pure(mocks, survey, tmp_path):
    figures = json.loads((hpcvp.evaluate(survey, mocks, tmp_path / "report") / "metrics.json").read_text())["survey"]
    assert figures["true_above_6_sigma"] > 12 and figures["completeness"] > 0.9 and figures["purity"] == 1


def test_companions_and_unrelated_lines_do_not_become_doublets():
    # Two clouds 498 km/s apart make every FeII line look like CIV, and OI 1302 with SiII 1304 does so alone.
    clouds = {"MgII": [(0, 13.8, 8), (498, 13.2, 8)], "FeII": [(0, 13.1, 8), (498, 12.8, 8)]}
    arrays = spectrum(clouds, span=(4650, 5650), interlopers=[(5000, 0.5, 6), (5000 * 1.002566, 0.08, 6)])
    assert list(search(*arrays)["systems"]["ion"]) == ["MgII"]


def test_black_blended_and_self_overlapping_absorbers_pass():
    black = spectrum({"MgII": [(0, 15, 25)]})
    blended = spectrum({"MgII": [(0, 12.8, 5), (40, 12.6, 5)]}, interlopers=[(2 * 2803.531 * (1 + 40 / 3e5), 0.6, 8)])
    wide = spectrum({"CIV": [(0, 13.6, 10), (495, 13.4, 12)]}, z=2.6)
    assert [len(search(*arrays)["systems"]) for arrays in (black, blended)] == [1, 1]
    (system,) = search(*wide)["systems"]
    assert system["n_components"] == 2 and system["logn_total"] == pytest.approx(13.812, abs=0.02)


def test_a_forest_does_not_flood_the_catalogue(tmp_path):
    (tmp_path / "forest.toml").write_text("[mock]\nwavelength = [4000, 5200]\nz_qso = [2.9, 3.1]\nabsorbers = {}\n")
    for path in sorted(hpcvp.mock(tmp_path / "mocks", count=3, recipe=tmp_path / "forest.toml").glob("*.fits")):
        read = hpcvp.read_spectrum(path)
        assert len(search(read.wavelength, read.flux, read.error)["systems"]) <= 1


def test_the_path_stops_at_the_forest_the_quasar_and_the_sky_and_its_limit_is_five_sigma():
    tables = search(*spectrum({}, span=(3500, 7200), pixel=2.22), z_qso=2.0, ion=["CIV", "MgII"])
    civ, mgii = (tables["path"][tables["path"]["ion"] == ion] for ion in ("CIV", "MgII"))
    assert 1548.2 * (1 + civ["z_min"].min()) == pytest.approx(3 * 1215.67 * 1.005, abs=1)
    assert civ["z_max"].max() == pytest.approx(3 * np.exp(5000 / 299792) - 1, abs=1e-3)
    assert not ((mgii["z_min"] < 6900 / 2796.35 - 1) & (mgii["z_max"] > 6900 / 2796.35 - 1)).any()
    assert np.median(mgii["ew_limit"]) == pytest.approx(
        5 * 0.02 * 2796.35 / 299792 * 2.22 * np.sqrt(2 * np.sqrt(np.pi) * 2.829 / 2.22), rel=0.05
    )
    assert not len(tables["systems"])


def test_injected_doublets_are_found_when_strong_and_lost_when_weak(mocks, tmp_path):
    rows = table(hpcvp.fit(sorted(mocks.glob("*.fits"))[:2], tmp_path / "cat.h5", inject=60, ion="MgII"), "injections")
    sigmas = 5 * rows["ew_rest"] / rows["ew_limit"]
    assert rows["recovered"][sigmas > 25].mean() > 0.9 and rows["recovered"][sigmas < 4].mean() < 0.2
