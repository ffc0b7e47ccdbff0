"""Rounded weights shift a layer by their error times its mean input, which its bias can undo."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litelower.planning.plan import Plan
from litelower.tools.convert.quantize.baseline import Baseline
from litelower.tools.damage.reference import stored_form
from litelower.tools.media.encoding import to_real, to_stored
from litelower_lowering.ir.steps import Step
from litelower_models.format import storage
from litelower_models.graph import Array, Model


def correct_biases(model: Model, baseline: Baseline) -> int:
    """Edit `model`, a quantized form of the baseline's. Returns how many layers have changed."""
    entries, count = Plan(model, [], has_own_host=False).entries, 0
    for number, entry in baseline.entries.items():
        subgraph = model.subgraphs[number]
        writers = {value: step for step in entries[number].steps for value in step.outputs}
        by_index = {value.index: step for value, step in writers.items()}
        for source in _layers(entry.graph.steps):
            step, means = by_index[source.output.index], entry.extremes.means(source.input().index)
            weights, bias = stored_form(step.input(1), writers), step.input(2)
            if not weights.quant or bias.tensor.data is None:
                continue
            error = to_real(weights.array, weights) - source.input(1).array
            if (shift := _shift(source, error, means)) is None:
                continue
            corrected = to_stored(to_real(bias.array, bias) - shift, bias)
            subgraph.tensors.append(replace(bias.tensor, data=storage.encode(corrected, bias.type)))
            node = subgraph.nodes[step.index]
            node.inputs, count = (*node.inputs[:2], len(subgraph.tensors) - 1), count + 1
    return count


def _layers(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        if step.name in ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"):
            constants = [value for value in step.operands[1:] if value.tensor.data is not None]
            if step.verdict == "ready" and len(constants) == 2:
                yield step


def _shift(step: Step, error: Array, means: Array) -> Array | None:
    """Of each output channel, away from the padding."""
    if step.name == "DEPTHWISE_CONV_2D":
        return np.asarray(error.sum((0, 1, 2)) * means.repeat(error.shape[-1] // len(means)))
    if error.shape[-1] % len(means):  # a grouped convolution
        return None
    return np.asarray(error.reshape(len(error), -1, len(means)).sum(1) @ means)
