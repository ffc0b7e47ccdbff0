"""Which nodes the Delegate takes from a stock interpreter."""

from __future__ import annotations

from dataclasses import replace

from litelower.planning.placement import Placement
from litelower.planning.plan import Plan
from litelower.planning.report import NodeReport, PartitionReport, Report, describe
from litelower_lowering.analysis.export import canonical
from litelower_lowering.backends.base import Refusal
from litelower_lowering.backends.xnnpack import XnnpackBackend
from litelower_lowering.ir.definition import ANY
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.targets.xnnpack.hazards import misreading
from litelower_lowering.targets.xnnpack.rules import RULES
from litelower_models.diagnostics import Code

LEFT_TO_HOST = Code(
    "left-to-host",
    "note",
    "Under the Delegate, the stock interpreter owns resource variables, hash tables and strings, "
    "so it runs the nodes that touch them, and the subgraphs that those nodes call. A delegate "
    "that comes earlier in the list also keeps its nodes.",
)


def claimed_nodes(plan: Plan) -> dict[int, list[int]]:
    """Node indices for each entry subgraph. A body goes with the node that calls it."""
    xnnpack = XnnpackBackend()
    read = {v for graph in plan.entries.values() for step in graph.steps for v in step.operands}
    return {
        index: [
            placement.step.index
            for placement in plan.graphs[graph].placements
            if _can_cross(placement.step) and _is_ours(placement, xnnpack, read)
        ]
        for index, graph in plan.entries.items()
    }


def _can_cross(step: Step) -> bool:
    """Whether all that the node shares with the host is plain arrays."""
    inner = [each for body in step.bodies for each in body.all_steps()]
    values = [*(value for value in step.operands if value.tensor.data is None), *step.outputs]
    return (
        step.verdict != "foreign"
        and all(value.type in ANY for value in values)
        and bool(step.outputs)
        and not any(each.state or each.verdict == "foreign" for each in inner)
        and not (step.bodies and step.state)
    )


def _is_ours(placement: Placement, xnnpack: XnnpackBackend, read: set[Value]) -> bool:
    """Besides what is delegated, we keep the nodes that the host is known to get wrong."""
    step = placement.step
    if placement.status == "dynamic":
        # The host ignores an int64 shape, and keeps the first call's sizes after any other.
        if step.name == "RESHAPE" and (step.operands[-1].type == "int64" or step.output in read):
            return True
        # Its XNNPACK would claim these on their declared shapes, and can fail on the real ones.
        return step.name in RULES and any(value.dynamic for value in step.operands)
    if placement.status == "unsupported":
        answer = xnnpack.lower(step)
        is_hazard = isinstance(answer, Refusal) and answer.is_hazard
        return is_hazard or bool(misreading(replace(canonical(step), inputs=step.inputs)))
    return True


def describe_claims(
    plan: Plan, claims: dict[int, list[int]], preempted: set[tuple[int, int]]
) -> Report:
    """The plan's report, in which no node that stays with the host counts as delegated."""
    ours = {(subgraph, i) for subgraph, indices in claims.items() for i in indices} - preempted
    for subgraph, index in list(ours):
        bodies = plan.entries[subgraph].steps[index].bodies
        ours.update((step.subgraph, step.index) for body in bodies for step in body.all_steps())
    report = describe(plan)
    partitions: dict[PartitionReport, int] = {}
    position_of: dict[tuple[int, int], int] = {}
    for partition in report.partitions:
        for backend, is_ours in ((partition.backend, True), ("host", False)):
            nodes = [i for i in partition.nodes if ((partition.subgraph, i) in ours) == is_ours]
            if nodes:
                part = replace(partition, backend=backend, nodes=tuple(nodes))
                position = partitions.setdefault(part, len(partitions))
                position_of.update({(part.subgraph, index): position for index in nodes})

    def settled(node: NodeReport) -> NodeReport:
        node = replace(node, partition=position_of.get((node.subgraph, node.index)))
        if (node.subgraph, node.index) in ours or node.status != "delegated":
            return node
        reason = "it stays with the interpreter that owns its state, strings or caller"
        is_preempted = (node.subgraph, node.index) in preempted
        note = replace(
            LEFT_TO_HOST("another delegate took it first" if is_preempted else reason),
            subgraph=node.subgraph, node=node.index, op=node.op, node_name=node.name,
        )  # fmt: skip
        diagnostics = (*node.diagnostics, note)
        return replace(node, status="unsupported", backend=None, diagnostics=diagnostics)

    return replace(report, nodes=tuple(map(settled, report.nodes)), partitions=tuple(partitions))
