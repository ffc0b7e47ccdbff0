"""Validate a dynamic node when it runs, for the shapes and values of that call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from litelower_lowering.analysis.validation import paired, resolve
from litelower_lowering.execution.evaluation import located, static_kernel
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.diagnostics import Fault
from litelower_models.graph import Array, Shape

REMEMBERED_SHAPES = 64

# For each input: its shape, and its bytes where the definition reads them as it parses.
Seen = tuple[Shape, bytes | None] | None


class DynamicNode:
    """A node that is checked for the shapes and values of each call. Call it like a kernel."""

    def __init__(self, step: Step, runtime: Runtime) -> None:
        is_static = [operand.static for operand, _ in paired(step)]

        @lru_cache(REMEMBERED_SHAPES)
        def resolved(*seen: Seen) -> Step:
            inputs = (
                value and actual and _as_seen(value, *actual)
                for value, actual in zip(step.inputs, seen, strict=True)
            )
            try:
                return resolved_for(step, tuple(inputs))
            except Fault as fault:
                raise located(fault, step) from None

        self.step, self.resolved, self._is_static = step, resolved, is_static
        self._kernel = lru_cache(REMEMBERED_SHAPES)(
            lambda *seen: static_kernel(resolved(*seen), runtime)
        )

    def __call__(self, *inputs: Array | None) -> Sequence[Array]:
        seen = [
            None if array is None else (array.shape, array.tobytes() if static else None)
            for array, static in zip(inputs, self._is_static, strict=True)
        ]
        return self._kernel(*seen)(*inputs)

    def resolved_for_shapes(self, shapes: Mapping[Value, Shape]) -> Step:
        """For a node whose static operands are constants. A call with these shapes reuses it."""
        seen = [
            value and (shapes.get(value, value.shape), value.array.tobytes() if static else None)
            for value, static in zip(self.step.inputs, self._is_static, strict=True)
        ]
        return self.resolved(*seen)


def dynamic_kernel(step: Step, runtime: Runtime) -> Runner:
    """Like `static_kernel`, for a node whose shapes are not known at load."""
    if step.op is not None:  # its inputs were known, or its definition copes without them
        return static_kernel(step, runtime)
    return DynamicNode(step, runtime)


def resolved_for(step: Step, inputs: tuple[Value | None, ...]) -> Step:
    """A copy of a dynamic node that reads `inputs`, whose shapes are known. Raises Fault."""
    outputs = tuple(replace(output, dynamic=None, resized=True) for output in step.outputs)
    actual = replace(step, inputs=inputs, outputs=outputs, verdict="ready", diagnostics=[])
    resolve(actual)
    return actual


def _as_seen(value: Value, shape: Shape, content: bytes | None) -> Value:
    if value.is_constant or (content is None and not value.dynamic):
        return value
    source = value.source if content is None else np.frombuffer(content, value.dtype).reshape(shape)
    return replace(value, shape=shape, dynamic=None, source=source)
