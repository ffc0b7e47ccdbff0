"""Operators that read or write a regular part of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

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
    INDEX_RANGE,
    OPERAND_SHAPE,
    OPTION_VALUE,
    bad_value,
    expect_shape,
    ints_from,
)
from litelower_lowering.ops.common.moving import moved
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array, Shape

_MOST_INDICES = 31  # one for each bit of a mask


@dataclass(frozen=True)
class Slice(Op):
    """Along each input axis, `counts` elements from `starts` on, `steps` apart, as `shape`."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    counts: tuple[int, ...]
    shape: Shape

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, self.shape)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        window = self.window()
        return lambda data, *_: np.reshape(data[window], self.shape)

    def window(self) -> tuple[slice, ...]:
        """The NumPy index of the selected elements."""
        return tuple(
            slice(start, stop if (stop := start + stride * count) >= 0 else None, stride)
            for start, stride, count in zip(self.starts, self.steps, self.counts, strict=True)
        )

    def describe(self) -> str:
        strides = f" in steps of {brackets(self.steps)}" if set(self.steps) - {1} else ""
        return f"{brackets(self.counts)} elements from {brackets(self.starts)}{strides}"


@dataclass(frozen=True)
class MovingSlice(Op):
    """A slice of a fixed shape, whose place is known only at run time."""

    shape: Shape
    locate: Callable[..., Slice]  # takes the values of the inputs after the first

    def infer(self, step: Step) -> Sequence[Result]:
        return moved(step, self.shape)

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(data: Array, *indices: Array) -> Array:
            place = self.locate(*(each.tolist() for each in indices))
            if place.shape != self.shape:
                message = f"{place.describe()} is all that fits in {brackets(data.shape)}"
                raise Fault(INDEX_RANGE, message, tensor=step.input(1).index)
            return np.reshape(data[place.window()], self.shape)

        return run

    def describe(self) -> str:
        return f"{brackets(self.shape)} elements from a place given at run time"


def _runs_to_the_end(step: Step) -> bool:
    size = step.inputs[2]
    return size is None or not size.is_constant or size.type not in INDEX or -1 in size.ints()


@operator(
    "SLICE",
    Operand("input", MOVABLE),
    Operand("begin", INDEX, rank=1, static_if=_runs_to_the_end),
    Operand("size", INDEX, rank=1, static=True),
)
class PlainSlice(Op):
    @classmethod
    def parse(cls, step: Step) -> Slice | MovingSlice:
        data, begin, size = step.operands
        expect_shape(begin, "begin", (data.rank,), f"for the input {brackets(data.shape)}")
        expect_shape(size, "size", (data.rank,), f"for the input {brackets(data.shape)}")
        sizes = ints_from(size, "size", -1)

        def locate(starts: Sequence[int], *_: object) -> Slice:
            counts = []
            for axis, (start, count, full) in enumerate(
                zip(starts, sizes, data.shape, strict=True)
            ):
                if start < 0 or start + max(count, 0) > full:
                    message = (
                        f"the size {brackets(sizes)} from {brackets(starts)} runs outside axis "
                        f"{axis} of the input {brackets(data.shape)}"
                    )
                    raise Fault(INDEX_RANGE, message, tensor=begin.index)
                counts.append(full - start if count == -1 else count)
            return Slice(tuple(starts), (1,) * data.rank, tuple(counts), tuple(counts))

        if begin.is_constant:
            return locate(begin.ints())
        return MovingSlice(locate((0,) * data.rank).shape, locate)


def _bounds_set_the_shape(step: Step) -> bool:
    """False where each index picks one element, or is masked at both ends, as in `x[:, i]`."""
    begin, options = step.inputs[1], step.options
    if begin is None or begin.dynamic or begin.size > _MOST_INDICES or not options:
        return True
    fixed = options["begin_mask"] & options["end_mask"] | options["shrink_axis_mask"]
    return bool(~(fixed | options["ellipsis_mask"] | options["new_axis_mask"]) % 2**begin.size)


def _begin_sets_the_shape(step: Step) -> bool:
    """With the option `offset` the end is a length, unless it is masked."""
    options = step.options
    has_lengths = options.get("offset") and not options["end_mask"] & ~options["begin_mask"]
    return not has_lengths and _bounds_set_the_shape(step)


