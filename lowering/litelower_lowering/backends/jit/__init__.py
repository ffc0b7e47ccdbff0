"""The jit back end: kernels generated for one model's shapes and one processor.

A node's rule turns it into kernels over strided views (`rules/`). Those are fused and laid out as
a table of calls (`passes/`), written as LLVM IR (`kernels/`, `codegen/`) and loaded (`runtime/`).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from litelower_lowering.backends.base import Refusal
from litelower_lowering.backends.jit import rules, targets
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.definition import operators
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code

if TYPE_CHECKING:
    from litelower_lowering.backends.jit.runtime.program import JitProgram

JIT_PROCESSOR = Code(
    "jit-processor",
    "note",
    "The jit back end generates code for x86-64 with AVX2 or better, and for AArch64 with the dot "
    "product instructions, on Linux and macOS. Elsewhere the other back ends take its nodes.",
)


class JitBackend:
    name = "jit"

    def __init__(self) -> None:
        self.target = targets.host_target()

    @staticmethod
    def operators() -> set[str]:
        """The operators of which it takes at least some nodes."""
        return {name for (name, _), each in operators().items() if rules.covers(each)}

    def lower(self, step: Step) -> Emit | Refusal:
        if self.target is None:
            return Refusal(JIT_PROCESSOR, "it generates no code for this processor and system")
        return rules.lower(step)

    def compile(self, partition: Partition[Emit], runtime: Runtime) -> JitProgram:
        from litelower_lowering.backends.jit.runtime.program import JitProgram

        assert self.target is not None
        lowered = Lowering(self.target, runtime).run(
            partition.steps, partition.recipes, partition.inputs, partition.outputs
        )
        return JitProgram(lowered, self.target, runtime.threads)
