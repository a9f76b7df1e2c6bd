"""The moves of the sampler. Their sizes and their mix set how fast it converges, and not what it converges to.

Each writes the clouds that leave, and then those that arrive, into ``state.change``, and returns a ``Proposal``.
"""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.population import INTERLOPER, METAL
from hpcvp.jit import helper, inlined
from hpcvp.physics.forward import LN10
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V

ONE_COLUMN, ALL_COLUMNS, VELOCITY, WIDTH, RIDGE, FLANK, HEAT, TRANSFER = range(8)
PAIR, SPLIT, MERGE, BIRTH, DEATH, NEW_LINE, LOST_LINE, DISOWN, IDENTIFY = range(8, 17)
#: How often each is tried. A move and its reverse must be equal. Those from PAIR on can change the number of clouds.
MIX = (30, 5, 4, 2, 10, 6, 3, 20, 10, 11, 11, 4, 4, 1, 1, 1, 1)
ION = np.dtype([(name, np.float64) for name in ("opacity", "weakest", "sensitivity")])


class State(NamedTuple):
    """One chain's model, with what its moves need to know of the data."""

    head: np.ndarray
    rows: np.ndarray  # metal clouds, then interlopers, then room
    counts: np.ndarray  # of each kind
    population: np.ndarray
    change: np.ndarray  # room for four rows, and two of scratch
    sampled: np.ndarray  # the ions that clouds have
    ions: np.ndarray  # ION; a weak line of area τ₀·b and width w has S/N sensitivity·area/√w
    lines: np.ndarray  # rows of (ion, position, opacity)
    windows: np.ndarray  # rows of (low, high): where interlopers may lie
    sigma: float
    strong: float  # the log N from which a cloud gets full attention


class Proposal(NamedTuple):
    """The numbers of the clouds that leave, or −1; how many arrive; and ln of the Hastings ratio and the Jacobian."""

    first: int
    second: int
    arriving: int
    log_ratio: float


@inlined
def copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for place in range(len(source)):
        target[place] = source[place]


@inlined
def _pick(rng: np.random.Generator, count: int) -> int:
    return int(rng.random() * count)


@inlined
def attention(state: State, row: np.ndarray) -> float:
    """The chance that a move goes ahead on this cloud. Strong clouds carry the totals, and are the slowest to mix."""
    return 0.15 + 0.85 / (1 + math.exp(1.5 * (state.strong - row[COLUMN]))) if row[COLUMN] > ABSENT else 0.3


@inlined
def _log_normal(value: float, scale: float) -> float:
    return -0.5 * (value / scale) ** 2 - math.log(scale * math.sqrt(2 * math.pi))


@inlined
def _step_size(state: State, row: np.ndarray, move: int, ion: int, boldness: float) -> float:
    """``boldness`` times the error that a parameter would have if its cloud stood alone, but within the prior's."""
    width, squares = math.sqrt(row[B] ** 2 + 2 * state.sigma**2), 1e-12
    for each in range(ion if move == ONE_COLUMN else 0, ion + 1 if move == ONE_COLUMN else len(state.ions)):
        if row[COLUMN + each] > ABSENT:
            area = math.exp(LN10 * row[COLUMN + each]) * state.ions[each]["opacity"]
            squares += (state.ions[each]["sensitivity"] * area / (1 + area / row[B])) ** 2 / width
    size = boldness / math.sqrt(squares)
    if move == VELOCITY:
        return width / (1 / size + 0.5)
    if move <= ALL_COLUMNS:
        return 1 / (1 / size + 0.6)
    return 1 / ((row[B] / width) ** 2 / size + 1.5)


