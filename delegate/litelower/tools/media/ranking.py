"""The best classes or detections in a model's outputs."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np

from litelower.tools.media.encoding import to_real
from litelower.tools.media.labels import parse_labels
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.detection import DetectionPostProcess
from litelower_models.format.metadata import Metadata, appended_file
from litelower_models.graph import Array, Model

log = logging.getLogger("litelower")


@dataclass(frozen=True)
class Prediction:
    output: str
    index: int  # of the class
    label: str | None
    score: float
    box: tuple[float, ...] | None = None  # top, left, bottom and right, as shares of the picture
    row: int | None = None  # in a batch of different samples


class Ranker:
    """Finds the outputs that hold scores, and their labels: the given ones or the model's own."""

    def __init__(
        self,
        model: Model,
        graph: Graph,
        names: Sequence[str],
        metadata: Metadata,
        labels: bytes | None,
        offset: int | None = None,
    ) -> None:
        self._names, self._values = names, graph.outputs
        self._detections: tuple[int, ...] = ()
        if detector := _detector(graph):
            self._detections = tuple(map(graph.outputs.index, detector.outputs))
            counts = {self._detections[1]: cast(DetectionPostProcess, detector.op).classes}
        else:
            counts = {
                i: v.shape[-1] for i, v in enumerate(graph.outputs) if _holds_scores(v, graph)
            }
        self.labels: dict[int, Mapping[int, str]] = {}  # by output position
        problems = []
        for position, count in counts.items():
            own = metadata.outputs[position].label_file if position in metadata.outputs else None
            content = appended_file(model, own) if labels is None and own else labels
            try:
                self.labels[position] = (
                    {} if content is None else parse_labels(content, count, offset)
                )
            except ValueError as error:
                self.labels[position] = {}
                problems.append(error)
                if labels is None and content and detector:  # it may have classes to spare
                    with suppress(ValueError):
                        self.labels[position] = parse_labels(content, count, 0)
                if labels is None and not self.labels[position]:
                    log.warning("the model's own labels are not used: %s", error)
        if labels is not None and not any(self.labels.values()):
            raise next(
                iter(problems), ValueError("labels are given, but no output holds class scores")
            )

    def rank(
        self, results: Sequence[Sequence[Array]], weights: Sequence[float], top: int
    ) -> list[Prediction]:
        """`results` holds the outputs of each call on one sample. Class scores are averaged."""
        if self._detections:
            boxes, classes, scores, count = (results[0][i] for i in self._detections)
            name, labels = self._names[self._detections[2]], self.labels[self._detections[1]]
            order = np.argsort(-scores[0, : int(count[0])], kind="stable")[:top]
            found = (array[0, order].tolist() for array in (classes, scores, boxes))
            return [
                Prediction(name, int(index), labels.get(int(index)), score, tuple(box))
                for index, score, box in zip(*found, strict=True)
            ]
        predictions = []
        for position, labels in self.labels.items():
            real = [to_real(outputs[position], self._values[position]) for outputs in results]
            rows = np.average(real, 0, weights).astype(real[0].dtype).reshape(-1, real[0].shape[-1])
            are_copies, name = np.allclose(rows, rows[0], equal_nan=True), self._names[position]
            for row, scores in [(None, rows[0])] if are_copies else enumerate(rows):
                predictions += [
                    Prediction(name, index, labels.get(index), float(scores[index]), row=row)
                    for index in np.argsort(-scores, kind="stable")[:top].tolist()
                ]
        return predictions


def _holds_scores(value: Value, graph: Graph) -> bool:
    """Whether it is one vector of real numbers, or one for each copy in a batch."""
    if value.dynamic or not value.size or not value.shape or value.shape[-1] < 2:
        return False
    is_batch = value.rank == 2 and any(
        v.rank > 2 and v.shape[0] == value.shape[0] for v in graph.inputs
    )
    is_real = "float" in value.type or value.quant is not None
    return is_real and (value.size == value.shape[-1] or is_batch)


def _detector(graph: Graph) -> Step | None:
    """The node that gives boxes, classes, scores and their count, if the model ends in it."""
    for step in graph.steps:
        if isinstance(step.op, DetectionPostProcess) and set(step.outputs) <= set(graph.outputs):
            return step
    return None
