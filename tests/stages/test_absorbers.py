"""What is published of a whole absorber: totals, limits, widths, owners and samples."""

import json

import h5py
import numpy as np
import pytest

import hpcvp
from hpcvp import flags
from tests.helpers import LINES, run, save, spectrum, table
from tests.reference import C

FIVE = [(-120, 12.7, 5), (-60, 12.9, 7), (0, 12.6, 4), (55, 12.8, 6), (120, 12.9, 8)]
METHODS = pytest.mark.parametrize("method", ["posterior", "fit"])


def fit(*spectra, z=1.0, **options):
    return hpcvp.fit_spectrum(
        [hpcvp.Spectrum.from_arrays(*arrays, *[45000][: 4 - len(arrays)]) for arrays in spectra], z=z, **options
    )


def summed(clouds):
    return np.log10(sum(10 ** cloud[1] for cloud in clouds))


def true_width(clouds, ion="MgII", member=0, z=1.0):
    centre = LINES[ion][member].wavelength * (1 + z)
    wavelength, flux, _ = spectrum({ion: clouds}, z=z, snr=np.inf, span=(centre - 6.5, centre + 6.5))
    return np.trapezoid(1 - flux, wavelength) / (1 + z)


def total(tables, ion):
    return tables["totals"][tables["totals"]["ion"] == ion][0]


def test_a_thin_ion_under_a_black_core_stays_with_its_absorber_and_is_measured():
    mg = [(-40, 13.4, 6), (-22, 14.6, 7), (-5, 14.8, 6), (14, 14.5, 8), (33, 14.7, 6), (52, 13.2, 5)]
    thin = [(v, logn - 2.9 + 0.2 * (-1) ** number, b) for number, (v, logn, b) in enumerate(mg)]
    tables = fit(spectrum({"MgII": mg, "MgI": thin}, span=(5560, 5740)))
    assert tables["systems"]["n_interlopers"][0] == 0 and not total(tables, "MgI")["flags"] & flags.LOWER_LIMIT
    assert abs(total(tables, "MgI")["logn"] - summed(thin)) < 3 * total(tables, "MgI")["logn_err"] < 0.15
    lead = total(tables, "MgII")
    assert (
        lead["logn"] < summed(mg)
        if lead["flags"] & flags.LOWER_LIMIT
        else abs(lead["logn"] - summed(mg)) < 3 * lead["logn_err"]
    )


@METHODS
def test_an_ion_that_is_not_there_has_an_upper_limit(method):
    tables = fit(spectrum({"MgII": FIVE}, span=(5560, 5740)), method=method)
    assert (
        total(tables, "MgI")["flags"] == flags.UPPER_LIMIT | flags.NOT_DETECTED
        and 10.5 < total(tables, "MgI")["logn"] < 11.4
    )
    assert (
        tables["systems"]["logn_total_lo"][0]
        < tables["systems"]["logn_total"][0]
        < tables["systems"]["logn_total_hi"][0]
    )


@METHODS
@pytest.mark.parametrize("gap", [(5606.5, 5650), (5540, 5592.2), (5591.2, 5593.2)])
def test_a_gap_in_one_line_hides_nothing_that_the_other_shows(method, gap):
    arrays = spectrum({"MgII": FIVE}, span=(5500, 5700))
    (system,) = fit([each[(arrays[0] < gap[0]) | (arrays[0] > gap[1])] for each in arrays], method=method)["systems"]
    assert system["n_components"] == 5 and system["flags"] & flags.MISSING_PIXELS
    assert abs(system["logn_total"] - summed(FIVE)) < 3 * system["logn_total_err"] < 0.15
    for name, member in (("ew_rest", 0), ("ew_rest_2", 1)):
        assert abs(system[name] - true_width(FIVE, member=member)) < 3 * system[f"{name}_err"] < 0.2


@METHODS
def test_a_width_is_whole_in_a_mix_of_resolutions(method):
    clouds = {"MgII": [(0, 12.7, 6)]}
    coarse = (*spectrum(clouds, resolution=8000, pixel=12, snr=200, seed=1, span=(5450, 5750)), 8000)
    (system,) = fit(spectrum(clouds), coarse, method=method)["systems"]
    assert abs(system["ew_rest"] - true_width(clouds["MgII"])) < 3 * system["ew_rest_err"] < 0.008


@pytest.mark.parametrize(("cloud", "snr"), [((0, 17.0, 6), 50), ((0, 12.3, 0.6), 100)])
def test_damping_wings_and_cold_gas_are_measured(cloud, snr):
    (system,) = fit(spectrum({"MgII": [cloud]}, snr=snr, span=(5500, 5700)))["systems"]
    assert (system["n_components"], system["n_interlopers"]) == (1, 0) and not system["flags"] & flags.LOWER_LIMIT
    assert abs(system["logn_total"] - cloud[1]) < 3 * system["logn_total_err"]