@helper
def walk(rng: np.random.Generator, state: State, move: int) -> Proposal:
    """Change one cloud."""
    cloud, old, new = _pick(rng, state.counts[METAL] + state.counts[INTERLOPER]), state.change[0], state.change[1]
    if rng.random() > attention(state, state.rows[cloud]):
        return Proposal(-1, -1, 0, -math.inf)
    copy_row(state.rows[cloud], old)
    copy_row(old, new)
    is_metal, chance = cloud < state.counts[METAL], 1 - rng.random()
    ion = state.sampled[_pick(rng, len(state.sampled))] if is_metal else len(state.ions) - 1
    if old[COLUMN + ion] <= ABSENT or (move == HEAT and not (is_metal and state.population[METAL, law.COLD] > 0)):
        return Proposal(-1, -1, 0, -math.inf)
    boldness = 1.3 / (chance * math.sqrt(chance))  # with a long tail, for clouds that others hide
    size = _step_size(state, old, move, ion, boldness)
    step, log_ratio = size * rng.standard_normal(), 0.0
    if move == ONE_COLUMN:
        new[COLUMN + ion] += step / LN10
    elif move == VELOCITY:
        new[V] += step
    elif move == HEAT:
        new[THERMAL] = law.logistic(law.logit(old[THERMAL]) + 2.5 * rng.standard_normal() * rng.random() ** 2)
    elif move != ALL_COLUMNS:
        new[B] *= math.exp(step)
    blend = rng.random()
    for each in range(len(state.ions)):
        if old[COLUMN + each] > ABSENT and move == ALL_COLUMNS:
            new[COLUMN + each] += step / LN10
        elif old[COLUMN + each] > ABSENT and move == RIDGE:
            # Keep the equivalent width b·√(2 ln(1 + πτ²/2)) of a line between the ion's strongest and its weakest.
            own = state.ions[each]
            tau = (
                math.exp(LN10 * old[COLUMN + each])
                * own["weakest"]
                * (own["opacity"] / own["weakest"]) ** blend
                / old[B]
            )
            before = 0.5 * math.pi * tau * tau
            growth = math.log1p(before) * (old[B] / new[B]) ** 2
            if not 0 < growth < 60:
                return Proposal(-1, -1, 0, -math.inf)
            after = math.expm1(growth)
            new[COLUMN + each] += (step + 0.5 * math.log(after / before)) / LN10
            log_ratio += math.log(before * (1 + after) / (after * (1 + before))) - 2 * step
    if move == FLANK:
        # Keep τ and its slope at the place in one flank where an ion's strongest line has a chosen τ. In a black core
        # that is all that the data see of a cloud.
        x2 = LN10 * old[COLUMN + ion] + math.log(state.ions[ion]["opacity"] / old[B]) + 3.5 * blend - 1
        if x2 <= 0:
            return Proposal(-1, -1, 0, -math.inf)
        growth = math.expm1(2 * step)
        for each in range(len(state.ions)):
            new[COLUMN + each] += (x2 * growth + step) / LN10 * (old[COLUMN + each] > ABSENT)
        new[V] += math.sqrt(x2) * old[B] * growth * (1 if rng.random() < 0.5 else -1)
        log_ratio += 2 * step
    if move != VELOCITY and move != HEAT:
        back = _step_size(state, new, move, ion, boldness)
        log_ratio += 0.5 * step * step * (1 / size**2 - 1 / back**2) + math.log(size / back)
    return Proposal(cloud, -1, 1, log_ratio + math.log(attention(state, new) / attention(state, old)))


@inlined
def _nearness(one: np.ndarray, other: np.ndarray) -> float:
    return 1 / (1 + ((one[V] - other[V]) / (one[B] + other[B])) ** 2) ** 2


@inlined
def _nearness_of_rest(state: State, row: np.ndarray, first: int, second: int) -> float:
    summed = 0.0
    for cloud in range(state.counts[METAL]):
        if cloud != first and cloud != second:
            summed += _nearness(row, state.rows[cloud])
    return summed


@inlined
def _chance_of_pair(state: State, one: np.ndarray, other: np.ndarray, first: int, second: int) -> float:
    """That ``one`` is taken up with ``other`` as its partner, in place of the clouds with these numbers."""
    near = _nearness(one, other)
    return attention(state, one) * near / (near + _nearness_of_rest(state, one, first, second))


@helper
def _choose_pair(rng: np.random.Generator, state: State) -> tuple[int, int, float]:
    """Two metal clouds, likelier the closer they are, copied to ``change``; and their ``_chance_of_pair``."""
    first, second = _pick(rng, state.counts[METAL]), -1
    if state.counts[METAL] < 2 or rng.random() > attention(state, state.rows[first]):
        return -1, -1, 0.0
    summed = _nearness_of_rest(state, state.rows[first], first, first)
    left = rng.random() * summed
    for cloud in range(state.counts[METAL]):
        if cloud != first and left >= 0:
            second, left = cloud, left - _nearness(state.rows[first], state.rows[cloud])
    copy_row(state.rows[first], state.change[0])
    copy_row(state.rows[second], state.change[1])
    return first, second, attention(state, state.change[0]) * _nearness(state.change[0], state.change[1]) / summed


