"""Checks that many operators' `parse` methods share, with their general codes."""

from __future__ import annotations

from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import INDEX
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import QUANTIZATION, Value
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.format import schema
from litelower_models.graph import Array, Shape

OPERAND_SHAPE = Code(
    "operand-shape",
    "error",
    "An input's shape does not fit the operator, or does not agree with the other inputs' shapes.",
)
OPERAND_VALUE = Code(
    "operand-value",
    "error",
    "An input that configures the operator, such as sizes, paddings or strides, holds a value that "
    "the operator cannot use.",
)
OPTION_VALUE = Code(
    "option-value",
    "error",
    "An option holds a value that the operator cannot use, or that contradicts the node's inputs "
    "or outputs.",
)
AXIS_RANGE = Code(
    "axis-range",
    "error",
    "An axis must lie in [-rank, rank). Negative axes count from the last one.",
)
INDEX_RANGE = Code(
    "index-range",
    "error",
    "An index points outside the tensor that it selects from or writes to. Constant indices are "
    "checked at load, and the others at each call.",
)


def resolve_axis(axis: int, rank: int, source: Value | None = None) -> int:
    """`axis` counted from the front. `source` is the tensor that holds it, if it is no option."""
    if not -rank <= axis < rank:
        where = "the options" if source is None else f"tensor {source.index}"
        message = f"the axis {axis} in {where} is outside [{-rank}, {rank}), for rank {rank}"
        raise Fault(AXIS_RANGE, message, tensor=source.index if source else None)
    return axis % rank


def expect_shape(value: Value, role: str, shape: Shape, reason: str = "") -> None:
    if value.shape != shape:
        message = f"the {role}, {value}, must have the shape {brackets(shape)} {reason}"
        raise Fault(OPERAND_SHAPE, message.rstrip(), tensor=value.index)


def expect_single(value: Value, role: str) -> None:
    if value.size != 1:
        message = f"the {role}, {value}, must hold one value"
        raise Fault(OPERAND_SHAPE, message, tensor=value.index)


def single_int(value: Value, role: str, least: int | None = None) -> int:
    """The one integer in a constant."""
    expect_single(value, role)
    return (value.ints() if least is None else ints_from(value, role, least))[0]


def ints_from(value: Value, role: str, least: int) -> tuple[int, ...]:
    """The integers in a constant, none of which may be below `least`."""
    numbers = value.ints()
    if min(numbers, default=least) < least:
        raise bad_value(value, role, f"but no value may be below {least}")
    return numbers


def bad_value(value: Value, role: str, problem: str) -> Fault:
    held = brackets(value.array.ravel()[:17].tolist())
    message = f"the {role}, tensor {value.index}, holds {held}, {problem}"
    return Fault(OPERAND_VALUE, message, tensor=value.index)


def check_indices(indices: Array, count: int, source: Value, *, gathers: bool = False) -> None:
    """Each of `indices`, which are elements of `source`, must lie in [0, count)."""
    if not indices.size or (indices.min() >= 0 and indices.max() < count):
        return
    lowest, highest = int(indices.min()), int(indices.max())
    if highest >= count or lowest < -count:
        raise stray_index(highest if highest >= count else lowest, count, source)
    cure = f"add {count} to each negative index"
    cure = f"`litelower convert` wraps it to {lowest + count}" if gathers else cure
    raise stray_index(lowest, count, source, f"indices do not count from the end here; {cure}")


def stray_index(stray: int, count: int, source: Value, fix: str | None = None) -> Fault:
    message = f"tensor {source.index} holds the index {stray}, outside [0, {count})"
    return Fault(INDEX_RANGE, message, tensor=source.index, fix=fix)


def expect_same_quantization(value: Value, output: Value) -> None:
    """For operators that copy stored values, where another scale would change their meaning."""
    if value.type not in ("int8", "uint8", "int16") or not value.quant or not output.quant:
        return
    given, wanted = value.quant, output.quant
    if (given.scale, given.zero_point) != (wanted.scale, wanted.zero_point):
        message = (
            f"tensor {value.index} has scale {given.scale:.9g} and zero point {given.zero_point}, "
            f"but its values are copied to tensor {output.index}, which has {wanted.scale:.9g} and "
            f"{wanted.zero_point}"
        )
        raise Fault(QUANTIZATION, message, tensor=value.index, fix="insert a QUANTIZE node")


def shape_in(value: Value, role: str) -> Shape:
    """The shape that a constant vector spells out."""
    if value.size > limits.LARGEST_RANK:
        message = f"the {role}, {value}, has more than the limit of {limits.LARGEST_RANK} sizes"
        raise Fault(limits.LIMIT_EXCEEDED, message, tensor=value.index)
    return ints_from(value, role, 0)


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with one axis replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def index_type(step: Step, field: str) -> str:
    """The type of indices that an option asks for."""
    name = schema.TYPE_NAMES[step.options[field]]
    if name not in INDEX:
        raise Fault(OPTION_VALUE, f"the option {field} is {name}, but must be int32 or int64")
    return name
