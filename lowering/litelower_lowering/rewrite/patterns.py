"""Fold what is known, and restate nodes in the forms that stock XNNPACK takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from litelower_lowering.analysis.export import Spec, canonical, indices, new_value, reshape
from litelower_lowering.backends.xnnpack.rewrites import rewrite
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.ops.resize import ResizeNearest
from litelower_lowering.ops.slicing import Slice
from litelower_lowering.rewrite.editing import Editor
from litelower_lowering.rewrite.repairs import reshape_to
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_lowering.targets.gpu.operators import BINARY
from litelower_lowering.targets.xnnpack.hazards import hazard
from litelower_lowering.targets.xnnpack.rules import MOST_CONCATENATED, declined
from litelower_models.format.schema import make_options
from litelower_models.graph import Array, Shape

_SMALL_BYTES = 2**12
_HIGHEST_PRELU_RANK = 4
_HIGHEST_BROADCAST_RANK = 4  # that every kernel has
_BROADCASTING = frozenset(BINARY) - {"ADD_N", "ATAN2", "STABLEHLO_SHIFT_LEFT"}


def fold(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """Unless that would store expanded weights or a large generated constant."""
    if step.verdict != "folded" or not step.outputs or step.name in ("DEQUANTIZE", "DENSIFY"):
        return
    if any(
        not known.is_fixed(value)
        or not value.size
        or value.type == "resource"
        or step.name == "VAR_HANDLE"
        or value in editor.graph.outputs
        for value in step.outputs
    ):
        return
    stored = [v for v in step.operands if editor.is_stored(v) and not v.tensor.sparsity]
    made, read = (sum(value.nbytes for value in values) for values in (step.outputs, stored))
    is_arithmetic = all(value.type in ("int32", "int64", "bool") for value in step.outputs)
    is_plain = len(stored) == len(step.operands)
    if made <= (read if is_plain else 0) or (made <= _SMALL_BYTES and (is_plain or is_arithmetic)):
        editor.fold(step)


def select_as_prelu(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """where(x > 0, x, x * slope), as exporters from PyTorch write it."""
    if step.name not in ("SELECT", "SELECT_V2") or step.verdict != "ready":
        return
    condition, data, scaled = step.operands
    test = editor.writers.get(condition)
    if test and test.name in ("LESS", "LESS_EQUAL"):
        data, scaled = scaled, data
    elif not test or test.name not in ("GREATER", "GREATER_EQUAL"):
        return
    product = editor.writers.get(scaled)
    if not product or product.name != "MUL" or product.options["fused_activation_function"]:
        return
    zero, slope = test.input(1), product.input(int(product.input() is data))
    if (
        test.input() is data
        and data in product.operands
        and data.type == "float32"
        and data.rank <= _HIGHEST_PRELU_RANK
        and data.shape == condition.shape == scaled.shape
        and known.is_fixed(slope)
        and known.is_fixed(zero)
        and not zero.array.any()
    ):
        message = f"became PRELU, with node {test.index} {test.name} and node {product.index} MUL"
        editor.replace(step, [Spec("PRELU", (data, slope), step.outputs)], "rewrite", message)


def gather_as_reshape(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """Constant indices that pick every element in order, as exporters from PyTorch write them."""
    if step.name not in ("GATHER", "GATHER_ND") or step.verdict != "ready":
        return
    data, positions = step.operands
    if not known.is_fixed(positions) or not known.is_settled(step) or data.type == "string":
        return
    if not data.size or data.size != step.output.size:
        return
    every: Array
    if step.name == "GATHER_ND":
        every = np.argwhere(np.ones(data.shape[: positions.shape[-1]], bool))
    else:
        every = np.arange(data.shape[step.options["axis"]])
    if np.array_equal(every.ravel(), positions.array.ravel()):
        message = "became RESHAPE, as it picks every element in order"
        editor.replace(step, [reshape(data, step.output)], "rewrite", message)


def drop_broadcast(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """Arithmetic broadcasts by itself, so it can read past a BROADCAST_TO."""
    if step.name not in _BROADCASTING or step.verdict != "ready" or not known.is_settled(step):
        return
    if step.output.rank > _HIGHEST_BROADCAST_RANK:
        return
    operands, skipped = list(step.operands), []
    for position, value in enumerate(step.operands):
        writer = editor.writers.get(value)
        if writer is None or writer.name != "BROADCAST_TO" or editor.is_stored(value):
            continue
        source, other = writer.input(), operands[1 - position]
        is_enough = np.broadcast_shapes(source.shape, other.shape) == step.output.shape
        # A computed scalar, or the same tensor twice, would cost the node its place on the GPU.
        is_plain = source is not other and (source.rank or source.is_constant)
        if is_enough and is_plain and known.is_settled(writer):
            operands[position] = source
            skipped.append(writer.index)
    if skipped:
        message = (
            f"broadcasts by itself, without node {' and '.join(map(str, skipped))} BROADCAST_TO"
        )
        editor.replace(step, [replace(canonical(step), inputs=tuple(operands))], "rewrite", message)


def rewrite_for_xnnpack(editor: Editor, step: Step, known: ShapeInvariants) -> None:
    """Only where XNNPACK leaves the node as it stands, and takes all that replaces it."""
    node = step.node
    if step.verdict != "ready" or step.state or step.bodies or node.is_custom:
        return
    inputs = step.inputs[: len(node.inputs)]
    if not declined(Spec(node.op, inputs, step.outputs, node.options, version=node.version)):
        return
    for specs in _restatements(step, known):
        expands = any(
            value.index < 0 and value.is_constant and value.rank > 1 and value.type == "float32"
            for spec in specs
            for value in spec.operands
        )
        if specs and not expands and all(_is_taken(spec, editor) for spec in specs):
            names = " and ".join(dict.fromkeys(spec.op for spec in specs))
            message = "restated for XNNPACK" if names == step.name else f"became {names}"
            editor.replace(step, specs, "rewrite", message)
            return


def _is_taken(spec: Spec, editor: Editor) -> bool:
    return not declined(spec) and not hazard(spec, editor.producers)


def _restatements(step: Step, known: ShapeInvariants) -> list[list[Spec]]:
    if known.is_settled(step):
        longer = _LONGER_FORMS.get(type(step.op))
        return [rewrite(step), longer(step) if longer else []]
    return [open_reshape(step, known)]


def open_reshape(step: Step, known: ShapeInvariants) -> list[Spec]:
    """SQUEEZE or EXPAND_DIMS of a tensor with one open dimension, which RESHAPE can solve."""
    target = known.shape(step.output) if step.name in ("SQUEEZE", "EXPAND_DIMS") else None
    if target and target.count(-1) == 1 and all(map(known.is_fixed, step.operands[1:])):
        return [reshape_to(step.input(), target, step.output)]
    return []


def _like(value: Value, shape: Shape) -> Value:
    return new_value(shape, value.type, value.quant)


def _strides_as_axes(step: Step) -> list[Spec]:
    """Every nth element is one column of the axis folded into rows of n."""
    op, data = step.op, step.input()
    assert isinstance(op, Slice)
    folded, starts, counts = list[int](), list[int](), list[int]()
    for size, start, stride, count in zip(data.shape, op.starts, op.steps, op.counts, strict=True):
        if stride == 1 or count == 1:
            folded, starts, counts = [*folded, size], [*starts, start], [*counts, count]
        elif stride > 1 and size % stride == 0:
            folded += [size // stride, stride]
            starts += divmod(start, stride)
            counts += [count, 1]
        else:
            return []
    rows, column = _like(data, tuple(folded)), _like(step.output, tuple(counts))
    cut = Spec("SLICE", (rows, indices(starts), indices(counts)), (column,))
    return [reshape(data, rows), cut, reshape(column, step.output)]


def _repeats_as_concatenations(step: Step) -> list[Spec]:
    """Enlarging by a whole factor joins each pixel, and then each row, with copies of itself."""
    op, data = step.op, step.input()
    assert isinstance(op, ResizeNearest)
    specs: list[Spec] = []
    for axis in (2, 1):
        size = data.shape[axis]
        factor = op.size[axis - 1] // max(size, 1)
        is_repeat = np.array_equal(op.sources(axis - 1), np.arange(size).repeat(factor))
        if not is_repeat or factor > MOST_CONCATENATED or not data.size:
            return []
        if factor > 1:
            # The last axis of `source` is one pixel for columns, and one whole row for rows.
            leading = data.shape[: axis + 1]
            source = (
                data if axis == 2 else _like(data, (*leading, data.size // int(np.prod(leading))))
            )
            specs += [] if source is data else [reshape(data, source)]
            joined = _like(data, (*leading, source.shape[-1] * factor))
            options = make_options("ConcatenationOptions", axis=axis + 1)
            specs.append(Spec("CONCATENATION", (source,) * factor, (joined,), options))
            data = _like(data, with_size(data.shape, axis, size * factor))
            specs.append(reshape(joined, data))
    return [*specs[:-1], reshape(specs[-1].input() if specs else data, step.output)]


_LONGER_FORMS: dict[type, Callable[[Step], list[Spec]]] = {
    Slice: _strides_as_axes,
    ResizeNearest: _repeats_as_concatenations,
}
