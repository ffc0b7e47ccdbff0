"""Convolutions over channels-last tensors, and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from litelower_lowering.ir.definition import FLOAT, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import OPERAND_SHAPE
from litelower_lowering.ops.common.contraction import (
    BIAS,
    DATA_TYPES,
    WEIGHT_TYPES,
    Contraction,
    Linear,
    require_symmetric,
)
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.window import Tap, Window
from litelower_lowering.ops.quant.dynamic_range import round_rows
from litelower_models.diagnostics import Fault, brackets
from litelower_models.format import schema
from litelower_models.graph import Array, Shape

_DATA, _FILTER = Operand("input", DATA_TYPES, rank=4), Operand("filter", WEIGHT_TYPES, rank=4)
_VOLUME, _FILTER_3D = Operand("input", FLOAT, rank=5), Operand("filter", FLOAT, rank=5)
_OUTPUT_SHAPE = Operand("output shape", ("int32",), rank=1, static=True)
_MOST_GATHERED = 2**22  # elements copied for one matrix product


@dataclass(frozen=True)
class Convolution(Contraction):
    window: Window
    groups: int

    # The filter's axes in the order: output channels, spatial ones, input channels.
    filter_axes: ClassVar[Shape] = (0, 1, 2, 3)

    @classmethod
    def filter_shape(cls, step: Step) -> Shape:
        return tuple(step.input(1).shape[axis] for axis in cls.filter_axes)

    @classmethod
    def resolved(
        cls, step: Step, window: Window, groups: int, activation: Activation, **more: Any
    ) -> Self:
        arithmetic = cls.resolve_arithmetic(step, cls.filter_axes[0])
        if arithmetic == "quantized" and step.input(1).type != "uint8":
            require_symmetric(step.input(1))
        is_narrow = step.options.get("quantized_bias_type") == schema.TYPE_CODES["int32"]
        return cls(arithmetic, activation, window, groups, asks_for_int32_sums=is_narrow, **more)

    def channel_axis(self, step: Step) -> int:
        return self.filter_axes[0]

    def describe(self) -> str:
        return str(self.window)


@operator("CONV_2D", _DATA, _FILTER, BIAS, options="Conv2DOptions", options_required=True)
class Conv(Convolution):
    @classmethod
    def parse(cls, step: Step) -> Self:
        window = Window.parse(step, step.input().shape[1:-1], cls.filter_shape(step)[1:-1])
        filters, *_, depth = cls.filter_shape(step)
        channels = step.input().shape[-1]
        groups = channels // depth if depth else 1
        if not groups or groups * depth != channels:
            raise _misfit(step.input(1), f"a depth of {depth}, which must divide {channels} input")
        if filters % groups:
            raise _misfit(step.input(1), f"{filters} filters for {groups} groups of input")
        cls.check_groups(step, groups)
        return cls.resolved(step, window, groups, Activation.parse(step))

    @classmethod
    def check_groups(cls, step: Step, groups: int) -> None:
        """Any number will do."""

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input()
        extent = self.window.output(data.shape[1:-1])
        return [Result((data.shape[0], *extent, self.filter_shape(step)[0]), data.type)]

    def round_data(self, step: Step, data: Array) -> Array:
        """XNNPACK runs a pointwise convolution as a dense layer, with a range for each pixel."""
        is_pointwise = self.groups == 1 and set(self.window.size + self.window.strides) == {1}
        return round_rows(data) if is_pointwise else super().round_data(step, data)

    def linear(self, step: Step, weights: Array) -> Linear:
        weights, shape = weights.transpose(self.filter_axes), step.output.shape
        taps = list(self.window.taps(step.input().shape[1:-1]))
        if weights.shape[-1] == 1 and self.groups > 1:
            return _per_channel(weights, taps, shape, self.groups)
        return _by_matrix_products(weights, taps, shape, self.groups)


@operator(
    "DEPTHWISE_CONV_2D", _DATA, _FILTER, BIAS, options="DepthwiseConv2DOptions",
    options_required=True,
)  # fmt: skip
class DepthwiseConv(Conv):
    """One group for each input channel. As in LiteRT, the shapes overrule `depth_multiplier`."""

    filter_axes = (3, 1, 2, 0)

    @classmethod
    def check_groups(cls, step: Step, groups: int) -> None:
        if step.input(1).shape[0] != 1:
            message = f"the filter, {step.input(1)}, must have a first size of 1"
            raise Fault(OPERAND_SHAPE, message, tensor=step.input(1).index)


@operator("CONV_3D", _VOLUME, _FILTER_3D, BIAS, options="Conv3DOptions", options_required=True)
class Conv3D(Conv):
    filter_axes = (4, 0, 1, 2, 3)

    @classmethod
    def check_groups(cls, step: Step, groups: int) -> None:
        check_depth(step.input(), step.input(1), cls.filter_shape(step)[-1])


@operator(
    "TRANSPOSE_CONV", _OUTPUT_SHAPE, _FILTER, _DATA, BIAS, options="TransposeConvOptions",
    options_required=True,
)  # fmt: skip
@dataclass(frozen=True)
class TransposeConv(Convolution):
    """Its window slides over the output, and takes one position for each input pixel."""

    extent: Shape  # the spatial sizes of the output

    data_position = 2

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, target = step.input(cls.data_position), step.input(0)
        filters, *size, depth = cls.filter_shape(step)
        check_depth(data, step.input(1), depth)
        shape = target.ints() if target.size == data.rank else ()
        if shape[:1] + shape[-1:] != (data.shape[0], filters) or min(shape) < 0:
            wanted = brackets([data.shape[0], *"DHW"[-len(size) :], filters])
            message = f"the output shape {brackets(target.ints())} must have the form {wanted}"
            raise Fault(OPERAND_SHAPE, message, tensor=target.index)
        window = Window.parse(step, shape[1:-1], tuple(size))
        if (extent := window.output(shape[1:-1])) != data.shape[1:-1]:
            message = (
                f"the output shape {brackets(shape)} under {window} calls for an input of "
                f"{brackets(extent)} pixels, but it is {data}"
            )
            raise Fault(OPERAND_SHAPE, message, tensor=target.index)
        return cls.resolved(step, window, 1, Activation.parse(step), extent=shape[1:-1])

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input(self.data_position)
        return [Result((data.shape[0], *self.extent, self.filter_shape(step)[0]), data.type)]

    def products(self, step: Step) -> int:
        return step.input(1).size * math.prod(step.input(self.data_position).shape[:-1])

    def linear(self, step: Step, weights: Array) -> Linear:
        shape = step.output.shape
        matrices = np.ascontiguousarray(np.moveaxis(weights.transpose(self.filter_axes), 0, -1))
        taps = list(self.window.taps(shape[1:-1]))

        def scatter(x: Array) -> Array:
            result, pixels = np.zeros(shape, x.dtype), x.reshape(math.prod(x.shape[:-1]), -1)
            for tap in taps:
                product = (pixels @ matrices[tap.offset]).reshape(*x.shape[:-1], -1)
                result[:, *tap.inputs] += product[:, *tap.outputs]
            return result

        return (
            scatter if step.input(self.data_position).size else lambda x: np.zeros(shape, x.dtype)
        )


@operator(
    "CONV_3D_TRANSPOSE", _OUTPUT_SHAPE, _FILTER_3D, _VOLUME, BIAS, options="Conv3DOptions",
    options_required=True,
)  # fmt: skip
class TransposeConv3D(TransposeConv):
    filter_axes = (3, 0, 1, 2, 4)


def _misfit(weights: Value, problem: str) -> Fault:
    message = f"the filter, {weights}, has {problem} channels"
    return Fault(OPERAND_SHAPE, message, tensor=weights.index)


def check_depth(data: Value, weights: Value, depth: int) -> None:
    if depth != data.shape[-1]:
        raise _misfit(weights, f"a depth of {depth} for {data.shape[-1]} input")


def _per_channel(weights: Array, taps: Sequence[Tap], shape: Shape, groups: int) -> Linear:
    factors = np.ascontiguousarray(np.moveaxis(weights[..., 0], 0, -1))

    def convolve(x: Array) -> Array:
        result = np.zeros(shape, x.dtype)
        x = x if shape[-1] == groups else x.repeat(shape[-1] // groups, axis=-1)
        for tap in taps:
            result[:, *tap.outputs] += x[:, *tap.inputs] * factors[tap.offset]
        return result

    return convolve


def _by_matrix_products(weights: Array, taps: Sequence[Tap], shape: Shape, groups: int) -> Linear:
    """Gather what a few taps see at each position into a row, and multiply by their weights."""
    depth, pixels = weights.shape[-1], math.prod(shape[:-1])
    together = max(_MOST_GATHERED // max(pixels * groups * depth, 1), 1)
    batches = [taps[start : start + together] for start in range(0, len(taps), together)]
    by_tap = np.moveaxis(weights, 0, -2)
    matrices = [
        np.stack([by_tap[tap.offset] for tap in batch], axis=1)
        .reshape(groups, shape[-1] // groups, len(batch) * depth)
        .swapaxes(1, 2)
        for batch in batches
    ]

    def gather(x: Array, batch: Sequence[Tap]) -> Array:
        if len(batch) == 1 and (seen := x[:, *batch[0].inputs]).shape[:-2] == shape[:-1]:
            return seen
        rows = np.zeros((*shape[:-1], groups, len(batch), depth), x.dtype)
        for position, tap in enumerate(batch):
            rows[..., position, :][:, *tap.outputs] = x[:, *tap.inputs]
        return rows

    def convolve(x: Array) -> Array:
        x, result = x.reshape(*x.shape[:-1], groups, depth), None
        for batch, matrix in zip(batches, matrices, strict=True):
            rows = gather(x, batch).reshape(pixels, groups, len(batch) * depth)
            product = rows.swapaxes(0, 1) @ matrix
            result = product if result is None else np.add(result, product, out=result)
        return np.zeros(shape, x.dtype) if result is None else result.swapaxes(0, 1).reshape(shape)

    return convolve
