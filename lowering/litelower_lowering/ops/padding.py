"""Operators that put elements around or between a tensor's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from litelower_lowering.ir.definition import (
    INDEX,
    Kernel,
    Op,
    Operand,
    Result,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import (
    bad_value,
    expect_same_quantization,
    expect_shape,
    expect_single,
    ints_from,
)
from litelower_lowering.ops.common.moving import moved, stored_zero
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import brackets
from litelower_models.format import schema
from litelower_models.graph import Array, Shape

Widths = tuple[tuple[int, int], ...]  # before and after, for each axis

_WIDTH_TYPES = (*INDEX, "int8", "int16", "bool")


def read_widths(tensor: Value, role: str, axes: int) -> Widths:
    expect_shape(tensor, role, (axes, 2), f"for {axes} axes")
    flat = ints_from(tensor, role, 0)
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def padded_shape(shape: Shape, widths: Widths) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(shape, widths, strict=True))


def interior(shape: Shape, widths: Widths) -> tuple[slice, ...]:
    """Where a tensor of `shape` lies once it is padded."""
    return tuple(slice(pair[0], pair[0] + size) for size, pair in zip(shape, widths, strict=True))


def pad(data: Array, widths: Widths, fill: Array | int) -> Array:
    padded = np.full(padded_shape(data.shape, widths), np.reshape(fill, ()), data.dtype)
    padded[interior(data.shape, widths)] = data
    return padded


def _describe(widths: Widths) -> str:
    return "the paddings " + brackets([brackets(pair) for pair in widths])


@operator(
    ["PAD", "PADV2"],
    Operand("input"),
    Operand("paddings", _WIDTH_TYPES, rank=2, static=True),
    Operand("fill", like=0, optional=True),
)
@dataclass(frozen=True)
class Pad(Op):
    """Pads with the third input if there is one, and else with `zero`."""

    widths: Widths
    zero: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        if fill := step.inputs[2]:
            expect_single(fill, "fill")
            expect_same_quantization(fill, step.output)
        widths = read_widths(step.input(1), "paddings", step.input().rank)
        return cls(widths, stored_zero(step.output))

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, padded_shape(step.input().shape, self.widths))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data, _, fill: pad(data, self.widths, self.zero if fill is None else fill)

    def describe(self) -> str:
        return _describe(self.widths)


@operator(
    "MIRROR_PAD",
    Operand("input"),
    Operand("paddings", INDEX, rank=2, static=True),
    options="MirrorPadOptions",
    options_required=True,
)
@dataclass(frozen=True)
class MirrorPad(Op):
    widths: Widths
    repeats_edge: bool  # SYMMETRIC, as opposed to REFLECT

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, paddings = step.operands
        mode = schema.enum_names("MirrorPadMode")[step.options["mode"]]
        widths = read_widths(paddings, "paddings", data.rank)
        for axis, (size, pair) in enumerate(zip(data.shape, widths, strict=True)):
            if max(pair) > (most := max(size - (mode == "REFLECT"), 0)):
                problem = f"but {mode} adds at most {most} to axis {axis} of {brackets(data.shape)}"
                raise bad_value(paddings, "paddings", problem)
        expect_same_quantization(data, step.output)
        return cls(widths, mode == "SYMMETRIC")

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, padded_shape(step.input().shape, self.widths))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        mode: Any = "symmetric" if self.repeats_edge else "reflect"
        return lambda data, _: np.pad(data, self.widths, mode) if self.widths else data

    def describe(self) -> str:
        return _describe(self.widths)


@operator(
    "DILATE",
    Operand("input"),
    Operand("dilations", INDEX, rank=1, static=True),
    Operand("fill", like=0),
)
@dataclass(frozen=True)
class Dilate(Op):
    dilations: tuple[int, ...]

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, dilations, fill = step.operands
        expect_shape(dilations, "dilations", (data.rank,), f"for the input {brackets(data.shape)}")
        expect_single(fill, "fill")
        return cls(ints_from(dilations, "dilations", 1))

    def infer(self, step: Step) -> Sequence[Result]:
        pairs = zip(step.input().shape, self.dilations, strict=True)
        return moved(step, tuple(max((n - 1) * gap + 1, 0) for n, gap in pairs))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        shape, grid = step.output.shape, tuple(slice(None, None, gap) for gap in self.dilations)

        def run(data: Array, _: Array, fill: Array) -> Array:
            result = np.full(shape, fill.reshape(()), data.dtype)
            result[grid] = data
            return result

        return run
