"""What a model's outputs say: the best classes, detections, a mask or a timeline."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from litelower.tools.media.boxes import find_detector
from litelower.tools.media.encoding import to_real
from litelower.tools.media.labels import parse_labels
from litelower.tools.media.masks import Mask, find_segmenter
from litelower.tools.media.origins import Origins, is_real
from litelower.tools.media.timelines import Timeline, make_timeline
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.format.metadata import Metadata, appended_file
from litelower_models.graph import Array, Model

Results = Sequence[Sequence[Array]]  # the outputs of each call on one sample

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
    """Finds the outputs that hold classes, and their labels: the given ones or the model's own."""

    def __init__(
        self,
        model: Model,
        graph: Graph,
        names: Sequence[str],
        metadata: Metadata,
        labels: bytes | None,
        offset: int | None = None,
    ) -> None:
        self._names, self._values, origins = names, graph.outputs, Origins(graph)
        own = {i: each.label_file for i, each in metadata.outputs.items() if each.label_file}
        self.detector, self.segmenter = find_detector(graph, metadata, origins), None
        self.class_counts: dict[int, int] = {}  # of the outputs that hold scores, by position
        if self.detector:
            counts = {self.detector.classes: self.detector.class_count}
        else:
            self.class_counts = _class_counts(graph, origins)
            counts = {**self.class_counts}
            labelled = {*own} if labels is None or counts else {*range(len(names))}
            if segmenter := find_segmenter(graph, origins, labelled):
                self.segmenter, counts[segmenter.position] = segmenter, segmenter.class_count
        self.labels: dict[int, Mapping[int, str]] = {}  # by output position
        problems = []
        for position, count in counts.items():
            is_own = labels is None and position in own
            content = appended_file(model, own[position]) if is_own else labels
            self.labels[position] = {}
            if content is None:
                continue
            try:
                shift = offset if count else offset or 0  # without a count, any file fits
                self.labels[position] = parse_labels(content, count or 2, shift)
            except ValueError as error:
                problems.append(error)
                if is_own and self.detector:  # it may have classes to spare
                    with suppress(ValueError):
                        self.labels[position] = parse_labels(content, count or 2, 0)
                if is_own and not self.labels[position]:
                    log.warning("the model's own labels are not used: %s", error)
        if labels is not None and not any(self.labels.values()):
            raise next(
                iter(problems), ValueError("labels are given, but no output holds class scores")
            )

    def rank(self, results: Results, weights: Sequence[float], top: int) -> list[Prediction]:
        if self.detector:
            return self.detections(results[0])[:top]
        predictions = []
        for position in self.class_counts:
            rows, labels = self.scores(position, results, weights), self.labels[position]
            are_copies, name = np.allclose(rows, rows[0], equal_nan=True), self._names[position]
            for row, scores in [(None, rows[0])] if are_copies else enumerate(rows):
                predictions += [
                    Prediction(name, index, labels.get(index), float(scores[index]), row=row)
                    for index in np.argsort(-scores, kind="stable")[:top].tolist()
                ]
        return predictions

    def scores(self, position: int, results: Results, weights: Sequence[float]) -> Array:
        """An output's [rows, classes], averaged over the calls."""
        real = self._each_call(position, results)
        return np.asarray(np.average(real, 0, weights), real.dtype)

    def detections(self, outputs: Sequence[Array]) -> list[Prediction]:
        if not self.detector:
            return []
        name, labels = self._names[self.detector.scores], self.labels[self.detector.classes]
        found = self.detector.read(outputs)
        return [Prediction(name, i, labels.get(i), score, box) for i, score, box in found]

    def mask(self, outputs: Sequence[Array]) -> Mask | None:
        if not self.segmenter:
            return None
        position = self.segmenter.position
        classes = self.segmenter.read(outputs[position])
        return Mask(self._names[position], classes, self.labels[position])

    def timeline(
        self, results: Results, shares: Sequence[float], seconds: float
    ) -> Timeline | None:
        """Of the first output with labels, or else the first with scores."""
        if not self.class_counts:
            return None
        position = max(self.class_counts, key=lambda each: bool(self.labels[each]))
        scores = self._each_call(position, results)[:, 0]
        return make_timeline(self._names[position], scores, shares, seconds, self.labels[position])

    def _each_call(self, position: int, results: Results) -> Array:
        value = self._values[position]
        real = np.stack([to_real(outputs[position], value) for outputs in results])
        if value.size == 1 or value.shape[-1] == 1:
            real = np.stack([1 - real, real], -1)
        return real.reshape(len(results), -1, self.class_counts[position])


def _class_counts(graph: Graph, origins: Origins) -> dict[int, int]:
    """A lone probability stands for two classes."""
    outputs = {i: v for i, v in enumerate(graph.outputs) if _is_a_row(v, graph)}
    counts = {i: v.shape[-1] for i, v in outputs.items() if v.shape and v.shape[-1] > 1}
    return counts or {i: 2 for i, v in outputs.items() if origins.operator(v) == "LOGISTIC"}


def _is_a_row(value: Value, graph: Graph) -> bool:
    """Whether it is one vector of real numbers, or one for each copy in a batch."""
    if value.dynamic or not value.size or not is_real(value):
        return False
    is_batch = value.rank == 2 and any(
        v.rank > 2 and v.shape[0] == value.shape[0] for v in graph.inputs
    )
    return is_batch or value.size == max(value.shape[-1:], default=1)
