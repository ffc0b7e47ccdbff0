"""What convolutions and matrix products share: types, quantization, bias and activation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from litelower_lowering.ir.definition import FLOAT, QUANTIZED, Kernel, Op, Operand
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import QUANTIZATION, Value
from litelower_lowering.ops.common.checks import OPERAND_SHAPE
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.halves import in_float32
from litelower_lowering.ops.common.operands import require_quantization, require_type
from litelower_lowering.ops.quant.dynamic_range import round_rows, signed
from litelower_lowering.ops.quant.fixed_point import Multiplier, dequantize, scale64, store, wide
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

# "dynamic-range" and "blockwise" have float activations, which they quantize at each call.
Arithmetic = Literal["float", "quantized", "dynamic-range", "blockwise"]
Linear = Callable[[Array], Array]

DATA_TYPES = (*FLOAT, "float16", *QUANTIZED)
WEIGHT_TYPES = (*DATA_TYPES, "int4", "int2")
BIAS = Operand("bias", (*FLOAT, "float16", "int32", "int64"), optional=True)

_WEIGHTS_FOR = {
    "float32": ("float32", "float16", "int8", "uint8", "int4", "int2"),
    "float16": ("float16", "int8", "int4", "int2"),
    "int8": ("int8", "int4", "int2"),
    "uint8": ("uint8",),
    "int16": ("int8", "int4", "int2", "int16"),
}
_BIASES_FOR = {
    "float32": ("float32", "float16"),
    "float16": ("float16", "float32"),
    "int16": ("int64", "int32"),
}


@dataclass(frozen=True)
class Contraction(Op):
    """A linear map of the data by the weights, then a bias along the last axis and an activation.

    The weights are input 1, and the bias follows the data and the weights.
    """

    arithmetic: Arithmetic
    activation: Activation
    asks_for_int32_sums: bool = field(default=False, kw_only=True)  # even without a bias to say so

    data_position: ClassVar[int] = 0

    @classmethod
    def operands(cls, step: Step) -> tuple[Value, Value, Value | None]:
        """The data, the weights and the bias."""
        after = step.inputs[max(cls.data_position, 1) + 1 :]
        return step.input(cls.data_position), step.input(1), after[0] if after else None

    @classmethod
    def resolve_arithmetic(cls, step: Step, channel_axis: int) -> Arithmetic:
        """Check types and quantization. Output channels lie along the weights' `channel_axis`."""
        data, weights, bias = cls.operands(step)
        if step.verdict == "foreign":
            return "float"
        require_type("weight tensor", weights, _WEIGHTS_FOR[data.type], data)
        if bias is not None:
            require_type("bias", bias, _BIASES_FOR.get(data.type, ["int32"]), data)
            if bias.size != weights.shape[channel_axis]:
                message = (
                    f"the bias, {bias}, has {bias.size} values for "
                    f"{weights.shape[channel_axis]} output channels"
                )
                raise Fault(OPERAND_SHAPE, message, tensor=bias.index)
        if weights.dtype.kind == "f":
            return "float"
        if data.dtype.kind == "f" and weights.quant and weights.quant.block:
            if weights.shape != weights.tensor.shape:
                raise Fault(QUANTIZATION, f"the blocks do not fit {weights}", tensor=weights.index)
            return "blockwise"
        quant = weights.per_channel(channel_axis)
        if quant.axis is not None and quant.scales.size != weights.shape[channel_axis]:
            message = f"{weights} has {quant.scales.size} scales along axis {channel_axis}"
            raise Fault(QUANTIZATION, message, tensor=weights.index)
        if data.dtype.kind == "f":
            if weights.type != "uint8":
                require_symmetric(weights)
            return "dynamic-range"
        require_quantization(data, step.output)
        if quant.axis is not None:
            require_symmetric(weights)
        if bias is not None and bias.quant is not None:
            require_symmetric(bias)
            if quant.axis is None and (data.type == "uint8" or step.name == "FULLY_CONNECTED"):
                _check_bias_scale(bias, scale64(data) * quant.scale, step.output)
        return "quantized"

    def linear(self, step: Step, weights: Array) -> Linear:
        """The map for these float weights, from floats of their type to a new array."""
        raise NotImplementedError

    def products(self, step: Step) -> int:
        weights = step.input(1)
        return step.output.size * weights.size // max(weights.shape[self.channel_axis(step)], 1)

    def channel_axis(self, step: Step) -> int:
        """The axis of the weights that becomes the output's last."""
        return 0

    def round_data(self, step: Step, data: Array) -> Array:
        """Float data as it is once quantized on the fly, here with one range for each batch."""
        return round_rows(data.reshape(len(data), -1)).reshape(data.shape)

    def rescaler(self, step: Step) -> Callable[[Array], Array]:
        """From integer sums to steps of the output."""
        data, _, bias = self.operands(step)
        multiplier = Multiplier.of(self.factors(step))
        is_narrow = self.asks_for_int32_sums if bias is None else bias.type == "int32"
        return multiplier.scale_wide if data.type == "int16" and not is_narrow else multiplier.scale

    def factors(self, step: Step) -> Array:
        """The output's steps for each unit of the sum, one for the tensor or for each channel."""
        data, weights, _ = self.operands(step)
        assert weights.quant is not None
        scales = weights.quant.scales.astype(np.float64)
        return np.asarray(scales * scale64(data) / scale64(step.output))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        _, weights, bias = self.operands(step)
        is_quantized = self.arithmetic == "quantized"
        prepare = self._integer_sums if is_quantized else self._float_sums
        prepared = prepare(step, weights.array) if weights.is_constant else None
        finish = self._requantizer(step) if is_quantized else self.activation.apply

        def run(*arrays: Array) -> Array:
            sums = (prepared or prepare(step, arrays[1]))(arrays[self.data_position])
            if bias is not None:
                sums += arrays[-1].ravel()
            return finish(sums)

        return in_float32(step, run, self.data_position)

    def _float_sums(self, step: Step, stored: Array) -> Linear:
        linear = self.linear(step, real_weights(step.input(1), stored))
        if self.arithmetic == "float" or not step.input(self.data_position).size:
            return linear
        return lambda data: linear(self.round_data(step, data))

    def _integer_sums(self, step: Step, stored: Array) -> Linear:
        data, weights, _ = self.operands(step)
        assert weights.quant is not None
        centred = stored.astype(np.float32) - np.float32(weights.quant.zero_point)
        # BLAS is exact on integers while no sum can outgrow the mantissa.
        others = tuple(set(range(stored.ndim)) - {self.channel_axis(step)})
        heaviest = np.abs(centred).sum(others, dtype=np.float64).max(initial=0)
        number = np.float32 if heaviest * 256**data.dtype.itemsize <= 2**24 else np.float64
        linear, zero_point = self.linear(step, centred.astype(number)), data.per_tensor().zero_point
        return lambda q: wide(linear(np.subtract(q, zero_point, dtype=number)))

    def _requantizer(self, step: Step) -> Callable[[Array], Array]:
        rescale, limits = self.rescaler(step), self.activation.limits(step.output)
        return lambda sums: store(rescale(sums), step.output, limits)


