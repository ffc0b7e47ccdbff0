"""Operators that reorder or repeat a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
    OPERAND_VALUE,
    OPTION_VALUE,
    bad_value,
    check_indices,
    expect_same_quantization,
    expect_shape,
    ints_from,
    resolve_axis,
    shape_in,
)
from litelower_lowering.ops.common.moving import moved, stored_zero
from litelower_lowering.ops.padding import (
    Widths,
    interior,
    pad,
    padded_shape,
    read_widths,
)
from litelower_lowering.ops.slicing import Slice
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array, Shape


@operator(
    "TRANSPOSE", Operand("input", MOVABLE), Operand("permutation", INDEX, rank=1, static=True)
)
@dataclass(frozen=True)
class Transpose(Op):
    perm: tuple[int, ...]  # the input axis behind each output axis

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, tensor = step.operands
        expect_shape(tensor, "permutation", (data.rank,), f"for the input {brackets(data.shape)}")
        perm = tuple(resolve_axis(axis, data.rank, tensor) for axis in tensor.ints())
        if len(set(perm)) != data.rank:
            raise bad_value(tensor, "permutation", "but must name each axis once")
        return cls(perm)

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, tuple(step.input().shape[axis] for axis in self.perm))

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data, _: data.transpose(self.perm)

    def describe(self) -> str:
        return f"the permutation {brackets(self.perm)}"


@operator("TILE", Operand("input"), Operand("multiples", INDEX, static=True))
@dataclass(frozen=True)
class Tile(Op):
    """Repeats the input, whose shape is first filled up with leading 1s to `view`."""

    view: Shape
    multiples: tuple[int, ...]

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, multiples = step.operands
        if multiples.size != data.rank:  # LiteRT takes them in any shape
            reason = f"for the input {brackets(data.shape)}"
            expect_shape(multiples, "multiples", (data.rank,), reason)
        return cls(data.shape, ints_from(multiples, "multiples", 0))

    def infer(self, step: Step) -> Sequence[Result]:
        shape = tuple(size * times for size, times in zip(self.view, self.multiples, strict=True))
        return moved(step, shape)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data, _: np.tile(data, self.multiples)

    def describe(self) -> str:
        return f"the multiples {brackets(self.multiples)}"


@operator("BROADCAST_TO", Operand("input"), Operand("shape", INDEX, rank=1, static=True))
@dataclass(frozen=True)
class BroadcastTo(Tile):
    @classmethod
    def parse(cls, step: Step) -> Self:
        data, tensor = step.operands
        target = shape_in(tensor, "shape")
        view = (1,) * (len(target) - data.rank) + data.shape
        pairs = list(zip(view, target, strict=False))
        if len(view) != len(target) or any(size not in (1, full) for size, full in pairs):
            problem = f"to which the input {brackets(data.shape)} does not broadcast"
            raise bad_value(tensor, "shape", problem)
        return cls(view, tuple(full if size == 1 else 1 for size, full in pairs))


@dataclass(frozen=True)
class Regroup(Op):
    """Pad by `widths`, reshape to `view`, transpose by `perm`, reshape, and crop to `shape`."""

    view: Shape
    perm: tuple[int, ...]
    shape: Shape
    widths: Widths = ()  # empty where there is nothing to do, as are `crops`
    crops: Widths = ()

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, self.shape)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        zero, crops = stored_zero(step.output), self.crops or ((0, 0),) * len(self.shape)
        uncropped, kept = padded_shape(self.shape, crops), interior(self.shape, crops)

        def run(data: Array, *_: Array) -> Array:
            data = pad(data, self.widths, zero) if self.widths else data
            return data.reshape(self.view).transpose(self.perm).reshape(uncropped)[kept]

        return run


_BLOCK_SWAP = (0, 1, 3, 2, 4, 5)


def _block_size(step: Step, axes: Sequence[int], power: int) -> int:
    """The option, which must divide the input's `axes` once it is raised to `power`."""
    block, shape = int(step.options["block_size"]), step.input().shape
    if block < 1:
        raise Fault(OPTION_VALUE, f"the option block_size is {block}, but must be positive")
    for axis in axes:
        if shape[axis] % block**power:
            message = f"with block_size {block}, {block**power} must divide axis {axis} of "
            raise Fault(OPTION_VALUE, message + brackets(shape))
    return block


@operator("SPACE_TO_DEPTH", Operand("input", rank=4), options="SpaceToDepthOptions")
@dataclass(frozen=True)
class SpaceToDepth(Regroup):
    @classmethod
    def parse(cls, step: Step) -> Self:
        block, (batch, height, width, depth) = _block_size(step, (1, 2), 1), step.input().shape
        rows, columns = height // block, width // block
        view = (batch, rows, block, columns, block, depth)
        return cls(view, _BLOCK_SWAP, (batch, rows, columns, depth * block**2))


