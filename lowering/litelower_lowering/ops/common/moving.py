"""What operators that only move stored values share."""

from __future__ import annotations

from litelower_lowering.ir.definition import QUANTIZED, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.operands import warn_if_rescaled
from litelower_models.graph import Shape


def moved(step: Step, shape: Shape) -> list[Result]:
    """The first input's elements as an output of `shape`, with a warning if their scale changes."""
    warn_if_rescaled(step, step.input())
    return [Result(shape, step.input().type)]


def stored_zero(value: Value) -> int:
    """The stored value that stands for zero."""
    return value.quant.zero_point if value.quant and value.type in QUANTIZED else 0
