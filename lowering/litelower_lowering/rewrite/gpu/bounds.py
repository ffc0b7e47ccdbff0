"""Bound the elements of integer tensors, to tell where a narrower type holds them."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.reduction import Reduce
from litelower_lowering.targets.gpu.operators import names

Bounds = tuple[float, float]

_INT32 = np.iinfo(np.int32)
# The operands whose elements reach the outputs unchanged.
_CARRIED: dict[str, slice] = {
    **dict.fromkeys(
        names(
            "BROADCAST_TO CAST EXPAND_DIMS GATHER GATHER_ND MIRROR_PAD REDUCE_MAX REDUCE_MIN "
            "RESHAPE REVERSE_V2 SLICE SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK"
        ),
        slice(1),
    ),
    **dict.fromkeys(names("CONCATENATION MAXIMUM MINIMUM PACK"), slice(None)),
    **dict.fromkeys(names("SELECT SELECT_V2 SPLIT"), slice(1, None)),
}
# Each is at its extremes where its operands are.
_CORNERS: dict[str, Callable[[float, float], float]] = {
    "ADD": lambda a, b: a + b,
    "SUB": lambda a, b: a - b,
    "MUL": lambda a, b: a * b if a and b else 0,
}


class IntegerBounds:
    def __init__(self, graph: Graph, is_fixed: Callable[[Value], bool]) -> None:
        self._is_fixed, self._found = is_fixed, dict[Value, Bounds]()
        for step in graph.steps:
            if step.op is not None and any(v.type in ("int32", "int64") for v in step.outputs):
                low, high = self._follow(step)
                for output in step.outputs:
                    least, most = self.of(output)
                    # A result beyond its type wraps around.
                    self._found[output] = (
                        (low, high) if least <= low and high <= most else (least, most)
                    )

    def fits_int32(self, value: Value) -> bool:
        low, high = self.of(value)
        return value.quant is None and _INT32.min <= low and high <= _INT32.max

    def of(self, value: Value) -> Bounds:
        if value.dtype.kind not in "biu":
            return -math.inf, math.inf
        if self._is_fixed(value) and value.size:
            return int(value.array.min()), int(value.array.max())
        if value.type == "bool":
            return 0, 1
        return self._found.get(value) or (np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)

    def _follow(self, step: Step) -> Bounds:
        name = step.name
        if name in ("ARG_MAX", "ARG_MIN"):
            return 0, max(step.input().shape)
        if name in _CARRIED:
            ends = [end for value in step.operands[_CARRIED[name]] for end in self.of(value)]
        elif name in _CORNERS and not step.options["fused_activation_function"]:
            ends = [_CORNERS[name](*pair) for pair in product(*map(self.of, step.operands))]
        elif name in ("ABS", "NEG", "FLOOR_DIV", "FLOOR_MOD", "PAD"):
            largest = max(map(abs, self.of(step.input(int(name == "FLOOR_MOD")))))
            ends = [-largest, largest]
        elif name == "SUM" and isinstance(step.op, Reduce):
            ends = [0, *(end * step.op.count for end in self.of(step.input()))]
        elif name == "CUMSUM":
            ends = [0, *(end * max(step.input().shape) for end in self.of(step.input()))]
        else:
            ends = [-math.inf, math.inf]
        return min(ends), max(ends)
