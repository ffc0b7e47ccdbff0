"""The jit back end: kernels generated for one model's shapes and one processor.

A node's rule turns it into kernels over strided views (`rules/`). Those are fused and laid out as
a table of calls (`passes/`), written as LLVM IR (`kernels/`, `codegen/`) and loaded (`runtime/`).
"""

from __future__ import annotations

import json
import platform
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from litelower_lowering.backends.base import Backend, NodeTimes, Refusal, Standing
from litelower_lowering.backends.jit import rules, targets
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.definition import operators
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.contraction import Contraction, count_operations
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code
from litelower_models.graph import Array

if TYPE_CHECKING:
    from litelower_lowering.backends.jit.runtime.program import JitProgram

JIT_PROCESSOR = Code(
    "jit-processor",
    "note",
    "The jit back end generates code for x86-64 with AVX2 or better, and for AArch64, "
    "on Linux and macOS, where a process may make memory executable "
    "(systemd's MemoryDenyWriteExecute forbids that). Elsewhere the other back ends take its "
    "nodes. They do so too if its results differed from XNNPACK's in this machine's first load.",
)

_NO_TARGET = (
    "it generates no code for this processor and system, or the system forbids executable memory"
)

# XNNPACK's time over ours for each arithmetic, or None where the two gave different results.
Speedups = dict[str, float | None]
_speedups: dict[targets.Target, Speedups] = {}
_SMALL_SHARE = 0.1  # of a subgraph's operations, too few to decide where it runs


class JitBackend(Backend):
    name = "jit"

    def __init__(self) -> None:
        self.target = targets.host_target()

    @staticmethod
    def operators() -> set[str]:
        """The operators of which it takes at least some nodes."""
        return {name for (name, _), each in operators().items() if rules.covers(each)}

    def lower(self, step: Step) -> Emit | Refusal:
        if self.target is None:
            return Refusal(JIT_PROCESSOR, _NO_TARGET)
        return rules.lower(step)

    def compile(self, partition: Partition[Emit], runtime: Runtime) -> JitProgram:
        from litelower_lowering.backends.jit.runtime.program import JitProgram

        assert self.target is not None
        lowered = Lowering(self.target, runtime).run(
            partition.steps, partition.recipes, partition.inputs, partition.outputs
        )
        return JitProgram(lowered, self.target, runtime)

    def profile(
        self, partition: Partition[Emit], program: JitProgram, inputs: Sequence[Array], runs: int
    ) -> NodeTimes:
        return program.profile(inputs, runs)

    def seconds(self, step: Step) -> float:
        return 4e-12 * count_operations(step) + 2e-10 * sum(value.size for value in step.outputs)

    def standing(self) -> Standing:
        """It leads only where it has been measured ahead of XNNPACK, in some arithmetic."""
        if (speedups := self.speedups()) is None:
            return "behind"
        if wrong := [arithmetic for arithmetic, speedup in speedups.items() if speedup is None]:
            reason = f"its {' and '.join(wrong)} results differ from XNNPACK's on this machine"
            return Refusal(JIT_PROCESSOR, reason)
        return "ahead" if max(filter(None, speedups.values()), default=1) >= 1 else "behind"

    def why_slower(self, steps: Sequence[Step]) -> str | None:
        """A subgraph goes as a whole: changing engines at each layer costs more than it saves."""
        lost = {name: x for name, x in (self.speedups() or {}).items() if x and x < 1}
        work: Counter[str] = Counter()
        for step in steps if lost else ():
            if step.verdict == "ready" and step.outputs:
                work[_arithmetic(step)] += count_operations(step) + step.outputs[0].size
        for name, operations in work.most_common():
            if name in lost and operations >= _SMALL_SHARE * work.total():
                return f"in this machine's trial its {name} speed was {lost[name]:.2f} of XNNPACK's"
        return None

    def speedups(self) -> Speedups | None:
        """What this machine's trial found: nothing where none is needed, and None until it ran."""
        if self.target is None or self.target.measured:
            return {}  # without a target, each node says why it is refused
        from litelower_lowering.backends.jit.runtime import cache

        if self.target not in _speedups and (stored := cache.fetch(_trial_key(self.target))):
            _speedups[self.target] = json.loads(stored)
        return _speedups.get(self.target)

    def keep_speedups(self, speedups: Speedups) -> None:
        from litelower_lowering.backends.jit.runtime import cache

        assert self.target is not None
        _speedups[self.target] = speedups
        cache.keep(_trial_key(self.target), json.dumps(speedups).encode())


def _arithmetic(step: Step) -> str:
    """By the names that the trial gives them."""
    if not isinstance(step.op, Contraction) or step.op.arithmetic in ("float", "quantized"):
        return step.outputs[0].type
    return "dynamic-range" if step.input(1).type.endswith("int8") else "int4"


def _trial_key(target: targets.Target) -> str:
    from litelower_lowering.backends.jit.runtime import compiler

    return compiler.cache_key(target, ("speedups", platform.node(), compiler.processor_name()))
