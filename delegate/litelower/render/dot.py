"""A report as Graphviz source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from litelower.planning.report import Report
from litelower.render import words
from litelower.render.diagram import Box, Frame, Panel, Profile, TargetView, diagram
from litelower_models.diagnostics import printable


def to_dot(
    report: Report,
    title: str = "model",
    profile: Profile | None = None,
    *,
    target: TargetView | None = None,
) -> str:
    """One box for each node, coloured by what runs it, in one cluster for each partition."""
    drawn = diagram(report, profile, target)
    lines = [
        f"digraph {_quoted(title)} {{",
        '  graph [fontname="Helvetica", fontsize=11, newrank=true, ranksep=0.35];',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled"];',
        '  edge [color="#6b7280", arrowsize=0.7];',
    ]
    for panel in drawn.panels.values():
        content = list(_contents(panel, drawn.colours))
        if len(drawn.panels) > 1:
            content = _cluster(panel.id, panel.title, drawn.colours["tensor"], content)
        lines += (f"  {line}" for line in content)
    for panel in drawn.panels.values():
        for link in panel.links:
            style = " [style=dashed, constraint=false]" if link.is_long else ""
            lines.append(f"  {link.source} -> {link.target}{style};")
        for caller in panel.callers if panel.boxes else ():
            lines.append(f"  {caller.id} -> {panel.boxes[0].id} [style=dotted];")
    return "\n".join([*lines, "}", ""])


def _contents(panel: Panel, colours: dict[str, str]) -> Iterator[str]:
    members: defaultdict[Frame | None, list[str]] = defaultdict(list)
    for box in panel.boxes:
        members[box.frame].append(_box(box, colours[box.kind]))
    for number, (frame, boxes) in enumerate(members.items()):
        if frame is None:
            yield from boxes
        else:
            label = f"partition {frame.partition}: {frame.engine}"
            yield from _cluster(f"{panel.id}_{number}", label, colours[frame.engine], boxes)


def _cluster(name: str, label: str, colour: str, content: list[str]) -> list[str]:
    style = f'label={_quoted(label)}; labeljust=l; style=rounded; color="{colour}";'
    return [f"subgraph cluster_{name} {{", *(f"  {line}" for line in (style, *content)), "}"]


def _box(box: Box, colour: str) -> str:
    name = [words.shortened(box.node.name, 40)] if box.node else []
    label = _quoted(box.title, *name, box.subtitle)
    return f'{box.id} [label={label}, color="{colour}", fillcolor="{colour}26"];'


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and entities inside strings."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
