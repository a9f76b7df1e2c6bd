"""The benchmarks of docs/performance.md. Start them with scripts/benchmark.sh."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import wofz

import hpcvp
from hpcvp.physics.atomic import C_KMS, atomic_table
from hpcvp.physics.instrument import Instrument, lsf_sigma_kms
from hpcvp.recipe import load_recipe
from hpcvp.simulate.complexes import draw_clouds, observe_complex
from hpcvp.spectra.normalise import normalise
from hpcvp.store.doublets import open_doublets

PEER, SECTIONS = sys.argv[1], sys.argv[3:]
Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
WORK = Path(tempfile.mkdtemp(dir=sys.argv[2]))
IONS, INSTRUMENT, SEED = atomic_table().ions, Instrument(), int(time.time())
# Bulk runs count the fastest of this many, ours and the peers' alike: a shared machine can only slow a run.
REPEATS = 3
# Peak memory comes from a small parent of its own: a child inherits the high-water mark of whatever forks it.
MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], "
    "check=True); print(resource.getrusage(-1).ru_maxrss)"
)


def timed(*arguments, ranks=1, **environment):
    """Seconds from start to exit, and the largest rank's peak memory in MB."""
    launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    words = [*launcher, "hpcvp", *map(str, arguments)]
    os.sync()
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-IS", "-c", MEMORY, *words], capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, int(done.stdout.split()[-1]) / 1024


def seconds_of(call, repeats=5):
    call()
    spent = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        spent.append(time.perf_counter() - began)
    return float(np.median(spent))


def voigtfit(lines, wavelength, flux, error, clouds, span):
    """VoigtFit's seconds for each case, from the true values, with no start-up and no files."""
    names = {
        "lines": [f"{line.ion}_{int(line.wavelength)}" for line in lines],
        "ions": list(dict.fromkeys(line.ion for line in lines)),
    }
    np.savez(
        WORK / "cases.npz",
        wavelength=wavelength,
        flux=flux,
        error=error,
        clouds=clouds,
        z=1.0,
        resolution=45000,
        span=span,
        **names,
    )
    done = subprocess.run(
        [PEER, Path(__file__).with_name("peer.py"), WORK / "cases.npz"], stdout=subprocess.PIPE, text=True, check=True
    )
    return np.array(json.loads(done.stdout.splitlines()[-1])["seconds"])


def numpy_doublets(count=1000):
    """Noiseless doublets by batched NumPy and wofz, at five samples a pixel: no noise, no detection, no file."""
    v, logn, b = np.random.default_rng(0).uniform((-5, 11.1, 1), (5, 14.3, 10), (count, 3)).T[..., None]
    fine = (INSTRUMENT.velocity[:, None] + np.arange(-2, 3) * INSTRUMENT.pixel_kms / 5).ravel()
    for line in IONS["MgII"][:2]:
        a = 1e-13 * line.gamma * line.wavelength / (4 * np.pi * b)
        flux = np.exp(-1.497364e-15 * 10**logn * line.strength / b * wofz((fine - v) / b + 1j * a).real)
        gaussian_filter1d(flux, lsf_sigma_kms(45000) / (INSTRUMENT.pixel_kms / 5)).reshape(count, -1, 5).mean(axis=2)


def on_one_and_two_ranks(name, count, peer_rate, *arguments):
    runs = []
    for ranks in (1, 2) * REPEATS:
        # Deleting the last result is not timed.
        shutil.rmtree(arguments[-1]) if arguments[-1].is_dir() else arguments[-1].unlink(missing_ok=True)
        runs.append(timed(*arguments, ranks=ranks))
    (one, memory), (two, shared) = min(runs[::2]), min(runs[1::2])
    beside = f" = {count / one / peer_rate:,.0f}× the peer" if peer_rate else ""
    print(f"{name}: {count / one:,.1f}/s{beside}; two ranks {one / two:.2f}×; {max(memory, shared):.0f} MB a rank")


def two_core_ceiling():
    """How much more two cores do than one, on work with no start-up, files or messages."""
    with ProcessPoolExecutor(2) as pool:
        one, two = (seconds_of(lambda: list(pool.map(numpy_doublets, [1500] * copies))) for copies in (1, 2))
    return 2 * one / two


def warm_up():
    timed("generate", WORK / "tiny", "--count", 300, "--seed", SEED)
    timed("predict", WORK / "tiny", "--out", WORK / "tiny.h5")
    timed("mock", WORK / "mock", "--count", 1, "--seed", 1)
    timed("fit", WORK / "mock/mock-000000.fits", "--out", WORK / "fit.h5", "--inject", 1)
    hpcvp.fit_spectrum(hpcvp.read_spectrum(one_cloud()), z=1.0)


