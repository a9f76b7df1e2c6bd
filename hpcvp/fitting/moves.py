"""The changes that a generation may try: add a cloud or an interloper, split, merge and remove.

Each is proposed only where the residuals, or the parameters' errors, give it a chance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.engine import Engine, Model
from hpcvp.physics.detection import lsf_filter
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V

# Filters of these widths, in LSF σ, look for what the model lacks.
_SCAN_WIDTHS = (1.2, 2.8, 7.0)
# Gains in χ², before any refit, that earn a trial. Beside other clouds the refit multiplies the gain. Alone in
# the continuum a cloud needs over 4σ, and an interloper, which has every pixel to choose from, nearly 5σ.
_ADD_BESIDE, _ADD_ALONE, _SPLIT, _INTERLOPER = 4.5, 16.0, 3.5, 22.0
# A cloud that is this sure, as (N/σ_N)², is not tried for removal.
_SURE = 30.0
_FIRST_PEAK_SIGMAS, _PROMINENCE_SIGMAS = 5.0, 3.0
_THICKEST_GUESS = 3.0


class Move(NamedTuple):
    """Replace the clouds numbered ``old`` with the rows ``new``. ``at`` is where: a velocity, or a position."""

    kind: str
    at: float
    old: tuple[int, ...]
    new: np.ndarray
    promise: float = 0.0


def _peaks(values: np.ndarray, threshold: np.ndarray | float, half: int) -> np.ndarray:
    """The places above ``threshold`` that nothing within ``half`` of them exceeds."""
    inner = values[1:-1]
    places = np.flatnonzero((inner > values[:-2]) & (inner >= values[2:]) & (values > threshold)[1:-1]) + 1
    return np.array([at for at in places.tolist() if values[at] >= values[max(0, at - half) : at + half + 1].max()], int)


class Proposer:
    """Looks at an engine's latest fit through matched filters, on a grid of velocities shared by all lines."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.step = max(0.5 * engine.sigma, 0.5 * float(engine.scene.width.min()))
        self.velocity = np.arange(engine.reach[0], engine.reach[1], self.step)
        self._pixel = engine.pixel_at(self.velocity)
        relative = engine.line_opacity / engine.opacity[engine.line_ion]
        self._mix = (engine.line_ion == np.arange(len(engine.ions) - 1)[:, None]) * relative
        self._widths = np.array(_SCAN_WIDTHS[: 2 if engine.is_unresolved else 3]) * engine.sigma
        sizes = [float(seen.stretch.width.mean()) for seen in engine.observations]
        filters = {size: [lsf_filter(width / size) for width in self._widths] for size in {round(size, 1) or size for size in sizes}}
        self._filters = [[taps / taps.max() for taps in filters[round(size, 1) or size]] for size in sizes]
        self.active = np.ones(len(engine.ions) - 1, bool)  # the ions that new clouds get

    def _filtered(self, signal: np.ndarray, weight: np.ndarray, widths: int) -> tuple[np.ndarray, np.ndarray]:
        """Σ P·signal and Σ P²·weight around each pixel, for each filter P, with a last pixel of zeros."""
        sums = np.zeros((2, widths, self._engine.pixels + 1))
        for (_, first, stop), filters in zip(self._engine.everywhere.tolist(), self._filters, strict=True):
            for number, taps in enumerate(filters[:widths]):
                inner = slice(len(taps) // 2, len(taps) // 2 + stop - first)
                sums[0, number, first:stop] = np.convolve(signal[first:stop], taps)[inner]
                sums[1, number, first:stop] = np.convolve(weight[first:stop], taps * taps)[inner]
        return sums[0], sums[1]

    def _row(self, v: float, b: float, tau: np.ndarray) -> np.ndarray:
        """A metal cloud whose ions' strongest lines have these central optical depths."""
        engine = self._engine
        tau = np.clip(tau, [0.02 * min(tau.max(), 1) + 1e-3, *[1e-3] * (len(tau) - 1)], _THICKEST_GUESS)
        columns = np.where(self.active, np.log10(tau * b / np.maximum(engine.opacity[:-1], 1e-30)), ABSENT)
        return np.array([v, b, engine.thermal, *columns, ABSENT])

    def _shape(self, width: float) -> tuple[float, float]:
        """The b of a line that the LSF widens to σ = ``width``, and the factor by which it makes it shallower."""
        b = max(np.sqrt(2 * max(width**2 - self._engine.sigma**2, 0)), 1.3 * self._engine.sigma)
        return b, np.sqrt(2) * width / b

    def first_clouds(self) -> np.ndarray:
        """One cloud at each clear peak of the apparent optical depth. Also settles which ions show at all."""
        engine = self._engine
        weight = engine.weight[: engine.pixels].astype(float) ** 2
        signal, information = self._filtered((1 - engine.flux[: engine.pixels]) * weight, weight, 2)
        sigmas = (self._mix @ signal[:, self._pixel]) / np.sqrt(self._mix**2 @ information[:, self._pixel] + 1e-30)
        seen = sigmas[:, 0].max(axis=0) > 3
        self.active[1:] = (sigmas[:, 1:, seen] > 3).any(axis=(0, 2))

        cover = self._filtered(weight, weight, 1)[0][0, self._pixel]
        depth = signal[0, self._pixel] / (cover + 1e-30)
        noise = np.where(cover > 0, np.sqrt(information[0, self._pixel]) / (cover + 1e-30), 10)
        light = np.maximum(1 - depth, np.maximum(2 * noise, 0.02))
        relative = self._mix.sum(axis=0)[:, None]
        line_tau, line_error = -np.log(np.minimum(light, 1.5)) / relative, noise / light / relative
        line_error = np.where((1 - depth < light) & (cover > 0), np.maximum(line_error, 1 / relative), line_error)
        tau, error = np.zeros((2, len(self._mix), len(self.velocity)))
        for ion, own in enumerate(self._mix > 0):
            if own.any():
                precision = line_error[own] ** -2
                error[ion] = precision.sum(axis=0) ** -0.5
                # An unrelated line deepens one member only, so none may be believed far beyond the others.
                ceiling = np.where(1 - depth[own] < light[own], np.inf, 1.6 * line_tau[own] + 2.5 * line_error[own]).min(axis=0)
                tau[ion] = np.minimum((line_tau[own] * precision).sum(axis=0) * error[ion] ** 2, ceiling)
        # Where the lead ion is black, its companions show the structure.
        ratio = np.maximum((tau * seen).sum(axis=1) / max((tau[0] * seen).sum(), 1e-9), 0)[:, None] * self.active[:, None]
        precision = np.divide(ratio, error, out=np.zeros_like(error), where=error > 0) ** 2 * (error[0] > 0.15)
        precision[0] = error[0] ** -2
        spread = precision.sum(axis=0) ** -0.5
        profile = (np.divide(tau, ratio, out=np.zeros_like(tau), where=ratio > 0) * precision).sum(axis=0) * spread**2
        profile = np.convolve(profile, [0.25, 0.5, 0.25], "same")

        rows = []
        for peak, left, right in _prominent(profile, spread, _peaks(profile, _FIRST_PEAK_SIGMAS * spread, 2)):
            half = np.flatnonzero(profile[left : right + 1] > profile[peak] / 2) + left
            near = min(max(peak - half[0], 1), max(half[-1] - peak, 1)) if left < half[0] or half[-1] < right else len(half) / 2
            b, dilution = self._shape(np.sqrt(max(((near + 0.5) * self.step / 1.177) ** 2 - self._widths[0] ** 2, 0)))
            rows.append(self._row(self.velocity[peak], b, tau[:, peak] * max(dilution, 1.3)))
        return np.array(rows).reshape(-1, engine.scene.stride)

    def growth(self, model: Model, *, interlopers: bool) -> list[Move]:
        """Additions and splits, the most promising first. With ``interlopers``, any residual may become one."""
        engine, moves = self._engine, []
        response = engine.weight[: engine.pixels] * (1 - engine.depth)
        signal, information = self._filtered(-engine.residual * response, response**2, len(self._widths))
        pull, stiffness = self._mix @ signal[:, self._pixel], self._mix**2 @ information[:, self._pixel] + 1e-30
        squares = pull**2 / stiffness * self.active[:, None]
        gains = (squares * (pull > 0)).sum(axis=1) - 1.5 * (self.active.sum() - 1)
        gain, width_of = gains.max(axis=0), gains.argmax(axis=0)
        metal = np.flatnonzero(model.is_metal)
        halves = engine.half_widths(model.clouds[metal])
        under = abs(self.velocity - model.clouds[metal, V, None]) < halves[:, None]
        for peak in _peaks(gain, np.where(under.any(axis=0), _ADD_BESIDE, _ADD_ALONE), 4):
            b, dilution = self._shape(self._widths[width_of[peak]])
            tau = dilution * pull[width_of[peak], :, peak] / stiffness[width_of[peak], :, peak]
            moves.append(Move("add", self.velocity[peak], (), self._row(self.velocity[peak], b, tau)[None], gain[peak]))

        unrest = squares.sum(axis=1).max(axis=0) - (self.active.sum() - 1)
        for cloud, inside in zip(metal, under, strict=True):
            if inside.any() and unrest[inside].max() > _SPLIT and model.evidence[cloud].sum() > 100:
                moves += _splits(model.clouds[cloud], cloud, float(unrest[inside].max()))

        alone = (np.maximum(signal, 0) ** 2 / (information + 1e-30))[:, :-1]
        explained = np.zeros(engine.pixels + 1)  # what a metal cloud at each pixel would gain
        np.maximum.at(explained, self._pixel, gain * (pull[:, 0] > 0).any(axis=0))
        for pixel in _peaks(alone.max(axis=0), _INTERLOPER, 6):
            number = alone[:, pixel].argmax()
            if interlopers or alone[number, pixel] > 1.05 * explained[max(0, pixel - 1) : pixel + 2].max():
                (b, dilution), position = self._shape(self._widths[number]), engine.scene.position[pixel]
                row = np.full(engine.scene.stride, ABSENT)
                tau = min(dilution * signal[number, pixel] / information[number, pixel], _THICKEST_GUESS)
                row[[V, B, THERMAL, -1]] = position, b, 0, np.log10(tau * b / engine.opacity[-1])
                moves.append(Move("interloper", position, (), row[None], alone[number, pixel]))
        return sorted(moves, key=lambda move: -move.promise)

    def pruning(self, model: Model) -> Iterator[Move]:
        """Removals and mergers of the clouds whose columns are in doubt, and swaps of one kind for the other."""
        engine, clouds = self._engine, model.clouds
        variance = engine.covariance()[0].diagonal()[engine.scene.head :].reshape(clouds.shape)[:, COLUMN:]
        sureness = np.divide(1, np.log(10) ** 2 * variance, out=np.zeros_like(variance), where=variance > 0).max(axis=1)
        halves = engine.half_widths(clouds)
        for cloud in np.argsort(sureness).tolist():
            if sureness[cloud] < _SURE:
                yield Move("remove", clouds[cloud, V], (cloud,), clouds[:0])
                apart = abs(clouds[:, V] - clouds[cloud, V]) + np.where(np.arange(len(clouds)) == cloud, np.inf, 0)
                other = int(apart.argmin())
                if apart[other] < 0.6 * (halves[cloud] + halves[other]) and (sureness[other], other) > (sureness[cloud], cloud):
                    yield Move("merge", clouds[cloud, V], (cloud, other), _merged(clouds[[cloud, other]]))
            if not model.is_metal[cloud]:
                yield from self._as_metal(clouds[cloud], cloud)

    def _as_metal(self, row: np.ndarray, cloud: int) -> Iterator[Move]:
        """An interloper that lies where the lead ion could be may be a cloud whose other lines another hides."""
        engine = self._engine
        for line in np.flatnonzero(engine.line_ion == 0):
            v = row[V] - engine.line_position[line]
            if engine.reach[0] < v < engine.reach[1]:
                tau = np.zeros(len(self.active))
                tau[0] = 10 ** row[-1] * engine.opacity[-1] / row[B] * engine.opacity[0] / engine.line_opacity[line]
                yield Move("identify", v, (cloud,), self._row(v, row[B], tau)[None])
                return


def _prominent(profile: np.ndarray, spread: np.ndarray, peaks: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The peaks that a clear dip parts from any higher neighbour, each with the dips on its two sides."""
    kept = peaks.tolist()
    while True:
        dips = [left + int(profile[left:right].argmin()) for left, right in zip(kept, kept[1:], strict=False)]
        lower = [min(pair, key=profile.__getitem__) for pair in zip(kept, kept[1:], strict=False)]
        rises = (profile[lower] - profile[dips]) / np.hypot(spread[lower], spread[dips]) if dips else np.empty(0)
        if not len(rises) or rises.min() > _PROMINENCE_SIGMAS / np.sqrt(2):
            break
        kept.remove(lower[rises.argmin()])
    for peak, left, right in zip(kept, [0, *dips], [*dips, len(profile) - 1], strict=False):
        faint = np.flatnonzero(profile[left : right + 1] < 0.3 * profile[peak]) + left
        yield peak, max([left, *faint[faint < peak]]), min([right, *faint[faint > peak]])


def _splits(row: np.ndarray, cloud: int, promise: float) -> list[Move]:
    """Two side by side, and a narrow one on a broad one."""
    present = row[COLUMN:] > ABSENT
    beside, nested = np.tile(row, (2, 2, 1))
    beside[:, V] += np.array([-0.5, 0.5]) * row[B]
    beside[:, B] *= 0.7
    beside[:, COLUMN:] -= 0.3 * present
    nested[:, B] *= 0.6, 1.4
    nested[:, COLUMN:] -= np.array([[0.2], [0.45]]) * present
    return [Move("split", row[V], (cloud,), beside, promise), Move("nest", row[V], (cloud,), nested, 0.5 * promise)]


def _merged(pair: np.ndarray) -> np.ndarray:
    """One cloud with the column, centre and spread of two."""
    columns = np.where(pair[:, COLUMN:] > ABSENT, 10 ** pair[:, COLUMN:], 0)
    share = columns.sum(axis=1) / columns.sum()
    row = share @ pair
    row[B] = np.sqrt(share @ (pair[:, B] ** 2 + 2 * (pair[:, V] - row[V]) ** 2))
    row[COLUMN:] = np.log10(columns.sum(axis=0), out=np.full(columns.shape[1], ABSENT), where=columns.sum(axis=0) > 0)
    return row[None]
