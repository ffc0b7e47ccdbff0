"""Compare two models that should compute the same, tensor by tensor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from litelower.planning.plan import Plan
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.compare.cuts import Cutter
from litelower.tools.compare.detectors import (
    before_suppression,
    suppression_nodes,
    suppression_note,
)
from litelower.tools.compare.engines import run_engine
from litelower.tools.compare.quantized import damaging_layers, quantization_of, quantized_side
from litelower.tools.compare.result import Comparison, Divergence
from litelower.tools.compare.search import EnginePair
from litelower.tools.damage import LayerDamage
from litelower.tools.damage.choices import before_choices
from litelower.tools.damage.noise import real_range
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import (
    CONVERSION_TOLERANCES,
    FLOAT_TOLERANCE,
    Difference,
    difference,
)
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import ModelError, brackets
from litelower_models.graph import Array

_MOST_EXPOSED_BYTES = 2**28
_BELL_TERMS = 6


def shared_random_inputs(first: Plan, second: Plan, seed: int) -> list[Array]:
    """Real numbers for the first model's inputs that both models can hold, in either order."""
    drawn: dict[Value, Array] = {}
    limits: dict[Value, tuple[float, float]] = {}
    is_calibrated = quantized_side(first, second) is not None
    for graph in (first.entries[0], second.entries[0]):
        held, rng = tuple(_as_held(v, graph) for v in graph.inputs), np.random.default_rng(seed)
        arrays = random_inputs(replace(graph, inputs=held), seed)
        for value, form, array in zip(graph.inputs, held, arrays, strict=True):
            drawn[value], limits[value] = to_real(array, form), real_range(form)
            if form.quant and is_calibrated:  # on data that seldom reaches the ends of its range
                drawn[value] = rng.uniform(*limits[value], (_BELL_TERMS, *form.shape)).mean(0)
            elif form.quant:  # real data lies between the steps
                drawn[value] = drawn[value] + form.quant.scale * rng.uniform(-0.5, 0.5, form.shape)
    shared = {}
    for a, b in _paired_inputs(first, second):
        narrow, wide = sorted((a, b), key=lambda value: limits[value][1] - limits[value][0])
        is_clipped = limits[wide] != limits[narrow] and math.isfinite(limits[wide][0])
        shared[a] = np.asarray(drawn[narrow].clip(*limits[wide]) if is_clipped else drawn[narrow])
    return [shared[value] for value in first.entries[0].inputs]


def _as_held(value: Value, graph: Graph) -> Value:
    """A quantized model with a float interface quantizes its input at once."""
    readers = [step for step in graph.steps if value in step.operands]
    is_wrapped = value.dtype.kind == "f" and [step.name for step in readers] == ["QUANTIZE"]
    return readers[0].output if is_wrapped else value


def clipped_inputs(first: Plan, second: Plan, real_calls: Calls) -> Iterator[str]:
    """A note for each of the second model's inputs that cannot hold the numbers given."""
    for a, b in _paired_inputs(first, second):
        held, position = _as_held(b, second.entries[0]), first.entries[0].inputs.index(a)
        if held.quant and a.size:
            low, high = real_range(held)
            real = np.stack([call[position] for call in real_calls])
            if (share := (np.abs(real - real.clip(low, high)) > held.quant.scale).mean()) >= 1e-3:
                yield (
                    f'The second model clips {share:.1%} of the input "{b.tensor.name}" to its '
                    f"range, {low:.3g} to {high:.3g}; check the preprocessing and the calibration."
                )


def _paired_inputs(first: Plan, second: Plan) -> list[tuple[Value, Value]]:
    for a, b in (inputs := _paired(first, second, "inputs")):
        if a.shape != b.shape:
            shapes = f"{brackets(a.shape)} in one model and {brackets(b.shape)} in the other"
            raise ValueError(f'the input "{a.tensor.name}" is {shapes}; try --input-shape')
    return inputs


