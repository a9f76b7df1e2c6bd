import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime, least_squares

import hpcvp
from hpcvp.fitting import fit as fitting
from hpcvp.fitting import population
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.prior import Prior
from hpcvp.fitting.solver import Effort
from hpcvp.physics.atomic import INTERLOPER
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.scene import ABSENT, Observation, Stretch
from tests.helpers import LINES, VELOCITY, doublet


def data_for(lines, flux, error, **options):
    observations = [
        Observation(
            Stretch(line.position + VELOCITY, np.gradient(VELOCITY), 45000, [line, INTERLOPER]),
            *pixels,
            np.ones(226),
            file=number // 2,
        )
        for number, (line, *pixels) in enumerate(zip(lines, flux, error, strict=True))
    ]
    return AbsorberData(observations, list(dict.fromkeys(line.ion for line in lines)), (-100, 100), **options)


def test_every_derivative_matches_finite_differences():
    flux = np.where(abs(VELOCITY) < 15, 0.0, 1.0)  # black, so that the zero levels are free too
    data = data_for(
        [*LINES["MgII"][:2], LINES["FeII"][0]], [flux] * 3, [np.full(226, 0.02)] * 3, widths="both", alpha=True
    )
    vars(data)["tolerance"] = 1e-7
    clouds = np.array(
        [
            [-4, 5, 0.4, 13.2, 12.9, ABSENT],
            [9, 1.5, 0.7, 15.5, 12.4, ABSENT],
            [LINES["MgII"][1].position + 30, 7, 0, ABSENT, ABSENT, 12.8],
        ]
    )
    prior = Prior.about(data).flat()
    fit = fitting.fit(data, Clouds(clouds), prior, head=np.where(prior.head_slots >= 0, 0.02, 0), effort=Effort(0))
    problem, n, analytic, gradient, residual, columns = (
        fit.problem,
        fit.n,
        np.tril(fit.curvature),
        fit.gradient,
        fit.residual,
        [],
    )
    for slot in range(n):
        step, sides = (1.0 if slot == 0 else 0.004) * (problem.slot == slot), []
        for head, rows in (np.split(fit.solution.theta + sign * step, [data.scene.head]) for sign in (-1, 1)):
            sides.append(
                fitting.fit(data, Clouds(rows.reshape(clouds.shape)), prior, head=head, effort=Effort(0)).residual
            )
        columns.append((sides[0] - sides[1]) / (2 * step.max()))
    jacobian, priors = (
        np.array(columns),
        np.bincount(problem.slot[problem.slot >= 0], problem.limits[problem.slot >= 0, 2]),
    )
    normal = jacobian @ jacobian.T + np.diag(priors)
    scale = np.sqrt(normal.diagonal())
    assert n == 27
    assert abs((analytic - np.tril(normal)) / np.outer(scale, scale)).max() < 3e-3
    assert abs((gradient[:n] - jacobian @ residual + 0.02 * priors) / scale).max() < 3e-3 * np.linalg.norm(residual)


def test_the_prior_that_least_squares_adds_is_the_stated_one_with_its_slopes():
    data = data_for(
        [*LINES["MgII"][:2], LINES["FeII"][0]], np.ones((3, 226)), np.full((3, 226), 1e9), widths="turbulent"
    )
    prior, clouds = Prior.about(data), Clouds.metals(0, 2.0, 0, [14.8, 13.9])
    law = prior.population[population.METAL]

    def stated(b, lead, other):
        column = 10**lead / np.exp(law[population.KNEE])
        ratio = stats.t(6, law[population.RATIO], 0.33 * np.log(10)).logpdf(np.log(10) * (other - lead))
        steepening = -np.log1p(10 ** (lead - 14.5))
        return -2 * (
            stats.t(6, np.log(5.7), 0.59).logpdf(np.log(b))
            + np.log(column * (1 + column) ** -1.45)
            + steepening
            + ratio
        )

    fit, usual = (
        fitting.fit(data, each, prior, effort=Effort(0), calibrate=False)
        for each in (clouds, Clouds.metals(0, 6, 0, [12.5, 12.4]))
    )
    assert fit.solution.cost - usual.solution.cost == pytest.approx(
        stated(2, 14.8, 13.9) - stated(6, 12.5, 12.4), abs=0.02
    )
    assert -2 * fit.gradient[1:] == pytest.approx(approx_fprime([2, 14.8, 13.9], lambda x: stated(*x)), abs=0.02)


def test_the_solution_and_its_errors_are_scipys_on_the_exact_model():
    flux, error = doublet([(-6, 12.6, 4), (5, 12.9, 6)], seed=3)
    data = data_for(LINES["MgII"][:2], flux, error, widths="turbulent", alpha=False)
    start = np.array([[-12, 8, 0, 12, ABSENT], [12, 3, 0, 12, ABSENT]], float)
    fit = fitting.fit(data, Clouds(start), Prior.about(data).flat(), calibrate=False)
    found, errors = (clouds.rows[:, [0, 3, 1]].ravel() for clouds in (fit.clouds, fit.errors.clouds))
    best = least_squares(
        lambda x: ((doublet(x.reshape(2, 3), snr=np.inf)[0] - flux) / error).ravel(),
        [-6, 12.6, 4, 5, 12.9, 6],
        diff_step=1e-4,
    )
    assert abs((found - best.x) / errors).max() < 0.1
    assert errors == pytest.approx(np.sqrt(np.linalg.inv(best.jac.T @ best.jac).diagonal()), rel=0.03)


@pytest.mark.parametrize(
    ("k", "strength", "penalties"),
    [(3, 5, (30.0, 17.414, 4.828)), (3, 100, (6.25, 10.033, 13.816)), (6, 1000, (12.085, 26.766, 41.447))],
)
def test_spic_penalties_match_the_published_table(k, strength, penalties):
    assert [hpcvp.spic(10, [k], [strength], f) - 10 for f in (1, 0.5, 0)] == pytest.approx(penalties, abs=5e-4)


def test_a_faint_cloud_pays_the_plateau_and_the_classic_criteria_are_their_formulas():
    assert hpcvp.spic_penalty(3, 0.1) == hpcvp.spic_penalty(3, 5)
    assert (hpcvp.aicc(100, 3, 104), hpcvp.bic(100, 3, 104)) == pytest.approx((106.24, 113.933), abs=1e-3)
