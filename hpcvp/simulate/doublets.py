"""Single-cloud doublets, drawn from a Latin hypercube and cut by detection."""

from typing import NamedTuple

import numpy as np

from hpcvp.jit import kernel
from hpcvp.physics.atomic import atomic_table
from hpcvp.physics.detection import Finder, build_finder, find_doublet, take_pixels
from hpcvp.physics.forward import render_all
from hpcvp.physics.instrument import lsf_sigma_kms, noise_terms
from hpcvp.physics.scene import COLUMN, TOLERANCE, B, Scene, V, doublet_scene, pack
from hpcvp.recipe import Prior, Recipe
from hpcvp.simulate.noise import add_noise, unit_normals

LABELS = ("snr", "v", "logn", "b")
# Deviates are drawn this many at a time, so that they stay in the processor's cache.
_BLOCK_PIXELS = 50_000


class Simulated(NamedTuple):
    """``flux`` and ``error`` (n, 2, pixels) of the detected draws; ``truth`` and ``detected`` of all of them."""

    flux: np.ndarray
    error: np.ndarray
    truth: dict[str, np.ndarray]
    detected: np.ndarray


def latin_hypercube(prior: Prior, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """``count`` draws of each of LABELS."""
    from pydoe import lhs  # a second of SciPy's imports, which only drawing needs

    ranges = np.array([getattr(prior, label) for label in LABELS])
    draws = ranges[:, 0] + lhs(len(LABELS), samples=count, seed=rng) * (ranges[:, 1] - ranges[:, 0])
    return dict(zip(LABELS, np.ascontiguousarray(draws.T), strict=True))


@kernel
def _observe(
    scene: Scene,
    finder: Finder,
    theta: np.ndarray,
    draws: np.ndarray,
    cuts: tuple[float, float],
    deviates: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> int:
    """Observe rows of (v, b, log N, Poisson term, read term), packing the detected ones into ``out``."""
    flux, error, detected = out
    kept, pixels = 0, finder.pixels
    for row in range(len(draws)):
        theta[scene.head + V], theta[scene.head + B] = draws[row, 0], draws[row, 1]
        theta[scene.head + COLUMN] = draws[row, 2]
        render_all(scene, theta, TOLERANCE)
        for member in range(2):
            add_noise(
                scene.depth[member * pixels :], draws[row, 3], draws[row, 4], deviates[row, member], error[kept, member]
            )
            for pixel in range(pixels):
                flux[kept, member, pixel] = deviates[row, member, pixel]
            take_pixels(finder, member, flux[kept, member], error[kept, member])
        detected[row] = cuts[0] == 0 or find_doublet(finder, cuts[0], cuts[1])
        kept += detected[row]
    return kept


class DoubletSimulator:
    """Makes up to ``most`` doublets at a time. Each result is a view of buffers that the next call reuses."""

    def __init__(self, recipe: Recipe, most: int) -> None:
        instrument = recipe.instrument
        self._recipe = recipe
        doublet = atomic_table().doublet(recipe.ion)
        self._scene = doublet_scene(doublet, instrument.velocity, instrument.resolution, max_clouds=1)
        self._finder = build_finder(
            instrument.pixels, float(lsf_sigma_kms(instrument.resolution)) / instrument.pixel_kms
        )
        self._flux, self._error = np.empty((2, most, 2, instrument.pixels), np.float32)

    def draw(self, count: int, rng: np.random.Generator) -> Simulated:
        """One Latin hypercube of the recipe's prior, observed."""
        return self.observe(latin_hypercube(self._recipe.prior, count, rng), rng)

    def observe(self, truth: dict[str, np.ndarray], rng: np.random.Generator) -> Simulated:
        """Doublets with the given LABELS."""
        instrument, detection = self._recipe.instrument, self._recipe.detection
        draws = np.column_stack(
            [truth["v"], truth["b"], truth["logn"], *noise_terms(truth["snr"], instrument.read_noise)]
        )
        theta, detected = pack(self._scene, np.zeros(self._scene.stride)), np.zeros(len(draws), bool)
        cuts, kept, rows = (
            (detection.blue_sigma, detection.red_sigma),
            0,
            max(1, _BLOCK_PIXELS // (2 * instrument.pixels)),
        )
        for start in range(0, len(draws), rows):
            block = draws[start : start + rows]
            deviates = unit_normals(rng, (len(block), 2, instrument.pixels))
            out = self._flux[kept:], self._error[kept:], detected[start:]
            kept += _observe(self._scene, self._finder, theta, block, cuts, deviates, out)
        return Simulated(self._flux[:kept], self._error[:kept], truth, detected)