def one_cloud():
    wavelength = 4800 * np.exp(np.arange(73000) * 0.9 / C_KMS)
    flux = hpcvp.model_flux(wavelength, "MgII", z=1, logn=11.8, b=5, resolution=55000) + np.random.default_rng(
        1
    ).normal(0, 0.02, 73000)
    np.savetxt(WORK / "one.txt", np.transpose([wavelength, flux, np.full(73000, 0.02)]), fmt="%.6f", header="R = 55000")
    return WORK / "one.txt"


def bulk():
    """generate and predict, from file to file on one core, start-up included."""
    data = open_doublets(WORK / "tiny")
    rows, clouds = (
        next(data.blocks(0, 200, 200)),
        np.transpose(data.columns(("truth/v", "truth/b", "truth/logn"), 0, 200))[:, None],
    )
    wavelength = np.tile(
        [2 * line.wavelength * np.exp(data.velocity / C_KMS) for line in IONS["MgII"][:2]], (200, 1, 1)
    )
    fits, draws = (
        max(
            1 / voigtfit(IONS["MgII"][:2], wavelength, rows.flux, rows.error, clouds, 250).mean()
            for _ in range(REPEATS)
        ),
        max(1000 / seconds_of(numpy_doublets, 1) for _ in range(REPEATS)),
    )
    print(f"peers: VoigtFit {fits:.0f} fits/s; NumPy + wofz {draws:,.0f} doublets/s")
    print(f"two independent processes: {two_core_ceiling():.2f}× one")
    on_one_and_two_ranks("generate", 1_080_000, draws, "generate", "--count", 1_080_000, "--seed", SEED, WORK / "set")
    count = len(open_doublets(WORK / "set"))
    for method in ("network", "fit"):
        on_one_and_two_ranks(
            f"predict {method}", count, fits, "predict", WORK / "set", "--method", method, "--out", WORK / "cat.h5"
        )
    timed("generate", WORK / "set", "--count", 108_000, "--seed", SEED, "--overwrite")
    count = len(open_doublets(WORK / "set"))
    on_one_and_two_ranks(
        f"predict posterior, {count:,}", count, fits, "predict", WORK / "set", "--out", WORK / "cat.h5"
    )
    for name in ("cat.csv", "cat.fits"):
        print(f"export {count:,} rows to {name}: {timed('export', WORK / 'cat.h5', WORK / name)[0]:.2f} s")
    print(
        f"evaluate {count:,} rows: "
        f"{timed('evaluate', WORK / 'cat.h5', '--against', WORK / 'set', '--out', WORK / 'report')[0]:.2f} "
        "s"
    )
    for method in ("network", "fit", "posterior"):
        shard = WORK / "set/shard-0000000.h5"
        spent = seconds_of(lambda: hpcvp.predict(shard, WORK / "cat.h5", method=method, overwrite=True), 1)
        print(f"Python, predict {method}: {len(open_doublets(shard)) / spent:,.0f}/s")


def scale():
    """Half a million and five million doublets on two ranks."""
    for draws in (540_000, 5_400_000):
        made = timed("generate", WORK / "set", "--count", draws, "--seed", SEED, "--overwrite", ranks=2)
        count, done = (
            len(open_doublets(WORK / "set")),
            timed("predict", WORK / "set", "--out", WORK / "cat.h5", "--overwrite", ranks=2),
        )
        print(
            f"{count:,}: generate {count / made[0]:,.0f}/s, {made[1]:.0f} MB; predict "
            f"{count / done[0]:,.0f}/s, {done[1]:.0f} MB"
        )
    shutil.rmtree(WORK / "set")


def spectra():
    """Decomposition and long sightlines."""
    lines, ours, cases = [*IONS["MgII"][:2], *IONS["FeII"][:2]], [], []
    for number in range(20):
        rng = np.random.default_rng([SEED, number])
        clouds = draw_clouds(["MgII", "FeII"], rng, count=8)
        clouds[:, 0] = np.linspace(-100, 100, 8) + np.r_[0, rng.uniform(-8, 8, 6), 0]
        seen, _ = observe_complex(clouds, ["MgII", "FeII"], lines, INSTRUMENT, 40, rng, margin_kms=150)
        arrays = np.array(
            [[2 * np.exp(each.stretch.position[:225] / C_KMS), each.flux[:225], each.error[:225]] for each in seen]
        ).transpose(1, 0, 2)
        spectrum = hpcvp.Spectrum.from_arrays(*arrays.reshape(3, -1), 45000)
        ours.append(
            [seconds_of(lambda: hpcvp.fit_spectrum(spectrum, z=1.0, method=each), 1) for each in ("fit", "posterior")]
        )
        cases.append((*arrays, clouds[:, [0, 1, 3, 4]]))
    theirs = voigtfit(lines, *map(np.array, zip(*cases, strict=True)), 240)
    print(
        f"8 clouds, MgII + FeII, median: from nothing, fit and posterior {np.median(ours, axis=0).round(3)} s; "
        f"VoigtFit from the truth {np.median(theirs):.3f} s"
    )

    recipe = load_recipe()
    for pixels in (2_000_000, 200_000):
        long = replace(
            recipe,
            instrument=replace(recipe.instrument, pixel_kms=C_KMS * np.log(9000 / 3800) / pixels),
            mock=replace(recipe.mock, wavelength=(3800.0, 9000.0), absorbers={"MgII": 3.0, "CIV": 3.0}),
        )
        paths = sorted(
            hpcvp.mock(WORK / "long", count=1 if pixels > 1e6 else 60, recipe=long, seed=SEED, overwrite=True).glob(
                "*.fits"
            )
        )
        print(
            f"read and normalise {pixels:,} pixels: "
            f"{seconds_of(lambda: normalise(hpcvp.read_spectrum(paths[0]))):.3f} s"
        )
    for method in ("fit", "posterior"):
        each = [
            seconds_of(lambda: hpcvp.fit_spectrum(hpcvp.read_spectrum(path), method=method), 1) for path in paths[:11]
        ]
        print(f"read, search and fit 200,000 pixels, Python, {method}: median {np.median(each):.2f} s")
    on_one_and_two_ranks(
        "fit 200,000 pixels", len(paths), 0, "fit", *paths, "--method", "fit", "--out", WORK / "long.h5"
    )
    on_one_and_two_ranks("plot", 24, 0, "plot", WORK / "long.h5", "--limit", 24, "--out", WORK / "figures")


