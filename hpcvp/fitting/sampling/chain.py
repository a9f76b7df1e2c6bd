"""One Markov chain over whole models: clouds, interlopers, their population, the calibration and the noise."""

import math
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.likelihood import LOWER, STIFFNESS, UPPER, continuum
from hpcvp.fitting.population import INTERLOPER, METAL
from hpcvp.fitting.sampling import blocks as block
from hpcvp.fitting.sampling import proposals
from hpcvp.fitting.sampling.blocks import Blocks
from hpcvp.fitting.sampling.canvas import CURRENT, Canvas, redraw, settle
from hpcvp.fitting.sampling.proposals import Proposal, State, copy_row
from hpcvp.jit import helper, inlined, kernel
from hpcvp.physics.forward import LN10
from hpcvp.physics.lanes import WIDTH, leading, load, store, total, zeros
from hpcvp.physics.scene import ABSENT, ALPHA, COLUMN, CONTINUUM, PER_SEGMENT, THERMAL, ZERO, B, V

_EVERY_ION = -1


class Setting(NamedTuple):
    """What all of an absorber's chains share."""

    flux: np.ndarray
    weight: np.ndarray
    abscissa: np.ndarray
    hyperprior: np.ndarray
    cloud_limits: np.ndarray
    head_limits: np.ndarray
    head_slots: np.ndarray
    precision_exponent: float
    shifts: np.ndarray  # for Δα/α and each file's shift: its slot, its σ, and how far the clouds' v follow it
    moves: np.ndarray  # each move as often as it is to be tried
    blocks_per_move: float
    spare_rows: np.ndarray
    spare_head: np.ndarray
    spare_law: np.ndarray


@inlined
def _is_allowed(setting: Setting, state: State, row: np.ndarray) -> bool:
    limits = setting.cloud_limits[law.kind_of(row)]
    for place in range(len(row)):
        if not (
            limits[place, LOWER] <= row[place] <= limits[place, UPPER] or (place >= COLUMN and row[place] == ABSENT)
        ):
            return False
    inside = law.kind_of(row) == METAL
    if inside and state.population[METAL, law.COLD] > 0 and not 0 < row[THERMAL] < 1:
        return False
    for window in state.windows:
        inside |= window[0] <= row[V] <= window[1]
    return inside


@inlined
def _remove(state: State, cloud: int) -> None:
    metals = state.counts[METAL]
    last, kind = metals + state.counts[INTERLOPER] - 1, METAL if cloud < metals else INTERLOPER
    if kind == METAL:
        copy_row(state.rows[metals - 1], state.rows[cloud])
    copy_row(state.rows[last], state.rows[metals - 1 if kind == METAL else cloud])
    state.counts[kind] -= 1


@inlined
def _insert(state: State, row: np.ndarray) -> None:
    metals, kind = state.counts[METAL], law.kind_of(row)
    end = metals + state.counts[INTERLOPER]
    if kind == METAL:
        copy_row(state.rows[metals], state.rows[end])
    copy_row(row, state.rows[metals if kind == METAL else end])
    state.counts[kind] += 1


@inlined
def _propose(rng: np.random.Generator, state: State, move: int) -> Proposal:
    if move < proposals.TRANSFER:
        return proposals.walk(rng, state, move)
    if move == proposals.SPLIT:
        return proposals.split(rng, state)
    if move <= proposals.MERGE:
        return proposals.change_pair(rng, state, move)
    if move <= proposals.LOST_LINE:
        kind = METAL if move <= proposals.DEATH else INTERLOPER
        return proposals.birth_or_death(rng, state, kind, move == proposals.BIRTH or move == proposals.NEW_LINE)  # noqa: PLR1714
    return proposals.change_owner(rng, state, move == proposals.IDENTIFY)


