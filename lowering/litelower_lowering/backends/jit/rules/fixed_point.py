"""LiteRT's fixed-point arithmetic, as expressions on int32."""

from __future__ import annotations

from litelower_lowering.backends.jit.ir.expressions import Expr
from litelower_lowering.ops.quant.fixed_point import Multiplier


def saturate(x: Expr, bits: int) -> Expr:
    return x.clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def rounding_shift(x: Expr, places: int) -> Expr:
    """Divide by 2^places, with halves away from zero."""
    if not places:
        return x
    halved = (x + x.apply("ashr", 31)).apply("ashr", places - 1)  # in two steps, lest it overflow
    return (halved + 1).apply("ashr", 1)


def scale(x: Expr, multiplier: Multiplier) -> Expr:
    mantissa, shift = map(int, multiplier)
    wide = x.cast("int64")
    if shift > 0:
        wide = saturate(wide.apply("shl", min(shift, 31)), 32)
    product = (wide * mantissa + 2**30).apply("ashr", 31)
    return rounding_shift(product.cast("int32"), max(-shift, 0))
