"""An explained log for a terminal."""

from __future__ import annotations

from itertools import groupby

from rich.console import Group, RenderableType
from rich.text import Text

from litelower.render.terminal import indented, table
from litelower.render.words import counted, shortened, spans, tally
from litelower.tools.logs import OTHER_MODEL, LogFinding, LogReport
from litelower_models.diagnostics import printable

_MOST_FINDINGS = 50


def render_log(report: LogReport, has_model: bool) -> RenderableType:
    parts: list[RenderableType] = []
    for finding in report.findings[:_MOST_FINDINGS]:
        times = f" ({finding.times:,} times)" if finding.times > 1 else ""
        title = Text.assemble((f"line {finding.line}{times}: ", "bold"), printable(finding.message))
        rows = [("nodes:", _nodes(finding))] if finding.nodes else []
        rows += [("cause:", finding.cause), ("fix:", finding.fix)]
        parts += [title, indented(table(("", ""), rows, show_header=False)), Text()]
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        parts.append(Text(f"and {more:,} more, which --format json lists"))
    return Group(*parts, Text(_verdict(report, has_model), "bold"))


def _nodes(finding: LogFinding) -> str:
    places = "; ".join(
        f"subgraph {number}: " * bool(number) + spans(each.node for each in nodes)
        for number, nodes in groupby(finding.nodes, lambda each: each.subgraph)
    )
    first, *others = finding.nodes
    if others:
        return f"{places} ({tally(each.op for each in finding.nodes)})"
    return f'{places} {first.op} "{shortened(first.name, 60)}"'


def _verdict(report: LogReport, has_model: bool) -> str:
    if not report.findings:
        return (
            f"Recognised nothing in {counted(report.lines, 'line')}. The runtime's own messages "
            "are needed: its stderr, `adb logcat -s tflite`, or the serial console."
        )
    known = f"Recognised {counted(len(report.findings), 'message')}."
    if not has_model:
        return f"{known} Add --model MODEL to see their nodes and what cures them."
    if not (others := sum(finding.kind == OTHER_MODEL for finding in report.findings)):
        return known
    if others == len(report.findings):
        return f"{known} The log and the model do not belong together."
    return f"{known} {others} of them and the model do not belong together."