@inlined
def _move_clouds(rng: np.random.Generator, setting: Setting, state: State, canvas: Canvas, heat: float) -> None:
    """One Metropolis-Hastings step, with the likelihood at the temperature ``heat``."""
    move = setting.moves[int(rng.random() * len(setting.moves))]
    canvas.work[0] += 10  # what proposing costs
    first, second, arriving, log_ratio = _propose(rng, state, move)
    leaving, change = (first >= 0) + (second >= 0), state.change
    if not log_ratio > -math.inf or state.counts[0] + state.counts[1] + arriving - leaving > len(state.rows):
        return
    for number in range(leaving, leaving + arriving):
        if not _is_allowed(setting, state, change[number]):
            return
    ions, has_moved = 0, leaving != arriving
    for number in range(leaving + arriving):
        log_ratio += law.log_density(state.population, change[number]) * (-1 if number < leaving else 1)
    for number in range(min(leaving, arriving)):
        for place in (V, B, THERMAL):
            has_moved |= change[number, place] != change[leaving + number, place]
    for ion in range(len(state.ions)):
        for number in range(leaving + arriving if has_moved else leaving):
            if change[number, COLUMN + ion] != (ABSENT if has_moved else change[leaving + number, COLUMN + ion]):
                ions |= 1 << ion
    even = 2 * heat * log_ratio
    rise, dirty = redraw(canvas, state.head, change[: leaving + arriving], leaving, ions, even, heat == 1)
    accepted = rise < even - 2 * heat * math.log(1 - rng.random())
    settle(canvas, dirty, accepted)
    if accepted:
        for cloud in (max(first, second), min(first, second)):
            if cloud >= 0:
                _remove(state, cloud)
        for number in range(leaving, leaving + arriving):
            _insert(state, change[number])


@helper
def _move_block(rng: np.random.Generator, setting: Setting, state: State, canvas: Canvas, blocks: Blocks) -> None:
    """A few steps of the clouds around one place."""
    place, rows = blocks.places[int(rng.random() * len(blocks.places))], blocks.rows
    count, n = block.choose_block(rng, state, blocks, place)
    if count == 0:
        return
    damping, size = 100 ** rng.random(), 0.9  # between a fifth and two thirds of such steps are accepted
    for number in range(count):
        copy_row(state.rows[blocks.members[number]], rows[number])
    # The metric only shapes the steps, so a rough model serves for it.
    block.linearise(state, blocks, place, count, n, np.int64(0), damping, 10 * canvas.tolerance)
    for _ in range(8):
        block.step(rng, state, blocks, count, n, size)
        log_ratio = -math.inf if place[4] and abs(blocks.values[1, 0]) > setting.head_limits[ALPHA, UPPER] else 0.0
        for number in range(count):
            old, new = rows[number], rows[count + number]
            log_ratio += math.log(block.membership(state, place, new) / block.membership(state, place, old))
            log_ratio += law.log_density(state.population, new) - law.log_density(state.population, old)
            log_ratio = log_ratio if _is_allowed(setting, state, new) else -math.inf
        if not log_ratio > -math.inf:
            continue
        block.linearise(state, blocks, place, count, n, np.int64(1), damping, 10 * canvas.tolerance)
        log_ratio += block.log_step_density(blocks, n, np.int64(1), size) - block.log_step_density(
            blocks, n, np.int64(0), size
        )
        changed, leaving = (
            (blocks.all_rows[: state.counts[0] + state.counts[1]], -1) if place[4] else (rows[: 2 * count], count)
        )
        rise, dirty = redraw(canvas, blocks.theta, changed, leaving, np.int64(_EVERY_ION), math.nan, n > 0)
        accepted = rise < 2 * (log_ratio - math.log(1 - rng.random()))
        settle(canvas, dirty, accepted)
        if accepted:
            state.head[ALPHA] = blocks.theta[ALPHA]
            for number in range(count):
                copy_row(rows[count + number], rows[number])
                copy_row(rows[number], state.rows[blocks.members[number]])
            copy_row(blocks.values[1, :n], blocks.values[0])
            copy_row(blocks.pulls[1, :n], blocks.pulls[0])
            copy_row(blocks.factors[1, : n * n], blocks.factors[0])


@helper
def _log_prior(setting: Setting, population: np.ndarray, rows: np.ndarray, head: np.ndarray) -> float:
    density = 0.0
    for row in rows:
        density += law.log_density(population, row)
    for place in range(len(setting.hyperprior)):
        (centre, spread, is_log), value = setting.hyperprior[place], population[METAL, place]
        if spread > 0:
            density -= 0.5 * ((math.log(value / centre) if is_log else value - centre) / spread) ** 2
    for place in range(len(head)):
        density -= 0.5 * setting.head_limits[place, STIFFNESS] * head[place] ** 2
    return density


