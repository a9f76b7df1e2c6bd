"""``evaluate``: catalogue and truth → metrics.json and a report."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp.analysis import pairing
from hpcvp.analysis.stored import StoredAbsorbers
from hpcvp.errors import InputError
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import UNKNOWN, atomic_table
from hpcvp.report import comparison, metrics
from hpcvp.store import mocks
from hpcvp.store.catalogue import Catalogue, open_catalogue
from hpcvp.store.clouds import read_clouds
from hpcvp.store.doublets import open_doublets
from hpcvp.store.output import Output
from hpcvp.store.stamp import files_of, make_stamp, read_stamp

# The models are compared with the pixels for this many absorbers: enough for the distributions.
_PIXEL_SAMPLE = 500
_ABSORBED = 0.02


def evaluate(
    catalogue: str | Path, against: str | Path, out: str | Path, *, overwrite: bool = False, comm: Any = None
) -> Path:
    """Compare a catalogue with a simulated doublet set, a mock survey, a table of z, logn and b, or a fort.26.

    Writes metrics.json and report.html into the folder ``out``, and returns it. Rank 0 of ``comm`` does the work.
    """
    team, path, reference = Team(comm), Path(catalogue), Path(against)
    files = team.on_root(lambda: [path, *files_of(reference)])
    stamp = team.on_root(lambda: make_stamp("report", None, {}, files))
    with Output(team, Path(out), stamp, folder=True, overwrite=overwrite, inputs=files) as output:
        if not output.finished:
            output.publish({"summary": team.on_root(lambda: _write_report(path, reference, output.result))})
    return output.path


def _write_report(path: Path, reference: Path, folder: Path) -> list[str]:
    values: dict[str, Any] = {}
    figures, doublets = [], None
    with open_catalogue(path) as result:
        is_mock = read_stamp(reference).get("kind") == mocks.KIND
        if not is_mock and (reference.is_dir() or reference.suffix in (".h5", ".hdf5")):
            pairs, doublets = pairing.pair_with_truth(result, open_doublets(reference), _PIXEL_SAMPLE), reference
        else:
            source = reference / mocks.TRUTH_FILE if is_mock else reference
            clouds = [] if is_mock and source.read_text().count("\n") < 2 else read_clouds(source)
            clouds = [cloud._replace(ion=_spelled(cloud.ion)) for cloud in clouds]
            pairs = pairing.pair_with_clouds(result, clouds, _PIXEL_SAMPLE)
        if is_mock and result.is_from_fit:
            values["survey"], truths, found = pairing.match_survey(result, mocks.read_truth(reference))
            if truths:
                widths, sigmas = np.transpose([(truth.ew_rest, truth.significance) for truth in truths])
                figures.append(comparison.survey_figure(widths, sigmas, found))
        elif not len(pairs.paired.rows) and not pairs.totals:
            raise InputError(
                f"{reference}: has no cloud at the ion and redshift of any in {path}; check that they belong together"
            )
        fits = _pixel_fits(result, doublets, pairs)
    values |= {"compared": len(pairs.paired.rows)} | {
        label: metrics.label_metrics(pairs.paired, label) for label in metrics.LABELS if len(pairs.paired.rows)
    }
    values = metrics.plain(values | metrics.pixel_metrics(fits) | ({"totals": pairs.totals} if pairs.totals else {}))
    (folder / "metrics.json").write_text(json.dumps(values, indent=1), encoding="utf-8")
    html = comparison.comparison_page(f"{path.name} against {reference.name}", values, pairs.paired, fits, figures)
    (folder / "report.html").write_text(html, encoding="utf-8")
    return _summary(values)


def _spelled(ion: str) -> str:
    """An ion as the atomic table spells it, or as it is if that lacks it."""
    try:
        return UNKNOWN if ion.lower() == UNKNOWN else atomic_table().name(ion)
    except InputError:
        return ion


def _pixel_fits(result: Catalogue, doublets: Path | None, pairs: pairing.Pairing) -> metrics.PixelFits:
    chi2: tuple[list, list] = ([], [])
    residuals: tuple[list, list] = ([], [])
    stored = StoredAbsorbers(result, doublets)
    for number, clouds in pairs.models.items():
        view = stored[number]
        lines = [line for line in view.lines if any(cloud[0] == line.ion for cloud in clouds)]
        windows = [
            window
            for window in view.windows
            if any(window.position[0] < line.position < window.position[-1] for line in lines)
        ]
        if not windows:
            continue
        flux, error, *models = np.concatenate(
            [(window.flux, window.error, window.model, window.through(lines, clouds)) for window in windows], axis=1
        )
        absorbed = (1 - np.minimum(*models) > _ABSORBED)[error > 0]
        for side, model in enumerate(models):
            misses = (model - flux)[error > 0] / error[error > 0]
            chi2[side].append(np.mean(misses**2))
            residuals[side].extend(misses[absorbed])
    return metrics.PixelFits((np.array(chi2[0]), np.array(chi2[1])), (np.array(residuals[0]), np.array(residuals[1])))


def _summary(values: dict[str, Any]) -> list[str]:
    def listed(figures: dict[str, Any], names: tuple[str, ...]) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {figures[name]:.4g}" for name in names if figures[name] is not None)

    lines = (
        [f"  {listed(values['survey'], ('completeness', 'purity', 'true_above_6_sigma', 'reported'))}"]
        if "survey" in values
        else []
    )
    lines += [
        f"  {name}: {listed(values[label], ('r2', 'rms', 'median_error', 'coverage'))}"
        for label, name in metrics.LABELS.items()
        if label in values
    ]
    return [*lines, f"  {values['compared']:,} clouds compared; open report.html"]
