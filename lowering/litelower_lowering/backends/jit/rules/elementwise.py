"""Functions of one or a few tensors, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from litelower_lowering.backends.jit.codegen.byte_tables import ByteTable
from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load
from litelower_lowering.backends.jit.ir.views import LOWEST, View, table
from litelower_lowering.backends.jit.rules.base import (
    AWAY,
    activated,
    require,
    require_activation,
    rule,
    scale,
)
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering, rounded, zero_point
from litelower_lowering.ir.definition import Op
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.arithmetic import AddN
from litelower_lowering.ops.binary import Binary
from litelower_lowering.ops.select import Select
from litelower_lowering.ops.unary import Unary, negative_root
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array


def logistic(x: Expr) -> Expr:
    return constant(1) / x.apply("logistic_divisor")


def gelu(x: Expr, approximate: bool) -> Expr:
    if approximate:  # (1 + tanh(u)) / 2 is the logistic function of 2u
        factor = 2 * math.sqrt(2 / math.pi)
        return x / (x * (x * x * (0.044715 * factor) + factor)).apply("logistic_divisor")
    return x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5)


def _absolute(x: Expr) -> Expr:
    return x.apply("fabs") if x.type == "float32" else x.apply("max", x.apply("neg"))


def _sign(x: Expr) -> Expr:
    sign = x.apply("sgt", 0).cast(x.type) - x.apply("slt", 0).cast(x.type)
    return x.apply("eq", x).select(sign, x) if x.type == "float32" else sign


def _plain(name: str) -> Callable[[Expr, Any], Expr]:
    return lambda x, _: x.apply(name)


_UNARY: dict[str, Callable[[Expr, Any], Expr]] = {
    **{name.upper(): _plain(name) for name in ("ceil", "cos", "exp", "floor", "log", "neg")},
    **{name.upper(): _plain(name) for name in ("sin", "sqrt", "tanh")},
    **dict.fromkeys(
        ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"), lambda x, op: x.clamp(*op.bounds)
    ),
    "ABS": lambda x, _: _absolute(x),
    "ELU": lambda x, _: x.apply("slt", 0).select(x.apply("expm1"), x),
    "GELU": lambda x, op: gelu(x, op.approximate),
    "HARD_SWISH": lambda x, _: x * (x * (1 / 6) + 0.5).clamp(0, 1),
    "LEAKY_RELU": lambda x, op: x.apply("sign_bit").select(x * op.alpha, x),
    "LOGICAL_NOT": lambda x, _: x.apply("xor", True),
    "LOGISTIC": lambda x, _: logistic(x),
    "ROUND": _plain("rint"),
    "RSQRT": lambda x, _: constant(1) / x.apply("sqrt"),
    "SIGN": lambda x, _: _sign(x),
    "SQUARE": lambda x, _: x * x,
}
# On bytes, computing these is quicker than a look-up.
_COMPUTED_ON_BYTES = ("RELU", "LEAKY_RELU", "HARD_SWISH")

_TESTS = {
    "EQUAL": "eq", "NOT_EQUAL": "ne", "LESS": "slt", "LESS_EQUAL": "sle", "GREATER": "sgt",
    "GREATER_EQUAL": "sge",
}  # fmt: skip


def _floor_mod(a: Expr, b: Expr) -> Expr:
    rest = a.apply("srem", b)
    return rest.apply("slt", 0).select(rest + b, rest)


def _squared(x: Expr) -> Expr:
    return x * x


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "ADD": Expr.__add__,
    "SUB": Expr.__sub__,
    "MUL": Expr.__mul__,
    "DIV": Expr.__truediv__,
    "SQUARED_DIFFERENCE": lambda a, b: _squared(a - b),
    "PRELU": lambda a, b: a.apply("sign_bit").select(a * b, a),
    # Beside a NaN, LiteRT gives the second operand.
    "MAXIMUM": lambda a, b: b.apply("max", a),
    "MINIMUM": lambda a, b: b.apply("min", a),
    "POW": lambda a, b: a * a if b.op == "constant" and b.detail == 2 else a.apply("pow", b),
    "FLOOR_DIV": lambda a, b: a / b - a.apply("srem", b).apply("slt", 0).cast(a.type),
    "FLOOR_MOD": _floor_mod,
    "LOGICAL_AND": lambda a, b: a.apply("and", b),
    "LOGICAL_OR": lambda a, b: a.apply("or", b),
    "RIGHT_SHIFT": lambda a, b: a.apply("ashr", b.clamp(0, 31)),
    "BITWISE_XOR": lambda a, b: a.apply("xor", b),
    **{name: lambda a, b, test=test: a.apply(test, b) for name, test in _TESTS.items()},
}


def _any_layout(b: Lowering, value: Value) -> View:
    """A tensor's elements for a reader that does not care about their shape."""
    view, widths = b.lazy(value)
    return b.view(value) if widths else view


