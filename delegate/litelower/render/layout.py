"""Place a diagram's boxes with Graphviz. It is given sizes only, and no text from the model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from litelower.render.diagram import Diagram
from litelower.tools.extras import require

_POINTS_PER_INCH = 72
_CHARACTER_WIDTH = 6.7  # of the page's 11 px monospaced font
_BOX_HEIGHT = 36
_STRAIGHTENING_BUDGET = 2_000_000


@dataclass(frozen=True)
class Rectangle:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class DiagramLayout:
    width: float
    height: float
    boxes: dict[str, Rectangle]
    partitions: dict[int, Rectangle]
    paths: list[str]  # SVG path data for each link


def lay_out(diagram: Diagram) -> DiagramLayout:
    require("draw", "the HTML page")
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, ranksep=0.28, nodesep=0.25, newrank=True)
    if (count := len(diagram.boxes)) > 400:
        # Straightening takes `nslimit` passes for each node, and each pass visits every node.
        passes = f"{_STRAIGHTENING_BUDGET / count**2:.6f}"
        graph.graph_attr.update(nslimit=passes, nslimit1=passes, mclimit=0.3)
    graph.node_attr.update(
        shape="box", fixedsize=True, label="", height=_BOX_HEIGHT / _POINTS_PER_INCH
    )
    graph.edge_attr.update(arrowhead="none")
    members, homes = defaultdict(list), _homes(diagram)
    for box in diagram.boxes:
        width = 20 + _CHARACTER_WIDTH * max(len(box.title), len(box.subtitle), 14)
        graph.add_node(box.id, width=width / _POINTS_PER_INCH)
        if box.id in homes:
            members[homes[box.id]].append(box.id)
    # The clusters are made before the edges, which pygraphviz would search for each of them.
    clusters = {
        position: graph.add_subgraph(ids, f"cluster{position}", margin=20)
        for position, ids in members.items()
    }
    graph.add_edges_from((link.source, link.target) for link in diagram.links if not link.is_long)
    graph.layout("dot")

    _, _, width, height = _numbers(graph.graph_attr["bb"])
    boxes = {}
    for node in graph.nodes_iter():
        (x, y), size = _numbers(node.attr["pos"]), float(node.attr["width"]) * _POINTS_PER_INCH
        boxes[str(node)] = Rectangle(x - size / 2, height - y - _BOX_HEIGHT / 2, size, _BOX_HEIGHT)
    partitions = {}
    for position, cluster in clusters.items():
        left, bottom, right, top = _numbers(cluster.graph_attr["bb"])
        partitions[position] = Rectangle(left, height - top, right - left, top - bottom)
    paths = []
    for link in diagram.links:
        route = None if link.is_long else graph.get_edge(link.source, link.target).attr["pos"]
        if route:
            points = [(x, height - y) for x, y in map(_numbers, route.split())]
        else:
            points = _arc(boxes[link.source], boxes[link.target])
        start, *controls = (f"{x:.0f},{y:.0f}" for x, y in points)
        paths.append(f"M{start}C{' '.join(controls)}")
    return DiagramLayout(width, height, boxes, partitions, paths)


def _homes(diagram: Diagram) -> dict[str, int]:
    """The partition that each box is drawn in. Folded weights stand beside their first user."""
    homes = {box.id: box.partition for box in diagram.boxes if box.partition is not None}
    weights = {box.id for box in diagram.boxes if box.kind == "folded"}
    weights -= {link.target for link in diagram.links}
    for link in diagram.links:
        if link.source in weights and link.target in homes:
            homes.setdefault(link.source, homes[link.target])
    return homes


def _arc(source: Rectangle, target: Rectangle) -> list[tuple[float, float]]:
    """A curve between the right sides of two boxes."""
    (x0, y0), (x1, y1) = ((box.x + box.width, box.y + box.height / 2) for box in (source, target))
    return [(x0, y0), (x0 + 120, y0), (x1 + 120, y1), (x1, y1)]


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]
