"""What `evaluate` found, and the statistics of it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

FORMAT_VERSION = 1
_Z = 1.959964  # of a 95% interval


@dataclass(frozen=True)
class Answer:
    """One model's answer to one sample."""

    truth: int
    index: int  # of its best class, or -1 where its scores are NaN
    score: float
    place: float  # how many classes come before the true one


@dataclass(frozen=True)
class ClassAccuracy:
    index: int
    label: str | None
    samples: int
    correct: int
    top1: float
    mistaken_for: str | None  # most often
    mistaken_count: int


@dataclass(frozen=True)
class PairedDifference:
    """A model against the first one, on the same samples."""

    gained: int  # samples that only this one gets right
    lost: int
    p_value: float  # of so uneven a split between equally good models, by McNemar's exact test


@dataclass(frozen=True)
class ModelAccuracy:
    model: str
    samples: int
    correct: int
    top1: float
    top1_interval: tuple[float, float]  # Wilson's, at 95%
    top5: float
    top5_interval: tuple[float, float]
    class_count: int
    classes: list[ClassAccuracy]  # those in the data, the worst first
    against_first: PairedDifference | None
    preprocessing: dict[str, str]


@dataclass(frozen=True)
class Choice:
    index: int
    label: str | None
    score: float
    is_right: bool


@dataclass(frozen=True)
class Disagreement:
    source: str
    truth: str
    choices: list[Choice]  # of each model


@dataclass(frozen=True)
class Evaluation:
    samples: int  # that were counted
    models: list[ModelAccuracy]
    disagreements: list[Disagreement]
    errors: list[tuple[str, str]]  # each sample that could not be read, and why

    def as_dict(self) -> dict[str, Any]:
        errors = [{"source": source, "error": error} for source, error in self.errors]
        return {"format_version": FORMAT_VERSION, **asdict(self), "errors": errors}


def class_title(index: int, label: str | None) -> str:
    return label or (f"class {index}" if index >= 0 else "NaN")


def summarise(
    model: str,
    answers: Sequence[Answer],
    first: Sequence[Answer] | None,
    labels: Mapping[int, str],
    class_count: int,
    preprocessing: dict[str, str],
) -> ModelAccuracy:
    total, (best, near) = len(answers), (sum(a.place < k for a in answers) for k in (1, 5))
    chosen = defaultdict[int, Counter[int]](Counter)
    for answer in answers:
        chosen[answer.truth][answer.index] += 1
    classes = []
    for truth, counts in chosen.items():
        samples, correct = counts.total(), counts.pop(truth, 0)
        other, times = counts.most_common(1)[0] if counts else (0, 0)
        title = class_title(other, labels.get(other)) if times else None
        classes.append(
            ClassAccuracy(
                truth, labels.get(truth), samples, correct, correct / samples, title, times
            )
        )
    classes.sort(key=lambda each: (each.top1, -each.samples, each.index))
    return ModelAccuracy(
        model, total, best, best / total, _interval(best, total), near / total,
        _interval(near, total), class_count, classes, _paired(first, answers) if first else None,
        preprocessing,
    )  # fmt: skip


def _interval(right: int, total: int) -> tuple[float, float]:
    middle, scale = right + _Z**2 / 2, total + _Z**2
    reach = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    low, high = (middle - reach) / scale, (middle + reach) / scale
    return low if right else 0.0, high if right < total else 1.0


def _paired(first: Sequence[Answer], other: Sequence[Answer]) -> PairedDifference:
    pairs = Counter((not a.place, not b.place) for a, b in zip(first, other, strict=True))
    gained, lost = pairs[False, True], pairs[True, False]
    n = gained + lost
    logs = (
        math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)
        for k in range(min(gained, lost) + 1)
    )
    return PairedDifference(gained, lost, min(1.0, 2 * math.fsum(map(math.exp, logs))))
