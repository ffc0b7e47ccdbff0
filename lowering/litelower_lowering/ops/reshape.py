"""Operators that change a tensor's shape and keep its elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.analysis.validation import OPERAND_RANK, OPTIONS_TABLE
from litelower_lowering.ir.definition import (
    ANY,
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
    resolve_axis,
    single_int,
)
from litelower_lowering.ops.common.moving import moved
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Array, Shape

RESHAPE_TARGET = Code(
    "reshape-target",
    "error",
    "A Reshape's target has at most one -1 and no other negative size, and holds as many elements "
    "as the input. In the options it has 1 to 8 dimensions. Good options never rescue a bad shape "
    "tensor.",
)
RESHAPE_OPTIONS_IGNORED = Code(
    "reshape-options-ignored",
    "warning",
    "The Reshape has both a shape tensor and options, and they differ. The tensor is the target. "
    "Other runtimes may read the options, and then fail or give another shape.",
)

RESHAPE_TARGET_ROW = Code(
    "reshape-target-row",
    "warning",
    "The Reshape's shape tensor is a constant of one row, as old converters wrote it, and not a "
    "vector. It runs because its options give the same shape, so it has only one meaning.",
)

_MOST_OPTION_DIMENSIONS = 8


@dataclass(frozen=True)
class Reinterpret(Op):
    """The input's elements, in the same order, as `shape`."""

    shape: Shape

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, self.shape)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda data, *_: data.reshape(self.shape)


# No options table is named, so that the options are not even looked at beside a shape tensor.
@operator(
    "RESHAPE",
    Operand("input", (*MOVABLE, "string")),
    Operand("shape", INDEX, optional=True, static=True),
)
@dataclass(frozen=True)
class Reshape(Reinterpret):
    origin: str

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, tensor = step.input(), step.inputs[1]
        if tensor is None:
            return cls(_solve(_target_in_options(step), data, None), "the options")
        if tensor.rank != 1:
            return cls(_target_in_a_row(step, tensor), f"constant shape tensor {tensor.index}")
        shape = _solve(tensor.ints(), data, tensor.index)
        _warn_of_other_options(step, tensor.ints(), shape)
        kind = "constant" if tensor.tensor.data is not None or not tensor.size else "computed"
        return cls(shape, f"{kind} shape tensor {tensor.index}")

    def describe(self) -> str:
        return f"the target {brackets(self.shape)} from {self.origin}"


def _target_in_options(step: Step) -> Shape:
    options = step.node.options
    if options is None or options.table != "ReshapeOptions":
        found = options.table if options else "no options"
        message = f"with no shape tensor it needs ReshapeOptions, but has {found}"
        raise Fault(OPTIONS_TABLE, message, fix="give the node a shape tensor")
    target: Shape = options.fields["new_shape"] or ()
    if target in ((), (0,)) and step.input().size == 1:
        return ()  # how old converters wrote a scalar
    if not 1 <= len(target) <= _MOST_OPTION_DIMENSIONS:
        message = f"the options hold {len(target)} dimensions, but must hold 1 to 8"
        raise Fault(RESHAPE_TARGET, message, fix="give the node a shape tensor")
    return target


def _target_in_a_row(step: Step, tensor: Value) -> Shape:
    """LiteRT's kernel reads the options beside such a tensor, and XNNPACK reads the tensor."""
    message = f"the shape, {tensor}, has rank {tensor.rank}"
    if tensor.shape[:-1] == (1,) and tensor.tensor.data is not None:
        shape = _solve(tensor.ints(), step.input(), tensor.index)
        with suppress(Fault):
            if _solve(_target_in_options(step), step.input(), None) == shape:
                message += ", but agrees with the options"
                fix = "`litelower convert` makes it a vector"
                step.report(RESHAPE_TARGET_ROW(message, tensor=tensor.index, fix=fix))
                return shape
    raise Fault(OPERAND_RANK, message + ", but must have rank 1", tensor=tensor.index)


