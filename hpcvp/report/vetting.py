"""The page for looking through a catalogue's absorbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcvp import flags
from hpcvp.report import page, text
from hpcvp.report.page import Markup, tag

# How much each flag raises the need for a look.
_DOUBT = {
    flags.DOUBTFUL: 8,
    flags.NOT_CONVERGED: 4,
    flags.POOR_FIT: 4,
    flags.FILE_LEFT_OUT: 2,
    flags.OUTSIDE_MODEL: 2,
    flags.MULTIPLE: 1,
    flags.BLENDED: 1,
    flags.NOT_DETECTED: 1,
    flags.SINGULAR: 1,
}
_FILTER = Markup("""
document.querySelector("input").addEventListener("input", event => {
  const wanted = event.target.value.toLowerCase();
  for (const item of document.querySelectorAll("[data-text]")) item.hidden = !item.dataset.text.includes(wanted);
});
""")


class Drawn(NamedTuple):
    """A drawn absorber: its row number and row, and its figure's file and size."""

    number: int
    system: np.void
    figure: str
    size: tuple[int, int]


def doubt(systems: np.ndarray) -> np.ndarray:
    """A score that is higher for the absorbers that most need a look. Those with nothing to draw come last."""
    score = sum(weight * (systems["flags"] & bit > 0) for bit, weight in _DOUBT.items())
    if "confidence" in (systems.dtype.names or ()):
        score = score + np.nan_to_num(1 - systems["confidence"])
    return np.where(systems["flags"] & flags.NO_DATA, -1.0, score)


def name_of(system: np.void) -> str:
    name = system["sightline"]
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def vetting_page(title: str, entries: Sequence[Drawn], total: int) -> str:
    rows, sections = [], []
    for number, system, figure, (width, height) in entries:
        confidence = system["confidence"] if "confidence" in (system.dtype.names or ()) else np.nan
        cells = [
            name_of(system),
            system["ion"].decode(),
            text.measured(system["z"], np.nan, 5),
            system["n_components"],
            text.total_column(system, 2),
            text.measured(system["ew_rest"], system["ew_rest_err"], 3),
            text.measured(confidence, np.nan, 3),
            flags.describe(system["flags"]),
        ]
        words = " ".join(map(str, cells)).lower()
        rows.append(page.row([tag("a", number, href=f"#system-{number}"), *cells], data_text=words))
        image = tag(
            "img", src=figure, width=width, height=height, loading="lazy", alt=f"Velocity stack of system {number}"
        )
        heading = tag(
            "h2", f"{number}: {cells[0]}, {cells[1]}" + f" at z = {cells[2]}" * bool(np.isfinite(system["z"]))
        )
        sections.append(
            tag(
                "section",
                heading,
                tag("p", cells[-1] or "no flags", " · ", tag("a", "top", href="#")),
                image,
                id=f"system-{number}",
                data_text=words,
            )
        )
    more = " Use --limit or --system to draw others." * (len(entries) < total)
    return page.document(
        title,
        tag(
            "p",
            f"{len(entries):,} of {total:,} absorbers, the doubtful first.{more} Data are black, the "
            "model orange, clouds blue, and interlopers' ticks green.",
        ),
        tag("input", type="search", placeholder="Filter by name, ion, redshift or flag", aria_label="Filter"),
        tag(
            "div",
            page.table(("system", "sightline", "ion", "z", "clouds", "log N", "W (Å)", "confidence", "flags"), rows),
            class_="scroll",
        ),
        *sections,
        tag("script", _FILTER),
    )