@operator(
    "STRIDED_SLICE",
    Operand("input", MOVABLE),
    Operand(
        "begin",
        INDEX,
        rank=1,
        static_if=_begin_sets_the_shape,
    ),
    Operand("end", INDEX, rank=1, static_if=_bounds_set_the_shape),
    Operand("strides", INDEX, rank=1, static=True),
    options="StridedSliceOptions",
)
class StridedSlice(Op):
    @classmethod
    def parse(cls, step: Step) -> Slice | MovingSlice:
        data, begin, end, strides = step.operands
        expect_shape(end, "end", begin.shape, "like the begin")
        expect_shape(strides, "strides", begin.shape, "like the begin")
        kinds = _index_kinds(step.options, begin, data)
        locate = partial(_locate, data.shape, kinds, step.options, begin.index)
        if any(s == 0 for s, kind in zip(strides.ints(), kinds, strict=False) if kind == "range"):
            raise bad_value(strides, "strides", "but a stride may not be 0")
        if begin.is_constant and end.is_constant:
            return locate(begin.ints(), end.ints(), strides.ints())
        # Any place will do to learn the shape, so take the one that leaves the most room.
        starts = begin.ints() if begin.is_constant else [-(s < 0) for s in strides.ints()]
        stops = end.ints() if end.is_constant else starts
        return MovingSlice(locate(starts, stops, strides.ints()).shape, locate)


def _index_kinds(options: Mapping[str, Any], begin: Value, data: Value) -> list[str]:
    """What each index does. There is always one ellipsis, at the end if the node has none."""
    if begin.size > _MOST_INDICES:
        message = f"the begin, {begin}, has more than {_MOST_INDICES} indices"
        raise Fault(OPERAND_SHAPE, message, tensor=begin.index)
    by_priority = ("ellipsis", "new_axis", "shrink_axis")
    kinds = [
        next((kind for kind in by_priority if options[f"{kind}_mask"] >> position & 1), "range")
        for position in range(begin.size)
    ]
    if kinds.count("ellipsis") > 1:
        message = (
            f"the option ellipsis_mask is {options['ellipsis_mask']}, but may have one bit set"
        )
        raise Fault(OPTION_VALUE, message)
    if (indexed := kinds.count("range") + kinds.count("shrink_axis")) > data.rank:
        message = f"the begin, {begin}, indexes {indexed} axes of the input {brackets(data.shape)}"
        raise Fault(OPERAND_SHAPE, message, tensor=begin.index)
    return kinds if "ellipsis" in kinds else [*kinds, "ellipsis"]


def _locate(
    full: Shape,
    kinds: list[str],
    options: Mapping[str, Any],
    tensor: int,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
) -> Slice:
    spans: list[range] = []
    shape: list[int] = []
    for position, kind in enumerate(kinds):
        if kind == "new_axis":
            shape.append(1)
            continue
        if kind == "ellipsis":
            skipped = len(full) - kinds.count("range") - kinds.count("shrink_axis")
            shape += (sizes := full[len(spans) : len(spans) + skipped])
            spans += map(range, sizes)
            continue
        size, stride = full[len(spans)], strides[position]
        start = None if options["begin_mask"] >> position & 1 else begin[position]
        if kind == "shrink_axis":
            index = -(stride < 0) if start is None else start
            if not -size <= index < size:
                message = f"it takes element {index} of axis {len(spans)} of {brackets(full)}"
                raise Fault(INDEX_RANGE, message, tensor=tensor)
            spans.append(range(index % size, index % size + 1))
            continue
        stop = None if options["end_mask"] >> position & 1 else end[position]
        if options["offset"] and stop is not None:  # the end is counted from the start
            stop += range(size)[start::stride].start
            stop = stop if stop >= 0 else -size - 1
        spans.append(range(size)[start:stop:stride])
        shape.append(len(spans[-1]))
    return Slice(
        starts=tuple(span.start if span else 0 for span in spans),
        steps=tuple(span.step if len(span) > 1 else 1 for span in spans),
        counts=tuple(map(len, spans)),
        shape=tuple(shape),
    )


@operator(
    "DYNAMIC_UPDATE_SLICE",
    Operand("operand", MOVABLE),
    Operand("update", like=0),
    Operand("start", INDEX, rank=1),
)
@dataclass(frozen=True)
class UpdateSlice(Op):
    """The operand with the update written into it. The start is clamped so that it fits."""

    @classmethod
    def parse(cls, step: Step) -> Self:
        data, update, start = step.operands
        expect_shape(start, "start", (data.rank,), f"for the operand {brackets(data.shape)}")
        if update.rank != data.rank or any(np.greater(update.shape, data.shape)):
            message = f"the update, {update}, does not fit in the operand {brackets(data.shape)}"
            raise Fault(OPERAND_SHAPE, message, tensor=update.index)
        return cls()

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        sizes = step.input(1).shape
        room = np.subtract(step.input().shape, sizes, dtype=np.int64, casting="unsafe")

        def run(data: Array, update: Array, start: Array) -> Array:
            result, corner = data.copy(), np.clip(start, 0, room).tolist()
            result[tuple(slice(i, i + n) for i, n in zip(corner, sizes, strict=True))] = update
            return result

        return run
