"""Measure the figures on the posterior of whole absorbers in docs/validation.md.

python scripts/validation/posterior.py [SECTION...] [--count N] [--processes 2] [--method fit]
"""

import argparse
import functools
import multiprocessing
import time

import mocks
import numpy as np
import prior_draws
from scipy.stats import kstest

import hpcvp
from hpcvp import flags
from hpcvp.analysis import absorber
from hpcvp.fitting import totals
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.intervals import PERCENTILES
from hpcvp.fitting.posterior import Budget, sample

LIMIT = flags.LOWER_LIMIT | flags.UPPER_LIMIT


def _rank(number):
    data, truth = prior_draws.draw(np.random.default_rng([1, number]))
    fit = absorber.decompose(Decomposition(data, "spic-h"), "network")
    if not fit.clouds.present[:, 0].any():  # choosing by the data leaves the ranks uniform
        return None
    return (sample(fit, np.arange(len(data.ions)), number).totals < np.log10(truth.columns[:, :-1].sum(axis=0))).mean(
        axis=0
    )


def ranks(pool, count=500):
    """Where the true totals rank among the posterior's, for absorbers drawn from the prior."""
    found = np.array([each for each in pool.map(_rank, range(count), 1) if each is not None])
    for ion, own in zip(prior_draws.IONS, found.T, strict=True):
        tenths = np.histogram(own, 10, (0, 1))[0]
        print(
            f"{ion}: {len(own)} ranks, by tenths {tenths}; Kolmogorov-Smirnov p = {kstest(own, 'uniform').pvalue:.2f}"
        )


def _against_long_run(number):
    _, spectrum, options = mocks.mock(("black_core", "published")[number % 2], number, seed=1)
    solved, solve = [], absorber.solve_absorber
    absorber.solve_absorber = lambda *arguments, **more: solved.append(solve(*arguments, **more)) or solved[-1]
    hpcvp.fit_spectrum(spectrum, **options)
    absorber.solve_absorber = solve
    fit, short, *_ = solved[0]
    ions, other = totals.detected_ions(fit), Decomposition(fit.data, "bic").grow()
    long = sample(other, ions, 99, budget=Budget(heat=10).times(10))
    found, true = (np.percentile(each.totals[:, ions], PERCENTILES, axis=0) for each in (short, long))
    return (abs(found - true) / (true[2] - true[0])).ravel(), long.effective


def long_runs(pool, count=20):
    """Percentiles against those of chains with ten times the budget, from another start and seed."""
    gaps, effective = zip(*pool.map(_against_long_run, range(count), 1), strict=True)
    every = np.concatenate(gaps)
    print(
        f"{len(every)} percentiles: {np.mean(every < 0.2):.1%} within a fifth of the interval, "
        f"median {np.median(every):.3f}"
    )
    print(
        f"worst of each absorber {np.round([each.max() for each in gaps], 2)}; long runs' samples {np.round(effective)}"
    )


def _fitted(family, number, method):
    clouds, spectrum, options = mocks.mock(family, number)
    began = time.perf_counter()
    tables = hpcvp.fit_spectrum(spectrum, method=method, **options)
    rows = {row["ion"]: row for row in np.array(tables["totals"]) if row["system"] == 0}
    truths = {ion: np.log10(np.sum(10 ** own[:, 2])) for ion, own in clouds.items()}
    return time.perf_counter() - began, np.array(tables["systems"])[0], rows, truths


def _report(family, results):
    seconds, systems = np.array([each[0] for each in results]), np.array([each[1] for each in results])
    print(
        f"{family}, {len(results)}: median {np.median(seconds):.2f} s; "
        f"with an interloper {np.mean(systems['n_interlopers'] > 0):.1%}; "
        f"not converged {np.mean(systems['flags'] & flags.NOT_CONVERGED > 0):.1%}"
    )
    for ion in dict.fromkeys(ion for *_, truths in results for ion in truths):
        rows, true = map(
            np.array,
            zip(
                *((rows[ion], truths[ion]) for *_, rows, truths in results if ion in truths and ion in rows),
                strict=True,
            ),
        )
        is_limit, pulls = rows["flags"] & LIMIT > 0, abs(rows["logn"] - true) / rows["logn_err"]
        holds = np.where(rows["flags"] & flags.LOWER_LIMIT, true >= rows["logn"], true <= rows["logn"])
        inside = (rows["logn_lo"] <= true) & (true <= rows["logn_hi"])
        print(
            f"  {ion}: {np.sum(~is_limit)} measured, {np.mean(pulls[~is_limit] < 1):.0%} within 1σ, "
            f"{np.mean(inside[~is_limit]):.0%} in the interval, {np.mean(pulls[~is_limit] > 3):.1%} beyond 3σ; "
            f"{holds[is_limit].sum()} of {is_limit.sum()} limits hold"
        )


