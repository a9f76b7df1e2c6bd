"""Moving several blended clouds at once, in steps shaped by the curvature of χ².

The data fix a blend's profile far better than its clouds, so the posterior is a narrow valley, along which one cloud
at a time can only creep. These are Langevin steps in the Gauss-Newton metric (Girolami & Calderhead 2011), damped
since the valley bends. They run in v, ln b, the logit of the share of heat, and log N.
"""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.likelihood import FIXED, Problem, Workspace, evaluate
from hpcvp.fitting.sampling.proposals import State, attention, copy_row
from hpcvp.fitting.solver import cholesky, substitute
from hpcvp.jit import helper, inlined
from hpcvp.physics.scene import ABSENT, ALPHA, COLUMN, THERMAL, B, Scene, V

#: No block has more clouds than this.
MOST_CLOUDS = 8


class Blocks(NamedTuple):
    """The places around which clouds are moved together, and working space. Planes 0 and 1 are a step's two ends."""

    scene: Scene
    problem: Problem  # whose ``spans`` are those of all places, end to end
    work: Workspace
    places: np.ndarray  # rows of (v, half width, first span, stop, 1 if Δα/α moves too)
    theta: np.ndarray
    all_rows: np.ndarray  # a view of the clouds in ``theta``
    members: np.ndarray
    rows: np.ndarray  # the members as they are, and as they would be
    values: np.ndarray
    pulls: np.ndarray  # the Newton step
    factors: np.ndarray  # of the metric


@inlined
def membership(state: State, place: np.ndarray, row: np.ndarray) -> float:
    """The chance that a cloud joins the block at a place."""
    return 0.98 * attention(state, row) / (1 + ((row[V] - place[0]) / place[1]) ** 4)


@helper
def choose_block(rng: np.random.Generator, state: State, blocks: Blocks, place: np.ndarray) -> tuple[int, int]:
    """Fill ``members``, ``theta`` and the slots. Returns the numbers of clouds and parameters; 0 for too many."""
    head, stride, slot, count = len(state.head), state.rows.shape[1], blocks.problem.slot, 0
    copy_row(state.head, blocks.theta)
    slot[ALPHA], n = (0, 1) if place[4] else (FIXED, 0)
    blocks.values[0, 0] = state.head[ALPHA]
    for cloud in range(state.counts[0] + state.counts[1]):
        row, at = state.rows[cloud], head + cloud * stride
        copy_row(row, blocks.theta[at:])
        joins = cloud < state.counts[law.METAL] and rng.random() < membership(state, place, row)
        if joins and count == MOST_CLOUDS:
            return 0, 0
        for entry in range(stride):
            is_free = (
                row[entry] > ABSENT
                if entry >= COLUMN
                else entry != THERMAL or state.population[law.METAL, law.COLD] > 0
            )
            slot[at + entry] = n if joins and is_free else FIXED
            n += joins and is_free
        if joins:
            blocks.members[count] = cloud
            count += 1
    return count, n


@helper
def linearise(
    state: State, blocks: Blocks, place: np.ndarray, count: int, n: int, end: int, damping: float, tolerance: float
) -> None:
    """Fill one end's values, pulls and factor, from its rows."""
    head, stride, problem, work = len(state.head), state.rows.shape[1], blocks.problem, blocks.work
    for number in range(count):
        copy_row(blocks.rows[end * count + number], blocks.all_rows[blocks.members[number]])
    if place[4]:
        blocks.theta[ALPHA] = blocks.values[end, 0]
    spans, theta = (
        problem.spans[int(place[2]) : int(place[3])],
        blocks.theta[: head + (state.counts[0] + state.counts[1]) * stride],
    )
    evaluate(
        blocks.scene,
        Problem(problem.flux, problem.weight, spans, problem.slot, problem.limits, state.population),
        work,
        theta,
        n,
        tolerance,
    )
    factor, chain = blocks.factors[end], work.step
    if place[4]:
        chain[0], blocks.pulls[end, 0], factor[0] = 1.0, work.gradient[0], work.normal[0] + 1e-4
    for number in range(count):
        row = blocks.rows[end * count + number]
        for entry in range(stride):
            i = problem.slot[head + blocks.members[number] * stride + entry]
            if i >= 0:
                chain[i], blocks.values[end, i] = (row[B], math.log(row[B])) if entry == B else (1.0, row[entry])
                if entry == THERMAL:
                    chain[i], blocks.values[end, i] = row[THERMAL] * (1 - row[THERMAL]), law.logit(row[THERMAL])
                blocks.pulls[end, i] = work.gradient[i] * chain[i]
                for j in range(i + 1):
                    factor[i * n + j] = work.normal[i * n + j] * chain[i] * chain[j]
                # A step of 1 in ln b is worth one of b in v, and of about 1 dex in a column.
                factor[i * n + i] += damping * (1 / row[B] ** 2 if entry == V else 0.2 if entry == THERMAL else 1.0)
    cholesky(factor, 0, n)
    substitute(factor, blocks.pulls[end], n)


@helper
def step(rng: np.random.Generator, state: State, blocks: Blocks, count: int, n: int, size: float) -> None:
    """Fill the far end's values and rows. ``size`` is the step in σ, up to 1."""
    factor, noise, stride = blocks.factors[0], blocks.values[1], state.rows.shape[1]
    for i in range(n):
        noise[i] = size * rng.standard_normal()
    for i in range(n - 1, -1, -1):
        noise[i] /= factor[i * n + i]
        for k in range(i):
            noise[k] -= factor[i * n + k] * noise[i]
    for i in range(n):
        noise[i] += blocks.values[0, i] + (1 - math.sqrt(1 - size * size)) * blocks.pulls[0, i]
    for number in range(count):
        row = blocks.rows[count + number]
        copy_row(blocks.rows[number], row)
        for entry in range(stride):
            i = blocks.problem.slot[len(state.head) + blocks.members[number] * stride + entry]
            if i >= 0:
                value = noise[i]
                row[entry] = math.exp(value) if entry == B else law.logistic(value) if entry == THERMAL else value


@helper
def log_step_density(blocks: Blocks, n: int, start: int, size: float) -> float:
    """Of the step from the end ``start`` to the other, up to a constant."""
    factor, noise, density = blocks.factors[start], blocks.work.step, 0.0
    for i in range(n):
        noise[i] = 0
    for i in range(n):
        away = (
            blocks.values[1 - start, i]
            - blocks.values[start, i]
            - (1 - math.sqrt(1 - size * size)) * blocks.pulls[start, i]
        )
        density += math.log(factor[i * n + i])
        for k in range(i + 1):
            noise[k] += factor[i * n + k] * away
    for i in range(n):
        density -= 0.5 * (noise[i] / size) ** 2
    return density
