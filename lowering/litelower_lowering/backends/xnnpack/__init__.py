"""The XNNPACK inside LiteRT, given a partition as a small model that we wrote ourselves."""

from __future__ import annotations

from litelower_lowering.analysis.export import canonical
from litelower_lowering.backends.base import Refusal
from litelower_lowering.backends.xnnpack.rewrites import REWRITES, rewrite
from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.ir.steps import Step
from litelower_lowering.litert.nested import Lowered, NestedProgram
from litelower_lowering.runtime import Runtime
from litelower_lowering.targets.xnnpack.hazards import XNNPACK_HAZARD, doubt, hazard
from litelower_lowering.targets.xnnpack.rules import RULES, XNNPACK_LIMIT, declined
from litelower_lowering.targets.xnnpack.weights import Producers, keep_compressed


class XnnpackBackend:
    name = "xnnpack"

    def __init__(self) -> None:
        self._producers: dict[int, Producers] = {}

    @staticmethod
    def operators() -> set[str]:
        """The operators that it takes in some form."""
        return {*RULES, *REWRITES}

    def lower(self, step: Step) -> Lowered | Refusal:
        if step.state or step.bodies:
            return Refusal(XNNPACK_LIMIT, "state and subgraphs stay with litelower's executor")
        if step.subgraph not in self._producers:
            self._producers[step.subgraph] = Producers(step.analysis.model, step.subgraph)
        producers = self._producers[step.subgraph]
        specs = rewrite(step)
        for spec in specs:
            if reason := declined(spec):
                # LiteRT would offer XNNPACK the node as it stands, which may differ from `spec`.
                return Refusal(XNNPACK_LIMIT, reason, is_hazard=not declined(canonical(step)))
            if reason := hazard(spec, producers) or doubt(spec):
                return Refusal(XNNPACK_HAZARD, reason, is_hazard=True)
        return Lowered([part for spec in specs for part in keep_compressed(spec, producers)])

    def compile(self, partition: Partition[Lowered], runtime: Runtime) -> Program:
        return NestedProgram(partition, runtime, xnnpack=True)
