"""The posterior of a whole absorber: samples of models with any number of clouds, from several chains."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import population as law
from hpcvp.fitting.data import MAX_CLOUDS, AbsorberData
from hpcvp.fitting.fit import Fit, Solution
from hpcvp.fitting.intervals import PERCENTILES
from hpcvp.fitting.likelihood import FIXED
from hpcvp.fitting.prior import BELIEFS
from hpcvp.fitting.sampling import proposals
from hpcvp.fitting.sampling.blocks import MOST_CLOUDS, Blocks
from hpcvp.fitting.sampling.canvas import build_canvas
from hpcvp.fitting.sampling.chain import Setting, advance
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.forward import LN10
from hpcvp.physics.scene import ABSENT, ALPHA, PER_SEGMENT, SHIFT, V


class Budget(NamedTuple):
    """Each of the ``chains`` runs in rounds of 25 samples, until every total and Δα/α has enough effective samples.

    Enough is what gives a total's percentiles to ``precision_dex``, held within ``effective``; Δα/α needs the most.
    The first round cools from the temperature ``heat``, which lets the chains part ways. It and the first sixth of
    the rest are dropped. Costs are counted and not timed, so that every machine gives the same result.
    """

    chains: int = 4
    moves_per_cloud: int = 50  # between samples
    sweeps: int = 3  # between samples, each with one move of the calibration, the population and all clouds at once
    blocks_per_move: float = 0.003
    least_rounds: int = 4
    most_work: float = 2.6e8  # as a canvas counts it: about ten seconds
    precision_dex: float = 0.015
    effective: tuple[float, float] = (30, 140)
    heat: float = 2.0

    def times(self, effort: float) -> "Budget":
        """For that many times the work and the effective samples."""
        least, most = self.effective
        return self._replace(
            moves_per_cloud=max(round(self.moves_per_cloud * effort), 1),
            sweeps=max(round(self.sweeps * effort), 1),
            most_work=self.most_work * effort,
            precision_dex=self.precision_dex / effort**0.5,
            effective=(least * effort, most * effort),
        )


@dataclass(frozen=True, eq=False)
class Posterior:
    """Equally weighted samples. ``clouds`` has those of all samples end to end, and ``owner`` says whose each is."""

    heads: np.ndarray
    clouds: Clouds
    owner: np.ndarray
    effective: float = np.inf  # the least effective sample size, of any total or of Δα/α

    def __len__(self) -> int:
        return len(self.heads)

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.owner.searchsorted(np.arange(len(self) + 1))

    def __getitem__(self, sample: int) -> Solution:
        return Solution(self.heads[sample], self.clouds[self._starts[sample] : self._starts[sample + 1]])

    @cached_property
    def totals(self) -> np.ndarray:
        """The summed log N of each sample: shape (samples, ions)."""
        return np.log10(np.add.reduceat(self.clouds.columns[:, :-1], self._starts[:-1]) + 1e-99)

    def thinned(self, count: int) -> "Posterior":
        """At most so many samples, spread evenly."""
        kept = np.unique(np.linspace(0, len(self) - 1, count).round().astype(int))
        rows = np.isin(self.owner, kept)
        return Posterior(self.heads[kept], self.clouds[rows], kept.searchsorted(self.owner[rows]), self.effective)

    @classmethod
    def joined(cls, parts: list["Posterior"], effective: float) -> "Posterior":
        firsts = np.cumsum([0, *map(len, parts)])
        owner = np.concatenate([part.owner + first for part, first in zip(parts, firsts, strict=False)])
        heads = np.concatenate([part.heads for part in parts])
        return cls(heads, Clouds.joined(part.clouds for part in parts), owner, effective)


def effective_samples(traces: np.ndarray) -> float:
    """The effective size of (chains, samples), from their ranks, with each chain split (Vehtari et al. 2021).

    Chains that disagree give about as many as there are chains.
    """
    half = traces.shape[1] // 2
    ranks = traces[:, : 2 * half].ravel().argsort().argsort().reshape(-1, half).astype(float)
    spectrum = np.fft.rfft(ranks - ranks.mean(axis=1, keepdims=True), 2 * half)
    covariance = np.fft.irfft(abs(spectrum) ** 2)[:, :half].mean(axis=0) / half
    correlation = 1 - (covariance[0] - covariance) / (covariance[0] + ranks.mean(axis=1).var(ddof=1))
    pairs = np.minimum.accumulate(correlation[: half // 2 * 2].reshape(-1, 2).sum(axis=1))
    return ranks.size / max(2 * pairs[pairs > 0].sum() - 1, 1)


def sample(
    fit: Fit,
    ions: np.ndarray,
    seed: int,
    *,
    fixed_number: bool = False,
    budget: Budget = Budget(),  # noqa: B008
) -> Posterior:
    """Chains from ``fit``, in which clouds have the ions numbered ``ions``.

    With ``fixed_number``, the clouds keep their number, their ions and their owners.
    """
    data, setting, count = fit.data, _setting(fit, ions, fixed_number, budget), len(fit.clouds) + 2
    # Most of the cost is in the fine grid. Clouds narrower than 1 km/s are rare, and matter only if the fit has one.
    narrowest = min(max(1.0, data.sigma / 6), 0.7 * fit.clouds.b.min() + 0.1)
    chains = [
        (
            np.random.default_rng([seed, number]),
            _state(fit, ions, fixed_number),
            build_canvas(data, fit.depth, narrowest),
        )
        for number in range(budget.chains)
    ]
    heads, rows, counts = (
        np.empty((25, len(fit.head))),
        np.empty((25 * MAX_CLOUDS, data.scene.stride)),
        np.empty(25, int),
    )
    blocks = _blocks(fit)
    rounds, sweeps = list[list[Posterior]](), budget.sweeps
    for _, _, canvas in chains:
        canvas.segments["precision"] = 1
    while True:
        heats = np.ones(len(heads)) if rounds else np.geomspace(budget.heat, 1.001, len(heads))
        rounds.append([])
        for rng, state, canvas in chains:
            advance(
                rng,
                setting,
                state,
                canvas,
                blocks,
                sweeps,
                budget.moves_per_cloud * count // sweeps,
                heats,
                heads,
                rows,
                counts,
            )
            owner = np.repeat(np.arange(len(heads)), counts)
            rounds[-1].append(Posterior(heads.copy(), Clouds(rows[: len(owner)].copy()), owner))
        if len(rounds) >= budget.least_rounds:
            by_chain = list(zip(*rounds[1 + (len(rounds) - 1) // 6 :], strict=True))
            traces = np.array([np.concatenate([_watched(part, ions, data) for part in parts]) for parts in by_chain])
            effective = np.array([effective_samples(trace) for trace in traces.transpose(2, 0, 1)])
            # The 16th percentile of n samples is uncertain by 1.5σ/√n.
            spread = np.diff(np.percentile(traces, PERCENTILES[::2], axis=(0, 1)), axis=0)[0] / 2
            spread[len(ions) :] = np.inf
            wanted = np.clip((1.5 * spread / budget.precision_dex) ** 2, *budget.effective)
            spent = sum(canvas.work[0] for *_, canvas in chains)
            # A hidden blend can move Δα/α far in a few models of a hundred, which a short run would not meet.
            is_long = not data.alpha or spent >= budget.most_work / 5
            if (effective >= wanted).all() and is_long or spent >= budget.most_work:
                return Posterior.joined([part for parts in by_chain for part in parts], effective.min())


def _watched(part: Posterior, ions: np.ndarray, data: AbsorberData) -> np.ndarray:
    return np.column_stack([part.totals[:, ions], part.heads[:, [ALPHA] * data.alpha]])


def _setting(fit: Fit, ions: np.ndarray, fixed_number: bool, budget: Budget) -> Setting:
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
        budget.blocks_per_move,
        np.empty((MAX_CLOUDS, data.scene.stride)),
        fit.head.copy(),
        prior.population.copy(),
    )


def _blocks(fit: Fit) -> Blocks:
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


def _state(fit: Fit, ions: np.ndarray, fixed_number: bool) -> proposals.State:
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
