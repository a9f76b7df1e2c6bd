"""Simulated complexes for a network to learn from, each labelled with the clouds that a fit from the truth keeps.

A third of the true clouds are too weak or too blended to be told apart, so the truth itself would teach the
network to propose what the criterion must then remove.
"""

import numpy as np

from hpcvp.fitting.criteria import DEFAULT_CRITERION
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.network_view import NetworkView
from hpcvp.network.clouds import FIELDS, VELOCITY
from hpcvp.physics.atomic import C_KMS
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.instrument import FWHM_PER_SIGMA
from hpcvp.recipe import Recipe
from hpcvp.simulate.complexes import draw_absorber
from hpcvp.simulate.doublets import latin_hypercube
from hpcvp.training.thinning import thin_out

_MOST_CLOUDS = 32
_MARGIN_KMS = 60.0


def draw_labelled(recipe: Recipe, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The datasets of one shard of complexes."""
    velocity, seen = recipe.instrument.velocity, []
    kept = np.full((count, _MOST_CLOUDS, len(FIELDS)), np.nan, np.float32)
    for row, snr in enumerate(latin_hypercube(recipe.prior, count, rng)["snr"]):
        ions, observations, rows = draw_absorber(recipe, snr, rng)
        truth = Clouds(rows)
        metal = truth.v[truth.is_metal]
        reach = metal.min() - _MARGIN_KMS, metal.max() + _MARGIN_KMS
        data = AbsorberData(observations, ions, reach)
        search = Decomposition(data, DEFAULT_CRITERION)
        view = NetworkView(data, search.proposer.filters.companion)
        seen.append(view.lines(velocity))
        clouds = view.describe(thin_out(search, truth))
        clouds = clouds[abs(clouds[:, VELOCITY]) < velocity[-1]][:_MOST_CLOUDS]
        kept[row, : len(clouds)] = clouds
    flux, error, ratio, sigma = (np.concatenate(parts).astype(np.float32) for parts in zip(*seen, strict=True))
    return {
        "flux": flux[:, :2],
        "error": error[:, :2],
        "resolution": C_KMS / FWHM_PER_SIGMA / sigma,
        "complex/flux": flux[:, 2:],
        "complex/error": error[:, 2:],
        "complex/ratio": ratio,
        "complex/clouds": kept,
    }
