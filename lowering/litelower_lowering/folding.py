"""Give constant values to the outputs of nodes that need no run-time input."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from litelower_lowering import limits
from litelower_lowering.evaluation import is_no_op, static_kernel
from litelower_lowering.runtime import Runtime
from litelower_lowering.steps import Step
from litelower_lowering.values import Value
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array

_LARGEST_EAGER_BYTES = 2**12
_LONGEST_DEFERRED_CHAIN = 16
_ORDINARY_GROWTH = 8  # int4 weights become float32 ones


class Folder:
    def __init__(self) -> None:
        self._grown_bytes = 0
        self._chain: dict[Value, int] = {}

    def fold(self, step: Step) -> bool:
        """Fold a resolved node if its value is known now. Raises Fault or ModelError."""
        assert step.definition is not None
        shapes_only = step.definition.shapes_only
        if is_no_op(step):
            for output in step.outputs:
                output.source = np.empty(output.shape, output.dtype)
            return True
        if step.definition.stateful or step.state or step.bodies:
            return False
        if not shapes_only and not all(value.is_constant for value in step.operands):
            return False
        made = sum(output.nbytes for output in step.outputs)
        self._charge(made, 0 if shapes_only else sum(value.nbytes for value in step.operands))
        chain = 1 + max((self._chain.get(value, 0) for value in step.operands), default=0)
        is_sized = not any(output.dynamic for output in step.outputs)
        is_float = all(output.type == "float32" for output in step.outputs)
        is_large = made > _LARGEST_EAGER_BYTES
        is_widening = len(step.operands) == 1 and is_float
        # Weights are converted only when a back end packs them, so inspecting reads none. A chain
        # of such nodes has one input each, or its cost could double at every link.
        if (
            is_sized
            and is_large
            and (is_widening or chain == 1)
            and chain < _LONGEST_DEFERRED_CHAIN
        ):
            for position, output in enumerate(step.outputs):
                output.source = partial(_evaluate_one, step, position)
                self._chain[output] = chain
            return True
        for output, array in zip(step.outputs, _evaluate(step), strict=True):
            output.source, output.shape, output.dynamic = array, array.shape, None
        return True

    def _charge(self, made: int, read: int) -> None:
        if made > _ORDINARY_GROWTH * read:
            if self._grown_bytes + made > limits.LARGEST_FOLDED_BYTES:
                raise Fault(
                    limits.LIMIT_EXCEEDED,
                    f"it makes a constant of {made} bytes, and the limit for a model's generated "
                    f"constants is {limits.LARGEST_FOLDED_BYTES}",
                )
            self._grown_bytes += made


def _evaluate(step: Step) -> Sequence[Array]:
    def known(value: Value) -> Array:
        if step.definition and step.definition.shapes_only:
            return np.broadcast_to(np.zeros((), value.dtype), value.shape)
        return value.array

    return static_kernel(step, Runtime())(*(value and known(value) for value in step.inputs))


def _evaluate_one(step: Step, position: int) -> Array:
    return _evaluate(step)[position]
