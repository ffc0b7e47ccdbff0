"""Place a diagram's boxes with Graphviz. It is given sizes only, and no text from the model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache

from litelower.render.diagram import Diagram, Frame, Panel
from litelower.tools.extras import require
from litelower_models.format.calls import DEEPEST_NESTING

_POINTS_PER_INCH = 72
_CHARACTER_WIDTH = 6.7  # of the page's 11 px monospaced font
_BOX_HEIGHT = 36
_STRAIGHTENING_BUDGET = 2_000_000
_PANEL_MARGIN, _PANEL_HEAD, _PANEL_GAP = 14, 44, 48

_Point = tuple[float, float]


@dataclass(frozen=True)
class Rectangle:
    x: float
    y: float
    width: float
    height: float

    def moved(self, x: float, y: float) -> Rectangle:
        return replace(self, x=self.x + x, y=self.y + y)


@dataclass
class DiagramLayout:
    width: float = 0
    height: float = 0
    boxes: dict[str, Rectangle] = field(default_factory=dict)  # and panels
    frames: dict[Frame, Rectangle] = field(default_factory=dict)
    paths: dict[tuple[str, str], str] = field(default_factory=dict)  # SVG data for links and calls


@dataclass(frozen=True)
class _Outline:
    """All that a panel's layout depends on. The bodies of a model's composites are often alike."""

    widths: tuple[float, ...]
    clusters: tuple[tuple[int, ...], ...]
    edges: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Solution:
    width: float
    height: float
    boxes: list[Rectangle]
    clusters: list[Rectangle]
    routes: list[list[_Point]]


def lay_out(diagram: Diagram) -> DiagramLayout:
    """Each subgraph by itself, to the right of the node that first calls it."""
    require("draw", "the HTML page")
    layout, solve = DiagramLayout(), cache(_solve)
    is_framed = len(diagram.panels) > 1
    margin, head = (_PANEL_MARGIN, _PANEL_HEAD) if is_framed else (0, 0)
    waiting = dict(diagram.panels)

    def place(panel: Panel, x: float, y: float, depth: int = 0) -> float:
        """Returns how far down it and the panels that it calls reach."""
        del waiting[panel.index]
        outline, frames = _outline(panel)
        solution = solve(outline)
        _adopt(layout, panel, frames, solution, x + margin, y + head)
        width = max(solution.width, is_framed * _CHARACTER_WIDTH * max(len(panel.title), 40))
        at = Rectangle(x, y, width + 2 * margin, solution.height + head + margin)
        layout.boxes[panel.id] = at
        layout.width = max(layout.width, x + at.width)
        layout.height = max(layout.height, y + at.height)
        free = y
        for box in sorted(panel.boxes, key=lambda box: layout.boxes[box.id].y):
            for index in box.node.calls if box.node else ():
                if index in waiting and depth < DEEPEST_NESTING:
                    top = max(free, layout.boxes[box.id].y - head)
                    right = x + at.width + _PANEL_GAP
                    free = place(waiting[index], right, top, depth + 1) + margin
        return max(free, y + at.height)

    for panel in sorted(diagram.panels.values(), key=lambda panel: bool(panel.callers)):
        if panel.index in waiting:
            place(panel, layout.width and layout.width + _PANEL_GAP, 0)
    for panel in diagram.panels.values():
        for caller in panel.callers:
            route = _call_route(layout.boxes[caller.id], layout.boxes[panel.id])
            layout.paths[caller.id, panel.id] = _path(route)
    return layout


def _outline(panel: Panel) -> tuple[_Outline, list[Frame]]:
    positions = {box.id: position for position, box in enumerate(panel.boxes)}
    members = defaultdict(list)
    for box in panel.boxes:
        is_weights = box.kind == "folded" and not any(source for _, source in box.sources)
        # Folded weights stand beside their first user.
        frames = (each.frame for each in (box.readers if is_weights else [box]))
        if frame := next(filter(None, frames), None):
            members[frame].append(positions[box.id])
    widths = (max(len(box.title), len(box.subtitle), 14) for box in panel.boxes)
    outline = _Outline(
        tuple(20 + _CHARACTER_WIDTH * width for width in widths),
        tuple(map(tuple, members.values())),
        tuple((positions[e.source], positions[e.target]) for e in panel.links if not e.is_long),
    )
    return outline, list(members)


def _solve(outline: _Outline) -> _Solution:
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, ranksep=0.28, nodesep=0.25, newrank=True)
    if (count := len(outline.widths)) > 400:
        # Straightening takes `nslimit` passes for each node, and each pass visits every node.
        passes = f"{_STRAIGHTENING_BUDGET / count**2:.6f}"
        graph.graph_attr.update(nslimit=passes, nslimit1=passes, mclimit=0.3)
    graph.node_attr.update(
        shape="box", fixedsize=True, label="", height=_BOX_HEIGHT / _POINTS_PER_INCH
    )
    graph.edge_attr.update(arrowhead="none")
    for position, size in enumerate(outline.widths):
        graph.add_node(position, width=size / _POINTS_PER_INCH)
    # The clusters are made before the edges, which pygraphviz would search for each of them.
    clusters = [
        graph.add_subgraph(members, f"cluster{number}", margin=20)
        for number, members in enumerate(outline.clusters)
    ]
    graph.add_edges_from(outline.edges)
    graph.layout("dot")

    _, _, width, height = _numbers(graph.graph_attr["bb"])
    solution = _Solution(width, height, [], [], [])
    for position, size in enumerate(outline.widths):
        x, y = _numbers(graph.get_node(position).attr["pos"])
        top = height - y - _BOX_HEIGHT / 2
        solution.boxes.append(Rectangle(x - size / 2, top, size, _BOX_HEIGHT))
    for cluster in clusters:
        left, bottom, right, top = _numbers(cluster.graph_attr["bb"])
        solution.clusters.append(Rectangle(left, height - top, right - left, top - bottom))
    for edge in outline.edges:
        route = graph.get_edge(*edge).attr["pos"] or ""
        solution.routes.append([(x, height - y) for x, y in map(_numbers, route.split())])
    return solution


def _adopt(
    layout: DiagramLayout, panel: Panel, frames: list[Frame], found: _Solution, x: float, y: float
) -> None:
    for box, at in zip(panel.boxes, found.boxes, strict=True):
        layout.boxes[box.id] = at.moved(x, y)
    for frame, at in zip(frames, found.clusters, strict=True):
        layout.frames[frame] = at.moved(x, y)
    routes = iter(found.routes)
    for link in panel.links:
        points = [] if link.is_long else [(x + dx, y + dy) for dx, dy in next(routes)]
        points = points or _arc(layout.boxes[link.source], layout.boxes[link.target])
        layout.paths[link.source, link.target] = _path(points)


def _path(points: list[_Point]) -> str:
    start, *controls = (f"{x:.0f},{y:.0f}" for x, y in points)
    return f"M{start}C{' '.join(controls)}"


def _arc(source: Rectangle, target: Rectangle) -> list[_Point]:
    """A curve between the right sides of two boxes."""
    (x0, y0), (x1, y1) = ((box.x + box.width, box.y + box.height / 2) for box in (source, target))
    return [(x0, y0), (x0 + 120, y0), (x1 + 120, y1), (x1, y1)]


def _call_route(caller: Rectangle, panel: Rectangle) -> list[_Point]:
    """From a box's right side to a panel's title."""
    x0, y0, x1, y1 = caller.x + caller.width, caller.y + caller.height / 2, panel.x, panel.y + 14
    return [(x0, y0), (max(x0 + 24, x1 - 24), y0), (x1 - 40, y1), (x1, y1)]


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
