"""Rough pruning, for labelling simulations by the hundred thousand.

It keeps nearly the clouds that ``Decomposition.prune`` does, with far fewer trials.
"""

import numpy as np

from hpcvp.fitting import fit as fitting
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.moves import DOUBTFUL, column_snr2
from hpcvp.fitting.solver import Effort
from hpcvp.physics.clouds import Clouds

_ROUGH = Effort(8, 1.0)
# A cloud is merged into a neighbour nearer than this share of their widths and the LSF's, and otherwise dropped.
_OVERLAPPING = 0.7
# No cloud's penalty is much above this, so a trial that must cost more in χ² is given up.
_MOST_LOSS = 30.0


def thin_out(search: Decomposition, clouds: Clouds) -> Clouds:
    """``clouds``, fitted and pruned with one trial a cloud, the least sure first."""
    fit = fitting.fit(search.data, clouds, search.prior, effort=_ROUGH, calibrate=False)
    score, snr2, spared = search.judge.score(fit), column_snr2(fit), np.zeros(len(clouds), bool)
    while (doubtful := np.flatnonzero((snr2 < DOUBTFUL) & ~spared)).size:
        cloud, clouds = doubtful[snr2[doubtful].argmin()], fit.clouds.copy()
        apart = abs(clouds.v - clouds.v[cloud]) / (clouds.b + clouds.b[cloud] + search.data.sigma)
        apart[cloud] = np.inf
        if apart.min() < _OVERLAPPING:
            clouds.rows[apart.argmin()] = clouds[[cloud, apart.argmin()]].merged().rows
        trial = fit.refit(
            clouds.without(cloud), _ROUGH._replace(target=fit.solution.cost + _MOST_LOSS), calibrate=False
        )
        if (new := search.judge.score(trial)) < score:
            fit, score, snr2, spared = trial, new, column_snr2(trial), np.delete(spared, cloud)
        else:
            spared[cloud] = True
    return fit.clouds
