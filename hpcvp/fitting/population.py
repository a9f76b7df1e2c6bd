"""The laws that clouds and interlopers follow, given the numbers that describe one absorber's population.

    v           Cauchy about V_CENTRE with half width V_SPREAD, within [V_LOW, V_HIGH]; an interloper's is uniform
    N           (1 + N/knee)^−1.45 · (1 + N/top)^−2 for the lead ion, with ln knee = KNEE and ln top = TOP
    ln b        Student's t about B_MEDIAN, with scale B_SPREAD
    ln N_ion/N  Student's t about the ion's RATIO, with scale SCATTER
    heat        a share s of b², with density COLD·(1 − s)^(COLD − 1); COLD is 0 where the share is not free

A population has a row for each kind, INTERLOPER and METAL. Densities are in v, ln b, logit s and each ln N.
"""

import math

import numpy as np

from hpcvp.jit import helper, inlined, kernel
from hpcvp.physics.forward import LN10
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V

INTERLOPER, METAL = 0, 1
#: RATE is the odds of one more cloud, or the interlopers to each km/s. Each companion has a RATIO and a SCATTER.
RATE, KNEE, TOP, B_MEDIAN, B_SPREAD, V_CENTRE, V_SPREAD, V_LOW, V_HIGH, COLD, V_NORM, N_NORM, RATIO, SCATTER = range(14)
#: Columns of real MgII clouds are distributed as N^−1.45 (Churchill et al. 2020).
SLOPE = 1.45
#: With six degrees of freedom, 2% of clouds are narrower than 1.2 km/s, as published fits have them.
FREEDOM = 6.0
_T_NORM = math.gamma((FREEDOM + 1) / 2) / math.gamma(FREEDOM / 2) / math.sqrt(FREEDOM * math.pi)


@inlined
def logit(share: float) -> float:
    return math.log(share / (1 - share))


@inlined
def logistic(value: float) -> float:
    return 1 / (1 + math.exp(-value))


@inlined
def kind_of(row: np.ndarray) -> int:
    return METAL if row[len(row) - 1] <= ABSENT else INTERLOPER


@inlined
def normalise_velocities(law: np.ndarray) -> None:
    """Set V_NORM, after any change to the law of velocities."""
    above, below = (law[V_HIGH] - law[V_CENTRE]) / law[V_SPREAD], (law[V_LOW] - law[V_CENTRE]) / law[V_SPREAD]
    law[V_NORM] = 1 / (law[V_SPREAD] * (math.atan(above) - math.atan(below)))


@helper
def normalise_columns(law: np.ndarray) -> None:
    """Set N_NORM, after any change to the law of columns. The sum is good to 1e-4."""
    share = 0.0
    for step in range(int(max(law[TOP] - law[KNEE], 0) + 18)):
        ln_column = min(law[KNEE], law[TOP]) - 12 + step
        share += math.exp(log_column_density(ln_column / LN10, law[KNEE])) / (1 + math.exp(ln_column - law[TOP])) ** 2
    law[N_NORM] = 1 / share


@kernel
def normalise(population: np.ndarray) -> None:
    normalise_velocities(population[METAL])
    for kind in (INTERLOPER, METAL):
        normalise_columns(population[kind])


@inlined
def _student(value: float, centre: float, scale: float) -> float:
    tail = 1 / (1 + ((value - centre) / scale) ** 2 / FREEDOM)
    return _T_NORM / scale * tail * tail * tail * math.sqrt(tail)


@inlined
def steepening(law: np.ndarray, logn: float) -> float:
    """The factor by which the law of columns differs from the bare power law."""
    return law[N_NORM] / (1 + math.exp(LN10 * logn - law[TOP])) ** 2


@inlined
def log_column_density(logn: float, knee: float) -> float:
    """Of the bare power law, from which ``draw_column`` draws."""
    above = LN10 * logn - knee
    return math.log(SLOPE - 1) + above - SLOPE * math.log(1 + math.exp(above))


