import emcee
import h5py
import numba
import numpy as np

import hpcvp
from hpcvp.physics.forward import render_all
from hpcvp.physics.scene import doublet_scene, pack
from tests.helpers import LINES, VELOCITY, table, write_set

LABELS, LOW, HIGH = ("v", "logn", "b"), np.array([-5, 11.1, 1]), np.array([5, 14.3, 10])


@numba.njit
def log_posterior(points, scene, theta, flux, error):
    values = np.full(len(points), -np.inf)
    for number in range(len(points)):
        theta[-4], theta[-1], theta[-3] = points[number, 0], points[number, 1], points[number, 2]
        if -5 < theta[-4] < 5 and 11.1 < theta[-1] < 14.3 and 1 < theta[-3] < 10:
            render_all(scene, theta, 2e-5)
            values[number] = 0
            for pixel in range(len(flux)):
                values[number] -= 0.5 * ((flux[pixel] - 1 + scene.depth[pixel]) / error[pixel]) ** 2
    return values


def long_chain(flux, error, truth, seed):
    scene = doublet_scene(LINES["MgII"][:2], VELOCITY, 45000, max_clouds=1)
    arguments = scene, pack(scene, np.zeros(4)), flux, error
    sampler = emcee.EnsembleSampler(400, 3, log_posterior, args=arguments, vectorize=True)
    sampler.random_state = np.random.RandomState(seed).get_state()
    start = truth + np.random.default_rng(seed).normal(0, 0.02, (400, 3))
    sampler.run_mcmc(np.clip(start, LOW + 1e-3, HIGH - 1e-3), 500)
    return sampler.get_chain(discard=200, flat=True)


def test_percentiles_of_50_hard_cases_agree_with_emcee(doublets, tmp_path):
    with h5py.File(next(doublets.glob("*.h5"))) as file:
        truth, snr = np.column_stack([file[f"truth/{label}"] for label in LABELS]), file["truth/snr"][:]
        saturated, narrow, faint = (
            (truth[:, 1] > 13.3) & (truth[:, 2] < 5),
            truth[:, 2] < 1.6,
            10 ** (truth[:, 1] - 12) * snr < 20,
        )
        rows = np.unique(
            [
                *np.flatnonzero(saturated)[:28],
                *np.flatnonzero(narrow & ~saturated)[:14],
                *np.flatnonzero(faint & ~narrow)[:8],
            ]
        )
        flux, error = file["flux"][rows], file["error"][rows]
    found = table(hpcvp.predict(write_set(tmp_path / "hard.h5", flux, error), tmp_path / "cat.h5"))
    misses = []
    for number, row in enumerate(found):
        low, high = np.percentile(
            long_chain(flux[number].ravel(), error[number].ravel(), truth[rows[number]], number), [15.87, 84.13], axis=0
        )
        misses.append(
            [
                abs([row[f"{label}_{end}"] for label in LABELS] - exact) / (high - low)
                for end, exact in (("lo", low), ("hi", high))
            ]
        )
    print(f"worst miss, in widths of the interval: {np.max(misses):.3f}")
    assert len(misses) == 50
    assert np.max(misses) < 0.1
