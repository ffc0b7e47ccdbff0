"""Operators that make a tensor from shapes, scalars or diagonals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    FLOAT,
    INDEX,
    Kernel,
    Op,
    Operand,
    Result,
    at_least,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import (
    OPERAND_VALUE,
    bad_value,
    expect_same_quantization,
    expect_shape,
    expect_single,
    index_type,
    resolve_axis,
    shape_in,
    single_int,
)
from litelower_lowering.ops.common.moving import stored_zero
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array, Shape


@operator("SHAPE", Operand("input", None), options="ShapeOptions", shapes_only=True)
@dataclass(frozen=True)
class ShapeOf(Op):
    type: str

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(index_type(step, "out_type"))

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((step.input().rank,), self.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data: np.array(data.shape, self.type)


@operator("RANK", Operand("input", None), shapes_only=True)
@dataclass(frozen=True)
class Rank(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((), "int32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data: np.array(data.ndim, np.int32)


@operator("ZEROS_LIKE", Operand("input"), shapes_only=True)
@dataclass(frozen=True)
class ZerosLike(Op):
    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data: np.full(data.shape, stored_zero(step.output), data.dtype)


@operator(
    "BROADCAST_ARGS", Operand("first shape", INDEX, 1), Operand("second shape", rank=1, like=0)
)
@dataclass(frozen=True)
class BroadcastArgs(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((max(value.size for value in step.operands),), step.input().type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        size = step.output.size

        def run(*shapes: Array) -> Array:
            a, b = (np.concatenate([np.ones(size - s.size, s.dtype), s]) for s in shapes)
            if ((a != b) & (a != 1) & (b != 1)).any():
                found = " and ".join(brackets(shape[:17].tolist()) for shape in shapes)
                raise Fault(OPERAND_VALUE, f"the shapes {found} do not broadcast")
            return np.where(a == 1, b, a)

        return run


@operator("FILL", Operand("shape", INDEX, rank=1, static=True), Operand("value"))
@dataclass(frozen=True)
class Fill(Op):
    shape: Shape

    @classmethod
    def parse(cls, step: Step) -> Self:
        expect_single(step.input(1), "value")
        expect_same_quantization(step.input(1), step.output)
        return cls(shape_in(step.input(), "shape"))

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(self.shape, step.input(1).type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda _, value: np.full(self.shape, value.reshape(()), value.dtype)


@operator(
    "RANGE",
    Operand("start", (*FLOAT, *INDEX), rank=0, static=True),
    Operand("limit", rank=0, static=True, like=0),
    Operand("delta", rank=0, static=True, like=0),
)
@dataclass(frozen=True)
class Range(Op):
    count: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        start, limit, delta = (value.array.item() for value in step.operands)
        if step.input().type in INDEX:
            count = -((start - limit) // (delta or 1))
        else:
            with np.errstate(all="ignore"):
                count = np.ceil((np.float32(limit) - np.float32(start)) / np.float32(delta))
        leads_there = (delta > 0 and start <= limit) or (delta < 0 and start >= limit)
        if not leads_there or not math.isfinite(count):
            raise bad_value(step.input(2), "delta", f"which never leads from {start} to {limit}")
        return cls(int(count))

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((self.count,), step.input().type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(start: Array, _: Array, delta: Array) -> Array:
            if start.dtype.kind == "i":
                values = np.arange(self.count, dtype=start.dtype)
                np.add(values if delta == 1 else values * delta, start, out=values)
                return values
            increments = np.full(self.count, delta)
            increments[0] = start
            return increments.cumsum(dtype=start.dtype)  # rounds at each step, as LiteRT does

        return run


@operator(
    "ONE_HOT",
    Operand("indices", INDEX),
    Operand("depth", INDEX, static=True),
    Operand("on value"),
    Operand("off value", like=2),
    options="OneHotOptions",
    options_required=True,
)
@dataclass(frozen=True)
class OneHot(Op):
    """An index outside the depth turns nothing on."""

    axis: int
    depth: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        indices, depth, on, off = step.operands
        expect_single(on, "on value")
        expect_single(off, "off value")
        axis = resolve_axis(step.options["axis"], indices.rank + 1)
        return cls(axis, single_int(depth, "depth", 0))

    def infer(self, step: Step) -> Sequence[Result]:
        shape = step.input().shape
        return [Result((*shape[: self.axis], self.depth, *shape[self.axis :]), step.input(2).type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(indices: Array, _: Array, on: Array, off: Array) -> Array:
            levels = np.arange(self.depth).reshape(-1, *[1] * (indices.ndim - self.axis))
            is_on = np.expand_dims(indices, self.axis) == levels
            return np.where(is_on, on.reshape(()), off.reshape(()))

        return run


def _set_diagonal(matrices: Array, diagonal: Array) -> Array:
    positions = np.arange(diagonal.shape[-1])
    matrices[..., positions, positions] = diagonal
    return matrices


@operator("MATRIX_DIAG", Operand("diagonal", rank=at_least(1)))
@dataclass(frozen=True)
class MatrixDiag(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((*step.input().shape, step.input().shape[-1]), step.input().type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda diagonal: _set_diagonal(np.zeros(step.output.shape, diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG", Operand("input", rank=at_least(2)), Operand("diagonal", like=0))
@dataclass(frozen=True)
class MatrixSetDiag(Op):
    @classmethod
    def parse(cls, step: Step) -> Self:
        shape = step.input().shape
        reason = f"for the input {brackets(shape)}"
        expect_shape(step.input(1), "diagonal", (*shape[:-2], min(shape[-2:])), reason)
        return cls()

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda matrices, diagonal: _set_diagonal(matrices.copy(), diagonal)
