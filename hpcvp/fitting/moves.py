"""The changes that a generation may try: add a cloud or an interloper, split, merge and remove.

Each is proposed only where the residuals, or the parameters' errors, give it a chance.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.engine import Engine, Model
from hpcvp.physics.detection import lsf_filter
from hpcvp.physics.peaks import local_peaks, prominent_peaks
from hpcvp.physics.scene import ABSENT, COLUMN, THERMAL, B, V

# Filters of these widths, in LSF σ, look for what the model lacks.
_SCAN_WIDTHS = (1.2, 2.8, 7.0)
# Gains in χ², before any refit, that earn a trial. Beside other clouds the refit multiplies the gain. Alone in
# the continuum a cloud needs over 4σ, and an interloper, which has every pixel to choose from, nearly 5σ.
_ADD_BESIDE, _ADD_ALONE, _SPLIT, _INTERLOPER_BESIDE, _INTERLOPER_ALONE = 3.0, 14.0, 3.5, 8.0, 20.0
#: A cloud that is this sure, as (N/σ_N)², is tried for removal only as a long shot.
SURE = 30.0
# So, from these, as part of another cloud or as an interloper; and as part of two others. From the last, never.
_DISTINCT, _DISTINCT_OF_THREE, _CERTAIN = 6.0, 1.5, 200.0
# No split of a cloud whose lines add up to less than this in χ² can pay for itself.
_WORTH_SPLITTING = 150.0
# Nor can a temperature, unless two of its ions each add up to this.
_WORTH_HEATING = 300.0
# It is tried where it promises this in χ², a third of its penalty.
_HEAT = 1.5
_FIRST_PEAK_SIGMAS = 5.0
_THICKEST_GUESS = 3.0


class Move(NamedTuple):
    """Replace the clouds numbered ``old`` with the rows ``new``. ``at`` is where: a velocity, or a position."""

    kind: str
    at: float
    old: tuple[int, ...]
    new: np.ndarray
    promise: float = 0.0
    is_bare: bool = False  # judged by the criterion alone, with no margin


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
        filters = {
            size: [lsf_filter(width / size) for width in self._widths]
            for size in {round(size, 1) or size for size in sizes}
        }
        self._filters = [[taps / taps.max() for taps in filters[round(size, 1) or size]] for size in sizes]
        self._survey()

    def _survey(self) -> None:
        """Settle which ions show at all, how strong each is beside the lead, and which companion is clearest."""
        engine = self._engine
        weight = engine.weight[: engine.pixels].astype(float) ** 2
        signal, information = self._filtered((1 - engine.flux[: engine.pixels]) * weight, weight, 2)
        self._signal, self._information = signal[0, self._pixel], information[0, self._pixel]
        pull, stiffness = self._mix @ signal[:, self._pixel], self._mix**2 @ information[:, self._pixel] + 1e-30
        sigmas = (pull / np.sqrt(stiffness)).max(axis=0)
        self._seen = sigmas[0] > 3
        clearest = sigmas[:, self._seen].max(axis=1, initial=0)
        self.active = clearest > 3  # the ions that new clouds get
        self.active[0] = True
        self.companion = 1 + int(clearest[1:].argmax()) if self.active[1:].any() else None
        depth = pull[0][:, self._seen].sum(axis=1) / (stiffness[0][:, self._seen].sum(axis=1) + 1e-30)
        self.ratios = np.clip(depth / max(depth[0], 1e-9), 1e-3, 10) * self.active
        self.ratios[0] = 1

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
        """One cloud at each clear peak of the apparent optical depth."""
        engine, seen = self._engine, self._seen
        weight = engine.weight[: engine.pixels].astype(float) ** 2
        cover = self._filtered(weight, weight, 1)[0][0, self._pixel]
        depth = self._signal / (cover + 1e-30)
        noise = np.where(cover > 0, np.sqrt(self._information) / (cover + 1e-30), 10)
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
                ceiling = np.where(
                    1 - depth[own] < light[own], np.inf, 1.6 * line_tau[own] + 2.5 * line_error[own]
                ).min(axis=0)
                tau[ion] = np.minimum((line_tau[own] * precision).sum(axis=0) * error[ion] ** 2, ceiling)
        # Where the lead ion is black, its companions show the structure.
        ratio = (
            np.maximum((tau * seen).sum(axis=1) / max((tau[0] * seen).sum(), 1e-9), 0)[:, None] * self.active[:, None]
        )
        precision = np.divide(ratio, error, out=np.zeros_like(error), where=error > 0) ** 2 * (error[0] > 0.15)
        precision[0] = error[0] ** -2
        spread = precision.sum(axis=0) ** -0.5
        profile = (np.divide(tau, ratio, out=np.zeros_like(tau), where=ratio > 0) * precision).sum(axis=0) * spread**2
        profile = np.convolve(profile, [0.25, 0.5, 0.25], "same")

        rows = []
        for peak, left, right in prominent_peaks(profile, spread, _FIRST_PEAK_SIGMAS):
            half = np.flatnonzero(profile[left : right + 1] > profile[peak] / 2) + left
            near = (
                min(max(peak - half[0], 1), max(half[-1] - peak, 1))
                if left < half[0] or half[-1] < right
                else len(half) / 2
            )
            b, dilution = self._shape(np.sqrt(max(((near + 0.5) * self.step / 1.177) ** 2 - self._widths[0] ** 2, 0)))
            rows.append(self._row(self.velocity[peak], b, tau[:, peak] * max(dilution, 1.3)))
        return np.array(rows).reshape(-1, engine.scene.stride)

    def growth(self, model: Model, *, thorough: bool) -> list[Move]:
        """Additions and splits, the most promising first. ``thorough`` adds the long shots."""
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
        for peak in local_peaks(
            gain, np.where(under.any(axis=0) & (not engine.is_unresolved), _ADD_BESIDE, _ADD_ALONE), 4
        ):
            b, dilution = self._shape(self._widths[width_of[peak]])
            tau = dilution * pull[width_of[peak], :, peak] / stiffness[width_of[peak], :, peak]
            moves.append(Move("add", self.velocity[peak], (), self._row(self.velocity[peak], b, tau)[None], gain[peak]))

        misfit = squares.sum(axis=1).max(axis=0) - (self.active.sum() - 1)
        for cloud, inside in zip(metal.tolist(), under, strict=True):
            row, promise = model.clouds[cloud], float(misfit[inside].max(initial=0))
            desaturated = self._desaturated(row)
            if desaturated is not row and not engine.is_unresolved:
                moves.append(Move("widen", row[V], (cloud,), desaturated[None], promise))
            if model.evidence[cloud].sum() > _WORTH_SPLITTING and (
                thorough or promise > (_ADD_ALONE if engine.is_unresolved else _SPLIT)
            ):
                moves += _splits(desaturated, cloud, promise, thorough)

        alone = (np.maximum(signal, 0) ** 2 / (information + 1e-30))[:, :-1]
        explained = np.zeros(engine.pixels + 1)  # what a metal cloud at each pixel would gain
        np.maximum.at(explained, self._pixel.ravel(), np.tile(gain * (pull[:, 0] > 0).any(axis=0), len(self._pixel)))
        for pixel in local_peaks(
            alone.max(axis=0), np.where(thorough & (engine.depth > 0.01), _INTERLOPER_BESIDE, _INTERLOPER_ALONE), 6
        ):
            number = alone[:, pixel].argmax()
            if thorough or alone[number, pixel] > 1.05 * explained[max(0, pixel - 1) : pixel + 2].max():
                (b, dilution), position = self._shape(self._widths[number]), engine.scene.position[pixel]
                row = self._interloper(position, b, dilution * signal[number, pixel] / information[number, pixel])
                moves.append(Move("interloper", position, (), row, alone[number, pixel]))
        return sorted(moves, key=lambda move: -move.promise)

    def heating(self, model: Model) -> list[Move]:
        """A temperature for each cloud whose heavier ions ask to be narrower, or whose saturation may hide that."""
        cold = np.zeros(model.clouds.shape, bool)
        cold[:, THERMAL] = (model.clouds[:, THERMAL] == 0) & ((model.evidence > _WORTH_HEATING).sum(axis=1) > 1)
        if self._engine.widths != "auto" or not cold.any():
            return []
        moves, gains = [], self._engine.foreseen_gains(model, cold, 1)
        for cloud, gain in zip(np.flatnonzero(cold[:, THERMAL]).tolist(), gains, strict=True):
            row = model.clouds[cloud]
            if (desaturated := self._desaturated(row)) is not row or gain > _HEAT:
                moves.append(Move("heat", row[V], (cloud,), desaturated[None] + 0.5 * cold[cloud], gain))
        return moves

    def _desaturated(self, row: np.ndarray) -> np.ndarray:
        """A narrow, saturated cloud as a wider, thinner one of about the same equivalent width; any other as it is.

        Such a cloud fits a blend nearly as well as the truth does, and least squares does not find the way back.
        """
        tau = (10 ** row[COLUMN:] * self._engine.opacity).max() / row[B]
        if tau < 2 * _THICKEST_GUESS or row[B] > self._engine.sigma:
            return row
        desaturated = row.copy()
        desaturated[B] *= np.sqrt(np.log1p(tau) / np.log1p(_THICKEST_GUESS))
        ceiling = np.log10(_THICKEST_GUESS * desaturated[B] / np.maximum(self._engine.opacity, 1e-30))
        desaturated[COLUMN:] = np.minimum(row[COLUMN:], ceiling)
        return desaturated

    def column_snr2(self, model: Model) -> np.ndarray:
        """(N/σ_N)² of each cloud in the engine's latest fit."""
        variance = self._engine.covariance()[0].diagonal()[self._engine.scene.head :].reshape(model.clouds.shape)
        return 1 / (np.log(10) ** 2 * np.where(model.is_metal, variance[:, COLUMN], variance[:, -1]) + 1e-30)

    def pruning(self, model: Model, *, thorough: bool) -> list[Move]:
        """Removals and mergers of the clouds whose columns are in doubt, and swaps of one kind for the other."""
        engine, clouds, moves = self._engine, model.clouds, []
        column_snr2, halves = self.column_snr2(model), engine.half_widths(clouds)
        sure, distinct, distinct_of_three = (_CERTAIN,) * 3 if thorough else (SURE, _DISTINCT, _DISTINCT_OF_THREE)
        for cloud, (row, is_metal) in enumerate(zip(clouds, model.is_metal, strict=True)):
            if column_snr2[cloud] < sure:
                moves.append(Move("remove", row[V], (cloud,), clouds[:0]))
            if engine.widths == "auto" and row[THERMAL] > 0:
                moves.append(Move("cool", row[V], (cloud,), row[None] * (np.arange(len(row)) != THERMAL)))
            if not is_metal:
                moves += self._as_metal(row, cloud)
            elif column_snr2[cloud] < distinct:
                moves += self._as_interloper(row, cloud)
        order = np.argsort(clouds[:, V]).tolist()
        for size, kind, least in ((2, "merge", distinct), (3, "merge 3", distinct_of_three)):
            for group in zip(*(order[at:] for at in range(size)), strict=False):
                members, (first, *_, last) = list(group), group
                are_close = clouds[last, V] - clouds[first, V] < 0.6 * (halves[first] + halves[last])
                if are_close and column_snr2[members].min() < least:
                    moves.append(Move(kind, clouds[members, V].mean(), group, merged(clouds[members])))
        return moves

    def _interloper(self, position: float, b: float, tau: float) -> np.ndarray:
        row = np.full((1, self._engine.scene.stride), ABSENT)
        row[0, [V, B, THERMAL, -1]] = position, b, 0, np.log10(min(tau, _THICKEST_GUESS) * b / self._engine.opacity[-1])
        return row

    def _as_interloper(self, row: np.ndarray, cloud: int) -> Iterator[Move]:
        """A doubtful cloud may be an unrelated line in its strongest transition."""
        engine = self._engine
        taus = 10 ** row[COLUMN + engine.line_ion] * engine.line_opacity / row[B]
        if taus.max() < 1 or engine.line_ion[taus.argmax()] != 0:
            yield Move(
                "disown",
                row[V],
                (cloud,),
                self._interloper(engine.line_position[taus.argmax()] + row[V], row[B], taus.max()),
            )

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


