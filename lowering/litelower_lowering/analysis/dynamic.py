"""Validate a dynamic node when it runs, for the shapes and values of that call."""

from __future__ import annotations

from collections.abc import Sequence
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

_REMEMBERED_SHAPES = 64


def dynamic_kernel(step: Step, runtime: Runtime) -> Runner:
    """Like `static_kernel`, but the node is checked for the shapes and values of each call."""
    if step.op is not None:  # its inputs were known, or its definition copes without them
        return static_kernel(step, runtime)
    is_static = [operand.static for operand, _ in paired(step)]

    @lru_cache(_REMEMBERED_SHAPES)
    def specialise(*seen: tuple[Shape, bytes | None] | None) -> Runner:
        inputs = (
            value and actual and _as_seen(value, *actual)
            for value, actual in zip(step.inputs, seen, strict=True)
        )
        outputs = (replace(output, dynamic=None, resized=True) for output in step.outputs)
        actual = replace(step, inputs=tuple(inputs), outputs=tuple(outputs), diagnostics=[])
        try:
            resolve(actual)
        except Fault as fault:
            raise located(fault, step) from None
        return static_kernel(actual, runtime)

    def run(*inputs: Array | None) -> Sequence[Array]:
        seen = (
            None if array is None else (array.shape, array.tobytes() if static else None)
            for array, static in zip(inputs, is_static, strict=True)
        )
        return specialise(*seen)(*inputs)

    return run


def _as_seen(value: Value, shape: Shape, content: bytes | None) -> Value:
    source = value.source if content is None else np.frombuffer(content, value.dtype).reshape(shape)
    return replace(value, shape=shape, dynamic=None, source=source)
