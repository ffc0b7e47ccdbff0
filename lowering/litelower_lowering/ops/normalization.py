"""Operators that normalise along the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    FLOAT,
    QUANTIZED,
    Kernel,
    Op,
    Operand,
    Result,
    at_least,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import OPTION_VALUE
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.operands import (
    counts_in,
    finite_option,
    output_type,
    require_output_quantization,
    require_quantization,
)
from litelower_lowering.ops.common.window import Window
from litelower_lowering.ops.pooling import slide
from litelower_lowering.ops.quant.fixed_functions import (
    exp_of_negative,
    inverse_sqrt,
    log_of_sum,
    reciprocal,
)
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    clamp,
    dequantize,
    high_mul,
    leading_zeros,
    quantize,
    rounding_shift,
    saturate,
    scale64,
    store,
    wide,
)
from litelower_lowering.ops.quant.tables import interpolate, knots
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array

_ROWS = at_least(1)
_BYTE_ROWS = Operand("input", (*FLOAT, "int8", "uint8"), rank=_ROWS)


@operator(
    "SOFTMAX",
    Operand("input", (*FLOAT, *QUANTIZED, "float16"), rank=_ROWS),
    options="SoftmaxOptions",
    options_required=True,
)
@dataclass(frozen=True)
class Softmax(Op):
    beta: float

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, output, beta = step.input(), step.output, finite_option(step, "beta")
        if data.type in QUANTIZED and output.type in (data.type, "int16"):
            require_quantization(data)
            output.per_tensor()
            if output.type == data.type == "int8":
                require_output_quantization(step, 256, -128)
            elif data.type == "int16":
                require_output_quantization(step, 32768, 0)
                if beta < 0:
                    message = f"the option beta is {beta:g}, but must not be negative on int16"
                    raise Fault(OPTION_VALUE, message)
        return cls(beta)

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input()
        wider = ["int16"] if data.type in QUANTIZED else []
        return [Result(data.shape, output_type(step, data.type, *wider))]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        data, output = step.input(), step.output
        if data.type not in QUANTIZED:
            return self._on_floats
        if data.type == "int16":
            return self._int16_kernel(step)
        # LiteRT's reference assumes that results span their type. Its default kernel is in float.
        steps, lowest = 256**output.dtype.itemsize, integer_range(output.type)[0]
        if self.beta >= 0 and counts_in(output, steps, lowest):
            return self._byte_kernel(step)
        return lambda q: quantize(self._on_floats(dequantize(q, data)), output)

    def _on_floats(self, x: Array) -> Array:
        scaled = x.astype(np.float32, copy=False)
        # With a negative beta it is the least element whose exponential is the largest.
        peak = (np.min if self.beta < 0 else np.max)(scaled, -1, keepdims=True)
        powers = np.exp((scaled - peak) * np.float32(self.beta))
        return np.asarray(powers / powers.sum(-1, keepdims=True), x.dtype)

    def _byte_kernel(self, step: Step) -> Kernel:
        _, table = _exponentials(self.beta * step.input().per_tensor().scale)
        output = step.output

        def softmax(q: Array) -> Array:
            powers = table[_distances(q)]
            inverse, places = reciprocal(_sum_in_q12(powers), 12)
            places += 31 - 8 * output.dtype.itemsize
            return store(rounding_shift(high_mul(inverse, powers), places), output)

        return softmax

    def int16_tables(self, step: Step) -> tuple[Array, Array]:
        """The power for each distance below a row's peak, and the knots of the reciprocal."""
        ends = np.array([-32768, 32767]) * (2 / 65535)
        exp = knots(np.exp, np.array([-65535, 0]) * (10 / 65535), ends)
        inverse = knots(lambda x: 1 / (1 + x), np.array([0, 65535]) * (1 / 65535), ends)
        factor = Multiplier.of(scale64(step.input()) * self.beta / (10 / 65535))
        return interpolate(exp, saturate(factor.scale(-np.arange(2**16)) + 32767, 16)), inverse

    def _int16_kernel(self, step: Step) -> Kernel:
        table, inverse = self.int16_tables(step)

        def softmax(q: Array) -> Array:
            powers = wide(table[_distances(q)])
            total = saturate(powers.sum(-1, keepdims=True))
            zeros = leading_zeros(total)
            fraction = (((total << (zeros - 1)) + 2**13) >> 14) - 3 * 2**15
            result = rounding_shift(
                powers * interpolate(inverse, saturate(fraction, 16)), 31 - zeros
            )
            return clamp(result, 0, 32767).astype(np.int16)

        return softmax