@operator("DEPTH_TO_SPACE", Operand("input", rank=4), options="DepthToSpaceOptions")
@dataclass(frozen=True)
class DepthToSpace(Regroup):
    @classmethod
    def parse(cls, step: Step) -> Self:
        block, (batch, rows, columns, depth) = _block_size(step, (3,), 2), step.input().shape
        view = (batch, rows, columns, block, block, depth // block**2)
        return cls(view, _BLOCK_SWAP, (batch, rows * block, columns * block, view[-1]))


def _blocks_and_widths(step: Step, role: str) -> tuple[tuple[int, ...], Widths]:
    data, blocks, widths = step.operands
    expect_shape(blocks, "block shape", (data.rank - 2,), f"for the input {brackets(data.shape)}")
    expect_same_quantization(data, step.output)
    spatial = read_widths(widths, role, data.rank - 2)
    return ints_from(blocks, "block shape", 1), ((0, 0), *spatial, (0, 0))


@operator(
    "SPACE_TO_BATCH_ND",
    Operand("input", rank=(3, 4)),
    Operand("block shape", INDEX, rank=1, static=True),
    Operand("paddings", INDEX, rank=2, static=True),
)
@dataclass(frozen=True)
class SpaceToBatch(Regroup):
    @classmethod
    def parse(cls, step: Step) -> Self:
        blocks, widths = _blocks_and_widths(step, "paddings")
        batch, *space, depth = padded_shape(step.input().shape, widths)
        if any(size % block for size, block in zip(space, blocks, strict=True)):
            problem = f"which does not divide the padded sizes {brackets(space)}"
            raise bad_value(step.input(1), "block shape", problem)
        pairs = [(size // block, block) for size, block in zip(space, blocks, strict=True)]
        view = (batch, *(size for pair in pairs for size in pair), depth)
        last = len(view) - 1
        perm = (*range(2, last, 2), 0, *range(1, last, 2), last)
        return cls(view, perm, (batch * math.prod(blocks), *view[1:last:2], depth), widths)


@operator(
    "BATCH_TO_SPACE_ND",
    Operand("input", rank=(3, 4)),
    Operand("block shape", INDEX, rank=1, static=True),
    Operand("crops", INDEX, rank=2, static=True),
)
@dataclass(frozen=True)
class BatchToSpace(Regroup):
    @classmethod
    def parse(cls, step: Step) -> Self:
        blocks, crops = _blocks_and_widths(step, "crops")
        batches, *space, depth = step.input().shape
        batch, rest = divmod(batches, math.prod(blocks))
        if rest:
            problem = f"whose product does not divide the batch of {batches}"
            raise bad_value(step.input(1), "block shape", problem)
        full = (batch, *(size * block for size, block in zip(space, blocks, strict=True)), depth)
        shape = tuple(size - sum(pair) for size, pair in zip(full, crops, strict=True))
        if min(shape) < 0:
            raise bad_value(step.input(2), "crops", f"which is more than {brackets(full)} has")
        count = len(blocks)
        perm = (count, *(a for i in range(count) for a in (count + 1 + i, i)), 2 * count + 1)
        return cls((*blocks, batch, *space, depth), perm, shape, crops=crops)


@operator("REVERSE_V2", Operand("input"), Operand("axes", INDEX, rank=1))
@dataclass(frozen=True)
class Reverse(Op):
    """Reverses axes that are known only at run time. With constant ones it resolves to a Slice."""

    @classmethod
    def parse(cls, step: Step) -> Op:
        data, tensor = step.operands
        return _reversal(data.shape, tensor.ints(), tensor) if tensor.is_constant else cls()

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data, axes: data[_reversal(data.shape, axes.tolist(), step.input(1)).window()]


def _reversal(shape: Shape, stated: Sequence[int], tensor: Value) -> Slice:
    axes = {resolve_axis(axis, len(shape), tensor) for axis in stated}
    if len(axes) != len(stated):
        message = f"the axes {brackets(stated)} in tensor {tensor.index} name an axis twice"
        raise Fault(OPERAND_VALUE, message, tensor=tensor.index)
    starts = tuple(max(size - 1, 0) * (axis in axes) for axis, size in enumerate(shape))
    return Slice(starts, tuple(-1 if start else 1 for start in starts), shape, shape)


@operator(
    "REVERSE_SEQUENCE",
    Operand("input"),
    Operand("lengths", INDEX, rank=1),
    options="ReverseSequenceOptions",
)
@dataclass(frozen=True)
class ReverseSequence(Op):
    batch_axis: int
    sequence_axis: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, lengths = step.operands
        batch, sequence = (
            resolve_axis(step.options[f], data.rank) for f in ("batch_dim", "seq_dim")
        )
        if batch == sequence:
            raise Fault(OPTION_VALUE, f"the options batch_dim and seq_dim both name axis {batch}")
        expect_shape(lengths, "lengths", (data.shape[batch],), "with one for each batch entry")
        if lengths.is_constant:
            check_indices(lengths.array, data.shape[sequence] + 1, lengths)
        return cls(batch, sequence)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        axes = (self.batch_axis, self.sequence_axis)

        def run(data: Array, lengths: Array) -> Array:
            rows = np.moveaxis(data, axes, (0, 1))
            check_indices(lengths, rows.shape[1] + 1, step.input(1))
            positions, ends = np.arange(rows.shape[1]), lengths[:, None]
            sources = np.where(positions < ends, ends - 1 - positions, positions)
            return np.moveaxis(rows[np.arange(len(rows))[:, None], sources], (0, 1), axes)

        return run
