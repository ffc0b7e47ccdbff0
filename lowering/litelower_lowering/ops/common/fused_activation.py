"""The activation that an operator applies to its own result."""

from __future__ import annotations

import math
from enum import Enum
from typing import Self

import numpy as np

from litelower_lowering.analysis.validation import OPTION_ENUM
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.quant.fixed_point import clamp, round_away
from litelower_models.diagnostics import Fault
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array


class Activation(Enum):
    """Numbered as in the schema."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5

    @classmethod
    def parse(cls, step: Step, *, clamps_only: bool = True) -> Self:
        """The node's fused activation. Most of LiteRT's kernels drop any but a clamp, silently."""
        activation = cls(step.options["fused_activation_function"])
        if clamps_only and activation.name in ("TANH", "SIGN_BIT"):
            message = (
                f"the fused activation is {activation.name}, but must be NONE, RELU, "
                "RELU_N1_TO_1 or RELU6"
            )
            raise Fault(OPTION_ENUM, message, fix="make the activation a node of its own")
        return activation

    @property
    def bounds(self) -> tuple[float, float]:
        """The real values that it clamps to."""
        return _BOUNDS.get(self.name, (-math.inf, math.inf))

    def limits(self, output: Value) -> tuple[int, int]:
        """The stored values that it clamps a quantized tensor to."""
        return stored_limits(self.bounds, output)

    def apply(self, values: Array) -> Array:
        """For floats and for integers that are not quantized."""
        if self is Activation.NONE:
            return values
        if self is Activation.RELU:
            return np.asarray(np.maximum(values, values.dtype.type(0)))
        if self is Activation.TANH:
            return np.asarray(np.tanh(values))
        if self is Activation.SIGN_BIT:
            return np.asarray(np.signbit(values), values.dtype)
        low, high = self.bounds
        return clamp(values, *np.array([max(low, -(values.dtype.kind != "u")), high], values.dtype))


_BOUNDS = {"RELU": (0.0, math.inf), "RELU_N1_TO_1": (-1.0, 1.0), "RELU6": (0.0, 6.0)}


def stored_limits(bounds: tuple[float, float], output: Value) -> tuple[int, int]:
    quant = output.per_tensor()
    with np.errstate(over="ignore"):
        steps = round_away(np.array(bounds, np.float32) / np.float32(quant.scale))
    low, high = clamp(steps.astype(np.float64) + quant.zero_point, *integer_range(output.type))
    return int(low), int(high)