def compare_files(
    first: Plan, second: Plan, real_calls: Calls, pair: EnginePair, *, is_real_data: bool
) -> Comparison:
    """Both models get the same real numbers, each in its own input types."""
    side = quantized_side(first, second)
    if side is not None and pair.tolerance is None:
        mode = quantization_of((first, second)[side])
        pair = replace(pair, tolerance=CONVERSION_TOLERANCES[mode])
    whole = judged = _Sides(first, second, real_calls, pair)
    notes = []
    if side is not None and (early := whole.before_choices()):
        judged, worst = early, max(each.error for each in early.found)
        notes.append(f"The scores behind the indices are {worst:.2g} apart, and those were judged.")
    elif not whole.agree and (early := whole.before_sound_suppression()):
        judged = early
        notes.append(suppression_note(early.found))
    result = Comparison(pair.names, judged.agree, whole.found, None, notes)
    result = replace(result, by_node=judged.agree and not whole.agree)
    if side is not None:
        try:
            result = replace(result, layers=judged.layers(side, is_real_data))
        except ModelError as error:
            reason = error.diagnostics[0].message
            notes.append(f"The layers are not ranked, as the model has no float form: {reason}")
        if not is_real_data and not result.agree:
            notes.append(
                "Random inputs misjudge calibrated ranges; give typical ones with --input."
            )
    if judged.agree:
        return result
    blamed = [layer.node for layer in result.layers if layer.blamed and side == 1]
    if (place := judged.divergence(blamed[0] if blamed else None)) is None:
        notes.append(
            "No node differs once all tensors are exposed; compare the engines on each file alone."
        )
    return replace(result, divergence=place)


