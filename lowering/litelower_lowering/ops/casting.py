"""Operators that change how elements are represented."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.analysis.validation import UNSUPPORTED_TYPE, leave_to_host
from litelower_lowering.ir.definition import (
    ANY,
    FLOAT,
    QUANTIZED,
    Kernel,
    Op,
    Operand,
    Result,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import QUANTIZATION, Value
from litelower_lowering.ops.common.checks import OPTION_VALUE
from litelower_lowering.ops.common.operands import finite_option, output_type
from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    centred,
    clamp,
    dequantize,
    quantize,
    round_away,
    store,
)
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array

_REAL = ("float32", "float16")
_PACKED = ("int4", "uint4", "int2")
_QUANTIZES_TO = {
    "float32": (*QUANTIZED, "int4", "uint4"),
    "float16": QUANTIZED,
    "int8": QUANTIZED,
    "uint8": QUANTIZED,
    "int16": ("int8", "int16", "int32"),
    "int32": ("int8", "int16"),
}


def _check_quantization(value: Value, shape: tuple[int, ...]) -> None:
    """Any scheme will do, if it fits the shape that the tensor has now."""
    quant = value.quant or value.per_tensor()
    if quant.block:
        fits = (*quant.scales.shape[:-1], quant.scales.shape[-1] * quant.block) == shape
    else:
        fits = quant.axis is None or shape[quant.axis : quant.axis + 1] == quant.scales.shape
    if not fits:
        message = f"the {quant.scales.size} scales of {value} do not fit {brackets(shape)}"
        raise Fault(QUANTIZATION, message, tensor=value.index)


@operator("QUANTIZE", Operand("input", list(_QUANTIZES_TO)))
class Quantize(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        source, target = step.input(), step.output
        if source.type == "float32" and target.type == "float16":
            return [Result(source.shape, "float16")]
        if step.verdict == "foreign":
            return [Result(source.shape, target.type)]
        stored_type = output_type(step, *_QUANTIZES_TO[source.type])
        if stored_type == target.type and source.type in _REAL:
            _check_quantization(target, source.shape)
        elif stored_type == target.type:
            source.per_tensor()
            target.per_tensor()
        return [Result(source.shape, stored_type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        source, target = step.input(), step.output
        if target.type == "float16":
            return lambda real: real.astype(np.float16)
        if source.type in _REAL:
            return lambda real: quantize(real.astype(np.float32, copy=False), target)
        multiplier = Multiplier.of(source.per_tensor().scale / target.per_tensor().scale)
        return lambda stored: store(multiplier.scale(centred(stored, source)), target)


@operator("DEQUANTIZE", Operand("input", (*QUANTIZED, *_PACKED, "float16")))
class Dequantize(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        if "float" not in step.input().type:
            _check_quantization(step.input(), step.input().shape)
        if step.input().type in ("int8", "uint8") and step.output.type == "float16":
            return [Result(step.input().shape, "float16")]
        return [Result(step.input().shape, "float32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda stored: dequantize(stored, step.input()).astype(step.output.dtype, copy=False)


@operator("DENSIFY", Operand("input", (*FLOAT, "float16", "int8")))
class Densify(Op):
    """Sparse constants are already dense when they are read."""

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda dense: dense


# CastOptions only repeats the tensors' types, and converters leave it out.
@operator("CAST", Operand("input", (*ANY, *_PACKED)))
class Cast(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        if step.output.type not in ANY:
            message = f"it casts to {step.output}"
            leave_to_host(step, UNSUPPORTED_TYPE(message, tensor=step.output.index))
        return [Result(step.input().shape, step.output.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        target = step.output

        def cast(x: Array) -> Array:
            if x.dtype.kind == "c" and target.dtype.kind != "c":
                x = x.real
            if x.dtype.kind != "f" or target.dtype.kind not in "iu":
                return x.astype(target.dtype)
            # Floats saturate, and NaN becomes the largest integer.
            low, high = integer_range(target.type)
            x = x.astype(np.float64)
            inside = np.maximum(x, float(low)).astype(target.dtype)
            return np.where(x < float(high + 1), inside, target.dtype.type(high))

        return cast


@operator("FAKE_QUANT", Operand("input", FLOAT), options="FakeQuantOptions", options_required=True)
@dataclass(frozen=True)
class FakeQuant(Op):
    low: float
    high: float
    levels: tuple[int, int]  # the lowest and the highest integer

    @classmethod
    def parse(cls, step: Step) -> Self:
        low, high = finite_option(step, "min"), finite_option(step, "max")
        if not low < high:
            raise Fault(OPTION_VALUE, f"the range from {low:g} to {high:g} is empty")
        first, bits = int(step.options["narrow_range"]), step.options["num_bits"]
        if not first < bits <= 30:
            message = f"the option num_bits is {bits}, but must be {first + 1} to 30"
            raise Fault(OPTION_VALUE, message)
        return cls(low, high, (first, 2**bits - 1))

    def nudged(self) -> tuple[float, float, float]:
        """The range, moved so that zero falls on a level, and the distance between levels."""
        first, last = np.array(self.levels, np.float32)
        scale = (np.float32(self.high) - np.float32(self.low)) / (last - first)
        zero_point = round_away(clamp(first - np.float32(self.low) / scale, first, last))
        return float((first - zero_point) * scale), float((last - zero_point) * scale), float(scale)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        low, high, scale = np.array(self.nudged(), np.float32)
        inverse = np.float32(1) / scale

        def run(x: Array) -> Array:
            inside = np.minimum(np.fmax(x, low), high)  # NaN becomes the lowest level
            return np.asarray(round_away((inside - low) * inverse) * scale + low)

        return run
