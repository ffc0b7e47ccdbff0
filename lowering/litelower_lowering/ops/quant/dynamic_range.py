"""Quantize float activations on the fly, as nodes with only their weights quantized do."""

from __future__ import annotations

import numpy as np

from litelower_lowering.ops.quant.fixed_point import clamp, round_away
from litelower_models.graph import Array


def quantize_rows(rows: Array, *, asymmetric: bool = True) -> tuple[Array, Array]:
    """Round each row, along the last axis, to 8 bits over its own range.

    Returns the steps from the zero point and each row's scale, both in float32.
    """
    low = rows.min(-1, keepdims=True, initial=0).astype(np.float64)
    high = rows.max(-1, keepdims=True, initial=0).astype(np.float64)
    exact = (high - low) / 255 if asymmetric else np.maximum(high, -low) / 127
    exact[exact < np.finfo(np.float32).tiny] = 1
    scales = exact.astype(np.float32)
    steps = round_away(rows * (1 / scales))
    if not asymmetric:
        return clamp(steps, -127, 127), scales
    zero_points = round_away(-128 - low / exact).astype(np.float32)
    return clamp(steps, -128 - zero_points, 127 - zero_points), scales


def round_rows(rows: Array) -> Array:
    """The floats that `rows` stand for once they are quantized."""
    steps, scales = quantize_rows(rows)
    return np.asarray(steps * scales)


def signed(weights: Array) -> Array:
    """Old converters declared symmetric 8-bit weights as uint8, but stored them as int8."""
    return weights.view(np.int8)