class _Sides:
    """Two models that have run on the same real numbers."""

    def __init__(self, first: Plan, second: Plan, real_calls: Calls, pair: EnginePair) -> None:
        self._plans, self._real_calls, self._pair = (first, second), real_calls, pair
        self._inputs = _paired_inputs(first, second)
        self._outputs = _paired(first, second, "outputs")
        left, right = first.entries[0], second.entries[0]
        positions = {b: left.inputs.index(a) for a, b in self._inputs}
        self._calls = (
            [list(map(to_stored, call, left.inputs)) for call in real_calls],
            [[to_stored(call[positions[b]], b) for b in right.inputs] for call in real_calls],
        )
        ours = run_engine(pair.engines[0], first.model, self._calls[0], pair.threads)
        theirs = run_engine(pair.engines[1], second.model, self._calls[1], pair.threads)
        self.found = [
            difference(
                a.tensor.name,
                [call[left.outputs.index(a)] for call in ours],
                [call[right.outputs.index(b)] for call in theirs],
                a,
                b,
            )
            for a, b in self._outputs
        ]
        gaps = zip(self.found, self._outputs, strict=True)
        self.agree = all(self._is_close(gap, *both) for gap, both in gaps)

    def before_choices(self) -> _Sides | None:
        """Of two models that both end in a choice, such as ARG_MAX."""
        first, second = (before_choices(plan.model) for plan in self._plans)
        left, right = self._plans
        if first is left.model or second is right.model:
            return None
        early = Plan(first, ["numpy"], left.resizes), Plan(second, ["numpy"], right.resizes)
        return _Sides(*early, self._real_calls, self._pair)

    def before_sound_suppression(self) -> _Sides | None:
        """Of two detectors whose suppressions give the same from the same boxes and scores."""
        early = [Plan(before_suppression(p.model), ["numpy"], p.resizes) for p in self._plans]
        ends = [plan.entries[0].outputs for plan in early]
        is_cut = all(suppression_nodes(plan.model) for plan in self._plans)
        if not is_cut or [v.shape for v in ends[0]] != [v.shape for v in ends[1]]:
            return None
        cuts = [
            cutter.cut(step for step in cutter.steps if step.index in late)
            for cutter, plan in zip(self._cutters(), self._plans, strict=True)
            for late in [set(suppression_nodes(plan.model))]
        ]
        late_plans = [Plan(cut.model, ["numpy"]) for cut in cuts]
        inputs = [plan.entries[0].inputs for plan in late_plans]
        if [v.shape for v in inputs[0]] != [v.shape for v in inputs[1]]:
            return None
        if len(cuts[0].outputs) != len(cuts[1].outputs):
            return None
        coarser = quantized_side(*self._plans) or 0  # the other can hold its numbers exactly
        calls = [list(map(to_real, call, inputs[coarser])) for call in cuts[coarser].calls]
        if not _Sides(late_plans[0], late_plans[1], calls, self._pair).agree:
            return None
        return _Sides(early[0], early[1], self._real_calls, self._pair)

    def layers(self, side: int, is_real_data: bool) -> list[LayerDamage]:
        source, quantized = self._plans[1 - side], self._plans[side]
        pairs = {both[side]: both[1 - side] for both in (*self._inputs, *self._outputs)}
        given, firsts = self._plans[0].entries[0].inputs, {b: a for a, b in self._inputs}
        order = [given.index(firsts.get(value, value)) for value in source.entries[0].inputs]
        calls = [[call[position] for position in order] for call in self._real_calls]
        error = max(max(gap.error, bool(gap.blank)) for gap in self.found)
        return damaging_layers(source, quantized, pairs, calls, error, is_real_data=is_real_data)

    def divergence(self, suspect: int | None) -> Divergence | None:
        """At the second model's node `suspect`, or else at its first whose output differs."""
        left, right = self._cutters()
        twins = _twins(left, right) | {b: a for a, b in self._outputs}
        for step in (step for step in right.steps if suspect in (None, step.index)):
            gaps = [
                gap
                for b in step.outputs
                if b in right.tensors and (a := twins.get(b, b)) in left.tensors
                for gap in [difference(b.tensor.name, left.tensors[a], right.tensors[b], a, b)]
                if suspect is not None or not self._is_close(gap, a, b)
            ]
            if gaps or suspect is not None:
                nodes, cut = (step.index,), right.cut([step])
                return Divergence(
                    step.index, step.name, step.label, nodes, gaps[:1], None, None, cut
                )
        return None

    def _cutters(self) -> tuple[Cutter, Cutter]:
        """They hold every tensor of every call, so a long list of calls is cut short."""
        size = sum(value.nbytes for value in self._plans[0].entries[0].values.values())
        count = max(_MOST_EXPOSED_BYTES // max(size, 1), 1)
        left, right = (
            Cutter(plan.entries[0], calls[:count], engine)
            for plan, calls, engine in zip(
                self._plans, self._calls, self._pair.engines, strict=True
            )
        )
        return left, right

    def _is_close(self, gap: Difference, a: Value, b: Value) -> bool:
        return self._pair.is_close(gap, a if a.quant else b, FLOAT_TOLERANCE)


def _paired(first: Plan, second: Plan, role: str) -> list[tuple[Value, Value]]:
    """By signature name or tensor name where both have the same, and otherwise by position."""
    ours, theirs = (getattr(plan.entries[0], role) for plan in (first, second))
    if len(ours) != len(theirs):
        raise ValueError(f"one model has {len(ours)} {role} and the other {len(theirs)}")
    for a, b in (
        (_by_alias(first, role), _by_alias(second, role)),
        (_by_name(ours), _by_name(theirs)),
    ):
        if len(a) == len(ours) and a.keys() == b.keys():
            return [(a[name], b[name]) for name in a]
    return list(zip(ours, theirs, strict=True))


def _by_alias(plan: Plan, role: str) -> dict[str, Value]:
    aliases: Mapping[str, int] = next(
        (getattr(s, role) for s in plan.model.signatures if s.subgraph == 0), {}
    )
    return {name: plan.entries[0].values[index] for name, index in aliases.items()}


def _by_name(values: Sequence[Value]) -> dict[str, Value]:
    counts = Counter(value.tensor.name for value in values)
    return {v.tensor.name: v for v in values if v.tensor.name and counts[v.tensor.name] == 1}


def _twins(left: Cutter, right: Cutter) -> dict[Value, Value]:
    """For tensors of the second model, those of the first that should hold the same numbers."""
    if [step.name for step in left.steps] == [step.name for step in right.steps]:
        pairs = [
            pair
            for a, b in zip(left.steps, right.steps, strict=True)
            for pair in zip(a.outputs, b.outputs, strict=False)
        ]
    else:
        ours, theirs = _by_name(list(left.tensors)), _by_name(list(right.tensors))
        pairs = [(ours[name], theirs[name]) for name in ours.keys() & theirs.keys()]
    return {b: a for a, b in pairs if a.shape == b.shape}
