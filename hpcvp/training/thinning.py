"""Rough pruning, for labelling simulations by the hundred thousand.

It keeps 96% of the clouds that ``Decomposition.prune`` does, in a sixth of the time.
"""

import numpy as np

from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.engine import Engine, Model
from hpcvp.fitting.moves import SURE, merged
from hpcvp.fitting.solver import Effort
from hpcvp.physics.scene import B, V

_ROUGH = Effort(8, 1.0)
# A cloud is merged into a neighbour nearer than this share of their widths and the LSF's, and otherwise dropped.
_OVERLAPPING = 0.7
# No cloud's penalty is much above this, so a trial that must cost more in χ² is given up.
_MOST_LOSS = 30.0


def thin_out(engine: Engine, search: Decomposition, clouds: np.ndarray) -> np.ndarray:
    """``clouds``, fitted and pruned with one trial a cloud, the least sure first."""
    model = engine.fit(Model(np.zeros(engine.scene.head), clouds), _ROUGH, calibrate=False)
    score, column_snr2, spared = (
        search.judge.score(model),
        search.proposer.column_snr2(model),
        np.zeros(len(clouds), bool),
    )
    while (doubtful := np.flatnonzero((column_snr2 < SURE) & ~spared)).size:
        cloud, clouds = doubtful[column_snr2[doubtful].argmin()], model.clouds.copy()
        apart = abs(clouds[:, V] - clouds[cloud, V]) / (clouds[:, B] + clouds[cloud, B] + engine.sigma)
        apart[cloud] = np.inf
        if apart.min() < _OVERLAPPING:
            clouds[apart.argmin()] = merged(clouds[[cloud, apart.argmin()]])
        effort = _ROUGH._replace(target=model.chi2 + _MOST_LOSS)
        trial = engine.fit(Model(model.head, np.delete(clouds, cloud, axis=0)), effort, calibrate=False)
        if (new := search.judge.score(trial)) < score:
            model, score, column_snr2, spared = trial, new, search.proposer.column_snr2(trial), np.delete(spared, cloud)
        else:
            spared[cloud] = True
    return model.clouds
