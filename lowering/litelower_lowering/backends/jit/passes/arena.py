"""Place scratch buffers in one block of memory, reusing the room of those that are dead."""

from __future__ import annotations

import bisect
from collections.abc import Mapping

from litelower_lowering.backends.jit.ir.views import Buffer
from litelower_lowering.execution.alignment import ALIGNMENT


def plan_arena(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the arena. The lowest gap is the likeliest cached."""
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by address
    size = now = 0
    for buffer in sorted(lifetimes, key=lambda buffer: (lifetimes[buffer][0], -buffer.nbytes)):
        first, last = lifetimes[buffer]
        if first > now:
            live, now = [block for block in live if block[2] >= first], first
        length, start = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT, 0
        for block_start, block_end, _ in live:
            if block_start - start >= length:
                break
            start = block_end
        bisect.insort(live, (start, start + length, last))
        offsets[buffer], size = start, max(size, start + length)
    return offsets, size
