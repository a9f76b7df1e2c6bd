"""Measure the figures on whole sightlines in docs/validation.md.

python scripts/validation/search.py [SECTION...] [--count N] [--processes 2]
"""

import argparse
import csv
import multiprocessing
import time
from dataclasses import replace

import crowded
import numpy as np
from mocks import SPECTRA

import hpcvp
from hpcvp import flags
from hpcvp.physics.atomic import C_KMS

NOT_MEASURED = flags.UPPER_LIMIT | flags.NO_DATA


def _is_right(row, rows):
    """Whether a total is a true limit, or within 0.1 dex or 3σ."""
    true = np.log10(np.sum(10 ** rows[:, 2]))
    return (
        true > row["logn"] - 0.03
        if row["flags"] & flags.LOWER_LIMIT
        else abs(row["logn"] - true) < max(0.1, 3 * row["logn_err"])
    )


def _crowded(number):
    spectrum, truths = crowded.draw(number, seed=1)
    began = time.process_time()
    tables = hpcvp.fit_spectrum(spectrum, z_qso=crowded.Z_QSO, method="fit")
    seconds, systems, totals = time.process_time() - began, np.array(tables["systems"]), np.array(tables["totals"])
    place, is_real, found, right, false = C_KMS * np.log1p(systems["z"]), np.zeros(len(systems), bool), [], [], []
    for truth in truths:
        v = truth.clouds[truth.ion][:, 0]
        own = np.flatnonzero((systems["ion"] == truth.ion) & (place > v.min() - 100) & (place < v.max() + 100))
        is_real[own], rows = True, totals[totals["system"] == own[0]] if len(own) else totals[:0]
        found += [len(own) > 0] * int(truth.sigmas > 6)
        right += [len(own) > 0 and _is_right(rows[0], truth.clouds[truth.ion])] * truth.shares_a_line
        # A companion is false if it has over three times the column that it should, by over 3σ.
        for row in rows[1:][rows[1:]["flags"] & NOT_MEASURED == 0]:
            excess = (
                row["logn"] - np.log10(np.sum(10 ** truth.clouds[row["ion"]][:, 2]))
                if row["ion"] in truth.clouds
                else 9
            )
            false.append(excess > max(0.5, 3 * row["logn_err"]))
    return found, is_real, np.all(np.reshape(right, (-1, 2)), axis=1), false, systems["confidence"], [seconds]


def crowded_mocks(pool, count=100):
    """Blind searches of crowded sightlines that hpcvp did not draw."""
    found, is_real, pairs, false, confidence, seconds = map(
        np.concatenate, zip(*pool.map(_crowded, range(count), 1), strict=True)
    )
    print(f"found {found.mean():.1%} of {len(found)} above 6σ; real {is_real.mean():.1%} of {len(is_real)}")
    print(
        f"both columns right in {pairs.mean():.1%} of {len(pairs)} pairs; "
        f"false companions {false.mean():.1%} of {len(false)}"
    )
    for low, high in ((0.7, 0.8), (0.8, 0.9), (0.9, 0.99), (0.99, 1.1)):
        inside = (confidence >= low) & (confidence < high)
        print(
            f"confidence from {low}: {inside.sum()}, "
            f"mean {confidence[inside].mean():.3f}, real {is_real[inside].mean():.3f}"
        )
    print(f"median {np.median(seconds):.2f} s a sightline")


_PG = {"MgII": (0.5764, 0.729, 1.048, 1.325, 1.343), "CIV": (1.42417, 1.44772, 1.50613, 1.50933)}
LISTED = [
    ("pg0117/hires.txt.gz", 55600, 1.49, _PG | {"MgII": (*_PG["MgII"], 1.44773)}),
    ("pg0117/uves.txt.gz", 60000, 1.49, _PG | {"CIV": (*_PG["CIV"], 1.23606)}),
    ("he0515-uves/uves346.dat", 55000, 1.71, {"MgII": (0.22235, 0.2818), "CIV": (1.14757,)}),
    ("he0515-uves/uves580.dat", 55000, 1.71, {"MgII": (0.940629,)}),
    ("hydrogen/q0002m422.txt.gz", 50000, 2.767, {"MgII": (0.8366, 1.54185)}),
    ("formats/HE0940m1050m.txt.gz", 45000, 3.09, {"CIV": (2.82657, 2.83454, 2.86089, 2.91706)}),
    ("formats/PH957_f.fits", 5400, 2.69, {"MgII": (1.79633,)}),
    ("formats/spec-0650-52143-0199.fits", None, None, {"MgII": (1.31252,)}),
    ("strong/z0.3127-hires.txt", 45000, None, {"MgII": (0.3127,)}),
]


