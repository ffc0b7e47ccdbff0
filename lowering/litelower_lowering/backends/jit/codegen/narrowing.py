"""From 32-bit integers to 16 or 8 bits, by the instructions that saturate as they pack."""

from __future__ import annotations

from litelower_lowering.backends.jit.codegen.ir import Vec
from litelower_lowering.backends.jit.targets import Target
from litelower_models.format.storage import integer_range


def saturated(target: Target, whole: Vec, zero: int, storage: str) -> Vec:
    """Each number plus `zero`, or the nearest that `storage` has."""
    if target.has_wide_bytes and storage == "uint8" and whole.lanes in (32, 64):
        return _packed_bytes(whole, zero)
    short = _plus(_clamped(whole, "int16").resize("i16"), zero)
    return short if storage == "int16" else _clamped(short, storage).resize("i8")


def _packed_bytes(whole: Vec, zero: int) -> Vec:
    """LLVM would narrow each register by itself. These work within 16 bytes, and one sorts them."""
    code, parts = whole.code, [whole.pick(range(i, i + 16)) for i in range(0, whole.lanes, 16)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    shorts = [_plus(code.call("llvm.x86.avx512.packssdw.512", p, "i16", 32), zero) for p in pairs]
    mixed = code.call("llvm.x86.avx512.packuswb.512", [shorts[0], shorts[-1]], "i8", 64)
    order = [4 * piece + part for part in range(len(parts)) for piece in range(4)]
    return mixed.bits_as("i32").pick(order).bits_as("i8")


def _clamped(value: Vec, storage: str) -> Vec:
    low, high = integer_range(storage)
    return value.at_least(low).at_most(high)


def _plus(short: Vec, zero: int) -> Vec:
    return short.intrinsic("sadd.sat", zero) if zero else short