def _map(step: Step, function: Callable[[Expr], Expr]) -> Emit:
    def emit(b: Lowering) -> None:
        view = _any_layout(b, step.input())
        b.compute(step.output, function(load(view)), view.shape)

    return emit


@rule(*_UNARY)
def _unary(step: Step, op: Unary) -> Emit:
    source, output, function = step.input(), step.output, _UNARY[step.name]
    if source.type not in LOWEST:
        return _map(step, lambda x: function(x, op))
    require(op.quantized, f"it takes {source.type} only where it is quantized")

    def emit(b: Lowering) -> None:
        view = _any_layout(b, source)
        if step.name in ("SQRT", "RSQRT"):
            b.check(step, load(view), load(view).apply("slt", 0), lambda _: negative_root(source))
        if source.type == "int16":
            results = op.table(step)[_in_order(source)].astype(np.float32) - zero_point(output)
            start = table(results).at(0, zero_point(source) + 2**15).broadcast(view.shape)
            b.compute(output, load(start, load(view).cast("int32")), view.shape)
        elif step.name.startswith(_COMPUTED_ON_BYTES) and source not in b.tabled:
            steps = function(load(view) * scale(source), op) * (AWAY / scale(output))
            b.compute(output, rounded(steps, output), view.shape)
        else:
            root, arguments = b.tabled.get(source, (source, _in_order(source)))
            _tabulate(b, output, root, op.table(step)[arguments])

    return emit


def _in_order(value: Value) -> Array:
    """Every stored value of a tensor's type."""
    low, high = integer_range(value.type)
    return np.arange(low, high + 1).astype(value.dtype)


def _tabulate(b: Lowering, output: Value, root: Value, results: Array) -> None:
    """However long a chain of functions of one tensor of bytes is, it is one look-up."""
    b.tabled[output] = root, results
    view, lowest = _any_layout(b, root), LOWEST[output.type]
    entries = (results.astype(np.int16) - lowest).astype(np.uint8).tobytes()
    lookup = ByteTable(LOWEST[root.type] - zero_point(root), lowest - zero_point(output), entries)
    b.compute(output, Expr("tabled", "float32", (load(view),), lookup), view.shape)


def _extend_table(b: Lowering, step: Step, op: Binary) -> bool:
    """Tabulate a node whose inputs are all functions of one tensor, if one of them is a table."""
    root = next((b.tabled[value][0] for value in step.operands if value in b.tabled), None)
    if root is None or step.output.size != root.size or step.output.type != root.type:
        return False
    columns = []
    for value in step.operands:
        if value.is_constant and value.size == 1:
            columns.append(value.array.reshape(1))
        elif (origin := b.tabled.get(value, (value, _in_order(value))))[0] is root:
            columns.append(origin[1])
        else:
            return False
    _tabulate(b, step.output, root, op.stored(step)(*columns))
    return True


