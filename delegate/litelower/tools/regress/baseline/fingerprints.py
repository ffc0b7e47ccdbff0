"""A few numbers that stand for an array, and that rounding barely moves, unlike a hash.

A fingerprint is the array's norm, and then random projections of it. Two fingerprints are about
as far apart as their arrays. Baselines store them, so how they are made must never change.
"""

from __future__ import annotations

import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from litelower.loading import load
from litelower.planning.plan import Plan
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.compare.detectors import before_suppression
from litelower.tools.tolerances import (
    FLOAT_TOLERANCE,
    LARGEST_TOLERANCE,
    QUANTIZED_TOLERANCE,
    allowance,
    difference,
    is_quantized,
)
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.quant.fixed_point import dequantize
from litelower_models.diagnostics import ModelError
from litelower_models.graph import Array, Model

Fingerprint = list[float]

PROJECTIONS = 16  # for an output; weights do not amplify rounding, so one is enough for them
_CHUNK = 2**20
_STATEFUL_CALLS = 3


def distance(first: Fingerprint, second: Fingerprint) -> float:
    """An estimate of the relative RMS error between their arrays."""
    apart = max(abs(first[0] - second[0]), math.dist(first[1:], second[1:]))
    return apart and apart / (max(first[0], second[0]) or apart)


def of_weights(plan: Plan) -> list[Fingerprint]:
    """One for each constant that holds real numbers, as opposed to sizes or indices."""
    constants = {
        (value.subgraph, value.index): value
        for graph in plan.graphs
        for step in graph.steps
        for value in step.operands
        if value.is_constant and value.tensor.data is not None
    }
    weights = (v for v in constants.values() if v.quant or v.dtype.kind in "fc")
    found = (_fingerprint([value.array], value, 1) for value in weights)
    return sorted(each for each in found if each[0])  # converters add and drop biases of zeros


def count_lost(recorded: Sequence[Fingerprint], found: Sequence[Fingerprint]) -> int:
    """How many of the recorded weights are no longer anywhere among the sorted `found`."""
    norms = [each[0] for each in found]

    def is_kept(old: Fingerprint) -> bool:
        start = bisect_left(norms, old[0] * (1 - FLOAT_TOLERANCE))
        end = bisect_right(norms, old[0] * (1 + FLOAT_TOLERANCE))
        return any(distance(old, found[i]) <= FLOAT_TOLERANCE for i in range(start, end))

    return sum(not is_kept(old) for old in recorded)


def of_outputs(model: Model) -> dict[str, Fingerprint]:
    """On the exact kernels, whatever back ends the baseline is for. None of what cannot run."""
    return {
        name: _fingerprint(arrays, value, PROJECTIONS)
        for name, value, arrays, _ in _outputs(model, ["numpy"])
    }


def output_tolerances(model: Model) -> dict[str, float]:
    """How far another CPU may move each output, judged by how far another back end moves it.

    An output that this moves beyond all tolerance, as a random one, is left out.
    """
    others = {name: arrays for name, _, arrays, _ in _outputs(model, ["xnnpack", "numpy"])}
    tolerances = {}
    for name, value, arrays, is_rounded in _outputs(model, ["numpy"]):
        least = QUANTIZED_TOLERANCE if is_rounded or value.dtype.kind in "biu" else FLOAT_TOLERANCE
        spread = difference(name, arrays, others.get(name, arrays), value, value)
        if (tolerance := allowance([spread], least)) < LARGEST_TOLERANCE:
            tolerances[name] = float(f"{tolerance:.2g}")
    return tolerances


def tensor_label(model: Model, subgraph: int, role: str, position: int) -> str:
    """Tensor names change from one conversion to the next, so a tensor goes by its position."""
    key = next((s.key for s in model.signatures if subgraph and s.subgraph == subgraph), None)
    return f"{role} {position}" + (f' of "{key}"' if key is not None else "")


def _outputs(model: Model, backends: list[str]) -> Iterator[tuple[str, Value, list[Array], bool]]:
    """Each output of each signature over its seeded calls, and whether quantized nodes give it."""
    with suppress(ModelError):
        main = load(before_suppression(model), backends)
        keys = {signature.subgraph: signature.key for signature in model.signatures}
        for index, graph in main.executor.plan.entries.items():
            with suppress(ModelError):
                function = main.signature(keys[index]) if index else main
                seeds = range(_STATEFUL_CALLS if graph.state else 1)
                calls = [function(*random_inputs(graph, seed)) for seed in seeds]
                for position, value in enumerate(function.outputs.values()):
                    name = tensor_label(model, index, "output", position)
                    yield name, value, [call[position] for call in calls], is_quantized(graph.steps)


def _fingerprint(arrays: Sequence[Array], value: Value, count: int) -> Fingerprint:
    random = np.random.RandomState(0)  # NumPy promises never to change this stream
    squares, sums = 0.0, np.zeros(count)
    for numbers in (_numbers(array, value) for array in arrays):
        for start in range(0, numbers.size, _CHUNK):
            chunk = np.nan_to_num(numbers[start : start + _CHUNK].astype(float), posinf=0, neginf=0)
            factors = random.uniform(-math.sqrt(3), math.sqrt(3), chunk.size)  # of variance 1
            sums += np.bincount(random.randint(count, size=chunk.size), chunk * factors, count)
            squares += float(chunk @ chunk)
    return [float(f"{number:.6g}") for number in (math.sqrt(squares), *sums)]


def _numbers(array: Array, value: Value) -> Array:
    if array.dtype.kind in "OS":
        return np.array([zlib.crc32(text) for text in array.flat])
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag]).ravel()
    return (dequantize(array, value) if value.quant else array).ravel()
