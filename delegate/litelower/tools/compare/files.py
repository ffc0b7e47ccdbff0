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
from litelower.tools.compare.engines import run_engine
from litelower.tools.compare.result import Comparison, Divergence
from litelower.tools.compare.search import EnginePair
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import FLOAT_TOLERANCE, Difference, difference
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array


def shared_random_inputs(first: Plan, second: Plan, seed: int) -> list[Array]:
    """Real numbers for the first model's inputs that both models can hold, in either order."""
    drawn: dict[Value, Array] = {}
    limits: dict[Value, tuple[float, float]] = {}
    for graph in (first.entries[0], second.entries[0]):
        held, rng = tuple(_as_held(v, graph) for v in graph.inputs), np.random.default_rng(seed)
        arrays = random_inputs(replace(graph, inputs=held), seed)
        for value, form, array in zip(graph.inputs, held, arrays, strict=True):
            drawn[value], limits[value] = to_real(array, form), _real_range(form)
            if form.quant:  # real data lies between the steps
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


def _real_range(value: Value) -> tuple[float, float]:
    if value.dtype.kind not in "iu":
        return -math.inf, math.inf
    low, high = integer_range(value.type)
    scale, zero_point = (value.quant.scale, value.quant.zero_point) if value.quant else (1, 0)
    return scale * (low - zero_point), scale * (high - zero_point)


def clipped_inputs(first: Plan, second: Plan, real_calls: Calls) -> Iterator[str]:
    """A note for each of the second model's inputs that cannot hold the numbers given."""
    for a, b in _paired_inputs(first, second):
        held, position = _as_held(b, second.entries[0]), first.entries[0].inputs.index(a)
        if held.quant and a.size:
            low, high = _real_range(held)
            real = np.stack([call[position] for call in real_calls])
            if share := (np.abs(real - real.clip(low, high)) > held.quant.scale).mean():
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


def compare_files(first: Plan, second: Plan, real_calls: Calls, pair: EnginePair) -> Comparison:
    """Both models get the same real numbers, each in its own input types."""
    graphs, outputs = (first.entries[0], second.entries[0]), _paired(first, second, "outputs")
    positions = {b: graphs[0].inputs.index(a) for a, b in _paired_inputs(first, second)}
    calls = [list(map(to_stored, call, graphs[0].inputs)) for call in real_calls]
    others = [[to_stored(call[positions[b]], b) for b in graphs[1].inputs] for call in real_calls]
    ours = run_engine(pair.engines[0], first.model, calls, pair.threads)
    theirs = run_engine(pair.engines[1], second.model, others, pair.threads)
    found = [
        difference(
            a.tensor.name,
            [call[graphs[0].outputs.index(a)] for call in ours],
            [call[graphs[1].outputs.index(b)] for call in theirs],
            a,
            b,
        )
        for a, b in outputs
    ]

    def is_close(gap: Difference, a: Value, b: Value) -> bool:
        return pair.is_close(gap, a if a.quant else b, FLOAT_TOLERANCE)

    if all(is_close(gap, *both) for gap, both in zip(found, outputs, strict=True)):
        return Comparison(pair.names, True, found)
    left, right = (
        Cutter(graphs[0], calls, pair.engines[0]),
        Cutter(graphs[1], others, pair.engines[1]),
    )
    twins = _twins(left, right) | {b: a for a, b in outputs}
    for step in right.steps:
        for b in step.outputs:
            if b in right.tensors and (a := twins.get(b, b)) in left.tensors:
                gap = difference(b.tensor.name, left.tensors[a], right.tensors[b], a, b)
                if not is_close(gap, a, b):
                    cut = right.cut([step])
                    place = Divergence(
                        step.index, step.name, step.label, (step.index,), [gap], None, None, cut
                    )
                    return Comparison(pair.names, False, found, place)
    note = "No node differs once all tensors are exposed; compare the engines on each file alone."
    return Comparison(pair.names, False, found, notes=[note])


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
