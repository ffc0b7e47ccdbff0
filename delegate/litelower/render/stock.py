"""The stock prediction for a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from litelower.render.terminal import heading, indented, table
from litelower.render.words import counted
from litelower.stock import StockFinding, StockReport
from litelower_lowering.targets.catalogue import find_target
from litelower_models.diagnostics import brackets, printable

_MOST_LISTED = 6


def render_stock(report: StockReport) -> RenderableType:
    target = find_target(report.target)
    parts: list[RenderableType] = [Text(target.headline(report), "bold")]
    if report.left_out:
        parts += [heading(target.left_out_title), _findings(report.left_out)]
    if report.warnings:
        parts += [heading(target.warnings_title), _findings(report.warnings)]
    for section in target.sections(report):
        parts.append(heading(section.title))
        parts += [indented(table(section.headings, section.rows))] if section.rows else []
        parts += [indented(Text(printable(line))) for line in section.lines]
    if any(finding.convert_cures for finding in (*report.left_out, *report.warnings)):
        left, partitions = report.converted_left_out or 0, report.converted_partitions or 0
        parts.append(
            Text(
                f"\nAfter `litelower convert`: {counted(left, 'node')} left out, and "
                f"{counted(partitions, 'partition')}."
            )
        )
    return Group(*parts)


def _findings(findings: Sequence[StockFinding]) -> RenderableType:
    """One row for the nodes that share an operator and a reason."""
    groups: defaultdict[tuple[str, str, bool], list[str]] = defaultdict(list)
    for finding in findings:
        place = f"{finding.subgraph}:{finding.node}" if finding.subgraph else str(finding.node)
        groups[finding.op, finding.reason, finding.convert_cures].append(place)
    rows = (
        (op, str(len(places)), brackets(places, _MOST_LISTED), reason, "yes" if cures else "no")
        for (op, reason, cures), places in groups.items()
    )
    return indented(table(("operator", ">count", "nodes", "why", "convert cures it"), rows))
