"""Redo the experiment of Webb et al. (2021): five criteria on synthetic spectra with Δα/α = 5e-6.

    mpiexec -n 2 python scripts/spic_experiment.py OUT_DIR [--structure A.f13 B.f13 C.f13] [--repeats 10]

Three regions are each observed at S/N 50 and 100, with interlopers, and fitted from nothing by each criterion
and once from the truth. The regions are the clouds of three VPFIT files, or else drawn from our priors.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import hpcvp
from hpcvp.analysis.absorber import Settings, solve_absorber
from hpcvp.fitting.criteria import CRITERIA, DEFAULT_CRITERION, SPIC_WEIGHTS
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.decompose import Decomposition
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team, World
from hpcvp.physics.atomic import C_KMS, atomic_table
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.instrument import Instrument
from hpcvp.physics.scene import ABSENT, COLUMN, B, V
from hpcvp.report.comparison import panels
from hpcvp.simulate.complexes import draw_clouds, observe_complex
from hpcvp.store.clouds import read_clouds

ALPHA_PPM, IONS, TRUTH = 5.0, ["MgII", "FeII", "MgI"], "truth"
INSTRUMENT = Instrument(resolution=115_000, pixel_kms=0.83)
TABLE = atomic_table().ions
LINES = [*TABLE["MgII"][:2], *TABLE["FeII"][:5], TABLE["MgI"][0]]


def region_of(path):
    """The clouds of a VPFIT file, as rows for IONS."""
    by_redshift = {}
    for cloud in read_clouds(path):
        if cloud.ion in IONS:
            row = by_redshift.setdefault(
                round(cloud.z, 7), [C_KMS * np.log1p(cloud.z), max(cloud.b, 0.8), 0, *[ABSENT] * len(IONS)]
            )
            row[COLUMN + IONS.index(cloud.ion)] = cloud.logn
    rows = np.array([row for row in by_redshift.values() if row[COLUMN] > ABSENT])
    rows[:, V] -= rows[:, V].mean()
    return rows


def fit(task):
    """The generations of one fit, its pixels, and its Δα/α with the error. Every criterion sees the same noise."""
    region, snr, repeat, criterion = task
    clouds, rng = REGIONS[region], np.random.default_rng([region, snr, repeat])
    observations, truth = observe_complex(
        clouds, IONS, LINES, INSTRUMENT, snr, rng, interlopers=5, alpha_ppm=ALPHA_PPM, margin_kms=60
    )
    reach = ((clouds[:, V] - clouds[:, B]).min() - 20, (clouds[:, V] + clouds[:, B]).max() + 20)
    data = AbsorberData(observations, IONS, reach, alpha=True)
    if criterion == TRUTH:
        search = Decomposition(data, DEFAULT_CRITERION)
        search.prune(Clouds(truth))
        return task, search.history[:1], data.pixels, search.history[0][-2:]
    # The posterior hardly depends on the criterion that it starts from, so it is sampled for one of them.
    method = "posterior" if criterion == DEFAULT_CRITERION else "fit"
    solved = solve_absorber(data, Settings(method, criterion, "residuals", alpha=True))
    return task, solved.history, data.pixels, (solved.measurement.system.dalpha, solved.measurement.system.dalpha_err)


def tabulate(results):
    names = "S/N", "Criterion", "bias² (ppm²)", "variance (ppm²)", "χ²/dof", "metals", "interlopers", "miss/error"
    lines = [f"| {' | '.join(names)} |", "|---" * len(names) + "|"]
    for snr, criterion in itertools.product((50, 100), (TRUTH, *options.criteria)):
        finals = [(history[-1], *rest) for task, history, *rest in results if (task[1], task[3]) == (snr, criterion)]
        values = np.array(
            [
                (
                    (1e6 * last.dalpha - ALPHA_PPM) ** 2,
                    (1e6 * last.dalpha_err) ** 2,
                    last.chi2 / (pixels - last.k),
                    last.n_components,
                    last.n_interlopers,
                    ((value - 1e-6 * ALPHA_PPM) / error) ** 2,
                )
                for last, pixels, (value, error) in finals
            ]
        )
        means, errors = values.mean(axis=0), values.std(axis=0) / np.sqrt(len(values))
        lines.append(
            f"| {snr} | {criterion} | {means[0]:.1f} ± {errors[0]:.1f} | {means[1]:.1f} | "
            f"{means[2]:.3f} | {means[3]:.1f} | {means[4]:.1f} | {means[5] ** 0.5:.2f} |"
        )
    return "\n".join(lines) + "\n"


def draw(results, path):
    figure, (axes,) = panels(3)
    strength, pixels = np.geomspace(3, 1e4, 200), int(np.mean([result[2] for result in results]))
    for name, f in SPIC_WEIGHTS.items():
        axes[0].semilogx(strength, hpcvp.spic_penalty(6, strength, f), label=name)
    for name, style in (("aicc", ":"), ("bic", "--")):
        axes[0].axhline(getattr(hpcvp, name)(0, 6, pixels), color="k", ls=style, lw=1, label=name)
    axes[0].set(xlabel="line strength R", ylabel="penalty of a cloud with k = 6")
    axes[0].legend(fontsize=8)
    for snr in (50, 100):
        sizes = {task[:3]: history[0].k for task, history, *_ in results if task[3] == TRUTH}
        steps = np.array(
            [
                (step.k / sizes[task[:3]], (1e6 * step.dalpha - ALPHA_PPM) ** 2, (1e6 * step.dalpha_err) ** 2)
                for task, history, *_ in results
                if task[1] == snr and task[3] != TRUTH
                for step in history[1:]
            ]
        )
        groups = np.array([part.mean(axis=0) for part in np.array_split(steps[np.argsort(steps[:, 0])], 10)])
        for column, name in ((1, "bias² (ppm²)"), (2, "variance (ppm²)")):
            axes[column].semilogy(groups[:, 0], groups[:, column], ".-", label=f"S/N {snr}")
            axes[column].set(xlabel="parameters, over the true model's", ylabel=name)
    axes[1].legend()
    figure.savefig(path, dpi=80)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("--structure", type=Path, nargs=3)
parser.add_argument("--repeats", type=int, default=10)
parser.add_argument("--criteria", nargs="+", choices=CRITERIA, default=CRITERIA)
options, world = parser.parse_args(), World()
REGIONS = list(map(region_of, options.structure or ())) or [
    draw_clouds(IONS, np.random.default_rng(count), count=count) for count in (12, 18, 25)
]
try:
    world.join()
    team, results = Team(world.comm), []
    share_out(
        team,
        itertools.product(range(3), (50, 100), range(options.repeats), (TRUTH, *options.criteria)),
        fit,
        results.append,
    )
except Exception as error:
    world.fail(repr(error))
if team.is_root:
    results.sort(key=lambda result: result[0])
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text(tabulate(results))
    draw(results, options.out / "spic.png")
    print(tabulate(results))
