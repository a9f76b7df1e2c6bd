"""Measure the accuracy figures of docs/validation.md on fresh simulations.

python scripts/validate.py WORK_DIR [SECTION...]      (all sections: about 10 minutes on one core)
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from scipy.optimize import linear_sum_assignment

import hpcvp
from hpcvp import flags
from hpcvp.analysis.absorber import Settings, solve_absorber
from hpcvp.analysis.pairing import match_survey
from hpcvp.analysis.proposal import decompose, propose
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.decompose import LIKELY, Decomposition
from hpcvp.fitting.measure import measure
from hpcvp.physics.atomic import C_KMS, atomic_table
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.instrument import Instrument
from hpcvp.physics.scene import COLUMN, B, V
from hpcvp.recipe import load_recipe
from hpcvp.simulate.complexes import draw_clouds, observe_complex
from hpcvp.store.catalogue import open_catalogue
from hpcvp.store.doublets import open_doublets
from hpcvp.store.mocks import read_truth

WORK, SEED, LABELS = Path(sys.argv[1]), 314, ("v", "logn", "b")
IONS = ["MgII", "FeII"]
LINES = [*atomic_table().ions["MgII"][:2], *atomic_table().ions["FeII"][:2]]
np.set_printoptions(precision=4, suppress=True)


def changed(base, **sections):
    recipe = load_recipe(base)
    return replace(
        recipe,
        **{
            name: replace(getattr(recipe, name), **new) if isinstance(new, dict) else new
            for name, new in sections.items()
        },
    )


def predicted(doublets, method):
    """The components, their errors (3, n), and whether each interval holds the truth."""
    with h5py.File(hpcvp.predict(doublets, WORK / "predicted.h5", method=method, overwrite=True)) as file:
        rows = file["components"][:]
    truth = dict(zip(LABELS, open_doublets(doublets).columns(tuple(f"truth/{label}" for label in LABELS)), strict=True))
    held = [(rows[f"{label}_lo"] <= truth[label]) & (truth[label] <= rows[f"{label}_hi"]) for label in LABELS]
    return rows, np.array([rows[label] - truth[label] for label in LABELS]), np.array(held)


def rms(errors):
    return np.sqrt(np.nanmean(errors**2, axis=1))


def doublets():
    """Single clouds from the paper's prior and cuts."""
    data = hpcvp.generate(WORK / "doublets", count=60000, recipe="paper", seed=SEED, overwrite=True)
    for method in ("network", "fit", "posterior"):
        rows, errors, held = predicted(data, method)
        print(f"{method}: RMS {rms(errors)}, median {np.nanmedian(abs(errors), axis=1)}, coverage {held.mean(axis=1)}")
    print(f"{len(rows)} doublets; flagged as several clouds: {np.mean(rows['flags'] & flags.MULTIPLE > 0):.2%}")
    for name, key in (("measured log N", rows["logn"]), ("S/N", open_doublets(data).columns(("truth/snr",))[0])):
        fifths = np.array([held[:, part].mean(axis=1) for part in np.array_split(np.argsort(key), 5)])
        print(f"coverage in fifths by {name}: {fifths.min():.3f} to {fifths.max():.3f}")
    rng = np.random.default_rng(SEED)
    for shard in sorted(data.glob("*.h5")):
        with h5py.File(shard, "r+") as file:
            file["error"][:] *= rng.random(file["error"].shape) > 0.05
    print(f"network with 5% of pixels dead: RMS {rms(predicted(data, 'network')[1])}")
    others = {f"R = {power}": {"instrument": {"resolution": power}} for power in (30000, 100000)}
    for name, sections in (
        others | {"CIV, b to 30": {"ion": "CIV", "prior": {"b": (1.0, 30.0), "logn": (11.9, 15.0)}}}
    ).items():
        rows, errors, held = predicted(
            hpcvp.generate(WORK / "other", count=8000, recipe=changed("paper", **sections), seed=SEED, overwrite=True),
            "posterior",
        )
        pulls = errors / [rows[f"{label}_err"] for label in LABELS]
        print(f"{name}: median bias/error {np.nanmedian(pulls, axis=1)}, coverage {held.mean(axis=1)}")


