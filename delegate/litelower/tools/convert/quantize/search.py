"""Attempts at quantizing one float model, each with more bits where the last one lacked them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from litelower.planning.plan import Plan
from litelower.tools.convert.checking import CONVERSION_MISMATCH
from litelower.tools.convert.quantize.baseline import Baseline, Verdict, judged_part
from litelower.tools.convert.quantize.biases import correct_biases
from litelower.tools.convert.quantize.masks import score_floors
from litelower.tools.convert.quantize.mechanics import Place, Quantizer
from litelower.tools.convert.quantize.precisions import STATIC, Layers
from litelower.tools.convert.quantize.report import mend_at
from litelower.tools.convert.quantize.request import Request
from litelower.tools.convert.quantize.widening import (
    Attempt,
    Widening,
    predicted_count,
    propose,
    shortest,
    suits_int16,
    weights_energy,
)
from litelower.tools.damage import Study, rank_layers
from litelower.tools.damage.running import WEIGHTED
from litelower_models.diagnostics import Code, Diagnostic, ModelError
from litelower_models.graph import Model

FLOAT_LAYER = Code(
    "float-layer",
    "error",
    "The target needs integers throughout, and this layer cannot be quantized, so `convert` wrote "
    "nothing.",
)

_MARGIN = 0.7  # of the tolerance; mending leaves the rest for inputs that it has not seen
_WORTHWHILE = 0.8  # of the error before a change
_MOST_ROUNDS = 4  # each may widen a layer once more
_CHEAP_WORK = 5e10  # for one attempt, in multiplications
_MOST_PRUNED = 8
_MOST_NAMED = 5


class Search:
    """Attempts on one float model."""

    def __init__(self, baseline: Baseline, request: Request, source: Model) -> None:
        self.baseline, self._request, self._source = baseline, request, source
        self.layers = layers = Layers(baseline, request.mode, request.integers_only)
        self.kept: set[Place] = set()
        for pattern in request.keep_float:
            if not (places := layers.matching(pattern)):
                raise ValueError(
                    f"--keep-float {pattern!r} matches no layer's name or operator; "
                    "`litelower inspect` lists them"
                )
            self.kept.update(places)
        self._first = {p: "float" if p in self.kept else layers.first(p) for p in layers.steps}
        if request.integers_only and (errors := list(self._float_layers())):
            raise ModelError(errors)
        if not self.kept and set(self._first.values()) <= {"float"}:
            raise ValueError(f"the model has no layer that can be quantized to {request.mode}")
        self._quantize = Quantizer(baseline.model, baseline.entries, self._ranges())
        self._count, self._unfit = 0, set[Place]()
        self._corrects = False

    def attempt(self, widenings: Sequence[Widening]) -> Attempt:
        self._count += 1
        self._request.progress(f"quantizing and checking, attempt {self._count}")
        precisions = dict(self._first)
        for widening in widenings:  # a layer whose weights are float stays so
            changes = {p: new for p, new in widening.changes.items() if p not in self._unfit}
            precisions |= {p: new for p, new in changes.items() if precisions[p] != "float"}
        model = self._quantize(precisions := self.layers.settled(precisions))
        try:
            Plan(model, [], has_own_host=False).raise_for_errors()
            corrected = correct_biases(model, self.baseline) if self._corrects else 0
            verdict = self.baseline.judge(model) if self._request.check else Verdict([], [])
        except ModelError as error:  # the quantizer does not know every limit of the kernels
            refused = set(self._refused(model, error))
            if self._request.integers_only or all(self._first[p] == "float" for p in refused):
                raise
            self._unfit |= refused
            for place in refused:
                is_static = self._first[place] in STATIC
                wider = self.layers.with_wider_activations(place, self._first[place], True)
                self._first[place] = wider if is_static else "float"
            return self.attempt(widenings)
        return Attempt(precisions, model, verdict, tuple(widenings), corrected)

    def _refused(self, model: Model, error: ModelError) -> Iterator[Place]:
        for finding in (each for each in error.diagnostics if each.node is not None):
            number = finding.subgraph or 0
            for index in model.subgraphs[number].nodes[finding.node or 0].outputs:
                if place := self.layers.writer((number, index)):
                    yield place

    def with_corrected_biases(self, plain: Attempt) -> Attempt:
        """They stay corrected in later attempts, unless that clearly does harm."""
        if not self._request.is_real_data:
            return plain
        self._corrects = True
        corrected = self.attempt(())
        if corrected.verdict.error <= 1.1 * plain.verdict.error:
            return corrected
        self._corrects = False
        return plain

    def widen(self, first: Attempt) -> Attempt:
        """Raises ModelError if no attempt is within the tolerance."""
        request, latest = self._request, first
        if not request.problems(first.verdict):
            return first
        for _ in range(_MOST_ROUNDS):
            if (wider := self._with_wider_bodies(latest) or self._round(latest)) is None:
                break
            if self._is_good(latest := wider):
                break
        if self._is_mostly_float(first, latest):
            raise ModelError(self._refusal(first, "unless most of the model stays in float"))
        if request.problems(latest.verdict):
            raise ModelError(self._refusal(latest, "even after mending"))
        return latest

    def _with_wider_bodies(self, start: Attempt) -> Attempt | None:
        """Layers in loops and composites have no estimates, so one run tries them all."""
        changes = {
            place: wider
            for place, now in start.precisions.items()
            if place[0] not in self.baseline.entries
            if (wider := self.layers.with_wider_weights(place, now)) != now
        }
        if not changes:
            return None
        reason = "rounded weights inside a loop or a composite"
        wider_ones = self.attempt([*start.widenings, Widening(changes, min(changes), reason, 0)])
        is_better = wider_ones.verdict.error < _WORTHWHILE * start.verdict.error
        return wider_ones if is_better or self._is_good(wider_ones) else None

    def _round(self, start: Attempt) -> Attempt | None:
        """16 bits if they will do, and otherwise floats. None if nothing can be widened."""
        request, aim = self._request, _MARGIN * self._request.limit
        request.progress("finding the layers that do the damage")
        studies, entries = self._studies(start), self.baseline.entries
        cost = sum(study.work * len(entries[study.graph.index].outputs) for study in studies)
        is_cheap = cost < _CHEAP_WORK and not any(study.is_large for study in studies)

        def extended(more: Sequence[Widening]) -> Attempt:
            return self.attempt([*start.widenings, *more])

        of_weights = sum(weights_energy(study) for study in studies)
        latest = None
        for in_floats in (False,) if request.integers_only else (False, True):
            widenings, total = propose(
                self.layers, start.precisions, studies, aim, of_weights, in_floats
            )
            if not in_floats and not request.integers_only:
                likely = predicted_count(widenings, total, aim**2)
                widenings = list(takewhile(partial(suits_int16, self.layers), widenings))
                widenings = widenings[: 2 * likely + 2] if len(widenings) >= likely else []
            if widenings:
                refinements = 8 if is_cheap else 2
                latest = shortest(widenings, total, aim, extended, self._is_good, refinements)
                if self._is_good(latest):
                    return self._pruned(latest) if is_cheap else latest
        return latest

    def _is_mostly_float(self, first: Attempt, last: Attempt) -> bool:
        """By the count of layers with weights and by their size. That is no quantized model."""
        sizes = {
            place: step.input(1).size
            for place, step in self.layers.steps.items()
            if step.name in WEIGHTED and step.input(1).is_constant
            if first.precisions[place] != "float"
        }
        lost = [size for place, size in sizes.items() if last.precisions[place] == "float"]
        is_most = 2 * len(lost) > len(sizes) and 2 * sum(lost) > sum(sizes.values())
        return is_most or set(last.precisions.values()) == {"float"}

    def _is_good(self, attempt: Attempt) -> bool:
        return not self._request.problems(attempt.verdict, _MARGIN)

    def _pruned(self, best: Attempt) -> Attempt:
        """Without the widenings that the others make needless."""
        for widening in best.widenings[-2::-1] if len(best.widenings) <= _MOST_PRUNED else ():
            fewer = self.attempt([each for each in best.widenings if each is not widening])
            best = fewer if self._is_good(fewer) else best
        return best

    def _studies(self, attempt: Attempt) -> list[Study]:
        model = judged_part(attempt.model)
        return [
            Study(model, entry.graph, self.baseline.some_calls(index))
            for index, entry in self.baseline.entries.items()
        ]

    def _ranges(self) -> dict[Place, tuple[float, float]]:
        ranges = {}
        for number, entry in self.baseline.entries.items():
            floors = score_floors(entry, set(self.baseline.model.subgraphs[number].outputs))
            for index, value in entry.graph.values.items():
                if value.type == "float32" and value.tensor.data is None:
                    if value.is_constant:  # computed from constants, but too large to store
                        entry.extremes.note({index: value.array})
                    low, high = entry.extremes.range(index)
                    ranges[number, index] = max(low, floors.get(index, low)), high
        return ranges

    def _float_layers(self) -> Iterator[Diagnostic]:
        fix = "replace the layer with one that has, or convert without --target"
        for place in (place for place, kind in self._first.items() if kind not in STATIC):
            message = f"litert-quantizer has no {self._request.mode} form of it"
            yield self._located(place, FLOAT_LAYER(message, fix=fix))

    def _located(self, place: Place, finding: Diagnostic) -> Diagnostic:
        step = self.layers.steps[place]
        return replace(step.locate(finding), node=mend_at(step, self._source, "", "").node)

    def _refusal(self, last: Attempt, remark: str) -> Iterator[Diagnostic]:
        request = self._request
        fix = "check the calibration data, or raise --tolerance"
        fix += "; without --target, layers may stay in float" * request.integers_only
        for problem in request.problems(last.verdict):
            yield CONVERSION_MISMATCH(f"{problem}, {remark}", fix=fix)
        for study in self._studies(last):
            ranked = rank_layers(study, last.verdict.error, request.limit)[:_MOST_NAMED]
            for layer in (each for each in ranked if each.damage >= ranked[0].damage / 4):
                message = f"by itself it puts the outputs {layer.damage:.2g} off: {layer.detail}"
                made = None if layer.node is None else study.graph.steps[layer.node].output.index
                if made is not None and (place := self.layers.writer((study.graph.index, made))):
                    yield self._located(place, CONVERSION_MISMATCH(message))
                else:
                    yield CONVERSION_MISMATCH(f"{layer}: {message}")
