"""The changes that a generation may try: add a cloud or an interloper, split, merge and remove.

Each is proposed only where the residuals, or the parameters' errors, give it a chance. These thresholds save time.
What is kept is for the criterion and the prior to say.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcvp.fitting import fit as fitting
from hpcvp.fitting.data import AbsorberData
from hpcvp.fitting.filters import Filters
from hpcvp.fitting.fit import Fit
from hpcvp.fitting.solver import Effort
from hpcvp.fitting.verdicts import IN_LINE
from hpcvp.physics.clouds import Clouds
from hpcvp.physics.detection import BLUE_SIGMA, runs
from hpcvp.physics.forward import LN10
from hpcvp.physics.peaks import local_peaks, prominent_peaks
from hpcvp.physics.scene import ABSENT, THERMAL

# Gains in χ², before any refit, that earn a trial: beside other clouds, where the refit multiplies it, and alone.
_BESIDE, _ALONE = 3.0, 14.0
#: As (N/σ_N)²: a cloud is tried for removal below the first, and below the second as a long shot. A cloud or an ion
#: that accounts for less χ² than the second cannot pay for a split or for a temperature.
DOUBTFUL, _CERTAIN = 30.0, 200.0
_THICKEST_GUESS = 3.0


class Move(NamedTuple):
    """Replace the clouds numbered ``old`` with ``new``. ``at`` is where: a velocity, or a position."""

    kind: str
    at: float
    old: tuple[int, ...]
    new: Clouds
    promise: float = 0.0


def column_snr2(fit: Fit) -> np.ndarray:
    """(N/σ_N)² of each cloud."""
    errors = fit.errors.clouds.logn
    return 1 / ((LN10 * np.where(fit.clouds.is_metal, errors[:, 0], errors[:, -1])) ** 2 + 1e-30)


class Proposer:
    """Proposes clouds from an absorber's pixels, and changes from a fit's residuals."""

    def __init__(self, data: AbsorberData) -> None:
        self._data, self.filters = data, Filters(data)

    def _cloud(self, v: float, b: float, tau: np.ndarray) -> Clouds:
        """A metal cloud whose ions' strongest lines have about these central optical depths."""
        data, active = self._data, self.filters.active
        lead = max(tau[0], 0.02 * min(tau.max(), 1) + 1e-3)
        tau = np.clip(tau, np.append(lead, 0.3 * min(lead, 1) * self.filters.ratios[1:] + 1e-6), _THICKEST_GUESS)
        return Clouds.metals(v, b, data.first_thermal, np.where(active, np.log10(tau * b / data.opacity[:-1]), ABSENT))

    def _interloper(self, position: float, b: float, tau: float) -> Clouds:
        logn = np.log10(min(tau, _THICKEST_GUESS) * b / self._data.opacity[-1])
        return Clouds.interloper(position, b, logn, len(self._data.ions))

    def _shape(self, width: float) -> tuple[float, float]:
        """The b of a line that the LSF widens to σ = ``width``, and the factor by which it makes it shallower."""
        b = max(np.sqrt(2 * max(width**2 - self._data.sigma**2, 0)), 1.3 * self._data.sigma)
        return b, np.sqrt(2) * width / b

    def first_clouds(self) -> Clouds:
        """One cloud at each clear peak of the apparent optical depth."""
        filters, (tau, error) = self.filters, self.filters.apparent
        # Where the lead ion is black, its companions show the structure.
        ratio = filters.ratios[:, None]
        precision = np.divide(ratio, error, out=np.zeros_like(error), where=error > 0) ** 2 * (error[0] > 0.15)
        precision[0] = error[0] ** -2
        spread = precision.sum(axis=0) ** -0.5
        profile = (np.divide(tau, ratio, out=np.zeros_like(tau), where=ratio > 0) * precision).sum(axis=0) * spread**2
        profile = np.convolve(profile, [0.25, 0.5, 0.25], "same")

        clouds = [Clouds(np.empty((0, self._data.scene.stride)))]
        for peak, left, right in prominent_peaks(profile, spread, BLUE_SIGMA):
            half = np.flatnonzero(profile[left : right + 1] > profile[peak] / 2) + left
            is_inside = left < half[0] or half[-1] < right
            near = min(max(peak - half[0], 1), max(half[-1] - peak, 1)) if is_inside else len(half) / 2
            width = np.sqrt(max(((near + 0.5) * filters.step / 1.177) ** 2 - filters.widths[0] ** 2, 0))
            b, dilution = self._shape(width)
            clouds.append(self._cloud(filters.velocity[peak], b, tau[:, peak] * max(dilution, 1.3)))
        return Clouds.joined(clouds)

    def growth(self, fit: Fit, *, thorough: bool) -> list[Move]:
        """Additions and splits, the most promising first. ``thorough`` adds the long shots."""
        data, filters, clouds, moves = fit.data, self.filters, fit.clouds, []
        response, spare = data.weight * (1 - fit.depth), filters.active.sum() - 1
        signal, information = filters.sums(-fit.residual * response, response**2, len(filters.widths))
        pull, stiffness = filters.by_ion(signal, information)
        squares = pull**2 / stiffness * filters.active[:, None]
        gains = (squares * (pull > 0)).sum(axis=1) - 1.5 * spare
        gain, width_of, metal = gains.max(axis=0), gains.argmax(axis=0), np.flatnonzero(clouds.is_metal)
        under = abs(filters.velocity - clouds.v[metal, None]) < data.half_widths(clouds[metal])[:, None]
        beside = _ALONE if data.is_unresolved else _BESIDE
        for peak in local_peaks(gain, np.where(under.any(axis=0), beside, _ALONE), 4):
            (b, dilution), v = self._shape(filters.widths[width_of[peak]]), filters.velocity[peak]
            tau = dilution * pull[width_of[peak], :, peak] / stiffness[width_of[peak], :, peak]
            moves.append(Move("add", v, (), self._cloud(v, b, tau), gain[peak]))

        misfit = squares.sum(axis=1).max(axis=0) - spare
        for cloud, inside in zip(metal.tolist(), under, strict=True):
            promise = float(misfit[inside].max(initial=0))
            if fit.evidence[cloud].sum() > _CERTAIN and (thorough or promise > beside):
                moves += _splits(self._desaturated(clouds[cloud]), cloud, promise, thorough)

        alone = (np.maximum(signal, 0) ** 2 / (information + 1e-30))[:, :-1]
        explained = np.zeros(data.pixels + 1)  # what a metal cloud at each pixel would gain
        np.maximum.at(
            explained, filters.pixel.ravel(), np.tile(gain * (pull[:, 0] > 0).any(axis=0), len(filters.pixel))
        )
        least = np.where(thorough & (fit.depth > 0.01), _BESIDE, _ALONE) + fit.prior.interloper_cost / 2
        for pixel in local_peaks(alone.max(axis=0), least, 6):
            number = alone[:, pixel].argmax()
            if thorough or alone[number, pixel] > 1.05 * explained[max(0, pixel - 1) : pixel + 2].max():
                (b, dilution), position = self._shape(filters.widths[number]), data.scene.position[pixel]
                line = self._interloper(position, b, dilution * signal[number, pixel] / information[number, pixel])
                moves.append(Move("interloper", position, (), line, alone[number, pixel]))
        return sorted(moves, key=lambda move: -move.promise)

    def heating(self, fit: Fit) -> list[Move]:
        """A temperature for each cloud whose heavier ions ask to be narrower, or whose saturation may hide that."""
        cold = np.flatnonzero((fit.clouds.thermal == 0) & ((fit.evidence > _CERTAIN).sum(axis=1) > 1))
        if self._data.widths != "auto" or not len(cold):
            return []
        moves = []
        for cloud, gain in zip(cold.tolist(), _foreseen_gains(fit, fit.place(cold, THERMAL)), strict=True):
            warm = self._desaturated(fit.clouds[cloud])
            if warm.b[0] != fit.clouds.b[cloud] or gain > _BESIDE / 2:
                warm.thermal[:] = 0.5
                moves.append(Move("heat", warm.v[0], (cloud,), warm, gain))
        return moves

    def _desaturated(self, cloud: Clouds) -> Clouds:
        """A copy of a cloud: if it is narrow and saturated, wider and thinner at about the same equivalent width."""
        cloud, opacity = cloud.copy(), self._data.opacity
        tau = (10**cloud.logn * opacity).max() / cloud.b[0]
        if tau > 2 * _THICKEST_GUESS and cloud.b[0] < self._data.sigma:
            cloud.b[:] *= np.sqrt(np.log1p(tau) / np.log1p(_THICKEST_GUESS))
            np.minimum(cloud.logn, np.log10(_THICKEST_GUESS * cloud.b[0] / opacity), out=cloud.logn)
        return cloud

    def pruning(self, fit: Fit, *, thorough: bool) -> list[Move]:
        """Removals and mergers of the clouds whose columns are in doubt, and swaps of one kind for the other."""
        clouds, snr2, halves, moves = fit.clouds, column_snr2(fit), self._data.half_widths(fit.clouds), []
        # A cloud must be five times more doubtful to be merged than to be removed, and so again to merge with two.
        removed, merged, merged_with_two = (_CERTAIN,) * 3 if thorough else DOUBTFUL / 5.0 ** np.arange(3)
        for cloud, (v, is_metal) in enumerate(zip(clouds.v.tolist(), clouds.is_metal, strict=True)):
            if snr2[cloud] < removed:
                moves.append(Move("remove", v, (cloud,), clouds[:0]))
            if self._data.widths == "auto" and clouds.thermal[cloud] > 0:
                cooled = clouds[cloud].copy()
                cooled.thermal[:] = 0
                moves.append(Move("cool", v, (cloud,), cooled))
            if not is_metal:
                moves += self._as_metal(clouds, cloud)
            elif snr2[cloud] < merged:
                moves += self._as_interloper(clouds, cloud)
        order = np.argsort(clouds.v).tolist()
        for size, kind, least in ((2, "merge", merged), (3, "merge 3", merged_with_two)):
            for group in zip(*(order[at:] for at in range(size)), strict=False):
                members, (first, *_, last) = list(group), group
                are_close = clouds.v[last] - clouds.v[first] < 0.6 * (halves[first] + halves[last])
                if are_close and snr2[members].min() < least:
                    moves.append(Move(kind, clouds.v[members].mean(), group, clouds[members].merged()))
        return moves + list(self._damped(fit))

    def _damped(self, fit: Fit) -> Iterator[Move]:
        """Broad clouds nested about a black core may be the damping wings of one."""
        data, clouds, velocity = self._data, fit.clouds, self.filters.velocity
        line = int(np.argmax(data.lines.opacity * (data.lines.ion == 0)))
        depth = np.append(fit.depth, 0)[self.filters.pixel[line]]
        for low, high in velocity[runs(depth > 0.95) - (0, 1)]:
            v, half, inside = (low + high) / 2, (high - low) / 2 + data.sigma, (low < clouds.v) & (clouds.v < high)
            tau = -np.log1p(-np.interp([v - 2 * half, v + 2 * half], velocity, depth).clip(0, 0.9).min())
            if inside.sum() > 1 and clouds.b[inside].max() > half and tau > IN_LINE:
                damping = data.scene.lines["damping"][data.scene.lines["ion"] == 0][0]
                one = clouds[inside].merged()
                one.v[:], one.b[:] = v, half / 4
                one.logn[:, 0] = np.log10(tau * np.sqrt(np.pi) * (2 * half) ** 2 / (damping * data.opacity[0]))
                yield Move("damp", v, tuple(np.flatnonzero(inside).tolist()), one)

    def _as_interloper(self, clouds: Clouds, cloud: int) -> Iterator[Move]:
        """A doubtful cloud may be an unrelated line in its strongest transition."""
        lines, v, b = self._data.lines, clouds.v[cloud], clouds.b[cloud]
        taus = 10 ** clouds.logn[cloud, lines.ion] * lines.opacity / b
        if taus.max() < 1 or lines.ion[taus.argmax()] != 0:
            yield Move("disown", v, (cloud,), self._interloper(lines.position[taus.argmax()] + v, b, taus.max()))

    def _as_metal(self, clouds: Clouds, cloud: int) -> Iterator[Move]:
        """An interloper may be one line of a cloud, whose other lines are hidden or are interlopers too."""
        data, lines, b = self._data, self._data.lines, clouds.b[cloud]
        velocities = clouds.v[cloud] - lines.position
        inside = (data.reach[0] < velocities) & (velocities < data.reach[1]) & self.filters.active[lines.ion]
        for line in np.flatnonzero(inside)[np.argsort(lines.ion[inside], kind="stable")][:1]:
            v, ion = velocities[line], lines.ion[line]
            seen = 10 ** clouds.logn[cloud, -1] * data.opacity[-1] / b * data.opacity[ion] / lines.opacity[line]
            same = abs(clouds.v[:, None] - lines.position - v).min(axis=1) < np.maximum(b, data.sigma) / 2
            own = self._cloud(v, b, seen * self.filters.ratios / self.filters.ratios[ion])
            yield Move("identify", v, tuple(np.flatnonzero(same & ~clouds.is_metal).tolist()), own)


