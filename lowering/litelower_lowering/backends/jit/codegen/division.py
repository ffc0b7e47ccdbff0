"""Quotients, remainders and integer powers, for which vectors have no instructions."""

from __future__ import annotations

import math

from litelower_lowering.backends.jit.codegen.ir import Vec, join

_LARGEST_EXACT_QUOTIENT = 2.0**28  # times a float32, it still fits a double's digits


def quotient(a: Vec, b: Vec) -> Vec:
    """Of integers, towards zero. No divisor traps, as a zero is only reported afterwards."""
    is_negation = b.compare("eq", -1)
    safe = is_negation.binary("or", b.compare("eq", 0)).select(b.like(1), b)
    if a.element == "i32":
        exact = (a.cast("sitofp", "double") / safe.cast("sitofp", "double")).cast("fptosi", "i32")
    else:
        exact = a / safe
    return is_negation.select(-a, exact)


def floor_of_quotient(a: Vec, b: Vec) -> Vec:
    """In float32 a quotient just below an integer would round up to it."""
    wide = a.cast("fpext", "double") / b.cast("fpext", "double")
    return wide.intrinsic("floor").cast("fptrunc", "float")


def remainder(a: Vec, b: Vec) -> Vec:
    """C's fmod, which is called only for the rare numbers that doubles do not get exactly."""
    x, y = a.cast("fpext", "double"), b.cast("fpext", "double")
    whole = (x / y).intrinsic("trunc")
    result = (-whole).fma(y, x).cast("fptrunc", "float")
    is_exact = whole.intrinsic("fabs").compare("slt", _LARGEST_EXACT_QUOTIENT)
    is_exact = is_exact.binary("and", b.intrinsic("fabs").compare("slt", math.inf))
    with a.code.when(is_exact.binary("xor", 1).any(), [result]) as chosen:
        pairs = ([a.pick([lane]), b.pick([lane])] for lane in range(a.lanes))
        chosen[0] = join([a.code.call("fmodf", pair, "float", 1) for pair in pairs])
    return chosen[0]


def integer_power(base: Vec, exponent: Vec) -> Vec:
    with base.code.repeat([base.like(1), base, exponent]) as state:
        result, square, bits = state
        result = bits.binary("and", 1).compare("ne", 0).select(result * square, result)
        bits = bits.binary("lshr", 1)
        state[:] = [result, square * square, bits, bits.compare("ne", 0).any()]
    return result
