"""A report for a terminal: the summary, the partitions, then only what needs attention."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.text import Text

from litelower.planning.report import NodeReport, Report
from litelower.render import overview, words
from litelower.render.terminal import SEVERITY_STYLES, diagnostic_text, heading, indented, table
from litelower_models.diagnostics import Diagnostic, printable, readable

_STYLES = {
    "jit": "green",
    "xnnpack": "cyan",
    "numpy": "magenta",
    "host": "yellow",
    "folded": "dim",
    "unsupported": "yellow",
    "dynamic": "yellow",
    "invalid": "bold red",
}
_MOST_ROWS = 12
_MOST_WARNINGS_OF_A_KIND = 3
_LONGEST_NAME = 48
_ROOM_FOR_DETAILS = 100


def to_text(report: Report, title: str, *, everything: bool = False) -> RenderableType:
    """With `everything`, each node is listed and nothing is grouped or left out."""
    parts: list[RenderableType] = [
        Text.assemble((printable(title), "bold"), "  ", words.summary(report)),
        *_interface(report, everything),
    ]
    if report.ok:  # a refused model has no plan worth reading
        parts += _partitions(report, everything)
        parts += _refusals(report, everything)
    if everything:
        parts += [heading("Nodes"), _NodeList(report)]
    parts += _findings(report, everything)
    style = SEVERITY_STYLES.get(words.gravity(report), "bold green")
    parts.append(Text("\n" + words.verdict(report), style))
    return Group(*parts)


def _styled(word: str | None) -> Text:
    return Text(word or "", _STYLES.get(word or "", ""))


def _rows(
    headings: Sequence[str], rows: Sequence[Sequence[str | Text]], everything: bool
) -> Iterator[RenderableType]:
    shown = rows if everything else rows[:_MOST_ROWS]
    if shown:
        yield indented(table(headings, shown, show_header=any(headings)))
    if len(shown) < len(rows):
        yield Text(f"  and {len(rows) - len(shown)} more; --all lists them", "dim")


def _interface(report: Report, everything: bool) -> Iterator[RenderableType]:
    for entry in overview.interfaces(report, grouped=not everything):
        if entry.title:
            yield heading(entry.title)
        rows: list[list[str | Text]] = [
            [
                Text(port.role, "dim"),
                port.name,
                Text.assemble(str(port.tensor), "  " * bool(port.remark), (port.remark, "dim")),
            ]
            for port in entry.ports
        ]
        yield from _rows(["", "", ""], rows, everything)
    if facts := overview.facts(report):
        yield heading("Running it")
        yield from _rows(["", ""], [[Text(label, "dim"), text] for label, text in facts], True)


def _partitions(report: Report, everything: bool) -> Iterator[RenderableType]:
    nodes = {(node.subgraph, node.index): node for node in report.nodes}
    folded = defaultdict(set)
    for node in report.nodes:
        if node.status == "folded":
            folded[node.subgraph].add(node.index)
    rows: list[list[str | Text]] = []
    for position, partition in enumerate(report.partitions):
        members = [nodes[partition.subgraph, index] for index in partition.nodes]
        covered = [  # with the folded nodes in between, so that the ranges stay few
            nodes[partition.subgraph, index]
            for index in _bridged(partition.nodes, folded[partition.subgraph])
        ]
        indices = words.node_spans(covered, None if everything else 3)
        operators = words.tally(node.op for node in members)
        runners = dict.fromkeys([partition.backend, *map(report.runs_on, members)])
        rows.append(
            [
                str(position),
                Text("+").join(map(_styled, runners)),
                str(len(members)),
                indices,
                operators,
            ]
        )
    if rows:
        order = f"  back ends in order: {', '.join(report.backends) or 'none'}"
        yield Text.assemble(heading("Partitions"), (order, "dim"))
    yield from _rows([">#", "runs on", ">nodes", "indices", "operators"], rows, everything)


def _bridged(indices: Sequence[int], fillers: set[int]) -> Iterator[int]:
    """`indices`, and each gap between two of them that is all `fillers`."""
    yield from indices
    for before, after in pairwise(sorted(indices)):
        if fillers.issuperset(gap := range(before + 1, after)):
            yield from gap


def _refusals(report: Report, everything: bool) -> Iterator[RenderableType]:
    """Nodes that the first back end did not take, grouped by operator and reasons."""
    groups: defaultdict[tuple[str, str, tuple[Diagnostic, ...]], list[NodeReport]]
    groups = defaultdict(list)
    for node in report.nodes:
        notes = tuple(
            Diagnostic(finding.code, "note", finding.message)
            for finding in node.diagnostics
            if finding.severity == "note"
        )
        if notes or node.status == "unsupported":
            groups[report.runs_on(node) or node.status, node.op, notes].append(node)
    if groups:
        yield heading("Refusals")
    # The host first, then the slowest back end: those cost the most.
    slowest_first = ["host", *reversed(report.backends)]
    rank = {name: position for position, name in enumerate(slowest_first)}
    ranked = sorted(groups.items(), key=lambda group: rank.get(group[0][0], len(rank)))
    on_host = sum(runner == "host" for runner, _, _ in groups)
    shown = ranked if everything else ranked[: max(_MOST_ROWS, on_host)]
    for (runner, op, notes), nodes in shown:
        where = (
            f" node{'s' * (len(nodes) > 1)} {words.node_spans(nodes, None if everything else 6)}"
        )
        yield indented(Text.assemble((printable(op), "bold"), where, ", on ", _styled(runner)))
        for note in notes:
            reason = Text.assemble(readable(note.message), (f" [{note.code}]", "dim"))
            yield indented(indented(reason))
    if hidden := sum(len(nodes) for _, nodes in ranked[len(shown) :]):
        yield Text(f"  and {words.counted(hidden, 'more node')}; --all lists them", "dim")


@dataclass(frozen=True)
class _NodeList:
    """One line for each node. On a narrow terminal its details and name go on a second."""

    report: Report

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        headings = ("node", "operator", "status", "runs on", "output")
        rows = [
            (
                node.label,
                printable(node.op) + f" v{node.version}" * (node.version > 1),
                node.status,
                self.report.runs_on(node) or "",
                str(node.outputs[0]) + ", ..." * (len(node.outputs) > 1) if node.outputs else "",
            )
            for node in self.report.nodes
        ]
        widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
        is_wide = options.max_width >= sum(widths) + _ROOM_FOR_DETAILS

        def line(cells: Sequence[str]) -> Text:
            padded = [cells[0].rjust(widths[0]), *map(str.ljust, cells[1:], widths[1:])]
            return Text.assemble(*((f"  {cell}", _STYLES.get(cell.strip(), "")) for cell in padded))

        yield Text(line(headings).plain + "  details and name" * is_wide, "dim")
        for node, cells in zip(self.report.nodes, rows, strict=True):
            detail = overview.detail(node)
            name = f'"{words.shortened(node.name, _LONGEST_NAME)}"' if node.name else ""
            rest = Text.assemble(detail + "  " * bool(detail), (name, "dim"))
            if is_wide:
                yield Text.assemble(line(cells), "  ", rest)
            else:
                yield from (line(cells), Padding(rest, (0, 0, 0, widths[0] + 6), expand=False))


def _findings(report: Report, everything: bool) -> Iterator[RenderableType]:
    """Every error, then the warnings. Those that say the same about many nodes are told once."""
    for finding in report.diagnostics:
        if finding.severity == "error":
            yield from ("", diagnostic_text(finding))
    nodes = {(node.subgraph, node.index): node for node in report.nodes}
    groups: defaultdict[object, list[Diagnostic]] = defaultdict(list)
    for finding in report.diagnostics:
        if finding.severity == "warning":
            groups[finding if everything else (finding.code, finding.message)].append(finding)
    told, hidden = Counter[str](), Counter[str]()
    for first, *others in groups.values():
        told[first.code] += 1
        if told[first.code] > _MOST_WARNINGS_OF_A_KIND and not everything:
            hidden[first.code] += 1 + len(others)
            continue
        yield from ("", diagnostic_text(first))
        if alike := [nodes[d.subgraph or 0, d.node] for d in others if d.node is not None]:
            more = words.counted(len(alike), "more node")
            yield indented(Text(f"the same for {more}: {words.node_spans(alike)}", "dim"))
    for code, count in hidden.items():
        yield Text(f"\nand {count} more of warning[{code}]; --all lists them", "dim")
