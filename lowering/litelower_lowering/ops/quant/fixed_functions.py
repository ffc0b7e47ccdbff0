"""Elementary functions in fixed point, rounded at each step as LiteRT's are.

Qn names a value with n integer bits, stored as real * 2**(bits - 1 - n). Values have 32 bits
unless a function is told otherwise.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from litelower_lowering.ops.quant.fixed_point import (
    Multiplier,
    high_mul,
    leading_zeros,
    rounding_shift,
    saturate,
    saturating_shift,
    wide,
)
from litelower_models.graph import Array

_ONE = 2**31 - 1  # as near as Q0 comes


def _fixed(real: float, integer_bits: int = 0, bits: int = 32) -> int:
    return round(math.ldexp(real, bits - 1 - integer_bits))


def _half_sum(a: Array, b: int) -> Array:
    return rounding_shift(a + b, 1)


def exp_of_negative(x: Array, integer_bits: int, bits: int = 32) -> Array:
    """exp(x) in Q0, for x <= 0."""
    times, fixed = partial(high_mul, bits=bits), partial(_fixed, bits=bits)
    quarter = fixed(1 / 4, integer_bits)
    rest = (x & (quarter - 1)) - quarter
    # A Taylor series around -1/8 covers [-1/4, 0), and each higher bit of x is one more factor.
    y = saturating_shift(rest, integer_bits, bits) + fixed(1 / 8)
    square = times(y, y)
    tail = times(rounding_shift(times(square, square), 2) + times(square, y), fixed(1 / 3))
    centre = fixed(math.exp(-1 / 8))
    result = saturate(centre + times(centre, y + rounding_shift(tail + square, 1)), bits)
    for bit in range(min(integer_bits, 5) + 2):
        factor = fixed(math.exp(-(2.0 ** (bit - 2))))
        result = np.where((rest - x) & (quarter << bit), times(result, factor), result)
    return np.where(x == 0, fixed(1) - 1, np.where(x < -32 * 4 * quarter, 0, result))


def two_over_one_plus(x: Array, bits: int = 32) -> Array:
    """2 / (1 + x) in Q2, for x in [0, 1) in Q0, by Newton's method."""
    times, fixed = partial(high_mul, bits=bits), partial(_fixed, bits=bits)
    half = _half_sum(x, fixed(1) - 1)
    estimate = fixed(48 / 17, 2) + times(half, fixed(-32 / 17, 2))
    for _ in range(3):
        error = fixed(1, 2) - times(half, estimate)
        estimate = estimate + saturating_shift(times(estimate, error), 2, bits)
    return estimate


def one_over_one_plus(x: Array, bits: int = 32) -> Array:
    """1 / (1 + x) in Q0."""
    return saturating_shift(two_over_one_plus(x, bits), 1, bits)


def reciprocal(x: Array, integer_bits: int) -> tuple[Array, Array]:
    """1 / x for x > 0, as a Q0 fraction and the places by which to shift it right."""
    zeros = leading_zeros(x)
    return one_over_one_plus((x << zeros) - 2**31), integer_bits - zeros


def inverse_sqrt(x: Array) -> Multiplier:
    """1 / sqrt(x) for integers, and 1 where x is 0."""
    x = wide(x)
    pairs = (leading_zeros(x) - 3) // 2  # of bits, to bring x into [2**27, 2**29)
    normal = np.where(pairs < 0, x >> np.abs(2 * pairs), x << np.abs(2 * pairs))
    half = rounding_shift(normal >> 1, 1)
    root = np.full(x.shape, _fixed(1, 3), np.int64)
    for _ in range(5):
        cube = saturating_shift(high_mul(high_mul(root, root), root), 6)
        root = saturating_shift(high_mul(_fixed(1.5, 3), root) - high_mul(half, cube), 3)
    mantissa = high_mul(root, _fixed(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    shift = np.minimum(pairs - 11, 0)
    return Multiplier(np.where(x > 1, mantissa, _ONE), np.where(x > 1, shift, 0))


def log_of_sum(x: Array) -> Array:
    """log(x) in Q5, for x >= 1 in Q12."""
    root_half, root_two = _fixed(math.sqrt(0.5)), 2**0.25
    # Split x into a power of two and a factor near 2**-0.25, in two ways, and keep the nearer.
    zeros = leading_zeros(x)
    other_zeros = leading_zeros(high_mul(x, root_half)) - 1
    factor = np.minimum(
        saturating_shift(high_mul(saturating_shift(x, zeros - 1), root_half), 1),
        saturating_shift(x, other_zeros),
    )
    quarter = _fixed(1 / 4, 6)
    power = np.maximum(((12 - zeros) << 25) + quarter, ((12 - other_zeros) << 25) - quarter)

    middle = _half_sum(factor, _fixed(1 / root_two))
    offset = 2 * (factor - _fixed(1 / root_two))
    square = high_mul(offset, offset)
    cubic = high_mul(high_mul(offset, square), _fixed(11 / 240 * root_two))
    numerator = rounding_shift(high_mul(offset, factor) + cubic, 6)
    series = _fixed(2 / root_two - root_two) + offset + high_mul(_fixed(root_two / 20), square)
    denominator = high_mul(middle, series) + high_mul(_fixed(root_two / 4), offset)
    fraction = high_mul(numerator, one_over_one_plus(denominator))
    return saturating_shift(high_mul(power, _fixed(math.log(2))) + fraction, 1)