@helper
def companion_density(law: np.ndarray, row: np.ndarray) -> float:
    """The density of what a metal cloud has and an interloper lacks: its ratios and its share of heat."""
    density = law[COLD] * row[THERMAL] * (1 - row[THERMAL]) ** law[COLD] if law[COLD] > 0 else 1.0
    for ion in range(len(row) - COLUMN - 2):
        if row[COLUMN + 1 + ion] > ABSENT and row[COLUMN] > ABSENT:
            ratio = LN10 * (row[COLUMN + 1 + ion] - row[COLUMN])
            density *= _student(ratio, law[RATIO + 2 * ion], law[SCATTER + 2 * ion])
    return density


@helper
def log_density(population: np.ndarray, row: np.ndarray) -> float:
    """ln of a cloud's density, times its kind's RATE."""
    kind = kind_of(row)
    law = population[kind]
    density = law[RATE] * _student(math.log(row[B]), law[B_MEDIAN], law[B_SPREAD])
    if kind == METAL:
        density *= law[V_NORM] / (1 + ((row[V] - law[V_CENTRE]) / law[V_SPREAD]) ** 2) * companion_density(law, row)
    logn = row[COLUMN if kind == METAL else len(row) - 1]
    if logn <= ABSENT:
        return math.log(density + 1e-300)
    return math.log(density * steepening(law, logn) + 1e-300) + log_column_density(logn, law[KNEE])


@inlined
def draw_student(rng: np.random.Generator, centre: float, scale: float) -> float:
    chi2 = -2 * math.log((1 - rng.random()) * (1 - rng.random()) * (1 - rng.random()))
    return centre + scale * rng.standard_normal() * math.sqrt(FREEDOM / chi2)


@inlined
def draw_column(rng: np.random.Generator, knee: float) -> float:
    return (knee + math.log((1 - rng.random()) ** (-1 / (SLOPE - 1)) - 1 + 1e-300)) / LN10


@inlined
def draw_velocity(rng: np.random.Generator, law: np.ndarray) -> float:
    angle = math.atan((law[V_LOW] - law[V_CENTRE]) / law[V_SPREAD]) + rng.random() / (law[V_NORM] * law[V_SPREAD])
    return law[V_CENTRE] + law[V_SPREAD] * math.tan(angle)


@helper
def draw_companions(rng: np.random.Generator, law: np.ndarray, row: np.ndarray) -> None:
    """Redraw what ``companion_density`` describes, about the row's lead column."""
    if law[COLD] > 0:
        row[THERMAL] = 1 - (1 - rng.random()) ** (1 / law[COLD])
    for ion in range(len(row) - COLUMN - 2):
        if row[COLUMN + 1 + ion] > ABSENT:
            row[COLUMN + 1 + ion] = row[COLUMN] + draw_student(rng, law[RATIO + 2 * ion], law[SCATTER + 2 * ion]) / LN10


@inlined
def student_cost(value: float, centre: float, scale: float) -> tuple[float, float, float]:
    """−2 ln of the density over its peak; half its slope; and the stiffness of the parabola that bounds it."""
    away = (value - centre) / scale
    stiffness = (FREEDOM + 1) / (FREEDOM + away * away) / scale**2
    return (FREEDOM + 1) * math.log(1 + away * away / FREEDOM), stiffness * (value - centre), stiffness


@inlined
def column_cost(logn: float, law: np.ndarray) -> tuple[float, float, float]:
    """As ``student_cost``, for a column, per unit of log N.

    Least squares cannot vary TOP, so it takes the steepening averaged over TOP's prior: nearly (1 + N/top)^−1.
    """
    above, beyond = 1 / (1 + math.exp(law[KNEE] - LN10 * logn)), 1 / (1 + math.exp(law[TOP] - LN10 * logn))
    peak = log_column_density((law[KNEE] - math.log(SLOPE - 1)) / LN10, law[KNEE])
    cost = 2 * (peak - log_column_density(logn, law[KNEE]) - math.log(1 - beyond + 1e-300))
    stiffness = SLOPE * above * (1 - above) + beyond * (1 - beyond)
    return cost, LN10 * (SLOPE * above + beyond - 1), LN10**2 * stiffness
