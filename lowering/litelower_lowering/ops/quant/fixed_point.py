"""LiteRT's integer arithmetic, on arrays. Fixed-point values travel as int64.

Where LiteRT's 32-bit intermediates would overflow, these functions saturate.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from litelower_lowering.ir.values import Value
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array


def wide(values: ArrayLike) -> Array:
    return np.asarray(values, np.int64)


def clamp(values: Any, low: Any, high: Any) -> Array:
    """Like np.clip, without its cost on small arrays. NaN stays NaN."""
    return np.asarray(np.minimum(np.maximum(values, low), high))


def saturate(values: Any, bits: int = 32) -> Array:
    """Clamp to the range of a signed integer of `bits` bits."""
    return clamp(values, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def round_away(values: Any) -> Array:
    """Round floats as C does, with halves away from zero."""
    values = np.asarray(values)
    number = values.dtype.type
    # A whole half would carry the float just below 0.5 up to 1.
    return np.asarray(np.trunc(values + np.copysign(np.nextafter(number(0.5), number(0)), values)))


def high_mul(a: ArrayLike, b: ArrayLike, bits: int = 32) -> Array:
    """The rounded product of two `bits`-bit fractions. Their integer bits add up."""
    product = (wide(a) * wide(b) + 2 ** (bits - 2)) >> (bits - 1)
    return np.asarray(np.minimum(product, 2 ** (bits - 1) - 1))


def rounding_shift(values: ArrayLike, places: ArrayLike) -> Array:
    """Divide by 2**places, with halves away from zero."""
    values, places = wide(values), np.minimum(wide(places), 62)
    return np.asarray((values + (((1 << places) - (values < 0)) >> 1)) >> places)


def saturating_shift(values: ArrayLike, places: ArrayLike, bits: int = 32) -> Array:
    """Multiply values of up to 32 bits by 2**places."""
    return saturate(wide(values) << np.minimum(wide(places), 31), bits)


def leading_zeros(values: ArrayLike) -> Array:
    """Of 32-bit values that are not negative."""
    return 32 - wide(np.frexp(np.asarray(values, np.float64))[1])


class Multiplier(NamedTuple):
    """One or many real factors, each as mantissa * 2**(shift - 31)."""

    mantissa: Array
    shift: Array

    @classmethod
    def of(cls, real: ArrayLike) -> Self:
        """The nearest multiplier."""
        fraction, exponent = np.frexp(np.nan_to_num(np.asarray(real, np.float64)))
        mantissa = wide(round_away(fraction * 2**31))
        carries = mantissa == 2**31
        mantissa, shift = mantissa >> carries, wide(exponent) + carries
        is_kept = shift >= -31
        return cls(np.asarray(mantissa * is_kept), np.asarray(shift * is_kept))

    def scale(self, values: ArrayLike) -> Array:
        """Multiply 32-bit values, rounding after the product and again after the shift."""
        if (self.shift > 0).any():
            values = saturating_shift(values, np.maximum(self.shift, 0))
        return rounding_shift(high_mul(values, self.mantissa), np.maximum(-self.shift, 0))

    def scale_wide(self, values: ArrayLike) -> Array:
        """Multiply 48-bit values by the mantissa's upper half, rounding once."""
        upper = np.minimum((self.mantissa + 2**15) >> 16, 2**15 - 1)
        places = np.maximum(15 - self.shift, 1)
        return np.asarray((saturate(wide(values), 48) * upper + (1 << (places - 1))) >> places)


def scale_of(value: Value) -> np.float32:
    """A tensor's one scale, for kernels in which LiteRT combines scales in float32."""
    return np.float32(scale64(value))


def scale64(value: Value) -> float:
    return value.per_tensor().scale


def centred(stored: Array, value: Value) -> Array:
    """A quantized tensor's elements less its zero point."""
    return np.asarray(wide(stored) - value.per_tensor().zero_point)


def store(steps: Array, value: Value, limits: tuple[float, float] | None = None) -> Array:
    """The inverse of `centred`, clamped to `limits` or to the tensor's type."""
    low, high = limits or integer_range(value.type)
    return clamp(steps + value.per_tensor().zero_point, low, high).astype(value.dtype)


def quantize(real: Array, value: Value) -> Array:
    """Float32 values as the elements of `value`. NaN becomes the lowest one."""
    assert value.quant is not None
    scales, zero_points = value.quant.broadcast(real.ndim)
    low, high = integer_range(value.type)
    steps = round_away(real / scales) + zero_points.astype(np.float32)
    return np.asarray(np.minimum(np.fmax(steps, low), high)).astype(value.dtype)


def dequantize(stored: Array, value: Value) -> Array:
    """The float32 values that a tensor's elements stand for."""
    real = stored.astype(np.float32)
    if value.quant is not None:
        scales, zero_points = value.quant.broadcast(stored.ndim)
        real -= zero_points.astype(np.float32)
        real *= scales
    return real
