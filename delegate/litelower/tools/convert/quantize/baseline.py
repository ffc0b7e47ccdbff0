"""What the float model does on the calibration data, which every attempt is held against."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from litelower.tools.compare.detectors import before_suppression
from litelower.tools.damage.choices import before_choices
from litelower.tools.damage.extremes import Extremes
from litelower.tools.damage.running import RealRunner, spaced
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import Difference, changed_answers, difference, quantization_problem
from litelower_lowering.ir.steps import Graph
from litelower_models.graph import Array, Model

Data = Mapping[int, Iterable[list[Array]]]  # the calls of each entry, which can be read again

MASKED = -5e3  # a score below this is there to be ignored
_STUDIED_CALLS = 32
_USUAL_SHARE, _EXTREME = 0.9, 8  # a sample is extreme at so many times the peak of most


@dataclass
class Scores:
    """What one SOFTMAX reads, without what is masked."""

    low: float = math.inf
    high: float = -math.inf
    lowest_winner: float = math.inf  # the least of its rows' maxima

    def note(self, array: Array) -> None:
        winners = array.max(-1, initial=-math.inf)
        if (live := winners[winners > MASKED]).size:
            self.low = min(self.low, float(array.min(where=array > MASKED, initial=math.inf)))
            self.high = max(self.high, float(live.max()))
            self.lowest_winner = min(self.lowest_winner, float(live.min()))


@dataclass
class Entry:
    """One subgraph that a user can call."""

    graph: Graph  # its outputs are followed by every other tensor
    names: list[str]  # of the outputs that are judged
    outputs: Calls = field(default_factory=list)
    extremes: Extremes = field(default_factory=Extremes)
    scores: dict[int, Scores] = field(default_factory=dict)  # by the tensor that is read
    peaks: list[float] = field(default_factory=list)  # of each call's float inputs

    @property
    def usual_calls(self) -> list[int]:
        """Without the few whose inputs are so large that their outputs would drown the rest."""
        most = np.quantile(self.peaks, _USUAL_SHARE, method="lower")
        return [i for i, peak in enumerate(self.peaks) if peak <= _EXTREME * most or not most]


@dataclass(frozen=True)
class Verdict:
    """For each output, how far it is from the float model's."""

    differences: list[Difference]
    changed: list[float]  # the share of samples with another top class

    @property
    def error(self) -> float:
        """At least 1 if an output is lost."""
        return max(map(_badness, self.differences), default=0.0)

    def problems(self, tolerance: float, counts_answers: bool) -> list[str]:
        return [
            f'the output "{found.name}" differs: {problem}'
            for found, share in zip(self.differences, self.changed, strict=True)
            if (problem := quantization_problem(found, tolerance, share * counts_answers))
        ]


def judged_part(model: Model) -> Model:
    """Up to a detector's suppression or a choice of indices, where a near tie changes all."""
    return before_choices(before_suppression(model))


class Baseline:
    def __init__(self, model: Model, data: Data) -> None:
        self.model, self._data = model, data
        judged = judged_part(model)
        self.entries = {index: self._observe(judged, index) for index in data}

    def judge(self, model: Model) -> Verdict:
        verdict, judged = Verdict([], []), judged_part(model)
        for index, entry in self.entries.items():
            run = RealRunner(judged, index, next(iter(self._data[index])))
            columns = zip(*map(run, self._data[index]), strict=True)
            expected = zip(*entry.outputs, strict=True)
            every, usual = list(range(len(entry.outputs))), entry.usual_calls
            for name, theirs, ours in zip(entry.names, expected, columns, strict=True):
                results = [
                    _compared(name, [theirs[i] for i in calls], [ours[i] for i in calls])
                    for calls in ([every] if usual == every else [every, usual])
                ]
                verdict.differences.append(max((d for d, _ in results), key=_badness))
                verdict.changed.append(max(share for _, share in results))
        return verdict

    def some_calls(self, index: int) -> Calls:
        entry, calls = self.entries[index], self._data[index]
        if entry.graph.state:
            return list(islice(calls, _STUDIED_CALLS))
        usual = entry.usual_calls
        chosen = {usual[position] for position in spaced(len(usual), _STUDIED_CALLS)}
        return [call for position, call in enumerate(calls) if position in chosen]

    def _observe(self, model: Model, index: int) -> Entry:
        run = RealRunner(model, index, next(iter(self._data[index])), preserve_all=True)
        entry = Entry(run.graph, list(_output_names(model, index)))
        softmaxes = (step for step in run.graph.steps if step.name == "SOFTMAX")
        entry.scores = {s.input().index: Scores() for s in softmaxes if s.verdict == "ready"}
        for number, call in enumerate(self._data[index]):
            tensors = run.tensors(call)
            outputs = [tensors[i].copy() for i in model.subgraphs[index].outputs]
            for name, output in zip(entry.names, outputs, strict=True):
                if output.dtype.kind == "f" and np.isnan(output).any():
                    raise ValueError(
                        f'the float model gives NaN in "{name}" on sample {number}, so no result '
                        "could be checked; give --calibration inputs that it is meant for"
                    )
            entry.outputs.append(outputs)
            peaks = (np.abs(x).max(initial=0) for x in call if x.dtype.kind == "f")
            entry.peaks.append(float(max(peaks, default=0)))
            entry.extremes.note(tensors)
            for tensor, scores in entry.scores.items():
                scores.note(tensors[tensor])
        return entry


def _compared(name: str, theirs: list[Array], ours: list[Array]) -> tuple[Difference, float]:
    found = difference(name, theirs, ours)
    return found, 0.0 if found.mismatch else changed_answers(theirs, ours)


def _badness(found: Difference) -> float:
    return max(found.error, float(bool(found.blank or found.mismatch)))


def _output_names(model: Model, index: int) -> Iterator[str]:
    signatures = [signature for signature in model.signatures if signature.subgraph == index]
    aliases = {i: name for signature in signatures for name, i in signature.outputs.items()}
    prefix = f"{signatures[0].key}/" if signatures and len(model.signatures) > 1 else ""
    graph = model.subgraphs[index]
    return (prefix + aliases.get(i, graph.tensors[i].name) for i in graph.outputs)
