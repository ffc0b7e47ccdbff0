"""Operators that choose among overlapping boxes."""

from __future__ import annotations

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
    operator,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import (
    OPERAND_VALUE,
    OPTION_VALUE,
    expect_shape,
    single_int,
)
from litelower_lowering.ops.common.custom_options import CustomOptions
from litelower_lowering.ops.common.heaps import TiedHeap, best_positions
from litelower_lowering.ops.quant.fixed_point import (
    dequantize,
)
from litelower_lowering.ops.searching import descending_order
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, brackets
from litelower_models.graph import Array

_DETECTOR_TYPES = (*FLOAT, "uint8", "int8")


def _overlaps(box: Array, boxes: Array) -> Array:
    """Intersection over union of one box with many, all as [top, left, bottom, right]."""
    area, areas = ((b[..., 2] - b[..., 0]) * (b[..., 3] - b[..., 1]) for b in (box, boxes))
    sides = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0)
    shared = sides[:, 0] * sides[:, 1]
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), np.float32(0))


_SUPPRESSION_OPERANDS = (
    Operand("boxes", FLOAT, rank=2),
    Operand("scores", FLOAT, rank=1),
    Operand("output size", INDEX, rank=0, static=True),
    Operand("overlap threshold", FLOAT, rank=0),
    Operand("score threshold", FLOAT, rank=0),
)


