"""Pieces of terminal output that every command shares."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from litelower_models.diagnostics import Diagnostic, printable

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, show_header: bool = True
) -> Table:
    """Plain columns. A heading that starts with ">" is aligned right. Strings stay text."""
    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=show_header)
    for heading in headings:
        is_number = heading.startswith(">")
        grid.add_column(
            heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return grid


def indented(part: RenderableType) -> Padding:
    return Padding(part, (0, 0, 0, 2), expand=False)


def heading(title: str) -> Text:
    return Text("\n" + title, "bold")


def diagnostic_text(finding: Diagnostic) -> RenderableType:
    """`str(finding)` in colour, with long lines wrapped under their indent."""
    first, *rest = str(finding).split("\n  ")
    title, body = Text(first), [Text(line) for line in rest]
    title.stylize(SEVERITY_STYLES[finding.severity], 0, first.index(":"))
    if finding.fix:
        body[-1].stylize("bold green", 0, len("fix:"))
    return Group(title, *map(indented, body))
