"""Checks on operands that the arithmetic operators share."""

from __future__ import annotations

import math
from collections.abc import Collection

from litelower_lowering.analysis.validation import OPERAND_TYPE
from litelower_lowering.ir.definition import QUANTIZED
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import QUANTIZATION, Value
from litelower_lowering.ops.common.checks import OPERAND_SHAPE, OPTION_VALUE
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Shape

ARITHMETIC_DOMAIN = Code(
    "arithmetic-domain",
    "error",
    "An integer or quantized operator met a value for which it has no result, such as a divisor "
    "of zero or the root of a negative number. Float operators give infinity or NaN instead.",
)
QUANTIZATION_IGNORED = Code(
    "scales-ignored",
    "warning",
    "The operator works on stored integers without rescaling, as LiteRT's kernel does, but its "
    "tensors are quantized differently. Its results do not mean what the output's scale says.",
)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(distinct := set(sizes) - {1}) > 1:
            message = f"the shapes {' and '.join(map(brackets, shapes))} do not broadcast"
            raise Fault(OPERAND_SHAPE, message)
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def finite_option(step: Step, name: str) -> float:
    if not math.isfinite(number := step.options[name]):
        raise Fault(OPTION_VALUE, f"the option {name} is {number}, but must be finite")
    return float(number)


def require_type(role: str, value: Value, types: Collection[str], beside: Value) -> None:
    if value.type not in types:
        message = (
            f"the {role} is {value}, but beside {beside} it must be one of: {', '.join(types)}"
        )
        raise Fault(OPERAND_TYPE, message, tensor=value.index)


def output_type(step: Step, *allowed: str) -> str:
    """The declared output type if it is allowed, or else the one to expect."""
    return step.output.type if step.output.type in allowed else allowed[0]


def require_quantization(*values: Value, symmetric: bool = True) -> None:
    """Each 8-bit or 16-bit tensor has one scale, and a 16-bit one may have to be symmetric."""
    for value in values:
        zero_point = value.per_tensor().zero_point if value.type in QUANTIZED else 0
        if zero_point and symmetric and value.type == "int16":
            message = f"{value} has the zero point {zero_point}, but needs 0"
            raise Fault(QUANTIZATION, message, tensor=value.index)


def counts_in(value: Value, steps: int, zero_point: int | None = None) -> bool:
    """Whether a tensor's unit is 1 / `steps`, within LiteRT's margin, from this zero point."""
    quant = value.per_tensor()
    return abs(quant.scale * steps - 1) <= 1e-3 and zero_point in (None, quant.zero_point)


def require_output_quantization(step: Step, steps: int, zero_point: int | None = None) -> None:
    """For operators whose integer results always count in units of 1 / `steps`."""
    output, quant = step.output, step.output.per_tensor()
    if not counts_in(output, steps, zero_point):
        wanted = f"1/{steps}" + ("" if zero_point is None else f" and {zero_point}")
        message = (
            f"output {output} has the scale {quant.scale:g} and the zero point "
            f"{quant.zero_point}, but {step.name} needs {wanted}"
        )
        raise Fault(QUANTIZATION, message, tensor=output.index, fix="quantize the model again")


def warn_if_rescaled(step: Step, *values: Value, sign: int = 1) -> None:
    """For operators that pass stored values from `values` to their output."""
    wanted = step.output.quant
    for value in values:
        if wanted is None or value.quant is None or value.type not in QUANTIZED:
            continue
        is_near = math.isclose(value.quant.scale, wanted.scale, rel_tol=1e-3)
        if not is_near or sign * value.quant.zero_point != wanted.zero_point:
            message = f"{value} and the output are quantized differently, but it does not rescale"
            fix = "give them the same scale and zero point"
            step.report(QUANTIZATION_IGNORED(message, tensor=value.index, fix=fix))
