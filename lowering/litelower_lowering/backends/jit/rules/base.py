"""The table of rules. A rule checks a node and returns how to emit it, or raises `Refused`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from litelower_lowering.backends.base import Refusal
from litelower_lowering.backends.jit.ir.expressions import Expr, load
from litelower_lowering.backends.jit.ir.views import ITEM_BYTES, LOWEST
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering, rounded
from litelower_lowering.ir.definition import Op, Operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.contraction import Contraction
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_models.diagnostics import Code

JIT_OPERATOR = Code("jit-operator", "note", "The jit back end has no kernel for this operator.")
JIT_LIMIT = Code(
    "jit-limit",
    "note",
    "The jit back end has a kernel for this operator, but not for this node's types, sizes or "
    "form. The next back end is asked.",
)

# Scaling by a little more makes the rounding of ties go away from zero, as LiteRT's does.
AWAY = 1 + 2.0**-22

_MOST_ELEMENTS = 2**31 - 1  # positions that are looked up have 32 bits
_TYPES = frozenset(ITEM_BYTES) - {"bfloat16"}

Rule = Callable[[Step, Any], Emit]
_Rule = TypeVar("_Rule", bound=Rule)
_RULES: dict[type[Op] | str, tuple[Rule, frozenset[str]]] = {}


class Refused(Exception):
    pass


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def rule(*kinds: type[Op] | str, takes: tuple[str, ...] = ()) -> Callable[[_Rule], _Rule]:
    """Register a rule for `Op` classes and their subclasses, or for builtin operators by name.

    `takes` lifts the general limits on "empty" tensors and on "complex64" ones.
    """

    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(kinds, (function, frozenset(takes))))
        return function

    return register


def covers(definition: Operator) -> bool:
    return _find(definition, definition.op) is not None


def lower(step: Step) -> Emit | Refusal:
    assert step.definition is not None and step.op is not None
    found = _find(step.definition, type(step.op))
    if found is None:
        return Refusal(JIT_OPERATOR, f"it has no kernel for {step.name}")
    function, takes = found
    try:
        for value in (*step.operands, *step.outputs):
            if not value.is_constant:
                require(not value.dynamic, "it takes tensors whose shapes are fixed")
                require(value.type in _TYPES or value.type in takes, f"it takes no {value.type}")
            require(0 not in value.shape or "empty" in takes, "it takes no empty tensors here")
            require(value.size <= _MOST_ELEMENTS, "it takes tensors below 2^31 elements")
        require(step.bodies or all(v.size for v in step.outputs), "it makes no empty tensors")
        require(not any(v.is_variable for v in step.outputs), "it writes no variable tensors")
        if isinstance(step.op, Contraction) and step.output.type == "float16":
            return _in_float32(step, step.op, function)
        return function(step, step.op)
    except Refused as refusal:
        return Refusal(JIT_LIMIT, str(refusal))


def _in_float32(step: Step, op: Contraction, function: Rule) -> Emit:
    """A rule for float32 twins of a node's float16 activations. Fusion absorbs the conversions."""
    halves = [v for v in (*step.operands, step.output) if v.type == "float16"]
    data = op.operands(step)[0]
    twins = {
        v: replace(v, type="float32", source=None) for v in halves if v is data or not v.is_constant
    }
    inputs = tuple(value and twins.get(value, value) for value in step.inputs)
    inner = function(replace(step, inputs=inputs, outputs=(twins[step.output],)), op)

    def emit(b: Lowering) -> None:
        for value in list(twins)[:-1]:
            b.compute(twins[value], load(b.view(value)))
        inner(b)
        b.compute(step.output, load(b.view(twins[step.output])))

    return emit


def _find(definition: Operator, op: type[Op]) -> tuple[Rule, frozenset[str]] | None:
    # A user's subclass may compute anything, so only our own classes inherit a rule.
    if not op.__module__.startswith(("litelower_lowering.", "abc")):
        return None
    keys = op.__mro__ if definition.is_custom else (definition.name, *op.__mro__)
    return next((_RULES[key] for key in keys if key in _RULES), None)


def scale(value: Value) -> float:
    """What one unit of a tensor stands for."""
    return value.per_tensor().scale if value.type in LOWEST else 1.0


def activated(expr: Expr, activation: Activation, output: Value) -> Expr:
    """Finish a result: a real number, or for a quantized output a number of its steps."""
    if output.type in LOWEST:
        return rounded(expr, output, activation.limits(output))
    return expr.apply("tanh") if activation is Activation.TANH else expr.clamp(*activation.bounds)


def require_activation(activation: Activation, output: Value) -> None:
    is_known = activation.name.startswith(("NONE", "RELU"))
    is_tanh = activation is Activation.TANH and output.dtype.kind == "f"
    require(is_known or is_tanh, f"it has no fused {activation.name} for {output.type}")
