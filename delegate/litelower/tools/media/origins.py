"""Which node makes an output, behind those that only change its shape or type."""

from __future__ import annotations

from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value

KEEP_VALUES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "QUANTIZE", "DEQUANTIZE", "CAST")


class Origins:
    def __init__(self, graph: Graph) -> None:
        self._makers = {value: step for step in graph.steps for value in step.outputs}

    def of(self, value: Value, *also_behind: str) -> tuple[Step | None, Value]:
        """The node, and which of its outputs it is."""
        while (step := self._makers.get(value)) and step.name in (*KEEP_VALUES, *also_behind):
            value = step.input()
        return step, value

    def operator(self, value: Value, *also_behind: str) -> str | None:
        step, _ = self.of(value, *also_behind)
        return step.name if step else None


def is_real(value: Value) -> bool:
    return "float" in value.type or value.quant is not None
