"""Redo the simulated results of Stemock et al. with their network and with ours.

    python scripts/paper.py OUT_DIR      (about a quarter of an hour on one core, mostly training; a rerun resumes)

Writes the figures, and results.md with the numbers that docs/paper.md quotes.
"""

import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from matplotlib.patches import Ellipse

import hpcvp
from hpcvp.analysis.pairing import pair_with_truth
from hpcvp.physics.atomic import C_KMS
from hpcvp.recipe import load_recipe
from hpcvp.report.comparison import panels, residual_bands
from hpcvp.report.metrics import LABELS, binned_shares, label_metrics
from hpcvp.report.stack import CLOUD, INTERLOPER, MODEL
from hpcvp.store.catalogue import open_catalogue
from hpcvp.store.doublets import open_doublets

OUT = Path(sys.argv[1])
PAPER = load_recipe("paper")
ESTIMATORS = {
    "the paper's network": {"model": OUT / "model", "method": "network"},
    "least squares": {"method": "fit"},
    "our network": {"method": "network"},
    "posterior": {"method": "posterior"},
}
THEIRS, LEAST_SQUARES, *_ = ESTIMATORS
TABLE = ["| Data | Estimator | R² of v, log N, b | RMS error | Median error | Median bias of b |", "|---" * 6 + "|"]


def measured(name, estimator, count=12000, resolution=45000, **prior):
    """Fresh doublets from the paper's recipe with some of its prior changed, paired with an estimator's values."""
    recipe = replace(
        PAPER, prior=replace(PAPER.prior, **prior), instrument=replace(PAPER.instrument, resolution=resolution)
    )
    doublets = hpcvp.generate(OUT / "work" / name, count=count, recipe=recipe, seed=2)
    path = hpcvp.predict(doublets, OUT / "work" / f"{name} {estimator}.h5", **ESTIMATORS[estimator], overwrite=True)
    with open_catalogue(path) as result:
        return pair_with_truth(result, open_doublets(doublets), 0).paired


def residual_figure(file, cases):
    figure, axes = panels(3, len(cases))
    for row, (name, estimator, options) in zip(axes, cases, strict=True):
        paired = measured(name, estimator, **options)
        residual_bands(row, paired)
        row[1].set_title(f"{estimator}, {name}".replace("S N", "S/N"), fontsize=10)
        for each, reach in zip(row, (1.2, 0.8, 2.2), strict=True):
            each.set_ylim(-reach, reach)
        found = [label_metrics(paired, label) for label in LABELS]
        cells = [
            ", ".join(f"{each[what]:.{digits}f}" for each in found)
            for what, digits in (("r2", 3), ("rms", 3), ("median_error", 4))
        ]
        TABLE.append(f"| {name} | {estimator} | {' | '.join(cells)} | {found[2]['median_bias']:+.2f} |")
    figure.savefig(OUT / file, dpi=80)


def curve_of_growth():
    figure, (axes,) = panels(3)
    velocity, columns = np.arange(-380.0, 380, 0.5), np.linspace(11, 15, 41)
    wavelength = 2796.35379 * np.exp(velocity / C_KMS)

    def flux(logn, b):
        return hpcvp.model_flux(wavelength, "MgII", z=0, logn=logn, b=b, resolution=45000)

    for b, colour in zip((2, 5, 10), (MODEL, INTERLOPER, CLOUD), strict=True):
        axes[0].semilogy(
            columns,
            [np.trapezoid(1 - flux(logn, b), wavelength) for logn in columns],
            color=colour,
            label=f"b = {b} km/s",
        )
        for logn in (12.0, 13.5):
            axes[2].plot(velocity, flux(logn, b), color=colour, ls="-" if logn > 13 else "--")
    for logn in np.arange(11.4, 14.1, 0.2):
        axes[1].plot(velocity, flux(logn, 5), color=INTERLOPER, lw=0.8)
    axes[0].set(xlabel="log N", ylabel="W(2796) (Å)")
    axes[0].legend()
    for each, title in zip(
        axes[1:], ("b = 5 km/s, log N from 11.4 to 14", "log N = 12 (dashed) and 13.5"), strict=True
    ):
        each.set(xlim=(-35, 35), xlabel="velocity (km/s)", ylabel="flux", title=title)
    figure.savefig(OUT / "curve-of-growth.png", dpi=80)


def completeness(doublets):
    figure, (axes,) = panels(3)
    for each, (label, name) in zip(axes, LABELS.items(), strict=True):
        values = {"truth": [], "undetected": []}
        for shard in sorted(doublets.glob("*.h5")):
            with h5py.File(shard) as file:
                for group, parts in values.items():
                    parts.extend(file[f"{group}/{label}"][:])
        drawn, edges = np.array(values["truth"] + values["undetected"]), np.linspace(*getattr(PAPER.prior, label), 17)
        shares = binned_shares(drawn, np.arange(len(drawn)) < len(values["truth"]), edges)[0]
        each.stairs(shares, edges, baseline=None, color=CLOUD, lw=1.5)
        each.set(xlabel=name, ylabel="share detected", ylim=(0, 1.05))
        if label == "logn":
            TABLE.insert(
                0,
                f"Discarded: {len(values['undetected']) / len(drawn):.1%}. Kept below log N = 11.3: {shares[0]:.1%}.\n",
            )
    figure.savefig(OUT / "completeness.png", dpi=80)


def ellipses():
    figure, ((axes,),) = panels(1)
    figure.set_size_inches(8, 4.5)
    for logn in np.arange(11.5, 14.1, 0.5).tolist():
        for b in (3.0, 6.0, 9.0):
            for estimator, colour in ((THEIRS, CLOUD), (LEAST_SQUARES, INTERLOPER)):
                rows = measured(f"point {logn} {b}", estimator, count=10000, logn=(logn, logn), b=(b, b)).rows
                sizes, directions = np.linalg.eigh(np.cov(rows["logn"], rows["b"]))
                shape = {
                    "angle": np.degrees(np.arctan2(*directions[::-1, 0])),
                    "label": estimator if (logn, b) == (11.5, 3) else None,
                }
                # 5.99 is the χ² that holds 95% in two dimensions.
                axes.add_patch(
                    Ellipse(
                        (rows["logn"].mean(), rows["b"].mean()),
                        *2 * np.sqrt(5.99 * sizes),
                        fill=False,
                        color=colour,
                        **shape,
                    )
                )
            axes.plot(logn, b, "k+")
    axes.set(xlabel="log N", ylabel="b (km/s)", xlim=(11.2, 14.8), ylim=(0.5, 12))
    axes.legend(loc="upper right")
    figure.savefig(OUT / "ellipses.png", dpi=80)


training_set = hpcvp.generate(OUT / "work" / "training", recipe="paper", seed=1)
hpcvp.train(training_set, OUT / "model")
curve_of_growth()
completeness(training_set)
residual_figure("residuals.png", [("the prior", estimator, {}) for estimator in ESTIMATORS])
residual_figure("noise.png", [(f"S N {snr}", THEIRS, {"snr": (snr, snr)}) for snr in (10, 50, 90)])
residual_figure("resolution.png", [(f"R {power}", THEIRS, {"resolution": power}) for power in (40000, 50000)])
ellipses()
report = "\n".join([hpcvp.info(OUT / "model"), "", *TABLE, ""]).replace("S N", "S/N")
(OUT / "results.md").write_text(report)
print(report)
