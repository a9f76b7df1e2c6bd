"""Matched filters over an absorber's pixels, on a grid of velocities that all its lines share."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcvp.fitting.data import AbsorberData
from hpcvp.physics.detection import RED_SIGMA, lsf_filter

# Filters of these widths, in LSF σ, look for what a model lacks.
_WIDTHS = (1.2, 2.8, 7.0)


class Apparent(NamedTuple):
    """The apparent optical depth in each ion's strongest line, from all its lines: shape (ions, velocities)."""

    tau: np.ndarray
    error: np.ndarray


class Filters:
    """``seen`` marks the velocities at which the lead ion absorbs, and ``active`` the ions that absorb there too."""

    def __init__(self, data: AbsorberData) -> None:
        self._data, self.step = data, max(0.5 * data.sigma, 0.5 * float(data.scene.width.min()))
        self.velocity = np.arange(*data.reach, self.step)
        self.pixel, lines = data.pixel_at(self.velocity), data.lines
        self._mix = (lines.ion == np.arange(len(data.ions))[:, None]) * lines.opacity / data.opacity[lines.ion]
        self.widths = np.array(_WIDTHS[: 2 if data.is_unresolved else 3]) * data.sigma
        sizes = [float(seen.stretch.width.mean()) for seen in data.observations]
        sizes = [round(size, 1) or size for size in sizes]
        filters = {size: [lsf_filter(width / size) for width in self.widths] for size in set(sizes)}
        self._taps = [[taps / taps.max() for taps in filters[size]] for size in sizes]

        self._signal, self._information = self.sums((1 - data.flux) * data.weight**2, data.weight**2, 2)
        pull, stiffness = self.by_ion(self._signal, self._information)
        sigmas = (pull / np.sqrt(stiffness)).max(axis=0)
        self.seen = sigmas[0] > RED_SIGMA
        clearest = sigmas[:, self.seen].max(axis=1, initial=0)
        self.active = clearest > RED_SIGMA
        self.active[0] = True
        #: The clearest ion but the lead, if there is one.
        self.companion = 1 + int(clearest[1:].argmax()) if self.active[1:].any() else None

    def sums(self, signal: np.ndarray, weight: np.ndarray, widths: int) -> tuple[np.ndarray, np.ndarray]:
        """Σ P·signal and Σ P²·weight around each pixel, for each filter P, with a last pixel of zeros."""
        sums = np.zeros((2, widths, self._data.pixels + 1))
        for (_, first, stop), filters in zip(self._data.everywhere.tolist(), self._taps, strict=True):
            for number, taps in enumerate(filters[:widths]):
                inner = slice(len(taps) // 2, len(taps) // 2 + stop - first)
                sums[0, number, first:stop] = np.convolve(signal[first:stop], taps)[inner]
                sums[1, number, first:stop] = np.convolve(weight[first:stop], taps * taps)[inner]
        return sums[0], sums[1]

    def by_ion(self, signal: np.ndarray, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Such sums, added over each ion's lines: shape (filters, ions, velocities)."""
        return self._mix @ signal[:, self.pixel], self._mix**2 @ information[:, self.pixel] + 1e-30

    @cached_property
    def apparent(self) -> Apparent:
        weight = self._data.weight**2
        cover = self.sums(weight, weight, 1)[0][0, self.pixel]
        depth = self._signal[0, self.pixel] / (cover + 1e-30)
        noise = np.where(cover > 0, np.sqrt(self._information[0, self.pixel]) / (cover + 1e-30), 10)
        light, relative = np.maximum(1 - depth, np.maximum(2 * noise, 0.02)), self._mix.sum(axis=0)[:, None]
        is_black = (1 - depth < light) & (cover > 0)
        line_tau, line_error = -np.log(np.minimum(light, 1.5)) / relative, noise / light / relative
        line_error = np.where(is_black, np.maximum(line_error, 1 / relative), line_error)
        # An unrelated line deepens one member only, so none may be believed far beyond the others.
        ceiling = np.where(is_black, np.inf, 1.6 * line_tau + 2.5 * line_error)
        tau, error = np.zeros((2, len(self._mix), len(self.velocity)))
        for ion, own in enumerate(self._mix > 0):
            if own.any():
                precision = line_error[own] ** -2
                error[ion] = precision.sum(axis=0) ** -0.5
                mean = (line_tau[own] * precision).sum(axis=0) * error[ion] ** 2
                tau[ion] = np.minimum(mean, ceiling[own].min(axis=0))
        return Apparent(tau, error)

    @cached_property
    def ratios(self) -> np.ndarray:
        """Each ion's optical depth over the lead's, where the lead is not black; 0 for an ion that does not show."""
        ratios = self.active.astype(float)
        if self.companion is not None:
            tau, error = self.apparent
            # Each velocity counts by how well it gives the ratio, and none for more than the ratio's own scatter.
            weight = self.seen / (error**2 + (0.3 * tau[0]) ** 2 + 1e-30) / (1 + (error[0] / 0.3) ** 2)
            ratios *= np.clip((weight * tau) @ tau[0] / (weight @ tau[0] ** 2 + 1e-30), 1e-3, 10)
        return ratios
