import numpy as np
import pytest
from scipy.optimize import least_squares

import hpcvp
from hpcvp.fitting.engine import Engine, Model
from hpcvp.fitting.solver import Effort
from hpcvp.physics.atomic import INTERLOPER
from hpcvp.physics.scene import ABSENT, Observation, Stretch
from tests.helpers import LINES, VELOCITY, doublet


def engine_for(lines, flux, error, **options):
    observations = [
        Observation(
            Stretch(line.position + VELOCITY, np.gradient(VELOCITY), 45000, [line, INTERLOPER]),
            *pixels,
            np.ones(226),
            file=number // 2,
        )
        for number, (line, *pixels) in enumerate(zip(lines, flux, error, strict=True))
    ]
    return Engine(observations, list(dict.fromkeys(line.ion for line in lines)), (-100, 100), **options)


def test_every_derivative_matches_finite_differences():
    flux = np.where(abs(VELOCITY) < 15, 0.0, 1.0)  # black, so that the zero levels are free too
    engine = engine_for(
        [*LINES["MgII"], LINES["FeII"][0]], [flux] * 3, [np.full(226, 0.02)] * 3, widths="both", alpha=True
    )
    engine.tolerance = 1e-7
    clouds = np.array(
        [
            [-4, 5, 0.4, 13.2, 12.9, ABSENT],
            [9, 1.5, 0.7, 15.5, 12.4, ABSENT],
            [LINES["MgII"][1].position + 30, 7, 0, ABSENT, ABSENT, 12.8],
        ]
    )
    model = engine.fit(Model(np.where(engine.head_slots >= 0, 0.02, 0), clouds), Effort(0))
    problem, n, analytic, gradient = (
        engine.last,
        engine.last_count,
        np.tril(engine.curvature),
        engine.work.gradient.copy(),
    )
    residual, head, columns = engine.residual, engine.scene.head, []
    for slot in range(n):
        step, sides = (1.0 if slot == 0 else 0.004) * (problem.slot == slot), []
        for theta in (model.theta - step, model.theta + step):
            engine.solve(Model(theta[:head], theta[head:].reshape(clouds.shape)), problem, 0, Effort())
            sides.append(engine.work.residual[: engine.pixels].astype(float))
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


def test_the_solution_and_its_errors_are_scipys_on_the_exact_model():
    flux, error = doublet([(-6, 12.6, 4), (5, 12.9, 6)], seed=3)
    engine = engine_for(LINES["MgII"], flux, error, widths="turbulent", alpha=False)
    start = np.array([[-12, 8, 0, 12, ABSENT], [12, 3, 0, 12, ABSENT]], float)
    found = (
        engine.fit(Model(np.zeros(engine.scene.head), start), Effort(), calibrate=False).clouds[:, [0, 3, 1]].ravel()
    )
    errors = np.sqrt(engine.covariance()[0].diagonal()[engine.scene.head :].reshape(2, -1)[:, [0, 3, 1]].ravel())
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