def totals_of_mocks(pool, count=300):
    """Totals of mocks that are not from the prior."""
    for family in ("published", "black_core", "high_ions"):
        _report(family, pool.map(functools.partial(_fitted, family, method=OPTIONS.method), range(count), 1))


def ten_clouds(_, count=40):
    """The same for ten clouds in MgII, FeII and MgI, on one core."""
    _report("ten_clouds", [_fitted("ten_clouds", number, OPTIONS.method) for number in range(count)])


def _blend(number):
    rng = np.random.default_rng([2, number])
    clouds = {"MgII": np.array([(-2, 5, 12.5), (2, 5, 12.5)]), "FeII": np.array([(-2, 5, 12.6), (2, 5, 12.3)])}
    system = hpcvp.fit_spectrum(mocks.observe(clouds, 150, rng, isotopes=True), z=1, alpha=True, method=OPTIONS.method)[
        "systems"
    ][0]
    return system["dalpha"] / system["dalpha_err"]


def blend(pool, count=40):
    """Δα/α over its error, where two clouds 4 km/s apart with different FeII/MgII can pass for one and a shift."""
    pulls = np.array(pool.map(_blend, range(count), 1))
    print(f"mean {pulls.mean():+.2f}, r.m.s. {np.sqrt(np.mean(pulls**2)):.2f}, largest {abs(pulls).max():.1f}")


def _real(task):
    pattern, resolution, options = task
    spectra = [hpcvp.read_spectrum(path, resolution) for path in sorted(mocks.SPECTRA.glob(pattern))]
    began = time.perf_counter()
    tables = hpcvp.fit_spectrum(spectra, method=OPTIONS.method, **options)
    return time.perf_counter() - began, np.array(tables["systems"]), np.array(tables["totals"])


def real(pool, count=None):
    """The echelle absorbers in ../shared/spectra."""
    tasks = [
        ("pg0117/hires.txt.gz", 55600, {"z_qso": 1.49}),
        ("pg0117/uves.txt.gz", 60000, {"z_qso": 1.49}),
        ("he0515-uves/uves580.dat", 55000, {"z": 1.15, "ion": "FeII"}),
        ("he0515-bhros/*.fits", 140000, {"z": 1.15}),
        ("he0515-uves/uves580.dat", 55000, {"z": 0.94063}),
        ("strong/z0.3127-hires.txt", 45000, {"z": 0.3127}),
    ]
    results = pool.map(_real, tasks[:count], 1)
    for (pattern, *_), (seconds, systems, sums) in zip(tasks, results, strict=False):
        print(f"{pattern}: {seconds:.1f} s")
        for number, system in enumerate(systems):
            columns = [
                f"{row['ion']} {'>' * bool(row['flags'] & flags.LOWER_LIMIT)}{row['logn']:.3f} ± {row['logn_err']:.3f}"
                for row in sums[sums["system"] == number]
                if not row["flags"] & flags.NOT_DETECTED
            ]
            print(
                f"  {system['z']:.4f}, {system['n_components']} + {system['n_interlopers']}, "
                f"{system['effective_samples']:.0f} samples: "
                f"{', '.join(columns)}; {flags.describe(system['flags'])}"
            )
    (_, first, first_sums), (_, second, second_sums) = results[:2]
    pulls = [
        (one["logn"] - other["logn"]) / np.hypot(one["logn_err"], other["logn_err"])
        for one in first_sums
        for other in second_sums
        if one["ion"] == other["ion"] and abs(first["z"][one["system"]] - second["z"][other["system"]]) < 1e-3
        if not (one["flags"] | other["flags"]) & (LIMIT | flags.NO_DATA)
    ]
    print(
        f"HIRES less UVES, over their errors: r.m.s. {np.sqrt(np.mean(np.square(pulls))):.2f} of {np.round(pulls, 1)}"
    )


SECTIONS = {section.__name__: section for section in (ranks, long_runs, totals_of_mocks, ten_clouds, blend, real)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("sections", nargs="*", default=list(SECTIONS))
parser.add_argument("--count", type=int)
parser.add_argument("--processes", type=int, default=2)
parser.add_argument("--method", default="posterior")
OPTIONS = parser.parse_args()
_fitted("high_ions", 0, OPTIONS.method)  # so that no timing includes compiling or loading
with multiprocessing.get_context("fork").Pool(OPTIONS.processes) as workers:
    for name in OPTIONS.sections:
        print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
        SECTIONS[name](workers, *filter(None, [OPTIONS.count]))
