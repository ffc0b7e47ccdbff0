"""`inspect`: a plan as plain data, under the node indices of the user's file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from litelower.planning.placement import Placement, Status
from litelower.planning.plan import InputShapes, Plan, resolve_shapes
from litelower.planning.registry import Backends
from litelower_lowering.backends.numpy import NumpyBackend
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import Diagnostic, brackets
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Model, Shape

FORMAT_VERSION = 1
_WORST_FIRST: tuple[Status, ...] = ("invalid", "dynamic", "unsupported", "delegated", "folded")


@dataclass(frozen=True)
class TensorReport:
    index: int
    name: str
    type: str
    shape: Shape | None  # None where it is known only at run time
    is_constant: bool
    scale: float | None = None  # with `zero_point`, where it is quantized per tensor
    zero_point: int | None = None

    def __str__(self) -> str:
        return f"{self.type} {'[?]' if self.shape is None else brackets(self.shape)}"


@dataclass(frozen=True)
class NodeReport:
    subgraph: int
    index: int
    op: str
    name: str
    status: Status
    backend: str | None
    partition: int | None  # a position in `Report.partitions`
    detail: str
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]
    diagnostics: tuple[Diagnostic, ...]

    @property
    def label(self) -> str:
        """Its index, after its subgraph's where that is not the main one: "12" or "3:12"."""
        return f"{self.subgraph}:{self.index}" if self.subgraph else str(self.index)


@dataclass(frozen=True)
class PartitionReport:
    subgraph: int
    backend: str
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class SubgraphReport:
    index: int
    name: str
    signatures: tuple[str, ...]
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]


@dataclass(frozen=True)
class Report:
    backends: tuple[str, ...]
    subgraphs: tuple[SubgraphReport, ...]
    nodes: tuple[NodeReport, ...]
    partitions: tuple[PartitionReport, ...]
    model_diagnostics: tuple[Diagnostic, ...]  # those that belong to no node

    @property
    def inputs(self) -> tuple[TensorReport, ...]:
        return self.subgraphs[0].inputs

    @property
    def outputs(self) -> tuple[TensorReport, ...]:
        return self.subgraphs[0].outputs

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return (*self.model_diagnostics, *(d for node in self.nodes for d in node.diagnostics))

    @property
    def ok(self) -> bool:
        """Whether the model has no error."""
        return all(finding.severity != "error" for finding in self.diagnostics)

    @property
    def counts(self) -> dict[Status, int]:
        """How many nodes have each status, the best status first."""
        found = Counter(node.status for node in self.nodes)
        order: tuple[Status, ...] = ("delegated", "folded", "unsupported", "dynamic", "invalid")
        return {status: found[status] for status in order}

    def runs_on(self, node: NodeReport) -> str | None:
        """The back end or the host that runs a node, fallbacks included."""
        if node.partition is None:
            return None
        backend = self.partitions[node.partition].backend
        # A leftover runs by its definition, or else on LiteRT's kernel in whatever partition.
        return "host" if node.status == "unsupported" and backend != NumpyBackend.name else backend

    def as_dict(self) -> dict[str, Any]:
        """What `--format json` writes."""
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "counts": self.counts,
            "inputs": list(map(asdict, self.inputs)),
            "outputs": list(map(asdict, self.outputs)),
            **asdict(self),
        }


def inspect(
    model: ModelSource,
    backends: Backends | None = None,
    input_shapes: InputShapes | None = None,
    *,
    fallback: bool = True,
) -> Report:
    """Validate a model and tell where each node would run. Faults in nodes never raise.

    Without `fallback`, no node is given to the host merely because that is faster.
    """
    parsed = read_model(model, mapped=True)
    return describe(Plan(parsed, backends, resolve_shapes(parsed, input_shapes), fallback=fallback))


def describe(plan: Plan) -> Report:
    # A subgraph is analysed once for each caller, so one node may have several placements.
    placements: defaultdict[tuple[int, int], list[Placement]] = defaultdict(list)
    partitions: dict[PartitionReport, int] = {}
    partition_of: dict[Placement, int] = {}
    findings, subgraphs = list(plan.diagnostics), dict(plan.entries)
    for graph, planned in sorted(plan.graphs.items(), key=lambda entry: entry[0].index):
        findings += graph.diagnostics
        subgraphs.setdefault(graph.index, graph)
        for placement in planned.placements:
            placements[graph.index, placement.step.index].append(placement)
        for stage in planned.stages:
            nodes = tuple(step.index for step in stage.partition.steps)
            entry = PartitionReport(
                graph.index, stage.engine.name if stage.engine else "host", nodes
            )
            position = partitions.setdefault(entry, len(partitions))
            partition_of.update(dict.fromkeys(stage.placements, position))
    return Report(
        backends=tuple(plan.placer.backends),
        subgraphs=tuple(_subgraph(plan.model, subgraphs[index]) for index in sorted(subgraphs)),
        nodes=tuple(_node(each, partition_of) for each in placements.values()),
        partitions=tuple(partitions),
        model_diagnostics=tuple(dict.fromkeys(findings)),
    )


def _subgraph(model: Model, graph: Graph) -> SubgraphReport:
    return SubgraphReport(
        index=graph.index,
        name=model.subgraphs[graph.index].name,
        signatures=tuple(s.key for s in model.signatures if s.subgraph == graph.index),
        inputs=tuple(map(_tensor, graph.inputs)),
        outputs=tuple(map(_tensor, graph.outputs)),
    )


def _node(placements: Sequence[Placement], partition_of: dict[Placement, int]) -> NodeReport:
    worst = min(placements, key=lambda placement: _WORST_FIRST.index(placement.status))
    step = worst.step
    refusals = (
        replace(step.locate(refusal.code(f"{name}: {refusal.reason}")), severity="note")
        for name, refusal in worst.refusals.items()
    )
    return NodeReport(
        subgraph=step.subgraph,
        index=step.index,
        op=step.name,
        name=step.label,
        status=worst.status,
        backend=worst.backend,
        partition=partition_of.get(worst),
        detail=step.op.describe() if step.op else "",
        inputs=tuple(map(_tensor, step.operands)),
        outputs=tuple(map(_tensor, step.outputs)),
        diagnostics=(*step.diagnostics, *refusals),
    )


def _tensor(value: Value) -> TensorReport:
    shape = None if value.dynamic else value.shape
    quant = value.quant
    affine = (quant.scale, quant.zero_point) if quant and quant.scales.size == 1 else (None, None)
    name = value.tensor.name
    return TensorReport(value.index, name, value.type, shape, value.is_constant, *affine)
