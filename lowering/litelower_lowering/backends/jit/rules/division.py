"""Division, remainders and powers, whose operands may be outside their domain at run time."""

from __future__ import annotations

from functools import reduce

from litelower_lowering.backends.jit.ir.expressions import Expr, load
from litelower_lowering.backends.jit.rules.lowering import Lowering, zero_point
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.binary import negative_power, zero_divisor

DIVISIONS = ("DIV", "FLOOR_DIV", "FLOOR_MOD")


def check_domain(b: Lowering, step: Step, *, is_quantized: bool) -> None:
    """Fail the call on an integer divisor of zero, or on a negative exponent."""
    second = step.input(1)
    if step.name not in (*DIVISIONS, "POW") or second.dtype.kind == "f":
        return
    if second.is_constant and second.array.min() > max(zero_point(second), 0):
        return
    given = load(b.view(second)) + (0 if is_quantized else zero_point(second))
    test, fault = ("slt", negative_power) if step.name == "POW" else ("eq", zero_divisor)
    is_bad = given.apply(test, 0)
    b.check(step, is_bad, is_bad, lambda _: fault())


def divide(a: Expr, b: Expr) -> Expr:
    is_plain = a.type == "float32" or (b.op == "constant" and b.detail > 0)
    return a / b if is_plain else a.apply("quotient", b)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if a.type == "float32":
        return a.apply("floor_of_quotient", b)
    whole = divide(a, b)
    return whole - _crosses_zero(a - whole * b, b).cast(a.type)


def floor_modulo(a: Expr, b: Expr) -> Expr:
    rest = a.apply("remainder", b) if a.type == "float32" else a - divide(a, b) * b
    return _crosses_zero(rest, b).select(rest + b, rest)


def _crosses_zero(rest: Expr, divisor: Expr) -> Expr:
    return divisor.apply("slt", 0).select(rest.apply("sgt", 0), rest.apply("slt", 0))


def power(a: Expr, b: Expr) -> Expr:
    is_float = a.type == "float32"
    if b.op == "constant" and b.detail in ((2,) if is_float else range(1, 9)):
        return reduce(Expr.__mul__, [a] * int(b.detail))
    return a.apply("pow" if is_float else "integer_power", b)
