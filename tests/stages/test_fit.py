from dataclasses import replace

import numpy as np
import pytest

import hpcvp
from hpcvp import flags
from tests.helpers import refusal, run, save, spectrum, table
from tests.reference import C

MG = [(-60, 12.3, 6), (0, 12.9, 5), (13, 12.5, 4), (80, 12.0, 7)]
FE = [(v, logn - 0.3, b) for v, logn, b in MG[:3]]
WIDE = (4650, 5750)


def fit(*spectra, resolution=45000, z=1.0, **options):
    return hpcvp.fit_spectrum([hpcvp.Spectrum.from_arrays(*arrays, resolution) for arrays in spectra], z=z, **options)


def rows_of(tables, ion):
    return tables["components"][tables["components"]["ion"] == ion]


def assert_recovered(tables, ion, truth, z=1.0):
    rows = rows_of(tables, ion)[: len(truth)]
    found = np.transpose([C * np.log((1 + rows["z"]) / (1 + z)), rows["logn"], rows["b"]])
    assert (abs(found - truth) < 3.5 * np.transpose([rows["v_err"], rows["logn_err"], rows["b_err"]])).all()


@pytest.fixture(scope="module")
def absorber():
    return spectrum({"MgII": MG, "FeII": FE}, span=WIDE, snr=60)


@pytest.mark.parametrize(
    "options", [{}, {"method": "fit"}, {"start": "residuals"}, {"criterion": "bic"}, {"z": [1.0009, 0.9992]}]
)
def test_a_complex_is_decomposed_from_nothing(absorber, options):
    tables = fit(absorber, **options)
    (system,) = tables["systems"]
    assert (system["n_components"], system["flags"]) == (4, 0)
    assert_recovered(tables, "MgII", MG)
    assert_recovered(tables, "FeII", FE)
    assert abs(system["logn_total"] - np.log10(sum(10 ** cloud[1] for cloud in MG))) < 3 * system["logn_total_err"]
    assert (
        rows_of(tables, "FeII")["flags"][3] & flags.UPPER_LIMIT
        and (rows_of(tables, "MgI")["flags"] & flags.UPPER_LIMIT).all()
    )
    assert tables["generations"]["criterion"][-1] <= tables["generations"]["criterion"][0]
    assert system["spic_h"] - system["bic"] == pytest.approx(
        hpcvp.spic(0, [4, 4, 4, 3], rows_of(tables, "MgII")["strength"])
        - 15 * np.log(np.count_nonzero(tables["pixels"]["error"]))
    )


def test_model_free_measures_match_the_noiseless_profile():
    clouds = {"MgII": [(-30, 12.3, 9), (25, 12.4, 10)]}
    (wavelength, clean, _), (system,) = spectrum(clouds, snr=np.inf), fit(spectrum(clouds, snr=100))["systems"]
    blue, summed = wavelength < 5600, np.cumsum(-np.log(clean[wavelength < 5600]))
    low, middle, high = np.interp(
        np.array([0.05, 0.5, 0.95]) * summed[-1], summed, C * np.log(wavelength[blue] / 2 / 2796.35379) + 1.1
    )
    widths = [np.trapezoid(1 - clean[side], wavelength[side]) / 2 for side in (blue, ~blue)]
    for name, true in {
        "ew_rest": widths[0],
        "doublet_ratio": widths[0] / widths[1],
        "dv90": high - low,
        "logn_aod": 12.654,
    }.items():
        assert abs(system[name] - true) < 3 * system[f"{name}_err"] < 0.15 * true
    assert C * (system["z"] - 1) / 2 == pytest.approx(middle, abs=1)


def test_an_interloper_is_named_and_does_not_bias_the_metals():
    tables = fit(
        spectrum({"MgII": MG[1:2], "FeII": FE[1:2]}, span=WIDE, interlopers=[(2 * 2796.354 * (1 + 9 / C), 0.4, 7)])
    )
    assert_recovered(tables, "MgII", MG[1:2])
    (unknown,) = rows_of(tables, "unknown")
    assert abs(C * np.log(unknown["wavelength"] / 5592.876)) < 3 * unknown["v_err"] < 6
    assert tables["systems"]["n_components"][0] == 1 and tables["systems"]["flags"][0] == flags.BLENDED


@pytest.mark.parametrize("widths", ["auto", "both", "thermal"])
def test_two_masses_give_a_temperature(widths):
    clouds = {ion: [(0, 12.7, 0.12895 * np.sqrt(6e4 / mass))] for ion, mass in (("MgII", 24.305), ("FeII", 55.845))}
    row = fit(spectrum(clouds, span=WIDE, snr=100), widths=widths)["components"][0]
    assert abs(row["temperature"] - 6e4) < 3 * row["temperature_err"] < 2e4


