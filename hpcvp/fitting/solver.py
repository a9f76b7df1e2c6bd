"""Levenberg–Marquardt least squares within bounds.

Damping is measured against each parameter's natural scale, not against the normal matrix, because blended
clouds have many directions that the data hardly constrain. A column is stepped in log(N + N₀), with N₀ the
column at which its strongest line reaches τ = 1: the model is linear in N below that, and nearly linear in
log N above.
"""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.likelihood import LOWER, UPPER, Problem, Workspace, evaluate
from hpcvp.jit import helper, inlined
from hpcvp.physics.scene import COLUMN, THERMAL, B, Scene, V

_LEAST_DAMPING = 0.01
# The linear model is not trusted further than this many natural scales.
_LONGEST_STEP = 2.0
# A trial is given up when this many times the gain that the linear model foresees would not reach its target.
_OPTIMISM = 4.0


class Effort(NamedTuple):
    """When to stop: after ``steps``, when χ² can fall by less than ``precision``, or when ``target`` is out of
    reach.
    """

    steps: int = 100
    precision: float = 0.003
    target: float = math.inf


@inlined
def cholesky(matrix: np.ndarray, at: int, n: int) -> None:
    """Overwrite the lower triangle of the flat n × n matrix at ``at`` with L, where L·Lᵀ is the matrix."""
    for i in range(n):
        row = matrix[at + i * n :]
        for j in range(i + 1):
            other, value = matrix[at + j * n :], row[j]
            for k in range(j):
                value -= row[k] * other[k]
            # The floor stands in for a pivot lost to rounding, and marks a direction as unconstrained.
            row[j] = value / other[j] if j < i else math.sqrt(max(value, 1e-14 * row[j] + 1e-300))


@inlined
def substitute(factor: np.ndarray, x: np.ndarray, n: int) -> None:
    """Overwrite x with (L·Lᵀ)⁻¹·x."""
    for i in range(n):
        row, value = factor[i * n :], x[i]
        for k in range(i):
            value -= row[k] * x[k]
        x[i] = value / row[i]
    for i in range(n - 1, -1, -1):
        row = factor[i * n :]
        x[i] /= row[i]
        for k in range(i):
            x[k] -= row[k] * x[i]


@helper
def _linearise(scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, n: int) -> None:
    """Keep the normal equations just evaluated, and note each parameter's scale and room to move."""
    for i in range(n):
        for j in range(i + 1):
            work.curvature[i * n + j] = work.normal[i * n + j]
    sigma = scene.segments[0]["sigma"]
    for place in range(len(theta) - 1, -1, -1):
        if not 0 <= problem.slot[place] < n:
            continue
        state, value = work.state[problem.slot[place]], theta[place]
        lower, upper = problem.limits[place, LOWER], problem.limits[place, UPPER]
        state["owner"], state["gradient"], state["knee"], state["chain"] = (
            place,
            work.gradient[problem.slot[place]],
            0,
            1,
        )
        state["down"], state["up"], state["scale"] = lower - value, upper - value, 0.25 * (upper - lower)
        if place < scene.head:
            continue
        kind = (place - scene.head) % scene.stride
        b = theta[place - kind + B]
        if kind == V:
            state["scale"] = 0.5 * math.sqrt(b * b + sigma * sigma)
        elif kind == B:
            state["scale"] = 0.3 * b + 0.15 * sigma
        elif kind == THERMAL:
            state["scale"] = 0.5
        else:
            opacity = 1e-20
            for number in range(len(scene.lines)):
                if scene.lines[number]["ion"] == kind - COLUMN:
                    opacity = max(opacity, scene.lines[number]["opacity"])
            column, knee = 10**value, b / opacity
            state["knee"], state["chain"], state["scale"] = knee, (column + knee) / column, 0.3
            state["down"] = math.log10((10**lower + knee) / (column + knee))
            state["up"] = math.log10((10**upper + knee) / (column + knee))


