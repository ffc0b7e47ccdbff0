"""The `litelower` logger: where each node of a loaded model runs, and why."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping

from litelower.planning.plan import Plan
from litelower.planning.report import describe
from litelower_lowering.backends.base import Refusal
from litelower_lowering.ir.steps import Step
from litelower_models.diagnostics import brackets, printable

log = logging.getLogger("litelower")
log.addHandler(logging.NullHandler())

_MOST_TENSORS = 4


def log_late_refusals(refusals: Mapping[Step, Refusal]) -> None:
    for step, refusal in refusals.items():
        log.info(
            "subgraph %d node %d %s is placed again: %s",
            step.subgraph, step.index, printable(step.name), printable(refusal.reason),
        )  # fmt: skip


def log_plan(plan: Plan) -> None:
    """INFO has the partitions and every finding and refusal. DEBUG adds the other nodes."""
    report = describe(plan)
    counts = Counter(node.backend or node.status for node in report.nodes)
    shares = ", ".join(f"{count} {where}" for where, count in counts.most_common())
    log.info("%d nodes (%s) in %d partitions", len(report.nodes), shares, len(report.partitions))
    for side, values in (("input", plan.entries[0].inputs), ("output", plan.entries[0].outputs)):
        for value in values[:_MOST_TENSORS]:  # they tell a program's models and sizes apart
            name = printable(value.tensor.name)
            log.info('%s "%s": %s %s', side, name, value.type, brackets(value.shape))
    for position, partition in enumerate(report.partitions):
        log.info(
            "partition %d on %s: %d nodes of subgraph %d, %s",
            position, partition.backend, len(partition.nodes), partition.subgraph,
            brackets(partition.nodes),
        )  # fmt: skip
    for node in report.nodes:
        where = f"delegated to {node.backend}" if node.backend else node.status
        remarks = [node.detail, *(f"{d.severity}[{d.code}]: {d.message}" for d in node.diagnostics)]
        log.log(
            logging.INFO if node.diagnostics else logging.DEBUG,
            "subgraph %d node %d %s: %s",
            node.subgraph, node.index, printable(node.op),
            printable("; ".join([where, *filter(None, remarks)])),
        )  # fmt: skip
