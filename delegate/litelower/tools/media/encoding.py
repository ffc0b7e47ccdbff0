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


def badly_clipped(real: Array, value: Value) -> str | None:
    """In words, if a quantized input would lose over half of the numbers' range."""
    if not (real.size and value.quant and value.quant.scales.size == 1):
        return None
    low, high = ends = np.array([real.min(), real.max()], np.float64)
    kept = to_real(to_stored(ends, value), value)
    if np.abs(kept - ends).max() <= (high - low) / 2 + value.quant.scale:
        return None
    return (
        f"runs from {low:g} to {high:g}, but the quantized input keeps only {kept[0]:g} to "
        f"{kept[1]:g} of that"
    )


def describe_storage(value: Value) -> str:
    if value.quant is None:
        return f"as {value.type}"
    quant = value.quant
    return f"quantized to {value.type} (scale {quant.scale:.4g}, zero point {quant.zero_point})"
