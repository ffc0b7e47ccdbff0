"""Compare a converted model's outputs with its source's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np

from litelower.planning.plan import Plan
from litelower.runtime.executor import Executor
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.calibration import Tensors
from litelower.tools.convert.job import Job
from litelower.tools.float_twin import float_twin, is_dynamic_range
from litelower.tools.media.encoding import to_real, to_stored
from litelower.tools.tolerances import (
    CONVERSION_TOLERANCES,
    FLOAT_TOLERANCE,
    UNMENDED_INT8_TOLERANCE,
    Difference,
    changed_answers,
    difference,
    quantization_problem,
)
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.rewrite import Rewritten
from litelower_lowering.rewrite.sizing import InputSizes
from litelower_models.diagnostics import Code, ModelError
from litelower_models.graph import Array, Model, Signature

CONVERSION_MISMATCH = Code(
    "conversion-mismatch",
    "error",
    "An output of the converted model is further from the source's than the tolerance allows, so "
    "`convert` wrote nothing. With `--batch`, each sample must give what it gave alone.",
)

_STATEFUL_ROUNDS = 3
_RANDOM_CALLS = 2

_SubgraphCalls = list[tuple[int, list[Array]]]  # a subgraph and its inputs, or its outputs


def check_rewrite(result: Model, rewritten: Rewritten, tolerance: float | None) -> list[Difference]:
    """The worst difference of each output over the sizes tried, on the exact NumPy kernels."""
    worst: dict[str, Difference] = {}
    for resizes in rewritten.sample_shapes[:2]:
        before = Plan(rewritten.source, ["numpy"], rewritten.unbatched(resizes))
        for found in _differences(before, Plan(result, ["numpy"], resizes)):
            known = worst.setdefault(found.name, found)
            worst[found.name] = max(known, found, key=lambda each: (bool(each.blank), each.error))
    limit = FLOAT_TOLERANCE if tolerance is None else tolerance
    _raise_for_mismatch((found, found.beyond(limit)) for found in worst.values())
    return list(worst.values())


def _raise_for_mismatch(problems: Iterable[tuple[Difference, str | None]]) -> None:
    findings = [
        CONVERSION_MISMATCH(
            f'the output "{found.name}" differs: {problem}',
            fix=None
            if found.mismatch or found.blank
            else "if that error is acceptable, raise --tolerance",
        )
        for found, problem in problems
        if problem
    ]
    if findings:
        raise ModelError(findings)


def _differences(before: Plan, after: Plan) -> Iterator[Difference]:
    """Where the batch has changed, the source gets the first and the last samples by themselves."""
    with _source_at_fault():
        before.raise_for_errors()
    is_rebatched = before.resizes != after.resizes
    if is_rebatched or _dynamic_range_ops(before) != _dynamic_range_ops(after):
        before, after = _without_dynamic_range(before), _without_dynamic_range(after)
    rounds = range(_STATEFUL_ROUNDS if after.is_stateful else 1)
    entries = (after if is_rebatched else before).entries
    calls = [(i, random_inputs(graph, seed)) for seed in rounds for i, graph in entries.items()]
    actual = None
    for end in (0, -1) if is_rebatched else (0,):
        parts = [(i, _part(each, before.entries[i], end)) for i, each in calls]
        with _source_at_fault():
            expected = _run(before, parts)
        actual = actual or _run(after, calls)
        for index, graph in after.entries.items():
            for position, value in enumerate(graph.outputs):
                pairs = [
                    _paired(ours[position], theirs[position], end, _batches(graph, before))
                    for (called, ours), (_, theirs) in zip(actual, expected, strict=True)
                    if called == index
                ]
                first, second = zip(*pairs, strict=True)
                yield difference(value.tensor.name, second, first, value, value)


@contextmanager
def _source_at_fault() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        fix = "the source does not run here on random inputs; --no-check converts it all the same"
        raise ModelError(replace(finding, fix=fix) for finding in error.diagnostics) from None


def _dynamic_range_steps(plan: Plan) -> Iterator[Step]:
    return (step for graph in plan.graphs for step in graph.steps if is_dynamic_range(step))


def _dynamic_range_ops(plan: Plan) -> Counter[str]:
    return Counter(step.name for step in _dynamic_range_steps(plan))


def _without_dynamic_range(plan: Plan) -> Plan:
    """Another batch or kernel rounds floats otherwise, which quantizing on the fly amplifies."""
    layers = (s for s in _dynamic_range_steps(plan) if s.verdict != "folded")
    twin = Plan(float_twin(plan.model, layers), ["numpy"], plan.resizes)
    return plan if twin.errors() else twin  # as when another node shares the weights


def _batches(graph: Graph, before: Plan) -> tuple[int, int]:
    """The old batch and the new one."""
    pairs = zip(before.entries[graph.index].inputs, graph.inputs, strict=True)
    return next(((a.shape[0], b.shape[0]) for a, b in pairs if a.shape != b.shape), (1, 1))


def _part(inputs: list[Array], graph: Graph, end: int) -> list[Array]:
    """The first or the last samples, as many as `graph` takes. Too few are repeated."""
    return [
        array if array.shape == shape else np.resize(array[-shape[0] if end else 0 :], shape)
        for array, shape in zip(inputs, (value.shape for value in graph.inputs), strict=True)
    ]


def _paired(ours: Array, theirs: Array, end: int, batches: tuple[int, int]) -> tuple[Array, Array]:
    """The samples that both outputs hold."""
    old, new = batches
    axes = [
        i
        for i, pair in enumerate(zip(ours.shape, theirs.shape, strict=False))
        if len(set(pair)) > 1
    ]
    if ours.ndim != theirs.ndim or len(axes) != 1:
        return ours, theirs
    axis = axes[0]
    if ours.shape[axis] * old != theirs.shape[axis] * new:
        return ours, theirs
    count = min(ours.shape[axis], theirs.shape[axis])
    start = ours.shape[axis] - count if end else 0
    return ours.take(range(start, start + count), axis), theirs.take(range(count), axis)


def _run(plan: Plan, calls: _SubgraphCalls) -> _SubgraphCalls:
    executor = Executor(plan)
    runners = {index: executor.runner(graph) for index, graph in plan.entries.items()}
    return [(i, [array.copy() for array in runners[i](*inputs)]) for i, inputs in calls]


def random_calls(model: Model, key: str) -> Iterator[Tensors]:
    """For one signature, with open sizes at which the model is well-formed."""
    signature = next(each for each in model.signatures if each.key == key)
    _, analysis = InputSizes(model, {}, None).analyses(model)[-1]
    for seed in range(_RANDOM_CALLS):
        arrays = random_inputs(analysis.entries[signature.subgraph], seed)
        yield dict(zip(signature.inputs, arrays, strict=True))


def check_translation(
    model: Model, examples: Callable[[str], Iterator[tuple[Tensors, Tensors]]], job: Job
) -> list[Difference]:
    """`examples` gives a signature's calls, each with the outputs that the source computes."""
    is_final = job.quantize == "int8" and not job.can_mend
    default = UNMENDED_INT8_TOLERANCE if is_final else CONVERSION_TOLERANCES[job.quantize]
    limit = default if job.tolerance is None else job.tolerance
    counts_answers = job.tolerance is None and job.calibration is not None
    problems = []
    for signature in model.signatures:
        expected, actual = zip(*_beside(model, signature, examples(signature.key)), strict=True)
        for name in signature.outputs:
            theirs, ours = ([call[name] for call in calls] for calls in (expected, actual))
            found = difference(name, theirs, ours)
            share = changed_answers(theirs, ours) if counts_answers and not found.mismatch else 0
            problems.append((found, quantization_problem(found, limit, share)))
    _raise_for_mismatch(problems)
    return [found for found, _ in problems]


def _beside(
    model: Model, signature: Signature, examples: Iterator[tuple[Tensors, Tensors]]
) -> Iterator[tuple[Tensors, Tensors]]:
    """The source's outputs and the model's in real numbers. Only one call's inputs are held."""
    first = next(examples)
    shapes = {signature.inputs[name]: array.shape for name, array in first[0].items()}
    plan = Plan(model, ["xnnpack", "numpy"], {signature.subgraph: shapes})
    graph = plan.entries[signature.subgraph]
    run = Executor(plan).runner(graph)
    for inputs, expected in chain([first], examples):
        fed = zip(signature.inputs, graph.inputs, strict=True)
        results = run(*(to_stored(inputs[name], value) for name, value in fed))
        real = (to_real(a, value).copy() for a, value in zip(results, graph.outputs, strict=True))
        yield expected, dict(zip(signature.outputs, real, strict=True))
