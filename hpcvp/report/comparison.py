"""The figures of a comparison, after Figs. 6 to 9 of Stemock et al., and the page that holds them."""

import base64
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcvp.report import page
from hpcvp.report.metrics import LABELS, STRONG_SIGMAS, Paired, PixelFits, binned_shares
from hpcvp.report.stack import CLOUD, DATA, MODEL

_BANDS, _LEAST_IN_BIN, _MOST_POINTS = ((0.135, 99.865), (2.275, 97.725), (15.865, 84.135)), 25, 3000
_COLUMNS = {"r2": "R²", "rms": "RMS error", "median_error": "median error", "bias": "bias", "coverage": "68% coverage"}


def panels(columns: int, rows: int = 1) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(3.7 * columns, 3.1 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def residual_bands(row: Sequence[Axes], paired: Paired) -> None:
    """The median residual against the reference, within bands that hold 68, 95 and 99.7%."""
    for axes, (label, name) in zip(row, LABELS.items(), strict=True):
        true, miss = paired.reference[label], paired.rows[label] - paired.reference[label]
        edges = np.linspace(true.min(), true.max(), 1 + min(32, len(true) // (2 * _LEAST_IN_BIN)))
        groups = [miss[(true >= low) & (true <= high)] for low, high in zip(edges, edges[1:], strict=False)]
        full = [number for number, group in enumerate(groups) if len(group) >= _LEAST_IN_BIN]
        if len(full) < 4:
            axes.plot(true, miss, ".", color=CLOUD)
        else:
            middle = (edges[1:] + edges[:-1])[full] / 2
            for band in _BANDS:
                axes.fill_between(
                    middle,
                    *np.transpose([np.percentile(groups[number], band) for number in full]),
                    color=CLOUD,
                    alpha=0.28,
                    lw=0,
                )
            axes.plot(middle, [np.median(groups[number]) for number in full], ".", color=DATA)
        axes.axhline(0, color="#999999", lw=0.7)
        axes.set(xlabel=f"reference {name}", ylabel="measured − reference")


def _cloud_figures(paired: Paired) -> Iterator[tuple[str, Figure]]:
    figure, axes = panels(3)
    residual_bands(axes[0], paired)
    yield "Residuals: the median, with bands that hold 68, 95 and 99.7%", figure
    figure, axes = panels(3)
    for each, (label, name) in zip(axes[0], LABELS.items(), strict=True):
        rows, true = paired.rows[:_MOST_POINTS], paired.reference[label][:_MOST_POINTS]
        each.errorbar(
            true,
            rows[label],
            np.nan_to_num(rows[f"{label}_err"]) if len(true) < 200 else None,
            fmt=".",
            ms=5 if len(true) < 200 else 2,
            lw=0.6,
            color=CLOUD,
        )
        each.axline((true[0], true[0]), slope=1, color=MODEL, lw=0.8)
        each.set(xlabel=f"reference {name}", ylabel=f"measured {name}")
    yield "One to one", figure
    figure, axes = panels(3)
    for each, (label, name) in zip(axes[0], LABELS.items(), strict=True):
        _cumulative(each, (paired.rows[label], paired.reference[label]), name)
    yield "Cumulative distributions", figure


def _cumulative(axes: Axes, pair: tuple[np.ndarray, np.ndarray], name: str) -> None:
    shares = np.linspace(0.002, 0.998, 300)
    for values, colour, style, label in zip(pair, (CLOUD, MODEL), ("-", "--"), ("measured", "reference"), strict=True):
        axes.plot(np.quantile(values, shares, method="inverted_cdf"), shares, style, color=colour, label=label)
    axes.set(xlabel=name, ylabel="share below")
    axes.legend()


def _pixel_figure(fits: PixelFits) -> tuple[str, Figure]:
    figure, axes = panels(2)
    _cumulative(axes[0, 0], fits.chi2, "χ² per pixel")
    edges = np.linspace(-5, 5, 41)
    for values, colour, label in zip(fits.residuals, (CLOUD, MODEL), ("measured", "reference"), strict=True):
        axes[0, 1].stairs(np.histogram(values, edges)[0] / max(len(values), 1) / 0.25, edges, color=colour, label=label)
    axes[0, 1].plot(edges, np.exp(-0.5 * edges**2) / np.sqrt(2 * np.pi), ":", color=DATA, label="unit Gaussian")
    axes[0, 1].set(xlabel="(model − flux)/σ in absorbed pixels", ylabel="density")
    axes[0, 1].legend(fontsize=8)
    return "The models against the pixels", figure


def survey_figure(ew_rest: np.ndarray, sigmas: np.ndarray, found: np.ndarray) -> tuple[str, Figure]:
    figure, axes = panels(2)
    for each, values, name in zip(
        axes[0], (sigmas, ew_rest), ("weaker member's significance (σ)", "rest equivalent width (Å)"), strict=True
    ):
        values = np.maximum(values, 1e-3 * values.max())
        edges = np.geomspace(values.min() * 0.99, values.max() * 1.01, 13)
        each.stairs(binned_shares(values, found, edges)[0], edges, baseline=None, color=CLOUD, lw=1.5)
        each.set(xscale="log", xlabel=name, ylabel="share found", ylim=(0, 1.05))
    axes[0, 0].axvline(STRONG_SIGMAS, color="#999999", lw=0.7)
    return "Completeness", figure


def _number(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def comparison_page(
    title: str, metrics: dict[str, Any], paired: Paired, fits: PixelFits, figures: list[tuple[str, Figure]]
) -> str:
    """One self-contained page. ``metrics`` are plain, as in metrics.json."""
    body = [
        page.tag(
            "p", f"{metrics['compared']:,} clouds compared. R² is the usual one, against the variance of the reference."
        )
    ]
    if "survey" in metrics:
        body += [
            page.tag("h2", "The survey"),
            page.table(
                ("figure", "value"),
                [(name.replace("_", " "), _number(value)) for name, value in metrics["survey"].items()],
            ),
        ]
    if metrics["compared"]:
        rows = [
            (name, *(_number(metrics[label][column]) for column in _COLUMNS), _number(metrics[label]["ks"]["p"]))
            for label, name in LABELS.items()
        ]
        body += [page.tag("h2", "Clouds"), page.table(("", *_COLUMNS.values(), "KS p"), rows)]
        figures = [*figures, *_cloud_figures(paired)]
    if metrics.get("totals"):
        body += [
            page.tag("h2", "Total columns"),
            page.tag(
                "div",
                page.table(
                    list(metrics["totals"][0]), [list(map(_number, row.values())) for row in metrics["totals"][:200]]
                ),
                class_="scroll",
            ),
        ]
    if len(fits.chi2[0]):
        rows = [
            (
                name.replace("_", " "),
                *(
                    _number(metrics[name][side].get(what))
                    for side in ("catalogue", "reference")
                    for what in ("mean", "std")
                ),
                _number(metrics[name]["ks"]["p"]),
            )
            for name in ("chi2_per_pixel", "normalised_residuals")
        ]
        body += [
            page.tag("h2", "Pixels"),
            page.table(("", "mean", "spread", "reference mean", "reference spread", "KS p"), rows),
        ]
        figures = [*figures, _pixel_figure(fits)]
    for heading, figure in figures:
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=100)
        body += [
            page.tag("h2", heading),
            page.tag("img", src=f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}", alt=heading),
        ]
    return page.document(title, *body)