def test_a_black_core_is_a_lower_limit_and_shows_the_zero_level():
    wavelength, flux, error = spectrum({"MgII": [(-12, 14.6, 9), (14, 14.2, 9)]})
    tables = fit((wavelength, flux * 1.04 - 0.04, error))
    assert tables["systems"]["flags"][0] & flags.LOWER_LIMIT and 13.5 < tables["systems"]["logn_total"][0] < 14.9
    assert np.array(tables["segments"]["zero"]) == pytest.approx(-0.04, abs=0.012)


def test_nothing_there_gives_an_upper_limit():
    tables = fit(spectrum({}))
    assert tables["systems"]["flags"][0] == flags.NOT_DETECTED | flags.UPPER_LIMIT and np.isnan(
        tables["systems"]["logn_total"][0]
    )
    assert 10.7 < tables["components"]["logn"][0] < 11.5


def test_alpha_is_measured():
    wavelength, flux, error = spectrum(
        {"MgII": MG[1:2], "FeII": [(-2.15 + 0.356, 12.6, 5)]}, span=(4740, 5650), snr=150
    )
    (system,) = fit((wavelength, flux, error), alpha=True, mask=[(5150, 5220)])["systems"]
    assert abs(system["dalpha"] - 1e-4) < 3 * system["dalpha_err"] < 1e-4


@pytest.mark.parametrize(("shift", "span"), [(1.5, WIDE), (83, WIDE), (-83, (4650, 5250))])
def test_files_that_disagree_in_velocity_get_a_shift_and_no_blur(shift, span):
    wavelength, *rest = spectrum({"MgII": MG, "FeII": FE}, span=span, seed=1, resolution=60000, pixel=1.3)
    second = hpcvp.Spectrum.from_arrays(wavelength * np.exp(shift / C), *rest, 60000)
    tables = hpcvp.fit_spectrum([hpcvp.Spectrum.from_arrays(*spectrum({"MgII": MG}), 45000), second], z=1.0)
    segment = tables["segments"][-1]
    assert segment["shift"] - segment["offset"] == pytest.approx(shift, abs=0.4)
    assert ("air" in tables["sightlines"]["message"][0]) == (abs(shift) > 80)
    assert_recovered(tables, "MgII", MG)


def test_a_topocentric_file_stays_out_of_a_joint_fit():
    first = hpcvp.Spectrum.from_arrays(*spectrum({"MgII": MG}), 45000)
    tables = hpcvp.fit_spectrum([first, replace(first, uncorrected_frame="topocentric")], z=1.0)
    assert "topocentric" in tables["sightlines"]["message"][0] and tables["systems"]["flags"][0] & flags.FILE_LEFT_OUT


def test_an_expert_can_fix_and_tie(absorber, tmp_path):
    z = [2 * np.exp(cloud[0] / C) - 1 for cloud in MG]
    rows = [
        f"MgII,{z[0]},12,5,,wide",
        f"MgII,{z[1]},12.9,5.5,b logn,",
        f"FeII,{z[1]},12,5.5,b,",
        f"MgII,{z[2]},12,4,z,",
        f"MgII,{z[3]},12,5,,wide",
    ]
    (tmp_path / "clouds.csv").write_text("\n".join(["ion,z,logN,b,fix,tie_b", *rows]))
    mg = rows_of(fit(absorber, z=None, components=tmp_path / "clouds.csv"), "MgII")
    assert (mg["b"][1], mg["logn"][1], mg["b_err"][1]) == (5.5, 12.9, 0) and mg["z"][2] == pytest.approx(
        z[2], abs=1e-10
    )
    assert mg["b"][0] == mg["b"][3] != 5 and len(mg) == 4


@pytest.mark.parametrize("name", ["clouds.csv", "clouds.ecsv", "fort.13"])
def test_an_export_refits_to_the_same_clouds(absorber, tmp_path, name):
    first = hpcvp.fit(save(tmp_path / "q.txt", absorber), tmp_path / "cat.h5", z=1.0, resolution=45000)
    again = fit(absorber, components=hpcvp.export(first, tmp_path / name))
    for ion in ("MgII", "FeII"):
        before = table(first)[table(first)["ion"] == ion.encode()][:3]
        assert (abs(rows_of(again, ion)["logn"][:3] - before["logn"]) < 0.3 * before["logn_err"]).all()


def test_two_identical_clouds_are_a_flag_and_no_crash(tmp_path):
    (tmp_path / "twins.csv").write_text("ion,component,z,logn,b\nMgII,0,1,12.3,5\nMgII,1,1,12.3,5\n")
    assert fit(spectrum({"MgII": MG[1:2]}), components=tmp_path / "twins.csv")["systems"]["flags"][0] & flags.SINGULAR


def test_a_pathological_absorber_has_a_bounded_cost_and_a_flag(monkeypatch):
    monkeypatch.setattr("hpcvp.fitting.decompose.MOST_EFFORT", 100)
    assert fit(spectrum({"MgII": MG + [(5, 12.5, 15)]}, snr=300))["systems"]["flags"][0] & flags.NOT_CONVERGED