@rule(*_BINARY)
def _binary(step: Step, op: Binary) -> Emit:
    (first, second), output, name = step.operands, step.output, step.name
    require_activation(op.activation, output)
    require(first.type == second.type, "it takes two inputs of one type")
    if first.type in LOWEST:
        return _binary_on_steps(step, op)
    if name in ("DIV", "FLOOR_DIV", "FLOOR_MOD") and (name, first.type) != ("DIV", "float32"):
        is_positive = second.is_constant and second.size == 1 and second.array.item() > 0
        require(first.type != "float32", f"it has no {name} for floats")
        require(is_positive, "it divides integers only by one positive constant")
    require(name != "POW" or first.type == "float32", "it has no POW for integers")

    def emit(b: Lowering) -> None:
        result = _BINARY[name](b.read(first, output.shape), b.read(second, output.shape))
        b.compute(output, activated(result, op.activation, output))

    return emit


def _binary_on_steps(step: Step, op: Binary) -> Emit:
    (first, second), output, name = step.operands, step.output, step.name
    is_copying = name in ("MAXIMUM", "MINIMUM")
    is_rescaling = name in ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "PRELU") and op.quantized
    is_comparing = name in _TESTS and not op.quantized
    require(is_copying or is_rescaling or is_comparing, f"it has no {name} for this {first.type}")

    def emit(b: Lowering) -> None:
        if is_rescaling and _extend_table(b, step, op):
            return
        x, y = (b.read(value, output.shape) for value in (first, second))
        if not is_rescaling:
            x, y = (
                each + (zero_point(v) - zero_point(output)) for each, v in ((x, first), (y, second))
            )
            b.compute(output, x.apply(_TESTS.get(name, name[:3].lower()), y))
            return
        unit = AWAY / scale(output)
        if name == "MUL":
            steps = x * y * (scale(first) * scale(second) * unit)
        elif name == "PRELU":
            steps = _BINARY[name](x * (scale(first) * unit), y * scale(second))
        else:
            unit = math.sqrt(unit) if name == "SQUARED_DIFFERENCE" else unit
            steps = _BINARY[name](x * (scale(first) * unit), y * (scale(second) * unit))
        b.compute(output, activated(steps, op.activation, output))

    return emit


@rule(AddN)
def _add_n(step: Step, op: AddN) -> Emit:
    require(len(step.operands) <= 32, "it adds at most 32 tensors")

    def emit(b: Lowering) -> None:
        terms = (b.read(value, step.output.shape) for value in step.operands)
        b.compute(step.output, reduce(Expr.__add__, terms))

    return emit


@rule(Select)
def _select(step: Step, op: Select) -> Emit:
    condition, *choices = step.operands
    output = step.output

    def emit(b: Lowering) -> None:
        shape = np.broadcast_shapes(op.condition_shape, *(choice.shape for choice in choices))
        mask = load(b.reshape(b.view(condition), op.condition_shape).broadcast(shape))
        if_true, if_false = (
            b.read(c, shape) + (zero_point(c) - zero_point(output)) for c in choices
        )
        b.compute(output, mask.select(if_true, if_false), shape)

    return emit


@rule("QUANTIZE", "DEQUANTIZE")
def _requantize(step: Step, op: Op) -> Emit:
    source, output = step.input(), step.output
    for value in (source, output):
        is_plain = value.type in LOWEST and value.quant and value.quant.scales.size == 1
        require(is_plain or value.type == "float32", "it takes one scale and 8 or 16 bits")
    if output.type == "float32":
        return _map(step, lambda x: x * scale(source))
    factor = scale(source) / scale(output)
    return _map(
        step, lambda x: rounded(x * (1 if factor == 1 and source.quant else factor * AWAY), output)
    )


@rule("CAST")
def _cast(step: Step, op: Op) -> Emit:
    source, output = step.input(), step.output
    if source.type == output.type:
        return lambda b: b.bind(output, *b.lazy(source))
    if output.type not in LOWEST:
        return _map(step, lambda x: (x + zero_point(source)).cast(output.type))
    require(source.type in ("float32", "bool"), "it does not wrap integers into 8 or 16 bits")
    return _map(
        step, lambda x: rounded(x.cast("int32").cast("float32") - zero_point(output), output)
    )
