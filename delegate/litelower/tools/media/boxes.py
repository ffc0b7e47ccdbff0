"""Find a detector's boxes among its outputs, by its last operator or by its metadata."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from litelower.tools.media.encoding import to_real
from litelower.tools.media.origins import Origins
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.detection import DetectionPostProcess
from litelower_models.format.metadata import BoxFormat, Metadata
from litelower_models.graph import Array

_OPERATORS_FORMAT = BoxFormat(order=(1, 0, 3, 2))
# What the metadata of a detector calls its other outputs.
_NAMES = ("categor(y|ies)|class(es)?", "scores?", "num(ber of |_)detections")


@dataclass(frozen=True)
class Detector:
    """Positions among the model's outputs."""

    boxes: int
    classes: int
    scores: int
    count: int | None
    class_count: int | None
    values: Sequence[Value]
    format: BoxFormat = _OPERATORS_FORMAT
    size: tuple[int, int] = (1, 1)  # the width and height that its numbers count up to

    def read(self, outputs: Sequence[Array]) -> Iterator[tuple[int, float, tuple[float, ...]]]:
        """Each class, score and box, the best first. A box is top, left, bottom and right."""

        def real(position: int) -> Array:
            return to_real(outputs[position], self.values[position]).ravel()

        scores = real(self.scores)
        if self.count is not None:
            scores = scores[np.arange(scores.size) < np.rint(real(self.count)[:1].sum())]
        numbers = real(self.boxes).reshape(-1, 4)[:, self.format.order]
        first, second = (half / self.size for half in np.hsplit(numbers, 2))
        if self.format.kind == "center":
            first = first - second / 2
        if self.format.kind != "boundaries":
            second = first + second
        boxes, classes = np.hstack([first[:, ::-1], second[:, ::-1]]), real(self.classes)
        for place in np.argsort(-scores, kind="stable"):
            if np.isfinite(classes[place]):
                yield round(classes[place]), float(scores[place]), tuple(boxes[place].tolist())


def find_detector(graph: Graph, metadata: Metadata, origins: Origins) -> Detector | None:
    positions = {origins.of(value)[1]: position for position, value in enumerate(graph.outputs)}
    for step in graph.steps:
        if isinstance(step.op, DetectionPostProcess) and positions.keys() >= {*step.outputs[:3]}:
            boxes, classes, scores = (positions[value] for value in step.outputs[:3])
            count = positions.get(step.outputs[3])
            return Detector(boxes, classes, scores, count, step.op.classes, graph.outputs)
    return _described(graph, metadata)


def _described(graph: Graph, metadata: Metadata) -> Detector | None:
    outputs = {i: each for i, each in metadata.outputs.items() if i < len(graph.outputs)}
    boxes, form = next(((i, each.box) for i, each in outputs.items() if each.box), (0, None))
    classes, scores, count = (
        next((i for i, each in outputs.items() if re.fullmatch(name, each.name, re.I)), None)
        for name in _NAMES
    )
    if form is None or classes is None or scores is None:
        return None
    sizes = [graph.outputs[position].size for position in (boxes, classes, scores)]
    if not sizes[0] == 4 * sizes[1] == 4 * sizes[2]:  # as when it has a score for each class
        return None
    size = (1, 1)
    if form.is_in_pixels:
        from litelower.tools.media.pictures import picture_size

        if not (given := picture_size(graph.inputs)):
            return None
        size = given
    return Detector(boxes, classes, scores, count, None, graph.outputs, form, size)
