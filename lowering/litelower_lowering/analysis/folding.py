"""Give constant values to the outputs of nodes that need no run-time input."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from litelower_lowering.execution.evaluation import Deferred, evaluate_constants, is_no_op
from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import INDEX
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import Fault

_LARGEST_EAGER_BYTES = 2**12
_MOST_DEFERRED_NODES = 16  # behind one constant, all of which run each time that it is read
ORDINARY_GROWTH = 16  # int2 weights become float32 ones


class Folder:
    def __init__(self) -> None:
        self._generated_bytes = 0
        self._stored_bytes: int | None = None
        self._deferred_nodes: dict[Value, int] = {}

    def fold(self, step: Step) -> bool:
        """Fold a resolved node if its value is known now. Raises Fault or ModelError."""
        assert step.definition is not None
        changes_state = step.definition.stateful or bool(step.bodies)
        changes_state = changes_state or any(output.is_variable for output in step.outputs)
        # Reading a variable tensor is no reason to compute an empty result.
        if is_no_op(replace(step, state=()) if step.state and not changes_state else step):
            for output in step.outputs:
                output.source = np.empty(output.shape, output.dtype)
            return True
        if step.definition.stateful or step.state or step.bodies:
            return False
        read = [] if step.definition.shapes_only else step.operands
        if not all(value.is_constant for value in read):
            return False
        made, given = (sum(value.nbytes for value in values) for values in (step.outputs, read))
        if max(made, given) <= _LARGEST_EAGER_BYTES:
            self._fold_now(step)
            return True
        if self._stored_bytes is None:
            self._stored_bytes = step.analysis.model.stored_bytes()
        weights = ORDINARY_GROWTH * self._stored_bytes  # the most that the file's own can become
        nodes = 1 + sum(self._deferred_nodes.get(value, 0) for value in read)
        # Weights are converted only when a back end packs them, so that inspecting reads none.
        # Sizes and indices are needed sooner, and their faults belong in the report.
        if nodes <= _MOST_DEFERRED_NODES and all(map(_holds_weights, step.outputs)):
            if made > min(ORDINARY_GROWTH * given, weights):
                self._charge(made)
            for position, output in enumerate(step.outputs):
                make = Deferred(step, position)
                output.source = make if made > _LARGEST_EAGER_BYTES else cache(make)
                self._deferred_nodes[output] = nodes
            return True
        # This result is kept, and a sparse or generated input may be far larger than the file.
        self._charge(made + (given if given > weights else 0), allowance=self._stored_bytes)
        self._fold_now(step)
        return True

    def _fold_now(self, step: Step) -> None:
        for output, array in zip(step.outputs, evaluate_constants(step), strict=True):
            if output.dynamic:
                self._charge(array.nbytes)
            output.source, output.shape, output.dynamic = array, array.shape, None

    def _charge(self, size: int, allowance: int = 0) -> None:
        if self._generated_bytes + size > limits.LARGEST_FOLDED_BYTES + allowance:
            raise Fault(
                limits.LIMIT_EXCEEDED,
                f"folding it takes {size} bytes, and the limit for all of a model's generated "
                f"constants is {limits.LARGEST_FOLDED_BYTES}",
            )
        self._generated_bytes += size


def _holds_weights(value: Value) -> bool:
    return not value.dynamic and value.type not in (*INDEX, "bool")
