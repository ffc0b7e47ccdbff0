"""Carry a new batch size into the constants that have the old one baked in."""

from __future__ import annotations

import math
from dataclasses import replace

from litelower_lowering.analysis.entries import analyse
from litelower_lowering.analysis.export import indices
from litelower_lowering.analysis.walk import Analysis
from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import with_size
from litelower_lowering.rewrite.editing import Change, add_named, change_at, copy_model
from litelower_lowering.rewrite.sizing import InputSizes
from litelower_models.diagnostics import Code, ModelError, brackets
from litelower_models.graph import Model, Shape

AMBIGUOUS_BATCH = Code(
    "ambiguous-batch",
    "error",
    "`convert --batch` met a Reshape with a constant target in which no single dimension stands "
    "for the batch, so it cannot tell which one to change.",
)


def rebatch(model: Model, sizing: InputSizes, changes: list[Change]) -> Model:
    """A copy of the model, with the same node indices, whose constants fit the new batch."""
    refusal = None
    for resizes in sizing.candidates():
        entries = analyse(model, resizes, sizing.unbatched(resizes)).entries
        if errors := [error for graph in entries.values() for error in graph.errors()]:
            refusal = refusal or ModelError(dict.fromkeys(errors))
            continue
        result = copy_model(model)
        for index, graph in entries.items():
            batches = sizing.old_batches[index], sizing.batch or 1
            rebatcher = _Rebatcher(model, graph, result, *batches)
            rebatcher.entry(index, resizes[index])
            changes += rebatcher.changes
        return result
    assert refusal is not None
    raise refusal


class _Rebatcher(Analysis):
    """Walks the graph with the new batch, beside `before`, its analysis with the old one."""

    def __init__(self, model: Model, before: Graph, result: Model, old: int, new: int) -> None:
        super().__init__(model)
        self.changes: list[Change] = []
        self._before, self._old, self._new = before, old, new
        self._target = result.subgraphs[before.index]

    def adjust(self, step: Step) -> None:
        if step.subgraph != self._before.index or step.node.is_custom:
            return
        before = self._before.steps[step.index]
        position = 2 if step.name == "TRANSPOSE_CONV" else 0
        if before.op is None or len(step.inputs) <= position:
            return
        data, earlier = step.input(position), before.input(position)
        if data.dynamic or data.shape == earlier.shape or data.rank != earlier.rank:
            return
        for value in step.operands[1:]:
            self._resize_state(step, value)
        if step.name == "RESHAPE":
            self._reshape(step, before)
        elif data.shape[0] != earlier.shape[0]:
            self._first_size(step, before, earlier.shape[0], data.shape[0])

    def _resize_state(self, step: Step, value: Value) -> None:
        if value.is_variable and not value.resized and value.shape[:1] == (self._old,):
            shape = with_size(value.shape, 0, self._new)
            message = f"the state {brackets(value.shape)} became {brackets(shape)}"
            self.changes.append(change_at(step, "rebatch", message))
            tensor = self._target.tensors[value.index]
            value.shape, value.resized = shape, True
            tensor.shape, tensor.shape_signature = shape, None

    def _reshape(self, step: Step, before: Step) -> None:
        target = before.output.shape if before.inputs[1] is None else _baked(step, before, 1)
        if target is None:
            return
        old, new, shape = before.input().shape, step.input().shape, before.output.shape
        axes = [axis for axis in range(len(old)) if old[axis] != new[axis]]
        outer = math.prod(old[: axes[0]])
        # The batch keeps its place in memory. Outermost, it may be merged with the next axis.
        places = [
            axis
            for axis, size in enumerate(shape)
            if math.prod(shape[:axis]) == outer
            and (size % self._old == 0 if axes[0] == 0 else size == old[axes[0]])
        ]
        if len(axes) == 1 and places:
            if target[places[0]] != -1:
                size = shape[places[0]] // self._old * self._new
                self._set(step, 1, "target", target, with_size(target, places[0], size))
        elif -1 not in target:
            message = (
                f"its input goes from {brackets(old)} to {brackets(new)}, and no one size in the "
                f"target {brackets(target)} is the batch"
            )
            finding = AMBIGUOUS_BATCH(message, fix="convert the original model with that batch")
            raise ModelError([step.locate(finding)])

    def _first_size(self, step: Step, before: Step, old: int, new: int) -> None:
        """For the other operands that span the whole first axis."""
        position = {"TRANSPOSE_CONV": 0, "SLICE": 2, "STRIDED_SLICE": 2}.get(step.name)
        sizes = None if position is None else _baked(step, before, position)
        if position is None or not sizes or sizes[0] != old:
            return
        masks = ("shrink_axis_mask", "new_axis_mask", "ellipsis_mask", "end_mask")
        is_partial = position and (_baked(step, before, 1) or (1,))[0] != 0
        if not is_partial and not any(before.options.get(mask, 0) & 1 for mask in masks):
            self._set(step, position, "sizes", sizes, with_size(sizes, 0, new))

    def _set(self, step: Step, position: int, role: str, old: Shape, new: Shape) -> None:
        value, node = indices(new), self._target.nodes[step.index]
        if position < len(step.inputs) and (given := step.inputs[position]):
            value = replace(value, type=given.type, source=value.array.astype(given.dtype))
        index = add_named(self._target, value, step.label)
        step.inputs = (*step.inputs[:position], value, *step.inputs[position + 1 :])
        node.inputs = (*node.inputs[:position], index, *node.inputs[position + 1 :])
        if step.name == "RESHAPE":
            node.options = None
        message = f"the {role} {brackets(old)} became {brackets(new)}"
        self.changes.append(change_at(step, "rebatch", message))


def _baked(step: Step, before: Step, position: int) -> Shape | None:
    """An operand's values, if they are constant and did not follow the batch by themselves."""
    now, earlier = step.input(position), before.input(position)
    is_baked = now.is_constant and earlier.is_constant and now.ints() == earlier.ints()
    return now.ints() if is_baked else None
