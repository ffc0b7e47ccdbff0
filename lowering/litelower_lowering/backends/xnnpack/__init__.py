"""The XNNPACK inside LiteRT, given a partition as a small model that we wrote ourselves."""

from __future__ import annotations

from litelower_lowering.analysis.export import canonical
from litelower_lowering.analysis.producers import Producers
from litelower_lowering.backends.base import Backend, LateRefusal, Refusal
from litelower_lowering.backends.xnnpack.rewrites import REWRITES, rewrite
from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.ir.steps import Step
from litelower_lowering.litert.nested import NestedNodes, NestedProgram
from litelower_lowering.ops.common.contraction import count_operations
from litelower_lowering.runtime import Runtime
from litelower_lowering.targets.xnnpack.hazards import XNNPACK_HAZARD, doubt, hazard
from litelower_lowering.targets.xnnpack.rules import RULES, XNNPACK_LIMIT, declined
from litelower_lowering.targets.xnnpack.weights import keep_compressed
from litelower_models.graph import Model


class XnnpackBackend(Backend):
    name = "xnnpack"

    def __init__(self) -> None:
        self._producers: dict[tuple[Model, int], Producers] = {}

    @staticmethod
    def operators() -> set[str]:
        """The operators that it takes in some form."""
        return {*RULES, *REWRITES}

    def lower(self, step: Step) -> NestedNodes | Refusal:
        if step.state or step.bodies:
            return Refusal(XNNPACK_LIMIT, "state and subgraphs stay with litelower's executor")
        if (graph := (step.analysis.model, step.subgraph)) not in self._producers:
            self._producers[graph] = Producers(*graph)
        producers = self._producers[graph]
        specs = rewrite(step)
        for spec in specs:
            if reason := declined(spec):
                # LiteRT would offer XNNPACK the node as it stands, which may differ from `spec`.
                return Refusal(XNNPACK_LIMIT, reason, is_hazard=not declined(canonical(step)))
            if reason := hazard(spec, producers) or doubt(spec):
                return Refusal(XNNPACK_HAZARD, reason, is_hazard=True)
        return NestedNodes([part for spec in specs for part in keep_compressed(spec, producers)])

    def compile(self, partition: Partition[NestedNodes], runtime: Runtime) -> Program:
        program = NestedProgram(partition, runtime, xnnpack=True)
        if reasons := program.try_out():
            raise LateRefusal(reasons)
        return program

    def host(self, step: Step, refusal: Refusal) -> NestedNodes | None:
        """A node that XNNPACK leaves alone can share its interpreter, and so split no partition."""
        return None if refusal.is_hazard else NestedNodes([canonical(step)], on_host=True)

    def setup_seconds(self, step: Step) -> float:
        return 4e-4 + 2e-9 * sum(value.nbytes for value in step.operands if value.is_constant)

    def seconds(self, step: Step) -> float:
        return 8e-12 * count_operations(step) + 4e-10 * sum(value.size for value in step.outputs)