def noise():
    """Single clouds in spectra with wrong errors, correlated noise and a curved continuum."""
    rng, held = np.random.default_rng(SEED), []
    wavelength = 5500 * np.exp(np.arange(6000) * 2.0 / C_KMS)
    x = np.linspace(-1, 1, len(wavelength))
    for _ in range(1000):
        z, logn, b, snr = 1 + rng.uniform(-2e-3, 2e-3), rng.uniform(11.8, 13.4), rng.uniform(2, 10), rng.uniform(20, 80)
        continuum = (
            1
            + rng.normal(0, 0.1) * x
            + rng.normal(0, 0.1) * x**2
            + 0.02 * np.sin(rng.uniform(5, 15) * x + rng.uniform(0, 7))
        )
        taps = np.array([side := rng.uniform(0, 0.5), 1, side]) / np.sqrt(1 + 2 * side**2)
        flux = (
            hpcvp.model_flux(wavelength, "MgII", z=z, logn=logn, b=b, resolution=45000)
            + np.convolve(rng.standard_normal(len(x)), taps, "same") / snr
        )
        spectrum = hpcvp.Spectrum.from_arrays(
            wavelength, flux * continuum, continuum / snr * 0.4 * 6.25 ** rng.random(), 45000
        )
        rows = hpcvp.fit_spectrum(spectrum, z=z)["components"]
        row = rows[np.nanargmax(np.where(rows["ion"] == "MgII", rows["logn"], 0))]
        truth = {"v": row["v"] + C_KMS * np.log((1 + z) / (1 + row["z"])), "logn": logn, "b": b}
        held.append([row[f"{label}_lo"] <= truth[label] <= row[f"{label}_hi"] for label in LABELS])
    print(f"coverage of v, log N, b in {len(held)} spectra: {np.mean(held, axis=0)}")


def absorber(observations, clouds, alpha=False):
    return AbsorberData(observations, IONS, (clouds[:, V].min() - 60, clouds[:, V].max() + 60), alpha=alpha)


def solved(observations, clouds, start):
    """The measurement of one mock absorber, and the seconds that its decomposition took. ``start`` may be clouds."""
    began = time.perf_counter()
    search = Decomposition(absorber(observations, clouds), "spic-h")
    fit = decompose(search, start) if isinstance(start, str) else search.prune(Clouds(start))
    seconds = time.perf_counter() - began
    return measure(fit, None, criterion="spic-h", seed=0), seconds


def proposals_right(observations, clouds, kept):
    """How many of the network's clouds pair off with a ``kept`` one within a resolution element; and both counts."""
    found, chances = propose(Decomposition(absorber(observations, clouds), "spic-h"))
    proposed = found.v[(chances >= LIKELY) & found.is_metal]
    kept = np.array([row.v for row in kept.components if row.ion == "MgII" and np.isfinite(row.v)])
    close = abs(proposed[:, None] - kept) <= C_KMS / Instrument().resolution
    return close[linear_sum_assignment(close, maximize=True)].sum(), len(kept), len(proposed)


def decomposition():
    """MgII + FeII absorbers from the priors of real ones, at S/N 15 to 70, with 0.3 interlopers each."""
    gaps, pulls, seconds = {"network": [], "residuals": []}, [], {"network": [], "residuals": []}
    counts = np.zeros(3)
    for number in range(500):
        rng = np.random.default_rng([SEED, number])
        clouds = draw_clouds(IONS, rng)
        observations, truth = observe_complex(
            clouds, IONS, LINES, Instrument(), rng.uniform(15, 70), rng, interlopers=0.3
        )
        yardstick = solved(observations, clouds, truth)[0]
        counts += proposals_right(observations, clouds, yardstick)
        for start in ("residuals", "network"):
            result, spent = solved(observations, clouds, start)
            gaps[start].append(result.system.spic_h - yardstick.system.spic_h)
            seconds[start].append(spent)
        for ion, total in enumerate(result.totals):
            if not total.flags & ~flags.SINGULAR:
                pulls.append((ion, (total.logn - np.log10(np.sum(10 ** clouds[:, COLUMN + ion]))) / total.logn_err))
    print(
        f"the network alone finds {counts[0] / counts[1]:.1%}, and {counts[0] / counts[2]:.1%} of its clouds are right"
    )
    for start, values in gaps.items():
        print(
            f"from {start}: SpIC within 2 of the truth's in {np.mean(np.array(values) <= 2):.1%}; "
            f"mean {np.mean(seconds[start][1:]) * 1e3:.1f} ms"
        )
    for ion, name in enumerate(IONS):
        own = np.array([pull for index, pull in pulls if index == ion])
        print(f"{len(own)} thin {name} totals: {np.mean(abs(own) < 1):.1%} in 1σ, {np.mean(abs(own) < 2):.1%} in 2σ")
    right = {True: [], False: []}
    for number in range(1500):
        rng, is_single = np.random.default_rng([SEED, 1, number]), number < 1000
        clouds = draw_clouds(IONS, rng, count=1 if is_single else int(rng.integers(2, 6)))
        clouds[:, COLUMN:] += np.maximum(12.2 - clouds[:, COLUMN, None], 0)  # so that each is well above 5σ
        clouds[:, V] = np.cumsum(15 + 3 * (clouds[:, B] + np.roll(clouds[:, B], 1)))
        observations, _ = observe_complex(clouds, IONS, LINES, Instrument(), rng.uniform(20, 70), rng)
        right[is_single].append(solved(observations, clouds, "network")[0].system.n_components - len(clouds))
    print(f"single clouds split: {np.mean(np.array(right[True]) > 0):.1%} of 1000")
    print(f"well-separated clouds counted right: {np.mean(np.array(right[False]) == 0):.1%} of 500")


