"""From a least-squares fit to what the chains need: their setting, their first state, and the places of blocks."""

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.data import MAX_CLOUDS, AbsorberData
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.likelihood import FIXED
from hpcvp.fitting.prior import BELIEFS
from hpcvp.fitting.sampling import proposals
from hpcvp.fitting.sampling.blocks import MOST_CLOUDS, Blocks
from hpcvp.fitting.sampling.chain import Setting
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.forward import LN10
from hpcvp.physics.scene import ABSENT, ALPHA, PER_SEGMENT, SHIFT, V


def build_setting(fit: Fit, ions: np.ndarray, fixed_number: bool, blocks_per_move: float) -> Setting:
    data, prior, shifts = fit.data, fit.prior, []
    # Δα/α and a file's shift trade off with a common shift of all the clouds, so the two move together.
    curvature, moving = np.tril(fit.curvature) + np.tril(fit.curvature, -1).T, np.flatnonzero(fit.clouds.is_metal)
    together = np.bincount(fit.problem.slot[fit.place(moving, V)], minlength=fit.n)
    for slot in np.unique(prior.head_slots[[ALPHA, *range(1 + SHIFT, len(fit.head), PER_SEGMENT)]]):
        if slot >= 0:
            following = -(curvature[slot] @ together) / (together @ curvature @ together)
            stiffness = curvature[slot, slot] + following * (curvature[slot] @ together)
            shifts.append((slot, max(stiffness, 1e-6) ** -0.5, following))
    hyperprior = prior.hyperprior.copy()
    for ion in set(range(1, len(data.ions))) - set(ions.tolist()):
        hyperprior[[law.RATIO + 2 * (ion - 1), law.SCATTER + 2 * (ion - 1)], 1] = 0
    hyperprior[law.COLD, 1] *= len(ions) > 1
    mix = proposals.MIX[: proposals.PAIR if fixed_number else None]
    return Setting(
        data.padded[0],
        data.padded[1],
        data.scene.abscissa,
        hyperprior,
        prior.cloud_limits,
        prior.head_limits,
        prior.head_slots,
        BELIEFS.precision_exponent,
        np.array(shifts, float).reshape(-1, 3),
        np.repeat(np.arange(len(mix)), mix),
        blocks_per_move,
        np.empty((MAX_CLOUDS, data.scene.stride)),
        fit.head.copy(),
        prior.population.copy(),
    )


def build_blocks(fit: Fit) -> Blocks:
    """Places at the listed clouds that carry the lead's column, each as often as the root of its share."""
    data, metals = fit.data, fit.clouds[fit.clouds.present[:, 0]]
    shares, places, spans = np.sqrt(metals.columns[:, 0] / metals.columns[:, 0].max()), [], list[np.ndarray]()
    for cloud in np.flatnonzero(shares > 0.2):
        half = data.half_widths(metals[cloud])[0] + data.sigma
        under = Clouds.metals(metals.v[cloud], half, 0, [9.0] * len(data.ions))
        first, spans = len(spans), [*spans, *data.spans(data.footprint(under, margin=3))]
        places += [(metals.v[cloud], half, first, len(spans), 0)] * round(5 * shares[cloud])
    if data.alpha:  # a change of structure can stand in for Δα/α, so they must be able to trade off
        first, spans = len(spans), [*spans, *data.everywhere]
        places += [(v, 2 * half, first, len(spans), 1) for v, half, *_ in places[:: 1 + len(metals) // MOST_CLOUDS]]
    stride, head = data.scene.stride, len(fit.head)
    theta, most = np.zeros(head + MAX_CLOUDS * stride), MOST_CLOUDS * stride
    return Blocks(
        scene=data.scene,
        problem=fit.problem._replace(spans=np.array(spans).reshape(-1, 3), slot=np.full(len(theta), FIXED)),
        work=data.work,
        places=np.array(places),
        theta=theta,
        all_rows=theta[head:].reshape(-1, stride),
        members=np.zeros(MOST_CLOUDS, int),
        rows=np.zeros((2 * MOST_CLOUDS, stride)),
        values=np.zeros((2, most)),
        pulls=np.zeros((2, most)),
        factors=np.zeros((2, most**2)),
    )


def first_state(fit: Fit, ions: np.ndarray, fixed_number: bool) -> proposals.State:
    data, lines, population = fit.data, fit.data.lines, fit.prior.population.copy()
    known = np.zeros(len(data.ions) + 1, proposals.ION)
    known["opacity"], known["weakest"] = data.opacity, data.weakest
    information = 1 / (data.noise**2 * [seen.stretch.width.mean() for seen in data.observations])
    each = information[lines.segment] * (lines.opacity / data.opacity[lines.ion]) ** 2
    known["sensitivity"] = np.sqrt(np.append(np.bincount(lines.ion, each, len(data.ions)), information.mean())) + 1e-9

    metals, own = fit.clouds[fit.clouds.is_metal], population[law.METAL]
    own[law.COLD] *= len(ions) > 1
    metals.thermal[:] = metals.thermal.clip(0.01, 0.99) if own[law.COLD] else float(data.widths == "thermal")
    if not fixed_number:  # an ion that a listed cloud lacks starts at its usual ratio, or faint
        usual = metals.logn[:, :1] + np.append(0, own[law.RATIO :: 2]) / LN10
        faint = np.minimum(usual, -np.log10(known["sensitivity"] * known["opacity"])[:-1]).clip(8.5)
        metals.logn[:, :-1] = np.where(metals.present[:, :-1], metals.logn[:, :-1], faint)
        metals.logn[:, :-1][:, ~np.isin(np.arange(len(data.ions)), ions)] = ABSENT
    windows = _windows(data)
    others, rows = fit.clouds[~fit.clouds.is_metal], np.zeros((MAX_CLOUDS, data.scene.stride))
    nearest = np.clip(others.v[:, None], *windows.T)
    others.v[:] = nearest[np.arange(len(others)), abs(nearest - others.v[:, None]).argmin(axis=1)]
    rows[: len(fit.clouds)] = (metals + others).rows
    table = np.unique(np.column_stack([lines.ion, lines.position, lines.opacity])[np.isin(lines.ion, ions)], axis=0)
    counts, change = np.array([len(others), len(metals)]), np.zeros((6, data.scene.stride))
    return proposals.State(
        fit.head.copy(),
        rows,
        counts,
        population,
        change,
        ions,
        known,
        table,
        windows,
        data.sigma,
        metals.logn[:, 0].max() - 0.3,
    )


def _windows(data: AbsorberData) -> np.ndarray:
    """Rows of (low, high): the positions that any segment covers."""
    windows: list[list[float]] = []
    for low, high in sorted(seen.stretch.position[[0, -1]].tolist() for seen in data.observations):
        if windows and low <= windows[-1][1]:
            windows[-1][1] = max(windows[-1][1], high)
        else:
            windows.append([low, high])
    return np.array(windows)
