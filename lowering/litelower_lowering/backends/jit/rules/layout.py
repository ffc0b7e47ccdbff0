"""Nodes that move elements. Most only make a view; fusion removes many of the other copies."""

from __future__ import annotations

import math
from itertools import accumulate

from litelower_lowering.backends.jit.ir.expressions import load
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.rules.base import AWAY, require, rule, scale
from litelower_lowering.backends.jit.rules.lookup import moving_slice
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering, rounded, zero_point
from litelower_lowering.ir.definition import Op
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.ops.generating import Fill
from litelower_lowering.ops.joining import Concatenation, Split
from litelower_lowering.ops.layout import Regroup, Tile, Transpose
from litelower_lowering.ops.padding import Dilate, Pad, padded_shape
from litelower_lowering.ops.reshape import Reinterpret
from litelower_lowering.ops.slicing import MovingSlice, Slice


@rule(Reinterpret, takes=("complex64", "empty"))
def _reshape(step: Step, op: Reinterpret) -> Emit:
    def emit(b: Lowering) -> None:
        view, widths = b.lazy(step.input())
        b.bind(step.output, b.view(step.input()) if widths else view)

    return emit


@rule(Transpose)
def _transpose(step: Step, op: Transpose) -> Emit:
    def emit(b: Lowering) -> None:
        view, widths = b.padded(step.input())
        b.bind(step.output, view.permute(op.perm), widths and tuple(widths[a] for a in op.perm))

    return emit


@rule(Slice, "SLICE", "STRIDED_SLICE", "REVERSE_V2")
def _slice(step: Step, op: Op) -> Emit:
    if isinstance(op, MovingSlice) and step.name == "SLICE":
        return moving_slice(step)
    require(isinstance(op, Slice), "it takes slices whose place is constant")
    assert isinstance(op, Slice)

    def emit(b: Lowering) -> None:
        view = b.view(step.input())
        for axis, span in enumerate(zip(op.starts, op.counts, op.steps, strict=True)):
            view = view.slice(axis, *span)
        b.bind(step.output, view)

    return emit


@rule(Split)
def _split(step: Step, op: Split) -> Emit:
    def emit(b: Lowering) -> None:
        view = b.view(step.input(op.source))
        starts = accumulate(op.sizes, initial=0)
        for output, start, size in zip(step.outputs, starts, op.sizes, strict=False):
            b.bind(output, view.slice(op.axis, start, size))

    return emit


@rule(Concatenation, takes=("empty",))
def _concatenation(step: Step, op: Concatenation) -> Emit:
    output = step.output

    def emit(b: Lowering) -> None:
        starts = accumulate(op.sizes, initial=0)
        parts = [
            (i, start, b.reshape(b.view(step.input(i)), with_size(op.shape, op.axis, size)))
            for i, (start, size) in enumerate(zip(starts, op.sizes, strict=False))
            if size
        ]
        widest = max((view for *_, view in parts), key=lambda view: view.size)
        is_laid_out = widest.shape[op.axis] > 1 and widest.buffer.kind != "constant"
        whole = b.fresh(output, op.shape, widest.order() if is_laid_out else None)
        for position, start, view in parts:
            place = whole.slice(op.axis, start, view.shape[op.axis])
            if position in op.rescaled:
                factor = AWAY * scale(step.input(position)) / scale(output)
                b.add(Elementwise(place, rounded(load(view) * factor, output)))
            else:
                b.assign(place, view)

    return emit


@rule(Pad)
def _pad(step: Step, op: Pad) -> Emit:
    source, fill = step.input(), step.inputs[2]

    def emit(b: Lowering) -> None:
        view = b.view(source)
        if fill is None and op.zero == zero_point(source):
            b.bind(step.output, view, op.widths)
        elif fill is None:
            zero = b.read(source, source.shape).like(op.zero - zero_point(source))
            b.bind(step.output, b.pad(view, op.widths, zero))
        else:
            one = b.read(fill, fill.shape).with_views(lambda each: each.permute(()))
            b.bind(
                step.output, b.pad(view, op.widths, one + (zero_point(fill) - zero_point(source)))
            )

    return emit


@rule(Fill)
def _fill(step: Step, op: Fill) -> Emit:
    return lambda b: b.bind(step.output, b.view(step.input(1)).permute(()).broadcast(op.shape))


@rule(Dilate)
def _dilate(step: Step, op: Dilate) -> Emit:
    def emit(b: Lowering) -> None:
        grid = whole = b.fresh(step.output)
        whole.buffer.is_mutable = True
        b.assign(whole, b.view(step.input(2)).permute(()).broadcast(whole.shape))
        for axis, (count, gap) in enumerate(zip(step.input().shape, op.dilations, strict=True)):
            grid = grid.slice(axis, 0, count, gap)
        b.assign(grid, b.view(step.input()))

    return emit


@rule(Tile)
def _tile(step: Step, op: Tile) -> Emit:
    def emit(b: Lowering) -> None:
        view = b.view(step.input()).broadcast(op.view)
        for axis, count in enumerate(op.multiples):
            view = view.insert(2 * axis, count)
        b.bind(step.output, view)

    return emit


@rule(Regroup)
def _regroup(step: Step, op: Regroup) -> Emit:
    def emit(b: Lowering) -> None:
        view = b.view(step.input())
        view = b.pad(view, op.widths) if any(map(any, op.widths)) else view
        view = b.reshape(view, op.view).permute(op.perm)
        if view.size != math.prod(op.shape):
            view = b.reshape(view, padded_shape(op.shape, op.crops))
            for axis, ((start, _), size) in enumerate(zip(op.crops, op.shape, strict=True)):
                view = view.slice(axis, start, size)
        b.bind(step.output, view)

    return emit
