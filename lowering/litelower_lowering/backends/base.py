"""The contract between the partitioner and a back end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from litelower_lowering.execution.programs import Partition, Program
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code


@dataclass(frozen=True)
class Refusal:
    code: Code
    reason: str
    # LiteRT would hand the node to XNNPACK, which then fails or gets it wrong.
    is_hazard: bool = False


class LateRefusal(Exception):
    """Raised by `compile` for nodes that it turns out not to take. They are placed again."""

    def __init__(self, refusals: dict[Step, Refusal]) -> None:
        super().__init__(refusals)
        self.refusals = refusals


class Backend(Protocol):
    """Made once for each loaded model, without heavy imports: inspecting only calls `lower`."""

    name: str

    def lower(self, step: Step) -> Any | Refusal:
        """How to emit a node whose verdict is "ready", or why this back end will not."""

    def compile(self, partition: Partition[Any], runtime: Runtime) -> Program: ...