def test_a_manifest_runs_past_bad_rows_and_the_exit_status_tells(tmp_path):
    wavelength, flux, error = spectrum({"MgII": MG[1:2]})
    save(tmp_path / "a b.txt", (wavelength / 10, flux, error))
    lines = [
        "\ufeffMy targets",
        "",
        "File;Sightline;Resolution;Z;Wave_Unit",
        "a b.txt;=good;45000;1,0;nm",
        "gone.txt;gone;45000;1,0;",
        ";;;;",
        "a b.txt;far;45000;2,0;nm",
        "a b.txt;typo;45k;1,0;nm",
    ]
    (tmp_path / "list.csv").write_text("\r\n".join(lines))
    assert (
        "3 sightlines failed"
        in run("fit", "--manifest", tmp_path / "list.csv", "--out", tmp_path / "cat.h5", status=3).stderr
    )
    rows = table(tmp_path / "cat.h5", "sightlines")
    assert rows["status"].tolist() == [b"ok", b"failed", b"failed", b"failed"] and b"nm (given)" in rows["assumed"][0]
    assert all(
        cause in message
        for cause, message in zip((b"No such file", b"no data for MgII", b"line 8"), rows["message"][1:], strict=True)
    )
    assert table(tmp_path / "cat.h5")["logn"][0] == pytest.approx(12.9, abs=0.05)
    assert "\n'=good_MgII" in hpcvp.export(tmp_path / "cat.h5", tmp_path / "cat.csv").read_text()


def test_what_is_missing_is_named_and_nothing_is_left_behind(tmp_path):
    path, out = save(tmp_path / "q.txt", spectrum({})), ("--out", tmp_path / "cat.h5")
    assert "--resolution" in refusal("fit", path, "--z", 1, *out)
    assert "not a FWHM" in refusal("fit", path, "--resolution", 6.6, *out)
    assert "is one of the inputs" in refusal("fit", path, "--resolution", 45000, "--out", path, "--overwrite")
    assert [each.name for each in tmp_path.iterdir()] == ["q.txt"]


def test_extract_and_predict_agree_with_fit(tmp_path):
    path = save(tmp_path / "q.txt", spectrum({"MgII": [(7, 12.5, 4)]}, pixel=1.3, snr=80))
    (direct,) = table(hpcvp.fit(path, tmp_path / "fit.h5", z=1.0, resolution=45000))
    (rebinned,) = table(hpcvp.predict(hpcvp.extract(path, tmp_path / "set", resolution=45000), tmp_path / "cat.h5"))
    assert all(abs(rebinned[label] - direct[label]) < direct[f"{label}_err"] for label in ("logn", "b"))
    assert rebinned["z"] == pytest.approx(direct["z"], abs=3e-7)


def test_a_saturated_clouds_lower_limit_lies_below_the_truth():
    systems = [fit(spectrum({"MgII": [(0, 14.0, 8)]}, snr=25, seed=seed))["systems"][0] for seed in range(12)]
    assert all(system["flags"] & flags.LOWER_LIMIT for system in systems)
    assert sum(13.4 < system["logn_total"] < 14.0 for system in systems) >= 10


def test_fixed_widths_stay_and_a_component_is_one_cloud(absorber, tmp_path):
    rows = [
        "ion,component,z,logn,b,fix",
        "MgII,1,1,12.9,5,b",
        "FeII,1,1,12.6,8,b",
        "MgII,2,0.9996,12,6,",
        "FeII,2,0.999602,12,6,",
    ]
    (tmp_path / "clouds.csv").write_text("\n".join(rows))
    tables = fit(absorber, z=np.float32(1), components=tmp_path / "clouds.csv")
    measured = tables["components"][tables["components"]["flags"] & flags.UPPER_LIMIT == 0]
    assert list(measured["b"][2:]) == [5, 8] and list(measured["component"]) == [0, 0, 1, 2]


def test_listed_clouds_keep_to_their_own_sightline(tmp_path):
    paths = [save(tmp_path / f"{name}.txt", spectrum(clouds)) for name, clouds in (("a", {"MgII": MG[1:2]}), ("b", {}))]
    listed = hpcvp.export(hpcvp.fit(paths, tmp_path / "cat.h5", resolution=45000), tmp_path / "clouds.csv")
    again = hpcvp.fit(paths, tmp_path / "again.h5", resolution=45000, components=listed)
    assert table(again, "systems")["sightline"].tolist() == [b"a"]


def test_a_manifest_overrides_its_files_and_keeps_every_rows_mask(tmp_path):
    np.savetxt(tmp_path / "q.txt", np.transpose(spectrum({"MgII": MG[1:2]})), header="wavelength in air")
    (tmp_path / "list.csv").write_text("path,z,air,mask\nq.txt,1.0,no,\nq.txt,1.0,,5606-5608\n")
    path = hpcvp.fit([], tmp_path / "cat.h5", manifest=tmp_path / "list.csv", resolution=45000)
    pixels = table(path, "pixels")
    assert table(path)["z"][0] == pytest.approx(1, abs=5e-6)
    assert not pixels["error"][abs(pixels["wavelength"] - 5607) < 0.9].any()