@helper
def _join(one: np.ndarray, other: np.ndarray, guide: int, merged: np.ndarray, apart: np.ndarray) -> float:
    """A pair as the one cloud with its columns, centre and spread, and its differences in the densities' terms.

    The centre and the spread are weighted by the column at the place ``guide``. Returns the Jacobian of the way back.
    """
    copy_row(one, merged)
    for place in range(COLUMN, len(one)):
        apart[place] = LN10 * (one[place] - other[place])
        if one[place] > ABSENT:
            merged[place] += math.log(1 + math.exp(-apart[place])) / LN10
    apart[V], apart[B] = one[V] - other[V], math.log(one[B] / other[B])
    share = 1 / (1 + math.exp(-apart[guide]))
    own = share * one[B] ** 2 + (1 - share) * other[B] ** 2
    merged[V], apart[THERMAL] = other[V] + share * apart[V], 0
    if 0 < one[THERMAL] < 1:
        apart[THERMAL] = law.logit(one[THERMAL]) - law.logit(other[THERMAL])
        merged[THERMAL] = law.logistic(law.logit(other[THERMAL]) + share * apart[THERMAL])
    merged[B] = math.sqrt(own + 2 * share * (1 - share) * apart[V] ** 2)
    return merged[B] ** 2 / own


@helper
def _part(merged: np.ndarray, apart: np.ndarray, guide: int, one: np.ndarray, other: np.ndarray) -> float:
    """The reverse of ``_join``. Returns the Jacobian, or 0 if there is no such pair."""
    share = 1 / (1 + math.exp(-apart[guide]))
    own = merged[B] ** 2 - 2 * share * (1 - share) * apart[V] ** 2
    if own <= 0:
        return 0.0
    for place in range(COLUMN, len(one)):
        one[place] = other[place] = ABSENT
        if merged[place] > ABSENT:
            one[place] = merged[place] - math.log(1 + math.exp(-apart[place])) / LN10
            other[place] = one[place] - apart[place] / LN10
    one[V], other[V] = merged[V] + (1 - share) * apart[V], merged[V] - share * apart[V]
    one[THERMAL] = other[THERMAL] = merged[THERMAL]
    if 0 < merged[THERMAL] < 1:
        one[THERMAL] = law.logistic(law.logit(merged[THERMAL]) + (1 - share) * apart[THERMAL])
        other[THERMAL] = law.logistic(law.logit(merged[THERMAL]) - share * apart[THERMAL])
    ratio = math.exp(apart[B])
    other[B] = math.sqrt(own / (share * ratio * ratio + 1 - share))
    one[B] = ratio * other[B]
    return merged[B] ** 2 / own


@helper
def _differences(rng: np.random.Generator, state: State, b: float, guide: int, apart: np.ndarray, draw: bool) -> float:
    """ln of the density with which a split gives the differences ``apart``; with ``draw``, of new ones."""
    size, unlike = 0.25 + rng.random(), 0.2 + rng.random()
    if draw:
        apart[guide] = 1.8 * rng.standard_normal()
    density = _log_normal(apart[guide], 1.8)
    for place in range(COLUMN + len(state.ions) - 1):
        centre, scale = 0.0, size * b if place == V else 0.5 * unlike if place == B else 1.7
        if place >= COLUMN:
            centre, scale = apart[guide], unlike
        if (
            state.rows[0, place] <= ABSENT
            and place >= COLUMN
            or place == THERMAL
            and state.population[METAL, law.COLD] == 0
        ):
            apart[place] = 0
        elif place != guide:
            if draw:
                apart[place] = centre + scale * rng.standard_normal()
            density += _log_normal(apart[place] - centre, scale)
    return density


@helper
def split(rng: np.random.Generator, state: State) -> Proposal:
    cloud, change = _pick(rng, state.counts[METAL]), state.change
    heeded = attention(state, state.rows[cloud])
    if rng.random() > heeded:
        return Proposal(-1, -1, 0, -math.inf)
    guide = COLUMN + state.sampled[_pick(rng, len(state.sampled))]
    copy_row(state.rows[cloud], change[0])
    density = _differences(rng, state, change[0, B], guide, change[4], True)
    jacobian = _part(change[0], change[4], guide, change[1], change[2])
    if jacobian == 0:
        return Proposal(-1, -1, 0, -math.inf)
    chance = _chance_of_pair(state, change[1], change[2], cloud, cloud)
    return Proposal(cloud, -1, 2, math.log(state.counts[METAL] * chance * jacobian / heeded) - density)


