import shutil

import h5py
import numpy as np
import pytest
from astropy.table import Table

import hpcvp
from hpcvp import flags
from hpcvp.store.doublets import open_doublets
from tests.helpers import VELOCITY, doublet, refusal, table, write_set

LABELS, METHODS = ("v", "logn", "b"), ("network", "fit", "posterior")


def errors_of(doublets, out, method):
    rows, truth = (
        table(hpcvp.predict(doublets, out, method=method)),
        open_doublets(doublets).columns(tuple(f"truth/{label}" for label in LABELS)),
    )
    held = [
        (rows[f"{label}_lo"] <= true) & (true <= rows[f"{label}_hi"]) for label, true in zip(LABELS, truth, strict=True)
    ]
    return np.array([rows[label] for label in LABELS]) - truth, np.array(held), rows


def rms(errors):
    return np.sqrt(np.mean(errors**2, axis=1))


@pytest.fixture(scope="module")
def results(doublets, tmp_path_factory):
    return {method: errors_of(doublets, tmp_path_factory.mktemp("cat") / "cat.h5", method) for method in METHODS}


def test_the_shipped_network_is_near_the_floor(results):
    network, floor = results["network"][0], results["posterior"][0]
    assert (rms(network) < 1.05 * rms(floor)).all()
    assert (np.median(abs(network), axis=1) < 1.1 * np.median(abs(floor), axis=1)).all()
    assert results["network"][1].mean(axis=1) == pytest.approx([0.68] * 3, abs=0.04)


def test_dead_pixels_cost_the_network_little(results, doublets, tmp_path):
    dead = shutil.copytree(doublets, tmp_path / "dead")
    with h5py.File(next(dead.glob("*.h5")), "r+") as file:
        file["flux"][:] = np.where(np.random.default_rng(0).random(file["flux"].shape) < 0.05, np.nan, file["flux"])
    assert (rms(errors_of(dead, tmp_path / "cat.h5", "network")[0]) < 1.1 * rms(results["network"][0])).all()


def test_posterior_intervals_hold_for_weak_and_saturated_lines_alike(results):
    _, held, rows = results["posterior"]
    assert held.mean(axis=1) == pytest.approx([0.68] * 3, abs=0.02)
    for fifth in np.array_split(np.argsort(rows["logn"]), 5):
        assert held[:, fifth].mean(axis=1) == pytest.approx([0.68] * 3, abs=0.04)
    assert np.mean(rows["flags"] & flags.MULTIPLE > 0) < 0.02
    assert np.mean(rows["flags"] & (flags.POOR_FIT | flags.OUTSIDE_MODEL | flags.NOT_CONVERGED) > 0) < 0.002


@pytest.mark.parametrize("method", METHODS)
def test_bad_rows_are_flagged_and_the_rest_go_on(tmp_path, method):
    flux, error = np.stack([doublet([(1, 12.5, 5)], seed=seed) for seed in range(5)], axis=1)
    flux[1], error[2], flux[3], flux[4, 0, :20] = np.nan, 0, doublet([(0, 8, 5)])[0], np.inf
    names = np.array(["good", "nan", "no errors", "empty", "Å gap"], h5py.string_dtype())
    path = hpcvp.predict(
        write_set(tmp_path / "set.h5", flux, error, id=names, z=np.ones(5)), tmp_path / "cat.h5", method=method
    )
    rows = table(path)
    assert rows["flags"].tolist() == [
        0,
        flags.NO_DATA,
        flags.NO_DATA,
        flags.NOT_DETECTED | flags.UPPER_LIMIT,
        flags.MISSING_PIXELS,
    ]
    assert np.isnan(rows["logn"][1:3]).all() and 10.6 < rows["logn"][3] < 11.5
    assert rows["z"][0] == pytest.approx(1 + 2 / 299792.458, abs=2e-6)
    systems = Table.read(path, path="systems")
    assert (systems["id"][4], str(systems["ew_rest"].unit), str(Table.read(path, path="components")["b"].unit)) == (
        "Å gap",
        "Angstrom",
        "km / s",
    )
    assert systems["ew_rest"][0] == pytest.approx(
        np.sum(1 - doublet([(1, 12.5, 5)], snr=np.inf)[0][0]) * 2.2207 * 2796.35 / 299792, abs=0.004
    )


@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_silently_clipped_to_the_prior(tmp_path, method):
    truths = [(0, 12.8, 25), (60, 12.6, 5), (0, 14.8, 4)]
    flux, error = np.stack([doublet([truth]) for truth in truths], axis=1)
    rows = table(hpcvp.predict(write_set(tmp_path / "set.h5", flux, error), tmp_path / "cat.h5", method=method))
    assert (rows["flags"][:2] & flags.OUTSIDE_MODEL).all() and rows["flags"][2] & (
        flags.LOWER_LIMIT | flags.OUTSIDE_MODEL
    )
    for row, truth in zip(rows[:2] if method != "network" else (), truths, strict=False):
        assert all(
            abs(row[label] - true) < 3.5 * row[f"{label}_err"] for label, true in zip(LABELS, truth, strict=True)
        )


def test_a_second_cloud_is_flagged(tmp_path):
    flux, error = np.stack(
        [doublet(clouds) for clouds in ([(-4, 12.7, 3), (5, 12.4, 3)], [(0, 12.7, 4), (90, 11.9, 4)])], axis=1
    )
    assert (
        table(hpcvp.predict(write_set(tmp_path / "set.h5", flux, error), tmp_path / "cat.h5"))["flags"] & flags.MULTIPLE
    ).all()


@pytest.mark.parametrize(
    ("ion", "resolution", "truth"),
    [("CIV", 45000, (2, 13.4, 22)), ("MgII", 30000, (2, 12.5, 5)), ("MgII", 100000, (2, 12.5, 3))],
)
def test_other_instruments_and_ions_get_their_own_physics(tmp_path, ion, resolution, truth):
    velocity = np.cumsum(np.linspace(1.1, 1.4, 300))[::-1] - 180  # uneven, and descending
    flux, error = (
        array[None, :, ::-1] for array in doublet([truth], ion=ion, resolution=resolution, velocity=velocity[::-1])
    )
    path = write_set(tmp_path / "set.h5", flux, error, velocity, {"ion": ion}, resolution=[resolution])
    (row,) = table(hpcvp.predict(path, tmp_path / "cat.h5"))
    assert all(abs(row[label] - true) < 3 * row[f"{label}_err"] for label, true in zip(LABELS, truth, strict=True))
    assert table(hpcvp.predict(path, tmp_path / "network.h5", method="network"))["flags"][0] & flags.OUTSIDE_MODEL


def test_a_missing_truncated_or_misshapen_set_gets_one_line(doublets, tmp_path):
    flux, out = np.ones((3, 2, 226)), ("--out", tmp_path / "cat.h5")
    (tmp_path / "cut.h5").write_bytes(next(doublets.glob("*.h5")).read_bytes()[:100_000])
    cases = {
        tmp_path / "absent.h5": "no such file",
        tmp_path / "cut.h5": "is truncated",
        write_set(tmp_path / "turned.h5", flux.transpose(0, 2, 1), flux): "flux has shape (3, 226, 2)",
        write_set(tmp_path / "short.h5", flux, flux, VELOCITY[1:]): "velocity has shape (225,)",
        write_set(tmp_path / "bare.h5", flux, flux, attrs={"ion": "MgII"}): "has no attribute 'resolution'",
    }
    for path, cause in cases.items():
        assert refusal("predict", path, *out).startswith(f"hpcvp: {path}: {cause}")
    assert not list(tmp_path.glob("cat*"))
