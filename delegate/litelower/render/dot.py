"""A report as Graphviz source."""

from __future__ import annotations

from collections import defaultdict

from litelower.planning.report import Report
from litelower.render import words
from litelower.render.diagram import Box, Profile, colours, diagram
from litelower_models.diagnostics import printable


def to_dot(report: Report, title: str = "model", profile: Profile | None = None) -> str:
    """One box for each node, coloured by what runs it, in one cluster for each partition."""
    drawn, palette = diagram(report, profile), colours(report)
    lines = [
        f"digraph {_quoted(title)} {{",
        '  graph [fontname="Helvetica", fontsize=11, newrank=true, ranksep=0.35];',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled"];',
        '  edge [color="#6b7280", arrowsize=0.7];',
    ]
    members: defaultdict[int | None, list[Box]] = defaultdict(list)
    for box in drawn.boxes:
        members[box.partition].append(box)
    for position, boxes in members.items():
        if position is None:
            lines += (f"  {_box(box, palette[box.kind])}" for box in boxes)
            continue
        backend = report.partitions[position].backend
        lines.append(f"  subgraph cluster_{position} {{")
        label = _quoted(f"partition {position}: {backend}")
        lines.append(f'    label={label}; labeljust=l; style=rounded; color="{palette[backend]}";')
        lines += (f"    {_box(box, palette[box.kind])}" for box in boxes)
        lines.append("  }")
    for link in drawn.links:
        style = " [style=dashed, constraint=false]" if link.is_long else ""
        lines.append(f"  {link.source} -> {link.target}{style};")
    return "\n".join([*lines, "}", ""])


def _box(box: Box, colour: str) -> str:
    name = [words.shortened(box.node.name, 40)] if box.node else []
    label = _quoted(box.title, *name, box.subtitle)
    return f'{box.id} [label={label}, color="{colour}", fillcolor="{colour}26"];'


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and entities inside strings."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