def count_operations(step: Step) -> int:
    """The multiplications and additions of a contraction. Any other node has none."""
    return 2 * step.op.products(step) if isinstance(step.op, Contraction) else 0


def real_weights(weights: Value, stored: Array) -> Array:
    """The float32 weights of a node with float activations."""
    if weights.type in ("int8", "uint8") and weights.quant and not weights.quant.block:
        return np.asarray(signed(stored) * weights.quant.broadcast(stored.ndim)[0])
    return stored if weights.type == "float32" else dequantize(stored, weights)


def _check_bias_scale(bias: Value, wanted: float, output: Value) -> None:
    """The bias is added to the sums as it is stored. The margin is LiteRT's."""
    assert bias.quant is not None
    if abs(bias.quant.scale - wanted) <= 0.02 * scale64(output):
        return
    if math.isclose(bias.quant.scale, wanted, rel_tol=1e-6):  # as near as float32 comes
        message = (
            f"output {output} has the scale {scale64(output):g}, which is finer than the rounding "
            f"error in the bias's scale, {wanted:g}"
        )
        raise Fault(QUANTIZATION, message, tensor=output.index, fix="quantize the model again")
    message = (
        f"the bias, {bias}, has the scale {bias.quant.scale:g}, but needs the product of the "
        f"input's and the weights' scales, {wanted:g}"
    )
    raise Fault(QUANTIZATION, message, tensor=bias.index, fix="quantize the model again")


def require_symmetric(value: Value) -> None:
    assert value.quant is not None
    if value.quant.zero_points.any():
        point = value.quant.zero_points[value.quant.zero_points != 0][0]
        message = f"{value} has the zero point {point}, but needs 0"
        raise Fault(QUANTIZATION, message, tensor=value.index, fix="quantize it symmetrically")
