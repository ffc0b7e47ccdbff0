"""Look-up tables for functions of one quantized value, built as LiteRT builds them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from litelower_lowering.ir.values import Value
from litelower_lowering.ops.quant.fixed_point import (
    centred,
    clamp,
    round_away,
    saturate,
    scale64,
    store,
    wide,
)
from litelower_models.graph import Array

Curve = Callable[[Array], Array]


def every_value(dtype: np.dtype[Any]) -> Array:
    """All values of an 8-bit or 16-bit type, in the order of their bit patterns."""
    return np.arange(2 ** (8 * dtype.itemsize), dtype=f"u{dtype.itemsize}").view(dtype)


def look_up(table: Array, stored: Array) -> Array:
    """Index a table that follows the order of `every_value`."""
    return np.asarray(table.take(stored.view(f"u{stored.dtype.itemsize}")))


def rounded_once(function: Curve) -> Curve:
    """`function` on float32, as near as a C library's comes to the true value."""
    return lambda real: function(real.astype(np.float64)).astype(np.float32)


def tabulated(function: Curve, stored: Array, source: Value, target: Value) -> Array:
    """Apply a float32 function to quantized values: exactly in 8 bits, interpolated in 16."""
    scale, output_scale = np.float32(scale64(source)), np.float32(scale64(target))
    if source.type == "int16":
        ends = np.array([-32768, 32767], np.float32)
        domain = (ends - source.per_tensor().zero_point) * scale
        return interpolate(knots(function, domain, ends * output_scale), stored)
    real = function(centred(stored, source).astype(np.float32) * scale)
    return store(np.nan_to_num(round_away(real * (np.float32(1) / output_scale))), target)


def knots(function: Curve, domain: Array, codomain: Array) -> Array:
    """513 samples, each moved to halve the error at the midpoint after it.

    The arithmetic is in the type of `domain` and `codomain`, which each hold two ends.
    """
    number = domain.dtype.type
    step, gain = (domain[1] - domain[0]) / number(512), number(65536) / (codomain[1] - codomain[0])
    points = domain[0] + np.arange(513, dtype=number) * step
    exact = function(points) * gain
    samples = round_away(exact[:-1])
    midpoints = round_away(function(points[:-1] + step / number(2)) * gain)
    bias = round_away((round_away((exact[1:] + samples) / 2) - midpoints) / 2)
    moved = np.append(samples - np.nan_to_num(bias), round_away(function(domain[1:]) * gain))
    return wide(saturate(np.nan_to_num(moved), 16))


def interpolate(table: Array, stored: Array) -> Array:
    """Evaluate `knots` at 16-bit values."""
    index, offset = np.divmod(wide(stored) + 32768, 128)
    return np.asarray(table[index] + ((np.diff(table)[index] * offset + 64) >> 7), np.int16)


def sigmoid_int16(stored: Array, source: Value, *, as_tanh: bool) -> Array:
    """The logistic function or tanh in Q0.15, from 256 samples of the former, 1/24 apart."""
    curve = 65536 / (1 + np.exp(-np.arange(-1, 512) / 48))
    table = wide(np.round(1.5 * curve[1::2] - (curve[:-1:2] + curve[2::2]) / 4))
    table[-1] = 65535

    exponent = math.log2(scale64(source)) + 12
    if abs(exponent - round(exponent)) < 1e-3 and 0 <= round(exponent) <= as_tanh:
        position = wide(stored) * (3 << round(exponent))
    else:
        factor, shift = min(scale64(source) * 3 * 4096, 2.0**31), 0
        while factor <= 32767 / 2 and shift <= 30:
            factor, shift = factor * 2, shift + 1
        position = (wide(stored) * int(factor) + ((1 << shift) >> 1)) >> shift

    bits = 8 if as_tanh else 9  # tanh(x) = 2 * sigmoid(2x) - 1
    index, offset = np.divmod(np.abs(position), 1 << bits)
    inside = clamp(index, 0, 254)
    height = (table[inside] << bits) + offset * np.diff(table)[inside]
    if as_tanh:
        height = np.where(index > 254, 65535 << 8, height) - 2**23
        return np.asarray(np.where(position >= 0, height + 128, 127 - height) >> 8, np.int16)
    height = np.where(index > 254, 32767 << 10, height)
    return np.asarray(np.where(position >= 0, height + 512, 2**25 + 511 - height) >> 10, np.int16)
