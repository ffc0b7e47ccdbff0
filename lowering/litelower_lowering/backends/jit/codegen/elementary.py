"""Vector exp, log, tanh and the like in float32, within a few ulp and right at infinities and NaN.

The polynomials are minimax fits of the relative error, from the constant term up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from litelower_lowering.backends.jit.codegen.ir import Vec

# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23
_LN2_HIGH = 0.693145751953125  # short enough for its products with exponents to be exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOWEST_NORMAL_POWER = -87.3
_ROOT_SEED = 0x5F375A86  # less half of a float's bits, it is within 4% of the inverse root

# (exp(r) - 1) / r and (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.999999702, 0.499991506, 0.166676357, 0.0418979302, 0.00829031412)
_EXPM1 = (0.49999997, 0.166665435, 0.0416672006, 0.008366514, 0.00138825213)
# log2 of the normal distribution's tail beyond a, up to _LONGEST_TAIL, and 2^f for |f| <= 1/2
_LOG_TAIL = (
    -1, -1.15110884, -0.459164324, -0.0526666065, 0.00736312477, -0.000406980102, -5.76970389e-05,
    8.85840459e-06,
)  # fmt: skip
_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
_LONGEST_TAIL = 5.6
# (log(1 + f) - f) / f^2 for 1 + f between the square roots of 1/2 and 2
_LOG1P = (
    -0.499999911, 0.333339512, -0.250017554, 0.199620724, -0.1657051, 0.149179786, -0.143075079,
    0.087348111,
)  # fmt: skip
# (sin(r) - r) / r^3 in r^2, for |r| <= pi / 2
_SINE = (-0.166666597, 0.00833306462, -0.000198094727, 2.60547495e-06)
# (atan(t) - t) / t^3 in t^2, for 0 <= t <= 1, by least squares
_ARCTANGENT = (
    -0.33333172, 0.199942006, -0.142144128, 0.106788045, -0.0757871949, 0.0435167322,
    -0.0165510791, 0.00296551599,
)  # fmt: skip
_PI_IN_FLOATS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_LARGEST_REDUCED_IN_FLOATS = 2.0**13
_LARGEST_REDUCED = 2.0**20  # beyond it, a double's digits of pi are too few


def nearest(x: Vec) -> Vec:
    """Round numbers below 2^22 to the nearest integer, ties to even."""
    return x + _ROUNDER - _ROUNDER


def exp(x: Vec) -> Vec:
    x = x.at_least(-104).at_most(89)
    n = x.fma(math.log2(math.e), _ROUNDER) - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    near_one = (r * r).fma(_polynomial(r, _EXPM1), r) + 1
    # Two factors, as 2^n alone may be no normal number where the result is one.
    half = nearest(n * 0.5)
    return near_one * _power_of_two(half) * _power_of_two(n - half)


def exp_of_negative(x: Vec) -> Vec:
    """exp for x <= 0, with zero in place of subnormal results."""
    scale, r = _reduce(x)
    power = (r * scale).fma(_polynomial(r, _EXP), scale)
    return x.compare("slt", _LOWEST_NORMAL_POWER).select(x.like(0), power)


def exp_of_double(x: Vec) -> Vec:
    """For results that end as float32, whose range is all that it covers."""
    x = x.at_least(-700).at_most(700)
    shifted = x.fma(math.log2(math.e), 1.5 * 2**52 + 1023)
    n = shifted - (1.5 * 2**52 + 1023)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    scale = shifted.bits_as("i64").binary("shl", 52).bits_as("double")
    return _polynomial(r, [1 / math.factorial(power) for power in range(13)]) * scale


def logistic_divisor(x: Vec) -> Vec:
    """1 + exp(-x). At the lower clamp the scale is infinite, which is what dividing needs."""
    scale, r = _reduce(x.at_least(-89).at_most(20), sign=-1)
    return scale.fma(r.fma(_polynomial(r, _EXP, sign=-1), 1), 1)


def tanh(x: Vec) -> Vec:
    below = _expm1(x.intrinsic("fabs").at_most(10) * -2)
    return (below / (below + 2)).intrinsic("copysign", x)


def normal_cdf(x: Vec) -> Vec:
    """Within 2e-7. NaN gives 1, as GELU multiplies this by its argument."""
    size = x.intrinsic("fabs")
    power = _polynomial(size, _LOG_TAIL)
    shifted = power + _ROUNDER
    fraction = _polynomial(power - (shifted - _ROUNDER), _EXP2).bits_as("i32")
    tail = (fraction + shifted.bits_as("i32").binary("shl", _MANTISSA_BITS)).bits_as("float")
    tail = size.compare("slt", _LONGEST_TAIL).select(tail, 0)
    return x.compare("slt", 0).select(tail, x.like(1) - tail)


def log(x: Vec) -> Vec:
    is_unusual = (x.bits_as("i32") - 2**_MANTISSA_BITS).compare("uge", 254 << _MANTISSA_BITS)
    with x.code.when(is_unusual.any(), [_log_of_normal(x)]) as chosen:
        is_subnormal = x.compare("slt", 2.0**-126)
        scaled = _log_of_normal(x * 2.0**_MANTISSA_BITS, _MANTISSA_BITS)
        result = x.compare("slt", math.inf).select(is_subnormal.select(scaled, chosen[0]), x)
        at_edge = x.compare("eq", 0).select(x.like(-math.inf), math.nan)
        chosen[0] = x.compare("sle", 0).select(at_edge, result)
    return chosen[0]


def _log_of_normal(x: Vec, doublings: int = 0) -> Vec:
    """Of x over 2^doublings."""
    bits = x.bits_as("i32")
    exponent = (bits - 0x3F3504F3).binary("ashr", _MANTISSA_BITS)  # the bits of sqrt(1/2)
    f = (bits - exponent.binary("shl", _MANTISSA_BITS)).bits_as("float") - 1
    n = (exponent - doublings).cast("sitofp", "float")
    return n.fma(_LN2_HIGH, n.fma(_LN2_LOW, (f * f).fma(_polynomial(f, _LOG1P), f)))


def inverse_root(x: Vec) -> Vec:
    """By Newton's method, as a root and a division would wait for the same unit."""
    bits, half = x.bits_as("i32"), x * 0.5
    estimate = (bits.like(_ROOT_SEED) - bits.binary("lshr", 1)).bits_as("float")
    for _ in range(3):
        estimate = estimate.fma((half * estimate).fma(-estimate, 0.5), estimate)
    is_unusual = (bits - (2 << _MANTISSA_BITS)).compare("uge", 253 << _MANTISSA_BITS)
    with x.code.when(is_unusual.any(), [estimate]) as chosen:
        chosen[0] = is_unusual.select(x.like(1) / x.intrinsic("sqrt"), estimate)
    return chosen[0]


