"""A quantized model restated in floats, with its own weights or with those of its source.

The quantized graph is the one that is studied, so the two files need not name or order their
tensors alike, and channels may have been rescaled between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np

from litelower.tools.damage.running import CONVERSIONS, FILTERS
from litelower.tools.float_twin import float_twin, with_plain_weights
from litelower.tools.media.encoding import to_real
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.rewrite.editing import copy_model
from litelower_models.format import storage
from litelower_models.graph import Array, Model, Node

_HALF_PRECISION = 2**-10


def in_floats(model: Model, graph: Graph) -> Model:
    """`model` with no rounding of activations in `graph`. Tensors keep their indices."""
    steps = [s for s in graph.steps if any(v.quant for v in (*s.operands, *s.outputs))]
    twin = copy_model(float_twin(model, steps))
    subgraph = twin.subgraphs[graph.index]
    for step in steps:
        if step.name in CONVERSIONS:
            subgraph.nodes[step.index] = Node("CAST", step.node.inputs, step.node.outputs)
    return with_plain_weights(twin, [graph])


def stored_form(value: Value, writers: dict[Value, Step]) -> Value:
    """The constant behind a DEQUANTIZE, or else the value itself."""
    writer = writers.get(value)
    return writer.input() if writer and writer.name == "DEQUANTIZE" else value


def with_source_weights(twin: Model, graph: Graph, source: Graph) -> tuple[Model, Model | None]:
    """`twin` with those constants of `source` that round to its own, and then with all of them.

    The second is None if it would be the same. Other constants were rescaled, or they are wrong.
    """
    near, every, has_others = copy_model(twin), copy_model(twin), False
    writers = {value: step for step in graph.steps for value in step.outputs}
    for ours, theirs in _paired_steps(graph, source):
        is_near = False
        for value, original in zip(ours.inputs, theirs.inputs, strict=False):
            if not (value and original and value.is_constant and original.is_constant):
                continue
            if twin.subgraphs[graph.index].tensors[value.index].data is None:
                continue  # nodes compute it from other constants
            stored = stored_form(value, writers)
            is_rounded = stored.quant is not None or stored.type == "float16"
            # A bias may make up for the rounding of the weights, so it goes with them.
            follows = is_near and ours.name in FILTERS
            if (
                not (is_rounded or follows)
                or original.dtype.kind != "f"
                or original.size != value.size
            ):
                continue
            exact = original.array.reshape(value.shape)
            is_near = follows or _rounds_to(exact, stored)
            has_others |= not is_near
            for model in (near, every) if is_near else (every,):
                tensors = model.subgraphs[graph.index].tensors
                data = storage.encode(exact, "float32")
                tensors[value.index] = replace(tensors[value.index], data=data)
    return near, every if has_others else None


def _rounds_to(exact: Array, stored: Value) -> bool:
    real = to_real(stored.array, stored)
    if stored.quant:
        step: Array = stored.quant.broadcast(stored.rank)[0].astype(np.float32)
    else:
        step = _HALF_PRECISION * np.abs(exact) + np.finfo(np.float16).tiny
    with np.errstate(all="ignore"):
        return bool((np.abs(real - exact) <= step + 1e-6 * np.abs(exact)).all())


def _paired_steps(graph: Graph, source: Graph) -> Iterator[tuple[Step, Step]]:
    """By name where that is unique, and the rest in the order in which they run."""
    ours, theirs = (
        [s for s in each.steps if s.verdict != "folded" and s.outputs and s.name not in CONVERSIONS]
        for each in (graph, source)
    )

    def kind(step: Step) -> tuple[object, ...]:
        return step.name, step.output.shape, *(value.size for value in step.operands[:2])

    named: dict[object, list[Step]] = {}
    for step in theirs:
        named.setdefault((step.label, kind(step)), []).append(step)
    pairs = {s: found[0] for s in ours if len(found := named.get((s.label, kind(s)), [])) == 1}
    yield from pairs.items()
    taken = set(pairs.values())
    ours, theirs = [s for s in ours if s not in pairs], [s for s in theirs if s not in taken]
    matcher = SequenceMatcher(None, list(map(kind, ours)), list(map(kind, theirs)), autojunk=False)
    for first, second, count in matcher.get_matching_blocks():
        yield from zip(ours[first : first + count], theirs[second : second + count], strict=True)