def _splits(row: np.ndarray, cloud: int, promise: float, thorough: bool) -> list[Move]:
    """Two side by side; or, if ``thorough``, a narrow one on a broad one, and a weak one in either wing."""
    present = row[COLUMN:] > ABSENT
    beside, nested, blue, red = np.tile(row, (4, 2, 1))
    beside[:, V] += np.array([-0.5, 0.5]) * row[B]
    beside[:, B] *= 0.7
    beside[:, COLUMN:] -= 0.3 * present
    nested[:, B] *= 0.6, 1.4
    nested[:, COLUMN:] -= np.array([[0.2], [0.45]]) * present
    for pair, side in ((blue, -1), (red, 1)):
        pair[:, V] += side * np.array([-0.2, 1.2]) * row[B]
        pair[:, B] *= 0.85, 0.6
        pair[:, COLUMN:] -= np.array([[0.1], [0.8]]) * present
    pairs = {"split": beside} | ({"nest": nested, "blue wing": blue, "red wing": red} if thorough else {})
    return [Move(kind, row[V], (cloud,), pair, promise) for kind, pair in pairs.items()]


def merged(rows: np.ndarray) -> np.ndarray:
    """One cloud with the column, centre and spread of several."""
    columns = np.where(rows[:, COLUMN:] > ABSENT, 10 ** rows[:, COLUMN:], 0)
    share = columns.sum(axis=1) / columns.sum()
    row = share @ rows
    row[B] = np.sqrt(share @ (rows[:, B] ** 2 + 2 * (rows[:, V] - row[V]) ** 2))
    row[COLUMN:] = np.log10(columns.sum(axis=0), out=np.full(columns.shape[1], ABSENT), where=columns.sum(axis=0) > 0)
    return row[None]
