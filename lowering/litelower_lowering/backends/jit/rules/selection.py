"""Nodes that choose the best elements or boxes."""

from __future__ import annotations

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, load, produced
from litelower_lowering.backends.jit.ir.views import dense, temporary
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.reduction import Reduction
from litelower_lowering.backends.jit.kernels.selection import Detection, Largest, Suppression
from litelower_lowering.backends.jit.rules.base import require, rule, scale
from litelower_lowering.backends.jit.rules.indices import picked_along
from litelower_lowering.backends.jit.rules.lowering import (
    Emit,
    Lowering,
    buffer_for,
    zero_point,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.detection import (
    DetectionPostProcess,
    NonMaxSuppression,
    negative_sigma,
)
from litelower_lowering.ops.searching import TopK


@rule(TopK)
def _top_k(step: Step, op: TopK) -> Emit:
    data, (values, indices) = step.input(), step.outputs
    require(data.type not in ("bool", "int64"), f"it does not rank {data.type}")

    def emit(b: Lowering) -> None:
        rows = b.reshape(b.view(data), (data.size // data.shape[-1], data.shape[-1]))
        b.add(kernel := Largest([rows], op.k).with_rows(rows.shape[0]))
        positions = kernel.out.slice(1, 0, op.k)
        found = load(picked_along(rows, 1, 2, (op.k,)), load(positions) * rows.strides[1])
        shift = zero_point(data) - zero_point(values)
        b.add(Elementwise(b.fresh(values, positions.shape), found + shift))
        numbers = load(positions).cast(buffer_for(indices).type) - zero_point(indices)
        b.add(Elementwise(b.fresh(indices, positions.shape), numbers))

    return emit


@rule(NonMaxSuppression)
def _suppression(step: Step, op: NonMaxSuppression) -> Emit:
    boxes, scores, _, *settings = step.operands
    if op.gives_scores and settings[2].is_constant and not settings[2].array:
        del settings[2]

    def emit(b: Lowering) -> None:
        numbers = [b.view(value).insert(0) for value in settings]
        if numbers[2:] and not settings[2].is_constant:
            b.check(
                step,
                Expr("bits", "int32", (load(numbers[2]),)),
                load(numbers[2]).apply("slt", 0),
                lambda bits: negative_sigma(float(np.int32(bits).view(np.float32)), settings[2]),
            )
        b.add(kernel := Suppression([b.view(boxes), b.view(scores), *numbers], op.most).with_rows())
        results = kernel.out.at(0, 0)
        b.bind(step.outputs[0], results.slice(0, 0, op.most))
        b.bind(step.outputs[-1], results.at(0, 2 * op.most))
        if op.gives_scores:
            bits = load(results.slice(0, op.most, op.most))
            b.compute(step.outputs[1], Expr("bits", "float32", (bits,)))

    return emit


@rule(DetectionPostProcess)
def _detection(step: Step, op: DetectionPostProcess) -> Emit:
    def emit(b: Lowering) -> None:
        encodings, scores = (b.view(value).at(0, 0) for value in step.operands[:2])
        count, columns = scores.shape
        scores = scores.slice(1, columns - op.classes, op.classes)
        if op.detections_per_class:
            line = dense(b.copy(scores.permute((1, 0))).buffer, (scores.size,))
        else:
            line = temporary((count,))
            b.add(Reduction(line, produced(), load(scores), 1, "max"))
        sources = [encodings, scores, b.view(step.input(2)), line]
        b.add(kernel := Detection(sources, op, tuple(map(scale, step.operands))).with_rows())
        start = 0
        for output in step.outputs:
            b.bind(output, kernel.out.slice(1, start, output.size))
            start += output.size

    return emit
