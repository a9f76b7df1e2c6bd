"""``plot``: catalogue → figures, and a page to browse them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcvp import flags
from hpcvp.errors import InputError
from hpcvp.parallel.progress import progress
from hpcvp.parallel.sharing import share_out
from hpcvp.parallel.team import Team
from hpcvp.physics.atomic import C_KMS, UNKNOWN, Transition, atomic_table, log_velocity
from hpcvp.physics.instrument import pixel_widths
from hpcvp.physics.profile import absorb
from hpcvp.physics.rebin import valid_pixels
from hpcvp.physics.scene import MIN_B
from hpcvp.report import text, vetting
from hpcvp.report.stack import Panel, draw_stack
from hpcvp.store.catalogue import Catalogue, open_catalogue
from hpcvp.store.doublets import open_doublets
from hpcvp.store.output import Output
from hpcvp.store.stamp import make_stamp

_LIMIT_FIT, _LIMIT_PREDICT = 200, 24
Stack = tuple[list[Panel], tuple[float, float]]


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
        stack = _stacks_of_fit(result) if result.is_from_fit else _stacks_of_predict(result)
        stamp = team.on_root(lambda: make_stamp("set of figures", None, {"systems": chosen}, [path]))
        with Output(team, Path(out), stamp, folder=True, overwrite=overwrite) as output:
            if output.finished:
                return output.path
            entries: dict[int, vetting.Entry] = {}

            def draw(number: int) -> vetting.Entry:
                system, name = result["systems"][number], f"system-{number:06d}.png"
                return vetting.Entry(number, system, name, draw_stack(output.result / name, _title(system), *stack(number)))

            def collect(entry: vetting.Entry) -> None:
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
        raise InputError(f"{result.path}: has systems 0 to {count - 1}; give --system among them, or a positive --limit")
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
    column = text.measured(system["logn_total"], system["logn_total_err"], 2, system["flags"])
    return f"{vetting.name_of(system)[-40:]}: {system['ion'].decode()}{place},  log N {column},  χ²/dof {system['chi2'] / max(system['dof'], 1):.2f}"


def _cloud_flux(position: np.ndarray, width: np.ndarray, resolution: Any, lines: Sequence[Transition], row: np.void) -> np.ndarray:
    return absorb(position, width, resolution, lines, [lines[0].ion], np.array([[row["v"], max(row["b"], MIN_B), 0, row["logn"]]]))


def _is_drawn(components: np.ndarray) -> np.ndarray:
    return np.isfinite(components["v"]) & (components["flags"] & (flags.UPPER_LIMIT | flags.NO_DATA) == 0)


def _stacks_of_fit(result: Catalogue) -> Callable[[int], Stack]:
    def stack(number: int) -> Stack:
        components, lines, segments = (result[name][result.span(name, number)] for name in ("components", "lines", "segments"))
        components, rest = components[_is_drawn(components)], C_KMS * np.log1p(result["systems"][number]["z"])
        loose, ions = components[components["ion"] == UNKNOWN.encode()], list(dict.fromkeys([result["systems"][number]["ion"], *lines["ion"]]))
        metals = components[components["ion"] != UNKNOWN.encode()]
        pixels = [result["pixels"][segment["first_pixel"] : segment["first_pixel"] + segment["pixels"]] for segment in segments]
        margin = max([70.0, *(3 * C_KMS / rows["resolution"].min() for rows in pixels)])
        limits = ((metals["v"] - 1.5 * metals["b"]).min(initial=0) - margin, (metals["v"] + 1.5 * metals["b"]).max(initial=0) + margin)
        panels = []
        for line in sorted(lines, key=lambda line: (ions.index(line["ion"]), -line["f"] * line["wavelength"])):
            transition = Transition(line["ion"].decode(), *(line[name] for name in ("wavelength", "f", "gamma", "mass")))
            own = metals[metals["ion"] == line["ion"]]
            for segment, rows in zip(segments, pixels, strict=True):
                position = log_velocity(rows["wavelength"]) - rest - segment["shift"]
                velocity = position - transition.position
                if ((velocity > limits[0] + margin / 2) & (velocity < limits[1] - margin / 2)).any():
                    near = (velocity > limits[0] - 20) & (velocity < limits[1] + 20)
                    clouds = [_cloud_flux(position[near], rows["width"][near], rows["resolution"][near], [transition], row) for row in own]
                    label = transition.name + f" (file {segment['file'] + 1})" * bool(np.ptp(segments["file"]))
                    ticks = log_velocity(loose["wavelength"]) - rest - transition.position
                    panels.append(Panel(label, velocity[near], rows["flux"][near], rows["error"][near], rows["model"][near], clouds * (len(own) > 1), list(own["v"]), list(ticks)))
        return panels, limits

    return stack


def _stacks_of_predict(result: Catalogue) -> Callable[[int], Stack]:
    source, atomic = Path(result.options["doublets"]), result.options.get("atomic")
    data = open_doublets(source) if source.exists() else None
    if data is None or len(data) != len(result["systems"]):
        raise InputError(f"{result.path}: its doublet set, {source}, has moved or changed; put it back, or predict again")
    doublet = (atomic_table(Path(atomic)) if atomic else atomic_table()).doublet(data.ion)

    def stack(number: int) -> Stack:
        rows, cloud, panels = next(data.blocks(number, number + 1, 1)), result["components"][number : number + 1], []
        ticks = list(cloud["v"][_is_drawn(cloud)])
        for line, flux, error in zip(doublet, rows.flux[0], rows.error[0], strict=True):
            position = line.position + data.velocity
            model = _cloud_flux(position, pixel_widths(position), rows.resolution[0], doublet, cloud[0]) if ticks else np.ones(len(flux))
            panels.append(Panel(line.name, data.velocity, flux, np.where(valid_pixels(flux, error), error, 0), model, [], ticks))
        is_plain = ticks and not cloud["flags"][0] & (flags.POOR_FIT | flags.MULTIPLE)
        reach = abs(ticks[0]) + 5 * cloud["b"][0] + 8 * C_KMS / rows.resolution[0] if is_plain else np.inf
        return panels, (max(data.velocity[0], -reach), min(data.velocity[-1], reach))

    return stack