def survey():
    """Spectra like SDSS's."""
    paths = sorted(
        hpcvp.mock(WORK / "sdss", count=2500, recipe="data/examples/sdss-like.toml", seed=SEED).glob("*.fits")
    )
    on_one_and_two_ranks("fit SDSS-sized", len(paths), 0, "fit", *paths, "--out", WORK / "sdss.h5")


def small_commands():
    return {
        "fit, one cloud in 73,000 lines of text": (
            "fit",
            WORK / "one.txt",
            "--z",
            1,
            "--out",
            WORK / "one.h5",
            "--overwrite",
        ),
        "predict, 280 doublets": ("predict", WORK / "tiny", "--out", WORK / "tiny.h5", "--overwrite"),
        "generate, 300 draws": ("generate", WORK / "few", "--count", 300, "--overwrite"),
    }


def small():
    """Tiny inputs, where start-up is everything: the median of three runs."""
    others = {
        "--help": ("--help",),
        "info": ("info", WORK / "one.h5"),
        "export": ("export", WORK / "one.h5", WORK / "one.csv", "--overwrite"),
        "plot": ("plot", WORK / "one.h5", "--out", WORK / "one", "--overwrite"),
        "extract": ("extract", WORK / "one.txt", "--z", 1, "--out", WORK / "cut", "--overwrite"),
        "evaluate": ("evaluate", WORK / "tiny.h5", "--against", WORK / "tiny", "--out", WORK / "small", "--overwrite"),
        "mock, one sightline": ("mock", WORK / "mock", "--count", 1, "--overwrite"),
    }
    for name, arguments in (small_commands() | others).items():
        print(f"{name}: {np.median([timed(*arguments)[0] for _ in range(3)]):.2f} s")
    spectrum = hpcvp.read_spectrum(WORK / "one.txt")
    print(f"Python, fit_spectrum of that cloud: {seconds_of(lambda: hpcvp.fit_spectrum(spectrum, z=1.0)):.3f} s")


def cold():
    """The first run ever, with compiling."""
    for name, arguments in small_commands().items():
        print(f"{name}: {timed(*arguments, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=WORK))[0]:.1f} s")


def train():
    """Milliseconds a step of 1,024 doublets a rank. The difference is Horovod's cost."""
    timed("generate", WORK / "set", "--count", 150_000, "--overwrite")
    for ranks in (1, 2):
        (WORK / "steps.toml").write_text(
            f"[training]\nepochs = 3\nbatch_size = {1024 * ranks}\n[tune]\nkernels "
            "= [4]\nfilters = [8, 16]\ndense = [64]\n"
        )
        timed(
            "train", WORK / "set", "--recipe", WORK / "steps.toml", "--out", WORK / "model", "--overwrite", ranks=ranks
        )
        seconds = json.loads((WORK / "model/hpcvp.json").read_text())["history"][-1]["seconds"]
        print(f"{ranks} rank(s): {1e3 * seconds / (0.98 * len(open_doublets(WORK / 'set')) // (1024 * ranks)):.1f} ms")
    print(
        "tune, 6 trials of 280 doublets: "
        f"{timed('tune', WORK / 'tiny', '--recipe', WORK / 'steps.toml', '--out', WORK / 'grid')[0]:.0f} s"
    )


try:
    warm_up()
    for section in (bulk, spectra, survey, small, cold, train, scale):
        if section.__name__ in SECTIONS or not SECTIONS:
            print(f"\n{section.__name__}: {section.__doc__}")
            section()
finally:
    shutil.rmtree(WORK)
