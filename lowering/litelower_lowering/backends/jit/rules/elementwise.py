"""Functions of one or a few tensors, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from litelower_lowering.backends.jit.codegen.byte_tables import ByteTable
from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load
from litelower_lowering.backends.jit.ir.views import LOWEST, View, table, temporary
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.rules import division, fixed_point
from litelower_lowering.backends.jit.rules.base import (
    AWAY,
    activated,
    require,
    require_activation,
    rule,
    scale,
)
from litelower_lowering.backends.jit.rules.lowering import (
    Emit,
    Lowering,
    buffer_for,
    rounded,
    zero_point,
)
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.ir.definition import Op
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.arithmetic import AddN
from litelower_lowering.ops.binary import Binary
from litelower_lowering.ops.quant.fixed_point import Multiplier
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
    return x * x.apply("normal_cdf")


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
    "RSQRT": _plain("inverse_root"),
    "SIGN": lambda x, _: _sign(x),
    "SQUARE": lambda x, _: x * x,
}
_GATED_ELEMENTS = 16

_MOST_TERMS = 12  # of one kernel, whose pointers then stay in registers

_TESTS = {
    "EQUAL": "eq", "NOT_EQUAL": "ne", "LESS": "slt", "LESS_EQUAL": "sle", "GREATER": "sgt",
    "GREATER_EQUAL": "sge",
}  # fmt: skip


def _squared(x: Expr) -> Expr:
    return x * x


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "ADD": Expr.__add__,
    "SUB": Expr.__sub__,
    "MUL": Expr.__mul__,
    "DIV": division.divide,
    "SQUARED_DIFFERENCE": lambda a, b: _squared(a - b),
    "PRELU": lambda a, b: a.apply("sign_bit").select(a * b, a),
    # Beside a NaN, LiteRT gives the second operand.
    "MAXIMUM": lambda a, b: b.apply("max", a),
    "MINIMUM": lambda a, b: b.apply("min", a),
    "ATAN2": lambda a, b: a.apply("atan2", b),
    "POW": division.power,
    "FLOOR_DIV": division.floor_divide,
    "FLOOR_MOD": division.floor_modulo,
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
    if not op.quantized:
        return _map(
            step,
            lambda x: (
                _wrapped(function((x + zero_point(source)).cast("int32"), op), output)
                - zero_point(output)
            ),
        )

    def emit(b: Lowering) -> None:
        view = _any_layout(b, source)
        if step.name in ("SQRT", "RSQRT"):
            b.check(step, load(view), load(view).apply("slt", 0), lambda _: negative_root(source))
        if source.type == "int16":
            results = op.table(step)[_in_order(source)].astype(np.float32) - zero_point(output)
            start = table(results).at(0, zero_point(source) + 2**15).broadcast(view.shape)
            b.compute(output, load(start, load(view).cast("int32")), view.shape)
        elif _is_quicker_computed(step.name, b.target) and source not in b.tabled:
            steps = function(load(view) * scale(source), op) * (AWAY / scale(output))
            b.compute(output, rounded(steps, output), view.shape)
        else:
            root, arguments = b.tabled.get(source, (source, _in_order(source)))
            _tabulate(b, output, root, op.table(step)[arguments])

    return emit


def _is_quicker_computed(name: str, target: Target) -> bool:
    """Than looked up in a table of bytes."""
    is_short = name in ("LEAKY_RELU", "HARD_SWISH")
    return name.startswith("RELU") or (is_short and not target.has_wide_bytes)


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
    if op.quantized:
        return _binary_on_steps(step, op)
    is_narrow = first.type in LOWEST
    is_wrapping = is_narrow and name not in ("MAXIMUM", "MINIMUM", *_TESTS)

    def emit(b: Lowering) -> None:
        division.check_domain(b, step, is_quantized=False)
        origin = 0 if is_wrapping else zero_point(output)
        x, y = (b.read(v, output.shape) + (zero_point(v) - origin) for v in step.operands)
        if is_wrapping:
            y = y.apply("min", 8 * first.dtype.itemsize - 1) if name == "RIGHT_SHIFT" else y
            result = _wrapped(_BINARY[name](x.cast("int32"), y.cast("int32")), output)
            b.compute(output, result.clamp(*op.activation.bounds) - zero_point(output))
        else:
            result = _BINARY[name](x, y)
            b.compute(output, result if is_narrow else activated(result, op.activation, output))

    return emit


def _wrapped(integers: Expr, output: Value) -> Expr:
    """What is left of int32 values in an output of 8 or 16 bits."""
    low, high = integer_range(output.type)
    return ((integers - low).apply("and", high - low) + low).cast("float32")


def _binary_on_steps(step: Step, op: Binary) -> Emit:
    (first, second), output, name = step.operands, step.output, step.name

    def compare(b: Lowering) -> None:
        x, y = (
            fixed_point.scale(b.read(v, output.shape).cast("int32") * 256, Multiplier.of(scale(v)))
            for v in step.operands
        )
        b.compute(output, _BINARY[name](x, y))

    def emit(b: Lowering) -> None:
        division.check_domain(b, step, is_quantized=True)
        if _extend_table(b, step, op):
            return
        x, y = (b.read(value, output.shape) for value in (first, second))
        unit = AWAY / scale(output)
        if name == "MUL":
            factor, (large, small) = (
                scale(first) * scale(second) * unit,
                sorted((first, second), key=lambda v: -v.size),
            )
            if 1 < small.size <= output.size // _GATED_ELEMENTS:  # a gate is scaled only once
                gate = temporary(small.shape)
                b.add(Elementwise(gate, b.read(small, small.shape) * factor))
                steps = b.read(large, output.shape) * load(gate.broadcast(output.shape))
            else:
                steps = x * y * factor
        elif name == "DIV":
            steps = x * (constant(scale(first) / scale(second) * unit) / y)
        elif name == "PRELU":
            steps = _BINARY[name](x * (scale(first) * unit), y * scale(second))
        else:
            unit = math.sqrt(unit) if name == "SQUARED_DIFFERENCE" else unit
            steps = _BINARY[name](x * (scale(first) * unit), y * (scale(second) * unit))
        b.compute(output, activated(steps, op.activation, output))

    return compare if name in _TESTS else emit


@rule(AddN)
def _add_n(step: Step, op: AddN) -> Emit:
    shape = step.output.shape

    def emit(b: Lowering) -> None:
        total, *terms = (b.read(value, shape) for value in step.operands)
        for number, term in enumerate(terms, 1):
            if number % _MOST_TERMS == 0:
                so_far = temporary(shape, total.type)
                so_far.buffer.is_mutable = True  # or fusion would join the parts again
                b.add(Elementwise(so_far, total))
                total = load(so_far)
            total += term
        b.compute(step.output, total)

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
        require(is_plain or value.dtype.kind == "f", "it takes one scale and 8 or 16 bits")
    if output.dtype.kind == "f":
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
        return _map(step, lambda x: (x + zero_point(source)).cast(buffer_for(output).type))
    if source.dtype.kind != "f":
        return _map(
            step,
            lambda x: _wrapped((x + zero_point(source)).cast("int32"), output) - zero_point(output),
        )
    return _map(
        step, lambda x: rounded(x.cast("int32").cast("float32") - zero_point(output), output)
    )


@rule("BITCAST")
def _bitcast(step: Step, op: Op) -> Emit:
    source, output = step.input(), step.output
    if source.type == output.type:
        return lambda b: b.bind(output, *b.lazy(source))
    is_word = {source.type, output.type} == {"int32", "float32"}
    require(is_word, "it reinterprets only int32 and float32 as each other")
    return _map(step, lambda x: Expr("bits", output.type, (x,)))
