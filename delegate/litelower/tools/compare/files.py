"""Compare two models that should compute the same, tensor by tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from litelower.planning.plan import Plan
from litelower.tools.compare.cuts import Cutter
from litelower.tools.compare.engines import run_engine
from litelower.tools.compare.result import Comparison, Divergence
from litelower.tools.compare.search import Judge
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import FLOAT_TOLERANCE, Difference, difference
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets


def compare_files(first: Plan, second: Plan, calls: Calls, judge: Judge) -> Comparison:
    """The second model gets the same real numbers as the first, in its own input types."""
    graphs = first.entries[0], second.entries[0]
    inputs, outputs = _paired(first, second, "inputs"), _paired(first, second, "outputs")
    for a, b in inputs:
        if a.shape != b.shape:
            shapes = f"{brackets(a.shape)} in one model and {brackets(b.shape)} in the other"
            raise ValueError(f'the input "{a.tensor.name}" is {shapes}; try --input-shape')
    others = []
    for call in calls:
        given = dict(zip(graphs[0].inputs, call, strict=True))
        fed = {
            b: given[a] if _stored_alike(a, b) else to_stored(to_real(given[a], a), b)
            for a, b in inputs
        }
        others.append([fed[value] for value in graphs[1].inputs])
    ours = run_engine(judge.engines[0], first.model, calls, judge.threads)
    theirs = run_engine(judge.engines[1], second.model, others, judge.threads)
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
        return judge.is_close(gap, a if a.quant else b, FLOAT_TOLERANCE)

    if all(is_close(gap, *pair) for gap, pair in zip(found, outputs, strict=True)):
        return Comparison(judge.engines, True, found)
    left, right = (
        Cutter(graphs[0], calls, judge.engines[0]),
        Cutter(graphs[1], others, judge.engines[1]),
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
                    return Comparison(judge.engines, False, found, place)
    note = "No node differs once all tensors are exposed; compare the engines on each file alone."
    return Comparison(judge.engines, False, found, notes=[note])


def _stored_alike(a: Value, b: Value) -> bool:
    return a.type == b.type and (a.quant.same_as(b.quant) if a.quant else b.quant is None)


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
