"""Plain HTML pages. Everything that comes from a user's file is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem auto; max-width: 75rem; padding: 0 1rem; color: #1c1c1c }
table { border-collapse: collapse; margin: .6rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #ddd; overflow-wrap: anywhere }
img { max-width: 100%; height: auto }
section { border-top: 2px solid #888; margin-top: 1.5rem }
input { font: inherit; padding: .3rem; width: 22rem; max-width: 90% }
.scroll { max-height: 22rem; overflow: auto }
"""


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. Children are escaped unless they are Markup."""
    opening = " ".join(
        [name, *(f'{key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())]
    )
    inner = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{opening}>" if name in ("img", "input") else f"<{opening}>{inner}</{name}>\n")


def row(cells: Iterable[object], kind: str = "td", **attributes: object) -> Markup:
    return tag("tr", *(tag(kind, cell) for cell in cells), **attributes)


def table(header: Sequence[object], rows: Iterable[Sequence[object] | Markup]) -> Markup:
    return tag("table", row(header, "th"), *(cells if isinstance(cells, Markup) else row(cells) for cells in rows))


def document(title: str, *body: Markup) -> str:
    head = Markup(f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><style>{_STYLE}</style>')
    return "<!doctype html>\n" + tag(
        "html", tag("head", head, tag("title", title)), tag("body", tag("h1", title), *body), lang="en"
    )
