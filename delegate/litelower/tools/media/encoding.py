"""Between real numbers and what a tensor stores."""

from __future__ import annotations

import numpy as np

from litelower_lowering.ir.values import Value
from litelower_lowering.ops.quant.fixed_point import dequantize
from litelower_models.graph import Array


def to_stored(real: Array, value: Value) -> Array:
    """Real numbers in the tensor's type: quantized if it is, and saturated if it holds integers."""
    if value.dtype.kind not in "iu" or (real.dtype == value.dtype and not value.quant):
        return real.astype(value.dtype)
    if value.quant:
        scales, zero_points = value.quant.broadcast(real.ndim)
        real = real / scales + zero_points
    limits = np.iinfo(value.dtype)
    return np.asarray(np.clip(np.rint(real), limits.min, limits.max), value.dtype)


def to_real(stored: Array, value: Value) -> Array:
    """Dequantized if the tensor is quantized, and otherwise as it is."""
    return dequantize(stored, value) if value.quant or value.type == "bfloat16" else stored


def describe_storage(value: Value) -> str:
    if value.quant is None:
        return f"as {value.type}"
    quant = value.quant
    return f"quantized to {value.type} (scale {quant.scale:.4g}, zero point {quant.zero_point})"