@METHODS
@pytest.mark.parametrize("covering", [0.6, 1.0])
def test_a_covering_fraction_is_used_only_where_the_doublet_demands_it(method, covering):
    wavelength, flux, error = spectrum({"CIV": [(0, 14.3, 18)]}, z=2, snr=np.inf, span=(4600, 4700))
    flux = 1 - covering * (1 - flux) + np.random.default_rng(0).normal(0, 0.01, len(flux))
    (system,) = fit((wavelength, flux, error + 0.01), z=2, ion="CIV", method=method)["systems"]
    assert bool(system["flags"] & flags.PARTLY_COVERED) == (covering < 1) and system["logn_total"] == pytest.approx(
        14.3, abs=0.05
    )
    assert np.nan_to_num(system["covering"], nan=1) == pytest.approx(covering, abs=0.02)


def test_a_listed_cloud_is_found_from_a_redshift_that_is_off_and_flagged_on_a_bound(tmp_path):
    (tmp_path / "off.csv").write_text(f"ion,z,logn,b\nMgII,{1 + 60 / C},12.5,5\n")
    tables = fit(spectrum({"MgII": [(0, 12.7, 6)]}), z=None, components=tmp_path / "off.csv")
    assert tables["components"]["logn"][0] == pytest.approx(12.7, abs=0.03) and tables["systems"]["flags"][0] == 0
    (tmp_path / "fixed.csv").write_text(f"ion,z,logn,b,fix\nMgII,{1 + 60 / C},12.5,5,z b\n")
    wavelength, flux, error = spectrum({})
    flux += 0.03 * (abs(C * np.log(wavelength / 5592.708) - 30) < 8)
    assert (
        fit((wavelength, flux, error), z=None, components=tmp_path / "fixed.csv")["systems"]["flags"][0]
        & flags.OUTSIDE_MODEL
    )


def test_the_error_of_alpha_allows_for_a_blend_that_does_not_show():
    """Two close clouds with different FeII/MgII can pass for one cloud and a shift."""
    clouds = {"MgII": [(-2, 12.5, 5), (2, 12.5, 5)], "FeII": [(-2, 12.6, 5), (2, 12.3, 5)]}
    for seed, method in ((1, "posterior"), (2, "fit")):
        tables = fit(spectrum(clouds, span=(4740, 5650), snr=150, seed=seed), alpha=True, method=method, effort=0.3)
        (system,), last = tables["systems"], tables["generations"][-1]
        assert abs(last["dalpha"]) > 10 * last["dalpha_err"] and abs(system["dalpha"]) < 5 * system["dalpha_err"]


def test_chains_that_are_cut_short_are_flagged():
    mg = [(-22, 14.6, 7), (-5, 14.8, 6), (14, 14.5, 8), (33, 14.7, 6)]
    arrays = spectrum(
        {"MgII": mg, "FeII": mg, "MgI": [(v, logn - 1.5, b) for v, logn, b in mg]}, span=(4650, 5750), snr=300
    )
    tables = fit(arrays, effort=0.1)
    assert tables["systems"]["effective_samples"][0] < 15 and (tables["totals"]["flags"] & flags.NOT_CONVERGED).all()


def test_a_catalogue_has_the_prior_the_samples_a_band_and_each_clouds_probability(tmp_path):
    path, fe = tmp_path / "q.txt", [(v, logn - 0.3, b) for v, logn, b in FIVE]
    run(
        "fit",
        save(path, spectrum({"MgII": FIVE, "FeII": fe}, span=(4740, 5650))),
        "--z",
        1,
        "--resolution",
        45000,
        "--out",
        tmp_path / "cat.h5",
    )
    with h5py.File(tmp_path / "cat.h5") as file:
        assert json.loads(file.attrs["prior"])["mean_clouds"] == 7
    samples, pixels = table(tmp_path / "cat.h5", "samples"), table(tmp_path / "cat.h5", "pixels")
    sums = [
        np.log10(np.bincount(samples["sample"], 10.0 ** samples["logn"] * (samples["ion"] == ion)))
        for ion in (b"FeII", b"MgII")
    ]
    assert len(sums[0]) == 100 and abs(np.mean(sums[0] - sums[1]) + 0.3) < 3 * np.std(sums[0] - sums[1]) < 0.05
    assert np.mean((pixels["model_lo"] <= pixels["model"]) & (pixels["model"] <= pixels["model_hi"])) > 0.8
    assert (
        0 < (pixels["model_hi"] - pixels["model_lo"]).max() < 0.05
        and (table(tmp_path / "cat.h5")["probability"] > 0.9).all()
    )
