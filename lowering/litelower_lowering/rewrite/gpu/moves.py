"""Restate the nodes that only move elements about. Results may come back in another shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from litelower_lowering.analysis.export import indices, new_value
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Quant, Value
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.ops.indexing import Gather
from litelower_lowering.ops.joining import Concatenation, Split
from litelower_lowering.ops.padding import MirrorPad, Pad
from litelower_lowering.ops.slicing import Slice
from litelower_lowering.rewrite.gpu.draft import Draft, Inexact, around, merged
from litelower_lowering.targets.gpu.hazards import is_infinite
from litelower_lowering.targets.gpu.rules import HIGHEST_RANK
from litelower_models.format.schema import make_options
from litelower_models.graph import Array, Shape

# From a node's operands, with int64 ones narrowed, to a value for each of its outputs.
Form = Callable[[Draft, Step, Sequence[Value]], Sequence[Value]]

FORMS: dict[str, Form] = {}


def form(*ops: str) -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def _along(draft: Draft, data: Value, axis: int, change: Callable[[Value, int], Value]) -> Value:
    """Change one axis of a tensor of any rank."""
    if data.rank <= HIGHEST_RANK:
        return change(data, axis)
    result = change(draft.view(data, around(data.shape, axis)), 2)
    return draft.declared(result, with_size(data.shape, axis, result.shape[2]))


def cut(draft: Draft, data: Value, spans: Sequence[range]) -> Value:
    """Of a tensor of rank 4 at most, by rising ranges."""
    counts = tuple(map(len, spans))
    if counts == data.shape:
        return data
    if draft.is_stored(data):
        return draft.constant(data.array[np.ix_(*spans)], data)
    starts = indices([span.start for span in spans])
    if all(span.step == 1 or len(span) == 1 for span in spans):
        return draft.node("SLICE", (data, starts, indices(counts)), counts, data)
    ends, steps = indices([s[-1] + 1 for s in spans]), indices([s.step for s in spans])
    options = make_options("StridedSliceOptions")
    return draft.node("STRIDED_SLICE", (data, starts, ends, steps), counts, data, options)


def take(draft: Draft, data: Value, axis: int, positions: Value | Array | range) -> Value:
    """Pick along one axis by a list: a slice where that does, and else a GATHER."""
    if not isinstance(positions, Value):
        picks = np.asarray(positions).ravel()
        stride = int(picks[1] - picks[0]) if picks.size > 1 else 1
        if stride > 0 and (np.diff(picks) == stride).all():
            span = range(int(picks[0]), int(picks[-1]) + 1, stride)
            if len(span) == data.shape[axis]:
                return data

            def sliced(part: Value, at: int) -> Value:
                spans = [span if i == at else range(size) for i, size in enumerate(part.shape)]
                return cut(draft, part, spans)

            return _along(draft, data, axis, sliced)
        positions = indices(picks)
    listed = draft.view(positions, (positions.size,))

    def gather(part: Value, at: int) -> Value:
        shape, options = (
            with_size(part.shape, at, listed.size),
            make_options("GatherOptions", axis=at),
        )
        return draft.node("GATHER", (part, listed), shape, part, options)

    return _along(draft, data, axis, gather)


def permute(draft: Draft, data: Value, order: Sequence[int]) -> Value:
    """Axes that stay together move as one. If over four are left, each step moves one of them."""
    kept = [axis for axis in order if data.shape[axis] != 1]
    places = {axis: place for place, axis in enumerate(sorted(kept))}
    groups = [[axis] for axis in kept[:1]]
    for before, axis in pairwise(kept):
        groups += [] if places[axis] == places[before] + 1 else [[]]
        groups[-1].append(axis)
    shape, current, result = data.shape, sorted(groups), data

    def transpose(parts: Sequence[Sequence[int]], moves: Sequence[int]) -> Value:
        source = draft.view(result, merged(shape, parts))
        extra = HIGHEST_RANK - len(parts)
        full = [*range(extra), *(extra + move for move in moves)]
        sizes = [source.shape[axis] for axis in full]
        return draft.node("TRANSPOSE", (source, indices(full)), sizes, data)

    if 1 < len(groups) <= HIGHEST_RANK:
        result = transpose(current, [current.index(group) for group in groups])
    for place, group in enumerate(groups if len(groups) > HIGHEST_RANK else ()):
        if (at := current.index(group)) != place:
            blocks = (current[:place], current[place:at], [group], current[at + 1 :])
            result = transpose([[a for g in block for a in g] for block in blocks], (0, 2, 1, 3))
            current.insert(place, current.pop(at))
    return draft.declared(result, tuple(shape[axis] for axis in order))


def spread(draft: Draft, data: Value, shape: Shape) -> Value:
    """Broadcast a value."""
    data = draft.declared(data, (1,) * (len(shape) - data.rank) + data.shape)
    if draft.is_stored(data):
        return draft.constant(np.broadcast_to(data.array, shape), data)
    return _tile(
        draft, data, [whole // size for whole, size in zip(shape, data.shape, strict=True)]
    )


def _tile(draft: Draft, data: Value, times: Sequence[int]) -> Value:
    if data.rank <= HIGHEST_RANK and data.type != "bool" and math.prod(times) > 1:
        shape = [size * count for size, count in zip(data.shape, times, strict=True)]
        return draft.node("TILE", (data, indices(times)), shape, data)
    for axis, count in enumerate(times):
        data = take(draft, data, axis, np.tile(np.arange(data.shape[axis]), count))
    return data


def _framed(draft: Draft, data: Value, widths: Sequence[Sequence[int]], fill: float) -> Value:
    """Pad by joining stored borders to it."""
    for axis, side in enumerate(widths):
        if any(side):
            whole = with_size(data.shape, axis, data.shape[axis] + sum(side))
            before, after = (
                [draft.constant(np.full(around(whole, axis, width), fill), data)] * bool(width)
                for width in side
            )
            parts = [*before, draft.view(data, around(data.shape, axis)), *after]
            options = make_options("ConcatenationOptions", axis=2)
            joined = draft.node("CONCATENATION", parts, around(whole, axis), data, options)
            data = draft.declared(joined, whole)
    return data


def pad(draft: Draft, data: Value, widths: Sequence[Sequence[int]], *fill: Value) -> Value:
    """The first axis is left alone, as the GPU takes it for the batch."""

    def padded(part: Value, sides: Sequence[Sequence[int]]) -> Value:
        shape = [size + sum(side) for size, side in zip(part.shape, sides, strict=True)]
        return draft.node("PADV2" if fill else "PAD", (part, indices(sides), *fill), shape, part)

    whole = tuple(size + sum(side) for size, side in zip(data.shape, widths, strict=True))
    if whole == data.shape:
        return data
    if fill and draft.is_stored(fill[0]) and is_infinite(fill[0]):
        return _framed(draft, data, widths, fill[0].array.item())
    if data.rank < HIGHEST_RANK:
        extra = HIGHEST_RANK - data.rank
        result = padded(draft.view(data, (1,) * extra + data.shape), [(0, 0)] * extra + [*widths])
        return draft.declared(result, whole)
    if data.rank == HIGHEST_RANK and not any(widths[0]):
        return padded(data, widths)
    for axis, side in enumerate(widths):
        if any(side):
            sides = [(0, 0), (0, 0), side, (0, 0)]
            result = padded(draft.view(data, around(data.shape, axis)), sides)
            data = draft.declared(result, with_size(data.shape, axis, whole[axis]))
    return data


@form("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
def _same_elements(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    return operands[:1]


@form("TRANSPOSE")
def _transpose(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    data = operands[0]
    return [permute(draft, data, [axis % data.rank for axis in step.input(1).ints()])]


@form("SLICE", "STRIDED_SLICE")
def _slice(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    op, data = step.op, operands[0]
    if not isinstance(op, Slice):
        raise Inexact
    spans = [
        range(start, start + stride * count, stride)
        for start, stride, count in zip(op.starts, op.steps, op.counts, strict=True)
    ]
    if data.rank <= HIGHEST_RANK and all(span.step > 0 for span in spans):
        return [cut(draft, data, spans)]
    for axis, span in enumerate(spans):
        data = take(draft, data, axis, span)
    return [data]


@form("REVERSE_V2")
def _reverse(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    data = operands[0]
    if not draft.is_stored(step.input(1)):
        raise Inexact
    for axis in {axis % data.rank for axis in step.input(1).ints()}:
        data = take(draft, data, axis, range(data.shape[axis])[::-1])
    return [data]


@form("SPLIT", "SPLIT_V", "UNPACK")
def _split(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    op = step.op
    assert isinstance(op, Split)
    data = draft.view(operands[op.source], around(operands[op.source].shape, op.axis))
    ends = pairwise(accumulate(op.sizes, initial=0))
    return [take(draft, data, 2, range(start, end)) for start, end in ends]


@form("CONCATENATION", "PACK")
def _concatenation(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    op = step.op
    assert isinstance(op, Concatenation)
    if op.rescaled or step.options.get("fused_activation_function"):
        raise Inexact
    parts = [
        draft.view(value, around(op.shape, op.axis, size))
        for value, size in zip(operands, op.sizes, strict=True)
    ]
    shape, like = around(op.shape, op.axis, sum(op.sizes)), result_like(step)
    options = make_options("ConcatenationOptions", axis=2)
    return parts if len(parts) == 1 else [draft.node("CONCATENATION", parts, shape, like, options)]


@form("BROADCAST_TO")
def _broadcast(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    return [spread(draft, operands[0], step.output.shape)]


@form("TILE")
def _tiles(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    return [_tile(draft, operands[0], step.input(1).ints())]


@form("PAD", "PADV2")
def _padding(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    assert isinstance(step.op, Pad)
    return [pad(draft, operands[0], step.op.widths, *operands[2:])]


@form("MIRROR_PAD")
def _mirror(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    op, data = step.op, operands[0]
    assert isinstance(op, MirrorPad)
    for axis, side in enumerate(op.widths):
        positions = np.arange(data.shape[axis])
        picks = np.pad(positions, side, "symmetric") if op.repeats_edge else None
        data = take(
            draft, data, axis, np.pad(positions, side, "reflect") if picks is None else picks
        )
    return [data]


@form("SPACE_TO_BATCH_ND")
def _space_to_batch(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    blocks, widths = step.input(1).ints(), step.input(2).array.tolist()
    rest = operands[0].rank - 1 - len(blocks)
    data = pad(draft, operands[0], [(0, 0), *widths, *[(0, 0)] * rest])
    sizes = (
        n
        for size, block in zip(data.shape[1:], blocks, strict=False)
        for n in (size // block, block)
    )
    split = draft.declared(data, (data.shape[0], *sizes, math.prod(data.shape[1 + len(blocks) :])))
    last = split.rank - 1
    return [permute(draft, split, [*range(2, last, 2), 0, *range(1, last, 2), last])]


@form("BATCH_TO_SPACE_ND")
def _batch_to_space(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    data, blocks, whole = operands[0], step.input(1).ints(), step.output.shape
    count = len(blocks)
    sizes, depth = data.shape[1 : 1 + count], math.prod(data.shape[1 + count :])
    split = draft.declared(data, (*blocks, whole[0], *sizes, depth))
    pairs = (axis for i in range(count) for axis in (count + 1 + i, i))
    result = permute(draft, split, [count, *pairs, split.rank - 1])
    grown = (size * block for size, block in zip(sizes, blocks, strict=True))
    result = draft.declared(result, (whole[0], *grown, depth))
    for axis, (start, _) in enumerate(step.input(2).array.tolist(), 1):
        result = take(draft, result, axis, range(start, start + whole[axis]))
    return [result]


def _pick(draft: Draft, data: Value, axis: int, positions: Value) -> Value:
    return take(draft, data, axis, positions.array if draft.is_stored(positions) else positions)


def _offset(draft: Draft, positions: Value, offsets: Array) -> Value:
    """Their sum, with both broadcast."""
    if draft.is_stored(positions):
        return indices(positions.array + offsets)
    shape = np.broadcast_shapes(positions.shape, offsets.shape)
    inputs = [spread(draft, each, shape) for each in (positions, indices(offsets))]
    return draft.node("ADD", inputs, shape, positions, make_options("AddOptions"))


@form("GATHER")
def _gather(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    op, (data, positions) = step.op, operands
    assert isinstance(op, Gather)
    if positions.type != "int32":
        stored = draft.is_stored(positions)
        like = new_value((), "int32")
        flat = draft.view(positions, (positions.size,))
        positions = indices(flat.array) if stored else draft.node("CAST", [flat], flat.shape, like)
    if not op.batch_dims:
        return [_pick(draft, data, op.axis, positions)]
    # Each batch's rows follow the last one's, so an offset turns its indices into the list's.
    batch, size = math.prod(data.shape[: op.batch_dims]), data.shape[op.axis]
    outer = math.prod(data.shape[op.batch_dims : op.axis])
    offsets = np.arange(batch * outer).reshape(1, batch, outer, 1) * size
    positions = draft.view(positions, (1, batch, 1, positions.size // batch))
    positions = _offset(draft, positions, offsets)
    rows = draft.view(data, (1, 1, batch * outer * size, math.prod(data.shape[op.axis + 1 :])))
    return [_pick(draft, rows, 2, positions)]


@form("EMBEDDING_LOOKUP")
def _lookup(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """The GPU expands only a matrix with a scale for each row, so each block becomes a row."""
    positions, table = operands
    if table.type == step.output.type:
        return [_pick(draft, table, 0, positions)]
    if not (quant := table.quant) or not draft.is_stored(table):
        raise Inexact
    width = quant.block or table.size // table.shape[0]
    count, parts = table.size // width, table.size // width // table.shape[0]
    scales, points = (np.resize(each, count) for each in (quant.scales, quant.zero_points))
    rows = new_value(
        (count, width), table.type, Quant(scales, points, 0), lambda: table.array.reshape(-1, width)
    )
    if parts > 1:
        firsts = draft.view(positions, (1, 1, positions.size, 1))
        if draft.is_stored(firsts):
            firsts = indices(firsts.array * parts)
        else:
            terms = (firsts, indices(parts))
            firsts = draft.node("MUL", terms, firsts.shape, firsts, make_options("MulOptions"))
        positions = _offset(draft, firsts, np.arange(parts).reshape(1, 1, 1, parts))
    inputs = (draft.view(positions, (positions.size,)), rows)
    return [draft.node(step.name, inputs, (positions.size, width), step.output)]


@form("GATHER_ND")
def _gather_nd(draft: Draft, step: Step, operands: Sequence[Value]) -> Sequence[Value]:
    """The addressed axes become one, and each set of coordinates one index."""
    data, coordinates = operands
    count = coordinates.shape[-1]
    strides = [math.prod(data.shape[axis + 1 : count]) for axis in range(count)]
    if draft.is_stored(coordinates):
        positions = indices(coordinates.array.reshape(-1, count) @ np.array(strides))
        if np.array_equal(positions.array, np.arange(math.prod(data.shape[:count]))):
            return [data]
    elif count == 1:
        positions = coordinates
    else:
        table = draft.view(coordinates, (1, 1, coordinates.size // count, count))
        inputs = (table, indices([[[strides]]]))
        terms = draft.node("MUL", inputs, table.shape, table, make_options("MulOptions"))
        options = make_options("ReducerOptions", keep_dims=True)
        positions = draft.node("SUM", (terms, indices([3])), (*table.shape[:3], 1), table, options)
    rows = (1, 1, math.prod(data.shape[:count]), math.prod(data.shape[count:]))
    return [_pick(draft, draft.view(data, rows), 2, positions)]


def result_like(step: Step) -> Value:
    """The type and the scale of the node's result on the GPU."""
    return new_value((), "int32") if step.output.type == "int64" else step.output