def real():
    """The echelle absorbers in ../shared/spectra, from each start."""
    folder = Path(__file__).parents[2] / "shared/spectra"
    sightlines = [
        ("pg0117/hires.txt.gz", 55600, {"z_qso": 1.49}),
        ("pg0117/uves.txt.gz", 60000, {"z_qso": 1.49}),
        ("formats/HE0940m1050m.txt.gz", 45000, {"z_qso": 3.09}),
        ("he0515-uves/uves580.dat", 55000, {"z": 0.94063}),
        ("he0515-uves/uves580.dat", 55000, {"z": 1.15, "ion": "FeII"}),
        ("he0515-bhros/*.fits", 140000, {"z": 1.15}),
    ]
    gaps, seconds = [], {"residuals": 0.0, "network": 0.0}
    for pattern, resolution, options in sightlines:
        spectra, found = [hpcvp.read_spectrum(path, resolution) for path in sorted(folder.glob(pattern))], {}
        for start in seconds:
            began = time.perf_counter()
            found[start] = hpcvp.fit_spectrum(spectra, method="fit", start=start, **options)
            seconds[start] += time.perf_counter() - began
        systems, others = found["network"]["systems"], found["residuals"]["systems"]
        gaps += list(systems["spic_h"] - others["spic_h"])
    print(f"SpIC from the network less that from residuals: mean {np.mean(gaps):+.1f} over {len(gaps)}; {seconds}")


def alpha():
    """Δα/α = 5e-6 in 20 realisations each of 20 absorbers of four clouds, at S/N 80."""
    pulls = []
    for number in range(400):
        rng = np.random.default_rng([SEED, 2, number])
        clouds = draw_clouds(IONS, np.random.default_rng([SEED, 3, number // 20]), count=4)
        observations, _ = observe_complex(clouds, IONS, LINES, Instrument(), 80, rng, alpha_ppm=5.0)
        system = solve_absorber(absorber(observations, clouds, alpha=True), Settings(alpha=True)).measurement.system
        pulls.append(((system.dalpha - 5e-6) / system.dalpha_err, system.dalpha_err))
    pulls, errors = np.transpose(pulls)
    print(f"each absorber's mean {pulls.reshape(20, 20).mean(axis=1).round(1)}")
    print(f"each absorber's scatter {pulls.reshape(20, 20).std(axis=1, ddof=1).round(1)}")
    print(
        f"(Δα/α − truth)/error: mean {pulls.mean():+.3f}, scatter {pulls.std():.3f}; "
        f"median error {np.median(errors):.2e}"
    )


def searched(name, count, recipe, **options):
    mocks = hpcvp.mock(WORK / name, count=count, recipe=recipe, seed=SEED, overwrite=True)
    path = hpcvp.fit(sorted(mocks.glob("*.fits")), WORK / f"{name}.h5", overwrite=True, method="fit", **options)
    with open_catalogue(path) as result:
        figures, truths, found = match_survey(result, read_truth(mocks))
        print(f"{name}: {json.dumps(figures)}")
        return truths, found, result["injections"][:]


def survey():
    """Blind searches of mock sightlines."""
    searched("default", 200, "default")
    searched("noise", 200, changed("default", mock={"absorbers": {}, "unrelated_lines": 0}))
    searched("sdss-like", 500, Path(__file__).parents[1] / "data/examples/sdss-like.toml")


def injections():
    """Injected completeness against the true recovery rate, in noisy mocks where many absorbers are missed."""
    recipe = changed("default", mock={"snr": (4.0, 8.0), "absorbers": {"MgII": 4.0}, "wavelength": (4500.0, 6000.0)})
    truths, found, injected = searched("faint", 300, recipe, ion="MgII", inject=12)
    widths, edges = np.array([truth.ew_rest for truth in truths]), [0, 0.05, 0.1, 0.2, 0.5, 10]
    order = np.argsort(injected["ew_rest"])
    curve = np.convolve(injected["recovered"][order], np.ones(101), "same") / np.convolve(
        np.ones(len(order)), np.ones(101), "same"
    )
    expected = np.interp(widths, injected["ew_rest"][order], curve)
    print(f"all {len(widths)}: found {found.mean():.3f}, expected from injections {expected.mean():.3f}")
    for low, high in zip(edges, edges[1:], strict=False):
        inside = (widths > low) & (widths <= high)
        print(
            f"W {low} to {high} Å, {inside.sum()}: found {found[inside].mean():.3f}, "
            f"expected {expected[inside].mean():.3f}"
        )


for section in (doublets, noise, decomposition, real, alpha, survey, injections):
    if section.__name__ in sys.argv[2:] or not sys.argv[2:]:
        print(f"\n{section.__name__}: {section.__doc__}", flush=True)
        section()