def _foreseen_gains(fit: Fit, places: np.ndarray) -> np.ndarray:
    """How far χ² would fall, to second order, if each fixed entry of theta rose by up to 1 and all else followed."""
    n, count, slot = fit.n, len(places), fit.problem.slot.copy()
    slot[places] = n + np.arange(count)
    fitting.solve(fit.data, fit.solution, fit.problem._replace(slot=slot), n + count, Effort(0))
    work = fit.data.work
    cross = work.curvature[n * (n + count) : (n + count) ** 2].reshape(count, -1)
    following = cross[:, :n] @ fit.slot_covariance[:n, :n]
    stiffness = np.maximum(cross[:, n:].diagonal() - (following * cross[:, :n]).sum(axis=1), 1e-9)
    pull = work.gradient[n : n + count] - following @ work.gradient[:n]
    step = np.clip(pull / stiffness, 0, 1)
    return step * (2 * pull - stiffness * step)


def _splits(cloud: Clouds, number: int, promise: float, thorough: bool) -> Iterator[Move]:
    """Two side by side; and, if ``thorough``, a narrow one on a broad one, and a weak one in either wing."""
    shapes = {  # the pair's offsets in b, their widths in b, and the dex that each has less
        "split": ((-0.5, 0.5), (0.7, 0.7), (0.3, 0.3)),
        "nest": ((0, 0), (0.6, 1.4), (0.2, 0.45)),
        "blue wing": ((0.2, -1.2), (0.85, 0.6), (0.1, 0.8)),
        "red wing": ((-0.2, 1.2), (0.85, 0.6), (0.1, 0.8)),
    }
    for kind, (offsets, widths, less) in list(shapes.items())[: None if thorough else 1]:
        pair = cloud + cloud
        pair.v[:] += pair.b * offsets
        pair.b[:] *= widths
        pair.logn[:] -= np.array(less)[:, None] * pair.present
        yield Move(kind, cloud.v[0], (number,), pair, promise)
