"""Look bytes up in a table of 256, with the shuffle instruction that holds 16."""

from __future__ import annotations

from functools import reduce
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
    width = target.shuffle.bytes
    whole = indices.repeat(-(-indices.lanes // width) * width)
    parts = (whole.pick(range(start, start + width)) for start in range(0, whole.lanes, width))
    return join([_look_up(target, entries, part) for part in parts]).pick(range(indices.lanes))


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
