"""Operators that join tensors along an axis, or split one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    INDEX,
    MOVABLE,
    Kernel,
    Op,
    Operand,
    Result,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import (
    OPERAND_SHAPE,
    OPTION_VALUE,
    bad_value,
    expect_same_quantization,
    expect_shape,
    ints_from,
    resolve_axis,
    single_int,
    with_size,
)
from litelower_lowering.ops.quant.fixed_point import (
    round_away,
    store,
)
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array, Shape


@operator(
    "CONCATENATION",
    Operand("input", MOVABLE, like=0, repeated=True),
    options="ConcatenationOptions",
)
@dataclass(frozen=True)
class Concatenation(Op):
    """Joins its inputs, each of which has `sizes[i]` elements along the output's `axis`."""

    axis: int
    sizes: tuple[int, ...]
    shape: Shape
    rescaled: tuple[int, ...] = ()  # positions of uint8 inputs with a scale of their own

    @classmethod
    def parse(cls, step: Step) -> Self:
        parts, output = step.operands, step.output
        if step.options["fused_activation_function"]:
            raise Fault(OPTION_VALUE, "it has a fused activation, which no kernel applies")
        shapes = [part.shape or (1,) for part in parts]  # scalars make a vector
        axis = resolve_axis(step.options["axis"], len(shapes[0]))
        for part, shape in zip(parts, shapes, strict=True):
            if part.rank != parts[0].rank or with_size(shape, axis) != with_size(shapes[0], axis):
                message = f"{part} must match {parts[0]} in every axis but {axis}"
                raise Fault(OPERAND_SHAPE, message, tensor=part.index)
            if part.type == "int8":
                expect_same_quantization(part, output)
        rescaled = tuple(
            position
            for position, part in enumerate(parts)
            if part.type == "uint8" and part.quant and output.quant
            if not part.per_tensor().same_as(output.per_tensor())
        )
        sizes = tuple(shape[axis] for shape in shapes)
        return cls(axis, sizes, with_size(shapes[0], axis, sum(sizes)), rescaled)

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(self.shape, step.input().type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        shapes = [with_size(self.shape, self.axis, size) for size in self.sizes]
        tables = {i: _rescaling_table(step.input(i), step.output) for i in self.rescaled}

        def run(*inputs: Array) -> Array:
            parts = [part.reshape(shape) for part, shape in zip(inputs, shapes, strict=True)]
            for position, table in tables.items():
                parts[position] = table[parts[position]]
            return np.concatenate(parts, self.axis)

        return run

    def describe(self) -> str:
        return f"a join of {len(self.sizes)} along axis {self.axis}"


def _rescaling_table(part: Value, output: Value) -> Array:
    given, wanted = part.per_tensor(), output.per_tensor()
    scale = np.float32(given.scale) * (np.float32(1) / np.float32(wanted.scale))
    real = np.arange(256, dtype=np.float32) * scale + np.float32(-given.zero_point) * scale
    return store(round_away(real), output)


@operator("PACK", Operand("input", MOVABLE, like=0, repeated=True), options="PackOptions")
@dataclass(frozen=True)
class Pack(Concatenation):
    """A concatenation along a new axis."""

    @classmethod
    def parse(cls, step: Step) -> Self:
        parts, first = step.operands, step.input()
        _expect_count(step, "values_count", len(parts), "inputs")
        axis = resolve_axis(step.options["axis"], first.rank + 1)
        for part in parts:
            expect_shape(part, "input", first.shape, f"like tensor {first.index}")
            expect_same_quantization(part, step.output)
        return cls(axis, (1,) * len(parts), (*first.shape[:axis], len(parts), *first.shape[axis:]))


@operator(
    "SPLIT",
    Operand("axis", INDEX, static=True),
    Operand("input"),
    outputs=None,
    options="SplitOptions",
)
@dataclass(frozen=True)
class Split(Op):
    """Cuts the input at position `source` into parts with `sizes` along `axis`."""

    axis: int
    sizes: tuple[int, ...]
    source: int = 0
    drops_axis: bool = False

    @classmethod
    def parse(cls, step: Step) -> Self:
        tensor, data = step.operands
        count = _expect_count(step, "num_splits", len(step.outputs), "outputs")
        axis = resolve_axis(single_int(tensor, "axis"), data.rank, tensor)
        if not count or data.shape[axis] % count:
            message = f"axis {axis} of the input, {data}, cannot be cut into {count} equal parts"
            raise Fault(OPERAND_SHAPE, message, tensor=data.index)
        return cls(axis, (data.shape[axis] // count,) * count, source=1)

    def infer(self, step: Step) -> Sequence[Result]:
        data = step.input(self.source)
        kept = ([] if self.drops_axis else [size] for size in self.sizes)
        return [Result(with_size(data.shape, self.axis, *size), data.type) for size in kept]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        spans = pairwise(accumulate(self.sizes, initial=0))
        windows = [
            (*[slice(None)] * self.axis, start if self.drops_axis else slice(start, stop))
            for start, stop in spans
        ]
        return lambda *inputs: [inputs[self.source][window] for window in windows]

    def describe(self) -> str:
        return f"parts of {brackets(self.sizes)} along axis {self.axis}"


@operator(
    "SPLIT_V",
    Operand("input"),
    Operand("sizes", INDEX, rank=1, static=True),
    Operand("axis", INDEX, static=True),
    outputs=None,
    options="SplitVOptions",
)
@dataclass(frozen=True)
class UnevenSplit(Split):
    @classmethod
    def parse(cls, step: Step) -> Self:
        data, splits, tensor = step.operands
        count = _expect_count(step, "num_splits", len(step.outputs), "outputs")
        expect_shape(splits, "sizes", (count,), f"for {count} outputs")
        axis = resolve_axis(single_int(tensor, "axis"), data.rank, tensor)
        stated = ints_from(splits, "sizes", -1)
        if stated.count(-1) > 1:
            raise bad_value(splits, "sizes", "but at most one may be -1")
        rest = max(data.shape[axis] - sum(stated) - 1, 0)
        sizes = tuple(rest if size == -1 else size for size in stated)
        if sum(sizes) != data.shape[axis]:
            problem = f"which do not add up to axis {axis} of {brackets(data.shape)}"
            raise bad_value(splits, "sizes", problem)
        return cls(axis, sizes)


@operator("UNPACK", Operand("input"), outputs=None, options="UnpackOptions")
@dataclass(frozen=True)
class Unpack(Split):
    @classmethod
    def parse(cls, step: Step) -> Self:
        data = step.input()
        count = _expect_count(step, "num", len(step.outputs), "outputs")
        axis = resolve_axis(step.options["axis"], data.rank)
        if data.shape[axis] != count:
            message = f"axis {axis} of the input, {data}, must have the size {count} of the outputs"
            raise Fault(OPERAND_SHAPE, message, tensor=data.index)
        for output in step.outputs:
            expect_same_quantization(data, output)
        return cls(axis, (1,) * count, drops_axis=True)


def _expect_count(step: Step, field: str, count: int, things: str) -> int:
    if step.options[field] != count:
        message = f"the option {field} is {step.options[field]}, but the node has {count} {things}"
        raise Fault(OPTION_VALUE, message)
    return count
