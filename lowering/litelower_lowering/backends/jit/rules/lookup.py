"""Nodes that read at computed places: gathers, whose indices are checked, and resizes."""

from __future__ import annotations

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load
from litelower_lowering.backends.jit.ir.views import (
    LOWEST,
    View,
    dense_strides,
    like,
    table,
    temporary,
)
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.scatter import Scatter
from litelower_lowering.backends.jit.rules.base import AWAY, require, rule
from litelower_lowering.backends.jit.rules.embedding import dequantized_rows
from litelower_lowering.backends.jit.rules.indices import (
    checked_positions,
    counting,
    picked_along,
    spread,
)
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering, rounded, zero_point
from litelower_lowering.backends.jit.rules.reductions import COMBINATIONS
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import stray_index, with_size
from litelower_lowering.ops.generating import MatrixDiag, MatrixSetDiag, OneHot
from litelower_lowering.ops.indexing import EmbeddingLookup, Gather, GatherNd, ScatterNd
from litelower_lowering.ops.layout import ReverseSequence
from litelower_lowering.ops.padding import MirrorPad
from litelower_lowering.ops.reduction import Combination, Segments, identity
from litelower_lowering.ops.resize import ResizeBilinear, ResizeNearest
from litelower_models.graph import Array


def _gather_into(b: Lowering, step: Step, data: Value, picked: View, displacement: Expr) -> None:
    shift = zero_point(data) - zero_point(step.output)
    b.add(Elementwise(b.fresh(step.output), load(picked, displacement) + shift))


@rule(Gather, EmbeddingLookup)
def _gather(step: Step, op: Gather | EmbeddingLookup) -> Emit:
    data, indices = step.operands if isinstance(op, Gather) else step.operands[::-1]
    axis, shared = (op.axis, op.batch_dims) if isinstance(op, Gather) else (0, 0)
    if data.type != step.output.type:
        return dequantized_rows(step, indices, data)

    def emit(b: Lowering) -> None:
        view, given = b.view(data), b.view(indices)
        if indices.is_constant and not indices.shape:
            b.bind(step.output, view.at(axis, indices.ints()[0]))
            return
        axes = [*range(shared), *range(axis, axis + indices.rank - shared)]
        positions = checked_positions(b, step, indices, given, data.shape[axis])
        positions = positions.with_views(lambda each: spread(each, axes, step.output.shape))
        picked = picked_along(view, axis, axis + 1, indices.shape[shared:])
        _gather_into(b, step, data, picked, positions * view.strides[axis])

    return emit


@rule(GatherNd)
def _gather_nd(step: Step, op: GatherNd) -> Emit:
    data, indices = step.operands

    def emit(b: Lowering) -> None:
        view, given, displacement = b.view(data), b.view(indices), constant(0, "int32")
        for axis in range(indices.shape[-1]):
            positions = checked_positions(b, step, indices, given.at(-1, axis), data.shape[axis])
            displacement += positions * view.strides[axis]
        axes = range(indices.rank - 1)
        displacement = displacement.with_views(lambda each: spread(each, axes, step.output.shape))
        _gather_into(
            b,
            step,
            data,
            picked_along(view, 0, indices.shape[-1], indices.shape[:-1]),
            displacement,
        )

    return emit


@rule(ReverseSequence)
def _reverse_sequence(step: Step, op: ReverseSequence) -> Emit:
    (data, lengths), axis = step.operands, op.sequence_axis

    def emit(b: Lowering) -> None:
        view, here = b.view(data), counting(data.shape, axis)
        ends = checked_positions(b, step, lengths, b.view(lengths), data.shape[axis] + 1)
        ends = ends.with_views(lambda each: spread(each, [op.batch_axis], data.shape))
        sources = here.apply("slt", ends).select(ends - 1 - here, here)
        picked = picked_along(view, axis, axis + 1, data.shape[axis : axis + 1])
        _gather_into(b, step, data, picked, sources * view.strides[axis])

    return emit


@rule(MatrixDiag, MatrixSetDiag)
def _diagonal(step: Step, op: MatrixDiag | MatrixSetDiag) -> Emit:
    (*matrices, diagonal), output = step.operands, step.output
    shape, rows, columns = output.shape, output.rank - 2, output.rank - 1

    def emit(b: Lowering) -> None:
        across = columns if shape[rows] <= shape[columns] else rows
        on = load(b.view(diagonal).insert(across, shape[across])) + zero_point(diagonal)
        off = b.read(matrices[0], shape) + zero_point(matrices[0]) if matrices else 0
        is_on = counting(shape, rows).apply("eq", counting(shape, columns))
        b.add(Elementwise(b.fresh(output), is_on.select(on, off) - zero_point(output)))

    return emit


def moving_slice(step: Step) -> Emit:
    (data, begin, _), shape = step.operands, step.output.shape

    def emit(b: Lowering) -> None:
        view, displacement = b.view(data), constant(0, "int32")
        for axis, (size, length) in enumerate(zip(data.shape, shape, strict=True)):
            corner = checked_positions(b, step, begin, b.view(begin).at(0, axis), size - length + 1)
            displacement += (
                corner.with_views(lambda each: each.broadcast(shape)) * view.strides[axis]
            )
        _gather_into(b, step, data, view._replace(shape=shape), displacement)

    return emit


