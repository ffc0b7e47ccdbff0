"""`inspect`: a plan as plain data, under the node indices of the user's file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from litelower.placement import Placement, Status
from litelower.plan import InputShapes, Plan, resolve_shapes
from litelower_lowering.values import Value
from litelower_models.diagnostics import Diagnostic
from litelower_models.graph import Shape
from litelower_models.reader import ModelSource, read_model

_WORST_FIRST = ("invalid", "dynamic", "unsupported", "delegated", "folded")


@dataclass(frozen=True)
class TensorReport:
    index: int
    name: str
    type: str
    shape: Shape | None  # None where it is known only at run time
    is_constant: bool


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


@dataclass(frozen=True)
class PartitionReport:
    subgraph: int
    backend: str
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class Report:
    backends: tuple[str, ...]
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]
    nodes: tuple[NodeReport, ...]
    partitions: tuple[PartitionReport, ...]
    model_diagnostics: tuple[Diagnostic, ...]  # those that belong to no node

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return (*self.model_diagnostics, *(d for node in self.nodes for d in node.diagnostics))

    @property
    def ok(self) -> bool:
        """Whether the model has no error."""
        return all(finding.severity != "error" for finding in self.diagnostics)


def inspect(
    model: ModelSource,
    backends: Sequence[str] | None = None,
    input_shapes: InputShapes | None = None,
) -> Report:
    """Validate a model and tell where each node would run. Faults in nodes never raise."""
    parsed = read_model(model)
    return describe(Plan(parsed, backends, resolve_shapes(parsed, input_shapes)))


def describe(plan: Plan) -> Report:
    # A subgraph is analysed once for each caller, so one node may have several placements.
    placements: defaultdict[tuple[int, int], list[Placement]] = defaultdict(list)
    partitions: dict[PartitionReport, int] = {}
    partition_of: dict[Placement, int] = {}
    findings = list(plan.diagnostics)
    for graph, planned in sorted(plan.graphs.items(), key=lambda entry: entry[0].index):
        findings += graph.diagnostics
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
        inputs=tuple(map(_tensor, plan.entries[0].inputs)),
        outputs=tuple(map(_tensor, plan.entries[0].outputs)),
        nodes=tuple(_node(each, partition_of) for each in placements.values()),
        partitions=tuple(partitions),
        model_diagnostics=tuple(dict.fromkeys(findings)),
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
    return TensorReport(value.index, value.tensor.name, value.type, shape, value.is_constant)
