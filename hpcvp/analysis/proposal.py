"""Starting a decomposition from the clouds that the shipped network proposes."""

import functools

import numpy as np

from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.network_view import NetworkView
from hpcvp.network.clouds import KIND, VELOCITY, decode
from hpcvp.network.inference import CloudFinder
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.instrument import lsf_sigma_kms
from hpcvp.store.model import SHIPPED, open_model

# The network is trusted this far beyond the resolutions that it was trained on.
_RESOLUTION_SLACK = 1.1
# It knows only lead ions whose second line is about half as strong as the first.
_DOUBLET_RATIO = (0.42, 0.58)
_MODEL = SHIPPED / "complexes"
# It sees this many km/s beyond where clouds may lie, and names clouds down to this probability.
_CONTEXT_KMS, _LEAST_CHANCE = 8.0, 0.04


def decompose(search: Decomposition, start: str) -> Fit:
    """The best model from ``start``, "network" or "residuals". Data outside the network's range get the second."""
    proposal = propose(search) if start == "network" else None
    return search.grow() if proposal is None else search.confirm(*proposal)


def propose(search: Decomposition) -> tuple[Clouds, np.ndarray] | None:
    """The network's clouds, and the probability of each. None outside its range."""
    data, filters = search.data, search.proposer.filters
    if data.is_unresolved:
        return None
    network, view = _shipped_network(), NetworkView(data, filters.companion)
    velocity = network.grid(data.reach[0] - _CONTEXT_KMS, data.reach[1] + _CONTEXT_KMS)
    lines, (widest, narrowest) = view.lines(velocity), lsf_sigma_kms(np.array(network.recipe.complexes.resolution))
    is_doublet = lines.error[0, :2].any(axis=1).all() and _DOUBLET_RATIO[0] < lines.ratio[0, 0] < _DOUBLET_RATIO[1]
    if not is_doublet or not narrowest / _RESOLUTION_SLACK < lines.sigma[0] < widest * _RESOLUTION_SLACK:
        return None
    clouds, chances = decode(network(lines)[0], velocity, _LEAST_CHANCE)
    inside = (clouds[:, VELOCITY] > data.reach[0]) & (clouds[:, VELOCITY] < data.reach[1])
    inside &= np.append(True, lines.error[0].any(axis=1))[clouds[:, KIND].astype(int)]  # no interloper without pixels
    return view.clouds(clouds[inside], filters.ratios), chances[inside]


def network_digest() -> str:
    """What tells this network from any other."""
    return open_model(_MODEL).digest


@functools.cache
def _shipped_network() -> CloudFinder:
    model = open_model(_MODEL)
    return CloudFinder(model.graph, model.recipe, model.path)
