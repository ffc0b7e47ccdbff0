"""What a picture of a plan holds, whatever draws it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle

from litelower.planning.report import NodeReport, Report, TensorReport
from litelower.render import words

# Seconds for each node or fused group of nodes, which are given as (subgraph, index).
Profile = Mapping[tuple[tuple[int, int], ...], float]

_COLOURS = {
    "jit": "#059669",
    "xnnpack": "#2563eb",
    "numpy": "#9333ea",
    "host": "#d97706",
    "dynamic": "#db2777",
    "invalid": "#dc2626",
    "folded": "#9ca3af",
    "tensor": "#475569",
}
_OTHER_BACKENDS = ("#0891b2", "#65a30d", "#92400e", "#4f46e5")
# Layout costs time for each rank that an edge crosses, so longer edges are not routed.
_LONGEST_ROUTED_LINK = 40


@dataclass(frozen=True)
class Box:
    id: str
    kind: str  # a key of `colours`
    title: str
    subtitle: str
    partition: int | None = None
    node: NodeReport | None = None


@dataclass(frozen=True)
class Link:
    source: str
    target: str
    is_long: bool


@dataclass(frozen=True)
class Diagram:
    boxes: list[Box]
    links: list[Link]


@dataclass(frozen=True)
class Timing:
    seconds: float  # of the whole group
    group: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        return (
            f"{self.seconds * 1e3:.2f} ms"
            if self.seconds >= 1e-3
            else f"{self.seconds * 1e6:.1f} µs"
        )


def timings(profile: Profile | None) -> dict[tuple[int, int], Timing]:
    return {node: Timing(time, group) for group, time in (profile or {}).items() for node in group}


def node_id(subgraph: int, index: int) -> str:
    return f"n{subgraph}_{index}"


def diagram(report: Report, profile: Profile | None = None) -> Diagram:
    """Every node, and each subgraph's inputs and outputs, linked by the tensors between them."""
    drawn, times = Diagram([], []), timings(profile)
    nodes = defaultdict(list)
    for node in report.nodes:
        nodes[node.subgraph].append(node)
    depths: dict[str, int] = {}
    writers: dict[tuple[int, int], str] = {}
    constant: set[str] = set()  # boxes that depend on no input; layout puts them beside their user

    def add(
        box: Box, subgraph: int, reads: tuple[TensorReport, ...], writes: tuple[TensorReport, ...]
    ) -> None:
        keys = ((subgraph, tensor.index) for tensor in reads)
        sources = list(dict.fromkeys(writers[key] for key in keys if key in writers))
        depth = depths[box.id] = max((depths[source] + 1 for source in sources), default=0)
        for source in sources:
            if source in constant:  # its first user fixes where it stands
                constant.remove(source)
                depths[source] = depth - 1
            drawn.links.append(Link(source, box.id, depth - depths[source] > _LONGEST_ROUTED_LINK))
        if not depth:
            constant.add(box.id)
        writers.update({(subgraph, tensor.index): box.id for tensor in writes})
        drawn.boxes.append(box)

    for graph in report.subgraphs:
        for position, tensor in enumerate(graph.inputs):
            add(_terminal("input", graph.index, position, tensor), graph.index, (), (tensor,))
        for node in nodes[graph.index]:
            box = _node_box(report, node, times.get((node.subgraph, node.index)))
            add(box, graph.index, node.inputs, node.outputs)
        for position, tensor in enumerate(graph.outputs):
            add(_terminal("output", graph.index, position, tensor), graph.index, (tensor,), ())
    return drawn


def colours(report: Report) -> dict[str, str]:
    """For each back end, the host, and each status that has no engine."""
    others = [name for name in report.backends if name not in _COLOURS]
    return _COLOURS | dict(zip(others, cycle(_OTHER_BACKENDS), strict=False))


def _terminal(role: str, subgraph: int, position: int, tensor: TensorReport) -> Box:
    owner = f"subgraph {subgraph} " if subgraph else ""
    title = f"{owner}{role} {words.shortened(tensor.name, 24)}"
    return Box(f"{role}{subgraph}_{position}", "tensor", title, str(tensor))


def _node_box(report: Report, node: NodeReport, timing: Timing | None) -> Box:
    is_placed = node.status in ("delegated", "unsupported")
    kind = (report.runs_on(node) or "host") if is_placed else node.status
    subtitle = str(node.outputs[0]) if node.outputs else "no output"
    if timing and timing.group[0] == (node.subgraph, node.index):
        subtitle += f"  {timing}"
    title = f"{node.label} {words.shortened(node.op, 32)}"
    return Box(node_id(node.subgraph, node.index), kind, title, subtitle, node.partition, node)
