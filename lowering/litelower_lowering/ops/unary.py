"""Elementwise functions of one tensor. On quantized tensors each is one table look-up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import FLOAT, INDEX, Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.halves import in_float32
from litelower_lowering.ops.common.operands import (
    ARITHMETIC_DOMAIN,
    require_quantization,
    warn_if_rescaled,
)
from litelower_lowering.ops.quant.fixed_functions import inverse_sqrt
from litelower_lowering.ops.quant.fixed_point import Multiplier, centred, dequantize, scale64, store
from litelower_lowering.ops.quant.tables import (
    Curve,
    every_value,
    look_up,
    rounded_once,
    tabulated,
)
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

FLOATS = (*FLOAT, "float16")
SIGNED = (*FLOATS, "int8", "int16")


@dataclass(frozen=True)
class Unary(Op):
    quantized: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(is_quantized(step))

    def real(self, x: Array) -> Array:
        """The function on floats, and on integers that are not quantized."""
        raise NotImplementedError

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        """The function on quantized values."""
        return tabulated(rounded_once(self.real), q, source, target)

    def table(self, step: Step) -> Array:
        """A quantized node's result for each input, indexed by the input's unsigned bits."""
        with np.errstate(all="ignore"):
            return self.stored(every_value(step.input().dtype), step.input(), step.output)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        if self.quantized:
            return partial(look_up, self.table(step))
        return in_float32(step, self.real)


def is_quantized(step: Step) -> bool:
    if step.input().type not in ("int8", "uint8", "int16"):
        return False
    require_quantization(step.input(), symmetric=step.name != "GELU")
    require_quantization(step.output)
    return True


def unary(name: str, function: Curve, types: Sequence[str] = FLOAT) -> None:
    """Define an operator that has no options and tabulates `function` where it is quantized."""
    op = type(name.title().replace("_", ""), (Unary,), {"real": staticmethod(function)})
    operator(name, Operand("input", types))(op)


unary("CEIL", np.ceil, FLOATS)
unary("COS", np.cos, FLOATS)
unary("EXP", np.exp, SIGNED)
unary("FLOOR", np.floor, FLOATS)
unary("LOGICAL_NOT", np.logical_not, ("bool",))
unary("ROUND", np.rint, FLOATS)
unary("SIGN", np.sign, (*FLOAT, "float64", "int32"))
unary("SIN", np.sin, FLOATS)
unary("SQUARE", np.square, FLOATS)


@operator("ABS", Operand("input", (*SIGNED, "int32")))
class Abs(Unary):
    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(step.input().quant is not None and is_quantized(step))

    def real(self, x: Array) -> Array:
        return np.asarray(np.abs(x))

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        multiplier = Multiplier.of(scale64(source) / scale64(target))
        return store(multiplier.scale(np.abs(centred(q, source))), target)


@operator("NEG", Operand("input", (*SIGNED, *INDEX)))
class Neg(Unary):
    """Negates the stored values, whatever their quantization."""

    @classmethod
    def parse(cls, step: Step) -> Self:
        warn_if_rescaled(step, step.input(), sign=-1)
        return cls(False)

    def real(self, x: Array) -> Array:
        return -x


@operator("LOG", Operand("input", SIGNED))
class Log(Unary):
    def real(self, x: Array) -> Array:
        return np.asarray(np.log(x))

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        lowest = dequantize(q.min(keepdims=True), target)
        return tabulated(
            lambda x: np.where(x > 0, rounded_once(np.log)(x), lowest), q, source, target
        )


def negative_root(source: Value) -> Fault:
    message = f"{source} holds a negative value, which has no root"
    return Fault(ARITHMETIC_DOMAIN, message, tensor=source.index)


class _Root(Unary):
    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        run = super().kernel(step, runtime)
        if not self.quantized:
            return run
        zero_point = step.input().per_tensor().zero_point

        def checked(q: Array) -> Array | Sequence[Array]:
            if q.min() < zero_point:
                raise negative_root(step.input())
            return run(q)

        return checked


@operator("SQRT", Operand("input", SIGNED))
class Sqrt(_Root):
    def real(self, x: Array) -> Array:
        return np.asarray(np.sqrt(x))

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        roots = np.sqrt(np.maximum(dequantize(q, source), 0))
        return store(np.trunc(roots / np.float32(scale64(target))), target)


@operator("RSQRT", Operand("input", SIGNED))
class Rsqrt(_Root):
    def real(self, x: Array) -> Array:
        return np.asarray(x.dtype.type(1) / np.sqrt(x))

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        if source.type == "int16":
            highest = np.float32(32767 * scale64(target))
            return tabulated(lambda x: np.where(x > 0, self.real(x), highest), q, source, target)
        steps = np.maximum(centred(q, source), 0)
        root = inverse_sqrt(steps)
        output = Multiplier.of(1 / (np.sqrt(scale64(source)) * scale64(target)))
        fraction = Multiplier(root.mantissa, root.shift + 20).scale(1)
        result = Multiplier(output.mantissa, output.shift - 20).scale(fraction)
        return store(np.where(steps > 0, result, 255), target)


_PARTS: dict[str, Callable[[Array], Array]] = {
    "REAL": np.real,
    "IMAG": np.imag,
    "COMPLEX_ABS": np.abs,
}


@operator(list(_PARTS), Operand("input", ("complex64", "complex128")))
class ComplexPart(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        part = "float32" if step.input().type == "complex64" else "float64"
        return [Result(step.input().shape, part)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return _PARTS[step.name]
