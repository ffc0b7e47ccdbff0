"""What was heard when."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from litelower_models.graph import Array

_LEAST_LAST_WINDOW = 0.25  # with less sound in it, a window tells only of its padding


@dataclass(frozen=True)
class Stretch:
    """Windows in a row with the same best class."""

    start: float  # in seconds
    end: float
    index: int
    label: str | None
    score: float  # the mean


@dataclass(frozen=True)
class Timeline:
    output: str
    times: Array  # in seconds: where each window starts, and where the sound ends
    scores: Array  # [windows, classes]
    labels: Mapping[int, str]

    @property
    def stretches(self) -> list[Stretch]:
        best, times = self.scores.argmax(1), self.times.tolist()
        cuts = [0, *(np.flatnonzero(np.diff(best)) + 1).tolist(), len(best)]
        return [
            Stretch(
                times[first], times[last], index := int(best[first]), self.labels.get(index),
                float(self.scores[first:last, index].mean()),
            )
            for first, last in pairwise(cuts)
        ]  # fmt: skip


def make_timeline(
    output: str, scores: Array, shares: Sequence[float], seconds: float, labels: Mapping[int, str]
) -> Timeline:
    """Each window lasts `seconds`, of which a share is sound."""
    times = np.cumsum([0, *shares]) * seconds
    if len(shares) > 1 and shares[-1] < _LEAST_LAST_WINDOW:
        times, scores = np.delete(times, -2), scores[:-1]
    return Timeline(output, times, scores, labels)
