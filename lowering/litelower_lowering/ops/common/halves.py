"""A node on float16 tensors computes in float32, and rounds its result once."""

from __future__ import annotations

import numpy as np

from litelower_lowering.ir.definition import Kernel
from litelower_lowering.ir.steps import Step
from litelower_models.graph import Array


def in_float32(step: Step, kernel: Kernel, position: int = 0) -> Kernel:
    """Widen the data at `position`. NumPy's promotion then does the same for other operands."""
    if step.output.type != "float16":
        return kernel

    def run(*arrays: Array) -> Array:
        data = arrays[position].astype(np.float32)
        return np.asarray(kernel(*arrays[:position], data, *arrays[position + 1 :]), np.float16)

    return run