def _scatter(b: Lowering, step: Step, slices: Expr, moved: Expr, kind: Combination) -> None:
    """`slices` and `moved` are [slices, length]."""
    whole, shape = b.fresh(step.output), slices.views()[0].shape
    whole.buffer.is_mutable = True
    b.add(Elementwise(whole, slices.like(identity(kind, step.output.dtype))))
    out = View(whole.buffer, shape, (0, 1))
    moved = moved.with_views(lambda view: view.insert(1, shape[1]))
    b.add(Scatter(out, slices, moved, COMBINATIONS[kind]))


@rule(Segments)
def _segments(step: Step, op: Segments) -> Emit:
    data, ids = step.operands[:2]

    def emit(b: Lowering) -> None:
        shape = (ids.size, data.size // ids.size)
        given = load(b.reshape(b.view(ids), shape[:1]))
        b.check(step, given, given.apply("sge", op.count), lambda i: stray_index(i, op.count, ids))
        slices = load(b.reshape(b.view(data), shape))
        # A negative id drops its slice.
        is_kept = given.with_views(lambda view: view.insert(1, shape[1])).apply("sge", 0)
        slices = is_kept.select(slices, identity(op.kind, data.dtype))
        _scatter(b, step, slices, given.clamp(0, op.count - 1).cast("int32") * shape[1], op.kind)

    return emit


@rule(ScatterNd)
def _scatter_nd(step: Step, op: ScatterNd) -> Emit:
    indices, updates, _ = step.operands
    require(updates.type in ("float32", "int32", "int64"), f"it does not add {updates.type} here")

    def emit(b: Lowering) -> None:
        count, depth = indices.size // indices.shape[-1], indices.shape[-1]
        given, moved = b.reshape(b.view(indices), (count, depth)), constant(0, "int32")
        for axis, stride in enumerate(dense_strides(op.shape)[:depth]):
            moved += checked_positions(b, step, indices, given.at(1, axis), op.shape[axis]) * stride
        slices = load(b.reshape(b.view(updates), (count, updates.size // count)))
        _scatter(b, step, slices, moved, "sum")

    return emit


@rule(OneHot)
def _one_hot(step: Step, op: OneHot) -> Emit:
    (indices, _, *choices), output = step.operands, step.output

    def emit(b: Lowering) -> None:
        given = load(b.view(indices).insert(op.axis, op.depth))
        on, off = (
            load(b.view(each).permute(()).broadcast(output.shape))
            + (zero_point(each) - zero_point(output))
            for each in choices
        )
        is_on = given.apply("eq", counting(output.shape, op.axis).cast(given.type))
        b.add(Elementwise(b.fresh(output), is_on.select(on, off)))

    return emit


def _along(view: View, axis: int, sources: Array) -> Expr:
    """`view` with an axis replaced by its elements at `sources`."""
    picked = picked_along(view, axis, axis + 1, sources.shape)
    offsets = table((sources * view.strides[axis]).astype(np.int32))
    return load(picked, load(spread(offsets, [axis], picked.shape)))


def _resample(b: Lowering, view: View, axis: int, sources: Array) -> View:
    if np.array_equal(sources, np.arange(view.shape[axis])):
        return view
    result = like(view.buffer, with_size(view.shape, axis, sources.size), view.order())
    b.add(Elementwise(result, _along(view, axis, sources)))
    return result


@rule(MirrorPad)
def _mirror_pad(step: Step, op: MirrorPad) -> Emit:
    def emit(b: Lowering) -> None:
        view = b.view(step.input())
        for axis, widths in reversed(list(enumerate(op.widths))):
            places = np.arange(view.shape[axis])
            sources = np.pad(places, widths, "symmetric" if op.repeats_edge else "reflect")
            view = _resample(b, view, axis, sources)
        b.bind(step.output, view)

    return emit


@rule(ResizeNearest)
def _resize_nearest(step: Step, op: ResizeNearest) -> Emit:
    def emit(b: Lowering) -> None:
        view = b.view(step.input())
        b.bind(step.output, _resample(b, _resample(b, view, 2, op.sources(1)), 1, op.sources(0)))

    return emit


@rule(ResizeBilinear)
def _resize_bilinear(step: Step, op: ResizeBilinear) -> Emit:
    source, output = step.input(), step.output

    def blend(view: View, axis: int) -> Expr:
        lower, upper, weight = op.sources(axis - 1, source.type)
        shape = with_size(view.shape, axis, weight.size)
        near, far = (load(spread(table(w), [axis], shape)) for w in (1 - weight, weight))
        return _along(view, axis, lower) * near + _along(view, axis, upper) * far

    def emit(b: Lowering) -> None:
        view = b.view(source)
        if op.input_size in (op.size, (1, 1)):
            b.bind(output, view.broadcast(output.shape))
            return
        # Across first, on the few rows of the input; each output row is then two of those.
        across = temporary(with_size(view.shape, 2, op.size[1]))
        result = blend(view, 2)
        if source.type in LOWEST:
            result = (result + zero_point(source)) * AWAY - zero_point(output)
        b.add(Elementwise(across, result))
        # A segmenter's few classes are compared most quickly with a pixel in each lane.
        is_planar = output in b.searched and output.shape[3] <= 2 * b.target.lanes <= op.size[1]
        order = (0, 1, 3, 2) if is_planar else None
        result = blend(b.copy(across, order) if is_planar else across, 1)
        result = rounded(result, output) if source.type in LOWEST else result
        b.add(Elementwise(b.fresh(output, order=order), result))

    return emit
