"""The 16-bit fixed-point sigmoid and tanh of integer LSTMs, rounded at each step as LiteRT's are.

Each is a table of int16 values in Q0.15, indexed by the argument's bits as a uint16. NumPy's
negative indices give the same entries.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from litelower_lowering.ops.quant.fixed_functions import (
    exp_of_negative,
    one_over_one_plus,
    two_over_one_plus,
)
from litelower_lowering.ops.quant.fixed_point import saturating_shift
from litelower_models.graph import Array

ONE = 2**15 - 1


@cache
def sigmoid_table() -> Array:
    """For arguments with 3 integer bits."""
    x = _arguments()
    upper = one_over_one_plus(exp_of_negative(-np.abs(x), 3, 16), 16)
    return np.select([x > 0, x < 0], [upper, ONE - upper], 2**14).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> Array:
    x = _arguments()
    power = exp_of_negative(-np.abs(x), integer_bits + 1, 16)  # one more integer bit doubles x
    size = saturating_shift(two_over_one_plus(power, 16) - 2**13, 2, 16)  # less 1, then Q2 to Q0
    return np.asarray(np.sign(x) * size, np.int16)


def _arguments() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.int16).astype(np.int64)
