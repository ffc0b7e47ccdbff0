"""Choose each element from one of two tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import OPERAND_SHAPE
from litelower_lowering.ops.common.operands import broadcast, warn_if_rescaled
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Shape


@operator(
    ["SELECT", "SELECT_V2"],
    Operand("condition", ("bool",)),
    Operand("true value"),
    Operand("false value", like=1),
)
@dataclass(frozen=True)
class Select(Op):
    condition_shape: Shape  # as it broadcasts: SELECT aligns a vector with the first axis

    @classmethod
    def parse(cls, step: Step) -> Self:
        condition, first, second = step.operands
        warn_if_rescaled(step, first, second)
        if step.name == "SELECT_V2" or _are_single(step):
            return cls(condition.shape)
        if first.shape != second.shape:
            message = f"{second} must have the shape of {first}"
            raise Fault(OPERAND_SHAPE, message, tensor=second.index, fix="SELECT_V2 broadcasts")
        if condition.shape not in ((), first.shape[:1], first.shape):
            message = (
                f"the condition, {condition}, must be a scalar, a vector along the first axis "
                f"of {brackets(first.shape)}, or have that shape"
            )
            raise Fault(OPERAND_SHAPE, message, tensor=condition.index, fix="SELECT_V2 broadcasts")
        return cls(condition.shape + (1,) * (first.rank - condition.rank))

    def infer(self, step: Step) -> Sequence[Result]:
        _, first, second = step.operands
        shape = broadcast(self.condition_shape, first.shape, second.shape)
        # Old converters mix scalars with one-element tensors, and LiteRT keeps what they declare.
        is_free = _are_single(step) and step.output.size == 1
        return [Result(step.output.shape if is_free else shape, first.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        condition_shape, shape = self.condition_shape, step.output.shape
        return lambda mask, a, b: np.reshape(np.where(mask.reshape(condition_shape), a, b), shape)


def _are_single(step: Step) -> bool:
    return all(value.size == 1 for value in step.operands)