def _trimmed(task):
    """The listed doublets that are lost with up to 300 pixels cut from each end. Trimming 0 cuts none."""
    (name, resolution, z_qso, listed), number = task
    whole = hpcvp.read_spectrum(SPECTRA / name, resolution)
    first, last = np.random.default_rng(number).integers(1, min(300, len(whole.flux) // 50), 2) * (number > 0)
    part = {
        each: getattr(whole, each)[first : len(whole.flux) - last]
        for each in ("wavelength", "flux", "error", "resolution")
    }
    rows = np.array(hpcvp.fit_spectrum(replace(whole, **part), z_qso=z_qso, method="fit")["components"])
    return [
        (name, ion, z, number)
        for ion, own in listed.items()
        for z in own
        if not (abs(C_KMS * np.log((1 + rows["z"][rows["ion"] == ion]) / (1 + z))) < 150).any()
    ]


def trimmings(pool, count=10):
    """The doublets that ../shared/spectra/README.md lists, in each file whole and trimmed at random."""
    lost = [
        each
        for own in pool.map(_trimmed, [(each, number) for each in LISTED for number in range(count + 1)], 1)
        for each in own
    ]
    print(
        f"{sum(len(own) for *_, listed in LISTED for own in listed.values())} doublets, {count + 1} times; lost: {lost}"
    )


def _against_published(task):
    (name, resolution, z_qso), z, published = task
    spectrum, also = hpcvp.read_spectrum(SPECTRA / name, resolution), [row["ion"] for row in published]
    rows = np.array(hpcvp.fit_spectrum(spectrum, z=z, z_qso=z_qso, ion="SiII", also=also)["totals"])
    lines = []
    for row in published:
        value, ours = float(row["logn"]), rows[rows["ion"] == row["ion"]][:1]
        logn, bits, error = (ours[column][0] if len(ours) else np.nan for column in ("logn", "flags", "logn_err"))
        ours_is = 0 if not len(ours) else 1 if bits & flags.LOWER_LIMIT else -1 if bits & flags.UPPER_LIMIT else 0
        theirs_is = {"value": 0, "lower limit": 1, "upper limit": -1}[row["kind"]]
        slack = max(0.15, 2 * np.hypot(np.nan_to_num(error) * (not ours_is), float(row["logn_err"])))
        agrees = abs(logn - value) < slack or (ours_is - theirs_is) * (value - logn) > 0 or ours_is == theirs_is != 0
        lines.append(
            (
                theirs_is == 0,
                abs(logn - value) < slack,
                agrees,
                f"{name} {z} {row['ion']} {'=><'[theirs_is]}{value} {'=><'[ours_is]}{logn:.2f}",
            )
        )
    return lines


def published_columns(pool, _=None):
    """The metals of shared/spectra/hydrogen/published-columns.csv, on SiII's clouds and on those of the high ions."""
    files = [
        ("hydrogen/he0001-mike.txt.gz", 25000, 2.26),
        ("formats/UM184_nF.fits", 5000, 3.01),
        ("formats/PH957_f.fits", 5400, 2.69),
    ]
    with (SPECTRA / "hydrogen/published-columns.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["ion"] != "HI"]
    tasks = [
        (each, float(z), [row for row in rows if each[0].endswith(row["file"]) and row["z"] == z])
        for each in files
        for z in dict.fromkeys(row["z"] for row in rows if each[0].endswith(row["file"]))
    ]
    is_value, is_close, agrees, texts = map(
        np.array, zip(*(line for own in pool.map(_against_published, tasks, 1) for line in own), strict=True)
    )
    print(
        f"{is_close[is_value].sum()} of {is_value.sum()} values match; "
        f"{agrees[~is_value].sum()} of {np.sum(~is_value)} limits agree"
    )
    print(*texts[np.where(is_value, ~is_close, ~agrees)], sep="\n")


SECTIONS = {section.__name__: section for section in (crowded_mocks, trimmings, published_columns)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("sections", nargs="*", default=list(SECTIONS))
parser.add_argument("--count", type=int)
parser.add_argument("--processes", type=int, default=2)
options = parser.parse_args()
with multiprocessing.get_context("fork").Pool(options.processes) as workers:
    for section in options.sections:
        print(f"\n{section}: {SECTIONS[section].__doc__}", flush=True)
        SECTIONS[section](workers, *filter(None, [options.count]))