@helper
def _propose(work: Workspace, n: int, damping: float) -> tuple[float, float]:
    """The damped step, holding at its bound any parameter that would cross one.

    Returns the fall in χ² that the linear model foresees, and the step's length in natural scales.
    """
    state, step, curvature = work.state, work.step, work.curvature
    for i in range(n):
        pressed = state[i]["down"] if state[i]["gradient"] < 0 else state[i]["up"]
        state[i]["held"], work.trial[i] = abs(pressed) < 1e-12, 0.0
    for _ in range(4):
        for i in range(n):
            step[i] = state[i]["gradient"] * state[i]["chain"]
        for i in range(n):
            for j in range(i + 1):
                value = curvature[i * n + j] * state[i]["chain"] * state[j]["chain"]
                if state[i]["held"] or state[j]["held"]:
                    step[i] -= value * work.trial[j]
                    step[j] -= value * work.trial[i]
                    value = 0.0
                work.factor[i * n + j] = value
            work.factor[i * n + i] += damping / state[i]["scale"] ** 2
        cholesky(work.factor, 0, n)
        substitute(work.factor, step, n)
        crossed = False
        for i in range(n):
            if state[i]["held"]:
                step[i] = work.trial[i]
            elif not state[i]["down"] <= step[i] <= state[i]["up"]:
                step[i] = work.trial[i] = min(max(step[i], state[i]["down"]), state[i]["up"])
                state[i]["held"] = crossed = True
        if not crossed:
            break
    fall = length = 0.0
    for i in range(n):
        moved = step[i] * state[i]["chain"]
        pull = state[i]["gradient"] - 0.5 * curvature[i * n + i] * moved
        for j in range(i):
            pull -= curvature[i * n + j] * step[j] * state[j]["chain"]
        fall += 2 * pull * moved
        length = max(length, abs(step[i]) / state[i]["scale"])
    return fall, length


@helper
def minimise(
    scene: Scene, problem: Problem, work: Workspace, theta: np.ndarray, n: int, tolerance: float, effort: Effort
) -> tuple[float, bool]:
    """Move the first n free parameters of ``theta`` to the least χ². Returns it, and whether it converged.

    ``work.curvature`` is left holding the normal matrix there.
    """
    trial = work.trial[: len(theta)]
    for place in range(len(theta)):
        if 0 <= problem.slot[place] < n:
            theta[place] = min(max(theta[place], problem.limits[place, LOWER]), problem.limits[place, UPPER])
        trial[place] = theta[place]
    chi2, damping, fall, length = math.inf, 0.3, 0.0, 0.0
    for count in range(effort.steps + 1):
        found = evaluate(scene, problem, work, trial, n, tolerance)
        improved = found < chi2
        if improved:
            if chi2 - found > 0.6 * fall:
                damping = max(damping / 5, _LEAST_DAMPING)
            elif chi2 - found < 0.2 * fall:
                damping = max(2 * damping, 0.1 * fall / length**2)
            chi2 = found
            for place in range(len(theta)):
                theta[place] = trial[place]
            _linearise(scene, problem, work, theta, n)
        elif count == 0:
            return math.nan, False
        else:  # to about the curvature along the failed step, which halves it
            damping = max(4 * damping, 0.5 * fall / length**2)
        for _ in range(40):
            fall, length = _propose(work, n, damping)
            if length > _LONGEST_STEP or fall < 0:
                damping = max(3 * damping, 0.2 * fall / length**2)
            elif fall < effort.precision and improved and damping > 1:
                damping, improved = 1.0, False
            else:
                break
        if not fall >= effort.precision:
            return chi2, True
        if count >= 3 and improved and chi2 - _OPTIMISM * fall > effort.target + 1:
            break
        for place in range(len(theta)):
            trial[place] = theta[place]
            if 0 <= problem.slot[place] < n:
                state, step = work.state[problem.slot[place]], work.step[problem.slot[place]]
                if state["knee"] > 0:
                    step = math.log10(max(1 + (10**step - 1) * state["chain"], 1e-30))
                moved = theta[place] + step
                trial[place] = min(max(moved, problem.limits[place, LOWER]), problem.limits[place, UPPER])
    return chi2, False


@helper
def factorise(problem: Problem, work: Workspace, n: int, factor: np.ndarray, at: int) -> None:
    """The Cholesky factor of the curvature at the solution.

    The bounds act as a very weak prior, so a parameter that the data say nothing of gets an error as wide as
    its range, and the matrix is never singular.
    """
    for i in range(n):
        for j in range(i + 1):
            factor[at + i * n + j] = work.curvature[i * n + j]
        owner = work.state[i]["owner"]
        factor[at + i * n + i] += (problem.limits[owner, UPPER] - problem.limits[owner, LOWER]) ** -2
    cholesky(factor, at, n)


@helper
def invert(problem: Problem, work: Workspace, n: int) -> None:
    """Fill ``work.covariance`` from the curvature at the solution."""
    factorise(problem, work, n, work.factor, np.int64(0))
    for i in range(n):
        row = work.covariance[i * n :]
        for j in range(n):
            row[j] = 1.0 if i == j else 0.0
        substitute(work.factor, row, n)