@helper
def change_pair(rng: np.random.Generator, state: State, move: int) -> Proposal:
    """Merge two neighbours; pass column of one ion between them; or reshape them, keeping what ``_join`` keeps."""
    (first, second, chance), change = _choose_pair(rng, state), state.change
    if first < 0:
        return Proposal(-1, -1, 0, -math.inf)
    merged, apart, size = change[5], change[4], math.exp(-4 * rng.random())
    place = COLUMN + state.sampled[_pick(rng, len(state.sampled))]
    if move == TRANSFER:
        if min(change[0, place], change[1, place]) <= ABSENT:
            return Proposal(-1, -1, 0, -math.inf)
        copy_row(change[0], change[2])
        copy_row(change[1], change[3])
        before = LN10 * (change[0, place] - change[1, place])
        after = before + 3 * size * rng.standard_normal()
        change[2, place] += math.log((1 + math.exp(-before)) / (1 + math.exp(-after))) / LN10
        change[3, place] = change[2, place] - after / LN10
        return Proposal(first, second, 2, math.log(attention(state, change[2]) / attention(state, change[0])))
    jacobian = _join(change[0], change[1], place, merged, apart)
    if move == MERGE:
        copy_row(merged, change[2])
        density = _differences(rng, state, merged[B], place, apart, False)
        return Proposal(
            first,
            second,
            1,
            density - math.log((state.counts[METAL] - 1) * chance * jacobian / attention(state, merged)),
        )
    apart[V] += size * merged[B] * rng.standard_normal() * rng.random()
    apart[B] += size * rng.standard_normal() * rng.random()
    step = 3 * size * rng.standard_normal() * rng.random()
    for entry in range(COLUMN, len(apart)):
        apart[entry] += step
    after = _part(merged, apart, place, change[2], change[3])
    if after == 0:
        return Proposal(-1, -1, 0, -math.inf)
    chosen = _chance_of_pair(state, change[2], change[3], first, second)
    return Proposal(first, second, 2, math.log(after * chosen / (jacobian * chance)))


@helper
def birth_or_death(rng: np.random.Generator, state: State, kind: int, is_birth: bool) -> Proposal:
    """A cloud is born from the prior or, half of the time, with a column near the limit of detection."""
    own, row, count, cloud = state.population[kind], state.change[0], state.counts[kind], -1
    ion = 0 if kind == METAL else len(state.ions) - 1
    faint = min(-math.log(state.ions[ion]["sensitivity"] * state.ions[ion]["opacity"]), own[law.KNEE])
    knee, length = faint if rng.random() < 0.5 else own[law.KNEE], 0.0
    for window in state.windows:
        length += window[1] - window[0]
    if is_birth:
        for place in range(len(row)):
            row[place] = state.rows[0, place] if kind == METAL else ABSENT * (place >= COLUMN)
        row[B] = math.exp(law.draw_student(rng, own[law.B_MEDIAN], own[law.B_SPREAD]))
        row[COLUMN + ion] = law.draw_column(rng, knee)
        if kind == METAL:
            row[V] = law.draw_velocity(rng, own)
            law.draw_companions(rng, own, row)
        else:
            along = rng.random() * length
            for window in state.windows:
                if along >= 0:
                    row[V], along = window[0] + along, along - (window[1] - window[0])
    elif count <= (kind == METAL):
        return Proposal(-1, -1, 0, -math.inf)
    else:
        cloud = _pick(rng, count) + state.counts[METAL] * (kind == INTERLOPER)
        copy_row(state.rows[cloud], row)
    density = law.log_density(state.population, row) - math.log(own[law.RATE] * law.steepening(own, row[COLUMN + ion]))
    density += law.log_column_density(row[COLUMN + ion], knee) - law.log_column_density(
        row[COLUMN + ion], own[law.KNEE]
    )
    if kind == INTERLOPER:
        density += math.log((count + is_birth) / length)
    return Proposal(cloud, -1, int(is_birth), -density if is_birth else density)


@helper
def change_owner(rng: np.random.Generator, state: State, to_metal: bool) -> Proposal:
    """An interloper becomes one line of a cloud, whose other ions are drawn from the prior; or the reverse."""
    metals, lines, own = state.counts[METAL], state.counts[INTERLOPER], state.population[METAL]
    if lines == 0 if to_metal else metals == 1:
        return Proposal(-1, -1, 0, -math.inf)
    cloud = metals + _pick(rng, lines) if to_metal else _pick(rng, metals)
    old, new, line = state.change[0], state.change[1], state.lines[_pick(rng, len(state.lines))]
    copy_row(state.rows[cloud], old)
    place, last = COLUMN + int(line[0]), len(old) - 1
    gap = math.log10(line[2] / state.ions[len(state.ions) - 1]["opacity"])
    for entry in range(len(new)):
        new[entry] = state.rows[0, entry] if to_metal else ABSENT * (entry >= COLUMN)
    new[V], new[B] = old[V] + (-line[1] if to_metal else line[1]), old[B]
    if not to_metal:
        new[last] = old[place] + gap
        return Proposal(cloud, -1, 1, math.log(law.companion_density(own, old) / (lines + 1) + 1e-300))
    law.draw_companions(rng, own, new)
    lift = old[last] - gap - new[place]
    for ion in state.sampled:
        new[COLUMN + ion] += lift
    return Proposal(cloud, -1, 1, math.log(lines / (law.companion_density(own, new) + 1e-300)))
