"""The velocity stack: each transition's data, model, clouds and residuals against velocity."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

DATA, MODEL, CLOUD, INTERLOPER = "#222222", "#d55e00", "#0072b2", "#009e73"
_ROWS_PER_COLUMN, _PANEL_INCHES, _DPI = 6, 1.55, 100
# Residuals are drawn in a strip above the data, which spans this many σ each way.
_STRIP_SIGMAS = 4.0


class Panel(NamedTuple):
    """One transition. ``error`` is 0 where there are no data; ``clouds`` holds each cloud's own flux."""

    label: str
    velocity: np.ndarray
    flux: np.ndarray
    error: np.ndarray
    model: np.ndarray
    clouds: Sequence[np.ndarray]
    ticks: Sequence[float]
    interlopers: Sequence[float] = ()
    band: tuple[np.ndarray, np.ndarray] | None = None


def draw_stack(path: Path, title: str, panels: Sequence[Panel], limits: tuple[float, float]) -> tuple[int, int]:
    """Save the figure, and return its size in pixels."""
    columns = max(1, -(-len(panels) // _ROWS_PER_COLUMN))
    rows = max(1, -(-len(panels) // columns))
    width, height = 4.5 + 4.5 * columns, 1.0 + max(rows * _PANEL_INCHES, min(rows, 2) * 2.1)
    figure = Figure(figsize=(width, height), dpi=_DPI)
    # Fixed margins, since working them out would take longer than the drawing.
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.75 / width,
        right=1 - 0.15 / width,
        top=1 - 0.45 / height,
        bottom=0.55 / height,
        hspace=0.06,
        wspace=0.11,
    )
    figure.text(0.75 / width, 1 - 0.3 / height, title, fontsize=10, parse_math=False)
    figure.text(0.1 / width, 0.5, "normalised flux, with residuals (±2σ) above", rotation=90, va="center", fontsize=9)
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(grid[number % rows, number // rows])
        _draw_panel(axes, panel, limits)
        if number % rows == rows - 1 or number == len(panels) - 1:
            axes.set_xlabel("velocity (km/s)")
        else:
            axes.tick_params(labelbottom=False)
    figure.savefig(path, pil_kwargs={"compress_level": 3})
    return round(width * _DPI), round(height * _DPI)


def _draw_panel(axes: Axes, panel: Panel, limits: tuple[float, float]) -> None:
    shown, x = (panel.velocity >= limits[0]) & (panel.velocity <= limits[1]) & (panel.error > 0), panel.velocity
    noise = float(np.median(panel.error[shown])) if shown.any() else 0.02
    lowest = np.nanmin(panel.model[shown], initial=1.0)
    top, bottom = 1 + 3 * noise, max(lowest - 4 * noise, -3 * noise - 0.02)
    span = top - bottom
    bottom, middle, per_sigma = bottom - 0.16 * span, top + 0.3 * span, 0.17 * span / _STRIP_SIGMAS
    flux = np.where(panel.error > 0, panel.flux, np.nan)
    residual = np.clip(
        (flux - panel.model) / np.where(panel.error > 0, panel.error, np.nan), -_STRIP_SIGMAS, _STRIP_SIGMAS
    )
    axes.axhspan(middle - 2 * per_sigma, middle + 2 * per_sigma, color="#e6e6e6", lw=0)
    axes.plot(x, middle + per_sigma * residual, color="#666666", lw=0.6, drawstyle="steps-mid")
    axes.hlines([0, 1], *limits, color="#bbbbbb", lw=0.6)
    axes.plot(x, flux, color=DATA, lw=0.8, drawstyle="steps-mid")
    own = [np.column_stack([x, np.where(cloud < 1 - 0.1 * noise, cloud, np.nan)]) for cloud in panel.clouds]
    axes.add_collection(LineCollection(own, colors=CLOUD, linewidths=0.7, alpha=0.7))
    if panel.band is not None:
        axes.fill_between(x, *panel.band, color=MODEL, alpha=0.35, lw=0)
    axes.plot(x, panel.model, color=MODEL, lw=1.2)
    for ticks, colour in ((panel.ticks, CLOUD), (panel.interlopers, INTERLOPER)):
        axes.vlines(ticks, top, top + 0.1 * span, color=colour, lw=1.3)
    axes.text(0.008, 0.03, panel.label, transform=axes.transAxes, fontsize=9, parse_math=False)
    axes.set(xlim=limits, ylim=(bottom, middle + 0.2 * span))
    axes.locator_params("y", nbins=5)
    axes.set_yticks([tick for tick in axes.get_yticks() if max(bottom, -1e-9) <= tick <= 1 + 1e-9])
    axes.tick_params(labelsize=8)