@operator("NON_MAX_SUPPRESSION_V4", *_SUPPRESSION_OPERANDS, outputs=2)
@operator("NON_MAX_SUPPRESSION_V5", *_SUPPRESSION_OPERANDS, Operand("sigma", FLOAT, 0), outputs=3)
@dataclass(frozen=True)
class NonMaxSuppression(Op):
    most: int
    gives_scores: bool

    @classmethod
    def parse(cls, step: Step) -> Self:
        boxes, scores, size, *settings = step.operands
        expect_shape(boxes, "boxes", (boxes.shape[0], 4))
        expect_shape(scores, "scores", boxes.shape[:1], "with one for each box")
        for sigma in settings[2:]:
            if sigma.is_constant:
                _check_sigma(sigma.array, sigma)
        return cls(single_int(size, "output size", 0), gives_scores=len(settings) > 2)

    def infer(self, step: Step) -> Sequence[Result]:
        scores = [Result((self.most,), "float32")] * self.gives_scores
        return [Result((self.most,), "int32"), *scores, Result((), "int32")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(
            corners: Array,
            scores: Array,
            _: Array,
            overlap_threshold: Array,
            score_threshold: Array,
            sigma: Array | None = None,
        ) -> Sequence[Array]:
            if sigma is not None:
                _check_sigma(sigma, step.input(5))
            left = np.flatnonzero(scores > score_threshold)
            boxes = np.sort(corners[left].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
            scores, most, count = scores[left], min(self.most, left.size), 0
            chosen, chosen_scores = np.zeros(self.most, np.int32), np.zeros(self.most, np.float32)
            heap, stays = TiedHeap(), np.ones(left.size, bool)
            for position, score in enumerate(scores.tolist()):
                heap.push((score, position))
            while heap and count < most:
                before, best = heap.take()
                if not stays[best]:
                    continue
                # A chosen box goes back too, and is later suppressed by itself.
                heap.push((score := scores[best].item(), best))
                if score == before:
                    chosen[count], chosen_scores[count] = left[best], score
                    count += 1
                    overlaps = _overlaps(boxes[best], boxes)
                    if sigma:
                        scores = scores * np.exp(np.float32(-0.5 / sigma) * overlaps * overlaps)
                    stays &= ~(overlaps >= overlap_threshold) & (scores > score_threshold)
            return [chosen, *[chosen_scores] * self.gives_scores, np.array(count, np.int32)]

        return run


def negative_sigma(sigma: float, source: Value) -> Fault:
    message = f"the sigma, tensor {source.index}, is {sigma:g}, but may not be negative"
    return Fault(OPERAND_VALUE, message, tensor=source.index)


def _check_sigma(sigma: Array, source: Value) -> None:
    if sigma < 0:
        raise negative_sigma(float(sigma), source)


@operator(
    "TFLite_Detection_PostProcess",
    Operand("box encodings", _DETECTOR_TYPES, rank=3),
    Operand("class scores", _DETECTOR_TYPES, rank=3),
    Operand("anchors", _DETECTOR_TYPES, rank=2),
    outputs=4,
    custom=True,
)
@dataclass(frozen=True)
class DetectionPostProcess(Op):
    """Decodes an SSD's boxes and keeps the best: boxes, classes, scores and their number.

    Places after the last detection hold zeros.
    """

    classes: int
    max_detections: int
    classes_per_detection: int
    detections_per_class: int | None  # None: boxes of all classes suppress one another
    score_threshold: float
    overlap_threshold: float
    scales: tuple[float, ...]  # y, x, height, width

    @classmethod
    def parse(cls, step: Step) -> Self:
        options = CustomOptions(step)

        def count(name: str, default: int | None = None) -> int:
            if (number := options.integer(name, default)) < 1:
                raise Fault(OPTION_VALUE, f"the option {name} is {number}, but must be positive")
            return number

        is_regular = options.flag("use_regular_nms", False)
        op = cls(
            classes=count("num_classes"),
            max_detections=count("max_detections"),
            classes_per_detection=count("max_classes_per_detection"),
            detections_per_class=count("detections_per_class", 100) if is_regular else None,
            score_threshold=options.number("nms_score_threshold", 0.0),
            overlap_threshold=options.number("nms_iou_threshold"),
            scales=tuple(options.number(f"{axis}_scale") for axis in "yxhw"),
        )
        if not 0 < op.overlap_threshold <= 1:
            message = f"the option nms_iou_threshold is {op.overlap_threshold:g}, outside (0, 1]"
            raise Fault(OPTION_VALUE, message)
        if 0 in op.scales:
            raise Fault(OPTION_VALUE, f"the box scales {brackets(op.scales)} may not be 0")
        op._check_inputs(*step.operands)
        return op

    def _check_inputs(self, encodings: Value, scores: Value, anchors: Value) -> None:
        _, count, width = encodings.shape
        expect_shape(encodings, "box encodings", (1, count, max(width, 4)))
        expect_shape(anchors, "anchors", (count, 4), "with one for each box")
        columns = self.classes + (scores.shape[2] > self.classes)
        reason = f"for {self.classes} classes and at most one background"
        expect_shape(scores, "class scores", (1, count, columns), reason)
        for value in (encodings, scores, anchors):
            if value.type != "float32":
                value.per_tensor()

    def infer(self, step: Step) -> Sequence[Result]:
        places = self.max_detections * self.classes_per_detection
        shapes = [(1, places, 4), (1, places), (1, places), (1,)]
        return [Result(shape, "float32") for shape in shapes]

    def describe(self) -> str:
        return f"up to {self.max_detections} detections of {self.classes} classes"

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def run(*inputs: Array) -> Sequence[Array]:
            encodings, scores, anchors = map(dequantize, inputs, step.operands)
            boxes, scores = self._decode(encodings[0], anchors), scores[0, :, -self.classes :]
            choose = self._choose_per_class if self.detections_per_class else self._choose_boxes
            places, rows, classes, count = choose(boxes, scores)
            outputs = [np.zeros(output.shape, np.float32) for output in step.outputs[:3]]
            for output, found in zip(
                outputs, (boxes[rows], classes, scores[rows, classes]), strict=True
            ):
                output[0, places] = found
            return [*outputs, np.array([count], np.float32)]

        return run

    def _decode(self, encodings: Array, anchors: Array) -> Array:
        offsets = encodings[:, :4] / np.array(self.scales, np.float32).astype(np.float64)
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(np.float32)
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def _suppress(self, boxes: Array, scores: Array, most: int) -> Array:
        left = np.flatnonzero(scores >= np.float32(self.score_threshold))
        left = left[descending_order(scores[left])]
        chosen: list[int] = []
        while left.size and len(chosen) < most:
            chosen.append(left[0])
            overlaps = _overlaps(boxes[left[0]], boxes[left[1:]])
            left = left[1:][~(overlaps > np.float32(self.overlap_threshold))]
        return np.array(chosen, np.intp)

    def _choose_boxes(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array, int]:
        rows = self._suppress(boxes, scores.max(axis=1), self.max_detections)
        wanted = min(self.classes_per_detection, self.classes)
        best = [best_positions(each, wanted) for each in scores[rows].tolist()]
        classes = np.array(best, np.intp).reshape(-1, wanted)
        firsts = np.arange(rows.size)[:, None] * self.classes_per_detection
        return firsts + np.arange(classes.shape[1]), rows[:, None], classes, rows.size

    def _choose_per_class(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array, int]:
        most = min(self.detections_per_class or 0, self.max_detections)
        found = [self._suppress(boxes, column, most) for column in scores.T]
        rows, classes = np.concatenate(found), np.arange(self.classes).repeat(list(map(len, found)))
        best = descending_order(scores[rows, classes])[: self.max_detections]
        return np.arange(best.size), rows[best], classes[best], best.size
