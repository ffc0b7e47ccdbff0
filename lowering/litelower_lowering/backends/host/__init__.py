"""The host: LiteRT's own kernels, without XNNPACK, for nodes that no back end takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from litelower_lowering.analysis.export import canonical
from litelower_lowering.backends.base import Backend, LateRefusal
from litelower_lowering.backends.host.advice import fix_for
from litelower_lowering.backends.host.foreign import NO_KERNEL, foreign_runner, why_not_runnable
from litelower_lowering.backends.host.trust import is_trusted
from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.execution.tape import record
from litelower_lowering.ir.steps import Step
from litelower_lowering.litert.nested import NestedNodes, NestedProgram
from litelower_lowering.runtime import Runner, Runtime

__all__ = ["ForeignBackend", "HostBackend", "is_trusted"]


class HostBackend(Backend):
    """For validated nodes that `is_trusted` accepts."""

    name = "host"

    def lower(self, step: Step) -> NestedNodes:
        return NestedNodes([canonical(step)], on_host=True)

    def compile(self, partition: Partition[NestedNodes], runtime: Runtime) -> Program:
        program = NestedProgram(partition, runtime, xnnpack=False)
        if reasons := program.try_out():
            raise LateRefusal(reasons)
        return program


class ForeignBackend(Backend):
    """For nodes beyond the definitions. Each has its own interpreter, which follows its inputs."""

    name = "host"

    def examine(self, steps: Sequence[Step]) -> None:
        """Give an error to each foreign node among `steps` that the host cannot run."""
        # A foreign node without a finding of its own only follows another node's fault.
        foreign = [step for step in steps if step.verdict == "foreign" and step.diagnostics]
        for step, reason in why_not_runnable(foreign).items():
            step.report(NO_KERNEL(reason, fix=fix_for(step)))

    def lower(self, step: Step) -> None:
        return None

    def compile(self, partition: Partition[None], runtime: Runtime) -> Program:
        return _ForeignProgram(partition, runtime)


@dataclass(frozen=True)
class _ForeignProgram:
    partition: Partition[None]
    runtime: Runtime

    def instantiate(self) -> Runner:
        partition, runtime = self.partition, self.runtime
        tasks = [foreign_runner(step) for step in partition.steps]
        return record(tasks, partition.inputs, partition.outputs, runtime)
