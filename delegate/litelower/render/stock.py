"""A target's prediction, for a terminal and for the plan page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from litelower.render.diagram import NodeVerdict, TargetView
from litelower.render.terminal import heading, indented, table
from litelower.render.words import counted
from litelower.stock import StockFinding, StockReport
from litelower_lowering.targets.catalogue import find_target
from litelower_models.diagnostics import brackets, printable

_MOST_LISTED = 6


def render_stock(report: StockReport) -> RenderableType:
    target = find_target(report.target)
    parts: list[RenderableType] = [Text(printable(target.headline(report)), "bold")]
    if report.left_out:
        parts += [heading(target.left_out_title), _findings(report.left_out)]
    if report.warnings:
        parts += [heading(target.warnings_title), _findings(report.warnings)]
    for section in target.sections(report):
        parts.append(heading(section.title))
        parts += [indented(table(section.headings, section.rows))] if section.rows else []
        parts += [indented(Text(printable(line))) for line in section.lines]
    stubborn = (f for f in (*report.left_out, *report.warnings) if f.fix and not f.convert_cures)
    if fixes := dict.fromkeys((found.op, found.fix or "") for found in stubborn):
        parts += [heading("What you can do"), indented(table(("", ""), fixes, show_header=False))]
    if outlook := list(_outlook(report)):
        parts.append(Text("\n" + "\n".join(outlook)))
    return Group(*parts)


def target_view(report: StockReport) -> TargetView:
    target = find_target(report.target)
    verdicts = {
        (found.subgraph, found.node): NodeVerdict(
            "wrong" if found.effect == "fails" and is_taken else found.effect,
            found.reason,
            _cure(report, found) or found.fix or "",
        )
        for findings, is_taken in ((report.warnings, True), (report.left_out, False))
        for found in findings
    }
    facts = [
        (section.title, "\n".join([*_aligned(section.headings, section.rows), *section.lines]))
        for section in target.sections(report)
    ]
    facts += [("Conversion", line) for line in _outlook(report)]
    headline = target.headline(report)
    return TargetView(target.name, headline, report.is_whole, verdicts, target.family, facts)


def _aligned(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [[heading.lstrip(">") for heading in headings], *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _command(report: StockReport, is_sized: bool) -> str:
    options = f" --target {report.target}" * (report.target != "xnnpack")
    return f"`litelower convert{options}{' --input-shape' * is_sized}`"


def _cure(report: StockReport, found: StockFinding) -> str | None:
    return f"{_command(report, found.needs_input_shape)} cures it" if found.convert_cures else None


def _outlook(report: StockReport) -> Iterator[str]:
    cured = (found for found in (*report.left_out, *report.warnings) if found.convert_cures)
    if any(not found.needs_input_shape for found in cured):
        left = f"{counted(report.converted_left_out or 0, 'node')} left out"
        if report.target == "xnnpack":  # the others keep one partition, or have none
            left += f", and {counted(report.converted_partitions or 0, 'partition')}"
        yield f"After {_command(report, False)}: {left}."
    if report.sized_left_out is not None:
        yield f"After {_command(report, True)}: {counted(report.sized_left_out, 'node')} left out."


def _findings(findings: Sequence[StockFinding]) -> RenderableType:
    """One row for the nodes that share an operator and a reason, or that one node strands."""
    groups: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for found in sorted(findings, key=lambda found: found.effect == "stranded"):
        place = f"{found.subgraph}:{found.node}" if found.subgraph else str(found.node)
        cures = (
            "with --input-shape"
            if found.needs_input_shape
            else "yes"
            if found.convert_cures
            else "no"
        )
        groups[
            "(stranded)" if found.effect == "stranded" else found.op, found.reason, cures
        ].append(place)
    rows = (
        (op, str(len(places)), brackets(places, _MOST_LISTED), reason, cures)
        for (op, reason, cures), places in groups.items()
    )
    return indented(table(("operator", ">count", "nodes", "why", "convert cures it"), rows))