def _solve(target: Shape, data: Value, tensor: int | None) -> Shape:
    def fault(problem: str) -> Fault:
        where = "the options" if tensor is None else f"shape tensor {tensor}"
        message = f"the target {brackets(target)} in {where} {problem}"
        fix = f"correct {where} to a shape with {data.size} elements"
        return Fault(RESHAPE_TARGET, message, tensor=tensor, fix=fix)

    if any(size < -1 for size in target):
        raise fault("has a negative size other than -1")
    if target.count(-1) > 1:
        raise fault("has more than one -1")
    shape = target
    if -1 in target:
        known = math.prod(size for size in target if size > 0)
        total = math.prod(filter(None, data.shape)) if 0 in target else data.size
        shape = tuple(total // known if size == -1 else size for size in target)
    if math.prod(shape) != data.size:
        holds = "cannot hold" if -1 in target else f"has {math.prod(shape)} elements, not"
        raise fault(f"{holds} the {data.size} of the input {brackets(data.shape)}")
    return shape


def _warn_of_other_options(step: Step, target: Shape, shape: Shape) -> None:
    options = step.node.options
    if options is None:
        return
    stated = options.fields["new_shape"] if options.table == "ReshapeOptions" else options.table
    if stated and stated not in (target, shape) and (stated, shape) != ((0,), ()):
        found = f"are {stated}" if isinstance(stated, str) else f"say {brackets(stated)}"
        step.report(
            RESHAPE_OPTIONS_IGNORED(
                f"the options {found}, but the shape tensor says {brackets(target)} and is used",
                tensor=step.input(1).index,
                fix="`litelower convert` makes the options agree with the tensor",
            )
        )


@operator("SQUEEZE", Operand("input", (*MOVABLE, "string")), options="SqueezeOptions")
@dataclass(frozen=True)
class Squeeze(Reinterpret):
    @classmethod
    def parse(cls, step: Step) -> Self:
        shape = step.input().shape
        axes = {resolve_axis(axis, len(shape)) for axis in step.options["squeeze_dims"] or ()}
        for axis in sorted(axes):
            if shape[axis] != 1:
                message = f"it squeezes axis {axis} of {brackets(shape)}, whose size is not 1"
                raise Fault(OPTION_VALUE, message)
        dropped = axes or range(len(shape))
        return cls(tuple(n for axis, n in enumerate(shape) if n != 1 or axis not in dropped))


@operator(
    "EXPAND_DIMS", Operand("input", (*MOVABLE, "string")), Operand("axis", INDEX, static=True)
)
@dataclass(frozen=True)
class ExpandDims(Reinterpret):
    @classmethod
    def parse(cls, step: Step) -> Self:
        shape, tensor = step.input().shape, step.input(1)
        axis = resolve_axis(single_int(tensor, "axis"), len(shape) + 1, tensor)
        return cls((*shape[:axis], 1, *shape[axis:]))


@operator("BITCAST", Operand("input"))
@dataclass(frozen=True)
class Bitcast(Op):
    """The input's bytes as the output's type. A last axis takes up any difference in width."""

    def infer(self, step: Step) -> Sequence[Result]:
        data, output = step.input(), step.output
        if output.type not in ANY:
            return [Result(data.shape, data.type)]
        given, wanted = data.dtype.itemsize, output.dtype.itemsize
        if given >= wanted:
            return [Result(data.shape + (given // wanted,) * (given > wanted), output.type)]
        if data.shape[-1:] != (wanted // given,):
            message = f"the input, {data}, needs a last axis of {wanted // given} for {output.type}"
            raise Fault(OPERAND_SHAPE, message, tensor=data.index)
        return [Result(data.shape[:-1], output.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        dtype, shape = step.output.dtype, step.output.shape

        def run(data: Array) -> Array:
            return np.ascontiguousarray(data).reshape(-1).view(dtype).reshape(shape)

        return run