@helper
def _move_population(rng: np.random.Generator, setting: Setting, state: State) -> None:
    rows, own = state.rows[: state.counts[METAL]], state.population[METAL]
    density = _log_prior(setting, state.population, rows, state.head)
    for place in range(len(setting.hyperprior)):
        spread, before = setting.hyperprior[place, 1], own[place]
        if spread > 0:
            step = 2 * spread * rng.standard_normal() / len(rows) ** rng.random()
            own[place] = before * math.exp(step) if setting.hyperprior[place, 2] else before + step
            norms = own[law.V_NORM], own[law.N_NORM]
            if place in (law.KNEE, law.TOP):
                law.normalise_columns(own)
            elif place in (law.V_CENTRE, law.V_SPREAD):
                law.normalise_velocities(own)
            found = _log_prior(setting, state.population, rows, state.head)
            if found - density > math.log(1 - rng.random()):
                density = found
            else:
                own[place], own[law.V_NORM], own[law.N_NORM] = before, norms[0], norms[1]


@helper
def _move_all(
    rng: np.random.Generator, setting: Setting, state: State, canvas: Canvas, which: int, heat: float
) -> None:
    """Change every cloud at once: with one of the ``shifts``; or in heat or in one ion's column, with their law."""
    count, head, population = state.counts[METAL] + state.counts[INTERLOPER], setting.spare_head, setting.spare_law
    rows, own, step = setting.spare_rows[:count], population[METAL], rng.standard_normal()
    for cloud in range(count):
        copy_row(state.rows[cloud], rows[cloud])
    for kind in range(2):
        copy_row(state.population[kind], population[kind])
    copy_row(state.head, head)
    ions = np.int64(_EVERY_ION)
    if which < len(setting.shifts):
        slot, size, following = setting.shifts[which]
        for place in range(len(head)):
            head[place] += 2.4 * size * step * (setting.head_slots[place] == slot)
            if not setting.head_limits[place, LOWER] <= head[place] <= setting.head_limits[place, UPPER]:
                return
        for cloud in range(state.counts[METAL]):
            rows[cloud, V] += 2.4 * size * step * following
    elif which == len(setting.shifts) + len(state.sampled):
        size = rng.random()
        own[law.COLD] *= math.exp(-step * size)
        for cloud in range(state.counts[METAL]):
            rows[cloud, THERMAL] = law.logistic(law.logit(rows[cloud, THERMAL]) + step * size)
    else:
        ion, step = state.sampled[which - len(setting.shifts)], step * math.exp(-4 * rng.random())
        ions = 1 << ion
        for cloud in range(state.counts[METAL]):
            rows[cloud, COLUMN + ion] += step / LN10 * (rows[cloud, COLUMN + ion] > ABSENT)
        own[law.KNEE] += step * (ion == 0)
        own[law.TOP] += step * (ion == 0)
        for other in state.sampled:
            if other > 0:
                own[law.RATIO + 2 * (other - 1)] += step * ((other == ion) - (ion == 0))
    for row in rows:
        if not _is_allowed(setting, state, row):
            return
    gain = _log_prior(setting, population, rows, head) - _log_prior(
        setting, state.population, state.rows[:count], state.head
    )
    rise, dirty = redraw(canvas, head, rows, np.int64(-1), ions, 2 * heat * gain, heat == 1)
    accepted = rise < 2 * heat * (gain - math.log(1 - rng.random()))
    settle(canvas, dirty, accepted)
    if accepted:
        for cloud in range(count):
            copy_row(rows[cloud], state.rows[cloud])
        copy_row(own, state.population[METAL])
        copy_row(head, state.head)


