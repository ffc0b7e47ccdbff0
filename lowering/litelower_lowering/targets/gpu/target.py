"""Predict which nodes LiteRT's GPU delegate leaves on the CPU, and what holds each of them back."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from litelower_lowering.analysis.scheduling import schedule
from litelower_lowering.targets.base import Breach, Constraints, Target
from litelower_lowering.targets.declared import DeclaredGraph, DeclaredModel, Site
from litelower_lowering.targets.gpu import hazards, preparation, rules
from litelower_lowering.targets.report import Section, StockFinding, StockReport
from litelower_models.graph import Model

EXAMPLE = "gpu"

_MOST_SHOWN = 10
_GATED = "the GPU writes none of the model's outputs where its first part gates another"

_WHOLE = Constraints[Site]()
_ONE_PARTITION = _WHOLE.state(
    "one-partition",
    "No refused node lies between this node and the run with the most nodes, which is the only "
    "run of a subgraph that the delegate keeps.",
    effect="stranded",
)
_HALF_WEIGHTS = _WHOLE.state(
    "float16-weights",
    "The GPU takes every other node. If not, the CPU keeps all the nodes that expand float16 "
    "weights, which run once.",
    "DEQUANTIZE",
    effect="stranded",
)
_APPLIED = _WHOLE.state(
    "delegate-applies", "No other node keeps the model from loading.", effect="stranded"
)


@dataclass(frozen=True)
class Blocker:
    """A node that the GPU does not take, with what it costs."""

    subgraph: int
    node: int
    op: str
    reason: str
    strands: int  # other nodes
    share: float  # of the model's work, in it and in those nodes


@dataclass(frozen=True)
class GpuReport(StockReport):
    blockers: tuple[Blocker, ...] = ()  # the costliest first
    cpu_share: float = 0  # of the model's work


class Gpu(Target[GpuReport]):
    name = family = "gpu"
    title = "LiteRT's GPU delegate"
    about = (
        "These are the rules of the GPU accelerator of ai-edge-litert 2.5, as `CompiledModel` "
        "applies it. It keeps one run of nodes in each subgraph, so one refused node can strand "
        "many that it would take. The older delegate of `Interpreter` apps differs at the edges: "
        "it has DENSIFY and variable tensors, and fewer integer operators."
    )
    left_out_title = "Left on the CPU"
    constraints = (preparation.CONSTRAINTS, rules.CONSTRAINTS, _WHOLE, hazards.CONSTRAINTS)

    def predict(self, model: Model) -> GpuReport:
        declared = DeclaredModel(model)
        halves = {graph: _examine(graph) for graph in declared.graphs}
        graphs = _running(declared)
        if declared.loads:
            partitions = sum(_partition(graph, halves[graph]) for graph in graphs)
        else:
            partitions = 0
            _strand_all(graphs)
        for graph in graphs:
            graph.check(hazards.CONSTRAINTS, graph.warnings)
            for position in hazards.gated_splits(declared.model.subgraphs[graph.index]):
                if position not in graph.left_out:
                    graph.warnings.setdefault(position, Breach(hazards.GATE, _GATED))
        work = {(g.index, i): _work(g, i) for g in graphs for i in range(len(g.nodes))}
        total = sum(work.values()) or 1
        left_out = declared.left_out()
        return GpuReport(
            declared.node_count,
            partitions,
            left_out,
            declared.warnings(),
            target=self.name,
            loads=declared.loads,
            blockers=_ranked(left_out, {place: each / total for place, each in work.items()}),
            cpu_share=sum(work[found.subgraph, found.node] for found in left_out) / total,
        )

    def headline(self, report: GpuReport) -> str:
        if any(found.effect == "fails" for found in report.left_out):
            return f"{self.title} cannot be applied to this model, so it takes no node."
        nodes = f"{report.nodes:,} node{'s' * (report.nodes != 1)}"
        taken = f"{self.title} takes {report.nodes - len(report.left_out):,} of {nodes}"
        if not report.loads:
            return f"{taken}, and then fails to load the model."
        if not report.left_out:
            return f"{taken}."
        refused = len(report.blockers)
        return (
            f"{taken}. The CPU keeps {refused:,} refused and {len(report.left_out) - refused:,} "
            f"stranded, with {_percent(report.cpu_share)} of the work."
        )

    def sections(self, report: GpuReport) -> list[Section]:
        if not any(blocker.strands for blocker in report.blockers):
            return []
        rows = tuple(
            (
                f"{each.subgraph}:{each.node}" if each.subgraph else str(each.node),
                each.op,
                f"{each.strands:,}",
                _percent(each.share),
            )
            for each in report.blockers[:_MOST_SHOWN]
        )
        headings = (">node", "operator", ">nodes stranded", ">share of the work")
        return [Section("Blockers, the costliest first", headings, rows)]

    def cost(self, report: GpuReport) -> tuple[float, ...]:
        return not report.loads, len(report.warnings), len(report.left_out), report.cpu_share


def find(name: str) -> Gpu | None:
    return Gpu() if name == EXAMPLE else None


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _fails(breach: Breach) -> bool:
    return breach.constraint.effect == "fails"


def _examine(graph: DeclaredGraph) -> set[int]:
    """Find the refused nodes. Returns those that expand float16 weights, which it looks through."""
    early, halves = preparation.prepare(graph), set[int]()
    for position in range(len(graph.nodes)):
        if position in graph.left_out:
            continue
        with graph.reading(position):
            site = graph.site(position)
            stored = site.input() if site.op == "DEQUANTIZE" else None
            if stored and stored.is_constant and stored.type == "float16":
                halves.add(position)
                site.outputs[0].source, site.outputs[0].type = stored.source, stored.type
                continue
            if breach := rules.refusal(site, early):
                graph.left_out[position] = breach
    return halves


def _running(declared: DeclaredModel) -> list[DeclaredGraph]:
    """All subgraphs but those of the composites that the GPU takes, which are never called."""
    callers: defaultdict[int, list[bool]] = defaultdict(list)
    for graph in declared.graphs:
        for position, node in enumerate(graph.nodes):
            if node.op == "STABLEHLO_COMPOSITE" and node.options:
                body = node.options.fields.get("decomposition_subgraph_index", 0)
                callers[body].append(position in graph.left_out)
    unused = {index for index, are_refused in callers.items() if index and not any(are_refused)}
    for graph in declared.graphs:
        if graph.index in unused:
            graph.left_out = {i: each for i, each in graph.left_out.items() if _fails(each)}
    return [graph for graph in declared.graphs if graph.index not in unused or graph.left_out]


def _strand_all(graphs: Sequence[DeclaredGraph]) -> None:
    home, cause = next((g, i) for g in graphs for i, b in sorted(g.left_out.items()) if _fails(b))
    place = f"node {cause}" + f" of subgraph {home.index}" * bool(home.index)
    reason = f"{place} {home.nodes[cause].op} keeps the delegate from being applied"
    for graph in graphs:
        breach = Breach(_APPLIED, reason, cause if graph is home else None)
        for position in range(len(graph.nodes)):
            graph.left_out.setdefault(position, breach)


def _partition(graph: DeclaredGraph, halves: set[int]) -> bool:
    """Strand what lies outside the longest run, and tell whether the GPU gets any node."""
    refused = set(graph.left_out)
    if not refused:
        return bool(graph.nodes)
    is_taken = [i not in refused and i not in halves for i in range(len(graph.nodes))]
    groups = schedule(is_taken, graph.successors, None)
    kept = max(groups, key=lambda group: len(group) * is_taken[group[0]])
    split = groups.index(kept)
    predecessors: list[list[int]] = [[] for _ in graph.nodes]
    for position, successors in enumerate(graph.successors):
        for successor in successors:
            predecessors[successor].append(position)
    # Earlier runs end at a refused node, and later ones begin at one.
    earlier = [group[::-1] for group in groups[: split + 1][::-1]]
    for side, neighbours in ((earlier, graph.successors), (groups[split:], predecessors)):
        for position, cause in _causes(side, neighbours, refused):
            if is_taken[position]:
                reason = (
                    f"node {cause} {graph.nodes[cause].op} cuts it off from the GPU's one partition"
                )
                graph.left_out[position] = Breach(_ONE_PARTITION, reason, cause)
    for position in halves:
        reason = "it expands float16 weights, which the GPU does only if it takes every node"
        graph.left_out[position] = Breach(_HALF_WEIGHTS, reason, min(refused))
    return is_taken[kept[0]]


def _causes(
    groups: Sequence[Sequence[int]], neighbours: Sequence[Sequence[int]], refused: set[int]
) -> Iterator[tuple[int, int]]:
    """Each node after the first group, with the nearest refused node on its way to that group."""
    causes: dict[int, tuple[int, int]] = {}  # with the place of the cause's group
    latest = (0, min(refused))
    for place, group in enumerate(groups[1:]):
        for position in group:
            if position in refused:
                causes[position] = latest = (place, position)
            else:
                found = (causes[other] for other in neighbours[position] if other in causes)
                causes[position] = max(found, default=latest)
                yield position, causes[position][1]


def _work(graph: DeclaredGraph, position: int) -> int:
    """A layer's multiply-adds, or the elements of another node's largest computed tensor."""
    step = graph.owner.steps.get((graph.index, position))
    if step is None or step.verdict == "folded" or not step.outputs:
        return 0
    values = (*step.outputs, *(value for value in step.operands if not value.is_constant))
    elements = max(value.size for value in values)
    if step.verdict != "ready" or step.node.is_custom:
        return elements
    match step.name:
        case "CONV_2D" | "FULLY_CONNECTED":
            return step.output.size * math.prod(step.input(1).shape[1:])
        case "DEPTHWISE_CONV_2D":
            return step.output.size * math.prod(step.input(1).shape[1:3])
        case "CONV_3D":
            return step.output.size * math.prod(step.input(1).shape[:-1])
        case "TRANSPOSE_CONV" | "CONV_3D_TRANSPOSE":
            return step.input(2).size * math.prod(step.input(1).shape[:-1])
        case "BATCH_MATMUL":
            return step.output.size * step.input().shape[-2 if step.options["adj_x"] else -1]
        case name if name.endswith(("LSTM", "RNN", "SVDF")):
            weights = sum(value.size for value in step.operands[1:] if value.is_constant)
            return math.prod(step.input().shape[:-1]) * weights
    return elements


def _ranked(
    left_out: Sequence[StockFinding], shares: dict[tuple[int, int], float]
) -> tuple[Blocker, ...]:
    counts, costs = Counter[tuple[int, int]](), defaultdict[tuple[int, int], float](float)
    for found in left_out:
        cause = found.subgraph, found.node if found.behind is None else found.behind
        counts[cause] += found.behind is not None
        costs[cause] += shares[found.subgraph, found.node]
    blockers = (
        Blocker(*place, found.op, found.reason, counts[place], costs[place])
        for found in left_out
        if found.effect != "stranded" and (place := (found.subgraph, found.node))
    )
    return tuple(sorted(blockers, key=lambda each: (-each.share, -each.strands)))
