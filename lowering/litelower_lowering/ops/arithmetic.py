"""Binary operators that rescale quantized values: sums, products, quotients and PRELU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import FLOAT, QUANTIZED, Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.binary import NUMBERS, Binary, Combiner, pair, refuse_zero
from litelower_lowering.ops.common.checks import OPERAND_SHAPE, OPTION_VALUE
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.operands import (
    output_type,
    require_quantization,
    require_type,
)
from litelower_lowering.ops.quant.fixed_functions import reciprocal
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    high_mul,
    leading_zeros,
    rounding_shift,
    scale64,
    store,
)
from litelower_lowering.ops.unary import FLOATS
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array


class _Rescaling(Binary):
    @classmethod
    def parse(cls, step: Step) -> Self:
        values = (*step.operands, step.output)
        is_plain = step.input().type == "int16" and all(value.quant is None for value in values)
        quantized = step.input().type in QUANTIZED and not is_plain
        if quantized:
            require_quantization(*values, symmetric=step.name != "DIV")
        if "fused_activation_function" not in step.options:
            return cls(quantized)
        activation = Activation.parse(step)
        if step.input().type == "complex64" and activation is not Activation.NONE:
            raise Fault(OPTION_VALUE, f"complex numbers have no order for {activation.name} to use")
        return cls(quantized, activation)

    def _finisher(self, step: Step, factor: float) -> Callable[[Array], Array]:
        multiplier, limits = Multiplier.of(factor), self.activation.limits(step.output)
        return lambda total: store(multiplier.scale(total), step.output, limits)

    def _aligned(self, step: Step, bits: int, function: Combiner, degree: int = 1) -> Combiner:
        """Apply `function` on a common scale that has `bits` more bits than the coarser input."""
        first, second = step.operands
        common = 2 * max(scale64(first), scale64(second))
        left, right = (Multiplier.of(scale64(value) / common) for value in step.operands)
        finish = self._finisher(step, (common / 2**bits) ** degree / scale64(step.output))
        return lambda a, b: finish(
            function(left.scale(centred(a, first) << bits), right.scale(centred(b, second) << bits))
        )


@dataclass(frozen=True)
class _Sum(_Rescaling):
    # For int16 scales that are all powers of two: how far each input is shifted right.
    shifts: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, step: Step) -> Self:
        op = super().parse(step)
        if not (op.quantized and step.output.type == "int16" and step.options["pot_scale_int16"]):
            return op
        exponents = [math.log2(scale64(value)) for value in (*step.operands, step.output)]
        shifts = tuple(round(exponents[2]) - round(exponent) for exponent in exponents[:2])
        is_exact = all(abs(exponent - round(exponent)) < 1e-3 for exponent in exponents)
        return cls(True, op.activation, shifts) if is_exact and min(shifts) == 0 else op

    def stored(self, step: Step) -> Combiner:
        if self.shifts is None:
            return self._aligned(step, 15 if step.output.type == "int16" else 20, self.real)
        (left, right), limits = self.shifts, self.activation.limits(step.output)
        return lambda a, b: store(
            self.real(rounding_shift(a, left), rounding_shift(b, right)), step.output, limits
        )


@operator("ADD", *pair(NUMBERS), options="AddOptions")
class Add(_Sum):
    def real(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b)


@operator("SUB", *pair(NUMBERS), options="SubOptions")
class Sub(_Sum):
    def real(self, a: Array, b: Array) -> Array:
        return np.asarray(a - b)


@operator("SQUARED_DIFFERENCE", *pair((*FLOATS, "int8", "int32")))
class SquaredDifference(_Rescaling):
    def real(self, a: Array, b: Array) -> Array:
        return np.asarray(np.square(a - b))

    def stored(self, step: Step) -> Combiner:
        return self._aligned(step, 7, self.real, degree=2)


@operator("MUL", *pair((*NUMBERS, "complex64", "uint32")), options="MulOptions")
class Mul(_Rescaling):
    def result_type(self, step: Step) -> str:
        narrower = ("int8", "uint8") if self.quantized and step.input().type == "int16" else ()
        return output_type(step, step.input().type, *narrower)

    def real(self, a: Array, b: Array) -> Array:
        return np.asarray(a * b)

    def stored(self, step: Step) -> Combiner:
        (first, second), output = step.operands, step.output
        factor = scale64(first) * scale64(second) / scale64(output)
        if output.type != first.type and factor == 2**-23:  # two Q0.15 gates of an LSTM
            limits = self.activation.limits(output)
            return lambda a, b: store(rounding_shift(high_mul(a, b, 16), 8), output, limits)
        finish = self._finisher(step, factor)
        return lambda a, b: finish(centred(a, first) * centred(b, second))


@operator("DIV", *pair((*FLOATS, *QUANTIZED, "int32")), options="DivOptions")
class Div(_Rescaling):
    def real(self, a: Array, b: Array) -> Array:
        refuse_zero(b)
        return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)

    def stored(self, step: Step) -> Combiner:
        (first, second), output = step.operands, step.output
        factor = Multiplier.of(scale64(first) / (scale64(second) * scale64(output)))
        limits = self.activation.limits(output)

        def divide(a: Array, b: Array) -> Array:
            divisor = centred(b, second)
            dividend = centred(a, first) * np.sign(divisor)
            inverse, places = reciprocal(np.maximum(np.abs(divisor), 1), 31)
            headroom = leading_zeros(np.where(dividend < 0, ~dividend, dividend)) - 1
            rest = Multiplier(factor.mantissa, factor.shift - places - headroom)
            return store(rest.scale(high_mul(dividend << headroom, inverse)), output, limits)

        return divide

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        run = super().kernel(step, runtime)
        if not self.quantized:
            return run

        def checked(a: Array, b: Array) -> Array | Sequence[Array]:
            refuse_zero(b, step.input(1).per_tensor().zero_point)
            return run(a, b)

        return checked


@operator("PRELU", Operand("input", (*FLOATS, *QUANTIZED)), Operand("slope", (*FLOATS, *QUANTIZED)))
class Prelu(Binary):
    @classmethod
    def parse(cls, step: Step) -> Self:
        data, slope = step.operands
        require_type("slope", slope, ["int8" if data.type == "int16" else data.type], data)
        for value in (data, slope, step.output) if data.type in QUANTIZED else ():
            value.per_tensor()
        return cls(data.type in QUANTIZED)

    def infer(self, step: Step) -> Sequence[Result]:
        (result,), (data, slope) = super().infer(step), step.operands
        if result.shape != data.shape:
            message = f"the slope, {slope}, must broadcast to the input's {brackets(data.shape)}"
            raise Fault(OPERAND_SHAPE, message, tensor=slope.index)
        return [result]

    def real(self, a: Array, b: Array) -> Array:
        return np.where(a >= 0, a, a * b)

    def stored(self, step: Step) -> Combiner:
        (data, slope), output = step.operands, step.output
        above = Multiplier.of(scale64(data) / scale64(output))
        below = Multiplier.of(scale64(data) * scale64(slope) / scale64(output))

        def prelu(a: Array, b: Array) -> Array:
            x = centred(a, data)
            steps = np.where(x >= 0, above.scale(x), below.scale(x * centred(b, slope)))
            return store(steps, output)

        return prelu


@operator(
    "ADD_N", Operand("first input", (*FLOAT, "int32")), Operand("input", like=0, repeated=True)
)
class AddN(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        for value in step.operands:
            if value.shape != step.input().shape:
                message = f"{value} must have the shape of {step.input()}"
                raise Fault(OPERAND_SHAPE, message, tensor=value.index)
        return super().infer(step)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda *terms: reduce(np.add, terms)