def sine(x: Vec, *, is_cosine: bool = False) -> Vec:
    size = x.intrinsic("fabs")
    is_large = size.compare("sge", _LARGEST_REDUCED_IN_FLOATS)
    with x.code.when(is_large.any(), [_sine(x, _PI_IN_FLOATS, is_cosine)]) as chosen:
        precise = _sine(x.cast("fpext", "double"), (math.pi, math.sin(math.pi)), is_cosine)
        is_huge = size.compare("sge", _LARGEST_REDUCED)
        with x.code.when(is_huge.any(), [is_large.select(precise, chosen[0])]) as inner:
            inner[0] = is_huge.select(x.intrinsic("cos" if is_cosine else "sin"), inner[0])
        chosen[0] = inner[0]
    return chosen[0]


def _sine(x: Vec, parts_of_pi: Sequence[float], is_cosine: bool) -> Vec:
    # A cosine is a sine half a turn further on.
    turns = x.fma(1 / math.pi, 0.5 * is_cosine)
    turns = (turns if x.element == "float" else turns.intrinsic("rint")).cast("fptrunc", "float")
    turns += _ROUNDER
    halves = (turns - _ROUNDER - 0.5 * is_cosine).cast("fpext", x.element)
    for part in parts_of_pi:
        x = halves.fma(-part, x)
    sign = turns.bits_as("i32").binary("shl", 31)
    r = x.cast("fptrunc", "float").bits_as("i32").binary("xor", sign).bits_as("float")
    return (r * r * r).fma(_polynomial(r * r, _SINE), r)


def atan2(y: Vec, x: Vec) -> Vec:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = rise.compare("sgt", run)
    t = is_steep.select(run, rise) / is_steep.select(rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    t = rise.compare("eq", run).select(rise.compare("eq", 0).select(rise, 1), t)
    angle = (t * t * t).fma(_polynomial(t * t, _ARCTANGENT), t)
    angle = is_steep.select(angle.like(math.pi / 2) - angle, angle)
    angle = x.bits_as("i32").compare("slt", 0).select(angle.like(math.pi) - angle, angle)
    return angle.intrinsic("copysign", y)


def expm1_of_negative(x: Vec) -> Vec:
    return _expm1(x.at_least(-20))


def hypot(x: Vec, y: Vec) -> Vec:
    """In double precision, where the squares cannot overflow."""
    x, y = x.cast("fpext", "double"), y.cast("fpext", "double")
    return x.fma(x, y.fma(y, 0)).intrinsic("sqrt").cast("fptrunc", "float")


def _expm1(x: Vec) -> Vec:
    scale, r = _reduce(x)
    return scale.fma((r * r).fma(_polynomial(r, _EXPM1), r), scale - 1)


def _reduce(x: Vec, sign: int = 1) -> tuple[Vec, Vec]:
    """2^n and a small r such that exp(sign * x) = 2^n * exp(sign * r)."""
    shifted = x.fma(sign * math.log2(math.e), _ROUNDER + _EXPONENT_BIAS)
    n = shifted - (_ROUNDER + _EXPONENT_BIAS)
    scale = shifted.bits_as("i32").binary("shl", _MANTISSA_BITS).bits_as("float")
    return scale, n.fma(-sign * math.log(2), x)


def _power_of_two(n: Vec) -> Vec:
    shifted = n + (_ROUNDER + _EXPONENT_BIAS)
    return shifted.bits_as("i32").binary("shl", _MANTISSA_BITS).bits_as("float")


def _polynomial(x: Vec, coefficients: Sequence[float], sign: int = 1) -> Vec:
    """With a sign of -1 this is -p(-x)."""
    signed = [c * sign ** (power + 1) for power, c in enumerate(coefficients)]
    result = x.like(signed[-1])
    for coefficient in reversed(signed[:-1]):
        result = result.fma(x, coefficient)
    return result
