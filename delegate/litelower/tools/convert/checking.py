"""Compare a converted model's outputs with its source's, on the exact NumPy kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from litelower.planning.plan import Plan
from litelower.runtime.executor import Executor
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.convert.job import Translation
from litelower.tools.media.encoding import to_stored
from litelower.tools.tolerances import Difference, difference
from litelower_lowering.analysis.export import new_value
from litelower_lowering.ir.steps import Graph
from litelower_lowering.ops.common.contraction import Contraction
from litelower_lowering.ops.quant.fixed_point import dequantize
from litelower_lowering.rewrite import Rewritten
from litelower_lowering.rewrite.editing import copy_model
from litelower_models.diagnostics import Code, ModelError
from litelower_models.format import storage
from litelower_models.format.reader import read_model
from litelower_models.graph import Array, Model, Tensor

CONVERSION_MISMATCH = Code(
    "conversion-mismatch",
    "error",
    "An output of the converted model is further from the source's than the tolerance allows, so "
    "`convert` wrote nothing. With `--batch`, each sample must give what it gave alone.",
)

_STATEFUL_ROUNDS = 3

Calls = list[tuple[int, list[Array]]]  # a subgraph and its inputs, or its outputs


def raise_for_mismatch(differences: Sequence[Difference], tolerance: float) -> None:
    findings = []
    for found in differences:
        if found.mismatch or not found.relative_rms <= tolerance:
            error = f"the relative RMS error is {found.relative_rms:.2g}, over {tolerance:g}"
            message = f'the output "{found.name}" differs: {found.mismatch or error}'
            fix = None if found.mismatch else "if that error is acceptable, raise --tolerance"
            findings.append(CONVERSION_MISMATCH(message, fix=fix))
    if findings:
        raise ModelError(findings)


def check_rewrite(source: Model, result: Model, rewritten: Rewritten) -> list[Difference]:
    """The worst difference of each output, over the sizes tried."""
    worst: dict[str, Difference] = {}
    for resizes in rewritten.trials[:2]:
        before = Plan(source, ["numpy"], rewritten.unbatched(resizes))
        for found in _differences(before, Plan(result, ["numpy"], resizes)):
            known = worst.setdefault(found.name, found)
            worst[found.name] = max(known, found, key=lambda each: each.relative_rms)
    return list(worst.values())


def _differences(before: Plan, after: Plan) -> Iterator[Difference]:
    """Where the batch has changed, the source gets the first and the last samples by themselves."""
    with _source_at_fault():
        before.raise_for_errors()
    is_rebatched = before.resizes != after.resizes
    if is_rebatched:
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
                yield difference(value.tensor.name, first, second, value, value)


@contextmanager
def _source_at_fault() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        fix = "the source does not run here on random inputs; --no-check converts it all the same"
        raise ModelError(replace(finding, fix=fix) for finding in error.diagnostics) from None


def _without_dynamic_range(plan: Plan) -> Plan:
    """Another batch rounds floats otherwise, and quantizing on the fly would amplify that."""
    model = copy_model(plan.model)
    for step in (step for graph in plan.graphs for step in graph.steps):
        if isinstance(step.op, Contraction) and step.output.type == "float32":
            weights = step.input(1)
            if weights.quant and weights.tensor.data is not None:
                real = storage.encode(dequantize(weights.array, weights), "float32")
                tensor = Tensor(weights.tensor.name, "float32", weights.shape, real)
                model.subgraphs[step.subgraph].tensors[weights.index] = tensor
    twin = Plan(model, ["numpy"], plan.resizes)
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


def _run(plan: Plan, calls: Calls) -> Calls:
    executor = Executor(plan)
    runners = {index: executor.runner(graph) for index, graph in plan.entries.items()}
    return [(i, [array.copy() for array in runners[i](*inputs)]) for i, inputs in calls]


def check_translation(translation: Translation) -> list[Difference]:
    """Against the outputs that TensorFlow computed from the source."""
    model, differences = read_model(translation.content), []
    for signature in model.signatures:
        examples, index = translation.examples[signature.key], signature.subgraph
        shapes = {signature.inputs[name]: array.shape for name, array in examples[0][0].items()}
        plan = Plan(model, ["numpy"], {index: shapes})
        graph, names = plan.entries[index], {i: name for name, i in signature.inputs.items()}
        calls = [
            (index, [to_stored(inputs[names[value.index]], value) for value in graph.inputs])
            for inputs, _ in examples
        ]
        results = [dict(zip(graph.outputs, arrays, strict=True)) for _, arrays in _run(plan, calls)]
        for name, tensor in signature.outputs.items():
            value, expected = graph.values[tensor], [outputs[name] for _, outputs in examples]
            actual = [result[value] for result in results]
            differences.append(difference(name, actual, expected, value, new_value((), "float32")))
    return differences
