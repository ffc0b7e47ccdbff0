"""Seeded random inputs that a model accepts and that give outputs worth comparing."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from litelower.planning.plan import InputShapes, resolve_shapes
from litelower_lowering.analysis.validation import paired
from litelower_lowering.analysis.walk import Analysis
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import ModelError
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Array

_Uses = Mapping[Value, list[tuple[Step, int]]]

# Their output holds their first input's numbers, so its uses bound that input too.
_MOVERS = frozenset(
    {"CAST", "EXPAND_DIMS", "GATHER", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE"}
)
# The operand that holds the shape of the first output.
_SHAPE_OPERANDS = {"RESHAPE": 1, "BROADCAST_TO": 1, "FILL": 0, "TRANSPOSE_CONV": 0, "SCATTER_ND": 2}
_SMALL = 5


def random_inputs(
    model: ModelSource | Graph, seed: int = 0, input_shapes: InputShapes | None = None
) -> list[Array]:
    """One array for each input of a model's main subgraph, or of an analysed graph.

    Floats are uniform in [-1, 1), or in (0, 1] where they go into a logarithm or a root. Quantized
    inputs and plain bytes cover their type. Other integers are small, positive, and inside whatever
    they index; one that gives a shape gives the declared shape.
    """
    if not isinstance(model, Graph):
        parsed = read_model(model)
        model = Analysis(parsed).entry(0, resolve_shapes(parsed, input_shapes)[0])
    if model.diagnostics and (errors := model.errors()):  # an input itself may be ill-formed
        raise ModelError(errors)
    uses = defaultdict(list)
    for step in model.steps:
        for position, value in enumerate(step.inputs):
            if value is not None and step.verdict != "invalid":
                uses[value].append((step, position))
    rng = np.random.default_rng(seed)
    return [np.asarray(_draw(value, uses, rng), value.dtype) for value in model.inputs]


def _draw(value: Value, uses: _Uses, rng: np.random.Generator) -> Array:
    shape, kind = value.shape, value.dtype.kind
    if kind == "O":
        return np.full(shape, b"text", object)
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind == "c":
        return np.asarray(rng.uniform(-1, 1, shape) + 1j * rng.uniform(-1, 1, shape))
    reached = list(_reached(value, uses))
    if kind == "f":
        unit = rng.random(shape, np.float32)
        is_positive = any(step.name in ("LOG", "SQRT", "RSQRT", "POW") for step, _ in reached)
        return 1 - unit if is_positive else 2 * unit - 1
    for step, position in uses.get(value, ()):
        if (fixed := _shape_operand(step, position)) is not None and len(fixed) == value.size:
            return np.reshape(fixed, shape)
    if bounds := [bound for use in reached if (bound := _index_bound(*use)) is not None]:
        return rng.integers(0, np.clip(min(bounds), 1, np.iinfo(value.dtype).max), shape)
    if value.dtype.itemsize <= 2:
        limits = np.iinfo(value.dtype)
        return rng.integers(limits.min, limits.max, shape, value.dtype, endpoint=True)
    return rng.integers(1, _SMALL, shape)


def _reached(value: Value, uses: _Uses) -> Iterator[tuple[Step, int]]:
    """The nodes that get `value`'s numbers, each with the position at which it gets them."""
    pending, seen = [value], {value}
    while pending:
        for step, position in uses.get(pending.pop(), ()):
            yield step, position
            if step.name in _MOVERS and position == 0 and not seen.issuperset(step.outputs):
                seen.update(step.outputs)
                pending += step.outputs


def _shape_operand(step: Step, position: int) -> tuple[int, ...] | None:
    """What an operand that shapes the output must hold, by the output's declaration."""
    if step.definition is None or not paired(step)[position][0].static:
        return None
    declared = step.output.tensor.shape
    if step.name == "RESHAPE" and math.prod(declared) != step.input().size:
        return (*[1] * (step.input(1).size - 1), step.input().size)  # the declaration is open
    if _SHAPE_OPERANDS.get(step.name) == position or (step.name, position) == ("SLICE", 2):
        return declared
    if step.name.startswith("RESIZE"):
        return declared[1:3]
    return tuple(range(step.input(position).size)) if step.name == "TRANSPOSE" else None


def _index_bound(step: Step, position: int) -> int | None:
    """One more than the largest value that an operand may hold, if it is an index."""
    if step.definition is None:
        return None
    match step.name, position:
        case "GATHER", 1:
            shape = step.input(0).shape
            return shape[step.options["axis"] % len(shape)] if shape else 1
        case "GATHER_ND", 1:
            depth = step.input(1).shape[-1:] or (1,)
            return min(step.input(0).shape[: depth[0]], default=1)
        case "EMBEDDING_LOOKUP", 0:
            return min(step.input(1).shape[:1], default=1)
        case "ONE_HOT", 0:
            return min(step.input(1).ints(), default=1) if step.input(1).is_constant else 2
        case "SCATTER_ND" | "SPARSE_TO_DENSE", 0:
            return min(step.output.shape, default=1)
        case ("SLICE" | "STRIDED_SLICE" | "SEGMENT_SUM", 1) | ("DYNAMIC_UPDATE_SLICE", 2):
            return 1
    operand = paired(step)[position][0]
    return 1 if operand.name in ("axis", "axes") else None
