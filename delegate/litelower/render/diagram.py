"""What a picture of a plan holds, whatever draws it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from litelower.planning.report import NodeReport, Report, SubgraphReport, TensorReport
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
    **dict.fromkeys(("refused", "fails"), "#dc2626"),
    "stranded": "#d97706",
    "wrong": "#db2777",
}
_SPARE_COLOURS = ("#0891b2", "#65a30d", "#92400e", "#4f46e5")
# Layout costs time for each rank that an edge crosses, so longer edges are not routed.
_LONGEST_ROUTED_LINK = 40


@dataclass(frozen=True)
class NodeVerdict:
    kind: str  # one word, which picks the colour: "refused", "stranded", "fails", "wrong"
    reason: str = ""
    fix: str = ""


@dataclass(frozen=True)
class TargetView:
    """Another runtime's treatment of a model, to be drawn in place of our own plan."""

    name: str
    summary: str
    passes: bool
    verdicts: Mapping[tuple[int, int], NodeVerdict]  # by subgraph and node
    default: str  # the kind of every other node
    facts: Sequence[tuple[str, str]] = ()  # a label and a text, which may have several lines

    def verdict(self, node: NodeReport) -> NodeVerdict:
        return self.verdicts.get((node.subgraph, node.index)) or NodeVerdict(self.default)


@dataclass(frozen=True)
class Frame:
    """The nodes of one partition that one engine runs."""

    subgraph: int
    partition: int
    engine: str


@dataclass(eq=False)
class Box:
    id: str
    kind: str  # a key of `Diagram.colours`
    title: str
    subtitle: str
    frame: Frame | None = None
    node: NodeReport | None = None
    # Each tensor that it reads, with the box that writes it, and the boxes that read its own.
    sources: list[tuple[TensorReport, Box | None]] = field(default_factory=list, repr=False)
    readers: list[Box] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Link:
    source: str
    target: str
    is_long: bool


@dataclass(eq=False)
class Panel:
    """One subgraph."""

    index: int
    title: str
    boxes: list[Box] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    callers: list[Box] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"s{self.index}"


@dataclass(frozen=True)
class Diagram:
    panels: dict[int, Panel]
    colours: dict[str, str]

    @property
    def boxes(self) -> list[Box]:
        return [box for panel in self.panels.values() for box in panel.boxes]


@dataclass(frozen=True)
class Timing:
    seconds: float  # of the whole group
    group: tuple[tuple[int, int], ...]
    shown_at: tuple[int, int] | None  # one of the group, unless it has no node of the report

    def __str__(self) -> str:
        return duration(self.seconds)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def timings(report: Report, profile: Profile | None) -> dict[tuple[int, int] | None, list[Timing]]:
    """The groups that each node is in, the slowest first. Each is shown at exactly one node."""
    known = {(node.subgraph, node.index) for node in report.nodes}
    found: defaultdict[tuple[int, int] | None, list[Timing]] = defaultdict(list)
    taken = set[tuple[int, int] | None]()
    for group, seconds in sorted((profile or {}).items(), key=lambda entry: -entry[1]):
        members = tuple(node for node in dict.fromkeys(group) if node in known)
        place = min(members, key=taken.__contains__, default=None)
        taken.add(place)
        for node in members or [None]:
            found[node].append(Timing(seconds, members, place))
    return dict(found)


def node_id(subgraph: int, index: int) -> str:
    return f"n{subgraph}_{index}"


def diagram(
    report: Report, profile: Profile | None = None, target: TargetView | None = None
) -> Diagram:
    """Every node, and each subgraph's inputs and outputs, linked by the tensors between them."""
    times = timings(report, profile)
    boxes = defaultdict(list)
    for node in report.nodes:
        place = node.subgraph, node.index
        shown = [timing for timing in times.get(place, ()) if timing.shown_at == place]
        boxes[node.subgraph].append(_node_box(report, node, shown, target))
    panels = {graph.index: _panel(report, graph, boxes[graph.index]) for graph in report.subgraphs}
    everything = [box for each in boxes.values() for box in each]
    for box in everything:
        for index in box.node.calls if box.node else ():
            if index in panels:
                panels[index].callers.append(box)
    kinds = [*report.backends, *(box.kind for box in everything)]
    others = dict.fromkeys(kind for kind in kinds if kind not in _COLOURS)
    colours = _COLOURS | dict(zip(others, cycle(_SPARE_COLOURS), strict=False))
    return Diagram(panels, colours | ({target.default: _COLOURS["jit"]} if target else {}))


def _panel(report: Report, graph: SubgraphReport, node_boxes: Sequence[Box]) -> Panel:
    name = ", ".join(graph.signatures) or graph.name
    role = "signature " * bool(graph.signatures)
    title = f"subgraph {graph.index}" + f' {role}"{words.shortened(name, 40)}"' * bool(name)
    panel = Panel(graph.index, title)
    depths: dict[Box, int] = {}
    writers: dict[int, Box] = {}
    constant: set[Box] = set()  # boxes that depend on no input; layout puts them beside their user

    def add(box: Box, reads: Sequence[TensorReport], writes: Sequence[TensorReport]) -> None:
        box.sources = [(tensor, writers.get(tensor.index)) for tensor in reads]
        sources = list(dict.fromkeys(source for _, source in box.sources if source))
        depth = depths[box] = max((depths[source] + 1 for source in sources), default=0)
        for source in sources:
            if source in constant:  # its first user fixes where it stands
                constant.remove(source)
                depths[source] = depth - 1
            source.readers.append(box)
            is_long = depth - depths[source] > _LONGEST_ROUTED_LINK
            panel.links.append(Link(source.id, box.id, is_long))
        if not depth:
            constant.add(box)
        writers.update({tensor.index: box for tensor in writes})
        panel.boxes.append(box)

    signature = next((each for each in report.signatures if each.subgraph == graph.index), None)

    def terminals(role: str, tensors: Sequence[TensorReport]) -> list[tuple[Box, TensorReport]]:
        names = (signature.inputs if role == "input" else signature.outputs) if signature else {}
        called = {index: name for name, index in names.items()}
        titles = (words.shortened(called.get(t.index, t.name), 24) for t in tensors)
        return [
            (Box(f"{role}{graph.index}_{i}", "tensor", f"{role} {title}", str(tensor)), tensor)
            for i, (tensor, title) in enumerate(zip(tensors, titles, strict=True))
        ]

    for box, tensor in terminals("input", graph.inputs):
        add(box, (), [tensor])
    for box in node_boxes:
        assert box.node is not None
        add(box, box.node.inputs, box.node.outputs)
    for box, tensor in terminals("output", graph.outputs):
        add(box, [tensor], ())
    return panel


def _node_box(
    report: Report, node: NodeReport, shown: Sequence[Timing], target: TargetView | None
) -> Box:
    engine, frame = report.runs_on(node) or "host", None
    if target:
        kind = target.verdict(node).kind
    else:
        kind = engine if node.status in ("delegated", "unsupported") else node.status
        frame = None if node.partition is None else Frame(node.subgraph, node.partition, engine)
    subtitle = str(node.outputs[0]) if node.outputs else "no output"
    if shown:
        subtitle += f"  {duration(sum(timing.seconds for timing in shown))}"
    title = f"{node.label} {words.shortened(node.op, 32)}"
    return Box(node_id(node.subgraph, node.index), kind, title, subtitle, frame, node)
