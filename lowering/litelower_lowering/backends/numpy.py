"""The reference back end: each node runs the NumPy kernel of its definition."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from litelower_lowering.analysis.dynamic import dynamic_kernel
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.execution.programs import Partition
from litelower_lowering.execution.tape import Task, record
from litelower_lowering.ir.definition import operators
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runner, Runtime

MakeKernel = Callable[[Step, Runtime], Runner]


class NumpyBackend:
    name = "numpy"

    @staticmethod
    def operators() -> set[str]:
        return {name for name, _ in operators()}

    def lower(self, step: Step) -> MakeKernel:
        return dynamic_kernel if step.verdict == "dynamic" else static_kernel

    def compile(self, partition: Partition[MakeKernel], runtime: Runtime) -> _NumpyProgram:
        # A kernel that calls subgraphs owns their scratch memory, so it is never shared.
        shared = {
            step: make(step, runtime)
            for step, make in zip(partition.steps, partition.recipes, strict=True)
            if not step.bodies
        }
        return _NumpyProgram(partition, runtime, shared)


@dataclass(frozen=True)
class _NumpyProgram:
    partition: Partition[MakeKernel]
    runtime: Runtime
    shared: dict[Step, Runner]

    def instantiate(self) -> Runner:
        partition, runtime = self.partition, self.runtime
        tasks = [
            Task(self.shared.get(step) or make(step, runtime), step.inputs, step.outputs)
            for step, make in zip(partition.steps, partition.recipes, strict=True)
        ]
        return record(tasks, partition.inputs, partition.outputs, runtime)
