"""The posterior of a whole absorber: samples of models with any number of clouds, from several chains."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.data import MAX_CLOUDS, AbsorberData
from hpcvp.fitting.fit import Fit, Solution
from hpcvp.fitting.intervals import PERCENTILES
from hpcvp.fitting.sampling import start
from hpcvp.fitting.sampling.canvas import build_canvas
from hpcvp.fitting.sampling.chain import advance
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.scene import ALPHA


class Budget(NamedTuple):
    """Each of the ``chains`` runs in rounds of 25 samples, until every total has enough effective samples.

    Enough is what gives a total's percentiles to ``precision_dex``, held within ``effective``. Δα/α gets ``most_work``.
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
    data, setting, count = (
        fit.data,
        start.build_setting(fit, ions, fixed_number, budget.blocks_per_move),
        len(fit.clouds) + 2,
    )
    # Most of the cost is in the fine grid. Clouds narrower than 1 km/s are rare, and matter only if the fit has one.
    narrowest = min(max(1.0, data.sigma / 6), 0.7 * fit.clouds.b.min() + 0.1)
    chains = [
        (
            np.random.default_rng([seed, number]),
            start.first_state(fit, ions, fixed_number),
            build_canvas(data, fit.depth, narrowest),
        )
        for number in range(budget.chains)
    ]
    heads, rows, counts = (
        np.empty((25, len(fit.head))),
        np.empty((25 * MAX_CLOUDS, data.scene.stride)),
        np.empty(25, int),
    )
    blocks = start.build_blocks(fit)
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
            wanted = np.clip((1.5 * spread / budget.precision_dex) ** 2, *budget.effective)
            spent = sum(canvas.work[0] for *_, canvas in chains)
            # A hidden blend can move Δα/α far in a few models of a hundred, which only the whole budget meets.
            if (effective >= wanted).all() and not data.alpha or spent >= budget.most_work:
                return Posterior.joined([part for parts in by_chain for part in parts], effective.min())


def _watched(part: Posterior, ions: np.ndarray, data: AbsorberData) -> np.ndarray:
    return np.column_stack([part.totals[:, ions], part.heads[:, [ALPHA] * data.alpha]])
