import numpy as np
import pytest
from scipy import stats

from hpcvp.fitting import fit as fitting
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.decompose import Decomposition
from hpcvp.fitting.posterior import Budget, effective_samples, sample
from hpcvp.fitting.prior import Prior
from hpcvp.fitting.solver import Effort
from hpcvp.physics.atomic import INTERLOPER
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.scene import Observation, Stretch
from tests.helpers import LINES, VELOCITY, doublet
from tests.reference import exact_flux

MG = LINES["MgII"][:2]


def data_of(lines, flux, error, velocity=VELOCITY, **options):
    stretches = [Stretch(line.position + velocity, np.gradient(velocity), 45000, [line, INTERLOPER]) for line in lines]
    observations = [Observation(*each, np.ones(len(velocity))) for each in zip(stretches, flux, error, strict=True)]
    return AbsorberData(observations, list(dict.fromkeys(line.ion for line in lines)), (-100, 100), **options)


def test_without_data_the_chains_give_back_the_prior():
    """Any move whose Hastings ratio or Jacobian is wrong shows here."""
    data = data_of([*MG, LINES["FeII"][0]], np.ones((3, 226)), np.full((3, 226), 0.02))
    prior, _ = Prior.about(data), data.noise
    data.padded[1] *= 1e-6
    prior.cloud_limits[:, 3:, :2], prior.cloud_limits[:, 1, :2] = (-10, 40), (0.05, 3000)  # so that no bound tilts it
    fit = fitting.fit(data, Clouds.metals(0, 5, 0, [12.5, 12.2]), prior, effort=Effort(0))
    drawn = sample(fit, np.arange(2), 0, budget=Budget(moves_per_cloud=200, sweeps=10, least_rounds=100, most_work=0))
    metals, counts = drawn.clouds[drawn.clouds.is_metal], np.bincount(drawn.owner, drawn.clouds.is_metal)
    assert counts.mean() == pytest.approx(7, abs=0.6) and np.mean(counts == 1) == pytest.approx(1 / 7, abs=0.02)
    assert np.mean(~drawn.clouds.is_metal) * len(drawn.clouds) / len(drawn) == pytest.approx(3e-4 * 3 * 500, rel=0.08)
    rng, size = np.random.default_rng(0), 100_000
    b = 5.7 * 10 ** rng.normal(0, 0.15, size) * np.exp(0.59 * 10 ** rng.normal(0, 0.1, size) * rng.standard_t(6, size))
    assert stats.ks_2samp(metals.b, b).statistic < 0.025
    assert stats.ks_2samp(metals.thermal, rng.beta(1, 2 * 10 ** rng.normal(0, 0.7, size))).statistic < 0.06
    same = drawn.owner[drawn.clouds.is_metal]
    ratios = np.diff(metals.logn[:, 1] - metals.logn[:, 0])[np.diff(same) == 0]
    expected = 0.33 * 10 ** rng.normal(0, 0.15, size) * np.diff(rng.standard_t(6, (2, size)), axis=0)[0]
    assert stats.ks_2samp(abs(ratios), abs(expected)).statistic < 0.025


def test_one_saturated_cloud_has_the_posterior_that_a_grid_of_exact_models_gives():
    velocity = VELOCITY[100:126]
    flux, error = doublet([(0, 13.2, 4)], snr=40, velocity=velocity)
    data = data_of(MG, flux, error, velocity, widths="turbulent")
    prior = Prior.about(data)
    prior.hyperprior[:, 1], prior.head_slots[:] = 0, -1
    fit = fitting.fit(data, Clouds.metals(0, 3, 0, [13.0]), prior)
    drawn = sample(fit, np.arange(1), 0, fixed_number=True, budget=Budget().times(20))
    logn, b, chi2 = np.arange(12.95, 13.7, 0.02), np.geomspace(3, 4.8, 24), []
    for each in np.stack(np.meshgrid(logn, b, indexing="ij"), axis=-1).reshape(-1, 2):
        model = [exact_flux(line.position + velocity, 2.2207, 45000, [line], [(fit.clouds.v[0], *each)]) for line in MG]
        chi2.append(np.sum(((flux - model) / error) ** 2))
    density = np.exp((min(chi2) - np.reshape(chi2, (len(logn), -1))) / 2) @ stats.t(6, np.log(5.7), 0.59).pdf(np.log(b))
    density *= 10**logn * (1 + 10 ** (logn - 12)) ** -1.45 * (1 + 10 ** (logn - 14.5)) ** -2
    exact = np.interp([0.16, 0.5, 0.84], np.cumsum(density) / density.sum(), logn + 0.01)
    assert np.percentile(drawn.totals, [16, 50, 84]) == pytest.approx(exact, abs=0.12 * (exact[2] - exact[0]))


def test_the_same_seed_gives_the_same_samples():
    fit = Decomposition(data_of(MG, *doublet([(-6, 12.6, 4), (5, 12.9, 6)])), "spic-h").grow()
    first, again, other = (sample(fit, np.arange(1), seed).totals for seed in (0, 0, 1))
    assert (first == again).all() and first[0] != other[0]


def test_effective_samples_count_correlation_and_chains_that_disagree():
    noise = np.random.default_rng(0).standard_normal((4, 4000))
    assert effective_samples(noise) == pytest.approx(16000, rel=0.1)
    assert effective_samples(np.repeat(noise[:, :400], 10, axis=1)) == pytest.approx(1600, rel=0.15)
    assert effective_samples(noise + 3 * np.arange(4)[:, None]) < 8
