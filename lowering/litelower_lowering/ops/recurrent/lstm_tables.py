"""The 16-bit fixed-point sigmoid and tanh of integer LSTMs, rounded at each step as LiteRT's are.

Each is a table of int16 values in Q0.15, indexed by the argument's bits as a uint16. NumPy's
negative indices give the same entries.
"""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from litelower_lowering.ops.quant.fixed_point import (
    high_mul,
    rounding_shift,
    saturate,
    saturating_shift,
)
from litelower_models.graph import Array

ONE = 2**15 - 1

_times = partial(high_mul, bits=16)
_doubled = partial(saturating_shift, bits=16)


@cache
def sigmoid_table() -> Array:
    """For arguments with 3 integer bits."""
    x = _arguments()
    upper = _doubled(_two_over_one_plus(_exp(-np.abs(x), 3)), 1)
    return np.select([x > 0, x < 0], [upper, ONE - upper], 2**14).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> Array:
    x = _arguments()
    size = _doubled(_two_over_one_plus(_exp(-np.abs(x), integer_bits + 1)) - _fixed(1, 2), 2)
    return np.asarray(np.sign(x) * size, np.int16)


def _arguments() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.int16).astype(np.int64)


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2.0 ** (15 - integer_bits))


def _exp(x: Array, integer_bits: int) -> Array:
    """For x < 0: a Taylor series for the last quarter, times a factor for each higher bit."""
    quarter = 2 ** (13 - integer_bits)
    whole, offset = np.divmod(x, quarter)
    y = _doubled(offset - quarter, integer_bits) + _fixed(1 / 8)
    y2 = _times(y, y)
    higher = _times(rounding_shift(_times(y2, y2), 2) + _times(y2, y), _fixed(1 / 3))
    centre = _fixed(math.exp(-1 / 8))
    power = saturate(centre + _times(centre, y + rounding_shift(higher + y2, 1)), 16)
    for bit in range(min(integer_bits, 5) + 2):
        factor = _fixed(math.exp(-(2**bit) / 4))
        power = np.where(~whole >> bit & 1, _times(power, factor), power)
    return np.where(whole < -128, 0, power)


def _two_over_one_plus(x: Array) -> Array:
    """With 2 integer bits, by three steps of Newton's method."""
    half = rounding_shift(x + ONE, 1)
    guess = _fixed(48 / 17, 2) + _times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        guess = guess + _doubled(_times(guess, _fixed(1, 2) - _times(half, guess)), 2)
    return guess
