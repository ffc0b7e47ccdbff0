"""Elementwise functions of two tensors that broadcast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    FLOAT,
    INDEX,
    QUANTIZED,
    Kernel,
    Op,
    Operand,
    Result,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.halves import in_float32
from litelower_lowering.ops.common.operands import ARITHMETIC_DOMAIN, broadcast, warn_if_rescaled
from litelower_lowering.ops.quant.fixed_point import Multiplier, centred
from litelower_lowering.ops.quant.tables import every_value
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

Combiner = Callable[[Array, Array], Array]

NUMBERS = (*FLOAT, *QUANTIZED, *INDEX, "float16")
_BITS = (*QUANTIZED, "int32", "uint16", "uint32")


@dataclass(frozen=True)
class Binary(Op):
    quantized: bool = False  # if not, it works on the stored values
    activation: Activation = Activation.NONE

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(broadcast(step.input(0).shape, step.input(1).shape), self.result_type(step))]

    def result_type(self, step: Step) -> str:
        return step.input().type

    def real(self, a: Array, b: Array) -> Array:
        """The function on floats, and on integers that are not quantized."""
        raise NotImplementedError

    def stored(self, step: Step) -> Combiner:
        """The function on quantized values."""
        raise NotImplementedError

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        if not self.quantized:
            return in_float32(step, lambda a, b: self.activation.apply(np.asarray(self.real(a, b))))
        function, values = self.stored(step), every_value(np.dtype("uint8"))
        if step.input().dtype.itemsize > 1 or step.output.size < values.size**2:
            return function
        values = values.view(step.input().dtype)
        table = function(values[:, None], values).ravel()
        return lambda a, b: table.take(a.view(np.uint8).astype(np.uint16) << 8 | b.view(np.uint8))


def pair(types: Sequence[str]) -> tuple[Operand, Operand]:
    return Operand("first input", types), Operand("second input", types, like=0)


def zero_divisor() -> Fault:
    return Fault(ARITHMETIC_DOMAIN, "it divides an integer or a quantized value by zero")


def negative_power() -> Fault:
    return Fault(ARITHMETIC_DOMAIN, "it raises an integer to a negative power")


def refuse_zero(divisor: Array, zero: int = 0) -> None:
    if divisor.dtype.kind != "f" and (divisor == zero).any():
        raise zero_divisor()


def _floor_div(a: Array, b: Array) -> Array:
    refuse_zero(b)
    return np.asarray(
        np.floor(a.astype(np.float64) / b) if a.dtype.kind == "f" else a // b, a.dtype
    )


def _floor_mod(a: Array, b: Array) -> Array:
    refuse_zero(b)
    return np.asarray(a % b)


def _power(a: Array, b: Array) -> Array:
    if b.dtype.kind != "f" and (b < 0).any():
        raise negative_power()
    return np.asarray(np.power(a, b))


def _right_shift(a: Array, b: Array) -> Array:
    return np.asarray(a >> np.clip(b, 0, 8 * b.itemsize - 1).astype(a.dtype))


def _define(name: str, function: Combiner, types: Sequence[str], base: type[Op] = Binary) -> None:
    op = type(name.title().replace("_", ""), (base,), {"real": staticmethod(function)})
    operator(name, *pair(types))(op)


class Extremum(Binary):
    @classmethod
    def parse(cls, step: Step) -> Self:
        warn_if_rescaled(step, *step.operands)
        return cls()


class Relation(Binary):
    @classmethod
    def parse(cls, step: Step) -> Self:
        quantized = step.input().type in QUANTIZED and any(v.quant for v in step.operands)
        if not quantized:
            return cls()
        first, second = (value.per_tensor() for value in step.operands)
        # LiteRT orders int16 values as they are stored, which is right only on one scale.
        is_ordering = step.input().type == "int16" and step.name not in ("EQUAL", "NOT_EQUAL")
        return cls(not (is_ordering and first.same_as(second)))

    def result_type(self, step: Step) -> str:
        return "bool"

    def stored(self, step: Step) -> Combiner:
        def rescaler(position: int) -> Callable[[Array], Array]:
            value = step.input(position)
            multiplier = Multiplier.of(value.per_tensor().scale)
            return lambda q: multiplier.scale(centred(q, value) << 8)

        first, second = rescaler(0), rescaler(1)
        return lambda a, b: self.real(first(a), second(b))


_define("ATAN2", np.arctan2, (*FLOAT, "float16", "float64"))
_define("BITWISE_XOR", np.bitwise_xor, _BITS)
_define("FLOOR_DIV", _floor_div, (*FLOAT, "int8", "int16", "int32"))
_define("FLOOR_MOD", _floor_mod, (*FLOAT, "int8", "int16", *INDEX))
_define("LOGICAL_AND", np.logical_and, ("bool",))
_define("LOGICAL_OR", np.logical_or, ("bool",))
_define("POW", _power, (*FLOAT, "int32"))
_define("RIGHT_SHIFT", _right_shift, _BITS)
# Not np.maximum: in LiteRT, a NaN on either side gives the second input.
_define("MAXIMUM", lambda a, b: np.where(a > b, a, b), NUMBERS, Extremum)
_define("MINIMUM", lambda a, b: np.where(a < b, a, b), NUMBERS, Extremum)
_define("EQUAL", np.equal, (*NUMBERS, "bool"), Relation)
_define("NOT_EQUAL", np.not_equal, (*NUMBERS, "bool"), Relation)
_define("GREATER", np.greater, NUMBERS, Relation)
_define("GREATER_EQUAL", np.greater_equal, NUMBERS, Relation)
_define("LESS", np.less, NUMBERS, Relation)
_define("LESS_EQUAL", np.less_equal, NUMBERS, Relation)
