"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.analysis.validation import UNSUPPORTED_TYPE, leave_to_host
from litelower_lowering.ir.definition import FLOAT, Kernel, Op, Operand, Result, at_least, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import OPERAND_SHAPE
from litelower_lowering.ops.common.contraction import (
    BIAS,
    DATA_TYPES,
    WEIGHT_TYPES,
    Contraction,
    Linear,
)
from litelower_lowering.ops.common.fused_activation import Activation
from litelower_lowering.ops.common.operands import QUANTIZATION_IGNORED, broadcast, output_type
from litelower_lowering.ops.quant.dynamic_range import round_rows
from litelower_lowering.ops.quant.fixed_point import Multiplier, round_away, saturate
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

_MATRICES = at_least(2)


@operator(
    "FULLY_CONNECTED",
    Operand("input", DATA_TYPES),
    Operand("weight tensor", WEIGHT_TYPES, rank=2),
    BIAS,
    outputs=None,
    options="FullyConnectedOptions",
)
@dataclass(frozen=True)
class FullyConnected(Contraction):
    """The input, cut into rows as long as the weights', times the transposed weights."""

    keep_num_dims: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        if not step.outputs:
            return cls("float", Activation.NONE, False)  # counted once the shape rule has run
        arithmetic = cls.resolve_arithmetic(step, 0)
        if step.options["weights_format"] and len(step.outputs) == 2:
            leave_to_host(step, UNSUPPORTED_TYPE("its weights are shuffled for an old Arm kernel"))
        activation = Activation.parse(step, clamps_only=arithmetic != "dynamic-range")
        return cls(arithmetic, activation, bool(step.options["keep_num_dims"]))

    def infer(self, step: Step) -> Sequence[Result]:
        data, weights, _ = self.operands(step)
        units, depth = weights.shape
        keeps_rows = self.keep_num_dims or not depth
        if data.shape[-1:] != (depth,) if keeps_rows else data.size % depth:
            message = f"the input, {data}, does not consist of rows of {depth}, as {weights} does"
            raise Fault(OPERAND_SHAPE, message, tensor=weights.index)
        rows = data.size // depth if depth else math.prod(data.shape[:-1])
        shape = (*data.shape[:-1], units) if self.keep_num_dims else (rows, units)
        is_widened = data.type in ("int8", "uint8") and step.outputs
        result = Result(shape, output_type(step, data.type, "int16") if is_widened else data.type)
        if step.options["weights_format"]:  # with a workspace for the shuffled input
            return [result, Result(step.outputs[-1].shape if step.outputs else (), "uint8")]
        return [result]

    def _rows(self, step: Step, data: Array) -> Array:
        return data.reshape(math.prod(step.output.shape[:-1]), step.input(1).shape[1])

    def linear(self, step: Step, weights: Array) -> Linear:
        return lambda data: (self._rows(step, data) @ weights.T).reshape(step.output.shape)

    def round_data(self, step: Step, data: Array) -> Array:
        return round_rows(self._rows(step, data))

    def rescaler(self, step: Step) -> Callable[[Array], Array]:
        factors = self.factors(step)
        if step.input(1).tensor.sparsity:
            return Multiplier.of(factors).scale
        if step.input(1).type == "int16":
            return Multiplier.of(factors).scale_wide
        return lambda sums: round_away(sums * factors)  # LiteRT's reference is in float64 here


@operator(
    "BATCH_MATMUL",
    Operand("first input", (*FLOAT, "float16", "int8", "int16"), rank=_MATRICES),
    Operand("second input", (*FLOAT, "float16", "int8", "int16", "int4"), rank=_MATRICES),
    options="BatchMatMulOptions",
)
@dataclass(frozen=True)
class BatchMatmul(Contraction):
    """Products of the last two axes. The others broadcast."""

    transpose_first: bool
    transpose_second: bool

    @classmethod
    def parse(cls, step: Step) -> Op:
        first, second = bool(step.options["adj_x"]), bool(step.options["adj_y"])
        if [value.type for value in (*step.operands, step.output)] == ["int8", "int8", "int32"]:
            return StoredMatmul.of(step, cls("float", Activation.NONE, first, second))
        arithmetic = cls.resolve_arithmetic(step, step.input(1).rank - 1 - second)
        return cls(arithmetic, Activation.NONE, first, second)

    def infer(self, step: Step) -> Sequence[Result]:
        first, second = step.operands
        rows, depth = first.shape[-2:][:: -1 if self.transpose_first else 1]
        other_depth, columns = second.shape[-2:][:: -1 if self.transpose_second else 1]
        if depth != other_depth:
            message = f"it multiplies {rows}x{depth} matrices by {other_depth}x{columns} ones"
            raise Fault(OPERAND_SHAPE, message, tensor=second.index)
        batch = broadcast(first.shape[:-2], second.shape[:-2])
        return [Result((*batch, rows, columns), first.type)]

    def products(self, step: Step) -> int:
        return step.output.size * step.input().shape[-2 if self.transpose_first else -1]

    def channel_axis(self, step: Step) -> int:
        return step.input(1).rank - 1 - self.transpose_second

    def _rows(self, step: Step, data: Array) -> Array:
        return data.swapaxes(-1, -2) if self.transpose_first else data

    def linear(self, step: Step, weights: Array) -> Linear:
        matrices = weights.swapaxes(-1, -2) if self.transpose_second else weights
        return lambda data: np.matmul(self._rows(step, data), matrices)

    def round_data(self, step: Step, data: Array) -> Array:
        return self._rows(step, round_rows(self._rows(step, data)))


@dataclass(frozen=True)
class StoredMatmul(Op):
    """A BATCH_MATMUL from int8 to int32, which multiplies the values as they are stored."""

    product: BatchMatmul

    @classmethod
    def of(cls, step: Step, product: BatchMatmul) -> Self:
        for value in step.operands:
            if value.quant and value.quant.zero_points.any():
                message = f"{value} has a zero point, but it multiplies the stored values"
                step.report(QUANTIZATION_IGNORED(message, tensor=value.index))
        return cls(product)

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(result.shape, "int32") for result in self.product.infer(step)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def multiply(first: Array, second: Array) -> Array:
            linear = self.product.linear(step, second.astype(np.float64))  # BLAS, and exact
            return saturate(linear(first.astype(np.float64))).astype(np.int32)

        return multiply
