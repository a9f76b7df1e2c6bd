"""Absorbers drawn from the prior of docs/methods.md, with NumPy's own samplers, and observed as the likelihood says."""

from dataclasses import replace

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.prior import BELIEFS, Prior
from hpcvp.physics.atomic import INTERLOPER, atomic_table
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.forward import transmission
from hpcvp.physics.scene import CONTINUUM, PER_SEGMENT, Observation, Stretch, pack

IONS, VELOCITY, TABLE = ["MgII", "FeII", "MgI"], np.arange(-200, 200, 2.2), atomic_table().ions
LINES = [*TABLE["MgII"][:2], TABLE["FeII"][0], TABLE["FeII"][2], TABLE["MgI"][0]]


def _shapes(own, count, rng):
    """b and log N, the latter by rejection from the bare power law."""
    columns = np.exp(own[law.KNEE]) * rng.pareto(law.SLOPE - 1, 100_000)
    columns = columns[rng.random(len(columns)) < (1 + columns / np.exp(own[law.TOP])) ** -2]
    return np.exp(own[law.B_MEDIAN] + own[law.B_SPREAD] * rng.standard_t(law.FREEDOM, count)), np.log10(
        rng.choice(columns, count)
    )


def _clouds(prior, rng):
    (centre, spread, is_log), loose = prior.hyperprior.T, prior.population[law.INTERLOPER]
    away, count = spread * rng.standard_normal(len(spread)), rng.geometric(1 / BELIEFS.mean_clouds)
    own = np.where(is_log, centre * np.exp(away), centre + away)
    v = own[law.V_CENTRE] + own[law.V_SPREAD] * rng.standard_cauchy(100_000)
    b, logn = _shapes(own, count, rng)
    ratios = own[law.RATIO :: 2] + own[law.SCATTER :: 2] * rng.standard_t(law.FREEDOM, (count, len(IONS) - 1))
    columns = np.column_stack([logn, logn[:, None] + ratios / np.log(10)])
    clouds = Clouds.metals(v[abs(v) < 140][:count], b, rng.beta(1, own[law.COLD], count), columns)
    count = rng.poisson(loose[law.RATE] * len(LINES) * np.ptp(VELOCITY))
    places = rng.choice([line.position for line in LINES], count) + rng.uniform(VELOCITY[0], VELOCITY[-1], count)
    return Clouds.joined(
        [
            clouds,
            *(Clouds.interloper(*each, len(IONS)) for each in zip(places, *_shapes(loose, count, rng), strict=True)),
        ]
    )


def draw(rng):
    """The data and the true clouds. A draw that breaks a bound is made again, whole."""
    ones, noise = np.ones(len(VELOCITY)), 1 / rng.uniform(20, 80)
    stretches = [Stretch(line.position + VELOCITY, 2.2 * ones, 45000, [line, INTERLOPER]) for line in LINES]
    blank = AbsorberData([Observation(stretch, ones, noise * ones, ones) for stretch in stretches], IONS, (-140, 140))
    prior = Prior.about(blank)
    while True:
        clouds = _clouds(prior, rng)
        low, high = prior.cloud_limits[clouds.is_metal.astype(int), :, :2].transpose(2, 0, 1)
        if ((low <= clouds.rows) & (clouds.rows <= high) | (clouds.rows == -99)).all():
            break
    observations = []
    for index, flux in enumerate(transmission(blank.scene, pack(blank.scene, clouds.rows)).reshape(len(LINES), -1)):
        is_free = prior.head_slots[1 + PER_SEGMENT * index + CONTINUUM :][: len(BELIEFS.continuum)] >= 0
        level = 1 + np.polynomial.polynomial.polyval(
            np.linspace(-1, 1, len(ones)), rng.normal(0, BELIEFS.continuum) * is_free
        )
        scatter = noise / np.sqrt(rng.beta(BELIEFS.precision_exponent, 1))
        observations.append(blank.observations[index]._replace(flux=level * flux + rng.normal(0, scatter, len(ones))))
    return replace(blank, observations=observations), clouds
