"""The best classes or detections in a model's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from litelower.media.encoding import to_real
from litelower.media.labels import parse_labels
from litelower_lowering.steps import Graph
from litelower_lowering.values import Value
from litelower_models.graph import Array, Model
from litelower_models.metadata import Metadata, appended_file


@dataclass(frozen=True)
class Prediction:
    output: str
    index: int  # of the class
    label: str | None
    score: float
    box: tuple[float, ...] | None = None  # top, left, bottom and right, as shares of the picture


class Ranker:
    """Finds the outputs that hold scores, and their labels: the given ones or the model's own."""

    def __init__(
        self,
        model: Model,
        graph: Graph,
        names: Sequence[str],
        metadata: Metadata,
        labels: bytes | None,
    ) -> None:
        self._names, self._values = names, graph.outputs
        self._detections = _detection_outputs(graph)
        counts: dict[int, int | None]
        if self._detections:
            counts = {self._detections[1]: None}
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
                self.labels[position] = {} if content is None else parse_labels(content, count)
            except ValueError as error:
                self.labels[position] = {}
                problems.append(error)
        if labels is not None and not any(self.labels.values()):
            raise next(
                iter(problems), ValueError("labels are given, but no output holds class scores")
            )

    def rank(self, results: Sequence[Sequence[Array]], top: int) -> list[Prediction]:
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
            scores = np.mean(real, axis=0).reshape(-1, real[0].shape[-1])[0]
            predictions += [
                Prediction(self._names[position], index, labels.get(index), float(scores[index]))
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
    is_real = value.dtype.kind == "f" or value.quant is not None
    return is_real and (value.size == value.shape[-1] or is_batch)


def _detection_outputs(graph: Graph) -> tuple[int, ...]:
    """The positions of the boxes, classes, scores and count, if the model ends in them."""
    for step in graph.steps:
        if step.name == "TFLite_Detection_PostProcess" and set(step.outputs) <= set(graph.outputs):
            return tuple(map(graph.outputs.index, step.outputs))
    return ()
