"""Gathers and scatters. Constant indices are checked at load, and the others at each call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from litelower_lowering.ir.definition import (
    INDEX,
    MOVABLE,
    Kernel,
    Op,
    Operand,
    Result,
    at_least,
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import (
    OPERAND_SHAPE,
    OPTION_VALUE,
    bad_value,
    check_indices,
    expect_shape,
    expect_single,
    resolve_axis,
    shape_in,
    with_size,
)
from litelower_lowering.ops.common.moving import moved, stored_zero
from litelower_lowering.ops.common.operands import warn_if_rescaled
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array, Shape

_POSITIONS = (*INDEX, "int16")


@operator(
    "GATHER",
    Operand("input", MOVABLE, rank=at_least(1)),
    Operand("indices", _POSITIONS),
    options="GatherOptions",
)
@dataclass(frozen=True)
class Gather(Op):
    """Picks along `axis`. The first `batch_dims` axes are shared by the input and the indices."""

    axis: int
    batch_dims: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, indices = step.operands
        axis, stated = resolve_axis(step.options["axis"], data.rank), step.options["batch_dims"]
        batch = stated + indices.rank * (stated < 0)
        if not 0 <= batch <= min(axis, indices.rank):
            message = (
                f"the option batch_dims is {stated}, but may exceed neither the axis {axis} nor "
                f"the rank of the indices {brackets(indices.shape)}"
            )
            raise Fault(OPTION_VALUE, message)
        shape = data.shape[:batch] + indices.shape[batch:]
        expect_shape(indices, "indices", shape, "to share the input's batch")
        if indices.is_constant:
            check_indices(indices.array, data.shape[axis], indices, gathers=True)
        return cls(axis, batch)

    def infer(self, step: Step) -> Sequence[Result]:
        data, indices = step.operands
        shape = with_size(data.shape, self.axis, *indices.shape[self.batch_dims :])
        return moved(step, shape)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        shape, source = step.input().shape, step.input(1)
        batch, outer = math.prod(shape[: self.batch_dims]), shape[self.batch_dims : self.axis]

        def run(data: Array, indices: Array) -> Array:
            check_indices(indices, shape[self.axis], source)
            if not self.batch_dims:
                return data.take(indices, self.axis)
            rows = data.reshape(batch, math.prod(outer), shape[self.axis], -1)
            picked = np.take_along_axis(rows, indices.reshape(batch, 1, -1, 1), 2)
            return picked.reshape(step.output.shape)

        return run

    def describe(self) -> str:
        return f"a gather along axis {self.axis}"


def _coordinates(
    indices: Array, shape: Shape, source: Value, *, gathers: bool = False
) -> tuple[Array, ...]:
    """One checked array for each of the leading axes of `shape` that `indices` address."""
    columns = tuple(np.moveaxis(indices, -1, 0))
    for column, size in zip(columns, shape, strict=False):
        check_indices(column, size, source, gathers=gathers)
    return columns


def _addressed_shape(indices: Value, shape: Shape, *, gathers: bool = False) -> Shape:
    """The shape of what `indices`, whose last axis holds coordinates, address within `shape`."""
    if indices.shape[-1] > len(shape):
        message = f"the indices, {indices}, have more coordinates than {brackets(shape)} has axes"
        raise Fault(OPERAND_SHAPE, message, tensor=indices.index)
    if indices.is_constant:
        _coordinates(indices.array, shape, indices, gathers=gathers)
    return indices.shape[:-1] + shape[indices.shape[-1] :]


@operator(
    "GATHER_ND", Operand("input", rank=at_least(1)), Operand("indices", _POSITIONS, at_least(1))
)
@dataclass(frozen=True)
class GatherNd(Op):
    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, _addressed_shape(step.input(1), step.input().shape, gathers=True))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array, indices: Array) -> Array:
            picked = data[_coordinates(indices, data.shape, step.input(1))]
            return picked if indices.size else np.broadcast_to(data, step.output.shape)

        return run


@operator(
    "EMBEDDING_LOOKUP",
    Operand("indices", INDEX, rank=1),
    Operand("table", (*MOVABLE, "int2"), rank=at_least(2)),
)
@dataclass(frozen=True)
class EmbeddingLookup(Op):
    dequantizes: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        indices, table = step.operands
        if indices.is_constant:
            check_indices(indices.array, table.shape[0], indices)
        is_narrow = table.type in ("int8", "uint8", "int4", "int2")
        dequantizes = is_narrow and step.output.type in ("float32", "float16")
        if dequantizes and not (table.quant and table.quant.block):
            table.per_channel(0)
        return cls(dequantizes)

    def infer(self, step: Step) -> Sequence[Result]:
        indices, table = step.operands
        kind = step.output.type if self.dequantizes else table.type
        return [Result(indices.shape + table.shape[1:], kind)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        quant = step.input(1).quant if self.dequantizes else None

        def run(indices: Array, table: Array) -> Array:
            check_indices(indices, len(table), step.input())
            rows: Array = table[indices]
            if quant is None:
                return rows
            chosen = quant
            if quant.block or quant.axis is not None:
                chosen = replace(
                    quant, scales=quant.scales[indices], zero_points=quant.zero_points[indices]
                )
            scales, zero_points = chosen.broadcast(rows.ndim)
            # Early converters stored symmetric int8 tables under the type uint8.
            rows = rows if zero_points.any() else rows.view(np.int8)
            real: Array = (rows - zero_points.astype(np.float32)) * scales.astype(np.float32)
            return real.astype(step.output.dtype, copy=False)

        return run


@operator(
    "SCATTER_ND",
    Operand("indices", INDEX, rank=at_least(1)),
    Operand("updates"),
    Operand("shape", INDEX, rank=1, static=True),
)
@dataclass(frozen=True)
class ScatterNd(Op):
    """Adds the updates into zeros. Integers wrap around, quantized ones too."""

    shape: Shape

    @classmethod
    def parse(cls, step: Step) -> Self:
        indices, updates, tensor = step.operands
        shape = shape_in(tensor, "shape")
        reason = f"for the indices {brackets(indices.shape)} into {brackets(shape)}"
        expect_shape(updates, "updates", _addressed_shape(indices, shape), reason)
        return cls(shape)

    def infer(self, step: Step) -> Sequence[Result]:
        warn_if_rescaled(step, step.input(1))
        return [Result(self.shape, step.input(1).type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        zero = np.array(stored_zero(step.output), step.output.dtype)

        def run(indices: Array, updates: Array, _: Array) -> Array:
            # The extra axis gives even an index of no coordinates something to address.
            result, terms = np.full((1, *self.shape), zero), updates - zero if zero else updates
            front = np.zeros(indices.shape[:-1], np.intp)
            np.add.at(result, (front, *_coordinates(indices, self.shape, step.input())), terms)
            return result.reshape(self.shape)

        return run


@operator(
    "SPARSE_TO_DENSE",
    Operand("indices", INDEX, rank=(0, 1, 2)),
    Operand("shape", INDEX, rank=1, static=True),
    Operand("values", rank=(0, 1)),
    Operand("default", like=2),
)
@dataclass(frozen=True)
class SparseToDense(Op):
    shape: Shape

    @classmethod
    def parse(cls, step: Step) -> Self:
        indices, tensor, values, default = step.operands
        count, rank = (*indices.shape, 1, 1)[:2]
        expect_shape(tensor, "shape", (rank,), f"for the indices {brackets(indices.shape)}")
        if not rank:
            raise bad_value(tensor, "shape", "but needs at least one size")
        if values.rank:
            expect_shape(values, "values", (count,), "with one for each index")
        expect_single(default, "default")
        shape = shape_in(tensor, "shape")
        if indices.is_constant:
            _coordinates(indices.array.reshape(count, rank), shape, indices)
        return cls(shape)

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(self.shape, step.input(2).type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(indices: Array, _: Array, values: Array, default: Array) -> Array:
            result = np.full(self.shape, default.reshape(()), values.dtype)
            rows = indices.reshape(-1, len(self.shape))
            result[_coordinates(rows, self.shape, step.input())] = values
            return result

        return run
