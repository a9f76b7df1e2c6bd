"""``plot``: catalogue → figures, and a page to browse them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp import flags
from hpcvp.analysis.stored import StoredAbsorber, StoredAbsorbers, as_clouds
from hpcvp.errors import InputError
from hpcvp.parallel.progress import progress
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import C_KMS, UNKNOWN, log_velocity
from hpcvp.report import text, vetting
from hpcvp.report.stack import Panel, draw_stack
from hpcvp.store.catalogue import Catalogue, open_catalogue
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp

_LIMIT_FIT, _LIMIT_PREDICT = 200, 24


def plot(
    catalogue: str | Path,
    out: str | Path,
    *,
    limit: int | None = None,
    systems: Sequence[int] | None = None,
    overwrite: bool = False,
    comm: Any = None,
) -> Path:
    """Draw the ``limit`` most doubtful absorbers, or the given rows of the systems table, into the folder ``out``.

    Returns the folder, which has an index.html. A catalogue from ``predict`` needs its doublet set to be where it
    was. Collective over ``comm``.
    """
    team, path = Team(comm), Path(catalogue)
    with open_catalogue(path) as result:
        chosen = team.on_root(lambda: _choose(result, limit, systems))
        stored = StoredAbsorbers(result)
        stamp = team.on_root(lambda: make_stamp("set of figures", None, {"systems": chosen}, stored.files))
        with Output(team, Path(out), stamp, folder=True, overwrite=overwrite, inputs=stored.files) as output:
            if output.finished:
                return output.path
            entries: dict[int, vetting.Drawn] = {}

            def draw(number: int) -> vetting.Drawn:
                view, name = stored[number], f"system-{number:06d}.png"
                return vetting.Drawn(
                    number, view.system, name, draw_stack(output.result / name, _title(view.system), *_stack(view))
                )

            def collect(entry: vetting.Drawn) -> None:
                entries[entry.number] = entry
                advance(1)

            def write_page() -> None:
                html = vetting.vetting_page(path.name, [entries[number] for number in chosen], len(result["systems"]))
                (output.result / "index.html").write_text(html, encoding="utf-8")

            with progress(team, "plot", len(chosen)) as advance:
                share_out(team, chosen, draw, collect)
            team.on_root(write_page)
            output.publish({"summary": [f"  {len(chosen)} figures; open index.html"]})
    return output.path


def _choose(result: Catalogue, limit: int | None, systems: Sequence[int] | None) -> list[int]:
    count = len(result["systems"])
    if any(not 0 <= number < count for number in systems or ()) or (limit is not None and limit < 1):
        raise InputError(
            f"{result.path}: has systems 0 to {count - 1}; give --system among them, or a positive --limit"
        )
    if systems:
        return list(dict.fromkeys(systems))
    limit = limit or (_LIMIT_FIT if result.is_from_fit else _LIMIT_PREDICT)
    numbers, scores, start = np.empty(0, int), np.empty(0), 0
    for rows in result.blocks("systems"):
        numbers, scores = np.append(numbers, start + np.arange(len(rows))), np.append(scores, vetting.doubt(rows))
        best = np.argsort(-scores, kind="stable")[:limit]
        numbers, scores, start = numbers[best], scores[best], start + len(rows)
    return numbers.tolist()


def _title(system: np.void) -> str:
    place = f" at z = {system['z']:.6f}" * bool(np.isfinite(system["z"]))
    column = text.total_column(system, 2)
    return (
        f"{vetting.name_of(system)[-40:]}: {system['ion'].decode()}{place},  log N {column}, "
        f" χ²/dof {system['chi2'] / max(system['dof'], 1):.2f}"
    )


def _stack(view: StoredAbsorber) -> tuple[list[Panel], tuple[float, float]]:
    """A panel for each line in each file, and the velocities to show."""
    is_loose = view.components["ion"] == UNKNOWN.encode()
    metals, loose = view.components[~is_loose], view.components[is_loose]
    margin = max(
        [70.0, *(3 * C_KMS / window.resolution.min() for window in view.windows if window.resolution.min() > 0)]
    )
    if "confidence" not in (view.system.dtype.names or ()) and view.system["flags"] & (flags.POOR_FIT | flags.MULTIPLE):
        margin = float(np.ptp(view.windows[0].position)) / 2  # what the one cloud misses may be anywhere
    low, high = (
        (metals["v"] - 1.5 * metals["b"]).min(initial=0) - margin,
        (metals["v"] + 1.5 * metals["b"]).max(initial=0) + margin,
    )
    rest, panels, several = C_KMS * np.log1p(view.system["z"]), [], len({window.file for window in view.windows}) > 1
    for line in view.lines:
        own = metals[metals["ion"] == line.ion.encode()]
        for window in view.windows:
            velocity = window.position - line.position
            if np.count_nonzero((velocity > low + 0.9 * margin - 20) & (velocity < high - 0.9 * margin + 20)) > 0:
                clouds = [window.through([line], [cloud]) for cloud in as_clouds(own)] if len(own) > 1 else []
                ticks = list(log_velocity(loose["wavelength"]) - rest - line.position) if len(loose) else []
                label = line.name + f" (file {window.file + 1})" * several
                panels.append(
                    Panel(
                        label,
                        velocity,
                        window.flux,
                        window.error,
                        window.model,
                        clouds,
                        list(own["v"]),
                        ticks,
                        window.band,
                    )
                )
    return panels, (low, high)