@operator("LOG_SOFTMAX", _BYTE_ROWS)
class LogSoftmax(Op):
    @classmethod
    def parse(cls, step: Step) -> Self:
        if step.input().type == step.output.type in QUANTIZED:
            require_quantization(step.input())
            require_output_quantization(step, 16, integer_range(step.output.type)[1])
        return cls()

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def on_floats(x: Array) -> Array:
            shifted = x - x.max(-1, keepdims=True)
            return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

        if step.input().type == "float32":
            return on_floats
        exponents, table = _exponentials(step.input().per_tensor().scale)

        def on_bytes(q: Array) -> Array:
            distances = _distances(q)
            logs = exponents[distances] - log_of_sum(_sum_in_q12(table[distances]))
            return store(rounding_shift(logs, 22), step.output)

        return on_bytes


def _distances(q: Array) -> Array:
    return np.asarray(wide(q.max(-1, keepdims=True)) - q)


def _exponentials(scale: float) -> tuple[Array, Array]:
    """For each distance below a row's maximum, the exponent in Q5 and its exponential in Q0."""
    factor, distances = Multiplier.of(min(scale * 2**26, 2**31 - 1)), np.arange(256)
    is_near = distances <= (31 << 26) >> max(int(factor.shift), 0)
    exponents = np.where(is_near, factor.scale(-distances), -(2**31))
    return exponents, exp_of_negative(exponents, 5) * is_near


def _sum_in_q12(powers: Array) -> Array:
    return np.asarray(rounding_shift(powers, 12).sum(-1, keepdims=True))


@operator("L2_NORMALIZATION", _BYTE_ROWS, options="L2NormOptions")
class L2Normalization(Op):
    @classmethod
    def parse(cls, step: Step) -> Self:
        if (activation := Activation.parse(step)) is not Activation.NONE:
            raise Fault(
                OPTION_VALUE, f"the fused activation is {activation.name}, but must be NONE"
            )
        if step.input().type == step.output.type in QUANTIZED:
            require_quantization(step.input())
            require_output_quantization(step, 128, integer_range(step.output.type)[0] + 128)
        return cls()

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        if step.input().type == "float32":
            least = np.float32(1e-6)
            return lambda x: x / np.maximum(np.sqrt(np.square(x).sum(-1, keepdims=True)), least)

        def on_bytes(q: Array) -> Array:
            x = centred(q, step.input())
            factor = inverse_sqrt(np.square(x).sum(-1, keepdims=True))
            if step.output.type == "uint8":
                return store(factor.scale(x << 7), step.output)
            return store(Multiplier(factor.mantissa, factor.shift + 7).scale(x), step.output)

        return on_bytes


@operator(
    "LOCAL_RESPONSE_NORMALIZATION",
    Operand("input", FLOAT, rank=4),
    options="LocalResponseNormalizationOptions",
    options_required=True,
)
@dataclass(frozen=True)
class LocalResponseNormalization(Op):
    """x / (bias + alpha * sum of squares within `radius` channels) ** beta."""

    radius: int
    bias: float
    alpha: float
    beta: float

    @classmethod
    def parse(cls, step: Step) -> Self:
        if (radius := step.options["radius"]) < 0:
            raise Fault(OPTION_VALUE, f"the option radius is {radius}, but must not be negative")
        return cls(radius, *(finite_option(step, name) for name in ("bias", "alpha", "beta")))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        window = Window((2 * self.radius + 1,), (1,), (1,), ((self.radius, self.radius),))

        def normalise(x: Array) -> Array:
            energy = slide(x * x, window, np.add, 0, first_axis=3)
            return np.asarray(x * (self.bias + self.alpha * energy) ** -self.beta)

        return normalise
