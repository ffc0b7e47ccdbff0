"""Look bytes up in a table of 256, with shuffle instructions."""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from litelower_lowering.backends.jit.codegen.ir import Vec, join
from litelower_lowering.backends.jit.targets import Target


class ByteTable(NamedTuple):
    """A function from 256 neighbouring integers to 256 others, each counted from the lowest."""

    lowest_argument: int
    lowest_result: int
    entries: bytes


def look_up(target: Target, entries: bytes, indices: Vec) -> Vec:
    is_wide = target.has_wide_bytes and indices.lanes >= 16
    width = 64 if is_wide else target.shuffle.bytes
    method = _look_up_words if is_wide else partial(_look_up, target)
    if is_wide and "avx512vbmi" in target.features:
        method = _look_up_bytes
    whole = indices.repeat(-(-indices.lanes // width) * width)
    parts = (whole.pick(range(start, start + width)) for start in range(0, whole.lanes, width))
    return join([method(entries, part) for part in parts]).pick(range(indices.lanes))


def _look_up_bytes(entries: bytes, indices: Vec) -> Vec:
    code, quarters = indices.code, np.frombuffer(entries, np.int8).reshape(4, 64)
    a, b, c, d = (code.constants(quarter.tolist(), "i8") for quarter in quarters)
    low, high = (
        code.call("llvm.x86.avx512.vpermi2var.qi.512", [left, indices, right], "i8", 64)
        for left, right in ((a, b), (c, d))
    )
    return indices.compare("slt", 0).select(high, low)


def _look_up_words(entries: bytes, indices: Vec) -> Vec:
    """AVX-512 picks among 64 words by six bits. A word has the entries for both values of bit 7."""
    code, words = indices.code, indices.bits_as("i16")
    pairs = np.frombuffer(entries, np.uint8).reshape(2, 128).T.copy().view("<i2").reshape(4, 32)
    a, b, c, d = (code.constants(quarter.tolist(), "i16") for quarter in pairs)

    def both_entries(low_bytes: Vec) -> Vec:
        first, second = (
            code.call("llvm.x86.avx512.vpermi2var.hi.512", [left, low_bytes, right], "i16", 32)
            for left, right in ((a, b), (c, d))
        )
        return low_bytes.binary("and", 64).compare("eq", 0).select(first, second)

    even, odd = both_entries(words), both_entries(words.binary("lshr", 8))
    lows = even.binary("and", 255).binary("or", odd.binary("shl", 8))
    highs = even.binary("lshr", 8).binary("or", odd.binary("and", -256))
    return indices.compare("slt", 0).select(highs.bits_as("i8"), lows.bits_as("i8"))


def _look_up(target: Target, entries: bytes, indices: Vec) -> Vec:
    """Step i answers for `span` blocks from block i on, and gives zero for the other indices.

    So each step's table holds its block, less what the earlier steps already give there.
    """
    code, (name, width, span) = indices.code, target.shuffle
    tables: list[np.ndarray[tuple[int], np.dtype[np.int8]]] = []
    result = indices.like(0)
    for step, block in enumerate(np.frombuffer(entries, np.int8).reshape(16, 16)):
        tables.append(reduce(np.bitwise_xor, tables[max(step - span + 1, 0) :], block))
        table = code.constants(tables[-1].tolist() * (width // 16), "i8")
        result = result.binary("xor", code.call(name, [table, indices], "i8", width))
        # Where a span would pass the last block, it must not wrap around to the first.
        indices = indices.intrinsic("ssub.sat", 16) if step + span >= 16 else indices - 16
    return result