@helper
def _weigh(
    setting: Setting, head: np.ndarray, canvas: Canvas, segment: np.void, place: int
) -> tuple[float, float, float]:
    """Bring a segment's offsets and gains up to date.

    Returns its χ², and the pull and the stiffness of its zero level or continuum term at ``place``.
    """
    at, scale = 1 + PER_SEGMENT * segment["index"], math.sqrt(segment["precision"])
    squares, pull, stiffness, contrast = zeros(), zeros(), zeros(), 1 - head[at + ZERO]
    for pixel in range(segment["first"], segment["stop"], WIDTH):
        x, depth = load(setting.abscissa, pixel), load(canvas.depth, CURRENT + pixel)
        weight, level = leading(load(setting.weight, pixel), segment["stop"] - pixel) * scale, continuum(head, at, x)
        offset, gain = (load(setting.flux, pixel) - level) * weight, level * weight * contrast
        for values, new in ((canvas.offset, offset), (canvas.gain, gain)):  # keeping those of the next segment
            old = load(values, pixel)
            store(values, pixel, old - leading(old, segment["stop"] - pixel) + new)
        residual, slope = offset + gain * depth, weight * (level * depth if place == ZERO else 1.0 - contrast * depth)
        for _ in range(place - CONTINUUM):
            slope *= x
        squares, pull, stiffness = squares + residual * residual, pull + slope * residual, stiffness + slope * slope
    return total(squares), total(pull), total(stiffness)


@helper
def _calibrate(rng: np.random.Generator, setting: Setting, head: np.ndarray, canvas: Canvas, heat: float) -> None:
    """Draw each zero level and continuum term from its Gaussian, and move each segment's noise."""
    slots = setting.head_slots
    for place in range(1, len(head)):
        term, pull, stiffness = (place - 1) % PER_SEGMENT, 0.0, 0.0
        is_first = True
        for other in range(place):
            is_first &= slots[other] != slots[place]
        if term < ZERO or slots[place] < 0 or not is_first:
            continue
        for segment in canvas.segments:
            own = 1 + PER_SEGMENT * segment["index"] + term
            if slots[own] == slots[place]:
                _, more, stiffer = _weigh(setting, head, canvas, segment, term)
                pull += more / heat - setting.head_limits[own, STIFFNESS] * head[own]
                stiffness += stiffer / heat + setting.head_limits[own, STIFFNESS]
        value = head[place] + pull / stiffness + rng.standard_normal() / math.sqrt(stiffness)
        if setting.head_limits[place, LOWER] < value < setting.head_limits[place, UPPER]:
            for other in range(len(head)):
                if slots[other] == slots[place]:
                    head[other] = value
    for segment in canvas.segments:
        chi2, pixels = _weigh(setting, head, canvas, segment, np.int64(ZERO))[0], 0
        for pixel in range(segment["first"], segment["stop"]):
            pixels += setting.weight[pixel] > 0
        step = rng.standard_normal() * 2 / math.sqrt(pixels + 2)
        gain = (pixels / 2 + setting.precision_exponent) * step - 0.5 * chi2 * math.expm1(step)
        if heat == 1 and segment["precision"] * math.exp(step) <= 1 and gain > math.log(1 - rng.random()):
            segment["precision"] *= math.exp(step)
            _weigh(setting, head, canvas, segment, np.int64(ZERO))


@kernel
def advance(
    rng: np.random.Generator,
    setting: Setting,
    state: State,
    canvas: Canvas,
    blocks: Blocks,
    sweeps: int,
    moves: int,
    heats: np.ndarray,
    heads: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Take a sample at each of ``heats``, after so many sweeps of so many moves.

    The samples' ``rows`` are written end to end, and ``counts`` says how many each has.
    """
    written = 0
    for sample, heat in enumerate(heats):
        # Drawing afresh clears the rounding that adding and subtracting lines has left.
        whole = state.rows[: state.counts[METAL] + state.counts[INTERLOPER]]
        settle(
            canvas,
            redraw(canvas, state.head, whole, np.int64(-1), np.int64(_EVERY_ION), math.nan, heat == 1)[1],
            heat > 0,
        )
        for _ in range(sweeps):
            _calibrate(rng, setting, state.head, canvas, heat)
            _move_population(rng, setting, state)
            for which in range(len(setting.shifts) + len(state.sampled) + (state.population[METAL, law.COLD] > 0)):
                _move_all(rng, setting, state, canvas, which, heat)
            for _ in range(int(moves * setting.blocks_per_move + rng.random()) if heat == 1 else 0):
                _move_block(rng, setting, state, canvas, blocks)
            for _ in range(moves):
                _move_clouds(rng, setting, state, canvas, heat)
        counts[sample] = state.counts[METAL] + state.counts[INTERLOPER]
        copy_row(state.head, heads[sample])
        for cloud in range(counts[sample]):
            copy_row(state.rows[cloud], rows[written + cloud])
        written += counts[sample]
