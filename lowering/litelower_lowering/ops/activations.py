"""Activations as nodes of their own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import QUANTIZED, Operand, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.fused_activation import stored_limits
from litelower_lowering.ops.common.operands import finite_option, require_output_quantization
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    clamp,
    high_mul,
    rounding_shift,
    saturating_shift,
    scale64,
    store,
)
from litelower_lowering.ops.quant.tables import Curve, rounded_once, sigmoid_int16, tabulated
from litelower_lowering.ops.unary import FLOATS, Unary, is_quantized, unary
from litelower_models.graph import Array

_BYTES = (*FLOATS, "int8", "uint8")
_RELU_BOUNDS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}

unary("ELU", lambda x: np.where(x < 0, np.expm1(x), x), (*FLOATS, "int8"))


@operator(["RELU", "RELU6"], Operand("input", (*FLOATS, *QUANTIZED)))
@operator(["RELU_0_TO_1", "RELU_N1_TO_1"], Operand("input", _BYTES))
@dataclass(frozen=True)
class Relu(Unary):
    bounds: tuple[float, float]

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(is_quantized(step), _RELU_BOUNDS[step.name])

    def real(self, x: Array) -> Array:
        return clamp(x, *np.array(self.bounds, x.dtype))

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        steps = Multiplier.of(scale64(source) / scale64(target)).scale(centred(q, source))
        return store(steps, target, stored_limits(self.bounds, target))


@operator("LEAKY_RELU", Operand("input", (*FLOATS, *QUANTIZED)), options="LeakyReluOptions")
@dataclass(frozen=True)
class LeakyRelu(Unary):
    alpha: float

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(is_quantized(step), finite_option(step, "alpha"))

    def real(self, x: Array) -> Array:
        return np.where(x > 0, x, x * np.float32(self.alpha))

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        steps, scale, output_scale = centred(q, source), scale64(source), scale64(target)
        above = Multiplier.of(scale / output_scale).scale(steps)
        below = Multiplier.of(scale * abs(self.alpha) / output_scale).scale(steps)
        return store(np.where(steps >= 0, above, -below if self.alpha < 0 else below), target)


@operator("HARD_SWISH", Operand("input", _BYTES))
class HardSwish(Unary):
    def real(self, x: Array) -> Array:
        three, six = np.float32(3), np.float32(6)
        return np.asarray(x * clamp(x + three, np.float32(0), six) / six)

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        def narrow(real: float) -> tuple[int, int]:
            mantissa, shift = map(int, Multiplier.of(np.float32(real)))
            return min((mantissa + 2**15) >> 16, 2**15 - 1), shift

        # In 16-bit fixed point: x on the output's scale, times a gate that ramps over [-3, 3].
        x, scale = centred(q, source) << 7, scale64(source) / 128
        mantissa, shift = narrow(scale / (3 / 32768))
        gate = high_mul(saturating_shift(x, max(shift - 1, 0), 16), mantissa, 16)
        gate = saturating_shift(gate, 1, 16) if shift > 0 else rounding_shift(gate, -shift)
        mantissa, shift = narrow(scale / scale64(target))
        product = ((gate + 2**15) >> 1) * high_mul(x, mantissa, 16)
        steps = np.sign(product) * (np.abs(product) >> 15)
        return store(rounding_shift(saturating_shift(steps, max(shift, 0)), max(-shift, 0)), target)


class _Sigmoid(Unary):
    @classmethod
    def parse(cls, step: Step) -> Self:
        if step.input().type == "int16":
            require_output_quantization(step, 32768)
        return super().parse(step)

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        if source.type == "int16":
            return sigmoid_int16(q, source, as_tanh=isinstance(self, Tanh))
        exp, one = rounded_once(np.exp), np.float32(1)
        if isinstance(self, Logistic):
            return tabulated(lambda x: one / (one + exp(-x)), q, source, target)
        return super().stored(q, source, target)


@operator("LOGISTIC", Operand("input", (*FLOATS, *QUANTIZED)))
class Logistic(_Sigmoid):
    def real(self, x: Array) -> Array:
        one = x.dtype.type(1)
        return np.asarray(one / (one + np.exp(-x)))


@operator("TANH", Operand("input", (*FLOATS, *QUANTIZED)))
class Tanh(_Sigmoid):
    def real(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


@operator("GELU", Operand("input", (*FLOATS, *QUANTIZED)), options="GeluOptions")
@dataclass(frozen=True)
class Gelu(Unary):
    approximate: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(is_quantized(step), bool(step.options["approximate"]))

    def real(self, x: Array) -> Array:
        return gelu(x, approximate=self.approximate)

    def stored(self, q: Array, source: Value, target: Value) -> Array:
        def function(x: Array) -> Array:
            if self.approximate:
                return _tanh_gelu(x, rounded_once(np.tanh))
            erfc = rounded_once(np.vectorize(math.erfc))
            return np.asarray(0.5 * x * erfc(x * -math.sqrt(0.5)))

        return tabulated(function, q, source, target)


def gelu(x: Array, *, approximate: bool) -> Array:
    """x times the normal distribution function, or its tanh form."""
    if approximate:
        return _tanh_gelu(x, np.tanh)
    number = x.dtype.type
    z = np.abs(x) * number(math.sqrt(0.5))
    t = number(2) / (number(2) + z)
    tail = t * np.exp(np.polyval(_erfc_series().astype(number), t - number(0.5)) - z * z)
    tail *= number(0.5)
    return np.asarray(x * np.where(x < 0, tail, number(1) - tail))


def _tanh_gelu(x: Array, tanh: Curve) -> Array:
    inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
    return np.asarray(np.float32(0.5) * x * (np.float32(1) + tanh(inner)))


@cache
def _erfc_series() -> Array:
    """NumPy has no erfc. With t = 2 / (2 + z), log(erfc(z) / t) + z * z is smooth in t."""
    t = 0.55 + 0.45 * np.cos(np.linspace(0, np.pi, 32))
    z = 2 / t - 2
    return np.polyfit(t - 0.5, np.log(np.array([math.erfc(v) for v in z]) / t) + z * z, 9)
